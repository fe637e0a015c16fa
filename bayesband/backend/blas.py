"""Keeps SciPy's threads from fighting torch's."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any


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
