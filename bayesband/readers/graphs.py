"""Graphs from the rows of a file: which columns are the nodes, and which the values of edges."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from bayesband.graph import Graph
from bayesband.readers.cells import plain_name, whole_number
from bayesband.readers.files import File
from bayesband.readers.formats import read_graph_file
from bayesband.readers.roles import ID_NAME, assign, header_test
from bayesband.readers.tables import Column, Table
from bayesband.validation.arrays import LARGEST
from bayesband.validation.cells import lookalikes

COST_NAMES = ("cost", "traveltime", "time", "freeflowtime", "latency", "weight")
PROBABILITY_NAMES = ("probability", "prob", "p", "chance", "weight")
_TYPE_NAMES = ("type", "edgetype", "direction")
_NODE, _STEM = "(node|vertex)?(id)?", "(node|vertex|id|user)"
_ROLES = {
    "source": (f"(source|from|src|tail|init){_NODE}", f"(origin|start){_NODE}|u|{_STEM}1"),
    "target": (f"(target|to|dst|head|term){_NODE}", f"(dest|destination|end){_NODE}|v|{_STEM}2"),
}


def read_graph(
    path: File,
    directed: bool | None = None,
    *,
    source: Column | None = None,
    target: Column | None = None,
    within: Mapping[str, tuple[float, float]] | None = None,
) -> Graph:
    """A graph from an edge list, TNTP, DIMACS, GraphML, GML, GEXF, Pajek or Matrix Market.

    Columns of clean numbers become `edge_data`. Without a header, the third column is `weight` and
    later ones are `column 4` and so on. A link whose cost is `inf` is closed, and is left out with
    a warning.

    Args:
        path: The file. An edge list is text, xlsx or Parquet.
        directed: By default as the file says, and directed if it does not. With `True`, undirected
            edges become one arc each way. With `False`, a file that lists every edge in both
            directions gives each edge once.
        source: The column of the edges' tails, by name or by its number from 1.
        target: The column of their heads.
        within: The columns in use and their ranges, as in `{"prob": (0, 1)}`. Each is in
            `edge_data` under the name given here, and an error names a bad value's line. By
            default they are those with the usual name of a cost or a probability, or else the only
            column of numbers.

    Examples:
        >>> roads = pd.DataFrame({"from": ["oak", "elm"], "to": ["elm", "ash"], "cost": [5, 4]})
        >>> roads.to_csv("roads.csv", index=False)
        >>> bb.read_graph("roads.csv")
        Graph(3 nodes, 2 directed edges, edge_data=['cost'])
    """
    edges = EdgeList(path, source, target, within or ())
    if within is None:
        usual = edges.usual(COST_NAMES + PROBABILITY_NAMES, edges.table.numeric)
        lone = edges.measures if len(edges.measures) == 1 else []
        within = dict.fromkeys(usual or lone, (-LARGEST, LARGEST))
    graph = edges.graph(None if directed is None else bool(directed), within)
    if edges.num_closed:
        warnings.warn(f"{path}: closed links left out: {edges.num_closed:,}", stacklevel=2)
    return graph


class EdgeList:
    """A file whose columns are known, so that those in use can be chosen before it is parsed."""

    def __init__(
        self, path: File, source: Column | None, target: Column | None, asked: Collection[str] = ()
    ) -> None:
        file = read_graph_file(path)
        self.table = table = Table(file.rows, path, header_test(_ROLES, [source, target, *asked]))
        self._file = file._replace(rows="")  # the table has its own copy, and they may be large
        if file.names is not None and not table.has_header:
            source, target = source or 1, target or 2
        if source is None and _is_adjacency_matrix(table):
            raise ValueError(f"{path} looks like an adjacency matrix; list one edge in each row")
        plain = {c: plain_name(table.names[c]) for c in table.used}
        values = [c for c in plain if plain[c] in COST_NAMES + PROBABILITY_NAMES]
        self.ends = assign(table, _ROLES, {"source": source, "target": target}, values)
        self._others = [c for c in table.used if c not in self.ends]
        self._types = [c for c in self._others if plain[c] in _TYPE_NAMES]
        after = [c for c in self._others if c > max(self.ends) and not table.has_header]
        for column, name in zip(after, file.names or ["weight"], strict=False):
            table.names[column] = name if column in table.numeric else table.names[column]
        numeric = [c for c in self._others if c in table.numeric]
        self.measures = [table.names[c] for c in numeric if not ID_NAME.fullmatch(plain[c])]
        self.num_closed = self._num_mirrored = 0

    def usual(self, names: Collection[str], among: Collection[int] | None = None) -> list[str]:
        """The columns with these plain names, in that order, whatever they hold."""
        own = [self.table.names[c] for c in self._others if among is None or c in among]
        return [column for name in names for column in own if plain_name(column) == name]

    def graph(self, directed: bool | None, within: Mapping[str, tuple[float, float]]) -> Graph:
        table, path = self.table, self.table.source
        demanded = {table.find(name): name for name in within}
        if taken := set(demanded) & set(self.ends):
            raise ValueError(f"{path}: {table.title(taken.pop())} holds nodes, not an edge's value")
        names = {c: table.names[c] for c in table.numeric if c not in self.ends} | demanded
        table.load(names, self.ends, self._types)
        codes, labels = table.labels(*self.ends)
        nodes = self._stated_nodes(labels, len(codes))
        costs = [c for c, name in names.items() if c in demanded or plain_name(name) in COST_NAMES]
        unbounded = [c for c in costs if within.get(names[c], (0, LARGEST))[1] >= LARGEST]
        if (closed := table.drop_closed(unbounded)) is not None:
            nodes += labels[codes[closed].ravel()].tolist()
            codes, self.num_closed = codes[~closed], int(closed.sum())

        data, faults = {}, {}
        for column, name in names.items():
            try:
                if list(names.values()).count(name) > 1:
                    raise ValueError(f"{path} has two columns named {name!r}")
                data[name] = table.numbers(column, *within.get(name, ()))
            except ValueError as error:
                if column in demanded:
                    raise
                faults[name] = str(error)

        two_way = np.full(len(codes), directed is False or self._file.directed is False)
        for column in self._types:
            two_way |= table.equals(column, "undirected")
        if two_way.all():
            kept = _one_way(codes, list(data.values()))
            self._num_mirrored = int((~kept).sum())
            codes, data = codes[kept], {name: values[kept] for name, values in data.items()}
        elif two_way.any():
            back = two_way & (codes[:, 0] != codes[:, 1])
            codes = np.concatenate([codes, codes[back, ::-1]])
            data = {name: np.append(values, values[back]) for name, values in data.items()}
        thru = self._file.first_thru_node
        zones = labels[labels < thru].tolist() if thru else []
        graph = Graph(labels[codes], not two_way.all(), edge_data=data, nodes=nodes, zones=zones)
        graph.edge_data.faults.update(faults)
        return graph.to_directed() if directed else graph

    def describe(self, graph: Graph) -> str:
        doubt = lookalikes(graph.nodes)
        return (
            f"Read {graph.num_nodes:,} nodes and {graph.num_edges:,} "
            f"{'directed' if graph.directed else 'undirected'} edges, "
            f"from {' to '.join(map(self.table.title, self.ends))}.{self.table.remarks()}"
            + f" Closed links left out: {self.num_closed:,}." * bool(self.num_closed)
            + f" Rows that mirror an edge: {self._num_mirrored:,}." * bool(self._num_mirrored)
            + f" The nodes {doubt}, and are kept apart." * bool(doubt)
        )

    def _stated_nodes(self, labels: np.ndarray, num_edges: int) -> list:
        """Holds the rows to what the file says of them, and gives the nodes that no edge has."""
        file, path, are_ints = self._file, self.table.source, labels.dtype.kind == "i"
        if file.num_edges not in (None, num_edges):
            raise ValueError(f"{path} states {file.num_edges:,} links, but lists {num_edges:,}")
        if not are_ints and (file.first_thru_node or isinstance(file.nodes, range)):
            raise ValueError(f"{path}: in this format, the nodes must be whole numbers")
        if not isinstance(file.nodes, range):
            whole = [whole_number(str(node)) if are_ints else None for node in file.nodes]
            return [node if n is None else n for node, n in zip(file.nodes, whole, strict=True)]
        if labels[0] < 1 or labels[-1] > len(file.nodes):
            raise ValueError(
                f"{path} states nodes 1 to {len(file.nodes):,}, but has {labels[0]} to {labels[-1]}"
            )
        return np.delete(np.arange(1, len(file.nodes) + 1), labels - 1).tolist()


def _is_adjacency_matrix(table: Table) -> bool:
    """Without a header, as long as it is wide, and with zeros on its diagonal."""
    diagonal = [cells[c] for c, cells in enumerate(table.sample[: len(table.sample[0])])]
    is_square = len(diagonal) == len(table.sample[0]) > 3 and not table.has_header
    return is_square and all(whole_number(cell or "0") == 0 for cell in diagonal)


def _one_way(codes: np.ndarray, data: list[np.ndarray]) -> np.ndarray:
    """Which rows to keep: one of each mirrored pair if every row has a mirror, or else all."""
    tails, heads = codes.T
    direction, everything = np.sign(heads - tails), np.ones(len(codes), dtype=bool)
    if direction.sum() or (heads - tails).sum():
        return everything
    pairs = np.minimum(tails, heads) * (codes.max() + 1) + np.maximum(tails, heads)
    same_edge = pd.factorize(pairs)[0]
    for column in data:
        same_edge = pd.factorize(same_edge * len(codes) + pd.factorize(column)[0])[0]
    if np.bincount(same_edge, direction).any():
        return everything
    # Edges are numbered as they first appear.
    is_first = np.diff(np.maximum.accumulate(same_edge), prepend=-1) > 0
    return direction == direction[is_first][same_edge]
