"""`ask` and `tell`, for anything that can plan a decision and an update."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition
from bayesband.backend.arrays import allocate, owned
from bayesband.backend.copying import own_attributes, shallow_copy
from bayesband.backend.interrupts import Uninterrupted
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Plans
from bayesband.feedback import Feedback, Played, Total
from bayesband.oracles.base import Oracle
from bayesband.parts.base import Frozen, refuse_overrides
from bayesband.parts.batched import BatchedState
from bayesband.parts.observations import Intake
from bayesband.saving.file import PathLike
from bayesband.saving.savable import checked_like
from bayesband.saving.writer import save
from bayesband.validation.alignment import (
    Axis,
    beside,
    by_last,
    by_slot,
    is_labelled,
    without_labels,
)
from bayesband.validation.arrays import (
    ArrayLike,
    Range,
    as_count,
    as_indices,
    as_numbers,
    as_rounds,
    padded,
)


@routine
def advance(run: int, t: Array, rounds: float) -> None:
    t[run] += rounds


class Learner(Frozen, ABC):
    """Chooses actions from those of `oracle`, and learns from `feedback` on them."""

    _changes = True
    _under_same_lock = ("_state", "_stream")

    def __init__(
        self,
        state: BatchedState,
        oracle: Oracle,
        feedback: Feedback,
        outcome_range: Range,
        seed: int | None,
        rule: Acquisition | None = None,
    ) -> None:
        seed = None if seed is None else as_count(seed, "seed", least=0)
        self._state, self._rule = state, rule
        self.oracle = oracle
        self.feedback = feedback
        self.outcome_range = outcome_range
        self._arms_known = state.num_arms
        self._outcome_width = feedback.outcome_width(state.num_arms)
        self._t = allocate((state.runs,), state.device, fill=1.0)
        self._memory = allocate((state.runs, rule.memory_size if rule else 0), state.device)
        self._stream = Stream(seed, state.runs, state.device)

    @property
    def t(self) -> int:
        """1 + the number of rounds told."""
        return int(self._t[0])

    @property
    def num_arms(self) -> int:
        return self._state.num_arms

    @property
    def device(self) -> torch.device:
        return self._state.device

    @property
    def plans(self) -> Plans:
        return self._state.plans

    @property
    def state(self) -> BatchedState:
        return self._state

    @property
    def stream(self) -> Stream:
        return self._stream

    def ask(self, available: ArrayLike | None = None) -> Any:
        """The action to take now, among the arms that the mask `available` [..., L] allows.

        It comes as the oracle gives it. Only the randomness advances.
        """
        state, masked = self._state, available is not None
        with state.plans.lock:
            program, mask, action, counters = state.plans.get(
                (self, masked), self._build_ask, masked
            )
            if masked:
                shape = *state.batch_shape, state.num_arms
                mask.write(self.oracle.as_available(self._mask_in_order(available), shape))
            position = counters.noted()
            try:
                program.run()
                return self.oracle.read_action(action)
            except BaseException:
                counters.write(position)
                raise

    def tell(self, action: ArrayLike, outcome: ArrayLike) -> None:
        """Learn from one round, or from a log of N rounds along one more leading axis.

        `action` is [..., K], with -1 as padding, and need not come from `ask`. `outcome` is what
        the feedback part describes. If this raises, nothing has changed.
        """
        plans = self._state.plans
        with plans.lock:
            if is_labelled(outcome):
                outcome = self._outcome_in_order(outcome, action, action)
            actions, outcomes = self._as_rounds(action, outcome)
            if (shape := actions.shape)[1]:
                size = actions.size + outcomes.size
                plans.get((self, shape), self.build_tell, shape, size=size)(actions, outcomes)

    def to(
        self,
        device: str | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Move to `device` or `dtype`, in place. The random stream continues where it was."""
        self._state.to(device, dtype)
        return self

    def save(self, path: PathLike) -> None:
        """Write everything, the random stream included, to one file that `load` opens."""
        with self.plans.lock:
            self._follow_state()
            save(self, path)

    def replicate(self, runs: int, device: torch.device, seed: int) -> Self:
        """An independent copy with the batch shape (runs,) and a new stream for each run.

        It has copies of the objects that a user wrote, too.
        """
        with self.plans.lock:
            self._follow_state()
            twin = shallow_copy(self)
            vars(twin).update(own_attributes(self, {}, self._under_same_lock))
            rows = self._state.rows_for(runs, seed)
            twin._state = self._state.select(rows).replicate(runs, device)
            twin._t, twin._memory = (owned(x[rows], device, runs) for x in (self._t, self._memory))
        twin._stream = Stream(seed, runs, device)
        return twin

    def check_planned(self) -> None:
        """Raise unless its planned rounds are what its calls would do."""
        advice = "put that logic in an acquisition or an oracle, or play the rounds in a loop"
        refuse_overrides(self, {"ask": "plan_ask", "tell": "plan_tell"}, advice)

    def arm_names(self, values: Any = None) -> Axis:
        """What the arms go by in a dict or a pandas object such as `values`."""
        graph = getattr(self.oracle, "graph", None)
        own, edges = self._state._arm_names, graph.axis_for(values) if graph else None
        if own is None or not own.has_labels:
            return edges or own or Axis.positions(self.num_arms)
        return own

    def viewing(self, program: Program, view: BatchedState, own_stream: bool = False) -> Self:
        """A copy that decides from `view`, a view of the state for all the program's runs."""
        self._follow_state()
        twin = shallow_copy(self)
        twin._state = view
        if own_stream:
            twin._stream = Stream(0, program.runs, program.device)
            twin._t, twin._memory = program.buffer(), program.buffer(self._memory.shape[1])
            program.dense(lambda: (twin._t.copy_(self._t), twin._memory.copy_(self._memory)))
        return twin

    def planned_ask(self, masked: bool) -> tuple[Program, Port, Port, Port]:
        """The program of `ask`, its mask and action, and its stream's counters."""
        return self.plans.get((self, masked), self._build_ask, masked)

    @abstractmethod
    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        """The action [runs, K]. `available` is as the oracle takes it."""

    def plan_tell(self, program: Program, played: Played, outcome: Tensor) -> None:
        """Learn from N checked rounds, whose `outcome` is [runs, N, M]."""
        self._plan_learning(program, played, outcome)
        program.launch(advance, self._t, float(outcome.shape[1]))

    @abstractmethod
    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None: ...

    def _mask_in_order(self, available: ArrayLike) -> ArrayLike:
        if self.oracle.chooses_nodes or not is_labelled(available):
            return available
        return by_last(available, self.arm_names(available), "available")

    def _outcome_in_order(self, outcome: Any, action: Any, arms: ArrayLike) -> ArrayLike:
        """Numbers by position, for the `arms` that the caller gave as `action`."""
        if isinstance(self.feedback, Total):
            is_log = getattr(action, "ndim", 0) == 2
            outcome = beside(outcome, action, "outcome") if is_log else outcome
        elif self._outcome_width or self.oracle.fractional:
            outcome = by_last(outcome, self.arm_names(outcome), "outcome")
            is_log = getattr(action, "ndim", 0) == getattr(outcome, "ndim", 0) == 2
            outcome = beside(outcome, action, "outcome") if is_log else outcome
        else:
            arms = np.atleast_1d(as_indices(padded(arms, -1), "action"))
            outcome = by_slot(outcome, action, arms, self.arm_names(outcome), "outcome")
        return without_labels(outcome, "outcome")

    def _as_rounds(self, action: ArrayLike, outcome: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """[runs, N, K] and [runs, N, M], with matching shapes."""
        state, width = self._state, self._outcome_width
        is_flat = not (width or state.batch_shape or self.oracle.chooses_nodes)
        try:
            action, given = self._as_arrays(action, outcome)
        except ValueError:
            action, given = self._as_ragged_log(action, outcome)
        if action.ndim == 1 and action.shape == given.shape and action.size and is_flat:
            return action[None, None], given[None, None]
        outcome = given
        if width == 1 and outcome.ndim < action.ndim:
            outcome = outcome[..., None]
        actions = as_rounds(action, state.batch_shape, "action")
        outcomes = as_rounds(outcome, state.batch_shape, "outcome")
        if outcomes.shape != (actions.shape if width is None else (*actions.shape[:2], width)):
            raise ValueError(
                f"action has shape {action.shape}, but outcome has shape {given.shape}; "
                f"{self.feedback!r} takes {self.feedback.takes}"
            )
        # Choosing nothing is a round too. Cascades are of every length, so they share a few plans.
        slots = actions.shape[2]
        if slots == 0 or self.oracle.chooses_nodes:
            padding = (0, 0), (0, 0), (0, (1 << slots.bit_length()) - slots)
            actions = np.pad(actions, padding, constant_values=-1)
            outcomes = outcomes if width else np.pad(outcomes, padding)
        return actions, outcomes

    def _as_arrays(self, action: ArrayLike, outcome: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        if self.oracle.fractional:
            if is_labelled(action):
                action = by_last(action, self.arm_names(action), "action")
            return self.oracle.as_action(action, self.num_arms), as_numbers(outcome, "outcome")
        return as_indices(action, "action"), as_numbers(outcome, "outcome")

    def _as_ragged_log(
        self, action: ArrayLike, outcome: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rounds of different lengths. A missing outcome becomes NaN, which is refused later."""
        if self.oracle.fractional:
            return self._as_arrays(action, outcome)
        outcome = outcome if self._outcome_width else padded(outcome, np.nan)
        arms, values = self._as_arrays(padded(action, -1), outcome)
        is_paired = arms.shape == values.shape and not self._outcome_width
        if is_paired and (stray := (arms == -1) & ~np.isnan(values)).any():
            raise ValueError(f"round {np.argwhere(stray)[0, 0]} has more outcomes than arms")
        return arms, values

    def _saved_arguments(self) -> dict[str, Any]:
        return {"seed": 0}  # the stream's position is part of the state

    def _saved_state(self) -> dict[str, Any]:
        state, kept = super()._saved_state(), self._memory_in_state()
        if kept is not None and (self._memory.numel() or kept.any()):
            state["memory"] = kept
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        is_own = self._memory_in_state() is None
        super()._restore(state if is_own else state | {"memory": self._memory})
        if (kept := self._memory_in_state()) is not None and state["memory"].numel():
            kept.copy_(checked_like(kept, state["memory"], "memory"))

    def _memory_in_state(self) -> Tensor | None:
        return None if self._rule is None else self._rule.memory_in(self._state)

    def _reseed(self, seed: int) -> None:
        self._stream = Stream(seed, self._state.runs, self.device)
        self.plans.clear()

    def _follow_state(self) -> None:
        """The state can be moved or grown on its own, which drops all plans and so leads here."""
        if self.num_arms != self._arms_known:
            raise ValueError(
                f"the posterior now has {self.num_arms} arms, but its policy has "
                f"{self._arms_known}; add arms through the policy's add_arms"
            )
        if self._t.device != self.device:
            with Uninterrupted():
                tables = self._t, self._memory, self._stream.counters
                self._t, self._memory, self._stream.counters = (
                    owned(x, self.device) for x in tables
                )

    def _guard_of_state(self) -> Plans:
        return self.plans

    def _build_ask(self, masked: bool) -> tuple[Program, Port, Port, Port]:
        self._follow_state()
        batch_shape = self._state.batch_shape
        program = Program(math.prod(batch_shape), self.device)
        width = self.oracle.num_choices(self.num_arms) if masked else 0
        available = program.buffer(width, dtype=torch.bool)
        action = self.plan_ask(program, available)
        mask = available.view(*batch_shape, available.shape[1])
        return program, Port(mask), Port(action.view(*batch_shape, -1)), Port(self._stream.counters)

    def build_tell(self, shape: tuple[int, ...], rows: Tensor | None = None) -> Intake:
        """What takes in actions of this `shape`. `rows` is as in `Played`."""

        def plan(program: Program, action: Tensor, arms: Tensor, outcome: Tensor) -> None:
            self.plan_tell(program, Played.of(program, action, arms)._replace(rows=rows), outcome)

        self._follow_state()
        plan_arms = self.oracle.plan_arms if self.oracle.fractional else None
        return Intake(self._state, shape, self.outcome_range, plan, self._outcome_width, plan_arms)
