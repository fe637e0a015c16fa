"""What `bayesband suggest` does."""

from __future__ import annotations

import csv
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from bayesband.optimization.optimizer import Optimizer
from bayesband.readers.cells import FIGURE_OR_PERCENTAGE, plain_name
from bayesband.readers.experiments import PREDICTIONS, Experiments
from bayesband.readers.roles import ID_NAME

# A spreadsheet may save fewer digits of a number than it was given.
_ROUNDING = 1e-6
_MOST_NAMED = 5


def suggest(table: Experiments, file: Path, batch: int, maximize: bool, seed: int) -> None:
    """Print the rows to try next as CSV. Remarks go to standard error."""
    inputs, done = table.inputs, table.outcomes.notna()
    tried = done | table.pending | table.failed
    designs = _designs(table, ~tried)
    candidates = ~designs.isin(designs[tried]) & ~designs.duplicated()
    left, repeats = int(candidates.sum()), int((~tried & ~candidates).sum())
    if left == 0:
        raise ValueError(f"{file} has no candidates: add new designs, and leave their target empty")
    optimizer = Optimizer(inputs[tried | candidates], maximize=maximize, seed=seed)
    optimizer._record(inputs[done], table.outcomes[done], warns=False)
    optimizer.tell_failed(inputs[table.failed])
    optimizer.add_pending(inputs[table.pending])
    rows = optimizer.ask(min(batch, left))
    unknown = pd.DataFrame("", rows.index, PREDICTIONS)
    predictions = optimizer.predict(rows).map("{:.8g}".format) if done.sum() > 1 else unknown

    remarks = [
        table.summary,
        f"{done.sum():,} outcomes, {table.pending.sum():,} pending, {table.failed.sum():,} failed "
        f"and {left:,} candidates.",
    ]
    if repeats:
        remarks.append(f"Rows that repeat a design, and are no candidates: {repeats:,}.")
    if left < batch:
        remarks.append(f"There are fewer than the batch of {batch:,}, so all are listed.")
    if done.sum() < optimizer.initial:
        remarks.append("With so few outcomes, the first suggestions only spread over the space.")
    for line in optimizer.outliers().index[:_MOST_NAMED] if done.sum() > 1 else ():
        remarks.append(
            f"Check line {line}: {table.outcomes[line]:g} does not fit the other results."
        )
    print(" ".join(remarks), file=sys.stderr)
    # Where the table has the columns of an earlier plate's predictions, the new ones go there.
    cells = table.cells.loc[rows.index]
    for name, column in zip(PREDICTIONS, predictions, strict=True):
        cells[name] = predictions[column]
    lines = [cells.columns, *cells.to_numpy()]
    csv.writer(sys.stdout, lineterminator="\n").writerows([map(_inert, line) for line in lines])


def _designs(table: Experiments, untried: pd.Series) -> pd.Series:
    """A number for each row, which the rows of one design share.

    Labels that tell rows with equal inputs apart, such as molecules' names, are part of the design.
    """
    keys = [
        cells.cat.codes if cells.dtype == "category" else _levels(cells.to_numpy())
        for _, cells in table.inputs.items()
    ]
    designs = table.inputs.groupby(keys).ngroup()
    for name, cells in table.cells.items():
        is_label = name in table.left_out and not ID_NAME.fullmatch(plain_name(str(name)))
        if is_label and cells[untried].ne("").all():
            per_design = cells[untried].groupby(designs[untried]).nunique()
            if (per_design > 1).any() or cells.nunique() > 2 * designs.nunique():
                keys.append(cells)
    return table.inputs.groupby(keys).ngroup()


def _levels(values: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(values, return_inverse=True)
    is_new = np.diff(distinct) > _ROUNDING * np.minimum(abs(distinct[1:]), np.ptp(distinct))
    return np.append(0, is_new.cumsum())[places]


def _inert(cell: str) -> str:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    is_formula = len(cell) > 1 and cell[0] in "=+-@" and not FIGURE_OR_PERCENTAGE.fullmatch(cell)
    return "'" + cell if is_formula else cell
