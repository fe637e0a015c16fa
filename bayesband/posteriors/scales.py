"""Learns the prior and noise variances of a Gaussian model from its marginal likelihood."""

from __future__ import annotations

import torch
from torch import Tensor

# The log of the signal-to-noise ratio is integrated over a grid, under a wide normal prior that
# keeps a handful of points from being read as pure signal or pure noise.
_LOG_RATIO_REACH = 28.0
_LOG_RATIO_STEPS = 561
_LOG_RATIO_STD = 3.0
_ROUNDING = 1e-14


def fit_scales(
    eigenvalues: Tensor,
    projections: Tensor,
    squares: Tensor,
    degrees: Tensor,
    signal: Tensor,
    prior_variance: float | None,
    noise_variance: float | None,
) -> tuple[Tensor, Tensor]:
    """The prior and noise variances [B] of y = X theta + noise; those given are kept.

    `eigenvalues` [B, r] are those of X'X, and `projections` [B, r] is X'y in its eigenvectors.
    `squares` is y'y, `degrees` the number of free outcomes, and `signal` a typical squared row of
    X, all [B].
    """
    grid = torch.linspace(
        -_LOG_RATIO_REACH,
        _LOG_RATIO_REACH,
        _LOG_RATIO_STEPS,
        dtype=squares.dtype,
        device=squares.device,
    )

    def evaluate(log_ratios: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ratios = log_ratios.exp() / signal[:, None]
        stretch = 1.0 + ratios[:, :, None] * eigenvalues[:, None]
        explained = ratios * (projections[:, None].square() / stretch).sum(2)
        residual = torch.maximum(squares[:, None] - explained, _ROUNDING * squares[:, None])
        if noise_variance is not None:
            noise = torch.full_like(ratios, noise_variance)
        elif prior_variance is not None:
            noise = prior_variance / ratios
        else:
            noise = residual / degrees[:, None].clamp(min=1.0)
        cost = degrees[:, None] * noise.log() + stretch.log().sum(2) + residual / noise
        return cost, ratios * noise, noise

    weights = torch.softmax(-0.5 * (evaluate(grid)[0] + (grid / _LOG_RATIO_STD).square()), dim=1)
    _, prior, noise = evaluate((weights * grid).sum(1, keepdim=True))
    return prior[:, 0], noise[:, 0]
