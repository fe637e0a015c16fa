"""What an arm may still gain if a regression is wrong about it, for `GuardedThompson`.

Normal residuals cannot express one arm that breaks the rule, nor a gain that it has yet to show.
So an arm that its own outcomes have not ruled out is tried until its count squared is a patience
times `guard` times the average count, which spends a vanishing share of the rounds.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine

# For an arm whose own outcomes could be the best's, are better, or are all the worst ever seen.
_IF_POSSIBLE, _IF_BETTER, _IF_UNPAID = 0.02, 2.0, 2.0
_STANDARD_ERRORS = 2.0


@routine
def _best(run: int, means: Array, sign: float, out: Array) -> None:
    best = -math.inf
    for arm in range(means.shape[1]):
        best = max(best, sign * means[run, arm])
    out[run] = sign * best


@routine
def _hope(
    count: float,
    own: float,
    mean: float,
    best: float,
    noise: float,
    worst: float,
    average: float,
    sign: float,
) -> float:
    shortfall, variance = sign * (best - own), noise if noise > 0.0 else best * (1.0 - best)
    is_possible = count * shortfall * shortfall <= _STANDARD_ERRORS**2 * variance
    patience = _IF_POSSIBLE if is_possible else 0.0
    patience = _IF_BETTER if (count > 0.0) & (shortfall < 0.0) else patience
    patience = _IF_UNPAID if (count > 1.0) & (own == worst) else patience
    return patience * average * sign * (best - mean)


def plan_hope(program: Program, sign: float, **arms: Any) -> Tensor:
    """[runs, L], in the outcomes' unit and the direction of `sign`.

    `arms` are the `count`, the `own` sample mean and the model's `mean` of each, the `noise`
    variance, which is 0 for that of 0/1 outcomes, the `worst` outcome so far, and the `average`
    count.
    """
    best, size = program.buffer(), arms["mean"].shape[1]
    program.launch(_best, arms["mean"], sign, best)
    return plan_elementwise(program, size, _hope, arms | {"best": best, "sign": sign})
