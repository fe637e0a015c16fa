from itertools import combinations, pairwise

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import assert_close

import bayesband as bb


@pytest.mark.parametrize("maximize", [True, False])
@pytest.mark.parametrize(("size", "k"), [(1, 1), (6, 1), (7, 3), (9, 7), (5, 5)])
def test_top_k_conforms(device, maximize, size, k):
    def feasible(arms):
        return combinations(arms, min(k, len(arms))) if arms else []

    bb.testing.check_oracle(bb.TopK(k, maximize), size, feasible, instances=200, device=device)


def test_top_k_equals_torch_on_a_large_input(device, rng):
    scores = torch.tensor(rng.normal(size=(3, 50_000)), device=device)
    assert torch.equal(bb.TopK(700)(scores), scores.topk(700).indices)


def test_top_k_orders():
    scores = [0.1, 0.9, 0.5, 0.7]
    assert bb.TopK(3)(scores).tolist() == [1, 3, 2]
    assert bb.TopK(3, order="worst_first")(scores).tolist() == [2, 3, 1]
    assert bb.TopK(3, order=[1, 2, 0])(scores).tolist() == [2, 1, 3]
    assert bb.TopK(3, order="worst_first")(scores, [1, 1, 0, 0]).tolist() == [0, 1]


def simple_paths(graph, source, target):
    def feasible(arms):
        network = nx.MultiDiGraph() if graph.directed else nx.MultiGraph()
        network.add_nodes_from(graph.nodes)
        network.add_edges_from((*graph.endpoints(arm)[0], arm) for arm in arms)
        network.remove_nodes_from(graph.zones - {source, target})
        return [[e for *_, e in path] for path in nx.all_simple_edge_paths(network, source, target)]

    return feasible


@pytest.mark.parametrize("kind", ["directed", "undirected", "zones", "acyclic", "longest"])
def test_paths_conform_on_random_multigraphs(kind, device, rng):
    checked = 0
    for seed in range(60 if device.type == "cpu" else 6):
        edges = rng.integers(7, size=(rng.integers(5, 16), 2))
        if kind in ("acyclic", "longest"):
            edges = np.sort(edges[edges[:, 0] != edges[:, 1]], axis=1)
        zones = [0, 2, 6] if kind == "zones" else []
        graph = bb.Graph(edges, kind != "undirected", nodes=range(7), zones=zones)
        make, feasible = (
            bb.LongestPath if kind == "longest" else bb.ShortestPath,
            simple_paths(graph, 0, 6),
        )
        if not feasible(range(graph.num_edges)):
            with pytest.raises(ValueError, match="unreachable"):
                make(graph, 0, 6)
            continue
        bb.testing.check_oracle(make(graph, 0, 6), len(edges), feasible, seed=seed, device=device)
        checked += 1
    assert checked


@pytest.mark.parametrize("weights", ["uniform", "mostly free", "vanishing"])
def test_shortest_paths_on_a_grid_are_simple_ordered_and_equal_networkx(weights, device, rng):
    network = nx.grid_2d_graph(9, 9).to_directed()
    graph = bb.Graph.from_networkx(network)
    costs = rng.random((300, graph.num_edges))
    if weights != "uniform":
        costs *= np.where(rng.random(costs.shape) < 0.55, 1e-160 * (weights == "vanishing"), 1)
    routes = bb.ShortestPath(graph, (0, 0), (8, 7))(torch.tensor(costs, device=device))
    for route, cost in zip(routes.cpu(), costs, strict=True):
        steps = graph.endpoints(route)
        assert steps[0][0] == (0, 0) and steps[-1][1] == (8, 7)
        assert all(before[1] == after[0] for before, after in pairwise(steps))
        assert len({node for step in steps for node in step}) == len(steps) + 1
        nx.set_edge_attributes(network, dict(zip(network.edges, cost, strict=True)), "weight")
        best = nx.dijkstra_path_length(network, (0, 0), (8, 7))
        assert_close(cost[route[route >= 0].numpy()].sum(), best)


def test_value_broadcasts_and_skips_padding():
    means = [[1.0, 2.0, 4.0], [10.0, 20.0, 40.0]]
    assert bb.TopK(2).value([2, -1], means).tolist() == [4, 40]
    assert bb.TopK(2).value([[0, 1], [1, 2]], means[0]).tolist() == [3, 6]
    with pytest.raises(IndexError, match="arm 3"):
        bb.TopK(2).value([3], means)


CYCLE = bb.Graph([("a", "b"), ("b", "c"), ("c", "a"), ("d", "a")])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bb.TopK(0), "k must be"),
        (lambda: bb.TopK(4)([1, 2, 3]), "k=4 is above the number of arms, 3"),
        (lambda: bb.TopK(1)([1, float("nan")]), "NaN"),
        (lambda: bb.TopK(1)(3.0), "shape"),
        (lambda: bb.TopK(1)([1, 2, 3], [0, 2, 1]), "boolean mask"),
        (lambda: bb.TopK(1)([1, 2, 3], [True]), "available has shape"),
        (lambda: bb.TopK(2, order=[0, 0]), "permutation"),
        (lambda: bb.ShortestPath(CYCLE, "a", "d"), "'d' is unreachable from 'a'"),
        (lambda: bb.ShortestPath(CYCLE, "a", "a"), "same node"),
        (lambda: bb.ShortestPath(CYCLE, "a", "c")([1, -1, 1, 1]), "at least 0, but got -1"),
        (lambda: bb.ShortestPath(CYCLE, "a", "c")([1, 1]), "4 arms, not 2"),
        (lambda: bb.ShortestPath([(0, 1)], 0, 1), "Graph"),
        (lambda: bb.LongestPath(CYCLE, "a", "c"), "cycle"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_settings_cannot_go_stale():
    with pytest.raises(AttributeError, match="new TopK"):
        bb.TopK(2).k = 3
