"""When a model is refitted: each time that its data have grown by a factor, so O(log n) times."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations, weight_of
from bayesband.validation.arrays import as_scalar

REFIT_GROWTH = 1.2


def as_growth(refit_growth: float | None) -> float | None:
    return None if refit_growth is None else as_scalar(refit_growth, "refit_growth", low=1)


def next_due(told: Any, growth: float | None = REFIT_GROWTH) -> Any:
    """At how many observations a model that was fitted to `told` is due again."""
    return math.inf if growth is None else told * growth


@routine
def is_due(told: Any, arriving: Any, due: Any) -> Any:
    return (arriving > 0) & (told + arriving >= due)


@routine
def _arriving(run: int, seen: tuple[Array, ...]) -> float:
    arms, _, _, weights, _, _ = seen
    count = 0.0
    for slot in range(arms.shape[1]):
        has_arm = False
        for term in range(arms.shape[2]):
            has_arm |= arms[run, slot, term] >= 0
        count += has_arm and weight_of(weights, run, slot) > 0.0
    return count


@routine
def _mark_due(run: int, seen: tuple[Array, ...], told: Array, due: Array, marks: Array) -> None:
    marks[run] = is_due(told[run], _arriving(run, seen), due[run])


@routine
def _count(run: int, seen: tuple[Array, ...], told: Array) -> None:
    told[run] += _arriving(run, seen)


class Schedule(NamedTuple):
    """A view of a posterior's two counters, both [runs]."""

    told: Tensor
    due: Tensor

    def plan_due(self, program: Program, seen: Observations) -> Tensor:
        """Marks [runs] for those that `seen`, which is not yet counted, makes due."""
        marks = program.buffer(dtype=torch.bool)
        program.launch(_mark_due, seen, *self, marks)
        return marks

    def plan_count(self, program: Program, seen: Observations) -> None:
        program.launch(_count, seen, self.told)


def plan_on_marked(program: Program, marks: Tensor, act: Callable[[list[int]], object]) -> None:
    """Call `act` with the marked runs, if there are any."""
    port, unmarked = Port(marks), bytes(program.runs)

    def step() -> None:
        if (marked := port.on_host()).tobytes() != unmarked:
            act(np.flatnonzero(marked).tolist())

    program.host(step)
