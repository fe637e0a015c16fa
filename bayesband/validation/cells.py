"""One column of a user's table: whether it holds numbers or levels, and which."""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from collections.abc import Hashable, Iterable
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

Level = str | None
"""A value as text, so that 7, 7.0 and " 7" are one level. `None` is that of missing values."""

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_AMOUNT = re.compile(r"\s*[-+]?[$€£¥]?\s*\.?\d[\d,.]*([eE][-+]?\d+)?\s*[%$€£¥]?\s*")
_CODE = re.compile(r"0\d+")
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?")
_TIMES = dt.date, dt.time, dt.timedelta, np.datetime64, np.timedelta64


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating):
        return bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def _is_number(cell: Any) -> bool:
    return isinstance(cell, Real | Decimal | np.bool_) and not isinstance(cell, _TIMES)


def _is_time(cell: Any) -> bool:
    is_text = isinstance(cell, str) and _DATE.fullmatch(cell)
    return bool(is_text) or isinstance(cell, _TIMES) or type(cell).__name__ == "Period"


def _level_of(cell: Any) -> Level:
    if _is_missing(cell):
        return None
    is_whole = _is_number(cell) and not isinstance(cell, bool | np.bool_) and cell % 1 == 0
    return str(int(cell) if is_whole else cell).strip()


def lookalikes(labels: Iterable[object], known: Iterable[object] = ()) -> str:
    """Names the first of `labels` that may be an earlier or a `known` one, typed another way."""
    spellings = {_spelling(text): text for text in known if isinstance(text, str)}
    for text in (label for label in labels if isinstance(label, str)):
        if (first := spellings.setdefault(_spelling(text), text)) != text:
            how = (
                "spaces" if first.strip() == text.strip() else "letter case, width or a last period"
            )
            return f"{first!r} and {text!r} differ only in {how}"
    return ""


def _spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold().removesuffix(".")


class Cells(NamedTuple):
    """Row i of a column holds `distinct[codes[i]]`. One of plain numbers has no codes."""

    where: str
    """How messages name it."""
    distinct: Any
    codes: np.ndarray | None = None
    is_categorical: bool = False

    @classmethod
    def of_series(cls, column: Any, where: str) -> Cells:
        is_categorical = hasattr(column.dtype, "categories")
        if column.dtype.kind in "biuf" and not is_categorical:
            return cls(where, column.to_numpy(np.float64, na_value=np.nan))
        try:
            codes, distinct = column.factorize()
        except TypeError:
            return cls.of_list(column, where)
        is_categorical = is_categorical and column.dtype.categories.dtype.kind != "b"
        return cls(
            where, distinct.tolist() + [None] * int((codes < 0).any()), codes, is_categorical
        )

    @classmethod
    def of_list(cls, column: Iterable[Any], where: str) -> Cells:
        places: dict[Hashable, int] = {}
        cells = (cell.item() if getattr(cell, "is_leaf", False) else cell for cell in column)
        try:
            codes = [places.setdefault(cell, len(places)) for cell in cells]
        except (TypeError, RuntimeError):
            raise ValueError(
                f"{where} holds collections, but a cell must be one number or one text"
            ) from None
        return cls(where, list(places), np.array(codes, np.int64))

    def holds_levels(self) -> bool:
        """For a column that is seen for the first time. What could be read two ways is refused."""
        if self.is_categorical or (self.codes is None and not np.isnan(self.distinct).all()):
            return self.is_categorical
        present = [cell for cell in self.distinct if not _is_missing(cell)]
        if not present:
            raise ValueError(
                f"{self.where} has only missing values (None or NaN), so it could be numbers or "
                "text; fill them with finite numbers, or with a word such as 'unknown'"
            )
        self._refuse_times(present)
        if any(isinstance(cell, complex) for cell in present):
            raise ValueError(f"{self.where} must hold real numbers, not complex ones")
        texts = [str(cell) for cell in present if not _is_number(cell)]
        if not texts or any(map(_CODE.fullmatch, texts)):
            return bool(texts)
        if all(map(_NUMBER.fullmatch, texts)) and any("." in text for text in texts):
            return False
        others = [text for text in texts if not _AMOUNT.fullmatch(text)]
        if 2 * len(others) <= len(present):
            held = (
                f"numbers and text, such as {others[0]!r}"
                if others
                else f"numbers as text, such as {texts[0]!r}"
            )
            raise ValueError(
                f"{self.where} holds {held}; if they are amounts, convert them, as with "
                "pd.to_numeric, and if they are codes, use .astype('category') or put a letter "
                "before each"
            )
        return True

    def numbers(self) -> np.ndarray:
        """[N], with NaN where one is missing."""
        if self.codes is None:
            return self.distinct
        if self.is_categorical:
            raise ValueError(
                f"{self.where} is categorical, but the model has numbers there; use "
                ".astype(float) if they are numbers after all, or build it from such a table"
            )
        self._refuse_times(self.distinct)
        return np.array([self._number(cell) for cell in self.distinct], np.float64)[self.codes]

    def levels(self, known: Iterable[Level] = ()) -> tuple[list[Level], np.ndarray]:
        """The levels that it holds, and each row's place among them, [N]."""
        distinct, codes = self.distinct, self.codes
        if codes is None:
            distinct, codes = np.unique(distinct, return_inverse=True)
        levels, known = list(map(_level_of, distinct)), list(known)
        for cell, level in zip(distinct, levels, strict=True):
            if known and level and _is_number(cell) and not self.is_categorical:
                is_code = cell % 1 == 0 and any(_NUMBER.fullmatch(it or "") for it in known)
                if not (is_code or level in known):
                    raise ValueError(
                        f"{self.where} has held levels such as {known[0]!r}, but now holds the "
                        f"number {level}; give it as text if it is a level too"
                    )
        # Letter case may be a slip, or all that tells two codes apart, so only the user knows.
        new = [] if self.is_categorical else sorted(filter(None, {*levels} - {*known}))
        if new and (doubt := lookalikes(new, known)):
            raise ValueError(
                f"in {self.where}, {doubt}; spell them alike, or use .astype('category') to keep "
                "them apart"
            )
        return levels, codes

    def _number(self, cell: Any) -> float:
        if _is_missing(cell):
            return np.nan
        if _is_number(cell) or (isinstance(cell, str) and _NUMBER.fullmatch(cell)):
            return float(Decimal(cell) if isinstance(cell, int) else cell)  # which may give inf
        raise ValueError(
            f"{self.where} holds {cell!r}, but the model has numbers there; text is encoded only "
            "in columns that held text in the model's first table"
        )

    def _refuse_times(self, cells: Iterable[Any]) -> None:
        for cell in cells:
            if not _is_missing(cell) and _is_time(cell):
                raise ValueError(
                    f"{self.where} holds dates or times, such as {cell}; give what matters of "
                    "them, such as the weekday as text or an age in days"
                )
