"""What real outcomes show of gains that are too rare for an arm's own variance to reflect."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, reordering_routine, routine

# An arm that has not paid is tried until count^2 = this * guard * the average count.
_PATIENCE = 15.0
# The same, for any arm that one typical jump would bring level with the best.
_PATIENCE_FOR_JUMPS = 0.012


@reordering_routine
def _pool(run: int, moments: tuple[Array, ...], sign: float, out: tuple[Array, ...]) -> None:
    num_values, means, squares, skews = moments
    total, jump, best, worst = 0.0, 0.0, -math.inf, math.inf
    constant = 0.0
    for arm in range(means.shape[1]):
        total += squares[run, arm]
        constant += 1.0 if (squares[run, arm] == 0.0) & (num_values[run, arm] > 1.0) else 0.0
    scale = sign / total if total > 1e-300 else 0.0
    for arm in range(means.shape[1]):
        jump += scale * squares[run, arm] * skews[run, arm]
    for arm in range(means.shape[1] if constant else 0):
        if num_values[run, arm] > 0.0:
            best, worst = max(best, sign * means[run, arm]), min(worst, sign * means[run, arm])
    # Where no arm has any noise, only the lowest outcome can be a failure to pay.
    out[0][run], out[1][run], out[2][run] = max(jump, 0.0), best, best if total else worst


@routine
def _hope(
    num_values: float,
    sample_mean: float,
    squares: float,
    sign: float,
    average: float,
    jump: float,
    best: float,
    unpaid: float,
) -> float:
    has_not_paid = (squares == 0.0) & (num_values > 1.0) & (sign * sample_mean <= unpaid)
    gap = best - sign * sample_mean if has_not_paid else 0.0
    return average * (_PATIENCE_FOR_JUMPS * jump + _PATIENCE * gap)


def plan_hope(
    program: Program, moments: tuple[Tensor, ...], sign: float, average: Tensor
) -> Tensor:
    """What each arm may still gain in the direction of `sign`, [runs, L], times `average`.

    `moments` are the arms' numbers of values, sample means, squares and skews. One part is the size
    of a typical jump, the pooled third moment over the second. The other is the gap to the best
    arm, for an arm whose outcomes were all the same. Both vanish for normal outcomes.
    """
    pooled = tuple(program.buffer() for _ in range(3))
    program.launch(_pool, moments, sign, pooled)
    names = "num_values", "sample_mean", "squares", "jump", "best", "unpaid"
    inputs: Any = dict(zip(names, (*moments[:3], *pooled), strict=True))
    return plan_elementwise(
        program, moments[0].shape[1], _hope, inputs | {"sign": sign, "average": average}
    )
