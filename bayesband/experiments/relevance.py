"""How hard influence is to learn on a forest: the measure C* of IMLinUCB's bound."""

from __future__ import annotations

import math
from itertools import combinations, islice

import numpy as np

from bayesband.graph import Graph, as_graph
from bayesband.oracles.influence.nodes import checked_probabilities
from bayesband.validation.arrays import ArrayLike, as_count

MOST_WORK = 10**9
"""The most seed sets times nodes."""
_NUMBERS_PER_CHUNK = 1 << 21


def max_observed_relevance(graph: Graph, probabilities: ArrayLike | str, k: int = 1) -> float:
    """The maximum observed relevance C* of a forest, from IMLinUCB's bound (Wen et al. 2017).

    It is the greatest sqrt(sum over edges of N^2 P), over all sets of k seeds. N counts the nodes
    that a seed reaches through the edge without passing another seed, and P is the probability that
    the edge's start is influenced.

    Args:
        graph: A `Graph` that is a forest without its directions. A link may have an edge each way.
        probabilities: Each edge's probability: [E], one number for all, "1/in-degree",
            or a name in `graph.edge_data`.
        k: The number of seeds. Every set is tried, so sets times nodes may be at most 10^9.
    """
    probs, size = checked_probabilities(as_graph(graph), probabilities), graph.num_nodes
    if probs.ndim != 1:
        raise ValueError(f"probabilities must be [E], but has shape {probs.shape}")
    if as_count(k, "k") > size:
        raise ValueError(f"k={k} is above the number of nodes, {size}")
    if math.comb(size, min(k, size - k, 30)) * size > MOST_WORK:
        raise ValueError(f"sets of {k} times {size:,} nodes are above the limit of {MOST_WORK:,}")
    tails, heads, edges = graph.arcs()
    arcs = dict(zip(zip(tails.tolist(), heads.tolist(), strict=True), probs[edges], strict=True))
    links = {frozenset(arc) for arc in arcs}
    if len(arcs) < len(edges) or len(links) != size - graph.count_components("weak"):
        raise ValueError("the graph must be a forest, with no loops or parallel edges")
    order, sets, best = _leaves_first(links, size), combinations(range(size), k), 0.0
    while chunk := list(islice(sets, _NUMBERS_PER_CHUNK // size + 1)):
        is_seed = np.zeros((size, len(chunk)), bool)
        is_seed[np.array(chunk).T, np.arange(len(chunk))] = True
        best = max(best, _squared_relevance(order, arcs, is_seed).max())
    return math.sqrt(best)


def _leaves_first(links: set[frozenset[int]], size: int) -> list[tuple[int, int]]:
    """Each link both ways, as (u, v) after every (w, u) but (v, u)."""
    others: list[set[int]] = [set() for _ in range(size)]
    for u, v in links:
        others[u].add(v)
        others[v].add(u)
    inward, leaves = [], [node for node in range(size) if len(others[node]) == 1]
    for leaf in leaves:
        if others[leaf]:
            parent = others[leaf].pop()
            others[parent].remove(leaf)
            inward.append((leaf, parent))
            leaves += [parent] * (len(others[parent]) == 1)
    return inward + [(v, u) for u, v in reversed(inward)]


def _squared_relevance(
    order: list[tuple[int, int]], arcs: dict[tuple[int, int], float], is_seed: np.ndarray
) -> np.ndarray:
    """For each column of `is_seed` [nodes, sets], by one message each way along every link.

    u tells v three things of its own side: the hazard that it influences v, whether a seed has a
    path to v, and how many nodes v would have a path to. `heard` adds up a node's messages.
    """
    heard = np.zeros((len(is_seed), 3, is_seed.shape[1]))
    sent: dict[tuple[int, int], np.ndarray] = {}
    for u, v in order:
        hazard, paths, beyond = heard[u] - sent.get((v, u), 0.0)
        reached = np.where(is_seed[u], 1.0, -np.expm1(-hazard))
        sent[u, v] = np.stack(
            [
                -np.log((1 - reached * arcs.get((u, v), 0.0)).clip(1e-30)),
                ((u, v) in arcs) & (is_seed[u] | (paths > 0)),
                ((v, u) in arcs) * ~is_seed[u] * (1 + beyond),
            ]
        )
        heard[v] += sent[u, v]
    influenced = np.where(is_seed, 1.0, -np.expm1(-heard[:, 0]))
    return np.sum([sent[u, v][1] * sent[v, u][2] ** 2 * influenced[u] for u, v in arcs], 0)
