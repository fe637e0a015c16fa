"""Draws of a whole function, which can be evaluated anywhere and in any order."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import MOST_NUMBERS, allocate, as_tensor
from bayesband.backend.copying import ByValue
from bayesband.backend.precision import fits_float32, multiply
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.posteriors.gp.climbing import climb
from bayesband.posteriors.gp.process import Expansion, Process, chunks
from bayesband.validation.alignment import Axis
from bayesband.validation.arrays import ArrayLike, as_count

_GROUP = 32
_SOBOL_POINTS, _MOST_CANDIDATES, _STARTS = 4096, 4096, 10
# These climb together, each evaluated at the points of all.
_FUNCTIONS_AT_ONCE = {"cpu": 16, "cuda": 256}
_MOST_ERROR = 0.01
"""In float32, as a fraction of the noise's standard deviation."""


class SamplePaths(ByValue):
    """Functions drawn from a posterior by pathwise conditioning (Matheron's rule).

    `posterior.sample_paths(n)` builds them, and later updates do not change them. They are
    differentiable in their inputs. Stationary kernels are drawn from Fourier features; the paths of
    a linear kernel or a linear model are exact.

    Args:
        process: The posterior as a function of points.
        candidates: [L, d], the points at which to evaluate by default.
        n: How many functions to draw.
        generator: The source of the draws; `None` takes the system's entropy.
        dtype: That of the features and products. float32 is used only where its rounding stays far
            below the noise; the attribute `dtype` says which it was.
        columns: The inputs' names, with which a DataFrame of points is matched.

    Examples:
        >>> paths = bb.GaussianProcess(np.linspace(0, 1, 50)).sample_paths(3)
        >>> paths([[0.25], [0.75]]).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        process: Process,
        candidates: Tensor,
        n: int,
        generator: torch.Generator | None,
        dtype: torch.dtype,
        columns: Axis | None = None,
    ) -> None:
        self._columns = columns
        self._process, self._candidates, self.n = process, candidates, as_count(n, "n")
        paths = _drawn(process, candidates[:1], self.n, generator)
        is_safe = dtype == torch.float64 or _suits_float32(paths, candidates)
        self.dtype = dtype if is_safe else torch.float64
        """The type of the features and products; the values are float64."""
        normals = paths.process.prepared(paths.normals).to(self.dtype)
        self._paths = paths._replace(normals=normals, weights=paths.weights.to(self.dtype))

    def __call__(self, points: ArrayLike | None = None) -> Tensor:
        """Every function's values, [n, ...], in float64, and differentiable in the points.

        Args:
            points: [..., d]. By default the candidates.
        """
        points = self._points(points)
        rows = points.reshape(-1, points.shape[-1])
        values = allocate((self.n, len(rows)), points.device)
        for part in self._chunks(rows):
            values[:, part] = self._at(rows[part])
        return values.view(self.n, *points.shape[:-1])

    def maximize(self, bounds: ArrayLike) -> Tensor:
        """Each function's highest point in a box, [n, d]: continuous Thompson sampling.

        Every function climbs by its gradient from its best among Sobol points and candidates, so
        it can miss a narrow peak.

        Args:
            bounds: [2, d], the lower corner and then the upper one. An input whose two bounds are
                equal stays fixed.

        Examples:
            >>> x = np.linspace(0, 1, 21)
            >>> posterior = bb.GaussianProcess(x, noise_std=1e-4)
            >>> posterior.update(range(21), -((x - 0.32) ** 2))
            >>> best = posterior.sample_paths(4).maximize([[0.0], [1.0]])
            >>> best.shape, bool(((best - 0.32).abs() < 0.05).all())
            (torch.Size([4, 1]), True)
        """
        return self._extremes(bounds, 1.0)

    def minimize(self, bounds: ArrayLike) -> Tensor:
        """Each function's lowest point in a box, [n, d].

        Args:
            bounds: [2, d], as for `maximize`.
        """
        return self._extremes(bounds, -1.0)

    def split(self, size: int) -> list[SamplePaths]:
        """The same functions in groups, whose values take less memory.

        Args:
            size: How many each group has, but for the last.
        """
        groups, size = [], as_count(size, "size")
        for normals, weights in zip(
            self._paths.normals.split(size), self._paths.weights.split(size), strict=True
        ):
            groups.append(group := copy.copy(self))
            group.n, group._paths = (
                len(normals),
                self._paths._replace(normals=normals, weights=weights),
            )
        return groups

    def top_k(
        self, k: int, points: ArrayLike | None = None, *, maximize: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Each function's k best points, found a chunk at a time, in bounded memory.

        Args:
            k: How many points to keep for each function.
            points: [M, d]. By default the candidates.
            maximize: Whether the highest values are best, or the lowest.

        Returns:
            The values and their row numbers in `points`, both [n, k] and best first.
        """
        points = self._points(points)
        if points.ndim != 2:
            raise ValueError(f"points must be [M, d], but has shape {tuple(points.shape)}")
        if as_count(k, "k") > len(points):
            raise ValueError(f"k={k} is above the number of points, {len(points)}")
        best = points.new_empty(self.n, 0)
        rows = best.long()
        for part in self._chunks(points):
            values, places = _best_of(self._at(points[part]), k, maximize)
            best, kept = _best_of(torch.cat([best, values], 1), k, maximize)
            rows = torch.cat([rows, places + part.start], 1).gather(1, kept)
        return best, rows

    def _points(self, points: ArrayLike | None) -> Tensor:
        return (
            self._candidates if points is None else self._process.as_points(points, self._columns)
        )

    def _chunks(self, points: Tensor) -> Iterator[slice]:
        prior, normals, sites, *_ = self._paths
        numbers = prior.width + len(sites) + normals.shape[1] + self.n
        return chunks(len(points), numbers, points.device, least=2048, multiple=_GROUP)

    def _at(self, points: Tensor) -> Tensor:
        prior, normals, sites, weights, _ = self._paths
        encoded = prior.encode(points)
        values = prior.prior_samples(normals, encoded)
        if len(sites):
            for part in chunks(len(points), len(sites), points.device, least=len(weights)):
                rows = prior.covariance(sites, encoded[part]).to(self.dtype)
                multiply(weights, rows, add_to=values[:, part])
        return values.double().add_(prior.mean(encoded))

    def _extremes(self, bounds: ArrayLike, sign: float) -> Tensor:
        from scipy.stats import qmc

        with torch.inference_mode(False), torch.no_grad():
            low, high = self._box(bounds)
            span = high - low
            sobol = as_tensor(qmc.Sobol(len(low), seed=0).random(_SOBOL_POINTS)).to(low.device)
            # In many dimensions, only starts near the data find what the data have shown.
            known = self._candidates[:: -(-len(self._candidates) // _MOST_CANDIDATES), : len(low)]
            units = torch.cat([sobol, ((known - low) / span.where(span > 0, 1.0)).clamp(0.0, 1.0)])
            starts = units[self.top_k(_STARTS, low + span * units, maximize=sign > 0)[1]]
            size = _FUNCTIONS_AT_ONCE[low.device.type]
            best = [
                climb(partial(group._at_own, low, span, sign), own)
                for group, own in zip(self.split(size), starts.split(size), strict=True)
            ]
            return torch.minimum(low + span * torch.cat(best), high)

    def _at_own(self, low: Tensor, span: Tensor, sign: float, units: Tensor) -> Tensor:
        """Function i at the points `units[i]` of a box, [n, k]."""
        values = self._at((low + span * units).flatten(0, 1))
        return sign * values.unflatten(1, units.shape[:2]).diagonal().T

    def _box(self, bounds: ArrayLike) -> Tensor:
        shape, size = tuple(np.shape(bounds)), self._process.dimensions
        if shape != (2, size) and (shape, size) != ((2,), 1):
            raise ValueError(
                f"bounds must be [2, {size}], low and then high, but has shape {shape}"
            )
        box = self._process.as_points(bounds, self._columns, "bounds").detach().clone()
        if (is_empty := box[0] > box[1]).any():
            raise ValueError(
                f"the lower bound of input {int(is_empty.nonzero()[0])} is above its upper"
            )
        return box

    def __repr__(self) -> str:
        return f"SamplePaths({self.n:,} functions, {len(self._candidates):,} candidates)"


def _drawn(process: Process, probe: Tensor, n: int, generator: torch.Generator | None) -> Expansion:
    """Solved once for each path, so that a point costs only its features and its kernel row."""
    probe, count = process.encode(probe), process.num_normals
    if count == 0:
        process.prior_samples(probe[:, :0], probe)  # which says why there are no paths
    if n * count > (limit := MOST_NUMBERS[process.device.type]):
        raise ValueError(
            f"{n:,} sample paths of {count:,} weights each are above the limit of {limit:,} "
            f"numbers; draw at most {limit // count:,} at a time"
        )
    program, stream = Program(1, process.device), Stream(0, 1, process.device)
    normals = plan_normals(program, stream.plan_keys(program), n * count).view(n, count)
    stream.restart(generator)
    program.run()
    return process.unrolled(Expansion(process, normals, probe[:0], normals[:, :0]))


def _suits_float32(paths: Expansion, candidates: Tensor) -> bool:
    """Whether its rounding stays far below the noise. Precise data bring large weights."""
    prior = paths.process
    sites = paths.sites if len(paths.sites) else prior.encode(candidates[:_GROUP])
    variance = float(prior.variance(sites).max())
    size = variance**0.5 + variance * float(paths.weights.norm(dim=1).max())
    error = torch.finfo(torch.float32).eps * size
    return fits_float32(variance) and error <= _MOST_ERROR * paths.least_noise**0.5


def _best_of(values: Tensor, k: int, maximize: bool) -> tuple[Tensor, Tensor]:
    """As `topk` along [n, M], in one pass: the k best lie in the k groups with the best leaders."""
    count, left_over = divmod(values.shape[1], _GROUP)
    if left_over or count < 2 * k:
        return values.topk(min(k, values.shape[1]), largest=maximize)
    groups = values.unflatten(1, (_GROUP, count))
    chosen = (groups.amax(1) if maximize else groups.amin(1)).topk(k, largest=maximize).indices
    members = torch.arange(0, values.shape[1], count, device=values.device)
    places = (chosen[:, :, None] + members).flatten(1)
    best, kept = values.gather(1, places).topk(k, largest=maximize)
    return best, places.gather(1, kept)
