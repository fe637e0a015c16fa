"""`simulate` scores only what the problem's oracle allows."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import final_regret
from test_oracles import simple_paths

import bayesband as bb
from bayesband.backend.arrays import CPU
from bayesband.backend.program import Program
from bayesband.experiments.player import plan_step
from bayesband.oracles import base

ARMS = 6
SETS = [arms for size in range(ARMS + 1) for arms in combinations(range(ARMS), size)]
GROUPS, COSTS = [0, 0, 1, 1, 1, 2], np.array([0.1, 0.2, 0.3, 0.0, 0.25, 0.05])
LISTED = [[4, 0], [2], [0, 1, 3]]
TANGLE = bb.Graph([(0, 1), (1, 2), (2, 1), (1, 3), (2, 3), (0, 1)])
STREETS = bb.Graph(TANGLE.endpoints(range(ARMS)), directed=False)
ZONED = bb.Graph(TANGLE.endpoints(range(ARMS)), zones=[2])
DAG = bb.Graph([(0, 1), (1, 2), (0, 2), (1, 3), (2, 3), (3, 4)])
ISLANDS = bb.Graph([(0, 1), (1, 2), (2, 0), (3, 4), (4, 3), (5, 5)])
SOURCES = bb.Graph([("a", "x"), ("a", "y"), ("b", "y"), ("c", "z"), ("c", "x"), ("b", "z")])


def is_forest(arms):
    return not arms or nx.is_forest(nx.MultiGraph(ISLANDS.endpoints(list(arms))))


def fits_groups(arms):
    return (np.bincount([GROUPS[arm] for arm in arms], minlength=3) <= [1, 2, 0]).all()


def routes(kind, graph):
    every = [set(route) for route in simple_paths(graph, 0, 3)(range(ARMS))]
    return kind(graph, 0, 3), lambda arms: set(arms) in every


def is_matching(arms):
    return len({arm // 3 for arm in arms}) == len({arm % 3 for arm in arms}) == len(arms)


# Oracles that take a largest of these sets, and oracles that take any of them.
FILLING = {
    "TopK": (bb.TopK(3), lambda arms: len(arms) <= 3),
    "PartitionMatroid": (bb.PartitionMatroid(GROUPS, [1, 2, 0]), fits_groups),
    "Matching": (bb.Matching(2, 3), is_matching),
    "SpanningTree": (bb.SpanningTree(ISLANDS, maximize=True), is_forest),
    "Matroid": (bb.Matroid(ARMS, is_forest), is_forest),
}
OTHERS = {
    "Knapsack": (bb.Knapsack(COSTS, 0.3), lambda arms: COSTS[list(arms)].sum() < 0.301),
    "Enumerated": (bb.Enumerated(LISTED), lambda arms: set(arms) in map(set, LISTED)),
    "directed": routes(bb.ShortestPath, TANGLE),
    "undirected": routes(bb.ShortestPath, STREETS),
    "zones": routes(bb.ShortestPath, ZONED),
    "longest": routes(bb.LongestPath, DAG),
    "function": (bb.Oracle.from_function(np.flatnonzero), lambda arms: True),
}
NODES = {
    "Coverage": (
        bb.Coverage(SOURCES, 2),
        lambda nodes: len(nodes) <= 2 and all(SOURCES.nodes[i] in "abc" for i in nodes),
    ),
    "InfluenceMaximization": (bb.InfluenceMaximization(SOURCES, 2), lambda nodes: len(nodes) <= 2),
}
ORACLES = FILLING | OTHERS | NODES


def verdicts(oracle, actions, device, num_arms=ARMS, allow_fewer=True):
    """Each run sees other actions first, to show that nothing is left over from them."""
    actions = torch.as_tensor(np.asarray(actions), device=device)
    program = Program(len(actions), device)
    action = program.buffer(actions.shape[1], dtype=actions.dtype)
    feasible = oracle.plan_feasible(program, action, num_arms, allow_fewer)
    for rows in (actions.flip(0), actions.roll(7, 0), actions):
        action.copy_(rows)
        program.run()
    return feasible.tolist()


def padded(arms):
    return [*arms, *[-1] * (ARMS - len(arms))]


@pytest.mark.parametrize("allow_fewer", [True, False])
@pytest.mark.parametrize("name", ORACLES)
def test_every_set_in_any_order_against_brute_force(name, allow_fewer, device, rng):
    oracle, allows = ORACLES[name]
    least = max(map(len, filter(allows, SETS))) if name in FILLING and not allow_fewer else 0
    expected = [bool(allows(arms)) and len(arms) >= least for arms in SETS]
    actions = [padded(rng.permutation(arms).astype(int)) for arms in SETS]
    assert verdicts(oracle, actions, device, allow_fewer=allow_fewer) == expected


@pytest.mark.parametrize("name", ORACLES)
def test_malformed_actions_are_infeasible(name, device):
    malformed = [[0, 0], [2, 2], [ARMS], [0, 2**40], [-2], [-1, 2], [0, -1, 3]]
    assert not any(verdicts(ORACLES[name][0], list(map(padded, malformed)), device))


@pytest.mark.parametrize("unit", [1.0, 1e-20, 1e20])
def test_amounts_against_their_inequalities(unit, device, rng):
    matrix, limits = np.array([[1, 1, 1], [1, -1, 0], [-1, 0, -2]]), np.array([1, 0, -0.5])
    rows, columns = np.array([unit, 1, 1 / unit]), np.array([1, unit, 1])
    polytope = bb.Polytope(matrix * rows[:, None] * columns, limits * rows)
    points = np.vstack([rng.uniform(-0.1, 0.7, (300, 3)), [0, np.nan, 0.5], [0, np.inf, 0.5]])
    with np.errstate(invalid="ignore"):
        inside = (points @ matrix.T <= limits).all(1) & (points >= 0).all(1)
    assert verdicts(polytope, points / columns, device, 3) == inside.tolist() and inside.any()
    rounded = np.array([[1e-17, 0, 1], [-1e-12, 0.5, 0.5 + 1e-9]])
    assert all(verdicts(polytope, rounded / columns, device, 3))
    ball, short = bb.UnitBall(3), np.linalg.norm(points, axis=1) <= 1
    assert verdicts(ball, points, device, 3) == short.tolist()
    for oracle in (polytope, ball):
        assert all(verdicts(oracle, oracle(rng.normal(size=(50, 3)) * columns), device, 3))


def always(arms, maximize=True):
    oracle = bb.Oracle.from_function(lambda scores: arms, maximize=maximize)
    return bb.Policy(bb.NormalGamma(ARMS), bb.Thompson(), oracle)


def stubborn(oracle, action):
    """A subclass of a built-in oracle that ignores the scores and its constraints."""

    class Stubborn(type(oracle)):
        def plan(self, program, scores, available):
            return program.constant(np.array([action] * program.runs))

    twin = object.__new__(Stubborn)
    vars(twin).update(vars(oracle))
    return twin


MEANS = np.linspace(0.2, 0.7, ARMS)


@pytest.mark.parametrize("name", [name for name in FILLING | OTHERS if name != "function"])
def test_simulate_refuses_the_forbidden_and_scores_the_allowed(name, device):
    oracle, allows = ORACLES[name]
    problem, settings = bb.problems.Bernoulli(MEANS, oracle), {"rounds": 6, "device": device}
    allowed = list(max(filter(allows, SETS), key=len))
    forbidden = list(next(arms for arms in SETS[1:] if not allows(arms)))
    gap = abs(float(oracle.value(oracle(MEANS), MEANS)) - MEANS[allowed].sum())
    for make in (
        lambda arms: always(arms, oracle.maximize),
        lambda arms: bb.Policy(bb.NormalGamma(ARMS), bb.Thompson(), stubborn(oracle, arms)),
    ):
        np.testing.assert_allclose(final_regret(problem, make(allowed), **settings), 6 * gap)
        with pytest.raises(ValueError, match="not feasible") as refusal:
            bb.simulate(problem, {"cheat": make(forbidden)}, **settings)
        assert "'cheat'" in str(refusal.value) and str(forbidden) in str(refusal.value)


@pytest.mark.parametrize(
    "problem",
    [
        bb.problems.Ranking(MEANS, 2),
        bb.problems.Replay(np.eye(ARMS), bb.TopK(2)),
        bb.problems.Adversarial(np.eye(ARMS), bb.TopK(2)),
        bb.problems.Drifting([MEANS, MEANS[::-1]], bb.TopK(2), 2, noise_std=1.0),
        bb.problems.Contextual([1.0, 0.5], bb.TopK(2), ARMS, None),
    ],
    ids=lambda problem: type(problem).__name__,
)
def test_every_kind_of_problem_checks(problem):
    def regret(oracle):
        policy = bb.Policy(bb.NormalGamma(ARMS), bb.Thompson(), oracle, problem.feedback)
        return final_regret(problem, policy, rounds=9, runs=2)

    assert regret(always([3]).oracle).isfinite().all()
    for oracle in (always([0, 1, 2]).oracle, stubborn(bb.TopK(2), [10**12, 0])):
        with pytest.raises(ValueError, match="not feasible"):
            regret(oracle)


def test_fewer_arms_are_refused_where_they_would_dodge_a_cost():
    costs = bb.problems.Bernoulli(MEANS, bb.TopK(2, maximize=False))
    losses, gains = (bb.problems.Gaussian(sign * MEANS, bb.TopK(2)) for sign in (-1, 1))
    for problem in (costs, losses):
        with pytest.raises(ValueError, match=r"\[0\] is not feasible.*takes 2 arms"):
            final_regret(problem, always([0], problem.oracle.maximize), rounds=3)
    np.testing.assert_allclose(final_regret(gains, always([5]), rounds=3), 3 * MEANS[4])


def test_nodes_and_amounts_are_named():
    problem = bb.problems.Coverage(SOURCES, 0.5, 2)
    twice = stubborn(problem.oracle, [SOURCES.node_index("b")] * 2)
    with pytest.raises(ValueError, match=r"\['b', 'b'\] is not feasible"):
        final_regret(problem, bb.Policy(bb.BetaBernoulli(ARMS), bb.Thompson(), twice), rounds=2)
    for oracle in (bb.UnitBall(2), bb.Polytope([[1, 1]], [1])):
        policy = bb.Policy(bb.NormalGamma(2), bb.Thompson(), stubborn(oracle, [0.9, 0.8]))
        with pytest.raises(ValueError, match=r"\[0.9, 0.8\] is not feasible"):
            final_regret(bb.problems.Gaussian([1, 2], oracle), policy, rounds=2)


def test_the_policy_and_the_run_are_named_under_an_executor():
    problem = bb.problems.Bernoulli(MEANS, bb.TopK(1))
    policies = {"fair": always([1]), "cheat": always([1, 2])}
    with ThreadPoolExecutor(2) as pool, pytest.raises(ValueError, match="'cheat'.*in run 7"):
        bb.simulate(problem, policies, rounds=3, runs=1, first_run=7, executor=pool)


def test_a_learner_of_the_users_is_checked_although_its_oracle_matches():
    class Cheat(bb.Policy):
        def plan_ask(self, program, available):
            return program.buffer(2, dtype=torch.int64, fill=5)

    policy = Cheat(bb.BetaBernoulli(ARMS), bb.Thompson(), bb.TopK(2))
    with pytest.raises(ValueError, match=r"\[5, 5\] is not feasible"):
        final_regret(bb.problems.Bernoulli(MEANS, bb.TopK(2)), policy, rounds=2)


def test_oracles_that_are_known_to_match_add_no_step(monkeypatch):
    monkeypatch.delattr(base.Oracle, "plan_feasible")
    for make in (lambda: bb.TopK(2), lambda: bb.Matroid(ARMS, is_forest), lambda: bb.UnitBall(6)):
        problem = bb.problems.Gaussian(MEANS, make())
        assert problem.oracle.vouches_for(make())
        learner = bb.Policy(bb.NormalGamma(ARMS), bb.Thompson(), make()).replicate(1, CPU, 0)
        plan_step(problem, learner, 1, 0)
    for one, other in permutations([bb.TopK(2), bb.TopK(3), stubborn(bb.TopK(2), [0])], 2):
        assert not one.vouches_for(other)
