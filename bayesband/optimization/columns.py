"""The inputs of an experiment, and how their values become the model's coordinates.

Inside, a design is a row of floats: the number itself, or the position of a choice.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor, check_size
from bayesband.posteriors.gp.matern import Inputs
from bayesband.readers.cells import numbers_if_numeric
from bayesband.validation.arrays import as_count, as_finite, as_scalar, as_scale

MOST_COORDINATES = 2000
# The squared distance between two choices, where the two ends of a range are 1 apart.
_CHOICE_DISTANCE = 0.15
_RATIO_FOR_LOG_SCALE = 100


@dataclass(frozen=True)
class Integer:
    """An integer input of a search space.

    Args:
        low: The least value.
        high: The greatest value, which is included.
    """

    low: int
    high: int

    def __post_init__(self) -> None:
        as_count(self.high, "high", least=as_count(self.low, "low", least=-(2**52)))
        as_scalar(self.high, "high", high=2**52)


@dataclass(frozen=True)
class Log:
    """A real input of a search space that is searched on a log scale, such as a learning rate.

    Args:
        low: The least value, which is positive.
        high: The greatest value.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        as_scalar(self.high, "high", low=as_scale(self.low, "low"))


@dataclass(frozen=True)
class Column:
    name: Hashable
    low: float
    high: float
    log: bool = False
    integer: bool = False
    choices: tuple[Any, ...] = ()
    """All that it can be, if those are listed. Numbers are sorted, and keep their distances."""
    numeric: bool = True

    @classmethod
    def from_range(cls, name: Hashable, allowed: Any) -> Column:
        if isinstance(allowed, Integer | Log):
            is_log = isinstance(allowed, Log)
            return cls(name, allowed.low, allowed.high, log=is_log, integer=not is_log)
        if isinstance(allowed, tuple) and len(allowed) == 2:
            low = as_scalar(allowed[0], f"the low end of {name!r}")
            return cls(name, low, as_scalar(allowed[1], f"the high end of {name!r}", low=low))
        if not isinstance(allowed, list | range | np.ndarray) or len(allowed) == 0:
            raise ValueError(
                f"{name!r} must be (low, high), Integer(low, high), Log(low, high) or a list of "
                f"choices, but is {allowed!r}"
            )
        check_size((len(allowed), 64), CPU)
        listed = allowed.tolist() if isinstance(allowed, np.ndarray) else allowed
        if not all(map(pd.api.types.is_hashable, listed)):
            raise ValueError(f"the choices of {name!r} must be hashable, such as tuples or text")
        choices = tuple(dict.fromkeys(listed))
        if any(isinstance(c, bool) or not isinstance(c, int | float | np.number) for c in choices):
            return cls(name, 0, len(choices) - 1, choices=choices, numeric=False)
        return cls._spanning(name, as_finite(choices, repr(name)), tuple(sorted(choices)))

    @classmethod
    def from_cells(cls, cells: pd.Series) -> Column:
        numbers = numbers_if_numeric(cells)
        if numbers is not None:
            return cls._spanning(cells.name, numbers, ())
        choices = tuple(sorted(dict.fromkeys(map(_choice, cells.unique())), key=str))
        return cls(cells.name, 0, len(choices) - 1, choices=choices, numeric=False)

    @classmethod
    def _spanning(cls, name: Hashable, numbers: np.ndarray, choices: tuple[Any, ...]) -> Column:
        """On a log scale if the values span decades and are spread more evenly that way."""
        low, middle, high = np.quantile(np.unique(numbers), [0, 0.5, 1]).tolist()
        log = 0 < _RATIO_FOR_LOG_SCALE * low <= high
        if log:
            linear_miss = 0.5 - (middle - low) / (high - low)
            log = abs(math.log(middle / low, high / low) - 0.5) < linear_miss
        return cls(name, low, high, log, choices=choices)

    @property
    def size(self) -> float:
        """How many values it can take."""
        if self.choices or self.integer:
            return len(self.choices) or self.high - self.low + 1
        return math.inf if self.high > self.low else 1

    @property
    def width(self) -> int:
        """How many coordinates it takes."""
        return 1 if self.numeric else len(self.choices)

    def read(self, cells: pd.Series) -> np.ndarray:
        """A user's values as floats; NaN for a choice that is unknown."""
        if not self.numeric:
            positions = {_choice(choice): i for i, choice in enumerate(self.choices)}
            return np.array([positions.get(_choice(c), np.nan) for c in cells.tolist()], float)
        numbers = numbers_if_numeric(cells.astype(object) if cells.dtype == "category" else cells)
        if numbers is None:
            raise ValueError(f"column {self.name!r} must hold numbers, but has {cells.iloc[0]!r}")
        return numbers

    def write(self, values: np.ndarray, index: Any) -> Any:
        if not self.choices:
            return values.astype(np.int64) if self.integer else values
        positions = np.searchsorted(self.choices, values) if self.numeric else values.astype(int)
        picked = [self.choices[i] for i in positions]
        # As objects, or pandas would turn a choice of None into NaN.
        return picked if self.numeric else pd.Series(picked, index, dtype=object)

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """A number's place in the range, from 0 to 1."""
        if self.high == self.low:
            return np.zeros_like(values)
        if self.log:
            return np.log(np.maximum(values / self.low, 1e-300)) / math.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """Maps [0, 1] evenly onto all that it can be."""
        if self.choices or self.integer:
            steps = np.minimum(np.floor(unit * self.size), self.size - 1)
            if self.choices and self.numeric:
                return np.array(self.choices, dtype=float)[steps.astype(int)]
            return self.low + steps
        if self.log:
            return (self.low * (self.high / self.low) ** unit).clip(self.low, self.high)
        return np.minimum(self.low + unit * (self.high - self.low), self.high)

    def to_unit(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `from_unit`. It takes any number to the nearest that it can be."""
        if self.choices and self.numeric:
            return (np.interp(values, self.choices, np.arange(self.size)) + 0.5) / self.size
        if self.choices or self.integer:
            return ((values - self.low + 0.5) / self.size).clip(0, 1)
        return self.scaled(values).clip(0, 1)


def _choice(cell: Any) -> Any:
    """Spaces around a choice mean nothing, and all kinds of empty are one choice."""
    if isinstance(cell, str):
        return cell.strip()
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell


class Columns(tuple[Column, ...]):
    """All the inputs. One that never varies is kept for the user and hidden from the model."""

    @cached_property
    def names(self) -> list[Hashable]:
        return [column.name for column in self]

    def as_frame(self, rows: Any) -> pd.DataFrame:
        """From a DataFrame, a Series, a dict or a list of dicts that has all these columns."""
        if isinstance(rows, pd.Series):
            rows = pd.DataFrame([rows])
        elif isinstance(rows, dict):
            several = any(isinstance(v, list | np.ndarray | pd.Series) for v in rows.values())
            rows = pd.DataFrame(rows if several else [rows])
        elif isinstance(rows, Sequence) and all(isinstance(row, dict) for row in rows):
            rows = pd.DataFrame(list(rows), columns=None if rows else self.names)
        if not isinstance(rows, pd.DataFrame):
            raise ValueError(f"rows must be a DataFrame or a dict, not {type(rows).__name__}")
        given = list(rows.columns)
        for name in self.names:
            if (count := given.count(name)) != 1:
                raise ValueError(f"rows must have one column {name!r}, but has {count or 'none'}")
        return rows

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """[N, P]."""
        return np.stack([column.read(frame[column.name]) for column in self], axis=1)

    def write(self, designs: np.ndarray, index: Any = None) -> pd.DataFrame:
        pairs = zip(self, designs.T, strict=True)
        return pd.DataFrame({c.name: c.write(values, index) for c, values in pairs}, index=index)

    def inputs(self) -> Inputs:
        """How the model scales `coordinates`."""
        varying = [column for _, column in self._varying]
        widths = [column.width for column in varying]
        is_choice = np.repeat([not column.numeric for column in varying], widths)
        spans = np.where(is_choice, math.sqrt(2 / _CHOICE_DISTANCE), 1.0)
        owners = np.repeat(np.arange(len(widths)), widths)
        return Inputs(*map(as_tensor, (0.5 * ~is_choice, spans, owners, np.flatnonzero(is_choice))))

    def coordinates(self, designs: np.ndarray) -> Tensor:
        """[N, d]: each number's place in its range, and a 0 or 1 for each choice."""
        check_size((len(designs), sum(column.width for _, column in self._varying)), CPU)
        parts = [
            c.scaled(designs[:, i, None]) if c.numeric else designs[:, i, None] == np.arange(c.size)
            for i, c in self._varying
        ]
        return as_tensor(np.concatenate(parts, axis=1, dtype=float))

    @cached_property
    def _varying(self) -> list[tuple[int, Column]]:
        varying = [(i, c) for i, c in enumerate(self) if c.high > c.low] or [(0, self[0])]
        if (total := sum(column.width for _, column in varying)) > MOST_COORDINATES:
            widest = max(self, key=lambda column: column.width)
            raise ValueError(
                f"numeric inputs and choices add up to {total:,}, above the limit of "
                f"{MOST_COORDINATES:,}; {widest.name!r} alone has {widest.width:,}"
            )
        return varying
