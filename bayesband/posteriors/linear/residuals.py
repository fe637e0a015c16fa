"""Each arm's own deviation from a linear model, u ~ N(0, residual variance), in O(d) an outcome.

Given theta, an arm's residual depends only on its outcomes' total weight n and their means y and x:
it is k (y - x . theta), give or take (1 - k) of its prior variance, where the shrinkage k is
n / (n + noise variance / residual variance). So no covariance between arms is ever stored.

`residuals` is a tuple of a table [1 or runs, R, L] and those two variances, [runs] each. The
table's rows are n, y and then x. R is 2 while every arm was seen with its own features, and 0 for a
model with no residuals.
"""

from __future__ import annotations

import math

from bayesband.backend.routine import Array, routine, row_of
from bayesband.posteriors.independent import arm_of

WEIGHT, OUTCOME, FEATURES = 0, 1, 2


@routine
def shrinkage(run: int, arm: int, residuals: tuple[Array, ...]) -> tuple[float, float]:
    """k, and the variance that the residual has left if theta is known."""
    table, variance, noise = residuals
    signal = table[row_of(table, run), WEIGHT, arm] * variance[run]
    inverse = 1.0 / (signal + noise[run])
    return signal * inverse, variance[run] * (noise[run] * inverse)


@routine
def lone_arm(run: int, slot: int, seen: tuple[Array, ...], table: Array) -> int:
    """The arm whose residual an observation tells of, or -1. For sums, see `sums.py`."""
    arms, amounts = seen[0], seen[1]
    is_lone = table.shape[1] > 0 and arms.shape[2] == 1 and amounts[run, slot, 0] == 1.0
    return arms[run, slot, 0] if is_lone else -1


@routine
def integrate_out(
    run: int, arm: int, residuals: tuple[Array, ...], x: Array, out: Array
) -> tuple[float, float]:
    """At the features x, the arm's mean is out . theta plus a normal of the returned moments."""
    table = residuals[0]
    k, variance = shrinkage(run, arm, residuals)
    for i in range(len(out) - 1):
        out[i] = x[i] - k * (table[run, FEATURES + i, arm] if table.shape[1] > FEATURES else x[i])
    return k * table[run, OUTCOME, arm], variance


@routine
def add_to_means(run: int, arm: int, table: Array, weight: float, row: Array) -> float:
    """Welford's update by `row`, which is x and then y.

    `row` becomes its deviation from the arm's earlier means. Returns that deviation's weight in the
    scatter within arms.
    """
    size, before = len(row) - 1, table[run, WEIGHT, arm]
    table[run, WEIGHT, arm] = before + weight
    step = weight / (before + weight)
    row[size] -= table[run, OUTCOME, arm]
    table[run, OUTCOME, arm] += step * row[size]
    for i in range(size):
        if table.shape[1] > FEATURES:
            row[i] -= table[run, FEATURES + i, arm]
            table[run, FEATURES + i, arm] += step * row[i]
        else:
            row[i] = 0.0
    return before * step


@routine
def add_to_products(
    run: int,
    lane: int,
    products: Array,
    anchors: Array,
    normals: Array,
    residuals: tuple[Array, ...],
    out: Array,
) -> None:
    """The arms' means [runs, M L], from the products of M thetas with their features and with x.

    With `normals` [runs, M L] the residuals are drawn; with [runs, 0] they are at their means.
    """
    table = residuals[0]
    arm = arm_of(lane, table.shape[2])
    k, variance = shrinkage(run, arm, residuals)
    error = table[row_of(table, run), OUTCOME, arm] - anchors[run, lane]
    draw = math.sqrt(variance) * normals[run, lane] if normals.shape[1] else 0.0
    out[run, lane] = products[run, lane] + k * error + draw


@routine
def add_to_variance(
    run: int, arm: int, linear: Array, is_shrunk: int, residuals: tuple[Array, ...], out: Array
) -> None:
    """From the variance of features . theta, or if it `is_shrunk` of (features - k x) . theta."""
    k, variance = shrinkage(run, arm, residuals)
    out[run, arm] = variance + linear[run, arm] * (1.0 if is_shrunk else (1.0 - k) * (1.0 - k))


@routine
def shrinkages(run: int, arm: int, residuals: tuple[Array, ...], out: Array) -> None:
    out[run, arm] = shrinkage(run, arm, residuals)[0]


@routine
def copy_row(run: int, arm: int, table: Array, row: int, out: Array) -> None:
    out[run, arm] = table[row_of(table, run), row, arm]


@routine
def discount(run: int, arm: int, keep: float, table: Array) -> None:
    weight = table[run, WEIGHT, arm]
    table[run, WEIGHT, arm] = weight * keep if weight > 1e-290 else 0.0
