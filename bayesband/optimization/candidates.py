"""A search space that is a table of candidates."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from bayesband.optimization.columns import Column, Columns
from bayesband.optimization.constraints import Constraints
from bayesband.optimization.space import DONE, PENDING, Scorer, Space, Trial

# A pick only lowers the others' acquisition values, so later picks of a batch come from the first
# one's best.
_SHORTLIST = 4096
_RIVALS_IN_A_START = 16
# Numbers match to six digits, which survives float32 and a CSV.
_MATCH_TOLERANCE = 1e-6


class Candidates(Space):
    def __init__(
        self, table: pd.DataFrame, constraints: Any, columns: Columns | None = None
    ) -> None:
        if table.empty:
            raise ValueError(f"the table of candidates is empty: it has shape {table.shape}")
        if not table.columns.is_unique:
            twice = table.columns[table.columns.duplicated()][0]
            raise ValueError(f"two columns are named {twice!r}")
        self.table = table.copy()
        self.columns = columns or Columns(Column.from_cells(table[name]) for name in table.columns)
        self._designs = self.columns.read(table)
        self._coordinates = self.columns.coordinates(self._designs)
        self._feasible = Constraints(constraints, self.columns).hold(
            self._designs, _MATCH_TOLERANCE
        )
        if not self._feasible.any():
            raise ValueError("no candidate meets the constraints")

    def identify(self, rows: pd.DataFrame, trials: list[Trial]) -> list[Trial]:
        """Of equal candidates: the one with the row's label, else a pending or an untried one."""
        designs, found, index = self.columns.read(rows), [], self.table.index
        status = {trial.number: trial.status for trial in trials}
        labelled = index.get_indexer(rows.index) if index.is_unique else np.full(len(rows), -1)
        for row, (design, guess) in enumerate(zip(designs, labelled, strict=True)):
            equal = self._equal_to(design)
            if not equal:
                cells = self.describe(rows, row)
                raise ValueError(f"row {rows.index[row]} matches no candidate: {cells}")
            number = min(equal, key=lambda n: (n != guess, status.get(n) != PENDING, n in status))
            status[number] = DONE
            found.append(self._trial(number))
        return found

    def count_open(self, trials: list[Trial]) -> float:
        return len(self._open(trials))

    def space_filling(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        """Of a few random candidates, the farthest from those tried. The farthest of all would
        always be a corner."""
        rivals = rng.choice(self._open(trials), _RIVALS_IN_A_START)
        tried = self._coordinates[[trial.number for trial in trials]]
        crowding = torch.cdist(self._coordinates[rivals], tried, p=1).reciprocal().sum(1)
        return self._trial(rivals[int(crowding.argmin())])

    def searcher(self, rng: np.random.Generator) -> Callable[[Scorer, list[Trial]], Trial]:
        shortlist = np.empty(0, np.int64)

        def search(acquisition: Scorer, trials: list[Trial]) -> Trial:
            nonlocal shortlist
            # Shuffled, so that ties do not go to the top of the table.
            rows = shortlist if len(shortlist) else rng.permutation(self._open(trials))
            ranked = rows[np.argsort(-acquisition(self._coordinates[rows]), kind="stable")]
            shortlist = ranked[1:_SHORTLIST]
            return self._trial(ranked[0])

        return search

    def frame(self, trials: list[Trial]) -> pd.DataFrame:
        return self.table.iloc[[trial.number for trial in trials]].copy()

    def _trial(self, number: int) -> Trial:
        return Trial(self._designs[number], int(number))

    def _open(self, trials: list[Trial]) -> np.ndarray:
        allowed = self._feasible.copy()
        allowed[[trial.number for trial in trials]] = False
        return np.flatnonzero(allowed)

    def _equal_to(self, design: np.ndarray) -> list[int]:
        projections, order, weights = self._by_projection
        first, last = np.searchsorted(
            projections, design @ weights + np.array([-2, 2]) * _MATCH_TOLERANCE
        )
        near = order[first:last]
        difference = np.abs(self._designs[near] - design)
        exact = near[~difference.any(1)]
        close = near[(difference <= _MATCH_TOLERANCE * np.abs(design)).all(1)]
        # Among different candidates that are all this close, a rounded row could be any.
        is_one = (self._designs[close] == self._designs[close[:1]]).all()
        return sorted((exact if len(exact) or not is_one else close).tolist())

    @cached_property
    def _by_projection(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A random projection of the designs onto [-1, 1], sorted: close ones stay close."""
        sizes = np.abs(self._designs).max(0)
        weights = np.random.default_rng(0).uniform(0.5, 1, len(sizes)) / len(sizes)
        weights /= np.where(sizes > 0, sizes, 1.0)
        projections = self._designs @ weights
        order = np.argsort(projections)
        return projections[order], order, weights
