"""A prior over a pool, read a few rows at a time so that no large matrix is formed."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, MOST_NUMBERS, allocate, as_tensor
from bayesband.backend.precision import fits_float32, multiply
from bayesband.backend.state import Plans
from bayesband.posteriors.gp.inducing import Inducing
from bayesband.posteriors.gp.pivots import pivoted_cholesky, positive_part
from bayesband.posteriors.gp.process import Conditioned, Process, chunks
from bayesband.posteriors.gp.products import is_one_long_row, negated_product

Value = TypeVar("Value")

LARGEST_EXACT_POOL = 4096
_LARGEST_STORED_POOL = 2048
_BYTES_FOR_DRAWS = {"cpu": 1 << 28, "cuda": 1 << 30}
_MOST_STORED_FEATURES = 4096
# Ratios of variances, up to which rounded features move a draw by about 1% of the smaller's root.
_SHARPEST_IN_INT16, _SHARPEST_IN_FLOAT32 = 1e6, 1e8
# A factor that exceeds a variance by this share of it has met negative eigenvalues.
_MOST_EXCESS = 1e-3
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


def check_pool(size: int, rows: int, what: str, device: torch.device, runs: int = 1) -> None:
    """Refuse a table with `rows` numbers for each candidate, if it is too large."""
    if runs * rows * size > (limit := MOST_NUMBERS[device.type]):
        each, fewer = (
            (f" in each of {runs:,} runs", " or fewer runs at a time") if runs > 1 else ("", "")
        )
        raise ValueError(
            f"{size:,} candidates with {rows:,} numbers each for {what}{each} are above the limit "
            f"of {limit:,} numbers; use at most {limit // (runs * rows):,} candidates{fewer}. "
            "`predict` and `sample_paths` reach any number of points that are not candidates"
        )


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
        self.encoded, self._probes = self._encode(candidates), candidates[:64]
        self.mean, self.variance = (self._per_arm(f) for f in (process.mean, process.variance))
        if not (self.mean.isfinite() & self.variance.isfinite() & (self.variance >= 0)).all():
            raise ValueError("the kernel gives a negative, NaN or infinite variance")
        self.scale = float(self.variance.max()) or 1.0
        self._caches: dict[tuple[object, ...], Any] = {}
        self.reads = 0
        """Decides when the matrix is stored, which changes how its rows are rounded."""

    def on(self, device: torch.device, candidates: Tensor) -> PoolPrior:
        """A copy, which counts its own reads, for `candidates` that are now on `device`."""
        is_there = device == self.device
        return copy.copy(self) if is_there else PoolPrior(self.process.to(device), candidates)

    def in_unit(self, unit: Tensor | None, run: int) -> Process:
        """The process under a run's row of `unit` [runs, 2]: a mean, and a factor on the kernel."""
        if unit is None:
            return self.process
        centre, factor = unit[run].tolist()
        return self.process.in_unit(centre, factor**0.5)

    def rows(self, arms: Tensor, part: slice = _EVERY) -> Tensor:
        """The covariance of `arms` [M] with a `part` of the pool, [M, N], in new memory."""
        self.reads += 1
        # A call costs about as much as 16 rows, so by now the whole matrix would have been cheaper.
        if self.size <= min(16 * self.reads, _LARGEST_STORED_POOL):
            return self._stored()[:, part].index_select(0, arms)
        return self._evaluate(arms, part)

    def sites(self, arms: np.ndarray, amounts: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """For sums [n, W]: their m distinct arms, encoded, and their amounts, [n, m]. Plain
        observations of single arms are their own sites, and have no such design."""
        if arms.shape[1] == 1 and (amounts == 1).all():
            return self.encoded[as_tensor(arms[:, 0]).to(self.device)], None
        distinct, places = np.unique(arms, return_inverse=True)
        design = allocate((len(arms), len(distinct)), CPU).numpy()
        np.add.at(design, (np.arange(len(arms))[:, None], places.reshape(arms.shape)), amounts)
        return self.encoded[as_tensor(distinct).to(self.device)], as_tensor(design).to(self.device)

    def gram(self, arms: np.ndarray, amounts: np.ndarray) -> Tensor:
        """The covariance [n, n] of sums [n, W]."""
        if len(arms) == 0:
            return self.mean.new_empty(0, 0)
        is_single = arms.shape[1] == 1
        sites, design = self.sites(arms, np.ones_like(amounts) if is_single else amounts)
        covariance = self.process.gram(sites)
        if design is not None:
            return design @ covariance @ design.T
        amount = as_tensor(amounts).to(self.device)
        return covariance.mul_(amount).mul_(amount.T)

    @property
    def uses_paths(self) -> bool:
        return self.size > LARGEST_EXACT_POOL and self.process.num_normals > 0

    def num_normals(self, dtype: torch.dtype) -> int:
        """How many standard normal numbers make one draw."""
        if self.uses_paths:
            return self.process.num_normals
        factor, remainder = self.factor(dtype)
        return len(factor) + len(remainder)

    def prior_samples(
        self, normals: Tensor, out: Tensor, dtype: torch.dtype, signal_to_noise: float, plans: Plans
    ) -> None:
        """Fill `out` [n, L] with joint draws less the mean, from `normals` [n, num_normals].

        `signal_to_noise` is the prior's variance over the least noise variance among the data.
        """
        if not self.uses_paths:
            factor, remainder = self.factor(dtype)
            if dtype == out.dtype:
                torch.mm(normals[:, : len(factor)], factor, out=out)
            else:
                out.copy_(multiply(normals[:, : len(factor)], factor))
            if len(remainder):
                out.addcmul_(normals[:, len(factor) :], remainder)
        elif self._stores_features:
            is_rounded = max(signal_to_noise, self._unevenness) <= _SHARPEST_IN_INT16
            if is_rounded and is_one_long_row(out):
                table, steps = self._rounded_features()
                out.copy_(negated_product(plans, "features", (-normals[0] * steps).float(), table))
            else:
                out.copy_(multiply(normals, self._stored_features(is_rounded)))
            out.mul_(self.scale**0.5)
        else:
            dtype = torch.float32 if self._suits_float32 else torch.float64
            normals = self.process.prepared(normals).to(dtype)
            for part in chunks(self.size, normals.shape[1], self.device, least=2048):
                out[:, part] = self.process.prior_samples(normals, self.encoded[part])

    def is_indefinite(self, dtype: torch.dtype) -> bool:
        return not self.uses_paths and self._factor(dtype)[2]

    def factor(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self._factor(dtype)[:2]

    @_cached
    def _factor(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, bool]:
        """F [r, L] and a remainder s, [L] or empty, with the covariance close to F'F + diag(s^2),
        and whether it is indefinite. F grows until s is negligible or F has used its memory."""
        most_rows = min(self.size, max(_BYTES_FOR_DRAWS[self.device.type] // (8 * self.size), 1))
        given = partial(self._evaluate, part=_EVERY), self.variance, most_rows
        found = pivoted_cholesky(*given, _NEGLIGIBLE_VARIANCE * self.scale)
        excess = -found.left - _MOST_EXCESS * self.variance
        if is_indefinite := float(excess.max()) > 1e3 * _NEGLIGIBLE_VARIANCE * self.scale:
            found = positive_part(*given)
        remainder = found.left[:0] if found.is_complete else found.left.clamp(min=0.0).sqrt()
        return found.factor.to(dtype), remainder, is_indefinite

    @_cached
    def _stored(self) -> Tensor:
        return self._evaluate(torch.arange(self.size, device=self.device), _EVERY)

    @property
    def _stores_features(self) -> bool:
        count, room = self.process.num_normals, _BYTES_FOR_DRAWS[self.device.type]
        return count <= _MOST_STORED_FEATURES and 4 * count * self.size <= room

    def _features(self) -> Tensor:
        """Every feature at every arm, over the prior's scale. Draws are bound by memory speed, and
        float32's error is far below that of the features."""
        count = self.process.num_normals
        table = allocate((count, self.size), self.device, torch.float32)
        for part in chunks(self.size, count, self.device, least=2048):
            table[:, part] = self.process.features(self.encoded[part]).div_(self.scale**0.5)
        return table

    @_cached
    def _rounded_features(self) -> tuple[Tensor, Tensor]:
        """As 16-bit multiples of each feature's own step, which halves the memory to read again."""
        table = self._features()
        steps = table.amax(1).maximum(-table.amin(1)).clamp(min=1e-30) / 32767
        rounded = allocate(tuple(table.shape), self.device, torch.int16)
        return rounded.copy_(table.div_(steps[:, None]).round_()), steps

    @_cached
    def _stored_features(self, is_rounded: bool) -> Tensor:
        """Rounded alike, so that a run draws the same alone and in a batch."""
        if not is_rounded:
            return self._features()
        rounded, steps = self._rounded_features()
        return (
            allocate(tuple(rounded.shape), self.device, torch.float32)
            .copy_(rounded)
            .mul_(steps[:, None])
        )

    @property
    @_cached
    def _unevenness(self) -> float:
        return self.scale / max(float(self.variance.min()), 1e-300)

    @property
    @_cached
    def _suits_float32(self) -> bool:
        """Not where data have left so little of the variance that rounding would show."""
        root = self.process
        while isinstance(root, Conditioned | Inducing):
            root = root.prior
        variance = float(root.variance(root.encode(self._probes)).max())
        return fits_float32(variance) and variance <= _SHARPEST_IN_FLOAT32 * float(
            self.variance.min()
        )

    def _encode(self, candidates: Tensor) -> Tensor:
        if self.process.width == self.process.dimensions:
            return self.process.encode(candidates)
        width = self.process.encode(candidates[:1]).shape[1]
        check_pool(self.size, width, "the model's observations or inducing points", self.device)
        encoded = allocate((self.size, width), self.device)
        for part in self.process.chunks(self.size):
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
