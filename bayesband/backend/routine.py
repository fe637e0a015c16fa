"""Routines: plain Python functions that compile for both CPU threads and CUDA.

A routine does one independent work item, `routine(run, *args)` or `routine(run, lane, *args)`.
It reads and writes the tensors it is given, allocates nothing, raises nothing, and may call other
routines, and a user's plain functions, by their global names or through their modules.
"""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.digest import (
    BUILT_INTO_NUMBA,
    fingerprint,
    is_library_function,
    names_in,
    variables_of,
)

Function = TypeVar("Function", bound=Callable[..., Any])

# Inside a routine these are Numba's views of tensors and its machine integers.
Array = Any
Bits = Any

GENERATED = "<bayesband>"
"""The file name of generated routines."""

_translated: dict[tuple[str, object], Any] = {}


def routine(function: Function) -> Function:
    """Mark a function as a routine. It stays callable as plain Python."""
    function.is_routine = True  # type: ignore[attr-defined]
    return function


def reordering_routine(function: Function) -> Function:
    """A routine whose sums may be reordered, which lets its dot products use vector units."""
    function.reorders_sums = True  # type: ignore[attr-defined]
    return routine(function)


def rebind(function: Any, name: str, /, **replacements: Any) -> Any:
    """A copy of `function` under a new name that sees other values for some of its variables."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(replacements[n]) if n in replacements else it for n, it in cells)
    scope = {**function.__globals__, **replacements}
    copy = FunctionType(code, scope, name, function.__defaults__, closure)
    copy.__qualname__, copy.__kwdefaults__ = name, function.__kwdefaults__
    return copy


def translate(function: Any, jit: Callable[..., Any], callers: tuple[Any, ...] = ()) -> Any:
    """Apply a target's `jit(function, reorders_sums, checks_bounds)` to it and its callees."""
    if function in callers:
        raise ValueError(
            f"{function.__name__} calls itself, which compiled code cannot; use a loop"
        )
    name = f"{function.__name__}_{fingerprint(function)}"
    if (name, jit) not in _translated:
        names, variables = names_in(function.__code__), variables_of(function).items()
        inner = partial(translate, jit=jit, callers=(*callers, function))
        callees = {variable: _compilable(value, names, inner) for variable, value in variables}
        checks_bounds = getattr(function, "checks_bounds", not hasattr(function, "is_routine"))
        copy = rebind(function, name, **callees)
        _translated[name, jit] = jit(copy, hasattr(function, "reorders_sums"), checks_bounds)
    return _translated[name, jit]


def _compilable(value: Any, names: list[str], inner: Callable[[Any], Any]) -> Any:
    """A translated function, or a module whose functions among `names` are translated."""
    if isinstance(value, FunctionType) and not is_library_function(value):
        return inner(value)
    wrapped = getattr(value, "__wrapped__", None) if _is_numbas(value) else None
    if isinstance(wrapped, FunctionType) and not is_library_function(wrapped):
        return _not_yet_compiled(value) if hasattr(value, "locals") else inner(wrapped)
    is_module, generators = isinstance(value, ModuleType), random.Random | np.random.RandomState
    if (
        isinstance(getattr(value, "__self__", None), generators)
        or value is random
        or value is np.random
        or (value is np and "random" in names)
    ):
        raise ValueError(
            "no seed decides `random` or `np.random` in compiled code; take `uniform` or `normal` "
            "in an Index, and draw as in bb.scalar.gamma(rng, shape) in a Conjugate"
        )
    if not is_module or value.__name__.partition(".")[0] in BUILT_INTO_NUMBA:
        return value
    module = ModuleType(value.__name__)
    for name in names:
        if hasattr(value, name):
            others = [other for other in names if other != name]
            setattr(module, name, _compilable(getattr(value, name), others, inner))
    return module


def _is_numbas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "numba"


def _not_yet_compiled(jitted: Any) -> Any:
    """A copy of a user's `numba.jit` function, whose code has the constants that it first saw."""
    function = jitted.py_func
    names, variables = names_in(function.__code__), variables_of(function)
    own = {name for name, value in variables.items() if value is jitted}
    callees = {n: _compilable(variables[n], names, lambda it: it) for n in variables.keys() - own}
    copy = rebind(function, function.__name__, **callees)
    twin = type(jitted)(copy, jitted.locals, jitted.targetoptions)
    copy.__globals__.update(dict.fromkeys(own, twin))
    if not jitted._can_compile:  # it was given signatures
        for signature in jitted.nopython_signatures:
            twin.compile(signature)
        twin.disable_compile()
    return twin


def entry_name(function: Any, layout: object, has_lanes: bool) -> str:
    """A name, and so a cache file, of its own for one routine with one layout of arguments."""
    return _entry_name(function.__name__, fingerprint(function), layout, has_lanes)


@cache
def _entry_name(name: str, *key: object) -> str:
    return f"{name.strip('<>')}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


@routine
def row_of(table: Array, run: int) -> int:
    """The row for `run` in a table that has either one row per run or one row for all."""
    return run if table.shape[0] > 1 else 0


@dataclass(frozen=True)
class Launch:
    routine: Callable[..., None]
    arguments: tuple[Any, ...]
    """Tensors, ints, floats and tuples of these."""
    lanes: int | None
    coarse: bool = False
    """Whether each lane is long work, so that even two of them are worth two threads."""
    items_per_lane: int = 1
    closes_loop: tuple[int, Tensor] | None = None
    """How many launches the loop that ends here has, and which runs go through it again."""

    @property
    def width(self) -> int:
        """Work items per run."""
        return 1 if self.lanes is None else self.lanes

    @property
    def layout(self) -> tuple[Any, ...]:
        """What the compiled code depends on: each argument's type and number of axes."""
        return tuple(map(_kind, self.arguments))


class TensorKind(NamedTuple):
    dtype: torch.dtype
    axes: int


def _kind(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    if isinstance(argument, Tensor):
        return TensorKind(argument.dtype, argument.dim())
    return type(argument)
