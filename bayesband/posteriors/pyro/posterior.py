"""A user's Pyro model as a posterior."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, as_tensor
from bayesband.backend.interrupts import interruptible
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations
from bayesband.posteriors.independent import IndependentPosterior
from bayesband.posteriors.pyro import import_pyro, marginals
from bayesband.posteriors.pyro.marginals import COUNT, HAS_FRACTIONS, HIGHEST, LOWEST
from bayesband.posteriors.pyro.refitted import Arrivals, Refitted
from bayesband.posteriors.schedule import is_due, next_due
from bayesband.validation.arrays import as_count

_DEFAULT_DRAWS = {"svi": 1000, "nuts": 500}
# A new value is tried beside a few old ones, since a model may take their spread.
_OLD_VALUES_IN_A_TRIAL = 2

Data = tuple[np.ndarray, np.ndarray]
Fit = tuple[np.ndarray, ...]


@routine
def _mark_novel(run: int, arms: Array, values: Array, outcomes: Array, marks: Array) -> None:
    """Mark a run that is told a value unlike those that its model has accepted.

    A value outside the model's support would make every later fit fail. New extremes are rare, so
    the model can be tried on each.
    """
    for slot in range(arms.shape[1]):
        value = values[run, slot]
        is_inside = outcomes[run, LOWEST] <= value <= outcomes[run, HIGHEST]
        is_first_fraction = outcomes[run, HAS_FRACTIONS] == 0.0 and value % 1.0 != 0.0
        if arms[run, slot] >= 0 and (is_first_fraction or not is_inside):
            marks[run] = True


@routine
def _record(run: int, arms: Array, values: Array, state: tuple[Array, ...], kept: Array) -> None:
    _, _, outcomes, counts, sums = state
    for slot in range(arms.shape[1]):
        arm, value = arms[run, slot], values[run, slot]
        if arm >= 0:
            if 0.0 <= counts[run, arm] < kept.shape[2]:
                kept[run, arm, int(counts[run, arm])] = value
            counts[run, arm] += 1.0
            sums[run, arm] += value
            outcomes[run, LOWEST] = min(outcomes[run, LOWEST], value)
            outcomes[run, HIGHEST] = max(outcomes[run, HIGHEST], value)
            if value % 1.0 != 0.0:
                outcomes[run, HAS_FRACTIONS] = 1.0


class PyroPosterior(IndependentPosterior, Refitted):
    """The posterior of a Pyro model over the arms' means, which may be dependent.

    Between fits, an outcome moves its own arm by a conjugate step.

    Args:
        model: `model(arms, values)` gets CPU tensors [N] of the observations so far, sorted by arm
            and possibly empty. It observes the values with `obs=`, and its latent sites are
            continuous. The arms' means [L] are its return value, or a site "means" or "mean".
        num_arms: L.
        method: "svi", which fits a skewed Gaussian guide, or "nuts".
        num_draws: The joint draws that a fit keeps; by default 1,000, or 500 with NUTS.
        refit_growth: It is refitted whenever the data have grown by this factor; with `None`, only
            for the first data and on `refit()`.
        kept_per_arm: The model sees only this many of an arm's outcomes. Later ones count through
            the conjugate step.
        seed: Of the fits.
    """

    _per_run = (
        *("_counts", "_sums", "_outcomes", "_kept"),
        *("_ordered", "_ranks", "_summary", "_guide"),
    )

    def __init__(
        self,
        model: Callable[[Tensor, Tensor], Any],
        num_arms: int,
        *,
        method: str = "svi",
        num_draws: int | None = None,
        refit_growth: float | None = 1.5,
        kept_per_arm: int = 1000,
        seed: int = 0,
    ) -> None:
        if not callable(model):
            raise ValueError(f"model must be a function model(arms, values), not {model!r}")
        if not isinstance(method, str) or method not in _DEFAULT_DRAWS:
            raise ValueError(f"method must be 'svi' or 'nuts', not {method!r}")
        super().__init__(num_arms, (), CPU)
        self.model, self.method = model, method
        draws = _DEFAULT_DRAWS[method] if num_draws is None else num_draws
        self.num_draws = as_count(draws, "num_draws", least=2)
        self._start_schedule(refit_growth, 0.0, seed)
        self.kept_per_arm = as_count(kept_per_arm, "kept_per_arm")

        size = self.num_arms
        self._sums = allocate((1, size), CPU)
        self._outcomes = allocate((1, 3), CPU)
        self._outcomes[0, LOWEST], self._outcomes[0, HIGHEST] = math.inf, -math.inf
        self._kept = allocate((1, size, self.kept_per_arm), CPU)
        self._ordered = allocate((1, size, self.num_draws), CPU)
        self._ranks = allocate((1, self.num_draws, size), CPU, torch.int64)
        self._summary = allocate((1, size, marginals.IS_UNIT + 1), CPU)

        import_pyro()
        from bayesband.posteriors.pyro.model import ArmModel

        self._arm_model = ArmModel(model, size)
        self._guide = allocate((1, *self._arm_model.guide_shape), CPU)
        prior = self._arm_model.prior_draws(self.num_draws, self._fit_generator(0))
        self._install(0, (*marginals.summarise(prior, *self._observations(0)), self._start(0)))

    def refit(self) -> None:
        """Fit now, in every run. Other threads may go on asking and telling meanwhile."""
        with self.plans.lock:
            data = [(self._observations(run), self._start(run)) for run in range(self.runs)]
        fits = {run: self._fit(*given) for run, given in enumerate(data) if len(given[0][0])}
        with self.plans.lock, Change(self):
            for run, fit in fits.items():
                self._install(run, fit)
                self._postpone(run, 0)

    @property
    def _state(self) -> tuple[Tensor, ...]:
        return self._ordered, self._summary, self._outcomes, self._counts, self._sums

    def plan_mean(self, program: Program) -> Tensor:
        return program.map(marginals.mean, self.num_arms, self._state)

    def plan_variance(self, program: Program) -> Tensor:
        return program.map(marginals.variance, self.num_arms, self._state)

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        return program.map(marginals.quantile, self.num_arms, self._state, levels)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        keys = stream.plan_keys(program)
        draws = program.map(marginals.draw, n * self.num_arms, self._state, self._ranks, keys)
        return draws.view(-1, n, self.num_arms)

    def plan_update(self, program: Program, seen: Observations) -> None:
        told, marks = (seen.arms[:, :, 0], seen.values), self._schedule.plan_due(program, seen)
        program.launch(_mark_novel, *told, self._outcomes, marks)
        self._plan_fits(program, seen, marks)
        program.launch(_record, *told, self._state, self._kept)
        self._schedule.plan_count(program, seen)

    def _admit(self, arrivals: Arrivals) -> None:
        """Try the model on what arrives, and refit the runs that are due. All succeed, or none."""
        due, fits = [], {}
        for run, (arms, values, *_) in arrivals.items():
            start = self._start(run)
            old = self._observations(run, _OLD_VALUES_IN_A_TRIAL)
            self._arm_model.check(np.append(old[0], arms), np.append(old[1], values), start)
            if is_due(self._told[run], len(arms), self._refit_due[run]):
                due.append(run)
                data = self._with_arrivals(run, arms, values)
                if len(data[0]) > self._summary[run, :, COUNT].sum():
                    fits[run] = self._fit(data, start)
        for run in due:
            if run in fits:
                self._install(run, fits[run])
            self._postpone(run, len(arrivals[run][0]))

    def _observations(self, run: int, most_per_arm: int | None = None) -> Data:
        kept = self._kept[run, :, :most_per_arm].cpu().numpy()
        is_filled = np.arange(kept.shape[1]) < self._counts[run].cpu().numpy()[:, None]
        return np.nonzero(is_filled)[0], kept[is_filled]

    def _with_arrivals(self, run: int, arms: np.ndarray, values: np.ndarray) -> Data:
        """The observations as they will be kept once these are recorded."""
        old = self._observations(run)
        arms, values = np.append(old[0], arms), np.append(old[1], values)
        order = np.argsort(arms, kind="stable")
        arms, values = arms[order], values[order]
        is_kept = np.arange(len(arms)) - np.searchsorted(arms, arms) < self.kept_per_arm
        return arms[is_kept], values[is_kept]

    def _start(self, run: int) -> np.ndarray:
        return self._guide[run].cpu().numpy().copy()

    def _fit(self, data: Data, start: np.ndarray) -> Fit:
        generator = self._fit_generator(len(data[0]))
        model, n = self._arm_model, self.num_draws
        with interruptible():
            draws, noise, guide = model.fit(*data, start, self.method, n, generator)
        return *marginals.summarise(draws, *data, noise), guide

    def _install(self, run: int, fit: Fit) -> None:
        tensors = self._ordered, self._ranks, self._summary, self._guide
        for tensor, part in zip(tensors, fit, strict=True):
            tensor[run] = as_tensor(part)

    def _postpone(self, run: int, arriving: int) -> None:
        self._refit_due[run] = next_due(float(self._told[run]) + arriving, self.refit_growth)

    def __repr__(self) -> str:
        model = getattr(self.model, "__name__", type(self.model).__name__)
        settings = super().__repr__().partition("(")[2][:-1]
        return f"PyroPosterior({model}, {settings}, method={self.method!r})"
