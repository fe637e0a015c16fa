"""Beta beliefs whose prior is learned from the other arms, overall or by group."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, as_count, as_tensor, owned
from bayesband.backend.program import Program
from bayesband.posteriors.beta_bernoulli import _SHAPE_RANGE, BetaBernoulli
from bayesband.posteriors.pyro import import_pyro, schedule

# Fewer observations than this say too little of a prior to be worth a fit.
_FIRST_FIT = 16.0


class HierarchicalBernoulli(BetaBernoulli):
    """A `BetaBernoulli` whose arms share a learned prior with the others of their group.

    `groups` [L] holds any labels; by default all arms are one group. The groups' priors are in
    turn drawn towards each other, as far as the data suggest. They start flat and are fitted with
    Pyro whenever the data have grown by the factor `refit_growth`; with `None`, only on `refit()`.
    """

    _per_run = (*BetaBernoulli._per_run, "_alpha", "_beta", "_clock", "_guide")  # type: ignore[assignment]

    def __init__(
        self, num_arms: int, groups: Any = None, *, refit_growth: float | None = 1.5, seed: int = 0
    ) -> None:
        super().__init__(num_arms)
        self.refit_growth = schedule.as_growth(refit_growth)
        self.seed = as_count(seed, "seed", least=0)
        self._groups = owned(_as_group_numbers(groups, self.num_arms), CPU)
        self._clock = allocate((1, 2), CPU)
        self._clock[0, 1] = np.inf if refit_growth is None else _FIRST_FIT

        import_pyro()
        from bayesband.posteriors.pyro.shared_prior import guide_shape

        self._guide = allocate((1, *guide_shape(int(self._groups.max()) + 1)), CPU)

    @property
    def prior(self) -> tuple[Tensor, Tensor]:
        """Each arm's prior alpha and beta as last fitted, both [..., L]."""
        with self.plans.lock:
            return self._shaped(self._alpha.clone()), self._shaped(self._beta.clone())

    def refit(self) -> None:
        """Fit the prior now, in every run that has data."""
        with self.plans.lock:
            runs = self._clock[:, 0].nonzero()[:, 0].tolist()
            self._refit(dict.fromkeys(runs, (np.zeros(0, np.int64), np.zeros(0))))

    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        marks = schedule.plan_due(program, arms, self._clock)
        schedule.plan_on_marked(program, marks, arms, values, self._refit)
        super().plan_update(program, arms, values)
        schedule.plan_count(program, arms, self._clock)

    def _saved_arguments(self) -> dict[str, Any]:
        given = super()._saved_arguments()
        return {name: value for name, value in given.items() if name not in ("alpha", "beta")}

    def _refit(self, arrivals: schedule.Arrivals) -> None:
        import_pyro()
        from bayesband.posteriors.pyro.shared_prior import fit_shared_prior

        size, groups, fits = self.num_arms, self._groups.cpu().numpy(), {}
        for run, (arms, values) in arrivals.items():
            counts = self._counts[run].cpu().numpy() + np.bincount(arms, minlength=size)
            sums = self._sums[run].cpu().numpy() + np.bincount(arms, values, size)
            observed = float(self._clock[run, 0]) + len(arms)
            start = self._guide[run].cpu().numpy()
            generator = schedule.fit_generator(self.seed, observed)
            fits[run] = *fit_shared_prior(groups, counts, sums, start, generator), observed
        for run, (alpha, beta, guide, observed) in fits.items():
            self._alpha[run] = as_tensor(alpha.clip(*_SHAPE_RANGE))
            self._beta[run] = as_tensor(beta.clip(*_SHAPE_RANGE))
            self._guide[run] = as_tensor(guide)
            self._clock[run, 1] = schedule.next_due(observed, self.refit_growth)


def _as_group_numbers(groups: Any, num_arms: int) -> np.ndarray:
    """Labels [L] as numbers from 0, in order of first appearance."""
    if groups is None:
        return np.zeros(num_arms, np.int64)
    import pandas as pd

    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
    if labels.shape != (num_arms,):
        raise ValueError(f"groups has shape {labels.shape}, for {num_arms} arms")
    try:
        numbers = pd.factorize(labels)[0]
    except TypeError as error:
        raise ValueError(f"groups must hold one label for each arm: {error}") from None
    if numbers.min() < 0:
        raise ValueError(f"groups has no label for arm {numbers.argmin()}")
    return numbers.astype(np.int64)
