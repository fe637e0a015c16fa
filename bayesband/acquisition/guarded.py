"""Thompson sampling that explores less as a rule, and cannot stay on a bad action for good."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_normal, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.base import Posterior
from bayesband.validation.arrays import as_scalar

# The scale of both shared terms, in posterior standard deviations.
_LIFT = 1.25


@routine
def _shared_lift(
    run: int, lane: int, t: Array, keys: Array, seen: Array, rate: float, sign: float, out: Array
) -> None:
    u, state = next_uniform(lane_state(keys, run, lane))
    v, state = next_uniform(state)
    guard = -math.log(v) if u * math.sqrt(t[run]) < rate else 0.0
    correlation = seen[run, 0] / seen[run, 1] if seen[run, 0] > 0.0 else 0.0
    out[run, lane] = sign * _LIFT * (guard + math.sqrt(correlation) * next_normal(state)[0])


@routine
def _score(mean: float, variance: float, draw: float, spread: float, lift: float) -> float:
    return mean + spread * (draw - mean) + lift * math.sqrt(variance)


class GuardedThompson(Acquisition):
    """mean + spread (draw - mean) + lift std, with one random lift for all the arms.

    Narrowed draws waste fewer rounds. The lift makes a whole action look good at once, which
    independent draws almost never do. It has two parts: a heavy-tailed one in a fraction
    guard / sqrt(t) of the rounds, and a normal one that grows with the correlation between the
    outcomes of one round, which an independent posterior keeps while this rule or a function of
    yours is its policy's acquisition.

    Args:
        spread: What a draw's deviation from the mean is multiplied by.
        guard: The probability of a heavy-tailed lift is this over sqrt(t).

    Example:
        >>> policy = bb.Policy(bb.BetaBernoulli(5), bb.GuardedThompson(), bb.TopK(2), seed=0)
        >>> policy.ask().shape
        torch.Size([2])
    """

    requires = frozenset({"sample", "variance"})
    follows_correlation = True

    def __init__(self, spread: float = 0.8, guard: float = 0.5) -> None:
        self.spread = as_scalar(spread, "spread", low=0)
        self.guard = as_scalar(guard, "guard", low=0)

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        keys, seen = now.stream.plan_keys(program), getattr(posterior, "_correlation", None)
        seen = program.buffer(2) if seen is None else seen
        inputs: Any = {
            "lift": program.map(_shared_lift, 1, now.t, keys, seen, self.guard, now.sign),
            "draw": posterior.plan_draws(program, now.stream, 1)[:, 0],
            "mean": posterior.plan_mean(program),
            "variance": posterior.plan_variance(program),
            "spread": self.spread,
        }
        return plan_elementwise(program, posterior.num_arms, _score, inputs)
