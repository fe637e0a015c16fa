"""Gabillon et al. (2013) on finding a taste in few questions, and replay of a real log."""

import numpy as np
import pandas as pd
from benchmarks.harness import DATA

import bayesband as bb
from bayesband.problems import AdaptiveCoverage
from reproductions.report import final_regret, table, with_error


def _problems(runs):
    folder = DATA / "ml-latest-small"
    if folder.is_dir():
        tables = bb.read_ratings(folder / "ratings.csv"), pd.read_csv(folder / "movies.csv")
        for k in (2, 4, 8):
            yield f"MovieLens genres, k={k}", AdaptiveCoverage.from_ratings(*tables, k)
    rng = np.random.default_rng(0)
    chances, covers = rng.random((runs, 50)), rng.random((50, 200)) < 0.1
    yield "50 items, uniform, k=5", AdaptiveCoverage(chances, covers, 5, weights=[1 / 200] * 200)
    chances = rng.beta(1, 9, (runs, 100))
    covers = rng.random((100, 300)) < rng.uniform(0.01, 0.2, (100, 1))
    problem = AdaptiveCoverage(chances, covers, 8, weights=[1 / 300] * 300)
    yield "100 items, Beta(1, 9), k=8", problem


def coverage():
    def row(name, problem, rounds, runs):
        size, rest = problem.num_arms, (problem.gain, problem.k)
        learners = (
            bb.algorithms.oasm(size, *rest),
            bb.AdaptiveSubmodular(bb.BetaBernoulli(size), bb.Thompson(), *rest),
            bb.default_policy(problem),
        )
        regrets = [final_regret(problem, learner, rounds, runs) for learner in learners]
        return name, *map(with_error, regrets), f"{regrets[2].mean() / regrets[0].mean():.2f}"

    header = ["Problem", "OASM", "Thompson", "Default", "Default / OASM"]
    for rounds, runs in ((1000, 400), (10_000, 100), (100_000, 20)):
        rows = (row(*named, rounds, runs) for named in _problems(runs))
        table(f"Adaptive coverage: {rounds:,} episodes, {runs} runs", header, rows)


def open_bandit():
    path = DATA / "obd" / "random" / "men" / "men.csv"
    if not path.exists():
        print(f"Skipped: {path} is missing\n")
        return
    log = bb.read_log(path)
    default = bb.Policy(bb.BetaBernoulli(34, None, None), bb.GuardedThompson(), bb.TopK(3))
    policies = {
        "GuardedThompson, learned prior": default,
        "CombUCB1": bb.algorithms.comb_ucb1(34, bb.TopK(3)),
    }

    def row(name, rows, rate, interval):
        ends = " to ".join(f"{end:.2%}" for end in interval)
        return name, f"{rows:,}", round(rate * rows), f"{rate:.2%}", ends

    results = {name: bb.replay(policy, log) for name, policy in policies.items()}
    rows = [row(name, r.matched, r.estimate, r.interval) for name, r in results.items()]
    own = results["CombUCB1"]
    rows.append(row("The logging policy", own.logged_rows, own.logged_rate, own.logged_interval))
    header = ["Policy", "Rows", "Clicks", "Click rate", "95% interval"]
    table("Replay on the Open Bandit Dataset", header, rows)
