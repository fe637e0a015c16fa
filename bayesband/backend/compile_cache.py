"""Compiles through Numba's disk cache, which may be damaged, full or out of reach.

Numba trusts its files, and damaged machine code would crash the process or give wrong results. So
a function's files are used only while they match the checksum that was written beside them.
"""

from __future__ import annotations

import hashlib
import linecache
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from bayesband.backend import clock
from bayesband.backend.routine import GENERATED


class _PausesClock(event.Listener):
    """For Numba functions of the user's own, which compile when a step first calls them."""

    def on_start(self, _: object) -> None:
        clock.pause()

    def on_end(self, _: object) -> None:
        clock.resume()


event.register("numba:compiler_lock", _PausesClock())


@clock.compiling()
def compile_cached(function: Any, decorator: Callable[..., Callable[[Any], Any]]) -> Any:
    """`decorator(cache=...)(function)`, which must compile at once and not at the first call."""
    files = None
    # Reading a file can fail in any way. A fault of the function itself is raised again below.
    with suppress(Exception):
        files = _Files(function)
        if not files.are_intact():
            files.remove()
        compiled = decorator(cache=True)(function)
        with suppress(OSError):
            files.write_checksum()
        return compiled
    if files is not None:
        with suppress(OSError):
            files.remove()
    try:
        return decorator(cache=False)(function)
    except Exception as error:
        if explained := _explain(str(error)):
            raise ValueError(explained) from error
        raise


def _explain(report: str) -> str | None:
    """Numba's report, cut to the cause and the innermost line of the user's, if it names one."""
    package = Path(__file__).parents[1]
    for file, line in re.findall(r'File "(.+?)", line (\d+)', report):
        if file != GENERATED and package not in Path(file).resolve().parents:
            causes = (it for it in report.splitlines() if it and not it.startswith("Failed in"))
            source = linecache.getline(file, int(line)).strip()
            return (
                f'File "{file}", line {line} cannot be compiled:\n    {source}\n{next(causes)}\n'
                "Compiled code may use numbers, tuples, loops, `math`, `bb.scalar` and other "
                "such functions."
            )
    if GENERATED in report:
        return (
            "a compiled function must give one number, and a family's `parameters` a tuple of the "
            "numbers that its other functions take"
        )
    return None


class _Files:
    """One function's index and data files. Raises where Numba finds no folder to write to."""

    def __init__(self, function: Any) -> None:
        self._folder = Path(numba.njit(cache=True)(function).stats.cache_path)
        self._stem = f"{Path(function.__code__.co_filename).stem}.{function.__qualname__}"
        self._checksum_file = self._folder / f"{self._stem}.sha256"

    def are_intact(self) -> bool:
        try:
            return self._checksum_file.read_bytes() == self._checksum()
        except OSError:
            return False

    def write_checksum(self) -> None:
        if not self.are_intact():
            self._checksum_file.write_bytes(self._checksum())

    def remove(self) -> None:
        for path in (*self._paths(), self._checksum_file):
            path.unlink(missing_ok=True)

    def _paths(self) -> list[Path]:
        start, ends = f"{self._stem}-", (".nbi", ".nbc")
        names = (n for n in os.listdir(self._folder) if n.startswith(start) and n.endswith(ends))
        return [self._folder / name for name in sorted(names)]

    def _checksum(self) -> bytes:
        contents = b"".join(path.read_bytes() for path in self._paths())
        return hashlib.sha256(contents).hexdigest().encode()
