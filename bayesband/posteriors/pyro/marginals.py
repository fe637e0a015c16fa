"""A fit's draws, and how an arm follows the outcomes that the fit did not see.

Draws are kept as each arm's sorted values and each draw's ranks among them. New outcomes change an
arm's own distribution by a conjugate step, and the ranks keep the dependence between the arms.
Weighting the draws instead would leave only a few of them alive once there are many arms.
"""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.numerics import beta_quantile
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.independent import arm_of

# An arm's summary: what the fit saw of it, its draws' moments, its outcomes' variance, and whether
# its draws lie in [0, 1].
COUNT, SUM, MEAN, VARIANCE, NOISE, IS_UNIT = range(6)
# The outcomes of a run so far: their range, and whether any was a fraction.
LOWEST, HIGHEST, HAS_FRACTIONS = range(3)

# The measured noise of all the arms together counts as this many outcomes of each.
_POOLED_WEIGHT = 10.0
_LEAST_STRENGTH, _MOST_STRENGTH = 1e-3, 1e10


def summarise(
    draws: np.ndarray, arms: np.ndarray, values: np.ndarray, stated: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorted values [L, S], ranks [S, L] and summaries [L, 6] of draws [S, L], given these data.

    The noise is the variance that the model has `stated` for each value, or else is measured.
    """
    size, mean, variance = draws.shape[1], draws.mean(0), draws.var(0)
    counts, sums = np.bincount(arms, minlength=size), np.bincount(arms, values, size)
    squares = np.square(values - mean[arms]) + variance[arms] if stated is None else stated
    weight = _POOLED_WEIGHT if stated is None else counts == 0
    pooled = squares.sum() / max(len(arms), 1)
    noise = (np.bincount(arms, squares, size) + weight * pooled) / (counts + weight)
    ranks = draws.argsort(0, kind="stable").argsort(0)
    is_unit = (draws.min(0) >= 0.0) & (draws.max(0) <= 1.0)
    return np.sort(draws.T), ranks, np.column_stack([counts, sums, mean, variance, noise, is_unit])


@routine
def _belief(run: int, arm: int, state: tuple[Array, ...]) -> tuple[float, float, float]:
    """The mean and variance, and alpha + beta if the arm is now a Beta, or else 0."""
    _, summary, outcomes, counts, sums = state
    mean, variance = summary[run, arm, MEAN], summary[run, arm, VARIANCE]
    count = counts[run, arm] - summary[run, arm, COUNT]
    total = sums[run, arm] - summary[run, arm, SUM]
    if count <= 0.0 or variance == 0.0:
        return mean, variance, 0.0
    strength = max(mean * (1.0 - mean) / variance - 1.0, _LEAST_STRENGTH)
    is_unit = outcomes[run, LOWEST] >= 0.0 and outcomes[run, HIGHEST] <= 1.0
    is_rate = is_unit and outcomes[run, HAS_FRACTIONS] == 0.0 and summary[run, arm, IS_UNIT] > 0.0
    if is_rate and strength < _MOST_STRENGTH:
        mean = (strength * mean + total) / (strength + count)
        return mean, mean * (1.0 - mean) / (strength + count + 1.0), strength + count
    strength = summary[run, arm, NOISE] / variance
    mean += (total - count * mean) / (strength + count)
    return mean, variance * strength / (strength + count), 0.0


@routine
def _at_level(run: int, arm: int, state: tuple[Array, ...], level: float) -> float:
    ordered, summary = state[0], state[1]
    mean, variance, strength = _belief(run, arm, state)
    if strength > 0.0:
        return beta_quantile(strength * mean, strength * (1.0 - mean), level)
    last = ordered.shape[2] - 1
    place = min(max(level * (last + 1) - 0.5, 0.0), float(last))
    below = min(int(place), last - 1)
    value = ordered[run, arm, below]
    value += (place - below) * (ordered[run, arm, below + 1] - value)
    if state[3][run, arm] == summary[run, arm, COUNT] or variance == 0.0:
        return value if variance > 0.0 else mean
    shrinkage = math.sqrt(variance / summary[run, arm, VARIANCE])
    return mean + shrinkage * (value - summary[run, arm, MEAN])


@routine
def mean(run: int, arm: int, state: tuple[Array, ...], out: Array) -> None:
    out[run, arm] = _belief(run, arm, state)[0]


@routine
def variance(run: int, arm: int, state: tuple[Array, ...], out: Array) -> None:
    out[run, arm] = _belief(run, arm, state)[1]


@routine
def quantile(run: int, arm: int, state: tuple[Array, ...], levels: Array, out: Array) -> None:
    out[run, arm] = _at_level(run, arm, state, levels[run])


@routine
def draw(
    run: int, lane: int, state: tuple[Array, ...], ranks: Array, keys: Array, out: Array
) -> None:
    _, kept, num_arms = ranks.shape
    arm = arm_of(lane, num_arms)
    chosen = min(int(next_uniform(lane_state(keys, run, lane - arm))[0] * kept), kept - 1)
    out[run, lane] = _at_level(run, arm, state, (ranks[run, chosen, arm] + 0.5) / kept)
