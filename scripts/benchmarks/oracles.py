"""Direct oracle calls on fresh weights, against SciPy and rustworkx."""

from functools import partial
from itertools import cycle

import numpy as np
from scipy.optimize import LinearConstraint, linear_sum_assignment, milp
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


def _spanning_tree(side, target):
    import rustworkx

    edges = grid_edges(side)
    network = rustworkx.PyGraph()
    network.add_nodes_from(range(side * side))
    network.add_edges_from([(u, v, arm) for arm, (u, v) in enumerate(edges.tolist())])

    def peer(weights):
        return rustworkx.minimum_spanning_edges(network, weights.tolist().__getitem__)

    ours = bb.SpanningTree(bb.Graph(edges, directed=False))
    works = [on_fresh_weights(solve, (len(edges),)) for solve in (ours, peer)]
    return Row(f"spanning tree, {side}x{side} grid", *works, "rustworkx", target)


def _matching(rows, columns, target):
    ours = on_fresh_weights(bb.Matching(rows, columns), (rows * columns,))
    peer = on_fresh_weights(partial(linear_sum_assignment, maximize=True), (rows, columns))
    return Row(f"matching, {rows}x{columns}", ours, peer, "SciPy", target)


def _knapsack(size):
    costs = np.random.default_rng(1).integers(1, 100, size)
    budget = costs.sum() // 5

    def peer(scores):
        limit = LinearConstraint(costs, ub=budget)
        return milp(-scores, constraints=limit, integrality=1, bounds=(0, 1))

    works = [on_fresh_weights(solve, (size,)) for solve in (bb.Knapsack(costs, budget), peer)]
    return Row(f"knapsack, {size:,} arms", *works, "SciPy (HiGHS)")


def _partition(groups, size, capacity):
    def peer(scores):
        return np.argpartition(-scores.reshape(groups, size), capacity)[:, :capacity]

    ours = bb.PartitionMatroid(np.repeat(np.arange(groups), size), capacity)
    works = [on_fresh_weights(solve, (groups * size,)) for solve in (ours, peer)]
    return Row(f"partition matroid, {capacity} of {size} in {groups} groups", *works, "NumPy", 1)


def rows():
    yield _shortest_path(30, 3)
    yield _shortest_path(150, None)
    yield _spanning_tree(30, 3)
    yield _spanning_tree(150, None)
    yield _matching(50, 50, 2)
    yield _matching(300, 300, None)
    yield _matching(500, 10, None)
    yield _knapsack(50)
    yield _knapsack(1000)
    yield _partition(100, 50, 3)
