"""Studies on two processes, with metrics and with late feedback, against the plain study."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import bayesband as bb
from benchmarks.bandits import attractions
from benchmarks.harness import Row, Work


def with_options():
    chance = np.random.default_rng(0)
    problems = {
        "ranking 4 of 16": bb.problems.Ranking(attractions(16, 4), 4),
        "10 of 1,000": bb.problems.Bernoulli(chance.beta(1, 9, 1000), bb.TopK(10)),
        "a 10x10 matching": bb.problems.Gaussian(chance.normal(size=100), bb.Matching(10, 10)),
    }
    options = {
        "four metrics": {"metrics": ["reward", "optimal", "pulls", "actions"]},
        "delay=50": {"delay": 50},
        "batch=100": {"batch": 100},
    }
    for name, problem in problems.items():
        rounds, policy = 200_000 // (problem.num_arms + 4) + 2000, bb.default_policy(problem)
        study = partial(bb.simulate, problem, policy, rounds=rounds, runs=20, progress=False)
        for option, settings in options.items():
            works = (Work(partial(study, **it), 20 * rounds) for it in (settings, {}))
            yield Row(f"simulate {name}, {option}", *works, "without", turns=3)


def on_processes():
    ranking, chance = bb.problems.Ranking(attractions(16, 4), 4), np.random.default_rng(0)
    actions = chance.normal(size=(1000, 10)) / 3
    linear = bb.problems.linear(chance.normal(size=10) / 3, actions)
    studies = {
        "ranking 4 of 16": (ranking, bb.default_policy(ranking), 400, 10_000),
        "LinTS, 1,000 actions": (linear, bb.algorithms.lin_ts(actions, v=1.0), 2000, 500),
    }
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, (problem, policy, runs, rounds) in studies.items():
            study = partial(bb.simulate, problem, policy, rounds=rounds, runs=runs, progress=False)
            works = (Work(partial(study, executor=it), calls_per_turn=1) for it in (pool, None))
            label = f"simulate {name}, {runs:,} runs of {rounds:,} rounds, two processes"
            yield Row(label, *works, "no executor", turns=2)
