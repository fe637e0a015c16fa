"""Independent beliefs about real outcomes whose means and scales are unknown."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import check_size, device_of
from bayesband.backend.numerics import student_quantile
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, lane_state, next_gamma, next_normal
from bayesband.backend.routine import Array, routine, row_of
from bayesband.backend.state import Change
from bayesband.posteriors.base import batch_of, per_arm
from bayesband.posteriors.fading import or_even, plan_fade, weight_of
from bayesband.posteriors.independent import IndependentPosterior, arm_of
from bayesband.saving.savable import root_of
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_scale

# The Gamma prior's shape: the least whole number at which an unseen arm has a variance.
_PRIOR_SHAPE = 2.0
# Differences below this share of the outcomes' size are rounding, not spread.
_RESOLUTION = 1e-14


@routine
def _fit_prior(
    run: int,
    data: tuple[Array, ...],
    learn_offset: int,
    prior_variance: float,
    noise_variance: float,
    prior: Array,
) -> None:
    """Pool the arms into the prior's offset and variances. A variance given as 0 is learned."""
    centres, counts, means, squares = data
    row = row_of(centres, run)
    seen, total, size, degrees, within = 0.0, 0.0, 0.0, 0.0, 0.0
    for arm in range(counts.shape[1]):
        if counts[run, arm] > 0.0:
            seen += 1.0
            total += means[run, arm] - centres[row, arm]
            size = max(size, abs(means[run, arm]))
            degrees += max(counts[run, arm] - 1.0, 0.0)
            within += squares[run, arm]
    offset = total / seen if learn_offset and seen > 0.0 else 0.0
    between = 0.0
    for arm in range(counts.shape[1]):
        if counts[run, arm] > 0.0:
            between += (means[run, arm] - centres[row, arm] - offset) ** 2
    if noise_variance == 0.0:
        # The spread between arms counts as one observation of the noise, and below the noise
        # counts as one arm, so either stands in while nothing is known of the other.
        pooled = within + between / max(seen, 1.0)
        if pooled <= (_RESOLUTION * size) ** 2:
            pooled = prior_variance or size * size or 1.0
        noise_variance = pooled / (degrees + 1.0)
    if prior_variance == 0.0:
        prior_variance = (between + noise_variance) / max(seen + 1.0 - learn_offset, 1.0)
    prior[run, 0] = offset
    prior[run, 1] = noise_variance / prior_variance
    prior[run, 2] = (_PRIOR_SHAPE - 1.0) * noise_variance


@routine
def _student(
    run: int, arm: int, data: tuple[Array, ...], prior: Array
) -> tuple[float, float, float]:
    """The arm's mean is centre + sqrt(rate / G) Z, for G ~ Gamma(shape) and Z ~ N(0, 1)."""
    centres, counts, means, squares = data
    centre = centres[row_of(centres, run), arm] + prior[run, 0]
    count = counts[run, arm]
    strength = prior[run, 1] + count
    shift = count / strength * (means[run, arm] - centre)
    surprise = prior[run, 1] * shift * (means[run, arm] - centre)
    rate = prior[run, 2] + 0.5 * (squares[run, arm] + surprise)
    return centre + shift, _PRIOR_SHAPE + 0.5 * count, rate / strength


@routine
def _mean(run: int, arm: int, data: tuple[Array, ...], prior: Array, out: Array) -> None:
    out[run, arm] = _student(run, arm, data, prior)[0]


@routine
def _variance(run: int, arm: int, data: tuple[Array, ...], prior: Array, out: Array) -> None:
    _, shape, rate = _student(run, arm, data, prior)
    out[run, arm] = rate / (shape - 1.0)


@routine
def _unseen_quantile(run: int, lane: int, levels: Array, out: Array) -> None:
    out[run, lane] = student_quantile(2.0 * _PRIOR_SHAPE, levels[run])


@routine
def _quantile(
    run: int,
    arm: int,
    data: tuple[Array, ...],
    prior: Array,
    levels: Array,
    unseen: Array,
    out: Array,
) -> None:
    centre, shape, rate = _student(run, arm, data, prior)
    # Most edges of a large network are never tried, and they all share one t quantile.
    t = unseen[run, 0] if shape == _PRIOR_SHAPE else student_quantile(2.0 * shape, levels[run])
    out[run, arm] = centre + t * math.sqrt(rate / shape)


@routine
def _draw(
    run: int, lane: int, data: tuple[Array, ...], prior: Array, keys: Array, out: Array
) -> None:
    centre, shape, rate = _student(run, arm_of(lane, data[0].shape[1]), data, prior)
    gamma, state = next_gamma(shape, lane_state(keys, run, lane))
    out[run, lane] = centre + next_normal(state)[0] * math.sqrt(rate / gamma)


@routine
def _update(run: int, arms: Array, values: Array, weights: Array, data: tuple[Array, ...]) -> None:
    _, counts, means, squares = data
    # Welford's update: a sum of squared outcomes would lose the spread under a large offset.
    for slot in range(arms.shape[1]):
        arm, weight = arms[run, slot], weight_of(weights, slot)
        if arm >= 0 and weight > 0.0:
            deviation = values[run, slot] - means[run, arm]
            counts[run, arm] += weight
            means[run, arm] += weight * deviation / counts[run, arm]
            squares[run, arm] += weight * deviation * (values[run, slot] - means[run, arm])


@routine
def _clear_forgotten(run: int, arm: int, counts: Array, means: Array) -> None:
    means[run, arm] = means[run, arm] if counts[run, arm] > 0.0 else 0.0


class NormalGamma(IndependentPosterior):
    """Each arm has its own unknown mean and noise, under a Normal-Gamma prior.

    `prior_mean` is a number, [L] or [..., L]. `prior_std` is the spread of the arms' means around
    it and `noise_std` the typical noise. Those left `None` are estimated from all the arms
    together, so little-seen arms borrow their scale from the rest and any unit will do.
    """

    can_forget = True
    _per_run = ("_counts", "_means", "_squares")
    _by_member = ("_centres",)
    _by_arm = (*_per_run, *_by_member)

    def __init__(
        self,
        num_arms: int,
        prior_mean: ArrayLike | None = None,
        *,
        prior_std: float | None = None,
        noise_std: float | None = None,
    ) -> None:
        device = device_of(prior_mean)
        self._arm_names, (prior_mean,) = with_shared_axis(prior_mean=prior_mean)
        centres = np.zeros(()) if prior_mean is None else as_finite(prior_mean, "prior_mean")
        num_arms = as_count(num_arms, "num_arms")
        super().__init__(num_arms, batch_of(num_arms, prior_mean=centres), device)
        self._learn_offset = prior_mean is None
        self._prior_variance = 0.0 if prior_std is None else as_scale(prior_std, "prior_std") ** 2
        self._noise_variance = 0.0 if noise_std is None else as_scale(noise_std, "noise_std") ** 2
        self._centres = per_arm(centres, (*self.batch_shape, num_arms), device)
        self._means = torch.zeros_like(self._counts)
        self._squares = torch.zeros_like(self._counts)

    def add_arms(self, count: int, *, prior_mean: ArrayLike | None = None) -> None:
        """Add `count` arms, by default with the prior that the others share."""
        count, (names, (prior_mean,)) = (
            as_count(count, "count"),
            with_shared_axis(prior_mean=prior_mean),
        )
        if prior_mean is not None and self._learn_offset:
            raise ValueError("the prior mean is learned, so new arms take none")
        given = None if prior_mean is None else as_finite(prior_mean, "prior_mean")
        with self.plans.lock, Change(self):
            check_size((self.runs, self.num_arms + count), self.device)
            centres = self._new_prior(self._centres, given, count, "prior_mean")
            self._append(count, names, _counts=0.0, _means=0.0, _squares=0.0, _centres=centres)

    @property
    def _data(self) -> tuple[Tensor, ...]:
        return self._centres, self._counts, self._means, self._squares

    def plan_mean(self, program: Program) -> Tensor:
        return program.map(_mean, self.num_arms, self._data, self._plan_prior(program))

    def plan_variance(self, program: Program) -> Tensor:
        return program.map(_variance, self.num_arms, self._data, self._plan_prior(program))

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        prior, unseen = self._plan_prior(program), program.map(_unseen_quantile, 1, levels)
        return program.map(_quantile, self.num_arms, self._data, prior, levels, unseen)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        prior, keys = self._plan_prior(program), stream.plan_keys(program)
        draws = program.map(_draw, n * self.num_arms, self._data, prior, keys)
        return draws.view(-1, n, self.num_arms)

    def plan_sample_means(self, program: Program) -> Tensor:
        return self._means

    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        self.plan_weighted_update(program, arms, values, or_even(program, None))

    def plan_weighted_update(
        self, program: Program, arms: Tensor, values: Tensor, weights: Tensor
    ) -> None:
        program.launch(_update, arms, values, weights, self._data)

    def plan_forget(self, program: Program, keep: float) -> None:
        plan_fade(program, keep, self._counts, self._squares)
        program.launch(_clear_forgotten, self._counts, self._means, lanes=self.num_arms)

    def _saved_arguments(self) -> dict[str, Any]:
        return {
            "prior_mean": None if self._learn_offset else self._as_given(self._centres),
            "prior_std": root_of(self._prior_variance),
            "noise_std": root_of(self._noise_variance),
        }

    def _plan_prior(self, program: Program) -> Tensor:
        """[runs, 3]: the offset of the prior mean, its weight in observations, the Gamma's rate."""

        def plan_fit() -> Tensor:
            prior = program.buffer(3)
            given = self._learn_offset, self._prior_variance, self._noise_variance
            program.launch(_fit_prior, self._data, *given, prior)
            return prior

        return program.once(self, plan_fit)
