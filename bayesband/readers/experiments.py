"""Tables of experiments: some inputs, and an outcome where one has been measured."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesband.readers.cells import (
    FAILED_WORDS,
    FIGURE,
    FIGURE_OR_PERCENTAGE,
    PENDING_WORDS,
    as_texts,
    columns_called,
    is_numeric,
    matching,
    plain_name,
)
from bayesband.readers.files import File, read_file
from bayesband.readers.layout import ragged_row
from bayesband.readers.roles import ID_NAME, header_test
from bayesband.readers.sentinels import NEGATIVE, POSITIVE, find_sentinels
from bayesband.readers.tables import Column, Table
from bayesband.validation.cells import lookalikes

PREDICTIONS = ("predicted_mean", "predicted_std")
"""The columns that `suggest` adds to a row, and that come back when its output is pasted."""
_NO_INPUT = re.compile(
    r".*(predicted(mean|std|stddev|variance)|expectedimprovement)|(note|comment|remark)s?"
)

# Outcomes and prices have long tails, so a positive code must be rarer and further out.
_HIGH_CODES, _TIMES_AS_HIGH = [code for code in POSITIVE if code > 1000], 9.0


class Experiments(NamedTuple):
    """The N rows of a table of experiments, indexed by the file's line numbers."""

    cells: pd.DataFrame
    """Every column, as text."""
    inputs: pd.DataFrame
    """Floats, or categories."""
    outcomes: pd.Series
    """NaN where there is none."""
    pending: pd.Series
    failed: pd.Series
    left_out: list[str]
    """The columns that only name the rows, or hold notes or an optimizer's output."""
    summary: str
    """How the file was understood."""
    numbers: pd.DataFrame
    """The target and then the `others`, with NaN where there is no number."""
    header: list[str]
    """The name of each column of the file."""


def read_experiments(
    path: File,
    target: Column,
    ignore: Collection[Column] = (),
    categories: Collection[Column] = (),
    sheet: str | None = None,
    *,
    others: Sequence[Column] = (),
    only: Collection[Column] | None = None,
) -> Experiments:
    """The inputs and outcomes in a table with a row for each experiment, done or not.

    Args:
        path: Text, xlsx or Parquet.
        target: The column of outcomes, by name or by its number from 1. A cell is a number, empty,
            "pending" or "failed". Where none is empty, EDBO+'s "PENDING" stands for empty.
            A code such as -999 that lies far outside the rest of its column is refused.
        ignore: Columns that are no inputs, such as other outcomes.
        categories: Columns of choices, even if they hold numbers.
        sheet: The sheet of a workbook that has several.
        others: Columns of numbers that are no inputs, such as further outcomes. They may have gaps.
        only: The inputs. By default they are all columns that look like inputs.

    Returns:
        The fields `inputs`, `outcomes` (NaN where there is none), the masks `pending` and `failed`,
        and all `cells` as text, each indexed by line number; the `numbers` of the target and the
        others; the `header`, the columns `left_out`, and a `summary` of how it was understood.

    Examples:
        >>> screen = pd.DataFrame({"solvent": ["THF", "DMF"], "yield": ["31%", ""]})
        >>> screen.to_csv("screen.csv", index=False)
        >>> bb.read_experiments("screen.csv", "yield").outcomes.tolist()
        [0.31, nan]
    """
    spare = len(PREDICTIONS) * (1 + len(others))
    table = Table(read_file(path, sheet), path, header_test({}, [target]), spare)
    outcome, *measured = map(table.find, (target, *others))
    skipped, forced, named = (set(map(table.find, it)) for it in (ignore, categories, only or ()))
    skipped |= set(measured)
    table.load([], texts=range(table.width + spare * bool(table.layout.separator)))
    _refuse_misfits(table)
    names, index = table.names, pd.Index(table.lines, name="line")
    filled = [c for c in range(table.width) if c in table.used or table.cells[c].notna().any()]

    told = table.computed(outcome)
    pending, failed = (matching(told, "(?i)" + "|".join(w)) for w in (PENDING_WORDS, FAILED_WORDS))
    numbers = pd.DataFrame({names[c]: _as_outcomes(table, c) for c in (outcome, *measured)}, index)
    untried = told.isna() if told.isna().any() else np.asarray(told == "PENDING")

    unescaped, values = {c: _unescaped(table.cells[c]) for c in filled}, {}
    for column in sorted((set(filled) if only is None else named) - skipped - {outcome}):
        cells, name = table.cells[column], plain_name(names[column])
        is_output = _NO_INPUT.fullmatch(name) or (name == "priority" and "PENDING" in told)
        is_note = _is_note(cells, untried) or (not names[column] and cells.isna().any())
        if column in forced | named or not (
            is_output or is_note or column in table.layout.metadata
        ):
            values[column] = unescaped[column]
    # A result that was added below the grid repeats its row's id, or has none.
    once, inputs = ~pd.DataFrame(values, index).duplicated().to_numpy(), {}
    for column, cells in values.items():
        name, grid = names[column], cells[once & (cells.notna() | untried | ~untried.any())]
        if name and names.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name!r}")
        if column in forced | named or not _is_id(name, grid, alone=len(values) == 1):
            inputs[name or table.title(column)] = _as_input(table, column, cells, column in forced)
    if not inputs:
        raise ValueError(f"{path} has no column of inputs beside {names[outcome]!r} and the ids")

    rest = (names[c] or table.title(c) for c in filled if c not in {outcome, *skipped})
    left_out = [name for name in rest if name not in inputs]
    texts = pd.DataFrame(unescaped, index, dtype=object)
    texts = texts.fillna("").set_axis([names[column] for column in filled], axis=1)
    counts = {name: len(set(c.codes)) for name, c in inputs.items() if c.dtype == "category"}
    kinds = (f"{n} ({counts[n]} choices)" if n in counts else f"{n} (number)" for n in inputs)
    summary = f"Read {len(index):,} rows, with the target in {table.title(outcome)}."
    summary += f"{table.remarks()} Inputs: {', '.join(kinds)}."
    summary += f" Left out as ids, notes or predictions: {', '.join(left_out)}." * bool(left_out)
    pending, failed = (pd.Series(mask, index) for mask in (pending & ~untried, failed))
    frame, outcomes = pd.DataFrame(inputs, index), numbers.iloc[:, 0].rename(None)
    return Experiments(texts, frame, outcomes, pending, failed, left_out, summary, numbers, names)


def read_descriptors(path: File, name: str) -> pd.DataFrame:
    """Columns of numbers, which may have gaps, by the choices in the column `name` or the first."""
    table = Table(read_file(path), path, header_test({}, [name]))
    table.load([], texts=range(table.width))
    key = (columns_called(name, table.names) or table.used)[0]
    numeric = [c for c in table.used if is_numeric(table.cells[c], FIGURE_OR_PERCENTAGE)]
    columns = {c: table.with_gaps(c) for c in numeric if c != key}
    if not columns:
        raise ValueError(f"{path} has no column of numbers beside {table.title(key)}")
    for column, values in columns.items():
        _refuse_sentinels(table, column, values, "leave the cell empty")
    return pd.DataFrame(columns, _unescaped(table.cells[key]).astype(object))


def _as_outcomes(table: Table, column: int) -> np.ndarray:
    told = table.computed(column)
    is_word = matching(told, "(?i)" + "|".join(PENDING_WORDS + FAILED_WORDS))
    try:
        values = table.with_gaps(column, told[is_word].unique().tolist())
    except ValueError as error:
        raise ValueError(f'{error}; a target is a number, empty, "pending" or "failed"') from None
    _refuse_sentinels(table, column, values, 'write "failed" or "pending"', or_high=True)
    return values


def _refuse_sentinels(
    table: Table, column: int, values: np.ndarray, advice: str, or_high: bool = False
) -> None:
    """High codes are not sought by default, since 9999 is a usual setting for "no limit"."""
    is_code = find_sentinels(values, NEGATIVE)
    if or_high:
        is_code |= find_sentinels(values, _HIGH_CODES, _TIMES_AS_HIGH)
    if is_code.any():
        raise table.error(
            column,
            is_code,
            f"{values[is_code][0]:g} is a usual code for a missing value, and lies far from the "
            f"other values; {advice}, or if it is a true value, change its last digit",
        )


def _refuse_misfits(table: Table) -> None:
    """Pasted output brings pairs of predictions beyond the header, and is separated by commas."""
    spare = [cells for column, cells in table.cells.items() if column >= table.width]
    count = np.sum([cells.notna() for cells in spare], axis=0)
    figures = np.sum([matching(cells, FIGURE) for cells in spare], axis=0)
    if (long := np.asarray((figures < count) | (count % 2 == 1))).any():
        raise ragged_row(
            table.source, table.lines[long][0], table.width + count[long][0], table.width
        )
    is_alone = np.sum([cells.notna() for cells in table.cells.values()], axis=0) == 1
    if (joined := is_alone & matching(table.cells[0], f"([^,]*,){{{table.width + 1},}}.*")).any():
        raise table.error(0, joined, "a whole row stands in this cell; separate it like the others")


def _unescaped(cells: pd.Categorical) -> pd.Categorical:
    """Without the apostrophe that keeps text from being run as a formula."""
    texts = [re.sub(r"^'(?=[=+@-])", "", text) for text in cells.categories]
    return as_texts(pd.Series(np.array([*texts, None], dtype=object)[cells.codes]))


def _as_input(table: Table, column: int, cells: pd.Categorical, is_forced: bool) -> Any:
    if is_numeric(table.computed(column), FIGURE_OR_PERCENTAGE) and not is_forced:
        try:
            values = table.numbers(column)
        except ValueError as error:
            advice = "correct it, or use --ignore or --category on the column"
            raise ValueError(f"{error}; {advice}") from None
        _refuse_sentinels(table, column, values, "fill it in or delete the row")
        return values
    # Letter case may be a slip, or all that tells two molecules apart, so only the user knows.
    if not is_forced and (doubt := lookalikes(cells.categories)):
        advice = "spell them alike, or use --category on the column to keep them apart"
        raise ValueError(f"{table.source}, {table.title(column)}: {doubt}; {advice}")
    return cells


def _is_note(cells: pd.Categorical, untried: np.ndarray) -> bool:
    """Empty, or text that no candidate has, or another outcome that is pending for all of them."""
    is_remark = cells[untried].isna().all() and not is_numeric(cells)
    is_outcome = (cells[untried] == "PENDING").all()
    return bool(cells.isna().all() or (untried.any() and (is_remark or is_outcome)))


def _is_id(name: str, cells: pd.Categorical, alone: bool) -> bool:
    """Named like an id, or all different and either text or a count of the rows."""
    texts, plain = cells.dropna().unique().tolist(), plain_name(name)
    if ID_NAME.fullmatch(plain):
        # Replicates may share an id, but a handful of values is a factor such as a furnace's run.
        return 2 * len(texts) > len(cells) or plain in ("id", "entry")
    if len(texts) < len(cells) or alone:
        return False
    if not texts or not matching(cells, r"[0-9]{1,15}(\.0)?").all():
        # In a short table every choice may be different by accident.
        return not is_numeric(cells, FIGURE_OR_PERCENTAGE) and len(cells) > 12
    numbers = sorted(map(float, texts))
    is_count = numbers[-1] - numbers[0] == len(numbers) - 1
    return is_count and (numbers[0] <= 1 or plain.endswith("id"))
