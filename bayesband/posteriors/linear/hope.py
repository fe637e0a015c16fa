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

# For an arm whose own outcomes could be the best arm's, and for one whose outcomes are better than
# that or have all been the worst ever seen.
_PATIENCE, _PATIENCE_IN_DOUBT = 0.01, 2.0
_STANDARD_ERRORS = 2.0


@routine
def _best(run: int, means: Array, sign: float, out: tuple[Array, Array]) -> None:
    """The best mean, and its lead over the average one."""
    best, total = -math.inf, 0.0
    for arm in range(means.shape[1]):
        best, total = max(best, sign * means[run, arm]), total + sign * means[run, arm]
    out[0][run], out[1][run] = sign * best, best - total / means.shape[1]


@routine
def _hope(
    count: float,
    own: float,
    mean: float,
    noise: float,
    worst: float,
    best: float,
    lead: float,
    average: float,
    sign: float,
) -> float:
    shortfall, variance = sign * (best - own), noise if noise > 0.0 else best * (1.0 - best)
    is_possible = count * shortfall * shortfall <= _STANDARD_ERRORS**2 * variance
    is_in_doubt = ((count > 0.0) & (shortfall < 0.0)) | ((count > 1.0) & (own == worst))
    # The same allowance for all brings on the arms with the smallest gaps first, which cost least.
    hope = _PATIENCE * lead if is_possible else 0.0
    return average * (_PATIENCE_IN_DOUBT * sign * (best - mean) if is_in_doubt else hope)


def plan_hope(program: Program, sign: float, **arms: Any) -> Tensor:
    """[runs, L], in the outcomes' unit and the direction of `sign`.

    `arms` are the `count`, the `own` sample mean and the model's `mean` of each, the `noise`
    variance, which is 0 for that of 0/1 outcomes, the `worst` outcome so far, and the `average`
    count.
    """
    best, lead, size = program.buffer(), program.buffer(), arms["mean"].shape[1]
    program.launch(_best, arms["mean"], sign, (best, lead))
    return plan_elementwise(program, size, _hope, arms | {"best": best, "lead": lead, "sign": sign})
