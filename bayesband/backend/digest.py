"""Names compiled code by all that Numba freezes into it.

Numba's disk cache watches only the file of the outermost function, so it would miss a change to a
callee or to a constant.
"""

from __future__ import annotations

import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, EnumMeta
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np

# Numba brings its own versions of these packages' functions, and stamps its cache with its release.
BUILT_INTO_NUMBA = {"builtins", "cmath", "math", "numba", "numpy", "operator", "random"}
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

Names = tuple[str, ...]


def fingerprint(function: Any) -> str:
    """A digest of a routine with its callees and constants, as they are now."""
    return _fixed_digest(function) if is_ours(function) else _digest(function)


def variables_of(function: Any) -> dict[str, Any]:
    """The globals that `function` may read, and the variables that it has captured."""
    code, scope = function.__code__, function.__globals__
    captured = (cell.cell_contents for cell in function.__closure__ or ())
    used = {name: scope[name] for name in names_in(code) if name in scope}
    return used | dict(zip(code.co_freevars, captured, strict=True))


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that `code` reads, with those of its inner functions."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _digest(function: Any) -> str:
    return hashlib.sha256(repr(_Describer().function(function)).encode()).hexdigest()[:16]


_fixed_digest = cache(_digest)


class _Describer:
    """Turns values into plain data whose `repr` is the same in every process."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, Names], tuple[int, object]] = {}
        """The number of each object, and the object itself, so that its id is not reused."""

    def function(self, function: Any) -> list[Any]:
        frozen = (
            function.__code__,
            function.__defaults__,
            tuple((function.__kwdefaults__ or {}).items()),
            tuple(variables_of(function).items()),
        )
        names = tuple(dict.fromkeys(names_in(function.__code__)))
        # Cached code imports the module that it came from, so moving a routine is a change too.
        return [function.__module__, sorted(vars(function)), self.value(frozen, names)]

    def value(self, value: Any, names: Names) -> Any:
        """`names` are the attributes that may be read of `value`."""
        if isinstance(value, np.ndarray | np.generic):
            return repr(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_fields", None), [self.value(it, names) for it in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_varnames
            return value.co_code, value.co_names, signature, self.value(value.co_consts, names)
        if (key := (id(value), names)) in self._seen:
            return "again", self._seen[key][0]
        self._seen[key] = len(self._seen), value
        if inspect.isfunction(value) and not is_library_function(value):
            return _fixed_digest(value) if is_ours(cast(Any, value)) else self.function(value)
        label = value.__name__ if isinstance(value, ModuleType) else repr(value)
        return re.sub(r" at 0x\w+", "", label), [*self._parts(value, names)]

    def _parts(self, value: Any, names: Names) -> Iterator[Any]:
        """What compiled code can reach through an object."""
        if isinstance(value, EnumMeta):
            yield self.value(tuple(value.__members__.items()), names)
        elif isinstance(value, Enum):
            yield self.value(value.value, names)
        elif isinstance(value, ModuleType):
            for name in () if value.__name__.partition(".")[0] in BUILT_INTO_NUMBA else names:
                with suppress(AttributeError, ImportError):
                    yield name, self.value(getattr(value, name), names)
        elif isinstance(value, FunctionType):
            yield value.__module__
        elif isinstance(wrapped := getattr(value, "__wrapped__", None), FunctionType):
            # One of Numba's decorators.
            yield self.function(wrapped)
            yield self.value(tuple(getattr(value, "targetoptions", {}).items()), names)
        else:
            for name in (*names, "_fields"):
                yield self.value(inspect.getattr_static(value, name, None), names)


def is_library_function(function: FunctionType) -> bool:
    """Numba does not compile such a function's code, which could lead through a whole library."""
    if hasattr(function, "is_routine"):
        return False
    return is_ours(cast(Any, function)) or function.__code__.co_filename.startswith(_LIBRARIES)


def is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith("bayesband.")  # it is no text in some C classes
