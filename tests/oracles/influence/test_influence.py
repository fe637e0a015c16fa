import array
import math
from itertools import combinations, product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close
from scipy import stats

import bayesband as bb
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, lane_state, next_exponential
from bayesband.backend.routine import routine
from bayesband.oracles.influence import maximization as influence
from bayesband.oracles.influence import reverse_sets

LINE = bb.Graph([("a", "b"), ("b", "c"), ("d", "c")])


def small_graph(seed, nodes=7, edges=11):
    """With loops, parallel edges, and probabilities of every size."""
    rng = np.random.default_rng(seed)
    graph = bb.Graph(rng.integers(nodes, size=(edges, 2)), seed % 3 > 0, nodes=range(nodes))
    p = rng.random(edges) ** rng.choice([0.3, 1, 4])
    return graph, np.where(rng.random(edges) < 0.2, rng.choice([0, 0.5, 1], edges), p)


def exact_spread(graph, p):
    """A function of the seeds, from every world."""
    live = np.array(list(product([False, True], repeat=graph.num_edges)))
    weights = np.where(live, p, 1 - p).prod(1)
    reach = np.tile(np.eye(graph.num_nodes, dtype=bool), (len(live), 1, 1))
    for tail, head, edge in zip(*graph.arcs(), strict=True):
        reach[:, tail, head] |= live[:, edge]
    for _ in range(3):
        reach = reach @ reach
    return lambda seeds: weights @ reach[:, list(seeds)].any(1).sum(1)


@routine
def draw_exponential(run, lane, keys, out):
    out[run, lane] = next_exponential(lane_state(keys, run, lane))[0]


def test_exponential_draws_are_exponential_into_the_tail(device):
    program = Program(1, device)
    out = program.map(draw_exponential, 4_000_000, Stream(0, 1, device).plan_keys(program))
    program.run()
    edges = np.append(np.linspace(0, 11, 111), np.inf)
    expected = np.diff(stats.expon.cdf(edges)) * out.numel()
    assert stats.chisquare(np.histogram(out.cpu(), edges)[0], expected).pvalue > 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_spread_equals_enumeration(seed, device):
    graph, p = small_graph(seed)
    sets, exact = [[0], [1, 2], [3, 3, 6], []], exact_spread(graph, p)
    spread = bb.expected_spread(graph, torch.tensor(p, device=device), sets, 100_000)
    assert spread.device == device
    np.testing.assert_allclose(spread.cpu(), list(map(exact, sets)), atol=5 * 3 / 100_000**0.5)


@pytest.mark.parametrize(
    "draw",
    [
        lambda u: np.full(len(u), 0.01),
        lambda u: np.full(len(u), 0.9),
        lambda u: 0.1 * u,
        lambda u: u**40,
        lambda u: np.where(u < 0.02, 1.0, 1e-7 * u),
        lambda u: 0 * u,
    ],
)
def test_a_hub_fires_each_edge_at_its_own_rate(draw, rng):
    """Each leaf leads on to its own number of nodes, so no error can cancel another."""
    p, tails = draw(rng.random(300)), np.repeat(np.arange(1, 301), np.arange(300) % 7)
    edges = [(0, leaf) for leaf in range(1, 301)] + [(t, 1000 + i) for i, t in enumerate(tails)]
    worth = 1 + np.arange(300) % 7
    spread = bb.expected_spread(bb.Graph(edges), np.append(p, np.ones(len(tails))), [0], 20_000)
    assert abs(spread - 1 - p @ worth) <= 5 * math.sqrt(p * (1 - p) @ worth**2 / 20_000) + 1e-3


def test_spread_is_batched_and_repeatable():
    p = [[1, 1, 1], [1, 0, 1], [0, 0, 0]]
    assert bb.expected_spread(LINE, p, ["a"]).tolist() == [3, 2, 1]
    assert bb.expected_spread(LINE, p, [["a"], ["a", "d"], {"b", "c"}]).tolist() == [3, 4, 2]
    assert bb.expected_spread(LINE, "1/in-degree", "a", 4000) == pytest.approx(2.5, abs=0.04)
    once, again, other = (bb.expected_spread(LINE, 0.5, ["a"], seed=s) for s in (1, 1, 2))
    assert once == again != other


def test_threads_do_not_change_the_spread():
    graph, p = small_graph(1)
    before, values = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        values.append(bb.expected_spread(graph, p, [0], 999))
    torch.set_num_threads(before)
    assert values[0] == values[1]


@pytest.mark.parametrize("weighting", ["degree", "uniform"])
def test_facebook_beside_cynetdiff(data, weighting, rng):
    models = pytest.importorskip("cynetdiff.models")
    graph = bb.read_graph(data / "snap/facebook_combined.txt", directed=False).to_directed()
    by_degree, (starts, heads, edges) = weighting == "degree", graph.outgoing
    p = graph.inverse_in_degrees() if by_degree else rng.uniform(0, 0.1, graph.num_edges)
    arrays = array.array("I", starts[:-1]), array.array("I", heads)
    model = models.IndependentCascadeModel(
        *arrays, activation_probs=array.array("f", p[edges]), rng=0
    )
    seeds, sizes = bb.InfluenceMaximization(graph, 10)(p), []
    model.set_seeds(seeds.tolist())
    for _ in range(600):
        model.reset_model()
        model.advance_until_completion()
        sizes.append(model.get_num_activated_nodes())
    spread = bb.expected_spread(graph, p, seeds, 6000)
    assert abs(spread - np.mean(sizes)) < 4.5 * stats.sem(sizes)
    assert spread > 0.99 * (873 if by_degree else 2186)


@pytest.mark.parametrize("seed", range(15))
def test_seeds_and_their_certificate_against_brute_force(seed, device):
    graph, p = small_graph(seed)
    exact, k = exact_spread(graph, p), 1 + seed % 3
    allowed = np.arange(7) != (seed if seed % 2 else -1) % 8
    best = max(map(exact, combinations(np.flatnonzero(allowed), k)))
    seeds = bb.InfluenceMaximization(graph, k).solve(torch.tensor(p, device=device), allowed)
    nodes = seeds.nodes.tolist()
    assert len(set(nodes)) == k and allowed[nodes].all()
    assert seeds.least_spread - 1e-9 <= exact(nodes) <= best <= seeds.most_possible + 1e-9
    assert seeds.ratio >= 1 - 1 / math.e - 0.1
    assert exact(nodes) >= 0.88 * best


@pytest.mark.parametrize("p", [0.6, 1.0])
def test_large_cascades_are_weighed_by_their_size(p):
    """Cliques that each ignite whole, so that nearly every set is cut short or stands for many."""
    sizes = [60, 90, 130, 200, 300]
    network = nx.disjoint_union_all(nx.complete_graph(size) for size in sizes)
    seeds = bb.InfluenceMaximization(bb.Graph.from_networkx(network), 2).solve(p)
    assert np.searchsorted(np.cumsum(sizes), seeds.nodes.numpy(), "right").tolist() == [4, 3]
    assert seeds.least_spread <= 500 <= seeds.most_possible and seeds.ratio > 0.53


def test_nodes_that_are_all_alike_are_certified_and_tie_at_random():
    graph = bb.Graph(np.arange(2000).reshape(-1, 2), directed=False)
    for p in (0.0, 1.0):
        found = [bb.InfluenceMaximization(graph, 3, seed=seed).solve(p) for seed in range(3)]
        assert min(seeds.ratio for seeds in found) > 0.53
        assert len({seeds.nodes[0].item() for seeds in found}) == 3


def test_a_batch_equals_single_calls_with_any_number_of_workers(monkeypatch, rng):
    graph = bb.Graph.from_networkx(nx.barabasi_albert_graph(80, 2, seed=0))
    p = rng.random((2, 2, graph.num_edges)) / 4
    single = [[bb.InfluenceMaximization(graph, 3)(row).tolist() for row in rows] for rows in p]
    monkeypatch.setattr(influence, "count_workers", lambda *_: 5)
    assert bb.InfluenceMaximization(graph, 3)(p).tolist() == single


def test_sets_that_are_drawn_root_by_root_are_those_drawn_in_turn(monkeypatch, rng):
    graph, probs = bb.Graph(rng.integers(60, size=(150, 2))), rng.random(150) / 4
    by_root, launch = bb.InfluenceMaximization(graph, 3).solve(probs), Program.launch

    def in_turn(program, step, *arguments, **settings):
        if step is reverse_sets.draw_sets:
            program.dense(arguments[2][:, reverse_sets.ROOM].zero_)
        launch(program, step, *arguments, **settings)

    monkeypatch.setattr(Program, "launch", in_turn)
    assert all(map(torch.equal, by_root, bb.InfluenceMaximization(graph, 3).solve(probs)))


def test_full_memory_is_told(monkeypatch):
    monkeypatch.setattr(influence, "_MOST_ENTRIES", 64)
    with pytest.warns(RuntimeWarning, match="memory limit"):
        seeds = bb.InfluenceMaximization(bb.problems.ray(200), 2).solve(0.5)
    assert seeds.ratio < 0.5 and len(seeds.nodes) == 2


def test_nodes_keep_their_labels():
    oracle = bb.InfluenceMaximization(LINE, 2)
    assert oracle(1.0) == ["a", "d"]
    assert oracle([[1, 1, 0], [0, 1, 0]], {"b", "c"}) == [["b", "c"], ["b", "c"]]
    assert oracle(1.0, pd.Series([False, False, False, True], list("abdc"))) == ["c"]
    assert oracle.value(["a"], [1, 1, 0]) == 3
    numbered = bb.InfluenceMaximization(bb.Graph([(90, 5), (90, 7)]), 2)
    assert numbered([[1, 0], [0, 1]], [[5, 90], [7]]).tolist() == [[90, 5], [7, -1]]
    pairs = bb.Graph([((0, 0), (0, 1)), ((0, 1), (1, 1))])
    assert bb.InfluenceMaximization(pairs, 1)(1.0) == [(0, 0)]
    assert bb.expected_spread(pairs, 1.0, [(0, 1)]) == 2
    negative = bb.Graph([(-1, 4)])
    assert bb.InfluenceMaximization(negative, 1)(1.0) == [-1]
    assert bb.expected_spread(negative, 1.0, [-1]) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bb.expected_spread(LINE, [0, 1.5, 0], ["a"]), ValueError, r"\[0, 1\].*1.5"),
        (lambda: bb.expected_spread(LINE, [0, 1], ["a"]), ValueError, "for 3 edges"),
        (lambda: bb.expected_spread(LINE, 0.5, ["a", "zed"]), KeyError, "no node 'zed'"),
        (lambda: bb.expected_spread(LINE, "p", ["a"]), ValueError, "not 'p'"),
        (lambda: bb.expected_spread(LINE, 0.5, ["a"], 10**12), ValueError, "at most"),
        (lambda: bb.InfluenceMaximization(LINE, 5), ValueError, "k=5 is above.*nodes, 4"),
        (lambda: bb.InfluenceMaximization(LINE, 1, 0), ValueError, "epsilon"),
        (lambda: bb.InfluenceMaximization(LINE, 1)([0, -0.25, 0]), ValueError, "-0.25"),
        (lambda: bb.InfluenceMaximization(LINE, 1)([0, math.nan, 0]), ValueError, "NaN"),
        (lambda: bb.InfluenceMaximization(LINE, 1)(0.5, set()), ValueError, "no node is avail"),
        (lambda: bb.Coverage(LINE, 4), ValueError, "sources, 3"),
        (lambda: bb.Coverage(LINE, 1)(0.5, ["c"]), ValueError, "no node is available"),
        (lambda: bb.Coverage(bb.Graph([(0, 1), (1, 2)], False), 1), ValueError, "node 1 is first"),
        (
            lambda: bb.problems.Bernoulli([0.5] * 3, bb.Coverage(LINE, 1)),
            ValueError,
            "problems.Cov",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("seed", range(10))
def test_coverage_is_greedy_and_meets_its_guarantee(seed, device):
    rng = np.random.default_rng(seed)
    edges, p = rng.integers(7, size=(30, 2)), rng.random(30)
    oracle = bb.Coverage(bb.Graph(edges), 3)

    def value(sources):
        chosen = np.isin(edges[:, 0], sources)
        return sum(1 - (1 - p[chosen & (edges[:, 1] == target)]).prod() for target in range(7))

    greedy = []
    for _ in range(3):
        greedy.append(max(set(edges[:, 0]) - set(greedy), key=lambda s: value([*greedy, s])))
    assert oracle(torch.tensor(p, device=device)).tolist() == greedy
    assert_close(oracle.value([*greedy, greedy[0]], p), value(greedy))
    assert value(greedy) >= oracle.guarantee * max(map(value, combinations(range(7), 3)))


def plain_relevance(graph, p, seeds):
    network, total = nx.DiGraph(graph.endpoints(range(graph.num_edges))), 0.0
    paths = [
        path
        for seed, node in product(seeds, set(network) - set(seeds))
        for path in nx.all_simple_paths(network, seed, node)
        if not set(path[1:]) & set(seeds)
    ]
    worlds = list(product([False, True], repeat=graph.num_edges))
    for tail, head in network.edges:
        relevant = {path[-1] for path in paths if (tail, head) in nx.utils.pairwise(path)}
        for live in worlds if relevant else ():
            reached = set(seeds)
            for _ in range(graph.num_nodes):
                reached |= {
                    v
                    for u, v, on in zip(graph.tails, graph.heads, live, strict=True)
                    if on and u in reached
                }
            total += len(relevant) ** 2 * (tail in reached) * np.where(live, p, 1 - p).prod()
    return math.sqrt(total)


@pytest.mark.parametrize("k", [1, 2])
def test_relevance_equals_its_definition(k, rng):
    graph = bb.Graph([(0, 1), (1, 0), (1, 2), (2, 1), (3, 1), (2, 4), (5, 6)])
    p = np.append(rng.random(6), 1.0)
    best = max(plain_relevance(graph, p, seeds) for seeds in combinations(range(7), k))
    assert bb.max_observed_relevance(graph, p, k) == pytest.approx(best)


def test_relevance_of_a_star_and_what_is_refused():
    assert bb.max_observed_relevance(bb.problems.star(10), 0.5) == pytest.approx((81 + 4) ** 0.5)
    with pytest.raises(ValueError, match="forest"):
        bb.max_observed_relevance(bb.Graph([(0, 1), (1, 2), (2, 0)]), 0.5)
    with pytest.raises(ValueError, match="limit"):
        bb.max_observed_relevance(bb.problems.star(1000), 0.5, 10)


@pytest.mark.parametrize("size", [20, 400])
def test_edge_features_tell_communities_apart(size):
    network = nx.planted_partition_graph(2, size, 12 / size, 1 / size, seed=0)
    graph = bb.Graph.from_networkx(network).to_directed()
    features = bb.edge_features(graph, 4).numpy()
    inside = graph.tails // size == graph.heads // size
    assert features.shape == (graph.num_edges, 4)
    assert np.linalg.norm(features, axis=1).max() == pytest.approx(1)
    assert ((features[:, 3] > 0) == inside).mean() > 0.95
    assert [bb.edge_features(LINE, d).shape[1] for d in (1, 2, 9)] == [1, 2, 9]


@pytest.mark.parametrize("epsilon", [0.1, 0.5])
@pytest.mark.parametrize("part", [nx.complete_graph(50), nx.cycle_graph(500, nx.DiGraph)])
def test_the_certificate_is_reached_among_many_equal_components(part, epsilon):
    graph = bb.Graph.from_networkx(nx.disjoint_union_all([part] * 40))
    oracle = bb.InfluenceMaximization(graph, 1, epsilon)
    seeds = oracle.solve(1.0)
    assert seeds.least_spread <= len(part) <= seeds.most_possible
    assert seeds.ratio >= oracle.guarantee


def test_as_many_workers_as_on_a_card_have_room_for_large_sets(monkeypatch):
    graph = bb.Graph.from_networkx(nx.gnm_random_graph(300, 1500, seed=0))
    alone = bb.InfluenceMaximization(graph, 2).solve(0.2)
    monkeypatch.setattr(influence, "count_workers", lambda *_: 8192)
    crowded = bb.InfluenceMaximization(graph, 2).solve(0.2)
    assert_close(crowded.most_possible, alone.most_possible)
    assert crowded.nodes.tolist() == alone.nodes.tolist()


def test_batches_of_new_sizes_replace_each_other():
    oracle = bb.InfluenceMaximization(LINE, 1)
    for size in range(1, 4):
        assert oracle(np.ones((size, 3))) == [["a"]] * size
    assert len(oracle._plans._plans) == 1


@pytest.mark.parametrize("kind", [bb.InfluenceMaximization, bb.Coverage])
def test_a_value_needs_probabilities(kind):
    for bad in (-0.5, 1.5):
        with pytest.raises(ValueError, match=r"in \[0, 1\]"):
            kind(LINE, 1).value(["a"], [0.5, bad, 0.5])
    with pytest.raises(ValueError, match="shape"):
        kind(LINE, 1).value(["a"], np.zeros((0, 3)))


def test_what_only_looks_like_nodes_or_edges_is_refused():
    with pytest.raises(ValueError, match="boolean mask"):
        bb.expected_spread(bb.Graph([(0, 1), (1, 2)]), 0.5, np.array([False, False, True]))
    with pytest.raises(ValueError, match="from_networkx"):
        bb.Graph(nx.grid_2d_graph(2, 2))
    with pytest.raises(ValueError, match="from_networkx"):
        bb.expected_spread(nx.path_graph(3), 0.5, [0])
    assert bb.Graph(pd.Series([(0, 1), (1, 2)])).endpoints([1]) == [(1, 2)]


def test_a_policy_must_choose_among_the_problems_own_nodes():
    wider = bb.Graph(LINE.endpoints(range(3)), nodes="efg")
    for oracle in (bb.InfluenceMaximization(wider, 1), bb.Oracle.from_function(lambda _: [2])):
        policy = bb.Policy(bb.BetaBernoulli(3), bb.Thompson(), oracle)
        with pytest.raises(ValueError, match="but the problem uses"):
            bb.simulate(bb.problems.Influence(LINE, 0.5, 1), {"p": policy}, rounds=1)
