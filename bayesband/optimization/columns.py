"""The inputs of an experiment, and how a user's values are read and written.

Inside, a design is a row of floats: the number itself, or the position of a choice.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor, check_size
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
    others: tuple[Any, ...] = ()
    """What was told, but is never suggested: further choices, or other values of a constant."""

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
        choices = tuple({_exactly(choice): choice for choice in listed}.values())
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

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Which of `values` it can be."""
        return np.isclose(self.from_unit(self.to_unit(np.nan_to_num(values))), values, 1e-9, 0)

    def with_choices(self, cells: pd.Series) -> Column:
        """With room in the model for these unknown choices."""
        new = list(map(_choice, cells.tolist()))
        if "" in new:
            row = cells.index[new.index("")]
            raise ValueError(f"row {row}, column {self.name!r}: the choice is missing")
        return replace(self, others=(*self.others, *{_exactly(c): c for c in new}.values()))

    def read(self, cells: pd.Series) -> np.ndarray:
        """A user's values as floats; NaN for a choice that is unknown."""
        if not self.numeric:
            known, listed = self._positions, cells.tolist()
            found = list(map(known.get, map(_exactly, listed)))
            if None in found:
                found = [known.get(_exactly(cell), known.get(_choice(cell))) for cell in listed]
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

    @cached_property
    def _positions(self) -> dict[Any, int]:
        """A choice as it stands goes first, so that those which only look alike stay apart."""
        levels = list(enumerate(self.levels))
        return {key(choice): i for key in (_choice, _exactly) for i, choice in levels[::-1]}


def _exactly(cell: Any) -> Any:
    """A key under which True is not 1, and the NaN that pandas makes of None is None again."""
    if isinstance(cell, str):
        return cell
    is_missing = pd.api.types.is_scalar(cell) and pd.isna(cell)
    return isinstance(cell, bool | np.bool_), None if is_missing else cell


def _choice(cell: Any) -> Any:
    """Spaces around a choice mean nothing, and all kinds of empty are one choice."""
    if isinstance(cell, str):
        return cell.strip()
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell


def as_table(rows: Any) -> pd.DataFrame | None:
    """From a DataFrame, one row as a Series, a dict or a list of dicts; otherwise `None`."""
    if isinstance(rows, pd.Series):
        return pd.DataFrame([rows])
    if isinstance(rows, Mapping):
        several = any(isinstance(v, list | range | np.ndarray | pd.Series) for v in rows.values())
        return pd.DataFrame(dict(rows) if several else [dict(rows)])
    if isinstance(rows, Sequence) and rows and all(isinstance(row, dict) for row in rows):
        return pd.DataFrame(list(rows))
    return rows if isinstance(rows, pd.DataFrame) else None


class Columns(tuple[Column, ...]):
    """All the inputs."""

    @cached_property
    def names(self) -> list[Hashable]:
        return [column.name for column in self]

    def as_frame(self, rows: Any) -> pd.DataFrame:
        """As `as_table`, checked to have all these columns."""
        is_empty = isinstance(rows, list | tuple) and not rows
        table = pd.DataFrame(columns=self.names) if is_empty else as_table(rows)
        if table is None:
            raise ValueError(f"rows must be a DataFrame or a dict, not {type(rows).__name__}")
        given = list(table.columns)
        for name in self.names:
            if (count := given.count(name)) != 1:
                raise ValueError(f"rows must have one column {name!r}, but has {count or 'none'}")
        return table

    def position(self, name: Any) -> int:
        if name not in self.names:
            raise ValueError(f"there is no input {name!r}")
        return self.names.index(name)

    def admitting(self, frame: pd.DataFrame) -> tuple[Columns, np.ndarray]:
        """These very columns if they can hold `frame`, or else wider ones; and its designs."""
        designs, wider = self.read(frame), list(self)
        for i, (column, values) in enumerate(zip(self, designs.T, strict=True)):
            if not column.numeric and (is_new := np.isnan(values)).any():
                wider[i] = column.with_choices(frame[column.name][is_new])
            elif not column.varies and not np.allclose(values, column.low, 1e-6, 0):
                wider[i] = replace(
                    column, others=(float(values[abs(values - column.low).argmax()]),)
                )
        if all(old is new for old, new in zip(self, wider, strict=True)):
            return self, designs
        return Columns(wider), Columns(wider).read(frame)

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """[N, P]."""
        return np.stack([column.read(frame[column.name]) for column in self], axis=1)

    def write(self, designs: np.ndarray, index: Any = None) -> pd.DataFrame:
        pairs = zip(self, designs.T, strict=True)
        return pd.DataFrame({c.name: c.write(values, index) for c, values in pairs}, index=index)

    def places(self, designs: np.ndarray) -> Tensor:
        """[N, P]: each number's place in its range, and each choice's position."""
        pairs = zip(self, designs.T, strict=True)
        return as_tensor(np.stack([c.scaled(v) if c.numeric else v for c, v in pairs], axis=1))
