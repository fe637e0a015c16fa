"""A user's plain, unbatched model as a posterior. Each run of a batch gets a copy of its own."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.generators import plan_generators
from bayesband.backend.interrupts import interruptible
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations
from bayesband.parts.on_host import without_padding
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.counts import add_values, count_arms, plan_discount
from bayesband.posteriors.independent import IndependentPosterior
from bayesband.saving.attributes import with_attributes
from bayesband.saving.savable import AttributesOf
from bayesband.saving.supplied import NotAsSaved
from bayesband.validation.alignment import Axis, by_rows
from bayesband.validation.arrays import REAL, ArrayLike, Range, as_count, as_finite

_OPTIONAL = {
    "variance": "an attribute variance",
    "quantile": "a method quantile(q)",
    "sample": "a method sample(rng)",
    "forget": "a method forget(keep)",
    "add_arms": "a method add_arms(count)",
    "remove_arms": "a method remove_arms(arms)",
    "weights": "a method update(arms, values, weights)",
}
# A user's update cannot be undone, so Ctrl-C waits for it. If it hangs, a later one goes through.
_SECONDS_BEFORE_FORCING = 5.0
_MOST_SPELLED_OUT = 10**7


def from_model(model: Any) -> Posterior:
    """A posterior from a plain, unbatched object. `simulate` gives each run a deep copy.

    Counts and sample means are kept for it. A part that needs a member which the model lacks is
    refused when the policy is built.

    Args:
        model: It has `mean` [L] and `update(arms, values)`, which gets checked NumPy arrays in
            which an arm may repeat. It may have `variance` [L]; `quantile(q)` and `sample(rng)`,
            which give [L] (`rng` is a NumPy generator); `forget(keep)`, for a `half_life`;
            `add_arms(count, **prior)` and `remove_arms(arms)`; an `outcome_range`; and a third
            parameter of `update`, named `weights`. With that, a mean told with `counts=` arrives
            once and weighted, and a further parameter `counts` gets those. Without, it is repeated.

    Examples:
        >>> class Latest:
        ...     def __init__(self):
        ...         self.mean = np.zeros(3)
        ...     def update(self, arms, values):
        ...         self.mean[arms] = values
        >>> policy = bb.Policy(bb.Posterior.from_model(Latest()), bb.Greedy(), bb.TopK(1))
        >>> policy.tell([2], [5.0])
        >>> policy.ask().tolist()
        [2]
    """
    return PlainPosterior(model)


class PlainPosterior(IndependentPosterior):
    """See `Posterior.from_model`."""

    _per_run = ("_counts", "_sums")
    _word_for_removing = "remove_arms"
    plan_seen = Posterior.plan_seen  # the model may have had data before

    def __init__(self, model: Any) -> None:
        for name in ("mean", "update"):
            if not hasattr(model, name):
                raise ValueError(f"the model has no {name}; it needs mean and update(arms, values)")
        self._arm_names = Axis.of_rows(mean := model.mean)
        self._model_names = self._arm_names
        super().__init__(as_finite(mean, "the model's mean").size, (), CPU)
        self.models, self._sums = [model], torch.zeros_like(self._counts)
        del self._correlation  # a model may have its own dependence between the arms
        self.outcome_range = Range.between(getattr(model, "outcome_range", REAL), "outcome_range")
        has = {name for name in _OPTIONAL if name != "weights" and hasattr(model, name)}
        has |= {"weights"} & inspect.signature(model.update).parameters.keys()
        self.supports = frozenset({"sample_means", *has})

    def add_arms(self, count: int, **prior: Any) -> None:
        super().add_arms()
        count = as_count(count, "count")
        with self.plans.lock, Change(self):
            # Tried on a copy first, since a model that has grown cannot be shrunk again.
            (trial := copy.deepcopy(self.models[0])).add_arms(count, **prior)
            if np.shape(trial.mean) != (self.num_arms + count,):
                raise ValueError(
                    f"after add_arms({count}), the model's mean has shape {np.shape(trial.mean)}"
                )
            self._append(count, None, _counts=0.0, _sums=0.0)
            self._model_names = self._arm_names = Axis.of_rows(trial.mean) or self._arm_names
            for model in self.models:
                model.add_arms(count, **prior)

    def _reorder(self, order: list[int]) -> None:
        """Only ever for a removal, since it has no `_by_arm`."""
        removed = np.delete(np.arange(self.num_arms), order)
        (trial := copy.deepcopy(self.models[0])).remove_arms(removed.copy())
        if np.shape(trial.mean) != (len(order),):
            raise ValueError(
                f"after remove_arms, the model's mean has shape {np.shape(trial.mean)}, "
                f"not ({len(order)},)"
            )
        self._counts, self._sums = (
            owned(it[:, order], self.device) for it in (self._counts, self._sums)
        )
        self._model_names = self._model_names and self._model_names.at(order)
        for model in self.models:
            model.remove_arms(removed.copy())

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_each(program, "mean", lambda: [model.mean for model in self.models])

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_each(program, "variance", lambda: [m.variance for m in self.models])

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        def quantiles() -> list[ArrayLike]:
            return [m.quantile(q) for m, q in zip(self.models, levels.tolist(), strict=True)]

        return self._plan_each(program, "quantile", quantiles)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        rngs, each = plan_generators(program, stream.plan_keys(program)), (None,) * n

        def draws() -> list[ArrayLike]:
            pairs = zip(self.models, rngs(), strict=True)
            return [model.sample(rng) for model, rng in pairs for _ in each]

        return self._plan_each(program, "sample", draws, n).view(-1, n, self.num_arms)

    def plan_update(self, program: Program, seen: Observations) -> None:
        self.plan_rounds(program, seen, 1, 1.0)

    def plan_forget(self, program: Program, keep: float) -> None:
        program.host(lambda: [model.forget(keep) for model in self.models], run_by_run=True)
        plan_discount(program, keep, self._counts, self._sums)

    def plan_rounds(self, program: Program, seen: Observations, rounds: int, keep: float) -> None:
        if "weights" in self.supports and not seen.weights.numel():
            seen = seen._replace(weights=program.buffer(seen.values.shape[1], fill=1.0))
        named = {"weights": seen.weights} if seen.weights.numel() else {}
        is_spelled_out = bool(named) and "weights" not in self.supports
        if named and "counts" in inspect.signature(self.models[0].update).parameters:
            ones = program.buffer(seen.values.shape[1], fill=1.0)
            named["counts"] = seen.counts if seen.counts.numel() else ones
        tables = seen.arms, seen.values, *named.values()
        ports = [Port(table.view(program.runs * rounds, -1)) for table in tables]

        def update() -> None:
            told = [port.on_host() for port in ports]
            models = self.models if rounds == 1 else [m for m in self.models for _ in range(rounds)]
            if is_spelled_out:
                _check_whole(told[2], told[0] >= 0, type(models[0]).__name__)
            with interruptible(_SECONDS_BEFORE_FORCING):
                for model, arms, values, *others in zip(
                    models, *without_padding(told[0], *told), strict=True
                ):
                    if keep < 1.0:
                        model.forget(keep)
                    if not len(arms):
                        continue
                    if is_spelled_out:
                        model.update(*_spelled_out(arms, values, others[0], self.outcome_range))
                    elif others:
                        model.update(arms, values, **dict(zip(named, others, strict=True)))
                    else:
                        model.update(arms, values)

        program.host(update, run_by_run=True)
        if keep < 1.0:
            plan_discount(program, keep**rounds, self._counts, self._sums)
        seen = seen.discounted(program, rounds, keep)
        program.launch(count_arms, seen, self._counts)
        program.launch(add_values, seen, self._sums)

    def _plan_each(
        self, program: Program, name: str, compute: Callable[[], list[ArrayLike]], rows: int = 1
    ) -> Tensor:
        self.require({name} - {"mean"}, f"reading its {name}")
        out, what = program.buffer(rows * self.num_arms), f"the model's {name}"
        port = Port(out.view(-1, self.num_arms))

        def fill() -> None:
            values = as_finite(by_rows(compute(), self._model_names, what), what)
            if values.shape != port.tensor.shape:
                raise ValueError(f"{what} has shape {values.shape[1:]}, not [L]")
            port.write(values)

        program.host(fill, run_by_run=True)
        return out

    def _require_counts(self) -> None:
        """A model without weights is told each outcome."""

    def _lacking(self, need: str) -> tuple[str, str | None]:
        remedy = f"give it {_OPTIONAL[need]}" if need in _OPTIONAL else None
        return type(self.models[0]).__name__, remedy

    def _saved_arguments(self) -> dict[str, Any]:
        return {"model": self.models[0]}

    def _saved_state(self) -> dict[str, Any]:
        models = [AttributesOf(model) for model in self.models]
        return {**super()._saved_state(), "models": models, "mean": self.mean}

    def _restore(self, state: dict[str, Any]) -> None:
        # A file without sums leaves the sample means unknown, so that nothing relies on them.
        unknown = torch.zeros_like(state["counts"]).masked_fill_(state["counts"] > 0, torch.nan)
        super()._restore({"outcome_sums": unknown} | state)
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


def _check_whole(counts: np.ndarray, is_told: np.ndarray, model: str) -> None:
    counts = np.where(is_told, counts, 0.0)
    if (counts % 1).any() or counts.sum(1).max() > _MOST_SPELLED_OUT:
        raise ValueError(
            f"{model} is told each outcome, so counts must be whole, and at most "
            f"{_MOST_SPELLED_OUT:,} a round; give it {_OPTIONAL['weights']}"
        )


def _spelled_out(
    arms: np.ndarray, means: np.ndarray, counts: np.ndarray, accepted: Range
) -> tuple[np.ndarray, np.ndarray]:
    """Arms and single outcomes with these `means`: the means repeated, or else the range's ends."""
    sizes = counts.astype(np.int64)
    if not accepted.ends_only:
        return arms.repeat(sizes), means.repeat(sizes)
    low, high, _ = accepted
    highs = np.rint(counts * (means - low) / (high - low or 1.0)).astype(np.int64)
    ends = np.tile([high, low], len(arms)).repeat(np.column_stack([highs, sizes - highs]).ravel())
    return arms.repeat(sizes), ends
