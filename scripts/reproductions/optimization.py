"""Bayesian optimization: GP-UCB's experiment, and the optimizer's regret beside its peers'."""

import warnings
from time import process_time

import numpy as np
import pandas as pd
import torch
from benchmarks import optimizers
from benchmarks.harness import DATA
from threadpoolctl import threadpool_limits

import bayesband as bb
from bayesband.optimization.tasks import averaged, shortfall
from bayesband.readers.experiments import read_experiments
from reproductions.report import final_regret, table, with_error

TABLES = {
    "Direct arylation": ("edbo/direct_arylation/experiment_index.csv", "yield", 1),
    "Crossed barrel": ("pvlab/Crossed barrel_dataset.csv", "toughness", 1),
    "Perovskite": ("pvlab/Perovskite_dataset.csv", "Instability index", -1),
    "AutoAM": ("pvlab/AutoAM_dataset.csv", "Score", 1),
}
# Other seeds than those under which the priors were chosen.
_FIRST_SEED = 1000
_RANDOM_STARTS = 5


def gp_ucb():
    from gpytorch.kernels import RBFKernel

    kernel, noise_std = RBFKernel().double(), 0.025**0.5
    kernel.lengthscale = 0.2
    prior = bb.GaussianProcess(np.linspace(0, 1, 1000), kernel, noise_std)
    functions = prior.sample(30, torch.Generator().manual_seed(0))
    problem = bb.problems.Gaussian(functions, bb.TopK(1), noise_std, prior=prior)
    rules = {
        "GP-UCB, beta / 5": bb.UCB(bb.schedules.FinitePool(0.1, 0.2)),
        "Expected improvement (the default)": bb.ExpectedImprovement(),
        "Probability of improvement": bb.ProbabilityOfImprovement(margin=noise_std / 4),
        "Mean only": bb.Greedy(),
        "Variance only": lambda posterior, **_: posterior.variance,
    }
    rows = (
        (name, with_error(final_regret(problem, bb.Policy(prior, rule, bb.TopK(1)), 1000, 30)))
        for name, rule in rules.items()
    )
    table("GP-UCB on functions from its prior (published as a plot only)", ["Rule", "Regret"], rows)


def _timed(measure, seeds):
    """The mean and standard error over seeds, and the seconds that one took, on one thread."""
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        start = process_time()
        values = np.array([measure(_FIRST_SEED + seed) for seed in range(seeds)])
    error = values.std(ddof=1) / seeds**0.5
    return f"{values.mean():.3g} ± {error:.2g} ({(process_time() - start) / seeds:.3g} s)"


def functions(seeds=12):
    cases = [
        ("Branin", optimizers.branin, 2, 0, 30),
        ("Hartmann-6", optimizers.hartmann, 6, 0, 80),
        ("Levy in 10-d, noise 2", optimizers.levy, 10, 2, 70),
    ]

    def row(name, function, *setting):
        for loop in (optimizers.with_bayesband, optimizers.with_optuna, optimizers.with_botorch):
            yield _timed(
                lambda seed, loop=loop: min(map(function, loop(function, *setting, seed))), seeds
            )

    title = f"Regret of the best point tried, over {seeds} seeds (time of a run)"
    header = ["Function", "Evaluations", "bayesband", "Optuna", "BoTorch"]
    table(title, header, ((case[0], optimizers.STARTS + case[-1], *row(*case)) for case in cases))


def _shuffled(values, seed):
    return np.random.default_rng(seed).permutation(len(values))


def _replay(designs, values, seed):
    optimizer, start = bb.Optimizer(designs, seed=seed), _shuffled(values, seed)[:_RANDOM_STARTS]
    optimizer.tell(designs.iloc[start], values[start])
    for _ in range(50 - _RANDOM_STARTS):
        row = optimizer.ask()
        optimizer.tell(row, values[row.index])
    return optimizer.history.index.to_numpy()


def _replay_with_botorch(designs, values, seed):
    points = pd.get_dummies(designs, dtype=float)
    points = ((points - points.min()) / (points.max() - points.min())).to_numpy()
    tried = _shuffled(values, seed)[:_RANDOM_STARTS].tolist()
    torch.manual_seed(seed)
    while len(tried) < 50:
        merit = optimizers.botorch_improvement(points[tried], values[tried])
        with torch.no_grad():
            scores = merit(torch.tensor(points)[:, None])
        scores[tried] = -torch.inf
        tried.append(int(scores.argmax()))
    return np.array(tried)


def tables():
    def row(file, target, sign):
        read = read_experiments(DATA / file, target)
        designs, values = averaged(read.inputs, sign * read.outcomes)

        def score(strategy, seeds):
            return _timed(lambda seed: shortfall(values, strategy(seed)).mean(), seeds)

        yield f"{len(values):,}"
        yield score(lambda seed: _shuffled(values, seed)[:50], 200).split(" (")[0]
        shared = 8 if len(values) > 1000 else 24  # BoTorch takes long on a large table
        yield score(lambda seed: _replay(designs, values, seed), 200).split(" (")[0]
        yield shared
        yield score(lambda seed: _replay(designs, values, seed), shared)
        yield score(lambda seed: _replay_with_botorch(designs, values, seed), shared)

    title = "Shortfall of the best so far, averaged over 50 experiments (time of a run)"
    header = [
        "Table",
        "Designs",
        "Random, 200 seeds",
        "bayesband, 200 seeds",
        "Shared seeds",
        "bayesband",
        "BoTorch",
    ]
    found = {name: case for name, case in TABLES.items() if (DATA / case[0]).exists()}
    table(title, header, ((name, *row(*case)) for name, case in found.items()))
