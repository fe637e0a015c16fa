"""Nominal 90% intervals hold the truth 90% of the time, on data drawn from the prior.

Each check counts independent trials, and would fail a calibrated posterior under fewer than one
seed in ten thousand.
"""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import binomtest

import bayesband as bb

FALSE_ALARMS = 1e-4
ARMS, WORLDS = 6, 4000


def assert_calibrated(posterior, truth, trials=...):
    low, high = (posterior.quantile(q).numpy()[trials] for q in (0.05, 0.95))
    inside = (low <= truth[trials]) & (truth[trials] <= high)
    assert binomtest(int(inside.sum()), inside.size, 0.9).pvalue > FALSE_ALARMS, inside.mean()


def beta_world(rng, worlds):
    truth = rng.beta(0.7, 3, (worlds, ARMS))
    return bb.BetaBernoulli(ARMS, 0.7, 3), truth, None


def normal_gamma_world(rng, worlds):
    noise = rng.gamma(2, 1 / 0.5**2, (worlds, ARMS)) ** -0.5
    truth = rng.normal(600, noise * 3 / 0.5)
    return bb.NormalGamma(ARMS, 600, prior_std=3, noise_std=0.5), truth, noise


def linear_world(rng, worlds):
    features = rng.normal(size=(ARMS, 3))
    return bb.BayesianLinear(features, 2, 0.5), rng.normal(0, 2, (worlds, 3)) @ features.T, 0.5


def process_world(rng, worlds):
    places, mean = np.linspace(0, 1, ARMS), np.arange(ARMS)
    covariance = np.exp(-8 * (places[:, None] - places) ** 2)
    truth = rng.multivariate_normal(mean, covariance, worlds)
    return bb.GaussianProcess.from_covariance(mean, covariance, 0.5), truth, 0.5


def outcomes(rng, truth, noise, arms):
    means = np.take_along_axis(truth, arms, -1)
    if noise is None:
        return rng.random(arms.shape) < means
    return rng.normal(means, np.take_along_axis(np.broadcast_to(noise, truth.shape), arms, -1))


@pytest.mark.parametrize("world", [beta_world, normal_gamma_world, linear_world, process_world])
def test_conjugate_posteriors_under_adaptive_sampling(world, rng):
    prior, truth, noise = world(rng, WORLDS)
    posterior = prior.replicate(WORLDS, prior.device)
    generator = torch.Generator().manual_seed(0)
    for _ in range(5):
        arms = posterior.sample(1, generator)[0].topk(2).indices.numpy()
        posterior.update(arms, outcomes(rng, truth, noise, arms))
    # The arms of one world may be dependent, so each world is one trial.
    assert_calibrated(posterior, truth, (np.arange(WORLDS), np.arange(WORLDS) % ARMS))


def test_normal_gamma_on_means_of_many_outcomes(rng):
    prior, truth, noise = normal_gamma_world(rng, WORLDS)
    posterior = prior.replicate(WORLDS, prior.device)
    for _ in range(3):
        arms = np.tile(np.arange(ARMS), (WORLDS, 1))
        counts = rng.integers(1, 1000, arms.shape)
        posterior.update(arms, rng.normal(truth, noise / np.sqrt(counts)), counts=counts)
    assert_calibrated(posterior, truth)


def test_normal_gamma_learns_the_noise_from_means(rng):
    truth, counts = rng.normal(50, 2, 2000), rng.integers(100, 1000, (20, 2000))
    posterior, arms = bb.NormalGamma(2000), np.tile(np.arange(2000), (20, 1))
    posterior.update(arms, rng.normal(truth, 30 / np.sqrt(counts)), counts=counts)
    # Equal noise is no draw from its prior. It covers 88.7% of such arms, from single outcomes too.
    low, high = (posterior.quantile(q).numpy() for q in (0.05, 0.95))
    assert 0.855 < ((low < truth) & (truth < high)).mean() < 0.92


@pytest.mark.parametrize("method", ["svi", "nuts"])
def test_pyro_rates_at_a_fit_and_between_fits(method, rng):
    size = 1000

    def model(arms, values):
        rates = pyro.sample("means", dist.Beta(torch.ones(size), 4.0).to_event(1))
        pyro.sample("click", dist.Bernoulli(rates[arms]).to_event(1), obs=values)

    truth = rng.beta(1, 4, size)
    posterior = bb.PyroPosterior(model, size, method=method, num_draws=200, refit_growth=None)
    for count in (3 * size, 3 * size):
        arms = rng.integers(size, size=count)
        posterior.update(arms, outcomes(rng, truth, None, arms))
        assert_calibrated(posterior, truth)


def test_pyro_dependent_means_with_unknown_noise(rng):
    pairs = 500

    def model(arms, values):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
        weights = pyro.sample("weights", dist.Normal(torch.zeros(pairs, 2), 1.0).to_event(2))
        means = weights.cumsum(1).reshape(-1)
        pyro.sample("value", dist.Normal(means[arms], noise).to_event(1), obs=values)
        return means

    truth, noise = rng.normal(size=(pairs, 2)).cumsum(1).ravel(), rng.lognormal(0, 0.5)
    posterior = bb.PyroPosterior(model, 2 * pairs, num_draws=400)
    # Only the first of each pair is observed, so the second is known through the model alone.
    for count in (6 * pairs, 2 * pairs):
        arms = 2 * rng.integers(pairs, size=count)
        posterior.update(arms, outcomes(rng, truth, noise, arms))
        assert_calibrated(posterior, truth, slice(1, None, 2))
        assert_calibrated(posterior, truth, slice(0, None, 2))


@pytest.mark.parametrize("num_groups", [1, 4])
def test_a_learned_prior(num_groups, rng):
    groups = np.arange(4000) % num_groups
    truth = rng.beta(2, np.array([18, 4, 50, 8])[groups])
    posterior = bb.HierarchicalBernoulli(len(groups), groups)
    arms = rng.integers(len(groups), size=40 * len(groups))
    posterior.update(arms, outcomes(rng, truth, None, arms))
    # Arms share only the error of the prior, which all 4,000 make small beside that of 1,000.
    assert_calibrated(posterior, truth, slice(1000))
