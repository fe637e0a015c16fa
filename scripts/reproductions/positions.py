"""The default under position-based clicks and under stops by item, on instances not tuned on."""

import numpy as np

import bayesband as bb
from bayesband import algorithms
from reproductions.report import final_regret, table, with_error

ROUNDS, INSTANCES = 10_000, 100
# Items, positions, and the greatest attraction.
SHAPES = (6, 3, 0.5), (12, 4, 0.9), (15, 5, 0.3), (20, 3, 0.08), (40, 8, 0.4)
# The instance of gaudel/ranking_bandits.
ATTRACTION = 0.3, 0.2, 0.15, 0.15, 0.15, 0.1, 0.05, 0.05, 0.01, 0.01
EXAMINATION = 1, 0.75, 0.6, 0.3, 0.1


def _instances(rng):
    yield "Gaudel's, 5 of 10 (tuned on)", np.tile(ATTRACTION, (200, 1)), EXAMINATION
    for size, k, top in SHAPES:
        examination = np.sort(rng.uniform(0.1, 1, k))[::-1].copy()
        yield f"{k} of {size}, rates to {top:g}", top * rng.random((INSTANCES, size)), examination


def position_based():
    def row(name, attraction, examination):
        (runs, size), k = attraction.shape, len(examination)
        problem = bb.problems.Ranking(attraction, k, examination=examination)
        policies = (
            bb.default_policy(problem),
            algorithms.pbm_ts(size, k, examination),
            algorithms.pbm_ucb(size, k, examination),
            algorithms.top_rank(size, k, horizon=ROUNDS),
            algorithms.cascade_kl_ucb(size, k),
        )
        return name, *(with_error(final_regret(problem, it, ROUNDS, runs)) for it in policies)

    header = "Problem", "Default", "PBM-TS", "PBM-UCB", "TopRank", "CascadeKL-UCB"
    rows = (row(*it) for it in _instances(np.random.default_rng(2027)))
    table("Position-based clicks: regret after 10,000 rounds", header, rows)


def stops_by_item():
    rng = np.random.default_rng(2027)

    def row(size, k, top):
        attraction, stop = rng.random((2, INSTANCES, size))
        problem = bb.problems.Ranking(top * attraction, k, item_stop=stop)
        policies = bb.default_policy(problem), algorithms.dcm_kl_ucb(size, k)
        regrets = (final_regret(problem, it, ROUNDS, INSTANCES) for it in policies)
        return f"{k} of {size}, rates to {top:g}", *map(with_error, regrets)

    header = "Problem", "Default", "dcmKL-UCB"
    table("Stops by item: regret after 10,000 rounds", header, (row(*it) for it in SHAPES))
