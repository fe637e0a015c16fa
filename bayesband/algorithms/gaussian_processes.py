"""Algorithms over a Gaussian process on a finite pool."""

from __future__ import annotations

from typing import Any

from bayesband.acquisition.bayesian import UCB, Thompson
from bayesband.acquisition.schedules import FinitePool
from bayesband.oracles.top_k import TopK
from bayesband.policies.policy import Policy
from bayesband.posteriors.gp.posterior import GaussianProcess
from bayesband.validation.arrays import ArrayLike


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

    Examples:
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
