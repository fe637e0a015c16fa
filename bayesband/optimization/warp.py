"""Keeps a few extreme outcomes from setting the scale on which all others are modelled.

The bulk of the outcomes is left as it is. Those far outside it keep their order, and lose their
distance. Every test is a ratio of gaps between distinct values, so units and ties do not matter.
"""

from __future__ import annotations

import numpy as np

from bayesband.validation.arrays import LARGEST

# A poor outcome is extreme if it is so many times as far below one of these quantiles as the best
# is above it. The median's factor is large, since half of a search's results may be at its optimum.
_FENCES = {0.25: 10.0, 0.5: 200.0}
# A good outcome is extreme if it leads by this many times the range of the bulk, or by a
# `_rare_lead`.
_LEAD = 1.5
# The room that the poor and the good extremes get, as fractions of the range of the bulk.
_ROOM_BELOW, _ROOM_ABOVE = 0.3, 0.5
_LEAST_CLIFF = 20.0
# Leads, in ranges of the other results. In real screens one true hit seldom leads by the first,
# nor several by the second for each.
_UNLIKELY_LEAD, _UNLIKELY_FOR_SEVERAL, _ABSURD_LEAD = 1.0, 5.0, 1e6
# Unless the others have a heavy tail, which gives it a probability above this times its lead.
_UNLIKELY_IN_TAIL = 0.003
DOUBTFUL, UNLIKELY, ABSURD = 1, 2, 3


def _rare_ratio(gaps: int | np.ndarray) -> float | np.ndarray:
    """A gap exceeds the sum of so many others by this factor about once in 1e8 samples."""
    return 1e8 ** (1 / gaps)


def _rare_lead(gaps: int) -> float:
    """The same for a search's best result. Results crowd at the top, so a shorter lead will do."""
    return max(float(_rare_ratio(gaps)) - 0.75, 0.7)


class Warp:
    """An increasing map, fitted to `values` [N] of which more is better. They may be infinite."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values = np.where(abs(values) > LARGEST, np.copysign(np.inf, values), values)
        levels = np.unique(values)
        bulk = _bulk(levels[np.isfinite(levels)])
        low, high = (float(bulk[0]), float(bulk[-1])) if len(bulk) else (0.0, 0.0)
        self.low, self.high = low, high
        self.is_identity, self.is_ahead = len(bulk) == len(levels), values > high
        self._levels = self._images = levels
        if not self.is_identity:
            span = high - low or abs(high) or 1.0
            below = -_drawn_in(-low, -levels[levels < low][::-1], _ROOM_BELOW * span)[::-1]
            above = _drawn_in(high, levels[levels > high], _ROOM_ABOVE * span)
            self._images = np.concatenate([below, bulk, above])
        self.warped = self._images[np.searchsorted(levels, values)]

    def isolation(self) -> np.ndarray:
        """[N]: 0, or for the few values that stand so far apart that they may be slips, one of
        `DOUBTFUL`, `UNLIKELY` and `ABSURD`."""
        values, grades = self.values, np.zeros(len(self.values), int)
        if not self.is_identity:
            grades = np.maximum(_isolation(values, self.low), _isolation(-values, -self.high))
        # An infinite loss is how a run says that it diverged.
        return np.where(np.isinf(values), ABSURD * (values > 0), grades)

    def forward(self, values: np.ndarray, skipped: np.ndarray) -> np.ndarray:
        """For any numbers, as if the values of the mask `skipped` [N] had not been seen."""
        return _interpolate(values, *self._knots(skipped))

    def inverse(self, warped: np.ndarray, skipped: np.ndarray) -> np.ndarray:
        return _interpolate(warped, *self._knots(skipped)[::-1])

    def _knots(self, skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kept = np.isfinite(self._levels) & np.isin(self._levels, self.values[~skipped])
        return self._levels[kept], self._images[kept]


def _bulk(levels: np.ndarray) -> np.ndarray:
    """Those of the sorted, distinct, finite `levels` that are not extreme."""
    if len(levels) < 3:
        return levels
    # A cliff, below which even most of the runs may lie.
    best = levels[::-1]
    ratios = np.maximum(_rare_ratio(np.arange(1, len(levels) - 1)), _LEAST_CLIFF)
    if (is_cliff := best[1:-1] - best[2:] > ratios * (best[0] - best[1:-1])).any():
        levels = levels[-2 - is_cliff.argmax() :]
    for count in range(_few(len(levels)) if len(levels) > 3 else 0, 0, -1):
        rest = _fenced(levels[:-count])
        lead = min(_LEAD, count * _rare_lead(len(rest) - 1))
        if levels[-count] - rest[-1] > lead * (rest[-1] - rest[0]):
            return rest
    return _fenced(levels)


def _fenced(levels: np.ndarray) -> np.ndarray:
    if len(levels) < 4:
        return levels
    fence = -np.inf
    for level, factor in _FENCES.items():
        quantile = levels[max(int(level * (len(levels) - 1)), 1)]
        fence = max(fence, quantile - factor * (levels[-1] - quantile))
    return levels[levels >= fence]


def _few(count: int) -> int:
    return min(1 + count // 12, 20)


def _isolation(values: np.ndarray, floor: float) -> np.ndarray:
    """Grades the highest few values by their lead on the others above `floor`."""
    ordered = np.sort(values[np.isfinite(values) & (values >= floor)])
    for count in range(_few(len(ordered)), 0, -1):
        if len(rest := np.unique(ordered[:-count])) > 3:
            lead = (ordered[-count] - rest[-1]) / (rest[-1] - rest[0]) / count
            if lead > _rare_lead(len(rest) - 1):
                is_rare = _tail_probability(ordered[-count], rest) < _UNLIKELY_IN_TAIL * lead
                least = _UNLIKELY_LEAD if count == 1 else _UNLIKELY_FOR_SEVERAL
                grade = UNLIKELY if lead > least and is_rare else DOUBTFUL
                grade = ABSURD if lead > _ABSURD_LEAD else grade
                return grade * (values > rest[-1])
    return np.zeros(len(values), int)


def _tail_probability(value: float, rest: np.ndarray) -> float:
    """That the next above the sorted, distinct `rest` reaches `value`, if their upper third is a
    Pareto tail whose index is unknown (Hill's statistic)."""
    top = np.log(rest[-1 - (count := max(len(rest) // 3, 2)) :] - rest[0])
    return float((1 + (np.log(value - rest[0]) - top[-1]) / (top - top[0]).sum()) ** -count)


def _drawn_in(edge: float, beyond: np.ndarray, room: float) -> np.ndarray:
    gaps = np.diff(beyond, prepend=edge)
    return edge + np.minimum(gaps, room / max(len(gaps), 1)).cumsum()


def _interpolate(x: np.ndarray, knots: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Piecewise linear, with a slope of 1 beyond the knots."""
    if len(knots) == 0:
        return x
    return np.interp(x, knots, images) + (x - x.clip(knots[0], knots[-1]))
