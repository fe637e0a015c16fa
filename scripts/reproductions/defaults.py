"""`default_policy` against the best algorithm of each problem's paper."""

from itertools import product

import numpy as np

import bayesband as bb
from bayesband import algorithms, problems
from reproductions import clicks, paths
from reproductions.report import final_regret, table, with_error

_HEADER = ["Problem", "Rounds", "Algorithm", "Its regret", "Default", "Worst run", "Ratio"]


def _kl_ucb(problem):
    policy = bb.Policy(
        bb.BetaBernoulli(problem.num_arms), bb.KLUCB(), problem.oracle, problem.feedback
    )
    return "CascadeKL-UCB" if isinstance(problem.feedback, bb.Cascade) else "dcmKL-UCB", policy


def _comb_ucb1(problem):
    most = problem.outcome_range.high
    return "CombUCB1", algorithms.comb_ucb1(problem.num_arms, problem.oracle, max_outcome=most)


def _cells(label, rounds, name, theirs, ours):
    ratio = float(ours.mean() / theirs.mean())
    shown = f"{ratio:.2f}" if ratio <= 0.5 else f"**{ratio:.2f}**"
    return (
        label,
        f"{rounds:,}",
        name,
        with_error(theirs),
        with_error(ours),
        f"{ours.max():,.0f}",
        shown,
    )


def _compare(label, problem, rival, rounds, runs=100):
    name, policy = rival(problem)
    # Another seed than the one under which the default's constants were chosen.
    regrets = [
        final_regret(problem, p, rounds, runs, 1) for p in (policy, bb.default_policy(problem))
    ]
    return _cells(label, rounds, name, *regrets)


def _published():
    for setting in clicks.CASCADE:
        yield _compare(f"Cascade {setting}", problems.two_level_ranking(*setting), _kl_ucb, 100_000)
    settings = [(items, k, gap, 0.8) for (items, gap), k in product(clicks.DEPENDENT, (2, 4, 8))]
    for *setting, stop in [*settings, (16, 4, 0.15, 0.5)]:
        problem = problems.two_level_ranking(*setting, stop=stop)
        yield _compare(f"Dependent clicks {tuple(setting)}, stop {stop}", problem, _kl_ucb, 100_000)
    for m, gap in product((1, 2, 4, 7), paths.GRID):
        yield _compare(f"Grid m = {m}, gap {gap}", problems.grid(m, gap), _comb_ucb1, 100_000, 40)
    chain, learner = paths.chain_problem()
    yield _compare("Adversarial chain", chain, lambda _: ("Gyorgy et al.", learner), 10_000, 30)
    for means, k in (
        ([0.7, 0.6, 0.5, 0.4, 0.3], 2),
        ([0.15, 0.12, 0.1] + [0.05] * 9 + [0.03] * 8, 3),
    ):
        problem = problems.Bernoulli(means, bb.TopK(k))
        thompson = "Thompson", algorithms.comb_ts(len(means), problem.oracle)
        yield _compare(
            f"Multiple plays, {k} of {len(means)}", problem, lambda _, t=thompson: t, 10_000, 400
        )
    for rounds in (1, 150):
        both = [
            paths.linear_regret(30, 200, 100, m, rounds)
            for m in (paths.comb_lin_ts, bb.default_policy)
        ]
        yield _cells("Linear grid m = 30, d = 200", rounds, "CombLinTS", *both)


def _untuned():
    rng = np.random.default_rng(1)
    rankings = [
        ("4 of 30 items, rates under 1%", rng.uniform(0, 0.01, (40, 30)), 4, 200_000),
        ("3 of 20 items, 2% against 0.5%", [0.02] * 3 + [0.005] * 17, 3, 100_000),
        ("5 of 100 items, rates uniform", rng.uniform(0, 0.5, (40, 100)), 5, 50_000),
        ("10 of 1,000 items, Beta(1, 40)", rng.beta(1, 40, (10, 1000)), 10, 50_000),
        ("5 of 1,000 items, log-normal", 0.01 * rng.lognormal(0, 0.8, (10, 1000)), 5, 50_000),
        ("4 of 1,000 items, 20% against 5%", [0.2] * 4 + [0.05] * 996, 4, 50_000),
    ]
    for label, attraction, k, rounds in rankings:
        problem = problems.Ranking(attraction, k)
        yield _compare(label, problem, _kl_ucb, rounds, problem.runs or 20)
    for size, k, gap in ((12, 3, 0.3), (50, 5, 0.5), (100, 25, 2.5)):
        label = f"{size // k} paths of {k} correlated edges"
        yield _compare(label, problems.disjoint_paths(size, k, gap), _comb_ucb1, 50_000)
    dag = problems.grid_graph(5)
    longest, means = bb.LongestPath(dag, (0, 0), (5, 5)), rng.uniform(0.1, 0.9, (40, 60))
    together = problems.Bernoulli(means, longest, groups=np.arange(60) // 15)
    streets = bb.Graph([(u, v) for u in range(12) for v in range(u)], directed=False)
    costs, prices = rng.lognormal(5, 0.5, (40, 66)), np.linspace(0.1, 1, 10)
    others = [
        ("Grid, edges correlated by district", together),
        ("Matching 8 x 6", problems.Bernoulli(rng.random((40, 48)), bb.Matching(8, 6))),
        (
            "Knapsack of 30",
            problems.Bernoulli(means[:, :30], bb.Knapsack(rng.uniform(1, 9, 30), 25)),
        ),
        (
            "Spanning tree, real costs",
            problems.Uniform(0 * costs, 2 * costs, bb.SpanningTree(streets)),
        ),
    ]
    for label, problem in others:
        yield _compare(label, problem, _comb_ucb1, 20_000, 40)
    ucb = bb.Policy(bb.BetaBernoulli(10), bb.UCB1(), bb.TopK(1), weights=prices)
    yield _compare(
        "Pricing", problems.pricing(prices, np.exp(-2 * prices)), lambda _: ("UCB1", ucb), 20_000
    )
    actions, theta = (
        x / np.linalg.norm(x, axis=1, keepdims=True)
        for x in (rng.normal(size=(n, 5)) for n in (200, 40))
    )
    for label, given in (("Linear, 200 actions", actions), ("Linear, unit ball", None)):
        oful = "LinUCB", algorithms.lin_ucb(5 if given is None else given, 0.3)
        yield _compare(label, problems.linear(theta, given, 0.3), lambda _, o=oful: o, 10_000, 40)


def first_example():
    """The problem on the README's first screen."""

    def thompson(problem):
        parts = bb.BetaBernoulli(problem.num_arms), bb.Thompson(), problem.oracle, problem.feedback
        return "Thompson", bb.Policy(*parts)

    problem = problems.two_level_ranking(16, 4, 0.15)
    rows = (_compare("Ranking 4 of 16", problem, it, 100_000) for it in (thompson, _kl_ucb))
    table("The default over 100 runs", _HEADER, rows)


def published():
    table("The default on published problems", _HEADER, _published())


def untuned():
    table("The default on problems that played no part in choosing it", _HEADER, _untuned())
