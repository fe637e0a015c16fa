"""Delimited text as people save it: any common separator, a title above the header, empty rows."""

from __future__ import annotations

import gzip
import io
import os
import re
import zlib
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesband.readers.layout import NUMBER, find_layout, plain_name, ragged_row

MOST_CHARACTERS = 1 << 30
_COULD_GROUP_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})([.,]0{1,2})?")


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file, which may be gzipped."""
    opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            blocks = list(islice(iter(lambda: file.read(1 << 20), ""), (MOST_CHARACTERS >> 20) + 1))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    if sum(map(len, blocks)) > MOST_CHARACTERS:
        raise ValueError(f"{path} is above the limit of {MOST_CHARACTERS:,} characters")
    if any("\0" in block for block in blocks):
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    return "".join(blocks)


class Labels(NamedTuple):
    """Row i holds `names[codes[i]]`. The names are sorted, and are ints if all of them can be."""

    codes: np.ndarray
    names: np.ndarray


class Table:
    """The cells of a text table. `known_names` are plain names that columns often have."""

    def __init__(self, text: str, source: object, known_names: Collection[str] = ()) -> None:
        self.source = source
        text = _without_comments(text)
        self.layout = find_layout(text, source, known_names)
        # Cut here: a stray quotation mark in a title would make pandas skip the wrong lines.
        self._body = text.split("\n", self.layout.first_line - 1)[-1].encode()
        self._cells: dict[int, pd.Categorical] = {}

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

    def load(self, columns: Collection[int]) -> None:
        """Parse the rows, keeping these columns."""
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
        cells = {column: _stripped(frame[column]) for column in columns}
        filled = np.any([column.codes >= 0 for column in cells.values()], axis=0)
        for column in frame.columns.difference(list(columns)):
            others = frame[column][~filled]
            filled[~filled] = others.notna() & others.astype(str).str.strip().ne("")
        self.lines = np.flatnonzero(filled) + self.layout.first_line
        self._cells = {column: values[filled] for column, values in cells.items()}

    def title(self, column: int) -> str:
        named = self.layout.names and self.layout.names[column]
        return f"column {named!r}" if named else f"column {column + 1}"

    def labels(self, *columns: int) -> Labels:
        """The columns' cells as ids of one kind; `codes` is [rows, columns]."""
        cells = [self._complete(column).remove_unused_categories() for column in columns]
        texts = [text for column in cells for text in column.categories.tolist()]
        # A column of ids that once held a gap is often saved as 1.0, 2.0.
        whole = [found and int(found[1]) for found in map(_WHOLE_NUMBER.fullmatch, texts)]
        values = np.array(texts, dtype=object) if None in whole else np.array(whole, dtype=np.int64)
        places, names = pd.factorize(values, sort=True)
        starts = np.cumsum([0] + [len(column.categories) for column in cells])
        codes = [places[start:][column.codes] for start, column in zip(starts, cells, strict=False)]
        return Labels(np.stack(codes, axis=1), names)

    def numbers(self, column: int) -> np.ndarray:
        """The column as finite floats, written with decimal points or with decimal commas."""
        cells = self._complete(column)
        texts = cells.categories.tolist()

        def refuse(text: str, reason: str) -> ValueError:
            return self._error(column, np.asarray(cells == text), f"{text!r} {reason}")

        wrong = np.array([not NUMBER.fullmatch(text) for text in texts])[cells.codes]
        if wrong.any():
            raise refuse(cells[wrong.argmax()], "is not a number")
        commas, points = ([text for text in texts if mark in text] for mark in ",.")
        if commas and points:
            raise refuse(commas[0], "has a comma, but others have a point; use one of them")
        # Semicolons come from places where a point groups thousands.
        doubtful = commas or (points if self.layout.separator == ";" else [])
        if doubtful and all(map(_COULD_GROUP_THOUSANDS.fullmatch, doubtful)):
            raise refuse(doubtful[0], "could hold thousands or decimals; drop the mark or add a 0")
        values = np.array([float(text.replace(",", ".")) for text in texts])
        if not np.isfinite(values).all():
            raise refuse(texts[np.isinf(values).argmax()], "is too large")
        return values[cells.codes]

    def _complete(self, column: int) -> pd.Categorical:
        cells = self._cells[column]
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


def _without_comments(text: str) -> str:
    """Blank out comments, keeping the line numbers. MovieLens's `::` becomes a tab."""
    if "#" in text or "%" in text:
        # A label may start with the mark too (a hashtag), but then it is the first cell of a row.
        text = re.sub(r"(?m)^[#%]+(?: .*|[^,;\t\n]*)$", "", text)
    if re.search(r"(?m)^[0-9]+::[0-9]+::", text[:4096]):
        text = text.replace("::", "\t")
    return text


def _stripped(cells: pd.Series) -> pd.Categorical:
    """Without the spaces around values; a cell of only spaces is empty."""
    codes, texts = pd.factorize(cells.to_numpy())
    merged, names = pd.factorize(np.array([text.strip() or None for text in texts], dtype=object))
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], pd.Index(names, dtype=object))
