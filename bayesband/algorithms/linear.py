"""Algorithms over a linear model of the arms' features."""

from __future__ import annotations

import math
from numbers import Integral

import numpy as np

from bayesband.acquisition.bayesian import UCB, Thompson
from bayesband.acquisition.oful import OFUL, OFULOnTheBall
from bayesband.backend.arrays import CPU, check_size
from bayesband.feedback import Cascade, Total
from bayesband.graph import Graph
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.oracles.fractional import UnitBall
from bayesband.oracles.influence.features import edge_features
from bayesband.oracles.influence.maximization import InfluenceMaximization
from bayesband.oracles.top_k import TopK
from bayesband.policies.policy import Policy
from bayesband.posteriors.linear.regression import BayesianLinear
from bayesband.validation.arrays import ArrayLike, as_count, as_numbers, as_scalar, as_scale


def lin_ucb(
    actions: ArrayLike | int,
    noise_std: float = 1.0,
    *,
    oracle: Oracle | None = None,
    norm_bound: float = 1.0,
    ridge: float = 1.0,
    delta: float = 0.05,
    seed: int | None = None,
) -> Policy:
    """LinUCB with the confidence ellipsoid of OFUL (Abbasi-Yadkori, Pal and Szepesvari 2011).

    It plays the action a with the greatest a . theta + rho sqrt(a' V^-1 a), and is told one reward.
    theta is the ridge estimate, V = ridge I + sum a a', and

        rho = noise_std sqrt(ln(det V / ridge^d) + 2 ln(1 / delta)) + norm_bound sqrt(ridge).

    Args:
        actions: [L, d] action vectors, of which `ask` gives a row number; or the dimension d of the
            unit ball, on which it gives a vector.
        noise_std: The sub-Gaussian scale of a reward's noise.
        oracle: With one, the rows of `actions` are arms, and an action is the sum of those that
            it chooses, such as the edges of a route. The best bound is found as by `UCB`.
        norm_bound: A bound on the norm of the true coefficients.
        ridge: The penalty of the ridge regression.
        delta: The ellipsoid holds the coefficients in every round with probability 1 - delta.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> policy = bb.algorithms.lin_ucb(np.eye(2), noise_std=0.1, seed=0)
        >>> policy.tell([0], -1.0)
        >>> policy.ask()
        tensor([1])
    """
    prior_std = as_scale(noise_std, "noise_std") / math.sqrt(as_scale(ridge, "ridge"))
    posterior, oracle = _linear_bandit(actions, oracle, prior_std, noise_std)
    acquisition = OFULOnTheBall if isinstance(actions, Integral) else OFUL
    return Policy(posterior, acquisition(delta, norm_bound), oracle, Total(), seed=seed)


def lin_ts(
    actions: ArrayLike | int,
    noise_std: float = 1.0,
    *,
    oracle: Oracle | None = None,
    horizon: int | None = None,
    v: float | None = None,
    delta: float = 0.05,
    seed: int | None = None,
) -> Policy:
    """Linear Thompson sampling, or LinTS (Agrawal and Goyal 2013).

    It plays the best action under one draw from N(theta, v^2 B^-1), and is told one reward. theta
    is the ridge estimate, and B = I + sum a a' over the actions played. The theorem has

        v = noise_std sqrt(24 d ln(horizon) ln(1 / delta)).

    Args:
        actions: [L, d] action vectors, of which `ask` gives a row number; or the dimension d of the
            unit ball, on which it gives a vector.
        noise_std: The sub-Gaussian scale of a reward's noise. It enters only the theorem's `v`.
        oracle: With one, the rows of `actions` are arms, and an action is the sum of those that
            it chooses, such as the edges of a route.
        horizon: The number of rounds, from which the theorem's `v` follows.
        v: The scale of the draws. Give this or `horizon`; this one wins.
        delta: The failure probability in the theorem's `v`.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    if v is None:
        if horizon is None:
            raise ValueError("give horizon= for the paper's spread of the draws, or the spread, v=")
        is_ball = isinstance(actions, Integral)
        d = actions if is_ball else np.atleast_2d(as_numbers(actions, "actions")).shape[-1]
        horizon, delta = as_count(horizon, "horizon"), as_scalar(delta, "delta", 1e-100, 0.99)
        logs = math.log(max(horizon, 3)) * -math.log(delta)
        v = as_scale(noise_std, "noise_std") * math.sqrt(24 * as_count(d, "the dimension") * logs)
    posterior, oracle = _linear_bandit(actions, oracle, as_scale(v, "v"), v)
    return Policy(posterior, Thompson(), oracle, Total(), seed=seed)


def comb_lin_ts(
    features: ArrayLike,
    oracle: Oracle,
    prior_std: float = 1.0,
    noise_std: float = 1.0,
    *,
    seed: int | None = None,
) -> Policy:
    """CombLinTS for semi-bandits with linear generalisation (Wen, Kveton and Ashkan 2015).

    An arm's score is features[arm] . theta, for one draw of theta a round from the posterior of a
    Bayesian linear regression.

    Args:
        features: [L, d], a feature vector for each arm.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        prior_std: The prior standard deviation of each coefficient.
        noise_std: The standard deviation of an outcome about its mean.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> features = np.random.default_rng(0).normal(size=(100, 5))
        >>> policy = bb.algorithms.comb_lin_ts(features, bb.TopK(3), seed=0)
        >>> arms = policy.ask()
        >>> policy.tell(arms, features[arms, 0])
        >>> arms.shape
        torch.Size([3])
    """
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
    """CombLinUCB for semi-bandits with linear generalisation (Wen, Kveton and Ashkan 2015).

    An arm's score is mean + c std under a Bayesian linear regression. For n rounds of at most K
    arms, and features and coefficients with norms of at most 1, the theorem has

        c = sqrt(d ln(1 + n K prior_std^2 / (d noise_std^2)) + 2 ln(n K)) / noise_std
            + 1 / prior_std.

    Args:
        features: [L, d], a feature vector for each arm.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        prior_std: The prior standard deviation of each coefficient.
        noise_std: The standard deviation of an outcome about its mean.
        horizon: The number of rounds, from which the theorem's `c` follows.
        c: The multiplier of the standard deviation. Give this or `horizon`; this one wins.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    posterior = BayesianLinear(features, prior_std, noise_std)
    slots = as_oracle(oracle).most_arms(posterior.num_arms)
    beta = _confidence_width(c, horizon, slots, posterior.num_features, prior_std, noise_std) ** 2
    return Policy(posterior, UCB(beta), oracle, seed=seed)


def cascade_lin_ts(
    features: ArrayLike, k: int, noise_std: float = 1.0, *, seed: int | None = None
) -> Policy:
    """CascadeLinTS for cascading bandits with item features (Zong et al. 2016).

    An item's score is features[item] . theta, for one draw of theta a round from the posterior of a
    Bayesian linear regression of clicks, with the prior N(0, I).

    Args:
        features: [L, d], a feature vector for each item.
        k: The length of a list.
        noise_std: The standard deviation of an outcome about its mean.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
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
    """CascadeLinUCB for cascading bandits with item features (Zong et al. 2016).

    An item's score is min(mean + c std, 1) under a Bayesian linear regression of clicks, with the
    prior N(0, I). The theorem's c is that of `comb_lin_ucb`, with K = k.

    Args:
        features: [L, d], a feature vector for each item.
        k: The length of a list.
        noise_std: The standard deviation of an outcome about its mean.
        horizon: The number of rounds, from which the theorem's `c` follows.
        c: The multiplier of the standard deviation. Give this or `horizon`; this one wins.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    posterior, oracle = BayesianLinear(features, 1.0, noise_std), TopK(k)
    beta = _confidence_width(c, horizon, k, posterior.num_features, 1.0, noise_std) ** 2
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
    """IMLinUCB for online influence maximization (Wen, Kveton, Valko and Vaswani 2017).

    An edge's score is mean + c std under a Bayesian linear regression of its activations, clipped
    to [0, 1]. For n rounds on V nodes, and features and coefficients with norms of at most 1, the
    theorem has

        c = sqrt(d ln(1 + n E / (d noise_std^2)) + 2 ln(n (V + 1 - k))) / noise_std + 1.

    Args:
        graph: The network, whose E edges are the arms.
        k: The number of seed nodes.
        features: [E, d], a feature vector for each edge; by default `edge_features(graph)`.
        noise_std: The standard deviation of an outcome about its mean.
        horizon: The number of rounds, from which the theorem's `c` follows.
        c: The multiplier of the standard deviation. Give this or `horizon`; this one wins.
        epsilon: The oracle's seeds reach at least 1 - 1/e - epsilon of the best spread.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    posterior, oracle = _edge_model(graph, k, features, noise_std, epsilon)
    sizes = graph.num_edges, posterior.num_features, 1.0, noise_std, graph.num_nodes + 1 - k
    return Policy(posterior, UCB(_confidence_width(c, horizon, *sizes) ** 2), oracle, seed=seed)


def im_lin_ts(
    graph: Graph,
    k: int,
    features: ArrayLike | None = None,
    noise_std: float = 1.0,
    *,
    epsilon: float = 0.1,
    seed: int | None = None,
) -> Policy:
    """Linear Thompson sampling for online influence maximization.

    It has the model and the oracle of `im_lin_ucb`, with one draw of the coefficients a round in
    place of the confidence bound.

    Args:
        graph: The network, whose E edges are the arms.
        k: The number of seed nodes.
        features: [E, d], a feature vector for each edge; by default `edge_features(graph)`.
        noise_std: The standard deviation of an outcome about its mean.
        epsilon: The oracle's seeds reach at least 1 - 1/e - epsilon of the best spread.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    posterior, oracle = _edge_model(graph, k, features, noise_std, epsilon)
    return Policy(posterior, Thompson(), oracle, seed=seed)


def _confidence_width(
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
    seen, most_regret = rounds * slots, rounds * (worst_regret or slots)
    information = d * math.log1p(seen * prior_std**2 / (d * noise_std**2))
    return math.sqrt(information + 2 * math.log(most_regret)) / noise_std + 1 / prior_std


def _edge_model(
    graph: Graph, k: int, features: ArrayLike | None, noise_std: float, epsilon: float
) -> tuple[BayesianLinear, Oracle]:
    oracle = InfluenceMaximization(graph, k, epsilon)
    features = edge_features(graph) if features is None else features
    return BayesianLinear(features, 1.0, noise_std), oracle


def _linear_bandit(
    actions: ArrayLike | int, oracle: Oracle | None, prior_std: float, noise_std: float
) -> tuple[BayesianLinear, Oracle]:
    if not isinstance(actions, Integral):
        return BayesianLinear(actions, prior_std, noise_std), oracle or TopK(1)
    if oracle is not None:
        raise ValueError("with oracle=, give the arms' features [L, d], such as np.eye(L)")
    ball = UnitBall(int(actions))
    check_size((int(actions), int(actions)), CPU)
    return BayesianLinear(np.eye(int(actions)), prior_std, noise_std), ball
