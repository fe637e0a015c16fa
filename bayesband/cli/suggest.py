"""What `bayesband suggest` does."""

from __future__ import annotations

import csv
import sys
from pathlib import Path

import pandas as pd

from bayesband.optimization.optimizer import Optimizer, unused_name
from bayesband.readers.experiments import Experiments
from bayesband.readers.layout import NUMBER


def describe_inputs(table: Experiments) -> str:
    """How each column was understood, so that no guess is silent."""
    kinds = [
        f"{name} ({cells.nunique(dropna=False)} choices)"
        if cells.dtype == "category"
        else f"{name} (number)"
        for name, cells in table.inputs.items()
    ]
    return f"Inputs: {', '.join(kinds)}." + (
        f" Left out as ids or notes: {', '.join(table.left_out)}." if table.left_out else ""
    )


def suggest(table: Experiments, file: Path, batch: int, maximize: bool, seed: int) -> None:
    """Print the rows to try next as CSV. Remarks go to standard error."""
    inputs, done = table.inputs, table.outcomes.notna()
    left = len(inputs) - int((done | table.pending | table.failed).sum())
    if left == 0:
        raise ValueError(f"{file} has no candidates: add rows, and leave their target empty")
    optimizer = Optimizer(inputs, maximize=maximize, seed=seed)
    optimizer.tell(inputs[done], table.outcomes[done])
    optimizer.tell_failed(inputs[table.failed])
    optimizer.add_pending(inputs[table.pending])
    rows = optimizer.ask(min(batch, left))
    unknown = pd.DataFrame("", rows.index, ["mean", "std"])
    predictions = optimizer.predict(rows).map("{:.8g}".format) if done.sum() > 1 else unknown

    remarks = [describe_inputs(table), f"{done.sum():,} outcomes and {left:,} candidates."]
    if left < batch:
        remarks.append(f"That is fewer than the batch of {batch:,}, so all are listed.")
    if done.sum() < optimizer.initial:
        remarks.append("With so few outcomes, the first suggestions only spread over the space.")
    print(" ".join(remarks), file=sys.stderr)
    names = list(table.cells.columns)
    lines = [[*names, *(unused_name(f"predicted_{name}", names) for name in predictions.columns)]]
    lines += pd.concat([table.cells.loc[rows.index], predictions], axis=1).to_numpy().tolist()
    csv.writer(sys.stdout, lineterminator="\n").writerows([map(_inert, line) for line in lines])


def _inert(cell: str) -> str:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    is_formula = len(cell) > 1 and cell[0] in "=+-@" and not NUMBER.fullmatch(cell)
    return "'" + cell if is_formula else cell
