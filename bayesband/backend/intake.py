"""Takes in a caller's observations: all are checked before any state changes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import (
    LARGEST,
    ArrayLike,
    as_finite,
    as_numbers,
    describe_range,
    range_error,
)
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import BatchedState


class Range(NamedTuple):
    """The values that a part accepts or gives: an interval, or only its two ends."""

    low: float = -LARGEST
    high: float = LARGEST
    ends_only: bool = False

    @classmethod
    def between(cls, ends: ArrayLike, name: str) -> Range:
        """From a caller's (low, high), either of which may be infinite."""
        ends = as_finite(as_numbers(ends, name).astype(float).clip(-LARGEST, LARGEST), name)
        if ends.shape != (2,) or ends[0] > ends[1]:
            raise ValueError(f"{name} must be (low, high), but is {ends.tolist()}")
        return cls(*ends.tolist())

    def covers(self, other: Range) -> bool:
        if self.ends_only:
            return other == self
        return self.low <= other.low and other.high <= self.high

    def meet(self, other: Range) -> Range:
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Range(low, high, self.ends_only or other.ends_only)

    def error(self, name: str, value: float) -> ValueError:
        if self.ends_only and abs(value) <= LARGEST:
            return ValueError(f"{name} must be {self}, but got {value!r}")
        return range_error(name, value, self.low, self.high)

    def __str__(self) -> str:
        if self.ends_only:
            return f"{self.low:g} or {self.high:g}"
        return describe_range(self.low, self.high)


REAL = Range()
NON_NEGATIVE = Range(0.0)
UNIT = Range(0.0, 1.0)
BINARY = Range(0.0, 1.0, ends_only=True)


@routine
def _check_arms(run: int, step: int, arms: Array, num_arms: int, bad: Array, flag: Array) -> None:
    for slot in range(arms.shape[2]):
        if not -1 <= arms[run, step, slot] < num_arms:
            bad[0] = arms[run, step, slot]
            flag[0] = 1


@routine
def _check_values(
    run: int,
    step: int,
    arms: Array,
    values: Array,
    one_per_arm: int,
    low: float,
    high: float,
    ends_only: int,
    bad: Array,
    flag: Array,
) -> None:
    for slot in range(values.shape[2]):
        value = values[run, step, slot]
        allowed = low <= value <= high and not (ends_only and low < value < high)
        if not allowed and not (one_per_arm and arms[run, step, slot] < 0):
            bad[0] = value
            flag[0] = 1


def as_rounds(array: np.ndarray, batch_shape: tuple[int, ...], name: str) -> np.ndarray:
    """[K], [..., K] or a log [N, ..., K], as [runs, N, K]."""
    if array.ndim <= 1 and not batch_shape:
        return array.reshape(1, 1, array.size)
    if array.ndim <= 1:
        array = np.broadcast_to(array, (*batch_shape, array.size))
    if array.shape[:-1] == batch_shape:
        array = array[None]
    if array.shape[1:-1] != batch_shape:
        one_round = ", ".join([*map(str, batch_shape), "K"])
        raise ValueError(
            f"{name} has shape {array.shape}, but [{one_round}] is needed, "
            f"or [N, {one_round}] for a log of N rounds"
        )
    runs = int(np.prod(batch_shape))
    return array.reshape(len(array), runs, array.shape[-1]).swapaxes(0, 1)


class Intake:
    """Checks actions [runs, N, K] and values [runs, N, M], then changes `state` by them.

    `plan(program, action, arms, values)` gets the checked tensors. The actions are the arms
    themselves, or else real amounts that `plan_arms(program, action)` turns into arms. With
    `values_width=None` there is one value per arm, which is ignored where the arm is -1.
    """

    def __init__(
        self,
        state: BatchedState,
        shape: tuple[int, ...],
        accepted: Range,
        plan: Callable[[Program, Tensor, Tensor, Tensor], None],
        values_width: int | None = None,
        plan_arms: Callable[[Program, Tensor], Tensor] | None = None,
    ) -> None:
        (runs, rounds, width), device, num_arms = shape, state.device, state.num_arms
        self._check = check = Program(runs, device)
        action = check.buffer(rounds, width, dtype=torch.float64 if plan_arms else torch.int64)
        arms = plan_arms(check, action) if plan_arms else action
        values = check.buffer(rounds, values_width or width)
        self._action, self._values = Port(action), Port(values)
        bad_arm, bad_value = check.buffer(dtype=torch.int64), check.buffer()
        arm_flag = check.flag(
            lambda: IndexError(f"arm {int(bad_arm[0])} is out of range for {num_arms} arms")
        )
        value_flag = check.flag(lambda: accepted.error("outcomes", float(bad_value[0])))
        check.launch(_check_arms, arms, num_arms, bad_arm, arm_flag, lanes=rounds)
        one_per_arm = values_width is None
        check.launch(
            _check_values, arms, values, one_per_arm, *accepted, bad_value, value_flag, lanes=rounds
        )
        change = Program(runs, device, changes_state=True)
        plan(change, action, arms, values)
        change.bind()  # now, while Ctrl-C can still stop the compiler
        self._apply = change.run if change.is_one_call else partial(state.apply, change)

    def __call__(self, action: np.ndarray, values: np.ndarray) -> None:
        self._action.write(action)
        self._values.write(values)
        self._check.run()
        self._apply()
