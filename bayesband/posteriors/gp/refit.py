"""Learns what a Gaussian process was not given: its kernel, or only its noise."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.posteriors.gp.data import Dataset, Outcomes
from bayesband.posteriors.gp.matern import MOST_FITTED_POINTS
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
        arms, amounts, seen, size = _to_fit(data, run, prior.process.fits_kernel)
        if prior.process.fits_kernel:
            noise = given_noise and given_noise / size
            process = prior.process.fitted(candidates[arms[:, 0]], seen, noise)
            priors[run] = PoolPrior(process, candidates)
            noise_variance[run] = given_noise or size * process.noise_variance
        else:
            noise_variance[run] = size * _fit_noise(prior, arms, amounts, seen)
    return priors, noise_variance


def _to_fit(
    data: Dataset, run: int, is_kernel: bool
) -> tuple[np.ndarray, np.ndarray, Outcomes, float]:
    """A run's arms, amounts and outcomes, and the typical size of the means that it was told.

    Such a mean is the unit of the counts, so that they add up to the degrees of freedom. The
    noise that is fitted is that of such a mean.
    """
    degrees = data.degrees[run]
    used = np.flatnonzero(degrees > _LEAST_WEIGHT * min(degrees.max(), 1.0))
    if is_kernel and len(used) > MOST_FITTED_POINTS and (data.counts[run] != degrees).any():
        # Chosen here and not by the fit, where the counts of a part would no longer add up.
        used = np.random.default_rng(0).permutation(used)[:MOST_FITTED_POINTS]
    arms, amounts, counts, means, squares, degrees = (part[run, used] for part in data)
    size = float(counts.sum() / degrees.sum())
    return arms, amounts, Outcomes(counts / size, means, squares / size), size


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
