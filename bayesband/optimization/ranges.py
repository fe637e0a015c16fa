"""A search space that is a range or a list of choices for each input."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from bayesband.optimization.columns import Column
from bayesband.optimization.constraints import Constraints
from bayesband.optimization.designs import Columns
from bayesband.optimization.space import PENDING, Options, Scores, Space, Trial, next_number

_START_POINTS, _RANDOM_POINTS = 1024, 512
_PARENTS, _CHILDREN, _SHORTLIST, _MOST_PEAKS = 6, 32, 4, 64
_SWEEPS, _LEAST_STARTS, _MOST_RETRIES = 20, 32, 50
_FIRST_STEP, _LAST_STEP = 0.2, 0.002


class Ranges(Space):
    def __init__(self, columns: Columns, constraints: Any, rng: np.random.Generator) -> None:
        from scipy.stats import qmc

        self.columns, self._constraints = columns, Constraints(constraints, columns)
        self._is_choice = np.array([not column.numeric for column in columns])
        self._low, self._high = np.array([(c.low, c.high) for c in columns], dtype=float).T
        self._special = [i for i, c in enumerate(columns) if c.log or c.size < math.inf]
        self._spacing = np.array([1 / column.size for column in columns])
        points = self._from_unit(qmc.Sobol(len(columns), seed=rng).random(_START_POINTS))
        # Points that are feasible as they are fill the space more evenly than random ones.
        inside = self._constraints.hold(points)
        self._start = np.vstack([points[inside], self._feasible(points[~inside], rng)])
        for _ in range(_MOST_RETRIES):  # a user's test may leave little of the space
            if not self._constraints or len(self._start) >= _LEAST_STARTS:
                break
            more = self._feasible(self._from_unit(rng.random(points.shape)), rng)
            self._start = np.vstack([self._start, more])
        if len(self._start) == 0:
            raise ValueError("no design was found that meets the constraints")

    def identify(self, designs: np.ndarray, labels: pd.Index, trials: list[Trial]) -> list[Trial]:
        pending = [trial for trial in trials if trial.status == PENDING]
        labelled = np.array([label if isinstance(label, int) else -1 for label in labels.tolist()])
        matches, fresh = self.match(designs, labelled, pending), count(next_number(trials))
        return [
            Trial(design, matches[row] if row in matches else next(fresh))
            for row, design in enumerate(designs)
        ]

    def count_open(self, trials: list[Trial]) -> float:
        return math.inf

    def space_filling(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        # Counted on, since a design that was told in rounded form no longer equals its point.
        return _first_new(np.vstack([self._start[len(trials) :], self._random(rng)]), trials)

    def searcher(self, rng: np.random.Generator) -> Callable[[Scores, list[Trial]], Trial]:
        def search(acquisition: Scores, trials: list[Trial]) -> Trial:
            score = self._score_shortlist if acquisition.rough else self._score
            return _first_new(self._search(acquisition, score, rng)[0], trials)

        return search

    def options(
        self,
        acquisition: Scores,
        trials: list[Trial],
        planned: np.ndarray,
        rng: np.random.Generator,
    ) -> Options:
        designs, scores = self._search(acquisition, self._score, rng)
        if len(planned):
            designs, scores = np.vstack([planned, designs]), np.append(acquisition(planned), scores)
        new = self._untried(designs, trials)
        return Options(designs[new], np.full(len(new), next_number(trials)), scores[new])

    @property
    def is_box(self) -> bool:
        """Whether every point of the unit cube is a design, and is the model's point for it."""
        are_real = (column.size == math.inf and not column.when for column in self.columns)
        return all(are_real) and not self._constraints

    def around(
        self, units: np.ndarray, trials: list[Trial], rng: np.random.Generator
    ) -> np.ndarray:
        """Of a box: the untried among the designs at `units` [N, P], some near them and some
        anywhere. There are at least N."""
        peaks, anywhere = map(
            self._from_unit, (units, rng.random((2 * len(units), units.shape[1])))
        )
        nearby = self._children(peaks[:_MOST_PEAKS], _FIRST_STEP / 2, rng)
        designs = np.vstack([peaks, nearby, anywhere])
        return designs[self._untried(designs, trials)]

    def restricted(self, allowed: dict[int, np.ndarray], rng: np.random.Generator) -> Space:
        """Its columns hold a choice as the number of its position, so its designs are ours."""
        columns = list(self.columns)
        for i, values in allowed.items():
            levels = tuple(np.unique(values[columns[i].holds(values)]).tolist())
            if not levels:
                raise ValueError(f"no value of {columns[i].name!r} is available")
            columns[i] = Column(
                columns[i].name, levels[0], levels[-1], choices=levels, when=columns[i].when
            )
        return Ranges(Columns(columns), self._constraints.given, rng)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self._start

    def frame(self, trials: list[Trial]) -> pd.DataFrame:
        return self.columns.write(self.stacked(trials), [trial.number for trial in trials])

    def _untried(self, designs: np.ndarray, trials: list[Trial]) -> np.ndarray:
        first = np.unique(np.vstack([self.stacked(trials), designs]), axis=0, return_index=True)[1]
        return first[first >= len(trials)] - len(trials)

    def _search(
        self,
        acquisition: Scores,
        evaluate: Callable[[Scores, np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The feasible designs that an evolutionary search visits, best first, and their scores.

        It starts from random designs and some near the best tried, and its steps shrink. It needs
        no gradient, so one method serves numbers, choices and constraints.
        """
        leaders = acquisition.leaders(rng)[:_PARENTS]
        nearby = self._children(leaders if len(leaders) else self._start[:1], _FIRST_STEP / 4, rng)
        pools = [self._random(rng), nearby]
        scores = [evaluate(acquisition, pool) for pool in pools]
        tops = [np.argsort(-score)[: _PARENTS // 2] for score in scores]
        parents = np.vstack([pool[top] for pool, top in zip(pools, tops, strict=True)])
        best = np.concatenate([score[top] for score, top in zip(scores, tops, strict=True)])
        for step in np.geomspace(_FIRST_STEP, _LAST_STEP, 6 + min(len(self.columns), 30)):
            pools.append(children := self._children(parents, step, rng))
            scores.append(score := evaluate(acquisition, children))
            winners = score.reshape(-1, _CHILDREN).argmax(1) + _CHILDREN * np.arange(len(parents))
            higher = score[winners] > best
            parents[higher], best[higher] = children[winners[higher]], score[winners[higher]]
        score = np.concatenate(scores)
        order = np.argsort(-score)[: np.isfinite(score).sum()]
        return np.vstack(pools)[order], score[order]

    def _score_shortlist(self, acquisition: Scores, designs: np.ndarray) -> np.ndarray:
        """Scores only those of each parent's children that look best. The others come last."""
        rough = self._score(acquisition.rough or acquisition, designs)
        families = np.arange(len(designs)) // _CHILDREN
        listed = np.lexsort([-rough, families])[np.arange(len(designs)) % _CHILDREN < _SHORTLIST]
        scores = np.minimum(rough, np.finfo(float).min)
        scores[listed] = self._score(acquisition, designs[listed])
        return scores

    def _score(
        self, acquisition: Callable[[np.ndarray], np.ndarray], designs: np.ndarray
    ) -> np.ndarray:
        scores = acquisition(designs)
        if self._constraints:
            scores[~self._constraints.hold(designs)] = -np.inf
        return scores

    def _children(self, parents: np.ndarray, step: float, rng: np.random.Generator) -> np.ndarray:
        """Each child moves a random part of its parent's inputs, by a random multiple of `step`."""
        unit = self._to_unit(parents).repeat(_CHILDREN, axis=0)
        rows, size = unit.shape
        moves = rng.random(unit.shape) < np.maximum(rng.random((rows, 1)), 1 / size)
        lengths = step * np.exp(rng.uniform(-1, 1, (rows, 1)))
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
        designs = self._from_unit(rng.random((_RANDOM_POINTS, len(self.columns))))
        if self._constraints.involved.any():
            starts = rng.choice(self._start, _RANDOM_POINTS)
            walked = self._constraints.walk(starts, rng, sweeps=1)
            # An optimum is often on the boundary, where a repair puts what was outside.
            designs[::2] = np.where(self._constraints.involved, walked, designs)[::2]
            designs = self._constraints.repair(designs)
        found = designs[self._constraints.hold(designs)]
        return found if len(found) else self._start

    def _feasible(self, designs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In place of `designs`, ones that are spread throughout the feasible set."""
        rules = self._constraints
        if len(designs) and rules.involved.any():
            designs = rules.repair(rules.walk(rules.inside(designs, rng), rng, _SWEEPS))
        return designs[rules.hold(designs)]

    def _from_unit(self, unit: np.ndarray) -> np.ndarray:
        """Plain ranges are done together, since this is much of a search's time."""
        designs = np.minimum(self._low + unit * (self._high - self._low), self._high)
        for i in self._special:
            designs[:, i] = self.columns[i].from_unit(unit[:, i])
        return self.columns.settled(designs)

    def _to_unit(self, designs: np.ndarray) -> np.ndarray:
        unit = ((designs - self._low) / np.maximum(self._high - self._low, 1e-150)).clip(0, 1)
        for i in self._special:
            unit[:, i] = self.columns[i].to_unit(designs[:, i])
        return unit


def _first_new(designs: np.ndarray, trials: list[Trial]) -> Trial:
    tried = {trial.design.tobytes() for trial in trials}
    for design in designs:
        if design.tobytes() not in tried:
            return Trial(design.copy(), next_number(trials))
    raise ValueError("the space is exhausted: no untried design meets the constraints")
