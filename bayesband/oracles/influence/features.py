"""Features of a graph's edges, for users who have none."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor, check_size
from bayesband.graph import Graph, adjacency, as_graph
from bayesband.validation.arrays import as_count

_LARGEST_DENSE_GRAPH = 500
# Where eigenvalues are closer than this, no community stands behind their order.
_TOLERANCE = 0.02


def edge_features(graph: Graph, dimensions: int = 10) -> Tensor:
    """Features of a graph's edges from its structure alone, by a spectral embedding.

    The first is a constant and the second 1 / the head's in-degree. Each other is the product of
    the two ends' places along one leading eigenvector of the normalised adjacency, which is large
    for the edges inside one community.

    Args:
        graph: A `Graph` with E edges.
        dimensions: How many features each edge gets.

    Returns:
        [E, dimensions], scaled so that the longest row has the norm 1.
    """
    size, dimensions = as_graph(graph).num_nodes, as_count(dimensions, "dimensions")
    check_size((max(graph.num_edges, 3 * size), dimensions), CPU)
    features = np.zeros((graph.num_edges, dimensions))
    features[:, 0] = 1.0
    features[:, 1:2] = graph.inverse_in_degrees()[:, None]
    if count := min(max(dimensions - 2, 0), size):
        places = _leading_eigenvectors(graph, count)
        features[:, 2 : 2 + count] = places[graph.tails] * places[graph.heads]
    features /= np.abs(features).max(0).clip(1e-12)
    return as_tensor(features / np.linalg.norm(features, axis=1).max())


def _leading_eigenvectors(graph: Graph, count: int) -> np.ndarray:
    """[nodes, count], with each row of length 1, so that hubs do not dwarf the rest."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import eigsh

    links = adjacency(graph.tails, graph.heads, graph.num_nodes)
    links = links + links.T
    degrees = np.ravel(links.sum(1))
    # Without the mean degree added, every tiny component would take an eigenvector of its own.
    scale = diags_array((degrees + degrees.mean()) ** -0.5)
    matrix = scale @ links @ scale
    if graph.num_nodes <= max(_LARGEST_DENSE_GRAPH, 2 * count):
        values, vectors = np.linalg.eigh(matrix.toarray())
    else:
        start = np.random.default_rng(0).random(graph.num_nodes)
        values, vectors = eigsh(matrix, count, which="LA", v0=start, tol=_TOLERANCE)
    vectors = vectors[:, np.argsort(-values)[:count]]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
