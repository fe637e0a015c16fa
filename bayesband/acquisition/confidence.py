"""Confidence bounds from counts and sample means, for bounded outcomes. They ignore the prior.

An unseen arm starts beyond the range of outcomes, and not at infinity, so that the other arms of
an action still count.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.acquisition.index import Index
from bayesband.acquisition.whole_actions import plan_best_of_independent
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.numerics import (
    kl_mean,
    kl_start,
    kl_step,
    kl_target,
    kl_upper_bound,
    vector_exp,
)
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle
from bayesband.validation.arrays import UNIT, Range, as_count, as_scalar, as_scale


@routine
def ucb1(
    sample_mean: float,
    count: float,
    t: float,
    sign: float,
    c: float,
    lag: float,
    max_outcome: float,
) -> float:
    radius = math.sqrt(c * math.log(max(t - lag, 1.0)) / (count if count > 0.0 else 1.0))
    centre = sample_mean if count > 0.0 else max_outcome * (0.5 + 1.5 * sign)
    return centre + sign * (max_outcome * radius)


class UCB1(Index):
    """sample mean +- max_outcome sqrt(c ln(t - lag) / count), as in CombUCB1 (Kveton et al. 2015).

    The logarithm is taken as 0 until it is positive. An unseen arm beats every seen one.

    Args:
        c: The exploration constant.
        lag: What is subtracted from the round.
        max_outcome: Outcomes are from 0 to this.
    """

    max_outcome: float

    def __init__(self, c: float = 1.5, *, lag: int = 1, max_outcome: float = 1.0) -> None:
        c, lag = as_scalar(c, "c", low=0), as_count(lag, "lag", least=0)
        super().__init__(
            ucb1, c=c, lag=lag, max_outcome=(top := as_scale(max_outcome, "max_outcome"))
        )
        self.outcome_range = Range(0.0, top)


@routine
def _mirrored(sample_mean: float, sign: float) -> float:
    """The lower bound is the upper bound of the mirrored outcome, 1 - y."""
    return kl_mean(0.5 - 0.5 * sign + sign * sample_mean)


@routine
def _divergence(count: float, t: float) -> float:
    log_t = math.log(max(t, 3.0))
    return (log_t + 3.0 * math.log(log_t)) / max(count, 1e-9)


@routine
def _kl_score(bound: float, count: float, sign: float) -> float:
    return 0.5 - 0.5 * sign + sign * (bound if count > 0.0 else 2.0)


@routine
def _kl_finish(u: float, count: float, sign: float) -> float:
    return _kl_score(1.0 - vector_exp(-u), count, sign)


@routine
def kl_ucb(sample_mean: float, count: float, t: float, sign: float) -> float:
    bound = kl_upper_bound(_mirrored(sample_mean, sign), _divergence(count, t))
    return _kl_score(bound, count, sign)


class KLUCB(Index):
    """The furthest q with count kl(sample mean, q) <= ln t + 3 ln ln t, for outcomes in [0, 1].

    This is the index of CascadeKL-UCB (Kveton et al. 2015). t is taken as 3 until it gets there.
    An unseen arm beats every seen one.

    Examples:
        >>> posterior = bb.BetaBernoulli(2)
        >>> posterior.update([0, 0, 1, 1], [0, 0, 0, 1])
        >>> [round(score, 2) for score in bb.KLUCB()(posterior, t=3).tolist()]
        [0.5, 0.93]
    """

    outcome_range = UNIT

    def __init__(self) -> None:
        super().__init__(kl_ucb)

    def plan(self, program: Program, posterior: Any, now: Round) -> Tensor:
        if program.device.type != "cpu":
            return super().plan(program, posterior, now)
        # The same in short loops, since a CPU cannot overlap the turns of one long one.
        known: dict[str, Any] = {"t": now.t, "sign": now.sign}
        known["sample_mean"] = posterior.plan_sample_means(program)
        known["count"] = posterior.plan_counts(program)
        stages: list[Any] = [("p", _mirrored), ("divergence", _divergence), ("target", kl_target)]
        for name, stage in stages + [("u", kl_start)] + [("u", kl_step)] * 3:
            known[name] = plan_elementwise(program, posterior.num_arms, stage, known)
        return plan_elementwise(program, posterior.num_arms, _kl_finish, known)


@routine
def ucb_v(sample_mean: float, count: float, t: float, sign: float) -> float:
    u = math.log(max(t, 1.0)) / (count if count > 0.0 else 1.0)
    variance = sample_mean * (1.0 - sample_mean) if count > 0.0 else 0.25
    radius = math.sqrt(4.0 * max(variance, 0.0) * u) + 6.0 * u
    return (sample_mean if count > 0.0 else 0.5 + 1.5 * sign) + sign * radius


class UCBV(Index):
    """w +- (sqrt(4 w (1 - w) u) + 6 u), with w the sample mean and u = ln t / count.

    This is the Bernstein bound of CascadeUCB-V (Vial et al. 2022), for outcomes in [0, 1]. An
    unseen arm beats every seen one.
    """

    outcome_range = UNIT

    def __init__(self) -> None:
        super().__init__(ucb_v)


@routine
def cascade_thompson(sample_mean: float, count: float, t: float, shared_normal: float) -> float:
    u = math.log(t + 1.0) / (count + 1.0)
    spread = math.sqrt(max(sample_mean * (1.0 - sample_mean), 0.0) * u)
    return sample_mean + shared_normal * max(spread, u)


class CascadeThompson(Index):
    """w + Z max(sqrt(w (1 - w) u), u), with w the sample mean and u = ln(t + 1) / (count + 1).

    Z is one standard normal draw for all the arms, as in TS-Cascade (Cheung et al. 2019). Outcomes
    are in [0, 1].
    """

    outcome_range = UNIT

    def __init__(self) -> None:
        super().__init__(cascade_thompson)


@routine
def _escb_budget(t: float, log_log: float, max_outcome: float) -> float:
    log_t = math.log(max(t, 2.0))
    return 0.5 * max_outcome**2 * (log_t + log_log * math.log(max(log_t, 1.0)))


@routine
def _escb_terms(
    run: int, arm: int, given: tuple[Array, ...], keys: Array, means: Array, variances: Array
) -> None:
    sample_means, counts, weights, budget = given
    means[run, arm] = weights[arm] * sample_means[run, arm]
    # The last factor breaks ties. An unseen arm outweighs all the seen ones of any action.
    variance = budget[run, 0] * weights[arm] ** 2 / max(counts[run, arm], 1e-12)
    variances[run, arm] = variance * (1.0 + 1e-10 * next_uniform(lane_state(keys, run, arm))[0])


class ESCB(Acquisition):
    """One bonus for the whole action, as in ESCB-2 (Combes, Talebi, Proutiere and Lelarge 2015).

    It plays the action with the best sum(w) +- max_outcome sqrt(f / 2 sum(1 / N)), for its arms'
    sample means w and counts N, where f = ln t + log_log ln ln t. Outcomes must be independent.

    `Enumerated` actions are all tried. Any other oracle is called a few times, on w +- s / N for a
    slope s that is searched for. Under `TopK` single arms are then swapped while that helps, which
    nearly always finds the best. Otherwise six arms a round, in turn, are each forced in.

    Args:
        log_log: The theorem has 4 K; the default is the practical choice.
        max_outcome: Outcomes are from 0 to this.
    """

    requires = frozenset({"sample_means"})

    def __init__(self, log_log: float = 0.0, *, max_outcome: float = 1.0) -> None:
        self.log_log = as_scalar(log_log, "log_log", low=0)
        self.max_outcome = as_scale(max_outcome, "max_outcome")
        self.outcome_range = Range(0.0, self.max_outcome)

    def check_oracle(self, oracle: Oracle) -> None:
        if oracle.fractional or oracle.chooses_nodes:
            raise ValueError(
                f"ESCB needs actions that are sets of arms, unlike those of {oracle!r}"
            )

    def plan_action(
        self, program: Program, posterior: Any, oracle: Oracle, now: Round, available: Tensor
    ) -> Tensor:
        size, keys = posterior.num_arms, now.stream.plan_keys(program)
        settings: Any = {"t": now.t, "log_log": self.log_log, "max_outcome": self.max_outcome}
        budget = plan_elementwise(program, 1, _escb_budget, settings)
        weights = program.constant(np.ones(size) if now.weights is None else now.weights)
        given = (
            posterior.plan_sample_means(program),
            posterior.plan_counts(program),
            weights,
            budget,
        )
        means = program.buffer(size)
        variances = program.map(_escb_terms, size, given, keys, means)
        return plan_best_of_independent(program, (means, variances), oracle, now.t, available)


@routine
def boosted_gaussian(
    sample_mean: float, count: float, t: float, normal: float, k: float, std: float, slack: float
) -> float:
    log_t = math.log(max(t, math.e))
    constant = 0.5 * k * math.log(1.0 + math.e / slack) if slack > 0.0 else 0.0
    boost = 2.0 * (1.0 + slack) * (log_t + (k + 2.0) * math.log(log_t) + constant) / log_t
    draw = sample_mean + normal * std * math.sqrt(boost / (count if count > 0.0 else 1.0))
    return draw if count > 0.0 else math.inf


class BoostedGaussian(Index):
    """Independent draws from N(sample mean, g std^2 / count), as in BG-CTS (Zhang and Combes 2024).

        g = 2 (1 + slack) (ln t + (k + 2) ln ln t + k / 2 ln(1 + e / slack)) / ln t

    t is taken as e until it gets there. An unseen arm beats every seen one.

    Args:
        k: The most arms that an action has.
        std: The sub-Gaussian scale of an outcome, which is 1/2 for any in [0, 1].
        slack: The paper's lambda. With 0, as in its experiments, the last term is left out.
    """

    def __init__(self, k: int, std: float = 0.5, slack: float = 0.0) -> None:
        k, std, slack = as_count(k, "k"), as_scale(std, "std"), as_scalar(slack, "slack", low=0)
        super().__init__(boosted_gaussian, k=k, std=std, slack=slack)
