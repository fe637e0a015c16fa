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
from bayesband.oracles.answers import plan_answers
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle
from bayesband.oracles.feasibility import plan_host_test
from bayesband.validation.arrays import ArrayLike, Range, as_count, as_scalar, as_scale


class HostOracle(Oracle):
    @abstractmethod
    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        """The best action for one run.

        Args:
            scores: [L], one for each arm.
            available: A boolean mask [L] of the arms that may be used.
        """

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        inputs, masks = Port(scores), Port(available)

        def solve_each() -> list[ArrayLike]:
            # Copies, since a user's solver may write to its arguments.
            allowed = masks.on_host().copy() if available.numel() else np.ones(scores.shape, bool)
            return list(map(self.solve, inputs.on_host().copy(), allowed))

        return plan_answers(self, program, scores.shape[1], solve_each, available, "the solver")


class FunctionOracle(HostOracle):
    """See `Oracle.from_function`."""

    adds_scores = False

    def __init__(
        self,
        function: Callable[..., Any],
        maximize: bool,
        score_range: tuple[float, float],
        guarantee: float | None = None,
        failure_chance: float | None = None,
    ) -> None:
        if not callable(function):
            raise ValueError(f"the solver must be a function, not {function!r}")
        super().__init__(maximize, None, Range.between(score_range, "score_range"))
        self.function = function
        if guarantee is not None:
            ends = (0, 1) if maximize else (1, math.inf)
            self.guarantee = as_scalar(as_scale(guarantee, "guarantee"), "guarantee", *ends)
        if failure_chance is not None:
            self.failure_chance = as_scalar(failure_chance, "failure_chance", 0, 1 - 1e-9)
        if self.failure_chance and not maximize:
            raise ValueError("a failed solve may cost any amount, so failure_chance is for rewards")
        try:
            self._takes_mask = "available" in inspect.signature(function).parameters
        except ValueError:  # some built-in functions have no signature
            self._takes_mask = False

    def solve(self, scores: np.ndarray, available: np.ndarray) -> ArrayLike:
        if self._takes_mask:
            return self.function(scores, available=available)
        if b"\0" in available.tobytes():  # far quicker than `all` on a short mask
            # So bad that any action without these arms beats any action with one.
            # The margin shrinks with tiny scores, which a solver's sums would otherwise lose.
            total = np.abs(scores).sum()
            worst = -self.sign * (2 * total + (min(total, 1.0) or 1.0))
            scores[~available] = np.clip(worst, *self.score_range[:2])
        return self.function(scores)

    def _saved_arguments(self) -> dict[str, Any]:
        stated = {name: vars(self).get(name) for name in ("guarantee", "failure_chance")}
        return {"score_range": self.score_range[:2], **stated}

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
    guarantee: float | None = None,
    failure_chance: float | None = None,
) -> Oracle:
    """An oracle from a plain solver, which runs on the host, one input at a time.

    Args:
        function: Maps NumPy scores [L] to a list of arms. If it has a parameter named `available`,
            it gets the mask [L]; otherwise unavailable arms get a prohibitive score.
        maximize: Whether the solver seeks the greatest total, or the least.
        score_range: (low, high), the scores that it accepts. A policy clips its own to this range.
        guarantee: An approximate solver's ratio to the best total: at most 1, or for the least
            total at least 1. `Problem.with_regret` allows for it.
        failure_chance: The probability that a randomised solver misses that ratio.

    Examples:
        >>> best_two = bb.Oracle.from_function(lambda scores: np.argsort(-scores)[:2])
        >>> best_two([0.1, 0.9, 0.5]).tolist()
        [1, 2]
    """
    return FunctionOracle(function, maximize, score_range, guarantee, failure_chance)


class Matroid(HostOracle):
    """The maximum-weight basis of a matroid, best arm first, by the greedy algorithm.

    This is the oracle of OMM (Kveton et al. 2014).

    Args:
        num_arms: L, the size of the ground set.
        is_independent: Says whether a list of arms is independent. The answer is exact if this
            describes a matroid.
        maximize: Whether the basis with the greatest total is best, or the least.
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
