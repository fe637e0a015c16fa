"""A Gaussian process over a finite pool of candidates.

With K the prior covariance and A the observed sums, the state is the Cholesky factor C of
A K A' + noise, and V = K A' C^-T [L, n]. The posterior covariance is K - V V'. An observation adds
a row to C and a column to V, in O(L n).
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, allocate, as_finite, as_tensor, device_of, owned
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, reordering_routine, routine
from bayesband.backend.samplers import plan_normals
from bayesband.backend.streams import Stream
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.posteriors.gp_data import Observations
from bayesband.posteriors.gp_prior import KernelPrior
from bayesband.posteriors.scales import REFIT_GROWTH, fit_scales

# As a share of the prior variance. Below it, rounding would decide between close candidates.
_LEAST_NOISE = 1e-12
_LEAST_SPARE_ROWS = 32


@routine
def _extend_cholesky(
    run: int, new: tuple[Array, ...], state: tuple[Array, ...], sizes: Array, surprise: Array
) -> None:
    arms, amounts, values, noise, covariance = new
    cholesky, columns, mean, _ = state
    n = sizes[run]
    error, spread = values[run], 0.0
    for j in range(n):
        cholesky[run, n, j] = 0.0
    for term in range(arms.shape[1]):
        arm, amount = arms[run, term], amounts[run, term]
        error -= amount * mean[run, arm]
        spread += amount * covariance[run, arm]
        for j in range(n):
            cholesky[run, n, j] += amount * columns[run, arm, j]
    for j in range(n):
        spread -= cholesky[run, n, j] * cholesky[run, n, j]
    cholesky[run, n, n] = math.sqrt(max(spread, 0.0) + noise[run])
    surprise[run] = error / cholesky[run, n, n]


@reordering_routine
def _extend_columns(
    run: int, arm: int, covariance: Array, state: tuple[Array, ...], sizes: Array, surprise: Array
) -> None:
    cholesky, columns, mean, variance = state
    n = sizes[run]
    explained = 0.0
    for j in range(n):
        explained += columns[run, arm, j] * cholesky[run, n, j]
    entry = (covariance[run, arm] - explained) / cholesky[run, n, n]
    columns[run, arm, n] = entry
    mean[run, arm] += entry * surprise[run]
    variance[run, arm] = max(variance[run, arm] - entry * entry, 0.0)


class GaussianProcess(GaussianPosterior):
    """The arms' means are a zero-mean Gaussian process at `candidates`, [L, d] or [L].

    `kernel` is any GPyTorch kernel; it is copied, and its parameters stay as given. `noise_std` is
    learned if left `None`.
    """

    _per_run = ("_mean", "_variance", "_cholesky", "_columns", "_noise_variance")

    def __init__(
        self, candidates: ArrayLike, kernel: Any = None, noise_std: float | None = None
    ) -> None:
        device = device_of(candidates)
        points = as_finite(candidates, "candidates")
        if points.ndim not in (1, 2) or points.size == 0:
            raise ValueError(f"candidates must be [L, d], but has shape {points.shape}")
        super().__init__(len(points), (), device, noise_std)
        self._prior = KernelPrior(owned(points.reshape(len(points), -1), device), kernel)
        self._mean = allocate((1, self.num_arms), device)
        self._variance = owned(self._prior.variance[None], device)
        self._cholesky = allocate((1, 0, 0), device)
        self._columns = allocate((1, self.num_arms, 0), device)
        self._data = Observations.empty(1)
        self._squares, self._refit_due = np.zeros(1), np.ones(1)

    @property
    def draw_error(self) -> float:
        """The largest share of the prior variance that draws treat as independent between arms.

        It is below 1e-12, so draws are exact, unless the pool is large and the kernel rough.
        """
        return float(self._prior.factor[1].max()) ** 2 / self._prior.scale

    def plan_mean(self, program: Program) -> Tensor:
        return self._mean

    def plan_variance(self, program: Program) -> Tensor:
        return self._variance

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        factor, remainder = self._prior.factor
        shape = (self.runs, n, -1)
        shared = plan_normals(program, stream.plan_keys(program), n * len(factor)).view(shape)
        out = plan_normals(program, stream.plan_keys(program), n * self.num_arms).view(shape)
        program.dense(
            lambda: out.mul_(remainder).flatten(0, 1).addmm_(shared.flatten(0, 1), factor)
        )
        program.host(partial(self._condition_draws, out, stream))
        return out

    def plan_update_sums(
        self, program: Program, arms: Tensor, amounts: Tensor, values: Tensor
    ) -> None:
        ports = [Port(tensor) for tensor in (arms, amounts, values)]
        program.host(lambda: self._observe(Observations.from_sums(*(p.on_host() for p in ports))))

    def _relocate(self, device: torch.device, runs: int | None) -> None:
        super()._relocate(device, runs)
        self._prior = self._prior.to(device)
        repeat = partial(np.repeat, repeats=self.runs // len(self._squares), axis=0)
        self._data = Observations(*map(repeat, self._data))
        self._squares, self._refit_due = repeat(self._squares), repeat(self._refit_due)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return as_tensor(array).to(self.device)

    def _noise_of(self, counts: np.ndarray, noise_variance: Tensor) -> Tensor:
        """The noise variance of rows that average `counts` [runs, n] observations."""
        noise = noise_variance[:, None] / self._on_device(np.maximum(counts, 1.0))
        return noise.clamp_(min=_LEAST_NOISE * self._prior.scale)

    def _condition_draws(self, draws: Tensor, stream: Stream) -> None:
        """Matheron's rule: move prior draws [runs, n, L] by what they would have observed."""
        data, count = self._data, draws.shape[1]
        if data.size:
            program = Program(self.runs, self.device)
            errors = plan_normals(program, stream.plan_keys(program), count * data.size)
            program.run()
            noise = self._noise_of(data.counts, self._noise_variance).sqrt_()
            seen = self._sums(draws, data) + errors.view(self.runs, count, -1) * noise[:, None]
            cholesky = self._cholesky[:, : data.size, : data.size]
            weights = torch.linalg.solve_triangular(cholesky, seen.mT, upper=False)
            draws.baddbmm_(weights.mT, self._columns[:, :, : data.size].mT, alpha=-1)
        draws += self._mean[:, None]

    def _sums(self, per_arm: Tensor, data: Observations) -> Tensor:
        """The observed sums of each row of `per_arm` [runs, M, L], as [runs, M, n]."""
        arms = self._on_device(data.arms).flatten(1)[:, None].expand(-1, per_arm.shape[1], -1)
        terms = per_arm.gather(2, arms).unflatten(2, data.arms.shape[1:])
        return (terms * self._on_device(data.amounts)[:, None]).sum(3)

    def _covariance(self, arms: Tensor, amounts: Tensor) -> Tensor:
        """The prior covariance of sums [..., W] with every arm, [..., L]."""

        def term(i: int) -> Tensor:
            rows = self._prior.rows(arms[..., i].flatten()).view(*arms.shape[:-1], -1)
            return rows.mul_(amounts[..., i, None])

        return sum(map(term, range(1, arms.shape[-1])), term(0))

    def _observe(self, new: Observations) -> None:
        data = self._data.followed_by(new)
        squares = self._squares + np.square(new.values).sum(1)
        counts = data.counts.sum(1)
        refit = (counts >= self._refit_due) & (self._given_noise is None)
        in_one_go = refit.any() or new.size > max(self._data.size // 8, 8)
        if in_one_go or data.size > self._cholesky.shape[1]:
            merged = data.merged()
            if in_one_go or merged.size < 0.9 * data.size:
                self._rebuild(merged, squares, refit)
                self._refit_due = np.where(refit, counts * REFIT_GROWTH, self._refit_due)
                self._squares = squares
                return
            size = self._data.size
            self._store(self._cholesky[:, :size, :size], self._columns[:, :, :size], data.size)
        for row in range(new.size):
            self._extend(new, row)
        self._data, self._squares = data, squares

    def _store(self, cholesky: Tensor, columns: Tensor, least_rows: int) -> None:
        """Keep C and V with room to grow, so that merging and copying are rare."""
        size, room = cholesky.shape[1], least_rows + max(least_rows // 4, _LEAST_SPARE_ROWS)
        # An odd number of cache lines per arm, or the arms would compete for the same cache sets.
        room = (room + 15) // 16 * 16 + 8
        if room != self._cholesky.shape[1]:
            self._cholesky, self._columns = (
                allocate((self.runs, room, room), self.device),
                allocate((self.runs, self.num_arms, room), self.device),
            )
        self._cholesky[:, :size, :size], self._columns[:, :, :size] = cholesky, columns

    def _build_extension(self, width: int) -> tuple[Program, list[Port]]:
        program = Program(self.runs, self.device)
        arms, amounts = program.buffer(width, dtype=torch.int64), program.buffer(width)
        values, sizes, surprise = (
            program.buffer(),
            program.buffer(dtype=torch.int64),
            program.buffer(),
        )
        covariance, noise = program.buffer(self.num_arms), program.buffer()
        least_noise = _LEAST_NOISE * self._prior.scale
        program.dense(lambda: covariance.copy_(self._covariance(arms, amounts)))
        program.dense(partial(torch.clamp, self._noise_variance, min=least_noise, out=noise))
        state = self._cholesky, self._columns, self._mean, self._variance
        new = arms, amounts, values, noise, covariance
        program.launch(_extend_cholesky, new, state, sizes, surprise)
        program.launch(_extend_columns, covariance, state, sizes, surprise, lanes=self.num_arms)
        return program, [Port(tensor) for tensor in (arms, amounts, values, sizes)]

    def _extend(self, new: Observations, row: int) -> None:
        width = new.arms.shape[2]
        version = width, self._columns.data_ptr(), self._cholesky.data_ptr()
        program, ports = self.plans.latest("extend", version, self._build_extension, width)
        inputs = new.arms[:, row], new.amounts[:, row], new.values[:, row], self._data.size + row
        for port, values in zip(ports, inputs, strict=True):
            port.write(np.asarray(values))
        program.run()

    def _rebuild(self, data: Observations, squares: np.ndarray, refit: np.ndarray) -> None:
        """Compute the whole state from merged data, which also clears any rounding drift."""
        covariance = self._covariance(self._on_device(data.arms), self._on_device(data.amounts))
        gram, values = self._sums(covariance, data), self._on_device(data.values)
        noise_variance = self._noise_variance
        if refit.any():
            fitted = self._fit_noise(gram, data, squares)
            noise_variance = torch.where(self._on_device(refit), fitted, noise_variance)
        cholesky = self._factorise(gram, self._noise_of(data.counts, noise_variance))
        columns = torch.linalg.solve_triangular(cholesky.mT, covariance.mT, upper=True, left=False)
        del covariance
        whitened = torch.linalg.solve_triangular(cholesky, values[:, :, None], upper=False)
        self._store(cholesky, columns, data.size)
        self._mean.copy_((columns @ whitened)[:, :, 0])
        self._variance.copy_((self._prior.variance - columns.square_().sum(2)).clamp_(min=0.0))
        self._noise_variance.copy_(noise_variance)
        self._data = data

    def _factorise(self, gram: Tensor, noise: Tensor) -> Tensor:
        for exponent in range(-13, -5):
            cholesky, failed = torch.linalg.cholesky_ex(gram + torch.diag_embed(noise))
            if not failed.any():
                return cholesky
            noise = noise + (failed > 0)[:, None] * (gram.diagonal(0, 1, 2) * 10.0**exponent)
        raise ValueError("the prior covariance of the observed arms is not positive semi-definite")

    def _fit_noise(self, gram: Tensor, data: Observations, squares: np.ndarray) -> Tensor:
        weights = self._on_device(np.sqrt(data.counts))
        eigenvalues, basis = torch.linalg.eigh(weights[:, :, None] * gram * weights[:, None])
        eigenvalues = eigenvalues.clamp(min=0.0)
        rotated = ((weights * self._on_device(data.values))[:, None] @ basis)[:, 0]
        totals, degrees = self._on_device(squares), self._on_device(data.counts.sum(1))
        signal = torch.full_like(totals, self._prior.scale)
        projections = eigenvalues.sqrt() * rotated
        return fit_scales(eigenvalues, projections, totals, degrees, signal, 1.0, None)[1]
