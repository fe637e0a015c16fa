"""Shortest and longest paths."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.graph import Graph
from bayesband.oracles.base import Oracle
from bayesband.oracles.feasibility import mark
from bayesband.oracles.paths.routes import Routes
from bayesband.oracles.paths.search import dijkstra, sweep
from bayesband.validation.arrays import NON_NEGATIVE, REAL, ArrayLike


@routine
def _is_route(
    run: int,
    action: Array,
    network: tuple[Array, Array, Array],
    ends: tuple[int, int],
    unused: Array,
    feasible: Array,
) -> None:
    """Walk from the source. Along a route, exactly one unused edge leads on from each node."""
    if not feasible[run]:
        return
    starts, heads, edges = network
    node, left, ways = ends[0], mark(action, run, unused, True), 1
    while node != ends[1] and ways == 1:
        ways, taken = 0, 0
        for arc in range(starts[node], starts[node + 1]):
            if unused[run, edges[arc]]:
                ways, taken = ways + 1, arc
        if ways == 1:
            unused[run, edges[taken]] = False
            node, left = heads[taken], left - 1
    mark(action, run, unused, False)
    feasible[run] = node == ends[1] and left == 0


class _PathOracle(Oracle):
    def __init__(self, graph: Graph, source: Hashable, target: Hashable, maximize: bool) -> None:
        self.routes = Routes(graph, source, target)
        self.graph, self.source, self.target = graph, source, target
        super().__init__(maximize, graph.num_edges, REAL if self.routes.acyclic else NON_NEGATIVE)

    def most_arms(self, num_arms: int) -> int:
        return self.routes.most_edges

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        routes = self.routes
        starts, arcs = (routes.starts, routes.arcs) if routes.acyclic else routes.mirrored()
        # Unsigned indices spare compiled code its test for a negative one at every access.
        network = tuple(program.constant(part.astype(np.uint32)) for part in (starts, *arcs))
        found = program.buffer(len(starts) - 1), program.buffer(len(starts) - 1, dtype=torch.int64)
        action = self.new_action(program, scores.shape[1])
        flag = program.flag(
            f"target {self.target!r} is unreachable from {self.source!r} over the available edges"
        )
        inputs = scores, available, network, found
        if routes.acyclic:
            program.launch(sweep, *inputs, -self.sign, action, flag)
        else:
            # A node enters a heap once for each arc that shortens the way to it.
            room = len(routes.arcs.edges) + 1
            heaps = program.buffer(2, room), program.buffer(2, room, dtype=torch.uint32)
            ends = 2 * routes.source, 2 * routes.target + 1
            program.launch(dijkstra, *inputs, ends, heaps, action, flag)
        return action

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        routes, unused = self.routes, program.buffer(self.graph.num_edges, dtype=torch.bool)
        parts = routes.starts, routes.arcs.heads, routes.arcs.edges
        network = tuple(program.constant(part.astype(np.int64)) for part in parts)
        ends = routes.source, routes.target
        program.launch(_is_route, action, network, ends, unused, feasible)

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self.routes.source, self.routes.target, *self.routes.arcs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.graph!r}, {self.source!r}, {self.target!r})"


class ShortestPath(_PathOracle):
    """The edges of the cheapest route, in travel order. It never crosses one of the graph's zones.

    Scores are costs. A directed acyclic graph takes any, in one pass of dynamic programming. On
    any other they must be at least 0, for bidirectional Dijkstra.

    Args:
        graph: A `Graph`, whose edges are the arms.
        source: The label of the node where every route starts.
        target: The label of the node where it ends.

    Examples:
        >>> roads = bb.Graph([("home", "bridge"), ("bridge", "work"), ("home", "work")])
        >>> bb.ShortestPath(roads, "home", "work")([4.0, 5.0, 12.0])
        tensor([0, 1])
    """

    def __init__(self, graph: Graph, source: Hashable, target: Hashable) -> None:
        super().__init__(graph, source, target, maximize=False)


class LongestPath(_PathOracle):
    """The edges of the route with the greatest total score, in travel order.

    Args:
        dag: A directed acyclic `Graph`, whose edges are the arms.
        source: The label of the node where every route starts.
        target: The label of the node where it ends.

    Examples:
        >>> dag = bb.Graph([("a", "b"), ("b", "c"), ("a", "c")])
        >>> bb.LongestPath(dag, "a", "c")([0.2, 0.3, 0.9])
        tensor([2])
    """

    def __init__(self, dag: Graph, source: Hashable, target: Hashable) -> None:
        super().__init__(dag, source, target, maximize=True)
        if not self.routes.acyclic:
            raise ValueError("LongestPath needs a directed acyclic graph, but this one has a cycle")
        self._dag = dag
