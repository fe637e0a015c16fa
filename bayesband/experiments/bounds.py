"""The papers' bounds on cumulative regret. `Results.plot(bounds=...)` draws them.

Each takes `rounds`, a number or an array, and gives a tensor of that shape. L is `num_arms`, K is
`k`, and a gap is what an action is worth below the best.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.policies.adversarial import AdversarialPath
from bayesband.validation.arrays import (
    ArrayLike,
    as_count,
    as_finite,
    as_positive,
    as_scalar,
    as_scale,
    broadcast,
)

_PI_TERM = math.pi**2 / 3


def cascade_ucb1(rounds: ArrayLike, attraction: ArrayLike, k: int) -> Tensor:
    """Kveton et al. (2015)."""
    ranked = _ranked(attraction, k)
    gaps = _below(ranked, k)[1]
    return _tensor(12 * (1 / gaps).sum() * _log(rounds) + _PI_TERM * len(ranked))


def cascade_kl_ucb(rounds: ArrayLike, attraction: ArrayLike, k: int) -> Tensor:
    """Kveton et al. (2015): the terms that grow with n, as epsilon tends to 0.

    The paper's constant term has no numeric value, so this is a bound only for large n.
    """
    return _tensor(_cascade_kl(rounds, _ranked(attraction, k), k))


def dcm_kl_ucb(rounds: ArrayLike, attraction: ArrayLike, k: int, stop: ArrayLike) -> Tensor:
    """Katariya et al. (2016), with the same terms as `cascade_kl_ucb`."""
    ranked = _ranked(attraction, k)
    stop = broadcast(as_finite(stop, "stop", 0, 1), (k,), "stop")
    drops = np.diff(np.sort(stop), prepend=0)[::-1]
    total = sum(drop * _cascade_kl(rounds, ranked, i + 1) for i, drop in enumerate(drops))
    return _tensor(total) / (1 - ranked[0]) ** (k - 1)


def comb_ucb1(rounds: ArrayLike, num_arms: int, k: int, gaps: ArrayLike | None = None) -> Tensor:
    """Kveton, Wen, Ashkan and Szepesvari (2015).

    `gaps` holds, for each arm outside the best action, the least gap of an action that has it.
    Without them this is the gap-free bound.
    """
    size, log_n = as_count(num_arms, "num_arms") * as_count(k, "k"), _log(rounds)
    start = (_PI_TERM + 1) * size
    if gaps is None:
        return _tensor(47 * np.sqrt(size * _rounds(rounds) * log_n) + start)
    factor = min(534 * k, 96 * k ** (4 / 3))
    return _tensor(factor * (1 / as_positive(gaps, "gaps")).sum() * log_n + start)


def llr(
    rounds: ArrayLike,
    num_arms: int,
    k: int,
    least_gap: float,
    most_gap: float,
    most_amount: float = 1.0,
) -> Tensor:
    """Gai, Krishnamachari and Jain (2012). `most_amount` is the largest entry of any action."""
    size, k = as_count(num_arms, "num_arms"), as_count(k, "k")
    ratio = as_scale(most_amount, "most_amount") * k / as_scale(least_gap, "least_gap")
    pulls = 4 * ratio**2 * (k + 1) * size * _log(rounds) + size + _PI_TERM * k * size
    return _tensor(pulls * as_scale(most_gap, "most_gap"))


def cucb(
    rounds: ArrayLike, num_arms: int, smoothness: float, least_gap: float, most_gap: float
) -> Tensor:
    """Chen, Wang and Yuan (2013), where moving every mean by x moves an action's value by at most
    `smoothness` times x; for a sum of K arms, that is K."""
    ratio = as_scale(smoothness, "smoothness") / as_scale(least_gap, "least_gap")
    pulls = as_count(num_arms, "num_arms") * (6 * ratio**2 * _log(rounds) + _PI_TERM + 1)
    return _tensor(pulls * as_scale(most_gap, "most_gap"))


def comb_lin_ucb(
    rounds: ArrayLike,
    k: int,
    dimensions: int,
    c: float,
    prior_std: float = 1.0,
    noise_std: float = 1.0,
    delta: float | None = None,
) -> Tensor:
    """Wen, Kveton and Ashkan (2015), for a `c` that meets their condition at `delta`, which is
    1 / (n K) by default. Features must have norms of at most 1."""
    n, k, d = _rounds(rounds), as_count(k, "k"), as_count(dimensions, "dimensions")
    ratio = (as_scale(prior_std, "prior_std") / as_scale(noise_std, "noise_std")) ** 2
    root = np.sqrt(d * n * np.log1p(n * k * ratio / d) / math.log1p(ratio))
    failure = 1.0 if delta is None else n * k * _delta(delta)
    return _tensor(2 * as_scale(c, "c") * k * prior_std * root + failure)


def comb_lin_ts(
    rounds: ArrayLike,
    num_arms: int,
    k: int,
    dimensions: int,
    prior_std: float = 1.0,
    noise_std: float = 1.0,
) -> Tensor:
    """Wen, Kveton and Ashkan (2015), on Bayes regret. Features must have norms of at most 1."""
    n, k, d = _rounds(rounds), as_count(k, "k"), as_count(dimensions, "dimensions")
    scale = as_scale(prior_std, "prior_std") * n / math.sqrt(2 * math.pi)
    width = np.minimum(
        np.log(as_count(num_arms, "num_arms") * scale), d * np.log(2 * d * k * scale)
    )
    gain = np.log1p(n * k * prior_std**2 / d) / math.log1p(
        (prior_std / as_scale(noise_std, "noise_std")) ** 2
    )
    return _tensor(1 + k * prior_std * np.sqrt(width.clip(min=0) * 2 * d * n * gain))


def lin_ucb(
    rounds: ArrayLike,
    dimensions: int,
    noise_std: float = 1.0,
    norm_bound: float = 1.0,
    action_norm: float = 1.0,
    ridge: float = 1.0,
    delta: float = 0.05,
) -> Tensor:
    """Abbasi-Yadkori, Pal and Szepesvari (2011), with probability 1 - delta.

    Mean rewards must lie in [-1, 1], and `ridge` be at least 1 and `action_norm` squared.
    """
    n, d = _rounds(rounds), as_count(dimensions, "dimensions")
    reach = as_scale(action_norm, "action_norm") ** 2
    ridge = as_scalar(ridge, "ridge", low=max(1.0, reach))
    noise = np.sqrt(-2 * math.log(_delta(delta)) + d * np.log1p(n * reach / (ridge * d)))
    radius = (
        as_scale(norm_bound, "norm_bound") * ridge**0.5 + as_scale(noise_std, "noise_std") * noise
    )
    return _tensor(4 * np.sqrt(n * d * np.log(ridge + n * reach / d)) * radius)


def gp_ucb(
    rounds: ArrayLike,
    num_arms: int,
    information_gain: ArrayLike,
    noise_std: float,
    delta: float = 0.1,
) -> Tensor:
    """Srinivas et al. (2010), with probability 1 - delta, for a prior variance of at most 1.

    `information_gain` is the most that so many rounds can gain, or a bound on that.
    """
    n, gain = _rounds(rounds), as_finite(information_gain, "information_gain", low=0)
    beta = 2 * np.log(as_count(num_arms, "num_arms") * (n * math.pi) ** 2 / (6 * _delta(delta)))
    return _tensor(
        np.sqrt(8 / math.log1p(as_scale(noise_std, "noise_std") ** -2) * n * beta * gain)
    )


def adversarial_path(rounds: ArrayLike, learner: AdversarialPath) -> Tensor:
    """Gyorgy et al. (2007), with probability 1 - delta, for a learner that was given a horizon."""
    if getattr(learner, "horizon", None) is None:
        raise ValueError("the bound is for an AdversarialPath that was given a horizon")
    (eta, gamma, beta), k, edges = learner.tuning, learner.route_length, learner.padded_edges
    per_round = k * gamma + 2 * eta * k * k * len(learner.cover) + edges * beta
    start = k * math.log(edges / learner.delta) / beta + learner.log_routes / (eta or 1.0)
    return _tensor(per_round * _rounds(rounds) + start)


def ranking_lower(
    rounds: ArrayLike,
    num_items: int,
    k: int,
    gap: float,
    attraction: float = 0.2,
    stop: float = 1.0,
) -> Tensor:
    """For `problems.two_level_ranking`, as n grows (Kveton et al. 2015; Katariya et al. 2016)."""
    p = as_scalar(attraction, "attraction", 0, 1)
    gap = as_scalar(as_scale(gap, "gap"), "gap", 0, p)
    loss = _worse_arms(num_items, k) * as_scalar(stop, "stop", 0, 1) * gap * (1 - p) ** (k - 1)
    return _tensor(loss / _kl(p - gap, p) * _log(rounds))


def disjoint_paths_lower(
    rounds: ArrayLike, num_arms: int, k: int, gap: float | None = None
) -> Tensor:
    """For `problems.disjoint_paths`, as n grows (Kveton, Wen, Ashkan and Szepesvari 2015).

    Without `gap`, the bound that holds at every n for the worst gap.
    """
    worse, n = _worse_arms(num_arms, k), _rounds(rounds)
    if gap is None:
        return _tensor(np.minimum(np.sqrt(k * num_arms * n), k * n) / 20)
    return _tensor(worse * k / (4 * as_scale(gap, "gap")) * np.log(n))


def one_per_group_lower(rounds: ArrayLike, num_arms: int, k: int, gap: float) -> Tensor:
    """For `problems.one_per_group`, as n grows: each group is a bandit of its own, so this is the
    sum of their Lai-Robbins bounds."""
    gap = as_scalar(as_scale(gap, "gap"), "gap", 0, 0.5)
    return _tensor(_worse_arms(num_arms, k) * gap / _kl(0.5 - gap, 0.5) * _log(rounds))


def _rounds(rounds: ArrayLike) -> np.ndarray:
    return as_finite(rounds, "rounds", low=1)


def _log(rounds: ArrayLike) -> np.ndarray:
    return np.log(_rounds(rounds))


def _tensor(values: ArrayLike) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=CPU)


def _delta(delta: float) -> float:
    return as_scalar(delta, "delta", 1e-100, 1)


def _kl(p: ArrayLike, q: float) -> ArrayLike:
    from scipy.special import rel_entr

    return rel_entr(p, q) + rel_entr(1 - p, 1 - q)


def _worse_arms(num_arms: int, k: int) -> int:
    return as_count(num_arms, "the number of arms", least=as_count(k, "k")) - k


def _ranked(attraction: ArrayLike, k: int) -> np.ndarray:
    attraction = as_finite(attraction, "attraction", 0, 1)
    if attraction.ndim != 1:
        raise ValueError(f"attraction must be [L], but has shape {attraction.shape}")
    _worse_arms(len(attraction), k)
    return np.sort(attraction)[::-1]


def _below(ranked: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The attractions below the k-th, and their gaps to it. Showing an equal item costs nothing."""
    worse = ranked[ranked < ranked[k - 1]]
    return worse, ranked[k - 1] - worse


def _cascade_kl(rounds: ArrayLike, ranked: np.ndarray, k: int) -> np.ndarray:
    worse, gaps = _below(ranked, k)
    log_n = np.log(_rounds(rounds).clip(min=3))
    factor = (gaps * (1 - np.log(gaps)) / _kl(worse, ranked[k - 1])).sum()
    return factor * (log_n + 3 * np.log(log_n)) + 7 * k * np.log(log_n)
