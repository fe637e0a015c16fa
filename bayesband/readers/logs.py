"""Logs of what a policy showed and what came of it, one row for each item shown."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesband.readers.files import read_text
from bayesband.readers.layout import plain_name
from bayesband.readers.tables import Table

_ROLES = {
    "item": (
        *("item", "itemid", "arm", "armid", "action", "actionid"),
        *("product", "productid", "article", "articleid", "ad", "adid"),
    ),
    "reward": ("reward", "click", "clicked", "isclick", "outcome", "conversion", "converted"),
    "position": ("position", "pos", "slot", "rank"),
    "propensity": ("propensity", "propensityscore", "pscore", "actionprob", "probability", "prob"),
}
_REQUIRED = ("item", "reward")


def find_roles(names: Sequence[Any], source: object, **chosen: int | None) -> dict[str, int]:
    """The column of each role that the log has: the chosen one, or else one with a usual name.

    The role's own name wins over the others, so a table from `read_log` is never in doubt.
    """
    columns = {role: column for role, column in chosen.items() if column is not None}
    if len(set(columns.values())) < len(columns):
        raise ValueError(f"{source}: the item and the reward cannot be the same column")
    plain = {c: plain_name(str(name)) for c, name in enumerate(names) if c not in columns.values()}
    for role, usual in _ROLES.items():
        if role in columns:
            continue
        matches = [column for column, name in plain.items() if name == role]
        matches = matches or [column for column, name in plain.items() if name in usual]
        if len(matches) > 1:
            both = " and ".join(repr(names[column]) for column in matches)
            raise ValueError(f"{source}: {both} could each be the {role}; name one {role!r}")
        if matches:
            columns[role] = matches[0]
        elif role in _REQUIRED:
            raise ValueError(f"{source} has no column for the {role}; name it {role!r}")
    return {role: columns[role] for role in _ROLES if role in columns}


def read_log(
    path: str | os.PathLike[str], *, item: str | None = None, reward: str | None = None
) -> pd.DataFrame:
    """The columns `item` and `reward`, then `position` and `propensity` if the file has them.

    They are found by their usual names, or by the names given; a file without a header must have
    just the two. Items keep their own ids, as categories. Other columns of numbers follow under
    their own names, with NaN for empty cells, or as text if some cell is not a number.
    """
    known = {name for names in _ROLES.values() for name in names}
    table = Table(read_text(path), path, known | {plain_name(n) for n in (item, reward) if n})
    layout = table.layout
    names = layout.names or (list(_REQUIRED) if layout.width == len(_REQUIRED) else [])
    chosen = (None if name is None else table.find(name) for name in (item, reward))
    roles = find_roles(names, path, **dict(zip(_REQUIRED, chosen, strict=True)))
    others = [column for column in layout.numeric_columns if column not in roles.values()]
    table.load([*roles.values(), *others])

    codes, ids = table.labels(roles.pop("item"))
    log: dict[str, Any] = {"item": pd.Categorical.from_codes(codes[:, 0], ids)}
    log["reward"] = _rewards(table, roles.pop("reward"))
    log |= {role: table.numbers(column) for role, column in roles.items()}
    if "position" in log and (log["position"] == log["position"].clip(0, 2**53) // 1).all():
        log["position"] = log["position"].astype(int)
    for column in others:
        name = names[column]
        while name in log:
            name += "_"
        try:
            log[name] = table.parse(column, table.cells[column])
        except ValueError:  # a column that replay does not need must not stop it
            log[name] = table.cells[column]
    return pd.DataFrame(log)


def _rewards(table: Table, column: int) -> np.ndarray:
    """Numbers, or the True and False with which pandas, R and spreadsheets save clicks."""
    if column not in table.layout.numeric_columns:
        cells = table.cells[column]
        words = cells.categories.str.casefold()
        if words.isin(["true", "false"]).all() and (cells.codes >= 0).all():
            return (words == "true")[cells.codes].astype(np.float64)
    return table.numbers(column)
