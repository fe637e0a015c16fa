"""What all learners share: a clock, a random stream, and calls that are planned once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition
from bayesband.acquisition.guarded import GuardedThompson
from bayesband.backend.arrays import allocate, as_tensor, owned
from bayesband.backend.copying import own_attributes, shallow_copy
from bayesband.backend.interrupts import Uninterrupted
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Plans
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle
from bayesband.parts.base import Frozen
from bayesband.parts.batched import BatchedState
from bayesband.parts.observations import CheckedUpdate, Played
from bayesband.posteriors.linear.context import Context, is_small_product
from bayesband.saving.file import PathLike
from bayesband.saving.savable import checked_like
from bayesband.saving.writer import save
from bayesband.validation.alignment import Axis
from bayesband.validation.arrays import Range, as_count, as_finite

# Users are served in groups that are large enough for a quick product, or that fill the card.
_SCORES_PER_GROUP = {"cpu": 1 << 20, "cuda": 1 << 25}
_NUMBERS_PER_GROUP = {"cpu": 1 << 24, "cuda": 1 << 28}


@routine
def advance(run: int, t: Array, rounds: float) -> None:
    t[run] += rounds


class Request(NamedTuple):
    """The checked arguments of one `ask`. Each has a row for all, or for each user or run."""

    mask: np.ndarray | None = None  # [., choices]
    features: np.ndarray | Tensor | None = None  # [., L, d], not copied and not yet checked for NaN
    context: Any = None  # [., d], an array or a SciPy sparse one
    users: int | None = None


NO_REQUEST = Request()


class Learner(Frozen, ABC):
    """Chooses actions from those of `oracle`, and learns from `feedback` on them."""

    takes_features = False
    """Whether `plan_ask` also takes a `Context`, and a stream for each of many users."""
    takes_context = False
    """Whether it must be given a `Context` whose scales are the users' raw contexts, and have
    those as the features of what was played. It then takes such streams too."""
    uses_its_oracle = True
    """Whether every action is the oracle's answer, and so is feasible for it."""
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
        self._state, self._rule = state, rule
        self.oracle, self.feedback, self.outcome_range = oracle, feedback, outcome_range
        self._arms_known, self._removals_known = state.num_arms, state._removals
        self._outcome_width = feedback.outcome_width(state.num_arms)
        self._t = allocate((state.runs,), state.device, fill=1.0)
        seed = None if seed is None else as_count(seed, "seed", least=0)
        self._stream = Stream(seed, state.runs, state.device)

    @property
    def t(self) -> int:
        """1 + the number of rounds told."""
        return int(self._t[0])

    @property
    def num_arms(self) -> int:
        """L."""
        return self._state.num_arms

    @property
    def device(self) -> torch.device:
        """Where its state is."""
        return self._state.device

    def to(
        self,
        device: str | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Move in place. The random stream continues where it was.

        Args:
            device: "cpu" or "cuda". A dtype may stand here too.
            dtype: float64 or float32, for the large tables only.
        """
        self._state.to(device, dtype)
        return self

    def save(self, path: PathLike) -> None:
        """Write everything, the random stream included, to one file that `load` opens.

        Args:
            path: An existing file is replaced whole, or not at all.
        """
        with self._state.plans.lock:
            self._follow_state()
            save(self, path)

    def replicate(self, runs: int, device: torch.device, seed: int) -> Self:
        """An independent copy for a batch of runs, with copies of the user's objects too.

        Args:
            runs: Its batch shape is (runs,).
            device: Where it is to be.
            seed: Starts a new stream for each run.
        """
        with self._state.plans.lock:
            self._follow_state()
            twin = shallow_copy(self)
            vars(twin).update(own_attributes(self, {}, self._under_same_lock))
            rows = self._state.rows_for(runs, seed)
            twin._state = self._state.select(rows).replicate(runs, device)
            twin._t = owned(self._t[rows], device, runs)
        twin._stream = Stream(seed, runs, device)
        return twin

    @abstractmethod
    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        """The action [runs, K]. `available` is as the oracle takes it."""

    def plan_memo(self, program: Program, action: Tensor) -> Tensor | None:
        """What it will need of the moment at which it chose `action`, such as its probabilities,
        [runs, .]. A simulation hands that back in `Played.memo`, however late the feedback is."""
        return None

    def plan_tell(self, program: Program, played: Played, outcome: Tensor) -> None:
        """Learn from N checked rounds: what was `played`, and its `outcome` [runs, N, M]."""
        self._plan_learning(program, played, outcome)
        program.launch(advance, self._t, float(outcome.shape[1]))

    @abstractmethod
    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None: ...

    def _arm_axis(self, values: Any = None) -> Axis:
        """What the arms go by in a dict or a pandas object such as `values`."""
        graph = getattr(self.oracle, "graph", None)
        own, edges = self._state._arm_names, graph.axis_for(values) if graph else None
        if own is None or not own.has_labels:
            return edges or own or Axis.positions(self.num_arms)
        return own

    # The caller of these holds the lock.

    def _ask(
        self, plan: Callable[..., Tensor], request: Request, read: Callable[[Port], Any]
    ) -> Any:
        """`read` what `plan` gives. If anything fails, the stream is where it was."""
        mask, features, context, users = request
        kind = mask is not None, features is not None, context is not None
        plans, key = self._state.plans, (self, kind)
        call = plans.find(key) or plans.get(key, _PlannedAsk, self, plan, kind)
        position = call.counters.noted()
        try:
            return read(call.run(request) if users is None else call.for_users(request, users))
        except BaseException:
            call.counters.write(position)
            raise

    def _tell(
        self,
        actions: np.ndarray,
        outcomes: np.ndarray,
        counts: np.ndarray | None = None,
        features: np.ndarray | None = None,
    ) -> None:
        """Learn from rounds [runs, N, .], whole or not at all.

        `features` is [runs, N, M, d], or [runs, N, 1, c] for the rounds' contexts.
        """
        key = (
            self,
            actions.shape,
            None if features is None else features.shape,
            None if counts is None else counts.shape,
        )
        if (update := self._state.plans.find(key)) is None:
            if not actions.shape[1]:
                return
            size = actions.size + outcomes.size
            if features is not None:
                size += max(actions.size, outcomes.size) * features.shape[-1]
            update = self._state.plans.get(key, self._build_tell, *key[1:], size=size)
        update(actions, outcomes, features, counts)

    def _build_tell(
        self,
        shape: tuple[int, ...],
        features_shape: tuple[int, ...] | None,
        counts_shape: tuple[int, ...] | None,
    ) -> CheckedUpdate:
        self._follow_state()
        plan_arms = self.oracle.plan_arms if self.oracle.fractional else None
        if features_shape and self.takes_context:
            slots = self.num_arms if self.feedback.reveals_all else shape[2]
            features_shape = *shape[:2], slots, features_shape[-1]
        taken = self._outcome_width, plan_arms, features_shape, counts_shape
        return CheckedUpdate(self._state, shape, self.outcome_range, self.plan_tell, *taken)

    def _follow_state(self) -> None:
        """The state can be moved or grown on its own, which drops all plans and so leads here."""
        state = self._state
        if state._removals != self._removals_known:
            raise ValueError(
                "the posterior has lost arms that its policy still has; remove arms through the "
                "policy's remove_arms"
            )
        if state.num_arms != self._arms_known:
            raise ValueError(
                f"the posterior now has {state.num_arms} arms, but its policy has "
                f"{self._arms_known}; add arms through the policy's add_arms"
            )
        if self._t.device != state.device:
            with Uninterrupted():
                self._t = owned(self._t, state.device)
                self._stream.counters = owned(self._stream.counters, state.device)

    def _reseed(self, seed: int) -> None:
        self._stream = Stream(seed, self._state.runs, self.device)
        self._state.plans.clear()

    def _guard_of_state(self) -> Plans:
        return self._state.plans

    @property
    def _correlation(self) -> Tensor | None:
        """The posterior's, if it keeps one for this learner's acquisition."""
        is_followed = self._rule is not None and self._rule.follows_correlation
        return getattr(self._state, "_correlation", None) if is_followed else None

    def _saved_arguments(self) -> dict[str, Any]:
        return {"seed": 0}  # the stream's position is part of the state

    def _saved_state(self) -> dict[str, Any]:
        state, memory = super()._saved_state(), self._correlation
        if memory is None or not memory.any():
            memory = allocate(
                (len(self._t), 2 * isinstance(self._rule, GuardedThompson)), self.device
            )
        stream = state.pop("stream")
        return state | {"memory": memory, "stream": stream}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if (memory := self._correlation) is not None and state["memory"].numel():
            memory.copy_(checked_like(memory, state["memory"], "memory"))


class _PlannedAsk:
    """One decision for each run of a learner's batch, or else for each of a `group` of users.

    `kind` says whether there are a mask, features and a context.
    """

    def __init__(
        self,
        learner: Learner,
        plan: Callable[..., Tensor],
        kind: tuple[bool, ...],
        group: int = 0,
        is_alike: bool = False,
    ) -> None:
        learner._follow_state()
        (has_mask, has_features, has_context), state = kind, learner._state
        self._learner, self._plan, self._kind = learner, plan, kind
        self.program = program = Program(group or state.runs, state.device)
        self.stream = Stream(0, group, state.device) if group else learner._stream
        self.counters = Port(self.stream.counters)
        mask = program.buffer(
            has_mask and learner.oracle.num_choices(state.num_arms), dtype=torch.bool
        )
        self._mask, self._context, extras = Port(mask), None, []
        self._table: Port | None = None
        if has_features or has_context or group:
            size = getattr(state, "context_size" if learner.takes_context else "num_features")
            self._scales = Port(program.buffer(has_context and size))
            table = None
            if has_features and is_small_product(program, 1, state.num_arms, size, copies=True):
                self._table = Port(table := program.buffer(state.num_arms, size))
            elif has_features:
                table = program.buffer(0, 0)
            self._context = Context(table, self._scales.tensor, state.runs == 1, is_alike)
            extras = [self._context, self.stream]
        lead = (group,) if group else state.batch_shape
        self.action = Port(plan(program, mask, *extras).view(*lead, -1))

    def run(self, request: Request, rows: slice = slice(None)) -> Port:
        mask, features, context, _ = request
        if mask is not None:
            self._mask.write(mask if len(mask) == 1 else mask[rows])
        if context is not None:
            own = context if context.shape[0] == 1 else context[rows]
            self._scales.write(own if type(own) is np.ndarray else own.toarray())
        if features is None or self._context is None:
            self.program.run()
            return self.action
        if self._table is None:
            self._context.features = table = features_for(features, rows, self.program.device)
        else:
            self._table.write(features if len(features) == 1 else features[rows])
            table = self._table.tensor
        try:
            self.program.run()
        except ValueError:
            # A pass over the features would cost as much as the decision, so a bad one is found
            # through the score that it spoils.
            as_finite(table, "features")
            raise
        finally:
            self._context.features = None if self._table is None else table
        return self.action

    def for_users(self, request: Request, users: int) -> Port:
        """Independent actions [users, K]."""
        learner, action = self._learner, self.action.tensor
        out = Port(allocate((users, len(action)), action.device, action.dtype))
        if not (learner.takes_features or learner.takes_context):
            rows, own = (it.on_host() if action.is_cpu else it.tensor for it in (out, self.action))
            for user in range(users):
                if request.mask is not None:
                    self._mask.write(request.mask[user % len(request.mask)])
                self.program.run()
                rows[user] = own  # type: ignore[assignment]
            return out
        is_alike = request.context is not None and request.context.shape[0] == 1
        first, most = 0, self._group(2 if is_alike else 1, is_alike).most_users()
        starts = owned(self.stream.take_starts(users), action.device)
        while first < users:
            # Powers of two, so that calls for any numbers of users share a few plans.
            group = self._group(size := 1 << (min(most, users - first).bit_length() - 1), is_alike)
            part = slice(first, first := first + size)
            group.stream.counters.copy_(starts[part])
            out.tensor[part] = group.run(request, part).tensor
        return out

    def most_users(self) -> int:
        # A user's function was written for one posterior, and might give all users one random draw.
        if self.program.needs_host:
            return 1
        state, kind = self._learner._state, self.program.device.type
        copied = vars(state)["num_features"] ** 2 if self._learner.takes_features else 0
        numbers = self.program.numbers + copied
        return max(
            min(_SCORES_PER_GROUP[kind] // state.num_arms, _NUMBERS_PER_GROUP[kind] // numbers), 1
        )

    def _group(self, size: int, is_alike: bool) -> _PlannedAsk:
        key = self._learner, self._plan, self._kind, size, is_alike
        return self._learner._state.plans.get(key, _PlannedAsk, *key)


def features_for(features: np.ndarray | Tensor, rows: slice, device: torch.device) -> Tensor:
    """As a product takes them: in float32 or float64, and one row if all are views of it."""
    step = features.stride(0) if isinstance(features, Tensor) else features.strides[0]
    features = features[:1] if len(features) == 1 or step == 0 else features[rows]
    table = features if isinstance(features, Tensor) else as_tensor(features)
    return table.to(device, torch.float32 if table.dtype == torch.float32 else torch.float64)
