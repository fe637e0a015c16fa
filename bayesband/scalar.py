"""Random draws and special functions for the compiled functions of an `Index` or a `Conjugate`.

`rng` is what a `Conjugate` family's `sample` is given. Each draw advances it.
"""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.numerics import (
    beta_quantile,
    beta_quantile_logit,
    kl_upper_bound,
    student_quantile,
)
from bayesband.backend.random import FAILED, Rng, next_beta, next_gamma, next_normal, next_uniform
from bayesband.backend.routine import Bits, routine

__all__ = [
    "beta",
    "beta_quantile",
    "gamma",
    "gamma_quantile",
    "kl_upper_bound",
    "normal",
    "student_quantile",
    "uniform",
]


@routine
def _state(rng: Rng) -> Bits:
    states, arm, _ = rng
    return np.uint64(states[arm])


@routine
def _is_hasty(rng: Rng) -> bool:
    return rng[2]


@routine
def _advance(rng: Rng, draw: tuple[float, Bits]) -> float:
    (states, arm, hasty), (value, state) = rng, draw
    has_failed = hasty and (math.isnan(value) | (states[arm] == FAILED))
    states[arm] = FAILED if has_failed else np.int64(state)
    # The caller will be run again. Until then it gets a number that any of these could have drawn.
    return 0.5 if has_failed else value


@routine
def uniform(rng: Rng) -> float:
    """A draw from (0, 1), ends excluded.

    Args:
        rng: The random state.
    """
    return _advance(rng, next_uniform(_state(rng)))


@routine
def normal(rng: Rng) -> float:
    """A standard normal draw.

    Args:
        rng: The random state.
    """
    return _advance(rng, next_normal(_state(rng), _is_hasty(rng)))


@routine
def gamma(rng: Rng, shape: float) -> float:
    """A draw from the Gamma distribution with the rate 1.

    Args:
        rng: The random state.
        shape: Positive, or else the draw is NaN.
    """
    if not 0.0 < shape < math.inf:
        return math.nan
    raised = shape if shape >= 1.0 else shape + 1.0
    draw = _advance(rng, next_gamma(raised, _state(rng), _is_hasty(rng)))
    if shape >= 1.0:
        return draw
    if _is_hasty(rng):  # a power is not vectorised
        return _advance(rng, (math.nan, _state(rng)))
    return draw * uniform(rng) ** (1.0 / shape)


@routine
def beta(rng: Rng, a: float, b: float) -> float:
    """A draw from Beta(a, b).

    Args:
        rng: The random state.
        a, b: Positive, or else the draw is NaN.
    """
    if not (a > 0.0 and b > 0.0 and a + b < math.inf):
        return math.nan
    return _advance(rng, next_beta(a, b, _state(rng), _is_hasty(rng)))


@routine
def gamma_quantile(shape: float, q: float) -> float:
    """The q-quantile of the Gamma distribution with the rate 1, to 0.001 standard deviations.

    Args:
        shape: Positive.
        q: Strictly between 0 and 1.
    """
    if shape > 1e3:  # the cube root is normal (Wilson and Hilferty)
        return (
            shape
            * (1.0 - 1.0 / (9.0 * shape) + student_quantile(1e6, q) / (3.0 * math.sqrt(shape))) ** 3
        )
    # The odds of Beta(shape, b) are the ratio of two Gamma draws, and the second tends to b.
    # A larger b would lose more digits to rounding than it gains.
    b = 1e4 * (shape + 100.0)
    return b * math.exp(beta_quantile_logit(shape, b, q))
