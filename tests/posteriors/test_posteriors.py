"""The conformance suite, and the independent posteriors against their closed forms."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, assert_draws_have, matern, seeded
from scipy import stats

import bayesband as bb

POINTS = np.random.default_rng(1).random((7, 3))
EXACT = {
    "beta": lambda: bb.BetaBernoulli(7, alpha=np.linspace(0.5, 3, 7), beta=2),
    "beta, learned": lambda: bb.BetaBernoulli(7, None, None),
    "normal-gamma": lambda: bb.NormalGamma(7),
    "normal-gamma, given mean": lambda: bb.NormalGamma(7, POINTS[:, 0]),
    "linear": lambda: bb.BayesianLinear(POINTS, 2.0, 0.5),
    "covariance": lambda: bb.GaussianProcess.from_covariance(POINTS[:, 0], POINTS @ POINTS.T, 0.3),
    "gp": lambda: bb.GaussianProcess(POINTS, matern(), 0.3),
}
LEARNED = {
    "linear, learned": lambda: bb.BayesianLinear(POINTS),
    "linear, learned noise": lambda: bb.BayesianLinear(POINTS, prior_std=1.0),
    "linear, learned prior": lambda: bb.BayesianLinear(POINTS, noise_std=0.5),
    "gp, learned": lambda: bb.GaussianProcess(POINTS),
    "gp, learned noise": lambda: bb.GaussianProcess(POINTS, matern()),
}
ALL = EXACT | LEARNED


@pytest.mark.parametrize("name", ALL)
def test_conformance(name, device):
    tolerance = 1e-8 if name in EXACT else 0.1
    bb.testing.check_posterior(lambda: ALL[name]().to(device), order_tolerance=tolerance)


def test_the_suite_catches_a_wrong_variance():
    class TooSure(bb.BetaBernoulli):
        def plan_variance(self, program):
            variance = super().plan_variance(program)
            program.dense(lambda: variance.mul_(0.5))
            return variance

    with pytest.raises(AssertionError, match="variance"):
        bb.testing.check_posterior(lambda: TooSure(3))


@pytest.mark.parametrize("name", ALL)
def test_a_pickled_posterior_continues_alike(name):
    posterior = ALL[name]()
    posterior.update([0, 1, 1], [1, 0, 1])
    posterior.sample(1)
    twin = pickle.loads(pickle.dumps(posterior))
    for each in (posterior, twin):
        each.update([2], [1])
    assert torch.equal(posterior.sample(2, seeded()), twin.sample(2, seeded()))


@pytest.mark.parametrize("name", ALL)
def test_global_torch_modes_change_nothing(name):
    def exercise(posterior):
        posterior.update([0, 3], torch.tensor([1.0, 0.0]))
        return posterior.mean, posterior.variance, posterior.sample(2, seeded())

    plain = ALL[name]()
    expected = exercise(plain), exercise(plain)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode():
            posterior = ALL[name]()
            first = exercise(posterior)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close((first, exercise(posterior)), expected, rtol=1e-3, atol=1e-3)


def test_beta_equals_scipy_in_a_batch(device, rng):
    alpha = rng.uniform(0.2, 3, (2, 3, 5))
    posterior = bb.BetaBernoulli(5, torch.tensor(alpha, device=device), 2.0)
    arms, values = rng.integers(5, size=(9, 2, 3, 4)), rng.random((9, 2, 3, 4))
    posterior.update(arms, values)
    hits = arms[..., None] == np.arange(5)
    counts, sums = hits.sum((0, 3)), (hits * values[..., None]).sum((0, 3))
    reference = stats.beta(alpha + sums, 2 + counts - sums)
    assert posterior.mean.device == device
    assert_close(posterior.mean, reference.mean())
    assert_close(posterior.variance, reference.var())
    assert_close(posterior.quantile(0.99), reference.ppf(0.99))
    assert_close(posterior.counts, counts)
    assert_close(posterior.sample_means, sums / np.maximum(counts, 1))


@pytest.mark.parametrize(("alpha", "beta"), [(2, 98), (98, 2), (1, 1)])
def test_a_learned_beta_prior_describes_the_unseen_arms(alpha, beta, rng):
    posterior, arms = bb.BetaBernoulli(2001, None, None), np.repeat(np.arange(2000), 30)
    posterior.update(arms, rng.random(len(arms)) < rng.beta(alpha, beta, 2000)[arms])
    truth = stats.beta(alpha, beta)
    assert posterior.mean[-1] == pytest.approx(truth.mean(), abs=0.1 * truth.std())
    assert posterior.variance[-1].sqrt() == pytest.approx(truth.std(), rel=0.25)


def test_beta_quantiles_over_the_whole_range_of_priors(rng):
    alpha, beta = 10 ** rng.uniform(-8, 10, (2, 3000))
    for q in (1e-9, 0.3, 0.5, 0.999):
        assert_close(
            bb.BetaBernoulli(3000, alpha, beta).quantile(q), stats.beta.ppf(q, alpha, beta), 1e-6
        )


def test_beta_draws_are_independent():
    posterior = bb.BetaBernoulli(6, 5, 5)
    assert_draws_have(posterior, np.diag(posterior.variance))


def test_inputs_are_copied_and_may_be_any_array():
    alpha = np.ones(3)
    posterior = bb.BetaBernoulli(3, alpha)
    alpha[:] = 9
    posterior.update(pd.Series([0, 1]), torch.tensor([1.0, 0.0], requires_grad=True))
    posterior.update(np.array([2.0]), [True])
    posterior.update(2, torch.tensor(1, dtype=torch.bfloat16))
    posterior.update([], [])
    assert bb.BetaBernoulli(1, np.ones(1)[::-1]).mean == 0.5
    assert_close(posterior.mean, [2 / 3, 1 / 3, 3 / 4])


def test_normal_gamma_with_given_scales_is_the_textbook_model(device, rng):
    values = rng.normal(3, 2, 11)
    posterior = bb.NormalGamma(2, prior_mean=1.0, prior_std=4.0, noise_std=2.0).to(device)
    posterior.update([0] * 11, values)
    strength = 0.25 + 11
    centre = (0.25 + values.sum()) / strength
    rate = 4 + 11 * values.var() / 2 + 0.25 * 11 * (values.mean() - 1) ** 2 / (2 * strength)
    reference = stats.t([15, 4], [centre, 1], np.sqrt([rate / (7.5 * strength), 4 / (2 * 0.25)]))
    assert_close(posterior.mean, reference.mean())
    assert_close(posterior.variance, reference.var())
    assert_close(posterior.quantile(0.02), reference.ppf(0.02))
    assert float(posterior.variance[1]) == pytest.approx(16)


def test_normal_gamma_lends_its_scale_to_little_seen_arms(rng):
    posterior = bb.NormalGamma(12)
    arms = np.repeat(np.arange(10), 200)
    posterior.update(arms, 600 + arms + rng.normal(0, 0.5, 2000))
    posterior.update([10], [604.0])
    assert posterior.variance[:10].sqrt().mean() == pytest.approx(0.5 / math.sqrt(200), rel=0.1)
    assert 0.3 < posterior.variance[10].sqrt() < 0.6
    assert posterior.mean[11] == pytest.approx(604.5, abs=0.2)
    assert 2 < posterior.variance[11].sqrt() < 4


@pytest.mark.parametrize("name", ["normal-gamma", "linear, learned", "gp, learned"])
@pytest.mark.parametrize(("unit", "offset"), [(3600.0, 0.0), (1e-6, 0.0), (1.0, 600.0), (1.0, 1e7)])
def test_learned_scales_work_in_any_unit(name, unit, offset, rng):
    plain, moved = ALL[name](), ALL[name]()
    for step, arm in enumerate(rng.integers(7, size=40)):
        value = POINTS[arm].sum() + rng.normal(0, 0.2)
        plain.update([arm], [value])
        moved.update([arm], [value * unit + offset])
        if step > 0:
            assert_close((moved.mean - offset) / unit, plain.mean, 1e-6)
            assert_close(moved.variance / unit**2, plain.variance, 1e-6)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_equal_outcomes_leave_a_usable_belief(name, value):
    posterior = ALL[name]()
    for arm in (0, 0, 1, 2, 0):
        posterior.update([arm], [value])
        assert posterior.sample(3).isfinite().all() and (posterior.variance > 0).all()


def test_a_million_outcomes_under_an_offset_keep_their_spread(rng):
    posterior, values = bb.NormalGamma(1), 1e8 + rng.normal(size=1_000_000)
    posterior.update(np.zeros(len(values), int), values)
    assert float(posterior.variance) == pytest.approx(values.var() / len(values), rel=1e-4)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: bb.BetaBernoulli(0), "num_arms"),
        (lambda: bb.BetaBernoulli(2.5), "whole number"),
        (lambda: bb.BetaBernoulli(10**12), "limit"),
        (lambda: bb.BetaBernoulli(3, alpha=0), "alpha must be positive"),
        (lambda: bb.BetaBernoulli(3, beta=1e18), "beta must be in"),
        (lambda: bb.BetaBernoulli(3, beta=math.inf), "beta must be finite"),
        (lambda: bb.BetaBernoulli(3, alpha=[1, 2]), "alpha has shape"),
        (lambda: bb.NormalGamma(3, math.nan), "prior_mean must be finite"),
        (lambda: bb.BayesianLinear([1, 2, 3]), "features must be"),
        (lambda: bb.BayesianLinear([[1, 2], [3]]), "rectangular"),
        (lambda: bb.BayesianLinear([["a"]]), "real numbers"),
        (lambda: bb.BayesianLinear([[math.nan]]), "features must be finite"),
        (lambda: bb.BayesianLinear(POINTS, prior_std=-1), "prior_std must be positive"),
        (lambda: bb.BayesianLinear(POINTS, noise_std=0), "noise_std must be positive"),
        (lambda: bb.GaussianProcess(POINTS, "rbf", 1), "GPyTorch kernel"),
        (lambda: bb.BetaBernoulli(3).update([0], [1.5]), r"in \[0, 1\], but got 1.5"),
        (lambda: bb.NormalGamma(3).update([0], [-math.inf]), "finite"),
        (lambda: bb.NormalGamma(3).update([0], [1e200]), "magnitude"),
        (lambda: bb.BetaBernoulli(3).update([0.5], [1]), "whole numbers"),
        (lambda: bb.BetaBernoulli(2).update([True, False], [1, 1]), "boolean mask"),
        (lambda: bb.BetaBernoulli(3).update([[[0]]], [[[1]]]), "shape"),
        (lambda: bb.BetaBernoulli(3).update([0, 1], [1, 1], mask=[True]), "mask has shape"),
        (lambda: bb.BetaBernoulli(3).quantile(1), "between 0 and 1"),
        (lambda: bb.BetaBernoulli(3).sample(10**10), "limit"),
        (lambda: bb.BetaBernoulli(3).sample(1, generator=0), "torch.Generator"),
        (lambda: bb.BetaBernoulli(3).to("tpu"), "device"),
    ],
)
def test_bad_input_names_its_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
