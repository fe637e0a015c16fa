"""Algorithms for means that change."""

from __future__ import annotations

import math

from bayesband.acquisition.restarted import RestartedKLUCB
from bayesband.oracles.base import Oracle
from bayesband.oracles.top_k import TopK
from bayesband.policies.policy import Policy
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.restarts import GLR
from bayesband.validation.arrays import as_count


def glr_klucb(
    num_arms: int,
    oracle: Oracle | None = None,
    *,
    horizon: int,
    changes: int = 1,
    restart: str = "local",
    c: float = 3.0,
    seed: int | None = None,
) -> Policy:
    """GLR-klUCB for piecewise-stationary bandits (Besson and Kaufmann 2019).

    It is kl-UCB on the outcomes since each arm's last restart, which a `GLR` test brings about. It
    is tuned as in chapter 6 of Besson's thesis. With C = changes for global restarts and L changes
    for local ones, the test has delta = 1 / sqrt(C horizon) and runs after every tenth outcome, and
    about 0.05 sqrt(C ln(horizon) / horizon) of the rounds explore at random.

    Args:
        num_arms: The number of arms, L. Outcomes are in [0, 1].
        oracle: Finds the best action for given scores; by default one arm, as in the paper.
        horizon: The number of rounds.
        changes: About how many change points there are in them.
        restart: "local" for the arm that has changed, or "global" for all.
        c: The index allows a divergence of c ln(rounds since the restart). The authors' code has 3,
            which gives their published regret; 1 gives less.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> policy = bb.algorithms.glr_klucb(2, horizon=1000, seed=0)
        >>> policy.tell([[0]] * 60, [[1]] * 50 + [[0]] * 10)
        >>> policy.posterior.counts.tolist()
        [0.0, 0.0]
    """
    posterior, horizon = BetaBernoulli(num_arms), as_count(horizon, "horizon")
    changes = as_count(changes, "changes") * (num_arms if restart == "local" else 1)
    test = GLR((changes * horizon) ** -0.5, restart, every=10, keep_recent=False)
    index = RestartedKLUCB(c, min(0.05 * math.sqrt(changes * math.log(horizon) / horizon), 1.0))
    return Policy(posterior, index, oracle or TopK(1), restarts=test, seed=seed)
