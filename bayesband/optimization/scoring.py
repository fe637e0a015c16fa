"""The acquisition function: what it is worth to try a design next, given all the trials so far."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition
from bayesband.acquisition.improvement import log_expected_improvement
from bayesband.backend.arrays import CPU, as_tensor
from bayesband.optimization.belief import Belief
from bayesband.optimization.large import Large
from bayesband.optimization.model import Model
from bayesband.optimization.pareto import is_on_front, log_hypervolume_improvement, open_boxes
from bayesband.optimization.space import FAILED, PENDING, Trial, designs_of
from bayesband.posteriors.gp.matern import MaternProcess
from bayesband.posteriors.gp.process import Conditioned, Process, chunks

ACQUISITIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ei": log_expected_improvement,
    "pi": lambda gain, std: torch.special.log_ndtr(gain / std.clamp(min=1e-9)),
    "ucb": lambda gain, std: gain + 2 * std,
    "greedy": lambda gain, std: gain,
}
"""Acquisition values from mean - best so far and the standard deviation, both standardised."""

_Predictors = Sequence[Callable[[Tensor], tuple[Tensor, Tensor]]]

_FAILURE_NOISE = 0.05
# A region that always fails keeps its promise, so weighing by the probability of success alone
# would return to it once the rest has been learned. Above this risk, a design is a last resort.
_MOST_RISK, _LAST_RESORT = 0.4, 1e12
# So is one that is this close to a pending design, in ranges. Where the model is sure
# of its optimum, the believer alone would pick it again and again.
_LEAST_DISTANCE = 0.03
# Hypervolume counts from this fraction of each objective's range below its worst tested value.
_REFERENCE_MARGIN = 0.1


class Scorer:
    """Values [M] of designs [M, P]; greater is better.

    Pending and failed designs count as measured at their predicted means. A failure is not a poor
    outcome: it lowers the value nearby through a second process, of the probability of failure.
    """

    def __init__(
        self, model: Model, acquisition: str | Acquisition, trials: list[Trial], seed: int
    ) -> None:
        self._model, self._acquisition, count = model, acquisition, model.objectives.count
        self._t, self._seed = len(trials) + 1, seed
        pending, failed = (
            designs_of([trial for trial in trials if trial.status == status], model.columns)
            for status in (PENDING, FAILED)
        )
        self._risk = self._failure_model(failed) if len(failed) else None
        self._processes: list[Process] = [surrogate.process for surrogate in model.surrogates]
        reached, self._points, self._pending = model.fitted, model.points, model.points[:0]
        if len(pending) or len(failed):
            points = model.encoding(np.vstack([pending, failed]))
            self._processes = [surrogate.believing(points) for surrogate in model.surrogates]
            self._pending = points[: len(pending)]
            reached = np.vstack([reached, model.means(self._pending)])
            self._points = torch.cat([model.points, self._pending])
        is_met = np.ones(len(reached), bool)
        if fidelity := model.encoding.fidelity:
            is_met = fidelity.counts(designs := np.vstack([model.designs, pending]))
            if not is_met.any():
                reached, is_met = model.means(model.encoding(fidelity.for_real(designs))), ~is_met
        for k in model.objectives.limited:
            is_met &= (model.limits[k, 0] <= reached[:, k]) & (reached[:, k] <= model.limits[k, 1])
        self._reached = reached[is_met, :count]
        # A pick lowers the variances and raises the best so far.
        self.never_rises = acquisition in ("ei", "ucb", "greedy") and not (
            fidelity or len(model.objectives.limited)
        )
        if count > 1:
            worst = model.fitted.min(0) - _REFERENCE_MARGIN * np.ptp(model.fitted, axis=0)
            front = self._reached[is_on_front(self._reached)]
            self._boxes = open_boxes(front, np.maximum(worst, model.limits[:, 0])[:count])

    @property
    def rough(self) -> Callable[[np.ndarray], np.ndarray] | None:
        model = self._model
        is_large = any(isinstance(it.process, Large) for it in model.surrogates)
        is_marginal = isinstance(self._acquisition, str) and not model.encoding.fidelity
        return self._roughly if is_large and is_marginal else None

    def leaders(self, rng: np.random.Generator) -> np.ndarray:
        """The tested designs, those first near which a search should start."""
        model = self._model
        if model.objectives.is_plain:
            return model.designs[np.argsort(-model.outcomes[:, 0], kind="stable")]
        rows = [rng.permutation(model.front()), rng.permutation(len(model.designs))]
        return model.designs[np.concatenate(rows)]

    @property
    def process(self) -> Process:
        """Of the first outcome, with the pending designs counted as measured."""
        return self._processes[0]

    def log_success(self, points: Tensor) -> Tensor:
        """What the risk of failure adds to the scores [M]."""
        if self._risk is None:
            return points.new_zeros(len(points))
        p_fail = self._risk.predict(points)[0].clamp(0, 0.99)
        return torch.log1p(-p_fail) - _LAST_RESORT * (p_fail - _MOST_RISK).relu()

    def spacing(self, points: Tensor, more: int = 0) -> tuple[Tensor, float]:
        """The distances [M] from the pending designs, and the least that is wanted. A crowd of
        those, and of `more` to come, shortens it."""
        columns, pending = self._model.columns, self._pending
        dimensions = max(sum(column.numeric and column.varies for column in columns), 1)
        least = min(_LEAST_DISTANCE, 0.2 / (len(pending) + more) ** (1 / dimensions))
        if len(pending) == 0:
            return points.new_full((len(points),), least), least
        return torch.cat([torch.cdist(it, pending).amin(1) for it in points.split(1 << 13)]), least

    def __call__(self, designs: np.ndarray) -> np.ndarray:
        return self._scores(designs, [process.predict for process in self._processes])

    def _roughly(self, designs: np.ndarray) -> np.ndarray:
        processes = (surrogate.process for surrogate in self._model.surrogates)
        predictors = [
            it.predict_roughly if isinstance(it, Large) else it.predict for it in processes
        ]
        return self._scores(designs, predictors)

    def _scores(self, designs: np.ndarray, predictors: _Predictors) -> np.ndarray:
        parts = chunks(len(designs), self._processes[0].dimensions, CPU, least=4096)
        return np.concatenate([self._score(designs[part], predictors).numpy() for part in parts])

    def _score(self, designs: np.ndarray, predictors: _Predictors) -> Tensor:
        model = self._model
        points = model.encoding(designs)
        if fidelity := model.encoding.fidelity:
            real = model.encoding(fidelity.for_real(designs))
            scores = self._improvement(log_expected_improvement, real, predictors)
            scores += self._log_correlation(points, real) + as_tensor(fidelity.log_savings(designs))
        elif isinstance(self._acquisition, str):
            scores = self._improvement(ACQUISITIONS[self._acquisition], points, predictors)
        else:
            scores = self._by_rule(self._acquisition, points)
        if self._risk is not None:
            scores += self.log_success(points)
        if len(self._pending):
            scores -= crowding(*self.spacing(points))
        return scores

    def _improvement(
        self, formula: Callable[[Tensor, Tensor], Tensor], points: Tensor, predictors: _Predictors
    ) -> Tensor:
        model, count = self._model, self._model.objectives.count
        means, variances = zip(*(predict(points) for predict in predictors), strict=True)
        stds = [variance.sqrt() for variance in variances]
        if len(self._reached) == 0:  # until a design meets the limits, nothing else counts
            scores = torch.zeros_like(means[0])
        elif count > 1:
            moments = torch.stack(means[:count], 1), torch.stack(stds[:count], 1)
            scores = log_hypervolume_improvement(*moments, self._boxes)
        else:
            scores = formula(means[0] - self._reached.max(), stds[0])
        for k in model.objectives.limited:
            scores += _log_probability_between(model.limits[k], means[k], stds[k])
        return scores

    def _log_correlation(self, points: Tensor, real: Tensor) -> Tensor:
        """Of a result at each of `points` with the function at `real`; the mean over outcomes."""
        correlations = []
        for process, surrogate in zip(self._processes, self._model.surrogates, strict=True):
            rough, exact = process.encode(points)[:, None], process.encode(real)[:, None]
            noisy = process.variance(rough) + surrogate.noise_variance
            variances = noisy * process.variance(exact)
            correlations.append(process.covariance(rough, exact)[:, 0] / (variances + 1e-30).sqrt())
        return torch.cat(correlations, 1).abs().mean(1).clamp(1e-9, 1).log()

    def _by_rule(self, rule: Acquisition, points: Tensor) -> Tensor:
        """The rule sees the user's unit and direction, and the best design so far as observed."""
        surrogate, sign = self._model.surrogates[0], float(self._model.objectives.signs[0])
        points = torch.cat([self._points[self._reached.argmax(), None], points])
        belief = Belief(self._processes[0], points, sign * surrogate.centre, sign * surrogate.scale)
        return belief.scores(rule, self._t, self._seed)

    def _failure_model(self, failed: np.ndarray) -> Conditioned:
        """With lengthscales of its own: what makes a run fail may not affect the outcome."""
        encoding, tested = self._model.encoding, np.unique(self._model.designs, axis=0)
        prior, points = MaternProcess(encoding.inputs), np.vstack([tested, failed])
        labels = as_tensor(np.repeat([0.0, 1.0], [len(tested), len(failed)]))
        noise = torch.full_like(labels, _FAILURE_NOISE)
        return Conditioned(prior, prior.encode(encoding(points)), labels, noise)


def crowding(distances: Tensor, least: float) -> Tensor:
    """What a design loses for being near a pending one."""
    return _LAST_RESORT * (1 - distances / least).relu()


def _log_probability_between(limits: np.ndarray, mean: Tensor, std: Tensor) -> Tensor:
    """Accurate in both tails, since the interval is mirrored into the lower one."""
    below, above = ((end - mean) / std.clamp(min=1e-9) for end in limits.tolist())
    inner = torch.special.log_ndtr(torch.minimum(above, -below))
    outer = torch.special.log_ndtr(torch.minimum(below, -above))
    return inner + torch.log1p(-(outer - inner).exp().clamp(max=1 - 1e-12))
