"""Seeded families of worlds whose arms have no features, for `robustness`."""

from typing import NamedTuple

import numpy as np
from benchmarks.harness import DATA

import bayesband as bb
from bayesband import problems

ROADS = DATA / "tntp"
_ROWS = 20_000  # of the tables from which outcomes of any distribution are replayed


class World(NamedTuple):
    label: str
    problem: problems.Problem
    rounds: int
    runs: int
    blind: problems.Problem | None = None
    """The same problem without its features."""
    batch: int = 1
    """Outcomes are held back until this many rounds are over."""


def _streets(nodes):
    return bb.Graph([(u, v) for u in range(nodes) for v in range(u)], directed=False)


def _grid_routes(side):
    return bb.ShortestPath(problems.grid_graph(side), (0, 0), (side, side))


def _log_normal(rng, means, sigma, rows=_ROWS):
    return means * rng.lognormal(-(sigma**2) / 2, sigma, (rows, len(means)))


def rates(rng):
    for low, high, size, k, rounds, runs in (
        (0.001, 0.005, 6, 1, 50_000, 12),
        (0.005, 0.05, 40, 4, 10_000, 12),
        (0.05, 0.3, 10, 1, 5000, 60),
        (0.3, 0.7, 3, 1, 5000, 100),
        (0.01, 0.99, 200, 10, 2000, 12),
        (0.9, 0.99, 20, 2, 5000, 40),
    ):
        problem = problems.Bernoulli(rng.uniform(low, high, (runs, size)), bb.TopK(k))
        yield World(f"{k} of {size}, {low:.1%} to {high:.1%}", problem, rounds, runs)


def clicks(rng):
    yield World("Cascade, 4 of 50", problems.Ranking(rng.beta(1, 20, (16, 50)), 4), 5000, 16)
    problem = problems.Ranking(rng.beta(2, 8, (24, 20)), 3, 0.6)
    yield World("Dependent clicks, 3 of 20", problem, 5000, 24)
    prices = np.linspace(1, 10, 8)
    demand = np.exp(-prices / rng.uniform(2, 6, (3, 1)))
    yield World("Prices of 3 products", problems.pricing(prices, demand), 5000, 24)


def normal(rng):
    for label, oracle, size, noise, rounds, runs in (
        ("1 of 5", bb.TopK(1), 5, 2.0, 3000, 100),
        ("1 of 30", bb.TopK(1), 30, 1.0, 3000, 40),
        ("5 of 300", bb.TopK(5), 300, 1.0, 2000, 10),
        ("Spanning tree", bb.SpanningTree(_streets(9)), 36, 1.5, 2000, 24),
        ("Grid route", _grid_routes(5), 60, 2.0, 2000, 24),
    ):
        problem = problems.Gaussian(rng.normal(20, 1, (runs, size)), oracle, noise)
        yield World(label, problem, rounds, runs)


def mostly_zero(rng):
    def sales(prices, demand):
        return prices * (rng.random((_ROWS, len(prices))) < demand)

    prices = np.array([2.0, 8, 100])
    table = sales(prices, [0.3, 0.1, 0.02])
    yield World("The dearest of 3 prices", problems.Replay(table, bb.TopK(1)), 20_000, 40)
    prices = np.geomspace(5, 200, 8)
    table = sales(prices, 0.5 * np.exp(-prices / rng.uniform(15, 40)))
    yield World("A middle one of 8 prices", problems.Replay(table, bb.TopK(1)), 10_000, 30)
    for size, k, rate, runs in ((5, 1, 0.02, 40), (40, 4, 0.1, 12)):
        baskets = _log_normal(rng, rng.lognormal(4, 0.5, size), 0.8)
        table = baskets * (rng.random(baskets.shape) < rate * rng.lognormal(0, 0.5, size))
        label = f"Baskets of {rate:.0%} of visitors, {k} of {size}"
        yield World(label, problems.Replay(table, bb.TopK(k)), 10_000, runs)


def log_normal(rng):
    for label, oracle, size, sigma, rounds, runs in (
        ("1 of 8", bb.TopK(1), 8, 1.0, 5000, 50),
        ("1 of 8", bb.TopK(1), 8, 2.0, 10_000, 30),
        ("5 of 50", bb.TopK(5), 50, 1.5, 4000, 16),
        ("Grid route", _grid_routes(4), 40, 1.2, 3000, 24),
    ):
        problem = problems.Replay(_log_normal(rng, rng.lognormal(3, 0.5, size), sigma), oracle)
        yield World(f"{label}, sigma {sigma}", problem, rounds, runs)


def outliers(rng):
    for label, oracle, size, share, jumps in (
        ("1 of 10, both ways", bb.TopK(1), 10, 0.01, (-30, 30)),
        ("1 of 10, downward", bb.TopK(1), 10, 0.01, (-50, -20)),
        ("3 of 30 costs, upward", bb.TopK(3, maximize=False), 30, 0.005, (50, 100)),
    ):
        table = rng.normal(rng.normal(100, 1, size), 1, (_ROWS, size))
        table += rng.choice(jumps, table.shape) * (rng.random(table.shape) < share)
        yield World(label, problems.Replay(table, oracle), 5000, 30)


def correlated(rng):
    yield World("6 paths of 5 edges", problems.disjoint_paths(30, 5, 0.5), 5000, 24)
    problem = problems.disjoint_actions(rng.uniform(0.3, 0.7, 4), 20, correlated=True)
    yield World("4 actions of 20 arms", problem, 3000, 16)
    routes = bb.LongestPath(problems.grid_graph(4), (0, 0), (4, 4))
    means, districts = rng.uniform(0.1, 0.9, (24, 40)), np.arange(40) // 10
    yield World("Grid by district", problems.Bernoulli(means, routes, groups=districts), 3000, 24)
    problem = problems.disjoint_actions([0.5, 0.7, 0.9], 25)
    yield World("3 actions of 25 alike arms", problem, 3000, 16)


def _trip(rng, file, has_map, rounds, runs):
    """Between two far zones, on roads that are slower than free flow by unknown factors."""
    graph = bb.read_graph(ROADS / file)
    free = graph.edge_data["free_flow_time"].numpy()
    zones = min(graph.num_nodes, 38 if "Anaheim" in file else 387)
    pairs = (rng.choice(zones, 2, replace=False) + 1 for _ in range(5))
    oracles = [bb.ShortestPath(graph, *pair.tolist()) for pair in pairs]
    oracle = max(oracles, key=lambda it: len(it(free)))
    minutes = free * (1 + rng.exponential(0.5, len(free)))
    problem = problems.Uniform(0.5 * minutes, 1.5 * minutes, oracle)
    problem.prior = bb.NormalGamma(len(free), free) if has_map else None
    return World(file.partition("/")[0], problem, rounds, runs)


def _trips(rng, has_map):
    if not ROADS.exists():
        print(f"Roads are skipped: {ROADS} is missing.\n")
        return
    yield _trip(rng, "SiouxFalls/SiouxFalls_net.tntp", has_map, 2000, 16)
    for _ in range(2):
        yield _trip(rng, "Anaheim/Anaheim_net.tntp", has_map, 1500, 4)
    yield _trip(rng, "Chicago-Sketch/ChicagoSketch_net.tntp", has_map, 1000, 3)


def roads(rng):
    return _trips(rng, has_map=False)


def mapped_roads(rng):
    return _trips(rng, has_map=True)


def late(rng):
    for label, table, k, batch in (
        ("Rates, 1 of 10", rng.random((_ROWS, 10)) < rng.uniform(0.1, 0.5, 10), 1, 100),
        ("Rates, 3 of 40", rng.random((_ROWS, 40)) < rng.beta(2, 20, 40), 3, 250),
        ("Normal, 2 of 20", rng.normal(rng.normal(0, 1, 20), 2, (_ROWS, 20)), 2, 50),
    ):
        problem = problems.Replay(table.astype(float), bb.TopK(k))
        yield World(f"{label}, every {batch} rounds", problem, 2500, 24, batch=batch)


def heavy_tails(rng):
    for label, draw in (
        ("Pareto 1.5", lambda size: rng.pareto(1.5, size) / 2),
        ("Pareto 2.5", lambda size: rng.pareto(2.5, size) * 1.5),
        ("Student 2", lambda size: 1 + rng.standard_t(2, size)),
    ):
        table = rng.uniform(1, 3, 12) * draw((_ROWS, 12))
        yield World(f"{label}, 2 of 12", problems.Replay(table, bb.TopK(2)), 5000, 30)


def counts(rng):
    table = rng.poisson(rng.gamma(2, 0.05, 15), (_ROWS, 15))
    yield World("Poisson, 1 of 15", problems.Replay(table, bb.TopK(1)), 8000, 24)
    table = rng.negative_binomial(0.2, 0.2 / (0.2 + rng.gamma(4, 1, 24)), (_ROWS, 24))
    shelves = bb.PartitionMatroid(np.arange(24) // 6, 1)
    yield World("Overdispersed, 4 shelves", problems.Replay(table, shelves), 4000, 24)
    table = rng.binomial(4, rng.beta(8, 2, 25), (_ROWS, 25)) + 1
    yield World("Stars, 3 of 25", problems.Replay(table, bb.TopK(3)), 3000, 24)


def rare_losses(rng):
    def claims(size, rate):
        losses = _log_normal(rng, rng.lognormal(6, 0.6, size), 0.5)
        return losses * (rng.random(losses.shape) < rate * rng.lognormal(0, 0.5, size))

    problem = problems.Replay(claims(8, 0.03), bb.TopK(1, maximize=False))
    yield World("Claims, 1 of 8", problem, 10_000, 24)
    problem = problems.Replay(claims(28, 0.1), bb.SpanningTree(_streets(8)))
    yield World("Outages, spanning tree", problem, 3000, 20)
    problem = problems.Replay(rng.uniform(20, 60, 40) + claims(40, 0.05), _grid_routes(4))
    yield World("Jams, grid route", problem, 3000, 20)


def assignments(rng):
    means = rng.lognormal(0, 0.6, (16, 30))
    problem = problems.Gaussian(means, bb.Matching(6, 5), means * rng.uniform(0.2, 2, 30))
    yield World("Matching, unequal noise", problem, 3000, 16)
    problem = problems.Bernoulli(rng.beta(2, 10, (16, 32)), bb.Matching(8, 4))
    yield World("Matching, rates", problem, 4000, 16)
    costs = rng.uniform(1, 9, 20)
    means = costs * rng.uniform(0.5, 1.5, (12, 20))
    problem = problems.Uniform(0 * means, 2 * means, bb.Knapsack(costs, 25))
    yield World("Knapsack", problem, 2000, 12)
    problem = problems.Gaussian(rng.normal(size=(16, 50)), bb.TopK(5), 0.01)
    yield World("Almost no noise, 5 of 50", problem, 2000, 16)


def common_shocks(rng):
    table = rng.normal(rng.normal(0, 0.5, 30), 1, (_ROWS, 30)) + rng.normal(0, 2, (_ROWS, 1))
    yield World("One market, 5 of 30", problems.Replay(table, bb.TopK(5)), 3000, 24)
    table = _log_normal(rng, rng.uniform(5, 15, 60), 0.3) * rng.lognormal(0, 0.4, (_ROWS, 1))
    yield World("Weather, grid route", problems.Replay(table, _grid_routes(5)), 2000, 20)
    sectors = rng.normal(0, 1.5, (_ROWS, 4)).repeat(6, 1)
    table = rng.normal(rng.normal(0, 0.4, 24), 0.5, (_ROWS, 24)) + sectors
    yield World("Sectors, 6 of 24", problems.Replay(table, bb.TopK(6)), 3000, 24)


TUNED_ON = rates, clicks, normal, mostly_zero, log_normal, outliers, correlated, roads
TUNED_ON += mapped_roads, late
"""The default's constants were chosen on these families, under other seeds than the panel's."""
HELD_OUT = heavy_tails, counts, rare_losses, assignments, common_shocks
