"""A linear model with residuals, as a process whose sample paths pass through its arms' draws."""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.posteriors.gp.process import Process


class WithResiduals(Process):
    """`linear` at any point. A point with an arm's number as one more entry is that arm.

    `pulls` [L, D + 1] are the arms' mean rows times their shrinkages, and `stds` [L] what is left
    of their residuals, as in `residuals.py`.
    """

    def __init__(self, linear: Process, pulls: Tensor, stds: Tensor) -> None:
        self.dimensions, self.device = linear.dimensions, linear.device
        self.num_normals = linear.num_normals + len(stds)
        self._linear, self._pulls, self._stds = linear, pulls, stds

    def encode(self, points: Tensor) -> Tensor:
        """What multiplies theta, then the residual's mean and standard deviation, and the arm."""
        x = torch.nn.functional.pad(self._linear.encode(points[..., : self.dimensions]), (0, 3))
        if points.shape[-1] > self.dimensions:
            arms = points[..., -1].long()
            x[..., :-3] -= self._pulls[arms, :-1]
            x[..., -3:] = torch.stack(
                [self._pulls[arms, -1], self._stds[arms], points[..., -1]], -1
            )
        return x

    def mean(self, encoded: Tensor) -> Tensor:
        return self._linear.mean(encoded[..., :-3]) + encoded[..., -3]

    def variance(self, encoded: Tensor) -> Tensor:
        return self._linear.variance(encoded[..., :-3]) + encoded[..., -2].square()

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        own = left[..., -2, None] * right[..., None, :, -2]
        is_same = left[..., -1, None] == right[..., None, :, -1]
        return self._linear.covariance(left[..., :-3], right[..., :-3]) + is_same * own

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        shared, own = normals.tensor_split([self._linear.num_normals], 1)
        samples = self._linear.prior_samples(shared, encoded[:, :-3])
        return samples.addcmul_(own[:, encoded[:, -1].long()], encoded[:, -2].to(normals.dtype))
