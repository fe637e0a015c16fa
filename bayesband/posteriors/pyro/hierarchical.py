"""Beta posteriors whose prior is learned from the other arms, overall or by group."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor, check_size
from bayesband.backend.interrupts import interruptible
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations, weight_of
from bayesband.posteriors.conjugate.beta_bernoulli import SHAPE_RANGE, BetaBernoulli
from bayesband.posteriors.pyro import import_pyro
from bayesband.posteriors.pyro.refitted import Arrivals, Refitted
from bayesband.posteriors.schedule import is_due, next_due
from bayesband.validation.alignment import as_label, with_shared_axis
from bayesband.validation.arrays import as_count

# Fewer observations than this say too little of a prior to be worth a fit.
_FIRST_FIT = 16.0


@routine
def _mark_due(
    run: int, seen: tuple[Array, ...], told: Array, due: Array, then: Array, marks: Array
) -> None:
    arriving = 0.0
    for slot in range(seen[0].shape[1]):
        if seen[0][run, slot, 0] >= 0:
            arriving += weight_of(seen[5], run, slot)
    marks[run], then[run] = is_due(told[run], arriving, due[run]), told[run] + arriving


@routine
def _set_clock(run: int, then: Array, told: Array) -> None:
    told[run] = then[run]


class HierarchicalBernoulli(BetaBernoulli, Refitted):
    """A hierarchical Beta-Bernoulli model: the arms of a group share a learned prior.

    The groups' priors are in turn drawn towards each other, as far as the data suggest. They start
    flat, and are fitted with Pyro.

    Args:
        num_arms: L.
        groups: Any labels [L]; by default all arms are one group.
        refit_growth: It is refitted whenever the data have grown by this factor; with `None`, only
            on `refit()`.
        seed: Of the fits.
    """

    _per_run = ("_prior_alpha", "_prior_beta", "_guide")
    _most_removed = 100_000  # they are read only in a fit
    _removed_groups: tuple[Hashable, ...] = ()

    def __init__(
        self, num_arms: int, groups: Any = None, *, refit_growth: float | None = 1.5, seed: int = 0
    ) -> None:
        super().__init__(num_arms)
        self._start_schedule(refit_growth, np.inf if refit_growth is None else _FIRST_FIT, seed)
        self._arm_names, (groups,) = with_shared_axis(groups=groups)
        self.groups = None if groups is None else _as_groups(groups, self.num_arms)
        self._guide = self._new_guide(_numbered(self.groups, self.num_arms))
        self._pooled = "_counts", "_sums"

    @property
    def prior(self) -> tuple[Tensor, Tensor]:
        """Each arm's prior alpha and beta as last fitted, both [..., L]."""
        with self.plans.lock:
            return self._shaped(self._prior_alpha.clone()), self._shaped(self._prior_beta.clone())

    def refit(self) -> None:
        """Fit the prior now, in every run that has data."""
        with self.plans.lock, Change(self):
            runs = self._told.nonzero()[:, 0].tolist()
            self._admit(dict.fromkeys(runs, (np.zeros(0, np.int64), *np.zeros((3, 0)))))

    def add_arms(self, count: int, *, groups: Any = None) -> None:  # type: ignore[override]
        """Add arms at the end. Until the next fit, a new group has the mean prior.

        Args:
            count: N, how many.
            groups: Their groups [N], exactly if the others have groups.
        """
        count, (names, (groups,)) = as_count(count, "count"), with_shared_axis(groups=groups)
        if (groups is None) != (self.groups is None):
            raise ValueError("give the new arms' groups exactly if the others have groups")
        with self.plans.lock, Change(self):
            check_size((self.runs, self.num_arms + count), self.device)
            labels = None if self.groups is None else (*self.groups, *_as_groups(groups, count))
            numbers = _numbered(labels, self.num_arms + count)
            # The first arm of each new arm's group, or else a last column that holds the mean.
            like = np.unique(numbers, return_index=True)[1][numbers[-count:]].clip(0, self.num_arms)
            alpha, beta = (
                torch.cat([table, table.mean(1, keepdim=True)], 1)[:, like]
                for table in (self._prior_alpha, self._prior_beta)
            )
            self._append(count, names, _counts=0.0, _sums=0.0, _prior_alpha=alpha, _prior_beta=beta)
            vars(self)["groups"] = labels
            if (guide := self._new_guide(self._all_groups())).shape != self._guide.shape:
                self._guide = guide

    def plan_update(self, program: Program, seen: Observations) -> None:
        # The clock counts outcomes, so that the first day's totals bring the first fit.
        told, marks = program.buffer(), program.buffer(dtype=torch.bool)
        program.launch(_mark_due, seen, *self._schedule, told, marks)
        self._plan_fits(program, seen, marks)
        super().plan_update(program, seen)
        program.launch(_set_clock, told, self._told)

    def plan_forget(self, program: Program, keep: float) -> None:
        tables = [it for it in (self._counts, self._sums, self._removed) if it is not None]
        program.host(lambda: self.back_up(*tables))  # a fit may follow, and fail
        super().plan_forget(program, keep)

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        if self.groups is not None:
            vars(self)["groups"] = tuple(self.groups[arm] for arm in order)
            self._guide = self._new_guide(self._all_groups())

    def _note_removed(self, leaving: np.ndarray, kept: list[int]) -> None:
        groups = self.groups or (None,) * self.num_arms
        removed = (*self._removed_groups, *(groups[arm] for arm in leaving))
        self._removed_groups = tuple(removed[place] for place in kept)

    def _all_groups(self) -> np.ndarray:
        """The numbers of the groups of the present arms, and then of the removed ones, [L + R]."""
        labels = None if self.groups is None else (*self.groups, *self._removed_groups)
        return _numbered(labels, self._counts.shape[1] + len(self._removed_groups))

    def _new_guide(self, numbers: np.ndarray) -> Tensor:
        import_pyro()
        from bayesband.posteriors.pyro.shared_prior import guide_shape

        return allocate((self.runs, *guide_shape(int(numbers.max()) + 1)), self.device)

    def _saved_arguments(self) -> dict[str, Any]:
        return {}  # its prior is state

    def _saved_state(self) -> dict[str, Any]:
        groups = {"removed_groups": self._removed_groups} if self._removed_groups else {}
        return super()._saved_state() | groups

    def _restore(self, state: dict[str, Any]) -> None:
        if "removed_groups" in state:
            self._removed_groups = tuple(state["removed_groups"])
            self._guide = self._new_guide(self._all_groups())
        super()._restore(state)

    def _admit(self, arrivals: Arrivals) -> None:
        import_pyro()
        from bayesband.posteriors.pyro.shared_prior import fit_shared_prior

        size, groups, fits = self.num_arms, self._all_groups(), {}
        for run, (arms, values, weights, outcomes) in arrivals.items():
            counts = self._counts[run].cpu().numpy() + np.bincount(arms, weights, size)
            sums = self._sums[run].cpu().numpy() + np.bincount(arms, weights * values, size)
            if self._removed is not None:
                counts, sums = np.hstack([(counts, sums), self._removed[run].cpu().numpy()])
            observed = float(self._told[run]) + outcomes.sum()
            start = self._guide[run].cpu().numpy()
            generator = self._fit_generator(observed)
            with interruptible():
                fits[run] = *fit_shared_prior(groups, counts, sums, start, generator), observed
        for run, (alpha, beta, guide, observed) in fits.items():
            self._prior_alpha[run] = as_tensor(alpha[:size].clip(*SHAPE_RANGE))
            self._prior_beta[run] = as_tensor(beta[:size].clip(*SHAPE_RANGE))
            self._guide[run] = as_tensor(guide)
            self._refit_due[run] = next_due(observed, self.refit_growth)


def _as_groups(groups: Any, count: int) -> tuple[Hashable, ...]:
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
    if labels.shape != (count,):
        raise ValueError(f"groups has shape {labels.shape}, for {count} arms")
    return tuple(map(as_label, labels))


def _numbered(groups: tuple[Hashable, ...] | None, num_arms: int) -> np.ndarray:
    """Labels [L] as numbers from 0, in order of first appearance."""
    if groups is None:
        return np.zeros(num_arms, np.int64)
    import pandas as pd

    try:
        numbers = pd.factorize(np.fromiter(groups, object, num_arms))[0]
    except TypeError as error:
        raise ValueError(f"groups must hold one label for each arm: {error}") from None
    if numbers.min() < 0:
        raise ValueError(f"groups has no label for arm {numbers.argmin()}")
    return numbers.astype(np.int64)
