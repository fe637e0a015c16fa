"""Processes from a GPyTorch kernel, a covariance matrix, a linear model or a BoTorch model."""

from __future__ import annotations

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import owned
from bayesband.backend.locks import Guard
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.process import Conditioned, Process
from bayesband.posteriors.gp.stationary import (
    NUM_FEATURES,
    fast_covariance,
    fourier_paths,
    is_plain,
)
from bayesband.validation.arrays import ArrayLike, as_finite, broadcast

# A covariance that was rounded to float32 or to a few digits is off by about this much.
_TOLERANCE = 1e-6
# GPyTorch's settings are global, so threads that overlapped would leave them changed.
_SETTINGS = Guard(keeps_state=False)


def _frozen(module: Any, device: torch.device) -> Any:
    with torch.inference_mode(False):
        return copy.deepcopy(module).to(device, torch.float64).eval().requires_grad_(False)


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
        self.kernel = inner = _frozen(kernel, device)
        self._mean_module = mean_module and _frozen(mean_module, device)
        self._transform = None if transform is None else _frozen(transform, device)
        self._amplitude = scale
        while type(inner) is kernels.ScaleKernel:
            self._amplitude *= math.sqrt(inner.outputscale)
            inner = inner.base_kernel
        if type(inner) in (kernels.RBFKernel, kernels.MaternKernel):
            self._nu, self.num_normals = getattr(inner, "nu", math.inf), NUM_FEATURES
            self._lengthscales, self._active = inner.lengthscale[0], self.kernel.active_dims

    def in_unit(self, centre: float, scale: float) -> Self:
        twin = copy.copy(self)
        twin._shift, twin._scale = centre + scale * self._shift, scale * self._scale
        twin._amplitude = scale * self._amplitude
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
        if self.num_normals and is_plain(left, right):
            if self._active is not None:
                left, right = left[:, self._active], right[:, self._active]
            return fast_covariance(left, right, self._nu, self._amplitude**2, self._lengthscales)
        import gpytorch

        with _SETTINGS.lock, gpytorch.settings.lazily_evaluate_kernels(False):
            return self._scale**2 * self.kernel(left, right).to_dense()

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        if not self.num_normals:
            return super().prior_samples(normals, encoded)
        if self._active is not None:
            encoded = encoded[:, self._active]
        return fourier_paths(normals, encoded / self._lengthscales, self._nu, self._amplitude)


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


def process_of_botorch(model: Any, probes: Tensor) -> tuple[Process, float]:
    """The model's posterior, and its observations' noise. `probes` [M, d] check the result."""
    from botorch.models.transforms import Standardize
    from gpytorch.models import ExactGP

    if not (isinstance(model, ExactGP) and hasattr(model, "posterior")):
        raise ValueError(f"model must be an exact BoTorch GP, not {type(model).__name__}")
    if model.num_outputs != 1 or model.train_targets.dim() != 1:
        raise ValueError("model must have one output and no batch shape")
    model = copy.copy(model)
    # Its cached solves can carry an autograd graph, which cannot be copied.
    model.prediction_strategy = None
    model = _frozen(model, probes.device)
    outcome = getattr(model, "outcome_transform", None)
    if outcome is not None and type(outcome) is not Standardize:
        raise ValueError(f"under {type(outcome).__name__} the model's posterior is not Gaussian")
    shift, scale = (0.0, 1.0) if outcome is None else (outcome.means.item(), outcome.stdvs.item())
    try:
        prior = KernelProcess(
            model.covar_module,
            probes.shape[1],
            probes.device,
            mean_module=model.mean_module,
            transform=getattr(model, "input_transform", None),
            shift=shift,
            scale=scale,
        )
        # In evaluation mode the model holds its training inputs already transformed.
        sites, values = model.train_inputs[0].contiguous(), shift + scale * model.train_targets
        noise = scale**2 * model.likelihood.noise.expand(len(sites))
        process, expected = Conditioned(prior, sites, values, noise), model.posterior(probes)
        mean, variance = process.predict(probes)
    except (AttributeError, RuntimeError, IndexError) as error:
        raise ValueError(
            f"the model does not fit candidates of this shape or kind: {error}"
        ) from None
    spread = prior.variance(sites).max()
    errors = (mean - expected.mean[:, 0]).square(), (variance - expected.variance[:, 0]).abs()
    if max(error.max() for error in errors) > 1e-3 * spread:
        raise ValueError(f"{type(model).__name__} is more than its mean_module and covar_module")
    return process, math.sqrt(noise.mean())
