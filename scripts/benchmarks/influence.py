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


def power_law_graph(num_edges, seed=0, power=3):
    """Each end of each edge is node i with a chance that falls as i^(-2/3); 10 edges a node.

    With a `power` of 1, all nodes are as likely.
    """
    ends = (num_edges // 10 * np.random.default_rng(seed).random((num_edges, 2)) ** power).astype(
        int
    )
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


def _weighted_graphs():
    """Each with its name, weighting and probabilities, and its ten nodes of highest degree."""
    for name, graph in _graphs():
        hubs = np.argsort(-np.bincount(graph.tails))[:10].tolist()
        uniform = np.random.default_rng(0).uniform(0, 0.1, graph.num_edges)
        for weighting, p in (("1/in-degree", graph.inverse_in_degrees()), ("U(0, 0.1)", uniform)):
            yield graph, name, weighting, p, hubs


def cascades():
    for graph, name, weighting, p, hubs in _weighted_graphs():
        ours = Work(partial(bb.expected_spread, graph, p, [graph.nodes[it] for it in hubs]), 1000)
        peers = {
            peer: Work(partial(build(graph, p, hubs), 200), 200)
            for peer, build in (("CyNetDiff", _cynetdiff), ("pynetim", _pynetim))
        }
        seconds = dict(zip(peers, Row("", *peers.values(), turns=1).measure(), strict=True))
        faster = min(seconds, key=seconds.get)
        yield Row(f"a cascade, {name}, p = {weighting}", ours, peers[faster], faster, 3, turns=3)


def seeds():
    for graph, name, weighting, p, hubs in _weighted_graphs():
        for k, count in zip((10, 50), _SUBSIM_IN_CASCADES[weighting], strict=True):
            oracle = bb.InfluenceMaximization(graph, k)
            spread = bb.expected_spread(graph, p, oracle(p), 4000)
            label = f"{k} seeds, {name}, p = {weighting}; spread {spread:,.0f}"
            if name == "Facebook":
                stand_in = Work(partial(_cynetdiff(graph, p, hubs), count))
                yield Row(label, Work(partial(oracle, p)), stand_in, "SUBSIM, in cascades", 4)
            else:
                yield Row(label, Work(partial(oracle, p)), turns=3)
