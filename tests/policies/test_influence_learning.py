import networkx as nx
import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret

import bayesband as bb
from bayesband.experiments.player import plan_step

LINE = bb.Graph([("a", "b"), ("b", "c"), ("c", "d"), ("e", "d")])
SOCIAL = bb.Graph.from_networkx(nx.powerlaw_cluster_graph(150, 4, 0.5, seed=0)).to_directed()


def fixed(oracle, belief):
    """A policy that is too sure of `belief` to change."""
    belief = np.clip(belief, 1e-3, 1 - 1e-3)
    posterior = bb.BetaBernoulli(len(belief), 1e9 * belief, 1e9 * (1 - belief))
    return bb.Policy(posterior, bb.Greedy(), oracle)


def seen(problem, policy, device, rounds=2000):
    learner = policy.replicate(1, device, 0)
    program, regret = plan_step(problem, learner, 1, 0)
    program.run(rounds)
    posterior = learner.posterior
    return posterior.counts[0].cpu(), posterior.sample_means[0].cpu(), float(regret[0])


def test_an_edge_is_seen_exactly_when_its_start_is_influenced(device):
    problem = bb.problems.Influence(LINE, [0.5, 0.6, 0.3, 0.9], 1, epsilon=0.3)
    counts, means, _ = seen(problem, fixed(problem.oracle, [1, 1, 1, 0]), device)
    fired = (counts * means).round()
    assert counts.tolist() == [2000, fired[0], fired[1], 0]
    np.testing.assert_allclose(means[:3], [0.5, 0.6, 0.3], atol=0.07)


def test_an_edge_is_also_seen_from_its_end_and_reaches_no_one_from_there(device):
    graph = bb.Graph([("a", "b"), ("b", "c"), ("d", "b"), ("e", "d"), ("d", "f")])
    problem = bb.problems.Influence(graph, [0.5, 0.6, 0.3, 1, 1], 1, epsilon=0.3, observed="either")
    counts, means, _ = seen(problem, fixed(problem.oracle, [1, 1, 0, 0, 0]), device)
    reached = round(float(2000 * means[0]))
    assert counts.tolist() == [2000, reached, reached, 0, 0]
    np.testing.assert_allclose(means[:3], [0.5, 0.6, 0.3], atol=0.06)
    with pytest.raises(ValueError, match='"source" or "either"'):
        bb.problems.Influence(graph, 0.5, 1, observed="target")


def test_edges_that_are_seen_from_either_end_are_not_taken_for_nodes():
    graph = bb.Graph([(0, 1), (2, 1), (2, 3), (4, 2)])
    policy = bb.default_policy(bb.problems.Influence(graph, 0.5, 1, observed="either"))
    policy.tell([0, 1], [1, 1])  # from the seed 0
    assert policy.posterior.counts.tolist() == [1, 1, 0, 0]
    with pytest.raises(ValueError, match="look like nodes"):
        policy.tell([1, 3], [1, 1])


def test_an_undirected_edge_is_seen_once():
    problem = bb.problems.Influence(bb.Graph([(0, 1), (1, 2), (2, 0)], False), 1.0, 1)
    assert (
        seen(problem, fixed(problem.oracle, [1] * 3), torch.device("cpu"), 9)[0].tolist() == [9] * 3
    )


@pytest.mark.parametrize(
    ("measure", "factors"),
    [("oracle", (1, 1)), ("approximation", (0.4316, 1)), ("scaled", (1, 1 / 0.4316))],
)
def test_regret_is_the_gap_in_spread(measure, factors):
    problem = bb.problems.Influence(LINE, [0.9, 0.9, 0.9, 0.5], 1, epsilon=0.2, regret=measure)
    regret = final_regret(problem, fixed(problem.oracle, [0, 0, 0, 1]), rounds=200, runs=2)
    np.testing.assert_allclose(regret / 200, factors[0] * 3.439 - factors[1] * 1.5, atol=0.05)


def test_the_best_seeds_have_no_regret_at_all():
    problem = bb.problems.Influence(LINE, [[0.9, 0.9, 0.9, 0.1], [0.1, 0.1, 0.1, 0.9]], 1)
    regret = final_regret(problem, fixed(problem.oracle, [1, 1, 1, 0]), rounds=100, runs=2)
    assert regret[0] == 0 and regret[1] == pytest.approx(100 * (1.9 - 1.111), rel=0.05)


def test_coverage_sees_its_sources_edges_and_has_exact_regret(device):
    graph = bb.Graph([("x", 1), ("x", 2), ("y", 2), ("z", 3), (1, 4)])
    problem = bb.problems.Coverage(graph, [1, 0.5, 0.5, 0.8, 0.1], 2)
    counts, _, regret = seen(problem, fixed(problem.oracle, [1, 0.1, 1, 0, 0]), device, 10)
    assert counts.tolist() == [10, 10, 10, 0, 0]
    assert_close(regret, 10 * (2.3 - 1.75))


@pytest.mark.parametrize("kind", [bb.problems.Influence, bb.problems.Coverage])
@pytest.mark.parametrize("by_degree", [True, False])
def test_the_default_has_half_of_cucbs_regret(kind, by_degree, rng):
    p = "1/in-degree" if by_degree else rng.uniform(0, 0.2, SOCIAL.num_edges)
    problem = kind(SOCIAL, p, 3)
    default = bb.default_policy(problem)
    assert default.posterior.mean.mean() < 0.1
    policies = {"default": default, "cucb": bb.algorithms.cucb(SOCIAL.num_edges, problem.oracle)}
    regret = bb.simulate(problem, policies, rounds=100, runs=2).summary()["regret"]
    assert regret["default"] < 0.5 * regret["cucb"]


def test_a_guess_is_trusted_as_far_as_it_holds(rng):
    guess, arms = rng.uniform(0.01, 0.4, 3000), np.repeat(np.arange(2000), 30)
    for truth, error in ((guess / 2, 0.01), (np.full(3000, 0.1), 0.01)):
        posterior = bb.BetaBernoulli(3000, None, None, guess=guess)
        assert_close(posterior.mean, guess)
        posterior.update(arms, rng.random(len(arms)) < truth[arms])
        assert np.abs(posterior.mean.numpy() - truth)[2000:].max() < error
    with pytest.raises(ValueError, match="learned prior"):
        bb.BetaBernoulli(3, guess=0.1)


def test_features_carry_over_to_unseen_edges():
    problem = bb.problems.Influence(SOCIAL, "1/in-degree", 3)
    policies = {
        "ucb": bb.algorithms.im_lin_ucb(SOCIAL, 3, c=0.5),
        "ts": bb.algorithms.im_lin_ts(SOCIAL, 3),
        "cucb": bb.algorithms.cucb(SOCIAL.num_edges, problem.oracle),
    }
    regret = bb.simulate(problem, policies, rounds=60, runs=2).summary()["regret"]
    assert max(regret["ucb"], regret["ts"]) < 0.3 * regret["cucb"]


def test_im_lin_ucb_has_the_theorems_width():
    policy = bb.algorithms.im_lin_ucb(LINE, 2, np.eye(4)[:, :3], horizon=100)
    c = np.sqrt(3 * np.log(1 + 100 * 4 / 3) + 2 * np.log(100 * (5 + 1 - 2))) + 1
    assert_close(policy.acquisition.beta, c**2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: bb.default_policy(bb.problems.Influence(LINE, 0.5, 2), seed=0),
        lambda: bb.algorithms.cucb(4, bb.Coverage(LINE, 2), seed=0),
        lambda: bb.algorithms.im_lin_ucb(LINE, 2, horizon=10, seed=0),
        lambda: bb.algorithms.im_lin_ts(LINE, 2, seed=0),
    ],
)
def test_live_rounds_take_edges_and_survive_saving(build, tmp_path):
    def play(policy):
        for _ in range(6):
            yield (seeds := policy.ask())
            edges = np.flatnonzero([LINE.nodes[tail] in seeds for tail in LINE.tails])
            policy.tell(edges, edges % 2)

    policy = build()
    assert all(len(seeds) == 2 and set(seeds) <= set("abcde") for seeds in play(policy))
    policy.tell([], [])
    policy.save(tmp_path / "policy.bb")
    assert policy.t == 8 and list(play(bb.load(tmp_path / "policy.bb"))) == list(play(policy))
    assert policy.ask(available=["e"]) == ["e"]


def test_splitting_the_runs_changes_nothing(rng):
    problem = bb.problems.Influence(LINE, rng.random((3, 4)), 2)
    regrets = [
        final_regret(problem, bb.default_policy(problem), rounds=20, runs=3, share_size=size)
        for size in (1, 3)
    ]
    assert torch.equal(*regrets) and regrets[0].any()


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="single edges"):
        bb.Policy(bb.BetaBernoulli(4), bb.Thompson(), bb.Coverage(LINE, 1), bb.Cascade())
    with pytest.raises(ValueError, match="does not fit"):
        final_regret(
            bb.problems.Influence(LINE, 0.5, 1), bb.algorithms.cucb(4, bb.TopK(1)), rounds=1
        )


PEOPLE = "From,To,Probability\nAnn,Bo,1\nBo,Cy,1\nDée,Eve,0.5\n"


@pytest.mark.parametrize(
    ("options", "first", "spread"),
    [
        ((), "Ann", 3),
        (("-p", "probability"), "Ann", 3),
        (("-p", "1/in-degree"), "Ann", 3),
        (("--probability", "0,5"), "Ann", 1.75),
        (("-p", "0.5", "--undirected"), "Bo", 2),
    ],
)
def test_the_seeds_command(run, write, options, first, spread):
    status, out, _ = run("seeds", write(PEOPLE), "-k", 1, *options)
    lines = out.splitlines()
    assert (status, lines[1]) == (0, first)
    assert float(lines[2].split()[2]) == pytest.approx(spread, abs=0.06)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PEOPLE + "Eve,Ann,1.5\n", (), "line 5"),
        (PEOPLE + "Eve,Ann,0.5,7\n", (), "line 5"),
        (PEOPLE + "Eve\n", (), "line 5"),
        (PEOPLE, ("-p", "2"), "2.0"),
        (PEOPLE, ("-p", "rate"), "'rate'"),
        (PEOPLE, ("-k", "6"), "k=6 is above the number of nodes, 5"),
        ("from,to,year\n1,2,1999\n", (), "give --probability"),
    ],
)
def test_the_seeds_command_names_a_mistake(run, write, text, options, message):
    status, out, error = run("seeds", write(text), "-k", 1, *options)
    assert status == 1 and not out and message in error and error.count("\n") == 1


def test_the_influence_command(run, write, tmp_path):
    status, out, _ = run("run", "influence", write(PEOPLE), "--rounds", 5, "--runs", 2)
    assert status == 0 and all(name in out for name in ("CUCB", "IMLinUCB", "Default"))
    assert (tmp_path / "bayesband-results/regret.png").exists()


def test_regret_grows_faster_on_rays_than_on_stars():
    def regret(graph):
        policy = bb.algorithms.im_lin_ucb(graph, 1, np.eye(graph.num_edges), c=2.0, epsilon=0.2)
        return final_regret(
            bb.problems.Influence(graph, 0.8, 1), policy, rounds=600, runs=10
        ).mean()

    star, ray = (
        [regret(shape(n)) for n in (8, 32)] for shape in (bb.problems.star, bb.problems.ray)
    )
    assert ray[1] > star[1] and ray[1] / ray[0] > star[1] / star[0] > 2


def test_seeds_are_not_taken_for_arms():
    problem = bb.problems.Bernoulli([0.5] * 4, bb.Oracle.from_function(lambda _: [0]))
    with pytest.raises(ValueError, match="does not fit"):
        final_regret(problem, bb.algorithms.cucb(4, bb.Coverage(LINE, 1)), rounds=1)
