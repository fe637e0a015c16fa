"""Turns a file into text or a DataFrame, by its extension and within limits on its size."""

from __future__ import annotations

import csv
import gzip
import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice, product
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import pandas as pd

from bayesband.readers.cells import UNCOMPUTED

File = str | os.PathLike[str]

MOST_CHARACTERS = 1 << 30
MOST_CELLS = 1 << 28
MOST_WORKBOOK_BYTES = 1 << 28
_MOST_SHEET_ROWS, _MOST_SHEET_CELLS = 1 << 20, 1 << 25
_TOO_LARGE = f"it is above the limit of {_MOST_SHEET_ROWS:,} rows or {_MOST_SHEET_CELLS:,} cells"
_NOT_READ = {
    **{".graph": "METIS", ".metis": "METIS", ".dl": "UCINET DL", ".lgl": "LGL", ".gdf": "GDF"},
    **{".dot": "Graphviz", ".gv": "Graphviz", ".g6": "graph6", ".adjlist": "adjacency list"},
    **{".json": "JSON", ".jsonl": "JSON", ".arff": "ARFF", ".mat": "MATLAB", ".h5": "HDF5"},
    **{".xls": "Excel 97", ".ods": "OpenDocument", ".npy": "NumPy", ".npz": "NumPy"},
    **{".zip": "zip", ".tar": "tar", ".tgz": "tar", ".bz2": "bzip2", ".xz": "xz"},
}


def extension(path: File) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading(path: File, form: str) -> Iterator[None]:
    """A damaged file can make a library raise any kind of error. Its warnings are about styles."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = str(error).partition("\n")[0][:300] or "it is damaged"
        cause = f"{cause} is unexpected" if isinstance(error, KeyError) else cause
        raise ValueError(f"{path} cannot be read as {form}: {cause}") from None


def read_file(path: File, sheet: str | None = None) -> str | pd.DataFrame:
    """Parquet as a DataFrame, a workbook's sheet as tab-separated text, or else UTF-8 text."""
    suffix, opener = extension(path), gzip.open if str(path).lower().endswith(".gz") else open
    if suffix in _NOT_READ:
        raise ValueError(
            f"{path}: the {_NOT_READ[suffix]} format is not read; unpack it or save it as CSV "
            "(if it is a plain table already, rename it to .txt)"
        )
    if sheet is not None and suffix not in (".xlsx", ".xlsm"):
        raise ValueError(f"{path} is no xlsx file, so it has no sheet {sheet!r}")
    file: Any
    with opener(os.path.expanduser(path), "rb") as file:
        if suffix in (".xlsx", ".xlsm"):
            with reading(path, "an xlsx file"):
                return _read_workbook(file, sheet)
        if suffix in (".parquet", ".pq"):
            with reading(path, "Parquet"):
                return _read_parquet(file)
        return _read_text(file, path)


def _read_text(binary: Any, path: File) -> str:
    try:
        with io.TextIOWrapper(binary, "utf-8-sig") as file:
            blocks = list(islice(iter(lambda: file.read(1 << 20), ""), (MOST_CHARACTERS >> 20) + 1))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    if sum(map(len, blocks)) > MOST_CHARACTERS:
        raise ValueError(f"{path} is above the limit of {MOST_CHARACTERS:,} characters")
    if any("\0" in block for block in blocks):
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    return "".join(blocks)


def _read_parquet(file: Any) -> pd.DataFrame:
    try:
        from pyarrow.parquet import read_metadata
    except ImportError:
        raise ValueError("it needs pyarrow; pip install 'bayesband[parquet]'") from None
    if (size := read_metadata(file)).num_rows * size.num_columns > MOST_CELLS:
        raise ValueError(f"its {size.num_rows:,} rows are above the limit of {MOST_CELLS:,} cells")
    frame = pd.read_parquet(file)
    return frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame


def _read_workbook(file: Any, wanted: str | None) -> str:
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MOST_WORKBOOK_BYTES:,} bytes")
        books = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        is_stale = b'fullCalcOnLoad="1"' in b"".join(map(archive.read, books))
    with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        if wanted is not None and wanted not in book.sheetnames:
            raise ValueError(f"it has no sheet {wanted!r}, only {', '.join(book.sheetnames)}")
        sheets = book.worksheets if wanted is None else [book[wanted]]
        texts = {sheet.title: text for sheet in sheets if (text := _sheet_text(sheet, is_stale))}
    # A sheet of one column beside a table holds notes.
    texts = {name: text for name, text in texts.items() if "\t" in text} or texts
    if len(texts) != 1:
        names = ", ".join(texts) or "none"
        raise ValueError(f"keep or give --sheet one of the sheets with data, which are: {names}")
    return texts.popitem()[1]


def _sheet_text(sheet: Any, is_stale: bool) -> str:
    """One line to a row. Each cell of a merged range has its value, unless that is a title."""
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    # The size that a sheet states counts cells that are only formatted, or may be wrong.
    sheet.reset_dimensions()
    cells: dict[tuple[int, int], Any] = {}
    size = 0
    for line, row in enumerate(sheet.values, 1):
        if line > _MOST_SHEET_ROWS or (size := size + len(row)) > _MOST_SHEET_CELLS:
            raise ValueError(_TOO_LARGE)
        cells |= {(line, c): value for c, value in enumerate(row, 1) if value is not None}
    merged, formulas = [], {}
    with sheet._get_source() as source:  # read-only sheets offer neither ranges nor formulas
        for _, node in iterparse(source):
            if node.tag.endswith("}mergeCell"):
                merged.append(range_boundaries(node.get("ref")))
            elif node.find("{*}f") is not None and node.get("r") and node.get("t") != "str":
                formulas[coordinate_to_tuple(node.get("r"))] = node.findtext("{*}v")
            elif node.tag.endswith("}row"):
                node.clear()
    # XlsxWriter stores a 0 for every formula, and asks for them to be computed on opening.
    all_zero = is_stale and set(formulas.values()) == {"0"}
    cells |= {at: UNCOMPUTED for at, value in formulas.items() if all_zero or not value}
    if not cells:
        return ""
    height, width = map(max, zip(*cells, strict=True))
    if height * width > _MOST_SHEET_CELLS:
        raise ValueError(_TOO_LARGE)
    for left, top, right, bottom in merged:
        if top < bottom or sum((top, c + 1) in cells for c in range(width)) > 1:
            spanned = range(top, min(bottom, height) + 1), range(left, min(right, width) + 1)
            cells |= dict.fromkeys(product(*spanned), cells.get((top, left), ""))
    writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    for line in range(1, height + 1):
        row = (str(cells.get((line, c + 1), "")) for c in range(width))
        writer.writerow(" ".join(cell.splitlines()) for cell in row)
        if text.tell() > MOST_WORKBOOK_BYTES:
            raise ValueError(f"its cells are above the limit of {MOST_WORKBOOK_BYTES:,} characters")
    return text.getvalue()
