"""A study on two worker processes against the same study on one core."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import bayesband as bb
from benchmarks.bandits import attractions
from benchmarks.harness import Row, Work


def rows():
    ranking, chance = bb.problems.Ranking(attractions(16, 4), 4), np.random.default_rng(0)
    actions = chance.normal(size=(1000, 10)) / 3
    linear = bb.problems.linear(chance.normal(size=10) / 3, actions)
    studies = {
        "ranking 4 of 16": (ranking, bb.default_policy(ranking), 400, 20_000),
        "LinTS, 1,000 actions": (linear, bb.algorithms.lin_ts(actions, v=1.0), 2000, 500),
    }
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, (problem, policy, runs, rounds) in studies.items():
            study = partial(bb.simulate, problem, policy, rounds=rounds, runs=runs, progress=False)
            works = (Work(partial(study, executor=it), calls_per_turn=1) for it in (pool, None))
            label = f"simulate {name}, {runs:,} runs of {rounds:,} rounds, two processes"
            yield Row(label, *works, "no executor", 1.7, turns=3)
