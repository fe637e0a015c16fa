"""The base of posteriors that Pyro refits before the data that make it due are recorded."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate
from bayesband.backend.program import Program
from bayesband.parts.observations import Observations
from bayesband.parts.on_host import without_padding
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.schedule import Schedule, as_growth, plan_on_marked
from bayesband.validation.arrays import as_count

Arrivals = dict[int, tuple[np.ndarray, ...]]
"""For some of the runs, the arms, values, weights and counts [M] that are about to be recorded."""


class Refitted(Posterior):
    """A fit comes before any change, so that its failure changes nothing."""

    _per_run: tuple[str, ...] = ("_told", "_refit_due")
    _not_saved: ClassVar[tuple[str, ...]] = ("_refit_due",)

    def _start_schedule(self, refit_growth: float | None, first: float, seed: int) -> None:
        self.refit_growth, self.seed = as_growth(refit_growth), as_count(seed, "seed", least=0)
        self._told, self._refit_due = allocate((1,), CPU), allocate((1,), CPU, fill=first)

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self._told, self._refit_due)

    def _plan_fits(self, program: Program, seen: Observations, marks: Tensor) -> None:
        def fit(runs: list[int]) -> None:
            arms, values = seen.arms[runs, :, 0].cpu().numpy(), seen.values[runs].cpu().numpy()
            weights, counts = (
                table[runs].cpu().numpy() if table.numel() else np.ones_like(values)
                for table in (seen.weights, seen.counts)
            )
            rows = zip(*without_padding(arms, arms, values, weights, counts), strict=True)
            self._admit(dict(zip(runs, rows, strict=True)))

        plan_on_marked(program, marks, fit)

    @abstractmethod
    def _admit(self, arrivals: Arrivals) -> None:
        """Refit the runs that are due. All succeed, or none."""

    def _fit_generator(self, observations: float) -> torch.Generator:
        """The randomness of one fit. It is the same in every run, so one can be repeated alone."""
        state = np.random.SeedSequence([self.seed, int(observations)]).generate_state(1)
        return torch.Generator().manual_seed(int(state[0]))

    def _saved_state(self) -> dict[str, Any]:
        # A file has both counters in one table.
        return super()._saved_state() | {"clock": torch.stack(self._schedule, 1)}

    def _restore(self, state: dict[str, Any]) -> None:
        told, due = state["clock"].unbind(1)
        super()._restore(state | {"clock": told})
        self._refit_due.copy_(due)
