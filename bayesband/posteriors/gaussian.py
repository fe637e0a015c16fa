"""The base of posteriors under which all the arms' means are jointly Gaussian."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, allocate, as_scale
from bayesband.backend.program import Program
from bayesband.posteriors.base import Posterior


class GaussianPosterior(Posterior):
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

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        mean, variance = self.plan_mean(program), self.plan_variance(program)
        out = program.buffer(self.num_arms)
        column = levels[:, None]
        program.dense(
            lambda: torch.addcmul(mean, variance.sqrt(), torch.special.ndtri(column), out=out)
        )
        return out

    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        ones = program.buffer(arms.shape[1], 1, fill=1.0)
        self.plan_update_sums(program, arms.unsqueeze(2), ones, values)

    @abstractmethod
    def plan_update_sums(
        self, program: Program, arms: Tensor, amounts: Tensor, values: Tensor
    ) -> None:
        """Observe `values` [runs, M], each a noisy sum of `amounts` times the means of `arms`.

        `arms` and `amounts` are [runs, M, W]. A sum in which every arm is -1 is skipped.
        """
