"""A Normal-Gamma posterior that also follows the lowest and the highest outcome."""

from __future__ import annotations

import math
from typing import Any

from bayesband.backend.arrays import allocate
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations, weight_of
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma

# The probability of the rarest outcome that is waited for.
_RAREST = 1e-3
# About the range of many normal outcomes, in standard deviations.
_NORMAL_RANGE = 8.0
# So many outcomes must differ from an arm's usual one before they show its spread.
_ENOUGH_JUMPS = 15.0


@routine
def _note_extremes(run: int, seen: tuple[Array, ...], extremes: Array) -> None:
    arms, _, values, _, _, counts = seen
    for slot in range(arms.shape[1]):
        # Means of many outcomes lie far inside the range of those.
        if arms[run, slot, 0] >= 0 and weight_of(counts, run, slot) == 1.0:
            for end in range(2):
                reach = values[run, slot] if end else -values[run, slot]
                if reach > extremes[run, end, 0] or extremes[run, end, 1] == 0.0:
                    extremes[run, end, 0], extremes[run, end, 1] = reach, 1.0
                elif reach == extremes[run, end, 0]:
                    extremes[run, end, 1] += 1.0


@routine
def range_seen(extremes: Array, run: int) -> tuple[float, float, bool]:
    """The lowest and the highest outcome, and whether either has come more than once."""
    low, high = -extremes[run, 0, 0], extremes[run, 1, 0]
    is_repeated = max(extremes[run, 0, 1], extremes[run, 1, 1]) > 1.0
    return (low, high, is_repeated) if low < high else (-math.inf, math.inf, is_repeated)


@routine
def may_hide_jumps(count: float, squares: float, skew: float, span: float, level: float) -> bool:
    """Whether an arm's outcomes are still too much alike to say how far others may lie.

    An outcome of probability p is missed by level / p of them with probability under e^-level. The
    less an arm has varied beside the `span` of all outcomes, the rarer an outcome is waited for. It
    is the rarest while the arm's `squares` come from only a few jumps, whose size is the `skew`.
    """
    if count * _RAREST >= level:
        return False
    is_narrow = _NORMAL_RANGE * math.sqrt(squares * count) <= level * span
    return is_narrow or squares < _ENOUGH_JUMPS * skew * skew


class NormalGammaWithExtremes(NormalGamma):
    """From its extremes, a stopping rule can tell that outcomes are not normal.

    Args:
        num_arms: L.
    """

    _per_run: tuple[str, ...] = ("_extremes",)

    def __init__(self, num_arms: int) -> None:
        super().__init__(num_arms)
        # For minus the lowest outcome and for the highest: its value, and how often it came.
        self._extremes = allocate((self.runs, 2, 2), self.device)

    def plan_update(self, program: Program, seen: Observations) -> None:
        super().plan_update(program, seen)
        program.launch(_note_extremes, seen, self._extremes)

    def _saved_arguments(self) -> dict[str, Any]:
        return {}
