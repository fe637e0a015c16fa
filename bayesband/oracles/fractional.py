"""Oracles whose action is an amount of every arm, x [..., L], worth x . means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.alignment import (
    Axis,
    by_rows,
    with_shared_axis,
)
from bayesband.backend.arrays import ArrayLike, as_count, as_finite
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle, is_available
from bayesband.oracles.host import HostOracle

# HiGHS takes costs below its tolerance for zero, so scores are scaled up to this size.
_LARGEST_COST = 1e6
_ROUNDING = 1e-12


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


class FractionalOracle(Oracle):
    fractional = True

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

    def new_action(self, program: Program, num_arms: int) -> Tensor:
        return program.buffer(num_arms)


class UnitBall(FractionalOracle):
    """The vector of length 1 that points along the scores. The arms are its coordinates."""

    def __init__(self, dimension: int) -> None:
        super().__init__(True, as_count(dimension, "dimension"))
        self.dimension = self.num_arms

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        action = self.new_action(program, scores.shape[1])
        program.launch(_direction, scores, available, action, program.flag(NOTHING_AVAILABLE))
        return action

    def __repr__(self) -> str:
        return f"UnitBall({self.num_arms})"


class Polytope(FractionalOracle, HostOracle):
    """The best x with A x <= b and x >= 0, from SciPy's HiGHS. An unavailable arm gets 0.

    `A` is [M, L] and `b` is [M]. Write an equality as two inequalities.
    """

    _argument_by_arm = "A", 1

    def __init__(self, A: ArrayLike, b: ArrayLike, maximize: bool = True) -> None:
        from scipy.optimize import LinearConstraint
        from scipy.sparse import csc_array

        self._arm_names, (A,) = with_shared_axis(A=A)
        b = by_rows(b, Axis.of_rows(A), "b")
        self._matrix, self._limits = as_finite(A, "A").copy(), as_finite(b, "b").copy()
        shapes = self._matrix.shape, self._limits.shape
        if len(shapes[0]) != 2 or 0 in shapes[0] or shapes[0][:1] != shapes[1]:
            raise ValueError(f"A must be [M, L] and b [M], but their shapes are {shapes}")
        super().__init__(maximize, shapes[0][1])
        self._constraint = LinearConstraint(csc_array(self._matrix), ub=self._limits)
        self.solve(np.zeros(shapes[0][1]), np.ones(shapes[0][1], dtype=bool))

    def most_arms(self, num_arms: int) -> int:
        """A vertex has no more positive amounts than there are constraints."""
        return min(self._matrix.shape)

    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        from scipy.optimize import Bounds, milp

        costs = -self.sign * _LARGEST_COST * (scores / (np.abs(scores).max() or 1.0))
        bounds = Bounds(0, np.where(available, np.inf, 0))
        # With no integer variable this is linprog's solver, with half of its overhead.
        result = milp(
            costs, constraints=self._constraint, bounds=bounds, options={"presolve": False}
        )
        if result.status == 2:
            raise ValueError("nothing is feasible: no x >= 0 on the available arms has A x <= b")
        if result.status != 0:
            cause = (
                "the polytope is unbounded for these scores"
                if result.status == 3
                else result.message
            )
            raise ValueError(f"there is no best action: {cause}")
        return np.where(result.x > _ROUNDING * result.x.max(), result.x, 0.0)

    def _saved_arguments(self) -> dict[str, Any]:
        return {"A": self._matrix, "b": self._limits}

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self._matrix, self._limits

    def __repr__(self) -> str:
        size = f"{len(self._limits):,} constraints on {self.num_arms:,} arms"
        return f"Polytope({size}, maximize={self.maximize})"
