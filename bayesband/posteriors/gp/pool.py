"""A prior over a pool, read a few rows at a time so that no large matrix is formed."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor
from bayesband.backend.blas import single_threaded_scipy
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.process import Process, chunks

Value = TypeVar("Value")

LARGEST_EXACT_POOL = 4096
_LARGEST_STORED_POOL = 2048
_BYTES_FOR_DRAWS = {"cpu": 1 << 28, "cuda": 1 << 30}
_PIVOTS_PER_BLOCK = 128
_NEGLIGIBLE_VARIANCE = 1e-12
_EVERY = slice(None)


def _cached(compute: Callable[..., Value]) -> Callable[..., Value]:
    """Computed once for a prior and all its shallow copies."""

    @wraps(compute)
    def get(prior: PoolPrior, *arguments: object) -> Value:
        if (key := (compute.__name__, *arguments)) not in prior._caches:
            prior._caches[key] = compute(prior, *arguments)
        return prior._caches[key]

    return get


def covariance_of_sums(
    priors: list[PoolPrior],
    arms: Tensor,
    amounts: Tensor,
    unit: Tensor | None = None,
    part: slice = _EVERY,
) -> Tensor:
    """Of sums [runs, ..., W] with a part of the pool, [runs, ..., N], under 1 or `runs` priors.

    The second column of a `unit` [runs, 2] multiplies it.
    """
    if unit is not None:
        amounts = amounts * unit[:, 1].view(-1, *[1] * (amounts.dim() - 1))

    def term(i: int) -> Tensor:
        by_prior = zip(priors, arms[..., i].reshape(len(priors), -1), strict=True)
        rows = [prior.rows(own_arms, part) for prior, own_arms in by_prior]
        joined = rows[0] if len(rows) == 1 else torch.cat(rows)
        return joined.view(*arms.shape[:-1], -1).mul_(amounts[..., i, None])

    return sum(map(term, range(1, arms.shape[-1])), term(0))


class PoolPrior:
    """`process` at `candidates` [L, d]. Apart from its caches, it never changes."""

    def __init__(self, process: Process, candidates: Tensor) -> None:
        self.process, self.device, self.size = process, candidates.device, len(candidates)
        self.encoded = self._encode(candidates)
        self.mean, self.variance = (self._per_arm(f) for f in (process.mean, process.variance))
        if not (self.mean.isfinite() & self.variance.isfinite() & (self.variance >= 0)).all():
            raise ValueError("the kernel gives a negative, NaN or infinite variance")
        self.scale = float(self.variance.max()) or 1.0
        self._caches: dict[tuple[object, ...], Any] = {}
        self.reads = 0
        """Decides when the matrix is stored, which changes how its rows are rounded."""

    def rows(self, arms: Tensor, part: slice = _EVERY) -> Tensor:
        """The covariance of `arms` [M] with a `part` of the pool, [M, N], in new memory."""
        self.reads += 1
        # A call costs about as much as 16 rows, so by now the whole matrix would have been cheaper.
        if self.size <= min(16 * self.reads, _LARGEST_STORED_POOL):
            return self._stored()[:, part].index_select(0, arms)
        return self._evaluate(arms, part)

    def sites(self, arms: np.ndarray, amounts: np.ndarray) -> tuple[Tensor, Tensor]:
        """For sums [n, W]: their m distinct arms, encoded, and their amounts, [n, m]."""
        distinct, places = np.unique(arms, return_inverse=True)
        design = np.zeros((len(arms), len(distinct)))
        np.add.at(design, (np.arange(len(arms))[:, None], places.reshape(arms.shape)), amounts)
        return self.encoded[as_tensor(distinct).to(self.device)], as_tensor(design).to(self.device)

    def gram(self, arms: np.ndarray, amounts: np.ndarray) -> Tensor:
        """The covariance [n, n] of sums [n, W]."""
        if len(arms) == 0:
            return self.mean.new_empty(0, 0)
        sites, design = self.sites(arms, amounts)
        covariance = self.process.covariance(sites, sites)
        if arms.shape[1] > 1:
            return design @ covariance @ design.T
        amount, place = design.sum(1), design.abs().argmax(1)
        return amount[:, None] * covariance[place][:, place] * amount

    @property
    def uses_paths(self) -> bool:
        return self.size > LARGEST_EXACT_POOL and self.process.num_normals > 0

    def num_normals(self, dtype: torch.dtype) -> int:
        """How many standard normal numbers make one draw."""
        if self.uses_paths:
            return self.process.num_normals
        factor, remainder = self._factor(dtype)
        return len(factor) + len(remainder)

    def prior_samples(self, normals: Tensor, out: Tensor, dtype: torch.dtype) -> None:
        """Fill `out` [n, L] with joint draws less the mean, from `normals` [n, num_normals]."""
        if not self.uses_paths:
            factor, remainder = self._factor(dtype)
            if dtype == out.dtype:
                torch.mm(normals[:, : len(factor)], factor, out=out)
            else:
                out.copy_(multiply(normals[:, : len(factor)], factor))
            if len(remainder):
                out.addcmul_(normals[:, len(factor) :], remainder)
        elif self._path_basis is not None:
            out.copy_(multiply(normals, self._path_basis)).mul_(self.scale**0.5)
        else:
            self._fill_paths(normals.to(dtype), out)

    @_cached
    def _factor(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """F [r, L] and a remainder s, [L] or empty, with the covariance close to F'F + diag(s^2).

        This is a Cholesky factorisation with random pivots, a block at a time. It stops when the
        remainder is negligible or F has used its memory.
        """
        from scipy.linalg.lapack import dpstrf

        most_rows = min(self.size, max(_BYTES_FOR_DRAWS[self.device.type] // (8 * self.size), 1))
        factor = allocate((most_rows, self.size), self.device)
        left, rank, rng = self.variance.clone(), 0, np.random.default_rng(0)
        while (largest := float(left.max())) > _NEGLIGIBLE_VARIANCE * self.scale:
            # Dividing by a pivot far below the largest remainder would magnify rounding errors.
            least_pivot = 1e-2 * largest
            priority = torch.where(left > least_pivot, left, 0.0)
            priority /= as_tensor(rng.exponential(size=self.size)).to(self.device)
            block = min(_PIVOTS_PER_BLOCK, most_rows - rank, int(priority.count_nonzero()))
            if block == 0:
                return factor.to(dtype), left.clamp_(min=0.0).sqrt_()
            pivots = priority.topk(block).indices
            rows = self._evaluate(pivots, _EVERY)
            rows.addmm_(factor[:rank, pivots].T, factor[:rank], alpha=-1)
            with single_threaded_scipy():
                corner, order, kept, _ = dpstrf(
                    rows[:, pivots].cpu().numpy(), least_pivot / 2, lower=1
                )
            if kept == 0:
                break
            order = as_tensor(order[:kept] - 1).to(self.device, torch.int64)
            corner = as_tensor(corner[:kept, :kept]).to(self.device)
            new = torch.linalg.solve_triangular(corner, rows[order], upper=False)
            factor[rank : rank + kept] = new
            left -= new.square().sum(0)
            rank += kept
        return factor[:rank].to(dtype), left[:0]

    @_cached
    def _stored(self) -> Tensor:
        return self._evaluate(torch.arange(self.size, device=self.device), _EVERY)

    @property
    @_cached
    def _path_basis(self) -> Tensor | None:
        """Every feature at every arm, if that fits. Draws are bound by memory speed, and float32's
        error is far below that of the features."""
        count = self.process.num_normals
        if 4 * count * self.size > _BYTES_FOR_DRAWS[self.device.type]:
            return None
        basis = allocate((count, self.size), self.device, torch.float32)
        units = torch.eye(count, dtype=torch.float64, device=self.device)
        self._fill_paths(units / self.scale**0.5, basis)
        return basis

    def _fill_paths(self, normals: Tensor, out: Tensor) -> None:
        # Each chunk repeats the paths' work at the observed sites, so it must not be small.
        for part in chunks(self.size, normals.shape[1], self.device, least=1024):
            out[:, part] = self.process.prior_samples(normals, self.encoded[part])

    def _encode(self, candidates: Tensor) -> Tensor:
        if self.process.width == self.process.dimensions:
            return self.process.encode(candidates)
        encoded = allocate((self.size, self.process.encode(candidates[:1]).shape[1]), self.device)
        for part in chunks(self.size, self.process.width, self.device):
            encoded[part] = self.process.encode(candidates[part])
        return encoded

    def _per_arm(self, moment: Callable[[Tensor], Tensor]) -> Tensor:
        parts = chunks(self.size, self.process.width, self.device)
        values = torch.cat([moment(self.encoded[part]) for part in parts])
        if values.shape != (self.size,):
            raise ValueError("the kernel must have one output for each candidate")
        return values

    def _evaluate(self, arms: Tensor, part: slice) -> Tensor:
        left, right, first = self.encoded[arms], self.encoded[part], part.start or 0
        pieces = list(chunks(len(right), len(arms), self.device))
        if len(pieces) == 1:
            rows = self.process.covariance(left, right).contiguous()
        else:
            rows = allocate((len(arms), len(right)), self.device)
            for piece in pieces:
                rows[:, piece] = self.process.covariance(left, right[piece])
        # A point's distance to itself comes out near 1e-8, which rough kernels pass on.
        if part == _EVERY:
            return rows.scatter_(1, arms[:, None], self.variance[arms, None])
        inside = (first <= arms) & (arms < first + len(right))
        rows[inside, arms[inside] - first] = self.variance[arms[inside]]
        return rows
