"""What is measured in each experiment, and what is wanted of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesband.optimization.designs import as_table
from bayesband.readers.cells import plain_name, unused_name
from bayesband.validation.alignment import beside
from bayesband.validation.arrays import LARGEST, as_numbers, as_scalar

MOST_OBJECTIVES = 6
_SIGNS = {"max": 1.0, "min": -1.0}


class Objectives:
    """K outcomes: first the `count` objectives, and then those that only have limits.

    Inside, outcomes and limits are multiplied by `signs` [K], so that more is better.
    """

    def __init__(
        self, maximize: bool, objectives: Any, limits: Any, inputs: list[Hashable]
    ) -> None:
        if not isinstance(maximize, bool | np.bool_):
            raise ValueError(f"maximize must be True or False, not {maximize!r}")
        if objectives is None:
            objectives = {unused_name("value", inputs): "max" if maximize else "min"}
        elif not maximize:
            raise ValueError("objectives gives each direction, so leave out maximize")
        signs, limits = _as_signs(objectives), _as_limits(limits)
        self.count = len(signs)
        refuse_respelled(limits, list(signs))
        for name, (low, _) in limits.items():
            signs.setdefault(name, 1.0 if low > -np.inf else -1.0)
        if both := [name for name in signs if name in inputs]:
            raise ValueError(f"{both[0]!r} is an outcome, so it cannot be an input of the space")
        self.names, self.signs = list(signs), np.array(list(signs.values()))
        bounds = np.array([limits.get(name, (-np.inf, np.inf)) for name in signs])
        self.limits = np.sort(bounds * self.signs[:, None], axis=1)
        self.limited = np.flatnonzero(np.isfinite(self.limits).any(1))

    @property
    def is_plain(self) -> bool:
        return self.count == 1 and not len(self.limited)

    def position(self, name: Any) -> int:
        """Of an outcome; `None` stands for the first."""
        if name is not None and name not in self.names:
            raise ValueError(f"there is no outcome {name!r} among {self.names}")
        return 0 if name is None else self.names.index(name)

    def are_met(self, outcomes: np.ndarray) -> np.ndarray:
        """Whether each row of `outcomes` [N, K] is within the limits."""
        outcomes, (low, high) = outcomes[:, self.limited], self.limits[self.limited].T
        return ((low <= outcomes) & (outcomes <= high)).all(1)

    def read(self, values: Any, rows: pd.DataFrame) -> np.ndarray:
        """A user's outcomes for `rows`, [N, K]. Some of a row's may be NaN."""
        outcomes = self._as_matrix(values, rows, "values", self.names)
        if (empty := np.isnan(outcomes).all(1)).any():
            row = rows.index[empty.argmax()]
            raise ValueError(f"row {row} has the value NaN; if it failed, use tell_failed")
        return outcomes * self.signs

    def read_errors(self, std: Any, rows: pd.DataFrame) -> np.ndarray:
        """Their standard errors [N, K], with NaN where one is not known."""
        if std is None or np.isscalar(std):
            if std and len(self.names) > 1:
                raise ValueError(f"std must say which of {self.names} it is for, as a dict does")
            error = np.nan if std is None else as_scalar(std, "std", low=0)
            return np.full((len(rows), len(self.names)), error)
        if isinstance(std, Mapping) and all(map(np.isscalar, std.values())):
            std = {name: [error] * len(rows) for name, error in std.items()}
        errors = self._as_matrix(std, rows, "std", [])
        if ((errors < 0) | (errors > LARGEST)).any():
            raise ValueError("std must be finite and at least 0, or NaN where it is not known")
        return errors

    def _as_matrix(
        self, given: Any, rows: pd.DataFrame, name: str, needed: list[Hashable]
    ) -> np.ndarray:
        shape = len(rows), len(self.names)
        is_column = isinstance(given, pd.Series) and set(self.names).isdisjoint(given.index)
        table = None if is_column else as_table(given)
        if table is not None and (shape[1] > 1 or table.shape[1] > 1 or self.names[0] in table):
            if missing := [outcome for outcome in needed if outcome not in table]:
                raise ValueError(f"{name} has no column {missing[0]!r}")
            if not needed and (unknown := [c for c in table if c not in self.names]):
                raise ValueError(f"{name} has the column {unknown[0]!r}, which is no outcome")
            if isinstance(given, Mapping):
                table = as_table({key: _by_position(it, rows, name) for key, it in given.items()})
            elif isinstance(given, pd.DataFrame):
                table = beside(table, rows, name)
            given = pd.DataFrame(table).reindex(columns=self.names)
        else:
            given = beside(given, rows, name)
        numbers = as_numbers(given, name).astype(float)
        if np.squeeze(numbers).shape != tuple(size for size in shape if size != 1):
            outcomes = f" of {self.names}" * (shape[1] > 1)
            raise ValueError(f"{name} has shape {numbers.shape}, for {shape[0]} rows{outcomes}")
        return numbers.reshape(shape)


def refuse_respelled(names: Iterable[Hashable], outcomes: list[Hashable]) -> None:
    """Raise if one of `names` is missing among the `outcomes` only by how it is written."""
    names = list(names)
    wanted = {plain_name(str(it)): it for it in outcomes if it not in names}
    for name in names:
        if name not in outcomes and (near := wanted.get(plain_name(str(name)))) is not None:
            raise ValueError(f"{name!r} is nearly the outcome {near!r}; spell them alike, or apart")


def _by_position(column: Any, rows: pd.DataFrame, name: str) -> Any:
    return beside(column, rows, name).to_numpy() if isinstance(column, pd.Series) else column


def _as_signs(objectives: Any) -> dict[Hashable, float]:
    is_dict = isinstance(objectives, Mapping) and objectives
    if not is_dict or not all(isinstance(it, str) and it in _SIGNS for it in objectives.values()):
        raise ValueError(f'objectives must be a dict of "max" or "min" by name, not {objectives!r}')
    if len(objectives) > MOST_OBJECTIVES:
        raise ValueError(f"{len(objectives)} objectives are above the limit of {MOST_OBJECTIVES}")
    return {name: _SIGNS[direction] for name, direction in objectives.items()}


def _as_limits(limits: Any) -> dict[Hashable, tuple[float, float]]:
    if limits is not None and not isinstance(limits, Mapping):
        raise ValueError(f"limits must be a dict of (low, high) by outcome, not {limits!r}")
    checked = {}
    for name, pair in (limits or {}).items():
        if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] is pair[1] is None:
            raise ValueError(f"the limits of {name!r} must be (low, high); one of them may be None")
        low, high = (
            open_end if end in (None, open_end) else as_scalar(end, f"a limit of {name!r}")
            for end, open_end in zip(pair, (-np.inf, np.inf), strict=True)
        )
        if low >= high:
            raise ValueError(f"the low limit of {name!r} must be below the high one")
        checked[name] = low, high
    return checked
