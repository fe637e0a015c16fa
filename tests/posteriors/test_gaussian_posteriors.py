"""The linear and Gaussian process posteriors against dense algebra and GPyTorch."""

import gpytorch
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_draws_have, conditioned, matern, seeded

import bayesband as bb
from bayesband.posteriors.gp import pool as gp_pool


def linear_case(rng):
    features = rng.normal(size=(25, 6))
    return bb.BayesianLinear(features, 1.5, 0.3), 1.5**2 * features @ features.T


def gp_case(rng):
    points = torch.tensor(rng.random((25, 2)))
    return bb.GaussianProcess(points, matern(), 0.3), matern()(points).to_dense().detach().numpy()


@pytest.mark.parametrize("case", [linear_case, gp_case])
@pytest.mark.parametrize("per_call", [1, 3, 20, 180])
def test_moments_and_draws_equal_dense_algebra(case, per_call, device, rng):
    posterior, prior = case(rng)
    posterior.to(device)
    arms, values = rng.integers(18, size=180), rng.normal(size=180)
    for end in range(per_call, 181, per_call):
        posterior.update(arms[end - per_call : end], values[end - per_call : end])
        # Read only now and then, so that variances are both kept current and left to go stale.
        if end % 20 < 10:
            mean, covariance = conditioned(prior, np.eye(25)[arms[:end]], values[:end], 0.3)
            assert_close(posterior.mean, mean)
            assert_close(posterior.variance, covariance.diagonal())
    assert_draws_have(posterior, covariance)


@pytest.mark.parametrize("case", [linear_case, gp_case])
def test_runs_of_a_batch_see_their_own_data(case, device, rng):
    single, prior = case(rng)
    posterior = single.replicate(3, device)
    arms, values = rng.integers(-1, 25, size=(40, 3, 2)), rng.normal(size=(40, 3, 2))
    for step in range(40):
        posterior.update(arms[step], values[step])
    draws = posterior.sample(4000, seeded()).cpu()
    for run in range(3):
        seen = arms[:, run] >= 0
        design = np.eye(25)[arms[:, run][seen]]
        mean, covariance = conditioned(prior, design, values[:, run][seen], 0.3)
        assert_close(posterior.mean[run], mean)
        assert_close(posterior.variance[run], covariance.diagonal())
        assert_close(draws[:, run].var(0) / torch.tensor(covariance.diagonal().copy()), 1.0, 0.07)


def test_each_run_may_have_its_own_features(device, rng):
    features = rng.normal(size=(2, 9, 3))
    batch = bb.BayesianLinear(torch.tensor(features, device=device), 1.0, 1.0)
    assert batch.variance.shape == (2, 9)
    batch.update([[0, 1], [2, 2]], [[1, 2], [3, 4]])
    mean, covariance = conditioned(features[1] @ features[1].T, np.eye(9)[[2, 2]], [3, 4], 1.0)
    assert_close(batch.mean[1], mean)
    assert_close(batch.variance[1], covariance.diagonal())


class ExactModel(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, noise_std):
        likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
        likelihood.noise = torch.tensor(noise_std**2, dtype=torch.float64)
        super().__init__(x, y, likelihood)
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


KERNELS = {
    "rbf with ard": lambda: gpytorch.kernels.ScaleKernel(
        gpytorch.kernels.RBFKernel(ard_num_dims=3)
    ),
    "matern": lambda: matern(nu=1.5),
    "sum": lambda: (
        gpytorch.kernels.LinearKernel() + gpytorch.kernels.PeriodicKernel(active_dims=[1])
    ),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("pool", [60, 2500])
def test_gp_equals_gpytorch(name, pool, device, rng):
    points, kernel = torch.tensor(rng.random((pool, 3))), KERNELS[name]().double()
    arms, values = rng.integers(50, size=70), torch.tensor(rng.normal(size=70))
    posterior = bb.GaussianProcess(points.to(device), kernel, 0.2)
    posterior.update(arms[:30], values[:30])
    for i in range(30, 70):
        posterior.update(arms[i], values[i])
    with torch.no_grad():
        reference = ExactModel(points[arms], values, kernel, 0.2).eval()(points)
        assert_close(posterior.mean, reference.mean, 1e-8)
        assert_close(posterior.variance, reference.variance, 1e-8)
    assert all(parameter.requires_grad for parameter in kernel.parameters())


@pytest.mark.parametrize("case", [linear_case, gp_case])
def test_a_million_updates_stay_exact(case, rng):
    posterior, prior = case(rng)
    arms = rng.integers(25, size=(2000, 500))
    values = np.sin(arms) + rng.normal(size=arms.shape)
    for step in range(2000):
        posterior.update(arms[step, 1:], values[step, 1:])
        assert posterior.variance.min() > 0
        posterior.update(arms[step, 0], values[step, 0])
    roots = np.sqrt(np.bincount(arms.ravel()))
    sums = np.bincount(arms.ravel(), values.ravel())
    mean, covariance = conditioned(prior, np.diag(roots), sums / roots, 0.3)
    assert_close(posterior.mean, mean, 1e-7)
    draws = posterior.sample(4000, seeded())
    assert_close(draws.var(0) / posterior.variance, 1.0, 0.07)
    if case is gp_case:
        assert_close(posterior.variance.numpy() / covariance.diagonal(), 1.0, 1e-6)
        assert posterior._factors.room < 100


def test_linear_variance_survives_a_fall_of_many_orders(rng):
    features = rng.normal(size=(30, 4))
    posterior = bb.BayesianLinear(features, prior_std=1e3, noise_std=1e-6)
    for arm in range(30):
        assert posterior.variance.min() > 0
        posterior.update([arm], [0.0])
    expected = 1e-12 * (features @ np.linalg.inv(features.T @ features) * features).sum(1)
    assert_close(posterior.variance.numpy() / expected, 1.0, 1e-5)


def test_gp_with_almost_no_noise_interpolates_a_fine_grid():
    points = np.linspace(0, 1, 400)
    posterior = bb.GaussianProcess(points, gpytorch.kernels.RBFKernel(), 1e-9)
    for arm in np.random.default_rng(0).integers(400, size=300):
        posterior.update([arm], [np.sin(3 * points[arm])])
    assert_close(posterior.sample(2, seeded())[0], np.sin(3 * points), 1e-4)


def test_scales_are_recovered(rng):
    features = rng.normal(size=(400, 40))
    truth = 600 + features @ rng.normal(0, 5, 40)
    arms = rng.integers(400, size=3000)
    linear = bb.BayesianLinear(features)
    linear.update(arms, truth[arms] + rng.normal(0, 2, 3000))
    assert linear.noise_std == pytest.approx(2, rel=0.07)
    assert linear.prior_std == pytest.approx(5, rel=0.3)
    errors = (linear.mean - torch.tensor(truth)) / linear.variance.sqrt()
    assert 0.6 < errors.square().mean().sqrt() < 1.4

    gp = bb.GaussianProcess(features[:, :1], matern(1.0))
    gp.update(arms, np.sin(features[arms, 0]) + rng.normal(0, 0.1, 3000))
    assert gp.noise_std == pytest.approx(0.1, rel=0.07)


def test_a_kernel_without_paths_keeps_its_variances_on_a_pool_too_large(monkeypatch, rng):
    monkeypatch.setitem(gp_pool._BYTES_FOR_DRAWS, "cpu", 8 * 300 * 100)
    posterior = bb.GaussianProcess(rng.random((300, 4)), matern() * matern(), 0.1)
    assert_close(posterior.sample(20_000, seeded()).var(0), 1.0, 0.03)
