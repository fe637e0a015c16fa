"""IMLinUCB on stars and rays, and the learners of influence on whole networks."""

from itertools import product

import numpy as np
from benchmarks.harness import DATA
from benchmarks.influence import power_law_graph

import bayesband as bb
from reproductions.report import final_regret, table, with_error

_SIZES = 8, 16, 32
_PUBLISHED = {("star", 0.8): 2.040, ("ray", 0.8): 2.488, ("star", 0.7): 2.056, ("ray", 0.7): 2.467}


def _tree_regret(shape, size, p, share):
    graph = getattr(bb.problems, shape)(size)
    parts = graph, 1, np.eye(graph.num_edges)
    c = bb.algorithms.im_lin_ucb(*parts, horizon=10_000).acquisition.beta ** 0.5
    policy = bb.algorithms.im_lin_ucb(*parts, c=share * c)
    return final_regret(bb.problems.Influence(graph, p, 1), policy, 10_000, 3)


def stars_and_rays():
    def rows():
        for share, ((shape, p), published) in product((1, 0.1), _PUBLISHED.items()):
            regrets = [_tree_regret(shape, size, p, share) for size in _SIZES]
            exponent = np.polyfit(np.log(_SIZES), np.log([r.mean() for r in regrets]), 1)[0]
            yield share, shape, p, *map(with_error, regrets), f"{published} → {exponent:.2f}"

    header = "Share of c", "Graph", "p", *(f"{size} nodes" for size in _SIZES), "Exponent"
    table("IMLinUCB on stars and rays", header, rows())


def networks():
    file = DATA / "snap/facebook_combined.txt"
    graph = bb.read_graph(file, False).to_directed() if file.exists() else power_law_graph(200_000)
    size, chance = graph.num_edges, np.random.default_rng(0)
    truths = {"1/in-degree": "1/in-degree", "U(0, 0.1)": chance.uniform(0, 0.1, size)}
    problems = [bb.problems.Influence(graph, p, 10) for p in truths.values()]
    oracle, features = problems[0].oracle, bb.edge_features(graph)
    policies = {
        "CUCB": bb.algorithms.cucb(size, oracle),
        "Thompson, flat prior": bb.algorithms.comb_ts(size, oracle),
        "IMLinUCB": bb.algorithms.im_lin_ucb(graph, 10, features, horizon=1000),
        "IMLinTS": bb.algorithms.im_lin_ts(graph, 10, features),
        "Logistic Thompson": bb.Policy(bb.BayesianLogistic(features, 10.0), bb.Thompson(), oracle),
        "Default": bb.default_policy(problems[0]),
    }

    def cell(problem, policy):
        results = bb.simulate(problem, policy, rounds=1000, runs=1, records=1, progress=False)
        return f"{results.regret['policy'].item():,.0f} in {results.seconds['policy']:.0f} s"

    rows = ((name, *(cell(it, policy) for it in problems)) for name, policy in policies.items())
    table(f"1,000 rounds with 10 seeds on {graph}", ("Policy", *truths), rows)
