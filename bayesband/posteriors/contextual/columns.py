"""Brings the columns of a stream of contexts to a common scale: (x - centre) * gain.

A column's width is its range, since a standard deviation would blow up columns that are rarely set.
`extremes` [runs, 4, c] holds its two lowest and two highest values in rising order, so that the
range can leave out one wild value at each end.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine, row_of

# A value is clipped this many widths outside the range, which then grows if such values recur.
# The first few contexts say little about the range, and get more room.
_REACH, _EARLY_REACH = 10.0, 1000.0
_ROUNDING = 1e-13
_STALE = 100.0
"""A gain that is off by this factor calls for a refit."""


@routine
def span(extremes: Array, run: int, j: int) -> tuple[float, float]:
    """The range of column j. Its ends are equal while the column is constant."""
    low, high = extremes[run, 1, j], extremes[run, 2, j]
    if high - low > _ROUNDING * abs(high):
        return low, high
    low, high = extremes[run, 0, j], extremes[run, 3, j]
    return (low, high) if high - low > _ROUNDING * abs(high) else (0.0, 0.0)


@routine
def clipped(extremes: Array, run: int, j: int, value: float, told: float) -> float:
    low, high = span(extremes, run, j)
    if low == high:
        return value
    room = (high - low) * (_REACH + _EARLY_REACH / (1.0 + told * told))
    return min(max(value, low - room), high + room)


@routine
def note_context(run: int, context: Array, columns: tuple[Array, ...], told: float) -> bool:
    """Extend the ranges by a `context` [c], and blank its wild values. Is a gain now stale?

    A column has the gain 0 until it varies. Nothing has been learned of it by then, so it can take
    its first gain with no refit.
    """
    extremes, centre, gain = columns
    is_stale = False
    for j in range(centre.shape[1]):
        value = clipped(extremes, run, j, context[j], told)
        # Even clipped, a wrong value would have the leverage to decide the column's weight.
        context[j] = value if value == context[j] else centre[run, j]
        if extremes[run, 0, j] > extremes[run, 3, j]:
            centre[run, j] = value
        if extremes[run, 1, j] <= value <= extremes[run, 2, j]:
            continue
        extremes[run, 1, j] = min(extremes[run, 1, j], max(extremes[run, 0, j], value))
        extremes[run, 0, j] = min(extremes[run, 0, j], value)
        extremes[run, 2, j] = max(extremes[run, 2, j], min(extremes[run, 3, j], value))
        extremes[run, 3, j] = max(extremes[run, 3, j], value)
        low, high = span(extremes, run, j)
        if low < high:
            if gain[run, j] == 0.0:
                gain[run, j] = 1.0 / (high - low)
            is_stale |= not 1.0 / _STALE < gain[run, j] * (high - low) < _STALE
    return is_stale


@routine
def clip_context(
    run: int, j: int, contexts: Array, extremes: Array, told: Array, out: Array
) -> None:
    own = row_of(told, run)
    out[run, j] = clipped(extremes, own, j, contexts[run, j], told[own])


def restandardise(
    gram: Tensor, extremes: Tensor, centre: Tensor, gain: Tensor, origin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """New centres and gains [B, c], and a new origin [B] of the outcomes, at the data's means.

    `gram` [B, L, ., .], of (outcome, 1, ..., columns), is changed to them in place.
    """
    program = Program(len(gram), gram.device)
    spans, count = program.buffer(2, centre.shape[1]), centre.shape[1]
    program.launch(_read_spans, program.constant(extremes), spans, lanes=count)
    program.run()
    (low, high), totals = spans.unbind(1), gram[:, :, 1].sum(1)
    means, varies = totals / totals[:, 1:2].clamp(min=1e-300), (low < high) & (gain > 0)
    # A wild value can drag a mean out of the range.
    new_centre = torch.where(varies, (centre + means[:, -count:] / gain).clamp(low, high), centre)
    new_gain, new_origin = torch.where(varies, 1 / (high - low), gain), origin + means[:, 0]
    factors, shifts = torch.ones_like(means), torch.zeros_like(means)
    factors[:, -count:] = torch.where(varies, new_gain / gain, 1.0)
    shifts[:, -count:], shifts[:, 0] = (centre - new_centre) * new_gain, origin - new_origin
    for matrix in (gram, gram.mT):
        constant = matrix[:, :, 1:2].clone()
        matrix.mul_(factors[:, None, :, None]).addcmul_(shifts[:, None, :, None], constant)
    return new_centre, new_gain, new_origin


@routine
def _read_spans(run: int, j: int, extremes: Array, out: Array) -> None:
    out[run, 0, j], out[run, 1, j] = span(extremes, run, j)
