"""A user's family of scalar functions as a posterior."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, seeded
from own_parts import GammaPoisson
from scipy import stats

import bayesband as bb


def test_it_conforms(device):
    bb.testing.check_posterior(lambda: bb.Conjugate(GammaPoisson, 4, shape=0.7).to(device))


def test_it_is_scipys_gamma_with_forgetting_and_new_arms(rng, device, tmp_path):
    arms, values = rng.integers(3, size=(40, 2)), rng.poisson(300, (40, 2))
    posterior = bb.Conjugate(GammaPoisson, 3, shape=[0.3, 2, 5])
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(2), half_life=9).to(device)
    policy.tell(arms[:-1], values[:-1]), policy.tell(arms[-1], values[-1])
    policy.add_arms(1, shape=0.4)
    weights = np.repeat(0.5 ** (np.arange(40)[::-1] / 9), 2)
    counts, totals = (np.bincount(arms.ravel(), weights * x, 4) for x in (1, values.ravel()))
    exact = stats.gamma(np.add([0.3, 2, 5, 0.4], totals), scale=1 / (1 + counts))
    policy.save(tmp_path / "p.bb")
    loaded = bb.load(tmp_path / "p.bb", family=GammaPoisson, device=device)
    for each in (posterior, loaded.posterior):
        assert_close(each.mean, exact.mean()), assert_close(each.variance, exact.var())
        assert_close(each.counts, counts)
        assert (abs(each.quantile(0.9).cpu().numpy() - exact.ppf(0.9)) < 1e-3 * exact.std()).all()
    assert torch.equal(policy.ask(users=9), loaded.ask(users=9))
    levels = exact.cdf(posterior.sample(3000, seeded()).cpu().numpy())
    assert min(stats.kstest(levels, "uniform").pvalue) > 1e-4


@pytest.mark.parametrize("shape", [0.05, 0.9, 3, 40, 999, 1001, 1e5])
def test_the_gamma_quantile_is_as_exact_as_it_says(shape):
    for q in (1e-6, 0.01, 0.5, 0.8, 1 - 1e-6):
        error = bb.scalar.gamma_quantile(shape, q) - stats.gamma.ppf(q, shape)
        assert abs(error) < 1e-3 * shape**0.5


@pytest.mark.parametrize("size", [1, 17, 300])
def test_beta_quantiles_in_blocks_equal_the_scalar_function(device, size, rng):
    a, b = 10 ** rng.uniform(-1.5, 5.5, (2, size))
    posterior = bb.BetaBernoulli(size, a, b).to(device)
    for q in (1e-30, 1e-15, 0.01, 0.5, 0.7, 1 - 1e-12):
        expected = [bb.scalar.beta_quantile(*shapes, q) for shapes in zip(a, b, strict=True)]
        np.testing.assert_allclose(posterior.quantile(q).cpu(), expected, rtol=1e-8, atol=1e-300)


class EveryStatistic:
    def logs(value):
        return math.log(value)

    def parameters(count, total, sample_mean, squares, logs, which=0):
        return ((count, total, sample_mean, squares, logs)[int(which)],)

    def mean(statistic):
        return statistic


def test_every_statistic_is_weighed_forgotten_and_saved(rng, tmp_path):
    posterior = bb.Conjugate(EveryStatistic, 5, which=np.arange(5))
    policy = bb.Policy(posterior, bb.Greedy(), bb.TopK(1), half_life=3)
    values, weights = 1e6 + rng.random(8), 0.5 ** (np.arange(8)[::-1] / 3)
    policy.tell([[0, 1, 2, 3, 4, -1]] * 8, np.outer(values, [1, 1, 1, 1, 1, np.nan]))
    posterior.forget(0.5), policy.save(tmp_path / "p.bb")
    weights, mean = weights / 2, np.average(values, weights=weights)
    expected = (
        weights.sum(),
        weights @ values,
        mean,
        weights @ (values - mean) ** 2,
        weights @ np.log(values),
    )
    assert_close(bb.load(tmp_path / "p.bb", family=EveryStatistic).posterior.mean, expected, 1e-8)


def test_a_prior_goes_by_label_and_may_make_a_batch():
    posterior = bb.Conjugate(
        GammaPoisson, 2, shape=pd.Series({"b": 4.0, "a": 2.0}), rate=pd.Series({"a": 1.0, "b": 8.0})
    )
    assert bb.Policy(posterior, bb.Greedy(), bb.TopK(1), labels=["a", "b"]).ask() == ["a"]
    assert posterior.mean.tolist() == [2, 0.5]
    assert bb.Conjugate(GammaPoisson, 2, rate=[[1, 2], [4, 5]]).mean.tolist() == [
        [1, 0.5],
        [0.25, 0.2],
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bb.Conjugate(GammaPoisson(), 2), "a family is a class"),
        (lambda: bb.Conjugate(GammaPoisson, 2, scale=1), "no setting 'scale'"),
        (lambda: bb.Conjugate(GammaPoisson, 2, rate=[1, 2, 3]), "each of 2 arms"),
        (lambda: bb.Conjugate(GammaPoisson, 2).update([0], [-1]), "at least 0"),
        (lambda: bb.Conjugate(GammaPoisson, 2, rate=[1, 2]).add_arms(1), "differ in rate"),
        (
            lambda: bb.Policy(bb.Conjugate(EveryStatistic, 2), bb.Thompson(), bb.TopK(1)),
            r"give it a function sample\(\*parameters, rng\)",
        ),
        (
            lambda: bb.Policy(
                bb.Conjugate(GammaPoisson, 2, shape=[1, -1]), bb.Thompson(), bb.TopK(1)
            ).ask(),
            "arm 1 the score nan",
        ),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


class KnownNoise:
    def parameters(count, total, mean=0.0, variance=1.0):
        return (mean / variance + total) / (1 / variance + count), 1 / (1 / variance + count)

    def mean(centre, spread):
        return centre

    def variance(centre, spread):
        return spread


def test_a_prior_may_be_named_as_a_function_of_the_family_is():
    posterior = bb.Conjugate(KnownNoise, 2, mean=2)
    posterior.update([0, 0], [1, 3])
    assert_close(posterior.mean, [2, 2]), assert_close(posterior.variance, [1 / 3, 1])


def test_a_wrong_family_is_named(tmp_path):
    with pytest.raises(ValueError, match="takes just an outcome"):
        bb.Conjugate(type("Mine", (EveryStatistic,), {"logs": lambda value, base=2: value}), 2)
    with pytest.raises(ValueError, match="`parameters` a tuple"):
        bb.Conjugate(type("Mine", (EveryStatistic,), {"parameters": lambda count: count}), 2).mean  # noqa: B018
    bb.Policy(bb.Conjugate(GammaPoisson, 2), bb.Greedy(), bb.TopK(1)).save(tmp_path / "p.bb")
    with pytest.raises(ValueError, match="family= must be the class GammaPoisson"):
        bb.load(tmp_path / "p.bb", family=KnownNoise)
