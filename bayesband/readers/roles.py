"""Finds the column for a role, such as the source or the rating: chosen, named, or by position."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from bayesband.readers.cells import bare_name, plain_name, whole_number
from bayesband.readers.layout import HeaderTest
from bayesband.readers.tables import Column, Table

Roles = Mapping[str, Sequence[str]]
"""For each role, patterns of plain names. A column that fits an earlier pattern wins."""

ID_NAME = re.compile(
    r"(entry|index|row|run|sample|experiment|exp|unnamed\d*)?(id|no|nr|number)?|(edge|link)id"
)
_TIME_NAME = re.compile(
    r"(unix|elapsed|local|utc|review|rating|event)*(time(stamp|step)?|date(time)?|epoch|createdat"
    r"|year|month|week|day|hour|minute|second|step)((?<=time)s|ms|sec|min|h|utc|float)?"
)
_STAMP = r"([6-9]|1\d|2[01])\d{8}(\d{3})?(\.\d*)?|(19|20)\d\d(0[1-9]|1[012])[0-3]\d"


def is_time_name(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(bare_name(name)))


def is_time(table: Table, column: int) -> bool:
    return is_time_name(table.names[column]) or table.kinds[column] == "date"


def is_stamp(table: Table, column: int) -> bool:
    """Whether it holds Unix times or dates such as 20260131. Large ids may look the same."""
    return table.all_fit(column, _STAMP)


def is_row_number(table: Table, column: int) -> bool:
    return bool(ID_NAME.fullmatch(plain_name(table.names[column]))) and _counts_rows(table, column)


def has_decimals(table: Table, column: int) -> bool:
    return column in table.numeric and not table.all_fit(column, r"(?!-?\d*[.,]\d*[1-9]\d*$).*")


def _counts_rows(table: Table, column: int) -> bool:
    numbers = list(map(whole_number, table.sample[column]))
    start = numbers[0] or 0
    return len(numbers) > 2 and numbers == list(range(start, start + len(numbers)))


def header_test(roles: Roles, asked: Collection[Column | None]) -> HeaderTest:
    """A header has a name that was asked for, or the usual names of two roles and no number."""
    wanted = {plain_name(name) for name in asked if isinstance(name, str) and not name.isdecimal()}
    usual = [re.compile("|".join(patterns)) for patterns in roles.values()]

    def is_header(names: list[str]) -> bool:
        # Nodes themselves are often called u and v, or node1 and node2.
        words = [name for name in names if name.isalpha() and len(name) > 1]
        found = sum(any(map(pattern.fullmatch, words)) for pattern in usual)
        return bool(wanted & set(names)) or (found > 1 and not any(map(str.isdecimal, names)))

    return is_header


def by_name(
    names: Sequence[str], roles: Roles, source: object, chosen: Mapping[str, int]
) -> dict[str, int]:
    """The `chosen` columns, and for each other role the column with a usual name, if any."""
    if len(set(chosen.values())) < len(chosen):
        raise ValueError(f"{source}: the {' and the '.join(chosen)} cannot be the same column")
    found = dict(chosen)
    for role, pattern in ((role, p) for role, patterns in roles.items() for p in patterns):
        free = [] if role in found else [c for c in range(len(names)) if c not in found.values()]
        matches = [c for c in free if re.fullmatch(pattern, plain_name(names[c]))]
        if len(matches) > 1:
            both = " and ".join(repr(names[column]) for column in matches)
            raise ValueError(f"{source}: {both} could each be the {role}; rename or choose one")
        if matches:
            found[role] = matches[0]
    return found


def assign(
    table: Table, roles: Roles, asked: Mapping[str, Column | None], others: Collection[int] = ()
) -> list[int]:
    """The columns of two roles that are ids, and of a third, a value, if there is one for it.

    Beyond the first two columns, `others` are known by their names to have none of the roles.
    """
    chosen = {role: table.find(name) for role, name in asked.items() if name is not None}
    names = [name * (kind != "date") for name, kind in zip(table.names, table.kinds, strict=True)]
    found = by_name(names, roles, table.source, chosen)

    def could_have_role(c: int) -> bool:
        is_value = table.has_header and len(roles) == 2 and has_decimals(table, c)
        is_other = c > 1 and (c in others or is_stamp(table, c))
        return not (is_time(table, c) or is_row_number(table, c) or is_value or is_other)

    columns = [c for c in table.used if c in found.values() or could_have_role(c)]
    order = list(roles)[: 2 + (len(columns) > 2 or list(roles)[-1] in found)]
    # Beside named columns, a position is trusted only if it is the role's usual one.
    placed = dict(zip(order, columns, strict=False)) | found
    missing = [role for role in order if role not in found]
    is_short = len(set(placed.values())) < len(order)
    if missing and (is_short or _is_in_doubt(table, columns, len(order))):
        options = ", ".join(f"--{role}-column" for role in missing)
        raise ValueError(
            f"{table.source}: no column is clearly the {' or the '.join(missing)} {table.among()}; "
            f"give a name or a number to {options} ({'=, '.join(missing)}= in Python)"
        )
    return [placed[role] for role in order]


def _is_in_doubt(table: Table, columns: list[int], wanted: int) -> bool:
    """Whether the first `wanted` of these columns may not be the ones, or line 1 may name them."""
    first, second, *rest = columns
    seconds, are_words = table.sample[second], table.kinds[first] == table.kinds[second] == "word"
    if len(columns) > wanted and table.has_header:
        are_nodes = are_words and bool(set(table.sample[first]) & set(seconds))
        return not (wanted == 2 and are_nodes and set(rest) <= set(table.numeric))
    if len(columns) > wanted and table.numeric:
        # The first may number the rows, if the next two look like nodes.
        thirds, repeats = set(table.sample[rest[0]]), len(set(seconds)) < len(seconds)
        are_alike = 2 * len(thirds & set(seconds)) >= len(thirds) or len(seconds) > 50
        are_named = table.kinds[second] == table.kinds[rest[0]] == "word"
        is_key = _counts_rows(table, first) and (wanted > 2 or are_named or (repeats and are_alike))
        is_dated = is_stamp(table, first) and not is_stamp(table, second)
        return (is_key or is_dated) and not has_decimals(table, rest[0])
    if table.has_header or table.numeric:
        return False
    # Among words alone, a first row is known to be data only if one of its ids comes again.
    table.load([], texts=[first, second])
    cells = table.cells.values()
    is_one_edge = len(table.lines) == 1 and not rest
    return not is_one_edge and not any(c[1:].isin([o[0] for o in cells]).any() for c in cells)
