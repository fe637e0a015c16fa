"""A Gaussian process with a linear trend in given features."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.process import Process


class Trended(Process):
    """`base`, plus the first of a `trend`'s features, plus the others with standard normal weights.
    The features count from `centre`."""

    def __init__(self, base: Process, trend: Callable[[Tensor], Tensor], centre: Tensor) -> None:
        self._base, self._trend, self._centre, self._split = base, trend, centre, -len(centre)
        self.dimensions, self.device = base.dimensions, base.device
        self.num_normals = base.num_normals and base.num_normals + len(centre) - 1

    def encode(self, points: Tensor) -> Tensor:
        return torch.cat([self._base.encode(points), self._trend(points) - self._centre], 1)

    def mean(self, encoded: Tensor) -> Tensor:
        return self._base.mean(encoded[..., : self._split]) + encoded[..., self._split]

    def variance(self, encoded: Tensor) -> Tensor:
        base, features = self._parts(encoded)
        return self._base.variance(base) + features.square().sum(-1)

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        (left, left_features), (right, right_features) = self._parts(left), self._parts(right)
        return self._base.covariance(left, right) + left_features @ right_features.mT

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        (base, features), count = self._parts(encoded), self._base.num_normals
        paths = self._base.prior_samples(normals[:, :count], base)
        return paths + multiply(normals[:, count:], features.T.to(normals.dtype))

    def _parts(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return encoded[..., : self._split], encoded[..., self._split + 1 :]
