"""What all posteriors share: the public calls, built on each one's planned steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.state import Change
from bayesband.parts.base import refuse_overrides
from bayesband.parts.batched import BatchedState
from bayesband.parts.observations import Intake
from bayesband.validation.alignment import POSITIONS, Axis, by_slot, is_labelled
from bayesband.validation.arrays import (
    REAL,
    ArrayLike,
    Range,
    as_count,
    as_finite,
    as_indices,
    as_mask,
    as_numbers,
    as_rounds,
    as_scalar,
    broadcast,
)


class Posterior(BatchedState, ABC):
    """A belief about the means of L arms, for each member of a batch of shape `...`."""

    outcome_range: ClassVar[Range] = REAL
    can_forget: ClassVar[bool] = False
    """Whether it has `plan_forget` and `plan_weighted_update`."""
    _by_arm: ClassVar[tuple[str, ...]] = ()
    """The tensors [..., L] that `_reorder` rearranges; none where it cannot."""
    _serves_a_learner = False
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
        """Each arm's q-quantile, [..., L], for one 0 < q < 1 or for one per batch member."""
        levels = broadcast(as_finite(q, "q"), self.batch_shape, "q").reshape(-1)
        if not 0 < levels.min() <= levels.max() < 1:
            raise ValueError(f"q must lie strictly between 0 and 1, but got {q}")
        with self.plans.lock:
            program, level, result = self.plans.get("quantile", self._build_quantile)
            level.write(levels)
            program.run()
            return result.read()

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """Joint draws of all the arms' means, [n, ..., L]. torch's global generator is not used."""
        n = as_count(n, "n")
        with self.plans.lock:
            size = n * self.runs * self.num_arms
            program, stream, draws = self.plans.get(("sample", n), self._build_sample, n, size=size)
            stream.restart(generator)
            program.run()
            draws = draws.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        return draws.view(n, *self.batch_shape, -1)

    def update(self, arms: ArrayLike, values: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Observe `values` at `arms`, both [..., K] or a log [N, ..., K]. An arm may repeat.

        Entries are skipped where the arm is -1 or `mask` is false.
        """
        given, arms = arms, as_indices(arms, "arms")
        values = as_numbers(self._by_slot(values, given, arms, "values"), "values")
        if mask is not None:
            mask = self._by_slot(mask, given, arms, "mask")
            arms = np.where(as_mask(mask, "mask", values.shape), self._pair(arms, values), -1)
        indices = as_rounds(arms, self.batch_shape, "arms")
        outcomes = as_rounds(values, self.batch_shape, "values")
        if indices.shape != outcomes.shape:
            raise ValueError(f"arms has shape {arms.shape}, but values has shape {values.shape}")
        if indices.size:
            with self.plans.lock:
                shape = indices.shape
                intake = self.plans.get(shape, self._build_intake, shape, size=indices.size)
                intake(indices, outcomes)

    def forget(self, keep: float) -> None:
        """Move toward the prior: each observation so far counts for only the share `keep`."""
        self.check_forgetting()
        keep = as_scalar(keep, "keep", 0, 1)
        with self.plans.lock:
            program = Program(self.runs, self.device, changes_state=True)
            self.plan_forget(program, keep)
            self.apply(program)

    def add_arms(self, *arguments: Any, **details: Any) -> None:
        """Add arms at the end. Each kind of posterior takes what it needs to know of them."""
        raise ValueError(f"{type(self).__name__} has a fixed number of arms")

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
        """Take on the `order` that `order_for(arms)` gave, in place.

        Unless it `adopts_names`, it is called by `arms` only if it had names of its own.
        """
        with self.plans.lock, Change(self):
            if order is not None:
                self._reorder(order)
                self.plans.clear()
            if arms.kind != POSITIONS:
                self._arm_names = arms if adopts_names else self.names_under(arms)

    def check_forgetting(self) -> None:
        if not self.can_forget:
            raise ValueError(f"{type(self).__name__} cannot forget")

    def __repr__(self) -> str:
        shown = {
            "num_arms": self.num_arms,
            "num_features": getattr(self, "num_features", None),
            "batch_shape": self.batch_shape,
            "dtype": self.dtype != torch.float64 and self.dtype,
            "device": str(self.device),
        }
        settings = ", ".join(f"{name}={value!r}" for name, value in shown.items() if value)
        return f"{type(self).__name__}({settings})"

    def plan_counts(self, program: Program) -> Tensor:
        """[runs, L]; NaN where they are not kept."""
        return program.buffer(self.num_arms, fill=torch.nan)

    def plan_forget(self, program: Program, keep: float) -> None:
        raise NotImplementedError

    def plan_weighted_update(
        self, program: Program, arms: Tensor, values: Tensor, weights: Tensor
    ) -> None:
        """As `plan_update`, with observation m counting for `weights[m]`, which may be 0."""
        raise NotImplementedError

    def plan_seen(self, program: Program) -> Tensor:
        """[runs, L], positive at the arms that have been observed; all 0 where that is not kept."""
        return program.buffer(self.num_arms)

    @abstractmethod
    def plan_mean(self, program: Program) -> Tensor:
        """[runs, L]. Like the other results of a plan, it must not be written to."""

    @abstractmethod
    def plan_variance(self, program: Program) -> Tensor:
        """[runs, L]."""

    @abstractmethod
    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        """[runs, L], at `levels` [runs]."""

    @abstractmethod
    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        """[runs, n, L]."""

    @abstractmethod
    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        """Observe checked `values` at `arms`, both [runs, M]. An arm of -1 is skipped."""

    def _by_slot(self, values: Any, given: Any, arms: np.ndarray, name: str) -> Any:
        if not is_labelled(values):
            return values
        return by_slot(values, given, np.atleast_1d(arms), self.arm_names(), name)

    def _reorder(self, order: list[int]) -> None:
        for name in self._by_arm:
            if (table := vars(self)[name]) is not None:
                vars(self)[name] = owned(table[..., order], self.device)

    def _append(self, count: int, names: Axis | None, **columns: Tensor | float) -> None:
        """Add `count` arms with these `names` to the tensors [..., L] that `columns` name."""
        grown: dict[str, Any] = {}
        if self._arm_names is not None:
            grown["_arm_names"] = self._arm_names.followed_by(names, count)
        for name, new in columns.items():
            old = vars(self)[name]
            grown[name] = allocate((*old.shape[:-1], self.num_arms + count), old.device, old.dtype)
            grown[name][..., : self.num_arms], grown[name][..., self.num_arms :] = old, new
        vars(self).update(grown, num_arms=self.num_arms + count)
        self.plans.clear()

    def _new_prior(self, table: Tensor, given: ArrayLike | None, count: int, name: str) -> Tensor:
        """New arms' entries of a prior [1 or runs, L]; by default what all the others have."""
        if given is not None:
            batch = self.batch_shape if len(table) > 1 else ()
            return owned(broadcast(given, (*batch, count), name).reshape(-1, count), self.device)
        if (table != table[:, :1]).any():
            raise ValueError(f"the arms differ in {name}, so give the new ones' {name} too")
        return table[:, :1]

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

    def _build_sample(self, n: int) -> tuple[Program, Stream, Tensor]:
        program = Program(self.runs, self.device)
        stream = Stream(0, self.runs, self.device)
        return program, stream, self.plan_draws(program, stream, n)

    def _build_intake(self, shape: tuple[int, ...]) -> Intake:
        def plan(program: Program, _: Tensor, arms: Tensor, values: Tensor) -> None:
            self.plan_update(program, arms.flatten(1), values.flatten(1))

        return Intake(self, shape, self.outcome_range, plan)

    @staticmethod
    def _pair(arms: np.ndarray, values: np.ndarray) -> np.ndarray:
        if arms.shape[-1:] != values.shape[-1:]:
            raise ValueError(f"arms has shape {arms.shape}, but values has shape {values.shape}")
        return broadcast(arms, values.shape, "arms")


def as_posterior(posterior: object) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise ValueError(f"posterior must be an object such as NormalGamma(9), not {posterior!r}")
    planned_as: dict[str, str | None] = {
        **{name: f"plan_{name}" for name in ("update", "mean", "variance", "quantile", "forget")},
        **{"sample": "plan_draws", "update_total": "plan_update_sums"},
    }
    refuse_overrides(posterior, planned_as, "write a plain model for Posterior.from_model")
    return posterior


def batch_of(num_arms: int, **priors: np.ndarray) -> tuple[int, ...]:
    """The batch shape implied by priors that are each a number, [L] or [..., L]."""
    try:
        shape = np.broadcast_shapes((num_arms,), *(prior.shape for prior in priors.values()))
    except ValueError:
        shape = ()
    if shape[-1:] != (num_arms,):
        shapes = " and ".join(f"{name} has shape {prior.shape}" for name, prior in priors.items())
        raise ValueError(f"{shapes}, but one number or one for each of {num_arms} arms is needed")
    return shape[:-1]


def per_arm(prior: np.ndarray, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A prior as [runs, L], or as [1, L] where the whole batch shares it. `shape` is [..., L]."""
    rows = np.broadcast_to(prior, shape if prior.ndim > 1 else shape[-1:])
    return owned(rows.reshape(-1, shape[-1]), device)
