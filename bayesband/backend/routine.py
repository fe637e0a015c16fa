"""Routines: plain Python functions that compile for both CPU threads and CUDA.

A routine does one independent work item, `routine(run, *args)` or `routine(run, lane, *args)`.
It reads and writes the tensors it is given, allocates nothing, raises nothing, and may call other
routines by their global names.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Inside a routine these are Numba's views of tensors and its machine integers.
Array = Any
Bits = Any


def routine(function: Function) -> Function:
    """Mark a function as a routine. It stays callable as plain Python."""
    function.is_routine = True  # type: ignore[attr-defined]
    return function


def reordering_routine(function: Function) -> Function:
    """A routine whose sums may be reordered, which lets its dot products use vector units."""
    function.reorders_sums = True  # type: ignore[attr-defined]
    return routine(function)


def _globals_used(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def rebind(function: Any, name: str, **replacements: Any) -> Any:
    """A copy of `function` under a new name that sees other values for some of its globals."""
    copy = FunctionType(function.__code__, {**function.__globals__, **replacements}, name)
    copy.__qualname__ = name
    return copy


@cache
def translate(function: Any, jit: Callable[[Any, bool], Any]) -> Any:
    """Apply one target's `jit(function, reorders_sums)` to a routine and to all that it calls."""
    callees = {
        name: translate(value, jit)
        for name, value in _globals_used(function).items()
        if hasattr(value, "is_routine")
    }
    name = f"{function.__name__}_{fingerprint(function)}"
    return jit(rebind(function, name, **callees), hasattr(function, "reorders_sums"))


@cache
def fingerprint(function: Any) -> str:
    """A digest of a routine with its callees and constants.

    Numba's disk cache watches only the file of the outermost function, so it would miss a change
    to any of these.
    """
    code = function.__code__
    digest = hashlib.sha256(code.co_code)
    # Cached code imports the module that it came from, so moving a routine is a change too.
    origin = function.__module__, sorted(vars(function))
    digest.update(repr((code.co_consts, code.co_names, origin)).encode())
    for value in _globals_used(function).values():
        if hasattr(value, "is_routine"):
            digest.update(fingerprint(value).encode())
        elif isinstance(value, int | float | tuple | np.generic | np.ndarray):
            array = np.asarray(value)
            digest.update(repr((array.dtype.str, array.shape, array.tolist())).encode())
    return digest.hexdigest()[:16]


def entry_name(function: Any, layout: object) -> str:
    """A name, and so a cache file, of its own for one routine with one layout of arguments."""
    digest = hashlib.sha256(f"{fingerprint(function)}{layout}".encode()).hexdigest()[:16]
    return f"{function.__name__}_{digest}"


def cached_where_possible(compile_with: Callable[[bool], Any]) -> Any:
    """Call `compile_with(cache)`, without the disk cache if Numba finds nowhere to write."""
    try:
        return compile_with(True)
    except RuntimeError as error:
        if "cannot cache" not in str(error):
            raise
        return compile_with(False)


@routine
def row_of(table: Array, run: int) -> int:
    """The row for `run` in a table that has either one row per run or one row for all."""
    return run if table.shape[0] > 1 else 0
