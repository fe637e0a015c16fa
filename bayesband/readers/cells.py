"""Decides whether a column of cells is numbers, and reads them with a decimal point or comma."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from bayesband.readers.layout import GROUPED, NUMBER, is_meant_as_number

Refusal = Callable[[np.ndarray, str], ValueError]
"""Makes the error for the first row of a mask, given what is wrong with it."""

_COULD_GROUP_THOUSANDS = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}")
NO_VALUE = re.compile(
    r"(?i)#?n\.?/?[ad]\.?|nan|null|none|missing|unknown|[+-]?inf|#\S+[!?]|[-?\u2013\u2014]+"
)


def as_texts(cells: pd.Series) -> pd.Categorical:
    """Without the spaces around values; a cell of only spaces is empty."""
    codes, distinct = pd.factorize(cells.to_numpy(dtype=object))
    texts = np.array([str(cell).strip() or None for cell in distinct], dtype=object)
    merged, names = pd.factorize(texts)
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], pd.Index(names, dtype=object))


def is_numeric(cells: pd.Categorical) -> bool:
    """Whether the column is meant as numbers, even if some of its cells are not."""
    texts = cells.categories.tolist()
    numbers = np.array(list(map(is_meant_as_number, texts)), dtype=bool)
    words = ~numbers & np.array([NO_VALUE.fullmatch(text) is None for text in texts], dtype=bool)
    uses = np.bincount(cells.codes[cells.codes >= 0], minlength=len(texts))
    return bool(
        numbers.any() and (numbers.sum() >= words.sum() or uses[numbers].sum() >= uses[words].sum())
    )


def parse_numbers(
    cells: pd.Categorical, refusal: Refusal, points_may_group: bool = False
) -> np.ndarray:
    """Finite floats, and NaN for empty cells."""
    texts = cells.categories.tolist()

    def refuse(text: str, reason: str) -> ValueError:
        return refusal(np.asarray(cells == text), f"{text!r} {reason}")

    if words := [text for text in texts if not NUMBER.fullmatch(text)]:
        advice = "; write it without marks between thousands" if GROUPED.fullmatch(words[0]) else ""
        raise refuse(words[0], f"is not a number{advice}")
    commas, points = ([text for text in texts if mark in text] for mark in ",.")
    if commas and points:
        raise refuse(commas[0], "has a comma, but others have a point; use one of them")
    doubtful = commas or (points if points_may_group else [])
    if doubtful and all(map(_COULD_GROUP_THOUSANDS.fullmatch, doubtful)):
        raise refuse(doubtful[0], "could hold thousands or decimals; drop the mark or add a 0")
    values = np.array([float(text.replace(",", ".").replace("\u2212", "-")) for text in texts])
    if not np.isfinite(values).all():
        raise refuse(texts[np.isinf(values).argmax()], "is too large")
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
