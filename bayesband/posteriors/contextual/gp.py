"""A sparse Gaussian process over arms and contexts."""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations, degrees_of, weight_of
from bayesband.posteriors.base import grown
from bayesband.posteriors.contextual.base import ContextualPosterior
from bayesband.posteriors.contextual.filtering import is_observed
from bayesband.posteriors.contextual.hierarchy import Fit, Solution, Variances, marginals
from bayesband.posteriors.contextual.nystrom import Nystrom, choose_landmarks
from bayesband.posteriors.contextual.state import LEAST_WEIGHT
from bayesband.validation.arrays import ArrayLike, as_count

KEPT = 4096
"""The latest observations are kept, each as its arm, outcome, weight, degrees and context."""
_ARM, _VALUE, _WEIGHT, _DEGREES, _CONTEXT = range(5)
_LEAST_FRACTION = 0.9
"""The kernel is refitted while the kept observations hold this fraction of the weight."""
_ITEM_LANDMARKS, _ITEM_STRETCH = 32, 1.5
# The normal priors of the log inverse lengthscale, and of each column's departure from it.
_COMMON_STD, _COLUMN_STD = 1.0, 0.5
_LEAST_STEP, _MOST_STEP, _FAINT = 0.02, 0.3, 0.3


@routine
def _keep(
    run: int, seen: tuple[Array, ...], contexts: Array, told: Array, discount: Array, kept: Array
) -> None:
    count = int(told[run])
    for slot in range(contexts.shape[1]):
        if is_observed(seen, run, slot):
            row, count = kept[run, count % kept.shape[1]], count + 1
            row[_ARM], row[_VALUE] = seen[0][run, slot, 0], seen[2][run, slot]
            row[_WEIGHT] = weight_of(seen[3], run, slot) / discount[run]
            row[_DEGREES] = degrees_of(seen, run, slot) / discount[run]
            for j in range(contexts.shape[2]):
                row[_CONTEXT + j] = contexts[run, slot, j]


@routine
def _split(run: int, seen: tuple[Array, ...], most: int, sample: Array, rest: Array) -> None:
    """Deal the arms into an even `sample` of up to `most`, and the `rest`."""
    total, count = 0, 0
    for slot in range(sample.shape[1]):
        total += is_observed(seen, run, slot)
    for slot in range(sample.shape[1]):
        arm = seen[0][run, slot, 0] if is_observed(seen, run, slot) else -1
        is_taken = count * most // max(total, 1) != (count + 1) * most // max(total, 1)
        sample[run, slot, 0], rest[run, slot, 0] = (arm, -1) if is_taken else (-1, arm)
        count += arm >= 0


class ContextualGaussianProcess(ContextualPosterior):
    """A Gaussian process over arms and contexts, for means that are not linear in the context.

    The kernel is a product (Krause and Ong 2011). That of contexts is constant + linear + RBF, and
    that of arms is constant + identity, plus linear + RBF in any `features`. The RBF is represented
    by landmarks, so a round's time and the memory are bounded. Every term's variance, a lengthscale
    for each column and the noise are learned, and units and offsets do not matter. The lengthscales
    and landmarks settle after about 4,000 observations, unless old ones are forgotten.

    Args:
        num_arms: L.
        context_size: c, the number of columns in a `context=`.
        features: Of the arms, [L, d].
        num_landmarks: m. More can follow finer detail; a round costs O(L (m + c)^2).
        noise_std: Of one outcome; by default it is learned.

    Examples:
        >>> posterior = bb.ContextualGaussianProcess(2, 1, num_landmarks=16)
        >>> hours = [[hour] for hour in range(24)]
        >>> posterior.update([[0, 1]] * 24, [[8 <= h < 18, 0.5] for [h] in hours], context=hours)
        >>> posterior.predict([[3], [13], [22]])[0].argmax(1).tolist()
        [1, 0, 1]
    """

    _per_run = ("_kept", "_stretches", "_steps")

    def __init__(
        self,
        num_arms: int,
        context_size: int,
        features: ArrayLike | None = None,
        *,
        num_landmarks: int = 100,
        noise_std: float | None = None,
    ) -> None:
        self._num_landmarks = as_count(num_landmarks, "num_landmarks")
        super().__init__(num_arms, context_size, features, None, noise_std)

    @property
    def lengthscales(self) -> Tensor:
        """Of each context column in its own unit, [..., c]; infinite while it has not varied."""
        return self._shaped(1.0 / self._metric)

    def _allocate(self) -> None:
        super()._allocate()
        self._kept = allocate((self.runs, KEPT, _CONTEXT + self.context_size), self.device)
        # The log inverse lengthscale and each column's departure from it, and their last steps.
        self._stretches = allocate((self.runs, 1 + self.context_size), self.device)
        self._steps = allocate((self.runs, 1 + self.context_size), self.device)

    def _plan_learning(self, program: Program, seen: Observations, overdue: Tensor | None) -> None:
        if seen.arms.shape[1] <= KEPT // 2:
            return super()._plan_learning(program, seen, overdue)
        # The kernel is learned from a sample of a long log, before the rest pushes that out.
        parts = [program.buffer(*seen.arms.shape[1:], dtype=torch.int64) for _ in range(2)]
        program.launch(_split, seen, KEPT // 2, *parts)
        super()._plan_learning(program, seen._replace(arms=parts[0]), overdue)
        super()._plan_learning(program, seen._replace(arms=parts[1]), None)

    def _plan_keeping(self, program: Program, seen: Observations, contexts: Tensor) -> None:
        program.launch(_keep, seen, contexts, self._told, self._fade, self._kept)

    def _item_columns(self) -> Tensor:
        linear = super()._item_columns()
        linear /= float(linear.square().sum(1).mean().sqrt()) or 1.0
        landmarks = choose_landmarks(linear, torch.ones_like(linear[0]), _ITEM_LANDMARKS)
        curved = Nystrom(linear * _ITEM_STRETCH, landmarks * _ITEM_STRETCH).features
        curved = grown(curved - curved.mean(0), 1, _ITEM_LANDMARKS - len(landmarks))
        return torch.cat([linear / 2, curved], 1)

    def _arrange_rows(self, rows: list[int]) -> None:
        places = self._kept.new_full((len(self._features),), -1.0)
        places[rows] = torch.arange(len(rows), dtype=places.dtype, device=self.device)
        self._kept = kept = owned(self._kept, self.device)
        arms = places[kept[:, :, _ARM].long()]
        kept[:, :, _ARM] = arms.clamp(min=0.0)
        kept[:, :, _WEIGHT:_CONTEXT] *= (arms >= 0)[:, :, None]
        super()._arrange_rows(rows)

    def _grow_columns(self, count: int) -> None:
        super()._grow_columns(count)
        for name in ("_kept", "_stretches", "_steps"):
            vars(self)[name] = grown(vars(self)[name], -1, count)

    def _settle(self, runs: list[int]) -> None:
        for run in runs:
            weights = self._kept[run, :, _WEIGHT:_CONTEXT].mul_(self._fade[run])
            weights[weights[:, 0] < LEAST_WEIGHT] = 0.0
        super()._settle(runs)
        for run in runs:
            if (rows := self._rows_to_refit(run)) is not None:
                centred = rows[:, _CONTEXT:] - self._centre[run]
                chosen = choose_landmarks(centred, self._metric_of(run, rows), self._num_landmarks)
                self._landmarks[run] = self._centre[run]
                self._landmarks[run, : len(chosen)] += chosen
                self._whitening[run] = 0.0
                self._rebuild_gram(run, rows, len(chosen))

    def _adapt_basis(
        self, runs: list[int], fit: Fit, variances: Variances, solution: Solution
    ) -> None:
        """One step of the lengthscales up the marginal likelihood, by Rprop."""
        weights, covariances = marginals(solution, variances.own, fit.sharing)
        for place, run in enumerate(runs):
            if (rows := self._rows_to_refit(run)) is None or not fit.has_spread[place]:
                continue
            count = int(self._whitening[run].diagonal().count_nonzero())
            kernel, design = self._design(run, rows, count)
            grads = torch.empty_like(design[:, 1:])
            for arm, part in _by_arm(rows):
                x, weight = design[part, 1:], weights[place, arm]
                errors = design[part, 0] - x @ weight
                grads[part] = errors[:, None] * weight - x @ covariances[place, arm]
                grads[part] *= rows[part, _WEIGHT, None] / variances.noise[place, arm]
            by_column = kernel.stretch_gradient(grads[:, 1 : 1 + count])
            stretches, steps = self._stretches[run], self._steps[run]
            common = by_column.sum(0, keepdim=True) - stretches[:1] / _COMMON_STD**2
            grad = torch.cat([common, by_column - stretches[1:] / _COLUMN_STD**2])
            size = steps.abs() * torch.where(grad * steps > 0, 1.3, 0.5)
            size = torch.where(steps == 0, _MOST_STEP / 3, size).clamp(_LEAST_STEP, _MOST_STEP)
            # A faint gradient takes a faint step, so that rounding decides nothing.
            steps.copy_(size * (grad / _FAINT).clamp(-1.0, 1.0))
            stretches += steps
            self._rebuild_gram(run, rows, count)

    def _rows_to_refit(self, run: int) -> Tensor | None:
        """The kept observations, by arm, if they can stand for all."""
        rows = self._kept[run, self._kept[run, :, _WEIGHT] > 0]
        total = self._gram[run, :, 1, 1].sum()
        if not len(rows) or rows[:, _WEIGHT].sum() < _LEAST_FRACTION * total:
            return None
        return rows[rows[:, _ARM].argsort(stable=True)]

    def _metric_of(self, run: int, rows: Tensor) -> Tensor:
        """With no stretch, a typical context is one lengthscale from the centre."""
        scaled = ((rows[:, _CONTEXT:] - self._centre[run]) * self._gain[run]).clamp(-1.0, 1.0)
        radius = scaled.square().sum(1).mean().sqrt().clamp(min=0.05)
        stretches = self._stretches[run]
        return self._gain[run] * (stretches[0] + stretches[1:]).exp() / radius

    def _design(self, run: int, rows: Tensor, count: int) -> tuple[Nystrom, Tensor]:
        """The kernel under the first `count` landmarks, and each row's (y, x), [N, 1 + C]."""
        centre, metric = self._centre[run], self._metric[run]
        centred = rows[:, _CONTEXT:] - centre
        # Distances from products would be lost to rounding at a wild value, which is far anyway.
        tables = centred, self._landmarks[run, :count] - centre
        kernel = Nystrom(*((table * metric).clamp(-1e3, 1e3) for table in tables))
        design = rows.new_zeros(len(rows), 1 + self._size)
        design[:, 0], design[:, 1] = rows[:, _VALUE] - self._origin[run], 1.0
        design[:, 2 : 2 + count] = kernel.features
        design[:, -self.context_size :] = centred * self._gain[run]
        return kernel, design

    def _rebuild_gram(self, run: int, rows: Tensor, count: int) -> None:
        self._metric[run] = self._metric_of(run, rows)
        kernel, design = self._design(run, rows, count)
        self._whitening[run, :count, :count] = kernel.whitening
        self._gram[run], self._degrees[run] = 0.0, 0.0
        weighted = design * rows[:, _WEIGHT, None]
        for arm, part in _by_arm(rows):
            self._gram[run, arm] = design[part].T @ weighted[part]
            self._degrees[run, arm] = rows[part, _DEGREES].sum()


def _by_arm(rows: Tensor) -> list[tuple[int, slice]]:
    arms, counts = rows[:, _ARM].long().unique_consecutive(return_counts=True)
    ends = counts.cumsum(0).tolist()
    return list(zip(arms.tolist(), map(slice, [0, *ends], ends), strict=True))
