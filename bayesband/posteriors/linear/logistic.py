"""Bayesian logistic regression with a Laplace approximation."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from bayesband.backend.arrays import allocate, device_of
from bayesband.backend.numerics import vector_exp
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations
from bayesband.posteriors.gaussian import plan_normal_quantile
from bayesband.posteriors.linear.coefficients import CoefficientPosterior
from bayesband.posteriors.linear.kalman import absorb, gain_row, project, sum_features
from bayesband.posteriors.schedule import Schedule, next_due
from bayesband.saving.savable import root_of
from bayesband.validation.arrays import UNIT, ArrayLike, as_scale

# The trapezoid rule over +-6 standard deviations. Its error falls exponentially with the step, in
# standard deviations and in log-odds.
_REACH, _LONGEST_STEP, _STEP_IN_LOG_ODDS, _MOST_STEPS = 6.0, 0.75, 0.9, 400
_LEAST_CURVATURE = 1e-12
# Outcomes in contexts are kept for refits until there are this many. A quarter more fit in, so that
# any update of up to that size finds room.
_MOST_KEPT, _SPARE = 2048, 512
_MOST_NEWTON_STEPS, _MOST_HALVINGS = 100, 40


@routine
def _sigmoid(z: float) -> float:
    return 1.0 / (1.0 + vector_exp(min(max(-z, -700.0), 700.0)))


@routine
def _mode(mean: float, pull: float, outcome: float) -> float:
    """The z with z = mean + pull (outcome - sigmoid(z)), by Newton's steps within a bracket."""
    low, high, z = mean + pull * (outcome - 1.0), mean + pull * outcome, mean
    for _ in range(_MOST_NEWTON_STEPS):
        p = _sigmoid(z)
        miss = z - mean - pull * (outcome - p)
        low, high = (low, z) if miss > 0.0 else (z, high)
        step = miss / (1.0 + pull * p * (1.0 - p))
        if abs(step) < 1e-6:
            return z - step
        z = z - step if 2.0 * abs(step) < high - low or abs(step) < 0.5 else 0.5 * (low + high)
    return z


@routine
def _observe(
    run: int,
    seen: tuple[Array, ...],
    design: tuple[Array, ...],
    state: tuple[Array, ...],
    scratch: Array,
    gains: Array,
) -> None:
    """An outcome is taken as the Gaussian one with its slope and curvature at the new mode."""
    coefficients, factors, trials, successes = state
    theta, factor, x, f = coefficients[run], factors[run], scratch[run, 0], scratch[run, 1]
    arms, _, values, _, rows, _ = seen
    for slot in range(values.shape[1]):
        gain = gains[run, gain_row(run, slot, gains)]
        weight = sum_features(run, slot, seen, design, x)
        if weight == 0.0:
            continue
        mean, variance = project(x, theta, factor, f)
        z = _mode(mean, weight * variance, values[run, slot])
        p = _sigmoid(z)
        curvature = max(weight * p * (1.0 - p), _LEAST_CURVATURE)
        target = z + weight * (values[run, slot] - p) / curvature
        absorb(theta, factor, f, target - mean, variance, 1.0 / curvature, gain)
        if rows.shape[1] == 0:
            trials[run, arms[run, slot, 0]] += weight
            successes[run, arms[run, slot, 0]] += weight * values[run, slot]


@routine
def _keep(
    run: int,
    seen: tuple[Array, ...],
    design: tuple[Array, ...],
    kept: tuple[Array, ...],
    due: Array,
) -> None:
    rows, weights, filled = kept
    for slot in range(seen[2].shape[1]):
        row = rows[run, filled[run]]
        weights[run, filled[run]] = sum_features(run, slot, seen, design, row)
        row[len(row) - 1] = seen[2][run, slot]
        filled[run] += weights[run, filled[run]] > 0.0
    if filled[run] > _MOST_KEPT:
        due[run] = True


@routine
def _moments(
    run: int, arm: int, centres: Array, spreads: Array, mean: Array, variance: Array
) -> None:
    centre, std = centres[run, arm], math.sqrt(spreads[run, arm])
    step = max(min(_LONGEST_STEP, _STEP_IN_LOG_ODDS / max(std, 1e-9)), _REACH / _MOST_STEPS)
    # Deviations from the median, so that a tiny variance is not lost in the mean's square.
    median, total, first, second = _sigmoid(centre), 1.0, 0.0, 0.0
    for i in range(1, int(_REACH / step) + 1):
        weight = vector_exp(-0.5 * (i * step) ** 2)
        above = _sigmoid(centre + i * step * std) - median
        below = _sigmoid(centre - i * step * std) - median
        total, first = total + 2.0 * weight, first + weight * (above + below)
        second += weight * (above * above + below * below)
    mean[run, arm] = median + first / total
    variance[run, arm] = max(second / total - (first / total) ** 2, 0.0)


@routine
def _to_probability(run: int, lane: int, log_odds: Array, out: Array) -> None:
    """Infinite log-odds come from a bad feature, which must show in the score."""
    z = log_odds[run, lane]
    out[run, lane] = _sigmoid(z) if abs(z) < math.inf else math.nan


class BayesianLogistic(CoefficientPosterior):
    """Bayesian logistic regression with a Laplace approximation.

    Arm e has the probability sigmoid(features[e] . theta), with theta ~ N(0, prior_std^2 I), and
    outcomes are in [0, 1]. The approximation is updated online, and found anew from all the data
    each time that they have grown by a fifth. Of outcomes in contexts, the latest thousand or two
    are kept for that, and older ones stay as the Gaussian that they then amounted to.

    Args:
        features: [L, d], or [..., L, d] for a batch. Add a constant column for an intercept.
        prior_std: Of each coefficient.

    Example:
        >>> posterior = bb.BayesianLogistic([[1.0], [-1.0]])
        >>> posterior.update([0, 0, 0], [1, 1, 1])
        >>> (posterior.mean > 0.5).tolist()
        [True, False]
    """

    outcome_range = UNIT
    _per_arm = (*CoefficientPosterior._per_arm, "_trials", "_successes")
    _by_arm = (*_per_arm, "_features")
    _for_refits = ("_gram", "_rows", "_weights", "_filled", "_told", "_refit_due")
    _per_run = (*CoefficientPosterior._belief, *_per_arm, *_for_refits)

    def __init__(self, features: ArrayLike, prior_std: float = 1.0) -> None:
        device, features = device_of(features), self._named_features(features)
        super().__init__(features.shape[-2], features.shape[:-2], device)
        self._given_prior = as_scale(prior_std, "prior_std") ** 2
        self._start(features, False, self._given_prior)
        self._trials, self._successes = (torch.zeros_like(self._counts) for _ in range(2))
        # Each has an outcome, or for the Gaussian its precision times its mean, as a last column.
        self._gram = allocate((self.runs, self.num_features, self.num_features + 1), device)
        self._rows = allocate((self.runs, _MOST_KEPT + _SPARE, self.num_features + 1), device)
        self._weights = allocate(self._rows.shape[:2], device)
        self._filled = allocate((self.runs,), device, torch.int64)
        self._told = allocate((self.runs,), device)
        self._refit_due = allocate((self.runs,), device, fill=2.0)

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_moments(program)[0]

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_moments(program)[1]

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        latent = self._plan_centres(program), self._plan_spreads(program)
        return program.map(
            _to_probability, self.num_arms, plan_normal_quantile(program, *latent, levels)
        )

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        log_odds = self._plan_samples(program, stream, n)
        return program.map(_to_probability, n * self.num_arms, log_odds.flatten(1)).view_as(
            log_odds
        )

    def _plan_moments(self, program: Program) -> tuple[Tensor, ...]:
        def plan() -> tuple[Tensor, ...]:
            latent = self._plan_centres(program), self._plan_spreads(program)
            moments = program.buffer(self.num_arms), program.buffer(self.num_arms)
            program.launch(_moments, *latent, *moments, lanes=self.num_arms)
            return moments

        return program.once(self, plan)

    def _plan_observing(
        self, program: Program, seen: Observations, scratch: Tensor, gains: Tensor
    ) -> Tensor | None:
        schedule, design = Schedule(self._told, self._refit_due), (self._features, self._centre)
        due = schedule.plan_due(program, seen)
        schedule.plan_count(program, seen)
        if seen.features.shape[1] > _SPARE:
            program.host(partial(self._take_log, seen))
            return None
        state = self._theta, self._factor, self._trials, self._successes
        program.launch(_observe, seen, design, state, scratch, gains)
        if seen.features.shape[1]:
            program.launch(_keep, seen, design, (self._rows, self._weights, self._filled), due)
        return due

    def _statistics(self) -> tuple[Tensor, ...]:
        return self._trials, self._successes, self._gram, self._weights

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if not 0 <= self._filled.min() <= self._filled.max() <= _MOST_KEPT:
            raise ValueError("the number of kept outcomes is out of range")

    def _saved_arguments(self) -> dict[str, Any]:
        return super()._saved_arguments() | {"prior_std": root_of(self._given_prior)}

    def _take_log(self, seen: Observations) -> None:
        """Too many to keep, so they are fitted as a whole while they are at hand."""
        arms, _, values, weights, rows, _ = seen
        for run, counted in enumerate((arms[:, :, 0] >= 0) * (weights if weights.numel() else 1.0)):
            new = torch.cat([rows[run], values[run, :, None]], 1)[counted > 0]
            self._fit(run, new, counted[counted > 0].double())
        self._drop_variances()

    def _refit(self, runs: list[int]) -> None:
        for run in runs:
            self._fit(run, self._rows[run, :0], self._weights[run, :0])
        self._drop_variances()

    def _fit(self, run: int, new_rows: Tensor, new_weights: Tensor) -> None:
        filled, seen, gram = (
            int(self._filled[run]),
            self._trials[run].nonzero()[:, 0],
            self._gram[run],
        )
        rows = torch.cat([self._rows[run, :filled], new_rows])
        weights = torch.cat([self._weights[run, :filled], new_weights])
        own = self._features[run % len(self._features)][:, seen]
        features, trials = (
            torch.cat([own, rows.T[:-1]], 1),
            torch.cat([self._trials[run, seen], weights]),
        )
        successes = torch.cat([self._successes[run, seen], weights * rows[:, -1]])
        precision = gram[:, :-1].clone()
        precision.diagonal().add_(1 / self._given_prior)
        shift = gram[:, -1] + features @ successes
        if fit := _laplace(features, trials, precision, shift, self._theta[run]):
            self._theta[run], self._factor[run] = fit
        old = len(rows) - _MOST_KEPT // 2 if len(rows) > _MOST_KEPT else 0
        x, log_odds = rows[:old, :-1], rows[:old, :-1] @ self._theta[run]
        curvatures = weights[:old] * log_odds.sigmoid() * (-log_odds).sigmoid()
        slopes = weights[:old] * (rows[:old, -1] - log_odds.sigmoid())
        gram[:, :-1] += (x.T * curvatures) @ x
        gram[:, -1] += x.T @ (curvatures * log_odds + slopes)
        self._filled[run] = left = len(rows) - old
        self._rows[run, :left], self._weights[run, :left] = rows[old:], weights[old:]
        self._refit_due[run] = max(next_due(float(self._told[run])), 2.0)


def _laplace(
    features: Tensor, trials: Tensor, precision: Tensor, shift: Tensor, theta: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The least of theta' precision theta / 2 - shift . theta + trials . softplus(theta features),
    and a factor of its inverse curvature; `None` where rounding hides that curvature."""

    def cost(theta: Tensor) -> float:
        return float((precision @ theta / 2 - shift) @ theta + trials @ softplus(theta @ features))

    least = cost(theta)
    for _ in range(_MOST_NEWTON_STEPS):
        probabilities = torch.sigmoid(theta @ features)
        slope = precision @ theta - shift + features @ (trials * probabilities)
        curvature = torch.addmm(
            precision, features * (trials * probabilities * (1 - probabilities)), features.T
        )
        cholesky, failed = torch.linalg.cholesky_ex(curvature)
        if failed:
            return None
        step = torch.cholesky_solve(slope[:, None], cholesky)[:, 0]
        if step @ slope < 1e-8:
            break
        for _ in range(_MOST_HALVINGS):
            if (lower := cost(theta - step)) <= least + 1e-12 * abs(least):
                break
            step /= 2
        theta, least = theta - step, lower
    identity = torch.eye(len(theta), dtype=theta.dtype, device=theta.device)
    return theta, torch.linalg.solve_triangular(cholesky.T, identity, upper=True)
