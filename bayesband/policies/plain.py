"""Any object with `ask` and `tell`, as a learner that a simulation can plan."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.backend.copying import with_own_objects
from bayesband.backend.program import Port, Program
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle
from bayesband.parts.batched import BatchedState
from bayesband.parts.observations import Played
from bayesband.parts.on_host import plan_rounds_on_host
from bayesband.policies.learner import Learner
from bayesband.posteriors.linear.context import Context
from bayesband.validation.arrays import REAL


class PlainLearner(Learner):
    """Plays copies of `learner`, in a problem with this `oracle` and `feedback`; see `simulate`."""

    uses_its_oracle = False

    def __init__(self, learner: Any, num_arms: int, oracle: Oracle, feedback: Feedback) -> None:
        if isinstance(learner, type) or not all(
            callable(getattr(learner, it, None)) for it in ("ask", "tell")
        ):
            what = (
                f"the class {learner.__name__}"
                if isinstance(learner, type)
                else f"a {type(learner).__name__}"
            )
            raise ValueError(
                f"it is {what}, not a policy: an object with ask() and tell(action, outcome)"
            )
        self._is_batched = bool(getattr(learner, "batched", False))
        if self._is_batched and not hasattr(learner, "reset"):
            raise ValueError("it is batched, so it needs reset(rng, runs)")
        super().__init__(BatchedState(num_arms, (), CPU), oracle, feedback, REAL, 0)
        self._learner = learner
        self.takes_features = _takes_features(learner.ask) and getattr(
            learner, "takes_features", True
        )

    def plan_ask(
        self, program: Program, available: Tensor, context: Context | None = None
    ) -> Tensor:
        keys, is_batched = self._stream.plan_keys(program), self._is_batched
        features = None if context is None or context.features is None else Port(context.features)
        labels = (
            getattr(self._learner, "_labels", None) if isinstance(self._learner, Learner) else None
        )
        program.hides_state = True
        # What the round's `tell` needs: each copy, its keywords, and its action as it gave it.
        asked: list[Any] = program.once(self, list)

        @cache
        def copies() -> list[Any]:
            seeds = [key % 2**64 for key in keys.tolist()[: 1 if is_batched else None]]
            return [self._started(seed, program.runs) for seed in seeds]

        def ask() -> Any:
            if features is None:
                extras: list[dict[str, Any]] = [{}] * len(copies())
            else:
                tables = features.on_host().copy()
                extras = [{"features": it} for it in ([tables] if is_batched else tables)]
            actions = [it.ask(**extra) for it, extra in zip(copies(), extras, strict=True)]
            asked[:] = copies(), extras, actions
            if labels is not None and not self.oracle.chooses_nodes and not self.oracle.fractional:
                return list(map(labels.indices, actions))
            return actions[0] if is_batched else actions

        who = f"{type(self._learner).__name__}.ask"
        return self.oracle.plan_answers(program, self.num_arms, ask, available, who, not is_batched)

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        asked: list[Any] = program.once(self, list)
        width, is_subclass = self._outcome_width, isinstance(self._learner, Learner)
        rounds, told = plan_rounds_on_host(played, outcome, width), Port(outcome[:, 0])
        table = Port((played.arms if played.amounts is None else played.amounts)[:, 0])
        keeps_action, passes_features = (
            is_subclass and not self.oracle.chooses_nodes,
            _takes_features(self._learner.tell),
        )

        def tell_each() -> None:
            for it, extra, given, action, values in zip(*asked, *rounds(), strict=True):
                if keeps_action:
                    action = given
                elif isinstance(given, int | np.integer) or getattr(given, "ndim", 1) == 0:
                    action, values = (
                        action[0] if len(action) == 1 else action,
                        values if width else values[0],
                    )
                it.tell(action, values, **extra) if passes_features else it.tell(action, values)

        def tell_all() -> None:
            (it,), (extra,), (given,) = asked
            actions, values = table.on_host().copy(), told.on_host().copy()
            if not self.oracle.chooses_nodes:
                slots = slice(np.shape(given)[1]) if np.ndim(given) == 2 else 0
                actions, values = actions[:, slots], values if width else values[:, slots]
            it.tell(
                actions,
                values[:, 0] if width == 1 else values,
                **(extra if passes_features else {}),
            )

        program.host(tell_all if self._is_batched else tell_each, run_by_run=not self._is_batched)

    def _started(self, seed: int, runs: int) -> Any:
        copies: dict[int, Any] = {}
        twin = with_own_objects(self._learner, copies)
        # It may be, or hold, policies of ours, whose streams would be the same in every run.
        for number, policy in enumerate(it for it in copies.values() if isinstance(it, Learner)):
            policy._reseed(seed + number)
        if hasattr(twin, "reset"):
            twin.reset(np.random.default_rng(seed), *([runs] if self._is_batched else []))
        return twin

    def __repr__(self) -> str:
        return repr(self._learner)


def _takes_features(method: Any) -> bool:
    return "features" in inspect.signature(method).parameters
