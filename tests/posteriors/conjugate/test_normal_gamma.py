"""NormalGamma's statistics, and families that are told means of outcomes."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_close
from scipy import stats

import bayesband as bb


def test_the_skew_is_the_third_moment_over_the_second_under_forgetting(rng, device):
    arms, values = rng.integers(3, size=(200, 1)), 1e6 + rng.lognormal(size=(200, 1))
    policy = bb.Policy(bb.NormalGamma(3), bb.Greedy(), bb.TopK(1), half_life=60).to(device)
    policy.tell(arms[:150], values[:150]), policy.tell(arms[150:], values[150:])
    weights = (arms == np.arange(3)) * 0.5 ** (np.arange(200)[::-1, None] / 60)
    deviations = values - (weights * values).sum(0) / weights.sum(0)
    second, third = ((weights * deviations**power).sum(0) for power in (2, 3))
    assert_close(policy.posterior._skews[0], third / second, 1e-7)


def test_means_with_given_scales_give_the_textbook_posterior(rng, device):
    counts = np.array([1, 40, 7, 300])
    values = rng.normal(3, 2 / np.sqrt(counts))
    posterior = bb.NormalGamma(1, 1.0, prior_std=4.0, noise_std=2.0).to(device)
    posterior.update([0] * 4, values, counts=counts)
    strength = 0.25 + counts.sum()
    centre = (0.25 + counts @ values) / strength
    shape, rate = 2 + 4 / 2, 4 + (counts @ (values - centre) ** 2 + 0.25 * (1 - centre) ** 2) / 2
    reference = stats.t(2 * shape, centre, math.sqrt(rate / (shape * strength)))
    assert_close(posterior.variance, [reference.var()])
    assert_close(posterior.quantile(0.02), [reference.ppf(0.02)])


@pytest.mark.parametrize("size", [1, 4, 30])
def test_learned_scales_make_equal_counts_cancel(size, rng, tmp_path):
    # If all values are means of 500, the noise of an outcome is just that much greater.
    arms, values = np.arange(size) % 4, rng.normal(size=size)
    single, daily = bb.NormalGamma(5), bb.NormalGamma(5)
    single.update(arms, values), daily.update(arms, values, counts=500)
    bb.Policy(daily, bb.Greedy(), bb.TopK(1)).save(tmp_path / "p.bb")
    loaded = bb.load(tmp_path / "p.bb").posterior
    assert_close(daily.mean, single.mean), assert_close(daily.quantile(0.9), single.quantile(0.9))
    assert torch.equal(loaded.variance, daily.variance) and torch.equal(loaded._skews, daily._skews)


class Logs:
    def logs(y):
        return math.log(y)

    def parameters(count, logs):
        return (logs / (count + 1),)

    def mean(centre):
        return centre


class Spread:
    def parameters(count, squares):
        return (squares / (count + 1),)

    mean = Logs.mean


class SpreadOfMeans:
    def parameters(num_values, squares):
        return (squares / (num_values + 1),)

    mean = Logs.mean


@pytest.mark.parametrize(("family", "cause"), [(Logs, "sum of their logs"), (Spread, "num_values")])
def test_a_family_whose_statistics_a_mean_does_not_give_refuses_counts(family, cause):
    posterior = bb.Conjugate(family, 2)
    with pytest.raises(ValueError, match=cause):
        posterior.update([0, 0], [1.0, 3.0], counts=9)
    assert not posterior.counts.any()


def test_a_family_may_take_the_number_of_values():
    posterior = bb.Conjugate(SpreadOfMeans, 2)
    posterior.update([0, 0], [1.0, 3.0], counts=9)
    assert posterior.mean.tolist() == [6, 0] and posterior.counts.tolist() == [18, 0]
