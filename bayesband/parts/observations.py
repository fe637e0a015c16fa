"""Takes in a caller's observations: all are checked before any state changes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.batched import BatchedState
from bayesband.validation.arrays import Range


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
