"""Users' own parts, and the checks that are there for them."""

import numpy as np
import pytest
import torch
from helpers import final_regret
from scipy import stats

import bayesband as bb
from bayesband import problems


class KnownNoise:
    def __init__(self, size):
        self.mean, self.variance = np.zeros(size), np.ones(size)

    def update(self, arms, values):
        for arm, value in zip(arms, values, strict=True):
            self.variance[arm] /= 1 + self.variance[arm]
            self.mean[arm] += self.variance[arm] * (value - self.mean[arm])

    def sample(self, rng):
        return rng.normal(self.mean, self.variance**0.5)

    def quantile(self, q):
        return stats.norm.ppf(q, self.mean, self.variance**0.5)


def test_a_plain_model_conforms_and_acts_like_its_built_in_twin(device):
    bb.testing.check_posterior(lambda: bb.Posterior.from_model(KnownNoise(4)).to(device))
    problem = problems.Gaussian([0, 0.3, 1, 0.5], bb.TopK(2))
    twins = bb.Posterior.from_model(KnownNoise(4)), bb.BayesianLinear(np.eye(4), 1, 1)
    policies = [bb.Policy(posterior, bb.UCB(3), problem.oracle) for posterior in twins]
    torch.testing.assert_close(
        *(final_regret(problem, p, rounds=80, runs=3, device=device) for p in policies)
    )
    assert not twins[0].mean.any()
    twins[0].update([1, 1, -1, 3], [0.0] * 4)
    assert twins[0].counts.tolist() == [0, 2, 0, 1]
    with pytest.raises(ValueError, match="no mean"):
        bb.Posterior.from_model(object())


RULES = [
    bb.Thompson(),
    bb.Thompson(shared=True),
    bb.GuardedThompson(),
    bb.UCB(2),
    bb.BayesUCB(),
    bb.Greedy(),
    bb.UCB1(),
    bb.KLUCB(),
    bb.UCBV(),
    bb.CascadeThompson(),
]


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("make", [bb.BetaBernoulli, bb.NormalGamma])
def test_built_in_rules_conform(rule, make, device):
    posterior = make(4).to(device)
    posterior.update([0, 0, 1, 2], [1, 0, 1, 0])
    bb.testing.check_acquisition(rule, posterior)


def test_the_checks_catch_common_mistakes():
    with pytest.raises(AssertionError, match="generator"):
        bb.testing.check_acquisition(lambda p, **_: torch.rand(p.mean.shape), bb.BetaBernoulli(3))
    with pytest.raises(AssertionError, match="is the best"):
        first = bb.Oracle.from_function(lambda scores, available: np.flatnonzero(available)[:1])
        bb.testing.check_oracle(first, 6, lambda arms: [[arm] for arm in arms])
    with pytest.raises(AssertionError, match="stated means"):
        bb.testing.check_problem(
            problems.Sampled([1, 2], bb.TopK(1), lambda rng: rng.poisson([1, 2.5]))
        )


@pytest.mark.parametrize(
    "problem",
    [
        problems.Sampled([1, 2], bb.TopK(1), lambda rng: rng.poisson([1, 2])),
        problems.grid(2, 0.4),
        problems.linear_grid(2, 3, runs=30),
        problems.linear([0.6, 0.8]),
        problems.pricing([1, 2], [0.5, 0.3]),
        problems.disjoint_paths(6, 2, 0.4),
        problems.two_level_ranking(5, 2, 0.1, stop=0.5),
        problems.Replay([[0, 1.5], [2, 0]], bb.TopK(1)),
        problems.Adversarial([[0, 1], [1, 0.5]], bb.TopK(1)),
    ],
    ids=repr,
)
def test_problems_conform(problem):
    bb.testing.check_problem(problem)
