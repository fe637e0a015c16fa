"""Bounds for ranked lists under click models."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from bayesband.experiments.bounds.terms import (
    PI_TERM,
    as_bound,
    as_horizons,
    kl,
    log_of,
    worse_arms,
)
from bayesband.validation.arrays import ArrayLike, as_finite, as_scalar, as_scale, broadcast


def cascade_ucb1(rounds: ArrayLike, attraction: ArrayLike, k: int) -> Tensor:
    """CascadeUCB1's regret bound (Kveton, Szepesvári, Wen and Ashkan 2015).

    12 ln(n) sum(1 / gap) + L pi^2 / 3, over the items less attractive than the K-th, with their
    gaps to it.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        attraction: [L], each item's probability of a click.
        k: K, the length of a list.

    Examples:
        >>> bb.bounds.cascade_ucb1([1e3, 1e5], [0.2, 0.2, 0.1, 0.1], k=2).round().tolist()
        [1671.0, 2776.0]
    """
    ranked = _ranked(attraction, k)
    gaps = _below(ranked, k)[1]
    return as_bound(12 * (1 / gaps).sum() * log_of(rounds) + PI_TERM * len(ranked))


def cascade_kl_ucb(rounds: ArrayLike, attraction: ArrayLike, k: int) -> Tensor:
    """CascadeKL-UCB's regret bound, for large n (Kveton, Szepesvári, Wen and Ashkan 2015).

    (ln n + 3 ln ln n) sum(gap (1 + ln(1 / gap)) / kl(w, w_K)) + 7 K ln ln n, over the attractions w
    below the K-th, w_K. These are the terms that grow with n, as epsilon tends to 0. The paper's
    constant term has no numeric value.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        attraction: [L], each item's probability of a click.
        k: K, the length of a list.
    """
    return as_bound(_cascade_kl(rounds, _ranked(attraction, k), k))


def dcm_kl_ucb(rounds: ArrayLike, attraction: ArrayLike, k: int, stop: ArrayLike) -> Tensor:
    """dcmKL-UCB's regret bound, for large n (Katariya et al. 2016).

    sum((v_i - v_(i+1)) R_i) / (1 - max(attraction))^(K - 1), where v is `stop` in falling order and
    then 0, and R_i is `cascade_kl_ucb` for lists of i items.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        attraction: [L], each item's probability of a click.
        k: K, the length of a list.
        stop: The probability of stopping after a click at each position, [k] or one number.
    """
    ranked = _ranked(attraction, k)
    stop = broadcast(as_finite(stop, "stop", 0, 1), (k,), "stop")
    drops = np.diff(np.sort(stop), prepend=0)[::-1]
    total = sum(drop * _cascade_kl(rounds, ranked, i + 1) for i, drop in enumerate(drops))
    return as_bound(total) / (1 - ranked[0]) ** (k - 1)


def ranking_lower(
    rounds: ArrayLike,
    num_items: int,
    k: int,
    gap: float,
    attraction: float = 0.2,
    stop: float = 1.0,
) -> Tensor:
    """The asymptotic lower bound on regret for `problems.two_level_ranking`.

    (L - K) stop gap (1 - p)^(K - 1) ln(n) / kl(p - gap, p) (Kveton, Szepesvári, Wen and Ashkan
    2015; Katariya et al. 2016).

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_items: L, the number of items.
        k: K, the length of a list.
        gap: How much less attractive the worse items are.
        attraction: p, the K better items' probability of a click.
        stop: The probability of stopping after a click, at every position.
    """
    p = as_scalar(attraction, "attraction", 0, 1)
    gap = as_scalar(as_scale(gap, "gap"), "gap", 0, p)
    loss = worse_arms(num_items, k) * as_scalar(stop, "stop", 0, 1) * gap * (1 - p) ** (k - 1)
    return as_bound(loss / kl(p - gap, p) * log_of(rounds))


def _ranked(attraction: ArrayLike, k: int) -> np.ndarray:
    attraction = as_finite(attraction, "attraction", 0, 1)
    if attraction.ndim != 1:
        raise ValueError(f"attraction must be [L], but has shape {attraction.shape}")
    worse_arms(len(attraction), k)
    return np.sort(attraction)[::-1]


def _below(ranked: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The attractions below the k-th, and their gaps to it. Showing an equal item costs nothing."""
    worse = ranked[ranked < ranked[k - 1]]
    return worse, ranked[k - 1] - worse


def _cascade_kl(rounds: ArrayLike, ranked: np.ndarray, k: int) -> np.ndarray:
    worse, gaps = _below(ranked, k)
    log_n = np.log(as_horizons(rounds).clip(min=3))
    factor = (gaps * (1 - np.log(gaps)) / kl(worse, ranked[k - 1])).sum()
    return factor * (log_n + 3 * np.log(log_n)) + 7 * k * np.log(log_n)
