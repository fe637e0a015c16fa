"""A user's plain, unbatched model as a posterior. Each run of a batch gets a copy of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate
from bayesband.backend.interrupts import interruptible
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream, numpy_generators
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.fading import or_even
from bayesband.posteriors.linear.kalman import count_arms
from bayesband.saving.attributes import with_attributes
from bayesband.saving.savable import AttributesOf
from bayesband.saving.supplied import NotAsSaved
from bayesband.validation.alignment import Axis, by_rows
from bayesband.validation.arrays import ArrayLike, as_finite

_MEMBERS = ("mean", "variance", "quantile", "sample", "update")
# A user's update cannot be undone, so Ctrl-C waits for it. If it hangs, a later one goes through.
_SECONDS_BEFORE_FORCING = 5.0


class PlainPosterior(Posterior):
    """See `Posterior.from_model`."""

    _per_run = ("_counts",)

    def __init__(self, model: Any) -> None:
        if missing := [name for name in _MEMBERS if not hasattr(model, name)]:
            raise ValueError(f"the model has no {missing[0]}; it needs {', '.join(_MEMBERS)}")
        self._arm_names = self._model_names = Axis.of_rows(mean := model.mean)
        super().__init__(as_finite(mean, "the model's mean").size, (), CPU)
        self.models = [model]
        self._counts = allocate((1, self.num_arms), CPU)

    def plan_counts(self, program: Program) -> Tensor:
        return self._counts

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_each(program, "mean", lambda: [model.mean for model in self.models])

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_each(program, "variance", lambda: [m.variance for m in self.models])

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        def quantiles() -> list[ArrayLike]:
            return [m.quantile(q) for m, q in zip(self.models, levels.tolist(), strict=True)]

        return self._plan_each(program, "quantile", quantiles)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        keys = stream.plan_keys(program)

        def draws() -> list[ArrayLike]:
            pairs = zip(self.models, numpy_generators(keys), strict=True)
            return [model.sample(rng) for model, rng in pairs for _ in range(n)]

        return self._plan_each(program, "sample", draws, n).view(-1, n, self.num_arms)

    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        ports = Port(arms), Port(values)

        def update() -> None:
            for model, seen, told in zip(self.models, *(p.on_host() for p in ports), strict=True):
                if (seen >= 0).any():
                    with interruptible(_SECONDS_BEFORE_FORCING):
                        model.update(seen[seen >= 0], told[seen >= 0])

        program.host(update, run_by_run=True)
        sums = arms.unsqueeze(2), values.unsqueeze(2), values, or_even(program, None)
        program.launch(count_arms, sums, self._counts)

    def _plan_each(
        self, program: Program, name: str, compute: Callable[[], list[ArrayLike]], rows: int = 1
    ) -> Tensor:
        out = program.buffer(rows * self.num_arms)
        port = Port(out.view(-1, self.num_arms))

        def fill() -> None:
            what = f"the model's {name}"
            rows = (by_rows(row, self._model_names, what) for row in compute())
            values = np.stack([as_finite(row, what) for row in rows])
            if values.shape != port.tensor.shape:
                raise ValueError(f"the model's {name} has shape {values.shape[1:]}, not [L]")
            port.write(values)

        program.host(fill, run_by_run=True)
        return out

    def _saved_arguments(self) -> dict[str, Any]:
        return {"model": self.models[0]}

    def _saved_state(self) -> dict[str, Any]:
        models = [AttributesOf(model) for model in self.models]
        return {**super()._saved_state(), "models": models, "mean": self.mean}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        pairs = zip(self.models, state["models"], strict=True)
        vars(self)["models"] = [with_attributes(model, saved) for model, saved in pairs]
        # A model may keep what it has learned where a file cannot reach it.
        mean, saved = self.mean.cpu(), state["mean"]
        if mean.shape != saved.shape or (mean - saved).abs().max() > 1e-6 * saved.abs().max():
            raise NotAsSaved(
                "the model's mean is not the saved one, so it learns in something other than "
                "numbers and arrays; pass it to load as it was when it was saved"
            )

    def _relocate(self, device: torch.device, runs: int | None) -> None:
        super()._relocate(device, runs)
        if runs is not None:
            models = self.models * (runs // len(self.models))
            vars(self)["models"] = [copy.deepcopy(model) for model in models]

    def __repr__(self) -> str:
        return f"Posterior.from_model({type(self.models[0]).__name__}, num_arms={self.num_arms})"


def from_model(model: Any) -> Posterior:
    """A posterior from a plain, unbatched object, which runs on the host."""
    return PlainPosterior(model)
