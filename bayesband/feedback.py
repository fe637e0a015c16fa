"""Feedback: which arms an action's outcome tells about, and what it tells."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.saving.savable import Savable
from bayesband.validation.arrays import BINARY, REAL, Range


@routine
def _examined(run: int, step: int, arms: Array, clicks: Array, to_last: int, seen: Array) -> None:
    width = arms.shape[2]
    end = width
    for slot in range(width):
        if (
            arms[run, step, slot] >= 0
            and clicks[run, step, slot] != 0.0
            and (to_last or end == width)
        ):
            end = slot
    for slot in range(width):
        seen[run, step, slot] = arms[run, step, slot] if slot <= end else -1


@routine
def _add_up(run: int, lane: int, arms: Array, amounts: Array, outcomes: Array, out: Array) -> None:
    total = 0.0
    for slot in range(arms.shape[2]):
        if arms[run, 0, slot] >= 0:
            total += amounts[run, 0, slot] * outcomes[run, slot]
    out[run, lane] = total


class Played(NamedTuple):
    """The actions of N rounds, both [runs, N, K]. Amounts are 1 unless fractional."""

    arms: Tensor
    amounts: Tensor
    rows: Tensor | None = None
    """In a context: the features [runs, N M, d] of the M arms about which the outcome tells."""

    @classmethod
    def of(cls, program: Program, action: Tensor, arms: Tensor) -> Played:
        if action.is_floating_point():
            return cls(arms, action)
        return cls(arms, program.buffer(*arms.shape[1:], fill=1.0))


class Feedback(Savable):
    """The base class. As it stands, an outcome is one value for each arm of the action."""

    outcome_range: ClassVar[Range] = REAL
    takes: ClassVar[str] = "one value for each arm of the action"

    def outcome_width(self, num_arms: int) -> int | None:
        """The numbers in one outcome; `None` for one per arm of the action."""
        return None

    def plan_observed(
        self, program: Program, arms: Tensor, outcome: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The arms that were seen, with -1 for none, and their values, both [runs, N, M]."""
        return arms, outcome

    def plan_revealed(self, program: Program, arms: Tensor, num_arms: int) -> Tensor:
        """In a simulation: the arms [runs, 1, M] whose values the world must draw."""
        return arms

    def plan_outcome(self, program: Program, played: Played, values: Tensor) -> Tensor:
        """In a simulation: the outcome that the revealed arms' `values` [runs, M] make."""
        return values

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class SemiBandit(Feedback):
    """The outcome is one value for each arm of the action."""


class ClickFeedback(Feedback):
    """The outcome is the raw 0/1 clicks by position. With no click, the whole list was examined.

    Items that were not examined are not counted as skipped.
    """

    outcome_range = BINARY
    takes = "a 0 or 1 for each position of the list"
    _through_last_click: ClassVar[bool]

    def plan_observed(
        self, program: Program, arms: Tensor, outcome: Tensor
    ) -> tuple[Tensor, Tensor]:
        seen = program.buffer(*arms.shape[1:], dtype=torch.int64)
        program.launch(
            _examined, arms, outcome, self._through_last_click, seen, lanes=arms.shape[1]
        )
        return seen, outcome


class Cascade(ClickFeedback):
    """Clicks by position, from a user who examined the list through the first click."""

    _through_last_click = False


class DependentClick(ClickFeedback):
    """Clicks by position, from a user who examined the list through the last click."""

    _through_last_click = True


class Total(Feedback):
    """The outcome is one number, the sum over the action. It needs a Gaussian posterior."""

    takes = "one number for the whole action"

    def outcome_width(self, num_arms: int) -> int:
        return 1

    def plan_outcome(self, program: Program, played: Played, values: Tensor) -> Tensor:
        return program.map(_add_up, 1, played.arms, played.amounts, values)


class FullInformation(Feedback):
    """The outcome is every arm's value, whether it was chosen or not."""

    takes = "one value for every arm, chosen or not"

    def outcome_width(self, num_arms: int) -> int:
        return num_arms

    def plan_observed(
        self, program: Program, arms: Tensor, outcome: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.plan_revealed(program, arms, outcome.shape[2]), outcome

    def plan_revealed(self, program: Program, arms: Tensor, num_arms: int) -> Tensor:
        every = program.buffer(arms.shape[1], num_arms, dtype=torch.int64)
        return every.copy_(torch.arange(num_arms, device=program.device))


def as_feedback(feedback: object) -> Feedback:
    """`None` is the default, `SemiBandit()`."""
    if feedback is not None and not isinstance(feedback, Feedback):
        raise ValueError(f"feedback must be an object such as SemiBandit(), not {feedback!r}")
    return feedback or SemiBandit()
