"""A clock that stands still while its thread compiles, loads compiled code, or waits to."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class _Pauses(threading.local):
    def __init__(self) -> None:
        self.seconds = 0.0
        self.readings: list[float] = []
        """What the clock showed as each open pause began."""


_pauses = _Pauses()


def work_clock() -> float:
    """Seconds, of which only differences within one thread have a meaning."""
    return perf_counter() - _pauses.seconds


def pause() -> None:
    _pauses.readings.append(work_clock())


def resume() -> None:
    """Set the clock back to the matching `pause`."""
    if _pauses.readings:  # Numba's listener may be registered in the midst of a compilation
        _pauses.seconds = perf_counter() - _pauses.readings.pop()


@contextmanager
def compiling() -> Iterator[None]:
    pause()
    try:
        yield
    finally:
        resume()
