"""The published algorithms, each a choice of parts with its paper's constants.

First rounds count toward regret: no algorithm gets a free sample of every arm.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bayesband.acquisition.bayesian import UCB, Thompson
from bayesband.acquisition.confidence import KLUCB, UCB1, UCBV, CascadeThompson
from bayesband.acquisition.oful import OFUL, OFULOnTheBall
from bayesband.acquisition.schedules import FinitePool
from bayesband.backend.arrays import CPU, check_size
from bayesband.feedback import Cascade, DependentClick, Total
from bayesband.graph import Graph
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.oracles.fractional import UnitBall
from bayesband.oracles.influence.features import edge_features
from bayesband.oracles.influence.maximization import InfluenceMaximization
from bayesband.oracles.top_k import TopK
from bayesband.policies.adaptive.gains import Gain, GainFunction
from bayesband.policies.adaptive.learner import AdaptiveSubmodular
from bayesband.policies.adversarial import AdversarialPath
from bayesband.policies.policy import Policy
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma
from bayesband.posteriors.gp.posterior import GaussianProcess
from bayesband.posteriors.linear.regression import BayesianLinear
from bayesband.validation.arrays import ArrayLike, as_count, as_numbers, as_scalar, as_scale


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


def cascade_ucb_v(num_items: int, k: int, *, seed: int | None = None) -> Policy:
    """CascadeUCB-V (Vial et al. 2022)."""
    return Policy(BetaBernoulli(num_items), UCBV(), TopK(k), Cascade(), seed=seed)


def ts_cascade(num_items: int, k: int, *, seed: int | None = None) -> Policy:
    """TS-Cascade (Cheung, Tan and Zhong 2019)."""
    return Policy(BetaBernoulli(num_items), CascadeThompson(), TopK(k), Cascade(), seed=seed)


def dcm_kl_ucb(
    num_items: int, k: int, *, order: str | Sequence[int] = "best_first", seed: int | None = None
) -> Policy:
    """dcmKL-UCB (Katariya et al. 2016). `order` lists the positions, most satisfying first."""
    oracle = TopK(k, order=order)
    return Policy(BetaBernoulli(num_items), KLUCB(), oracle, DependentClick(), seed=seed)


def llr(
    num_arms: int,
    oracle: Oracle,
    k: int | None = None,
    *,
    max_outcome: float = 1.0,
    seed: int | None = None,
) -> Policy:
    """LLR (Gai, Krishnamachari and Jain 2012), or LLC under a minimising oracle.

    `k` is the most arms that an action uses, by default as the oracle tells. Actions may be
    fractional.
    """
    k = as_oracle(oracle).most_arms(num_arms) if k is None else as_count(k, "k")
    return _hoeffding(num_arms, oracle, UCB1(k + 1, lag=0, max_outcome=max_outcome), seed)


def cucb(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """CUCB (Chen, Wang and Yuan 2013)."""
    return _hoeffding(num_arms, oracle, UCB1(lag=0, max_outcome=max_outcome), seed)


def omm(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """Optimistic Matroid Maximization (Kveton et al. 2014), for an oracle that is a matroid."""
    return _hoeffding(num_arms, oracle, UCB1(2.0, max_outcome=max_outcome), seed)


def comb_ucb1(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """CombUCB1 (Kveton, Wen, Ashkan and Szepesvari 2015), for outcomes in [0, max_outcome]."""
    return _hoeffding(num_arms, oracle, UCB1(max_outcome=max_outcome), seed)


def comb_ts(num_arms: int, oracle: Oracle, *, seed: int | None = None) -> Policy:
    """Combinatorial Thompson sampling (Wang and Chen 2018).

    An outcome between 0 and 1 counts as that share of a success, not as a coin toss. With large
    actions this algorithm can stay on a bad one for good.
    """
    return Policy(BetaBernoulli(num_arms), Thompson(), oracle, seed=seed)


def shared_ts(num_arms: int, oracle: Oracle, *, seed: int | None = None) -> Policy:
    """Thompson sampling with one uniform number a round, through every arm's inverse CDF."""
    return Policy(BetaBernoulli(num_arms), Thompson(shared=True), oracle, seed=seed)


def oasm(
    num_items: int, gain: Gain | GainFunction, k: int, *, seed: int | None = None
) -> AdaptiveSubmodular:
    """Optimistic Adaptive Submodular Maximization (Gabillon et al. 2013)."""
    return AdaptiveSubmodular(BetaBernoulli(num_items), UCB1(2.0), gain, k, seed=seed)


def adversarial_path(
    dag: Graph,
    source: Hashable,
    target: Hashable,
    *,
    horizon: int,
    delta: float = 0.001,
    seed: int | None = None,
) -> AdversarialPath:
    """The shortest-path learner of Gyorgy, Linder, Lugosi and Ottucsak (2007)."""
    horizon = as_count(horizon, "horizon")
    return AdversarialPath(dag, source, target, horizon=horizon, delta=delta, seed=seed)


def lin_ucb(
    actions: ArrayLike | int,
    noise_std: float = 1.0,
    *,
    norm_bound: float = 1.0,
    ridge: float = 1.0,
    delta: float = 0.05,
    seed: int | None = None,
) -> Policy:
    """LinUCB with the confidence width of OFUL (Abbasi-Yadkori, Pal and Szepesvari 2011).

    `actions` is [L, d] action vectors, of which `ask` gives a row number; or the dimension d of the
    unit ball, on which it gives a vector. `norm_bound` bounds the coefficients' norm.
    """
    prior_std = as_scale(noise_std, "noise_std") / math.sqrt(as_scale(ridge, "ridge"))
    posterior, oracle = _linear_bandit(actions, prior_std, noise_std)
    rule = OFULOnTheBall if oracle.fractional else OFUL
    return Policy(posterior, rule(delta, norm_bound), oracle, Total(), seed=seed)


def lin_ts(
    actions: ArrayLike | int,
    noise_std: float = 1.0,
    *,
    horizon: int | None = None,
    v: float | None = None,
    delta: float = 0.05,
    seed: int | None = None,
) -> Policy:
    """LinTS (Agrawal and Goyal 2013), with `actions` as in `lin_ucb`.

    Draws have the covariance v^2 / B. Give `v`, or `horizon` for the theorem's value,
    noise_std sqrt(24 d ln(horizon) ln(1 / delta)).
    """
    if v is None:
        if horizon is None:
            raise ValueError("give horizon= for the paper's spread of the draws, or the spread, v=")
        is_ball = isinstance(actions, Integral)
        d = actions if is_ball else np.atleast_2d(as_numbers(actions, "actions")).shape[-1]
        horizon, delta = as_count(horizon, "horizon"), as_scalar(delta, "delta", 1e-100, 0.99)
        logs = math.log(max(horizon, 3)) * -math.log(delta)
        v = as_scale(noise_std, "noise_std") * math.sqrt(24 * as_count(d, "the dimension") * logs)
    posterior, oracle = _linear_bandit(actions, as_scale(v, "v"), v)
    return Policy(posterior, Thompson(), oracle, Total(), seed=seed)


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
    slots = as_oracle(oracle).most_arms(posterior.num_arms)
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


def im_lin_ucb(
    graph: Graph,
    k: int,
    features: ArrayLike | None = None,
    noise_std: float = 1.0,
    *,
    horizon: int | None = None,
    c: float | None = None,
    epsilon: float = 0.1,
    seed: int | None = None,
) -> Policy:
    """IMLinUCB (Wen, Kveton, Valko and Vaswani 2017): mean + c std, clipped to [0, 1].

    `features` [E, d] are by default `edge_features(graph)`. Give `c`, or `horizon` for the
    theorem's value, which takes features and coefficients to have norms of at most 1.
    """
    posterior, oracle = _edge_model(graph, k, features, noise_std, epsilon)
    sizes = graph.num_edges, posterior.num_features, 1.0, noise_std, graph.num_nodes + 1 - k
    return Policy(posterior, UCB(_linear_multiplier(c, horizon, *sizes) ** 2), oracle, seed=seed)


def im_lin_ts(
    graph: Graph,
    k: int,
    features: ArrayLike | None = None,
    noise_std: float = 1.0,
    *,
    epsilon: float = 0.1,
    seed: int | None = None,
) -> Policy:
    """IMLinUCB's model and oracle, with one draw of the coefficients in place of the bound."""
    posterior, oracle = _edge_model(graph, k, features, noise_std, epsilon)
    return Policy(posterior, Thompson(), oracle, seed=seed)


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
    schedule = FinitePool(delta, scale)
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


def _linear_multiplier(
    c: float | None,
    horizon: int | None,
    slots: int,
    d: int,
    prior_std: float,
    noise_std: float,
    worst_regret: int | None = None,
) -> float:
    """A round sees at most `slots` arms and loses at most `worst_regret`, by default the same."""
    if c is not None:
        return as_scalar(c, "c", low=0)
    if horizon is None:
        raise ValueError("give horizon= for the paper's confidence width, or the width itself, c=")
    prior_std, noise_std = as_scale(prior_std, "prior_std"), as_scale(noise_std, "noise_std")
    rounds = as_count(horizon, "horizon")
    seen, stake = rounds * slots, rounds * (worst_regret or slots)
    information = d * math.log1p(seen * prior_std**2 / (d * noise_std**2))
    return math.sqrt(information + 2 * math.log(stake)) / noise_std + 1 / prior_std


def _edge_model(
    graph: Graph, k: int, features: ArrayLike | None, noise_std: float, epsilon: float
) -> tuple[BayesianLinear, Oracle]:
    oracle = InfluenceMaximization(graph, k, epsilon)
    features = edge_features(graph) if features is None else features
    return BayesianLinear(features, 1.0, noise_std), oracle


def _hoeffding(num_arms: int, oracle: Oracle, rule: UCB1, seed: int | None) -> Policy:
    posterior = BetaBernoulli(num_arms) if rule.max_outcome == 1 else NormalGamma(num_arms)
    return Policy(posterior, rule, oracle, seed=seed)


def _linear_bandit(
    actions: ArrayLike | int, prior_std: float, noise_std: float
) -> tuple[BayesianLinear, Oracle]:
    if not isinstance(actions, Integral):
        return BayesianLinear(actions, prior_std, noise_std), TopK(1)
    ball = UnitBall(int(actions))
    check_size((int(actions), int(actions)), CPU)
    return BayesianLinear(np.eye(int(actions)), prior_std, noise_std), ball
