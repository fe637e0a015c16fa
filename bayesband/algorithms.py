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
    """CascadeUCB1 for cascading bandits (Kveton, Szepesvari, Wen and Ashkan 2015).

    It lists the k items with the greatest w + sqrt(1.5 ln(t - 1) / N), and observes them through
    the first click. w is an item's sample mean, N its number of observations and t the round.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        order: "best_first", "worst_first", or a permutation of range(k) that puts the i-th best
            item at position `order[i]`.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_items), UCB1(), TopK(k, order=order), Cascade(), seed=seed)


def cascade_kl_ucb(
    num_items: int, k: int, *, order: str = "best_first", seed: int | None = None
) -> Policy:
    """CascadeKL-UCB for cascading bandits (Kveton, Szepesvari, Wen and Ashkan 2015).

    An item's score is the largest q with N kl(w, q) <= ln t + 3 ln ln t, where w is an item's
    sample mean, N its number of observations and t the round. The k best are listed, and observed
    through the first click.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        order: "best_first", "worst_first", or a permutation of range(k) that puts the i-th best
            item at position `order[i]`.
        seed: Seed of the policy's random stream; by default a fresh one.

    Example:
        >>> policy = bb.algorithms.cascade_kl_ucb(num_items=16, k=4, seed=0)
        >>> shown = policy.ask()
        >>> policy.tell(shown, [0, 1, 0, 0])  # a click on the second item
        >>> shown.shape
        torch.Size([4])
    """
    return Policy(BetaBernoulli(num_items), KLUCB(), TopK(k, order=order), Cascade(), seed=seed)


def cascade_ucb_v(num_items: int, k: int, *, seed: int | None = None) -> Policy:
    """CascadeUCB-V, a variance-aware UCB for cascading bandits (Vial et al. 2022).

    An item's score is w + sqrt(4 w (1 - w) u) + 6 u, with u = ln t / N. w is an item's sample mean,
    N its number of observations and t the round.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_items), UCBV(), TopK(k), Cascade(), seed=seed)


def ts_cascade(num_items: int, k: int, *, seed: int | None = None) -> Policy:
    """TS-Cascade, Thompson sampling for cascading bandits (Cheung, Tan and Zhong 2019).

    An item's score is w + Z max(sqrt(w (1 - w) u), u), with u = ln(t + 1) / (N + 1) and one
    standard normal Z a round for all items. w is an item's sample mean, N its number of
    observations and t the round.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_items), CascadeThompson(), TopK(k), Cascade(), seed=seed)


def dcm_kl_ucb(
    num_items: int, k: int, *, order: str | Sequence[int] = "best_first", seed: int | None = None
) -> Policy:
    """dcmKL-UCB for the dependent click model (Katariya et al. 2016).

    It scores items as `cascade_kl_ucb` does, and observes them through the last of any number of
    clicks.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        order: The positions, from that where a click is most likely to satisfy the user to the
            least; or "best_first" or "worst_first".
        seed: Seed of the policy's random stream; by default a fresh one.
    """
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
    """Learning with Linear Rewards, or LLR (Gai, Krishnamachari and Jain 2012).

    An arm's score is w + sqrt((k + 1) ln t / N), where w is an arm's sample mean, N its number of
    observations and t the round. A minimising oracle gets the lower bound, which is the paper's
    LLC. Actions may be fractional.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        k: The most arms that an action uses; by default as the oracle tells.
        max_outcome: Outcomes lie in [0, max_outcome]. It multiplies the confidence radius.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    k = as_oracle(oracle).most_arms(num_arms) if k is None else as_count(k, "k")
    return _hoeffding(num_arms, oracle, UCB1(k + 1, lag=0, max_outcome=max_outcome), seed)


def cucb(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """Combinatorial UCB, or CUCB (Chen, Wang and Yuan 2013).

    An arm's score is w + sqrt(1.5 ln t / N), where w is an arm's sample mean, N its number of
    observations and t the round. The oracle may be approximate, as those for coverage and influence
    are.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        max_outcome: Outcomes lie in [0, max_outcome]. It multiplies the confidence radius.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return _hoeffding(num_arms, oracle, UCB1(lag=0, max_outcome=max_outcome), seed)


def omm(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """Optimistic Matroid Maximization, or OMM (Kveton et al. 2014).

    An arm's score is w + sqrt(2 ln(t - 1) / N), where w is an arm's sample mean, N its number of
    observations and t the round.

    Args:
        num_arms: The number of arms, L.
        oracle: That of a matroid, such as `SpanningTree`, `PartitionMatroid` or `TopK`.
        max_outcome: Outcomes lie in [0, max_outcome]. It multiplies the confidence radius.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return _hoeffding(num_arms, oracle, UCB1(2.0, max_outcome=max_outcome), seed)


def comb_ucb1(
    num_arms: int, oracle: Oracle, *, max_outcome: float = 1.0, seed: int | None = None
) -> Policy:
    """CombUCB1 for combinatorial semi-bandits (Kveton, Wen, Ashkan and Szepesvari 2015).

    An arm's score is w + sqrt(1.5 ln(t - 1) / N), where w is an arm's sample mean, N its number of
    observations and t the round. A minimising oracle gets the lower bound.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        max_outcome: Outcomes lie in [0, max_outcome]. It multiplies the confidence radius.
        seed: Seed of the policy's random stream; by default a fresh one.

    Example:
        >>> roads = bb.Graph([("a", "b"), ("b", "c"), ("a", "c")])
        >>> policy = bb.algorithms.comb_ucb1(3, bb.ShortestPath(roads, "a", "c"), seed=0)
        >>> policy.tell([2], [0.9])  # the direct road was costly, so the others are tried
        >>> roads.endpoints(policy.ask())
        [('a', 'b'), ('b', 'c')]
    """
    return _hoeffding(num_arms, oracle, UCB1(max_outcome=max_outcome), seed)


def comb_ts(num_arms: int, oracle: Oracle, *, seed: int | None = None) -> Policy:
    """Combinatorial Thompson sampling, or CTS (Wang and Chen 2018).

    An arm's score is an independent draw from its Beta posterior, under a Beta(1, 1) prior. An
    outcome between 0 and 1 counts as that fraction of a success, not as a coin toss. With large
    actions this algorithm can stay on a bad one for good.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        seed: Seed of the policy's random stream; by default a fresh one.

    Example:
        >>> policy = bb.algorithms.comb_ts(10, bb.TopK(3), seed=0)
        >>> arms = policy.ask()
        >>> policy.tell(arms, [1, 0, 1])
        >>> arms.shape
        torch.Size([3])
    """
    return Policy(BetaBernoulli(num_arms), Thompson(), oracle, seed=seed)


def shared_ts(num_arms: int, oracle: Oracle, *, seed: int | None = None) -> Policy:
    """Combinatorial Thompson sampling with one shared draw (Jin et al. 2026).

    An arm's score is the quantile of its Beta posterior at one uniform number a round, so all the
    arms of an action are optimistic together.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_arms), Thompson(shared=True), oracle, seed=seed)


def oasm(
    num_items: int, gain: Gain | GainFunction, k: int, *, seed: int | None = None
) -> AdaptiveSubmodular:
    """Optimistic Adaptive Submodular Maximization, or OASM (Gabillon et al. 2013).

    Each pick is the unused item with the greatest (w + sqrt(2 ln(t - 1) / N)) x gain, and its 0/1
    state is seen before the next. w is an item's mean state, N its number of observations and t the
    episode.

    Args:
        num_items: The number of items, L.
        gain: A `CoverageGain`, or a function `gain(items, states)` of the episode so far that gives
            [L]: what each item would add if its state were 1.
        k: The number of picks in an episode.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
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
    """Adversarial online shortest paths (Gyorgy, Linder, Lugosi and Ottucsak 2007).

    It draws a route by exponential weights, mixed with a set of routes that covers every edge, and
    learns from the losses in [0, 1] of the edges travelled.

    Args:
        dag: A directed graph with no cycle, whose edges are the arms.
        source: The node where routes start.
        target: The node where routes end.
        horizon: The number of rounds, for which the learning rate and the exploration are tuned.
        delta: The paper's regret bound holds with probability 1 - delta.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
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
    """LinUCB with the confidence ellipsoid of OFUL (Abbasi-Yadkori, Pal and Szepesvari 2011).

    It plays the action a with the greatest a . theta + rho sqrt(a' V^-1 a), and is told one reward.
    theta is the ridge estimate, V = ridge I + sum a a', and

        rho = noise_std sqrt(ln(det V / ridge^d) + 2 ln(1 / delta)) + norm_bound sqrt(ridge).

    Args:
        actions: [L, d] action vectors, of which `ask` gives a row number; or the dimension d of the
            unit ball, on which it gives a vector.
        noise_std: The sub-Gaussian scale of a reward's noise.
        norm_bound: A bound on the norm of the true coefficients.
        ridge: The penalty of the ridge regression.
        delta: The ellipsoid holds the coefficients in every round with probability 1 - delta.
        seed: Seed of the policy's random stream; by default a fresh one.

    Example:
        >>> policy = bb.algorithms.lin_ucb(np.eye(2), noise_std=0.1, seed=0)
        >>> policy.tell([0], -1.0)
        >>> policy.ask()
        tensor([1])
    """
    prior_std = as_scale(noise_std, "noise_std") / math.sqrt(as_scale(ridge, "ridge"))
    posterior, oracle = _linear_bandit(actions, prior_std, noise_std)
    acquisition = OFULOnTheBall if oracle.fractional else OFUL
    return Policy(posterior, acquisition(delta, norm_bound), oracle, Total(), seed=seed)


def lin_ts(
    actions: ArrayLike | int,
    noise_std: float = 1.0,
    *,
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
    """CombLinTS for semi-bandits with linear generalisation (Wen, Kveton and Ashkan 2015).

    An arm's score is features[arm] . theta, for one draw of theta a round from the posterior of a
    Bayesian linear regression.

    Args:
        features: [L, d], a feature vector for each arm.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        prior_std: The prior standard deviation of each coefficient.
        noise_std: The standard deviation of an outcome about its mean.
        seed: Seed of the policy's random stream; by default a fresh one.

    Example:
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
    """GP-UCB on a finite pool (Srinivas et al. 2010).

    It plays the candidate with the greatest mean + sqrt(beta) std under a Gaussian process. In
    round t,

        beta = scale 2 ln(L t^2 pi^2 / (6 delta)).

    Args:
        candidates: [L, d] or [L], the points to choose from.
        kernel: A GPyTorch kernel, which stays as given. By default a Matérn 5/2 kernel is learned.
        noise_std: The standard deviation of an outcome about its mean; learned by default.
        delta: At `scale=1`, the paper's regret bound holds with probability 1 - delta.
        scale: Multiplies the theorem's beta; the paper's own experiments use 0.2.
        maximize: Whether greater outcomes are better.
        seed: Seed of the policy's random stream; by default a fresh one.

    Example:
        >>> points = np.linspace(0, 1, 20)
        >>> policy = bb.algorithms.gp_ucb(points, scale=0.2, seed=0)
        >>> arm = policy.ask()
        >>> policy.tell(arm, [np.sin(6 * points[int(arm)])])
        >>> arm.shape
        torch.Size([1])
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
    """Gaussian process Thompson sampling on a finite pool (Russo and Van Roy 2014).

    It plays the best candidate under one joint draw from the posterior.

    Args:
        candidates: [L, d] or [L], the points to choose from.
        kernel: A GPyTorch kernel, which stays as given. By default a Matérn 5/2 kernel is learned.
        noise_std: The standard deviation of an outcome about its mean; learned by default.
        maximize: Whether greater outcomes are better.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    posterior = GaussianProcess(candidates, kernel, noise_std)
    return Policy(posterior, Thompson(), TopK(1, maximize), seed=seed)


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


def _hoeffding(num_arms: int, oracle: Oracle, acquisition: UCB1, seed: int | None) -> Policy:
    posterior = BetaBernoulli(num_arms) if acquisition.max_outcome == 1 else NormalGamma(num_arms)
    return Policy(posterior, acquisition, oracle, seed=seed)


def _linear_bandit(
    actions: ArrayLike | int, prior_std: float, noise_std: float
) -> tuple[BayesianLinear, Oracle]:
    if not isinstance(actions, Integral):
        return BayesianLinear(actions, prior_std, noise_std), TopK(1)
    ball = UnitBall(int(actions))
    check_size((int(actions), int(actions)), CPU)
    return BayesianLinear(np.eye(int(actions)), prior_std, noise_std), ball
