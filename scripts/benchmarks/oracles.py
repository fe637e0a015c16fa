"""Direct oracle calls on fresh weights, against SciPy and rustworkx."""

from itertools import cycle

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra

import bayesband as bb
from benchmarks.harness import Row, Work


def grid_edges(side):
    """[E, 2], each edge once, over the nodes range(side^2)."""
    nodes = np.arange(side * side).reshape(side, side)
    tails = np.concatenate([nodes[:, :-1].ravel(), nodes[:-1].ravel()])
    return np.stack([tails, np.concatenate([nodes[:, 1:].ravel(), nodes[1:].ravel()])], axis=1)


def on_fresh_weights(solve, shape):
    """Enough different inputs that the processor cannot learn their branches."""
    inputs = cycle(np.random.default_rng(0).uniform(0.01, 1, (200, *shape)))
    return Work(lambda: solve(next(inputs)))


def _shortest_path(side, target):
    graph = bb.Graph(grid_edges(side), directed=False).to_directed()
    edges = np.array(graph.endpoints(np.arange(graph.num_edges)))
    edges = edges[np.lexsort(edges.T[::-1])]
    last = side * side - 1
    matrix = csr_matrix((np.ones(len(edges)), edges.T))

    def peer(weights):
        matrix.data = weights
        before = dijkstra(matrix, indices=0, return_predecessors=True)[1]
        path = [last]
        while path[-1] != 0:
            path.append(before[path[-1]])
        return path

    ours = bb.ShortestPath(bb.Graph(edges), 0, last)
    works = [on_fresh_weights(solve, (len(edges),)) for solve in (ours, peer)]
    return Row(f"shortest path, {side}x{side} grid", *works, "SciPy", target)


def rows():
    yield _shortest_path(30, 2)
    yield _shortest_path(150, None)
