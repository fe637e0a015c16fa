"""Arms that are taken out for good."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, final_regret, matern, seeded

import bayesband as bb

POINTS = np.random.default_rng(0).random((8, 2))
KEPT = [0, 2, 3, 5, 7]
MAKERS = {
    "beta": lambda: bb.BetaBernoulli(8, alpha=np.arange(1, 9)),
    "learned beta": lambda: bb.BetaBernoulli(8, None, None),
    "guessed beta": lambda: bb.BetaBernoulli(8, None, None, guess=POINTS[:, 0]),
    "normal": lambda: bb.NormalGamma(8),
    "linear": lambda: bb.BayesianLinear(POINTS, 1.0, 0.5),
    "learned linear": lambda: bb.BayesianLinear(POINTS),
    "logistic": lambda: bb.BayesianLogistic(POINTS, 1.0),
    "process": lambda: bb.GaussianProcess(POINTS, matern(), 0.5),
    "learned process": lambda: bb.GaussianProcess(POINTS),
    "covariance": lambda: bb.GaussianProcess.from_covariance(1.0, POINTS @ POINTS.T, 0.5),
}


def policy_on(posterior, oracle=None, **settings):
    return bb.Policy(posterior, bb.Thompson(), oracle or bb.TopK(2), seed=0, **settings)


@pytest.mark.parametrize("kind", MAKERS)
def test_the_others_go_on_as_if_nothing_had_been_removed(kind, rng, tmp_path, device):
    whole = policy_on(MAKERS[kind](), labels=list("abcdefgh")).to(device)
    whole.tell(np.resize(list("abcefg"), (9, 2)), rng.random((9, 2)))
    pruned = copy.deepcopy(whole)
    pruned.remove_arms("e")
    pruned.remove_arms({"g", "b"})
    pruned.save(tmp_path / "pruned.bb")
    loaded = bb.load(tmp_path / "pruned.bb", device=device)
    assert loaded.labels == tuple("acdfh") and loaded.ask() == pruned.ask()
    for policy in (whole, loaded):
        policy.posterior.forget(0.7)
    for _ in range(8):  # past a refit
        told = rng.choice(list("acdh"), 2), rng.random(2)
        for policy in (whole, loaded):
            policy.tell(*told)
    # What a removed arm told of the coefficients is kept, but not what it told of the variances.
    slack = 0.03 if kind == "learned linear" else 1e-5
    for name in ("mean", "variance", "counts"):
        expected = getattr(whole.posterior, name)[KEPT]
        assert_close(getattr(loaded.posterior, name), expected, slack)


def test_a_process_keeps_only_the_removed_points_that_it_has_observed(rng):
    pool = rng.random((300, 2))
    process, whole = (bb.GaussianProcess(it, matern(), 0.1) for it in (pool[:298], pool))
    for posterior in (process, whole):
        posterior.update([0, 10, 20], [1.0, -1.0, 2.0])
        posterior.update_total([1, 30], 0.5)
    process.remove_arms(range(3, 298))
    process.add_arms(pool[298:])
    kept = [0, 1, 2, 298, 299]
    assert len(process._candidates) == 8
    assert_close(process.inputs, pool[kept])
    assert_close(process.mean, whole.mean[kept])
    assert_close(process.predict(pool)[1], whole.variance)
    assert_close(process.sample(4000, seeded()).var(0), whole.variance[kept], 0.05)
    problem = bb.problems.Gaussian(np.arange(5.0), bb.TopK(2), 0.1)
    assert final_regret(problem, policy_on(process), rounds=3, runs=2).isfinite().all()


def test_weights_names_and_the_oracle_follow():
    shop = pd.DataFrame({"price": [1.0, 9.0, 2.0, 3.0], "cost": [1, 1, 2, 1]}, index=list("abcd"))
    parts = bb.BetaBernoulli(4), bb.Greedy(), bb.Knapsack(shop.cost, 2)
    policy = bb.Policy(*parts, labels=shop.index, weights=shop.price)
    with pytest.raises(ValueError, match="give oracle= one for 3"):
        policy.remove_arms(["b"])
    assert sorted(policy.ask()) == ["b", "d"]
    policy.remove_arms(["b"], oracle=bb.Knapsack(shop.cost[["d", "c", "a"]], 2))
    assert sorted(policy.ask()) == ["a", "d"] and policy.weights.tolist() == [1, 2, 3]
    with pytest.raises(KeyError, match="'b'"):
        policy.tell(["b", "d"], [1, 1])
    policy.tell([None, "d"], [1, 1])
    assert policy.posterior.counts.tolist() == [0, 0, 1]

    unlabelled = policy_on(bb.BetaBernoulli(4, alpha=shop.price))
    unlabelled.remove_arms(torch.tensor([0, 2]))
    assert unlabelled.ask(available={"d": True, "b": False}).tolist() == [1]


@pytest.mark.parametrize(
    ("arms", "error", "cause"),
    [
        ([8], IndexError, "out of range"),
        ([-1], IndexError, "out of range"),
        (range(8), ValueError, "every arm"),
        (range(7), ValueError, "2"),
        ([True] * 8, ValueError, "boolean mask"),
    ],
)
def test_a_refused_removal_changes_nothing(arms, error, cause):
    policy = policy_on(MAKERS["process"]())
    with pytest.raises(error, match=cause):
        policy.remove_arms(arms)
    assert policy.num_arms == 8 and policy.ask().equal(policy_on(MAKERS["process"]()).ask())


def test_a_policy_notices_arms_that_were_swapped_behind_it():
    policy = policy_on(bb.NormalGamma(3), labels=list("abc"))
    policy.posterior.remove_arms(0)
    policy.posterior.add_arms(1)
    with pytest.raises(ValueError, match="through the policy's remove_arms"):
        policy.ask()


def test_a_hierarchical_prior_goes_on_learning_from_removed_arms(rng, tmp_path):
    pytest.importorskip("pyro")
    policy = policy_on(bb.HierarchicalBernoulli(12, ["x"] * 10 + ["y", "x"], refit_growth=None))
    policy.tell(range(11), rng.binomial(500, 0.04, 11) / 500, counts=500)
    policy.remove_arms(range(11), oracle=bb.TopK(1))
    policy.save(tmp_path / "pruned.bb")
    posterior = bb.load(tmp_path / "pruned.bb").posterior
    posterior.refit()
    assert float(posterior.mean[0]) == pytest.approx(0.04, abs=0.02)


class Latest:
    def __init__(self):
        self.mean = np.zeros(4)

    def update(self, arms, values):
        self.mean[arms] = values


class Shrinking(Latest):
    def remove_arms(self, arms):
        self.mean = np.delete(self.mean, arms)


def test_a_plain_model_removes_its_own_arms():
    policy = bb.Policy(bb.Posterior.from_model(Shrinking()), bb.Greedy(), bb.TopK(1))
    policy.tell([3], [5.0])
    policy.remove_arms([1])
    assert policy.ask().tolist() == [2] and policy.posterior.counts.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"give it a method remove_arms\(arms\)"):
        bb.Posterior.from_model(Latest()).remove_arms([1])
