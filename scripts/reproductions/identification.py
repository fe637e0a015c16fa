"""Whether identification errs as seldom as it promises, and what that costs in samples."""

import warnings

import numpy as np

import bayesband as bb
from bayesband import algorithms, problems
from reproductions.report import table, with_error

RUNS = 1000
GRID = problems.grid_graph(2)
STREETS = bb.Graph(GRID.endpoints(range(GRID.num_edges)), directed=False)


def learners(problem):
    parts = problem.num_arms, problem.oracle
    return {
        "CLUCB": algorithms.clucb(*parts, weights=problem.weights),
        "Top-two": algorithms.top_two_ts(*parts, weights=problem.weights),
    }


def panel():
    """Each problem, with a tolerance. Those with random means have their own in each run."""
    rng, top = np.random.default_rng(0), bb.TopK(3)
    route = bb.ShortestPath(STREETS, GRID.nodes[0], GRID.nodes[-1])
    rates = [0.7, 0.6, 0.5, 0.4, 0.3, 0.3, 0.2, 0.2, 0.1, 0.1]
    demand = [[0.8, 0.55, 0.2], [0.6, 0.2, 0.1]]

    def normal(size, oracle, centre, unit, noise=1.0):
        means = centre + unit * rng.normal(size=(RUNS, size))
        return problems.Gaussian(means, oracle, unit * noise), 0.2 * unit

    return {
        "3 of 10, 0/1": (problems.Bernoulli(rates, top), 0),
        "1 of 5, clicks near 2%": (problems.Bernoulli([0.04] + [0.02] * 4, bb.TopK(1)), 0),
        "Prices of two products, 0/1": (problems.pricing([10, 20, 30], demand), 0),
        "3 of 10, normal around 10⁹": normal(10, top, 1e9, 1e3),
        "3 of 10, noise from 0.01 to 3": normal(10, top, 0, 1, np.geomspace(0.01, 3, 10)),
        "Route, in seconds": normal(12, route, 600, 60),
        "Spanning tree, in units of 10⁻⁹": normal(12, bb.SpanningTree(STREETS), 0, 1e-9),
        "Matching, 3 by 3": normal(9, bb.Matching(3, 3), 5e4, 2e3),
        "Knapsack of 8": normal(8, bb.Knapsack([3, 4, 2, 5, 3, 1, 2, 4], 9), 20, 10),
    }


def fixed_confidence():
    def row(name, problem, tolerance):
        settings = {"tolerance": tolerance, "runs": RUNS, "progress": False}
        strict, loose = (
            bb.identify(problem, learners(problem), confidence=it, **settings) for it in (0.95, 0.5)
        )
        samples = (with_error(it.double()) for it in strict.samples.values())
        errors = (" / ".join(f"{x.sum()}" for x in it.wrong.values()) for it in (strict, loose))
        return name, *samples, *errors

    header = "Problem", "CLUCB's samples", "Top-two's", "Wrong at 0.95", "Wrong at 0.5"
    rows = (row(name, *it) for name, it in panel().items())
    table(f"Fixed confidence, {RUNS:,} runs each", header, rows)


def hard_cases():
    """Near ties, where any stop is almost a coin's toss, and outcomes that nothing was said of."""
    best, means = bb.TopK(1), np.array([1.0, 0.7, 0.5])
    prices, sales = np.array([2, 8, 100]), np.array([0.3, 0.1, 0.02])

    def sold(rng):
        return prices * (rng.random(3) < sales)

    def sampled(draw):
        return problems.Sampled(means, best, lambda rng: means * draw(rng))

    cases = {
        "Two normal arms, a hair apart": problems.Gaussian([0, 1e-6], best),
        "Two 0/1 arms, a hair apart": problems.Bernoulli([0.3, 0.300001], best),
        "Exponential": sampled(lambda rng: rng.exponential(size=3)),
        "Log-normal": sampled(lambda rng: rng.lognormal(-0.5, 1, 3)),
        "Poisson": problems.Sampled(5 * means, best, lambda rng: rng.poisson(5 * means)),
        "Rare large sales, with a little noise": problems.Sampled(
            prices * sales, best, lambda rng: sold(rng) + rng.normal(0, 0.01, 3)
        ),
        "Rare large sales": problems.Sampled(prices * sales, best, sold),
        "The same, with their range": problems.Sampled(
            prices * sales, best, sold, outcome_range=(0, 100)
        ),
    }

    def row(name, problem):
        runs = 200 if isinstance(problem, problems.Sampled) else RUNS
        settings = {"confidence": 0.95, "runs": runs, "max_samples": 10_000, "progress": False}
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            found = bb.identify(problem, learners(problem), **settings)
        counts = (found.finished, found.wrong)
        return name, runs, *(" / ".join(f"{x.sum()}" for x in it.values()) for it in counts)

    header = "Outcomes", "Runs", "Stopped within 10,000 samples", "Wrong at 0.95"
    table("Hard cases, CLUCB / top-two", header, map(row, cases, cases.values()))


def fixed_budget():
    def row(name, problem, tolerance):
        size = problem.num_arms
        policies = learners(problem) | {"Uniform": RoundRobin(size), "": bb.default_policy(problem)}
        settings = {"budget": 60 * size, "tolerance": tolerance, "runs": RUNS, "progress": False}
        found = bb.identify(problem, policies, **settings)
        return name, found.budget, *(f"{it:.1%}" for it in found.summary().error_rate)

    header = "Problem", "Samples", "CLUCB", "Top-two", "Every arm in turn", "`default_policy`"
    rows = (row(name, *it) for name, it in panel().items())
    table(f"Error rates under a fixed budget, {RUNS:,} runs each", header, rows)


class RoundRobin:
    batched = True

    def __init__(self, num_arms):
        self.num_arms = num_arms

    def reset(self, rng, runs):
        self.actions = np.tile(np.arange(self.num_arms), (runs, 1))

    def ask(self):
        return self.actions

    def tell(self, action, outcome):
        pass


def every():
    fixed_confidence()
    hard_cases()
    fixed_budget()
