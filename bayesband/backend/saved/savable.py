"""What makes a part savable: its constructor's arguments, and the state that has changed since."""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor


class StateOf(NamedTuple):
    """In a state: that of another part, which the constructor builds or is given."""

    part: Savable


class AttributesOf(NamedTuple):
    """In a state: the data in a user's plain object, to be put back by `with_attributes`."""

    owner: object


class Savable:
    """A part that is loaded by calling its constructor and then copying its state in.

    Each argument is read from the attribute of its name, with or without a leading underscore.
    """

    _per_run: ClassVar[tuple[str, ...]] = ()
    """The tensors that change. Any other tensor is a constant, which copies may share."""
    _also_saved: ClassVar[tuple[str, ...]] = ()
    """Other attributes that the constructor does not bring back. Subclasses add to these."""

    def _saved_arguments(self) -> dict[str, Any]:
        """The arguments that are not kept as attributes, or not as they were given."""
        return {}

    @classmethod
    def _rebuild(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def _saved_state(self) -> dict[str, Any]:
        values = {name.lstrip("_"): vars(self)[name] for name in _state_names(self)}
        return {k: StateOf(v) if isinstance(v, Savable) else v for k, v in values.items()}

    def _restore(self, state: dict[str, Any]) -> None:
        """Take on a saved state. It comes from a file, and routines trust every shape."""
        for name in _state_names(self):
            own, saved = vars(self)[name], state[name.lstrip("_")]
            if isinstance(own, Savable):
                if saved is not None:  # an argument, which was loaded with its state
                    own._restore(saved)
            elif isinstance(own, Tensor) and name in self._per_run:
                own.copy_(checked_like(own, saved, name))
            else:
                saved = checked_like(own, saved, name)
                vars(self)[name] = saved.to(own.device) if isinstance(own, Tensor) else saved


def _state_names(part: Savable) -> list[str]:
    added = (name for kind in type(part).__mro__ for name in vars(kind).get("_also_saved", ()))
    return [name for name in dict.fromkeys((*part._per_run, *added)) if name in vars(part)]


def checked_like(own: Any, saved: Any, name: str) -> Any:
    """`saved`, if it can stand in for `own`."""

    def form(value: Any) -> str:
        if isinstance(value, Tensor | np.ndarray):
            return f"{value.dtype} of shape {tuple(value.shape)}"
        return type(value).__name__

    if own is not None and form(own) != form(saved):
        raise ValueError(f"{name.lstrip('_')} is {form(saved)}, but {form(own)} is needed")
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
    return arguments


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


def is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith("bayesband.")  # it is no text in some C classes
