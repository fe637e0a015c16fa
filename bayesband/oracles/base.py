"""What all oracles share: the public call, built on each one's planned steps."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, check_size, device_of, owned
from bayesband.backend.digest import is_ours
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.backend.state import Plans
from bayesband.graph import Graph
from bayesband.oracles.feasibility import plan_admit, plan_is_a_set
from bayesband.parts.base import Named, refuse_overrides
from bayesband.validation.alignment import (
    POSITIONS,
    Axis,
    beside,
    by_last,
    is_labelled,
    shared_axis,
)
from bayesband.validation.arrays import (
    REAL,
    ArrayLike,
    Range,
    as_finite,
    as_indices,
    as_mask,
    as_numbers,
    check_arms,
)

NOTHING_AVAILABLE = "nothing is feasible: no arm is available"


@routine
def is_available(available: Array, run: int, arm: int) -> bool:
    """`available` is [runs, L], or [runs, 0] where everything is."""
    return available.shape[1] == 0 or available[run, arm]


@routine
def pad_from(action: Array, run: int, length: int) -> None:
    """Pad after `length` arms. What follows the previous action's own arms is already padding."""
    while length < action.shape[1] and action[run, length] >= 0:
        action[run, length] = -1
        length += 1


@routine
def _check_score(
    run: int, arm: int, scores: Array, low: float, high: float, flag: Array, out: Array
) -> None:
    # The solver runs before the flag is read, so it must be given something that it can handle.
    allowed = low <= scores[run, arm] <= high
    out[run, arm] = scores[run, arm] if allowed else min(max(0.0, low), high)
    if not allowed:
        flag[0] = 1


@routine
def _sum_means(run: int, action: Array, means: Array, out: Array) -> None:
    total = 0.0
    for slot in range(action.shape[1]):
        if action[run, slot] >= 0:
            total += means[row_of(means, run), action[run, slot]]
    out[run] = total


class Oracle(Named, ABC):
    """A combinatorial oracle: it finds the feasible set with the greatest, or least, total score.

    `Oracle.from_function` makes one from a plain solver. A subclass defines `plan`.

    Args:
        maximize: Whether the greatest total is best, or the least.
        num_arms: L, or `None` where any number of arms will do.
        score_range: The scores that it accepts. A policy clips its own to this range.
    """

    adds_scores: ClassVar[bool] = True
    """False where only the order of the scores matters, or where a user's code decides."""
    fractional: ClassVar[bool] = False
    """Whether an action is an amount of every arm, and not a list of arms."""
    chooses_nodes: ClassVar[bool] = False
    """Whether an action is a list of nodes, while the arms are edges."""
    takes_most_arms: ClassVar[bool] = False
    """Whether every answer has `most_arms` arms, whatever their scores, if all are available."""
    guarantee: float = 1.0
    """The approximation ratio: an answer's value is no worse than this times the best."""
    failure_chance: float = 0.0
    """The probability that it is."""
    from_function: ClassVar[Callable[..., Oracle]]
    """Set in `oracles/__init__.py`, since it builds a subclass."""

    def __init__(self, maximize: bool, num_arms: int | None, score_range: Range = REAL) -> None:
        self.maximize = bool(maximize)
        self.num_arms = num_arms
        """`None` where any number of arms will do."""
        self.score_range = score_range
        self._plans = Plans(keeps_state=False)

    @property
    def sign(self) -> float:
        """What turns a score into something to maximise."""
        return 1.0 if self.maximize else -1.0

    def __call__(self, scores: ArrayLike, available: ArrayLike | None = None) -> Any:
        """The best action for these scores.

        Args:
            scores: [..., L], one for each arm.
            available: A mask [..., L] of the arms that may be used; by default all. An oracle that
                `chooses_nodes` takes a mask of nodes.

        Returns:
            int64 arms [..., K], padded with -1 in a batch and trimmed for a single input. An oracle
            that `chooses_nodes` gives nodes by label, and a `fractional` one amounts [..., L].
        """
        with self._plans.lock:
            return self.read_action(self._run(scores, available)[1])

    def value(self, action: ArrayLike, means: ArrayLike) -> Tensor:
        """The expected reward or cost of an action, [...].

        Args:
            action: Arms [..., K], padded with -1; or for a `fractional` oracle, amounts [..., L].
            means: [..., L], each arm's mean outcome.
        """
        device = device_of(means, action)
        if is_labelled(means) or is_labelled(action):
            axis = self.axis_for(means)
            means = by_last(means, axis, "means")
            action = by_last(action, axis, "action") if self.fractional else action
        means = as_finite(means, "means")
        self.check_num_arms(means.shape[-1] if means.ndim else 0)
        action = self.as_action(action, means.shape[-1])
        return evaluate_pairs(action, means, device, self.plan_value)

    def axis_for(self, values: Any) -> Axis | None:
        """The order of the arms: that of its own table or graph, or else that of `values`.

        Args:
            values: An `Axis`, or an array [..., L] that may have labels.
        """
        given = values if isinstance(values, Axis) else Axis.of_last(values)
        graph = getattr(self, "graph", None)
        edges = graph.axis_for(given) if isinstance(graph, Graph) else None
        fixed = self.num_arms and Axis.positions(self.num_arms)
        return shared_axis(self._arm_names, edges, fixed or None, given)

    def check_num_arms(self, num_arms: int) -> None:
        """Raise unless this oracle can choose among `num_arms` arms.

        Args:
            num_arms: L, the number of arms.
        """
        if self.num_arms not in (None, num_arms):
            raise ValueError(f"{self!r} chooses among {self.num_arms} arms, not {num_arms}")

    def most_arms(self, num_arms: int) -> int:
        """K: no action has more arms.

        Args:
            num_arms: L, the number of arms.
        """
        return num_arms

    def combines(self, num_arms: int) -> bool:
        """Whether an action's total can be anything but the value of one arm.

        Args:
            num_arms: L, the number of arms.
        """
        return self.fractional or self.most_arms(num_arms) > 1

    def num_choices(self, num_arms: int) -> int:
        """How many things an action is chosen from, and so the width of a mask.

        Args:
            num_arms: L, the number of arms.
        """
        return num_arms

    def as_available(self, available: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """A caller's mask, checked and broadcast.

        Args:
            available: The arms, or the nodes, that may be chosen.
            shape: That of the scores, [..., L].
        """
        return as_mask(available, "available", shape)

    def as_action(self, action: ArrayLike, num_arms: int) -> np.ndarray:
        """A caller's action, checked.

        Args:
            action: Arms or nodes [..., K], or amounts [..., L].
            num_arms: L, the number of arms.
        """
        arms = np.atleast_1d(as_indices(action, "action")).astype(np.int64)
        check_arms(arms, num_arms)
        return arms

    def read_action(self, action: Port) -> Any:
        """A planned action as callers get it.

        Args:
            action: The port of its buffer, [..., K].
        """
        if action.axes > 1 or (arms := action.on_host()).item(-1) >= 0:
            return action.read()
        return action.read(int(arms.argmin()))

    def same_choices(self, other: Oracle) -> bool:
        """False if the two are known to choose from different sets, or in different directions.

        Args:
            other: The oracle to compare with.
        """
        if len({(it.maximize, it.fractional, it.chooses_nodes) for it in (self, other)}) > 1:
            return False
        mine, theirs = self._constraints(), other._constraints()
        # A user's subclass need not keep to the constraints that it inherits.
        if not mine or not theirs or (is_ours(type(self)) and not is_ours(type(other))):
            return True
        return type(other) is type(self) and all(map(np.array_equal, mine, theirs))

    def vouches_for(self, other: Oracle) -> bool:
        """True if all of `other`'s answers are known to be feasible here.

        Args:
            other: The oracle to compare with.
        """
        if other is self:
            return True
        is_alike = type(other) is type(self) and is_ours(type(self))
        return is_alike and bool(self._constraints()) and self.same_choices(other)

    def describe_action(self, action: list[Any]) -> str:
        """A planned action as text, for a message.

        Args:
            action: [K], which may be malformed.
        """
        end = max((slot + 1 for slot, arm in enumerate(action) if arm != -1), default=0)
        return str(action[:end])

    @abstractmethod
    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        """The action [runs, K], padded at its end, for checked `scores` [runs, L].

        `available` is as `is_available` takes it. Where nothing is feasible, set a flag.
        """

    def plan_arms(self, program: Program, action: Tensor) -> Tensor:
        """The arms [runs, N, K] that each `action` [runs, N, K] uses, with -1 for none."""
        return action

    def plan_value(self, program: Program, action: Tensor, means: Tensor) -> Tensor:
        """The value [runs] of `action` [runs, K] under `means` [1 or runs, L]."""
        out = program.buffer()
        program.launch(_sum_means, action, means, out)
        return out

    def plan_feasible(
        self, program: Program, action: Tensor, num_arms: int, allow_fewer: bool
    ) -> Tensor:
        """Whether each `action` [runs, K], in any order, is one of this oracle's choices, [runs].

        There are `num_arms` arms. With `allow_fewer`, an oracle that `takes_most_arms` also accepts
        a part of an answer.
        """
        most = self._most_choices(num_arms)
        least = most if self.takes_most_arms and not allow_fewer else 0
        feasible = plan_is_a_set(program, action, self.num_choices(num_arms), least, most)
        self._plan_constraints(program, action, feasible)
        return feasible

    def plan_admitted(
        self, program: Program, action: Tensor, num_arms: int, allow_fewer: bool
    ) -> Tensor:
        """`action` again, which raises unless `plan_feasible` with `num_arms` and `allow_fewer`."""

        def explain(refused: list[Any]) -> str:
            words = f"the action {self.describe_action(refused)} is not feasible for {self!r}"
            most = self.most_arms(num_arms)
            if self.takes_most_arms and not allow_fewer and sum(i >= 0 for i in refused) < most:
                words += f", which takes {most} arms; to take fewer would dodge their costs"
            return words

        feasible = self.plan_feasible(program, action, num_arms, allow_fewer)
        return plan_admit(program, action, feasible, explain)

    def new_action(self, program: Program, num_arms: int) -> Tensor:
        """An empty action [runs, K], to be filled.

        Args:
            program: The program that holds the buffer.
            num_arms: L, the number of arms.
        """
        return program.buffer(self.most_arms(num_arms), dtype=torch.int64, fill=-1)

    def _run(self, scores: ArrayLike, available: ArrayLike | None) -> tuple[Program, Port]:
        device = device_of(scores)
        if is_labelled(scores) or (available is not None and is_labelled(available)):
            scores, available = self._in_order(scores, available)
        scores = as_numbers(scores, "scores") if device is CPU else scores.detach()
        shape = tuple(scores.shape)
        key = shape, device, available is not None
        program, inputs, mask, action = self._plans.find(key) or self._plans.get(
            key, self._build_call, *key, size=math.prod(shape)
        )
        inputs.write(scores)
        if available is not None:
            mask.write(self.as_available(available, shape))
        program.run()
        return program, action

    def _in_order(self, scores: ArrayLike, available: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        axis = self.axis_for(scores)
        scores = by_last(scores, axis, "scores")
        if self.chooses_nodes:
            return scores, available
        if axis is None or axis.kind == POSITIONS:
            positions = Axis.positions(np.shape(scores)[-1] if np.ndim(scores) else 0)
            axis = shared_axis(positions, self.axis_for(available))
        available = by_last(available, axis, "available")
        is_batch = np.ndim(available) == np.ndim(scores) == 2
        return scores, beside(available, scores, "available") if is_batch else available

    def _constraints(self) -> tuple[ArrayLike, ...]:
        """The numbers that decide what is feasible; none if a user's code decides."""
        return ()

    def _most_choices(self, num_arms: int) -> int:
        return self.most_arms(num_arms)

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        """Clear `feasible` [runs] where a set of the right size breaks another constraint."""

    def _plan_call(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        """As `plan`, for a direct call."""
        return self.plan(program, scores, available)

    def _build_call(
        self, shape: tuple[int, ...], device: torch.device, masked: bool
    ) -> tuple[Program, Port, Port, Port]:
        if not shape or 0 in shape:
            raise ValueError(f"scores must be [..., L], but has shape {shape}")
        batch, num_arms = shape[:-1], shape[-1]
        self.check_num_arms(num_arms)
        program = Program(math.prod(batch), device)
        scores = program.buffer(num_arms)
        available = program.buffer(self.num_choices(num_arms) if masked else 0, dtype=torch.bool)
        low, high, _ = self.score_range

        def error() -> ValueError:
            outside = scores[~((low <= scores) & (scores <= high))]
            return self.score_range.error(f"scores for {type(self).__name__}", float(outside[0]))

        checked = program.map(_check_score, num_arms, scores, low, high, program.flag(error))
        action = self._plan_call(program, checked, available)
        mask = available.view(*batch, available.shape[1])
        return program, Port(scores.view(shape)), Port(mask), Port(action.view(*batch, -1))


def evaluate_pairs(
    action: np.ndarray,
    means: np.ndarray,
    device: torch.device,
    plan: Callable[[Program, Tensor, Tensor], Tensor],
) -> Tensor:
    """The numbers [...] that `plan` makes of checked actions [..., K] and means [..., L]."""
    try:
        batch = np.broadcast_shapes(action.shape[:-1], means.shape[:-1])
    except ValueError:
        raise ValueError(
            f"action has shape {action.shape}, but means has shape {means.shape}"
        ) from None

    if 0 in batch:
        raise ValueError(f"action and means make an empty batch, of shape {batch}")

    def per_run(array: np.ndarray) -> Tensor:
        check_size((*batch, array.shape[-1]), device)
        rows = np.broadcast_to(array, (*batch, array.shape[-1]))
        return owned(rows.reshape(math.prod(batch), array.shape[-1]), device)

    program = Program(math.prod(batch), device)
    table = owned(means[None], device) if means.ndim == 1 else per_run(means)
    values = plan(program, per_run(action), table)
    program.run()
    return values.view(batch)


def as_oracle(oracle: object) -> Oracle:
    if not isinstance(oracle, Oracle):
        raise ValueError(f"oracle must be an object such as TopK(3), not {oracle!r}")
    planned_as: dict[str, str | None] = {"__call__": "plan", "value": "plan_value"}
    refuse_overrides(oracle, planned_as, "give a plain solver to Oracle.from_function")
    return oracle
