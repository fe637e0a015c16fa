"""Choosing several arms before any outcome is known, each in the light of the earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import islice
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
    merit: Callable[[GaussianPosterior], Tensor],
    allowed: np.ndarray | None,
    pending: np.ndarray,
) -> Iterator[tuple[int, float]]:
    """Arms with their information gains. With `allowed=None` an arm may come again.

    A copy of the posterior takes each arm's own mean as its outcome, which leaves the means as they
    are and lowers the variances just as the real outcome will.
    """
    belief = posterior.snapshot()
    belief.update(pending, belief.mean[pending])
    closed = None if allowed is None else torch.tensor(~allowed, device=belief.device)
    while True:
        scores = torch.as_tensor(merit(belief), device=belief.device)
        if not scores.isfinite().all():
            raise ValueError("the acquisition gave a score that is NaN or infinite")
        arm = int((scores if closed is None else scores.masked_fill(closed, -math.inf)).argmax())
        yield arm, 0.5 * math.log1p(belief.variance[arm] / belief.noise_std.square())
        if closed is not None:
            closed[arm] = True
        belief.update(arm, belief.mean[arm])


def _open_arms(
    posterior: GaussianPosterior, n: int, available: ArrayLike | None, pending: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """The mask of arms that may be chosen, and the pending arms."""
    if not isinstance(posterior, GaussianPosterior):
        raise ValueError(f"this needs a Gaussian posterior, not {type(posterior).__name__}")
    pending, shape = as_indices(pending, "pending").ravel(), (posterior.num_arms,)
    check_arms(pending, posterior.num_arms)
    pending = pending[pending >= 0].astype(np.int64)
    available = by_rows(available, posterior.arm_names(), "available")
    allowed = (
        np.ones(shape, bool) if available is None else as_mask(available, "available", shape).copy()
    )
    allowed[pending] = False
    if n > allowed.sum():
        raise ValueError(f"{n} arms were asked for, but only {allowed.sum()} are available")
    return allowed, pending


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

    def merit(belief: GaussianPosterior) -> Tensor:
        scores = acquisition(belief, t=t, maximize=maximize, generator=generator)
        return scores if maximize else -scores

    picks = _greedy(posterior, merit, *_open_arms(posterior, as_count(n, "n"), available, pending))
    return torch.tensor([arm for arm, _ in islice(picks, n)], device=posterior.device)


def place_sensors(
    posterior: GaussianPosterior, k: int, *, available: ArrayLike | None = None
) -> tuple[Tensor, Tensor]:
    """k distinct arms [k] chosen greedily for information, and the gain in nats after each, [k].

    The gain is at least 1 - 1/e of the most that any k arms give.
    """
    picks = _greedy(posterior, _variance, *_open_arms(posterior, as_count(k, "k"), available, ()))
    arms, gains = zip(*islice(picks, k), strict=True)
    device = posterior.device
    return torch.tensor(arms, device=device), torch.tensor(np.cumsum(gains), device=device)


def information_bound(posterior: GaussianPosterior, rounds: int) -> Tensor:
    """Bounds [rounds] on gamma_t, the most that t = 1, 2, ... observations can tell."""
    pending = _open_arms(posterior, 1, None, ())[1]
    gains = allocate((as_count(rounds, "rounds"),), posterior.device)
    for t, (_, gain) in enumerate(islice(_greedy(posterior, _variance, None, pending), rounds)):
        gains[t] = gain
    return gains.cumsum(0) / (1 - 1 / math.e)


def _variance(belief: GaussianPosterior) -> Tensor:
    return belief.variance
