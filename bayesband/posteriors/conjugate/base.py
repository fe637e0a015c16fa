"""A posterior from a family of scalar functions of each arm's sufficient statistics."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import check_size, device_of, owned
from bayesband.backend.elementwise import parameters_of, plan_elementwise, settings_of
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations, degrees_of, weight_of
from bayesband.posteriors.counts import add_values, count_arms, plan_discount
from bayesband.posteriors.independent import IndependentPosterior
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import REAL, ArrayLike, Range, as_count, as_finite, broadcast

_STATISTICS = "count", "total", "sample_mean", "squares", "num_values"
_QUERIES = {"variance": "", "quantile": ", q", "sample": ", rng"}


@routine
def add_moments(run: int, seen: tuple[Array, ...], moments: tuple[Array, ...]) -> None:
    # Welford's update: a sum of squared outcomes would lose the spread under a large offset.
    arms, _, values, weights, _, _ = seen
    counts, num_values, means, squares, skews = moments
    for slot in range(arms.shape[1]):
        arm, weight = arms[run, slot, 0], weight_of(weights, run, slot)
        if arm >= 0 and weight > 0.0:
            deviation, before = values[run, slot] - means[run, arm], squares[run, arm]
            counts[run, arm] += weight
            num_values[run, arm] += degrees_of(seen, run, slot)
            share = weight / counts[run, arm]
            means[run, arm] += share * deviation
            gain = weight * deviation * (values[run, slot] - means[run, arm])
            squares[run, arm] += gain
            if squares[run, arm] > 0.0:
                # The third central moment is kept over the second, since cubes could overflow.
                old = skews[run, arm] - 3.0 * share * deviation
                new = (1.0 - 2.0 * share) * deviation
                skews[run, arm] = new + (old - new) * (before / squares[run, arm])


class Conjugate(IndependentPosterior):
    """An independent conjugate posterior for each arm, from scalar functions that are compiled.

    It runs like a built-in posterior, on CUDA too, and can forget, take weights, gain arms and be
    saved. The family is a class that only holds functions, with no `self`:

    - `parameters(...)` gives a tuple, the posterior's parameters. By name it takes any of the
      arm's `count`, `total`, `sample_mean` and `squares` (of deviations from that mean); the sum
      over its outcomes of any other one-argument function there; and prior settings with defaults.
      Where a value is told as the mean of several outcomes, `count` includes them all, but
      `squares` has only as many degrees of freedom as `num_values`, which it may take too.
    - `mean(*parameters)`, and if needed `variance(*parameters)`, `quantile(*parameters, q)` and
      `sample(*parameters, rng)`, describe the arm's mean. They may call `math` and `bb.scalar`.
    - `outcome_range`, if there is one, is (low, high) or {0, 1}.

    Args:
        family: As above.
        num_arms: L.
        **prior: Prior settings, each a number, [L], or [..., L] for a batch.

    Examples:
        >>> class GammaPoisson:
        ...     def parameters(count, total, shape=1.0, rate=1.0):
        ...         return shape + total, rate + count
        ...     def mean(shape, rate):
        ...         return shape / rate
        >>> posterior = bb.Conjugate(GammaPoisson, 2, shape=2.0)
        >>> posterior.update([0, 0], [3, 4])
        >>> posterior.mean.tolist()
        [3.0, 2.0]
    """

    supports = IndependentPosterior.supports | {"forget", "weights", "add_arms"}
    _fitted: ClassVar[tuple[str, ...]] = ()
    """What `parameters` takes from a subclass's `_plan_prior`."""
    _means: Tensor
    _squares: Tensor
    _skews: Tensor
    _num_values: Tensor

    def __init__(self, family: Any, num_arms: int, **prior: ArrayLike) -> None:
        for name in ("parameters", "mean"):
            if not inspect.isfunction(getattr(family, name, None)):
                raise ValueError(f"a family is a class with the function {name}, unlike {family!r}")
        taken = parameters_of(family.parameters)
        others = {*_STATISTICS, *_QUERIES, "mean"}
        needed = (name for name in taken if taken[name].default is inspect.Parameter.empty)
        self._summed = tuple(n for n in needed if hasattr(family, n) and n not in others)
        for name in self._summed:
            if len(parameters_of(getattr(family, name))) != 1:
                raise ValueError(f"{name} is summed over the outcomes, so it takes just an outcome")
        prior = settings_of(family.parameters, (*_STATISTICS, *self._summed, *self._fitted), prior)
        device, num_arms = device_of(*prior.values()), as_count(num_arms, "num_arms")
        self._arm_names, given = with_shared_axis(**prior)
        prior = dict(zip(prior, map(self._as_prior, given, prior), strict=True))
        super().__init__(num_arms, _batch_of(num_arms, prior), device)
        self.family, self._priors = family, tuple(prior)
        self.outcome_range = Range.between(getattr(family, "outcome_range", REAL), "outcome_range")
        lacks = {name for name in _QUERIES if not hasattr(family, name)}
        self.supports = self.supports - lacks
        statistics = [f"_sum_{name}" for name in self._summed]
        has_moments = "squares" in taken or "num_values" in taken
        statistics += ["_means", "_squares", "_skews", "_num_values"] if has_moments else []
        statistics += ["_sums"] if "total" in taken or not has_moments else []
        vars(self).update({name: torch.zeros_like(self._counts) for name in statistics})
        for name, values in prior.items():
            batch = self.batch_shape if values.ndim > 1 else ()
            vars(self)[f"_prior_{name}"] = self._as_table(values, (*batch, num_arms), name)
        self._statistics = "_counts", *statistics
        self._per_run = (*self._statistics, *self._per_run)

    def add_arms(self, count: int, **prior: ArrayLike | None) -> None:
        """Add arms at the end, with no data.

        Args:
            count: N, how many.
            **prior: Their prior settings, each a number or [..., N]. One that is left out is what
                the other arms share.
        """
        count = as_count(count, "count")
        columns: dict[str, Any] = dict.fromkeys(self._statistics, 0.0)
        prior = {name: values for name, values in prior.items() if values is not None}
        if unknown := prior.keys() - self._priors:
            raise ValueError(f"the other arms have no {min(unknown)}, so new ones take none")
        names, given = with_shared_axis(**(dict.fromkeys(self._priors) | prior))
        with self.plans.lock, Change(self):
            check_size((self.runs, self.num_arms + count), self.device)
            for (name, table), values in zip(self._prior_tables().items(), given, strict=True):
                if values is not None:
                    shape = *(self.batch_shape if len(table) > 1 else ()), count
                    table = self._as_table(self._as_prior(values, name), shape, name)
                elif (table != (table := table[:, :1])).any():
                    raise ValueError(f"the arms differ in {name}, so give the new ones' {name} too")
                columns[f"_prior_{name}"] = table
            self._append(count, names, **columns)

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_query(program, "mean")

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_query(program, "variance")

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        return self._plan_query(program, "quantile", extras=(levels,))

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        draws = self._plan_query(program, "sample", keys=stream.plan_keys(program), draws=n)
        return draws.view(-1, n, self.num_arms)

    def plan_sample_means(self, program: Program) -> Tensor:
        return self._means if hasattr(self, "_means") else super().plan_sample_means(program)

    def plan_update(self, program: Program, seen: Observations) -> None:
        if seen.counts.numel():
            self._check_learning_from_means()
        if hasattr(self, "_means"):
            moments = self._counts, self._num_values, self._means, self._squares, self._skews
            program.launch(add_moments, seen, moments)
        else:
            program.launch(count_arms, seen, self._counts)
        if hasattr(self, "_sums"):
            program.launch(add_values, seen, self._sums)
        for name in self._summed:
            function = getattr(self.family, name)
            inputs = dict.fromkeys(parameters_of(function), seen.values)
            values = plan_elementwise(program, seen.values.shape[1], function, inputs)
            program.launch(add_values, seen._replace(values=values), vars(self)[f"_sum_{name}"])

    def plan_forget(self, program: Program, keep: float) -> None:
        sums = (vars(self)[name] for name in self._statistics if name not in ("_means", "_skews"))
        plan_discount(program, keep, *sums, means=vars(self).get("_means"))

    @property
    def _by_member(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"_prior_{name}" for name in self._priors)

    @property
    def _by_arm(self) -> tuple[str, ...]:  # type: ignore[override]
        return *self._statistics, *self._by_member

    def _check_learning_from_means(self) -> None:
        taken = parameters_of(self.family.parameters)
        refusal = f"counts= does not work with {self.family.__name__}"
        if self._summed:
            raise ValueError(
                f"{refusal}: a mean of outcomes does not give the sum of their {self._summed[0]}; "
                "tell them one by one"
            )
        if "squares" in taken and "num_values" not in taken:
            raise ValueError(
                f"{refusal}: a mean of outcomes does not give their squares; let its parameters "
                "take num_values, and use that in place of count as their degrees of freedom"
            )

    def _prior_tables(self) -> dict[str, Tensor]:
        return {name: vars(self)[f"_prior_{name}"] for name in self._priors}

    def _plan_prior(self, program: Program) -> dict[str, Tensor]:
        """Each setting, [1 or runs, 1 or L]. A subclass may fit them to the data."""
        return self._prior_tables()

    def _plan_query(self, program: Program, name: str, **details: Any) -> Tensor:
        self.require({name} & _QUERIES.keys(), f"reading its {name}")
        parameters, query = self.family.parameters, getattr(self.family, name)
        inputs = {name: vars(self)[f"_sum_{name}"] for name in self._summed}
        inputs |= {
            "count": self._counts,
            "total": vars(self).get("_sums"),
            "squares": vars(self).get("_squares"),
            "num_values": vars(self).get("_num_values"),
        }
        if "sample_mean" in parameters_of(parameters):
            inputs["sample_mean"] = self.plan_sample_means(program)
        inputs |= program.once(self, lambda: self._plan_prior(program))
        return plan_elementwise(program, self.num_arms, parameters, inputs, query, **details)

    def _as_prior(self, values: ArrayLike, name: str) -> np.ndarray:
        return as_finite(values, name)

    def _as_table(self, values: np.ndarray, shape: tuple[int, ...], name: str) -> Tensor:
        return owned(broadcast(values, shape, name).reshape(-1, shape[-1]), self.device)

    def _lacking(self, need: str) -> tuple[str, str | None]:
        if need not in _QUERIES:
            return super()._lacking(need)
        return self.family.__name__, f"give it a function {need}(*parameters{_QUERIES[need]})"

    def _saved_arguments(self) -> dict[str, Any]:
        return {name: self._as_given(table) for name, table in self._prior_tables().items()}

    def __repr__(self) -> str:
        family = f"({self.family.__name__}, " if type(self) is Conjugate else "("
        return super().__repr__().replace("(", family, 1)


def _batch_of(num_arms: int, priors: dict[str, np.ndarray]) -> tuple[int, ...]:
    """The batch shape implied by priors that are each a number, [L] or [..., L]."""
    try:
        shape = np.broadcast_shapes((num_arms,), *(prior.shape for prior in priors.values()))
    except ValueError:
        shape = ()
    if shape[-1:] != (num_arms,):
        shapes = " and ".join(f"{name} has shape {prior.shape}" for name, prior in priors.items())
        raise ValueError(f"{shapes}, but one number or one for each of {num_arms} arms is needed")
    return shape[:-1]
