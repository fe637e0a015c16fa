"""The algebra that keeps a Gaussian process's means and variances over a pool up to date.

With K the prior covariance and A the observed sums, it holds the Cholesky factor C of
A K A' + noise, and V = K A' C^-T [L, n]. The posterior covariance is K - V V'. An observation adds
a row to C and a column to V, in O(L n).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_count, as_tensor, owned
from bayesband.backend.precision import as_dtype, multiply
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, reordering_routine, routine
from bayesband.backend.saved.savable import checked_like
from bayesband.posteriors.gp.data import Observations
from bayesband.posteriors.gp.pool import PoolPrior, covariance_of_sums
from bayesband.posteriors.gp.process import chunks

_LEAST_SPARE_ROWS = 32
# Smaller entries of V are stored as 0, since subnormal numbers are slow to multiply.
_TINY = {torch.float64: 0.0, torch.float32: 1e-30}


def rows_to_hold(size: int) -> int:
    """With rows to spare, so that merging and copying are rare."""
    # An odd number of cache lines per arm, or the arms would compete for the same cache sets.
    return (size + max(size // 4, _LEAST_SPARE_ROWS) + 15) // 16 * 16 + 8


@routine
def _extend_cholesky(
    run: int, new: tuple[Array, ...], state: tuple[Array, ...], sizes: Array, surprise: Array
) -> None:
    arms, amounts, values, counts, covariance = new
    cholesky, columns, mean, _, noise_variance, least_noise = state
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
    noise = max(noise_variance[run] / (counts[run] if counts[run] > 0.0 else 1.0), least_noise[run])
    cholesky[run, n, n] = math.sqrt(max(spread, 0.0) + noise)
    surprise[run] = error / cholesky[run, n, n]


@reordering_routine
def _extend_columns(
    run: int,
    arm: int,
    covariance: Array,
    state: tuple[Array, ...],
    sizes: Array,
    surprise: Array,
    tiny: float,
) -> None:
    cholesky, columns, mean, variance, _, _ = state
    n = sizes[run]
    explained = 0.0
    for j in range(n):
        explained += columns[run, arm, j] * cholesky[run, n, j]
    entry = (covariance[run, arm] - explained) / cholesky[run, n, n]
    columns[run, arm, n] = entry if abs(entry) >= tiny else 0.0
    mean[run, arm] += entry * surprise[run]
    variance[run, arm] = max(variance[run, arm] - entry * entry, 0.0)


class Factors(NamedTuple):
    """Memory for C and V, of which the first n rows and columns are in use."""

    cholesky: Tensor  # [runs, room, room]
    columns: Tensor  # [runs, L, room]; may be float32

    @classmethod
    def empty(
        cls, runs: int, num_arms: int, room: int, device: torch.device, dtype: torch.dtype
    ) -> Factors:
        return cls(
            allocate((runs, room, room), device), allocate((runs, num_arms, room), device, dtype)
        )

    @classmethod
    def restored(cls, state: dict[str, Any], size: int, like: Tensor) -> Factors:
        """From what `saved` gave, for means `like` [runs, L]."""
        room, dtype = as_count(state["room"], "room", least=size), as_dtype(state["columns"].dtype)
        factors = cls.empty(len(like), like.shape[1], room, like.device, dtype)
        for name, own in factors.used(size)._asdict().items():
            own.copy_(checked_like(own, state[name], name))
        return factors

    @property
    def room(self) -> int:
        return self.cholesky.shape[1]

    def saved(self, size: int) -> dict[str, Any]:
        return {**self.used(size)._asdict(), "room": self.room}

    def used(self, size: int) -> Factors:
        return Factors(self.cholesky[:, :size, :size], self.columns[:, :, :size])

    def copied(self, device: torch.device, runs: int | None) -> Factors:
        return Factors(*(owned(table, device, runs) for table in self))

    def with_room(self, size: int, num_arms: int, dtype: torch.dtype) -> Factors:
        """This memory if it will serve for a while, or else new memory."""
        is_roomy = size + max(size // 8, _LEAST_SPARE_ROWS) <= self.room
        if is_roomy and (self.columns.shape[1], self.columns.dtype) == (num_arms, dtype):
            return self
        runs, device = len(self.columns), self.columns.device
        return Factors.empty(runs, num_arms, size and rows_to_hold(size), device, dtype)

    def grown(self, size: int) -> Factors:
        """The same contents, with room for `size` rows, which is more than there is."""
        grown = self.with_room(size, self.columns.shape[1], self.columns.dtype)
        for new, old in zip(grown.used(self.room), self, strict=True):
            new.copy_(old)
        return grown

    def fill(
        self,
        cholesky: Tensor,
        priors: list[PoolPrior],
        data: Observations,
        mean: Tensor,
        variance: Tensor,
    ) -> None:
        """Take C [runs, n, n], and compute V and the moments [runs, L] anew, in O(L n^2)."""
        (runs, num_arms), used = mean.shape, self.used(data.size)
        mean.copy_(torch.stack([prior.mean for prior in priors]))
        variance.copy_(torch.stack([prior.variance for prior in priors]))
        if data.size == 0:
            return
        used.cholesky.copy_(cholesky)
        arms, amounts, _, values, _ = (as_tensor(part).to(mean.device) for part in data)
        errors = values - data.sums_of(mean[:, None])[:, 0]
        whitened = torch.linalg.solve_triangular(cholesky, errors[:, :, None], upper=False)
        for part in chunks(num_arms, runs * data.size, mean.device, least=1024):
            covariance = covariance_of_sums(priors, arms, amounts, part).mT
            columns = torch.linalg.solve_triangular(cholesky.mT, covariance, upper=True, left=False)
            tiny = _TINY[self.columns.dtype]
            used.columns[:, part] = columns.hardshrink(tiny) if tiny else columns
            mean[:, part] += (columns @ whitened)[:, :, 0]
            variance[:, part] -= columns.square_().sum(2)
        variance.clamp_(min=0.0)

    def extension(
        self, width: int, priors: Callable[[], list[PoolPrior]], *moments: Tensor
    ) -> Callable[[Observations, int], None]:
        """What adds sums of `width` terms after a number of rows.

        `moments` are the mean and variance [runs, L], and the noise and its floor [runs].
        """
        program = Program(len(self.columns), self.columns.device)
        arms, amounts = program.buffer(width, dtype=torch.int64), program.buffer(width)
        values, counts, surprise = (program.buffer() for _ in range(3))
        sizes, num_arms = program.buffer(dtype=torch.int64), self.columns.shape[1]
        covariance, state = program.buffer(num_arms), (*self, *moments)
        program.dense(lambda: covariance.copy_(covariance_of_sums(priors(), arms, amounts)))
        new, tiny = (arms, amounts, values, counts, covariance), _TINY[self.columns.dtype]
        program.launch(_extend_cholesky, new, state, sizes, surprise)
        program.launch(_extend_columns, covariance, state, sizes, surprise, tiny, lanes=num_arms)
        *ports, size_port = map(Port, (arms, amounts, counts, values, sizes))

        def extend(rows: Observations, size: int) -> None:
            for row in range(rows.size):
                for port, part in zip(ports, rows, strict=False):
                    port.write(part[:, row])
                size_port.write(np.asarray(size + row))
                program.run()

        return extend

    def condition(self, draws: Tensor, seen: Tensor) -> None:
        """Matheron's rule: move prior `draws` [runs, M, L] by what they saw, [runs, M, n]."""
        cholesky, columns = self.used(seen.shape[2])
        weights = torch.linalg.solve_triangular(cholesky, seen.mT, upper=False).mT
        if columns.dtype == draws.dtype:
            draws.baddbmm_(weights, columns.mT, alpha=-1)
        else:
            draws -= multiply(weights, columns.mT)
