"""Matrices of sensor readings over time."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from itertools import dropwhile

import numpy as np
import pandas as pd

from bayesband.readers.cells import bare_name, plain_name, usual_kind
from bayesband.readers.files import File, read_file
from bayesband.readers.roles import ID_NAME, is_row_number, is_stamp, is_time, is_time_name
from bayesband.readers.sentinels import find_sentinels
from bayesband.readers.tables import SUMMARY_WORDS, Column, Table

# Each may name a sensor too: T for the temperature, MO for Missouri.
_SHORT_TIME_NAME = re.compile(
    r"ts?|yy|mo|mm|dy|dd|hh|doy|ms|(yr|hr|min|sec|second|minute|hour|day)s?|elapsed.*"
)
_SENSOR_NAME = re.compile(r"(sensor|station|mote|device|site|node)(id|name)?")


def read_readings(
    path: File,
    sensors_in_rows: bool | None = None,
    *,
    ignore: Collection[Column] = (),
    sheet: str | None = None,
) -> pd.DataFrame:
    """The readings [T, L] of L sensors at T times, with NaN for gaps.

    Text, row numbers, dates and times are left out. `attrs["summary"]` says how the file was
    understood, and `attrs["sensors_in_rows"]` which way round it was. A code such as -999 or 9999
    that lies far outside the rest of its column is a gap, of which a warning tells.

    Args:
        path: Text, xlsx or Parquet.
        sensors_in_rows: By default sensors are the columns below a header of names, the rows below
            a header of dates, and otherwise the shorter side.
        ignore: Columns that hold no readings, by name or by number from 1.
        sheet: The sheet of a workbook that has several.

    Examples:
        >>> rooms = pd.DataFrame({"Time (s)": [0, 60], "hall": [21.5, 21], "roof": [None, 18.5]})
        >>> rooms.to_csv("rooms.csv", index=False)
        >>> bb.read_readings("rooms.csv")
           hall  roof
        0  21.5   NaN
        1  21.0  18.5
    """
    table = Table(read_file(path, sheet), path, lambda names: any(map(is_time_name, names)))
    ignored = set(map(table.find, ignore))
    for column in sorted(set(range(table.width)) - ignored):
        name, cells = plain_name(table.names[column]), table.sample[column]
        is_unnamed = column > 0 and not table.names[column] and 2 * cells.count("") < len(cells)
        if name in SUMMARY_WORDS or (is_unnamed and table.kinds[column] == "number"):
            raise ValueError(f"{path}: {table.title(column)} is no sensor; name it, or --ignore it")
        if _SENSOR_NAME.fullmatch(name) and 1 < len(set(cells)) < len(cells):
            raise ValueError(f"{path} looks like a row for each reading; give each sensor a column")
    columns = table.used if table.has_header else list(range(table.width))
    columns = [c for c in columns if c not in ignored and table.kinds[c] in ("number", "")]
    columns = [c for c in columns if not (is_time(table, c) or is_stamp(table, c))]
    table.load(columns)
    read = {column: table.with_gaps(column) for column in columns}
    # Short names of times are trusted only before the first sensor.
    columns = list(dropwhile(lambda c: _is_index(table.names[c], read[c]), columns))
    columns = [c for c in columns if not (np.isnan(read[c]).all() or is_row_number(table, c))]
    if not columns:
        raise ValueError(f"{path} has no column of readings")
    readings = np.stack([read[column] for column in columns], axis=1)
    sensors = [table.names[column] for column in columns] if table.has_header else None
    if sensors is None and _starts_with_ids(readings):
        sensors, readings = [str(int(name)) for name in readings[0]], readings[1:]
    clocks = _count_clocks(readings)
    columns, readings = columns[clocks:], readings[:, clocks:]
    sensors = sensors and sensors[clocks:]
    if sensors_in_rows is None:
        are_years = all(re.fullmatch(r"(19|20)\d\d", name) for name in sensors or ())
        are_times = are_years or usual_kind(sensors or ()) == "date"
        sensors_in_rows = are_times if sensors else len(readings) < len(columns)
    readings = readings.T if sensors_in_rows else readings
    remark = _blank_sentinels(readings)
    if remark:
        warnings.warn(f"{path}:{remark}", stacklevel=2)
    frame = pd.DataFrame(readings, columns=None if sensors_in_rows else sensors)
    left_out = ", ".join(table.names[c] for c in table.used if c not in columns)
    frame.attrs["sensors_in_rows"] = sensors_in_rows
    frame.attrs["summary"] = (
        f"Read {frame.shape[1]:,} sensors in {'rows' if sensors_in_rows else 'columns'} at "
        f"{len(frame):,} times, with {np.isnan(readings).sum():,} gaps.{remark}"
        + f" Left out: {left_out}." * bool(left_out)
        + table.remarks()
    )
    return frame


def _blank_sentinels(readings: np.ndarray) -> str:
    """Make gaps of them in place, and say so."""
    if not (is_code := find_sentinels(readings)).any():
        return ""
    codes = ", ".join(f"{code:g}" for code in np.unique(readings[is_code]))
    readings[is_code] = np.nan
    return (
        f" Read as gaps, being usual codes for a missing value far from the other readings: {codes}"
        f" ({is_code.sum():,} in all). To keep a true reading, change its last digit."
    )


def _is_index(name: str, values: np.ndarray) -> bool:
    rises, is_whole = (np.diff(values) >= 0).all(), not (values % 1).any()
    if _SHORT_TIME_NAME.fullmatch(bare_name(name)):
        return bool(rises or is_whole)
    return bool(ID_NAME.fullmatch(plain_name(name)) and rises)


def _count_clocks(readings: np.ndarray) -> int:
    """How many first columns put the rows in order, as a time does, or a year, month and day."""
    steps = np.diff(readings, axis=0)
    signs, order = np.nan_to_num(np.sign(steps)), np.zeros(len(steps))
    for count in range(1, min(readings.shape[1], 7)):
        if ((order := np.where(order == 0, signs[:, count - 1], order)) > 0).all() and len(steps):
            # The fewer the rows, the more regular they must be for the order to be no accident.
            is_even = count == 1 and np.allclose(steps[:, 0], steps[0, 0])
            least = 4 if is_even else 50 if (readings[:, :count] % 1).any() else 8
            # Where other columns only rise or only fall, as meters do, the first is one of them.
            trends = (abs(signs.sum(axis=0)) == abs(signs).sum(axis=0)) & signs.any(axis=0)
            return count * bool(len(readings) >= least and not trends[count:].any())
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
