"""What all posteriors share: the public calls, built on each one's planned steps."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.state import Change
from bayesband.parts.base import overrides, refuse_overrides
from bayesband.parts.batched import BatchedState
from bayesband.parts.contexts import learn_in_contexts, missing_context
from bayesband.parts.observations import CheckedUpdate, Observations, Played
from bayesband.posteriors.inputs import as_update
from bayesband.posteriors.supports import LACKS
from bayesband.validation.alignment import POSITIONS, Axis
from bayesband.validation.arrays import (
    REAL,
    ArrayLike,
    Range,
    arms_left,
    as_count,
    as_finite,
    as_scalar,
    broadcast,
)


class Posterior(BatchedState, ABC):
    """A posterior over the means of L arms, for each member of a batch of shape `...`.

    For one of your own, see `Conjugate` and `Posterior.from_model`.

    Args:
        num_arms: L.
        batch_shape: The shape `...`, or `()` for a single posterior.
        device: Where its state is.

    Attributes:
        supports: What other parts may require of it: some of "variance", "quantile", "sample",
            "sample_means", "forget", "weights" (and `counts=`), "add_arms" (and removing them),
            "sums" (learning from totals), "features" (given round by round), "context" (of
            `context_size` numbers, in every round), "points" (arms with features), "gaussian",
            "ellipsoid" (for `OFUL`) and "positions" (clicks by position).
    """

    outcome_range: Range = REAL
    supports = frozenset({"variance", "quantile", "sample"})
    _counts: Tensor
    _correlation: Tensor | None = None
    """Of the outcomes within a round, as a numerator and a denominator [runs, 2], if it is kept."""
    _by_arm: tuple[str, ...] = ()
    """The tensors [..., L] that `_reorder` rearranges; none where it cannot."""
    _serves_a_learner = False
    _word_for_removing = "add_arms"
    """What it must support. Built-in posteriors that can add arms can remove them too."""
    from_model: ClassVar[Callable[[Any], Posterior]]
    """Set in `posteriors/__init__.py`, since it builds a subclass."""

    @property
    def mean(self) -> Tensor:
        """The expected mean of each arm, [..., L]."""
        return self._evaluate(self.plan_mean)

    @property
    def variance(self) -> Tensor:
        """The variance of each arm's mean, without outcome noise, [..., L]."""
        return self._evaluate(self.plan_variance)

    @property
    def counts(self) -> Tensor:
        """How often each arm was observed, less what was forgotten, [..., L]."""
        return self._evaluate(self.plan_counts)

    def quantile(self, q: ArrayLike) -> Tensor:
        """Each arm's q-quantile, [..., L].

        Args:
            q: Strictly between 0 and 1; one number, or one for each member of the batch, [...].
        """
        levels = broadcast(as_finite(q, "q"), self.batch_shape, "q").reshape(-1)
        if not 0 < levels.min() <= levels.max() < 1:
            raise ValueError(f"q must lie strictly between 0 and 1, but got {q}")
        with self.plans.lock:
            program, level, result = self.plans.get("quantile", self._build_quantile)
            level.write(levels)
            program.run()
            return result.read()

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """Joint draws of all the arms' means, [n, ..., L].

        Args:
            n: How many.
            generator: It advances. By default the system's entropy is used, and never torch's
                global generator.
        """
        n = as_count(n, "n")
        with self.plans.lock:
            size = n * self.runs * self.num_arms
            program, stream, draws = self.plans.get(("sample", n), self._build_sample, n, size=size)
            stream.restart(generator)
            program.run()
            return draws.read()

    def update(
        self,
        arms: ArrayLike,
        values: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        counts: ArrayLike | None = None,
    ) -> None:
        """Condition on observations. If this raises, nothing has changed.

        Args:
            arms: [..., K], or a log [N, ..., K]. An arm may repeat, and -1 is skipped.
            values: Their outcomes, in the same shape.
            mask: False where an entry is to be skipped, in the same shape.
            context: For a posterior that depends on one: [..., c], or a row for each round of
                a log, or for each of a flat list of arms.
            counts: Each value is the mean of this many outcomes; one number, or in the same
                shape. With 0 it is skipped.
        """
        indices, outcomes, counts = as_update(self, arms, values, mask, counts)
        if context is None:
            return self._update(indices, outcomes, None, counts)
        self.require({"context"}, "context=")
        with self.plans.lock:
            told = indices, outcomes, None, counts
            learn_in_contexts(self, context, arms, told, self._update)

    def forget(self, keep: float) -> None:
        """Discount the data, which moves the posterior toward the prior.

        Args:
            keep: Each observation so far has its weight multiplied by this, from 0 to 1.
        """
        self.require({"forget"}, "forget()")
        keep = as_scalar(keep, "keep", 0, 1)
        with self.plans.lock:
            program = Program(self.runs, self.device, changes_state=True)
            self.plan_forget(program, keep)
            self.apply(program)

    def add_arms(self, *arguments: Any, **prior: Any) -> None:
        """Add arms at the end.

        Args:
            *arguments: Their number, or their features.
            **prior: What this kind of posterior needs to know of them.
        """
        self.require({"add_arms"}, "add_arms")

    def remove_arms(self, arms: ArrayLike) -> None:
        """Take arms out for good. The others keep their order, and are numbered anew from 0.

        What their outcomes have taught of the other arms is kept.

        Args:
            arms: Their numbers.
        """
        self.require({self._word_for_removing}, "remove_arms")
        if overrides(self, "add_arms", "_by_arm") and not overrides(self, "remove_arms"):
            raise ValueError(
                f"{type(self).__name__} has an add_arms of its own, so it needs a remove_arms too"
            )
        with self.plans.lock, Change(self):
            kept = arms_left(arms, self.num_arms)
            if len(kept) < self.num_arms:
                self._reorder(kept)
                names = self._arm_names and self._arm_names.at(kept)
                vars(self).update(num_arms=len(kept), _arm_names=names)
                self._removals += 1
                self.plans.clear()

    def require(self, needs: Iterable[str], who: str) -> None:
        """Raise unless it supports all that another part requires.

        Args:
            needs: Words as in `supports`.
            who: What requires them, for the message.
        """
        for need in sorted(set(needs) - self.supports):
            if need not in LACKS:
                raise ValueError(f"{who} requires {need!r}, which is none of {', '.join(LACKS)}")
            name, remedy = self._lacking(need)
            lack, others = LACKS[need]
            raise ValueError(
                f"{who} does not work with {name}, which {lack}; {remedy or f'use {others}'}"
            )

    def _require_counts(self) -> None:
        """Raise unless it can be told means."""
        self.require({"weights"}, "counts=")

    def _require_one_run(self) -> None:
        if self.runs > 1:
            raise ValueError(f"this needs one posterior, not a batch of shape {self.batch_shape}")

    def _believer(self) -> Any:
        """An unbatched Gaussian copy, which a batch's imagined outcomes may change."""
        self.require({"gaussian"}, "choosing a batch")

    def _lacking(self, need: str) -> tuple[str, str | None]:
        """What the user calls this posterior, and what they could add to it."""
        return type(self).__name__, None

    def arm_names(self) -> Axis:
        """The labels of the table that it was built from, or else the arms' positions."""
        return self._arm_names or Axis.positions(self.num_arms)

    def order_for(self, arms: Axis, table: Axis | None = None) -> list[int] | None:
        order = super().order_for(arms, table)
        if order is not None:
            self.check_reordering(bool(self._by_arm))
            self.check_reordering(not self._serves_a_learner, ", and another policy relies on that")
        return order

    def arrange(self, arms: Axis, order: list[int] | None, adopts_names: bool) -> None:
        """Reorder and name the arms, in place.

        Args:
            arms: The L labels.
            order: What `order_for(arms)` gave.
            adopts_names: Whether it takes the labels even if it had none of its own.
        """
        with self.plans.lock, Change(self):
            if order is not None:
                self._reorder(order)
                self.plans.clear()
            if arms.kind != POSITIONS:
                self._arm_names = arms if adopts_names else self.names_under(arms)

    def __repr__(self) -> str:
        shown = {
            "num_arms": self.num_arms,
            "num_features": getattr(self, "num_features", None),
            "context_size": getattr(self, "context_size", None),
            "batch_shape": self.batch_shape,
            "dtype": self.dtype != torch.float64 and self.dtype,
            "device": str(self.device),
        }
        settings = ", ".join(f"{name}={value!r}" for name, value in shown.items() if value)
        return f"{type(self).__name__}({settings})"

    def plan_counts(self, program: Program) -> Tensor:
        """`counts` as [runs, L]; NaN where they are not kept."""
        return self._counts if self._keeps_counts else program.buffer(self.num_arms, fill=torch.nan)

    @property
    def _keeps_counts(self) -> bool:
        return hasattr(self, "_counts")

    def plan_hope(self, program: Program, sign: float, average: Tensor) -> Tensor | float:
        """What each arm may gain towards `sign` beyond what its variance shows, [runs, L or 1], at
        the `average` count [runs]. `GuardedThompson` tries an arm until that is ruled out."""
        return 0.0

    def plan_seen(self, program: Program) -> Tensor:
        """[runs, L], positive at the arms that have been observed; all 0 where that is not kept."""
        return program.buffer(self.num_arms)

    @abstractmethod
    def plan_mean(self, program: Program) -> Tensor:
        """`mean` as [runs, L]. Like the other results of a plan, it must not be written to."""

    @abstractmethod
    def plan_variance(self, program: Program) -> Tensor:
        """`variance` as [runs, L]."""

    @abstractmethod
    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        """The quantiles [runs, L] at `levels` [runs]."""

    @abstractmethod
    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        """`n` joint draws from `stream`, [runs, n, L]."""

    @abstractmethod
    def plan_update(self, program: Program, seen: Observations) -> None:
        """Condition on the checked observations `seen`."""

    def plan_forget(self, program: Program, keep: float) -> None:
        """Multiply the weight of every observation by `keep`, if it supports "forget"."""
        raise NotImplementedError

    def plan_rounds(self, program: Program, seen: Observations, rounds: int, keep: float) -> None:
        """Learn what was `seen` in a number of `rounds`, and forget all but `keep` before each."""
        self.plan_forget(program, keep**rounds)
        self.plan_update(program, seen.discounted(program, rounds, keep))

    def _update(
        self,
        arms: np.ndarray,
        values: np.ndarray,
        width: int | None,
        counts: np.ndarray | None = None,
        contexts: np.ndarray | None = None,
    ) -> None:
        def plan(program: Program, played: Played, told: Tensor) -> None:
            if contexts is None and "context" in self.supports:
                raise missing_context(self)
            if counts is not None:
                self._require_counts()
            seen = Observations.of(program, played, told)
            self.plan_update(program, seen.counted(program, played.counts))

        if not arms.size:
            return
        rows = None if contexts is None else (*arms.shape, contexts.shape[-1])
        shapes = rows, None if counts is None else counts.shape
        with self.plans.lock:
            settings = self, arms.shape, self.outcome_range, plan, width, None, *shapes
            key, size = (arms.shape, width, shapes), math.prod(rows or arms.shape)
            self.plans.get(key, CheckedUpdate, *settings, size=size)(arms, values, contexts, counts)

    def _reorder(self, order: list[int]) -> None:
        """Make arm `order[i]` arm i. Those that are left out are being removed, and the caller
        then sets `num_arms`. Tensors are replaced and not overwritten, so that it can be undone."""
        for name in self._by_arm:
            vars(self)[name] = owned(vars(self)[name][..., order], self.device)

    def _append(self, count: int, names: Axis | None, **columns: Tensor | float) -> None:
        """Add `count` arms with these `names` to the tensors [..., L] that `columns` name."""
        state: dict[str, Any] = {}
        if self._arm_names is not None:
            state["_arm_names"] = self._arm_names.followed_by(names, count)
        for name, new in columns.items():
            state[name] = grown(vars(self)[name], -1, count)
            state[name][..., self.num_arms :] = new
        vars(self).update(state, num_arms=self.num_arms + count)
        self.plans.clear()

    def _evaluate(self, plan: Callable[[Program], Tensor]) -> Tensor:
        with self.plans.lock:
            program, result = self.plans.get(plan.__name__, self._build_result, plan)
            program.run()
            return result.read()

    def _build_result(self, plan: Callable[[Program], Tensor]) -> tuple[Program, Port]:
        program = Program(self.runs, self.device)
        return program, Port(self._shaped(plan(program)))

    def _build_quantile(self) -> tuple[Program, Port, Port]:
        program = Program(self.runs, self.device)
        levels = program.buffer()
        return program, Port(levels), Port(self._shaped(self.plan_quantile(program, levels)))

    def _build_sample(self, n: int) -> tuple[Program, Stream, Port]:
        program = Program(self.runs, self.device)
        stream = Stream(0, self.runs, self.device)
        return (
            program,
            stream,
            Port(self._shaped(self.plan_draws(program, stream, n)).movedim(-2, 0)),
        )


def grown(table: Tensor, axis: int, count: int, fill: float = 0.0) -> Tensor:
    """With `count` more entries at the end of an `axis`."""
    shape = list(table.shape)
    shape[axis] += count
    out = allocate(tuple(shape), table.device, table.dtype, fill)
    out.narrow(axis, 0, table.shape[axis]).copy_(table)
    return out


def as_posterior(posterior: object) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"posterior must be an object such as NormalGamma(9) or Posterior.from_model(model), "
            f"not {posterior!r}"
        )
    planned_as: dict[str, str | None] = {
        **{name: f"plan_{name}" for name in ("update", "mean", "variance", "quantile", "forget")},
        **{"sample": "plan_draws", "update_total": "plan_update"},
    }
    refuse_overrides(posterior, planned_as, "write a plain model for Posterior.from_model")
    return posterior
