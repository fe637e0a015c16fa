"""What the two kinds of search space share."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import torch

from bayesband.optimization.designs import ROUGHLY_MET, Columns

PENDING, DONE, FAILED = "pending", "done", "failed"
_NOTHING = np.empty(0)


class Trial(NamedTuple):
    design: np.ndarray
    number: int
    """Its row among the candidates or, if it is none of them, a serial number of its own."""
    status: str = PENDING
    outcomes: np.ndarray = _NOTHING
    """[K] once it is done, with the signs that make more better."""
    errors: np.ndarray = _NOTHING


class Options(NamedTuple):
    """M open designs [M, P], with the numbers that they would get and their acquisition values."""

    designs: np.ndarray
    numbers: np.ndarray
    scores: np.ndarray


class Scores(Protocol):
    """An acquisition function."""

    never_rises: bool
    """Whether no design scores higher than it did before the batch's last pick."""

    @property
    def rough(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """Where scores are costly: cheap ones, by which a search may draw up a shortlist."""

    def __call__(self, designs: np.ndarray) -> np.ndarray: ...

    def leaders(self, rng: np.random.Generator) -> np.ndarray: ...


class Space(ABC):
    columns: Columns

    @abstractmethod
    def identify(self, designs: np.ndarray, labels: pd.Index, trials: list[Trial]) -> list[Trial]:
        """A trial for each of a user's rows, numbered as the pending one that it is, if any."""

    @abstractmethod
    def count_open(self, trials: list[Trial]) -> float:
        """How many designs can still be suggested."""

    @abstractmethod
    def space_filling(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        """The next design of a space-filling start."""

    @abstractmethod
    def searcher(self, rng: np.random.Generator) -> Callable[[Scores, list[Trial]], Trial]:
        """What finds the open design of greatest acquisition value, for each pick of one batch."""

    @abstractmethod
    def options(
        self,
        acquisition: Scores,
        trials: list[Trial],
        planned: np.ndarray,
        rng: np.random.Generator,
    ) -> Options:
        """Many open designs, among which are the best and those that are `planned` [N, P]."""

    @abstractmethod
    def restricted(self, allowed: dict[int, np.ndarray], rng: np.random.Generator) -> Space:
        """For one batch: the part in which the inputs at these positions have these values."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """About a thousand designs from all over the space, tried or not."""

    @abstractmethod
    def frame(self, trials: list[Trial]) -> pd.DataFrame:
        """In the user's terms."""

    def admitting(self, rows: pd.DataFrame) -> tuple[Self, np.ndarray]:
        """With columns that can hold the rows, and their designs. It suggests the same."""
        columns, designs = self.columns.admitting(rows)
        if columns is self.columns:
            return self, designs
        twin = copy.copy(self)
        twin.columns = columns
        return twin, designs

    def describe(self, rows: pd.DataFrame, row: int) -> dict[Hashable, object]:
        return rows[self.columns.names].iloc[[row]].to_dict("records")[0]

    def stacked(self, trials: list[Trial]) -> np.ndarray:
        return designs_of(trials, self.columns)

    def crowding(self, designs: np.ndarray, trials: list[Trial]) -> np.ndarray:
        """The sum of each design's inverse distances from the trials."""
        points, tried = map(self.columns.places, (designs, self.stacked(trials)))
        is_number = np.array([column.numeric for column in self.columns])
        distances = torch.cdist(points[:, is_number], tried[:, is_number], p=1)
        distances += 2 * torch.cdist(points[:, ~is_number], tried[:, ~is_number], p=0)
        return distances.reciprocal().sum(1).numpy()

    def match(
        self, designs: np.ndarray, labelled: np.ndarray, asked: list[Trial]
    ) -> dict[int, int]:
        """By row, the numbers of the `asked` trials that `designs` are, but for rounding or a
        setting that was roughly met. `labelled` [N] has the numbers that their labels mean."""
        if not asked:
            return {}
        wanted, numbers, pairs = self.stacked(asked), np.array([t.number for t in asked]), []
        for row, design in enumerate(designs):
            misses = np.zeros(len(asked))
            for i in np.flatnonzero((wanted != design).any(0)).tolist():
                misses = np.maximum(misses, self._misses(i, design[i], wanted[:, i]))
            for place in np.flatnonzero(misses <= 1):
                number = int(numbers[place])
                pairs.append(
                    (misses[place] > 0, number != labelled[row], misses[place], row, number)
                )
        found: dict[int, int] = {}
        free = set(numbers.tolist())
        for *_, row, number in sorted(pairs):
            if row not in found and number in free:
                found[row] = number
                free.remove(number)
        return found

    def _misses(self, i: int, told: float, wanted: np.ndarray) -> np.ndarray:
        """In multiples of what is tolerated."""
        column = self.columns[i]
        if not column.numeric:
            return np.where(wanted == told, 0.0, np.inf)
        span = column.high - column.low or ROUGHLY_MET * abs(column.high) or 1e-300
        # The coarsest decimal place below the range's own, to which it may have been rounded.
        steps = 10.0 ** (math.ceil(math.log10(span)) - np.arange(1.0, 8.0))
        step = steps[np.abs(np.round(told / steps) * steps - told) <= 1e-6 * steps].max(initial=0)
        apart = np.abs(column.scaled(wanted) - column.scaled(np.array(told))) / ROUGHLY_MET
        apart = apart if column.high > column.low else np.abs(wanted - told) / span
        return np.minimum(apart, np.abs(wanted - told) / (0.5001 * step)) if step else apart


class SpaceFilling:
    """Scores before there is a model: the distance from the trials, with noise, or corners would
    always win. A `preference` goes before both."""

    never_rises, rough = False, None

    def __init__(
        self,
        space: Space,
        trials: list[Trial],
        rng: np.random.Generator,
        preference: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._space, self._trials, self._rng, self._preference = space, trials, rng, preference

    def __call__(self, designs: np.ndarray) -> np.ndarray:
        crowding = self._space.crowding(designs, self._trials).clip(1e-9, 1e9)
        scores = 0.1 * self._rng.gumbel(size=len(designs)) - np.log(crowding)
        return scores + 100 * self._preference(designs) if self._preference else scores

    def leaders(self, rng: np.random.Generator) -> np.ndarray:
        return self._space.stacked([])


def designs_of(trials: list[Trial], columns: Columns) -> np.ndarray:
    """[N, P], even for no trials."""
    return np.array([trial.design for trial in trials]).reshape(-1, len(columns))


def next_number(trials: list[Trial], least: int = 0) -> int:
    return max(max((trial.number + 1 for trial in trials), default=0), least)
