"""Routines that add one observation to the state that `posterior.py` describes, in O(L n)."""

from __future__ import annotations

import math

from bayesband.backend.routine import Array, reordering_routine, routine


@routine
def extend_cholesky(
    run: int, new: tuple[Array, ...], state: tuple[Array, ...], sizes: Array, surprise: Array
) -> None:
    arms, amounts, values, noise, covariance = new
    cholesky, columns, mean, _ = state
    n = sizes[run]
    error, spread = values[run], 0.0
    for j in range(n):
        cholesky[run, n, j] = 0.0
    for term in range(arms.shape[1]):
        arm, amount = arms[run, term], amounts[run, term]
        error -= amount * mean[run, arm]
        spread += amount * covariance[run, arm]
        for j in range(n):
            cholesky[run, n, j] += amount * columns[run, arm, j]
    for j in range(n):
        spread -= cholesky[run, n, j] * cholesky[run, n, j]
    cholesky[run, n, n] = math.sqrt(max(spread, 0.0) + noise[run])
    surprise[run] = error / cholesky[run, n, n]


@reordering_routine
def extend_columns(
    run: int, arm: int, covariance: Array, state: tuple[Array, ...], sizes: Array, surprise: Array
) -> None:
    cholesky, columns, mean, variance = state
    n = sizes[run]
    explained = 0.0
    for j in range(n):
        explained += columns[run, arm, j] * cholesky[run, n, j]
    entry = (covariance[run, arm] - explained) / cholesky[run, n, n]
    columns[run, arm, n] = entry
    mean[run, arm] += entry * surprise[run]
    variance[run, arm] = max(variance[run, arm] - entry * entry, 0.0)
