"""A linear model with residuals, as a process over points."""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.posteriors.gp.process import Process

# Features that differ by less than this share of their range are the same; float32 keeps as much.
_SAME = 1e-6


class ResidualProcess(Process):
    """`linear`, plus a residual. A point is a new arm unless it has the features of just one arm,
    or has an arm's number as one more entry. Sample paths leave out the residuals of new arms.

    `points` [L, d] are the arms' features, `pulls` [L, D + 1] their mean rows times their
    shrinkages, and `stds` [L + 1] what is left of their residuals and of a new arm's; see
    `residuals.py`.
    """

    def __init__(self, linear: Process, points: Tensor, pulls: Tensor, stds: Tensor) -> None:
        self.dimensions, self.device = linear.dimensions, linear.device
        self.num_normals = linear.num_normals + len(points)
        self._linear, self._points, self._pulls, self._stds = linear, points, pulls, stds
        span = points.amax(0) - points.amin(0)
        self._units = 1 / torch.where(span > 0, span, points[0].abs().clamp(min=1e-100))
        # Along a direction with no rational relations, only equal points fall together.
        steps = torch.arange(self.dimensions, device=self.device).double()
        self._direction = self._units * (steps + 1).sin()
        self._keys, self._order = self._key(points).sort()

    def _key(self, points: Tensor) -> Tensor:
        return ((points - self._points[0]) * self._direction).sum(-1)

    def _arms_at(self, points: Tensor, keys: Tensor) -> Tensor:
        """-1 for a new arm."""
        around = torch.searchsorted(self._keys, keys)[..., None] + torch.arange(
            -1, 2, device=self.device
        )
        arms = self._order[around.clamp(0, len(self._order) - 1)]
        distances = ((self._points[arms] - points[..., None, :]) * self._units).abs().amax(-1)
        is_near = distances < _SAME
        first, last = (
            arms.where(is_near, len(self._order)).amin(-1),
            arms.where(is_near, -1).amax(-1),
        )
        return last.where(first == last, -1)

    def encode(self, points: Tensor) -> Tensor:
        """What multiplies theta; the residual's mean and standard deviation; the arm; the key."""
        x = points[..., : self.dimensions]
        keys = self._key(x.detach())
        is_numbered = points.shape[-1] > self.dimensions
        arms = points[..., -1].long() if is_numbered else self._arms_at(x.detach(), keys)
        pulls = self._pulls[arms] * (arms >= 0)[..., None]
        own = torch.stack([pulls[..., -1], self._stds[arms], arms, keys], -1)
        return torch.cat([self._linear.encode(x) - pulls[..., :-1], own], -1)

    def mean(self, encoded: Tensor) -> Tensor:
        return self._linear.mean(encoded[..., :-4]) + encoded[..., -4]

    def variance(self, encoded: Tensor) -> Tensor:
        return self._linear.variance(encoded[..., :-4]) + encoded[..., -3].square()

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        is_same = (left[..., None, -2:] == right[..., None, :, -2:]).all(-1)
        own = is_same * left[..., -3, None].square()
        return self._linear.covariance(left[..., :-4], right[..., :-4]) + own

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        shared, own = normals.tensor_split([self._linear.num_normals], 1)
        arms, samples = encoded[:, -2].long(), self._linear.prior_samples(shared, encoded[:, :-4])
        return samples.addcmul_(own[:, arms], (encoded[:, -3] * (arms >= 0)).to(normals.dtype))
