"""The default rule, on outcomes and actions that defeat plain Thompson sampling."""

import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret, seeded

import bayesband as bb
from bayesband import problems
from bayesband.backend.program import Program


def sales(prices, rates, rng):
    return np.multiply(prices, rng.random((5000, len(rates))) < rates)


def thompson(problem):
    return bb.Policy(bb.default_policy(problem).posterior, bb.Thompson(), problem.oracle)


def told(outcomes):
    """A posterior that has seen each arm's own list of outcomes."""
    posterior = bb.NormalGamma(len(outcomes))
    posterior.update(np.repeat(range(len(outcomes)), [*map(len, outcomes)]), np.hstack(outcomes))
    return posterior


def allowance(posterior, maximize=True):
    """What the arms may still gain, at an average count of 1, [L]."""
    program = Program(1, posterior.device)
    hope = posterior.plan_hope(program, 1.0 if maximize else -1.0, program.buffer(fill=1.0))
    program.run()
    return hope[0].numpy()


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (-0.01, 7)])
@pytest.mark.parametrize(
    ("prices", "rates"), [([2, 8, 100], [0.3, 0.1, 0.02]), ([1, 10], [1, 0.3])]
)
def test_no_arm_is_given_up_because_it_has_not_yet_paid(prices, rates, unit, offset, rng):
    table = offset + unit * sales(prices, rates, rng)
    problem = problems.Replay(table, bb.TopK(1, maximize=unit > 0))
    ours, plain = (
        final_regret(problem, policy, rounds=10_000, runs=20).mean() / abs(unit)
        for policy in (bb.default_policy(problem), thompson(problem))
    )
    assert ours < 3000 and ours < plain / 3


def test_a_lottery_is_tried_again_beside_an_arm_with_little_noise(rng):
    table = np.c_[rng.normal(1, 0.01, 5000), sales([10], [0.3], rng)]
    problem = problems.Replay(table, bb.TopK(1))
    assert final_regret(problem, bb.default_policy(problem), rounds=3000, runs=20).max() < 1500


def test_the_allowance_is_for_skewed_and_unpaid_arms_only(rng):
    normal = [rng.normal(mean, 1, 3000) for mean in (0, 1, 2)]
    assert allowance(told(normal)).max() < 1e-3
    skewed = told([rng.exponential(size=3000) for _ in range(3)])
    assert allowance(skewed).min() > 0.02 and not allowance(skewed, maximize=False).any()
    assert (allowance(told([*normal, [-1] * 5, [-1], [0]])) > 1).tolist() == [0, 0, 0, 1, 1, 0]
    # Without any noise, trying every arm again and again would teach nothing.
    assert (allowance(told([[0] * 3, [1] * 3, [2] * 3])) > 0).tolist() == [1, 0, 0]


@pytest.mark.parametrize(("unit", "offset"), [(1e90, 0), (1e-90, 0), (3, -1e4)])
@pytest.mark.parametrize("maximize", [True, False])
def test_scores_follow_the_outcomes_unit_and_offset(unit, offset, maximize, rng):
    outcomes = [rng.lognormal(size=40), -rng.lognormal(0, 0.5, 9), np.zeros(4), np.ones(1)]
    plain, moved = (
        bb.GuardedThompson()(told(it), t=50, maximize=maximize, generator=seeded())
        for it in (outcomes, [unit * values + offset for values in outcomes])
    )
    assert_close((moved - offset) / unit, plain, 1e-8)


def test_with_no_spread_and_no_guard_it_is_greedy(rng):
    posterior = told([rng.lognormal(size=20), np.zeros(3)])
    assert torch.equal(bb.GuardedThompson(0, 0)(posterior), posterior.mean)


def test_it_does_not_pay_for_edges_that_no_good_route_uses(rng):
    streets = bb.Graph(problems.grid_graph(14).endpoints(np.arange(420)), directed=False)
    oracle = bb.ShortestPath(streets.to_directed(), (5, 5), (8, 9))
    minutes = rng.lognormal(0, 0.6, oracle.num_arms)
    problem = problems.Uniform(0.5 * minutes, 1.5 * minutes, oracle)
    ours, plain = (
        final_regret(problem, policy, rounds=800, runs=6).mean()
        for policy in (bb.default_policy(problem), thompson(problem))
    )
    assert ours < 1.1 * plain


@pytest.mark.parametrize("prior", [(1, 1), (None, None)])
def test_it_finds_a_large_action_that_independent_draws_never_try(prior):
    problem = problems.disjoint_actions([0.7, 0.9], 45)
    policy = bb.Policy(bb.BetaBernoulli(90, *prior), bb.GuardedThompson(), problem.oracle)
    # To stay on the worse action would cost 18,000.
    assert final_regret(problem, policy, rounds=2000, runs=12).mean() < 1000


def test_a_long_route_whose_edges_fail_together_is_tried_again():
    problem = problems.disjoint_paths(50, 25, 5)
    results = bb.simulate(problem, bb.default_policy(problem), rounds=2000, runs=200, seed=2)
    # To stay on the worse route would cost 10,000.
    assert results.regret["policy"][:, -1].max() < 6000


def test_under_totals_a_variance_that_never_shrinks_costs_little():
    # Adding a number to one group and taking it from the other changes no total.
    oracle = bb.PartitionMatroid([0, 0, 0, 1, 1, 1], 1)
    problem = problems.Gaussian([0, 0.5, 1, 1, 0.5, 0], oracle, 0.5, feedback=bb.Total())
    parts = bb.BayesianLinear(np.eye(6), 5.0, 0.7), bb.GuardedThompson(), oracle, bb.Total()
    assert final_regret(problem, bb.Policy(*parts), rounds=4000, runs=8).mean() < 60
