"""What the two kinds of search space share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from bayesband.optimization.columns import Columns

PENDING, DONE, FAILED = "pending", "done", "failed"

Scorer = Callable[[Tensor], np.ndarray]
"""An acquisition function: values [N] at the model's coordinates [N, d]; greater is better."""


class Trial(NamedTuple):
    design: np.ndarray
    number: int
    """Its row among the candidates or, in a space of ranges, its own serial number."""
    status: str = PENDING
    outcome: float = np.nan


class Space(ABC):
    columns: Columns

    @abstractmethod
    def identify(self, rows: pd.DataFrame, trials: list[Trial]) -> list[Trial]:
        """A trial for each of a user's rows, numbered as the pending one that it is, if any."""

    @abstractmethod
    def count_open(self, trials: list[Trial]) -> float:
        """How many designs can still be suggested."""

    @abstractmethod
    def space_filling(self, trials: list[Trial], rng: np.random.Generator) -> Trial:
        """The next design of a space-filling start."""

    @abstractmethod
    def searcher(self, rng: np.random.Generator) -> Callable[[Scorer, list[Trial]], Trial]:
        """What finds the open design of greatest acquisition value, for each pick of one batch."""

    @abstractmethod
    def frame(self, trials: list[Trial]) -> pd.DataFrame:
        """In the user's terms."""

    def describe(self, rows: pd.DataFrame, row: int) -> dict[Hashable, object]:
        return rows[self.columns.names].iloc[[row]].to_dict("records")[0]
