"""A search space that is a range or a list of choices for each input."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesband.optimization.columns import Columns
from bayesband.optimization.constraints import Constraints
from bayesband.optimization.space import DONE, PENDING, Scorer, Space, Trial

_START_POINTS, _RANDOM_POINTS = 1024, 512
_PARENTS, _CHILDREN = 6, 32
_FIRST_STEP, _LAST_STEP = 0.2, 0.002
# Fractions of a range by which a told row may differ from a pending one: from rounding, or from a
# setting that was only roughly met if the row kept its label.
_ROUNDED, _ROUGHLY_MET = 1e-3, 0.05


class Ranges(Space):
    def __init__(self, columns: Columns, constraints: Any, rng: np.random.Generator) -> None:
        from scipy.stats import qmc

        self.columns, self._constraints = columns, Constraints(constraints, columns)
        self._is_choice = np.array([not column.numeric for column in columns])
        self._spacing = np.array([1 / column.size for column in columns])
        points = self._from_unit(qmc.Sobol(len(columns), seed=rng).random(_START_POINTS))
        # Points that are feasible as they are fill the space more evenly than repaired ones.
        inside = self._constraints.hold(points)
        self._start = np.vstack([points[inside], self._feasible(points[~inside])])
        if len(self._start) == 0:
            raise ValueError("no design was found that meets the constraints")

    def identify(self, rows: pd.DataFrame, trials: list[Trial]) -> list[Trial]:
        designs, found, fresh = self._read_allowed(rows), [], _next_number(trials)
        pending = {
            t.number: self._to_unit(t.design[None])[0] for t in trials if t.status == PENDING
        }
        for design, unit, label in zip(designs, self._to_unit(designs), rows.index, strict=True):
            misses = {
                number: np.abs(unit - asked).max() / (_ROUGHLY_MET if number == label else _ROUNDED)
                for number, asked in pending.items()
            }
            number = min(misses, key=misses.__getitem__, default=fresh)
            if misses.get(number, math.inf) > 1:
                number, fresh = fresh, fresh + 1
            pending.pop(number, None)
            found.append(Trial(design, number))
        return found

    def count_open(self, trials: list[Trial]) -> float:
        return math.inf

    def space_filling(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        # Counted on, since a design that was told in rounded form no longer equals its point.
        return _first_new(np.vstack([self._start[len(trials) :], self._random(rng)]), trials)

    def searcher(self, rng: np.random.Generator) -> Callable[[Scorer, list[Trial]], Trial]:
        return partial(self._search, rng)

    def frame(self, trials: list[Trial]) -> pd.DataFrame:
        designs = np.array([trial.design for trial in trials]).reshape(-1, len(self.columns))
        return self.columns.write(designs, [trial.number for trial in trials])

    def _read_allowed(self, rows: pd.DataFrame) -> np.ndarray:
        designs = self.columns.read(rows)
        for column, values in zip(self.columns, designs.T, strict=True):
            nearest = column.from_unit(column.to_unit(np.nan_to_num(values)))
            slack = 1e-6 * np.abs(values) + 1e-12 * (column.high - column.low)
            if (wrong := ~(np.abs(nearest - values) <= slack)).any():
                row = int(wrong.argmax())
                cell = self.describe(rows, row)[column.name]
                raise ValueError(
                    f"row {rows.index[row]}: {cell!r} is outside the space of {column.name!r}"
                )
            if column.size < math.inf:
                values[:] = nearest
        return designs

    def _search(self, rng: np.random.Generator, acquisition: Scorer, trials: list[Trial]) -> Trial:
        """An evolutionary search from random designs and some near the best tried, with shrinking
        steps. It needs no gradient, so one method serves numbers, choices and constraints."""
        done = sorted((t for t in trials if t.status == DONE), key=lambda t: -t.outcome)
        nearby = self._children(np.array([t.design for t in done[:_PARENTS]]), _FIRST_STEP / 4, rng)
        pools = [self._random(rng), nearby]
        scores = [self._score(acquisition, pool) for pool in pools]
        tops = [np.argsort(-score)[: _PARENTS // 2] for score in scores]
        parents = np.vstack([pool[top] for pool, top in zip(pools, tops, strict=True)])
        best = np.concatenate([score[top] for score, top in zip(scores, tops, strict=True)])
        for step in np.geomspace(_FIRST_STEP, _LAST_STEP, 6 + min(len(self.columns), 30)):
            pools.append(children := self._children(parents, step, rng))
            scores.append(score := self._score(acquisition, children))
            winners = score.reshape(-1, _CHILDREN).argmax(1) + _CHILDREN * np.arange(len(parents))
            higher = score[winners] > best
            parents[higher], best[higher] = children[winners[higher]], score[winners[higher]]
        score = np.concatenate(scores)
        return _first_new(np.vstack(pools)[np.argsort(-score)[: np.isfinite(score).sum()]], trials)

    def _score(self, acquisition: Scorer, designs: np.ndarray) -> np.ndarray:
        scores = acquisition(self.columns.coordinates(designs))
        if self._constraints:
            scores[~self._constraints.hold(designs)] = -np.inf
        return scores

    def _children(self, parents: np.ndarray, step: float, rng: np.random.Generator) -> np.ndarray:
        """Each child moves a random part of its parent's inputs, by a random multiple of `step`."""
        unit = self._to_unit(parents).repeat(_CHILDREN, axis=0)
        count, size = unit.shape
        moves = rng.random(unit.shape) < np.maximum(rng.random((count, 1)), 1 / size)
        lengths = step * np.exp(rng.uniform(-1, 1, (count, 1)))
        moved = unit + (moves & ~self._is_choice) * lengths * rng.standard_normal(unit.shape)
        if self._spacing.any():
            # A step too short to reach the next whole number or choice would never change it.
            neighbours = unit + self._spacing * rng.choice([-1, 1], unit.shape)
            jumps = np.where(self._is_choice, rng.random(unit.shape), neighbours)
            moved = np.where(
                (self._spacing > 0) & (rng.random(unit.shape) < 0.5 / size), jumps, moved
            )
        return self._constraints.repair(self._from_unit(moved.clip(0, 1)))

    def _random(self, rng: np.random.Generator) -> np.ndarray:
        found = self._feasible(self._from_unit(rng.random((_RANDOM_POINTS, len(self.columns)))))
        return found if len(found) else self._start

    def _feasible(self, designs: np.ndarray) -> np.ndarray:
        designs = self._constraints.repair(designs)
        return designs[self._constraints.hold(designs)]

    def _from_unit(self, unit: np.ndarray) -> np.ndarray:
        return np.stack([c.from_unit(u) for c, u in zip(self.columns, unit.T, strict=True)], axis=1)

    def _to_unit(self, designs: np.ndarray) -> np.ndarray:
        return np.stack(
            [c.to_unit(v) for c, v in zip(self.columns, designs.T, strict=True)], axis=1
        )


def _next_number(trials: list[Trial]) -> int:
    return max((trial.number for trial in trials), default=-1) + 1


def _first_new(designs: np.ndarray, trials: list[Trial]) -> Trial:
    tried = {trial.design.tobytes() for trial in trials}
    for design in designs:
        if design.tobytes() not in tried:
            return Trial(design.copy(), _next_number(trials))
    raise ValueError("the space is exhausted: no untried design meets the constraints")
