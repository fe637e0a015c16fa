"""A graph file with its probabilities or costs, and what `bayesband seeds` prints for it."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bayesband as bb
from bayesband.backend.arrays import as_device, as_tensor
from bayesband.oracles.influence.nodes import BY_IN_DEGREE
from bayesband.readers.cells import NUMBER, plain_name
from bayesband.readers.graphs import COST_NAMES, PROBABILITY_NAMES, EdgeList
from bayesband.validation.arrays import LARGEST, as_scalar
from bayesband.validation.labels import as_list

Ends = tuple[str | None, str | None]
"""The columns of the source and the target, where the user chose them."""

_FIRST_CASCADES, _MOST_CASCADES, _NODES_TO_VISIT = 200, 100_000, 5_000_000


class Network(NamedTuple):
    graph: bb.Graph
    values: np.ndarray
    """[E] probabilities or mean costs."""
    origin: str
    """Where the values come from."""
    summary: str
    """How the file was understood."""


def read_network(file: Path, ends: Ends, undirected: bool, wanted: str | None) -> Network:
    """`wanted` is a number, a column or "1/in-degree"; by default the file's column, if any."""
    constant = None
    if wanted and NUMBER.fullmatch(number := wanted.strip().removesuffix("%")):
        scale = 100 if "%" in wanted else 1
        constant = as_scalar(float(number.replace(",", ".")) / scale, "--probability", 0, 1)
    by_degree = plain_name(wanted or "") in ("1indegree", "indegree")
    column = None if by_degree or constant is not None else wanted
    edges = EdgeList(file, *ends, [column] if column else [])
    advice = f"give --probability a column, a number or {BY_IN_DEGREE}"
    if wanted is None:
        column = next(iter(edges.usual(PROBABILITY_NAMES)), None)
        if column is None and edges.measures:
            names = ", ".join(edges.measures)
            raise ValueError(f"{file}: no column is clearly the probability ({names}); {advice}")
    try:
        graph = edges.graph(False if undirected else None, {column: (0, 1)} if column else {})
    except ValueError as error:
        if (
            column
            and not wanted
            and f"{edges.table.title(edges.table.find(column))}:" in str(error)
        ):
            raise ValueError(f"{error}; if it is no probability, {advice}") from None
        raise
    summary, graph = edges.describe(graph), graph.to_directed()
    if constant is not None:
        return Network(graph, np.full(graph.num_edges, constant), f"{constant:g}", summary)
    if column:
        return Network(graph, graph.edge_data[column].numpy(), f"the column {column!r}", summary)
    return Network(graph, graph.inverse_in_degrees(), BY_IN_DEGREE, summary)


def describe(network: Network) -> str:
    size = f"{network.graph.num_nodes:,} nodes and {network.graph.num_edges:,} directed edges"
    return f"{size}, with probabilities from {network.origin}"


def read_costs(
    file: Path, ends: Ends, undirected: bool, wanted: str | None, flow: Path | None = None
) -> Network:
    """The costs are the column `wanted` or one with a usual name, in `flow` if that is given."""
    edges = EdgeList(flow or file, *ends, [wanted] if wanted else [])
    directed = False if undirected else None
    if flow is not None:
        roads = EdgeList(file, *ends)
        graph = roads.graph(directed, {})
        directed = graph.directed
    name = _cost_column(edges, wanted)
    listed = edges.graph(directed, {name: (0, LARGEST)})
    costs, summary = listed.edge_data[name].numpy(), edges.describe(listed)
    if flow is None:
        return Network(listed, costs, name, summary)
    summary = f"{roads.describe(graph)} For the costs: {summary}"
    return Network(graph, costs[_places_in(listed, graph, flow)], name, summary)


def _cost_column(edges: EdgeList, wanted: str | None) -> str:
    table, choices = edges.table, ", ".join(edges.measures)
    if wanted:
        try:
            return table.names[table.find(wanted)]
        except ValueError as error:
            raise ValueError(f"{error}; give --cost one of: {choices or '(none)'}") from None
    if usual := edges.usual(COST_NAMES):
        return usual[0]
    if len(edges.measures) == 1:
        return edges.measures[0]
    if not edges.measures:
        raise ValueError(f"{table.source} has no numeric column of costs beside the two nodes")
    raise ValueError(
        f"{table.source} has several columns that could be costs; give --cost one of: {choices}"
    )


def _places_in(listed: bb.Graph, graph: bb.Graph, flow: Path) -> np.ndarray:
    """For each edge of `graph`, its number in `listed`."""
    edges = np.arange(graph.num_edges)
    if (pairs := graph.endpoints(edges)) == listed.endpoints(np.arange(listed.num_edges)):
        return edges
    if len(set(pairs)) < len(pairs):
        raise ValueError(f"with parallel edges, {flow} must list the edges in the network's order")
    try:
        return listed.edge_ids(pairs).numpy()
    except KeyError as error:
        raise ValueError(f"{flow} does not fit the network: {error.args[0]}") from None


def print_seeds(network: Network, k: int, epsilon: float, seed: int, device: str) -> None:
    graph, probabilities = network.graph, as_tensor(network.values).to(as_device(device))
    seeds = bb.InfluenceMaximization(graph, k, epsilon, seed=seed).solve(probabilities)
    estimate = partial(bb.expected_spread, graph, probabilities, seeds.nodes, seed=seed)
    spread = float(estimate(_FIRST_CASCADES))
    samples = min(int(_NODES_TO_VISIT / spread), _MOST_CASCADES)
    if samples > _FIRST_CASCADES:
        spread = float(estimate(samples))
    print(network.summary, file=sys.stderr)
    print(f"Seeds for {describe(network)}:", *as_list(seeds.nodes), sep="\n")
    print(f"Expected spread: {spread:.1f} nodes, from {max(samples, _FIRST_CASCADES):,} cascades")
    print(f"Certified to be at least {int(100 * seeds.ratio)}% of the best possible")
