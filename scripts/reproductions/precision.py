"""The error of float32 tables, against float64 on the same data."""

import copy

import numpy as np
import torch

import bayesband as bb
from reproductions.report import final_regret, table, with_error

_POINTS = np.random.default_rng(0).random((2000, 6))
_FEATURES = np.random.default_rng(1).normal(size=(2000, 32)) / 32**0.5
_SMOOTH, _LINEAR = np.sin(3 * _POINTS).sum(1) / 2 - 2, _FEATURES @ np.linspace(-1, 1, 32)


def _models(noise):
    from gpytorch.kernels import MaternKernel, RBFKernel

    yield "GP, Matérn", bb.GaussianProcess(_POINTS, MaternKernel(), noise), _SMOOTH
    yield "GP, RBF", bb.GaussianProcess(_POINTS, RBFKernel(), noise), _SMOOTH
    yield "linear", bb.BayesianLinear(_FEATURES, 1.0, noise), _LINEAR


def _largest_errors(wide, truth, noise):
    narrow, chance = copy.deepcopy(wide).to(torch.float32), np.random.default_rng(2)
    for arm in chance.permutation(len(truth))[:500]:
        value = chance.normal(truth[arm], noise)
        for posterior in (wide, narrow):
            posterior.update(arm, value)
            posterior.quantile(0.9)  # as a policy would, which keeps the variances up to date

    def read(it):
        draws, paths = (
            f(10, torch.Generator().manual_seed(0)) for f in (it.sample, it.sample_paths)
        )
        return it.mean, it.variance.sqrt(), draws, paths()

    pairs = zip(read(wide), read(narrow), strict=True)
    return [f"{((a - b) / wide.variance.sqrt()).abs().max():.0e}" for a, b in pairs]


def _regrets():
    for name, posterior, truth in _models(0.1):
        problem = bb.problems.Gaussian(truth, bb.TopK(1), 0.1)
        for rule in (bb.Thompson(), bb.UCB(4.0)):
            policy = bb.Policy(posterior, rule, bb.TopK(1))
            wide, narrow = (
                final_regret(problem, policy.to(dtype), 200, 20)
                for dtype in (torch.float64, torch.float32)
            )
            same = int((wide == narrow).sum())
            yield name, type(rule).__name__, with_error(wide), with_error(narrow), same


def errors():
    table(
        "Largest error over 2,000 arms after 500 observations, in posterior standard deviations",
        ["Model", "Noise", "Mean", "Standard deviation", "Draws", "Paths"],
        (
            (name, noise, *_largest_errors(posterior, truth, noise))
            for noise in (0.1, 0.005, 1e-4)
            for name, posterior, truth in _models(noise)
        ),
    )
    header = ["Model", "Acquisition", "float64", "float32", "Equal runs"]
    table("Regret of 20 runs of 200 rounds, with a noise of 0.1", header, _regrets())
