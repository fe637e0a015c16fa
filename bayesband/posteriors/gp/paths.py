"""Draws of a whole function, which can be evaluated anywhere and in any order."""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, allocate, as_count
from bayesband.backend.program import Program
from bayesband.backend.samplers import plan_normals
from bayesband.backend.streams import Stream
from bayesband.posteriors.gp.process import Process, chunks


class SamplePaths:
    """n functions drawn from a posterior. Later updates do not change them."""

    def __init__(
        self, process: Process, candidates: Tensor, n: int, generator: torch.Generator | None
    ) -> None:
        self._process, self._candidates, self.n = process, candidates, as_count(n, "n")
        program, stream = Program(1, process.device), Stream(0, 1, process.device)
        normals = plan_normals(program, stream.plan_keys(program), self.n * process.num_normals)
        stream.restart(generator)
        program.run()
        self._normals = normals.view(self.n, process.num_normals)
        self._at(candidates[:1])

    def __call__(self, points: ArrayLike | None = None) -> Tensor:
        """The values [n, M] at `points` [M, d], by default the candidates."""
        points = self._points(points)
        values = allocate((self.n, len(points)), points.device)
        for part in self._chunks(points):
            values[:, part] = self._at(points[part])
        return values

    def top_k(
        self, k: int, points: ArrayLike | None = None, *, maximize: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Each path's k best values and their row numbers, both [n, k], in bounded memory."""
        points = self._points(points)
        if as_count(k, "k") > len(points):
            raise ValueError(f"k={k} is above the number of points, {len(points)}")
        best = points.new_empty(self.n, 0)
        rows = best.long()
        for part in self._chunks(points):
            values = torch.cat([best, self._at(points[part])], 1)
            numbers = torch.arange(part.start, part.stop, device=points.device).expand(self.n, -1)
            best, kept = values.topk(min(k, values.shape[1]), largest=maximize)
            rows = torch.cat([rows, numbers], 1).gather(1, kept)
        return best, rows

    def _points(self, points: ArrayLike | None) -> Tensor:
        return self._candidates if points is None else self._process.as_points(points)

    def _chunks(self, points: Tensor) -> list[slice]:
        numbers = self._process.width + self._process.num_normals + self.n
        return list(chunks(len(points), numbers, points.device, least=2048))

    def _at(self, points: Tensor) -> Tensor:
        encoded = self._process.encode(points)
        return self._process.deviations(self._normals, encoded) + self._process.mean(encoded)
