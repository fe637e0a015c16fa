"""Sentinels: numbers such as -999 that instruments and people write for a missing value."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

_NINES = [999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999]
NEGATIVE = [-code for code in (99, 99.9, 99.99, *_NINES, 999.25, 32767, 32768)]
POSITIVE = [*_NINES, 32767, 65535]
_LEAST = 99


def find_sentinels(
    values: np.ndarray, codes: Collection[float] = (*NEGATIVE, *POSITIVE), times: float = 2.5
) -> np.ndarray:
    """Which of `values` [N, ...] are codes that lie far outside the rest of their column.

    Each code can be a true value too, as a pressure of 999 hPa is. It counts only if it is `times`
    as far from 0 as any other value on that side. A column of only codes goes by the whole table.
    """
    is_code = np.abs(values) >= _LEAST
    # Loggers that work in single precision write -999.9 as -999.900024.
    is_code[is_code] = np.isin(values[is_code].round(2), list(codes))
    if not is_code.any():
        return is_code
    rest = np.where(is_code, np.nan, values)
    low, high = (_of_columns(rest, end) for end in (np.fmin, np.fmax))
    is_far = (values < times * low.clip(max=0)) | (values > times * high.clip(min=0))
    # Two digits are within the reach of any column that has thousands.
    is_far &= (np.abs(values) > 100) | (low - values > (high - low) / 2)
    return is_code & is_far


def _of_columns(values: np.ndarray, end: Any) -> np.ndarray:
    ends = end.reduce(values, axis=0)
    return np.where(np.isnan(ends), end.reduce(ends, axis=None), ends)
