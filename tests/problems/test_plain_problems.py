"""Problems and feedback in plain Python."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, final_regret
from own_parts import Greedy, PositionBased

import bayesband as bb

MEANS, TOP = np.array([0.6, 0.1, 0.4, 0.8]), bb.TopK(2)


class Coins(bb.Problem):
    means = MEANS

    def step(self, action, rng):
        return rng.random(4)[action] < MEANS[action], 1.4 - MEANS[action].sum()


def thompson(feedback=None, posterior=None, **settings):
    return bb.Policy(
        posterior or bb.NormalGamma(4), bb.Thompson(), TOP, feedback, seed=0, **settings
    )


def test_a_plain_problem_is_its_sampled_twin(device):
    sampled = bb.problems.Sampled(MEANS, TOP, lambda rng: rng.random(4) < MEANS)
    for policy in (thompson(), Greedy(MEANS[::-1], 2)):
        regrets = (
            final_regret(it, policy, rounds=40, runs=4, device=device)
            for it in (Coins(4, TOP), sampled)
        )
        assert_close(*regrets)
    bb.testing.check_problem(Coins(4, TOP))
    assert (
        type(bb.default_policy(Coins(4, TOP, outcome_range={0, 1})).posterior) is bb.BetaBernoulli
    )


@pytest.mark.parametrize("runs", [1, 3])
def test_each_run_has_its_own_state(runs):
    class Counting(bb.Problem):
        def __init__(self):
            super().__init__(4, TOP, bb.Total())
            self.rounds = 0

        def step(self, action, rng):
            self.rounds += 1
            return 0.5, self.rounds

    problem = Counting()
    assert (
        final_regret(problem, bb.default_policy(problem), rounds=4, runs=runs).tolist()
        == [10] * runs
    )
    assert problem.rounds == 0


def stepping(answer, **settings):
    return type("Mine", (bb.Problem,), {"step": lambda *_: answer})(4, TOP, **settings)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: stepping([1, 0]), "must give a pair"),
        (lambda: stepping(([1, 0, 1], 0)), "2 numbers are needed"),
        (lambda: stepping((1, 0)), "2 numbers are needed"),
        (lambda: stepping(([1, 0], np.nan)), "regret must be finite"),
        (
            lambda: stepping(([1, 2], 0), outcome_range=(0, 1)),
            r"Mine.step gives must be in \[0, 1\]",
        ),
        (lambda: stepping((1, 0), feedback=bb.Total()), "only totals"),
        (lambda: bb.Problem(4, TOP), "define step"),
        (lambda: stepping((pd.Series([1, 0], [3, 2]), 0)), "plain numbers"),
        (lambda: type("Mine", (Coins,), {"__init__": lambda _: None})(), "must call super"),
        (
            lambda: Coins(4, TOP, type("Misspelt", (bb.Feedback,), {"observed": print})()),
            "needs a method observe",
        ),
    ],
)
def test_a_problems_mistakes_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        final_regret(build(), thompson(), rounds=2, runs=2)


class FirstClick(bb.Feedback):
    """The cascade model, told as the position that was clicked, or -1."""

    outcome_size = 1

    def outcome(self, action, values, rng):
        return values.argmax() if values.any() else -1

    def observe(self, action, position):
        slots = np.arange(len(action))
        return np.where((slots <= position) | (position < 0), slots == position, np.nan)


def test_plain_feedback_is_its_built_in_twin(device):
    problem = bb.problems.Ranking(MEANS, 2)
    own, twin = (
        thompson(it, bb.BetaBernoulli(4), half_life=30).to(device)
        for it in (FirstClick(), bb.Cascade())
    )
    assert torch.equal(
        *(final_regret(problem, it, rounds=60, runs=3, device=device) for it in (own, twin))
    )
    own.tell([[0, 1], [2, 3], [3]], [0, -1, 0]), own.tell([1, 2], 1)
    twin.tell([[0, 1], [2, 3], [3]], [[1, 0], [0, 0], [1]]), twin.tell([1, 2], [0, 1])
    assert torch.equal(own.posterior.mean, twin.posterior.mean)


@pytest.mark.parametrize(
    "make",
    [bb.BayesianLinear, lambda x, *_: bb.GaussianProcess.from_covariance([0] * 4, x @ x.T, 1)],
)
def test_weights_divide_the_noise(make, rng):
    features, clicks = rng.normal(size=(4, 3)), np.array([1.0, 1.0])
    policy = thompson(PositionBased(), make(features, 1, 1))
    policy.tell([3, 1], clicks)
    rows, weights = features[[3, 1]], PositionBased.examination
    theta = np.linalg.solve(np.eye(3) + rows.T * weights @ rows, rows.T @ clicks)
    assert_close(policy.posterior.mean, features @ theta, 1e-7)


def test_side_observations_reach_other_arms():
    class Neighbours(bb.Feedback):
        reveals_all = True

        def observe(self, action, values):
            return np.where(abs(np.arange(4) - action[0]) <= 1, values, np.nan)

    policy = thompson(Neighbours())
    policy.tell([0, 3], [5, 6, 7, 8])
    assert policy.posterior.sample_means.tolist() == [5, 6, 0, 0]
    bb.testing.check_policy(policy, bb.problems.Bernoulli(MEANS, TOP))


def test_a_problems_own_feedback_decides_what_every_policy_is_told():
    class Blind(bb.Feedback):
        def outcome(self, action, values, rng):
            return 0 * values

    blind = bb.problems.Bernoulli(MEANS, TOP, feedback=Blind())
    assert final_regret(blind, thompson(), rounds=200).mean() > 50
    with pytest.raises(ValueError, match="gives the outcomes of Blind"):
        final_regret(blind, thompson(bb.FullInformation()), rounds=1)
    with pytest.raises(AssertionError, match="stated means"):
        bb.testing.check_problem(blind)
    bb.testing.check_problem(bb.problems.Bernoulli(MEANS, TOP, feedback=PositionBased()))


@pytest.mark.parametrize(
    ("answer", "requires", "cause"),
    [
        ([0, 2], (), r"observe gives must be in \[0, 1\]"),
        ([0], (), "2 numbers are needed"),
        (([0, 1], [1, 1]), (), 'requires = ."weights"'),
        ([0, 1], {"weights"}, r"must give \(values, weights\)"),
        (([0, 1], [1, -1]), {"weights"}, "at least 0"),
    ],
)
def test_a_wrong_observation_changes_nothing(answer, requires, cause):
    feedback = type("Mine", (bb.Feedback,), {"observe": lambda *_: answer, "requires": requires})()
    policy = thompson(feedback, bb.BetaBernoulli(4), half_life=1)
    policy.posterior.update([0], [1])
    with pytest.raises(ValueError, match=cause):
        policy.tell([0, 1], [1, 1])
    assert policy.t == 1 and policy.posterior.counts.tolist() == [1, 0, 0, 0]


def test_a_method_that_would_be_passed_over_is_refused():
    with pytest.raises(ValueError, match="observe would never be called"):
        thompson(type("Mine", (bb.Cascade,), {"observe": print})())
