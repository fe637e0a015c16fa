"""The best of a list of actions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle, is_available, pad_from
from bayesband.oracles.feasibility import mark
from bayesband.validation.arrays import ArrayLike, as_indices, padded


@routine
def _total(
    run: int,
    choice: int,
    scores: Array,
    available: Array,
    sign: float,
    listed: tuple[Array, Array],
    out: Array,
) -> None:
    starts, arms = listed
    total = 0.0
    for arm in arms[starts[choice] : starts[choice + 1]]:
        total += sign * scores[run, arm] if is_available(available, run, arm) else -math.inf
    out[run, choice] = total


@routine
def _take_best(
    run: int, totals: Array, listed: tuple[Array, Array], action: Array, flag: Array
) -> None:
    starts, arms = listed
    best = 0
    for choice in range(totals.shape[1]):
        if totals[run, choice] > totals[run, best]:
            best = choice
    if totals[run, best] == -math.inf:
        flag[0] = 1
    length = starts[best + 1] - starts[best]
    for slot in range(length):
        action[run, slot] = arms[starts[best] + slot]
    pad_from(action, run, length)


@routine
def _is_listed(
    run: int, action: Array, listed: tuple[Array, Array], chosen: Array, feasible: Array
) -> None:
    if not feasible[run]:
        return
    starts, arms = listed
    length, found = mark(action, run, chosen, True), False
    for choice in range(starts.shape[0] - 1):
        if not found and starts[choice + 1] - starts[choice] == length:
            found = True
            for arm in arms[starts[choice] : starts[choice + 1]]:
                found &= chosen[run, arm]
    mark(action, run, chosen, False)
    feasible[run] = found


class Enumerated(Oracle):
    """The best of a list of actions, by brute force.

    Args:
        actions: Each a list of distinct arms, which an answer has in that order.
        maximize: If false, scores are costs.

    Examples:
        >>> bb.Enumerated([[0, 1], [2]])([1.0, 1.0, 1.5]).tolist()
        [0, 1]
    """

    def __init__(self, actions: Iterable[ArrayLike], maximize: bool = True) -> None:
        super().__init__(maximize, None)
        rows = [
            as_indices(sorted(a) if isinstance(a, set | frozenset) else a, "actions")
            for a in actions
        ]
        for number, arms in enumerate(rows):
            if arms.ndim != 1 or len(set(arms.tolist())) < len(arms) or (arms < 0).any():
                raise ValueError(f"action {number} must list distinct arms, but is {arms.tolist()}")
        if not any(map(len, rows)):
            raise ValueError("actions must hold at least one action with an arm")
        self._starts = np.cumsum([0, *map(len, rows)])
        self._arms = np.concatenate(rows).astype(np.int64)

    @property
    def actions(self) -> Tensor:
        """The A actions as a table [A, K], padded with -1."""
        return torch.from_numpy(padded(np.split(self._arms, self._starts[1:-1]), -1))

    def _saved_arguments(self) -> dict[str, Any]:
        return {"actions": (self._arms, self._starts)}

    @classmethod
    def _rebuild(cls, arguments: dict[str, Any]) -> Self:
        arms, starts = arguments["actions"]
        return cls(**{**arguments, "actions": np.split(arms, starts[1:-1])})

    def check_num_arms(self, num_arms: int) -> None:
        if self._arms.max() >= num_arms:
            raise ValueError(f"an action has arm {self._arms.max()}, but there are {num_arms} arms")

    def most_arms(self, num_arms: int) -> int:
        return int(np.diff(self._starts).max())

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        return self.plan_best(program, self.plan_totals(program, scores, available, self.sign))

    def plan_totals(
        self, program: Program, scores: Tensor, available: Tensor, sign: float
    ) -> Tensor:
        """`sign` times each action's total of `scores`, [runs, A]; -inf unless `available`."""
        listed = tuple(map(program.constant, self._constraints()))
        return program.map(_total, len(self._starts) - 1, scores, available, sign, listed)

    def plan_best(self, program: Program, totals: Tensor) -> Tensor:
        """The action [runs, K] with the greatest of `totals` [runs, A]."""
        listed = tuple(map(program.constant, self._constraints()))
        action = self.new_action(program, len(self._arms))
        flag = program.flag("nothing is feasible: every action has an arm that is not available")
        program.launch(_take_best, totals, listed, action, flag)
        return action

    def plan_feasible(
        self, program: Program, action: Tensor, num_arms: int, allow_fewer: bool
    ) -> Tensor:
        feasible = super().plan_feasible(program, action, num_arms, allow_fewer)
        listed = tuple(map(program.constant, self._constraints()))
        chosen = program.buffer(num_arms, dtype=torch.bool)
        program.launch(_is_listed, action, listed, chosen, feasible)
        return feasible

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self._starts, self._arms

    def __repr__(self) -> str:
        return f"Enumerated({len(self._starts) - 1:,} actions, maximize={self.maximize})"
