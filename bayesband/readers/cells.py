"""What a column of cells holds, and its numbers, with a decimal point or comma."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np
import pandas as pd

Refusal = Callable[[np.ndarray, str], ValueError]
"""Makes the error for the first row of a mask, given what is wrong with it."""

NUMBER = re.compile(r"[+\u2212-]?([0-9]++([.,][0-9]*+)?|[.,][0-9]++)([eE][+\u2212-]?[0-9]++)?")
_GROUPED = re.compile(
    r"[+\u2212-]?[1-9][0-9]{0,2}([.,'\u2019 \xa0\u202f])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]+)?"
)
# With marks between its thousands a number is refused, but its column must not pass for text.
FIGURE = re.compile(f"{_GROUPED.pattern}|{NUMBER.pattern}")
FIGURE_OR_PERCENTAGE = re.compile(rf"(?:{FIGURE.pattern})(\s?%)?")
NO_VALUE = re.compile(
    r"(?i)#?n\.?/?[ad]\.?|nan|null|none|missing|unknown|[+-]?inf(inity)?|#\S+[!?]|[-?\u2013\u2014]+"
)
PENDING_WORDS, FAILED_WORDS = ("pending", "running"), ("failed", "fail")
UNCOMPUTED = "(a formula with no stored value)"

_QUANTITY = re.compile(rf"[$€£]?(?:{FIGURE.pattern})(\s?([%°$€£]|[^\W\d]{{2}})\D{{0,8}}|\s\w)?")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|(19|20)\d\d-[01]\d"
    r"|\d\d?[ -][A-Za-z]{3}[ -]\d{2,4})([T ,]+\d.*)?|\d\d?:\d\d(:\d\d\S*)?( ?[APap][Mm])?"
)
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})([.,]0{1,2})?")
_WITH_EXPONENT = re.compile(r"-?[0-9](\.[0-9]{1,30})?[eE]\+(0[0-9]|1[0-4])")
_COULD_GROUP_THOUSANDS = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}")


def plain_name(name: str) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def bare_name(name: str) -> str:
    """The plain name, without a unit in brackets."""
    return plain_name(re.sub(r"[(\[].*", "", name))


def columns_called(wanted: str | int, names: Sequence[str]) -> list[int]:
    """Those with this name or, failing that, with the same plain name or this number from 1."""
    name = unicodedata.normalize("NFC", str(wanted)).strip()
    named = list(enumerate(names)) if isinstance(wanted, str) else []
    return (
        [c for c, own in named if own == name]
        or [c for c, own in named if own and plain_name(own) == plain_name(name)]
        or [c for c in range(len(names)) if str(c + 1) == name]
    )


def unused_name(name: str, taken: Container[object]) -> str:
    return unused_name(name + "_", taken) if name in taken else name


def kind_of(cell: str) -> str:
    """A "number" (even with a unit), a "date" (or time of day), a "word", or "" for no value."""
    if _QUANTITY.fullmatch(cell) or cell == UNCOMPUTED:
        return "number"
    if not cell or NO_VALUE.fullmatch(cell) or cell.casefold() in PENDING_WORDS + FAILED_WORDS:
        return ""
    return "date" if _DATE.fullmatch(cell) else "word"


def usual_kind(cells: Iterable[str]) -> str:
    counts = Counter(filter(None, map(kind_of, cells)))
    return max(("", "number", "date", "word"), key=counts.__getitem__)


def whole_number(text: str) -> int | None:
    """Ids that once had a gap are often saved as 1.0, and R and NumPy may write 1e+05."""
    if found := _WHOLE_NUMBER.fullmatch(text):
        return int(found[1])
    return int(float(text)) if _WITH_EXPONENT.fullmatch(text) and float(text) % 1 == 0 else None


def as_texts(cells: pd.Series) -> pd.Categorical:
    """Without the spaces around values; a cell of only spaces is empty."""
    codes, distinct = pd.factorize(cells.to_numpy(dtype=object))
    texts = np.array([str(c).strip().replace("\xa0", " ") or None for c in distinct], dtype=object)
    merged, names = pd.factorize(texts)
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], pd.Index(names, dtype=object))


def matching(cells: pd.Categorical, pattern: str | re.Pattern[str]) -> np.ndarray:
    """Which cells fit the pattern as a whole. An empty one does not."""
    fits = map(re.compile(pattern).fullmatch, cells.categories.tolist())
    return np.array([*map(bool, fits), False])[cells.codes]


def is_numeric(cells: pd.Categorical, figure: re.Pattern[str] = FIGURE) -> bool:
    """Whether the column is meant as numbers, even if some of its cells are not."""
    numbers = matching(cells, figure)
    words = cells.codes[~(numbers | matching(cells, NO_VALUE) | cells.isna())]
    more_kinds = len(set(cells.codes[numbers].tolist())) >= len(set(words.tolist()))
    return bool(numbers.any() and (more_kinds or numbers.sum() >= len(words)))


def parse_numbers(
    cells: pd.Categorical, refusal: Refusal, points_may_group: bool = False
) -> np.ndarray:
    """Finite floats, and NaN for empty cells. 1% is 0.01."""
    written = cells.categories.tolist()
    texts = [text.removesuffix("%").rstrip() for text in written]

    def refuse(place: int, reason: str) -> ValueError:
        return refusal(cells.codes == place, f"{written[place]!r} {reason}")

    if words := [place for place, text in enumerate(texts) if not NUMBER.fullmatch(text)]:
        advice = "; write it without marks between thousands"
        raise refuse(words[0], "is not a number" + advice * bool(FIGURE.fullmatch(texts[words[0]])))
    commas, points = ([p for p, text in enumerate(texts) if mark in text] for mark in ",.")
    if commas and points:
        raise refuse(commas[0], "has a comma, but others have a point; use one of them")
    doubtful = commas or (points if points_may_group else [])
    if doubtful and all(_COULD_GROUP_THOUSANDS.fullmatch(texts[place]) for place in doubtful):
        raise refuse(doubtful[0], "could hold thousands or decimals; drop the mark or add a 0")
    values = np.array([float(text.replace(",", ".").replace("\u2212", "-")) for text in texts])
    if not np.isfinite(values).all():
        raise refuse(int(np.isinf(values).argmax()), "is too large")
    if any(percentages := [text.endswith("%") for text in written]):
        if (bare := ~np.array(percentages) & (values != 0)).any():
            if 0 < sum(percentages) < bare.sum():
                raise refuse(percentages.index(True), "has a %, but others do not; write all alike")
            raise refuse(int(bare.argmax()), "has no %, but others have; write all alike")
        values /= 100
    return np.append(values, np.nan)[cells.codes]


def numbers_if_numeric(cells: pd.Series) -> np.ndarray | None:
    """A DataFrame's column as finite floats, or `None` if it holds choices.

    A stray word among numbers is an error, unless the column's type is "category".
    """

    def refusal(rows: np.ndarray, what: str) -> ValueError:
        return ValueError(f"row {cells.index[rows.argmax()]}, column {cells.name!r}: {what}")

    if cells.dtype.kind in "iuf" or len(cells) == 0:
        numbers = cells.to_numpy(dtype=float, na_value=np.nan)
    elif cells.dtype == "category" or not is_numeric(texts := as_texts(cells)):
        return None
    else:
        numbers = parse_numbers(texts, refusal)
    if not np.isfinite(numbers).all():
        raise refusal(~np.isfinite(numbers), "the value is missing, NaN or infinite")
    return numbers
