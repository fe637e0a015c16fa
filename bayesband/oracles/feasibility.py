"""Steps that test actions which came from elsewhere against an oracle's constraints.

`feasible` is [runs]. The first step fills it, and later steps look only where it still holds, so
they may trust the action's indices.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine


class InfeasibleAction(ValueError):
    """A policy chose what the problem's oracle forbids."""


@routine
def mark(action: Array, run: int, marks: Array, value: bool) -> int:
    """Set `marks` [runs, L] at the action's arms, and return their number."""
    length = 0
    while length < action.shape[1] and action[run, length] >= 0:
        marks[run, action[run, length]] = value
        length += 1
    return length


@routine
def _is_a_set(run: int, action: Array, least: int, most: int, seen: Array, feasible: Array) -> None:
    length = 0
    for slot in range(action.shape[1]):
        arm = action[run, slot]
        if slot == length and 0 <= arm < seen.shape[1] and not seen[run, arm]:
            seen[run, arm] = True
            length += 1
        elif arm != -1:
            least = most + 1
    for slot in range(length):
        seen[run, action[run, slot]] = False
    feasible[run] = least <= length <= most


def plan_is_a_set(program: Program, action: Tensor, choices: int, least: int, most: int) -> Tensor:
    """Whether `action` holds from `least` to `most` distinct `choices`, and then only padding."""
    seen, feasible = program.buffer(choices, dtype=torch.bool), program.buffer(dtype=torch.bool)
    program.launch(_is_a_set, action, least, most, seen, feasible)
    return feasible


@routine
def _fits_capacities(
    run: int, action: Array, groups: Array, capacities: Array, used: Array, feasible: Array
) -> None:
    if not feasible[run]:
        return
    for change in (1, -1):  # the second pass leaves `used` empty for the next round
        for slot in range(action.shape[1]):
            if action[run, slot] >= 0:
                group = groups[action[run, slot]]
                used[run, group] += change
                feasible[run] &= used[run, group] <= capacities[group]


def plan_capacities(
    program: Program, action: Tensor, groups: np.ndarray, capacities: np.ndarray, feasible: Tensor
) -> None:
    """Allow at most `capacities` [G] arms of each group. `groups` [L] holds each arm's."""
    tables = (program.constant(table.astype(np.int64)) for table in (groups, capacities))
    used = program.buffer(len(capacities), dtype=torch.int64)
    program.launch(_fits_capacities, action, *tables, used, feasible)


def plan_host_test(
    program: Program, action: Tensor, test: Callable[[np.ndarray], object], feasible: Tensor
) -> None:
    """Allow the actions [K] for which `test` is true."""
    actions, verdicts = Port(action), Port(feasible)

    def test_each() -> None:
        pairs = zip(verdicts.on_host(), actions.on_host(), strict=True)
        verdicts.write(np.array([bool(so_far and test(row)) for so_far, row in pairs]))

    program.host(test_each, run_by_run=True)


@routine
def _admit(
    run: int,
    action: Array,
    feasible: Array,
    nothing: float,
    refused: tuple[Array, Array],
    out: Array,
    flag: Array,
) -> None:
    first, has_one = refused
    for slot in range(action.shape[1]):
        # More rounds may be played before the flag is read, so they get something harmless.
        out[run, slot] = action[run, slot] if feasible[run] else nothing
        if not feasible[run] and not has_one[run]:
            first[run, slot] = action[run, slot]
    if not feasible[run]:
        has_one[run], flag[0] = True, 1


def plan_admit(
    program: Program, action: Tensor, feasible: Tensor, explain: Callable[[list[Any]], str]
) -> Tensor:
    """`action` [runs, K] again. An infeasible one raises, with the words that `explain` gives."""
    first, out = (program.buffer(action.shape[1], dtype=action.dtype) for _ in range(2))
    has_one, first_run = program.buffer(dtype=torch.bool), program.first_run

    def error() -> InfeasibleAction:
        run = has_one.tolist().index(True)
        has_one.zero_()
        return InfeasibleAction(f"in run {first_run + run}, {explain(first[run].tolist())}")

    nothing = 0.0 if action.is_floating_point() else -1
    program.launch(_admit, action, feasible, nothing, (first, has_one), out, program.flag(error))
    return out
