"""Finds a text table's separator, header and first row of data from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

NUMBER = re.compile(r"[+\u2212-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+\u2212-]?[0-9]+)?")
GROUPED = re.compile(
    r"[+\u2212-]?[1-9][0-9]{0,2}([.,'\u2019 \xa0\u202f])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]+)?"
)
_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLED_ROWS = 200
_MOST_COLUMNS = 20_000
_LONGEST_LINE = 1_000_000


class Layout(NamedTuple):
    separator: str
    """A space stands for any run of spaces and tabs."""
    width: int
    names: list[str] | None
    first_line: int
    """Where the data start, counted from 1."""
    used_columns: list[int]
    numeric_columns: list[int]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def plain_name(name: str) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def is_meant_as_number(cell: str) -> bool:
    """With marks between its thousands it is refused, but its column must not pass for text."""
    return bool(NUMBER.fullmatch(cell) or GROUPED.fullmatch(cell))


def ragged_row(source: object, line: int, width: int, usual: int) -> ValueError:
    return ValueError(f"{source}, line {line}: {width} values, where the other rows have {usual}")


def find_layout(
    text: str, source: object, known_names: Collection[str], header_has: str | None
) -> Layout:
    """Two of the plain `known_names` in a row mark it as the header, even if no column is numeric.

    So does the one name `header_has`. The header then sets the width, since rows whose last cells
    are empty are often saved without them.
    """
    lines = _first_lines(text, source)
    splits = {s: [_Row(number, _split(line, s)) for number, line in lines] for s in _SEPARATORS}
    if header_has is not None and (layout := _layout_below(header_has, splits, source)):
        return layout
    separator = max(splits, key=lambda s: _likeness_to_a_table(splits[s]))
    rows = splits[separator]
    width = _usual_width(rows)
    if width > _MOST_COLUMNS:
        raise ValueError(f"{source} is above the limit of {_MOST_COLUMNS:,} columns")
    usual = [row.cells for row in rows if len(row.cells) == width]
    # The later rows are data whatever stands above them.
    columns = list(zip(*usual[len(usual) // 2 :], strict=True))
    used = [c for c, cells in enumerate(columns) if any(cells)]
    numbers = [sum(map(is_meant_as_number, cells)) for cells in columns]
    numeric = [c for c in used if 2 * numbers[c] > sum(map(bool, columns[c]))]

    above = list(takewhile(lambda row: _is_prose(row.cells, width, used, numeric), rows))
    headers = [row for row in rows[:20] if _names_columns(row.cells, known_names)]
    headers += [row for row in above if len(row.cells) == width and sum(map(bool, row.cells)) > 1]
    names = None
    if headers:
        header = headers[0]
        if any(header.cells[width:]) or len(header.cells) <= max(used, default=0):
            raise ragged_row(source, header.line, len(header.cells), width)
        names = (header.cells + [""] * width)[:width]
        # A column without a name beside named ones holds row numbers that were saved along.
        used = [column for column, name in enumerate(names) if name]
        above = rows[: rows.index(header) + 1]
    if len(above) == len(rows):
        raise ValueError(f"{source} holds no rows of data")
    first = rows[len(above)]
    if len(first.cells) > width:
        raise ragged_row(source, first.line, len(first.cells), width)
    return Layout(separator, width, names, first.line, used, [c for c in numeric if c in used])


def _layout_below(name: str, splits: dict[str, list[_Row]], source: object) -> Layout | None:
    def filled(row: _Row) -> int:
        return sum(map(bool, row.cells))

    # The name may be in a title too; the header is the fullest row that has it.
    headers = [
        (separator, place, row)
        for separator, rows in splits.items()
        for place, row in enumerate(rows[:20])
        if filled(row) > 1 and plain_name(name) in map(plain_name, filter(None, row.cells))
    ]
    if not headers:
        return None
    separator, place, header = max(headers, key=lambda found: (found[0] != " ", filled(found[2])))
    below = splits[separator][place + 1 :]
    if not below:
        raise ValueError(f"{source} holds no rows of data")
    if any(below[0].cells[len(header.cells) :]):
        raise ragged_row(source, below[0].line, len(below[0].cells), len(header.cells))
    width = max(len(header.cells), len(below[0].cells))
    names = (header.cells + [""] * width)[:width]
    return Layout(separator, width, names, below[0].line, [c for c in range(width) if names[c]], [])


def _first_lines(text: str, source: object) -> list[tuple[int, str]]:
    lines, number, position = [], 1, 0
    for found in re.finditer(r"[^\n]+", text):
        if found.end() - found.start() > _LONGEST_LINE:
            raise ValueError(f"{source} has a line above the limit of {_LONGEST_LINE:,} characters")
        if found[0].strip('\t;,| "\xa0'):
            number, position = number + text.count("\n", position, found.start()), found.start()
            lines.append((number, found[0]))
            if len(lines) == _SAMPLED_ROWS:
                break
    if not lines:
        raise ValueError(f"{source} holds no rows of data")
    return lines


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(NUMBER.fullmatch(cell) is not None for cell in cells)


def _usual_width(rows: Sequence[_Row]) -> int:
    # Counted from the end, so that a tie goes to the data and not to a title.
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _likeness_to_a_table(rows: Sequence[_Row]) -> tuple[bool, float]:
    """Rows of one width, and cells that are numbers: names may hold commas, and numbers too."""
    width = _usual_width(rows)
    usual = [row.cells for row in rows if len(row.cells) == width]
    return width > 1, len(usual) + sum(min(_count_numbers(cells), 3) for cells in usual) / 3


def _names_columns(cells: list[str], known_names: Collection[str]) -> bool:
    return len(set(map(plain_name, cells)) & set(known_names)) >= 2 and not _count_numbers(cells)


def _is_prose(cells: list[str], width: int, used: list[int], numeric: list[int]) -> bool:
    """Whether a row has text where the data have numbers, or is one lone piece of text."""
    texts = [c for c, cell in enumerate(cells) if cell and not is_meant_as_number(cell)]
    filled = sum(map(bool, cells))
    if len(cells) == width and filled >= len(used):
        return bool(numeric) and set(numeric) <= set(texts)
    if not texts:
        return False
    return filled == 1 or texts[0] in numeric or (bool(numeric) and len(texts) == filled)
