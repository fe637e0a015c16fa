"""One input of an experiment. Inside, its value is the number itself, or a choice's position."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesband.backend.arrays import CPU, check_size
from bayesband.readers.cells import numbers_if_numeric
from bayesband.validation.arrays import as_count, as_finite, as_scalar, as_scale

_RATIO_FOR_LOG_SCALE = 100
# Where a 0 goes on a log scale, in ranges.
_PLACE_OF_ZERO = -0.5


@dataclass(frozen=True)
class Integer:
    """An integer input of a search space.

    Args:
        low: The least value.
        high: The greatest value, which is included.
        log: Whether it is searched on a log scale, like a batch size. `low` must then be positive.
    """

    low: int
    high: int
    log: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.log, bool):
            raise ValueError(f"log must be True or False, not {self.log!r}")
        low = as_count(self.low, "low", least=1 if self.log else -(2**52))
        as_count(self.high, "high", least=low)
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


class Condition(NamedTuple):
    """An input exists only while the one at the position `parent` has one of `values`. Otherwise
    designs hold `resting` for it, so that it makes no difference."""

    parent: int
    values: tuple[float, ...]
    resting: float

    def is_unmet(self, designs: np.ndarray, is_idle: np.ndarray) -> np.ndarray:
        return is_idle[:, self.parent] | ~np.isin(designs[:, self.parent], self.values)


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
    others: tuple[Any, ...] = ()
    """What was told, but is never suggested: further choices, or other values of a constant."""
    when: Condition | None = None

    @classmethod
    def from_range(cls, name: Hashable, allowed: Any) -> Column:
        if isinstance(allowed, Integer):
            return cls(name, allowed.low, allowed.high, allowed.log, integer=True)
        if isinstance(allowed, Log):
            return cls(name, allowed.low, allowed.high, log=True)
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
        choices = tuple({_exactly(choice): choice for choice in listed}.values())
        if len(choices) < len(listed) and not all(map(pd.api.types.is_hashable, listed)):
            raise ValueError(f"the choices of {name!r} must be hashable, or differ in their repr")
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
    def levels(self) -> tuple[Any, ...]:
        return self.choices + self.others

    @property
    def varies(self) -> bool:
        return self.high > self.low or bool(self.others)

    def every_value(self) -> np.ndarray:
        """Of a column with a finite `size`."""
        if self.choices and self.numeric:
            return np.array(self.choices, dtype=float)
        return self.low + np.arange(self.size, dtype=float)

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Which of `values` it can be."""
        return np.isclose(self.from_unit(self.to_unit(np.nan_to_num(values))), values, 1e-9, 0)

    def with_choices(self, cells: pd.Series) -> Column:
        """With room in the model for these unknown choices."""
        new = list(map(_choice, cells.tolist()))
        if "" in (keys := list(map(_exactly, new))):
            row = cells.index[keys.index("")]
            raise ValueError(f"row {row}, column {self.name!r}: the choice is missing")
        return replace(self, others=(*self.others, *dict(zip(keys, new, strict=True)).values()))

    def read(self, cells: pd.Series) -> np.ndarray:
        """A user's values as floats; NaN for a choice that is unknown."""
        if not self.numeric:
            known, listed = self._positions, cells.tolist()
            found = list(map(known.get, map(_exactly, listed)))
            if None in found:
                found = [known.get(_exactly(cell), known.get(_loosely(cell))) for cell in listed]
            return np.array(found, float)
        numbers = numbers_if_numeric(cells.astype(object) if cells.dtype == "category" else cells)
        if numbers is None:
            raise ValueError(f"column {self.name!r} must hold numbers, but has {cells.iloc[0]!r}")
        return numbers

    def write(self, values: np.ndarray, index: Any) -> Any:
        if not self.numeric:
            # As objects, or pandas would turn a choice of None into NaN.
            return pd.Series([self.levels[i] for i in values.astype(int)], index, dtype=object)
        if self.choices:
            as_listed = {float(choice): choice for choice in self.choices}
            return [as_listed.get(value, value) for value in values.tolist()]
        is_whole = self.integer and ((values % 1 == 0) & (abs(values) < 2**63)).all()
        return values.astype(np.int64) if is_whole else values

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """A number's place in the range: from 0 to 1, if it is inside."""
        if self.log and self.high > self.low:
            ratios = np.maximum(values / self.low, 1e-300)
            places = np.log(ratios) / math.log(self.high / self.low)
            return np.where(values > 0, places, _PLACE_OF_ZERO)
        span = self.high - self.low or (self.others[0] - self.low if self.others else math.inf)
        return (values - self.low) / span

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """Maps [0, 1] evenly onto all that it can be."""
        if self.integer and self.log:
            reals = (self.low - 0.5) * ((self.high + 0.5) / (self.low - 0.5)) ** unit
            return reals.round().clip(self.low, self.high)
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
        if self.integer and self.log:
            ratios = values.clip(self.low, self.high) / (self.low - 0.5)
            return np.log(ratios) / math.log((self.high + 0.5) / (self.low - 0.5))
        if self.choices and self.numeric:
            return (np.interp(values, self.choices, np.arange(self.size)) + 0.5) / self.size
        if self.choices or self.integer:
            return ((values - self.low + 0.5) / self.size).clip(0, 1)
        return self.scaled(values).clip(0, 1)

    @cached_property
    def _positions(self) -> dict[Any, int]:
        """A choice as it stands goes first, so that those which only look alike stay apart."""
        levels = list(enumerate(self.levels))
        return {key(choice): i for key in (_loosely, _exactly) for i, choice in levels[::-1]}


def _exactly(cell: Any) -> Any:
    """A key under which True is not 1, and the NaN that pandas makes of None is None again."""
    if isinstance(cell, str):
        return cell
    if not pd.api.types.is_hashable(cell):
        return type(cell), repr(cell)
    is_missing = pd.api.types.is_scalar(cell) and pd.isna(cell)
    return isinstance(cell, bool | np.bool_), None if is_missing else cell


def _choice(cell: Any) -> Any:
    """Spaces around a choice mean nothing, and all kinds of empty are one choice."""
    if isinstance(cell, str):
        return cell.strip()
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell


def _loosely(cell: Any) -> Any:
    return _exactly(_choice(cell))
