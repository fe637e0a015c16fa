"""All the inputs of an experiment. Inside, a design is a row with a float for each."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.optimization.columns import Column, Condition
from bayesband.validation.cells import lookalikes

ROUGHLY_MET = 0.05
"""A setting within this fraction of its range of the one asked for is taken for that one."""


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

    @classmethod
    def from_space(cls, space: Mapping[Any, Any]) -> Columns:
        return cls(_unnested(space, None, []))

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Columns:
        return cls(Column.from_cells(table[name]) for name in table.columns)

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

    def check_spelling(self, frame: pd.DataFrame) -> None:
        """Raise if a new choice in `frame` may be a known one, typed another way."""
        for column in self:
            if not column.numeric and column.name in frame:
                cells = frame[column.name]
                new = cells[np.isnan(column.read(cells))]
                for row, cell in new[~new.astype(str).duplicated()].items():
                    if doubt := lookalikes([cell], column.levels):
                        raise ValueError(
                            f"row {row}, column {column.name!r}: {doubt}; spell them alike, or "
                            "put both in the space"
                        )

    def check_order(self, rows: pd.DataFrame, results: pd.DataFrame) -> None:
        """Raise if the inputs that stand beside `results` are those of `rows` in another order."""
        for column in self:
            if column.when is None and list(results).count(column.name) == 1:
                try:
                    ours, theirs = (column.read(it[column.name]) for it in (rows, results))
                except ValueError:  # these inputs are not otherwise read
                    continue
                if column.numeric:
                    ours, theirs = column.scaled(ours), column.scaled(theirs)
                differs, when_sorted = (
                    abs(arrange(ours) - arrange(theirs)) > ROUGHLY_MET
                    for arrange in (np.asarray, np.sort)
                )
                if differs.sum() > 2 * when_sorted.sum() + 1:
                    raise ValueError(
                        f"the values for row {rows.index[differs.argmax()]} stand beside another "
                        f"{column.name!r}, so they seem to be in another order than the rows; to "
                        "go by their own inputs, pass that table twice, as tell(results, results)"
                    )

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """[N, P]. The cells of an input that does not exist in their row are not looked at."""
        designs = np.empty((len(frame), len(self)))
        is_idle = np.zeros(designs.shape, bool)
        for i, column in enumerate(self):
            if column.when is None:
                designs[:, i] = column.read(frame[column.name])
            else:
                is_idle[:, i] = idle = column.when.is_unmet(designs, is_idle)
                designs[idle, i] = column.when.resting
                designs[~idle, i] = column.read(frame[column.name][~idle].infer_objects())
        return designs

    def write(self, designs: np.ndarray, index: Any = None) -> pd.DataFrame:
        """With `None` for an input that does not exist in its row."""
        cells = {}
        for column, values, idle in zip(self, designs.T, self._idle(designs).T, strict=True):
            cells[column.name] = column.write(values, index)
            if column.when is not None:
                cells[column.name] = pd.Series(cells[column.name], index, dtype=object)
                cells[column.name][idle] = None
        return pd.DataFrame(cells, index=index)

    def settled(self, designs: np.ndarray) -> np.ndarray:
        """With the inputs that do not exist at their resting values."""
        if not any(column.when for column in self):
            return designs
        resting = [column.when.resting if column.when else 0.0 for column in self]
        return np.where(self._idle(designs), resting, designs)

    def places(self, designs: np.ndarray) -> Tensor:
        """[N, P]: each number's place in its range, and each choice's position."""
        pairs = zip(self, designs.T, strict=True)
        return as_tensor(np.stack([c.scaled(v) if c.numeric else v for c, v in pairs], axis=1))

    def _idle(self, designs: np.ndarray) -> np.ndarray:
        is_idle = np.zeros(designs.shape, bool)
        for i, column in enumerate(self):
            if column.when is not None:
                is_idle[:, i] = column.when.is_unmet(designs, is_idle)
        return is_idle


def _unnested(
    space: Mapping[Any, Any], when: Condition | None, columns: list[Column]
) -> list[Column]:
    """Adds the inputs of a user's dict to `columns`, each before those that depend on it."""
    for name, allowed in space.items():
        column = Column.from_range(name, list(allowed) if isinstance(allowed, Mapping) else allowed)
        if when is not None:
            resting = column.from_unit(np.array([0.5])).item()
            column = replace(column, when=when._replace(resting=resting))
        place = next((i for i, other in enumerate(columns) if other.name == name), len(columns))
        columns[place : place + 1] = [reduce(_shared, columns[place : place + 1], column)]
        for choice, inputs in allowed.items() if isinstance(allowed, Mapping) else ():
            if not isinstance(inputs, Mapping):
                raise ValueError(
                    f"under {name!r}, {choice!r} must have a dict of inputs, if only {{}}"
                )
            values = column.read(pd.Series([choice], dtype=object))
            _unnested(inputs, Condition(place, tuple(values.tolist()), 0.0), columns)
    return columns


def _shared(new: Column, old: Column) -> Column:
    """An input that is given under two choices."""
    if not (new.when and old.when and new.when.parent == old.when.parent) or (
        replace(new, when=None) != replace(old, when=None)
    ):
        raise ValueError(f"{new.name!r} may recur only under choices of one input, and unchanged")
    return replace(old, when=old.when._replace(values=old.when.values + new.when.values))
