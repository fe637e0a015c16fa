"""Checks that an object stays whole when it is copied, sent or interrupted.

`change(it)` makes one call, the same each time, and `read(it)` gives all that it holds as numbers.
"""

from __future__ import annotations

import copy
import math
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.testing.promises import close, expect

Change = Callable[[Any], object]
Read = Callable[[Any], list[Tensor]]


def _copied_in_inference_mode(part: Any) -> Any:
    with torch.inference_mode():
        return copy.deepcopy(part)


_COPIES: dict[str, Callable[[Any], Any]] = {
    "a copy": copy.copy,
    "a deep copy": copy.deepcopy,
    "a copy made in inference mode": _copied_in_inference_mode,
}
_PICKLES: dict[str, Callable[[Any], Any]] = {
    "a pickle": lambda part: pickle.loads(pickle.dumps(part)),
    "what a process pool sends": lambda part: pickle.loads(ForkingPickler.dumps(part)),
}


def check_copies(part: Any, change: Change, read: Read) -> None:
    """Each kind of copy continues as the original does, and neither affects the other."""
    try:
        pickle.dumps(part)
        ways = _COPIES | _PICKLES
    except (pickle.PicklingError, AttributeError, TypeError):  # such as a lambda or a local class
        ways = _COPIES
    for name, way in ways.items():
        change(part)  # so that it has plans, which point at its memory
        before, twin = read(part), way(part)
        expect(_same(read(twin), before), f"{name} holds all that the original does")
        change(twin)
        expect(_same(read(part), before), f"{name} is independent of the original")
        change(part)
        expect(_same(read(part), read(twin)), f"after {name} the original goes on learning")


def check_interrupts(part: Any, change: Change, read: Read, moments: int) -> None:
    """Ctrl-C at so many `moments` of a call leaves it whole or absent, and the object usable."""
    if threading.current_thread() is not threading.main_thread():
        return  # no other thread gets signals

    def used() -> Any:
        change(twin := copy.deepcopy(part))
        return twin

    before, events = read(twin := used()), _interrupted(change, twin, math.inf)
    after = read(twin)
    for moment in np.unique(np.linspace(1, events, moments).astype(int)):
        read(twin := used())
        _interrupted(change, twin, moment)
        if not _same(read(twin), after):
            expect(_same(read(twin), before), "an interrupted call is whole or absent")
            change(twin)
            expect(_same(read(twin), after), "an interrupted call can be made again")


def _interrupted(change: Change, part: Any, moment: float) -> int:
    """Press Ctrl-C at that one of the points where Python looks for it, and count those points."""
    events = 0

    def count(frame: object, event: str, _: object) -> None:
        nonlocal events
        if event in ("call", "c_return") and (events := events + 1) == moment:
            signal.raise_signal(signal.SIGINT)

    handler, profiler = signal.signal(signal.SIGINT, signal.default_int_handler), sys.getprofile()
    # Python drops an interrupt that falls in a finaliser, and would report each.
    report, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        sys.setprofile(count)
        change(part)
    except KeyboardInterrupt:
        if events < moment:  # it was a real one
            raise
    finally:
        sys.setprofile(profiler)
        sys.unraisablehook = report
        signal.signal(signal.SIGINT, handler)
    return events


def _same(left: list[Tensor], right: list[Tensor]) -> bool:
    def are_equal(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.is_floating_point() or not a.numel():
            return torch.equal(a, b)
        return close(a.nan_to_num(), b.nan_to_num(), 1e-6)

    return all(are_equal(a.cpu(), b.cpu()) for a, b in zip(left, right, strict=True))
