"""Adaptive coverage and replay of a log, against plain NumPy versions."""

from itertools import cycle

import numpy as np
import pandas as pd

import bayesband as bb
from benchmarks.bandits import settled, simulation
from benchmarks.harness import Row, Work

_NAMES = "OASM", "Thompson"


def _world(num_items, num_elements, density):
    rng = np.random.default_rng(0)
    return rng.uniform(0.1, 0.4, num_items), rng.random((num_items, num_elements)) < density


def _users(chances):
    return cycle((np.random.default_rng(1).random((997, len(chances))) < chances).tolist())


def _ours(name, gain, k):
    rule = {"OASM": bb.UCB1(2.0), "Thompson": bb.Thompson()}[name]
    return bb.AdaptiveSubmodular(bb.BetaBernoulli(gain.num_items), rule, gain, k, seed=0)


def _live(learner, chances):
    users = _users(chances)

    def episode():
        user = next(users)
        for _ in range(learner.k):
            item = learner.ask().item()
            learner.tell(item, user[item])

    return settled(episode)


def _plain(name, chances, covers, k, with_regret):
    """One run, with no input checks. Gains are computed again only after a yes."""
    matrix, users, rng = covers.astype(float), _users(chances), np.random.default_rng(0)
    counts, sums, totals = np.ones(len(chances)), np.zeros(len(chances)), matrix.sum(1)
    t = regret = 0

    def play(scores, user):
        items, value, gains, left = [], 0.0, totals, np.ones(matrix.shape[1])
        for _ in range(k):
            worth = scores * gains
            worth[items] = -1
            items.append(item := int(worth.argmax()))
            value += chances[item] * gains[item]
            if user[item] and len(items) < k:
                left[covers[item]] = 0
                gains = matrix @ left
        return items, value

    def episode():
        nonlocal t, regret
        t, user = t + 1, next(users)
        if name == "OASM":
            scores = sums / counts + np.sqrt(2 * np.log(t) / counts)
        else:
            scores = rng.beta(sums + 1, counts - sums)
        items, value = play(scores, user)
        if with_regret:
            regret += play(chances, user)[1] - value
        counts[items] += 1
        sums[items] += [user[item] for item in items]

    return settled(episode)


def episodes():
    for size, elements, density, k in ((19, 500, 0.15, 4), (200, 5000, 0.02, 10)):
        chances, covers = _world(size, elements, density)
        problem = bb.problems.AdaptiveCoverage(chances, covers, k)
        for name in _NAMES:
            setting = f"{name}, L={size}, M={elements:,}, K={k}"
            yield Row(
                f"a live episode, {setting}",
                _live(_ours(name, problem.gain, k), chances),
                _plain(name, chances, covers, k, with_regret=False),
                "plain NumPy",
            )
            yield Row(
                f"simulate {setting}, per run and episode",
                simulation(problem, _ours(name, problem.gain, k), rounds=40_000 // size, runs=20),
                _plain(name, chances, covers, k, with_regret=True),
                "plain NumPy",
            )


def replays():
    rng, rows, size = np.random.default_rng(0), 1_000_000, 34
    items, positions = rng.integers(size, size=rows), rng.integers(3, size=rows)
    clicks = rng.random(rows) < rng.uniform(0, 0.01, size)[items]
    log = pd.DataFrame({"item": items, "position": positions, "reward": clicks})
    policy = bb.Policy(bb.BetaBernoulli(size), bb.Thompson(), bb.TopK(3))
    first_rows = log[:10_000].to_numpy(dtype=int).tolist()

    def row_by_row():
        shapes = np.ones((2, size))
        for item, position, click in first_rows:
            if np.argsort(rng.beta(*shapes))[position] == item:
                shapes[click, item] += 1

    yield Row(
        "replay Thompson, L=34, K=3, a million rows, per row",
        Work(lambda: bb.replay(policy, log), rows),
        Work(row_by_row, len(first_rows)),
        "plain NumPy, asking for every row",
    )
