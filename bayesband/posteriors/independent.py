"""The base of posteriors that keep a count and a sample mean for each arm."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate
from bayesband.backend.program import Program
from bayesband.backend.routine import routine
from bayesband.posteriors.base import Posterior


@routine
def arm_of(lane: int, num_arms: int) -> int:
    """The arm of a lane that counts through [n, L]. The first draw needs no division."""
    return lane if lane < num_arms else lane % num_arms


class IndependentPosterior(Posterior):
    def __init__(self, num_arms: int, batch_shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(num_arms, batch_shape, device)
        self._counts = allocate((self.runs, self.num_arms), device)

    @property
    def sample_means(self) -> Tensor:
        """The average outcome of each arm, [..., L]; 0 for an arm not yet observed."""
        return self._evaluate(self.plan_sample_means)

    def plan_seen(self, program: Program) -> Tensor:
        return self._counts

    def plan_counts(self, program: Program) -> Tensor:
        """[runs, L]."""
        return self._counts

    @abstractmethod
    def plan_sample_means(self, program: Program) -> Tensor:
        """[runs, L]."""
