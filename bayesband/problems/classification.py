"""A table of contexts with every arm's reward, played as a contextual bandit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, check_size, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.oracles.top_k import TopK
from bayesband.policies.learner import Learner
from bayesband.problems.base import Problem, Turn, by_oracle, plan_pick, refuse_position_based
from bayesband.problems.ledger import plan_shortfall
from bayesband.problems.replay import pick_row
from bayesband.validation.alignment import Axis, beside
from bayesband.validation.arrays import BINARY, ArrayLike, Range, as_finite, as_indices
from bayesband.validation.encoding import learn_encoding
from bayesband.validation.labels import as_labels


@routine
def _read_row(run: int, column: int, keys: Array, table: Array, out: Array) -> None:
    out[run, column] = table[pick_row(run, keys, table.shape[0]), column]


@routine
def _first_click(run: int, action: Array, likes: Array, value: Array, clicks: Array) -> None:
    value[run] = 0.0
    for slot in range(action.shape[1]):
        is_read = action[run, slot] >= 0 and value[run] == 0.0
        clicks[run, slot] = likes[run, action[run, slot]] if is_read else 0.0
        value[run] += clicks[run, slot]


class Classification(Problem):
    """A contextual bandit from a table: each round is a row, drawn at random with replacement.

    A policy sees the row's context if its posterior takes one, or if its own `ask` has a parameter
    `context`; otherwise it plays blind. It is told the rewards of its own arms only.
    Regret is against the row's best action.

    Args:
        contexts: [N, c]: numbers, a DataFrame that may have text columns, or a sparse matrix.
        rewards: [N, L], or a label for each row, [N]. Each distinct label is then an arm, in sorted
            order, which pays 1 in its own rows and 0 in the others.
        oracle: The feasible actions; by default `TopK(1)`.
        feedback: What a policy sees; by default `SemiBandit()`. Under `Cascade()` the rewards must
            be 0 or 1, and a list is worth 1 if it holds a 1.
        features: What a policy may know about the arms in advance, [L, d].
        comparators: Fixed policies, in a list or by name in a dict. Regret is then against the one
            that does best over the table, and may be negative. Each is its choices for all rows,
            [N] or [N, K], or a function of `contexts` that gives those, such as a classifier's
            `predict`. Choices are labels where the arms have any.

    Attributes:
        labels: The arms' labels [L], or `None` where they are just their numbers.

    Examples:
        >>> ages, tastes = [[15], [25], [60], [70]], ["pop", "pop", "jazz", "jazz"]
        >>> problem = bb.problems.Classification(ages, tastes, comparators={"pop": ["pop"] * 4})
        >>> problem.labels, problem.comparator
        (('jazz', 'pop'), "the given policy 'pop'")
    """

    comparator = "each row's best action"
    context_size: int

    def __init__(
        self,
        contexts: ArrayLike,
        rewards: ArrayLike,
        oracle: Oracle | None = None,
        feedback: Feedback | None = None,
        *,
        features: ArrayLike | None = None,
        comparators: Sequence[Any] | Mapping[Any, Any] | None = None,
    ) -> None:
        oracle = TopK(1) if oracle is None else as_oracle(oracle)
        columns, table = learn_encoding(contexts, "contexts")
        table = as_finite(table, "contexts")
        if table.ndim != 2 or table.size == 0:
            raise ValueError(f"contexts must be [N, c], but has shape {table.shape}")
        names, matrix = _as_rewards(beside(rewards, contexts, "rewards"), oracle)
        if len(matrix) != len(table):
            raise ValueError(f"contexts has {len(table)} rows, but rewards has {len(matrix)}")
        reach = Range.spanning(matrix)
        super().__init__(matrix.shape[1:], oracle, feedback, reach, features, names)
        if self.feedback.by_position and not (reach == BINARY and self.oracle.maximize):
            raise ValueError(f"under {self.feedback!r} the rewards are clicks, 0 or 1, to maximise")
        refuse_position_based(self.feedback)
        self.num_rows, self.context_size = table.shape
        self.labels = tuple(names.names) if names and names.has_labels else None
        self._context_names = columns
        self._contexts, self._rewards = (owned(it.astype(float), CPU) for it in (table, matrix))
        self._rival = None if comparators is None else self._best_of(comparators, contexts)

    def check_learner(self, learner: Learner) -> None:
        super().check_learner(learner)
        state: Any = learner._state
        if not (learner.takes_context and hasattr(state, "context_size")):
            return
        if state.context_size != self.context_size:
            raise ValueError(
                f"its context_size is {state.context_size}, but the problem's is "
                f"{self.context_size}, counting an indicator for each level of a text column"
            )
        mine, theirs = (_column_names(it._context_names) for it in (self, state))
        if mine and theirs and mine != theirs:
            raise ValueError("its context has other columns than the problem's, or another order")

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        rewards = self._plan_row(program, turn.keys, self._rewards)
        value, clicks = self._plan_value(program, turn.action, rewards)
        if self._rival is not None:
            best = self._plan_row(program, turn.keys, self._rival).view(-1)
        elif clicks is None:
            best = self._plan_best(program, rewards)
        else:
            action = self.oracle.plan(program, rewards, program.buffer(0, dtype=torch.bool))
            best = self._plan_value(program, action, rewards)[0]
        plan_shortfall(program, best, value, self.oracle.sign, turn.regret)
        return plan_pick(program, turn.arms, rewards) if clicks is None else clicks

    def _plan_context(self, program: Program, keys: Tensor) -> Tensor:
        return self._plan_row(program, keys, self._contexts)

    def _plan_row(self, program: Program, keys: Tensor, table: Tensor) -> Tensor:
        return program.map(_read_row, table.shape[1], keys, program.constant(table))

    def _plan_value(
        self, program: Program, action: Tensor, rewards: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """What an action is worth, [runs], and its clicks [runs, K] if it is read by position."""
        if not self.feedback.by_position:
            return self.oracle.plan_value(program, action, rewards), None
        value, clicks = program.buffer(), program.buffer(action.shape[1])
        program.launch(_first_click, action, rewards, value, clicks)
        return value, clicks

    def _best_of(self, comparators: Any, contexts: ArrayLike) -> Tensor:
        """The values [N, 1] of the best of them, which `comparator` then names."""
        if not isinstance(comparators, Mapping | list | tuple) or not comparators:
            raise ValueError("comparators must be a list or a dict of at least one policy")
        named = comparators if isinstance(comparators, Mapping) else dict(enumerate(comparators))
        values = {name: self._values_of(it, contexts, name) for name, it in named.items()}
        best = max(values, key=lambda name: self.oracle.sign * float(values[name].sum()))
        self.comparator = (
            f"the best of {len(named)} given policies, {best!r}"
            if len(named) > 1
            else f"the given policy {best!r}"
        )
        return values[best].view(-1, 1)

    def _values_of(self, policy: Any, contexts: ArrayLike, name: Any) -> Tensor:
        who, oracle = f"comparator {name!r}", self.oracle
        choices = beside(policy(contexts) if callable(policy) else policy, contexts, who)
        if oracle.fractional:
            table = oracle.as_action(choices, self.num_arms)
        elif self.labels is not None:
            choices = choices.to_numpy() if hasattr(choices, "iloc") else choices
            table = as_indices(as_labels(self.labels, self.num_arms).indices(choices), who)
        else:
            table = as_indices(choices, who)
        if table.ndim not in (1, 2) or len(table) != self.num_rows:
            raise ValueError(
                f"{who} has shape {table.shape}, but needs a choice for each of the "
                f"{self.num_rows} rows"
            )
        program = Program(self.num_rows, CPU)
        action = owned(table.reshape(self.num_rows, -1), CPU)
        action = oracle.plan_admitted(program, action, self.num_arms, allow_fewer=True)
        values = self._plan_value(program, action, self._rewards)[0]
        try:
            program.run()
        except (ValueError, IndexError) as error:
            raise ValueError(f"{who} makes a choice that is not feasible: {error}") from None
        return values


def _as_rewards(rewards: ArrayLike, oracle: Oracle) -> tuple[Axis | None, np.ndarray]:
    """The arms' names, and [N, L]."""
    if np.ndim(rewards) == 1:
        return _indicators(rewards)
    names, rewards = by_oracle(rewards, oracle, "rewards")
    matrix = as_finite(rewards, "rewards")
    if matrix.ndim != 2 or matrix.shape[1] < 2:
        raise ValueError(
            f"rewards must be [N, L] for at least two arms, or a flat list of N labels, "
            f"but has shape {matrix.shape}"
        )
    return names, matrix


def _indicators(labels: Any) -> tuple[Axis | None, np.ndarray]:
    import pandas as pd

    codes, distinct = pd.factorize(
        pd.Series(labels.cpu() if isinstance(labels, Tensor) else labels), sort=True
    )
    if (codes < 0).any():
        raise ValueError(f"rewards has no label in row {np.argmax(codes < 0)}")
    classes = distinct.tolist()
    if any(isinstance(label, float) and not label.is_integer() for label in classes):
        raise ValueError("rewards is a flat list, and so holds labels, but some are fractions")
    classes = [int(label) if isinstance(label, float | bool) else label for label in classes]
    check_size((len(codes), len(classes)), CPU)
    names = None if classes == list(range(len(classes))) else as_labels(classes, len(classes)).axis
    return names, codes[:, None] == np.arange(len(classes))


def _column_names(axis: Axis | None) -> list[Any] | None:
    return list(getattr(axis, "encoded_names", axis.names)) if axis and axis.has_labels else None
