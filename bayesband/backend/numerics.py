"""Special functions for routines."""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.routine import routine

_LN_2 = math.log(2.0)
_BITS_OF_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_TINY = 1e-300
# Small enough to change nothing, and large enough that its products are not slow subnormals.
_HARMLESS = 1e-60


# A call to the C library stops a loop from being vectorised. These two are pure arithmetic, and
# make the KL-UCB loop several times faster.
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
def _kl_step(u: float, p: float, target: float) -> float:
    """Halley's step towards (1 - p) u - p ln q = target, where q = 1 - exp(-u)."""
    q = max(1.0 - vector_exp(-u), _HARMLESS)
    miss = (1.0 - p) * u - p * vector_log(q) - target
    lead = q - p
    return u - miss * q * lead / max(lead * lead - 0.5 * miss * p * (1.0 - q), _HARMLESS)


@routine
def kl_upper_bound(mean: float, divergence: float) -> float:
    """The largest q with kl(mean, q) <= divergence, for the Bernoulli divergence kl.

    Args:
        mean: In [0, 1].
        divergence: Positive.
    """
    # In u = -ln(1 - q) the divergence is convex and nearly straight, so from the lesser of two
    # upper bounds three steps always suffice. With no branches, many arms are solved at once.
    p = min(max(mean, _HARMLESS), 1.0 - 2.0**-53)
    target = divergence - p * vector_log(p) - (1.0 - p) * vector_log(1.0 - p)
    scaled = divergence * (1.0 - p)
    bernstein = p + scaled + math.sqrt(scaled * (scaled + 2.0 * p))
    u = min(target / (1.0 - p), -vector_log(max(1.0 - bernstein, _HARMLESS)))
    # Beyond u = 40, q is 1 to the last bit.
    u = min(_kl_step(min(u, 40.0), p, target), 40.0)
    u = min(_kl_step(u, p, target), 40.0)
    u = min(_kl_step(u, p, target), 40.0)
    return 1.0 - vector_exp(-u)


@routine
def _log_sigmoid(z: float) -> float:
    return min(z, 0.0) - math.log1p(math.exp(-abs(z)))


@routine
def _beta_fraction(a: float, b: float, x: float) -> float:
    """I_x(a, b) divided by x^a (1 - x)^b / B(a, b), from the continued fraction DLMF 8.17.22."""
    # The recurrence for the convergents, rescaled at each step so that the denominator is 1.
    old_top, old_bottom, top = 0.0, 1.0, 1.0
    for m in range(100_000):
        n = a + 2.0 * m
        odd = -(a + m) * (a + b + m) * x / (n * (n + 1.0))
        even = (m + 1.0) * (b - m - 1.0) * x / ((n + 1.0) * (n + 2.0))
        odd_top, odd_bottom = top + odd * old_top, 1.0 + odd * old_bottom
        scale = 1.0 / (odd_bottom + even)
        previous, top = top, (odd_top + even * top) * scale
        old_top, old_bottom = odd_top * scale, odd_bottom * scale
        if abs(top - previous) < 1e-13 * abs(top):
            break
    return top / a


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
        # The fraction converges quickly only on the near side of the mode.
        direct = x < (a + 1.0) / (a + b + 2.0)
        first, second, point = (a, b, x) if direct else (b, a, math.exp(log_x - z))
        log_cdf = log_density + math.log(_beta_fraction(first, second, point))
        if not direct:
            log_cdf = math.log(max(-math.expm1(log_cdf), _TINY))
        slope = math.exp(log_density - log_cdf)
        miss = log_q - log_cdf
        # Halley's correction, where it is mild.
        bend = 0.5 * miss * (a - (a + b) * x - slope) / slope
        z += miss / (slope * (1.0 + bend if abs(bend) < 0.5 else 1.0))
        if abs(miss) < 1e-4:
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
