"""Confidence bounds from counts and sample means, for bounded outcomes. They ignore the prior.

An unseen arm starts beyond the range of outcomes, and not at infinity, so that the other arms of
an action still count.
"""

from __future__ import annotations

import math

from bayesband.acquisition.index import Index
from bayesband.backend.numerics import kl_upper_bound
from bayesband.backend.routine import routine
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
def kl_ucb(sample_mean: float, count: float, t: float, sign: float) -> float:
    log_t = math.log(max(t, 3.0))
    budget = log_t + 3.0 * math.log(log_t)
    # The lower bound is the upper bound of the mirrored outcome, 1 - y.
    mirror = 0.5 - 0.5 * sign
    bound = kl_upper_bound(mirror + sign * sample_mean, budget / max(count, 1e-9))
    return mirror + sign * (bound if count > 0.0 else 2.0)


class KLUCB(Index):
    """The furthest q with count kl(sample mean, q) <= ln t + 3 ln ln t, for outcomes in [0, 1].

    This is the index of CascadeKL-UCB (Kveton et al. 2015). t is taken as 3 until it gets there.
    An unseen arm beats every seen one.

    Example:
        >>> posterior = bb.BetaBernoulli(2)
        >>> posterior.update([0, 0, 1, 1], [0, 0, 0, 1])
        >>> [round(score, 2) for score in bb.KLUCB()(posterior, t=3).tolist()]
        [0.5, 0.93]
    """

    outcome_range = UNIT

    def __init__(self) -> None:
        super().__init__(kl_ucb)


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
