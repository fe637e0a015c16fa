"""Minimum and maximum spanning forests."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, Bits, routine
from bayesband.graph import Graph, as_graph
from bayesband.oracles.base import Oracle, is_available, pad_from
from bayesband.validation.arrays import ArrayLike


@routine
def _offer(costs: Array, choices: Array, tree: int, cost: float, slot: int) -> None:
    # Strictly less, so that equal costs rank by slot for every tree and no cycle can form.
    choices[tree] += (cost < costs[tree]) * (slot - choices[tree])
    costs[tree] = min(costs[tree], cost)


@routine
def _root(parents: Array, node: Bits) -> Bits:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@routine
def _boruvka(
    run: int,
    scores: Array,
    available: Array,
    sign: float,
    graph: tuple[Array, Array],
    scratch: tuple[Array, ...],
    action: Array,
    flag: Array,
) -> None:
    """Every tree takes its cheapest edge out, then joined trees are renumbered as one.

    There is no sort, and hardly a branch that depends on a score.
    """
    tails, heads, edges = scratch[0][run, 0], scratch[0][run, 1], scratch[0][run, 2]
    choices, parents, numbers = scratch[1][run, 0], scratch[1][run, 1], scratch[1][run, 2]
    costs = scratch[2][run]
    live, trees, length = 0, costs.shape[0], 0
    for edge in range(scores.shape[1]):
        tails[live], heads[live], edges[live] = graph[0][edge], graph[1][edge], edge
        live += (tails[live] != heads[live]) & is_available(available, run, edge)
    while live > 0:
        for tree in range(trees):
            costs[tree] = math.inf
        for slot in range(live):
            cost = -sign * scores[run, edges[slot]]
            _offer(costs, choices, tails[slot], cost, slot)
            _offer(costs, choices, heads[slot], cost, slot)
        roots = 0
        for tree in range(trees):
            parents[tree] = tree
            if costs[tree] < math.inf:
                slot = choices[tree]
                other = np.int64(tails[slot] ^ heads[slot]) ^ tree
                # Two trees that chose the same edge: the first is the root, the second adds it.
                if choices[other] == slot and tree < other:
                    numbers[tree] = roots
                    roots += 1
                else:
                    parents[tree] = other
                    action[run, length] = edges[slot]
                    length += 1
        for tree in range(trees):
            numbers[tree] = numbers[_root(parents, np.uint32(tree))]
        kept = 0
        for slot in range(live):
            tail, head = numbers[tails[slot]], numbers[heads[slot]]
            tails[kept], heads[kept], edges[kept] = tail, head, edges[slot]
            kept += tail != head
        live, trees = kept, roots
    if length == 0:
        flag[0] = 1
    pad_from(action, run, length)


@routine
def _is_forest(
    run: int, action: Array, graph: tuple[Array, Array], parents: Array, feasible: Array
) -> None:
    own = parents[run]
    for node in range(own.shape[0]):
        own[node] = node
    for slot in range(action.shape[1]):
        edge = action[run, slot]
        if feasible[run] and edge >= 0:
            tail, head = _root(own, graph[0][edge]), _root(own, graph[1][edge])
            own[tail], feasible[run] = head, tail != head


class SpanningTree(Oracle):
    """The edges of a minimum or maximum spanning tree, by Borůvka's algorithm.

    The direction of the edges is ignored. Where the available edges leave the graph disconnected,
    the action is a spanning forest.

    Args:
        graph: A `Graph`, whose edges are the arms.
        maximize: Whether the greatest total score is best. By default scores are costs.

    Examples:
        >>> triangle = bb.Graph([("a", "b"), ("b", "c"), ("a", "c")], directed=False)
        >>> sorted(bb.SpanningTree(triangle)([1.0, 5.0, 2.0]).tolist())
        [0, 2]
    """

    adds_scores = False
    takes_most_arms = True

    def __init__(self, graph: Graph, maximize: bool = False) -> None:
        self.graph = as_graph(graph)
        super().__init__(maximize, graph.num_edges)
        self._size = graph.num_nodes - graph.count_components("weak")
        if self._size == 0:
            raise ValueError("nothing is feasible: every edge of the graph is a loop")

    def most_arms(self, num_arms: int) -> int:
        return self._size

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        ends = tuple(program.constant(nodes.astype(np.uint32)) for nodes in self._constraints())
        scratch = (
            program.buffer(3, self.graph.num_edges, dtype=torch.uint32),
            program.buffer(3, self.graph.num_nodes, dtype=torch.uint32),
            program.buffer(self.graph.num_nodes),
        )
        action = self.new_action(program, scores.shape[1])
        flag = program.flag("nothing is feasible: no edge between two nodes is available")
        program.launch(_boruvka, scores, available, self.sign, ends, scratch, action, flag)
        return action

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        ends = tuple(program.constant(nodes.astype(np.int64)) for nodes in self._constraints())
        parents = program.buffer(self.graph.num_nodes, dtype=torch.int64)
        program.launch(_is_forest, action, ends, parents, feasible)

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self.graph.tails, self.graph.heads

    def __repr__(self) -> str:
        return f"SpanningTree({self.graph!r}, maximize={self.maximize})"
