"""Cascades and seed selection, on the public graphs if they are there and on generated ones."""

import array
from functools import partial

import numpy as np
import pandas as pd

import bayesband as bb
from benchmarks.harness import DATA, Row, Work

# SUBSIM (C++, epsilon 0.01) is not on PyPI. On Facebook it takes as long as this many cascades of
# CyNetDiff, for k = 10 and 50.
_SUBSIM_IN_CASCADES = {"1/in-degree": (58, 84), "U(0, 0.1)": (350, 520)}
_FILES = {
    "Facebook": "snap/facebook_combined.txt",
    "Enron": "snap/Email-Enron.txt",
    "NetHEPT": "nethept/hep.txt",
}


def power_law_graph(num_edges, seed=0):
    """Each end of each edge is node i with a chance that falls as i^(-2/3); 10 edges a node."""
    ends = (num_edges // 10 * np.random.default_rng(seed).random((num_edges, 2)) ** 3).astype(int)
    return bb.Graph(ends)


def _graphs():
    for name, file in _FILES.items():
        if (DATA / file).exists():
            yield name, bb.read_graph(DATA / file, directed=False).to_directed()
    yield "200,000 generated edges", power_law_graph(200_000)


def _cynetdiff(graph, p, seeds):
    from cynetdiff.models import IndependentCascadeModel

    starts, heads, edges = graph.outgoing
    arrays = array.array("I", starts[:-1]), array.array("I", heads)
    model = IndependentCascadeModel(*arrays, activation_probs=array.array("f", p[edges]))
    model.set_seeds(seeds)

    def cascades(count):
        for _ in range(count):
            model.reset_model()
            model.advance_until_completion()

    return cascades


def _pynetim(graph, p, seeds):
    from pynetim import IMGraph, IndependentCascadeModel

    # It keeps one of several parallel edges, so they are merged into one that fires as often.
    missed = pd.Series(1 - p).groupby([graph.tails, graph.heads]).prod()
    network = IMGraph(missed.index.tolist(), (1 - missed).tolist(), renumber=False)
    model = IndependentCascadeModel(network, set(seeds))
    return lambda count, network=network: model.run_monte_carlo_diffusion(count)


def rows():
    for name, graph in _graphs():
        hubs = np.argsort(-np.bincount(graph.tails))[:10].tolist()
        uniform = np.random.default_rng(0).uniform(0, 0.1, graph.num_edges)
        for weighting, p in (("1/in-degree", graph.inverse_in_degrees()), ("U(0, 0.1)", uniform)):
            label = f"{name}, p = {weighting}"
            ours = partial(bb.expected_spread, graph, p, [graph.nodes[hub] for hub in hubs])
            peers = {"CyNetDiff": _cynetdiff(graph, p, hubs), "pynetim": _pynetim(graph, p, hubs)}
            for peer, cascades in peers.items():
                works = Work(ours, 1000), Work(partial(cascades, 200), 200)
                yield Row(f"cascade, {label}", *works, peer, 2, turns=3)
            for k, count in zip((10, 50), _SUBSIM_IN_CASCADES[weighting], strict=True):
                oracle = bb.InfluenceMaximization(graph, k)
                spread = bb.expected_spread(graph, p, oracle(p), 4000)
                title, work = f"{k} seeds, {label} (spread {spread:,.0f})", Work(partial(oracle, p))
                if name == "Facebook":
                    stand_in = Work(partial(peers["CyNetDiff"], count))
                    yield Row(title, work, stand_in, "SUBSIM, in cascades", 2)
                else:
                    yield Row(title, work, turns=3)
    for edges in (1_000_000, 10_000_000):
        graph = power_law_graph(edges)
        for label, p in (("1/in-degree", graph.inverse_in_degrees()), ("0.99", 0.99)):
            work = Work(partial(bb.InfluenceMaximization(graph, 50), p), calls_per_turn=1)
            yield Row(f"50 seeds, {edges:,} generated edges, p = {label}", work, turns=1)
