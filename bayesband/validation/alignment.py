"""Matches dicts and pandas objects by their labels. Every call that takes one comes through here.

The hard part is an index of whole numbers with no name, which may hold ids or only row numbers.
It is taken by label where it holds the labels, by position where it cannot be meant otherwise, and
is refused where it could be either.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.validation.arrays import as_numbers, is_sparse

LABELS, NUMBERS, DEFAULT, POSITIONS = "labels", "numbers", "default", "positions"
"""The kinds of axis: labels for sure; an unnamed index of whole numbers; one that counts from 0,
as pandas makes by default; and that of a plain array."""

_BY_POSITION = "to go by position, pass its .to_numpy()"


def as_label(value: Any) -> Hashable:
    # A tensor hashes by identity, so equal ones would become different labels.
    return value.item() if isinstance(value, Tensor | np.generic) and not value.ndim else value


def is_labelled(values: object) -> bool:
    """Whether it is a dict, a Series or a DataFrame, or a list of those."""
    if type(values) is np.ndarray:
        return False
    if type(values) in (list, tuple) and values:
        values = values[0]  # type: ignore[index]
    return hasattr(values, "items") and not is_sparse(values)  # one sparse format is a dict


@dataclass(frozen=True, eq=False)
class Axis:
    """What the entries along one axis are called."""

    names: Sequence[Hashable]
    kind: str = LABELS

    @classmethod
    def of_rows(cls, values: Any) -> Axis | None:
        """Of a dict, a Series or a DataFrame, and otherwise `None`."""
        if isinstance(values, Mapping) and not is_sparse(values):
            keys = tuple(map(as_label, values))
            # Keys that number the entries say where each belongs.
            return cls(range(len(keys)) if set(keys) == set(range(len(keys))) else keys)
        return cls._of_index(values.index) if hasattr(values, "iloc") else None

    @classmethod
    def of_last(cls, values: Any) -> Axis | None:
        """As `of_rows`, but a DataFrame's columns; of a list, its first entry's."""
        if not is_labelled(values):
            return None
        values = values[0] if isinstance(values, list | tuple) else values
        is_table = hasattr(values, "iloc") and values.ndim == 2
        return cls._of_index(values.columns) if is_table else cls.of_rows(values)

    @classmethod
    def positions(cls, count: int) -> Axis:
        return cls(range(count), POSITIONS)

    @classmethod
    def _of_index(cls, index: Any) -> Axis:
        if index.name is not None or index.dtype.kind not in "iu":
            return cls(tuple(index.tolist()))
        if np.array_equal(index, np.arange(len(index))):
            return cls(range(len(index)), DEFAULT)
        return cls(tuple(index.tolist()), NUMBERS)

    @property
    def has_labels(self) -> bool:
        return self.kind in (LABELS, NUMBERS)

    @cached_property
    def places(self) -> dict[Hashable, int]:
        return {name: place for place, name in enumerate(self.names)}

    def equals(self, other: Axis | None) -> bool:
        if other is None:
            return False
        return self.names == other.names or tuple(self.names) == tuple(other.names)

    def is_same(self, other: Axis | None) -> bool:
        """Whether the two could be the index of one table."""
        return other is not None and other.kind == self.kind and self.equals(other)

    def has_same_names(self, other: Axis) -> bool:
        return self.places.keys() == other.places.keys()

    def conflicts_with(self, other: Axis) -> bool:
        """Whether the two name some of the same things, but not all in the same places."""
        return not (self.equals(other) or self.places.keys().isdisjoint(other.places))

    def order_in(self, given: Axis, name: str, whole: Axis | None = None) -> list[int] | None:
        """Where each of these names stands in `given`, or `None` if that is taken as it stands.

        `whole` is the axis of which this is a part, if any.
        """
        if self.equals(given):
            return None
        if given.kind == DEFAULT or not self.has_labels:
            if len(given.names) != len(self.names) or not self.has_same_names(given):
                return None
            if given.kind == DEFAULT or (given.kind, self.kind) == (NUMBERS, POSITIONS):
                raise Ambiguous(name, [given.places[label] for label in self.names])
        elif given.kind == NUMBERS and not (whole or self)._could_hold_any(given.names):
            return None  # what a filter left of a table's row numbers
        return self._order_by_label(given, name)

    def followed_by(self, new: Axis | None, count: int) -> Axis:
        """With `count` more entries, which go by their positions if they have no labels."""
        numbers = range(len(self.names), len(self.names) + count)
        if not self.has_labels:
            return Axis(range(numbers.stop), self.kind)
        return Axis((*self.names, *(new.names if new and new.has_labels else numbers)), self.kind)

    def at(self, places: list[int]) -> Axis:
        """With only these entries, which are numbered anew if they have no labels."""
        names = tuple(self.names[i] for i in places) if self.has_labels else range(len(places))
        return Axis(names, self.kind)

    def _could_hold_any(self, numbers: Iterable[Hashable]) -> bool:
        return any(number in self.places or str(number) in self.places for number in numbers)

    def _order_by_label(self, given: Axis, name: str) -> list[int]:
        advice = f"; {_BY_POSITION}" if given.kind == NUMBERS else ""
        if unknown := [label for label in given.names if label not in self.places]:
            raise KeyError(f"{name} has an entry for the unknown label {unknown[0]!r}{advice}")
        if len(given.places) < len(given.names):
            raise ValueError(f"{name} has several entries for one label{advice}")
        if absent := [label for label in self.names if label not in given.places]:
            raise KeyError(f"{name} has no entry for {absent[0]!r}{advice}")
        return [given.places[label] for label in self.names]


class Ambiguous(ValueError):
    def __init__(self, name: str, order: Any = None) -> None:
        super().__init__(name)
        self.order = order
        """The order by label."""

    def __str__(self) -> str:
        return (
            f"the index of {self.args[0]} could hold labels or row numbers, and the two readings "
            f"differ; to go by label, name it with .rename_axis('id'), and {_BY_POSITION}"
        )


def row_names(tables: Any) -> Axis | None:
    """Those of a DataFrame or a dict of rows, or of the first in a list of DataFrames."""
    if isinstance(tables, list | tuple):
        return row_names(tables[0]) if tables and hasattr(tables[0], "iloc") else None
    return Axis.of_rows(tables) if getattr(tables, "ndim", 2) == 2 else None


def shared_axis(*axes: Axis | None) -> Axis | None:
    """For inputs about the same things: the first with more than positions, or the first."""

    def is_sure(axis: Axis) -> bool:
        return axis.has_labels and not axis.has_same_names(Axis.positions(len(axis.names)))

    given = [axis for axis in axes if axis is not None]
    return next(filter(is_sure, given), given[0] if given else None)


def by_rows(values: Any, axis: Axis | None, name: str, whole: Axis | None = None) -> Any:
    """A dict, a Series or a DataFrame's rows in the order of `axis`; anything else as it is."""
    if not is_labelled(values):
        return values
    if isinstance(values, list | tuple):
        return [by_rows(each, axis, name, whole) for each in values]
    given = Axis.of_rows(values)
    if given is None:
        return values
    axis = axis or given
    if isinstance(values, Mapping):
        axis._order_by_label(given, name)
        by_label = {as_label(key): value for key, value in values.items()}
        return [by_label[label] for label in axis.names]
    try:
        order = axis.order_in(given, name, whole)
    except Ambiguous as doubt:
        if not np.array_equal(values.iloc[doubt.order], values):
            raise
        order = None
    return values if order is None else values.iloc[order]


def by_last(values: Any, axis: Axis | None, name: str) -> Any:
    """As `by_rows`, but for a DataFrame's columns."""
    if not is_labelled(values):
        return values
    if isinstance(values, list | tuple):
        return [by_last(each, axis, name) for each in values]
    if not hasattr(values, "iloc") or values.ndim == 1:
        return by_rows(values, axis, name)
    given = Axis.of_last(values)
    order = axis.order_in(given, f"the header of {name}") if axis and given else None
    return values if order is None else values.iloc[:, order]


def with_shared_axis(**inputs: Any) -> tuple[Axis | None, list[Any]]:
    """Inputs [..., L] about the same things, in one order, and the names of that order."""
    axis = shared_axis(*map(Axis.of_last, inputs.values()))
    return axis, [by_last(values, axis, name) for name, values in inputs.items()]


def in_order_of(values: Any, axis: Axis, table: Axis | None, name: str) -> Any:
    """As `by_last`, but values from the `table` that held the labels go with them by position."""
    is_from_table = hasattr(values, "iloc") and table and table.is_same(Axis.of_last(values))
    return values if is_from_table else by_last(values, axis, name)


def rows_in_order_of(values: Any, axis: Axis | None, table: Axis | None, name: str) -> Any:
    """The same for the rows of a table."""
    is_from_table = hasattr(values, "iloc") and table and table.is_same(Axis.of_rows(values))
    return values if is_from_table else by_rows(values, axis, name)


def without_labels(values: Any, name: str) -> Any:
    """Once they have been matched: plain numbers, which nothing will match again."""
    if not is_labelled(values):
        return values
    if isinstance(values, list | tuple):
        return [without_labels(each, name) for each in values]
    return as_numbers(values, name)


def beside(values: Any, table: Any, name: str) -> Any:
    """`values` with a row for each row of `table`, by their indexes if both are pandas objects."""
    are_tables = hasattr(values, "iloc") and hasattr(table, "iloc")
    return by_rows(values, Axis.of_rows(table), name) if are_tables else values


def by_slot(values: Any, action: Any, arms: np.ndarray, axis: Axis, name: str) -> Any:
    """Values for the slots of `arms` [..., K], from ones that go by those arms' names in `axis`.

    `action` is what the caller gave for `arms`. Values from the same table go with its rows.
    """
    if not is_labelled(values):
        return values
    if isinstance(values, list | tuple):
        if arms.ndim < 2 or len(values) != len(arms):
            raise ValueError(f"{name} is for {len(values)} rounds, but the action is not")
        rounds = action if isinstance(action, list | tuple) else arms
        return [by_slot(*each, axis, name) for each in zip(values, rounds, arms, strict=True)]
    if arms.ndim > 1:
        return _log_by_slot(beside(values, action, name), action, arms, axis, name)
    # An arm past the end is refused later, by its number.
    names = tuple(
        axis.names[arm] if arm < len(axis.names) else arm for arm in arms[arms >= 0].tolist()
    )
    played = Axis(names, LABELS if axis.has_labels else DEFAULT)
    given, table = Axis.of_rows(values), Axis.of_rows(action)
    is_alike = given and table and (table.kind == LABELS) == (given.kind == LABELS)
    if given and table and is_alike and hasattr(values, "iloc") and table.has_same_names(given):
        if not table.equals(given) and played.has_same_names(given) and not played.equals(table):
            raise Ambiguous(name)
        return by_rows(values, table, name)
    return by_rows(values, played, name, axis)


def _log_by_slot(values: Any, action: Any, arms: np.ndarray, axis: Axis, name: str) -> Any:
    """A table of rounds has a column for each slot, or for each arm."""
    if isinstance(values, Mapping):
        raise ValueError(f"{name} is one dict, but the action has several rounds; give a list")
    columns, slots = Axis.of_last(values), Axis.of_last(action)
    if columns is None or values.ndim != 2 or arms.ndim != 2 or len(values) != len(arms):
        return values
    if slots and hasattr(action, "iloc") and slots.has_same_names(columns):
        return by_last(values, slots, name)
    place_of = np.array([*(columns.places.get(label, -1) for label in axis.names), -1])
    places = place_of[np.where(arms < len(axis.names), arms, -1).clip(-1)]
    absent = (places < 0) & (arms >= 0)
    if absent.any():
        if axis.has_labels and columns.has_labels and place_of.max() >= 0:
            label = axis.names[min(arms[absent][0], len(axis.names) - 1)]
            raise KeyError(f"{name} has no column for {label!r}; {_BY_POSITION}")
        return values
    table = as_numbers(values, name)
    picked = np.take_along_axis(table, places, 1)
    is_sure = columns.kind == LABELS or (axis.has_labels and columns.has_labels)
    if not is_sure and table.shape == arms.shape and (picked != table)[arms >= 0].any():
        raise Ambiguous(f"the columns of {name}")
    return picked
