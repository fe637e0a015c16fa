"""Confidence bounds from counts and sample means, for bounded outcomes. They ignore the prior."""

from __future__ import annotations

import math

from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.arrays import as_count, as_scalar, as_scale
from bayesband.backend.intake import UNIT, Range
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.backend.special import vector_exp, vector_log
from bayesband.posteriors.independent import IndependentPosterior

# Small enough to change nothing, and large enough that its products are not slow subnormals.
_TINY = 1e-60


@routine
def _ucb1_budget(run: int, lane: int, t: Array, lag: float, c: float, out: Array) -> None:
    out[run, lane] = c * math.log(max(t[run] - lag, 1.0))


@routine
def _ucb1(
    run: int,
    arm: int,
    means: Array,
    counts: Array,
    budget: Array,
    sign: float,
    top: float,
    out: Array,
) -> None:
    count = counts[run, arm]
    radius = top * math.sqrt(budget[run, 0] / (count if count > 0.0 else 1.0))
    beyond_range = top * (0.5 + 1.5 * sign)
    out[run, arm] = (means[run, arm] if count > 0.0 else beyond_range) + sign * radius


@routine
def _kl_budget(run: int, lane: int, t: Array, out: Array) -> None:
    log_t = math.log(max(t[run], 3.0))
    out[run, lane] = log_t + 3.0 * math.log(log_t)


@routine
def _kl_step(u: float, p: float, target: float) -> float:
    """Halley's step towards (1 - p) u - p ln q = target, where q = 1 - exp(-u)."""
    q = max(1.0 - vector_exp(-u), _TINY)
    miss = (1.0 - p) * u - p * vector_log(q) - target
    lead = q - p
    return u - miss * q * lead / max(lead * lead - 0.5 * miss * p * (1.0 - q), _TINY)


@routine
def kl_upper_bound(mean: float, divergence: float) -> float:
    """The largest q with kl(mean, q) <= divergence.

    In u = -ln(1 - q) the divergence is convex and nearly straight, so from the lesser of two upper
    bounds three steps always suffice. With no branches, many arms are solved at once.
    """
    p = min(max(mean, _TINY), 1.0 - 2.0**-53)
    target = divergence - p * vector_log(p) - (1.0 - p) * vector_log(1.0 - p)
    scaled = divergence * (1.0 - p)
    bernstein = p + scaled + math.sqrt(scaled * (scaled + 2.0 * p))
    u = min(target / (1.0 - p), -vector_log(max(1.0 - bernstein, _TINY)))
    # Beyond u = 40, q is 1 to the last bit.
    u = min(_kl_step(min(u, 40.0), p, target), 40.0)
    u = min(_kl_step(u, p, target), 40.0)
    u = min(_kl_step(u, p, target), 40.0)
    return 1.0 - vector_exp(-u)


@routine
def _kl_ucb(
    run: int, arm: int, means: Array, counts: Array, budget: Array, sign: float, out: Array
) -> None:
    # The lower bound is the upper bound of the mirrored outcome, 1 - y.
    mirror, count = 0.5 - 0.5 * sign, counts[run, arm]
    bound = kl_upper_bound(mirror + sign * means[run, arm], budget[run, 0] / max(count, 1e-9))
    out[run, arm] = mirror + sign * (bound if count > 0.0 else 2.0)


class UCB1(Acquisition):
    """sample mean +- max_outcome sqrt(c ln(t - lag) / count), for outcomes in [0, max_outcome].

    The logarithm is taken as 0 until it is positive. An unseen arm beats every seen one.
    """

    needs = IndependentPosterior

    def __init__(self, c: float = 1.5, *, lag: int = 1, max_outcome: float = 1.0) -> None:
        self.c = as_scalar(c, "c", low=0)
        self.lag = as_count(lag, "lag", least=0)
        self.max_outcome = as_scale(max_outcome, "max_outcome")
        self.outcome_range = Range(0.0, self.max_outcome)

    def plan(self, program: Program, posterior: IndependentPosterior, now: Round) -> Tensor:
        budget = program.map(_ucb1_budget, 1, now.t, float(self.lag), self.c)
        seen = posterior.plan_sample_means(program), posterior.plan_counts(program)
        return program.map(_ucb1, posterior.num_arms, *seen, budget, now.sign, self.max_outcome)


class KLUCB(Acquisition):
    """The furthest q with count kl(sample mean, q) <= ln t + 3 ln ln t, for outcomes in [0, 1].

    t is taken as 3 until it gets there. An unseen arm beats every seen one.
    """

    needs = IndependentPosterior
    outcome_range = UNIT

    def plan(self, program: Program, posterior: IndependentPosterior, now: Round) -> Tensor:
        budget = program.map(_kl_budget, 1, now.t)
        seen = posterior.plan_sample_means(program), posterior.plan_counts(program)
        return program.map(_kl_ucb, posterior.num_arms, *seen, budget, now.sign)
