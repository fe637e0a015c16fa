"""Tables of experiments: some inputs, and an outcome where one has been measured."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesband.readers.cells import is_numeric
from bayesband.readers.files import read_sheet_or_text
from bayesband.readers.layout import plain_name
from bayesband.readers.tables import Table

_ID_NAMES = frozenset(
    ("id", "entry", "index", "no", "nr", "number", "row", "run", "sample", "experiment", "exp", "")
)
_PENDING_WORDS, _FAILED_WORDS = ("pending", "running"), ("failed", "fail")


class Experiments(NamedTuple):
    """All are indexed by the file's line numbers."""

    cells: pd.DataFrame
    """Every column, as text."""
    inputs: pd.DataFrame
    """Floats, or categories."""
    outcomes: pd.Series
    """NaN where there is none."""
    pending: pd.Series
    failed: pd.Series
    left_out: list[str]
    """The columns that only name the rows, or hold notes on those that were run."""


def read_experiments(
    path: str | os.PathLike[str],
    target: str,
    ignore: Collection[str] = (),
    categories: Collection[str] = (),
    sheet: str | None = None,
) -> Experiments:
    """From CSV, TSV or xlsx. A `target` cell is a number, empty, "pending" or "failed"."""
    table = Table(read_sheet_or_text(path, sheet), path, header_has=target)
    table.load(range(table.layout.width))
    outcome = table.find(target)
    table.refuse_summary_row()
    skipped, forced = ({table.find(name) for name in names} for names in (ignore, categories))
    names, index = table.layout.names or [], pd.Index(table.lines, name="line")
    filled = [c for c, cells in table.cells.items() if names[c] or len(cells.categories)]

    inputs, left_out, untried = {}, [], table.cells[outcome].isna()
    alone = len(filled) - len(skipped) == 2
    for column in filled:
        name, cells = names[column] or table.title(column), table.cells[column]
        if column == outcome or column in skipped or len(cells.categories) == 0:
            continue
        if names.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name!r}")
        if column in forced:
            inputs[name] = cells
        elif _is_id(names[column], cells, alone) or _is_notes(cells, untried):
            left_out.append(name)
        else:
            inputs[name] = _numbers(table, column) if is_numeric(cells) else _choices(table, column)
    if not inputs:
        raise ValueError(f"{path} has no column of inputs beside {names[outcome]!r} and the ids")

    told = table.cells[outcome]
    words = pd.Series(told, index).astype(str).str.casefold()
    pending, failed = words.isin(_PENDING_WORDS), words.isin(_FAILED_WORDS)
    try:
        outcomes = table.parse(outcome, told.remove_categories(told[pending | failed].unique()))
    except ValueError as error:
        raise ValueError(f'{error}; a target is a number, empty, "pending" or "failed"') from None
    texts = pd.DataFrame({column: table.cells[column] for column in filled}, index, dtype=object)
    texts = texts.fillna("").set_axis([names[column] for column in filled], axis=1)
    return Experiments(
        texts, pd.DataFrame(inputs, index), pd.Series(outcomes, index), pending, failed, left_out
    )


def _choices(table: Table, column: int) -> pd.Categorical:
    """Letter case may be a slip, or all that tells two molecules apart, so only the user knows."""
    spellings: dict[str, str] = {}
    for text in table.cells[column].categories:
        if (first := spellings.setdefault(text.casefold(), text)) != text:
            raise ValueError(
                f"{table.source}, {table.title(column)}: {first!r} and {text!r} differ only in "
                "letter case; spell them alike, or use --category on the column to keep them apart"
            )
    return table.cells[column]


def _is_notes(cells: pd.Categorical, untried: np.ndarray) -> bool:
    return bool(untried.any() and cells[untried].isna().all() and not is_numeric(cells))


def _numbers(table: Table, column: int) -> np.ndarray:
    try:
        return table.numbers(column)
    except ValueError as error:
        raise ValueError(
            f"{error}; correct it, or use --ignore or --category on the column"
        ) from None


def _is_id(name: str, cells: pd.Categorical, alone: bool) -> bool:
    """Named like an id, or all different and either text or a count of the rows."""
    texts, plain = cells.categories.tolist(), plain_name(name)
    stem = plain.removesuffix("id").removesuffix("no").removesuffix("number")
    if plain in _ID_NAMES or stem in _ID_NAMES:
        # Replicates may share an id, but a handful of values is a factor such as a furnace's run.
        return 2 * len(texts) > len(cells) or plain in ("id", "entry")
    if len(texts) < len(cells) or alone:
        return False
    if not all(text.isascii() and text.isdecimal() and len(text) < 19 for text in texts):
        # In a short table every choice may be different by chance.
        return not is_numeric(cells) and len(cells) > 12
    numbers = sorted(map(int, texts))
    return numbers[-1] - numbers[0] == len(numbers) - 1 and (
        numbers[0] <= 1 or plain.endswith("id")
    )
