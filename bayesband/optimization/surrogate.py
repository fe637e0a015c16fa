"""The optimizer's model of the outcomes so far, and the acquisition function on it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.improvement import log_expected_improvement
from bayesband.backend.arrays import as_tensor
from bayesband.optimization.columns import Columns
from bayesband.optimization.space import DONE, FAILED, Scorer, Trial
from bayesband.posteriors.gp.data import Outcomes
from bayesband.posteriors.gp.matern import MaternProcess
from bayesband.posteriors.gp.process import Conditioned

ACQUISITIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ei": log_expected_improvement,
    "pi": lambda gain, std: torch.special.log_ndtr(gain / std.clamp(min=1e-9)),
    "ucb": lambda gain, std: gain + 2 * std,
    "greedy": lambda gain, std: gain,
}
"""Acquisition values from mean - best so far and the standard deviation, both standardised."""

# Both as fractions of the signal variance. A pending design counts as known almost exactly, or
# noisy data would make a batch of near copies look worthwhile.
_PENDING_NOISE, _FAILURE_NOISE = 1e-6, 0.05
# A region that always fails keeps its promise, so weighing by the probability of success alone
# would return to it once the rest has been learned. Above this risk, a design is a last resort.
_MOST_RISK, _LAST_RESORT = 0.4, 1e12


class Surrogate:
    """A Gaussian process on standardised outcomes (more is better), with replicates pooled."""

    def __init__(
        self, columns: Columns, trials: list[Trial], prior: MaternProcess, refit: bool
    ) -> None:
        done = [trial for trial in trials if trial.status == DONE]
        designs, values = np.array([t.design for t in done]), np.array([t.outcome for t in done])
        self.designs, first, groups = np.unique(
            designs, axis=0, return_index=True, return_inverse=True
        )
        self.tested = [done[i] for i in first]
        self.outcomes = Outcomes(np.ones(len(done)), values, 0 * values).pooled(groups.ravel())
        (self._centre, self._scale), scaled = self.outcomes.unit(), self.outcomes.standardised()
        self._columns, self._points = columns, columns.coordinates(self.designs)
        self.prior = prior = prior.fitted(self._points, scaled) if refit else prior
        self._values = as_tensor(scaled.means)
        self._noise = as_tensor(prior.noise_variance / scaled.counts)
        self._process = Conditioned(prior, prior.encode(self._points), self._values, self._noise)
        self.fitted = self._process.predict(self._points)[0]

    def predict(self, designs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the function, in the outcomes' unit."""
        return self._in_unit(*self._process.predict(self._columns.coordinates(designs)))

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each tested design's mean outcome as the others predict it, with its deviation."""
        errors, variances = self._process.leave_one_out()
        return self._in_unit(self._values - errors, variances)

    def acquisition(self, name: str, trials: list[Trial]) -> Scorer:
        """Pending and failed designs count as measured at their predicted means (kriging believer).

        A failure is not a poor outcome: it lowers the acquisition value nearby through a second
        process, of the probability of failure.
        """
        prior, process, best, risk = self.prior, self._process, self.fitted.max(), None
        if others := [trial for trial in trials if trial.status != DONE]:
            points = self._columns.coordinates(np.array([trial.design for trial in others]))
            failed = as_tensor(np.array([trial.status == FAILED for trial in others]))
            believed = process.predict(points)[0]
            best = torch.cat([best[None], believed[~failed]]).max()
            certainty = torch.full_like(believed, _PENDING_NOISE * prior.signal_variance)
            known = (self._points, points), (self._values, believed), (self._noise, certainty)
            sites, values, noise = map(torch.cat, known)
            process = Conditioned(prior, prior.encode(sites), values, noise)
            risk = self._failure_model(points[failed]) if failed.any() else None

        def score(points: Tensor) -> np.ndarray:
            mean, variance = process.predict(points)
            scores = ACQUISITIONS[name](mean - best, variance.sqrt())
            if risk is not None:
                p_fail = risk.predict(points)[0].clamp(0, 0.99)
                scores += torch.log1p(-p_fail) - _LAST_RESORT * (p_fail - _MOST_RISK).relu()
            return scores.numpy()

        return score

    def _failure_model(self, failures: Tensor) -> Conditioned:
        """With lengthscales of its own: what makes a run fail may not affect the outcome."""
        prior, points = MaternProcess(self._columns.inputs()), torch.cat([self._points, failures])
        labels = torch.cat([torch.zeros_like(self._values), failures.new_ones(len(failures))])
        return Conditioned(
            prior, prior.encode(points), labels, torch.full_like(labels, _FAILURE_NOISE)
        )

    def _in_unit(self, mean: Tensor, variance: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return self._centre + self._scale * mean.numpy(), self._scale * variance.sqrt().numpy()
