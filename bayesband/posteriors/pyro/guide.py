"""A skewed Gaussian over a model's unconstrained latents."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import exprel

from bayesband.backend.arrays import CPU

MOST_CORRELATED = 2048


class Guide(NamedTuple):
    """Points are centre + factor z, where z is normal but for a `skew` [D] of each coordinate.

    `factor` is [D, D], or [D, 1] for independent coordinates. Without the skew, a rate that has had
    no success would come out 30% too uncertain.
    """

    centre: np.ndarray
    skew: np.ndarray
    factor: np.ndarray

    @staticmethod
    def packed_shape(size: int, most_correlated: int = MOST_CORRELATED) -> tuple[int, int]:
        return size, 2 + (size if size <= most_correlated else 1)

    @classmethod
    def unpack(cls, packed: np.ndarray) -> Guide | None:
        """Zeros stand for no guide."""
        parts = packed[:, 0], packed[:, 1], packed[:, 2:]
        return cls(*map(np.copy, parts)) if packed.any() else None

    def pack(self) -> np.ndarray:
        return np.column_stack(self)

    @property
    def is_diagonal(self) -> bool:
        return self.factor.shape[1] == 1

    def place(self, z: np.ndarray) -> np.ndarray:
        """centre + factor z, for z [..., D]."""
        return self.centre + (z * self.factor[:, 0] if self.is_diagonal else z @ self.factor.T)

    def standardised(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `place`, for [n, D]."""
        offsets = (points - self.centre).T
        if self.is_diagonal:
            return (offsets / self.factor).T
        try:
            return np.linalg.solve(self.factor, offsets).T
        except np.linalg.LinAlgError:
            # An improper density stretches a guide without end, which the chains go on to report.
            return np.linalg.lstsq(self.factor, offsets)[0].T

    def pulled_back(self, grads: np.ndarray) -> np.ndarray:
        """Gradients [n, D] with respect to z, from those with respect to the points."""
        return grads * self.factor.T if self.is_diagonal else grads @ self.factor

    def at(self, normals: np.ndarray) -> np.ndarray:
        """The draws that standard `normals` [n, D] make."""
        return self.place(skewed(normals, self.skew))

    def draws(self, n: int, generator: torch.Generator) -> np.ndarray:
        """[n, D]."""
        return self.at(balanced_normals(n, len(self.centre), generator))

    def log_probs(self, normals: np.ndarray) -> np.ndarray:
        """Of the draws `at` these, [n], but for a constant."""
        return -(normals * (0.5 * normals + self.skew)).sum(1)

    def given_first(self, count: int) -> Guide:
        """Of the other coordinates, if the first `count` are at their centre."""
        if not count:
            return self
        factor = self.factor[count:]
        if not self.is_diagonal:
            # A triangular factor of the same covariance, whose corner is the conditional one's.
            factor = np.linalg.qr(self.factor.T).R.T
            factor = (factor * np.sign(factor.diagonal()))[count:, count:]
        return Guide(self.centre[count:], self.skew[count:], factor)


def skewed(normals: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """A shifted log-normal with the mean 0 and the entropy of the normal, whatever the skew."""
    return normals * exprel(skew * normals) - 0.5 * skew * exprel(0.5 * skew * skew)


def balanced_normals(n: int, size: int, generator: torch.Generator) -> np.ndarray:
    """[n, size] in mirrored pairs, with the exact variance and, if n allows, no correlation."""
    shape = -(-n // 2), size
    half = torch.randn(shape, generator=generator, dtype=torch.float64, device=CPU).numpy()
    if len(half) >= size > 0:
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right
    half = half / np.sqrt(np.square(half).mean(0))
    return np.concatenate([half, -half])[:n]
