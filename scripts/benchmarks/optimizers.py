"""Test functions, and Bayesian optimization loops that start from the same random points."""

import math
import warnings
from importlib import import_module

import numpy as np
import pandas as pd
import torch

import bayesband as bb
from benchmarks.harness import Row, Work

STARTS = 10
_HARTMANN_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_HARTMANN_RATES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


# Each takes a point of the unit cube, and has the least value 0.
def branin(u):
    x, y = 15 * u[0] - 5, 15 * u[1]
    valley = y - 5.1 * x * x / (4 * math.pi**2) + 5 * x / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10 - 0.397887


def hartmann(u):
    return 3.32237 - _HARTMANN_WEIGHTS @ np.exp(
        -(_HARTMANN_RATES * (u - _HARTMANN_CENTRES) ** 2).sum(1)
    )


def levy(u):
    w = 1 + (20 * u - 11) / 4
    inner = ((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(math.pi * w[:-1] + 1) ** 2)).sum()
    return (
        math.sin(math.pi * w[0]) ** 2
        + inner
        + (w[-1] - 1) ** 2 * (1 + math.sin(2 * math.pi * w[-1]) ** 2)
    )


def _start(function, dimensions, noise, seed):
    chance = np.random.default_rng(seed)
    points = chance.random((STARTS, dimensions))

    def measure(u):
        return function(u) + noise * chance.normal()

    return list(points), [measure(u) for u in points], measure


def with_bayesband(function, dimensions, noise, steps, seed):
    """Each loop returns all the points that it tried."""
    points, values, measure = _start(function, dimensions, noise, seed)
    optimizer = bb.Optimizer(dict.fromkeys(range(dimensions), (0, 1)), maximize=False, seed=seed)
    optimizer.tell(pd.DataFrame(points), values)
    for _ in range(steps):
        row = optimizer.ask()
        points.append(row.to_numpy()[0])
        optimizer.tell(row, measure(points[-1]))
    return points


def after_3000_results():
    """The rows of a step on noisy Hartmann-6. Each is timed over 64, of which one pays for a new
    Cholesky factor."""
    chance = np.random.default_rng(0)
    table = pd.DataFrame(chance.random((10_000, 6)))

    def tell(optimizer, rows):
        optimizer.tell(rows, [hartmann(u) + 0.05 * chance.normal() for u in rows.to_numpy()])

    def steps(space):
        optimizer = bb.Optimizer(space, maximize=False, seed=0)
        tell(optimizer, table[:3000])
        return Work(lambda: tell(optimizer, optimizer.ask()), calls_per_turn=64)

    for name, space in ("6 ranges", dict.fromkeys(table, (0, 1))), ("a table of 10,000", table):
        yield Row(f"Optimizer step at n=3,000, {name}", steps(space), turns=1, most_seconds=0.35)


def with_optuna(function, dimensions, noise, steps, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    points, values, measure = _start(function, dimensions, noise, seed)
    ranges = {str(i): optuna.distributions.FloatDistribution(0, 1) for i in range(dimensions)}
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    for point, value in zip(points, values, strict=True):
        params = dict(zip(ranges, point, strict=True))
        study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=value))
    for _ in range(steps):
        trial = study.ask(ranges)
        points.append(np.array([trial.params[name] for name in ranges]))
        study.tell(trial, measure(points[-1]))
    return points


def botorch_improvement(points, values, package="botorch"):
    """LogEI for a maximum under a freshly fitted SingleTaskGP, for inputs in the unit cube.

    botorch-rust, whose package is "botorch_rs", has the same calls.
    """
    acquisition, fit, models = (
        import_module(f"{package}.{name}") for name in ("acquisition", "fit", "models")
    )
    mlls = import_module("gpytorch.mlls" if package == "botorch" else f"{package}.mlls")
    values = torch.tensor(np.array(values))[:, None]
    model = models.SingleTaskGP(torch.tensor(np.array(points)), values)
    fit.fit_gpytorch_mll(mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    return acquisition.LogExpectedImprovement(model, values.max())


def with_botorch(function, dimensions, noise, steps, seed, package="botorch"):
    optimize_acqf = import_module(f"{package}.optim").optimize_acqf
    points, values, measure = _start(function, dimensions, noise, seed)
    cube = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, dimensions)
    torch.manual_seed(seed)
    for _ in range(steps):
        with warnings.catch_warnings(action="ignore"):
            merit = botorch_improvement(points, -np.array(values), package)
            points.append(
                optimize_acqf(merit, cube, 1, num_restarts=10, raw_samples=512)[0][0].numpy()
            )
        values.append(measure(points[-1]))
    return points
