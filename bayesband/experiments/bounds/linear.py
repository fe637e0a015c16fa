"""Bounds for linear models and Gaussian processes."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from bayesband.experiments.bounds.terms import as_bound, as_horizons
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_scalar, as_scale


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
    n, k, d = as_horizons(rounds), as_count(k, "k"), as_count(dimensions, "dimensions")
    ratio = (as_scale(prior_std, "prior_std") / as_scale(noise_std, "noise_std")) ** 2
    root = np.sqrt(d * n * np.log1p(n * k * ratio / d) / math.log1p(ratio))
    failure = 1.0 if delta is None else n * k * _delta(delta)
    return as_bound(2 * as_scale(c, "c") * k * prior_std * root + failure)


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
    n, k, d = as_horizons(rounds), as_count(k, "k"), as_count(dimensions, "dimensions")
    scale = as_scale(prior_std, "prior_std") * n / math.sqrt(2 * math.pi)
    width = np.minimum(
        np.log(as_count(num_arms, "num_arms") * scale), d * np.log(2 * d * k * scale)
    )
    gain = np.log1p(n * k * prior_std**2 / d) / math.log1p(
        (prior_std / as_scale(noise_std, "noise_std")) ** 2
    )
    return as_bound(1 + k * prior_std * np.sqrt(width.clip(min=0) * 2 * d * n * gain))


def im_lin_ucb(
    rounds: ArrayLike,
    num_edges: int,
    dimensions: int | None,
    c: float,
    relevance: float,
    ratio: float = 1.0,
) -> Tensor:
    """IMLinUCB's bound on scaled regret (Wen, Kveton, Valko and Vaswani 2017, Theorem 1).

    2 c C sqrt(d n E log2(1 + n E / d)) / ratio + 1, or with an indicator feature for each edge,
    2 c C sqrt(n E log2(1 + n)) / ratio + 1. Probabilities must be linear in features of norm at
    most 1, `noise_std` must be 1, and an edge is seen when its source is reached.

    Args:
        rounds: n, a number or an array. The bound has its shape.
        num_edges: E, the number of edges.
        dimensions: d, the number of features, or `None` if they are the edges' indicators.
        c: The multiplier of the standard deviation, which must meet the paper's condition, as that
            of `algorithms.im_lin_ucb` does for a horizon of n or more.
        relevance: C, as from `max_observed_relevance`. It is at most (V - k) sqrt(E), for V nodes.
        ratio: The oracle's approximation ratio times the probability that it holds. The regret is
            that of `problems.Influence(regret="scaled")`, in which rewards are divided by this.

    Examples:
        >>> graph = bb.problems.star(5)
        >>> relevance = bb.max_observed_relevance(graph, 1.0)
        >>> round(bb.bounds.im_lin_ucb(1000, graph.num_edges, 2, 7.5, relevance, 0.53).item())
        53981
    """
    n, edges = as_horizons(rounds), as_count(num_edges, "num_edges")
    d = None if dimensions is None else as_count(dimensions, "dimensions")
    information = np.log2(1 + n) if d is None else d * np.log2(1 + n * edges / d)
    ratio = as_scalar(as_scale(ratio, "ratio"), "ratio", 0, 1)
    factor = 2 * as_scale(c, "c") * as_scalar(relevance, "relevance", low=0) / ratio
    return as_bound(factor * np.sqrt(n * edges * information) + 1)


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
    n, d = as_horizons(rounds), as_count(dimensions, "dimensions")
    reach = as_scale(action_norm, "action_norm") ** 2
    ridge = as_scalar(ridge, "ridge", low=max(1.0, reach))
    noise = np.sqrt(-2 * math.log(_delta(delta)) + d * np.log1p(n * reach / (ridge * d)))
    radius = (
        as_scale(norm_bound, "norm_bound") * ridge**0.5 + as_scale(noise_std, "noise_std") * noise
    )
    return as_bound(4 * np.sqrt(n * d * np.log(ridge + n * reach / d)) * radius)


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
    n, gain = as_horizons(rounds), as_finite(information_gain, "information_gain", low=0)
    beta = 2 * np.log(as_count(num_arms, "num_arms") * (n * math.pi) ** 2 / (6 * _delta(delta)))
    return as_bound(
        np.sqrt(8 / math.log1p(as_scale(noise_std, "noise_std") ** -2) * n * beta * gain)
    )


def _delta(delta: float) -> float:
    return as_scalar(delta, "delta", 1e-100, 1)
