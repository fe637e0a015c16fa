"""What all problems share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.digest import is_ours
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine, row_of
from bayesband.feedback import ClickFeedback, Feedback, Played, Total, as_feedback
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.oracles.feasibility import plan_admit
from bayesband.parts.base import Named
from bayesband.policies.learner import Learner
from bayesband.posteriors.base import Posterior
from bayesband.validation.alignment import (
    Axis,
    by_last,
    by_rows,
    is_labelled,
    row_names,
    shared_axis,
    with_shared_axis,
)
from bayesband.validation.arrays import ArrayLike, Range, as_finite

# Two equally good actions can differ by this much, from summing in another order.
_ROUNDING = 1e-14


@routine
def add_shortfall(run: int, best: Array, value: Array, sign: float, regret: Array) -> None:
    shortfall = sign * (best[row_of(best, run)] - value[run])
    if abs(shortfall) > _ROUNDING * abs(value[run]):
        regret[run] += shortfall


@routine
def _pick(run: int, slot: int, arms: Array, row: Array, out: Array) -> None:
    if arms[run, slot] >= 0:
        out[run, slot] = row[run, arms[run, slot]]


def plan_pick(program: Program, arms: Tensor, row: Tensor) -> Tensor:
    """The entries of `row` [runs, L] at `arms` [runs, M]."""
    return program.map(_pick, arms.shape[1], arms, row)


class Turn(NamedTuple):
    """One simulated round, as a problem sees it."""

    action: Tensor  # [runs, K], from the policy
    arms: Tensor  # [runs, M], whose outcomes the feedback needs
    keys: Tensor  # [runs], the same whichever policy plays
    regret: Tensor  # [runs], the total so far


class Problem(Named, ABC):
    """True values, the feasible actions, and the feedback that a policy would really get.

    `features` [L, d] or [runs, L, d] are what a policy may know about the arms in advance.
    Tables about the arms are matched with the true values by label.
    """

    comparator = "the oracle's answer on the true means"
    chooses_nodes = False
    weights: Tensor | None = None
    prior: Posterior | None = None
    """What a policy may believe about the means in advance."""

    def __init__(
        self,
        shape: tuple[int, ...],
        oracle: Oracle,
        feedback: Feedback | None,
        outcome_range: Range,
        features: ArrayLike | None,
        names: Axis | None = None,
    ) -> None:
        """`shape` is that of the true values: [L], or [runs, L] for a world per run.

        `names` are their labels, if they had any.
        """
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(f"true values must be [L] or [runs, L], but have shape {shape}")
        self.num_arms = shape[-1]
        self.runs = shape[0] if len(shape) == 2 else None
        as_oracle(oracle).check_num_arms(self.num_arms)
        if oracle.chooses_nodes and not self.chooses_nodes:
            raise ValueError("to choose nodes, use problems.Influence or problems.Coverage")
        self._arm_names = names = shared_axis(names, oracle._arm_names, row_names(features))
        self.oracle, self.feedback = oracle.arranged(names), as_feedback(feedback)
        self.outcome_range = outcome_range
        self.features = None if features is None else self._as_features(features)

    def check_learner(self, learner: Learner) -> None:
        """Raise if `learner` was built for another problem, where its regret would mean nothing."""
        if learner.num_arms != self.num_arms:
            raise ValueError(f"it has {learner.num_arms} arms, but the problem has {self.num_arms}")
        own, theirs = self._arm_names, learner.arm_names()
        if own and own.has_labels and theirs.has_labels and own.conflicts_with(theirs):
            raise ValueError("its arms have other labels than the problem's, or another order")
        if not self.oracle.same_choices(learner.oracle):
            raise ValueError(f"it uses {learner.oracle!r}, but the problem uses {self.oracle!r}")
        if isinstance(self.feedback, ClickFeedback) and learner.feedback.outcome_width(1):
            raise ValueError(f"it uses {learner.feedback!r}, but the problem gives only clicks")
        needs_each_arm = self.oracle.combines(self.num_arms) and not isinstance(
            learner.feedback, Total
        )
        if isinstance(self.feedback, Total) and needs_each_arm:
            raise ValueError(f"it uses {learner.feedback!r}, but the problem gives only totals")
        if not learner.outcome_range.covers(self.outcome_range):
            raise ValueError(
                f"its outcomes must be {learner.outcome_range}, "
                f"but the problem's can be {self.outcome_range}"
            )

    def plan_play(self, program: Program, learner: Learner, world: Stream, regret: Tensor) -> None:
        """One round: the learner acts, the world answers, and the learner is told."""
        played, _, outcome = self._plan_turn(program, learner, world, regret)
        learner.plan_tell(program, played, outcome)

    def plan_arms(self, program: Program, action: Tensor, keys: Tensor) -> Tensor:
        """The arms [runs, 1, M] that `action` [runs, K] sets off in this round's world."""
        return self.oracle.plan_arms(program, action[:, None])

    @abstractmethod
    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        """Add the action's shortfall to the regret, and return the arms' outcomes [runs, M]."""

    def _plan_turn(
        self, program: Program, learner: Learner, world: Stream, regret: Tensor
    ) -> tuple[Played, Tensor, Tensor]:
        """What was played, the arms [runs, M] that it revealed, and its outcome [runs, 1, .]."""
        feedback, keys = learner.feedback, world.plan_keys(program)
        action = learner.plan_ask(program, program.buffer(0, dtype=torch.bool))
        action = self._plan_admitted(program, learner, action)
        played = Played.of(program, action[:, None], self.plan_arms(program, action, keys))
        revealed = feedback.plan_revealed(program, played.arms, self.num_arms)[:, 0]
        values = self.plan_round(program, Turn(action, revealed, keys, regret))
        return played, revealed, feedback.plan_outcome(program, played, values)[:, None]

    def _plan_admitted(self, program: Program, learner: Learner, action: Tensor) -> Tensor:
        """`action`, which raises unless it is feasible. A forbidden one could beat the best."""
        oracle = self.oracle
        if is_ours(type(learner)) and oracle.vouches_for(learner.oracle):
            return action
        # To leave an arm out is a mere loss only where no arm can have a harmful mean.
        allow_fewer = min(oracle.sign * end for end in self._mean_bounds()) >= 0

        def explain(refused: list[Any]) -> str:
            named = oracle.describe_action(refused)
            words = f"the action {named} is not feasible for the problem's {oracle!r}"
            most = oracle.most_arms(self.num_arms)
            if oracle.takes_most_arms and not allow_fewer and sum(i >= 0 for i in refused) < most:
                words += f", which takes {most} arms; to take fewer would dodge their costs"
            return words

        feasible = oracle.plan_feasible(program, action, self.num_arms, allow_fewer)
        return plan_admit(program, action, feasible, explain)

    def _mean_bounds(self) -> tuple[float, float]:
        """No arm's mean is ever outside these."""
        return self.outcome_range.low, self.outcome_range.high

    def _plan_regret(self, program: Program, turn: Turn, best: Tensor, value: Tensor) -> None:
        """`best` is [1 or runs] and `value` is [runs]."""
        program.launch(add_shortfall, program.rows(best), value, self.oracle.sign, turn.regret)

    def _by_arm(self, values: ArrayLike, name: str) -> ArrayLike:
        """`values` [..., L] in the order of the true values."""
        if self._arm_names is None and is_labelled(values):
            self._arm_names = shared_axis(Axis.positions(self.num_arms), Axis.of_last(values))
        return by_last(values, self._arm_names, name)

    def _as_features(self, features: ArrayLike) -> Tensor:
        if row_names(features):
            features = by_rows(features, self._arm_names, "features")
        self._feature_names, (features,) = with_shared_axis(features=features)
        features = as_finite(features, "features")
        if features.ndim not in (2, 3) or features.shape[-2] != self.num_arms:
            raise ValueError(f"features has shape {features.shape}, for {self.num_arms} arms")
        return owned(features, CPU)

    def __repr__(self) -> str:
        parts = [f"{self.num_arms:,} arms", repr(self.oracle), repr(self.feedback)]
        if self.features is not None:
            parts.append(f"num_features={self.features.shape[-1]}")
        for name in ("num_rows", "period", "runs"):
            if value := getattr(self, name, None):
                parts.append(f"{name}={value}")
        return f"{type(self).__name__}({', '.join(parts)})"


def by_oracle(values: ArrayLike, oracle: Oracle, name: str) -> tuple[Axis | None, ArrayLike]:
    """True values [..., L] and their labels. Those of a graph's edges are put in its order."""
    graph = getattr(oracle, "graph", None)
    names = (graph.axis_for(values) if graph else None) or Axis.of_last(values)
    return names, by_last(values, names, name)


def as_table(values: np.ndarray) -> Tensor:
    """True values [L] or [runs, L] as [1 or runs, L]."""
    return owned(np.atleast_2d(values), CPU)


def refuse_clicks(feedback: Feedback | None) -> None:
    """For a problem in which an action is worth the sum of its arms."""
    if isinstance(feedback, ClickFeedback):
        raise ValueError("the value of a list under clicks is not a sum; use problems.Ranking")


def as_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must come from bayesband.problems, not be {problem!r}")
    return problem
