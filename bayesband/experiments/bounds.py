"""The papers' bounds on cumulative regret. `Results.plot(bounds=...)` draws them.

Each gives a float64 tensor with the shape of `rounds`. A gap is what an action is worth below the
best, and kl is the Kullback-Leibler divergence between two Bernoulli distributions.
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
    """CascadeUCB1's regret bound (Kveton, Szepesvári, Wen and Ashkan 2015).

    12 ln(n) sum(1 / gap) + L pi^2 / 3, over the items less attractive than the K-th, with their
    gaps to it.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        attraction: [L], each item's probability of a click.
        k: K, the length of a list.

    Example:
        >>> bb.bounds.cascade_ucb1([1e3, 1e5], [0.2, 0.2, 0.1, 0.1], k=2).round().tolist()
        [1671.0, 2776.0]
    """
    ranked = _ranked(attraction, k)
    gaps = _below(ranked, k)[1]
    return _tensor(12 * (1 / gaps).sum() * _log(rounds) + _PI_TERM * len(ranked))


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
    return _tensor(_cascade_kl(rounds, _ranked(attraction, k), k))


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
    return _tensor(total) / (1 - ranked[0]) ** (k - 1)


def comb_ucb1(rounds: ArrayLike, num_arms: int, k: int, gaps: ArrayLike | None = None) -> Tensor:
    """CombUCB1's regret bound (Kveton, Wen, Ashkan and Szepesvári 2015).

    min(534 K, 96 K^(4/3)) ln(n) sum(1 / gaps) + (pi^2 / 3 + 1) K L. The gap-free bound has
    47 sqrt(K L n ln n) for its first term.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        k: K, the most arms in an action.
        gaps: For each arm outside the best action, the least gap of an action that has it. `None`
            gives the gap-free bound.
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
    """LLR's regret bound (Gai, Krishnamachari and Jain 2012).

    (4 (most_amount K / least_gap)^2 (K + 1) L ln n + L + K L pi^2 / 3) most_gap.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        k: K, the most arms in an action.
        least_gap: The least gap of any action that is not the best.
        most_gap: The greatest gap of any action.
        most_amount: The largest entry of any action.
    """
    size, k = as_count(num_arms, "num_arms"), as_count(k, "k")
    ratio = as_scale(most_amount, "most_amount") * k / as_scale(least_gap, "least_gap")
    pulls = 4 * ratio**2 * (k + 1) * size * _log(rounds) + size + _PI_TERM * k * size
    return _tensor(pulls * as_scale(most_gap, "most_gap"))


def cucb(
    rounds: ArrayLike, num_arms: int, smoothness: float, least_gap: float, most_gap: float
) -> Tensor:
    """CUCB's regret bound (Chen, Wang and Yuan 2013).

    (6 (smoothness / least_gap)^2 ln n + pi^2 / 3 + 1) L most_gap.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        smoothness: Moving every mean by x moves an action's value by at most this times x. For a
            sum of K arms it is K.
        least_gap: The least gap of any action that is not the best.
        most_gap: The greatest gap of any action.
    """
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
    """CombLinUCB's regret bound, for features of norm at most 1 (Wen, Kveton and Ashkan 2015).

    2 c K lambda sqrt(d n ln(1 + n K r / d) / ln(1 + r)) + n K delta, with r = (lambda / sigma)^2.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        k: K, the most arms in an action.
        dimensions: d, the number of features.
        c: The multiplier of the standard deviation, which must meet the paper's condition at
            `delta`.
        prior_std: lambda, the prior standard deviation of each coefficient.
        noise_std: sigma, the standard deviation of the noise.
        delta: The probability with which the confidence bounds may fail; by default 1 / (n K).
    """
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
    """CombLinTS's Bayes regret bound, for features of norm at most 1 (Wen, Kveton and Ashkan 2015).

    1 + K lambda sqrt(2 d n w ln(1 + n K lambda^2 / d) / ln(1 + (lambda / sigma)^2)), with
    w = min(ln(L s), d ln(2 d K s)) and s = lambda n / sqrt(2 pi).

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        k: K, the most arms in an action.
        dimensions: d, the number of features.
        prior_std: lambda, the prior standard deviation of each coefficient.
        noise_std: sigma, the standard deviation of the noise.
    """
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
    """The regret bound of OFUL, or LinUCB (Abbasi-Yadkori, Pál and Szepesvári 2011).

    4 sqrt(n d ln(ridge + n X^2 / d)) (S sqrt(ridge) + sigma sqrt(g)), with
    g = 2 ln(1 / delta) + d ln(1 + n X^2 / (ridge d)). Mean rewards must lie in [-1, 1].

    Args:
        rounds: n, a number or an array. The bound has its shape.
        dimensions: d, the number of features.
        noise_std: sigma, the sub-Gaussian scale of the noise.
        norm_bound: S, a bound on the coefficients' norm.
        action_norm: X, a bound on an action's norm.
        ridge: The ridge penalty, at least 1 and at least X^2.
        delta: The probability with which the bound may fail.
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
    """GP-UCB's regret bound on L arms, for a prior variance of at most 1 (Srinivas et al. 2010).

    sqrt(8 n beta gamma / ln(1 + 1 / sigma^2)), with beta = 2 ln(L n^2 pi^2 / (6 delta)).

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        information_gain: gamma, the maximum information gain of n rounds or a bound on it, as from
            `information_bound`. It is one number, or has the shape of `rounds`.
        noise_std: sigma, the standard deviation of the noise.
        delta: The probability with which the bound may fail.
    """
    n, gain = _rounds(rounds), as_finite(information_gain, "information_gain", low=0)
    beta = 2 * np.log(as_count(num_arms, "num_arms") * (n * math.pi) ** 2 / (6 * _delta(delta)))
    return _tensor(
        np.sqrt(8 / math.log1p(as_scale(noise_std, "noise_std") ** -2) * n * beta * gain)
    )


def adversarial_path(rounds: ArrayLike, learner: AdversarialPath) -> Tensor:
    """The regret bound of `AdversarialPath`, with probability 1 - delta (György et al. 2007).

    n (K gamma + 2 eta K^2 C + E beta) + K ln(E / delta) / beta + ln(P) / eta, for P routes of K
    edges each, E edges, and a cover of C routes.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        learner: An `AdversarialPath` that was given a horizon. It has eta, gamma, beta and delta.
    """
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
    loss = _worse_arms(num_items, k) * as_scalar(stop, "stop", 0, 1) * gap * (1 - p) ** (k - 1)
    return _tensor(loss / _kl(p - gap, p) * _log(rounds))


def disjoint_paths_lower(
    rounds: ArrayLike, num_arms: int, k: int, gap: float | None = None
) -> Tensor:
    """The lower bound on regret for `problems.disjoint_paths`.

    (L - K) K ln(n) / (4 gap), as n grows (Kveton, Wen, Ashkan and Szepesvári 2015).

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        k: K, the number of edges in a path.
        gap: How much more the best path is worth. `None` gives the minimax bound, min(sqrt(K L n),
            K n) / 20, which holds at every n for the worst gap.
    """
    worse, n = _worse_arms(num_arms, k), _rounds(rounds)
    if gap is None:
        return _tensor(np.minimum(np.sqrt(k * num_arms * n), k * n) / 20)
    return _tensor(worse * k / (4 * as_scale(gap, "gap")) * np.log(n))


def one_per_group_lower(rounds: ArrayLike, num_arms: int, k: int, gap: float) -> Tensor:
    """The asymptotic lower bound on regret for `problems.one_per_group`.

    (L - K) gap ln(n) / kl(0.5 - gap, 0.5). Each group is a bandit of its own, so this is the sum of
    their Lai-Robbins bounds.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_arms: L, the number of arms.
        k: K, the number of groups.
        gap: How far the other arms' means lie below the best, 0.5.
    """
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
