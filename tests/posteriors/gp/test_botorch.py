import numpy as np
import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    UpperConfidenceBound,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
)
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from gpytorch.mlls import ExactMarginalLogLikelihood
from helpers import assert_close, matern, seeded

import bayesband as bb

POOL = torch.tensor(np.random.default_rng(1).random((300, 2)) * [1, 50] + [0, 100])
VALUES = (600 + 20 * torch.sin(5 * POOL[:, 0]) + POOL[:, 1] / 5)[:, None]
BOX = torch.tensor([[0.0, 100], [1, 150]], dtype=torch.float64)


@pytest.mark.parametrize("fixed_noise", [True, False])
def test_from_botorch_keeps_the_mean_the_transforms_and_the_data(fixed_noise, device):
    noise = torch.full((20, 1), 0.3, dtype=torch.float64) if fixed_noise else None
    model = SingleTaskGP(POOL[:20], VALUES[:20], noise, input_transform=Normalize(2))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    expected = model.posterior(POOL[10:])
    posterior = bb.GaussianProcess.from_botorch(model, POOL[10:].to(device))
    assert_close(posterior.mean, expected.mean[:, 0].detach(), 1e-8)
    assert_close(posterior.variance, expected.variance[:, 0].detach(), 1e-6)
    assert all(parameter.requires_grad for parameter in model.covar_module.parameters())

    joint = expected.distribution.covariance_matrix.detach()
    gain = joint[:, 99] / (joint[99, 99] + posterior.noise_std.cpu() ** 2)
    posterior.update([99], [650.0])
    assert_close(
        posterior.mean, (expected.mean[:, 0] + gain * (650 - expected.mean[99])).detach(), 1e-7
    )
    for draws in (posterior.sample(3000, seeded()), posterior.sample_paths(3000, seeded())()):
        assert_close(draws.std(0) / posterior.variance.sqrt(), 1, 0.07)


def test_a_poor_new_outcome_does_not_become_the_best_so_far():
    posterior = bb.GaussianProcess.from_botorch(
        SingleTaskGP(POOL[:40, :1], VALUES[:40]), POOL[:, :1]
    )
    posterior.update(VALUES.argmin(), VALUES.min())
    assert bb.ProbabilityOfImprovement()(posterior).max() == pytest.approx(0.5)


def test_models_that_cannot_be_converted_say_why():
    with pytest.raises(ValueError, match="not Gaussian"):
        bb.GaussianProcess.from_botorch(
            SingleTaskGP(POOL[:5, :1], VALUES[:5], outcome_transform=Log()), POOL
        )
    with pytest.raises(ValueError, match="one output"):
        bb.GaussianProcess.from_botorch(SingleTaskGP(POOL[:5, :1], VALUES[:5].repeat(1, 2)), POOL)
    with pytest.raises(ValueError, match="does not fit"):
        bb.GaussianProcess.from_botorch(SingleTaskGP(POOL[:5, :1], VALUES[:5]), POOL)


@pytest.mark.parametrize(
    "make",
    [
        bb.GaussianProcess,
        bb.BayesianLinear,
        lambda pool: bb.GaussianProcess(pool, matern(9.0), 0.1),
    ],
)
def test_botorch_optimizes_over_our_posteriors(make):
    torch.manual_seed(0)
    posterior = make(POOL)
    model = bb.to_botorch(posterior)
    posterior.update(range(12), VALUES[:12, 0])
    best = posterior.mean[:12].max()
    assert_close(UpperConfidenceBound(model, 4.0)(POOL[:, None]), bb.UCB(4)(posterior), 1e-6)
    analytic = LogExpectedImprovement(model, best)
    choice, top = optimize_acqf_discrete(analytic, 1, POOL)
    assert torch.equal(choice[0], POOL[bb.ExpectedImprovement()(posterior).argmax()])
    # Older BoTorch climbs the sum over a batch of starts, which can spoil the best of them.
    search = {"num_restarts": 4, "raw_samples": 256, "options": {"batch_limit": 1}}
    assert optimize_acqf(analytic, BOX, 1, **search)[1] > top - 1e-3
    assert_close(qLogExpectedImprovement(model, best)(choice[None]), top[None], 0.05)
    for acquisition_function in (
        qLogExpectedImprovement(model, best),
        qLogNoisyExpectedImprovement(model, POOL[:12], cache_root=False),
    ):
        batch, value = optimize_acqf(
            acquisition_function, BOX, 2, num_restarts=2, raw_samples=32, options={"maxiter": 10}
        )
        assert batch.shape == (2, 2) and value.isfinite()
    noisy = model.posterior(POOL[:3], observation_noise=True).variance[:, 0]
    assert_close(noisy, posterior.variance[:3] + posterior.noise_std**2, 1e-6)
