"""Thompson sampling that explores less as a rule, and cannot stay on a bad action for good."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_normal, next_uniform
from bayesband.backend.routine import Array, reordering_routine, routine, row_of
from bayesband.oracles.host import FunctionOracle
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.independent import IndependentPosterior
from bayesband.validation.arrays import as_scalar

# The part of a draw's deviation that is kept: for one arm by itself, and in a very long sum.
_DRAWN_ALONE, _DRAWN_IN_SUM = 0.45, 0.85
# The lifts, in posterior standard deviations.
_STEADY, _NEGLECTED, _RARE = 1.1, 0.11, 1.25
# In a long sum the other lifts are small, so this one must bring back an action that began badly.
_CORRELATED_ALONE, _CORRELATED_IN_SUM = 0.8, 1.25


@reordering_routine
def _shared_terms(
    run: int, given: tuple[Array, ...], settings: tuple[float, ...], out: tuple[Array, ...]
) -> None:
    guard, num_summed, least_share = settings
    (t, keys, seen, counts), (average, lift, weight) = given, out
    row, total, bits = row_of(counts, run), 0.0, np.int64(0)
    for arm in range(counts.shape[1]):
        # Counts are in the order of their bits, whose maximum is vectorised, unlike theirs.
        total += counts[row, arm]
        bits = max(bits, np.float64(counts[row, arm]).view(np.int64))
    average[run] = total / counts.shape[1]
    # About the share of the arms in an action, since some arm is in nearly all of them.
    share = average[run] / np.int64(bits).view(np.float64) if total > 0.0 else 1.0
    # K lifts add up to K times one, but the deviation of K arms' sum is only sqrt(K) times one's.
    weight[run] = 1.0 / math.sqrt(share * num_summed) if share * num_summed > 1.0 else 1.0

    u, state = next_uniform(lane_state(keys, run, 0))
    v, state = next_uniform(state)
    lift[run] = 0.0
    if u * math.sqrt(t[run]) < guard * max(share, least_share):
        lift[run] -= _RARE * math.log(v)
    if seen[run, 0] > 0.0:
        scale = _CORRELATED_IN_SUM + weight[run] * (_CORRELATED_ALONE - _CORRELATED_IN_SUM)
        lift[run] += scale * math.sqrt(seen[run, 0] / seen[run, 1]) * next_normal(state)[0]


@routine
def _score(
    mean: float,
    variance: float,
    draw: float,
    count: float,
    hope: float,
    average: float,
    weight: float,
    sign: float,
    lift: float,
    spread: float,
    steady: float,
    guard: float,
) -> float:
    deviation, inverse = sign * (draw - mean), 1.0 / (count + 1.0)
    # A poor draw of the best arm only wastes a round, unless it offsets a good one in the same sum.
    deviation -= weight * min(deviation, 0.0)
    deviation *= spread * (_DRAWN_IN_SUM + weight * (_DRAWN_ALONE - _DRAWN_IN_SUM))
    lift += steady * weight + guard * _NEGLECTED * math.sqrt(weight * average * inverse)
    allowance = guard * hope * (weight * inverse) ** 2
    return mean + sign * (deviation + lift * math.sqrt(variance) + allowance)


class GuardedThompson(Acquisition):
    """Thompson sampling with narrowed draws, and lifts that keep any action from being given up.

    An arm's score is its mean, plus a part of its draw's deviation, plus these:

    - A steady multiple of its standard deviation.
    - A multiple that grows with the root of the average count over its own.
    - A random multiple, the same for all arms, since independent draws almost never make a whole
      action look good. It is heavy-tailed in a few rounds, which in a large network are very few,
      and it grows with the correlation between the outcomes of one round.
    - Under `NormalGamma` or `BetaBernoulli`, an allowance for rare gains that the arm has not yet
      shown. With real outcomes it is 0 unless they are skewed or the arm's were all the same.

    The more scores the oracle adds up, the more of the draw is kept, and the less of all but the
    random multiple. Under `Total()` only those two are left.

    Args:
        spread: The scale of everyday exploration: the draw and the steady lift.
        guard: The scale of what is spent on neglected arms. With 0, a bad action can last.
        optimism: Standard deviations that are added to the steady lift. With a small `spread` it
            suits contexts, whose variety does the work of the draws.

    Examples:
        >>> policy = bb.Policy(bb.BetaBernoulli(5), bb.GuardedThompson(), bb.TopK(2), seed=0)
        >>> policy.ask().shape
        torch.Size([2])
    """

    requires = frozenset({"sample", "variance"})
    follows_correlation = True

    optimism: float | None = None

    def __init__(
        self, spread: float = 0.8, guard: float = 0.5, *, optimism: float | None = None
    ) -> None:
        self.spread = as_scalar(spread, "spread", low=0)
        self.guard = as_scalar(guard, "guard", low=0)
        if optimism is not None:
            self.optimism = as_scalar(optimism, "optimism", low=0)

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        size, keys = posterior.num_arms, now.stream.plan_keys(program)
        seen = program.buffer(2) if posterior._correlation is None else posterior._correlation
        counts = posterior.plan_counts(program) if posterior._keeps_counts else program.buffer(size)
        given = now.t, keys, seen, counts if counts.stride(0) else counts[:1]
        shared = average, lift, weight = tuple(program.buffer() for _ in range(3))
        num_summed = float(_num_summed(posterior, now))
        # Outside a sum a rare lift only tries the nearest arms, which nothing else would tell of.
        is_needed = num_summed == 1 and isinstance(posterior, IndependentPosterior)
        program.launch(_shared_terms, given, (self.guard, num_summed, float(is_needed)), shared)
        inputs: dict[str, Any] = {
            "draw": posterior.plan_draws(program, now.stream, 1)[:, 0],
            "mean": posterior.plan_mean(program),
            "variance": posterior.plan_variance(program),
            "hope": posterior.plan_hope(program, now.sign, average),
            "count": counts,
            "average": average,
            "weight": weight,
            "sign": now.sign,
            "lift": lift,
            "spread": self.spread,
            "steady": self.spread * _STEADY + (self.optimism or 0.0),
            "guard": self.guard,
        }
        return plan_elementwise(program, size, _score, inputs)

    def _saved_state(self) -> dict[str, Any]:
        # It enters a study's digest, so that no checkpoint or joined result mixes two rules.
        return {"revision": 2}


def _num_summed(posterior: Posterior, now: Round) -> float:
    """How many arms' scores would be added up to compare two actions that held every arm."""
    oracle, size = now.oracle, posterior.num_arms
    # Where only sums are seen, an arm's variance need not shrink, so a lift by it would never end.
    if oracle is None:
        return math.inf if "sums" in posterior.supports else size
    if now.sees_totals and oracle.combines(size):
        return math.inf
    # In a matroid, any action can be improved one arm at a time.
    return size if oracle.adds_scores or isinstance(oracle, FunctionOracle) else 1
