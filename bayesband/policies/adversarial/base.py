"""What the adversarial learners share: outcomes are weighed by the probabilities of their asks."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.interrupts import Uninterrupted
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Change
from bayesband.feedback import SemiBandit
from bayesband.oracles.base import Oracle
from bayesband.parts.observations import CheckedUpdate, Played
from bayesband.policies.adversarial.asks import Ask
from bayesband.policies.adversarial.estimates import Estimates, estimate, note_asleep
from bayesband.policies.inputs import as_request, as_told
from bayesband.policies.learner import NO_REQUEST, Learner
from bayesband.validation.arrays import REAL, UNIT, ArrayLike, check_arms

_NUMBER = "_bayesband_ask"
"""The attribute by which an action that is told as it was given leads to its own ask."""


@routine
def _rewind(run: int, place: Array) -> None:
    place[run] = 0


@routine
def _next_round(
    run: int, log: Array, values: Array, place: Array, going: Array, arms: Array, outcome: Array
) -> None:
    for slot in range(log.shape[2]):
        arms[run, 0, slot] = log[run, place[run], slot]
        outcome[run, 0, slot] = values[run, place[run], slot]
    place[run] += 1
    going[run] = place[run] < log.shape[1]


def refuse_nodes(oracle: Oracle) -> None:
    if oracle.chooses_nodes:
        raise ValueError(f"an action's value must be a sum, which it is not under {oracle!r}")


class AdversarialLearner(Learner):
    """A subclass defines `_plan_choice` and `_plan_weights`, and may keep more in `_plan_refresh`.

    Args:
        state: What it learns.
        oracle: Gives the feasible actions, and whether outcomes are gains or losses.
        learn_scale: Whether outcomes are in any unit, and not in [0, 1].
        seed: Starts its random stream.
    """

    _state: Estimates
    learn_scale: bool | None = None
    """True or `None`, so that a file may lack it."""

    def __init__(
        self, state: Estimates, oracle: Oracle, learn_scale: bool | None, seed: int | None
    ) -> None:
        refuse_nodes(oracle)
        oracle.check_num_arms(state.num_arms)
        super().__init__(state, oracle, SemiBandit(), REAL if learn_scale else UNIT, seed)
        if learn_scale:
            self.learn_scale = True
        state._arm_names = oracle._arm_names
        self._width = oracle.most_arms(state.num_arms)
        self._column_of = np.arange(state.num_arms)
        """Where the state has each arm, or -1 if no action has it."""
        self._baseline, self._sizes_differ = float(oracle.maximize), not oracle.takes_most_arms

    @abstractmethod
    def _plan_choice(self, program: Program, available: Tensor) -> Tensor:
        """The action [runs, K]."""

    @abstractmethod
    def _plan_weights(self, program: Program, arms: Tensor, available: Tensor) -> Tensor:
        """What the outcomes of `arms` [runs, K] count for, and then any other memo, [runs, .]."""

    def _plan_refresh(self, program: Program) -> None:
        """Follow the estimates, which have just changed. The clock has not yet advanced."""

    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        program.once((self, "available"), lambda: available)
        return self._plan_choice(program, available)

    def plan_memo(self, program: Program, action: Tensor) -> Tensor:
        return self._plan_memo_of(program, self.oracle.plan_arms(program, action[:, None])[:, 0])

    def _plan_memo_of(self, program: Program, arms: Tensor) -> Tensor:
        available = program.once((self, "available"), lambda: program.buffer(0, dtype=torch.bool))
        return self._plan_weights(program, arms, available)

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        memo, state = played.memo, self._state
        if memo is None:
            memo = self._plan_memo_of(program, played.arms[:, 0])[:, None]
        self._plan_estimate(program, (played.arms, outcome, memo), state.gains, state.scale)
        self._plan_refresh(program)

    def _plan_estimate(self, program: Program, told: tuple[Tensor, ...], *state: Tensor) -> None:
        settings = self.oracle.sign, self._baseline, bool(self.learn_scale), self._sizes_differ
        program.launch(estimate, told, program.constant(self._column_of), settings, self._t, *state)

    def ask(self, available: ArrayLike | None = None) -> Tensor:
        """The action to take now. Its probabilities are kept until it is told.

        Args:
            available: A mask [..., L] of the arms that may be used.
        """
        with self._state.plans.lock:
            request = NO_REQUEST if available is None else as_request(self, available)
            if request.users is not None:
                raise ValueError("available must be one mask [L]; ask once for each user")
            is_masked = request.mask is not None
            call = self._state.plans.get((self, "ask", is_masked), _PlannedAsk, self, is_masked)
            return call(request.mask)

    def tell(self, action: ArrayLike, outcome: ArrayLike) -> None:
        """Learn from one round, or from a log of N. If this raises, nothing has changed.

        Asks may be told in any order, or never. Outcomes are weighed by the probabilities at the
        time of asking, and by the present ones if the action is of no open ask. If it is of
        several, the tensor that `ask` gave leads to its own, and other input to the next in order.

        Args:
            action: [..., K] or [N, ..., K], in any order and with -1 as padding.
            outcome: A value for each of its arms, in the same shape.
        """
        state = self._state
        with state.plans.lock:
            arms, outcomes = self._in_order(*as_told(self, action, outcome))
            hint = getattr(action, _NUMBER, None)
            if arms.shape[1] == 1 and None not in (numbers := self._find(arms, hint)):
                update = self._update_for(numbers)
                with Uninterrupted():
                    return self._tell_round(update, arms, outcomes, numbers)
            with Change(state):
                state.back_up(self._t, self._stream.counters)
                state.back_up(*(vars(state)[name] for name in state._per_run))
                if arms.shape[1] > 1 and not state.asks:
                    self._check_unasked(arms)
                    key, size = (self, "log", arms.shape), 2 * arms.size
                    log = state.plans.get(key, self._build_log, arms.shape, size=size)
                    return log(arms, outcomes)
                vars(state)["asks"] = state.asks.copy()
                for n in range(arms.shape[1]):
                    numbers = self._find(own := arms[:, n : n + 1], None)
                    self._tell_round(self._update_for(numbers), own, outcomes[:, n, None], numbers)

    def _build_log(self, shape: tuple[int, ...]) -> CheckedUpdate:
        """Rounds [runs, N, K] of no ask, each weighed by the probabilities that the last left."""
        self._follow_state()

        def plan(program: Program, played: Played, outcomes: Tensor) -> None:
            place, going = program.buffer(dtype=torch.int64), program.buffer(dtype=torch.bool)
            arms, outcome = (
                program.buffer(1, shape[2], dtype=it.dtype) for it in (played.arms, outcomes)
            )
            program.launch(_rewind, place)
            with program.loop(going):
                program.launch(_next_round, played.arms, outcomes, place, going, arms, outcome)
                self.plan_tell(program, Played(arms), outcome)

        return CheckedUpdate(self._state, shape, self.outcome_range, plan)

    def _in_order(self, actions: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Checked arms [runs, N, K], sorted as an `Ask` has them, and their outcomes."""
        if self.oracle.fractional:
            actions = np.where(actions != 0, np.arange(self.num_arms), -1)
        if (missing := self._width - actions.shape[2]) > 0:
            blank = np.full((*actions.shape[:2], missing), -1)
            actions, outcomes = (np.concatenate([blank, it], 2) for it in (actions, outcomes))
        order = actions.argsort()
        order += np.arange(0, order.size, order.shape[2]).reshape(*order.shape[:2], 1)
        arms, outcomes = actions.take(order), outcomes.take(order)
        if missing < 0:
            self._check_unasked(arms)
            arms, outcomes = arms[..., -self._width :], outcomes[..., -self._width :]
        return arms, outcomes

    def _check_unasked(self, arms: np.ndarray) -> None:
        """Raise unless sorted `arms` [runs, N, .] have probabilities by which to be weighed."""
        check_arms(arms, self.num_arms)
        repeats = (arms[..., 1:] == arms[..., :-1]) & (arms[..., 1:] >= 0)
        if repeats.any() or (arms[..., : -self._width] >= 0).any():
            raise ValueError(f"an action must have at most {self._width} arms, all distinct")

    def _find(self, arms: np.ndarray, hint: int | None) -> list[Any]:
        find = self._state.asks.find
        return [find(run, tuple(own), hint) for run, (own,) in enumerate(arms.tolist())]

    def _update_for(self, numbers: list[Any]) -> _PlannedTell:
        asks = self._state.asks
        is_masked = any(n is not None and asks[n].asleep is not None for n in numbers)
        return self._state.plans.get((self, "tell", is_masked), _PlannedTell, self, is_masked)

    def _tell_round(
        self, update: _PlannedTell, arms: np.ndarray, outcomes: np.ndarray, numbers: list[Any]
    ) -> None:
        asks = self._state.asks
        if None in numbers:
            self._check_unasked(arms)
        update(arms, outcomes, [None if n is None else asks[n] for n in numbers])
        for number in numbers:
            if number is not None:
                asks.close(number)


class _PlannedAsk:
    """One action for each run, which enters the record of open asks."""

    def __init__(self, learner: AdversarialLearner, is_masked: bool) -> None:
        learner._follow_state()
        self._state, self._oracle = state, oracle = learner._state, learner.oracle
        self._program = program = Program(state.runs, state.device)
        self._mask = Port(program.buffer(is_masked * state.num_arms, dtype=torch.bool))
        action = learner.plan_ask(program, self._mask.tensor)
        arms = oracle.plan_arms(program, action[:, None])[:, 0]
        self._arms, self._memo = Port(arms), Port(learner._plan_memo_of(program, arms))
        self._action = Port(action.view(*state.batch_shape, -1))
        self._counters = Port(learner._stream.counters)

    def __call__(self, mask: np.ndarray | None) -> Tensor:
        """If anything fails, the stream is where it was."""
        position, asks = self._counters.noted(), []
        try:
            if mask is not None:
                self._mask.write(mask)
            self._program.run()
            action, memos = self._oracle.read_action(self._action), self._memo.on_host()
            setattr(action, _NUMBER, self._state.asks.count)
            for run, arms in enumerate(self._arms.on_host()):
                order, memo = arms.argsort(), memos[run].copy()
                memo[: len(arms)] = memo[order]
                asleep = None if mask is None else ~mask[run % len(mask)]
                asks.append(Ask(tuple(arms[order].tolist()), memo, asleep))
            self._state.asks.add(asks)
            return action
        except BaseException:
            self._counters.write(position)
            raise


class _PlannedTell:
    """One round of each run, with the memo of its ask or else one of the present."""

    def __init__(self, learner: AdversarialLearner, is_masked: bool) -> None:
        learner._follow_state()
        state, self._column_of = learner._state, learner._column_of
        self._present = program = Program(state.runs, state.device)
        self._arms = Port(program.buffer(learner._width, dtype=torch.int64))
        self._present_memo = Port(memo := learner._plan_memo_of(program, self._arms.tensor))
        self._memo = Port(program.buffer(memo.shape[1]))
        self._asleep = Port(program.buffer(state.asleep.shape[1])) if is_masked else None

        def plan(change: Program, played: Played, outcome: Tensor) -> None:
            if self._asleep is not None:
                lanes = state.asleep.shape[1]
                change.launch(note_asleep, self._asleep.tensor, state.asleep, lanes=lanes)
            learner.plan_tell(change, played._replace(memo=self._memo.tensor[:, None]), outcome)

        shape = state.runs, 1, learner._width
        self._update = CheckedUpdate(state, shape, learner.outcome_range, plan)

    def __call__(self, arms: np.ndarray, outcomes: np.ndarray, asks: list[Ask | None]) -> None:
        if any(ask is None for ask in asks):
            self._arms.write(arms[:, 0])
            self._present.run()
            present = self._present_memo.on_host()
        memos = [present[run] if ask is None else ask.memo for run, ask in enumerate(asks)]
        self._memo.write(memos[0] if len(memos) == 1 else np.stack(memos))
        if self._asleep is not None:
            asleep, is_kept = np.zeros(self._asleep.tensor.shape), self._column_of >= 0
            for run, ask in enumerate(asks):
                if ask is not None and ask.asleep is not None:
                    asleep[run, self._column_of[is_kept]] = ask.asleep[is_kept]
            self._asleep.write(asleep)
        self._update(arms, outcomes)
