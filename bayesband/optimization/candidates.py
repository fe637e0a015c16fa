"""A search space that is a table of candidates."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayesband.optimization.constraints import Constraints
from bayesband.optimization.designs import Columns
from bayesband.optimization.space import DONE, PENDING, Options, Scores, Space, Trial, next_number

_FIRST_RESCORED, _SHORTLIST = 256, 128
_DRAWN_IN_A_START = 16
# Numbers match to six digits, which survives float32 and a CSV.
_MATCH_TOLERANCE = 1e-6
# A row that is within this fraction of each range of a candidate has tried that candidate.
_NEARLY = 0.01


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
        self.columns = columns or Columns.from_table(table)
        self._designs = self.columns.read(table)
        self._feasible = Constraints(constraints, self.columns).hold(
            self._designs, _MATCH_TOLERANCE
        )
        if not self._feasible.any():
            raise ValueError("no candidate meets the constraints")

    def identify(self, designs: np.ndarray, labels: pd.Index, trials: list[Trial]) -> list[Trial]:
        """Of equal candidates: the one with the row's label, else a pending or an untried one. A
        row that equals none keeps its own values, and stands for one that it nearly is, if any."""
        index, found = self.table.index, {}
        status = {trial.number: trial.status for trial in trials}
        labelled = index.get_indexer(labels) if index.is_unique else np.full(len(labels), -1)
        for row, (design, guess) in enumerate(zip(designs, labelled, strict=True)):
            if equal := self._equal_to(design):
                number = min(
                    equal, key=lambda n: (n != guess, status.get(n) != PENDING, n in status)
                )
                status[number], found[row] = DONE, self.trial(number)
        if rest := [row for row in range(len(designs)) if row not in found]:
            pending = [t for t in trials if t.status == PENDING == status[t.number]]
            matches = self.match(designs[rest], labelled[rest], pending)
            fresh = next_number(trials, len(self.table))
            for place, row in enumerate(rest):
                number = matches[place] if place in matches else self._nearest(designs[row], fresh)
                found[row], fresh = Trial(designs[row], number), fresh + (number == fresh)
        return [found[row] for row in range(len(designs))]

    def count_open(self, trials: list[Trial]) -> float:
        return len(self._open(trials))

    def space_filling(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        """Of a few random candidates, the farthest from those tried. The farthest of all would
        always be a corner."""
        drawn = rng.choice(self._open(trials), _DRAWN_IN_A_START)
        crowding = self.crowding(self._designs[drawn], trials)
        return self.trial(drawn[crowding.argmin()])

    def searcher(self, rng: np.random.Generator) -> Callable[[Scores, list[Trial]], Trial]:
        rows, scores, is_first = np.empty(0, int), np.empty(0), True

        def search(acquisition: Scores, trials: list[Trial]) -> Trial:
            nonlocal rows, scores, is_first
            # A batch's later picks share one exact pass over the table.
            if is_first and acquisition.rough:
                is_first, listed = False, rng.permutation(self._open(trials))
                listed = listed[np.argsort(-acquisition.rough(self._designs[listed]))[:_SHORTLIST]]
                return self.trial(listed[acquisition(self._designs[listed]).argmax()])
            if len(rows) and acquisition.never_rises:
                # Lazily: an old score is a bound, so only those above the best new one can matter.
                first = np.argsort(-scores)[:_FIRST_RESCORED]
                scores[first] = acquisition(self._designs[rows[first]])
                if len(rest := np.setdiff1d(np.flatnonzero(scores >= scores[first].max()), first)):
                    scores[rest] = acquisition(self._designs[rows[rest]])
            else:
                _, rows, scores = self.options(acquisition, trials, self._designs[:0], rng)
            pick = self.trial(rows[place := scores.argmax()])
            rows, scores = np.delete(rows, place), np.delete(scores, place)
            return pick

        return search

    def options(
        self,
        acquisition: Scores,
        trials: list[Trial],
        planned: np.ndarray,
        rng: np.random.Generator,
    ) -> Options:
        designs, rows = self.open_rows(trials, rng)
        return Options(designs, rows, acquisition(designs) if len(rows) else np.empty(0))

    def open_rows(
        self, trials: list[Trial], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Their designs and numbers. Shuffled, so that ties do not go to the top of the table."""
        rows = rng.permutation(self._open(trials))
        return self._designs[rows], rows

    def restricted(self, allowed: dict[int, np.ndarray], rng: np.random.Generator) -> Space:
        masks = [np.isin(self._designs[:, i], values) for i, values in allowed.items()]
        return self.masked(np.all(masks, axis=0))

    def masked(self, available: np.ndarray) -> Candidates:
        twin = copy.copy(self)
        twin._feasible = self._feasible & available
        return twin

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self._designs[rng.choice(np.flatnonzero(self._feasible), 1024)]

    def frame(self, trials: list[Trial]) -> pd.DataFrame:
        """Rows that are no candidates are labelled as if they continued the table."""
        numbers, designs = np.array([t.number for t in trials], int), self.stacked(trials)
        index, rows = self.table.index, np.minimum(numbers, len(self.table) - 1)
        is_listed = (numbers == rows) & (designs == self._designs[rows]).all(1)
        if is_listed.all():
            return self.table.take(rows)
        labels = index[rows].tolist()
        for place in np.flatnonzero(numbers > rows):
            count = int(numbers[place] - rows[place])
            labels[place] = index.max() + count if index.dtype.kind in "iu" else f"extra {count}"
        parts = self.table.iloc[rows[is_listed]], self.columns.write(designs[~is_listed])
        order = np.argsort(np.argsort(~is_listed, kind="stable"))
        frame = pd.concat([part for part in parts if len(part)], ignore_index=True).iloc[order]
        return frame.set_axis(pd.Index(labels, name=index.name, tupleize_cols=False))

    def trial(self, number: int) -> Trial:
        return Trial(self._designs[number], int(number))

    def _open(self, trials: list[Trial]) -> np.ndarray:
        allowed = self._feasible.copy()
        allowed[[trial.number for trial in trials if trial.number < len(allowed)]] = False
        return np.flatnonzero(allowed)

    def _nearest(self, design: np.ndarray, otherwise: int) -> int:
        rows, misses = np.arange(len(self.table)), np.zeros(len(self.table))
        for i, column in enumerate(self.columns):
            place = column.scaled if column.numeric else np.asarray
            misses = np.maximum(misses, np.abs(place(self._designs[rows, i]) - place(design[i])))
            rows, misses = rows[misses <= _NEARLY], misses[misses <= _NEARLY]
        return int(rows[misses.argmin()]) if len(rows) else otherwise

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
