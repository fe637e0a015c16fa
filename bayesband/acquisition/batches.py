"""Choosing several arms before any outcome is known, each in the light of the earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate
from bayesband.posteriors.base import Posterior, as_posterior
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.validation.alignment import by_rows
from bayesband.validation.arrays import (
    LARGEST,
    ArrayLike,
    as_count,
    as_indices,
    as_mask,
    check_arms,
)


def _greedy(
    posterior: Posterior,
    n: int,
    acquisition_value: Callable[[GaussianPosterior], Tensor] = attrgetter("variance"),
    available: ArrayLike | None = None,
    pending: ArrayLike = (),
    distinct: bool = True,
) -> tuple[Tensor, Tensor]:
    """n arms [n], and the information gain [n] of those so far.

    A copy of the posterior takes each arm's own mean as its outcome (the kriging believer), which
    leaves the means as they are and lowers the variances just as the real outcome will.
    """
    believer, device = as_posterior(posterior)._believer(), posterior.device
    pending, shape = as_indices(pending, "pending").ravel(), (posterior.num_arms,)
    check_arms(pending, posterior.num_arms)
    pending = pending[pending >= 0].astype(np.int64)
    available = by_rows(available, posterior.arm_names(), "available")
    closed = np.zeros(shape, bool) if available is None else ~as_mask(available, "available", shape)
    closed[pending] = True
    if distinct and n > (left := (~closed).sum()):
        raise ValueError(f"{n} arms were asked for, but only {left} are available")

    arms, gains = allocate((n,), device, torch.int64), allocate((n,), device)
    is_closed = torch.tensor(closed, device=device)
    for step in range(n):
        believer.update(pending, believer.mean[pending])
        scores = torch.as_tensor(acquisition_value(believer), device=device)
        if (is_bad := ~scores.isfinite()).any():
            raise ValueError(
                f"the acquisition gave arm {int(is_bad.nonzero()[0])} a NaN or infinite score"
            )
        pending = arm = int(scores.masked_fill(is_closed, -math.inf).argmax())
        arms[step], is_closed[arm] = arm, distinct
        gains[step] = 0.5 * math.log1p(believer.variance[arm] / believer.noise_std.square())
    return arms, gains.cumsum(0)


def select_batch(
    posterior: Posterior,
    acquisition: Callable[..., Any],
    n: int,
    *,
    pending: ArrayLike = (),
    available: ArrayLike | None = None,
    maximize: bool = True,
    t: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A batch of distinct arms to measure together, chosen greedily by the kriging believer.

    Each arm is the best once the pending and earlier ones count as measured at their posterior
    means. That lowers the variance near them, and so spreads the batch out.

    Args:
        posterior: An unbatched `GaussianProcess` or `BayesianLinear`, which is left unchanged. A
            `PyroPosterior` is taken as the normal one with its means and covariance.
        acquisition: Scores the arms, such as `ExpectedImprovement()` or `UCB(2.0)`.
        n: How many arms to choose.
        pending: [M], arms whose outcomes are still awaited. They are not chosen again.
        available: [L], true for the arms that may be chosen. By default all.
        maximize: Whether high outcomes are sought, or low ones.
        t: The round, for an acquisition that depends on it.
        generator: For an acquisition that draws. By default the draws are not repeatable.

    Returns:
        The arms [n], in the order in which they were chosen.

    Examples:
        >>> covariance = [[1.0, 0.99, 0.0], [0.99, 1.0, 0.0], [0.0, 0.0, 1.0]]
        >>> posterior = bb.GaussianProcess.from_covariance([0.2, 0.1, 0.0], covariance, 0.1)
        >>> bb.select_batch(posterior, bb.UCB(2.0), 2)  # arm 1 would nearly repeat arm 0
        tensor([0, 2])
    """

    def acquisition_value(believer: GaussianPosterior) -> Tensor:
        scores = acquisition(believer, t=t, maximize=maximize, generator=generator)
        if getattr(acquisition, "allows_infinity", False):
            scores = scores.clamp(-LARGEST, LARGEST)
        return scores if maximize else -scores

    return _greedy(posterior, as_count(n, "n"), acquisition_value, available, pending)[0]


def place_sensors(
    posterior: GaussianPosterior, k: int, *, available: ArrayLike | None = None
) -> tuple[Tensor, Tensor]:
    """Sensor placement: k distinct arms, chosen greedily for their information gain.

    Each is the arm of the greatest variance, given the earlier ones, and gains
    ln(1 + variance / noise_std^2) / 2. The total is at least 1 - 1/e of the most that k arms give.

    Args:
        posterior: An unbatched `GaussianProcess` or `BayesianLinear`, which is left unchanged.
        k: How many arms to choose.
        available: [L], true for the arms that may be chosen. By default all.

    Returns:
        The arms [k], and the total gain in nats after each, [k].
    """
    return _greedy(posterior, as_count(k, "k"), available=available)


def information_bound(posterior: GaussianPosterior, rounds: int) -> Tensor:
    """Upper bounds on the maximum information gain gamma_t of GP-UCB (Srinivas et al. 2010).

    Each is the gain of t greedy observations, which may repeat an arm, divided by 1 - 1/e.

    Args:
        posterior: An unbatched `GaussianProcess` or `BayesianLinear`, which is left unchanged.
        rounds: The last t.

    Returns:
        [rounds], in nats, for t = 1, 2, ...
    """
    return _greedy(posterior, as_count(rounds, "rounds"), distinct=False)[1] / (1 - 1 / math.e)
