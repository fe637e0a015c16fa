"""Routines for a linear model whose coefficients have the covariance S S'.

Potter's update changes the factor S itself, so the covariance stays positive semi-definite over any
number of observations. Features are stored as [1 or runs, D, L].
"""

from __future__ import annotations

import math

from bayesband.backend.routine import Array, reordering_routine, routine, row_of

# Subtraction leaves an error near 1e-16 of the value it started from. A variance is computed anew
# once it has fallen to this share of that value.
_FALL_BEFORE_RECOMPUTING = 1e-5


@routine
def _sum_features(run: int, slot: int, sums: tuple[Array, ...], features: Array, x: Array) -> bool:
    """Fill x [D] with one observation's features, and say whether it has any arm."""
    arms, amounts, _ = sums
    row, any_arm = row_of(features, run), False
    for i in range(features.shape[1]):
        x[i] = 0.0
    for term in range(arms.shape[2]):
        arm = arms[run, slot, term]
        if arm >= 0:
            any_arm = True
            for i in range(features.shape[1]):
                x[i] += amounts[run, slot, term] * features[row, i, arm]
    return any_arm


@reordering_routine
def observe(
    run: int,
    sums: tuple[Array, ...],
    features: Array,
    state: tuple[Array, ...],
    scratch: Array,
    gains: Array,
) -> None:
    """Condition on each observation in turn. `gains` [runs, M or 1, D] receives, for each, the
    vector g with new covariance = old covariance - g g'."""
    coefficients, factors, noise_variance, information = state
    theta, factor, x, f = coefficients[run], factors[run], scratch[run, 0], scratch[run, 1]
    values, size = sums[2], theta.shape[0]
    for slot in range(values.shape[1]):
        gain = gains[run, min(slot, gains.shape[1] - 1)]
        for i in range(size):
            gain[i], f[i] = 0.0, 0.0
        if not _sum_features(run, slot, sums, features, x):
            continue
        error, spread = values[run, slot], noise_variance[run]
        for i in range(size):
            weight = x[i]
            error -= weight * theta[i]
            for j in range(size):
                f[j] += weight * factor[i, j]
        for j in range(size):
            spread += f[j] * f[j]
        root = math.sqrt(spread)
        information[run] += 0.5 * math.log(spread / noise_variance[run])
        shrink = 1.0 / (root + math.sqrt(noise_variance[run]))
        for i in range(size):
            g = 0.0
            for j in range(size):
                g += factor[i, j] * f[j]
            g /= root
            for j in range(size):
                factor[i, j] -= g * shrink * f[j]
            gain[i] = g
            theta[i] += g * (error / root)


@routine
def accumulate(
    run: int,
    sums: tuple[Array, ...],
    features: Array,
    has_offset: int,
    statistics: tuple[Array, ...],
    scratch: Array,
) -> None:
    """Add each observation (x, y) to the Gram matrix [D + 1, D + 1] from which scales are refitted.

    With an offset, the last feature is the constant, and y is taken relative to the first outcome
    so that its square does not swamp the spread.
    """
    gram, origins, counts = statistics
    values, x, size = sums[2], scratch[run, 0], features.shape[1]
    for slot in range(values.shape[1]):
        if _sum_features(run, slot, sums, features, x):
            if has_offset and counts[run] == 0.0 and abs(x[size - 1]) >= 0.5:
                origins[run] = values[run, slot] / x[size - 1]
            x[size] = values[run, slot] - origins[run] * x[size - 1]
            counts[run] += 1.0
            for i in range(size + 1):
                weight = x[i]
                for j in range(size + 1):
                    gram[run, i, j] += weight * x[j]


@reordering_routine
def draw_coefficients(
    run: int, lane: int, coefficients: Array, factors: Array, normals: Array, out: Array
) -> None:
    """Entry `lane` of theta + S z, counting through [n, D]."""
    size = coefficients.shape[1]
    i = lane % size
    z = normals[run, lane - i :]
    value = coefficients[run, i]
    for j in range(size):
        value += factors[run, i, j] * z[j]
    out[run, lane] = value


@routine
def lower_variance(
    run: int, arm: int, drops: Array, features: Array, factors: Array, variance: Array, start: Array
) -> None:
    """Subtract the squares of `drops` [runs, M, L], the gains seen through each arm's features."""
    value = variance[run, arm]
    for slot in range(drops.shape[1]):
        value -= drops[run, slot, arm] * drops[run, slot, arm]
    if value < _FALL_BEFORE_RECOMPUTING * start[run, arm]:
        value = 0.0
        for j in range(factors.shape[2]):
            f = 0.0
            for i in range(factors.shape[1]):
                f += features[row_of(features, run), i, arm] * factors[run, i, j]
            value += f * f
        start[run, arm] = value
    variance[run, arm] = value
