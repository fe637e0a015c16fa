"""Special functions for routines."""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.routine import routine

_LN_2, _HALF_LN_2_PI = math.log(2.0), 0.5 * math.log(2.0 * math.pi)
_BITS_OF_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_TINY = 1e-300
FRACTION_TOLERANCE = 1e-13
# Small enough to change nothing, and large enough that its products are not slow subnormals.
_HARMLESS = 1e-60
_MOST_U = 40.0  # beyond which 1 - exp(-u) is 1 to the last bit


# A call to the C library stops a loop from being vectorised. The `vector_` functions are pure
# arithmetic, and make the KL-UCB loop several times faster.
@routine
def vector_log(x: float) -> float:
    """ln x for a positive, normal x, to about 1e-15."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    z2 = z * z
    low = (1.0 + z * (1 / 3)) + z2 * (1 / 5 + z * (1 / 7))
    high = (1 / 9 + z * (1 / 11)) + z2 * (1 / 13 + z * (1 / 15) + z2 * (1 / 17))
    return exponent * _LN_2 + 2.0 * s * (low + z2 * z2 * high)


@routine
def vector_exp(x: float) -> float:
    """exp x for |x| <= 700, to about 1e-16 (2 + |x|)."""
    exponent = np.int64(x * (1.0 / _LN_2) + 1024.5) - 1024
    r = x - exponent * _LN_2
    z = r * r
    # The (6, 6) Pade approximant is (even + odd) / (even - odd).
    even = 665280.0 + z * (75600.0 + z * (840.0 + z))
    odd = r * (332640.0 + z * (10080.0 + z * 42.0))
    return (1.0 + 2.0 * odd / (even - odd)) * np.int64((exponent + 1023) << 52).view(np.float64)


@routine
def kl_mean(mean: float) -> float:
    return min(max(mean, _HARMLESS), 1.0 - 2.0**-53)


@routine
def kl_target(p: float, divergence: float) -> float:
    return divergence - p * vector_log(p) - (1.0 - p) * vector_log(1.0 - p)


@routine
def kl_start(p: float, divergence: float, target: float) -> float:
    """The lesser of two upper bounds on u."""
    scaled = divergence * (1.0 - p)
    bernstein = p + scaled + math.sqrt(scaled * (scaled + 2.0 * p))
    return min(min(target / (1.0 - p), -vector_log(max(1.0 - bernstein, _HARMLESS))), _MOST_U)


@routine
def kl_step(u: float, p: float, target: float) -> float:
    """Halley's step towards (1 - p) u - p ln q = target, where q = 1 - exp(-u)."""
    q = max(1.0 - vector_exp(-u), _HARMLESS)
    miss = (1.0 - p) * u - p * vector_log(q) - target
    lead = q - p
    step = miss * q * lead / max(lead * lead - 0.5 * miss * p * (1.0 - q), _HARMLESS)
    return min(u - step, _MOST_U)


@routine
def kl_upper_bound(mean: float, divergence: float) -> float:
    """The largest q with kl(mean, q) <= divergence, for the Bernoulli divergence kl.

    Args:
        mean: In [0, 1].
        divergence: Positive.
    """
    # In u = -ln(1 - q) the divergence is convex and nearly straight, so three steps always suffice.
    # With no branches, many arms are solved at once.
    p = kl_mean(mean)
    target = kl_target(p, divergence)
    u = kl_step(kl_step(kl_step(kl_start(p, divergence, target), p, target), p, target), p, target)
    return 1.0 - vector_exp(-u)


@routine
def _log_sigmoid(z: float) -> float:
    return min(z, 0.0) - math.log1p(math.exp(-abs(z)))


@routine
def vector_lgamma(x: float) -> float:
    """ln Gamma(x) for 1e-30 < x < 1e30, by Stirling's series at x + 8, to 1e-12 + 1e-15 x ln x."""
    y, u = x + 8.0, x * (x + 7.0)
    z = 1.0 / (y * y)
    series = (1 / 12 - z * (1 / 360 - z * (1 / 1260 - z * (1 / 1680 - z * (1 / 1188))))) * z * y
    skipped = u * (u + 6.0) * (u + 10.0) * (u + 12.0)  # x (x + 1) ... (x + 7)
    return (y - 0.5) * vector_log(y) - y + _HALF_LN_2_PI + series - vector_log(skipped)


@routine
def beta_fraction_step(
    a: float, b: float, x: float, m: int, state: tuple[float, float, float], tolerance: float
) -> tuple[tuple[float, float, float], bool]:
    """Two more terms of the continued fraction DLMF 8.17.22, and whether it has converged.

    The state starts as (0, 1, 1). Its last entry tends to a B(a, b) I_x(a, b) / (x^a (1 - x)^b).
    """
    # The recurrence for the convergents, rescaled at each step so that the denominator is 1.
    (old_top, old_bottom, top), n = state, a + 2.0 * m
    shared = x / (n * (n + 1.0) * (n + 2.0))
    odd = -(a + m) * (a + b + m) * (n + 2.0) * shared
    even = (m + 1.0) * (b - m - 1.0) * n * shared
    odd_top, odd_bottom = top + odd * old_top, 1.0 + odd * old_bottom
    scale = 1.0 / (odd_bottom + even)
    new = (odd_top + even * top) * scale
    return (odd_top * scale, odd_bottom * scale, new), abs(new - top) < tolerance * abs(new)


@routine
def _beta_fraction(a: float, b: float, x: float) -> float:
    """I_x(a, b) divided by x^a (1 - x)^b / B(a, b)."""
    state = 0.0, 1.0, 1.0
    for m in range(100_000):
        state, has_converged = beta_fraction_step(a, b, x, m, state, FRACTION_TOLERANCE)
        if has_converged:
            break
    return state[2] / a


@routine
def is_below_mode(a: float, b: float, x: float) -> bool:
    """The fraction converges quickly only here. Beyond, that of the other tail does."""
    return x * (a + b + 2.0) < a + 1.0


@routine
def beta_logit_step(a: float, b: float, x: float, slope: float, miss: float) -> tuple[float, bool]:
    """Newton's step in the logit of x, where ln I_x(a, b) has this `slope` and is `miss` too low,
    and whether it is the last."""
    step, decay = miss / slope, a - (a + b) * x - slope
    # A correction from the next two derivatives, where it is mild, makes it of the fourth order.
    bend = 0.5 * step * decay
    twist = step * step * (decay * (0.5 * decay + slope) + (a + b) * x * (1.0 - x)) * (1 / 6)
    is_mild = abs(bend) + abs(twist) < 0.5
    return step / (1.0 + bend - twist if is_mild else 1.0), abs(miss) < 5e-4


@routine
def beta_quantile_logit(a: float, b: float, q: float) -> float:
    """ln(x / (1 - x)) at the q-quantile x of Beta(a, b), for 0 < q < 1.

    As a function of the logit the distribution function is log-concave for all a and b, so
    Newton's method on its logarithm converges from any start.
    """
    sign = 1.0
    if q > 0.5:
        a, b, q, sign = b, a, 1.0 - q, -1.0
    log_q = math.log(q)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    normal_quantile = -math.sqrt(max(-1.6 * (log_q + math.log(4.0 - 4.0 * q)), 0.0))
    z = math.log(a / b) + normal_quantile * math.sqrt(1.0 / a + 1.0 / b)
    for _ in range(100):
        log_x = _log_sigmoid(z)
        log_density = a * log_x + b * (log_x - z) - log_beta
        x = math.exp(log_x)
        direct = is_below_mode(a, b, x)
        first, second, point = (a, b, x) if direct else (b, a, math.exp(log_x - z))
        log_cdf = log_density + math.log(_beta_fraction(first, second, point))
        if not direct:
            log_cdf = math.log(max(-math.expm1(log_cdf), _TINY))
        step, is_last = beta_logit_step(a, b, x, math.exp(log_density - log_cdf), log_q - log_cdf)
        z += step
        if is_last:
            break
    return sign * z


@routine
def beta_quantile(a: float, b: float, q: float) -> float:
    """The q-quantile of Beta(a, b).

    Args:
        a, b: From 1e-8 to 1e10.
        q: Strictly between 0 and 1.
    """
    return math.exp(_log_sigmoid(beta_quantile_logit(a, b, q)))


@routine
def student_quantile(degrees: float, q: float) -> float:
    """The q-quantile of Student's t, through degrees / (degrees + t^2) ~ Beta(degrees/2, 1/2).

    Args:
        degrees: Of freedom; positive.
        q: Strictly between 0 and 1.
    """
    if q == 0.5:
        return 0.0
    logit = beta_quantile_logit(0.5 * degrees, 0.5, 2.0 * min(q, 1.0 - q))
    return math.copysign(math.sqrt(degrees) * math.exp(-0.5 * logit), q - 0.5)
