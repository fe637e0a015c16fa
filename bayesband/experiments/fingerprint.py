"""Digests that tell whether two problems or policies are the same, in any process."""

from __future__ import annotations

import dis
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.backend.program import Plans
from bayesband.backend.saved.attributes import is_code, members
from bayesband.backend.saved.file import Contents
from bayesband.backend.saved.savable import AttributesOf, Savable, StateOf, arguments_of, is_ours
from bayesband.backend.saved.values import Encoder, Unsavable
from bayesband.backend.streams import Stream

_DEEPEST = 30
# What a function holds besides these may be a log or a counter, and so is no setting.
_SETTINGS = (int, float, str, tuple, np.generic, np.ndarray, Tensor, FunctionType, Savable)


def fingerprint(value: object) -> str:
    """It ignores random streams, which a simulation replaces, and a function's globals."""
    describer = _Describer()
    return Contents(describer.encode(value), describer.arrays).digest()


def users_objects(value: object) -> list[object]:
    """The objects within `value` whose classes are not this package's."""
    describer = _Describer()
    describer.encode(value)
    return [it for _, it in describer.seen.values() if not is_ours(type(it)) and not is_code(it)]


class _Describer(Encoder):
    """Unlike a saved file, a description need not be enough to build the object again."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, tuple[int, object]] = {}
        self._depth = 0

    def encode(self, value: Any) -> Any:
        if isinstance(value, StateOf | AttributesOf):
            value = value[0]
        if isinstance(value, Stream | Plans):
            return None
        if isinstance(value, list | dict) and self._depth > _DEEPEST:  # it may hold itself
            return len(value)
        self._depth += 1
        try:
            return super().encode(value)
        except Unsavable:
            if id(value) in self.seen or self._depth > _DEEPEST:
                return {"again": self.seen.get(id(value), (-1,))[0]}
            self.seen[id(value)] = len(self.seen), value
            return [type(value).__name__, self.encode(_inside(value))]
        finally:
            self._depth -= 1


def _inside(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, _closed_over(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if is_code(value):
        return getattr(value, "__name__", None)
    if is_ours(kind) and isinstance(value, Savable):
        with suppress(TypeError):
            return arguments_of(value), value._saved_state()
    try:
        held = members(value)
    except Unsavable:
        return None
    # torch numbers a module's hooks in the order in which the process made them.
    kept = (n for n in held if not isinstance(getattr(kind, n, None), cached_property))
    return {name: held[name] for name in kept if not name.endswith("_hooks")}


def _closed_over(function: FunctionType) -> list[Any]:
    code, values = function.__code__, []
    changed = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            if name not in changed and isinstance(cell.cell_contents, _SETTINGS):
                values.append(cell.cell_contents)
    return values
