"""Fits a guide to a density by maximising the evidence lower bound (ELBO).

The bound's Monte Carlo draws are held fixed, so L-BFGS can maximise it, and steps are measured in
the guide's own standard deviations. No learning rate or step count has to suit the model's units.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import exprel

from bayesband.backend.arrays import CPU
from bayesband.backend.blas import single_threaded_scipy
from bayesband.posteriors.pyro.density import Density

_MOST_CORRELATED = 100
_LEAST_PARTICLES = 64
_PARTICLES_PER_LATENT = 4
_PRIOR_DRAWS_TO_START = 15
_STEPS_PER_STAGE = 10
_MOST_STAGES = 100
# Gradient norms are in nats per standard deviation of the guide.
_CONVERGED_GRAD = 0.02
_WORRYING_GRAD = 100.0
_IDLE_STAGES = 3
_LEAST_GAIN = 0.02
_MOST_LOG_STRETCH = 5.0
_MOST_SKEW = 0.6
_SKEW_NUDGE = 1e-5


class Guide(NamedTuple):
    """Points are centre + factor z, where z is normal but for a `skew` [D] of each coordinate.

    `factor` is [D, D], or [D, 1] for independent coordinates. Without the skew, a rate that has had
    no success would come out 30% too uncertain.
    """

    centre: np.ndarray
    skew: np.ndarray
    factor: np.ndarray

    @staticmethod
    def packed_shape(size: int) -> tuple[int, int]:
        return size, 2 + (size if size <= _MOST_CORRELATED else 1)

    @classmethod
    def unpack(cls, packed: np.ndarray) -> Guide | None:
        """Zeros stand for no guide."""
        parts = packed[:, 0], packed[:, 1], packed[:, 2:]
        return cls(*map(np.copy, parts)) if packed.any() else None

    def pack(self) -> np.ndarray:
        return np.column_stack(self)

    @property
    def is_diagonal(self) -> bool:
        return self.factor.shape[1] == 1

    def place(self, z: np.ndarray) -> np.ndarray:
        """centre + factor z, for z [..., D]."""
        return self.centre + (z * self.factor[:, 0] if self.is_diagonal else z @ self.factor.T)

    def draws(self, n: int, generator: torch.Generator) -> np.ndarray:
        """[n, D]."""
        return self.place(_skewed(_balanced_normals(n, len(self.centre), generator), self.skew))


def _skewed(normals: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """A shifted log-normal with the mean 0 and the entropy of the normal, whatever the skew."""
    return normals * exprel(skew * normals) - 0.5 * skew * exprel(0.5 * skew * skew)


def _balanced_normals(n: int, size: int, generator: torch.Generator) -> np.ndarray:
    """[n, size] in mirrored pairs, with the exact variance and, if n allows, no correlation."""
    shape = -(-n // 2), size
    half = torch.randn(shape, generator=generator, dtype=torch.float64, device=CPU).numpy()
    if len(half) >= size:
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right
    half = half / np.sqrt(np.square(half).mean(0))
    return np.concatenate([half, -half])[:n]


def fit_guide(density: Density, start: Guide | None, generator: torch.Generator) -> Guide:
    """The best guide, searched from `start` if that is given and has the density's size."""
    size = density.size
    if start is None or len(start.centre) != size:
        start = _from_prior(density, generator)
    particles = max(_LEAST_PARTICLES, 0 if start.is_diagonal else _PARTICLES_PER_LATENT * size)
    normals = _balanced_normals(particles, size, generator)
    with single_threaded_scipy(), np.errstate(all="ignore"):
        stage = _Stage(density, start, normals).made_finite()
        losses = [stage.loss]
        while stage.grad_norm >= _CONVERGED_GRAD and len(losses) <= _MOST_STAGES:
            stage = stage.advanced()
            losses.append(stage.loss)
            # At a kink, in a funnel's neck or under rounding, a gradient remains but leads nowhere.
            if len(losses) > _IDLE_STAGES and losses[-1 - _IDLE_STAGES] - stage.loss < _LEAST_GAIN:
                break
    if len(losses) > _MOST_STAGES or stage.grad_norm > _WORRYING_GRAD:
        message = "the Pyro model's fit has not converged; is its density proper and smooth?"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return stage.guide


def _from_prior(density: Density, generator: torch.Generator) -> Guide:
    points = np.nan_to_num(density.from_prior(_PRIOR_DRAWS_TO_START, generator)[0])
    centre = np.median(points, axis=0)
    spread = 0.3 * np.median(np.abs(points - centre), axis=0)
    spread[spread == 0] = 1.0
    factor = np.diag(spread) if density.size <= _MOST_CORRELATED else spread[:, None]
    return Guide(centre, np.zeros_like(centre), factor)


class _Stage:
    """The negative ELBO, as a function of a step away from `guide`.

    A step is a shift, a log stretch and a change of skew, each [D], and for a full factor a shear
    below the diagonal.
    """

    def __init__(self, density: Density, guide: Guide, normals: np.ndarray) -> None:
        self._density, self.guide, self._normals = density, guide, normals
        self._below = np.tril_indices(0 if guide.is_diagonal else density.size, -1)
        self._no_step = np.zeros(3 * density.size + len(self._below[0]))
        self.loss, self._gradient = self._evaluate(self._no_step)
        self.grad_norm = np.abs(self._gradient).max()
        self._is_finite = np.isfinite(self.loss + self.grad_norm)

    def made_finite(self) -> _Stage:
        """Narrowed until none of its points has a density that underflows."""
        stage = self
        for _ in range(8):
            if stage._is_finite:
                return stage
            narrower = stage.guide._replace(factor=0.1 * stage.guide.factor)
            stage = _Stage(self._density, narrower, self._normals)
        raise ValueError("its log density is NaN or infinite on these observations")

    def advanced(self) -> _Stage:
        """The stage around a better guide."""

        def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._evaluate(step) if step.any() else (self.loss, self._gradient)
            if np.isfinite(loss + gradient.sum()):
                return loss - self.loss, gradient
            # The line search backs away from a finite wall, but gives up at an infinite one.
            return abs(self._gradient @ step), np.zeros_like(step)

        options = {"maxiter": _STEPS_PER_STAGE, "gtol": 0.5 * _CONVERGED_GRAD, "ftol": 0.0}
        step = minimize(objective, self._no_step, jac=True, method="L-BFGS-B", options=options).x
        stage = _Stage(self._density, self._moved(step)[0], self._normals)
        return stage if stage._is_finite else self

    def _moved(self, step: np.ndarray) -> tuple[Guide, np.ndarray, np.ndarray]:
        """The guide after `step`, its factor relative to the present one, and the stretch."""
        old, size = self.guide, self._density.size
        shift, log_stretch, bend, shear = np.split(step, [size, 2 * size, 3 * size])
        # Bounded, since a stretch far from 1 leaves the other coordinates badly scaled.
        stretch = np.exp(_MOST_LOG_STRETCH * np.tanh(log_stretch / _MOST_LOG_STRETCH))
        # Held short of the bound, where a step would no longer move it.
        free_skew = np.arctanh((old.skew / _MOST_SKEW).clip(-0.99, 0.99))
        skew = _MOST_SKEW * np.tanh(free_skew + bend / _MOST_SKEW)
        if old.is_diagonal:
            return Guide(old.place(shift), skew, old.factor * stretch[:, None]), stretch, stretch
        relative = np.eye(size)
        relative[self._below] = shear
        relative *= stretch
        return Guide(old.place(shift), skew, old.factor @ relative), relative, stretch

    def _evaluate(self, step: np.ndarray) -> tuple[float, np.ndarray]:
        guide, relative, stretch = self._moved(step)
        z = _skewed(self._normals, guide.skew)
        log_probs, grads = self._density.log_probs_and_grads(guide.place(z))
        if guide.is_diagonal:
            grads = grads * self.guide.factor.T
            by_z, by_shear, scales = grads * relative, np.zeros(0), guide.factor
        else:
            grads = grads @ self.guide.factor
            by_z, scales = grads @ relative, guide.factor.diagonal()
            by_shear = (grads.T @ z * stretch)[self._below] / len(z)
        by_stretch = (by_z * z).mean(0) + 1.0
        by_stretch *= 1.0 - np.square(np.log(stretch) / _MOST_LOG_STRETCH)
        by_skew = (by_z * (_skewed(self._normals, guide.skew + _SKEW_NUDGE) - z)).mean(0)
        by_skew *= (1.0 - np.square(guide.skew / _MOST_SKEW)) / _SKEW_NUDGE
        gradient = np.concatenate([grads.mean(0), by_stretch, by_skew, by_shear])
        return -log_probs.mean() - np.log(scales).sum(), -gradient
