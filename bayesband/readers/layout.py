"""Finds a text table's separator, comments, header and first row of data from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from bayesband.readers.cells import NUMBER, kind_of, plain_name, usual_kind

HeaderTest = Callable[[list[str]], bool]
"""Whether the plain names of a row's cells are those of a header."""

SAMPLED_ROWS = 200
_SEPARATORS = ("\t", ";", ",", "|", " ")
_MARKS = ("#", "%")
_MOST_COLUMNS, _MOST_COMMENTS, _LONGEST_LINE = 20_000, 10_000, 1_000_000


class Layout(NamedTuple):
    names: list[str] | None
    sample: list[tuple[str, ...]]
    """The first cells of each column."""
    separator: str = ""
    """A space stands for any run of spaces and tabs."""
    first_line: int = 1
    skipped: int = 0
    """How many lines are titles or comments."""
    metadata: Sequence[int] = ()
    """The columns that a row of types, as Summit writes it, does not call DATA."""


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))


class _Shape:
    """What the rows of data look like. The later rows are data, whatever stands above them."""

    def __init__(self, rows: list[_Row], separator: str) -> None:
        self.separator, self.width = separator, _usual_width(rows)
        self.widths = {len(row.cells) for row in rows[len(rows) // 2 :]} | {self.width}
        usual = [row.cells for row in rows if len(row.cells) == self.width]
        columns = list(zip(*usual[len(usual) // 2 :], strict=True))
        self.num_used = sum(map(any, columns))
        kinds = enumerate(map(usual_kind, columns))
        self._valued = {column: kind for column, kind in kinds if kind in ("number", "date")}
        data = [row for row in rows if not self.labels(row.cells)]
        self._last_line = {cell: row.line for row in data for cell in row.cells}

    def labels(self, cells: list[str], first: int = 0) -> int:
        """How many words a row has where the data have numbers or dates; 0 if it has a value."""
        found = [(kind_of(cells[c]), k) for c, k in self._valued.items() if first <= c < len(cells)]
        is_value = any(own in (usual, "number") for own, usual in found)
        return 0 if is_value else sum(bool(own) for own, _ in found)

    def is_data(self, row: _Row) -> bool:
        """Beyond doubt: it has only numbers, or a word that comes again, as a node does."""
        words = [cell for cell in row.filled if kind_of(cell) != "number"]
        again = sum(self._last_line.get(word, 0) > row.line for word in words)
        least = 1 if len(row.cells) <= self.width else len(words) / 2
        return not words or (again >= least and self.labels(row.cells) < 2)

    def is_prose(self, row: _Row) -> bool:
        """Whether it has labels where the data have numbers, or is a title that fills no row."""
        is_short = len(row.cells) != self.width or len(row.filled) < min(self.num_used, 2)
        is_title = (is_short and kind_of(row.filled[0]) != "number") or row.filled[0].endswith(":")
        return (is_title or self.labels(row.cells) > 0) and not self.is_data(row)

    def is_comment(self, line: str) -> bool:
        """It starts with a mark, and is no full row of values."""
        if not line.startswith(_MARKS):
            return False
        cells = _split(line, self.separator)
        is_bare = self.separator == " " and not cells[0].strip("#%")
        is_lone = not any(cells[1:]) and self.num_used > 2
        return is_bare or is_lone or len(cells) not in self.widths or self.labels(cells, 1) > 0


def ragged_row(source: object, line: int, width: int, usual: int) -> ValueError:
    return ValueError(f"{source}, line {line}: {width} values, where the other rows have {usual}")


def find_layout(text: str, source: object, is_header: HeaderTest) -> tuple[Layout, str]:
    """The layout, and the text from its first row of data on, with the comments blanked out."""

    def is_named(row: _Row) -> bool:
        return len(row.filled) > 1 and is_header(list(map(plain_name, row.filled)))

    lines = _first_lines(text, source)
    unmarked = {n: line for n, line in lines.items() if not line.startswith(_MARKS)} or lines
    splits = {s: [_Row(n, _split(line, s)) for n, line in unmarked.items()] for s in _SEPARATORS}
    last_line = unmarked[max(unmarked)]
    separator = max(splits, key=lambda s: _likeness(splits[s], s, last_line, is_named))
    if _usual_width(splits[separator]) > _MOST_COLUMNS:
        raise ValueError(f"{source} is above the limit of {_MOST_COLUMNS:,} columns")
    plain, rows = _Shape(splits[separator], separator), []
    for number, line in lines.items():
        is_comment = plain.is_comment(line)
        bare = line.lstrip("#% ") if is_comment and separator == " " else line
        row = _Row(number, _split(bare, separator))
        # A header is often written as a comment.
        if row.filled and (not is_comment or (is_named(row) and len(row.cells) == plain.width)):
            rows.append(row)
    if not rows:
        raise ValueError(f"{source} holds no rows of data")
    shape = plain if unmarked == lines and rows == splits[separator] else _Shape(rows, separator)

    header, metadata = _find_header(rows, shape, is_named), []
    below = rows[rows.index(header) + 1 :] if header else list(dropwhile(shape.is_prose, rows))
    if header and below and set(below[0].filled) <= {"TYPE", "DATA", "METADATA"}:
        metadata = [c for c, kind in enumerate(below.pop(0).cells) if kind != "DATA"]
    if not below:
        raise ValueError(f"{source} holds no rows of data")
    # The header sets the width, since rows are often saved without their last, empty cells.
    first, width = below[0], len(header.cells) if header else shape.width
    if any(first.cells[width:]):
        odd = header if header and len(first.cells) == shape.width else first
        raise ragged_row(source, odd.line, len(odd.cells), shape.width)
    if header and shape.labels(first.cells) > 1:
        raise ValueError(f"{source}, line {first.line}: delete this second row of names or units")
    width = max(width, len(first.cells))
    names = (header.cells + [""] * width)[:width] if header else None
    sample = list(zip(*((row.cells + [""] * width)[:width] for row in below), strict=True))

    # Cut here: a stray quotation mark in a title would make pandas skip the wrong lines.
    body, comments = text.split("\n", first.line - 1)[-1], []
    if "#" in body or "%" in body:
        comments = list(filter(plain.is_comment, re.findall(r"\n([#%].*)", body)))
    if known := set(comments):
        body = re.sub(r"\n([#%].*)", lambda found: "\n" if found[1] in known else found[0], body)
    titles = sum(number < first.line for number in lines) - bool(header) - bool(metadata)
    return Layout(names, sample, separator, first.line, titles + len(comments), metadata), body


def _find_header(rows: list[_Row], shape: _Shape, is_named: Callable[[_Row], bool]) -> _Row | None:
    """Of the rows above the data that are named or are prose, the one that names most columns."""

    def is_above_data(row: _Row) -> bool:
        return not shape.is_data(row) or (is_named(row) and "number" not in map(kind_of, row.cells))

    headers = list(filter(is_named, takewhile(is_above_data, rows[:20])))
    for row in takewhile(shape.is_prose, rows):
        fits = len(row.cells) == shape.width or len(row.filled) == shape.num_used
        headers += [row] if fits and len(row.filled) > 1 else []
    if [row.cells[0] for row in rows[:3]] == ["", "0", "1"]:
        headers.append(rows[0])  # as pandas saves its row numbers, whatever the names are

    def rank(row: _Row) -> tuple[bool, bool, int, int]:
        count = len(set(row.filled))
        return count >= shape.num_used, is_named(row), count, -row.line

    # A header that is repeated further down may have gained columns.
    firsts = {tuple(row.filled[:2]): row for row in sorted(headers, reverse=True)}
    return max(firsts.values(), key=rank, default=None)


def _first_lines(text: str, source: object) -> dict[int, str]:
    lines, number, position, unmarked = {}, 1, 0, 0
    for found in re.finditer(r"[^\n]+", text):
        if found.end() - found.start() > _LONGEST_LINE:
            raise ValueError(f"{source} has a line above the limit of {_LONGEST_LINE:,} characters")
        if found[0].strip('\t;,| "\xa0'):
            number, position = number + text.count("\n", position, found.start()), found.start()
            lines[number] = found[0]
            unmarked += not found[0].startswith(_MARKS)
            if unmarked == SAMPLED_ROWS or len(lines) == _MOST_COMMENTS:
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
    return [cell.strip() for cell in cells] or [""]


def _usual_width(rows: Sequence[_Row]) -> int:
    # Counted from the end, so that a tie goes to the data and not to a title.
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _likeness(
    rows: list[_Row], separator: str, line: str, is_named: Callable[[_Row], bool]
) -> tuple[int, bool, float]:
    """A known header, rows of one width, and cells that are numbers, which may hold commas too."""
    width = _usual_width(rows)
    usual = [row.cells for row in rows if len(row.cells) == width]
    numbers = sum(len(list(islice(filter(NUMBER.fullmatch, cells), 3))) for cells in usual) / 3
    if separator == " ":
        # The numbers in "Gate 1,Gate 2" and "5 min" are parts of cells.
        splits_cells = re.search(r" \d+[,;|\t][^\W\d]|\t[\d.]+ [^\W\d]|\t[^\W\d]+ \d", line)
        return 0, width > 1, len(usual) + (0 if splits_cells else numbers)
    named = [len(row.filled) for row in rows[:20] if is_named(row)]
    is_split = len(rows) == 1 or sum(len(row.cells) > 1 for row in rows) > 1
    return max(named, default=0) * is_split, width > 1, len(usual) + numbers
