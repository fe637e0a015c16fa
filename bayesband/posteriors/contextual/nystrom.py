"""Features of an RBF kernel from a few landmarks, by Nystrom's method."""

from __future__ import annotations

import torch
from torch import Tensor

_JITTER = 1e-6
_LLOYD_STEPS = 3


def _squared_distances(points: Tensor, others: Tensor) -> Tensor:
    norms = points.square().sum(1, keepdim=True) + others.square().sum(1)
    return torch.addmm(norms, points, others.T, alpha=-2.0).clamp_(min=0.0)


def choose_landmarks(points: Tensor, metric: Tensor, most: int) -> Tensor:
    """Up to `most` centres of clusters of `points` [N, c], under the distance |metric * step|."""
    first: dict[bytes, int] = {}
    for place, point in enumerate(points.cpu().numpy()):
        first.setdefault(point.tobytes(), place)
    distinct = points[list(first.values())]
    if len(distinct) <= most:
        return distinct
    centres = distinct[torch.arange(most, device=points.device) * len(distinct) // most]
    for _ in range(_LLOYD_STEPS):
        nearest = _squared_distances(points * metric, centres * metric).argmin(1)
        members = torch.nn.functional.one_hot(nearest, most).double().T
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ points / sizes, centres)
    return centres


class Nystrom:
    """`features` [N, m], whose products approximate exp(-|a - b|^2 / 2) between `points` [N, c]."""

    def __init__(self, points: Tensor, landmarks: Tensor) -> None:
        self.points, self.landmarks = points, landmarks
        self.across = _squared_distances(points, landmarks).mul_(-0.5).clamp_(min=-100.0).exp_()
        self.among = _squared_distances(landmarks, landmarks).fill_diagonal_(0.0)
        self.among.mul_(-0.5).clamp_(min=-100.0).exp_()
        identity = torch.eye(len(landmarks), dtype=points.dtype, device=points.device)
        root = torch.linalg.cholesky(self.among + _JITTER * identity)
        self.whitening = torch.linalg.solve_triangular(root, identity, upper=False)
        self.features = self.across @ self.whitening.T

    def stretch_gradient(self, grads: Tensor) -> Tensor:
        """The gradient [c] in the log of each coordinate's scale, from that in the features.

        The function must not change when the features are rotated, as a likelihood does not.
        """
        of_across = grads @ self.whitening
        of_among = -0.5 * self.whitening.T @ self.features.T @ of_across
        total = torch.zeros_like(self.points[0])
        for points, weights in (
            (self.points, of_across * self.across),
            (self.landmarks, of_among * self.among),
        ):
            total += 2.0 * (points * (weights @ self.landmarks)).sum(0)
            total -= weights.sum(1) @ points.square() + weights.sum(0) @ self.landmarks.square()
        return total
