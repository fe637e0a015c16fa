"""What makes a part savable: its constructor's arguments, and the state that has changed since."""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from bayesband.backend.copying import ByValue
from bayesband.backend.digest import is_ours
from bayesband.backend.random import Stream
from bayesband.saving.layouts import attributes_by_key, optional_keys


class Unsavable(ValueError):
    """A value is no plain data."""


class StateOf(NamedTuple):
    """In a state: that of another part, which the constructor builds or is given."""

    part: Savable | Stream


class AttributesOf(NamedTuple):
    """In a state: the data in a user's plain object, to be put back by `with_attributes`."""

    owner: object


class Savable(ByValue):
    """A part that is loaded by calling its constructor and then copying its state in.

    Each argument is read from the attribute of its name, with or without a leading underscore.
    The keys of a built-in part's state are in `layouts.py`.
    """

    _per_run: tuple[str, ...] = ()
    """The tensors that change. Subclasses add to these."""
    _also_saved: ClassVar[tuple[str, ...]] = ()
    """In a user's subclass: other attributes that the constructor does not bring back."""
    _not_saved: ClassVar[tuple[str, ...]] = ()
    """Those of `_per_run` that another part saves."""

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        for field in ("_per_run", "_also_saved", "_not_saved"):
            declared = (vars(kind).get(field, ()) for kind in reversed(cls.__mro__))
            every = tuple(dict.fromkeys(name for own in declared for name in own))
            if set(every) != set(getattr(cls, field)):
                setattr(cls, field, every)

    def _saved_arguments(self) -> dict[str, Any]:
        """The arguments that are not kept as attributes, or not as they were given."""
        return {}

    @classmethod
    def _rebuild(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def _saved_state(self) -> dict[str, Any]:
        values = {key: vars(self)[name] for key, name in _state_attributes(self).items()}
        return {k: StateOf(v) if isinstance(v, Savable | Stream) else v for k, v in values.items()}

    def _restore(self, state: dict[str, Any]) -> None:
        """Take on a saved state. It comes from a file, and routines trust every shape."""
        lacking = optional_keys(type(self)) - state.keys()
        for key, name in _state_attributes(self).items():
            if key in lacking:
                continue
            own, saved = vars(self)[name], state[key]
            if isinstance(own, Savable):
                if saved is not None:  # an argument, which was loaded with its state
                    own._restore(saved)
            elif isinstance(own, Stream):
                own.counters.copy_(checked_like(own.counters, saved["counters"], "counters"))
            elif isinstance(own, Tensor) and name in self._per_run:
                own.copy_(checked_like(own, saved, key))
            else:
                saved = checked_like(own, saved, key)
                vars(self)[name] = saved.to(own.device) if isinstance(own, Tensor) else saved


def _state_attributes(part: Savable) -> dict[str, str]:
    """By their keys in a file. Those that a user's subclass declares go by their own names."""
    known = attributes_by_key(type(part))
    others = {*known.values(), *part._not_saved}
    declared = (name for name in (*part._per_run, *part._also_saved) if name not in others)
    every = known | {name.lstrip("_"): name for name in declared}
    return {key: name for key, name in every.items() if name in vars(part)}


def unsaved_attributes(part: Savable) -> dict[str, Any]:
    """What a user's subclass holds without having declared it."""
    saved = {*_state_attributes(part).values(), *part._not_saved}
    return {} if is_ours(type(part)) else {k: v for k, v in vars(part).items() if k not in saved}


def checked_like(own: Any, saved: Any, name: str) -> Any:
    """`saved`, if it can stand in for `own`."""

    def form(value: Any) -> str:
        if isinstance(value, Tensor | np.ndarray):
            return f"{value.dtype} of shape {tuple(value.shape)}"
        return type(value).__name__

    if own is not None and form(own) != form(saved):
        raise ValueError(f"{name} is {form(saved)}, but {form(own)} is needed")
    return saved


def arguments_of(part: object) -> dict[str, Any]:
    """What `_rebuild` takes to build `part` again."""
    arguments = part._saved_arguments() if isinstance(part, Savable) else {}
    kind: type = type(part)
    for name in _parameters(kind):
        if name in arguments:
            continue
        kept = [key for key in (name, f"_{name}") if key in vars(part)] or [name]
        if not hasattr(part, kept[0]):
            cause = f"it does not keep its argument {name!r}"
            raise TypeError(f"{kind.__name__} cannot be saved: {cause}")
        arguments[name] = getattr(part, kept[0])
    optional = optional_keys(kind)
    return {name: it for name, it in arguments.items() if it is not None or name not in optional}


@lru_cache(256)
def _parameters(kind: type) -> list[str]:
    every = inspect.signature(kind).parameters.values()
    return [p.name for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def shape_only(*shape: int) -> np.ndarray:
    """Zeros that take no room in a file, for an argument whose values are saved as state."""
    return np.broadcast_to(0.0, shape)


def root_of(variance: float | None) -> float | None:
    """The scale that was given. In floating point the root of a square is exact."""
    return float(np.sqrt(variance)) if variance else None
