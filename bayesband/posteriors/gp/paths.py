"""Draws of a whole function, which can be evaluated anywhere and in any order."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate
from bayesband.backend.copying import ByValue
from bayesband.backend.precision import fits_float32, multiply
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.posteriors.gp.process import Expansion, Process, chunks
from bayesband.validation.alignment import Axis
from bayesband.validation.arrays import ArrayLike, as_count

_GROUP = 32
_MOST_ERROR = 0.01
"""In float32, as a fraction of the noise's standard deviation."""


class SamplePaths(ByValue):
    """Functions drawn from a posterior by pathwise conditioning (Matheron's rule).

    `posterior.sample_paths(n)` builds them, and later updates do not change them. A kernel's prior
    is drawn from 2,048 Fourier features; a linear model's paths are exact.

    Args:
        process: The posterior as a function of points.
        candidates: [L, d], the points at which to evaluate by default.
        n: How many functions to draw.
        generator: The source of the draws; `None` takes the system's entropy.
        dtype: That of the features and products. float32 is used only where its rounding stays far
            below the noise; the attribute `dtype` says which it was.
        columns: The inputs' names, with which a DataFrame of points is matched.

    Example:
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
        program, stream = Program(1, process.device), Stream(0, 1, process.device)
        normals = plan_normals(program, stream.plan_keys(program), self.n * process.num_normals)
        stream.restart(generator)
        program.run()
        normals, probe = normals.view(self.n, process.num_normals), process.encode(candidates[:1])
        process.prior_samples(normals[:1], probe)  # raises if there are no paths
        # Solved once for each path, so that a point costs only its features and its kernel row.
        paths = process.unrolled(Expansion(process, normals, probe[:0], normals[:, :0]))
        self.dtype = (
            dtype if dtype == torch.float64 or _suits_float32(paths, candidates) else torch.float64
        )
        """The type of the features and products; the values are float64."""
        self._paths = paths._replace(
            normals=paths.normals.to(self.dtype), weights=paths.weights.to(self.dtype)
        )

    def __call__(self, points: ArrayLike | None = None) -> Tensor:
        """Every function's values, [n, M], in float64.

        Args:
            points: [M, d]. By default the candidates.
        """
        points = self._points(points)
        values = allocate((self.n, len(points)), points.device)
        for part in self._chunks(points):
            values[:, part] = self._at(points[part])
        return values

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
            multiply(weights, prior.covariance(sites, encoded).to(self.dtype), add_to=values)
        return values.double().add_(prior.mean(encoded))

    def __repr__(self) -> str:
        return f"SamplePaths({self.n:,} functions, {len(self._candidates):,} candidates)"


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
