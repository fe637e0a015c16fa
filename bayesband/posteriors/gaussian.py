"""The base of posteriors under which all the arms' means are jointly Gaussian."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate
from bayesband.backend.precision import as_dtype
from bayesband.backend.program import Program
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.gp.paths import SamplePaths
from bayesband.posteriors.gp.process import Process
from bayesband.saving.savable import root_of
from bayesband.validation.alignment import beside
from bayesband.validation.arrays import (
    ArrayLike,
    as_indices,
    as_numbers,
    as_rounds,
    as_scale,
    broadcast,
)


class GaussianPosterior(Posterior):
    supports = Posterior.supports | {"forget", "weights", "add_arms", "sums", "points", "gaussian"}

    def __init__(
        self,
        num_arms: int,
        batch_shape: tuple[int, ...],
        device: torch.device,
        noise_std: ArrayLike | None,
    ) -> None:
        super().__init__(num_arms, batch_shape, device)
        self._given_noise = None if noise_std is None else as_scale(noise_std, "noise_std") ** 2
        self._noise_variance = allocate((self.runs,), device, fill=self._given_noise or 1.0)

    @property
    def noise_std(self) -> Tensor:
        """The noise of one observation, as given or as learned so far, [...]."""
        return self._shaped(self._noise_variance.sqrt())

    def update_total(
        self, arms: ArrayLike, total: ArrayLike, *, counts: ArrayLike | None = None
    ) -> None:
        """Condition on one noisy sum of the arms' means.

        Args:
            arms: [..., K], or a log [N, ..., K].
            total: [...], or [N, ...].
            counts: Each total is the mean of this many; one number, or in the same shape.
        """
        total = as_numbers(beside(total, arms, "total"), "total")
        if counts is not None:
            counts = as_numbers(beside(counts, arms, "counts"), "counts")
            counts = broadcast(counts, total.shape, "counts")
            counts = as_rounds(counts[..., None], self.batch_shape, "counts")
        arms = as_indices(arms, "arms")
        indices = as_rounds(arms, self.batch_shape, "arms")
        totals = as_rounds(total[..., None], self.batch_shape, "total")
        if totals.shape != (*indices.shape[:2], 1) or indices.size == 0:
            raise ValueError(f"arms has shape {arms.shape}, but total has shape {total.shape}")

        self.require({"sums"} if indices.shape[2] > 1 else (), "update_total")
        self._update(indices, totals, 1, counts)

    def predict(self, points: ArrayLike) -> tuple[Tensor, Tensor]:
        """The mean and the variance [...] of the function, without noise.

        Args:
            points: Any inputs, [..., d]. The results are differentiable in them.
        """
        process = self.process()
        return process.predict(process.as_points(points, self._feature_names))

    def sample_paths(
        self,
        n: int = 1,
        generator: torch.Generator | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> SamplePaths:
        """Draws of the whole function, to evaluate, differentiate or maximize anywhere.

        Args:
            n: How many.
            generator: As for `sample`.
            dtype: That of their features and products; by default the posterior's.
        """
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        with torch.inference_mode(False):  # or no gradient could pass through them later
            process, arms = self.process(), self._arms_for_paths()
            return SamplePaths(process, arms, n, generator, dtype, self._feature_names)

    def _arms_for_paths(self) -> Tensor:
        """The points [L, .] at which `process` is the arms' means, even for equal inputs."""
        return self._arms_as_points()

    @property
    def inputs(self) -> Tensor:
        """A copy of the arms as points, [L, d]."""
        return self._arms_as_points().clone()

    @abstractmethod
    def _arms_as_points(self) -> Tensor:
        """[L, d], which may be the posterior's own memory."""

    @abstractmethod
    def process(self) -> Process:
        """The current posterior, over all points and not only the arms. It needs a single run."""

    @abstractmethod
    def freeze(self) -> None:
        """Keep the hyperparameters that have been learned, and learn no more."""

    def snapshot(self) -> Self:
        """An unbatched copy whose hyperparameters stay as they are now."""
        self._require_one_run()
        twin = self.replicate(1, self.device)
        vars(twin)["batch_shape"] = ()
        twin.freeze()
        return twin

    def _believer(self) -> Self:
        super()._believer()
        return self.snapshot()

    def _saved_arguments(self) -> dict[str, Any]:
        return {"noise_std": root_of(self._given_noise)}

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        moments = self.plan_mean(program), self.plan_variance(program)
        return plan_normal_quantile(program, *moments, levels)


def plan_normal_quantile(
    program: Program, mean: Tensor, variance: Tensor, levels: Tensor
) -> Tensor:
    """[runs, L], at `levels` [runs]."""
    out, column = program.buffer(mean.shape[1]), levels[:, None]
    program.dense(
        lambda: torch.addcmul(mean, variance.sqrt(), torch.special.ndtri(column), out=out)
    )
    return out
