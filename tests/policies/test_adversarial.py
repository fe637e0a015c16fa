import math
from collections import Counter

import networkx as nx
import numpy as np
import pytest
from helpers import assert_close, final_regret

import bayesband as bb

# Routes of one to three edges, a parallel edge, and two edges that no route can use.
EDGES = [
    ("s", "a"),
    ("s", "b"),
    ("a", "b"),
    ("a", "t"),
    ("b", "t"),
    ("b", "t"),
    ("s", "t"),
    ("a", "x"),
    ("y", "b"),
]
PADDED_LENGTH = np.array([1, 2, 1, 2, 1, 1, 3, 0, 0])
DAG = bb.Graph(EDGES)
NETWORK = nx.MultiDiGraph([(u, v, arm) for arm, (u, v) in enumerate(EDGES)])
ROUTES = [[arm for *_, arm in path] for path in nx.all_simple_edge_paths(NETWORK, "s", "t")]
USES = np.array([np.isin(range(9), route) for route in ROUTES])
CHAIN = bb.Graph([(stage, stage + 1) for stage in range(5) for _ in range(2)])


def test_chances_equal_exponential_weights_over_the_listed_routes(device, rng):
    learner = bb.algorithms.adversarial_path(DAG, "s", "t", horizon=300, seed=0).to(device)
    (eta, gamma, beta), log_weights = learner.tuning, np.zeros(9)
    cover = Counter(tuple(route[route >= 0].tolist()) for route in learner.cover)
    floor = np.array([cover[tuple(route)] / len(learner.cover) for route in ROUTES])
    assert floor.sum() == pytest.approx(1) and (floor @ USES)[:7].all()
    assert learner.log_routes == pytest.approx(math.log(len(ROUTES)))
    for _ in range(150):
        weights = np.exp(USES @ log_weights)
        route_chances = (1 - gamma) * weights / weights.sum() + gamma * floor
        chances = route_chances @ USES
        assert_close(learner.edge_probabilities, chances)
        assert chances @ PADDED_LENGTH == pytest.approx(3)
        route, losses = learner.ask().tolist(), rng.random(9)
        gains = beta * PADDED_LENGTH + np.isin(range(9), route) * (PADDED_LENGTH - losses)
        log_weights[:7] += eta * gains[:7] / chances[:7]
        learner.tell(route, losses[route])
    batch = learner.replicate(20_000, device, seed=1).ask().cpu().numpy()
    shares = [(batch == arm).any(1).mean() for arm in range(9)]
    assert_close(learner.edge_probabilities, shares, 0.015)


def test_a_log_equals_its_rounds(rng):
    whole, stepwise = (bb.AdversarialPath(DAG, "s", "t") for _ in range(2))
    routes = [[*ROUTES[i], -1, -1][:3] for i in rng.integers(len(ROUTES), size=50)]
    losses = rng.random((50, 3))
    whole.tell(routes, losses)
    for route, loss in zip(routes, losses, strict=True):
        stepwise.tell(route, loss)
    assert_close(whole.edge_probabilities, stepwise.edge_probabilities)


def test_the_published_tuning():
    learner = bb.algorithms.adversarial_path(CHAIN, 0, 5, horizon=10_000)
    assert learner.tuning == pytest.approx((0.001316, 0.02633, 0.02146), rel=1e-3)
    assert bb.bounds.adversarial_path(10_000, learner) == pytest.approx(9560, rel=1e-3)


@pytest.mark.parametrize("published", [True, False])
def test_regret_is_sublinear_against_an_adversary_that_switches(published, device):
    def regret(horizon):
        first, second = np.tile([0.3, 0.7], 5), np.tile([1.0, 0.0], 5)
        losses = np.where(np.arange(horizon)[:, None] < horizon // 2, first, second)
        learner = bb.AdversarialPath(CHAIN, 0, 5, horizon=horizon if published else None)
        problem = bb.problems.Adversarial(losses, learner.oracle)
        return final_regret(problem, learner, rounds=horizon, runs=6, device=device).mean()

    short, long = regret(4000), regret(64_000)
    assert long < 8 * max(short, 4000**0.5) and long < 0.1 * 64_000


def test_an_adversary_may_answer_the_last_route():
    def punish(t, previous):
        losses = np.tile([0.0, 0.1], (4, 5))
        if previous is not None:
            np.put_along_axis(losses, previous.numpy(), 0.9, axis=1)
        return losses

    problem = bb.problems.Adversarial(punish, bb.ShortestPath(CHAIN, 0, 5))
    stubborn = bb.Policy(bb.BetaBernoulli(10, [1, 1e9] * 5, 1e6), bb.Greedy(), problem.oracle)
    assert_close(final_regret(problem, stubborn, rounds=100, runs=4), 5 * (99 * 0.9 - 100 * 0.1))
    assert final_regret(problem, bb.default_policy(problem), rounds=2000, runs=4).max() < 1000


def test_weights_stay_finite_over_astronomically_many_routes():
    learner = bb.AdversarialPath(
        bb.Graph([(i, i + 1) for i in range(2000) for _ in range(2)]), 0, 2000
    )
    for _ in range(20):
        learner.tell(learner.ask(), np.ones(2000))
    assert learner.edge_probabilities.sum() == pytest.approx(2000)


@pytest.mark.parametrize("route", [[0], [2, 4], [0, 4], [0, 7], [6, 6], [0, 3, 6], []])
def test_only_whole_routes_are_told(route):
    learner = bb.AdversarialPath(DAG, "s", "t")
    with pytest.raises(ValueError, match="whole route"):
        learner.tell(route, [0.5] * len(route))
    assert learner.t == 1


def test_bad_input():
    with pytest.raises(ValueError, match="cycle"):
        bb.AdversarialPath(bb.Graph([(0, 1), (1, 0)]), 0, 1)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        bb.AdversarialPath(DAG, "s", "t").tell([6], [1.5])
