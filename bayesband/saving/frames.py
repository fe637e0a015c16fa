"""pandas objects as plain data, with their labels and dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bayesband.saving.savable import Unsavable


def describe(value: Any, zone_of: Callable[..., Any]) -> tuple[Any, ...]:
    """The name of one of `BUILDERS`, then its arguments."""
    if isinstance(value, pd.DataFrame):
        return "frame", value.index, value.columns, [_cells(cells) for _, cells in value.items()]
    if isinstance(value, pd.Series):
        return "series", _cells(value), value.index, value.name
    if isinstance(value, pd.RangeIndex):
        return "range", value.start, value.stop, value.step, value.name
    if isinstance(value, pd.MultiIndex):
        return "levels", list(value.levels), list(value.codes), list(value.names)
    if isinstance(value, pd.Index):
        is_timed = isinstance(value, pd.DatetimeIndex | pd.TimedeltaIndex)
        return "index", _cells(value), value.name, value.freqstr if is_timed else None
    if isinstance(value, pd.Categorical):
        return "categorical", value.codes, value.categories, value.ordered
    if isinstance(value, pd.arrays.DatetimeArray) and value.tz is not None:
        return "times", value.tz_convert(None).to_numpy(), zone_of(value.tz)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "array", value.tolist(), str(value.dtype)
    if value is pd.NA or value is pd.NaT:
        return ("NA" if value is pd.NA else "NaT",)
    if isinstance(value, pd.Timestamp):
        return "timestamp", value.to_datetime64(), zone_of(value.tz, value)
    if isinstance(value, pd.Timedelta):
        return "timedelta", value.to_timedelta64()
    if isinstance(value, pd.Period):
        return "period", value.ordinal, value.freqstr
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    raise Unsavable(f"a {type(value).__name__} cannot be saved")


def _cells(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _frame(index: pd.Index, columns: pd.Index, cells: list[Any]) -> pd.DataFrame:
    # With each dtype stated, or pandas would infer another for a column of objects.
    frame = pd.DataFrame({i: pd.Series(c, dtype=c.dtype) for i, c in enumerate(cells)})
    return frame.reindex(range(len(index))).set_axis(index).set_axis(columns, axis=1)


def _index(cells: Any, name: Any, frequency: str | None) -> pd.Index:
    index = pd.Index(cells, dtype=cells.dtype, name=name, tupleize_cols=False)
    try:
        return index if frequency is None else type(index)(index, freq=frequency)
    except ValueError:  # a calendar of the user's own has no name
        return index


def _in_zone(utc: Any, zone: Any) -> Any:
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(getattr(zone, "key", zone))


BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": lambda cells, index, name: pd.Series(cells, index, cells.dtype, name),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "levels": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": _index,
    "categorical": pd.Categorical.from_codes,
    "times": lambda utc, zone: _in_zone(pd.array(utc), zone),
    "array": pd.array,
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "timestamp": lambda utc, zone: _in_zone(pd.Timestamp(utc), zone),
    "timedelta": pd.Timedelta,
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "interval": pd.Interval,
}
