"""A graph file with its probabilities, and what `bayesband seeds` prints for it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

import bayesband as bb
from bayesband.backend.arrays import as_device, as_scalar, as_tensor
from bayesband.backend.labels import as_list
from bayesband.oracles.nodes import BY_IN_DEGREE
from bayesband.readers.layout import NUMBER, plain_name

_USUAL_NAMES = ("probability", "prob", "p", "chance", "weight")
_FIRST_CASCADES, _MOST_CASCADES, _NODES_TO_VISIT = 200, 100_000, 5_000_000


class Network(NamedTuple):
    graph: bb.Graph
    probabilities: np.ndarray
    description: str


def read_network(file: Path, undirected: bool, wanted: str | None) -> Network:
    """`wanted` is a number, a column or "1/in-degree"; by default the file's column, if any."""
    constant = None
    if wanted and NUMBER.fullmatch(wanted.strip()):
        constant = as_scalar(float(wanted.replace(",", ".")), "--probability", 0, 1)
    by_degree = plain_name(wanted or "") in ("1indegree", "indegree")
    column = None if by_degree or constant is not None else wanted
    graph = bb.read_graph(file, not undirected, within={column: (0, 1)} if column else None)
    if wanted is None and graph.edge_data:
        column = _usual_column(graph, file, undirected)
    graph = graph.to_directed()
    if constant is not None:
        chances, source = np.full(graph.num_edges, constant), f"{constant:g}"
    elif column:
        chances, source = graph.edge_data[column].numpy(), f"the column {column!r}"
    else:
        chances, source = graph.inverse_in_degrees(), BY_IN_DEGREE
    size = f"{graph.num_nodes:,} nodes and {graph.num_edges:,} directed edges"
    return Network(graph, chances, f"{size}, with probabilities from {source}")


def _usual_column(graph: bb.Graph, file: Path, undirected: bool) -> str:
    named = {plain_name(name): name for name in graph.edge_data}
    column = next((named[name] for name in _USUAL_NAMES if name in named), None)
    hint = f"give --probability a column, a number or {BY_IN_DEGREE}"
    if column is None:
        columns = ", ".join(graph.edge_data)
        raise ValueError(f"{file}: no column is clearly the probability ({columns}); {hint}")
    if not 0 <= graph.edge_data[column].min() <= graph.edge_data[column].max() <= 1:
        try:
            bb.read_graph(file, not undirected, within={column: (0, 1)})  # finds the line
        except ValueError as error:
            raise ValueError(f"{error}; if it is no probability, {hint}") from None
    return column


def print_seeds(network: Network, k: int, epsilon: float, seed: int, device: str) -> None:
    graph, chances = network.graph, as_tensor(network.probabilities).to(as_device(device))
    seeds = bb.InfluenceMaximization(graph, k, epsilon, seed=seed).solve(chances)
    rough = float(bb.expected_spread(graph, chances, seeds.nodes, _FIRST_CASCADES, seed=seed))
    samples = min(int(_NODES_TO_VISIT / rough), _MOST_CASCADES)
    spread = rough
    if samples > _FIRST_CASCADES:
        spread = float(bb.expected_spread(graph, chances, seeds.nodes, samples, seed=seed))
    print(f"Seeds for {network.description}:", *as_list(seeds.nodes), sep="\n")
    print(f"Expected spread: {spread:.1f} nodes, from {max(samples, _FIRST_CASCADES):,} cascades")
    print(f"Certified to be at least {int(100 * seeds.ratio)}% of the best possible")
