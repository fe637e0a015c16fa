"""Bayesian linear regression, by a square-root Kalman filter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, device_of
from bayesband.backend.blas import single_threaded_torch
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.parts.observations import Observations
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.posteriors.gp.priors import LinearProcess
from bayesband.posteriors.gp.process import Process
from bayesband.posteriors.linear import kalman
from bayesband.posteriors.linear.coefficients import OFFSET_PRIOR_WEIGHT, CoefficientPosterior
from bayesband.posteriors.scales import fit_scales
from bayesband.posteriors.schedule import Schedule, next_due
from bayesband.saving.savable import root_of
from bayesband.validation.arrays import ArrayLike, as_scale


class BayesianLinear(CoefficientPosterior, GaussianPosterior):
    """Bayesian linear regression: arm e has the mean features[e] . theta.

    With both scales given this is the Kalman filter for theta ~ N(0, prior_std^2 I). A scale left
    `None` is learned by marginal likelihood.

    Args:
        features: [L, d], or [..., L, d] for a batch.
        prior_std: Of each coefficient. With `None`, an offset common to all arms is learned too.
        noise_std: Of one outcome.

    Example:
        >>> posterior = bb.BayesianLinear([[1.0], [2.0]], prior_std=1.0, noise_std=1.0)
        >>> posterior.update([0], [4.0])
        >>> posterior.mean.round(decimals=6).tolist()
        [2.0, 4.0]
    """

    _belief = (*CoefficientPosterior._belief, "_information", "_noise_variance")
    _for_refits = ("_gram", "_origin", "_weight", "_told", "_in_context", "_refit_due")
    _per_run = (*_belief, *CoefficientPosterior._per_arm, *_for_refits)
    _by_member = (*CoefficientPosterior._by_member, "_signal")

    def __init__(
        self, features: ArrayLike, prior_std: float | None = None, noise_std: float | None = None
    ) -> None:
        device, features = device_of(features), self._named_features(features)
        super().__init__(features.shape[-2], features.shape[:-2], device, noise_std)
        self._given_prior = None if prior_std is None else as_scale(prior_std, "prior_std") ** 2
        self._has_offset = prior_std is None
        self.learns_scales = prior_std is None or noise_std is None
        own = set() if self.learns_scales else {"ellipsoid"}
        self.supports = CoefficientPosterior.supports | GaussianPosterior.supports | own
        self._start(features, self._has_offset, self._given_prior or 1.0)
        stored = self._features[:, : self.num_features]
        signal = torch.linalg.vector_norm(stored, dim=(1, 2)).square() / self.num_arms
        self._signal = torch.where(signal > 0, signal, 1.0)
        runs, size = self._theta.shape
        self._information = allocate((runs,), device)
        if self.learns_scales:
            self._gram = allocate((runs, size + 1, size + 1), device)
            self._origin, self._weight, self._told, self._in_context = (
                allocate((runs,), device) for _ in range(4)
            )
            self._refit_due = allocate((runs,), device, fill=1.0)

    def _arms_as_points(self) -> Tensor:
        return self._features[0, : self.num_features].T + self._centre[0]

    def process(self) -> Process:
        self._require_one_run()
        with self.plans.lock:
            return LinearProcess(self._centre[0], self._theta[0].clone(), self._factor[0].clone())

    def freeze(self) -> None:
        if self.learns_scales:
            self._refit_due.fill_(torch.inf)

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_centres(program)

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_spreads(program)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        return self._plan_samples(program, stream, n)

    def plan_information(self, program: Program) -> Tensor:
        """Half the log of det(prior covariance) / det(covariance), [runs], for given scales."""
        return self._information

    def _plan_observing(
        self, program: Program, seen: Observations, scratch: Tensor, gains: Tensor
    ) -> Tensor | None:
        design = self._features, self._centre
        state = self._theta, self._factor, self._noise_variance, self._information
        program.launch(kalman.observe, seen, design, state, scratch, gains)
        if not self.learns_scales:
            return None
        schedule = Schedule(self._told, self._refit_due)
        due = schedule.plan_due(program, seen)
        statistics = self._gram, self._origin, self._weight, self._told, self._in_context
        program.launch(kalman.accumulate, seen, design, self._has_offset, statistics, scratch)
        schedule.plan_count(program, seen)
        return due

    def _statistics(self) -> tuple[Tensor, ...]:
        return (self._gram, self._weight) if self.learns_scales else ()

    def _saved_arguments(self) -> dict[str, Any]:
        return super()._saved_arguments() | {"prior_std": root_of(self._given_prior)}

    def _refit(self, runs: list[int]) -> None:
        """Learn the scales of these runs, and rebuild their posteriors from the Gram matrix."""
        d, gram, count = self.num_features, self._gram[runs], self._weight[runs]
        raw = gram[:, :d, :d].diagonal(0, 1, 2).sum(1) / count
        if self._has_offset:
            # Under a flat prior the offset drops out of the regression on the other features.
            weight = gram[:, d, d] + OFFSET_PRIOR_WEIGHT
            average = gram[:, d] / weight[:, None]
            gram = gram - gram[:, d, :, None] * average[:, None]
        with single_threaded_torch():  # rounding picks the basis where eigenvalues are equal
            # A few at a time, since Ctrl-C waits for each call.
            parts = map(torch.linalg.eigh, gram[:, :d, :d].split(max(2**27 // d**3, 1)))
            eigenvalues, basis = map(torch.cat, zip(*parts, strict=True))
        eigenvalues = eigenvalues.clamp(min=0.0)
        projections = (gram[:, -1:, :d] @ basis)[:, 0]
        # While all outcomes are equal, their size is the only hint of the unit.
        squares, hint = gram[:, -1, -1], self._origin[runs].square()
        no_spread = squares <= 1e-28 * count * hint
        squares = torch.where(no_spread, torch.where(hint > 0, hint, 1.0), squares)
        # Where rounds bring their own features, the arms' may be no more than placeholders.
        observed = eigenvalues.sum(1) / count
        in_context = (self._in_context[runs] > 0) & (observed > 1e-9 * raw)
        signal = torch.where(in_context, observed, self._signal.expand(self.runs)[runs])
        given = self._given_prior, self._given_noise
        degrees = count - float(self._has_offset)
        prior, noise = fit_scales(eigenvalues, projections, squares, degrees, signal, *given)

        precision = eigenvalues + (noise / prior)[:, None]
        theta = (basis @ (projections / precision)[:, :, None])[:, :, 0]
        factor = basis * (noise[:, None] / precision).sqrt()[:, None]
        self._theta[runs, :d] = theta
        self._factor[runs] = 0.0
        self._factor[runs, :d, :d] = factor
        if self._has_offset:
            offset = self._origin[runs] + average[:, -1] - (average[:, :d] * theta).sum(1)
            self._theta[runs, d] = offset
            self._factor[runs, d, :d] = -(average[:, None, :d] @ factor)[:, 0]
            self._factor[runs, d, d] = (noise / weight).sqrt()
        self._prior_variance[runs], self._noise_variance[runs] = prior, noise
        told = self._told[runs]
        self._refit_due[runs] = torch.where(no_spread, told + 1.0, next_due(told))
        self._drop_variances()
