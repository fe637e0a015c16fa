"""Copies and pickles that are whole, and that share no memory with their original.

On its way through a process pool or queue, torch moves a tensor into shared memory. That would
leave compiled plans pointing at freed memory, and let a worker write to the sender's state. So a
pickler never sees our tensors, only their bytes.
"""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.reduction import ForkingPickler
from types import MethodType
from typing import Any, ClassVar, Self, TypeVar, cast
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.digest import is_ours
from bayesband.backend.locks import Guard

Value = TypeVar("Value")

_unpickled: WeakKeyDictionary[Guard, ref[Any]] = WeakKeyDictionary()


class ByValue:
    """An object that may be copied, pickled or sent while other threads use it."""

    _changes: ClassVar[bool] = False
    """Whether it changes in place, so that even `copy.copy` must share nothing."""
    _under_same_lock: ClassVar[tuple[str, ...]] = ()
    """The parts that change in step with it, and so are pickled at the same moment."""

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        ForkingPickler.register(cls, lambda part: part._reduced(is_sent=True))

    def _guard_of_state(self) -> Guard | None:
        return None

    def __copy__(self) -> Self:
        return copy.deepcopy(self) if self._changes else shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy made in a caller's inference mode could not be updated outside it.
        with self._locked(), torch.inference_mode(False):
            return copy._reconstruct(self, memo, *object.__reduce_ex__(self, 4))  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._reduced(is_sent=False)

    def _locked(self) -> AbstractContextManager[object]:
        return nullcontext() if (guard := self._guard_of_state()) is None else guard.lock

    def _reduced(self, is_sent: bool) -> tuple[Any, ...]:
        with self._locked():
            build, arguments, *rest = cast(tuple[Any, ...], object.__reduce_ex__(self, 4))
            if rest and isinstance(rest[0], dict):
                rest[0] = {name: self._sealed(name, it, is_sent) for name, it in rest[0].items()}
        # It may reach a pickler twice, on its own and within a policy. Its guard is pickled once.
        guard = self._guard_of_state()
        if any(value is guard for value in vars(self).values() if value is not None):
            return _build_once, (guard, build, arguments), *rest
        return build, arguments, *rest

    def _sealed(self, name: str, value: Any, is_sent: bool) -> Any:
        if name in self._under_same_lock:
            return Reduced(value._reduced(is_sent))
        if isinstance(value[0] if isinstance(value, tuple) and value else value, Tensor):
            return Reduced((_loads, (pickle.dumps(value),)))
        if not is_sent or isinstance(value, ByValue | Guard | np.ndarray):
            return value
        # A user's object is left to the pickler where it can be, which keeps references to it.
        pickler = _NotingTensors(buffer := io.BytesIO())
        with suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            pickler.dump(value)
            if pickler.met_tensor or (self._changes and not self._under_same_lock):
                return Reduced((_loads, (buffer.getvalue(),)))
        return value


class Reduced:
    """Stands in for the object that `recipe`, a result of `__reduce__`, describes."""

    def __init__(self, recipe: tuple[Any, ...]) -> None:
        build, arguments, *rest = recipe
        self._recipe = _call, (build, *arguments), *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class _NotingTensors(pickle.Pickler):
    met_tensor = False

    def reducer_override(self, value: Any) -> Any:
        self.met_tensor |= isinstance(value, Tensor)
        return NotImplemented


def _call(build: Callable[..., Value], *arguments: Any) -> Value:
    return build(*arguments)


def _loads(data: bytes) -> Any:
    with torch.inference_mode(False):
        return pickle.loads(data)


def _build_once(guard: Guard, build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if guard not in _unpickled:
        _unpickled[guard] = ref(built := build(*arguments))
        return built
    return _unpickled[guard]()


def shallow_copy(part: Value) -> Value:
    """It shares every attribute with `part`, apart from locks and plans."""
    twin = object.__new__(type(part))
    vars(twin).update(
        {k: copy.copy(v) if isinstance(v, Guard) else v for k, v in vars(part).items()}
    )
    return twin


def with_own_objects(value: Value, memo: dict[int, Any] | None = None) -> Value:
    """`value`, or a copy in which nothing that a user wrote can change the original.

    Functions and built-in parts are shared, and so is whatever cannot be copied, such as a lock.
    """
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if is_ours(type(value)):
        is_fixed_part = isinstance(value, ByValue) and not value._changes
        own = own_attributes(value, memo) if is_fixed_part else {}
        if not own:
            return value
        twin = memo[id(value)] = shallow_copy(value)
    elif isinstance(value, MethodType):
        return cast(Value, MethodType(value.__func__, with_own_objects(value.__self__, memo)))
    elif isinstance(value, ByValue) and not value._changes:
        twin = memo[id(value)] = shallow_copy(value)
        own = own_attributes(value, memo)
    else:
        with suppress(TypeError, RuntimeError, copy.Error), torch.inference_mode(False):
            # A failed attempt would leave half-made copies in the memo.
            twin = copy.deepcopy(value, attempt := dict(memo))
            memo.update(attempt)
            return twin
        try:
            twin = memo[id(value)] = copy.copy(value)
            own = own_attributes(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            return value
    vars(twin).update(own)
    return twin


def own_attributes(part: object, memo: dict[int, Any], shared: Any = ()) -> dict[str, Any]:
    """Those that `with_own_objects` replaces, apart from the names in `shared`."""
    is_users = not is_ours(type(part))
    pairs = (
        (name, value, with_own_objects(value, memo))
        for name, value in vars(part).items()
        if name not in shared and (is_users or callable(value) or isinstance(value, ByValue))
    )
    return {name: own for name, value, own in pairs if own is not value}
