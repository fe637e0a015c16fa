"""Holds back Ctrl-C, and the other signals that may raise, while state is half changed.

Python runs signal handlers only in the main thread, so in any other all of this does nothing.
"""

from __future__ import annotations

import _signal  # `signal` wraps it in enums, which take seven times as long as the system calls
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType
from typing import Any

_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]

_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
_waiting: dict[int, float] | None = None
"""When each held signal first came; `None` while signals are not held."""
_patience = math.inf
"""How long a signal must have waited before its repetition goes through."""


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def can_be_interrupted() -> bool:
    return _in_main_thread() and (_waiting is None or _patience < math.inf)


def _receive(number: int, frame: FrameType | None) -> None:
    global _patience
    now, patience = monotonic(), _patience
    if _waiting is not None:
        if now - _waiting.setdefault(number, now) < patience:
            return
        del _waiting[number]
    _patience = math.inf  # what undoes the change must not be interrupted in its turn
    _handlers[number](number, frame)
    _patience = patience


def _let_through(patience: float) -> None:
    global _patience
    _patience = patience
    if patience == 0:
        for number in list(_waiting or ()):
            _receive(number, None)


class Uninterrupted:
    """A context in which signals wait, to be handled as it ends. It may be nested."""

    _replaced: list[int] | None = None
    _outer_patience: float | None = None

    def __enter__(self) -> None:
        global _waiting, _patience
        if not _in_main_thread():
            return
        if _waiting is not None:
            self._outer_patience, _patience = _patience, math.inf
            return
        self._replaced = []
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                if handler is not _receive:
                    _handlers[number] = handler
                    _signal.signal(number, _receive)
                self._replaced.append(number)
        # Until this line, and from the first of the exit, `_receive` passes every signal on.
        _waiting, _patience = {}, math.inf

    def __exit__(self, *error: Any) -> None:
        global _waiting
        if self._outer_patience is not None:
            _let_through(self._outer_patience)
        if self._replaced is None:
            return
        waiting, _waiting = _waiting, None
        for number in self._replaced:
            if _signal.getsignal(number) is _receive:
                _signal.signal(number, _handlers[number])
        for number in waiting or ():
            _handlers[number](number, None)


@contextmanager
def interruptible(patience: float = 0.0) -> Iterator[None]:
    """Within `Uninterrupted`: long work that has changed nothing yet, or whose changes are undone.

    With a `patience`, a signal goes through only when it is repeated that many seconds later.
    """
    global _patience
    if _waiting is None or not _in_main_thread():
        yield
        return
    before = _patience
    try:
        _let_through(patience)
        yield
    finally:
        _patience = before


def _release_in_child() -> None:
    global _waiting
    _waiting = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
