"""A plain model gets each feature for which it has the members."""

import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret
from own_parts import PositionBased

import bayesband as bb


class Bare:
    def __init__(self, size=3):
        self.counts, self.sums = np.ones(size), np.zeros(size)

    mean = property(lambda self: self.sums / self.counts)

    def update(self, arms, values):
        np.add.at(self.counts, arms, 1), np.add.at(self.sums, arms, values)


class Full(Bare):
    def update(self, arms, values, weights):
        np.add.at(self.counts, arms, weights), np.add.at(self.sums, arms, weights * values)

    def forget(self, keep):
        self.counts, self.sums = 1 + keep * (self.counts - 1), keep * self.sums

    def add_arms(self, count):
        self.counts, self.sums = (
            np.append(self.counts, [1] * count),
            np.append(self.sums, [0] * count),
        )


def policy(model, rule=None, feedback=None, **settings):
    return bb.Policy(
        bb.Posterior.from_model(model), rule or bb.Greedy(), bb.TopK(2), feedback, **settings
    )


@pytest.mark.parametrize("feedback", [None, PositionBased()], ids=repr)
def test_it_forgets_and_grows_as_its_built_in_twin(feedback, rng, device, tmp_path):
    plain = policy(Full(), bb.Greedy(), feedback, half_life=4).to(device)
    twin = bb.Policy(
        bb.BayesianLinear(np.eye(4), 1, 1), bb.Greedy(), bb.TopK(2), feedback, half_life=4
    )
    arms, values = rng.integers(-1, 3, (20, 2)), rng.random((20, 2))
    plain.tell(arms, values), plain.add_arms(1), plain.tell([3, 0], [1, 0])
    twin.tell(arms, values), twin.tell([3, 0], [1, 0])
    plain.save(tmp_path / "p.bb")
    loaded = bb.load(
        tmp_path / "p.bb", posterior=Full(), **({"feedback": feedback} if feedback else {})
    )
    for each in (plain.posterior, loaded.posterior):
        (
            assert_close(each.mean, twin.posterior.mean),
            assert_close(each.counts, twin.posterior.counts),
        )


def test_indices_from_counts_need_no_members():
    problem = bb.problems.Bernoulli([0.2, 0.5, 0.6], bb.TopK(2))
    policies = policy(Bare(), bb.KLUCB()), bb.Policy(bb.BetaBernoulli(3), bb.KLUCB(), bb.TopK(2))
    assert torch.equal(*(final_regret(problem, it, rounds=50, runs=3) for it in policies))
    bb.testing.check_posterior(lambda: bb.Posterior.from_model(Bare()))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (
            lambda: policy(Bare(), bb.Thompson()),
            r"Thompson does not work with Bare.* sample\(rng\)",
        ),
        (lambda: policy(Bare(), bb.BayesUCB()), r"quantile\(q\)"),
        (lambda: policy(Bare(), half_life=3), r"half_life .* forget\(keep\)"),
        (lambda: policy(Bare(), None, PositionBased()), r"update\(arms, values, weights\)"),
        (lambda: policy(Bare()).add_arms(1), r"add_arms\(count\)"),
        (lambda: policy(Bare()).ask(context=[1]), "takes no features"),
    ],
)
def test_what_it_lacks_is_named(call, advice):
    with pytest.raises(ValueError, match=advice):
        call()


def test_a_model_that_fails_to_grow_is_left_as_it_was():
    model = Full()
    model.add_arms = print
    with pytest.raises(ValueError, match=r"mean has shape \(3,\)"):
        (learner := policy(model)).add_arms(2)
    assert learner.num_arms == len(learner.posterior.counts) == 3
