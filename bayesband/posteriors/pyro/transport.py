"""Moves the draws of a large model to follow a few new rows, in place of a refit.

A few rows tell only of the few directions in which their likelihood has a gradient. Along those,
weights give the new mean and covariance well, however many latents there are. The draws are then
shifted and shrunk to match, and the other directions follow by their correlation. This is the
ensemble adjustment filter, with the model's own likelihood and with tempering.
"""

from __future__ import annotations

import numpy as np

from bayesband.posteriors.pyro.density import Density
from bayesband.posteriors.pyro.fit import Fit, effective_size, normalised
from bayesband.posteriors.pyro.guide import Guide

# A smaller model is refitted about as quickly.
_LEAST_LATENTS = 25
_PROBES, _LEAST_SINGULAR_VALUE, _MOST_STEPS = 48, 0.03, 6
_LEAST_ESS = 0.6
# The draws keep their shape, so a latent may go only so many standard deviations from where the fit
# left it, and shrink only so far.
_MOST_SHIFT, _LEAST_SPREAD = 1.5, 0.5


def ensemble_adjusted(fit: Fit, likelihood: Density, log_probs: np.ndarray) -> Fit | None:
    """The `fit` after rows of this `likelihood`, which has `log_probs` [S] at its points. `None`
    where only a refit is sound."""
    guide, points, left = Guide.unpack(fit.guide), fit.points, 1.0
    is_plain = points.shape[1] == likelihood.size and not likelihood.num_params
    if guide is None or guide.is_diagonal or not is_plain or likelihood.size < _LEAST_LATENTS:
        return None
    least = _LEAST_ESS * effective_size(fit.log_weights)
    for _ in range(_MOST_STEPS):
        grads = likelihood.log_probs_and_grads(points[:_PROBES])[1]
        if not np.isfinite(log_probs.sum() + grads.sum()):
            return None
        mixes, singular_values, axes = np.linalg.svd(guide.pulled_back(grads), full_matrices=False)
        rank, power = (
            int((singular_values > _LEAST_SINGULAR_VALUE * singular_values[0]).sum()),
            left,
        )
        if not 0 < rank <= min(len(grads) // 2, len(points) // 20):
            return None
        while effective_size(fit.log_weights + power * log_probs) < least:
            power *= 0.7
        coordinates = (points - guide.centre) @ (grads.T @ mixes[:, :rank] / singular_values[:rank])
        old_mean, old_root = _moments(coordinates, fit.log_weights)
        new_mean, new_root = _moments(coordinates, fit.log_weights + power * log_probs)
        change = np.linalg.solve(old_root, new_root) - np.eye(rank)
        shift, directions = new_mean - old_mean - old_mean @ change, axes[:rank] @ guide.factor.T
        points = points + (coordinates @ change + shift) @ directions
        factor = guide.factor + (change @ directions).T @ axes[:rank]
        guide = Guide(guide.centre + shift @ directions, guide.skew, factor)
        if (left := left - power) <= 0.0:
            centre, spread = fit.origin
            is_near = abs(points.mean(0) - centre) < _MOST_SHIFT * spread
            is_sound = (is_near & (points.std(0) > _LEAST_SPREAD * spread)).all()
            return fit._replace(points=points, guide=guide.pack()) if is_sound else None
        log_probs = likelihood.log_probs(points)
    return None


def _moments(coordinates: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the symmetric root of the covariance."""
    weights = normalised(log_weights)
    mean = weights @ coordinates
    values, vectors = np.linalg.eigh((coordinates - mean).T * weights @ (coordinates - mean))
    return mean, vectors * np.sqrt(values.clip(1e-12)) @ vectors.T
