"""Algorithms for combinatorial semi-bandits with independent arms."""

from __future__ import annotations

from bayesband.acquisition.bayesian import Thompson
from bayesband.acquisition.confidence import ESCB, UCB1, BoostedGaussian
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.policies.adaptive.gains import Gain, GainFunction
from bayesband.policies.adaptive.learner import AdaptiveSubmodular
from bayesband.policies.policy import Policy
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma
from bayesband.validation.arrays import as_count, as_scale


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

    Examples:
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

    Examples:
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


def escb(
    num_arms: int,
    oracle: Oracle,
    *,
    log_log: float = 0.0,
    max_outcome: float = 1.0,
    seed: int | None = None,
) -> Policy:
    """Efficient Sampling for Combinatorial Bandits, or ESCB-2 (Combes et al. 2015).

    An action's index is sum(w) + sqrt(f / 2 sum(1 / N)) over its arms' sample means w and counts N,
    with f = ln t + log_log ln ln t. The best is exact for `Enumerated`; see `ESCB` for the others.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best set for given scores, such as `Enumerated` or `ShortestPath`.
        log_log: The theorem has 4 K; the default is the practical choice.
        max_outcome: Outcomes lie in [0, max_outcome]. It multiplies the bonus.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> policy = bb.algorithms.escb(4, bb.Enumerated([[0, 1], [2, 3]]), seed=0)
        >>> policy.tell([0, 1], [1, 1])
        >>> policy.ask()
        tensor([2, 3])
    """
    return _hoeffding(num_arms, oracle, ESCB(log_log, max_outcome=max_outcome), seed)


def bg_cts(
    num_arms: int,
    oracle: Oracle,
    noise_std: float = 0.5,
    *,
    slack: float = 0.0,
    seed: int | None = None,
) -> Policy:
    """Boosted Gaussian Combinatorial Thompson Sampling, or BG-CTS (Zhang and Combes 2024).

    An arm's score is a draw from N(w, g noise_std^2 / N), for its sample mean w and count N. The
    boost g grows with the size of an action, which keeps regret polynomial in it; see
    `BoostedGaussian`.

    Args:
        num_arms: The number of arms, L.
        oracle: Finds the best action for given scores, such as `TopK` or `ShortestPath`.
        noise_std: The sub-Gaussian scale of an outcome, which is 1/2 for any in [0, 1].
        slack: The paper's lambda; 0 is that of its experiments.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    posterior, std = NormalGamma(num_arms), as_scale(noise_std, "noise_std")
    rule = BoostedGaussian(as_oracle(oracle).most_arms(num_arms), std, slack)
    return Policy(posterior, rule, oracle, seed=seed)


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


def _hoeffding(num_arms: int, oracle: Oracle, acquisition: UCB1 | ESCB, seed: int | None) -> Policy:
    posterior = BetaBernoulli(num_arms) if acquisition.max_outcome == 1 else NormalGamma(num_arms)
    return Policy(posterior, acquisition, oracle, seed=seed)
