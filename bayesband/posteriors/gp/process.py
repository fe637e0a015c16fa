"""Gaussian processes over points, before and after data. They never change once built."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.data import Outcomes
from bayesband.saving.savable import Savable
from bayesband.validation.alignment import Axis
from bayesband.validation.arrays import ArrayLike, as_finite
from bayesband.validation.encoding import by_column

# Kernels make many temporaries; on the CPU these are several times quicker if they fit the cache.
_NUMBERS_PER_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 26}
_MOST_AT_ONCE = 1024
LEAST_NOISE = 1e-12
"""As a fraction of the prior variance. Below it, rounding would decide between close points."""


def chunks(
    count: int, numbers_each: int, device: torch.device, least: int = 64, multiple: int = 1
) -> Iterator[slice]:
    """Slices of range(count), for work that takes `numbers_each` numbers for each index."""
    step = (
        max(_NUMBERS_PER_CHUNK[device.type] // max(numbers_each, 1), least) // multiple * multiple
    )
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def factorise(gram: Tensor, noise: Tensor) -> Tensor:
    """The Cholesky factor of gram [..., n, n] + diag(noise), with more noise only if need be."""
    for exponent in range(-13, -3):
        cholesky, failed = torch.linalg.cholesky_ex(gram + torch.diag_embed(noise))
        if not failed.any():
            return cholesky
        size = gram.diagonal(0, -2, -1).amax(-1, keepdim=True)
        noise = noise + (failed > 0)[..., None] * size * 10.0**exponent
    raise ValueError("the prior covariance of the observed points is not positive semi-definite")


class Expansion(NamedTuple):
    """n paths, by pathwise conditioning: the process's own, plus `weights` [n, m] times its
    covariance with `sites`."""

    process: Process
    normals: Tensor
    sites: Tensor
    weights: Tensor
    least_noise: float = math.inf
    """The variance of the most precise observation behind them."""


class Process(Savable, ABC):
    """Points [..., M, d] are encoded once, to [..., M, D]; the other methods take that form."""

    dimensions: int
    device: torch.device
    num_normals = 0
    """How many standard normal numbers make one sample path; 0 if there are no sample paths."""
    points_are_arms = False
    """Whether a point is an arm's number, so that there is no prior for new arms."""
    fits_kernel = False
    """Whether it learns from data. It then has `fitted`, `with_fit`, `fit` and `noise_variance`."""
    fits_unit = False
    """Whether, where the noise is learned, the outcomes' mean and scale are too. It then has
    `in_unit`."""
    fit: tuple[Any, ...]
    """The hyperparameters as plain data, which a file holds for each run."""
    noise_variance: float
    """The noise that was fitted along with them."""

    def encode(self, points: Tensor) -> Tensor:
        return points

    @abstractmethod
    def mean(self, encoded: Tensor) -> Tensor:
        """[..., M]."""

    @abstractmethod
    def variance(self, encoded: Tensor) -> Tensor:
        """[..., M]."""

    @abstractmethod
    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        """[..., M, N], in new memory."""

    def gram(self, encoded: Tensor) -> Tensor:
        """The covariance [M, M] of points [M, D], without temporaries of that size."""
        if len(encoded) <= _MOST_AT_ONCE:
            return self.covariance(encoded, encoded)
        gram = allocate((len(encoded), len(encoded)), self.device)
        for part in chunks(len(encoded), len(encoded), self.device):
            rows = self.covariance(encoded[part], encoded[: part.stop])
            gram[part, : part.stop], gram[: part.start, part] = rows, rows[:, : part.start].T
        return gram

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        """Zero-mean samples [n, M], linear in `normals` [n, num_normals] and of their type."""
        raise ValueError("sample paths need a kernel; `sample` draws at the arms")

    def prepared(self, normals: Tensor) -> Tensor:
        """`normals` for many calls of `prior_samples`, followed by what all would compute."""
        return normals

    def features(self, encoded: Tensor) -> Tensor:
        """[num_normals, M], of which `prior_samples` is the product with the normals."""
        return self.prior_samples(torch.eye(self.num_normals, out=encoded.new_empty(0)), encoded)

    def unrolled(self, paths: Expansion) -> Expansion:
        """Paths of this process, in terms of one that holds no data."""
        return paths

    def fitted(
        self, points: Tensor, outcomes: Outcomes, noise_variance: float | None, *, most: int
    ) -> Process:
        """With hyperparameters fitted to at `most` so many of the distinct `points` [n, d], and the
        noise too if `None`."""
        return self

    def with_fit(self, *fit: Any) -> Process:
        """With the hyperparameters of a saved `fit`."""
        return self

    def as_gpytorch(self) -> Any:
        """Its kernel as a new GPyTorch module, if it has one."""
        return None

    def in_unit(self, centre: float, scale: float) -> Process:
        """The process centre + scale * this one."""
        return self

    def spanning(self, points: Tensor) -> Process:
        """Made ready for later fits over a pool that has grown to `points` [L, d]."""
        return self

    def reordered(self, order: list[int]) -> Process:
        """The same prior once arm `order[i]` has become arm i."""
        return self

    def as_points(self, points: ArrayLike, columns: Axis | None, name: str = "points") -> Tensor:
        """A caller's points, checked, as [..., d]. A table's are matched with the `columns`, and
        a tensor keeps its gradient."""
        if getattr(points, "ndim", 2) <= 2:
            points = by_column(points, columns, name)
        is_kept = isinstance(points, Tensor) and (points.is_cuda or points.requires_grad)
        if is_kept and bool(points.isfinite().all()):
            array = points.double()
        else:
            array = as_tensor(as_finite(points, name))
        if array.ndim <= 1 and self.dimensions == 1:
            array = array[..., None]
        if array.shape[-1:] != (self.dimensions,):
            raise ValueError(
                f"{name} must be [..., {self.dimensions}], but has shape {tuple(array.shape)}"
            )
        return array.to(self.device)

    def predict(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance [...] at `points` [..., d], in bounded memory."""
        rows = points.reshape(-1, self.dimensions)
        mean, variance = rows.new_empty(len(rows)), rows.new_empty(len(rows))
        for part in self.chunks(len(rows)):
            encoded = self.encode(rows[part])
            mean[part], variance[part] = self.mean(encoded), self.variance(encoded)
        return mean.view(points.shape[:-1]), variance.view(points.shape[:-1])

    def chunks(self, count: int) -> Iterator[slice]:
        """Of points to encode. Each chunk reads a factor of `width` squared, so it is not small."""
        return chunks(count, self.width, self.device, least=max(min(self.width // 2, 512), 64))

    @property
    def width(self) -> int:
        """About how many numbers an encoded point takes."""
        return self.dimensions

    def to(self, device: torch.device) -> Self:
        if device == self.device:
            return self
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Process | torch.nn.Module):
                # A module moves in place, and the original may be shared.
                value = copy.deepcopy(value) if isinstance(value, torch.nn.Module) else value
                setattr(moved, name, value.to(device))
        moved.device = device
        return moved


class Conditioned(Process):
    """`prior`, given `values` [n] with the noise variances `noise` [n].

    The values are at the prior's encoded `sites` [n, D], or else sums `design` [n, m] of the
    values at m sites. A point's encoding is the prior's, followed by its whitened covariance with
    the data.
    """

    def __init__(
        self,
        prior: Process,
        sites: Tensor,
        values: Tensor,
        noise: Tensor,
        design: Tensor | None = None,
    ) -> None:
        self.dimensions, self.device = prior.dimensions, prior.device
        self._prior, self._sites, self._design = prior, sites, design
        self._values, self._split = values, sites.shape[-1]
        self._noise, self._cholesky = self._factorised(noise)
        self._weights = self._whitened((values - self._summed(prior.mean(sites)))[None])[0]
        self.num_normals = prior.num_normals and prior.num_normals + len(values)

    @property
    def prior(self) -> Process:
        return self._prior

    @property
    def width(self) -> int:
        return self._split + len(self._sites)

    def encode(self, points: Tensor) -> Tensor:
        base = self._prior.encode(points)
        seen = self._summed(self._prior.covariance(base.flatten(0, -2), self._sites))
        return torch.cat([base, self._whitened(seen).view(*base.shape[:-1], len(self._noise))], -1)

    def mean(self, encoded: Tensor) -> Tensor:
        base, known = self._parts(encoded)
        return self._prior.mean(base) + known @ self._weights

    def variance(self, encoded: Tensor) -> Tensor:
        base, known = self._parts(encoded)
        return (self._prior.variance(base) - known.square().sum(-1)).clamp(min=0.0)

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        (left, left_known), (right, right_known) = self._parts(left), self._parts(right)
        return self._prior.covariance(left, right) - left_known @ right_known.mT

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        """Matheron's rule: a prior path, moved by what it would have observed."""
        normals, (base, known) = self.prepared(normals), self._parts(encoded)
        seen, shared = normals[:, self.num_normals :].tensor_split([len(self._noise)], 1)
        paths = self._prior.prior_samples(shared, base)
        if len(seen) == 1:  # converting `known` would cost more than this product
            return paths - (known @ seen[0].double()).to(paths.dtype)
        return multiply(-seen, known.mT.to(paths.dtype), add_to=paths)

    def prepared(self, normals: Tensor) -> Tensor:
        if normals.shape[1] > self.num_normals > 0:
            return normals
        shared, seen = self._observed_by(normals)
        return torch.cat([normals, seen.to(normals.dtype), self._prior.prepared(shared)], 1)

    def unrolled(self, paths: Expansion) -> Expansion:
        (shared, seen), (sites, known) = self._observed_by(paths.normals), self._parts(paths.sites)
        whitened = self._weights - seen - paths.weights @ known
        own = torch.linalg.solve_triangular(self._cholesky, whitened, upper=False, left=False)
        weights = torch.cat([paths.weights, own if self._design is None else own @ self._design], 1)
        noise = min(paths.least_noise, float(self._noise.min()))
        sites = torch.cat([sites, self._sites])
        return self._prior.unrolled(Expansion(self._prior, shared, sites, weights, noise))

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each value's residual from what the others predict, and the variance of that, [n]."""
        inverse = self._whitened(torch.eye(len(self._noise), out=self._cholesky.new_empty(0)))
        variances = 1 / inverse.square().sum(1)
        return (inverse @ self._weights) * variances, variances

    def site_weights(self) -> Tensor:
        """[n]: the mean is the prior's plus these times the covariance with the data."""
        weights = self._weights[:, None]
        return torch.linalg.solve_triangular(self._cholesky.mT, weights, upper=True)[:, 0]

    def _factorised(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The `noise` raised to its floor, and the Cholesky factor of the values' covariance."""
        gram = self._summed(self._summed(self._prior.gram(self._sites)).mT)
        noise = torch.maximum(noise, LEAST_NOISE * gram.diagonal()).clamp(min=1e-300)
        return noise, factorise(gram, noise)

    def _observed_by(self, normals: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's part of the normals, and what its paths would have observed, whitened."""
        shared, errors = normals.tensor_split([self._prior.num_normals], dim=1)
        seen = self._summed(self._prior.prior_samples(shared.double(), self._sites))
        return shared, self._whitened(seen + errors * self._noise.sqrt())

    def _parts(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return encoded[..., : self._split], encoded[..., self._split :]

    def _summed(self, at_sites: Tensor) -> Tensor:
        return at_sites if self._design is None else at_sites @ self._design.mT

    def _whitened(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._cholesky.mT, rows, upper=True, left=False)
