"""The data inside a user's own object, whose code a file cannot hold."""

from __future__ import annotations

import copy
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bayesband.saving.savable import Unsavable

# How to get and to set the state of what keeps it outside its attributes.
_OPAQUE: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    torch.nn.Module: (lambda own: dict(own.state_dict()), lambda own, s: own.load_state_dict(s)),
    torch.nn.Parameter: (lambda own: own.detach(), lambda own, saved: own.detach().copy_(saved)),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.random.Generator: (
        lambda own: own.bit_generator.state,
        lambda own, saved: setattr(own.bit_generator, "state", saved),
    ),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    deque: (list, lambda own, saved: (own.clear(), own.extend(saved))),
    dict: (dict, lambda own, saved: (own.clear(), dict.update(own, saved))),
}


def is_code(value: object) -> bool:
    return inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | partial)


def _opaque(owner: object) -> Any:
    return next((ways for kind, ways in _OPAQUE.items() if isinstance(owner, kind)), None)


def members(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list):
        return dict(enumerate(owner))
    package = type(owner).__module__.partition(".")[0]
    is_plumbing = package in sys.stdlib_module_names and not isinstance(owner, SimpleNamespace)
    if is_plumbing or not (hasattr(owner, "__dict__") or hasattr(owner, "__slots__")):
        raise Unsavable(f"a {type(owner).__name__} cannot be saved")
    bodies = (vars(kind) for kind in type(owner).__mro__ if "__slots__" in vars(kind))
    slots = (name for body in bodies for name in body if inspect.ismemberdescriptor(body[name]))
    held = {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    return held | getattr(owner, "__dict__", {})


def describe(
    owner: object,
    encode: Callable[[Any], Any],
    left_out: list[str],
    within: tuple[int, ...] = (),
) -> list[Any]:
    """Encoded [state, [[name, value], ...], [[name, description], ...]].

    The types of what is neither data nor code are added to `left_out`.
    """
    state, values, inner = None, [], []
    try:
        if ways := _opaque(owner):
            state = encode(ways[0](owner))
        for name, value in ({} if ways else members(owner)).items():
            if is_code(value) or id(value) in (*within, id(owner)):
                continue
            if type(value) is dict or not _opaque(value):
                with suppress(Unsavable):
                    values.append([name, encode(value)])
                    continue
            inner.append([name, describe(value, encode, left_out, (*within, id(owner)))])
    except Unsavable:
        left_out.append(type(owner).__name__)
    return [state, values, inner]


def with_attributes(template: Any, description: list[Any]) -> Any:
    """A copy of `template` that holds the described data."""
    try:
        twin = copy.deepcopy(template)
    except TypeError:  # it holds a lock or a connection, which the copy then shares
        twin = copy.copy(template)
    _fill(twin, description)
    return twin


def _fill(owner: Any, description: list[Any]) -> None:
    state, values, inner = description
    if state is not None:
        _opaque(owner)[1](owner, state)
    for name, value in values:
        (list.__setitem__ if isinstance(owner, list) else object.__setattr__)(owner, name, value)
    for name, nested in inner:
        if (member := members(owner).get(name)) is not None:
            _fill(member, nested)
