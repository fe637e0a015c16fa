"""Logs of what a policy showed and what came of it, one row for each item shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from bayesband.readers.cells import unused_name
from bayesband.readers.files import File, read_file
from bayesband.readers.roles import Roles, by_name, header_test
from bayesband.readers.tables import Column, Table

_ROLES = {
    "item": ("item", "(item|arm|action|product|article|ad)(id)?"),
    "reward": ("reward", "click|clicked|isclick|outcome|conversion|converted"),
    "position": ("position", "pos|slot|rank"),
    "propensity": ("propensity", "propensityscore|pscore|actionprob|probability|prob"),
}
_REQUIRED = ("item", "reward")
ALL_ROLES = {
    "item": (*_ROLES["item"], "(item|arm|action|product|article|ad)(id)?s|slate"),
    "reward": (*_ROLES["reward"], "rewards|clicks|outcomes|conversions"),
    "position": (*_ROLES["position"], "positions|slots|ranks"),
    "propensity": (*_ROLES["propensity"], "propensities|pscores|probabilities|probs"),
    "position_propensity": ("position(propensit|probabilit)(y|ies)",),
    "round": ("round(id)?", "(decision|slate|request|impression)id"),
}
"""With those that only `evaluate` reads, and the plurals by which columns of lists go."""


def find_roles(
    names: Sequence[Any], source: object, roles: Roles = _ROLES, **chosen: int
) -> dict[str, int]:
    """The column of each role that the log has: the chosen one, or else one with a usual name."""
    columns = by_name(list(map(str, names)), roles, source, chosen)
    if missing := [role for role in _REQUIRED if role not in columns]:
        raise ValueError(f"{source} has no column for the {missing[0]}; name it {missing[0]!r}")
    return {role: columns[role] for role in roles if role in columns}


def refuse_gaps(columns: Mapping[str, pd.Series]) -> None:
    for role, column in columns.items():
        if (is_gap := column.isna()).any():
            raise ValueError(f"row {column.index[is_gap.argmax()]} of the log has no {role}")


def read_log(
    path: File, *, item: Column | None = None, reward: Column | None = None
) -> pd.DataFrame:
    """Read logged bandit feedback, with a row for each item shown, for off-policy evaluation.

    Args:
        path: Text, xlsx or Parquet.
        item: The column of items, by name or by its number from 1. By default it is the one with a
            usual name, or the first of just two without a header.
        reward: The column of rewards, likewise.

    Returns:
        The columns `item` and `reward`, then `position` and `propensity` if the file has them.
        Items keep their own ids, as categories. Other columns of numbers follow under their own
        names, with NaN for empty cells, or as text if some cell is not a number. Columns of text
        are left out, so for such a context give `evaluate` the path itself.

    Examples:
        >>> shown = pd.DataFrame({"ad": ["a", "b"], "click": [0, 1], "pscore": [0.8, 0.2]})
        >>> shown.to_csv("log.csv", index=False)
        >>> bb.read_log("log.csv")
          item  reward  propensity
        0    a     0.0         0.8
        1    b     1.0         0.2
    """
    table = Table(read_file(path), path, header_test(_ROLES, [item, reward]))
    names = _REQUIRED if not table.has_header and table.width == len(_REQUIRED) else table.names
    asked = zip(_REQUIRED, (item, reward), strict=True)
    chosen = {role: table.find(column) for role, column in asked if column is not None}
    roles = find_roles(names, path, _ROLES, **chosen)
    others = [column for column in table.numeric if column not in roles.values()]
    items = roles.pop("item")
    table.load([*roles.values(), *others], [items])

    log: dict[str, Any] = {"item": table.categories(items)}
    log |= {role: table.numbers(column) for role, column in roles.items()}
    if "position" in log and (log["position"] == log["position"].clip(0, 2**53) // 1).all():
        log["position"] = log["position"].astype(int)
    for column in others:
        name = unused_name(table.names[column], log)
        try:
            log[name] = table.with_gaps(column, [])
        except ValueError:  # a column that replay does not need must not stop it
            log[name] = table.cells[column]
    return pd.DataFrame(log)


def read_columns(path: File, chosen: Mapping[str, Column], others: Sequence[str]) -> pd.DataFrame:
    """The column of each of `ALL_ROLES`, and `others` as numbers or as text.

    So too any that is called "context", "available" or "features". Parquet may hold lists, and is
    given as it is.
    """
    content = read_file(path)
    if isinstance(content, pd.DataFrame):
        return content
    table = Table(content, path, header_test(ALL_ROLES, [*chosen.values(), *others]))
    places = {role: table.find(name) for role, name in chosen.items()}
    roles = find_roles(table.names, path, ALL_ROLES, **places)
    usual = [name for name in ("context", "available", "features") if name in table.names]
    extras = {name: table.find(name) for name in (*usual, *others)}
    ids = [roles[role] for role in ("item", "round") if role in roles]
    texts = [column for column in extras.values() if column not in table.numeric]
    table.load({*roles.values(), *extras.values()} - {*ids, *texts}, ids, texts)
    log: dict[Column, Any] = {
        chosen.get(role, role): table.categories(c) if c in ids else table.numbers(c)
        for role, c in roles.items()
    }
    for name, column in extras.items():
        log[name] = table.cells[column] if column in texts else table.with_gaps(column)
    return pd.DataFrame(log)
