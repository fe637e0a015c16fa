"""Sample paths of a GPyTorch kernel that is built from sums and products.

The kernel is multiplied out into terms. In each, the stationary factors share one set of Fourier
features, and the factors of finite rank, such as linear ones, have exact features.
"""

from __future__ import annotations

import math
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.stationary import (
    NUM_FEATURES,
    directions,
    fourier_paths,
    spectrum,
    squared_radii,
    tail_densities,
    tail_quantiles,
)

_STATIONARY = ("RBF", "Matern", "RQ", "Periodic", "Cosine", "SpectralMixture")
_FINITE = ("Linear", "Polynomial", "Constant", "Index", "PositiveIndex")
_MOST_NORMALS = 1 << 18


class NoPaths(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"sample paths need sums and products of {', '.join(_STATIONARY + _FINITE)} kernels, "
            f"but {cause}; `sample` draws at the candidates under any kernel"
        )


class Factor(NamedTuple):
    """A kernel without parts, and the `columns` of the points that it sees."""

    name: str
    kernel: Any
    columns: list[int]

    @property
    def nu(self) -> float:
        """A Matérn kernel's smoothness; infinite for the others."""
        return getattr(self.kernel, "nu", math.inf)

    def embedded(self, points: Tensor) -> Tensor:
        """For a stationary one: coordinates [M, e] in which it has its standard spectrum."""
        sees_all, kernel = self.columns == list(range(points.shape[1])), self.kernel
        x = points if sees_all else points[:, self.columns]
        if self.name == "Periodic":  # an RBF kernel on circles
            angles, unit = 2 * math.pi * x / kernel.period_length, kernel.lengthscale.sqrt()
            return torch.cat([angles.cos() / unit, angles.sin() / unit], 1)
        if self.name == "Cosine":
            return math.pi * x / kernel.period_length
        return 2 * math.pi * x if self.name == "SpectralMixture" else x / kernel.lengthscale

    def frequencies(self, tails: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """[e, F], from uniform numbers `tails` [2, F], of which low ones give high frequencies."""
        from scipy import special

        kernel, size, count = self.kernel, len(self.columns), tails.shape[1]
        if self.name == "Cosine":
            return rng.choice([-1.0, 1.0], (1, count))
        size *= 2 if self.name == "Periodic" else 1
        squares = squared_radii(size, self.nu, tails[0])
        if self.name == "RQ":  # a gamma mixture of RBF kernels
            squares *= special.gammainccinv(float(kernel.alpha), tails[1]) / float(kernel.alpha)
        frequencies = directions(size, count, rng) * np.sqrt(squares)
        if self.name != "SpectralMixture":
            return frequencies
        weights = kernel.mixture_weights.cpu().numpy()
        shares = np.column_stack([tails[1], rng.random((count, size - 1))]).T
        picks = np.searchsorted(np.cumsum(weights)[:-1] / weights.sum(), shares)
        means, scales = (
            table[:, 0].cpu().numpy()[picks, np.arange(size)[:, None]]
            for table in (kernel.mixture_means, kernel.mixture_scales)
        )
        return rng.choice([-1.0, 1.0], means.shape) * means + scales * frequencies

    def features(self, points: Tensor) -> Tensor:
        """For one of finite rank: [M, r]."""
        x, kernel = points[:, self.columns], self.kernel
        if self.name == "Linear":
            return x * kernel.variance.sqrt()
        if self.name == "Polynomial":  # one of its `power` equal factors
            return torch.cat([x, kernel.offset.sqrt().expand(len(x), 1)], 1)
        if self.name == "Constant":
            return kernel.constant.sqrt().expand(len(x), 1)
        values, vectors = torch.linalg.eigh(kernel._eval_covar_matrix())
        return (vectors * values.clamp(min=0.0).sqrt())[x[:, 0].long()]

    @property
    def rank(self) -> int:
        ranks = {"Linear": len(self.columns), "Polynomial": len(self.columns) + 1, "Constant": 1}
        return ranks.get(self.name) or len(self.kernel.covar_factor)


class Term:
    """`variance` times the product of the `factors`."""

    def __init__(self, variance: float, factors: list[Factor]) -> None:
        self.variance, self.factors = variance, factors
        self._stationary = [factor for factor in factors if factor.name in _STATIONARY]
        self._finite = [factor for factor in factors if factor.name in _FINITE]
        self._rank = math.prod(factor.rank for factor in self._finite)
        self._is_radial = [factor.name for factor in self._stationary] in (["RBF"], ["Matern"])
        # The frequencies of the others cannot be spread as evenly, so there are more.
        waves = NUM_FEATURES * (1 if self._is_radial else 4) if self._stationary else 1
        self.num_normals = self._rank * waves

    def samples(self, normals: Tensor, points: Tensor, scale: float) -> Tensor:
        """[n, M], times `scale`, from `normals` [n, num_normals]."""
        std, finite = scale * math.sqrt(self.variance), points.new_ones(len(points), 1)
        for factor in self._finite:
            finite = (finite[:, :, None] * factor.features(points)[:, None]).flatten(1)
        if not self._stationary:
            return multiply(normals, (std * finite.T).to(normals.dtype))
        embedded = torch.cat([factor.embedded(points) for factor in self._stationary], 1)
        frequencies, amplitudes = self._spectrum
        by_rank = normals.reshape(len(normals) * self._rank, -1)
        paths = fourier_paths(by_rank, embedded, frequencies, std * amplitudes)
        if not self._finite:
            return paths
        return (paths.unflatten(0, (-1, self._rank)) * finite.T.to(paths.dtype)).sum(1)

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """The frequencies of a product are sums of its factors', which are independent."""
        from scipy.stats import qmc

        first, count = self._stationary[0], self.num_normals // self._rank // 2
        device = next(first.kernel.parameters()).device
        if self._is_radial:
            return spectrum(len(first.columns), first.nu, device)
        rng, number = np.random.default_rng(0), len(self._stationary)
        tails = qmc.Sobol(2 * number, seed=rng).random(count).T.clip(1e-4 / count)
        tails = tails.reshape(number, 2, count)
        # Each factor has its turn at rare, high frequencies; the weights undo that preference.
        for turn, block in enumerate(np.array_split(tails, number, axis=2)):
            block[turn, 0] = tail_quantiles(block[turn, 0])
        weights = 1 / tail_densities(tails[:, 0]).mean(0)
        parts = [it.frequencies(own, rng) for it, own in zip(self._stationary, tails, strict=True)]
        arrays = np.concatenate(parts), np.sqrt(weights / weights.sum())
        with torch.inference_mode(False):
            return as_tensor(arrays[0]).to(device), as_tensor(arrays[1]).to(device)


def seen_by(kernel: Any, columns: list[int]) -> list[int]:
    """Those of the `columns` that a kernel selects when it is called."""
    active = kernel.active_dims
    try:
        return columns if active is None else [columns[i] for i in active.reshape(-1).tolist()]
    except IndexError:
        raise ValueError(
            f"the kernel does not fit points of {len(columns)} inputs: its active_dims are "
            f"{active.tolist()}"
        ) from None


def terms_of(kernel: Any, dimensions: int) -> list[Term]:
    """Raises `NoPaths` for a kernel that has no such form."""
    terms = _terms(kernel, seen_by(kernel, list(range(dimensions))))
    if (count := sum(term.num_normals for term in terms)) > _MOST_NORMALS:
        raise NoPaths(f"this one needs {count:,} features, above the limit of {_MOST_NORMALS:,}")
    return terms


def _terms(kernel: Any, columns: list[int]) -> list[Term]:
    kind = type(kernel)
    is_known = kind.__module__.startswith(("gpytorch.kernels", "botorch.models.kernels"))
    name = kind.__name__.removesuffix("Kernel") if is_known and "keops" not in str(kind) else ""
    if name == "Scale":  # it selects the columns for its base
        scale, inner = float(kernel.outputscale), _terms(kernel.base_kernel, columns)
        return [Term(scale * term.variance, term.factors) for term in inner]
    if name in ("Additive", "Product"):
        parts = [_terms(part, seen_by(part, columns)) for part in kernel.kernels]
        if name == "Additive":
            return [term for part in parts for term in part]
        return [
            Term(math.prod(it.variance for it in each), [f for it in each for f in it.factors])
            for each in product(*parts)
        ]
    if name not in _STATIONARY + _FINITE:
        raise NoPaths(f"this one has a {kind.__name__}")
    if name == "Cosine" and len(columns) > 1:
        raise NoPaths("a CosineKernel is a covariance only over one input")
    factors = [Factor(name, kernel, columns)] * (int(kernel.power) if name == "Polynomial" else 1)
    is_mixture = name == "SpectralMixture"
    return [Term(float(kernel.mixture_weights.sum()) ** len(columns) if is_mixture else 1, factors)]
