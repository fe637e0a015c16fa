"""Ready hierarchical models, in which the arms of a group share a learned prior.

The groups' priors are in turn drawn towards each other, as far as the data suggest.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband import scalar
from bayesband.backend.program import Program
from bayesband.backend.random import Rng
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.conjugate.base import Conjugate
from bayesband.posteriors.conjugate.beta_bernoulli import SHAPE_RANGE, BetaBernoulli
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma
from bayesband.posteriors.pyro.grouped import Grouped
from bayesband.posteriors.removed import KeepsRemoved
from bayesband.validation.arrays import NON_NEGATIVE


class HierarchicalBernoulli(Grouped, BetaBernoulli):  # type: ignore[misc]
    """A hierarchical Beta-Bernoulli model: the arms of a group share a learned prior.

    The groups' priors are in turn drawn towards each other, as far as the data suggest. They start
    flat, and are fitted with Pyro. `prior` gives alpha and beta.

    Args:
        num_arms: L.
        groups: Any labels [L]; by default all arms are one group.
        refit_growth: It is refitted whenever the data have grown by this factor; with `None`, only
            on `refit()`.
        seed: Of the fits.
    """

    _per_run = _by_group = ("_prior_alpha", "_prior_beta")

    def __init__(
        self, num_arms: int, groups: Any = None, *, refit_growth: float | None = 1.5, seed: int = 0
    ) -> None:
        super().__init__(num_arms)
        self._start_groups(groups, refit_growth, seed)
        self._pooled = "_counts", "_sums"

    def _fit(self, search: Any, *pooled: np.ndarray) -> tuple[np.ndarray, ...]:
        from bayesband.posteriors.pyro.shared_prior import fit_beta

        *shapes, guide = fit_beta(search, *pooled)
        return *(it.clip(*SHAPE_RANGE) for it in shapes), guide


class Gamma:
    outcome_range = NON_NEGATIVE

    @staticmethod
    @routine
    def parameters(count: float, total: float, shape: float, rate: float) -> tuple[float, float]:
        return shape + total, rate + count

    @staticmethod
    @routine
    def mean(shape: float, rate: float) -> float:
        return shape / rate

    @staticmethod
    @routine
    def variance(shape: float, rate: float) -> float:
        return shape / (rate * rate)

    @staticmethod
    @routine
    def quantile(shape: float, rate: float, q: float) -> float:
        return scalar.gamma_quantile(shape, q) / rate

    @staticmethod
    @routine
    def sample(shape: float, rate: float, rng: Rng) -> float:
        return scalar.gamma(rng, shape) / rate


class HierarchicalPoisson(Grouped, KeepsRemoved, Conjugate):  # type: ignore[misc]
    """A hierarchical Gamma-Poisson model for counts: the arms of a group share a learned prior.

    Counts may be of any size, since the first outcome already brings a fit. Until then the prior
    is vague. `prior` gives its shape and rate.

    Args:
        num_arms: L.
        groups: Any labels [L]; by default all arms are one group.
        refit_growth: It is refitted whenever the data have grown by this factor; with `None`, only
            on `refit()`.
        seed: Of the fits.

    Examples:
        >>> posterior = bb.HierarchicalPoisson(6, list("aaabbb"))
        >>> posterior.update([0, 1, 3, 4] * 5, [30, 34, 2, 3] * 5)
        >>> bool(posterior.mean[2] > 2 * posterior.mean[5])  # neither has been tried
        True
    """

    _per_run = _by_group = ("_prior_shape", "_prior_rate")
    _first_fit = 1.0

    def __init__(
        self, num_arms: int, groups: Any = None, *, refit_growth: float | None = 1.5, seed: int = 0
    ) -> None:
        super().__init__(Gamma, num_arms, shape=0.5, rate=1e-6)
        self._start_groups(groups, refit_growth, seed)
        self._pooled = "_counts", "_sums"

    def _fit(self, search: Any, *pooled: np.ndarray) -> tuple[np.ndarray, ...]:
        from bayesband.posteriors.pyro.shared_prior import fit_gamma

        return fit_gamma(search, *pooled)


@routine
def _by_fit(
    run: int, arm: int, variances: Array, pooled: tuple[Array, ...], out: tuple[Array, ...]
) -> None:
    """The prior's offset and strength: those that pooling gave, until there is a fit."""
    (offset, strength, noise), variance = pooled, variances[run, arm]
    out[0][run, arm] = 0.0 if variance > 0.0 else offset[run]
    out[1][run, arm] = noise[run] / variance if variance > 0.0 else strength[run]


class HierarchicalNormal(Grouped, NormalGamma):  # type: ignore[misc]
    """A hierarchical normal model for real outcomes: the arms of a group share a learned prior.

    It is a `NormalGamma`, so any unit will do and each arm has its own noise. `prior` gives the
    mean and the variance of the arms' means, which are 0 until the first fit.

    Args:
        num_arms: L.
        groups: Any labels [L]; by default all arms are one group.
        refit_growth: It is refitted whenever the data have grown by this factor; with `None`, only
            on `refit()`.
        seed: Of the fits.

    Examples:
        >>> posterior = bb.HierarchicalNormal(6, list("aaabbb"))
        >>> posterior.update([0, 1, 3, 4] * 6, [900, 940, 300, 330, 910, 950, 290, 320] * 3)
        >>> bool(posterior.mean[2] > posterior.mean[5] + 200)  # neither has been tried
        True
    """

    _per_run = _by_group = ("_prior_prior_mean", "_prior_spread")

    def __init__(
        self, num_arms: int, groups: Any = None, *, refit_growth: float | None = 1.5, seed: int = 0
    ) -> None:
        super().__init__(num_arms)
        self._start_groups(groups, refit_growth, seed)
        self._prior_spread, self._priors = torch.zeros_like(self._counts), (*self._priors, "spread")

    def _fit(self, search: Any, *pooled: np.ndarray) -> tuple[np.ndarray, ...]:
        from bayesband.posteriors.pyro.shared_prior import fit_normal

        return fit_normal(search, pooled[0], *pooled[2:])

    def _plan_prior(self, program: Program) -> dict[str, Tensor]:
        prior = super()._plan_prior(program)
        pooled, out = (
            tuple(prior[name] for name in self._fitted),
            (program.buffer(self.num_arms), program.buffer(self.num_arms)),
        )
        program.launch(_by_fit, self._prior_spread, pooled, out, lanes=self.num_arms)
        return prior | {"offset": out[0], "strength": out[1]}
