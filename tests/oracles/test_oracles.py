from functools import cache
from itertools import combinations, pairwise

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import assert_close
from scipy.optimize import linear_sum_assignment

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


def subsets(arms):
    return [c for size in range(len(arms) + 1) for c in combinations(sorted(arms), size)]


def bases(is_independent):
    """The largest independent sets of the available arms, unless they are empty."""

    def feasible(arms):
        sets = [s for s in subsets(arms) if is_independent(s)]
        return [s for s in sets if s and len(s) == len(sets[-1])]

    return cache(feasible)


def conforms(oracle, size, feasible, device, seed):
    bb.testing.check_oracle(
        oracle, size, lambda a: feasible(frozenset(a)), seed=seed, device=device
    )


def seeds(device):
    """40 instances for each."""
    return range(50 if device.type == "cpu" else 4)


def test_partition_matroids_conform(device, rng):
    for seed in seeds(device):
        groups, limits = (
            np.append(0, rng.integers(4, size=6)),
            np.append(2, rng.integers(3, size=3)),
        )

        def fits(arms, groups=groups, limits=limits):
            return (np.bincount(groups[list(arms)], minlength=4) <= limits).all()

        conforms(bb.PartitionMatroid(groups, limits, seed % 2), 7, bases(fits), device, seed)
        if seed < 10:
            conforms(bb.Matroid(7, fits, seed % 2), 7, bases(fits), device, seed)


@pytest.mark.parametrize("levels", [4, 10**9])
def test_groups_of_every_size_equal_a_sort(device, levels, rng):
    for sizes in ([1, 5, 6, 16, 17, 128, 40], [3, 129]):
        groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        limits, scores = (
            [1, 9, 6, 16, 0, 3, 1][: len(sizes)],
            rng.integers(levels, size=(9, len(groups))),
        )
        masks = rng.random(scores.shape) < np.linspace(0.2, 1.2, 9)[:, None]
        oracle = bb.PartitionMatroid(groups, limits, maximize=False)
        actions = oracle(torch.tensor(scores * 1.0, device=device), masks).cpu().numpy()
        for action, own, mask in zip(actions, scores, masks, strict=True):
            arms = action[action >= 0]
            best = [np.sort(own[mask & (groups == g)])[:k] for g, k in enumerate(limits)]
            assert own[arms].tolist() == np.concatenate(best).tolist()
            assert groups[arms].tolist() == [g for g, it in enumerate(best) for _ in it]
            assert mask[arms].all() and len(set(arms)) == len(arms)


def test_groups_may_have_names():
    oracle = bb.PartitionMatroid(["news", "sport", "news", "news"], {"sport": 5, "news": 2})
    assert oracle([1, 0, 2, 3]).tolist() == [3, 2, 1]
    assert bb.PartitionMatroid([70, 5, 70], 1)([1, 0, 2]).tolist() == [1, 2]


def test_spanning_forests_conform(device, rng):
    for seed in seeds(device):
        edges = [(0, 1), *rng.integers(6, size=(6, 2)).tolist()]

        def is_forest(arms, edges=edges):
            trees = list(range(6))
            for u, v in (edges[arm] for arm in arms):
                if trees[u] == trees[v]:
                    return False
                trees = [trees[u] if tree == trees[v] else tree for tree in trees]
            return True

        oracle = bb.SpanningTree(bb.Graph(edges, directed=seed % 3), maximize=seed % 2)
        conforms(oracle, 7, bases(is_forest), device, seed)


@pytest.mark.parametrize("levels", [3, 10**9])
def test_large_spanning_forests_equal_networkx(levels, device, rng):
    edges = rng.integers(400, size=(700, 2))
    costs = rng.integers(levels, size=(20, 700)) - 1.0
    forests = bb.SpanningTree(bb.Graph(edges))(torch.tensor(costs, device=device)).cpu().numpy()
    for forest, cost in zip(forests, costs, strict=True):
        network = nx.MultiGraph()
        network.add_weighted_edges_from(zip(*edges.T, cost, strict=True))
        best = nx.minimum_spanning_tree(network)
        assert nx.is_forest(nx.MultiGraph(edges[forest].tolist())) and len(forest) == best.size()
        assert cost[forest].sum() == best.size("weight")


@pytest.mark.parametrize("maximize", [True, False])
@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 1), (1, 4), (3, 1), (2, 2), (3, 3), (2, 4), (4, 2)]
)
def test_matchings_conform(rows, columns, maximize, device):
    def is_matching(arms):
        return len({a // columns for a in arms}) == len({a % columns for a in arms}) == len(arms)

    feasible = bases(is_matching)
    for seed in seeds(device)[:5]:
        conforms(bb.Matching(rows, columns, maximize), rows * columns, feasible, device, seed)


@pytest.mark.parametrize(("rows", "columns"), [(40, 40), (9, 70), (70, 9)])
@pytest.mark.parametrize("levels", [3, 10**9])
def test_large_matchings_equal_scipy(rows, columns, levels, device, rng):
    scores = (rng.integers(levels, size=(200, rows, columns)) - 1) * 0.1
    cells = bb.Matching(rows, columns)(torch.tensor(scores, device=device).flatten(1)).cpu().numpy()
    for arms, matrix in zip(cells, scores, strict=True):
        assert (np.diff(arms // columns) > 0).all() and len(set(arms % columns)) == min(
            rows, columns
        )
        assert_close(
            matrix.flat[arms].sum(), matrix[linear_sum_assignment(matrix, True)].sum(), 1e-12
        )


@pytest.mark.parametrize("whole", [True, False])
def test_knapsacks_conform(whole, device, rng):
    for seed in seeds(device):
        costs, budget = rng.integers(6, size=7) * (1 if whole else rng.random(7)), rng.integers(12)

        def feasible(arms, costs=costs, budget=budget):
            return [s for s in subsets(arms) if costs[list(s)].sum() <= budget]

        conforms(bb.Knapsack(costs, budget), 7, cache(feasible), device, seed)


def test_a_large_knapsack_equals_the_textbook_table(device, rng):
    costs, scores = rng.integers(1, 60, 300), rng.normal(1, 1, (5, 300))
    table = np.zeros((5, 2001))
    for cost, score in zip(costs, scores.T, strict=True):
        table[:, cost:] = np.maximum(table[:, cost:], table[:, :-cost] + score[:, None])
    oracle, scores = bb.Knapsack(costs / 100, 20), torch.tensor(scores, device=device)
    assert_close(oracle.value(oracle(scores), scores), table[:, -1])
    assert bb.Knapsack([0.1, 0.2], 0.3)([1, 1]).tolist() == [0, 1]


def test_a_knapsack_past_its_limit_is_refused(rng):
    costs = rng.random(60)
    with pytest.raises(ValueError, match="limit of 8,388,608 partial sets"):
        bb.Knapsack(costs, costs.sum() / 2)(costs)


def test_enumerated_actions_conform(device, rng):
    for seed in seeds(device):
        actions = [rng.permutation(8)[: rng.integers(1, 5)].tolist() for _ in range(6)]

        def feasible(arms, actions=actions):
            return [action for action in actions if set(action) <= arms]

        conforms(bb.Enumerated(actions, seed % 2), 8, feasible, device, seed)


@pytest.mark.parametrize("maximize", [True, False])
def test_a_plain_solver_conforms(maximize, device):
    def two_best(scores):
        return np.argsort(-scores if maximize else scores, kind="stable")[:2]

    oracle = bb.Oracle.from_function(two_best, maximize=maximize)
    bb.testing.check_oracle(oracle, 4, lambda arms: combinations(arms, 2), device=device)
    assert oracle(np.ones((3, 4))).shape == (3, 2)
    masked = bb.Oracle.from_function(lambda scores, available: set(np.flatnonzero(available)))
    assert masked([1, 2, 3], [True, False, True]).tolist() == [0, 2]


def test_a_polytope_gives_its_best_vertex(device, rng):
    for _ in range(20):
        matrix, limits = rng.uniform(0.1, 1, (3, 4)), rng.uniform(1, 2, 3)
        faces, sides = np.vstack([matrix, -np.eye(4)]), np.append(limits, np.zeros(4))
        corners = [np.linalg.solve(faces[c, :], sides[list(c)]) for c in combinations(range(7), 4)]
        corners = np.array([x for x in corners if (faces @ x <= sides + 1e-9).all()])
        oracle, scores = bb.Polytope(matrix, limits), rng.normal(size=(5, 4)) * 1e-9
        amounts = oracle(torch.tensor(scores, device=device))
        assert_close(amounts, corners[(scores @ corners.T).argmax(1)])
        assert_close(1e9 * oracle.value(amounts, scores), 1e9 * (scores @ corners.T).max(1))
        assert oracle([9, 1, 1, 1], [False, True, True, True])[0] == 0


def test_the_unit_ball(device):
    scores = torch.tensor([[3e-200, -4e-200, 0], [0, 0, 0]], dtype=torch.float64, device=device)
    assert_close(bb.UnitBall(3)(scores), [[0.6, -0.8, 0], [1, 0, 0]])
    assert_close(bb.UnitBall(3)([9, 3, 4], [False, True, True]), [0, 0.6, 0.8])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bb.PartitionMatroid([0, 2], [1, 1]), "group 2 has no capacity"),
        (lambda: bb.PartitionMatroid(["a"], {"b": 1}), "group 'a' has no capacity"),
        (lambda: bb.PartitionMatroid([0], [-1]), "at least 0"),
        (lambda: bb.SpanningTree(bb.Graph([(0, 0)])), "loop"),
        (lambda: bb.Matching(2, 3)(np.ones((2, 3))), "6 arms, not 3"),
        (lambda: bb.Knapsack([1, -1], 1), "costs must be at least 0"),
        (lambda: bb.Enumerated([[0, 0]]), "distinct"),
        (lambda: bb.Enumerated([[0, 5]])([1, 2]), "arm 5"),
        (lambda: bb.Matroid(3, lambda arms: False), "independent"),
        (lambda: bb.Polytope([[1.0]], [-1]), "nothing is feasible"),
        (lambda: bb.Polytope([[1.0, 0]], [1])([1, 1]), "unbounded"),
        (lambda: bb.Polytope([[1.0]], [1, 2]), "shapes"),
        (lambda: bb.Oracle.from_function(lambda s: [0, 0])([1, 2]), "distinct"),
        (lambda: bb.Oracle.from_function(lambda s: s > 1)([1, 2]), "boolean mask"),
    ],
)
def test_bad_constraints_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_an_empty_batch_has_no_value():
    with pytest.raises(ValueError, match="empty batch"):
        bb.TopK(1).value([0], np.zeros((0, 3)))


@pytest.mark.parametrize(("size", "k"), [(2, 2), (16, 4), (17, 16), (100, 7), (128, 16)])
def test_the_best_of_a_few_are_the_heaps(size, k, rng):
    """A mask sends every call to the heap, whose order among ties must hold too."""
    scores = rng.normal(size=(600, size)) * 10.0 ** rng.integers(-300, 99, (600, 1))
    scores[:200] = rng.choice([-1.0, -0.0, 0.0, 1.0], (200, size))
    scores[200:400] = 1 + rng.integers(-9 * size, 9 * size, (200, size)) * 2.0**-50
    for oracle in (bb.TopK(k), bb.TopK(k, False, order="worst_first")):
        assert torch.equal(oracle(scores), oracle(scores, np.ones(size, bool)))
