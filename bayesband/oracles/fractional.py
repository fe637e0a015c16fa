"""Oracles whose action is an amount of every arm, x [..., L], worth x . means."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle, is_available
from bayesband.oracles.feasibility import plan_host_test
from bayesband.oracles.host import HostOracle
from bayesband.oracles.linear_program import LinearProgram
from bayesband.validation.alignment import Axis, by_rows, with_shared_axis
from bayesband.validation.arrays import LARGEST, ArrayLike, as_count, as_finite


@routine
def _dot(run: int, action: Array, means: Array, out: Array) -> None:
    total = 0.0
    for arm in range(action.shape[1]):
        total += action[run, arm] * means[row_of(means, run), arm]
    out[run] = total


@routine
def _support(run: int, step: int, action: Array, arms: Array) -> None:
    for arm in range(action.shape[2]):
        arms[run, step, arm] = arm if action[run, step, arm] != 0.0 else -1


@routine
def _direction(run: int, scores: Array, available: Array, action: Array, flag: Array) -> None:
    largest, first = 0.0, -1
    for arm in range(scores.shape[1]):
        if is_available(available, run, arm):
            largest, first = max(largest, abs(scores[run, arm])), arm if first < 0 else first
    if first < 0:
        flag[0] = 1
    squares = 0.0
    for arm in range(scores.shape[1]):
        part = scores[run, arm] / largest if largest > 0.0 else 1.0 * (arm == first)
        action[run, arm] = part if is_available(available, run, arm) else 0.0
        squares += action[run, arm] * action[run, arm]
    for arm in range(scores.shape[1]):
        action[run, arm] /= math.sqrt(max(squares, 1.0))


@routine
def _is_within(run: int, action: Array, radius: float, feasible: Array) -> None:
    squares = 0.0
    for arm in range(action.shape[1]):
        squares += action[run, arm] * action[run, arm]
    feasible[run] = squares <= radius * radius


class FractionalOracle(Oracle):
    fractional = True
    _radius: ClassVar[float] = LARGEST
    """No feasible action is longer."""

    def as_action(self, action: ArrayLike, num_arms: int) -> np.ndarray:
        amounts = as_finite(action, "action")
        if amounts.shape[-1:] != (num_arms,):
            raise ValueError(
                f"action must hold {num_arms} amounts, one per arm, but has shape {amounts.shape}"
            )
        return amounts

    def read_action(self, action: Port) -> Tensor:
        return action.read()

    def plan_arms(self, program: Program, action: Tensor) -> Tensor:
        arms = program.buffer(*action.shape[1:], dtype=torch.int64)
        program.launch(_support, action, arms, lanes=action.shape[1])
        return arms

    def plan_value(self, program: Program, action: Tensor, means: Tensor) -> Tensor:
        out = program.buffer()
        program.launch(_dot, action, means, out)
        return out

    def plan_feasible(
        self, program: Program, action: Tensor, num_arms: int, allow_fewer: bool
    ) -> Tensor:
        if action.shape[1] != num_arms:
            raise ValueError(f"a feasible action has {num_arms} amounts, not {action.shape[1]}")
        feasible = program.buffer(dtype=torch.bool)
        program.launch(_is_within, action, self._radius, feasible)
        self._plan_constraints(program, action, feasible)
        return feasible

    def describe_action(self, action: list[Any]) -> str:
        return str(action)

    def new_action(self, program: Program, num_arms: int) -> Tensor:
        return program.buffer(num_arms)


class UnitBall(FractionalOracle):
    """The action set of a linear bandit on the unit ball: the action is scores / |scores|.

    The arms are the coordinates, and an action is a vector [..., L] of length 1. An unavailable
    coordinate gets 0.

    Args:
        dimension: L, the number of coordinates.

    Examples:
        >>> bb.UnitBall(2)([3.0, 4.0]).tolist()
        [0.6, 0.8]
    """

    _radius = 1 + 1e-6  # room for a solver that works in float32

    def __init__(self, dimension: int) -> None:
        super().__init__(True, as_count(dimension, "dimension"))
        self.dimension = self.num_arms

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        action = self.new_action(program, scores.shape[1])
        program.launch(_direction, scores, available, action, program.flag(NOTHING_AVAILABLE))
        return action

    def vouches_for(self, other: Oracle) -> bool:
        return other is self or type(self) is type(other) is UnitBall

    def __repr__(self) -> str:
        return f"UnitBall({self.num_arms})"


class Polytope(FractionalOracle, HostOracle):
    """A linear program: the best scores . x with A x <= b and x >= 0, from SciPy's HiGHS.

    An action is x, an amount of every arm, [..., L]. An unavailable arm gets 0. Write an equality
    as two inequalities. Each row and each arm may have any unit.

    Args:
        A: [M, L], a row for each constraint.
        b: [M], the constraints' limits.
        maximize: Whether the greatest scores . x is best, or the least.

    Examples:
        >>> bb.Polytope([[1, 1], [1, 0]], [3, 2])([2.0, 1.0]).tolist()
        [2.0, 1.0]
    """

    _argument_by_arm = "A", 1

    def __init__(self, A: ArrayLike, b: ArrayLike, maximize: bool = True) -> None:
        self._arm_names, (A,) = with_shared_axis(A=A)
        b = by_rows(b, Axis.of_rows(A), "b")
        self._A, self._b = as_finite(A, "A").copy(), as_finite(b, "b").copy()
        shapes = self._A.shape, self._b.shape
        if len(shapes[0]) != 2 or 0 in shapes[0] or shapes[0][:1] != shapes[1]:
            raise ValueError(f"A must be [M, L] and b [M], but their shapes are {shapes}")
        super().__init__(maximize, shapes[0][1])
        self._solver = LinearProgram(self._A, self._b)
        self.solve(np.zeros(shapes[0][1]), np.ones(shapes[0][1], dtype=bool))

    def most_arms(self, num_arms: int) -> int:
        # A vertex has no more positive amounts than there are constraints.
        return min(self._A.shape)

    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        return self._solver.solve(self.sign * scores, available)

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        plan_host_test(program, action, self._solver.holds, feasible)

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self._A, self._b

    def __repr__(self) -> str:
        size = f"{len(self._b):,} constraints on {self.num_arms:,} arms"
        return f"Polytope({size}, maximize={self.maximize})"
