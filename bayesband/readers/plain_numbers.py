"""A quick way through large tables that hold only well-formed numbers.

It gives what the careful way gives, or nothing: every doubt and every error is left to that one.
"""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Collection

import numpy as np

from bayesband.readers.layout import Layout

# As ids, 007, +7 and -0 are text, which a parser of numbers would lose.
_NOT_PLAIN = (
    re.compile(rb"0[0-9](?<![0-9.]..)(?<![eE][+-]..)"),
    re.compile(rb"\+(?<![eE].)"),
    re.compile(rb"-0(?![0-9.])"),
)
_ORDINARY_BYTES = bytes(range(ord(" "), ord("~") + 1)).replace(b'"', b"") + b"\t\n"
_LARGEST_ID = 10**18 - 1


def read_plain_numbers(
    body: bytes, layout: Layout, columns: Collection[int], ids: Collection[int]
) -> dict[int, np.ndarray]:
    """Each of `columns` as finite floats, or as ints if it is among `ids`; or else no column."""
    if not columns or body.translate(None, _ORDINARY_BYTES):
        return {}
    if ids and any(pattern.search(body) for pattern in _NOT_PLAIN):
        return {}
    kinds = dict.fromkeys(columns, "f8") | dict.fromkeys(ids, "i8")
    row = [(str(column), kinds.get(column, "S1")) for column in range(len(layout.sample))]
    separator = None if layout.separator == " " else layout.separator
    try:
        # Before NumPy 2.3, cutting the decimals off an integer was only warned about.
        with warnings.catch_warnings(action="error"):
            rows = np.loadtxt(io.BytesIO(body), row, None, separator, ndmin=1)
    except (ValueError, Warning):
        return {}
    numbers = {column: rows[str(column)] for column in columns}
    for column, values in numbers.items():
        largest = _LARGEST_ID if column in ids else np.finfo(np.float64).max
        if not -largest <= values.min() <= values.max() <= largest:
            return {}
    return numbers
