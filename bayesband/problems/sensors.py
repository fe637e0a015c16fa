"""Finding the sensor with the highest reading, set up as in Srinivas et al. (2010)."""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.alignment import (
    with_shared_axis,
)
from bayesband.backend.arrays import CPU, ArrayLike, as_count, as_finite, check_size
from bayesband.oracles.top_k import TopK
from bayesband.posteriors.gp.posterior import GaussianProcess
from bayesband.problems.fixed_means import Gaussian

_NOISE_SHARE = 0.05


class Sensors(Gaussian):
    """Each run freezes one row of `later` [T, L], and each round reads one sensor with noise.

    The mean and covariance of the `earlier` rows make the `prior`, and the noise has 5% of their
    average variance.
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
        earlier, later = as_finite(earlier, "earlier"), as_finite(later, "later")
        if (
            earlier.ndim != 2
            or later.shape[1:] != earlier.shape[1:]
            or len(earlier) < 2
            or not len(later)
        ):
            raise ValueError(
                "readings must be [T, L], with at least 2 earlier rows and 1 later one of the same "
                f"sensors, but have the shapes {earlier.shape} and {later.shape}"
            )
        check_size((max(as_count(runs, "runs"), earlier.shape[1]), earlier.shape[1]), CPU)
        covariance = np.atleast_2d(np.cov(earlier.T))
        self.noise_std = math.sqrt(_NOISE_SHARE * covariance.diagonal().mean())
        if self.noise_std == 0:
            raise ValueError("the earlier readings never change, so they give no prior")
        rows = np.random.default_rng(as_count(seed, "seed", least=0)).permutation(len(later))
        prior = GaussianProcess.from_covariance(earlier.mean(0), covariance, self.noise_std)
        super().__init__(
            later[np.resize(rows, runs)], TopK(1, maximize), self.noise_std, prior=prior
        )
