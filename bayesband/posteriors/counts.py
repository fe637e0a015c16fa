"""Routines that add observations to per-arm counts and sums, and discount those."""

from __future__ import annotations

from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import FORGOTTEN, weight_of


@routine
def count_arms(run: int, seen: tuple[Array, ...], counts: Array) -> None:
    arms, _, _, weights, _, _ = seen
    for slot in range(arms.shape[1]):
        for term in range(arms.shape[2]):
            if arms[run, slot, term] >= 0:
                counts[run, arms[run, slot, term]] += weight_of(weights, run, slot)


@routine
def add_values(run: int, seen: tuple[Array, ...], sums: Array) -> None:
    arms, _, values, weights, _, _ = seen
    for slot in range(arms.shape[1]):
        if arms[run, slot, 0] >= 0:
            sums[run, arms[run, slot, 0]] += weight_of(weights, run, slot) * values[run, slot]


@routine
def _discount(run: int, arm: int, counts: Array, keep: float, factor: float, table: Array) -> None:
    table[run, arm] *= factor if counts[run, arm] * keep >= FORGOTTEN else 0.0


def plan_discount(
    program: Program, keep: float, counts: Tensor, *sums: Tensor, means: Tensor | None = None
) -> None:
    """Scale `counts` and `sums` by `keep`. `means` stay until their count is gone."""
    if means is not None:
        program.launch(_discount, counts, keep, 1.0, means, lanes=counts.shape[1])
    for table in (*sums, counts):
        program.launch(_discount, counts, keep, keep, table, lanes=counts.shape[1])
