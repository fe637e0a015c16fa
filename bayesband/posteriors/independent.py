"""The base of posteriors that keep a count and a sample mean for each arm."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.base import Posterior


@routine
def arm_of(lane: int, num_arms: int) -> int:
    """The arm of a lane that counts through [n, L]. The first draw needs no division."""
    return lane if lane < num_arms else lane % num_arms


@routine
def _note_correlation(run: int, arms: Array, values: Array, means: Array, out: Array) -> None:
    """Over all pairs seen in one round, add up the products of their errors, and their sizes."""
    for step in range(arms.shape[1]):
        total, size, products, sizes = 0.0, 0.0, 0.0, 0.0
        for slot in range(arms.shape[2]):
            if arms[run, step, slot] >= 0:
                error = values[run, step, slot] - means[run, arms[run, step, slot]]
                products, sizes = products + error * total, sizes + abs(error) * size
                total, size = total + error, size + abs(error)
        out[run, 0] += products
        out[run, 1] += sizes


class IndependentPosterior(Posterior):
    _per_run: ClassVar[tuple[str, ...]] = ("_correlation",)
    _not_saved = ("_correlation",)  # it is the memory of a policy's acquisition

    def __init__(self, num_arms: int, batch_shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(num_arms, batch_shape, device)
        self._counts = allocate((self.runs, self.num_arms), device)
        self._correlation = allocate((self.runs, 2), device)
        """Of the outcomes within a round, as a numerator and a denominator."""

    @property
    def sample_means(self) -> Tensor:
        """The average outcome of each arm, [..., L]; 0 for an arm not yet observed."""
        return self._evaluate(self.plan_sample_means)

    def plan_seen(self, program: Program) -> Tensor:
        return self._counts

    def plan_counts(self, program: Program) -> Tensor:
        """[runs, L]."""
        return self._counts

    def plan_note_correlation(self, program: Program, arms: Tensor, values: Tensor) -> None:
        """Once it has observed `values` at `arms`, both [runs, N, M] for N rounds."""
        means = self.plan_sample_means(program)
        program.launch(_note_correlation, arms, values, means, self._correlation)

    @abstractmethod
    def plan_sample_means(self, program: Program) -> Tensor:
        """[runs, L]."""
