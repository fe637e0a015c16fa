"""Learns what a Gaussian process was not given: its kernel, or only its noise."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.posteriors.gp.data import Dataset, Outcomes
from bayesband.posteriors.gp.pool import PoolPrior
from bayesband.posteriors.scales import fit_scales
from bayesband.posteriors.schedule import REFIT_GROWTH, next_due

# Lighter rows would tell a fit next to nothing, and take the places of recent ones.
_LEAST_WEIGHT = 0.01
# However little is remembered, a fit is too costly for every few observations.
_LEAST_WAIT = 100


def next_refit(
    planned: np.ndarray, due: np.ndarray | None, told: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """At how many observations each run is refitted: once the `weight` that it remembers of those
    `told` has grown by a fifth, or has been renewed by as much. The runs `due` are fitted now."""
    planned = planned if due is None else np.where(due, next_due(told), planned)
    wait = np.maximum((REFIT_GROWTH - 1) * weight, _LEAST_WAIT)
    return np.where(weight < told - 0.5, np.minimum(planned, told + wait), planned)


def refit(
    priors: list[PoolPrior],
    candidates: Tensor,
    data: Dataset,
    due: np.ndarray,
    noise_variance: Tensor,
    given_noise: float | None,
) -> tuple[list[PoolPrior], Tensor]:
    """New priors and noise variances [runs], with the runs that are `due` refitted."""
    noise_variance = noise_variance.clone()
    if priors[0].process.fits_kernel:
        priors = priors * (len(noise_variance) // len(priors))
    for run in due:
        prior = priors[run % len(priors)]
        counts = data.counts[run]
        used = counts > _LEAST_WEIGHT * min(counts.max(), 1.0)
        arms, amounts, *rest = (part[run, used] for part in data)
        if prior.process.fits_kernel:
            process = prior.process.fitted(candidates[arms[:, 0]], Outcomes(*rest), given_noise)
            priors[run] = PoolPrior(process, candidates)
            noise_variance[run] = given_noise or process.noise_variance
        else:
            noise_variance[run] = _fit_noise(prior, arms, amounts, Outcomes(*rest))
    return priors, noise_variance


def _fit_noise(prior: PoolPrior, arms: np.ndarray, amounts: np.ndarray, seen: Outcomes) -> Tensor:
    """Under a fixed kernel, the process is a linear model with a prior variance of 1."""
    errors = seen.means - (prior.mean.cpu().numpy()[arms] * amounts).sum(1)
    weights, errors = as_tensor(np.sqrt(seen.counts)), as_tensor(np.sqrt(seen.counts) * errors)
    values, basis = torch.linalg.eigh(weights[:, None] * prior.gram(arms, amounts).cpu() * weights)
    values = values.clamp(min=0.0)[None]
    totals = [[float(errors @ errors) + seen.squares.sum()], [seen.counts.sum()], [prior.scale]]
    squares, degrees, signal = values.new_tensor(totals)
    return fit_scales(
        values, values.sqrt() * (errors @ basis), squares, degrees, signal, 1.0, None
    )[1][0]
