"""Later algorithms beside their authors' code, and the default against adversaries."""

import itertools
import math
import time
from functools import partial

import numpy as np

import bayesband as bb
from bayesband import algorithms, problems
from reproductions import changing, positions
from reproductions.report import final_regret, table, with_error

ROUNDS, RUNS = 10_000, 10


def _timed(problem, policy, rounds, runs):
    final_regret(problem, policy, 10, runs)
    start = time.process_time()
    regret = final_regret(problem, policy, rounds, runs)
    return with_error(regret), f"{(time.process_time() - start) / (rounds * runs) * 1e6:,.1f} µs"


def _m_set(size, k, in_phases):
    """The instances of diku-dk/CombSemiBandits, with a gap of 1/4."""
    means, oracle = np.where(np.arange(size) < k, 0.375, 0.625), bb.TopK(k, maximize=False)
    if not in_phases:
        return problems.Bernoulli(means, oracle)
    is_high = [int(math.log(t) / math.log(1.1)) % 10 < 5 for t in range(1, 3001)]
    return problems.Drifting(means + np.where(is_high, 0.375, -0.375)[:, None], oracle, 1)


def authors_code():
    """Their figures are from running that code on one core of the machine that timed ours."""
    halves = problems.disjoint_actions([0.7, 0.9], 50)
    three = problems.Bernoulli([0.55] * 3 + [0.4] * 7, bb.TopK(3))
    hybrid, boosted = algorithms.hybrid_ftrl, algorithms.bg_cts
    clicks = problems.Ranking(positions.ATTRACTION, 5, examination=positions.EXAMINATION)
    changes, tuning = changing.first_problem(), {"horizon": 5000, "changes": 4}

    def ranker(make, **options):
        return lambda size, oracle: make(size, oracle.k, **options)

    pbm_ucb, pbm_ts = (
        ranker(it, examination=positions.EXAMINATION)
        for it in (algorithms.pbm_ucb, algorithms.pbm_ts)
    )
    glr = partial(algorithms.glr_klucb, **tuning)
    cases = [
        ("Hybrid FTRL, 5 of 10", _m_set(10, 5, False), hybrid, 3000, "145 ± 8, 149 µs"),
        ("the same, in phases", _m_set(10, 5, True), hybrid, 3000, "136 ± 4, 150 µs"),
        ("Hybrid FTRL, 3 of 16", _m_set(16, 3, False), hybrid, 3000, "306 ± 7, 207 µs"),
        ("BG-CTS, two actions of 50", halves, boosted, 10_000, "368 ± 7, 47 µs"),
        ("ESCB, the same", halves, partial(algorithms.escb, log_log=52), 10_000, "272 ± 10, 48 µs"),
        ("ESCB, 3 of 10", three, algorithms.escb, 5000, "121 ± 2, 18 µs"),
        ("PBM-UCB, 5 of 10", clicks, pbm_ucb, 5000, "241 ± 3, 57 µs"),
        ("TopRank", clicks, ranker(algorithms.top_rank, horizon=5000), 5000, "310 ± 9, 206 µs"),
        ("PBM-TS", clicks, pbm_ts, 5000, "69 ± 4, 1,024 µs"),
        ("GLR-klUCB, local", changes, glr, 5000, "76 ± 3, 182 µs"),
        ("GLR-klUCB, global", changes, partial(glr, restart="global"), 5000, "98 ± 2, 177 µs"),
    ]

    def row(name, problem, make, rounds, theirs):
        policy = make(problem.num_arms, problem.oracle)
        return name, f"{rounds:,}", theirs, ", ".join(_timed(problem, policy, rounds, 400))

    header = ["", "Rounds", "Their regret, and a round", "Ours"]
    table(
        "Beside the authors' code; ours is the mean of 400 runs",
        header,
        itertools.starmap(row, cases),
    )


def _losses(size, rng):
    """None of these was used to choose the defaults' constants."""
    t, shape = np.arange(ROUNDS)[:, None], (ROUNDS, size)
    waves = 0.25 * np.sin(2 * np.pi * (t / 1500 + rng.random(size)))
    yield "waves", (rng.random(shape) < rng.uniform(0.3, 0.7, size) + waves) * 1.0
    walk = rng.random(size) + rng.normal(0, 0.004, shape).cumsum(0)
    yield "random walks", np.abs((walk + 1) % 2 - 1)
    is_late = rng.permutation(size) < size // 3
    late = np.where(is_late, np.where(t < ROUNDS // 10, 0.9, 0.1), 0.4)
    yield "late bloomers", late + rng.uniform(-0.1, 0.1, shape)
    yield "mostly zeros", (rng.random(shape) < rng.uniform(0.005, 0.06, size)) * 1.0
    rush = 1 + (t % 24 < 4) * rng.uniform(0, 2, size)
    seconds = rng.uniform(200, 600, size) * rush * rng.lognormal(0, 0.4, shape)
    yield "seconds", seconds.copy()
    seconds[ROUNDS // 20] = 1e6
    yield "seconds, one wild round", seconds


def _oracles():
    grid = problems.grid(4, 0.5).oracle
    town = [(i, i + step) for i in range(16) for step in (1, 4) if (i % 4 < 3, i < 12)[step > 1]]
    yield "4 of 30", 30, bb.TopK(4, maximize=False)
    yield "Acyclic routes", 40, bb.ShortestPath(grid.graph, grid.source, grid.target)
    yield "Two-way routes", 24, bb.ShortestPath(bb.Graph(town, directed=False), 0, 15)
    yield "Spanning trees", 24, bb.SpanningTree(bb.Graph(town, directed=False))
    yield "Matchings", 24, bb.Matching(4, 6, maximize=False)


def _published(size, oracle):
    yield algorithms.ftpl(size, oracle)
    if isinstance(oracle, bb.TopK):
        yield algorithms.exp3m(size, oracle, horizon=ROUNDS)
        yield algorithms.hybrid_ftrl(size, oracle)
    if isinstance(oracle, bb.ShortestPath) and oracle.routes.acyclic:
        yield bb.AdversarialPath(oracle.graph, oracle.source, oracle.target)


def default():
    def rows():
        for number, (kind, size, oracle) in enumerate(_oracles()):
            for name, losses in _losses(size, np.random.default_rng(number)):
                problem, unit = problems.Adversarial(losses, oracle), max(losses.max(), 1)
                scaled = problems.Adversarial(losses / unit, oracle)
                thompson = bb.Policy(bb.NormalGamma(size), bb.Thompson(), oracle)
                regrets = [
                    final_regret(problem, bb.default_policy(problem), ROUNDS, RUNS).mean(),
                    unit
                    * min(
                        final_regret(scaled, policy, ROUNDS, RUNS).mean()
                        for policy in _published(size, oracle)
                    ),
                    final_regret(problem, thompson, ROUNDS, RUNS).mean(),
                ]
                yield kind, name, *(f"{regret:,.0f}" for regret in regrets)

    header = ["Actions", "Losses", "Default", "Best published, told the range", "Thompson"]
    table(f"Against an adversary: mean regret after {ROUNDS:,} rounds", header, rows())


def totals():
    def row(m):
        grid = problems.grid(m, 0.5).oracle
        graph, size = grid.graph, grid.num_arms
        means = np.random.default_rng(1).random(size)

        def regret(rule, oracle):
            problem = problems.Gaussian(means, oracle, 0.3, feedback=bb.Total())
            posterior = bb.BayesianLinear(np.eye(size), 1.0, 0.3 * math.sqrt(2 * m))
            policy = bb.Policy(posterior, rule, oracle, bb.Total())
            return ", ".join(_timed(problem, policy, 2000, 40))

        def routes_from(node):
            if node == graph.node_index(grid.target):
                return [[]]
            edges = np.flatnonzero(np.asarray(graph.tails) == node)
            return [[edge, *rest] for edge in edges for rest in routes_from(graph.heads[edge])]

        listed = "too many"
        if m <= 5:
            routes = routes_from(graph.node_index(grid.source))
            listed = regret(bb.UCB(4.0), bb.Enumerated(routes))
        others = regret(bb.UCB(4.0), grid), regret(bb.Thompson(), grid)
        return f"{math.comb(2 * m, m):,}", listed, *others

    header = ["Routes", "UCB over the list", "UCB by search", "Thompson"]
    title = "Totals of a route through a grid: regret after 2,000 rounds, and a round"
    table(title, header, map(row, (3, 5, 10)))
