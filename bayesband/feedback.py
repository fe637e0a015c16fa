"""Feedback: which arms an action's outcome tells about, and what it tells."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from bayesband.backend.intake import BINARY, REAL, Range
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine


@routine
def _through_first_click(run: int, step: int, action: Array, clicks: Array, seen: Array) -> None:
    examining = True
    for slot in range(action.shape[2]):
        arm = action[run, step, slot]
        seen[run, step, slot] = arm if examining else -1
        if arm >= 0 and clicks[run, step, slot] != 0.0:
            examining = False


class Feedback(ABC):
    outcome_range: ClassVar[Range] = REAL

    @abstractmethod
    def plan_observed(self, program: Program, action: Tensor, outcome: Tensor) -> Tensor:
        """The arm that each entry of `outcome` [runs, N, K] tells about, or -1 for none."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class SemiBandit(Feedback):
    """The outcome is one value for each arm of the action."""

    def plan_observed(self, program: Program, action: Tensor, outcome: Tensor) -> Tensor:
        return action


class Cascade(Feedback):
    """The outcome is the 0/1 clicks by position. The user examined the list through the first
    click, or all of it if there was none; items below that are not counted as skipped."""

    outcome_range = BINARY

    def plan_observed(self, program: Program, action: Tensor, outcome: Tensor) -> Tensor:
        seen = program.buffer(*action.shape[1:], dtype=torch.int64)
        program.launch(_through_first_click, action, outcome, seen, lanes=action.shape[1])
        return seen
