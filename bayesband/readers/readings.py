"""Matrices of sensor readings over time."""

from __future__ import annotations

import os

import numpy as np
import pandas as pd

from bayesband.readers.files import read_sheet_or_text
from bayesband.readers.layout import plain_name
from bayesband.readers.tables import SUMMARY_WORDS, Table

_TIME_NAMES = ("time", "timestamp", "date", "datetime", "step", "epoch", "t")


def read_readings(
    path: str | os.PathLike[str], sensors_in_rows: bool | None = None
) -> tuple[pd.DataFrame, bool]:
    """The readings with a column for each sensor, and whether the file had them in rows.

    By default sensors are columns if there is a header, and otherwise the shorter side. Text
    columns and a column of times are left out.
    """
    table = Table(read_sheet_or_text(path, advice="keep only"), path)
    names = table.layout.names
    columns = [
        c
        for c in table.layout.numeric_columns
        if not names or names[c].casefold() not in _TIME_NAMES
    ]
    if not columns:
        raise ValueError(f"{path} has no column of numbers")
    for column in columns:
        if names and plain_name(names[column]) in SUMMARY_WORDS:
            raise ValueError(f"{path}: {table.title(column)} is no sensor; delete or rename it")
    table.load({0, *columns})
    table.refuse_summary_row()
    readings = np.stack([table.numbers(column) for column in columns], axis=1)
    sensors = [names[column] for column in columns] if names else None
    if sensors is None and _starts_with_ids(readings):
        sensors, readings = [str(int(name)) for name in readings[0]], readings[1:]
    if sensors_in_rows is None:
        sensors_in_rows = sensors is None and len(readings) < len(columns)
    frame = pd.DataFrame(readings.T) if sensors_in_rows else pd.DataFrame(readings, columns=sensors)
    return frame, sensors_in_rows


def _starts_with_ids(readings: np.ndarray) -> bool:
    """A first row of distinct whole numbers that counts the columns or is unlike the other rows."""
    first, rest = readings[0], readings[1:]
    if len(first) < 2 or len(rest) == 0 or (first % 1).any() or len(set(first)) < len(first):
        return False
    counts_up = first[0] in (0, 1) and (np.diff(first) == 1).all()
    reach = np.ptp(rest)
    far_off = ((first < rest.min() - reach) | (first > rest.max() + reach)).mean() > 0.5
    return bool(counts_up or far_off or (len(first) > 4 and (rest % 1).any(1).all()))
