"""float32 against float64, on the CPU."""

from functools import partial

import numpy as np
import torch

import bayesband as bb
from benchmarks.bandits import live_round
from benchmarks.gaussian_processes import steps_from_480_points
from benchmarks.harness import Row, Work


def _paths(kernel, dtype):
    pool = np.random.default_rng(0).random((10_000, 6))
    posterior = bb.GaussianProcess(pool[:1000], kernel, 0.1)
    posterior.update(range(1000), np.sin(pool[:1000]).sum(1))
    paths = posterior.sample_paths(1000, dtype=dtype)
    return Work(partial(paths.top_k, 10, pool), calls_per_turn=1)


def _linear(num_arms, dtype):
    features = np.random.default_rng(0).normal(size=(num_arms, 32))
    policy = bb.Policy(bb.BayesianLinear(features, 1.0, 1.0), bb.Thompson(), bb.TopK(10), seed=0)
    return Work(live_round(policy.to(dtype), features[:, 0].__getitem__))


def rows():
    from gpytorch.kernels import MaternKernel

    kernel = MaternKernel().double()
    kernel.lengthscale = 0.5
    steps = {"GP-UCB": bb.algorithms.gp_ucb, "GP Thompson": bb.algorithms.gp_ts}
    works = {
        **{
            f"{name} step, pool of 10,000, n=500": partial(steps_from_480_points, make, kernel)
            for name, make in steps.items()
        },
        "top 10 of 1,000 sample paths at 10,000 points, n=1,000": partial(_paths, kernel),
        **{
            f"linear Thompson round, {size:,} arms, d=32": partial(_linear, size)
            for size in (1000, 100_000)
        },
    }
    for label, work in works.items():
        yield Row(f"float32 {label}", work(torch.float32), work(torch.float64), "float64", turns=3)
