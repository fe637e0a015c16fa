"""Processes from a GPyTorch kernel, a covariance matrix or a linear model."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.locks import Guard
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.features import NoPaths, terms_of
from bayesband.posteriors.gp.process import Process
from bayesband.posteriors.gp.stationary import fast_covariance, is_plain, weighted_features
from bayesband.validation.arrays import ArrayLike, as_finite, broadcast

# A covariance that was rounded to float32 or to a few digits is off by about this much.
_TOLERANCE = 1e-6
# GPyTorch's settings are global, so threads that overlapped would leave them changed.
_SETTINGS = Guard(keeps_state=False)


def frozen(module: Any, device: torch.device) -> Any:
    with torch.inference_mode(False):
        return copy.deepcopy(module).to(device, torch.float64).eval().requires_grad_(False)


def dense(kernel: Any, left: Tensor, right: Tensor) -> Tensor:
    import gpytorch

    with _SETTINGS.lock, gpytorch.settings.lazily_evaluate_kernels(False):
        return kernel(left, right).to_dense()


class KernelProcess(Process):
    """shift + scale * f(transform(x)), where f has a GPyTorch `kernel` and `mean_module`."""

    fits_unit = True

    def __init__(
        self,
        kernel: Any,
        dimensions: int,
        device: torch.device,
        *,
        mean_module: Any = None,
        transform: Any = None,
        shift: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        from gpytorch import kernels

        if not isinstance(kernel, kernels.Kernel):
            raise ValueError(f"kernel must be a GPyTorch kernel, not {type(kernel).__name__}")
        if kernel.batch_shape:
            raise ValueError(f"kernel must be unbatched, but has the batch {kernel.batch_shape}")
        self.dimensions, self.device, self._shift, self._scale = dimensions, device, shift, scale
        self.kernel = frozen(kernel, device)
        self._mean_module = mean_module and frozen(mean_module, device)
        self._transform = None if transform is None else frozen(transform, device)
        self._read_kernel()

    def _read_kernel(self) -> None:
        self._terms, self._no_paths = [], ""
        try:
            self._terms = terms_of(self.kernel, self._inputs_of_kernel)
        except NoPaths as error:
            self._no_paths = str(error)
        self.num_normals = sum(term.num_normals for term in self._terms)
        names = [[factor.name for factor in term.factors] for term in self._terms]
        self._radial = self._terms[0].factors[0] if names in ([["RBF"]], [["Matern"]]) else None

    @property
    def _inputs_of_kernel(self) -> int:
        """A transform may add or drop some."""
        if self._transform is None:
            return self.dimensions
        return self._transform(allocate((1, self.dimensions), self.device)).shape[-1]

    def to(self, device: torch.device) -> Self:
        if (moved := super().to(device)) is not self:
            moved._read_kernel()
        return moved

    def as_gpytorch(self) -> Any:
        return copy.deepcopy(self.kernel)

    def in_unit(self, centre: float, scale: float) -> Self:
        twin = copy.copy(self)
        twin._shift, twin._scale = centre + scale * self._shift, scale * self._scale
        return twin

    def encode(self, points: Tensor) -> Tensor:
        points = points if self._transform is None else self._transform(points)
        # Column-major, because kernels centre and scale one input at a time.
        return points.mT.contiguous().mT

    def mean(self, encoded: Tensor) -> Tensor:
        if self._mean_module is None:
            return encoded.new_full(encoded.shape[:-1], self._shift)
        return self._shift + self._scale * self._mean_module(encoded)

    def variance(self, encoded: Tensor) -> Tensor:
        try:
            return self._scale**2 * self.kernel(encoded, diag=True).to_dense()
        except (RuntimeError, IndexError) as error:
            shape = tuple(encoded.shape)
            raise ValueError(f"the kernel does not fit points of shape {shape}: {error}") from None

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        if self._radial is not None and is_plain(left, right):
            _, kernel, columns = self._radial
            if columns != list(range(left.shape[1])):
                left, right = left[:, columns], right[:, columns]
            variance = self._scale**2 * self._terms[0].variance
            return fast_covariance(left, right, self._radial.nu, variance, kernel.lengthscale[0])
        return self._scale**2 * dense(self.kernel, left, right)

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        if self._no_paths:
            raise ValueError(self._no_paths)
        parts = zip(
            self._terms, normals.split([it.num_normals for it in self._terms], 1), strict=True
        )
        first, *others = (term.samples(own, encoded, self._scale) for term, own in parts)
        return sum(others, first)

    def features(self, encoded: Tensor) -> Tensor:
        if (factor := self._radial) is None:
            return super().features(encoded)
        std = self._scale * self._terms[0].variance ** 0.5
        return weighted_features(factor.embedded(encoded), factor.nu, std)


class TabulatedProcess(Process):
    """A mean [L] and a covariance [L, L]. A point is an arm's number."""

    dimensions = 1
    points_are_arms = True

    def __init__(self, mean: ArrayLike, covariance: ArrayLike, device: torch.device) -> None:
        matrix = as_finite(covariance, "covariance")
        if matrix.ndim != 2 or matrix.size == 0 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"covariance must be [L, L], but has shape {matrix.shape}")
        self.device, self.size = device, len(matrix)
        self._mean = owned(broadcast(as_finite(mean, "mean"), (self.size,), "mean"), device)
        if np.abs(matrix - matrix.T).max() > _TOLERANCE * np.abs(matrix).max():
            raise ValueError("covariance must be symmetric")
        self._covariance = _semi_definite(owned((matrix + matrix.T) / 2, device))

    @classmethod
    def _rebuild(cls, arguments: dict[str, Any]) -> Self:
        # Mending a singular matrix a second time would round it differently.
        process = cls(**arguments)
        process._covariance.copy_(arguments["covariance"])
        return process

    def reordered(self, order: list[int]) -> Self:
        twin = copy.copy(self)
        twin.size = len(order)
        twin._mean, twin._covariance = self._mean[order], self._covariance[order][:, order]
        return twin

    def encode(self, points: Tensor) -> Tensor:
        if not ((points == points.round()) & (points >= 0) & (points < self.size)).all():
            raise ValueError(f"a point must be the number of one of the {self.size} arms")
        return points

    def mean(self, encoded: Tensor) -> Tensor:
        return self._mean[encoded[..., 0].long()]

    def variance(self, encoded: Tensor) -> Tensor:
        return self._covariance.diagonal()[encoded[..., 0].long()]

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        return self._covariance[left.long(), right.long().mT]


class LinearProcess(Process):
    """(x - centre) . theta, for theta ~ N(mean, factor factor'). Any further entry is an offset."""

    def __init__(self, centre: Tensor, mean: Tensor, factor: Tensor) -> None:
        self.dimensions, self.device, self.num_normals = len(centre), centre.device, len(mean)
        self._centre, self._mean, self._factor = centre, mean, factor

    def encode(self, points: Tensor) -> Tensor:
        return torch.nn.functional.pad(
            points - self._centre, (0, self.num_normals - self.dimensions), value=1.0
        )

    def mean(self, encoded: Tensor) -> Tensor:
        return encoded @ self._mean

    def variance(self, encoded: Tensor) -> Tensor:
        return (encoded @ self._factor).square().sum(-1)

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        return (left @ self._factor) @ (right @ self._factor).mT

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        return multiply(normals, (encoded @ self._factor).T.to(normals.dtype))


def _semi_definite(matrix: Tensor) -> Tensor:
    """The matrix, without any negative eigenvalues that rounding gave it."""
    if torch.linalg.cholesky_ex(matrix).info == 0:
        return matrix
    values, vectors = torch.linalg.eigh(matrix)
    if values[0] < -_TOLERANCE * values[-1]:
        raise ValueError(
            f"covariance must be positive semi-definite, but has the eigenvalue {values[0]:.3g}"
        )
    return (vectors * values.clamp(min=0.0)) @ vectors.T
