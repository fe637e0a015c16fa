"""What real outcomes show of gains that are too rare for an arm's own variance to reflect."""

from __future__ import annotations

import math

from bayesband.backend.routine import Array, reordering_routine

# An arm that has not paid is tried until count^2 = this * guard * the average count.
_PATIENCE = 15.0
# The same, for any arm that one typical jump would bring level with the best.
_PATIENCE_FOR_JUMPS = 0.012
# From this average count on, a second try is cheap, so a single outcome is not trusted either.
_SECOND_TRY = 250.0


@reordering_routine
def hope_for_tails(
    run: int, moments: tuple[Array, ...], sign: float, average: Array, out: Array
) -> None:
    """What each arm may still gain in the direction of `sign`, times the `average` count.

    One part is the size of a typical jump, the pooled third moment over the second. The other is
    the gap to the best arm, for an arm whose outcomes were all the same. Both vanish for normal
    outcomes.
    """
    (num_values, means, squares, skews), size = moments, out.shape[1]
    total, constant, jump = 0.0, 0.0, 0.0
    trusted = 1.0 if average[run] < _SECOND_TRY else 0.0
    for arm in range(size):
        total += squares[run, arm]
        constant += 1.0 if (squares[run, arm] == 0.0) & (num_values[run, arm] > trusted) else 0.0
    scale = sign / total if total > 1e-300 else 0.0
    for arm in range(size):
        jump += scale * squares[run, arm] * skews[run, arm]
    for arm in range(size):
        out[run, arm] = _PATIENCE_FOR_JUMPS * average[run] * max(jump, 0.0)
    if constant == 0.0:
        return
    best, worst = -math.inf, math.inf
    for arm in range(size):
        if num_values[run, arm] > 0.0:
            best, worst = max(best, sign * means[run, arm]), min(worst, sign * means[run, arm])
    for arm in range(size):
        # Where no arm has any noise, only the lowest outcome can be a failure to pay.
        is_lowest = sign * means[run, arm] == worst and num_values[run, arm] > 0.0
        is_suspect = is_lowest or (total > 0.0 and num_values[run, arm] > trusted)
        if squares[run, arm] == 0.0 and is_suspect:
            out[run, arm] += _PATIENCE * average[run] * (best - sign * means[run, arm])
