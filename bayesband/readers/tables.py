"""Delimited text as people save it: any common separator, a title above the header, empty rows."""

from __future__ import annotations

import io
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesband.backend.arrays import LARGEST, range_error
from bayesband.readers.cells import NO_VALUE, as_texts, parse_numbers
from bayesband.readers.layout import find_layout, plain_name, ragged_row
from bayesband.readers.plain_numbers import read_plain_numbers

_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})([.,]0{1,2})?")
_WITH_EXPONENT = re.compile(r"-?[0-9](\.[0-9]{1,30})?[eE]\+(0[0-9]|1[0-4])")
_MOST_CELLS = 1 << 28
SUMMARY_WORDS = ("total", "grandtotal", "sum", "average", "mean")


class Labels(NamedTuple):
    """Row i holds `names[codes[i]]`. The names are sorted, and are ints if all of them can be."""

    codes: np.ndarray
    names: np.ndarray


class Table:
    """The cells of a text table. `known_names` and `header_has` are as in `find_layout`."""

    def __init__(
        self,
        text: str,
        source: object,
        known_names: Collection[str] = (),
        header_has: str | None = None,
    ) -> None:
        self.source = source
        # An accent may be stored apart from its letter, which would make one name into two.
        text = _without_comments(unicodedata.normalize("NFC", text))
        self.layout = find_layout(text, source, known_names, header_has)
        # Cut here: a stray quotation mark in a title would make pandas skip the wrong lines.
        self._body = text.split("\n", self.layout.first_line - 1)[-1].encode()
        self.names = self.layout.names or []

    def name_columns(self, usual: Sequence[str]) -> None:
        """Without a header, let the columns go by the `usual` names, and then by their numbers."""
        numbered = [f"column {c + 1}" for c in range(len(usual), self.layout.width)]
        self.names = self.names or [*usual, *numbered][: self.layout.width]

    def assign(self, roles: Mapping[str, Collection[str]]) -> list[int]:
        """A column for each role: one with a plain name of the role, or else the next free one."""
        plain = [plain_name(name) for name in self.layout.names or ()]
        named: dict[str, int] = {}
        for role, names in roles.items():
            matches = [column for column, name in enumerate(plain) if name in names]
            if len(matches) > 1:
                both = " and ".join(self.title(column) for column in matches)
                raise ValueError(f"{self.source}: {both} could each be the {role}; rename one")
            if matches:
                named[role] = matches[0]
        free = [column for column in self.layout.used_columns if column not in named.values()]
        missing = [role for role in roles if role not in named]
        if len(free) < len(missing):
            raise ValueError(
                f"{self.source} has no column for the {missing[len(free)]}; "
                f"it needs {', '.join(roles)}"
            )
        # Beside named columns, trust a position only if it is the role's usual one.
        for role, column in zip(missing, free, strict=False):
            if self.layout.used_columns.index(column) != list(roles).index(role):
                raise ValueError(
                    f"{self.source}: no column is clearly the {role}; name it {role!r}"
                )
        return [named[role] if role in named else free.pop(0) for role in roles]

    def find(self, name: str) -> int:
        """The column with this name or, failing that, with the same plain name."""
        names = self.names
        name = unicodedata.normalize("NFC", name)
        matches = [c for c, own in enumerate(names) if own == name.strip()]
        matches = matches or [
            c for c, own in enumerate(names) if own and plain_name(own) == plain_name(name)
        ]
        if len(matches) != 1:
            listed = ", ".join(filter(None, names)) or "(it has no header)"
            raise ValueError(
                f"{self.source} has {len(matches) or 'no'} columns named {name!r} among: {listed}"
            )
        return matches[0]

    def load(self, columns: Collection[int], ids: Collection[int] = ()) -> None:
        """Parse the rows, keeping these columns. Naming those that hold `ids` makes it quicker."""
        # Short and empty rows are filled up, so a small file can stand for a huge table.
        rows, width = self._body.count(b"\n"), self.layout.width
        if rows * width > _MOST_CELLS:
            raise ValueError(
                f"{self.source}: {rows:,} lines of {width:,} columns are above the limit of "
                f"{_MOST_CELLS:,} cells"
            )
        self._columns = columns
        self._plain = read_plain_numbers(self._body, self.layout, columns, ids)

    @property
    def cells(self) -> dict[int, pd.Categorical]:
        """The loaded columns, as text."""
        return self._as_text[0]

    @property
    def lines(self) -> np.ndarray:
        """The line of the file on which each row starts."""
        return self._as_text[1]

    @cached_property
    def _as_text(self) -> tuple[dict[int, pd.Categorical], np.ndarray]:
        columns = self._columns
        try:
            frame = pd.read_csv(
                io.BytesIO(self._body),
                sep=r"\s+" if self.layout.separator == " " else self.layout.separator,
                header=None,
                names=range(self.layout.width),
                dtype=dict.fromkeys(columns, object),
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            raise self._parser_error(str(error)) from None
        cells = {column: as_texts(frame[column]) for column in columns}
        filled = np.any([column.codes >= 0 for column in cells.values()], axis=0)
        for column in frame.columns.difference(list(columns)):
            others = frame[column][~filled]
            filled[~filled] = others.notna() & others.astype(str).str.strip().ne("")
        lines = np.arange(len(frame)) + self.layout.first_line
        if b'"' in self._body and self._body.count(b"\n", 0, -1) >= len(frame):
            texts = frame.select_dtypes(exclude="number").fillna("").astype(str)
            breaks = texts.map(lambda cell: cell.count("\n")).sum(axis=1).to_numpy(dtype=int)
            lines += breaks.cumsum() - breaks
        last = self.layout.width - 1
        if self.layout.separator == " " and last in set(self.layout.numeric_columns) - set(columns):
            # Spaces cannot mark an empty cell, so the values after a gap would move left unseen.
            widths = frame.notna().sum(axis=1).to_numpy()
            if (short := filled & (widths <= last)).any():
                raise ragged_row(self.source, lines[short][0], widths[short][0], last + 1)
        if not filled.any():
            raise ValueError(f"{self.source} holds no rows of data")
        return {column: values[filled] for column, values in cells.items()}, lines[filled]

    def refuse_summary_row(self) -> None:
        """A last row of totals would pass for data with extreme values."""
        if 0 in self._plain:
            return
        label = self.cells[0]
        first = str(label[-1])
        if plain_name(first) in SUMMARY_WORDS and (label == first).sum() == 1:
            raise ValueError(f"{self.source}, line {self.lines[-1]}: delete the {first!r} row")

    def title(self, column: int) -> str:
        named = self.layout.names and self.layout.names[column]
        return f"column {named!r}" if named else f"column {column + 1}"

    def labels(self, *columns: int) -> Labels:
        """The columns' cells as ids of one kind; `codes` is [rows, columns]."""
        plain = [self._plain[column] for column in columns if column in self._plain]
        if plain and all(values.dtype.kind == "i" for values in plain):
            places, names = pd.factorize(np.stack(plain, axis=1).ravel(), sort=True)
            return Labels(places.reshape(-1, len(columns)), names)
        cells = [self._complete(column) for column in columns]
        texts = [text for column in cells for text in column.categories.tolist()]
        whole = list(map(_whole_number, texts))
        words = [text for text, number in zip(texts, whole, strict=True) if number is None]
        if 0 < 2 * len(words) <= len(texts) and all(map(NO_VALUE.fullmatch, words)):
            column = next(c for c in columns if words[0] in self.cells[c].categories)
            rows = np.asarray(self.cells[column] == words[0])
            raise self._error(column, rows, f"{words[0]!r} stands where the others have an id")
        values = np.array(texts, dtype=object) if None in whole else np.array(whole, dtype=np.int64)
        places, names = pd.factorize(values, sort=True)
        starts = np.cumsum([0] + [len(column.categories) for column in cells])
        codes = [places[start:][column.codes] for start, column in zip(starts, cells, strict=False)]
        return Labels(np.stack(codes, axis=1), names)

    def numbers(self, column: int, low: float = -LARGEST, high: float = LARGEST) -> np.ndarray:
        """The column as floats in [low, high], written with decimal points or decimal commas."""
        if column in self._plain:
            values = self._plain[column].astype(np.float64)
        else:
            values = self.parse(column, self._complete(column))
        if (outside := (values < low) | (values > high)).any():
            error = range_error("the value", float(values[outside.argmax()]), low, high)
            raise self._error(column, outside, str(error))
        return values

    def parse(self, column: int, cells: pd.Categorical) -> np.ndarray:
        """As `numbers`, for cells that stand in for the column's own; empty ones give NaN."""
        # Semicolons come from places where a point groups thousands.
        return parse_numbers(cells, partial(self._error, column), self.layout.separator == ";")

    def _complete(self, column: int) -> pd.Categorical:
        cells = self.cells[column]
        if (cells.codes < 0).any():
            raise self._error(column, cells.codes < 0, "the value is missing")
        return cells

    def _error(self, column: int, rows: np.ndarray, what: str) -> ValueError:
        line = self.lines[rows.argmax()]
        return ValueError(f"{self.source}, line {line}, {self.title(column)}: {what}")

    def _parser_error(self, message: str) -> ValueError:
        if found := re.search(r"in line (\d+), saw (\d+)", message):
            line = int(found[1]) + self.layout.first_line - 1
            return ragged_row(self.source, line, int(found[2]), self.layout.width)
        cause = "a quotation mark is never closed" if "EOF inside" in message else message.strip()
        return ValueError(f"{self.source}: {cause}")


def _whole_number(text: str) -> int | None:
    """Ids that once had a gap are often saved as 1.0, and R and NumPy may write 1e+05."""
    if found := _WHOLE_NUMBER.fullmatch(text):
        return int(found[1])
    return int(float(text)) if _WITH_EXPONENT.fullmatch(text) and float(text) % 1 == 0 else None


def _without_comments(text: str) -> str:
    """Blank out comments, keeping the line numbers. MovieLens's `::` becomes a tab."""
    if (last := max(text.rfind("#"), text.rfind("%"))) >= 0:
        end = text.find("\n", last) % (len(text) + 1)
        # A label may start with the mark too (a hashtag), but then it is the first cell of a row.
        text = re.sub(r"(?m)^[#%]++(?: .*|[^,;\t\n]*)$", "", text[:end]) + text[end:]
    if re.search(r"(?m)^[0-9]+::[0-9]+::", text[:4096]):
        text = text.replace("::", "\t")
    return text
