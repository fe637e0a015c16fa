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
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.validation.alignment import by_rows
from bayesband.validation.arrays import ArrayLike, as_count, as_indices, as_mask, check_arms


def _greedy(
    posterior: GaussianPosterior,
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
    if not isinstance(posterior, GaussianPosterior):
        raise ValueError(f"this needs a Gaussian posterior, not {type(posterior).__name__}")
    pending, shape = as_indices(pending, "pending").ravel(), (posterior.num_arms,)
    check_arms(pending, posterior.num_arms)
    pending = pending[pending >= 0].astype(np.int64)
    available = by_rows(available, posterior.arm_names(), "available")
    closed = np.zeros(shape, bool) if available is None else ~as_mask(available, "available", shape)
    closed[pending] = True
    if distinct and n > (left := (~closed).sum()):
        raise ValueError(f"{n} arms were asked for, but only {left} are available")

    belief, device = posterior.snapshot(), posterior.device
    arms, gains = allocate((n,), device, torch.int64), allocate((n,), device)
    is_closed = torch.tensor(closed, device=device)
    for step in range(n):
        belief.update(pending, belief.mean[pending])
        scores = torch.as_tensor(acquisition_value(belief), device=device)
        if not scores.isfinite().all():
            raise ValueError("the acquisition gave a score that is NaN or infinite")
        pending = arm = int(scores.masked_fill(is_closed, -math.inf).argmax())
        arms[step], is_closed[arm] = arm, distinct
        gains[step] = 0.5 * math.log1p(belief.variance[arm] / belief.noise_std.square())
    return arms, gains.cumsum(0)


def select_batch(
    posterior: GaussianPosterior,
    acquisition: Callable[..., Any],
    n: int,
    *,
    pending: ArrayLike = (),
    available: ArrayLike | None = None,
    maximize: bool = True,
    t: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """n distinct arms [n], each the best once the `pending` and earlier ones count as measured."""

    def acquisition_value(belief: GaussianPosterior) -> Tensor:
        scores = acquisition(belief, t=t, maximize=maximize, generator=generator)
        return scores if maximize else -scores

    return _greedy(posterior, as_count(n, "n"), acquisition_value, available, pending)[0]


def place_sensors(
    posterior: GaussianPosterior, k: int, *, available: ArrayLike | None = None
) -> tuple[Tensor, Tensor]:
    """k distinct arms [k] chosen greedily for information, and the gain in nats after each, [k].

    The gain is at least 1 - 1/e of the most that any k arms give.
    """
    return _greedy(posterior, as_count(k, "k"), available=available)


def information_bound(posterior: GaussianPosterior, rounds: int) -> Tensor:
    """Bounds [rounds] on gamma_t, the most that t = 1, 2, ... observations can tell."""
    return _greedy(posterior, as_count(rounds, "rounds"), distinct=False)[1] / (1 - 1 / math.e)
