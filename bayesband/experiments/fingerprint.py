"""Digests that tell whether two problems or policies are the same, in any process.

A checkpoint trusts them, so in doubt two things count as different.
"""

from __future__ import annotations

import dis
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib import metadata
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.digest import is_ours
from bayesband.backend.locks import Guard
from bayesband.backend.random import Stream
from bayesband.parts.base import NAME_KEYS, Named
from bayesband.saving.attributes import is_code, members
from bayesband.saving.file import Contents
from bayesband.saving.savable import AttributesOf, Savable, StateOf, Unsavable, arguments_of
from bayesband.saving.values import Encoder

_DEEPEST = 100
# These differ in every process, and each of SciPy's distributions holds NumPy's.
_GLOBAL_GENERATORS = {
    id(torch.default_generator),
    *(id(cast(Any, module).random.__self__) for module in (random, np.random)),
}


def fingerprint(value: object) -> str:
    """It ignores random streams, which a simulation replaces, and the globals of libraries."""
    describer = _Describer()
    return Contents(describer.describe(value), describer.arrays).digest()


def users_objects(value: object) -> list[object]:
    """The functions and objects within `value` whose classes are not this package's."""
    describer = _Describer()
    describer.describe(value)
    return [it for it in describer.objects if not is_ours(type(it))]


def packages_in(value: object) -> dict[str, str]:
    """The versions of the installed packages whose classes, functions or modules `value` holds."""
    modules = (
        it.__name__
        if isinstance(it, ModuleType)
        else (it if isinstance(it, type | FunctionType) else type(it)).__module__
        for it in users_objects(value)
    )
    roots = {str(module).partition(".")[0] for module in modules if not _is_users(module)}
    roots -= {"bayesband", *sys.stdlib_module_names}
    names = sorted(name for root in roots for name in _distributions().get(root, ()))
    return {name: metadata.version(name) for name in names}


_distributions = cache(metadata.packages_distributions)


class _Describer(Encoder):
    """Unlike a saved file, a description need not be enough to build the object again."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: list[object] = []
        self._numbers: dict[int, int] = {}
        self._open: set[int] = set()

    def describe(self, value: object) -> list[Any]:
        """`value`, then each object that it leads to. `objects` grows meanwhile."""
        description = [self.encode(value)]
        for it in self.objects:
            kind = type(it)
            code = kind if _is_users(kind.__module__) else kind.__name__
            description.append(self.encode(code))
            with suppress(Exception):  # a proxy may refuse to be looked at, and still be of use
                description.append(self.encode(_inside(it)))
        return description

    def encode(self, value: Any) -> Any:
        if isinstance(value, StateOf | AttributesOf):
            value = value[0]
        if isinstance(value, Stream | Guard) or id(value) in _GLOBAL_GENERATORS:
            return None
        if id(value) in self._open or len(self._open) > _DEEPEST:  # a list may hold itself
            return {"within": len(self._open)}
        self._open.add(id(value))
        try:
            return super().encode(value)
        except Exception:  # it is no plain data, or a mapping whose items cannot be read
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.objects)
                self.objects.append(value)
            return {"object": self._numbers[id(value)]}
        finally:
            self._open.remove(id(value))


def _is_users(module: object) -> bool:
    """Whether a module's name is that of a script, a notebook or a project, and of no library."""
    package = str(module).partition(".")[0]
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    is_installed = "site-packages" in path or "dist-packages" in path
    return package == "__main__" or not (
        is_installed or package == "bayesband" or package in sys.stdlib_module_names
    )


def _inside(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, _reached_from(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, type):
        return value.__name__, _class_body(value) if _is_users(value.__module__) else None
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    # The second is a decorator's object, such as Numba's, whose other attributes are caches.
    if is_code(value) or "__wrapped__" in getattr(value, "__dict__", ()):
        names = "__name__", "__func__", "__self__", "__wrapped__"
        return [getattr(value, name, None) for name in names]
    if isinstance(value, Tensor) and (value.layout != torch.strided or value.element_size() < 4):
        return value.to_dense().double()
    if is_ours(type(value)) and isinstance(value, Savable):
        with suppress(TypeError):
            return arguments_of(value), _unnamed(value._saved_state())
    return _data_of(value)


def _unnamed(state: dict[Any, Any]) -> dict[Any, Any]:
    """Names decide no result, and a plain model's own state stands for its sums."""
    ignored = *NAME_KEYS, "outcome_sums"
    return {key: it for key, it in state.items() if str(key).lstrip("_") not in ignored}


def _data_of(value: Any) -> Any:
    with suppress(Unsavable):
        held, kind = members(value), type(value)
        held = _unnamed(held) if isinstance(value, Named) else held
        # torch numbers a module's hooks in the order in which the process made them.
        kept = (n for n in held if not isinstance(getattr(kind, str(n), None), cached_property))
        data = {name: held[name] for name in kept if not str(name).endswith("_hooks")}
        if data and not isinstance(value, np.ndarray):  # a masked array is more than its attributes
            return data
    try:  # What a pickle would hold: a generator's state, a deque's items.
        parts = value.__reduce_ex__(4)
        return parts[:3], [list(items or ()) for items in parts[3:5]]
    except Exception:  # a lock, a file or a connection
        return None


def _class_body(kind: type) -> Any:
    # Python adds special names of its own, some only once an instance has been copied.
    own = {k: v for k, v in vars(kind).items() if not k.startswith("__") or inspect.isfunction(v)}
    return kind.__bases__, own


def _reached_from(function: FunctionType) -> list[Any]:
    """What it has captured and, for a user's function, its attributes and the globals it reads."""
    values: list[Any] = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    scope = function.__globals__
    if not _is_users(scope.get("__name__")):
        return values
    steps = list(_instructions(function.__code__))
    read = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    values += [scope[name] for name in read if name in scope]
    attributes = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
    for value in values:  # it grows, to follow `project.settings.BETA`
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            found = [vars(value)[name] for name in attributes if name in vars(value)]
            values += [it for it in found if not (inspect.ismodule(it) and _holds(values, it))]
    return [*values, vars(function)]


def _holds(values: list[Any], wanted: object) -> bool:
    return any(value is wanted for value in values)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
