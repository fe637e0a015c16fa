"""The same quantile of many Beta distributions, by the method of `beta_quantile_logit`.

Here each step is a loop over a block of arms, with no branch and no library call, so that it runs
on vector units. Arms that it does not settle are left to the scalar function.
"""

from __future__ import annotations

import math

from torch import Tensor

from bayesband.backend.numerics import (
    FRACTION_TOLERANCE,
    beta_fraction_step,
    beta_logit_step,
    beta_quantile,
    is_below_mode,
    vector_exp,
    vector_lgamma,
    vector_log,
)
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine

_MOST_ARMS_PER_LANE = {"cpu": 128, "cuda": 1}
_VECTOR = 16  # a shorter loop is not vectorised
# Within these, plain arithmetic neither underflows nor loses digits that matter.
_LEAST_SHAPE, _MOST_SHAPE, _LEAST_TAIL, _MOST_EXPONENT = 0.1, 1e5, 1e-20, 600.0
_MOST_STEPS, _MOST_TERMS = 6, 400
_ROUGH_TOLERANCE = 1e-4
# Shapes above this need many terms. Such arms are put first, so that the others can stop early.
_LONG_FRACTION = 20.0
# The rows of a lane's scratch. The last three are the state of the continued fraction.
_ROWS = 11
_ARM, _A, _B, _LOG_BETA, _LOGIT, _X, _REST, _OPEN, _OLD_TOP, _OLD_BOTTOM, _TOP = range(_ROWS)


@routine
def _normal_deviate(tail: float) -> float:
    """About the z that a standard normal exceeds with the probability `tail` <= 1/2."""
    z = math.sqrt(max(-1.6 * math.log(4.0 * tail * (1.0 - tail)), 0.0))
    above = 0.5 * math.erfc(z / math.sqrt(2.0))
    return z + math.log(above / tail) * above * math.sqrt(2.0 * math.pi) * math.exp(0.5 * z * z)


@routine
def _start(own: Array, z: float) -> None:
    """As in Abramowitz and Stegun 26.5.22, with half its last term, which suits shapes near 1."""
    excess = (z * z - 3.0) / 6.0
    for i in range(own.shape[1]):
        a, b = own[_A, i], own[_B, i]
        r, s = 1.0 / max(2.0 * a - 1.0, 1.0), 1.0 / max(2.0 * b - 1.0, 1.0)
        g = 0.5 * (r + s)
        w = z * math.sqrt(g + excess * g * g) - (s - r) * (excess + 5 / 6 - g / 3)
        own[_LOGIT, i] = vector_log(a / b) - 2.0 * w
        own[_LOG_BETA, i] = vector_lgamma(a) + vector_lgamma(b) - vector_lgamma(a + b)


@routine
def _locate(own: Array) -> None:
    """Set x and 1 - x from the logit, and start the fraction."""
    for i in range(own.shape[1]):
        odds = vector_exp(min(max(own[_LOGIT, i], -_MOST_EXPONENT), _MOST_EXPONENT))
        own[_REST, i] = rest = 1.0 / (1.0 + odds)
        own[_X, i] = odds * rest
        own[_OLD_TOP, i], own[_OLD_BOTTOM, i], own[_TOP, i] = 0.0, 1.0, 1.0


@routine
def _add_terms(own: Array, m: int, end: int, tolerance: float) -> int:
    """To the arms before `end`. Returns where the open ones that need more terms end."""
    needed = 0
    for i in range(end):
        a, b, x, rest = own[_A, i], own[_B, i], own[_X, i], own[_REST, i]
        a, b, x = (a, b, x) if is_below_mode(a, b, x) else (b, a, rest)
        state = own[_OLD_TOP, i], own[_OLD_BOTTOM, i], own[_TOP, i]
        state, _ = beta_fraction_step(a, b, x, m, state, tolerance)
        state, has_converged = beta_fraction_step(a, b, x, m + 1, state, tolerance)
        own[_OLD_TOP, i], own[_OLD_BOTTOM, i], own[_TOP, i] = state
        needed = max(needed, i + 1 if (own[_OPEN, i] > 0.0) & (not has_converged) else 0)
    return min(-(-needed // _VECTOR) * _VECTOR, end)


@routine
def _step(own: Array, tail: float, is_rough: bool) -> int:
    """Move the open arms' logits, and return how many stay open. A rough step closes none."""
    unsettled = 0
    for i in range(own.shape[1]):
        a, b, x, logit, is_open = own[_A, i], own[_B, i], own[_X, i], own[_LOGIT, i], own[_OPEN, i]
        log_density = a * vector_log(x) + b * vector_log(own[_REST, i]) - own[_LOG_BETA, i]
        density, direct = vector_exp(max(log_density, -_MOST_EXPONENT)), is_below_mode(a, b, x)
        near = density * own[_TOP, i] / (a if direct else b)
        cdf = near if direct else 1.0 - near
        step, is_last = beta_logit_step(a, b, x, density / cdf, vector_log(tail / cdf))
        own[_LOGIT, i] = logit + step if is_open > 0.0 else logit
        own[_OPEN, i] = is_open = 0.0 if is_last & (not is_rough) else is_open
        unsettled += is_open > 0.0
    return unsettled


@routine
def _is_ordinary(a: float, b: float) -> bool:
    return (min(a, b) >= _LEAST_SHAPE) & (max(a, b) <= _MOST_SHAPE)


@routine
def _quantiles(
    run: int, lane: int, shapes: tuple[Array, Array], levels: Array, scratch: Array, out: Array
) -> None:
    own, q, first = scratch[run, lane], levels[run], lane * scratch.shape[3]
    a, b, results = shapes[0][run, first:], shapes[1][run, first:], out[run, first:]
    size, tail = min(own.shape[1], len(results)), max(min(q, 1.0 - q), _LEAST_TAIL)
    # An upper quantile of x is a lower one of 1 - x.
    lower, upper, answer = (a, b, _X) if q <= 0.5 else (b, a, _REST)
    front, back = 0, size - 1
    for arm in range(size):
        is_long = min(a[arm], b[arm]) > _LONG_FRACTION
        i, front, back = (front, front + 1, back) if is_long else (back, front, back - 1)
        fits = _is_ordinary(a[arm], b[arm])
        own[_A, i], own[_B, i] = (lower[arm], upper[arm]) if fits else (1.0, 1.0)
        own[_ARM, i], own[_OPEN, i] = arm, fits
    _start(own, _normal_deviate(tail))
    _locate(own)
    for step in range(_MOST_STEPS):
        m, end, tolerance = 0, own.shape[1], FRACTION_TOLERANCE if step else _ROUGH_TOLERANCE
        while end and m < _MOST_TERMS:
            m, end = m + 2, _add_terms(own, m, end, tolerance)
        unsettled = _step(own, tail, step == 0)
        _locate(own)
        if not unsettled:
            break
    for i in range(size):
        arm = int(own[_ARM, i])
        is_settled = own[_OPEN, i] == 0.0 and _is_ordinary(a[arm], b[arm]) and tail > _LEAST_TAIL
        results[arm] = own[answer, i] if is_settled else beta_quantile(a[arm], b[arm], q)


def plan_beta_quantiles(program: Program, a: Tensor, b: Tensor, levels: Tensor) -> Tensor:
    """The quantiles [runs, L] of Beta(`a`, `b`), both [runs, L], at `levels` [runs]."""
    size = a.shape[1]
    block = min(_MOST_ARMS_PER_LANE[program.device.type], -(-size // _VECTOR) * _VECTOR)
    lanes, out = -(-size // block), program.buffer(size)
    scratch = program.buffer(lanes, _ROWS, block, fill=1.0)
    scratch[:, :, _OPEN] = 0.0  # for the places beyond the last arm
    program.launch(_quantiles, (a, b), levels, scratch, out, lanes=lanes, items_per_lane=block)
    return out
