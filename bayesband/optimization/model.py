"""All that the optimizer has learned from its finished experiments."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bayesband.optimization.encoding import Encoding
from bayesband.optimization.objectives import Objectives
from bayesband.optimization.pareto import is_on_front
from bayesband.optimization.space import Trial, designs_of
from bayesband.optimization.surrogate import Method, Surrogate
from bayesband.posteriors.gp.matern import MaternProcess


class Model:
    """A surrogate for each of K outcomes, from N trials that are `done`."""

    def __init__(
        self,
        encoding: Encoding,
        objectives: Objectives,
        done: list[Trial],
        methods: list[Method],
        priors: list[MaternProcess],
        refit: bool,
    ) -> None:
        self.encoding, self.columns = encoding, encoding.columns
        self.objectives, self.done = objectives, done
        self.designs = designs_of(done, self.columns)
        shape = len(done), len(priors)
        self.outcomes = np.reshape([trial.outcomes for trial in done], shape)
        errors = np.reshape([trial.errors for trial in done], shape)
        self._measured = ~np.isnan(self.outcomes)
        self.points = encoding(self.designs)
        self.surrogates = [
            Surrogate(
                self.points[rows], self.outcomes[rows, k], errors[rows, k], methods[k], prior, refit
            )
            for k, (prior, rows) in enumerate(zip(priors, self._measured.T, strict=True))
        ]
        self.priors = [surrogate.prior for surrogate in self.surrogates] if refit else priors

    def means(self, points: Tensor) -> np.ndarray:
        """The posterior means [M, K], on the processes' scales."""
        return torch.stack([it.process.predict(points)[0] for it in self.surrogates], 1).numpy()

    @cached_property
    def fitted(self) -> np.ndarray:
        return torch.stack([it.means_at_results(self.points) for it in self.surrogates], 1).numpy()

    @cached_property
    def limits(self) -> np.ndarray:
        """[K, 2], on the processes' scales."""
        pairs = zip(self.surrogates, self.objectives.limits, strict=True)
        return np.array([surrogate.standardised(limits) for surrogate, limits in pairs])

    def predict(self, designs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and standard deviations [M, K], in the user's units and signs."""
        points = self.encoding(designs)
        mean, std = np.stack([surrogate.predict(points) for surrogate in self.surrogates], -1)
        return mean * self.objectives.signs, std

    def by_trial(self, results: list[np.ndarray], fill: float | bool) -> np.ndarray:
        """[N, K], from an array for each surrogate's results."""
        table = np.full(self.outcomes.shape, fill)
        table.T[self._measured.T] = np.concatenate(results)
        return table

    @cached_property
    def expected(self) -> np.ndarray:
        """What the other designs predict of each result, [N, K]."""
        return self.by_trial([it.leave_one_out()[0] for it in self.surrogates], np.nan)

    @cached_property
    def outliers(self) -> np.ndarray:
        return self.by_trial([surrogate.outliers() for surrogate in self.surrogates], False)

    @cached_property
    def overruled(self) -> np.ndarray:
        """[N, K]: the results that are too good to be true. A poor one always stands."""
        return self.by_trial([it.overruled & it.warp.is_ahead for it in self.surrogates], False)

    @cached_property
    def averages(self) -> np.ndarray:
        """[N, K]: the mean result of each trial's design, with `expected` for what is overruled."""
        outcomes = self.outcomes
        if self.overruled.any():
            outcomes = np.where(self.overruled, self.expected, outcomes)
        groups = np.unique(self.designs, axis=0, return_inverse=True)[1].ravel()
        sums, counts = np.zeros((2, *outcomes.shape))
        with np.errstate(invalid="ignore", over="ignore"):
            np.add.at(sums, groups, np.where(self._measured, outcomes, 0.0))
            np.add.at(counts, groups, self._measured)
            return sums[groups] / counts[groups]

    @cached_property
    def eligible(self) -> np.ndarray:
        """Which trials' designs were measured within the limits, at the fidelity that counts."""
        is_met, fidelity = self.objectives.are_met(self.averages), self.encoding.fidelity
        return is_met & fidelity.counts(self.designs) if fidelity else is_met

    def best(self, k: int) -> int | None:
        """The eligible trial whose design has the best posterior mean of outcome k."""
        eligible, means = self.eligible, self.fitted[:, k].copy()
        # A lead that the warp has cut short could pass for noise, so there the results decide.
        is_ahead = self.by_trial([it.warp.is_ahead for it in self.surrogates], False)[:, k]
        for row in np.flatnonzero(is_ahead):
            rows = (self.designs == self.designs[row]).all(1)
            means[rows] = self.surrogates[k].standardised(self.averages[rows, k])
        return int(np.flatnonzero(eligible)[means[eligible].argmax()]) if eligible.any() else None

    def front(self) -> np.ndarray:
        """One trial for each design that is eligible and, as measured, not dominated."""
        rows = np.unique(self.designs, axis=0, return_index=True)[1]
        objectives = self.averages[rows, : self.objectives.count]
        kept = self.eligible[rows] & ~np.isnan(objectives).any(1)
        rows = rows[kept][is_on_front(objectives[kept])]
        return rows[np.argsort(-self.averages[rows, 0], kind="stable")]
