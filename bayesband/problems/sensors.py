"""Finding the sensor with the highest reading, set up as in Srinivas et al. (2010)."""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.arrays import CPU, check_size
from bayesband.oracles.top_k import TopK
from bayesband.posteriors.gp.posterior import GaussianProcess
from bayesband.problems.fixed_means import Gaussian
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_numbers

_NOISE_FRACTION = 0.05


class Sensors(Gaussian):
    """A Gaussian-process bandit from a sensor network's readings, as in Srinivas et al. (2010).

    Each run freezes the readings of one time, and each round reads one sensor with noise.

    Args:
        earlier: [T, L] readings, with NaN for gaps. Their mean and covariance make the `prior`,
            and the noise has 5% of their average variance.
        later: [T', L] readings, of which each run takes a row that is not all gaps. A gap in it
            is filled with its posterior mean, given the row's readings.
        runs: How many rows to take.
        maximize: Whether the highest reading is sought, or the lowest.
        seed: Decides which rows are taken.
    """

    prior: GaussianProcess

    def __init__(
        self,
        earlier: ArrayLike,
        later: ArrayLike,
        *,
        runs: int = 20,
        maximize: bool = True,
        seed: int = 0,
    ) -> None:
        _, (earlier, later) = with_shared_axis(earlier=earlier, later=later)
        earlier, later = _with_gaps(earlier, "earlier"), _with_gaps(later, "later")
        if (
            earlier.ndim != 2
            or later.shape[1:] != earlier.shape[1:]
            or len(earlier) < 2
            or np.isnan(later).all()
        ):
            raise ValueError(
                "readings must be [T, L], with at least 2 earlier rows and 1 later one of the same "
                f"sensors, but have the shapes {earlier.shape} and {later.shape}"
            )
        check_size((max(as_count(runs, "runs"), earlier.shape[1]), earlier.shape[1]), CPU)
        mean, covariance = _moments(earlier)
        self.noise_std = math.sqrt(_NOISE_FRACTION * covariance.diagonal().mean())
        if self.noise_std == 0:
            raise ValueError("the earlier readings never change, so they give no prior")
        later = later[~np.isnan(later).all(axis=1)]
        rows = np.random.default_rng(as_count(seed, "seed", least=0)).permutation(len(later))
        truths = later[np.resize(rows, runs)]
        for truth in truths:
            if (gaps := np.isnan(truth)).any():
                seen = covariance[~gaps][:, ~gaps] + self.noise_std**2 * np.eye((~gaps).sum())
                weights = np.linalg.solve(seen, (truth - mean)[~gaps])
                truth[gaps] = mean[gaps] + covariance[gaps][:, ~gaps] @ weights
        prior = GaussianProcess.from_covariance(mean, covariance, self.noise_std)
        super().__init__(truths, TopK(1, maximize), self.noise_std, prior=prior)


def _with_gaps(readings: ArrayLike, name: str) -> np.ndarray:
    values = as_numbers(readings, name).astype(np.float64)
    as_finite(values[~np.isnan(values)], name)
    return values


def _moments(readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gaps count as the mean, and each variance is scaled back to that of the readings alone.

    Unlike covariances taken pair by pair, this is positive semidefinite.
    """
    counts = (~np.isnan(readings)).sum(axis=0)
    if counts.min() < 2:
        raise ValueError(f"sensor {counts.argmin()} has fewer than 2 earlier readings")
    mean, scale = np.nanmean(readings, axis=0), np.sqrt((len(readings) - 1) / (counts - 1))
    covariance = np.cov(np.where(np.isnan(readings), mean, readings).T)
    return mean, covariance * np.outer(scale, scale)
