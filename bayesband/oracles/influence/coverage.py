"""Probabilistic maximum coverage: which k sources reach the most targets."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.heap import heap_pop, heap_push
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.graph import Adjacency, Graph, as_graph
from bayesband.oracles.base import is_available
from bayesband.oracles.feasibility import plan_capacities
from bayesband.oracles.influence.nodes import GREEDY_RATIO, NO_NODE_AVAILABLE, NodeOracle


@routine
def _take(node: int, network: tuple[Array, ...], probs: Array, missed: Array) -> float:
    """Lower the probability that each target is missed, and return by how much in all."""
    starts, targets, edges = network
    gain = 0.0
    for slot in range(starts[node], starts[node + 1]):
        hit = missed[targets[slot]] * probs[edges[slot]]
        missed[targets[slot]] -= hit
        gain += hit
    return gain


@routine
def _gain(node: int, network: tuple[Array, ...], probs: Array, missed: Array) -> float:
    """What `_take` would return. Edges to one target are adjacent, and share what is left of it."""
    starts, targets, edges = network
    gain, left, previous = 0.0, 0.0, -1
    for slot in range(starts[node], starts[node + 1]):
        left = left if targets[slot] == previous else missed[targets[slot]]
        hit, previous = left * probs[edges[slot]], int(targets[slot])
        gain, left = gain + hit, left - hit
    return gain


@routine
def _cover_greedily(
    run: int,
    network: tuple[Array, ...],
    scores: Array,
    available: Array,
    scratch: tuple[Array, ...],
    action: Array,
    flag: Array,
) -> None:
    """Gains only fall as nodes are taken, so only the head of the heap needs a fresh one."""
    missed, keys, nodes = scratch[0][run], scratch[1][run], scratch[2][run]
    probs, starts, size = scores[run], network[0], 0
    for node in range(missed.shape[0]):
        missed[node] = 1.0
    for node in range(missed.shape[0]):
        if starts[node] < starts[node + 1] and is_available(available, run, node):
            heap_push(keys, nodes, size, -_gain(node, network, probs, missed), node)
            size += 1
    if size == 0:
        flag[0] = 1
    for slot in range(action.shape[1]):
        action[run, slot] = -1
        while size and action[run, slot] < 0:
            node, size = heap_pop(keys, nodes, size)[1], size - 1
            gain = _gain(node, network, probs, missed)
            if size == 0 or -gain <= keys[0]:
                _take(node, network, probs, missed)
                action[run, slot] = node
            else:
                heap_push(keys, nodes, size, -gain, node)
                size += 1


@routine
def _covered(
    run: int, network: tuple[Array, ...], action: Array, means: Array, missed: Array, out: Array
) -> None:
    starts, targets, _ = network
    total = 0.0
    for slot in range(action.shape[1]):
        is_new = action[run, slot] >= 0
        for earlier in range(slot):
            is_new &= action[run, earlier] != action[run, slot]
        if is_new:
            total += _take(action[run, slot], network, means[row_of(means, run)], missed[run])
    for slot in range(action.shape[1]):
        node = max(action[run, slot], 0)
        for own in range(starts[node], starts[node + 1]):
            missed[run, targets[own]] = 1.0
    out[run] = total


class Coverage(NodeOracle):
    """Probabilistic maximum coverage: the k sources that reach the most targets in expectation.

    The scores are the edges' probabilities p, and sources S are worth the sum over targets v of
    1 - prod(1 - p[u, v] for u in S) (Chen, Wang and Yuan 2013). Lazy greedy chooses them, best
    first, and reaches at least 1 - 1/e of the best value. Actions and `available` name nodes.

    Args:
        graph: A `Graph` whose edges, the arms, each run from a source to a target. A label may
            name both a source and a target.
        k: How many sources to choose.

    Examples:
        >>> audiences = bb.Graph([("news", 1), ("news", 2), ("sport", 2), ("film", 3)])
        >>> bb.Coverage(audiences, k=2)([0.9, 0.9, 0.8, 0.5])
        ['news', 'film']
    """

    guarantee = GREEDY_RATIO

    def __init__(self, graph: Graph, k: int) -> None:
        both = [] if as_graph(graph).directed else np.intersect1d(graph.tails, graph.heads).tolist()
        if both:
            raise ValueError(
                f"node {graph.nodes[both[0]]!r} is first in one undirected edge and second in "
                "another; list every edge from its source to its target"
            )
        by_target = np.argsort(graph.heads, kind="stable")
        ends = graph.tails[by_target], graph.heads[by_target]
        self.network = Adjacency.of(*ends, by_target, graph.num_nodes)
        self._is_source = np.diff(self.network.starts) > 0
        super().__init__(graph, k, self._is_source.sum(), "sources")

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        size, network = self.graph.num_nodes, tuple(map(program.constant, self.network))
        scratch = (
            program.buffer(size),
            program.buffer(size),
            program.buffer(size, dtype=torch.int64),
        )
        action, flag = self.new_action(program, size), program.flag(NO_NODE_AVAILABLE)
        program.launch(_cover_greedily, network, scores, available, scratch, action, flag)
        return action

    def plan_value(self, program: Program, action: Tensor, means: Tensor) -> Tensor:
        network, out = tuple(map(program.constant, self.network)), program.buffer()
        missed = program.buffer(self.graph.num_nodes, fill=1.0)
        program.launch(_covered, network, action, means, missed, out)
        return out

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        plan_capacities(program, action, self._is_source, np.array([0, self.k]), feasible)

    def __repr__(self) -> str:
        return f"Coverage({self.graph!r}, k={self.k})"
