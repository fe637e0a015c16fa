"""Shortest and longest paths."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike
from bayesband.backend.heap import heap_pop, heap_push
from bayesband.backend.intake import NON_NEGATIVE, REAL
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.graph import Graph
from bayesband.oracles.base import Oracle, is_available, pad_from
from bayesband.oracles.routes import Routes


@routine
def _start_search(distance: Array, source: int) -> None:
    for node in range(distance.shape[0]):
        distance[node] = math.inf
    distance[source] = 0.0


@routine
def _dijkstra(
    run: int,
    scores: Array,
    available: Array,
    network: tuple[Array, ...],
    found: tuple[Array, Array],
    heap: tuple[Array, Array],
) -> None:
    source, target, starts, _, heads, edges = network
    distance, last_arc, keys, nodes = found[0][run], found[1][run], heap[0][run], heap[1][run]
    _start_search(distance, source)
    keys[0], nodes[0], size = 0.0, source, 1
    while size > 0:
        reached, node = heap_pop(keys, nodes, size)
        size -= 1
        if reached >= distance[target]:
            break
        if reached > distance[node]:
            continue
        for arc in range(starts[node], starts[node + 1]):
            head, length = heads[arc], reached + scores[run, edges[arc]]
            if length < distance[head] and is_available(available, run, edges[arc]):
                distance[head], last_arc[head] = length, arc
                heap_push(keys, nodes, size, length, head)
                size += 1


@routine
def _sweep(
    run: int,
    scores: Array,
    available: Array,
    network: tuple[Array, ...],
    found: tuple[Array, Array],
    sign: float,
) -> None:
    """One pass over an acyclic network, whose arcs are in topological order."""
    source, _, _, tails, heads, edges = network
    distance, last_arc = found[0][run], found[1][run]
    _start_search(distance, source)
    for arc in range(edges.shape[0]):
        if is_available(available, run, edges[arc]):
            head, length = heads[arc], distance[tails[arc]] + sign * scores[run, edges[arc]]
            # Arithmetic in place of a branch, which random scores would mispredict half the time.
            last_arc[head] += (length < distance[head]) * (arc - last_arc[head])
            distance[head] = min(distance[head], length)


@routine
def _trace(
    run: int, network: tuple[Array, ...], found: tuple[Array, Array], action: Array, flag: Array
) -> None:
    source, target, _, tails, _, edges = network
    distance, last_arc = found
    length, node = 0, target
    if distance[run, target] == math.inf:
        flag[0] = 1
        node = source
    while node != source:
        action[run, length] = edges[last_arc[run, node]]
        node = tails[last_arc[run, node]]
        length += 1
    for i in range(length // 2):
        action[run, i], action[run, length - 1 - i] = action[run, length - 1 - i], action[run, i]
    pad_from(action, run, length)


class _PathOracle(Oracle):
    def __init__(self, graph: Graph, source: Hashable, target: Hashable, maximize: bool) -> None:
        self.routes = Routes(graph, source, target)
        self.graph, self.source, self.target = graph, source, target
        super().__init__(maximize, graph.num_edges, REAL if self.routes.acyclic else NON_NEGATIVE)

    def most_arms(self, num_arms: int) -> int:
        return self.routes.most_edges

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        routes = self.routes
        # Unsigned indices spare compiled code its test for a negative one at every access.
        tables = [program.constant(part.astype(np.uint32)) for part in (routes.starts, *routes.arcs)]
        network = routes.source, routes.target, *tables
        found = program.buffer(routes.num_nodes), program.buffer(routes.num_nodes, dtype=torch.int64)
        if routes.acyclic:
            program.launch(_sweep, scores, available, network, found, -1.0 if self.maximize else 1.0)
        else:
            # A node enters the heap once for each arc that shortens the way to it.
            room = len(routes.arcs.edges) + 1
            heap = program.buffer(room), program.buffer(room, dtype=torch.uint32)
            program.launch(_dijkstra, scores, available, network, found, heap)
        action = program.buffer(routes.most_edges, dtype=torch.int64, fill=-1)
        flag = program.flag(
            f"target {self.target!r} is unreachable from {self.source!r} over the available edges"
        )
        program.launch(_trace, network, found, action, flag)
        return action

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self.routes.source, self.routes.target, *self.routes.arcs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.graph!r}, {self.source!r}, {self.target!r})"


class ShortestPath(_PathOracle):
    """The edges of the cheapest route, in travel order. It never crosses one of the graph's zones.

    Scores must be at least 0 unless the graph is directed and acyclic.
    """

    def __init__(self, graph: Graph, source: Hashable, target: Hashable) -> None:
        super().__init__(graph, source, target, maximize=False)


class LongestPath(_PathOracle):
    """The edges of the route with the greatest total score, in travel order."""

    def __init__(self, dag: Graph, source: Hashable, target: Hashable) -> None:
        super().__init__(dag, source, target, maximize=True)
        if not self.routes.acyclic:
            raise ValueError("LongestPath needs a directed acyclic graph, but this one has a cycle")
