"""Turns a file into text, within limits on its size."""

from __future__ import annotations

import csv
import gzip
import io
import os
import re
import warnings
import zipfile
import zlib
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

MOST_CHARACTERS = 1 << 30
MOST_WORKBOOK_BYTES = 1 << 28
_MOST_SHEET_ROWS = 1 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file, which may be gzipped."""
    opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(os.path.expanduser(path), "rt", encoding="utf-8-sig") as file:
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


def read_sheet_or_text(
    path: str | os.PathLike[str], sheet: str | None = None, advice: str = "give --sheet"
) -> str:
    """As `read_text`, but a workbook's sheet comes as tab-separated text, one line to a row."""
    if Path(path).suffix.lower() not in (".xlsx", ".xlsm"):
        if sheet is not None:
            raise ValueError(f"{path} is no xlsx file, so it has no sheet {sheet!r}")
        return read_text(path)
    # The warnings are about styles and extensions that we skip.
    with open(os.path.expanduser(path), "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            sheets = _sheet_texts(file, sheet)
        except Exception as error:  # a damaged workbook can make openpyxl raise any kind
            cause = str(error).partition("\n")[0] or "it is damaged"
            raise ValueError(f"{path} cannot be read as an xlsx file: {cause}") from None
    if len(sheets) != 1:
        names = ", ".join(sheets) or "none"
        raise ValueError(f"{path}: {advice} one of the sheets with data, which are: {names}")
    return sheets.popitem()[1]


def _sheet_texts(file: BinaryIO, wanted: str | None) -> dict[str, str]:
    """The wanted sheet, or else all that have data."""
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MOST_WORKBOOK_BYTES:,} bytes")
    texts = {}
    with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        if wanted is not None and wanted not in book.sheetnames:
            raise ValueError(f"it has no sheet {wanted!r}, only {', '.join(book.sheetnames)}")
        for sheet in book.worksheets if wanted is None else [book[wanted]]:
            # The size that a sheet states counts cells that are only formatted, or may be wrong.
            sheet.reset_dimensions()
            text = io.StringIO()
            writer = csv.writer(text, delimiter="\t", lineterminator="\n")
            for number, row in enumerate(sheet.values, 1):
                if number > _MOST_SHEET_ROWS:
                    raise ValueError(f"it has a row beyond the format's {_MOST_SHEET_ROWS:,}")
                writer.writerow(
                    [" ".join(c.splitlines()) if isinstance(c, str) else c for c in row]
                )
                if text.tell() > MOST_WORKBOOK_BYTES:
                    raise ValueError(f"its cells are above the limit of {MOST_WORKBOOK_BYTES:,}")
            if text.getvalue().strip():
                texts[sheet.title] = re.sub(r"(?m)(?<!\t)\t++$", "", text.getvalue())
    return texts
