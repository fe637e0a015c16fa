"""The default kernel, Matérn 5/2 with a lengthscale for each input, and its fit to data.

A choice also gets an effect of its own, the same whatever the other inputs are. The kernel is
written out here with its gradient: at the sizes of a laboratory's data, the overhead of autograd
through GPyTorch would be most of a step's time.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.backend.blas import single_threaded_scipy
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.data import Outcomes
from bayesband.posteriors.gp.process import Process, factorise
from bayesband.posteriors.gp.stationary import (
    NUM_FEATURES,
    fast_covariance,
    fourier_paths,
    is_plain,
    spectrum,
    weighted_features,
)

MOST_FITTED_POINTS = 512
# Log-normal priors on the lengthscales and the variances of the effects, signal and noise, for
# inputs in [0, 1] and outcomes of variance 1. The spreads are those of the logarithms. Distances
# grow as the root of the number of inputs, so lengthscales do.
_MEDIANS, _SPREADS = (0.3, 1.0, 1.0, 0.01), (0.75, 1.0, 1.0, 2.0)
# The constant mean is integrated out. The plain average would be too hopeful, since an optimizer's
# points crowd where outcomes are good.
_MEAN_VARIANCE = 1.0
_BOUNDS = (1e-2, 1e3), (1e-2, 1e2), (1e-2, 1e4), (1e-8, 1e1)


def _correlation(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For points in units of lengthscales: the correlation, and -1.2 d(correlation)/d(r^2)."""
    squares = left.square().sum(-1)[..., None] + right.square().sum(-1)[..., None, :]
    # The floor keeps the gradient finite where two points coincide.
    squares = torch.add(squares, left @ right.mT, alpha=-2).clamp(min=1e-30) * 5
    distance = squares.sqrt()
    decay = torch.exp(-distance)
    linear = torch.addcmul(decay, distance, decay)
    return torch.addcmul(linear, squares, decay, value=1 / 3), linear


class Inputs(NamedTuple):
    """How d coordinates are scaled: each has a centre and a span, and belongs to one of the inputs
    that get a lengthscale. The coordinates that encode one choice share theirs."""

    centres: Tensor
    spans: Tensor
    owners: Tensor
    choices: Tensor
    """The coordinates that are 0 or 1 for a choice."""

    @classmethod
    def spanning(cls, points: Tensor) -> Inputs:
        low, high = points.aminmax(dim=0)
        owners = torch.arange(points.shape[1], device=points.device)
        return cls((low + high) / 2, torch.where(high > low, high - low, 1.0), owners, owners[:0])


class MaternProcess(Process):
    """`logs` holds the logarithms of the lengthscales and of the variances of the choices' effects,
    the signal and the noise, all for scaled inputs and outcomes. `centre` and `scale` give the
    outcomes' unit."""

    fits_kernel = True
    medians = _MEDIANS

    def __init__(
        self,
        inputs: Inputs,
        logs: np.ndarray | None = None,
        centre: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        self._centres, self._spans, self._owners, self._choices = inputs
        self.num_normals = NUM_FEATURES + len(self._choices)
        self.dimensions, self.device = len(self._spans), self._spans.device
        self.logs = _prior(int(self._owners.max()) + 1, self.medians)[0] if logs is None else logs
        relative = as_tensor(np.exp(self.logs[:-3])).to(self.device)
        self.lengthscales = self._spans * relative[self._owners]
        self.centre, self.scale, self.fit = centre, scale, (self.logs, centre, scale)
        effects, self.signal_variance, self.noise_variance = (
            scale**2 * np.exp(self.logs[-3:])
        ).tolist()
        self._num_choices = max(len(self._owners[self._choices].unique()), 1)
        self._effect_std = math.sqrt(effects / self._num_choices)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self._centres, self._spans, self._owners, self._choices)

    def as_gpytorch(self) -> Any:
        from gpytorch.kernels import MaternKernel, ScaleKernel

        kernel = ScaleKernel(MaternKernel(2.5, ard_num_dims=self.dimensions))
        kernel = kernel.to(self.device, torch.float64)
        kernel.base_kernel.lengthscale = self.lengthscales
        kernel.outputscale = self.lengthscales.new_tensor(self.signal_variance)
        return kernel

    def encode(self, points: Tensor) -> Tensor:
        scaled = (points - self._centres) / self.lengthscales
        if len(self._choices):
            return torch.cat([scaled, self._effect_std * points[..., self._choices]], -1)
        return scaled

    def mean(self, encoded: Tensor) -> Tensor:
        return encoded.new_full(encoded.shape[:-1], self.centre)

    def variance(self, encoded: Tensor) -> Tensor:
        return self.signal_variance + encoded[..., self.dimensions :].square().sum(-1)

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        d = self.dimensions
        smooth = left[..., :d], right[..., :d]
        if is_plain(left, right):
            covariance = fast_covariance(*smooth, 2.5, self.signal_variance)
        else:
            covariance = self.signal_variance * _correlation(*smooth)[0]
        return covariance + left[..., d:] @ right[..., d:].mT if len(self._choices) else covariance

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        d, (frequencies, amplitudes) = self.dimensions, spectrum(self.dimensions, 2.5, self.device)
        amplitudes = math.sqrt(self.signal_variance) * amplitudes
        paths = fourier_paths(normals[:, :NUM_FEATURES], encoded[:, :d], frequencies, amplitudes)
        if len(self._choices):
            multiply(normals[:, NUM_FEATURES:], encoded[:, d:].T.to(paths.dtype), add_to=paths)
        return paths

    def features(self, encoded: Tensor) -> Tensor:
        d, std = self.dimensions, math.sqrt(self.signal_variance)
        return torch.cat([weighted_features(encoded[:, :d], 2.5, std), encoded[:, d:].T])

    def with_fit(self, *fit: Any) -> MaternProcess:
        return type(self)(self.inputs, *fit)

    def spanning(self, points: Tensor) -> MaternProcess:
        """With its inputs scaled to these `points`. What has been fitted stays the same kernel."""
        inputs, logs = Inputs.spanning(points), self.logs.copy()
        if not np.array_equal(logs, _prior(len(logs) - 3, self.medians)[0]):
            logs[:-3] += (self._spans / inputs.spans).log().cpu().numpy()
        return type(self)(inputs, logs, self.centre, self.scale)

    def fitted(
        self,
        points: Tensor,
        outcomes: Outcomes,
        noise_variance: float | None = None,
        known: tuple[Tensor, Tensor] | None = None,
        most: int = MOST_FITTED_POINTS,
    ) -> MaternProcess:
        """The most probable hyperparameters for distinct `points` [n, d], searched from these.

        `known` is a further part of the outcomes' covariance: variances [n] that are added to the
        noise, and features [n, J] with standard normal weights. It uses at `most` so many points.
        """
        from scipy.optimize import minimize

        (centre, scale), outcomes = outcomes.unit(), outcomes.standardised()
        kept: Any = slice(None)
        if len(points) > most:
            kept = np.random.default_rng(0).permutation(len(points))[:most]
        points, outcomes = points[kept], Outcomes(*(part[kept] for part in outcomes))
        medians, _, bounds = _prior(len(self.logs) - 3, self.medians)
        if noise_variance is not None:
            bounds[-1] = math.log(max(noise_variance / scale**2, _BOUNDS[-1][0]))
        scaled = ((points - self._centres) / self._spans).cpu()
        chosen = points[:, self._choices].cpu()
        agreement, owners = chosen @ chosen.T / self._num_choices, self._owners.cpu().numpy()
        fixed = _MEAN_VARIANCE + known_covariance(known, kept) / scale**2
        cost = _NegativeLogPosterior(scaled, agreement, owners, outcomes, fixed, self.medians)
        if noise_variance is not None:  # a large constant in the cost would end the search early
            cost.squares = cost.repeats = 0.0
        # An early fit can rule out an input that later data need, and a local search would not
        # bring it back. So the start is drawn a little towards the prior.
        start = (0.8 * self.logs + 0.2 * medians).clip(*bounds.T)
        options = {"ftol": 1e-4, "maxiter": 100}
        with single_threaded_scipy():
            logs = minimize(
                cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
            ).x
        centre += scale * cost.constant_mean(logs)
        return self.with_fit(logs, centre, scale)


def known_covariance(known: tuple[Tensor, Tensor] | None, rows: Any) -> Tensor | float:
    """Among some `rows`, from what `MaternProcess.fitted` takes as `known`."""
    if known is None:
        return 0.0
    variances, features = (part[rows] for part in known)
    return torch.addmm(variances.diag(), features, features.T)


def _prior(inputs: int, typical: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, standard deviation and bounds of each logarithm."""
    repeats = [inputs, 1, 1, 1]
    medians, spreads = np.repeat(typical, repeats), np.repeat(_SPREADS, repeats)
    medians[:inputs] *= math.sqrt(inputs)
    return np.log(medians), spreads, np.log(_BOUNDS).repeat(repeats, axis=0)


class _NegativeLogPosterior:
    """The negative log of the marginal likelihood times the prior, with its gradient."""

    def __init__(
        self,
        points: Tensor,
        agreement: Tensor,
        owners: np.ndarray,
        outcomes: Outcomes,
        fixed: Tensor | float = _MEAN_VARIANCE,
        medians: tuple[float, ...] = _MEDIANS,
    ) -> None:
        """`agreement` [n, n] is the fraction of their choices that two points have in common, and
        `fixed` the part of their covariance that no hyperparameter changes."""
        self._points, self._agreement, self._owners, self._fixed = points, agreement, owners, fixed
        self._values, self._inverse_counts = (
            as_tensor(outcomes.means)[:, None],
            as_tensor(1 / outcomes.counts),
        )
        self.squares, self.repeats = outcomes.squares.sum(), (outcomes.counts - 1).sum()
        self._medians, self._spreads, _ = _prior(owners.max() + 1, medians)

    def constant_mean(self, logs: np.ndarray) -> float:
        return _MEAN_VARIANCE * float(
            torch.cholesky_solve(self._values, self._terms(logs)[-1]).sum()
        )

    def _terms(self, logs: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        effects, signal, noise = np.exp(logs[-3:]).tolist()
        x = self._points * as_tensor(np.exp(-logs[self._owners]))
        correlation, derivative = _correlation(x, x)
        gram = torch.add(signal * correlation, self._agreement, alpha=effects).add_(self._fixed)
        return x, correlation, derivative, factorise(gram, noise * self._inverse_counts)

    def __call__(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        effects, signal, noise = np.exp(logs[-3:]).tolist()
        x, correlation, derivative, cholesky = self._terms(logs)
        inverse = torch.cholesky_inverse(cholesky)
        weights = inverse @ self._values
        # Twice the derivative of the cost with respect to the covariance of the values.
        by_gram = inverse.addmm_(weights, weights.T, alpha=-1)
        derivative *= by_gram
        by_coordinate = (x * (x * derivative.sum(1, keepdim=True) - derivative @ x)).sum(0).numpy()
        by_noise = (
            noise * float(by_gram.diagonal() @ self._inverse_counts)
            + self.repeats
            - self.squares / noise
        )
        by_effects = effects * float((self._agreement * by_gram).sum())
        by_signal = signal * float(correlation.mul_(by_gram).sum())
        gradient = np.append(
            np.bincount(self._owners, by_coordinate) * (signal * 5 / 3),
            [by_effects / 2, by_signal / 2, by_noise / 2],
        )
        misfit = float(weights.T @ self._values) + self.squares / noise + self.repeats * logs[-1]
        z_scores = (logs - self._medians) / self._spreads
        cost = 0.5 * (misfit + z_scores @ z_scores) + float(cholesky.diagonal().log().sum())
        return cost, gradient + z_scores / self._spreads
