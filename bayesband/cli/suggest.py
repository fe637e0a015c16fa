"""What `bayesband suggest` does."""

from __future__ import annotations

import csv
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesband.cli import parsing
from bayesband.optimization.designs import ROUGHLY_MET, Columns
from bayesband.optimization.optimizer import Optimizer
from bayesband.readers.cells import FIGURE_OR_PERCENTAGE, columns_called, plain_name
from bayesband.readers.experiments import (
    PREDICTIONS,
    Experiments,
    read_descriptors,
    read_experiments,
)
from bayesband.readers.files import read_file
from bayesband.readers.roles import ID_NAME

# A spreadsheet may save fewer digits of a number than it was given.
_ROUNDING = 1e-6
_MOST_NAMED = 5


class Options(NamedTuple):
    """As they were typed."""

    target: list[str]
    batch: int
    minimize: bool
    ignore: list[str]
    category: list[str]
    sheet: str | None
    limit: list[str]
    descriptors: list[str]
    related: list[Path]
    factor: list[str]
    same: list[str]
    at_most: list[str]
    budget: list[str]
    seed: int


def suggest(file: Path, options: Options) -> None:
    """Print the rows to try next as CSV. Remarks go to standard error."""
    objectives = parsing.objectives(options.target, options.minimize)
    limits, budget = parsing.limits(options.limit), parsing.pairs(options.budget, "--budget")
    if len(budget) > 1:
        raise ValueError("give one --budget")
    described = parsing.pairs(options.descriptors, "--descriptors")
    factors = {
        name: parsing.factor(word, name in {*options.category, *described})
        for name, word in parsing.pairs(options.factor, "--factor").items()
    }
    table = _read(file, options, [*objectives, *limits], [*described], factors, [*budget])

    def named(by_column: dict[str, Any]) -> dict[str, Any]:
        found = {_column(table, word, file): value for word, value in by_column.items()}
        if len(found) < len(by_column):
            raise ValueError(f"two of {', '.join(by_column)} are one column")
        return found

    objectives, limits, space = named(objectives), named(limits), named(factors)
    inputs, done = table.inputs, table.outcomes.notna()
    # Beside factors, a row without a result is one that was suggested before.
    pending = ~done & ~table.failed if factors else table.pending
    pool = None if factors else _pool(table, file)
    columns = Columns.from_space(space) if pool is None else Columns.from_table(pool)
    optimizer = Optimizer(
        space if pool is None else pool,
        objectives=objectives,
        limits=limits,
        descriptors={name: read_descriptors(it, name) for name, it in named(described).items()},
        related=[_related(path, columns, [*objectives]) for path in options.related],
        seed=options.seed,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # remarks say the same
        optimizer.tell(inputs[done], table.numbers[done])
        optimizer.tell_failed(inputs[table.failed])
        optimizer.add_pending(inputs[pending])
    caps = named(parsing.pairs(options.at_most, "--at-most"))
    rows = optimizer.ask(
        int(min(options.batch, optimizer.remaining)) or 1,
        same=[*named(dict.fromkeys(options.same))],
        at_most={name: _count(word) for name, word in caps.items()},
        budget=next((_budget(table, pool, *it) for it in named(budget).items()), None),
    )
    cells = table.cells.loc[rows.index] if pool is not None else _written(rows, table)
    outcomes = [*{**objectives, **limits}]
    has_model = table.numbers.loc[done, outcomes].count().min() > 1
    predicted = optimizer.predict(rows).map("{:.8g}".format).to_numpy() if has_model else None
    # Where the table has the columns of an earlier plate's predictions, the new ones go there.
    prefixes = [f"{name}_" for name in outcomes] if len(outcomes) > 1 else [""]
    for place, name in enumerate(a + b for a in prefixes for b in PREDICTIONS):
        cells[name] = "" if predicted is None else predicted[:, place]

    remarks = [table.summary, _counts(table, pending, pool)]
    if len(rows) < options.batch:
        remarks.append(f"There are fewer than the batch of {options.batch:,}, so all are listed.")
    if done.sum() < optimizer.initial:
        remarks.append("With so few outcomes, the first suggestions only spread over the space.")
    remarks += _strays(table, columns if factors else None)[:_MOST_NAMED]
    if has_model:
        remarks += _doubts(table, optimizer)
    print(" ".join(remarks), file=sys.stderr)
    lines = [cells.columns, *cells.to_numpy()]
    csv.writer(sys.stdout, lineterminator="\n").writerows([map(_inert, line) for line in lines])


def _read(
    file: Path,
    options: Options,
    outcomes: list[str],
    described: list[str],
    factors: dict[str, Any],
    prices: list[str],
) -> Experiments:
    """With factors, a file that has no more than a header stands for no results."""
    if factors and _has_no_rows(read_file(file, options.sheet)):
        header = [*dict.fromkeys([*factors, *outcomes])]
        empty, none = pd.DataFrame(columns=header), pd.Series([], dtype=bool)
        numbers, summary = empty[header[len(factors) :]].astype(float), "No results yet."
        states = numbers.iloc[:, 0], none, none
        return Experiments(empty, empty[[*factors]], *states, [], summary, numbers, header)
    choices = [
        name for name, it in factors.items() if isinstance(it, list) and str in map(type, it)
    ]
    return read_experiments(
        file,
        outcomes[0],
        options.ignore,
        [*options.category, *described, *choices],
        options.sheet,
        others=outcomes[1:] + ([] if factors else prices),
        only=factors or None,
    )


def _has_no_rows(content: str | pd.DataFrame) -> bool:
    return "\n" not in content.strip() if isinstance(content, str) else content.empty


def _column(table: Experiments, word: str, file: Path) -> str:
    if len(matches := columns_called(word, table.header)) != 1:
        raise ValueError(f"{file} has no one column {word!r} among: {', '.join(table.header[:40])}")
    return table.header[matches[0]]


def _tried(table: Experiments) -> pd.Series:
    return table.outcomes.notna() | table.pending | table.failed


def _pool(table: Experiments, file: Path) -> pd.DataFrame:
    """The inputs of the rows that were tried, and of one row for each other design."""
    tried = _tried(table)
    designs = _designs(table, ~tried)
    candidates = ~designs.isin(designs[tried]) & ~designs.duplicated()
    if not candidates.any():
        raise ValueError(f"{file} has no candidates: add new designs, and leave their target empty")
    return table.inputs[tried | candidates]


def _related(path: Path, columns: Columns, objectives: list[str]) -> pd.DataFrame:
    inputs = [str(column.name) for column in columns if column.varies]
    choices = [str(column.name) for column in columns if column.varies and not column.numeric]
    own = read_experiments(path, objectives[0], (), choices, others=objectives[1:], only=inputs)
    both = pd.concat([own.inputs, own.numbers], axis=1)
    return both.rename(columns={_column(own, name, path): name for name in inputs + objectives})


def _count(word: str) -> int:
    if not word.isdecimal():
        raise ValueError(f"--at-most needs a whole number, but has {word!r}")
    return int(word)


def _budget(table: Experiments, pool: pd.DataFrame | None, name: str, total: str) -> Any:
    if pool is None:
        return name, parsing.number(total, "--budget")
    prices = table.numbers[name].mask(_tried(table), 0.0)[pool.index]
    if prices.isna().any():
        raise ValueError(f"line {prices.index[prices.isna()][0]} has no price in {name!r}")
    return prices, parsing.number(total, "--budget")


def _written(rows: pd.DataFrame, table: Experiments) -> pd.DataFrame:
    """New designs as text, in the table's columns."""
    cells = pd.DataFrame("", rows.index, table.cells.columns)
    for name, values in rows.items():
        cells[name] = [value if isinstance(value, str) else f"{value:.8g}" for value in values]
    return cells


def _counts(table: Experiments, pending: pd.Series, pool: pd.DataFrame | None) -> str:
    counts = table.outcomes.count(), pending.sum(), table.failed.sum()
    text = "{:,} outcomes, {:,} pending, {:,} failed".format(*counts)
    if pool is None:
        return f"{text}."
    repeats = len(table.inputs) - len(pool)
    remark = f" Rows that repeat a design, and are no candidates: {repeats:,}." * bool(repeats)
    return f"{text} and {len(pool) - sum(counts):,} candidates.{remark}"


def _strays(table: Experiments, factors: Columns | None) -> list[str]:
    """Remarks on tried rows with an input that is outside the `factors`, or else the other rows."""
    remarks, tried = [], _tried(table)
    for name, cells in table.inputs.items():
        if factors is not None:
            column, why = factors[factors.position(name)], "is outside its factor"
            values = column.read(cells)
            places = column.scaled(values) if column.numeric else 0 * values
            is_stray = ~(abs(places - 0.5) <= 0.5 + ROUGHLY_MET)
        else:
            counts, why = cells.map(cells.value_counts()).astype(int), "is unlike the other rows"
            # Only where values repeat, as in a grid, does a single one stand out.
            usual = cells[counts > 1]
            is_stray = (counts == 1) & (len(usual) > len(cells) / 2)
            if cells.dtype != "category":
                low, high = usual.min(), usual.max()
                is_stray &= ~cells.between(2 * low - high, 2 * high - low)
        for line in cells.index[is_stray & tried]:
            remarks.append(f"Check line {line}: the {name} {table.cells.loc[line, name]} {why}.")
    return remarks


def _doubts(table: Experiments, optimizer: Optimizer) -> list[str]:
    """The optimizer was told the results first, in the order of their lines."""
    history, remarks = optimizer.history, []
    lines = dict(zip(history.index, table.outcomes.dropna().index, strict=False))
    for label, outcome in optimizer.outliers().iloc[:_MOST_NAMED, -2].items():
        value = table.numbers.loc[lines[label], outcome]
        what = f"the {outcome} " * (table.numbers.shape[1] > 1) + f"{value:g}"
        remarks.append(f"Check line {lines[label]}: {what} does not fit the other results.")
    return remarks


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
