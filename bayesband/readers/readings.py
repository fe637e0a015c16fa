"""Matrices of sensor readings over time."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from bayesband.readers.cells import plain_name, usual_kind
from bayesband.readers.files import File, read_file
from bayesband.readers.roles import ID_NAME, is_time, is_time_name, is_unix_time
from bayesband.readers.tables import SUMMARY_WORDS, Column, Table

# Each may name a sensor too: T for the temperature, MO for Missouri.
_SHORT_TIME_NAMES = ("t", "yr", "yy", "mo", "mm", "dy", "dd", "hr", "hh", "min", "sec", "doy")
_SENSOR_NAME = re.compile(r"(sensor|station|mote|device|site|node)(id|name)?")
_LEAST_ROWS = 8


def read_readings(
    path: File,
    sensors_in_rows: bool | None = None,
    *,
    ignore: Collection[Column] = (),
    sheet: str | None = None,
) -> pd.DataFrame:
    """The readings [T, L] of L sensors at T times, with NaN for gaps.

    Text, row numbers, dates and times are left out. `attrs["summary"]` says how the file was
    understood, and `attrs["sensors_in_rows"]` which way round it was.

    Args:
        path: Text, xlsx or Parquet.
        sensors_in_rows: By default sensors are the columns below a header of names, the rows below
            a header of dates, and otherwise the shorter side.
        ignore: Columns that hold no readings, by name or by number from 1.
        sheet: The sheet of a workbook that has several.
    """
    table = Table(read_file(path, sheet), path, lambda names: any(map(is_time_name, names)))
    ignored = set(map(table.find, ignore))
    used = [c for c in table.used if c not in ignored]
    for column in used:
        name, cells = plain_name(table.names[column]), table.sample[column]
        if name in SUMMARY_WORDS:
            raise ValueError(f"{path}: {table.title(column)} is no sensor; give it to --ignore")
        if _SENSOR_NAME.fullmatch(name) and 1 < len(set(cells)) < len(cells):
            raise ValueError(f"{path} looks like a row for each reading; give each sensor a column")
    columns = [c for c in used if table.kinds[c] in ("number", "") and not is_time(table, c)]
    columns = [c for c in columns if not is_unix_time(table, c)]
    if columns:
        table.load(columns)
    read = {column: table.with_gaps(column) for column in columns}
    columns = [c for c in columns if not _is_no_sensor(plain_name(table.names[c]), read[c])]
    if not columns:
        raise ValueError(f"{path} has no column of readings")
    readings = np.stack([read[column] for column in columns], axis=1)
    sensors = [table.names[column] for column in columns] if table.has_header else None
    if sensors is None and _starts_with_ids(readings):
        sensors, readings = [str(int(name)) for name in readings[0]], readings[1:]
    clocks = _count_clocks(readings)
    columns, readings, sensors = (
        columns[clocks:],
        readings[:, clocks:],
        sensors and sensors[clocks:],
    )
    if sensors_in_rows is None:
        sensors_in_rows = usual_kind(sensors) == "date" if sensors else len(readings) < len(columns)
    frame = pd.DataFrame(readings.T) if sensors_in_rows else pd.DataFrame(readings, columns=sensors)
    left_out = ", ".join(table.names[c] for c in table.used if c not in columns)
    frame.attrs["sensors_in_rows"] = sensors_in_rows
    frame.attrs["summary"] = (
        f"Read {frame.shape[1]:,} sensors in {'rows' if sensors_in_rows else 'columns'} at "
        f"{len(frame):,} times, with {np.isnan(readings).sum():,} gaps."
        + f" Left out: {left_out}." * bool(left_out)
        + table.remarks()
    )
    return frame


def _is_no_sensor(name: str, values: np.ndarray) -> bool:
    could_be_time = not (values % 1).any() or (np.diff(values) >= 0).all()
    is_index = name in _SHORT_TIME_NAMES or ID_NAME.fullmatch(name)
    return bool(np.isnan(values).all() or (is_index and could_be_time))


def _count_clocks(readings: np.ndarray) -> int:
    """How many first columns put the rows in order, as a time does, or a year, month and day."""
    steps = np.diff(readings, axis=0)
    signs, order = np.nan_to_num(np.sign(steps)), np.zeros(len(steps))
    for count in range(1, min(readings.shape[1], 7) * (len(readings) >= _LEAST_ROWS)):
        if ((order := np.where(order == 0, signs[:, count - 1], order)) > 0).all():
            is_regular = not (readings[:, :count] % 1).any() or np.allclose(
                steps[:, 0], steps[0, 0]
            )
            # Where other columns only rise or only fall, as meters do, the first is one of them.
            trends = (abs(signs.sum(axis=0)) == abs(signs).sum(axis=0)) & signs.any(axis=0)
            return count * bool((is_regular or len(steps) > 50) and not trends[count:].any())
    return 0


def _starts_with_ids(readings: np.ndarray) -> bool:
    """A first row of distinct whole numbers that counts the columns or is unlike the other rows."""
    first, rest = readings[0], readings[1:]
    if len(first) < 2 or np.isnan(rest).all() or (first % 1).any() or len(set(first)) < len(first):
        return False
    counts_up = first[0] in (0, 1) and (np.diff(first) == 1).all()
    reach = np.nanmax(rest) - np.nanmin(rest)
    far_off = ((first < np.nanmin(rest) - reach) | (first > np.nanmax(rest) + reach)).mean() > 0.5
    return bool(counts_up or far_off or (len(first) > 4 and (rest % 1 > 0).any(1).all()))
