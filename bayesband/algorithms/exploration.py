"""Algorithms for pure exploration, which seek the best action with few samples."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from bayesband.acquisition.exploration import CLUCB, TopTwoThompson
from bayesband.oracles.base import Oracle
from bayesband.policies.identifier import Identifier, posterior_for
from bayesband.validation.arrays import ArrayLike


def clucb(
    num_arms: int,
    oracle: Oracle,
    confidence: float = 0.95,
    *,
    tolerance: float = 0.0,
    outcome_range: tuple[float, float] | None = None,
    noise_std: float | None = None,
    weights: ArrayLike | None = None,
    labels: Iterable[Hashable] | None = None,
    seed: int | None = None,
) -> Identifier:
    """Combinatorial lower-upper confidence bounds, or CLUCB (Chen, Lin, King, Lyu and Chen 2014).

    See `CLUCB`. With no `outcome_range` or `noise_std`, its promise holds for outcomes that take
    two values, such as 0 and 1, and for normal ones in any unit. An arm whose outcomes are all or
    nearly the same is then sampled until a jump of probability 1/1,000 would have shown.

    Args:
        num_arms: The number of arms, L.
        oracle: An exact one, such as `TopK` or `ShortestPath`.
        confidence: The probability, from 0.5 to below 1, that it never stops on a wrong answer.
        tolerance: An answer within this of the best action's value is right.
        outcome_range: (low, high), if outcomes are known to lie there.
        noise_std: Their noise, if it is known to be sub-Gaussian with at most this scale.
        weights: Known multipliers [L] of the arms' means, such as prices.
        labels: The arms' ids [L].
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    rule = CLUCB(confidence, tolerance=tolerance, outcome_range=outcome_range, noise_std=noise_std)
    posterior = posterior_for(rule, num_arms)
    return Identifier(posterior, rule, oracle, weights=weights, labels=labels, seed=seed)


def top_two_ts(
    num_arms: int,
    oracle: Oracle,
    confidence: float = 0.95,
    *,
    tolerance: float = 0.0,
    outcome_range: tuple[float, float] | None = None,
    noise_std: float | None = None,
    weights: ArrayLike | None = None,
    labels: Iterable[Hashable] | None = None,
    seed: int | None = None,
) -> Identifier:
    """Top-two Thompson sampling (Russo 2016), with the answer and the stopping rule of `clucb`.

    See `TopTwoThompson`. It draws from Beta posteriors if the `outcome_range` is (0, 1), and else
    from Normal-Gamma ones.

    Args:
        num_arms: The number of arms, L.
        oracle: An exact one, such as `TopK` or `ShortestPath`.
        confidence: The probability, from 0.5 to below 1, that it never stops on a wrong answer.
        tolerance: An answer within this of the best action's value is right.
        outcome_range: (low, high), if outcomes are known to lie there.
        noise_std: Their noise, if it is known to be sub-Gaussian with at most this scale.
        weights: Known multipliers [L] of the arms' means, such as prices.
        labels: The arms' ids [L].
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    rule = TopTwoThompson(
        confidence, tolerance=tolerance, outcome_range=outcome_range, noise_std=noise_std
    )
    posterior = posterior_for(rule, num_arms)
    return Identifier(posterior, rule, oracle, weights=weights, labels=labels, seed=seed)
