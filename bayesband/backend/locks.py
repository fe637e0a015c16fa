"""Locks that a fork waits for, so that a child gets whole objects and nothing that is held."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from time import monotonic
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch

# A thread that holds a lock may itself be waiting for the fork, so the wait must end.
_SECONDS_TO_WAIT, _LEAST_WAIT = 5.0, 0.1
_OMP_PAUSE_SOFT = 1

_guards: WeakValueDictionary[int, Guard] = WeakValueDictionary()
_held_by_forks: dict[int, list[Any]] = {}


class Guard:
    """A reentrant `lock`. A copy or a pickle has a new one.

    `keeps_state` says that what it guards would be wrong if its holder vanished midway.
    """

    def __init__(self, keeps_state: bool = True) -> None:
        self.lock: Any = threading.RLock()
        self._keeps_state = keeps_state
        _guards[id(self)] = self

    def clear(self) -> None:
        """Drop any working memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._keeps_state,)


def every_guard() -> list[Guard]:
    # Unlike iteration, this is safe while other threads make more.
    return [guard for reference in _guards.valuerefs() if (guard := reference()) is not None]


class _LeftMidway:
    """Stands in for a lock whose holder did not come along into a forked process."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "this process was forked while another thread was in a long call of this object, so "
            "its state may be half changed; fork between calls, or use the 'spawn' start method"
        )

    def __exit__(self, *error: object) -> None: ...

    def acquire(self, timeout: float = 0.0) -> bool:
        return False


def _before_fork() -> None:
    held = _held_by_forks[threading.get_ident()] = []
    deadline = monotonic() + _SECONDS_TO_WAIT
    for guard in every_guard():
        if guard.lock.acquire(timeout=max(deadline - monotonic(), _LEAST_WAIT)):
            held.append(guard.lock)
    # Last, since the holder of any other lock may be about to compile.
    if compiler := sys.modules.get("numba.core.compiler_lock"):
        compiler.global_compiler_lock.acquire()
        held.append(compiler.global_compiler_lock)
    # GNU OpenMP would wait in the child for threads that are not there. They restart on demand.
    if _end_openmp_threads:
        _end_openmp_threads(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    for lock in _held_by_forks.pop(threading.get_ident(), ()):
        lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for guard in every_guard():
        if guard.lock.acquire(timeout=0):
            guard.lock.release()
        else:
            guard.lock = _LeftMidway() if guard._keeps_state else threading.RLock()
            guard.clear()
    if not _end_openmp_threads:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    _end_openmp_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
