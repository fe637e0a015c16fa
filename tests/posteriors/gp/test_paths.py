"""Sample paths under every kind of kernel: their moments, gradients and maxima."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels as k
from helpers import assert_close, matern, seeded
from scipy import optimize

import bayesband as bb
from bayesband.posteriors.gp.stationary import fourier_paths, spectrum

POINTS = torch.tensor(np.random.default_rng(3).random((40, 3)))
POINTS[:, 2] = (3 * POINTS[:, 2]).floor()
VALUES = (5 * POINTS[:, 0]).sin() + POINTS[:, 1]


def mixture():
    kernel = k.SpectralMixtureKernel(2, ard_num_dims=2, active_dims=[0, 1])
    kernel.mixture_means = torch.tensor([[[0.1, 0.8]], [[1.5, 0.3]]])
    kernel.mixture_scales, kernel.mixture_weights = 0.3, torch.tensor([0.9, 0.3])
    return kernel


def tasks():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return k.IndexKernel(3, rank=2, active_dims=[2])


KERNELS = {
    "sum": lambda: k.ScaleKernel(matern() + k.ScaleKernel(k.RBFKernel(active_dims=[1]))),
    "product": lambda: k.MaternKernel(1.5, active_dims=[0]) * k.MaternKernel(active_dims=[1, 2]),
    "seasons": lambda: k.PeriodicKernel(active_dims=[0]) * k.RQKernel() + k.ConstantKernel(),
    "cosine": lambda: k.CosineKernel(active_dims=[0]) * k.RBFKernel(),
    "mixture": mixture,
    "linear": k.LinearKernel,
    "polynomial": lambda: k.PolynomialKernel(2) + matern() * k.LinearKernel(active_dims=[0, 1]),
    "tasks": lambda: k.RBFKernel(active_dims=[0, 1]) * tasks(),
}


def taught(kernel, device="cpu"):
    posterior = bb.GaussianProcess(POINTS, kernel, 0.1).to(device)
    posterior.update(range(15), VALUES[:15])
    return posterior


@pytest.mark.parametrize("name", KERNELS)
def test_paths_have_the_dense_posteriors_moments(name, device):
    kernel = KERNELS[name]().double()
    prior = kernel(POINTS).to_dense().detach()
    gains = torch.linalg.solve(prior[:15, :15] + 0.01 * torch.eye(15), prior[:15])
    mean, covariance = VALUES[:15] @ gains, prior - prior[:, :15] @ gains
    values = taught(kernel, device).sample_paths(600, seeded())().cpu()
    std = covariance.diagonal().sqrt()
    assert_close((values.mean(0) - mean) / std, 0, 0.17)
    assert_close((values.T.cov() - covariance) / std / std[:, None], 0, 0.25)
    assert_close((values.std(0) / std).mean(), 1, 0.05)


@pytest.mark.parametrize("factors", [[2.5], [1.5], [2.5, 2.5]])
def test_paths_are_as_wide_as_the_posterior_between_noiseless_points(factors):
    kernels = [k.MaternKernel(nu) for nu in factors]
    grid = torch.linspace(0, 1, 200, dtype=torch.float64)
    posterior = bb.GaussianProcess(grid, math.prod(kernels[1:], start=kernels[0]), 1e-6)
    posterior.update(range(200), 0 * grid)
    between = (grid[1:] + grid[:-1])[::20] / 2
    stds = posterior.sample_paths(200, seeded())(between).std(0)
    assert_close((stds / posterior.predict(between)[1].sqrt()).mean(), 1, 0.1)


@pytest.mark.parametrize("name", ["learned", "linear model", "seasons", "polynomial"])
def test_gradients_through_any_leading_axes(name, device):
    if name in KERNELS:
        posterior = taught(KERNELS[name](), device)
    else:
        posterior = (bb.GaussianProcess if name == "learned" else bb.BayesianLinear)(POINTS)
        posterior.to(device).update(range(15), VALUES[:15])
    with torch.inference_mode():
        paths = posterior.sample_paths(2, seeded())
    points = (POINTS[14:18].view(2, 1, 2, 3) + 0.01).to(device).requires_grad_()
    assert paths(points).shape == (2, 2, 1, 2) and paths(points[0, 0, 0]).shape == (2,)
    assert_close(paths(points).detach().flatten(1), paths(points.detach().flatten(0, 2)))
    assert posterior.predict(points.detach().cpu().numpy())[1].shape == (2, 1, 2)
    for function in paths, posterior.predict:
        assert torch.autograd.gradcheck(function, points, fast_mode=True)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_routine_gives_torchs_waves(offset, rng):
    points = torch.tensor(offset + rng.random((130, 2)))
    given = torch.tensor(rng.normal(size=(2, 2048))), points, *spectrum(2, 2.5, points.device)
    quick = fourier_paths(*given)
    points.requires_grad_()
    assert_close(quick, fourier_paths(*given).detach(), 1e-13 * (1 + offset))


def test_extremes_are_those_that_scipy_finds_from_a_fine_grid(device, rng):
    paths = taught(matern(), device).sample_paths(3, seeded())
    box = [[0.0, -0.5, 1.0], [1.0, 0.9, 1.0]]
    grid = rng.uniform(*box, (3000, 3))
    for sign, found in (1, paths.maximize(box)), (-1, paths.minimize(box)):
        assert (found.cpu().numpy() >= box[0]).all() and (found.cpu().numpy() <= box[1]).all()
        start = grid[int(paths(grid)[0].mul(sign).argmax())]
        best = optimize.minimize(
            lambda x, sign=sign: -sign * float(paths(x)[0]), start, bounds=np.transpose(box)
        )
        assert sign * paths(found)[0, 0] > -best.fun - 1e-6


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda paths: paths.maximize([[0, 1]] * 3), r"\[2, 3\]"),
        (lambda paths: paths.maximize([[0, 2, 0], [1, 1, 1]]), "input 1 is above"),
        (lambda paths: paths.maximize([[0, 0, 0], [1, np.inf, 1]]), "bounds must be finite"),
        (lambda paths: paths(torch.full((2, 3), np.nan, requires_grad=True)), "NaN"),
        (lambda paths: paths.top_k(1, torch.zeros(2, 2, 3)), r"\[M, d\]"),
        (lambda _: taught(matern()).sample_paths(10**6), "draw at most"),
        (lambda _: taught(k.PiecewisePolynomialKernel()).sample_paths(), "has a PiecewisePoly"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(taught(matern()).sample_paths())


@pytest.mark.parametrize("reach", [1.0, 3.0, 1e4])
def test_float32_keeps_the_phases_of_near_and_far_points(reach, rng):
    points = torch.tensor(reach * rng.random((300, 35)))
    normals, waves = torch.tensor(rng.normal(size=(2, 2048))), spectrum(35, 2.5, points.device)
    rounded, exact = (fourier_paths(it, points, *waves) for it in (normals.float(), normals))
    assert (rounded - exact).abs().max() < 1e-5
