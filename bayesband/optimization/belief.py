"""A process at some points as a `Posterior`, so that the library's acquisitions can score them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, as_acquisition
from bayesband.backend.arrays import CPU
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.parts.observations import Observations
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.gaussian import plan_normal_quantile
from bayesband.posteriors.gp.process import Process
from bayesband.validation.arrays import LARGEST


class Belief(Posterior):
    """shift + scale * `process` at `points` [L, d], of which only the first counts as observed.

    A draw is a sample path, so one seed gives one function, whatever the points are.
    """

    def __init__(self, process: Process, points: Tensor, shift: float, scale: float) -> None:
        super().__init__(len(points), (), CPU)
        self._process, self._points, self._scale = process, points, scale
        mean, variance = process.predict(points)
        self._mean, self._variance = (shift + scale * mean)[None], (scale**2 * variance)[None]
        self._counts = torch.zeros_like(self._mean)
        self._counts[0, 0] = 1.0

    def plan_mean(self, program: Program) -> Tensor:
        return self._mean

    def plan_variance(self, program: Program) -> Tensor:
        return self._variance

    def plan_seen(self, program: Program) -> Tensor:
        return self._counts

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        return plan_normal_quantile(program, self._mean, self._variance, levels)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        process, out = self._process, program.buffer(n * self.num_arms).view(1, n, -1)
        size = max(process.num_normals, 1)
        normals = plan_normals(program, stream.plan_keys(program), n * size).view(n, size)

        def draw() -> None:
            paths = process.prior_samples(normals, process.encode(self._points))
            torch.add(self._mean, paths, alpha=self._scale, out=out[0])

        program.dense(draw)
        return out

    def plan_update(self, program: Program, seen: Observations) -> None:
        raise ValueError("the optimizer's posterior learns only through tell")

    def scores(self, rule: Acquisition, t: int, seed: int) -> Tensor:
        """Those of all but the first point, on the process's scale, where greater is better."""
        generator = torch.Generator().manual_seed(seed)
        scores = rule(self, t=t, maximize=self._scale > 0, generator=generator)[1:]
        if scores.isnan().any():
            raise ValueError(f"{rule!r} gave a design the score NaN")
        unit = math.copysign(1.0, self._scale) if rule.only_ranks else self._scale
        return (scores / unit).clamp(-LARGEST, LARGEST)


def as_rule(acquisition: Any, process: Process) -> Acquisition:
    """A user's acquisition, checked to work with a `Belief`."""
    points = torch.from_numpy(np.zeros((1, process.dimensions)))
    rule = as_acquisition(acquisition, Belief(process, points, 0.0, 1.0))
    if rule.chooses_action:
        raise ValueError(f"{rule!r} chooses whole actions, but the optimizer needs scores")
    return rule
