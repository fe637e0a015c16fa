"""Oracles that run Python on the host, one input at a time."""

from __future__ import annotations

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle
from bayesband.oracles.feasibility import plan_host_test
from bayesband.validation.arrays import ArrayLike, Range, as_count


class HostOracle(Oracle):
    @abstractmethod
    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        """The action for `scores` [L] and the boolean mask `available` [L]."""

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        action, num_arms = self.new_action(program, scores.shape[1]), scores.shape[1]
        inputs, masks, out = Port(scores), Port(available), Port(action)

        def solve_each() -> None:
            allowed = masks.on_host() if available.numel() else np.ones(scores.shape, dtype=bool)
            actions = np.full(action.shape, -1, dtype=out.on_host().dtype)
            for row, weights, mask in zip(actions, inputs.on_host(), allowed, strict=True):
                # Copies, since a user's solver may write to its arguments.
                answer = self.as_action(self.solve(weights.copy(), mask.copy()), num_arms)
                if not self.fractional:
                    answer = self._checked(answer, mask, len(row))
                row[: len(answer)] = answer
            out.write(actions)

        program.host(solve_each, run_by_run=True)
        return action

    def _checked(self, answer: np.ndarray, available: np.ndarray, room: int) -> np.ndarray:
        arms = answer[answer >= 0]
        if answer.ndim != 1 or len(np.unique(arms)) < len(arms):
            raise ValueError(f"the solver must give distinct arms [K], but gave {answer.tolist()}")
        if len(arms) > room:
            raise ValueError(f"the solver gave {len(arms)} arms, but no action has over {room}")
        if not available[arms].all():
            arm = arms[~available[arms]][0]
            raise ValueError(f"nothing is feasible: the solver chose the unavailable arm {arm}")
        return arms


class FunctionOracle(HostOracle):
    """See `Oracle.from_function`."""

    adds_scores = False

    def __init__(
        self, function: Callable[..., Any], maximize: bool, score_range: tuple[float, float]
    ) -> None:
        if not callable(function):
            raise ValueError(f"the solver must be a function, not {function!r}")
        super().__init__(maximize, None, Range.between(score_range, "score_range"))
        self.function = function
        try:
            self._takes_mask = "available" in inspect.signature(function).parameters
        except ValueError:  # some built-in functions have no signature
            self._takes_mask = False

    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        if self._takes_mask:
            answer = self.function(scores, available=available)
        else:
            # So bad that any action without these arms beats any action with one.
            # The margin shrinks with tiny scores, which a solver's sums would otherwise lose.
            total = np.abs(scores).sum()
            worst = -self.sign * (2 * total + (min(total, 1.0) or 1.0))
            scores[~available] = np.clip(worst, *self.score_range[:2])
            answer = self.function(scores)
        return sorted(answer) if isinstance(answer, set | frozenset) else answer

    def _saved_arguments(self) -> dict[str, Any]:
        return {"score_range": self.score_range[:2]}

    def read_action(self, action: Port) -> Tensor:
        longest = int((action.on_host() >= 0).sum(-1).max())
        return action.tensor[..., :longest].clone()

    def __repr__(self) -> str:
        return f"Oracle.from_function({getattr(self.function, '__name__', self.function)})"


def from_function(
    function: Callable[..., Any],
    *,
    maximize: bool = True,
    score_range: tuple[float, float] = (-math.inf, math.inf),
) -> Oracle:
    """An oracle from a plain solver that maps NumPy scores [L] to a list of arms.

    If it has a parameter named `available`, it gets the mask; otherwise unavailable arms get a
    prohibitive score. A policy clips its scores to `score_range`.
    """
    return FunctionOracle(function, maximize, score_range)


class Matroid(HostOracle):
    """The best basis, best arm first, by the greedy rule.

    `is_independent(arms)` takes a list of arms. The answer is exact if it describes a matroid.
    """

    adds_scores = False
    takes_most_arms = True

    def __init__(
        self, num_arms: int, is_independent: Callable[[list[int]], bool], maximize: bool = True
    ) -> None:
        if not callable(is_independent):
            raise ValueError(f"is_independent must be a function, not {is_independent!r}")
        super().__init__(maximize, as_count(num_arms, "num_arms"))
        self.is_independent = is_independent
        self.rank = len(self._greedy(list(range(num_arms)), num_arms))

    def most_arms(self, num_arms: int) -> int:
        return self.rank

    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        order = np.argsort(-self.sign * scores, kind="stable")
        return self._greedy(order[available[order]].tolist(), self.rank)

    def vouches_for(self, other: Oracle) -> bool:
        if isinstance(other, Matroid) and type(self) is type(other) is Matroid:
            return self.is_independent == other.is_independent
        return other is self

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        def is_allowed(row: np.ndarray) -> bool:
            arms = row[row >= 0].tolist()
            return not arms or self.is_independent(arms)

        plan_host_test(program, action, is_allowed, feasible)

    def _greedy(self, order: list[int], rank: int) -> list[int]:
        basis: list[int] = []
        for arm in order:
            if self.is_independent([*basis, arm]):
                basis.append(arm)
                if len(basis) == rank:
                    break
        if not basis:
            raise ValueError(f"{NOTHING_AVAILABLE} and independent on its own")
        return basis

    def __repr__(self) -> str:
        return f"Matroid({self.num_arms:,} arms, rank {self.rank:,}, maximize={self.maximize})"
