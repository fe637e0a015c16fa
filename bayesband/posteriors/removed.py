"""Keeps the statistics of removed arms, for a prior that is fitted to all the arms."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.parts.observations import FORGOTTEN
from bayesband.posteriors.base import Posterior
from bayesband.saving.savable import checked_like


@routine
def _join(run: int, arm: int, present: Array, removed: Array, row: int, out: Array) -> None:
    if arm < present.shape[1]:
        out[run, arm] = present[row_of(present, run), arm]
    else:
        out[run, arm] = removed[run, row, arm - present.shape[1]]


@routine
def _discount(run: int, arm: int, keep: float, factors: Array, removed: Array) -> None:
    is_left = removed[run, 0, arm] * keep >= FORGOTTEN
    for row in range(removed.shape[1]):
        removed[run, row, arm] *= factors[row] if is_left else 0.0


class KeepsRemoved(Posterior):
    """It stands before the posterior's own class among the bases."""

    _per_run: tuple[str, ...] = ("_removed",)
    _not_saved: ClassVar[tuple[str, ...]] = ("_removed",)  # its shape changes
    _pooled: tuple[str, ...] = ()
    """The S tensors [1 or runs, L] that the fit reads, the counts first; none without a fit."""
    _unfading: ClassVar[tuple[str, ...]] = ()
    """Those of them that forgetting leaves as they are, such as means."""
    _most_removed: ClassVar[int] = 1000
    """The latest are kept. A prior that is fitted in every round pays for each."""
    _removed: Tensor | None = None
    """[runs, S, R], for R removed arms that were observed."""

    def plan_forget(self, program: Program, keep: float) -> None:
        super().plan_forget(program, keep)
        if self._removed is not None:
            factors = np.array([1.0 if name in self._unfading else keep for name in self._pooled])
            arguments = keep, program.constant(factors), self._removed
            program.launch(_discount, *arguments, lanes=self._removed.shape[2])

    def _plan_pooled(self, program: Program) -> tuple[Tensor, ...]:
        """The `_pooled` tensors with the removed arms after the present ones, [., L + R]."""
        tables, removed = tuple(vars(self)[name] for name in self._pooled), self._removed
        if removed is None:
            return tables
        size = self.num_arms + removed.shape[2]
        return tuple(program.map(_join, size, it, removed, row) for row, it in enumerate(tables))

    def _plan_present(self, program: Program, table: Tensor) -> Tensor:
        """What a fit gives for all arms [runs, 1], or for each [runs, L + R], less the removed."""
        if table.shape[1] <= self.num_arms:
            return table
        return program.map(_join, self.num_arms, table, self._removed, 0)

    def _reorder(self, order: list[int]) -> None:
        leaving = np.delete(np.arange(self.num_arms), order)
        if self._pooled and len(leaving):
            tables = [vars(self)[name][:, leaving].expand(self.runs, -1) for name in self._pooled]
            earlier = [] if self._removed is None else [self._removed]
            removed = torch.cat([*earlier, torch.stack(tables, 1)], 2)
            kept = (removed[:, 0] > 0).any(0).nonzero()[-self._most_removed :, 0].tolist()
            self._removed = owned(removed[..., kept], self.device)
            self._note_removed(leaving, kept)
        super()._reorder(order)

    def _note_removed(self, leaving: np.ndarray, kept: list[int]) -> None:
        """Of the earlier removed arms and then those now `leaving`, these places are `kept`."""

    def _saved_state(self) -> dict[str, Any]:
        removed = {} if self._removed is None else {"removed": self._removed}
        return super()._saved_state() | removed

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if "removed" in state:
            like = allocate((self.runs, len(self._pooled), state["removed"].shape[-1]), self.device)
            self._removed = like.copy_(checked_like(like, state["removed"], "removed"))
