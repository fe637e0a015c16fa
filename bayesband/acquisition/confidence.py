"""Confidence bounds from counts and sample means, for bounded outcomes. They ignore the prior."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.numerics import kl_upper_bound
from bayesband.backend.program import Program
from bayesband.backend.random import plan_normals
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.independent import IndependentPosterior
from bayesband.validation.arrays import UNIT, Range, as_count, as_scalar, as_scale


@routine
def _log_round(run: int, lane: int, t: Array, lag: float, c: float, out: Array) -> None:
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
def _kl_ucb(
    run: int, arm: int, means: Array, counts: Array, budget: Array, sign: float, out: Array
) -> None:
    # The lower bound is the upper bound of the mirrored outcome, 1 - y.
    mirror, count = 0.5 - 0.5 * sign, counts[run, arm]
    bound = kl_upper_bound(mirror + sign * means[run, arm], budget[run, 0] / max(count, 1e-9))
    out[run, arm] = mirror + sign * (bound if count > 0.0 else 2.0)


@routine
def _ucb_v(
    run: int, arm: int, means: Array, counts: Array, budget: Array, sign: float, out: Array
) -> None:
    mean, count = means[run, arm], counts[run, arm]
    share = budget[run, 0] / (count if count > 0.0 else 1.0)
    # Unseen arms take the widest variance, and start beyond the range.
    variance = mean * (1.0 - mean) if count > 0.0 else 0.25
    radius = math.sqrt(4.0 * max(variance, 0.0) * share) + 6.0 * share
    out[run, arm] = (mean if count > 0.0 else 0.5 + 1.5 * sign) + sign * radius


@routine
def _shared_normal(
    run: int, arm: int, means: Array, counts: Array, budget: Array, normal: Array, out: Array
) -> None:
    mean, share = means[run, arm], budget[run, 0] / (counts[run, arm] + 1.0)
    spread = max(math.sqrt(max(mean * (1.0 - mean), 0.0) * share), share)
    out[run, arm] = mean + normal[run, 0] * spread


class _FromCounts(Acquisition):
    needs = IndependentPosterior
    outcome_range = UNIT

    @staticmethod
    def _score(
        program: Program, posterior: IndependentPosterior, rule: Callable[..., None], *rest: object
    ) -> Tensor:
        seen = posterior.plan_sample_means(program), posterior.plan_counts(program)
        return program.map(rule, posterior.num_arms, *seen, *rest)


class UCB1(_FromCounts):
    """sample mean +- max_outcome sqrt(c ln(t - lag) / count), for outcomes in [0, max_outcome].

    The logarithm is taken as 0 until it is positive. An unseen arm beats every seen one.
    """

    def __init__(self, c: float = 1.5, *, lag: int = 1, max_outcome: float = 1.0) -> None:
        self.c = as_scalar(c, "c", low=0)
        self.lag = as_count(lag, "lag", least=0)
        self.max_outcome = as_scale(max_outcome, "max_outcome")
        self.outcome_range = Range(0.0, self.max_outcome)

    def plan(self, program: Program, posterior: IndependentPosterior, now: Round) -> Tensor:
        budget = program.map(_log_round, 1, now.t, float(self.lag), self.c)
        return self._score(program, posterior, _ucb1, budget, now.sign, self.max_outcome)


class KLUCB(_FromCounts):
    """The furthest q with count kl(sample mean, q) <= ln t + 3 ln ln t, for outcomes in [0, 1].

    t is taken as 3 until it gets there. An unseen arm beats every seen one.
    """

    def plan(self, program: Program, posterior: IndependentPosterior, now: Round) -> Tensor:
        budget = program.map(_kl_budget, 1, now.t)
        return self._score(program, posterior, _kl_ucb, budget, now.sign)


class UCBV(_FromCounts):
    """w +- (sqrt(4 w (1 - w) u) + 6 u), with w the sample mean and u = ln t / count.

    An unseen arm beats every seen one.
    """

    def plan(self, program: Program, posterior: IndependentPosterior, now: Round) -> Tensor:
        budget = program.map(_log_round, 1, now.t, 0.0, 1.0)
        return self._score(program, posterior, _ucb_v, budget, now.sign)


class CascadeThompson(_FromCounts):
    """w + Z max(sqrt(w (1 - w) u), u), with w the sample mean, u = ln(t + 1) / (count + 1), and one
    standard normal Z for all the arms."""

    def plan(self, program: Program, posterior: IndependentPosterior, now: Round) -> Tensor:
        budget = program.map(_log_round, 1, now.t, -1.0, 1.0)
        normal = plan_normals(program, now.stream.plan_keys(program), 1)
        return self._score(program, posterior, _shared_normal, budget, normal)
