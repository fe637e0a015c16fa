"""Turns a log of any accepted form into a row for each item shown, and the rounds' own inputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from bayesband.policies.explain import Decision
from bayesband.readers.logs import ALL_ROLES, find_roles, read_columns, refuse_gaps

_BY_ITEM = "item", "reward", "position", "propensity", "position_propensity"
_AFTER_DECISION = "outcome", "context", "available"


class Shown(NamedTuple):
    """A log of N rounds, with R rows of items."""

    columns: dict[str, pd.Series]
    """By role, each [R], and indexed by the rows of the user's table."""
    rounds: np.ndarray
    """[R], from 0."""
    num_rounds: int
    inputs: dict[str, Any]
    """What `ask` was given, with a row for each round."""
    are_lists: bool = False
    """Whether each round is a list, in whose order the positions are."""
    are_apart: bool = False
    """Whether nothing says which rows were shown together, so that each stands for a round."""


def as_shown(log: Any, names: Mapping[str, Any], inputs: Mapping[str, Any]) -> Shown:
    """`names` gives the columns of some roles, and `inputs` the columns or values for `ask`."""
    names = {role: name for role, name in names.items() if name is not None}
    if isinstance(log, str | os.PathLike):
        wanted = [name for it in inputs.values() for name in _listed_names(it) or ()]
        log = read_columns(log, names, wanted)
    table = _with_decisions_spread(_as_table(log))
    chosen = {role: _place(table, name) for role, name in names.items()}
    roles = find_roles(list(table), "the log", ALL_ROLES, **chosen)
    columns = {role: table.iloc[:, place] for role, place in roles.items()}
    refuse_gaps(columns)
    if not {"propensity", "position_propensity"} & columns.keys():
        raise ValueError(
            "the log has no column for the propensity, the probability with which each item was "
            "shown; name it with propensity=. If it was uniformly random, add a column of 1 / L"
        )
    given = {name: _input(table, name, value) for name, value in inputs.items()}
    given = {name: values for name, values in given.items() if values is not None}
    by_item = {role: columns[role] for role in _BY_ITEM if role in columns}
    if any(_holds_lists(column, role) for role, column in by_item.items()):
        return _from_lists(by_item, given)
    rounds = _rounds_of(columns)
    if rounds is None:
        return Shown(by_item, np.arange(len(table)), len(table), given, are_apart=True)
    firsts = np.unique(rounds, return_index=True)[1]
    given = {name: _by_round(it, name, rounds, firsts, table.index) for name, it in given.items()}
    return Shown(by_item, rounds, len(firsts), given)


def _as_table(log: Any) -> pd.DataFrame:
    if isinstance(log, Mapping):
        log = pd.DataFrame(log)
    elif isinstance(log, Iterable) and not isinstance(log, pd.DataFrame | np.ndarray):
        log = pd.DataFrame([_as_record(record) for record in log])
    if not isinstance(log, pd.DataFrame):
        raise ValueError(
            f"log must be a DataFrame, a file's path or a list of records, not {type(log).__name__}"
        )
    if len(log) == 0:
        raise ValueError("the log has no rows")
    return log


def _as_record(record: Any) -> Mapping[str, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, Decision):
        raise ValueError("a Decision lacks its outcome; log the pair (decision, outcome)")
    if hasattr(record, "_asdict"):
        return record._asdict()
    if hasattr(record, "__dict__") and not isinstance(record, Tensor):
        return vars(record)
    fits = isinstance(record, tuple | list) and 2 <= len(record) <= 1 + len(_AFTER_DECISION)
    if fits and isinstance(record[0], Decision):
        return dict(zip(("decision", *_AFTER_DECISION), record, strict=False))
    raise ValueError(
        "a record must be a dict, or (decision, outcome) followed by any context and available, "
        f"but one is {record!r:.80}"
    )


def _with_decisions_spread(table: pd.DataFrame) -> pd.DataFrame:
    for place, name in enumerate(table):
        if isinstance(table.iloc[0, place], Decision):
            cells = table.iloc[:, place]
            if (strays := ~cells.map(lambda cell: isinstance(cell, Decision))).any():
                raise ValueError(f"row {table.index[strays.argmax()]} of the log has no decision")
            fields = zip(Decision._fields, zip(*cells, strict=True), strict=True)
            spread = {field: np.fromiter(own, object, len(table)) for field, own in fields}
            return table.drop(columns=name).assign(**spread)
    return table


def _place(table: pd.DataFrame, name: Any) -> int:
    places = [place for place, own in enumerate(table) if own == name]
    if len(places) != 1:
        among = ", ".join(map(str, table.columns[:40]))
        raise ValueError(f"the log has {len(places) or 'no'} columns named {name!r} among: {among}")
    return places[0]


def _holds_lists(column: pd.Series, role: str = "") -> bool:
    """A tuple of items is taken for one label, such as an edge's."""
    kinds = list | np.ndarray | Tensor if role == "item" else list | np.ndarray | Tensor | tuple
    return column.dtype == object and isinstance(column.iloc[0], kinds)


def _as_list(cell: Any) -> list[Any] | tuple[Any, ...]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return cell if isinstance(cell, list | tuple) else [cell]


def _from_lists(by_item: dict[str, pd.Series], inputs: dict[str, Any]) -> Shown:
    index, items = by_item["item"].index, [_as_list(cell) for cell in by_item["item"]]
    lengths, columns = np.fromiter(map(len, items), np.int64, len(items)), {}
    rounds = np.repeat(np.arange(len(items)), lengths)
    if len(rounds) == 0:
        raise ValueError("the log shows no item")
    for role, column in by_item.items():
        cells = items if role == "item" else _in_order(column, items, role)
        if (wrong := np.fromiter(map(len, cells), np.int64, len(cells)) != lengths).any():
            row = wrong.argmax()
            advice = "; a round's total does not tell what each earned" * (role == "reward")
            raise ValueError(
                f"row {index[row]} of the log has {lengths[row]} items, but its {role} has "
                f"{len(cells[row])} values{advice}"
            )
        columns[role] = pd.Series(list(chain.from_iterable(cells)), index[rounds])
    return Shown(columns, rounds, len(items), inputs, are_lists=True)


def _in_order(column: pd.Series, items: list[Any], role: str) -> list[Any]:
    """A cell may be a dict or a Series by item, as `tell` takes outcomes."""

    def listed(cell: Any, own: list[Any]) -> Any:
        if not hasattr(cell, "items"):
            return _as_list(cell)
        if absent := [item for item in own if item not in cell]:
            raise ValueError(f"a round's {role} goes by label, but has none for {absent[0]!r}")
        return [cell[item] for item in own]

    return list(map(listed, column, items))


def _rounds_of(columns: dict[str, pd.Series]) -> np.ndarray | None:
    """By the column of rounds, or else by positions that run from the top again and again."""
    if "round" in columns:
        return pd.factorize(columns["round"])[0]
    if "position" in columns and columns["position"].dtype.kind in "iuf":
        positions = columns["position"].to_numpy(dtype=float)
        is_top = positions == positions.min()
        if is_top[0] and (is_top[1:] | (np.diff(positions) == 1)).all():
            return is_top.cumsum() - 1
    return None


def _listed_names(value: Any) -> list[str] | None:
    if isinstance(value, str):
        return [value]
    is_list = isinstance(value, list | tuple | pd.Index) and len(value) > 0
    return list(value) if is_list and all(isinstance(it, str) for it in value) else None


def _input(table: pd.DataFrame, name: str, value: Any) -> Any:
    """A DataFrame, or an array, with a row for each of the table's."""
    value = name if value is None and name in table else value
    if value is None:
        return None
    if (listed := _listed_names(value)) is not None:
        value = table.iloc[:, [_place(table, column) for column in listed]]
        value = value.iloc[:, 0] if len(listed) == 1 else value
    if hasattr(value, "toarray"):
        value = value.toarray()
    if not hasattr(value, "iloc"):
        is_array = isinstance(value, Tensor | np.ndarray)
        value = np.asarray(value) if is_array else pd.Series(list(value), dtype=object)
    elif not value.index.equals(table.index):
        raise ValueError(
            f"{name} has another index than the log; to go by position, pass its .to_numpy()"
        )
    if len(value) != len(table):
        raise ValueError(f"{name} has {len(value):,} rows, but the log has {len(table):,}")
    if isinstance(value, pd.Series):
        return _from_cells(value, name)
    return value[:, None] if value.ndim == 1 and value.dtype != object else value


def _from_cells(cells: pd.Series, name: str) -> Any:
    if cells.dtype == object and cells.isna().all():
        return None
    if name == "available":  # only the policy can tell a mask from a list of labels
        return cells.to_numpy(dtype=object)
    if cells.dtype != object:
        return cells.to_frame()
    refuse_gaps({name: cells})
    if isinstance(first := cells.iloc[0], Mapping | pd.Series):
        return pd.DataFrame(cells.tolist()).reset_index(drop=True)
    if isinstance(first, pd.DataFrame):
        is_one_row = name == "context" and len(first) == 1
        return pd.concat(cells.tolist(), ignore_index=True) if is_one_row else cells.to_numpy()
    if not _holds_lists(cells):
        return cells.infer_objects().to_frame()
    try:
        return np.array([_as_list(cell) for cell in cells], dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"every {name} must be numbers of one shape: {error}") from None


def _by_round(values: Any, name: str, rounds: np.ndarray, firsts: np.ndarray, index: Any) -> Any:
    """Each round's first row. Its other rows must say the same."""
    own = values.iloc[firsts] if hasattr(values, "iloc") else values[firsts]
    if len(firsts) == len(rounds):
        return own
    if isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1:
        pairs = zip(values, own[rounds], strict=True)
        differs = np.array([a is not b and not np.array_equal(a, b) for a, b in pairs])
    else:
        hashes = row_hashes(values)
        differs = hashes != hashes[firsts][rounds]
    if differs.any():
        raise ValueError(
            f"row {index[differs.argmax()]} of the log has another {name} than the first row of "
            "its round; a round is one decision, for one user"
        )
    return own


def row_hashes(values: np.ndarray | pd.DataFrame) -> np.ndarray:
    """A 64-bit number for each row, the same for equal rows."""
    if isinstance(values, np.ndarray):
        values = values.reshape(len(values), -1)
        values = pd.DataFrame(np.packbits(values, 1) if values.dtype == bool else values)
    return pd.util.hash_pandas_object(values, index=False).to_numpy()
