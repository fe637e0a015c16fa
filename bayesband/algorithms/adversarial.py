"""Algorithms for outcomes that an adversary chooses."""

from __future__ import annotations

import math
from collections.abc import Hashable

from bayesband.graph import Graph
from bayesband.oracles.base import Oracle
from bayesband.oracles.top_k import TopK
from bayesband.policies.adversarial import FTPL, AdversarialPath, Exp3M, HybridFTRL
from bayesband.policies.adversarial.top_k import as_top_k
from bayesband.validation.arrays import as_count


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


def ftpl(
    num_arms: int, oracle: Oracle, *, horizon: int | None = None, seed: int | None = None
) -> FTPL:
    """Follow the perturbed leader with geometric resampling (Neu and Bartok 2013); see `FTPL`.

    Args:
        num_arms: The number of arms, L.
        oracle: Any whose actions are worth the sum of their arms. Outcomes are in [0, 1]: losses if
            it minimises, and gains if it maximises.
        horizon: The number of rounds, for which the noise and the cap on redraws are tuned. Without
            it both grow with the root of the round.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> policy = bb.algorithms.ftpl(9, bb.Matching(3, 3), seed=0)
        >>> first, second = policy.ask(), policy.ask()
        >>> policy.tell(second, [1.0, 0.0, 0.5])  # asks may be told in any order
        >>> policy.tell(first, [0.0, 0.0, 1.0])
    """
    return FTPL(num_arms, oracle, horizon=horizon, seed=seed)


def exp3m(
    num_arms: int,
    k: int | TopK,
    *,
    horizon: int | None = None,
    gamma: float | None = None,
    seed: int | None = None,
) -> Exp3M:
    """Exp3.M for adversarial multiple plays (Uchiya, Nakamura and Kudo 2010); see `Exp3M`.

    The theorem has gamma = min(1, sqrt(L ln(L / k) / ((e - 1) k horizon))).

    Args:
        num_arms: The number of arms, L.
        k: How many are played, for gains in [0, 1]; or a `TopK`, which may minimise losses.
        horizon: The number of rounds, from which the theorem's `gamma` follows.
        gamma: The share of uniform exploration. Give this or `horizon`; this one wins.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    if gamma is None:
        if horizon is None:
            raise ValueError("give horizon= for the paper's exploration, or that itself, gamma=")
        ratio = as_count(num_arms, "num_arms") / as_top_k(k).k
        square = ratio * math.log(ratio) / ((math.e - 1) * as_count(horizon, "horizon"))
        gamma = math.sqrt(square) if 0 < square < 1 else 1.0
    return Exp3M(num_arms, k, gamma, seed=seed)


def hybrid_ftrl(num_arms: int, k: int | TopK, *, seed: int | None = None) -> HybridFTRL:
    """The best-of-both-worlds learner of Zimmert, Luo and Wei (2019); see `HybridFTRL`.

    Args:
        num_arms: The number of arms, L.
        k: How many are played, for gains in [0, 1]; or a `TopK`, which may minimise losses.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return HybridFTRL(num_arms, k, seed=seed)
