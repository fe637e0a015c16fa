"""Routines by which observations come to count for less."""

from __future__ import annotations

from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine

FORGOTTEN = 1e-12
"""A weight below this is 0, before it would become a slow subnormal number."""


@routine
def weight_of(weights: Array, slot: int) -> float:
    """`weights` is [M], or [0] where all are 1."""
    return weights[slot] if weights.shape[0] else 1.0


@routine
def _fade(run: int, arm: int, keep: float, counts: Array, sums: Array) -> None:
    keep = keep if counts[run, arm] * keep >= FORGOTTEN else 0.0
    counts[run, arm] *= keep
    if sums.shape[1]:
        sums[run, arm] *= keep


def plan_fade(program: Program, keep: float, counts: Tensor, sums: Tensor | None = None) -> None:
    """Scale `counts` [runs, L], and the `sums` over the same observations."""
    sums = program.buffer(0) if sums is None else sums
    program.launch(_fade, keep, counts, sums, lanes=counts.shape[1])


def or_even(program: Program, weights: Tensor | None) -> Tensor:
    """As `weight_of` takes them."""
    return program.buffer(0)[0] if weights is None else weights
