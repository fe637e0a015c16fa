"""Confidence sequences: intervals for the arms' means that hold at all times at once.

Each is the set of means under which a mixture of likelihood ratios is still below e^level. That
mixture is a supermartingale along one arm's outcomes, so by Ville's inequality the interval ever
misses with probability at most e^-level, however the arms are chosen.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bayesband.backend.numerics import kl_upper_bound
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.conjugate.extremes import may_hide_jumps, range_seen
from bayesband.validation.arrays import LARGEST, Range


@routine
def bounded_interval(
    count: float, mean: float, low: float, high: float, level: float
) -> tuple[float, float]:
    """For outcomes from `low` to `high`. Bernoulli likelihoods are mixed over Beta(1/2, 1/2),
    which is within a factor 2 sqrt(count) of the best of them."""
    span = high - low
    if count == 0.0 or not 0.0 < span < math.inf:
        return low, high
    share = min(max((mean - low) / span, 0.0), 1.0)
    divergence = (level + 0.5 * math.log(4.0 * max(count, 1.0))) / count
    below, above = kl_upper_bound(1.0 - share, divergence), kl_upper_bound(share, divergence)
    return high - span * below, low + span * above


@routine
def normal_radius(count: float, level: float) -> float:
    """For sub-Gaussian noise of scale 1: the normal mixture of Robbins."""
    if count == 0.0:
        return math.inf
    return math.sqrt((count + 1.0) * (2.0 * level + math.log1p(count))) / count


@routine
def student_radius(count: float, num_values: float, squares: float, level: float) -> float:
    """For normal noise of unknown scale: the mixture of the scale-invariant t statistic."""
    if squares <= 0.0:
        return math.inf
    slack = -(count + 1.0) * math.expm1(-(2.0 * level + math.log1p(count)) / num_values)
    return math.sqrt(squares / count * slack / (count - slack)) if slack < count else math.inf


@routine
def _interval(
    run: int,
    arm: int,
    data: tuple[Array, ...],
    extremes: Array,
    stated: tuple[float, float, float],
    level: float,
    last: Array,
    out: Array,
    is_waiting: Array,
) -> None:
    count, mean = data[0][run, arm], data[1][run, arm]
    num_values, squares, (low, high, noise_std) = data[2][run, arm], data[3][run, arm], stated
    is_waiting[run, arm] = False
    if extremes.shape[1] and num_values == count:
        lowest, highest, is_repeated = range_seen(extremes, run)
        skew, span = data[4][run, arm], highest - lowest
        is_waiting[run, arm] = may_hide_jumps(count, squares, skew, span, level)
        if is_repeated or squares == 0.0:  # normal outcomes never repeat
            squares = 0.0
            # Until it has a few outcomes, an arm may lie far outside all that others have shown.
            if count > level + 1.0:
                low, high = lowest, highest
    # Most arms are as they were a round ago, and so is their interval.
    inputs, is_new = (count, mean, squares, low, high), False
    for i in range(5):
        is_new, last[run, arm, i] = is_new or last[run, arm, i] != inputs[i], inputs[i]
    if not is_new:
        return
    radius = math.inf
    if noise_std > 0.0:
        radius = noise_std * normal_radius(count, level)
    elif high - low < math.inf:
        low, high = bounded_interval(count, mean, low, high, level)
    else:
        radius = student_radius(count, num_values, squares, level)
    out[run, arm, 0], out[run, arm, 1] = max(mean - radius, low), min(mean + radius, high)


def is_bounded(outcomes: Range) -> bool:
    return outcomes.low > -LARGEST and outcomes.high < LARGEST


def plan_intervals(
    program: Program, posterior: Any, confidence: float, outcomes: Range, noise_std: float | None
) -> tuple[Tensor, Tensor]:
    """The ends [runs, L, 2] of intervals that all hold, at all times, with this `confidence`; and
    the arms [runs, L] whose intervals cannot be trusted yet, since they may hide rare jumps.

    Without a `noise_std` or bounded `outcomes`, the posterior must keep its extremes.
    """
    size, counts = posterior.num_arms, posterior.plan_counts(program)
    spread, extremes = (counts, counts, counts), program.buffer(0, 2)
    if noise_std is None and not is_bounded(outcomes):
        spread = posterior._num_values, posterior._squares, posterior._skews
        extremes = posterior._extremes
    data = counts, posterior.plan_sample_means(program), *spread
    ends = outcomes[:2] if is_bounded(outcomes) else (-math.inf, math.inf)
    stated, level = (*ends, noise_std or 0.0), math.log(size / (1 - confidence))
    last, out = program.buffer(size, 5, fill=math.nan), program.buffer(size, 2)
    is_waiting = program.buffer(size, dtype=torch.bool)
    program.launch(_interval, data, extremes, stated, level, last, out, is_waiting, lanes=size)
    return out, is_waiting
