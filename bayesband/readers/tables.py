"""A file's columns by name or number, as ids, numbers or text, with errors that name the line."""

from __future__ import annotations

import io
import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from functools import cached_property, partial

import numpy as np
import pandas as pd

from bayesband.readers.cells import (
    NO_VALUE,
    UNCOMPUTED,
    as_texts,
    columns_called,
    matching,
    parse_numbers,
    plain_name,
    usual_kind,
    whole_number,
)
from bayesband.readers.files import MOST_CELLS
from bayesband.readers.layout import SAMPLED_ROWS, HeaderTest, Layout, find_layout, ragged_row
from bayesband.validation.arrays import LARGEST, range_error

Column = str | int
"""A column's name, or its number from 1."""

SUMMARY_WORDS = ("total", "grandtotal", "sum", "average", "mean")
_INFINITE = r"(?i)\+?(inf(inity)?|∞)"
_NO_ID = re.compile(NO_VALUE.pattern + "|[#%].*")
# As ids, 007, +7 and -0 are text, which a parser of numbers would lose.
_NOT_PLAIN = (
    re.compile(rb"0[0-9](?<![0-9.]..)(?<![eE][+-]..)"),
    re.compile(rb"\+(?<![eE].)"),
    re.compile(rb"-0(?![0-9.])"),
)
_ORDINARY_BYTES = bytes(range(ord(" "), ord("~") + 1)).replace(b'"', b"") + b"\t\n"
_LARGEST_ID = 10**18 - 1


class Table:
    """The rows of a text or a DataFrame. Later rows may have `spare` cells beyond the header."""

    def __init__(
        self, content: str | pd.DataFrame, source: object, is_header: HeaderTest, spare: int = 0
    ) -> None:
        self.source, self._spare = source, spare
        self._rows: bytes | pd.DataFrame
        self._columns: set[int] = set()
        if isinstance(content, str):
            # An accent may be stored apart from its letter, which would make one name into two.
            text = unicodedata.normalize("NFC", content)
            if re.search(r"(?m)^[0-9]+::[0-9]+::", text[:4096]):  # as in MovieLens
                text = text.replace("::", "\t")
            self.layout, text = find_layout(text, source, is_header)
            self._rows = text.encode()
            self._refuse_totals(text)
        elif content.empty:
            raise ValueError(f"{source} holds no rows of data")
        else:
            self._rows = content.set_axis(range(content.shape[1]), axis=1)
            first = [_as_texts(cells[:SAMPLED_ROWS]) for _, cells in self._rows.items()]
            sample = [tuple(pd.Series(cells, dtype=object).fillna("")) for cells in first]
            self.layout = Layout(list(map(str, content.columns)), sample)
        self.sample, self.has_header = self.layout.sample, self.layout.names is not None
        self.width, self.kinds = len(self.sample), list(map(usual_kind, self.sample))
        self.names = self.layout.names or [f"column {c + 1}" for c in range(self.width)]
        # A column without a name beside named ones holds row numbers, or notes in the margin.
        self.used = [
            c for c, own in enumerate(self.names if self.has_header else self.sample) if any(own)
        ]
        self.numeric = [c for c in self.used if self.kinds[c] == "number"]
        # Semicolons and decimal commas come from places where a point groups thousands.
        numbers = "\t".join("\t".join(self.sample[c]) for c in self.numeric)
        has_commas = self.layout.separator != "," and re.search(r"\d,\d\d?\b", numbers)
        self._points_may_group = bool(has_commas) or self.layout.separator == ";"

    def find(self, wanted: Column) -> int:
        if len(matches := columns_called(wanted, self.names)) != 1:
            count, name = len(matches) or "no", str(wanted).strip()
            raise ValueError(f"{self.source} has {count} columns named {name!r} {self.among()}")
        return matches[0]

    def all_fit(self, column: int, pattern: str) -> bool:
        """As far as the first rows show."""
        return all(map(re.compile(pattern).fullmatch, self.sample[column]))

    def among(self) -> str:
        if self.has_header:
            return f"among: {', '.join(self.names[c] for c in self.used[:40])}"
        return f"(it has no header, and columns 1 to {self.width})"

    def title(self, column: int) -> str:
        name = self.names[column]
        is_own = name and (self.has_header or name not in ("weight", f"column {column + 1}"))
        return f"column {name!r}" if is_own else f"column {column + 1}"

    def remarks(self) -> str:
        skipped = f" Lines skipped as titles or comments: {self.layout.skipped:,}."
        return skipped if self.layout.skipped else ""

    def load(
        self, numbers: Collection[int], ids: Collection[int] = (), texts: Collection[int] = ()
    ) -> None:
        """Parse the rows, keeping the columns that are wanted as numbers, as ids or as text."""
        if (quick := {*numbers, *ids}) | {*texts} != self._columns:
            vars(self).pop("_as_text", None)
        self._columns, self._ids, self._texts = quick | {*texts}, ids, texts
        if isinstance(self._rows, pd.DataFrame):
            arrays = {c: self._rows[c].to_numpy() for c in quick}
            typed = {c: a for c, a in arrays.items() if a.dtype.kind in ("i" if c in ids else "if")}
            self._plain = {c: array for c, array in typed.items() if np.isfinite(array).all()}
            return
        # Short and empty rows are filled up, so a small file can stand for a huge table.
        if (rows := self._rows.count(b"\n")) * self.width > MOST_CELLS:
            raise ValueError(
                f"{self.source}: {rows:,} lines of {self.width:,} columns are above the limit of "
                f"{MOST_CELLS:,} cells"
            )
        is_doubtful = self._points_may_group and b"." in self._rows
        self._plain = {} if is_doubtful else read_plain_numbers(self._rows, self.layout, quick, ids)

    @property
    def cells(self) -> dict[int, pd.Categorical]:
        """The loaded columns, as text."""
        return self._as_text[0]

    @property
    def lines(self) -> np.ndarray:
        """The line of the file on which each row starts."""
        return self._as_text[1]

    def equals(self, column: int, word: str) -> np.ndarray | bool:
        """Which cells are this word, in any letter case; or one answer for all."""
        if self._plain and isinstance(self._rows, bytes):
            # Counting it keeps a table of numbers from being parsed as text.
            count = self._rows.lower().count(word.encode())
            is_all = count == len(next(iter(self._plain.values())))
            if not count or (is_all and self.all_fit(column, f"(?i){word}")):
                return is_all
        return matching(self.cells[column], f"(?i){word}")

    def drop_closed(self, costs: Collection[int]) -> np.ndarray | None:
        """Leave out the rows with an infinite cost, and give their mask if there are any."""
        found = [matching(self.cells[c], _INFINITE) for c in costs if c not in self._plain]
        if not (rows := np.any(found, axis=0)).any():
            return None
        if rows.all():
            raise ValueError(f"{self.source}: every link is closed")
        self._as_text, self._plain = (_select(self.cells, ~rows), self.lines[~rows]), {}
        return rows

    @cached_property
    def _as_text(self) -> tuple[dict[int, pd.Categorical], np.ndarray]:
        if isinstance(rows := self._rows, pd.DataFrame):
            return {c: _as_texts(rows[c]) for c in self._columns}, np.arange(len(rows)) + 1
        try:
            frame = pd.read_csv(
                io.BytesIO(rows),
                sep=r"\s+" if self.layout.separator == " " else self.layout.separator,
                header=None,
                names=range(self.width + self._spare),
                dtype=dict.fromkeys(self._columns, object),
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            raise self._parser_error(str(error)) from None
        cells = {column: as_texts(frame[column]) for column in self._columns}
        named = [c for c in cells if c in self.used or c not in self._texts]
        filled = np.any([cells[column].codes >= 0 for column in named], axis=0)
        for column in set(self.used) - set(named):
            others = frame[column][~filled]
            filled[~filled] = others.notna() & others.astype(str).str.strip().ne("")
        # Tables that were pasted one below the other repeat the header.
        filled &= ~np.all([cells[c] == self.names[c] for c in named], axis=0)
        lines = np.arange(len(frame)) + self.layout.first_line
        if b'"' in rows and rows.count(b"\n", 0, -1) >= len(frame):
            texts = frame.select_dtypes(exclude="number").fillna("").astype(str)
            breaks = texts.map(lambda cell: cell.count("\n")).sum(axis=1).to_numpy(dtype=int)
            lines += breaks.cumsum() - breaks
        last = self.width - 1
        if self.layout.separator == " " and last in {*self.numeric} - {*self._ids, *self._texts}:
            # Spaces cannot mark an empty cell, so the values after a gap would move left unseen.
            widths = frame.notna().sum(axis=1).to_numpy()
            if (short := filled & (widths <= last)).any():
                raise ragged_row(self.source, lines[short][0], widths[short][0], last + 1)
        if filled.all():
            return cells, lines
        if not filled.any():
            raise ValueError(f"{self.source} holds no rows of data")
        return _select(cells, filled), lines[filled]

    def labels(self, *columns: int) -> tuple[np.ndarray, np.ndarray]:
        """Codes [rows, columns] into sorted ids of one kind, which are ints if all can be."""
        if all(column in self._plain and column in self._ids for column in columns):
            plain = np.stack([self._plain[column] for column in columns], axis=1)
            places, names = pd.factorize(plain.ravel(), sort=True)
            return places.reshape(plain.shape), names
        cells = [self._complete(column) for column in columns]
        texts = [text for column in cells for text in column.categories.tolist()]
        whole = list(map(whole_number, texts))
        words = [text for text, number in zip(texts, whole, strict=True) if number is None]
        if words and all(map(_NO_ID.fullmatch, words)):
            for column in set(columns) & set(self.numeric):
                if (rows := self.cells[column].isin(words)).any():
                    word = self.cells[column][rows.argmax()]
                    raise self.error(column, rows, f"{word!r} stands where the others have an id")
        values = np.array(texts, dtype=object) if words else np.array(whole, dtype=np.int64)
        places, names = pd.factorize(values, sort=True)
        starts = np.cumsum([0] + [len(column.categories) for column in cells])
        codes = [places[start:][column.codes] for start, column in zip(starts, cells, strict=False)]
        return np.stack(codes, axis=1), names

    def categories(self, column: int) -> pd.Categorical:
        codes, names = self.labels(column)
        return pd.Categorical.from_codes(codes[:, 0], names)

    def numbers(self, column: int, low: float = -LARGEST, high: float = LARGEST) -> np.ndarray:
        """The column as floats in [low, high]. A column of True and False gives 1 and 0."""
        if column in self._plain:
            values = self._plain[column].astype(np.float64)
        elif set(self._complete(column).categories[:99].str.casefold()) <= {"true", "false"}:
            values = matching(self.cells[column], "(?i)true").astype(np.float64)
        else:
            values = self.with_gaps(column, [])
        if (outside := (values < low) | (values > high)).any():
            error = range_error("the value", float(values[outside.argmax()]), low, high)
            raise self.error(column, outside, str(error))
        return values

    def with_gaps(self, column: int, gaps: Sequence[str] | None = None) -> np.ndarray:
        """As `numbers`, with NaN for empty cells and for `gaps`, by default words such as n/a."""
        if column in self._plain:
            return self._plain[column].astype(np.float64)
        cells = self.computed(column)
        gaps = list(filter(NO_VALUE.fullmatch, cells.categories)) if gaps is None else gaps
        refusal = partial(self.error, column)
        return parse_numbers(cells.remove_categories(gaps), refusal, self._points_may_group)

    def computed(self, column: int) -> pd.Categorical:
        if UNCOMPUTED in (cells := self.cells[column]).categories:
            advice = "a formula has no stored value; open the workbook in a spreadsheet and save it"
            raise self.error(column, np.asarray(cells == UNCOMPUTED), advice)
        return cells

    def error(self, column: int, rows: np.ndarray, what: str) -> ValueError:
        place = f"{'line' if self.layout.separator else 'row'} {self.lines[rows.argmax()]}"
        return ValueError(f"{self.source}, {place}, {self.title(column)}: {what}")

    def _refuse_totals(self, text: str) -> None:
        """A last row of totals would pass for data with extreme values."""
        last = text[-(1 << 20) :].rstrip('\n\t;,| "').rpartition("\n")[2]
        label = re.split(r'[\t;,|"]| +-?\d', last.lstrip('\t;,| "'))[0]
        if plain_name(label) in SUMMARY_WORDS and text.count(label) == 1:
            line = self.layout.first_line + text.count("\n", 0, text.index(label))
            raise ValueError(f"{self.source}, line {line}: delete the {label!r} row")

    def _complete(self, column: int) -> pd.Categorical:
        if ((cells := self.computed(column)).codes < 0).any():
            raise self.error(column, cells.codes < 0, "the value is missing")
        return cells

    def _parser_error(self, message: str) -> ValueError:
        if found := re.search(r"in line (\d+), saw (\d+)", message):
            line = int(found[1]) + self.layout.first_line - 1
            return ragged_row(self.source, line, int(found[2]), self.width)
        cause = "a quotation mark is never closed" if "EOF inside" in message else message.strip()
        return ValueError(f"{self.source}: {cause}")


def read_plain_numbers(
    body: bytes, layout: Layout, columns: Collection[int], ids: Collection[int]
) -> dict[int, np.ndarray]:
    """Each of `columns` as finite floats, or as ints if it is among `ids`; or else no column.

    A fast path for large tables of well-formed numbers. It gives what parsing them as text gives,
    or nothing, and so leaves every doubt and every error to that.
    """
    if not columns or body.translate(None, _ORDINARY_BYTES):
        return {}
    if ids and any(pattern.search(body) for pattern in _NOT_PLAIN):
        return {}
    kinds = dict.fromkeys(columns, "f8") | dict.fromkeys(ids, "i8")
    row = [(str(column), kinds.get(column, "S1")) for column in range(len(layout.sample))]
    separator = None if layout.separator == " " else layout.separator
    try:
        # Before NumPy 2.3, cutting the decimals off an integer was only warned about.
        with warnings.catch_warnings(action="error"):
            rows = np.loadtxt(io.BytesIO(body), row, None, separator, ndmin=1)
    except (ValueError, Warning):
        return {}
    numbers = {column: rows[str(column)] for column in columns}
    for column, values in numbers.items():
        largest = _LARGEST_ID if column in ids else np.finfo(np.float64).max
        if not -largest <= values.min() <= values.max() <= largest:
            return {}
    return numbers


def _select(cells: dict[int, pd.Categorical], rows: np.ndarray) -> dict[int, pd.Categorical]:
    return {column: texts[rows].remove_unused_categories() for column, texts in cells.items()}


def _as_texts(cells: pd.Series) -> pd.Categorical:
    """A DataFrame's cells may be lists, which have no hash."""
    return as_texts(cells.map(str, na_action="ignore") if cells.dtype == object else cells)
