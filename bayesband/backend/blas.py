"""Keeps threads from fighting each other, and from changing how results are rounded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch


@cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (the controller finds only libraries that are loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas")


def single_threaded_scipy() -> AbstractContextManager[object]:
    """For loops that call SciPy and torch in turn.

    Each library's idle threads spin while the other works, making such a loop ten times slower.
    """
    return _controller().limit(limits=1)


@contextmanager
def single_threaded_torch() -> Iterator[None]:
    """For work whose result must not depend on the number of threads, as a worker has only one."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
