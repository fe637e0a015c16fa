"""Acquisitions that a user subclasses: for scores, or for the whole action."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import final_regret

import bayesband as bb

LISTED = bb.Enumerated([[0, 1], [2], [1, 3]])


class BestListed(bb.Acquisition):
    calls = 0

    def choose(self, posterior, oracle, *, t, available, generator):
        self.calls += 1
        actions = oracle.actions
        worth = posterior.mean.where(available, -9).cpu()[..., actions]
        return actions[(worth * (actions >= 0)).sum(-1).argmax(-1)]


def choosing(action):
    return type("Fixed", (bb.Acquisition,), {"choose": lambda *_, **__: action})()


def test_it_plays_as_its_twin_through_the_oracle_does(device):
    problem, prior = bb.problems.Bernoulli([0.1, 0.3, 0.9, 0.2], LISTED), [1.13, 1.37, 5.21, 1.79]
    rules = BestListed(), bb.Greedy()
    own, twin = (bb.Policy(bb.BetaBernoulli(4, prior), rule, LISTED).to(device) for rule in rules)
    assert torch.equal(*(final_regret(problem, it, rounds=30, device=device) for it in (own, twin)))
    assert rules[0].calls == 0
    masks = np.array([[1, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]], bool)
    assert torch.equal(own.ask(masks), twin.ask(masks)) and own.ask(masks[0]).tolist() == [2]
    bb.testing.check_policy(own, problem)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ([0, 3], r"\[0, 3\] is not feasible"),
        ([1, 1], "distinct"),
        ([2], "unavailable arm 2"),
        ([0, 1, 3], "3 arms"),
        ([0.5], "whole"),
    ],
)
def test_a_wrong_action_is_refused(action, cause):
    policy = bb.Policy(bb.BetaBernoulli(4), choosing(action), LISTED)
    with pytest.raises(ValueError, match=cause):
        policy.ask([True, True, False, True])


def test_each_refusal_names_its_own_action():
    action = [0, 3]
    policy = bb.Policy(bb.BetaBernoulli(4), choosing(action), LISTED)
    for action[1] in (3, 2):
        with pytest.raises(ValueError, match=rf"\[0, {action[1]}\] is not feasible"):
            policy.ask()


def test_what_cannot_work_is_refused_when_the_policy_is_built():
    class Needy(bb.Acquisition):
        requires = ("sample_mean",)

    for rule, settings, cause in (
        (bb.Acquisition(), {}, "must define __call__"),
        (Needy(), {}, "requires 'sample_mean', which is none of"),
        (choosing([2]), {"weights": [1, 2, 3, 4]}, "must apply any weights"),
    ):
        with pytest.raises(ValueError, match=cause):
            bb.Policy(bb.BetaBernoulli(4), rule, LISTED, **settings)


def test_one_action_is_not_taken_for_an_arm_in_each_run():
    policy = bb.Policy(bb.BetaBernoulli(4), choosing([0, 1]), bb.TopK(2))
    with pytest.raises(ValueError, match="one action .K. for each run"):
        final_regret(bb.problems.Bernoulli([0.5] * 4, bb.TopK(2)), policy, rounds=1, runs=2)


def test_labelled_scores_go_by_the_policys_labels():
    @dataclass(frozen=True)
    class Fixed(bb.Acquisition):
        best: str

        def __call__(self, posterior, **_):
            return pd.Series({self.best: 9, "a": 1, "b": 2})

    def asked(best):
        return bb.Policy(bb.BetaBernoulli(3), Fixed(best), bb.TopK(1), labels=list("abc")).ask()

    assert asked("c") == ["c"]
    with pytest.raises(KeyError, match="unknown label 'd'"):
        asked("d")


def test_it_cannot_dodge_costs_by_taking_fewer_arms():
    problem = bb.problems.Gaussian([1, 2, 3], bb.TopK(2, maximize=False))
    with pytest.raises(ValueError, match="would dodge"):
        final_regret(
            problem, bb.Policy(bb.NormalGamma(3), choosing([[0]]), problem.oracle), rounds=1, runs=1
        )
