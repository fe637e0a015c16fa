"""The part of a graph that routes between two nodes can use, laid out for search."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from bayesband.graph import Arcs, Graph, adjacency, as_graph


def _reached(tails: np.ndarray, heads: np.ndarray, num_nodes: int, start: int) -> np.ndarray:
    from scipy.sparse.csgraph import breadth_first_order

    reached = np.zeros(num_nodes, dtype=bool)
    reached[breadth_first_order(adjacency(tails, heads, num_nodes), start)[0]] = True
    return reached


def _by_tail(arcs: Arcs, num_nodes: int) -> tuple[np.ndarray, Arcs]:
    arcs = arcs.select(np.argsort(arcs.tails, kind="stable"))
    return np.searchsorted(arcs.tails, np.arange(num_nodes + 1)), arcs


class Routes:
    """The arcs that lie on some walk from `source` to `target` that crosses no zone.

    Node u's arcs are `arcs[starts[u]:starts[u + 1]]`. On an acyclic graph the nodes are numbered so
    that every arc leads to a higher one; the source is then the first and the target the last.
    """

    def __init__(self, graph: Graph, source: Hashable, target: Hashable) -> None:
        graph = as_graph(graph)
        first, last = graph.node_index(source), graph.node_index(target)
        if first == last:
            raise ValueError(f"source and target are the same node, {source!r}")
        has_loop = (graph.tails == graph.heads).any()
        self.acyclic = not has_loop and graph.count_components("strong") == graph.num_nodes
        arcs = self._usable_arcs(graph, first, last)
        nodes, ends = np.unique(np.concatenate([arcs.tails, arcs.heads]), return_inverse=True)
        self.num_nodes = len(nodes)
        self.source, self.target = (int(np.searchsorted(nodes, node)) for node in (first, last))
        tails, heads = ends.reshape(2, -1)
        self.starts, self.arcs = _by_tail(Arcs(tails, heads, arcs.edges), self.num_nodes)
        self.most_edges = self.num_nodes - 1
        if self.acyclic:
            self._number_by_depth()

    def mirrored(self) -> tuple[np.ndarray, Arcs]:
        """Starts and arcs in which node u is 2u, and 2u + 1 in a copy with every arc reversed."""
        tails, heads, edges = self.arcs
        both = np.append(2 * tails, 2 * heads + 1), np.append(2 * heads, 2 * tails + 1)
        return _by_tail(Arcs(*both, np.tile(edges, 2)), 2 * self.num_nodes)

    @staticmethod
    def _usable_arcs(graph: Graph, first: int, last: int) -> Arcs:
        arcs = graph.arcs()
        closed = np.zeros(graph.num_nodes, dtype=bool)
        closed[[graph.node_index(zone) for zone in graph.zones]] = True
        closed[first], closed[last] = False, True
        arcs = arcs.select(~closed[arcs.tails] & (arcs.heads != first) & (arcs.tails != arcs.heads))
        after_source = _reached(arcs.tails, arcs.heads, graph.num_nodes, first)
        if not after_source[last]:
            zones = " without crossing a zone" if graph.zones else ""
            raise ValueError(
                f"target {graph.nodes[last]!r} is unreachable from {graph.nodes[first]!r}{zones}"
            )
        before_target = _reached(arcs.heads, arcs.tails, graph.num_nodes, last)
        return arcs.select(after_source[arcs.tails] & before_target[arcs.heads])

    def _number_by_depth(self) -> None:
        heads, starts = self.arcs.heads.tolist(), self.starts.tolist()
        waiting = np.bincount(self.arcs.heads, minlength=self.num_nodes).tolist()
        order, depths = [self.source], [0]
        for node, depth in zip(order, depths, strict=True):  # both grow as the loop goes
            for head in heads[starts[node] : starts[node + 1]]:
                waiting[head] -= 1
                if waiting[head] == 0:
                    order.append(head)
                    depths.append(depth + 1)
        number = np.argsort(order)
        arcs = Arcs(number[self.arcs.tails], number[self.arcs.heads], self.arcs.edges)
        self.starts, self.arcs = _by_tail(arcs, self.num_nodes)
        self.source, self.target = 0, self.num_nodes - 1
        self.depths = np.array(depths)
        """The most edges on a path from the source to each node."""
        self.most_edges = depths[-1]
