"""The published algorithms, each a choice of parts with its paper's constants.

First rounds count toward regret: no algorithm gets a free sample of every arm.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from bayesband.acquisition.bayesian import UCB, Thompson
from bayesband.acquisition.confidence import KLUCB, UCB1
from bayesband.backend.arrays import ArrayLike, as_count, as_scalar, as_scale
from bayesband.feedback import Cascade
from bayesband.oracles.base import Oracle
from bayesband.oracles.top_k import TopK
from bayesband.policy import Policy
from bayesband.posteriors.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.gaussian_process import GaussianProcess
from bayesband.posteriors.linear import BayesianLinear
from bayesband.posteriors.normal_gamma import NormalGamma


def cascade_ucb1(
    num_items: int, k: int, *, order: str = "best_first", seed: int | None = None
) -> Policy:
    """CascadeUCB1 (Kveton et al. 2015)."""
    return Policy(BetaBernoulli(num_items), UCB1(), TopK(k, order=order), Cascade(), seed=seed)


def cascade_kl_ucb(
    num_items: int, k: int, *, order: str = "best_first", seed: int | None = None
) -> Policy:
    """CascadeKL-UCB (Kveton et al. 2015)."""
    return Policy(BetaBernoulli(num_items), KLUCB(), TopK(k, order=order), Cascade(), seed=seed)


def comb_ucb1(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """CombUCB1 (Kveton, Wen, Ashkan and Szepesvari 2015), for outcomes in [0, max_outcome]."""
    posterior = BetaBernoulli(num_arms) if max_outcome == 1 else NormalGamma(num_arms)
    return Policy(posterior, UCB1(max_outcome=max_outcome), oracle, seed=seed)


def comb_lin_ts(
    features: ArrayLike,
    oracle: Oracle,
    prior_std: float = 1.0,
    noise_std: float = 1.0,
    *,
    seed: int | None = None,
) -> Policy:
    """CombLinTS (Wen, Kveton and Ashkan 2015)."""
    return Policy(BayesianLinear(features, prior_std, noise_std), Thompson(), oracle, seed=seed)


def comb_lin_ucb(
    features: ArrayLike,
    oracle: Oracle,
    prior_std: float = 1.0,
    noise_std: float = 1.0,
    *,
    horizon: int | None = None,
    c: float | None = None,
    seed: int | None = None,
) -> Policy:
    """CombLinUCB (Wen, Kveton and Ashkan 2015): mean + c std.

    Give `c`, or `horizon` for the theorem's value, which takes features and coefficients to have
    norms of at most 1.
    """
    posterior = BayesianLinear(features, prior_std, noise_std)
    slots = oracle.most_arms(posterior.num_arms)
    beta = _linear_multiplier(c, horizon, slots, posterior.num_features, prior_std, noise_std) ** 2
    return Policy(posterior, UCB(beta), oracle, seed=seed)


def cascade_lin_ts(
    features: ArrayLike, k: int, noise_std: float = 1.0, *, seed: int | None = None
) -> Policy:
    """CascadeLinTS (Zong et al. 2016)."""
    posterior = BayesianLinear(features, 1.0, noise_std)
    return Policy(posterior, Thompson(), TopK(k), Cascade(), seed=seed)


def cascade_lin_ucb(
    features: ArrayLike,
    k: int,
    noise_std: float = 1.0,
    *,
    horizon: int | None = None,
    c: float | None = None,
    seed: int | None = None,
) -> Policy:
    """CascadeLinUCB (Zong et al. 2016): min(mean + c std, 1), with `c` as in `comb_lin_ucb`."""
    posterior, oracle = BayesianLinear(features, 1.0, noise_std), TopK(k)
    beta = _linear_multiplier(c, horizon, k, posterior.num_features, 1.0, noise_std) ** 2
    return Policy(posterior, UCB(beta, cap=1.0), oracle, Cascade(), seed=seed)


def gp_ucb(
    candidates: ArrayLike,
    kernel: Any = None,
    noise_std: float | None = None,
    *,
    delta: float = 0.1,
    scale: float = 1.0,
    maximize: bool = True,
    seed: int | None = None,
) -> Policy:
    """GP-UCB (Srinivas et al. 2010) on a finite pool.

    `scale` multiplies the theorem's beta; the paper's own experiments use 0.2.
    """
    schedule = FinitePoolBeta(as_scalar(delta, "delta", 1e-100, 1), as_scale(scale, "scale"))
    posterior = GaussianProcess(candidates, kernel, noise_std)
    return Policy(posterior, UCB(schedule), TopK(1, maximize), seed=seed)


def gp_ts(
    candidates: ArrayLike,
    kernel: Any = None,
    noise_std: float | None = None,
    *,
    maximize: bool = True,
    seed: int | None = None,
) -> Policy:
    """GP Thompson sampling: the best candidate under one joint draw."""
    posterior = GaussianProcess(candidates, kernel, noise_std)
    return Policy(posterior, Thompson(), TopK(1, maximize), seed=seed)


@dataclass(frozen=True)
class FinitePoolBeta:
    """scale 2 ln(L t^2 pi^2 / (6 delta))."""

    delta: float = 0.1
    scale: float = 1.0

    def __call__(self, t: int, posterior: Any) -> float:
        return self.scale * 2 * math.log(posterior.num_arms * (t * math.pi) ** 2 / (6 * self.delta))


def _linear_multiplier(
    c: float | None, horizon: int | None, slots: int, d: int, prior_std: float, noise_std: float
) -> float:
    if c is not None:
        return as_scalar(c, "c", low=0)
    if horizon is None:
        raise ValueError("give horizon= for the paper's confidence width, or the width itself, c=")
    prior_std, noise_std = as_scale(prior_std, "prior_std"), as_scale(noise_std, "noise_std")
    seen = as_count(horizon, "horizon") * slots
    information = d * math.log1p(seen * prior_std**2 / (d * noise_std**2))
    return math.sqrt(information + 2 * math.log(seen)) / noise_std + 1 / prior_std
