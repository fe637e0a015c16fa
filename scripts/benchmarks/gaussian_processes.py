"""Gaussian process steps, against scikit-learn, BoTorch and Optuna."""

from functools import partial
from itertools import count

import numpy as np
import torch

import bayesband as bb
from benchmarks import optimizers
from benchmarks.bandits import live_round
from benchmarks.harness import Row, Work

_POOL = np.random.default_rng(0).random((10_000, 6))
_TRUTH = np.sin(5 * _POOL).sum(1) / 2


def steps_from_480_points(make, kernel, dtype=torch.float64):
    start = make(_POOL, kernel, 0.1, seed=0).to(dtype)
    start.tell(np.arange(480)[:, None], _TRUTH[:480, None])
    start.ask()
    state = {}

    def reset():
        state["step"] = live_round(start.replicate(1, start.device, 0), _TRUTH.__getitem__)

    reset()
    return Work(lambda: state["step"](), reset=reset, calls_per_turn=40)


def _refitted_ucb(kernel):
    from sklearn.gaussian_process import GaussianProcessRegressor

    model = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None)
    mean, std = model.fit(_POOL[:500], _TRUTH[:500]).predict(_POOL, return_std=True)
    return (mean + 6 * std).argmax()


def _matheron_step(kernel):
    from botorch.models import SingleTaskGP
    from botorch.sampling.pathwise import draw_matheron_paths

    pool, values = torch.from_numpy(_POOL), torch.from_numpy(_TRUTH[:500, None])
    noise = torch.full_like(values, 0.01)
    model = SingleTaskGP(pool[:500], values, noise, covar_module=kernel, outcome_transform=None)
    with torch.no_grad():
        return draw_matheron_paths(model.eval(), torch.Size([1]))(pool).argmax()


def on_a_pool():
    from gpytorch.kernels import MaternKernel, RBFKernel
    from sklearn.gaussian_process.kernels import RBF, Matern

    kernels = {"Matérn": (MaternKernel(2.5), Matern(0.5, nu=2.5)), "RBF": (RBFKernel(), RBF(0.5))}
    for name, (kernel, twin) in kernels.items():
        kernel.double().lengthscale = 0.5
        size = f"{name}, pool of 10,000 in 6-d, n=480 to 520"
        ours = steps_from_480_points(bb.algorithms.gp_ucb, kernel)
        yield Row(
            f"GP-UCB step, {size}", ours, Work(partial(_refitted_ucb, twin)), "scikit-learn", 75
        )
        ours = steps_from_480_points(bb.algorithms.gp_ts, kernel)
        yield Row(
            f"GP Thompson step, {size}", ours, Work(partial(_matheron_step, kernel)), "BoTorch", 50
        )


def with_fitting():
    def runs(loop):
        seeds, run = count(), partial(loop, optimizers.hartmann, 6, 0)
        return Work(lambda: run(80, next(seeds)), 80, calls_per_turn=1, rehearsal=lambda: run(3, 0))

    label = "Optimizer step with fitting, Hartmann-6, n=10 to 90"
    for name, loop, target, turns in (
        ("Optuna", optimizers.with_optuna, None, 2),
        ("BoTorch", optimizers.with_botorch, None, 1),
        ("botorch-rust", partial(optimizers.with_botorch, package="botorch_rs"), 2, 3),
    ):
        yield Row(label, runs(optimizers.with_bayesband), runs(loop), name, target, turns)
    yield from optimizers.after_3000_results()
