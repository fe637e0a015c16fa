"""Graphs whose edges are arms. Users name nodes by their own labels; indices stay inside."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.parts.base import Frozen
from bayesband.validation.alignment import Axis, as_label, by_rows
from bayesband.validation.arrays import ArrayLike, as_finite, as_indices, check_arms
from bayesband.validation.labels import Labels, are_numbers


class Arcs(NamedTuple):
    """The ways in which edges can be travelled: node indices, and the edge of each."""

    tails: np.ndarray
    heads: np.ndarray
    edges: np.ndarray

    def select(self, which: np.ndarray) -> Arcs:
        return Arcs(*(part[which] for part in self))


class Adjacency(NamedTuple):
    """Node v has the slots starts[v] to starts[v + 1], each with a neighbour and an edge."""

    starts: np.ndarray
    neighbours: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, ends: np.ndarray, others: np.ndarray, edges: np.ndarray, size: int) -> Adjacency:
        """The arcs grouped by `ends`, and otherwise in their order."""
        from scipy.sparse import csr_array

        # SciPy's conversion is a counting sort, several times quicker than argsort.
        arcs = np.arange(len(ends))
        grouped = csr_array((np.ones(len(ends), bool), (ends, arcs)), shape=(size, len(ends)))
        columns = grouped.indptr, others[grouped.indices], edges[grouped.indices]
        return cls(*(column.astype(np.uint32) for column in columns))


class EdgeData(dict[str, Tensor]):
    """One number for each edge, [E], under each name. `faults` says why a name was left out."""

    def __init__(self, *columns: Any) -> None:
        super().__init__(*columns)
        self.faults: dict[str, str] = {}

    def __missing__(self, name: str) -> Tensor:
        raise KeyError(self.faults.get(name, name))


def _pairs_as_array(edges: Any) -> np.ndarray:
    """[E, 2] labels."""
    if hasattr(edges, "is_directed"):  # going through it would give its nodes
        raise ValueError("for a NetworkX graph, use Graph.from_networkx(graph)")
    if hasattr(edges, "columns"):
        edges = edges.to_numpy(dtype=None if edges.dtypes.nunique() == 1 else object)
    if isinstance(edges, Tensor):
        edges = edges.numpy(force=True)
    if isinstance(edges, np.ndarray):
        if edges.ndim != 2 or edges.shape[1] != 2:
            raise ValueError(f"edges must be [E, 2] node labels, but has shape {edges.shape}")
        return edges
    if not isinstance(edges, Iterable):
        raise ValueError(f"edges must be pairs of nodes, not {edges!r}")
    labels: list[Hashable] = []
    for number, pair in enumerate(edges):
        if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"edge {number} must be a pair of nodes, but is {pair!r}")
        labels += map(as_label, pair)
    return np.fromiter(labels, dtype=object, count=len(labels)).reshape(-1, 2)


class Graph(Frozen):
    """A directed or undirected multigraph whose edges are arms: edge e is arm e, as given.

    Parallel edges and loops are kept. The attribute `nodes` holds the labels: sorted if all are
    whole numbers from 0 up, and otherwise in the order in which they first appear.

    Args:
        edges: E pairs (tail, head) of hashable labels, or an array or a DataFrame [E, 2].
        directed: Whether an edge leads only from its tail to its head.
        edge_data: Under each name, [E] numbers such as costs or probabilities.
        nodes: Labels of further nodes, which no edge need have.
        zones: Nodes at which a route may start or end, but through which it may not pass.

    Examples:
        >>> roads = bb.Graph([("a", "b"), ("b", "c"), ("a", "c")], edge_data={"km": [1, 2, 5]})
        >>> route = bb.ShortestPath(roads, "a", "c")(roads.edge_data["km"])
        >>> roads.endpoints(route)
        [('a', 'b'), ('b', 'c')]
    """

    def __init__(
        self,
        edges: Any,
        directed: bool = True,
        *,
        edge_data: Mapping[str, ArrayLike] | None = None,
        nodes: Iterable[Hashable] = (),
        zones: Iterable[Hashable] = (),
    ) -> None:
        import pandas as pd

        pairs = _pairs_as_array(edges)
        if len(pairs) == 0:
            raise ValueError("a graph needs at least one edge")
        try:
            indices, labels = pd.factorize(pairs.reshape(-1))
        except TypeError as error:
            raise ValueError(f"node labels must be hashable: {error}") from None
        if indices.min() < 0:
            raise ValueError(f"edge {indices.argmin() // 2} has a missing node (None or NaN)")
        self.directed = bool(directed)
        self.num_edges = len(pairs)
        self.nodes = tuple(dict.fromkeys([*labels.tolist(), *map(as_label, nodes)]))
        if are_numbers(self.nodes):
            # Sorted, so that where the labels are 0 to n - 1, each is its own place in a mask.
            numbers, places = np.unique(np.array(self.nodes), return_inverse=True)
            vars(self)["nodes"], indices = tuple(numbers.tolist()), places[indices]
        self.num_nodes = len(self.nodes)
        self.tails, self.heads = indices[0::2].astype(np.int64), indices[1::2].astype(np.int64)
        self.zones = frozenset(self.nodes[self.node_index(zone)] for zone in zones)
        self.edge_data = EdgeData()
        for name, values in ({} if edge_data is None else edge_data).items():
            what, axis = f"edge_data[{name!r}]", self.axis_for(values) or Axis.of_rows(edges)
            column = as_finite(by_rows(values, axis, what), what)
            if column.shape != (self.num_edges,):
                raise ValueError(
                    f"edge_data[{name!r}] has shape {column.shape}, for {self.num_edges} edges"
                )
            self.edge_data[name] = owned(column, CPU)

    @classmethod
    def from_networkx(cls, graph: Any, attributes: Iterable[str] | None = None) -> Graph:
        """Convert a NetworkX graph. Edges keep its order; numeric attributes become `edge_data`.

        Args:
            graph: A NetworkX graph of any class.
            attributes: Those that must be a finite number on every edge; by default `weight`, if
                any edge has it. Another that some edge lacks is left out, and asking `edge_data`
                for it names that edge.
        """
        edges = list(graph.edges(data=True))
        names = dict.fromkeys(name for *_, data in edges for name in data)
        needed = names.keys() & {"weight"} if attributes is None else list(attributes)
        columns, faults = {}, {}
        for name in names | dict.fromkeys(needed):
            column = [data.get(name) for *_, data in edges]
            lacking = [e for e, value in enumerate(column) if not _is_finite(value)]
            if not lacking:
                columns[name] = column
                continue
            faults[name] = (
                f"{len(lacking):,} of {len(edges):,} edges have no finite number as their "
                f"{name!r}; the first is {edges[lacking[0]][:2]}, with {column[lacking[0]]!r}"
            )
            if name in needed:
                raise ValueError(f"{faults[name]}; set it, or leave it out of attributes=[...]")
        pairs = [(tail, head) for tail, head, _ in edges]
        result = cls(pairs, graph.is_directed(), edge_data=columns, nodes=graph.nodes)
        result.edge_data.faults.update(faults)
        return result

    def edge_ids(self, pairs: Any) -> Tensor:
        """Look up edges by their nodes. Of parallel edges, the first is given.

        Args:
            pairs: N pairs (tail, head) of labels. In an undirected graph, either way round.

        Returns:
            [N] arms.
        """
        labels = _pairs_as_array(pairs).tolist()
        wanted = [self.node_index(u) * self.num_nodes + self.node_index(v) for u, v in labels]
        keys, edges = self._sorted_arcs
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        missing = keys[found] != wanted
        if missing.any():
            tail, head = labels[missing.argmax()]
            raise KeyError(f"the graph has no edge from {tail!r} to {head!r}")
        arms = torch.from_numpy(edges[found])
        vars(arms)["holds_edges"] = True  # so that a policy need not wonder whether they are nodes
        return arms

    def endpoints(self, arms: ArrayLike) -> list[tuple[Hashable, Hashable]]:
        """The (tail, head) labels of edges, the way round that they were given.

        Args:
            arms: [K] edge numbers, such as an action. The padding, -1, is skipped.
        """
        arms = np.atleast_1d(as_indices(arms, "arms"))
        if arms.ndim != 1:
            raise ValueError(f"arms must be [K], but has shape {arms.shape}")
        check_arms(arms, self.num_edges)
        return [(self.nodes[self.tails[e]], self.nodes[self.heads[e]]) for e in arms[arms >= 0]]

    def axis_for(self, values: Any) -> Axis | None:
        """`edge_names` if `values` are labelled with pairs of nodes, and otherwise `None`.

        Args:
            values: One for each edge, as a dict, a pandas object or an array; or their `Axis`.
        """
        given = values if isinstance(values, Axis) else Axis.of_last(values)
        first = given.names[0] if given and len(given.names) else None
        is_pair = isinstance(first, tuple) and len(first) == 2 and first[0] in self.labels
        return self.edge_names if is_pair else None

    def to_directed(self) -> Graph:
        """A directed graph with one arm each way for each edge; this graph, if it is directed.

        The edges as given come first, then the reverse of each that is not a loop.
        """
        if self.directed:
            return self
        tails, heads, edges = self.arcs()
        kind = np.int64 if self.labels.are_numbers else object
        labels = np.fromiter(self.nodes, kind, self.num_nodes)
        data = {name: column[edges] for name, column in self.edge_data.items()}
        pairs = labels[np.stack([tails, heads], axis=1)]
        graph = Graph(pairs, edge_data=data, nodes=self.nodes, zones=self.zones)
        graph.edge_data.faults.update(self.edge_data.faults)
        return graph

    def arcs(self) -> Arcs:
        """Each way in which an edge can be travelled, as arrays `tails`, `heads` and `edges`.

        Nodes are positions in `nodes`. An undirected edge that is no loop gives two arcs.
        """
        edges = np.arange(self.num_edges)
        if self.directed:
            return Arcs(self.tails, self.heads, edges)
        back = edges[self.tails != self.heads]
        return Arcs(
            np.concatenate([self.tails, self.heads[back]]),
            np.concatenate([self.heads, self.tails[back]]),
            np.concatenate([edges, back]),
        )

    @cached_property
    def outgoing(self) -> Adjacency:
        """The adjacency lists of the arcs that leave each node, in compressed sparse row form."""
        return Adjacency.of(*self.arcs(), self.num_nodes)

    @cached_property
    def incoming(self) -> Adjacency:
        """The adjacency lists of the arcs that enter each node, in compressed sparse row form."""
        tails, heads, edges = self.arcs()
        return Adjacency.of(heads, tails, edges, self.num_nodes)

    def inverse_in_degrees(self) -> np.ndarray:
        """For each edge, 1 / its head's in-degree, [E]: the weighted cascade's probabilities."""
        return 1.0 / np.bincount(self.arcs().heads)[self.heads]

    def count_components(self, connection: str) -> int:
        """The number of connected components.

        Args:
            connection: "strong", or "weak" to ignore the edges' directions.
        """
        from scipy.sparse.csgraph import connected_components

        tails, heads, _ = self.arcs()
        matrix = adjacency(tails, heads, self.num_nodes)
        return connected_components(matrix, connection=connection)[0]

    def node_index(self, node: Hashable) -> int:
        """The position of a node in `nodes`.

        Args:
            node: Its label. An unknown one is a `KeyError`.
        """
        return self.labels.index(node)

    def __repr__(self) -> str:
        kind = "directed" if self.directed else "undirected"
        data = f", edge_data={list(self.edge_data)}" if self.edge_data else ""
        return f"Graph({self.num_nodes:,} nodes, {self.num_edges:,} {kind} edges{data})"

    def _saved_arguments(self) -> dict[str, Any]:
        edges = self.tails, self.heads  # digests depend on the order of the keys
        return {"edges": edges, "directed": self.directed, "edge_data": dict(self.edge_data)}

    @classmethod
    def _rebuild(cls, arguments: dict[str, Any]) -> Self:
        nodes = arguments["nodes"]
        are_small_ints = all(type(node) is int and abs(node) < 2**63 for node in nodes)
        labels = np.fromiter(nodes, np.int64 if are_small_ints else object, len(nodes))
        return cls(**{**arguments, "edges": labels[np.stack(arguments["edges"], axis=1)]})

    @cached_property
    def labels(self) -> Labels:
        """Converts between the nodes' labels and their positions in `nodes`."""
        return Labels(self.nodes, "the graph has no node")

    @cached_property
    def edge_names(self) -> Axis:
        """The edges' (tail, head) pairs, as the labels by which dicts and Series are matched."""
        return Axis(tuple(self.endpoints(np.arange(self.num_edges))))

    @cached_property
    def is_parallel(self) -> np.ndarray:
        """Whether another edge leads the same way between the same nodes, [E]."""
        keys, edges = self._sorted_arcs
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        return np.isin(np.arange(self.num_edges), edges[np.append(repeats, repeats + 1)])

    @cached_property
    def _sorted_arcs(self) -> tuple[np.ndarray, np.ndarray]:
        tails, heads, edges = self.arcs()
        keys = tails * self.num_nodes + heads
        order = np.lexsort((edges, keys))
        return keys[order], edges[order]


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def as_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        hint = "; use Graph.from_networkx(graph)" if hasattr(graph, "is_directed") else ""
        raise ValueError(f"graph must be a bayesband Graph, not {type(graph).__name__}{hint}")
    return graph


def adjacency(tails: np.ndarray, heads: np.ndarray, num_nodes: int) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((np.ones(len(tails)), (tails, heads)), shape=(num_nodes, num_nodes))
