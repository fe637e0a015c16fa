"""Tables of features or contexts as numbers: text and categories become indicator columns.

A model keeps the axis that `learn_encoding` gives, and passes later tables through `encoded`. Rows
stay in their order and lose their labels. What has no labels, such as an array or a sparse matrix,
passes through as it is.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesband.backend.arrays import CPU, check_size
from bayesband.validation.alignment import LABELS, Axis, by_last, is_labelled, row_names
from bayesband.validation.arrays import ArrayLike, as_numbers
from bayesband.validation.cells import Cells, Level

MOST_LEVELS = 1000
# A column is taken for ids once it has more levels than this, of which next to none repeat.
_MOST_SINGLE_LEVELS, _DISTINCT_SHARE = 50, 0.9
_NUMBER_TYPES = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}


@dataclass(frozen=True, eq=False)
class Encoding(Axis):
    """The columns of a table in which some hold levels."""

    slots: tuple[int | dict[Level, int], ...] = ()
    """For each column, its place among the numbers, or that of each level's indicator."""
    unproven: frozenset[int] = frozenset()
    """The columns whose levels have not yet been seen to repeat."""

    @cached_property
    def width(self) -> int:
        """How many numbers a row becomes. A column with no levels yet keeps a place for one."""
        return sum(1 if isinstance(slot, int) else max(len(slot), 1) for slot in self.slots)

    @property
    def encoded_names(self) -> list[Any]:
        """For each number, its column's name, or "column=level"."""
        names = dict(enumerate(self.names))
        for name, slot in zip(self.names, self.slots, strict=True):
            if isinstance(slot, int):
                names[slot] = name
            else:
                names |= {place: f"{name}={level}" for level, place in slot.items()}
        return [names[place] for place in range(self.width)]

    def known_row(self, table: Any) -> np.ndarray | None:
        """The quick way for one user: [width] or [1, width], if nothing is new or doubtful."""
        shape: tuple[int, ...] = (self.width,)
        if hasattr(table, "iloc") and table.shape[:-1] in ((), (1,)):
            shape, names = (*table.shape[:-1], self.width), table.keys().tolist()
            table = dict(zip(names, table.to_numpy().ravel().tolist(), strict=True))
            table = table if len(table) == len(names) else None
        if type(table) is not dict or len(table) != len(self.slots):
            return None
        row = np.zeros(self.width)
        with suppress(KeyError, TypeError, OverflowError):
            for name, slot in zip(self.names, self.slots, strict=True):
                cell = table[name]
                if not isinstance(slot, int):
                    row[slot[str(cell) if type(cell) is int else cell]] = 1.0
                elif type(cell) in _NUMBER_TYPES and not math.isnan(cell):
                    row[slot] = cell
                else:
                    return None
            return row.reshape(shape)
        return None


def learn_encoding(table: ArrayLike, name: str) -> tuple[Axis | None, ArrayLike]:
    """The columns of a model's own table, and the table as numbers.

    A column's indicators stand in its place, in the order of the levels as text.
    """
    if (axis := Axis.of_last(table)) is None:
        return None, table
    if (numbers := _plain(table, axis, name)) is not None:
        return axis, _complete(numbers, axis, name)
    columns, shape = _columns(table, axis, name)
    slots: list[Any] = []
    width = 0
    for cells in columns:
        if cells.holds_levels():
            slots.append(_with_levels({}, cells, width, width + 1, is_proven=False)[0])
        else:
            slots.append(width)
        width += 1 if isinstance(slots[-1], int) else max(len(slots[-1]), 1)
    axis = _axis_with(axis, slots)
    return axis, _complete(_numbers(columns, shape, axis), axis, name)


def encoded(table: ArrayLike, axis: Axis | None, name: str, allow_nan: bool = False) -> ArrayLike:
    """A later table as numbers, by the `axis` of the first. A new level has no indicator."""
    if not is_labelled(table):
        return table
    if isinstance(axis, Encoding):
        if (numbers := axis.known_row(table)) is not None:
            return numbers
    else:
        axis = axis or Axis.of_last(table)
        if axis is None:
            return table
        numbers = _plain(table, axis, name)
    numbers = _numbers(*_columns(table, axis, name), axis) if numbers is None else numbers
    return numbers if allow_nan else _complete(numbers, axis, name)


def by_column(points: ArrayLike, columns: Axis | None, name: str) -> ArrayLike:
    """Points as numbers, by the encoding of `columns`.

    A Series is one input of many points, unless it has an entry for each column.
    """
    if is_one_point(points, columns):
        return encoded([points], columns, name)
    if getattr(points, "ndim", 2) == 1:
        is_levels = isinstance(columns, Encoding) and len(columns.names) == 1
        if not (columns and is_levels and hasattr(points, "iloc")):
            return points
        points = points.to_frame(columns.names[0])
    return encoded(points, columns, name)


def new_rows(table: ArrayLike, columns: Axis | None, name: str) -> tuple[Axis | None, ArrayLike]:
    """For `add_arms`: the labels of the rows, if they have any, and the rows as numbers."""
    names = None if is_one_point(table, columns) else Axis.of_rows(table) or row_names(table)
    return names, by_column(table, columns, name)


def is_one_point(points: Any, columns: Axis | None) -> bool:
    """Whether it is a dict or a Series with one cell for each of the named `columns`."""
    given = Axis.of_rows(points) if getattr(points, "ndim", 1) == 1 else None
    if not (given and columns and columns.kind == LABELS and columns.has_same_names(given)):
        return False
    return np.ndim(points[columns.names[0]]) == 0


def live_encoding(table: ArrayLike, name: str) -> Axis | None:
    """The columns of the first of a stream of tables, each in its own place, with no levels yet."""
    if (axis := Axis.of_last(table)) is None:
        return None
    if (numbers := _plain(table, axis, name)) is not None and not np.isnan(numbers).any():
        return axis
    columns, _ = _columns(table, axis, name)
    slots: list[Any] = [
        {} if cells.holds_levels() else place for place, cells in enumerate(columns)
    ]
    return _axis_with(axis, slots, {i for i, slot in enumerate(slots) if slot == {}})


def with_new_levels(axis: Encoding, table: ArrayLike, name: str) -> tuple[Encoding, np.ndarray]:
    """`axis`, or a wider one with an indicator at the end for each level that is new to it, and
    the table as numbers by that."""
    if (row := axis.known_row(table)) is not None:
        return replace(axis, unproven=frozenset()) if axis.unproven else axis, row
    columns, shape = _columns(table, axis, name)
    slots, unproven, width = list(axis.slots), set(axis.unproven), axis.width
    for i, (cells, known) in enumerate(zip(columns, slots, strict=True)):
        if not isinstance(known, int):
            first = width if known else i
            rest = width + bool(known)
            slots[i], repeats = _with_levels(known, cells, first, rest, i not in unproven)
            width += max(len(slots[i]), 1) - max(len(known), 1)  # type: ignore[arg-type]
            unproven -= {i} if repeats else set()
    if tuple(slots) != axis.slots or unproven != axis.unproven:
        axis = replace(axis, slots=tuple(slots), unproven=frozenset(unproven))
    return axis, _complete(_numbers(columns, shape, axis), axis, name)


def _axis_with(axis: Axis, slots: list[Any], unproven: Any = ()) -> Axis:
    if all(isinstance(slot, int) for slot in slots):
        return axis
    return Encoding(axis.names, axis.kind, tuple(slots), frozenset(unproven))


def _with_levels(
    known: dict[Level, int], cells: Cells, first: int, rest: int, is_proven: bool
) -> tuple[dict[Level, int], bool]:
    """`known` with the new levels at the places `first`, `rest`, `rest` + 1 and so on, and whether
    the column is by now known to hold no ids."""
    levels, codes = cells.levels(known)
    new = sorted(set(levels) - known.keys(), key=lambda level: (level is None, level))
    count = len(known) + len(new)
    is_proven |= cells.is_categorical or len(new) < _DISTINCT_SHARE * len(codes)
    if count > _MOST_SINGLE_LEVELS and not is_proven:
        raise ValueError(
            f"{cells.where} looks like ids: it has {count:,} levels, of which next to none "
            "repeat; leave it out, or use .astype('category') for an indicator of each"
        )
    if count > MOST_LEVELS:
        raise ValueError(
            f"{cells.where} has {count:,} levels, above the limit of {MOST_LEVELS:,}; leave it "
            "out, or put the rare ones together"
        )
    places = first, *range(rest, rest + len(new))
    return known | dict(zip(new, places, strict=False)), is_proven


def _plain(table: Any, axis: Axis, name: str) -> np.ndarray | None:
    """A table that holds numbers only, with its columns in order."""
    if type(table) is dict and len(table) == len(axis.names):
        with suppress(KeyError):
            row = [table[column] for column in axis.names]
            if _NUMBER_TYPES.issuperset(map(type, row)):
                return as_numbers(row, name)
    for part in table if isinstance(table, list | tuple) else [table]:
        if hasattr(part, "iloc"):
            dtypes = part.dtypes.tolist() if part.ndim == 2 else [part.dtype]
            if not all(isinstance(it, np.dtype) and it.kind in "biuf" for it in dtypes):
                return None
        elif is_labelled(part) and any(map(_is_cell_of_another_kind, part.values())):
            return None
    return as_numbers(by_last(table, axis, name), name)


def _is_cell_of_another_kind(cell: Any) -> bool:
    is_row = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
    return not (is_row or type(cell) in _NUMBER_TYPES)


def _columns(table: Any, axis: Axis, name: str) -> tuple[list[Cells], tuple[int, ...]]:
    """The cells of each of `axis`, and the shape [...] of the rows."""
    is_list = isinstance(table, list | tuple)
    parts = by_last(table if is_list else [table], axis, name)
    shapes = {getattr(part, "shape", None) or (len(part),) for part in parts}
    if len(shapes) > 1 or min(shapes)[-1] != len(axis.names):
        raise ValueError(
            f"{name} has shape {max(shapes)}, but {len(axis.names)} columns are needed"
        )
    shape = (len(parts),) * is_list + min(shapes)[:-1]
    wheres = [f"column {column!r} of {name}" for column in axis.names]
    if len(min(shapes)) == 1:
        return list(map(Cells.of_list, zip(*parts, strict=True), wheres)), shape
    import pandas as pd

    frames = (pd.DataFrame(part).set_axis(range(len(wheres)), axis=1) for part in parts)
    frame = pd.concat(frames) if len(parts) > 1 else parts[0]
    return list(map(Cells.of_series, (column for _, column in frame.items()), wheres)), shape


def _numbers(columns: list[Cells], shape: tuple[int, ...], axis: Axis) -> np.ndarray:
    slots, width = getattr(axis, "slots", range(len(columns))), getattr(axis, "width", len(columns))
    check_size((*shape, width), CPU)
    numbers = np.zeros((*shape, width))
    rows = numbers.reshape(-1, width)
    for cells, slot in zip(columns, slots, strict=True):
        if isinstance(slot, int):
            rows[:, slot] = cells.numbers()
        else:
            levels, codes = cells.levels(slot)
            places = np.array([slot.get(level, -1) for level in levels], np.int64)[codes]
            rows[places >= 0, places[places >= 0]] = 1.0
    return numbers


def _complete(numbers: np.ndarray, axis: Axis, name: str) -> np.ndarray:
    names = getattr(axis, "width", len(axis.names))
    if numbers.shape[-1:] == (names,) and (missing := np.isnan(numbers)).any():
        column = getattr(axis, "encoded_names", axis.names)[np.nonzero(missing)[-1][0]]
        raise ValueError(
            f"{name} must be finite, but column {column!r} has a missing value (NaN); fill it, as "
            "with the median, and add a column that says where it was missing if that matters"
        )
    return numbers
