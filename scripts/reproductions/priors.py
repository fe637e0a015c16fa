"""What a learned prior is worth, against a flat one and the true one."""

import numpy as np
from benchmarks.harness import DATA

import bayesband as bb
from reproductions.report import final_regret, table, with_error

ROUNDS, RUNS, ITEMS, SLOTS = 20_000, 20, 1000, 4
RATINGS = DATA / "ml-latest-small" / "ratings.csv"


def _ranking(alpha, beta):
    rates = np.random.default_rng(0).beta(alpha, beta, (RUNS, ITEMS))
    return bb.problems.Ranking(rates, SLOTS)


def _row(name, posterior, problem, rounds=ROUNDS):
    rules = bb.Thompson(), bb.GuardedThompson()
    policies = [bb.Policy(posterior, rule, problem.oracle, problem.feedback) for rule in rules]
    return name, *(with_error(final_regret(problem, policy, rounds, RUNS)) for policy in policies)


def _compare(title, problem, others, rounds=ROUNDS):
    size = problem.num_arms
    posteriors = {
        "`BetaBernoulli(L)`, flat": bb.BetaBernoulli(size),
        "`BetaBernoulli(L, None, None)`": bb.BetaBernoulli(size, None, None),
        "`HierarchicalBernoulli(L)`": bb.HierarchicalBernoulli(size),
    } | others
    rows = (_row(name, posterior, problem, rounds) for name, posterior in posteriors.items())
    table(title, ["Posterior", "Thompson", "GuardedThompson"], rows)


def shared():
    truth = {"The true prior": bb.BetaBernoulli(ITEMS, 2, 98)}
    _compare("Rates from Beta(2, 98) (expected: 4,120 flat, 2,220 true)", _ranking(2, 98), truth)


def grouped():
    groups = np.arange(ITEMS) % 10
    means = np.geomspace(0.002, 0.05, 10)[groups]
    alpha, beta = 8.0, 8.0 * (1 - means) / means
    others = {
        "`HierarchicalBernoulli(L, groups)`": bb.HierarchicalBernoulli(ITEMS, groups),
        "The same, with meaningless groups": bb.HierarchicalBernoulli(
            ITEMS, np.arange(ITEMS) // 100
        ),
        "The true prior": bb.BetaBernoulli(ITEMS, alpha, beta),
    }
    _compare("Ten groups with mean rates from 0.2% to 5%", _ranking(alpha, beta), others)


def two_levels():
    problem = bb.problems.two_level_ranking(256, SLOTS, 0.15)
    _compare("4 items at 20% among 252 at 5%", problem, {})


def movielens():
    if not RATINGS.exists():
        print(f"MovieLens is skipped: {RATINGS} is missing.\n")
        return
    problem = bb.problems.Ratings(bb.read_ratings(RATINGS), SLOTS)
    size, ranker = problem.num_arms, (bb.GuardedThompson(), problem.oracle, problem.feedback)
    policies = {
        "CascadeLinTS": bb.algorithms.cascade_lin_ts(problem.features, SLOTS),
        "`default_policy`": bb.default_policy(problem),
        "`BetaBernoulli(L, None, None)`": bb.Policy(bb.BetaBernoulli(size, None, None), *ranker),
        "`HierarchicalBernoulli(L)`": bb.Policy(bb.HierarchicalBernoulli(size), *ranker),
    }
    rows = ((n, with_error(final_regret(problem, p, ROUNDS, RUNS))) for n, p in policies.items())
    table(f"MovieLens, {SLOTS} of {size:,} films", ["Policy", "Regret"], rows)


def learned():
    for experiment in (shared, grouped, two_levels, movielens):
        experiment()
