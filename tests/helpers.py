import gpytorch
import numpy as np
import torch

import bayesband as bb


def assert_close(actual, expected, tolerance=1e-9):
    actual, expected = (x.cpu().numpy() if torch.is_tensor(x) else x for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def matern(lengthscale=0.4, nu=2.5):
    kernel = gpytorch.kernels.MaternKernel(nu=nu).double()
    kernel.lengthscale = lengthscale
    return kernel


def thompson_ranker(num_items=16, k=4, seed=0):
    return bb.Policy(
        bb.BetaBernoulli(num_items), bb.Thompson(), bb.TopK(k), bb.Cascade(), seed=seed
    )


def final_regret(problem, policy, **settings):
    """[runs]."""
    return bb.simulate(problem, policy, progress=False, **settings).regret["policy"][:, -1]


def conditioned(covariance, design, values, noise_std):
    """The mean and covariance of a zero-mean Gaussian vector f, given values = design f + noise."""
    gram = design @ covariance @ design.T + noise_std**2 * np.eye(len(design))
    gain = np.linalg.solve(gram, design @ covariance).T
    return gain @ values, covariance - gain @ design @ covariance


def assert_draws_have(posterior, covariance, n=40_000):
    """Every entry of the draws' covariance within six standard errors."""
    sample = np.cov(posterior.sample(n, seeded()).cpu().numpy().T)
    variance = covariance.diagonal()
    error = np.sqrt((np.outer(variance, variance) + covariance**2) / n)
    assert (np.abs(sample - covariance) <= 6 * error).all()
