"""A Gaussian prior over a pool, read a few rows at a time so that no large matrix is formed."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor

_LARGEST_STORED_POOL = 2048
# Kernels make many temporaries; on the CPU these are several times quicker if they fit the cache.
_NUMBERS_PER_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 26}
_NUMBERS_IN_FACTOR = {"cpu": 1 << 25, "cuda": 1 << 28}
_PIVOTS_PER_BLOCK = 128
_NEGLIGIBLE_VARIANCE = 1e-12


class KernelPrior:
    """A zero-mean prior from a GPyTorch kernel at `candidates` [L, d]. It never changes."""

    def __init__(self, candidates: Tensor, kernel: Any) -> None:
        import gpytorch

        if not isinstance(kernel, gpytorch.kernels.Kernel):
            raise ValueError(f"kernel must be a GPyTorch kernel, not {type(kernel).__name__}")
        if kernel.batch_shape:
            raise ValueError(f"kernel must be unbatched, but has the batch {kernel.batch_shape}")
        self.device = candidates.device
        # Column-major, because kernels centre and scale one input at a time.
        self._candidates = candidates.T.contiguous().T
        self._kernel = copy.deepcopy(kernel).to(self.device, torch.float64).requires_grad_(False)
        try:
            self.variance: Tensor = self._kernel(self._candidates, diag=True).to_dense().clone()
        except (RuntimeError, IndexError) as error:
            shape = tuple(candidates.shape)
            raise ValueError(
                f"the kernel does not fit candidates of shape {shape}: {error}"
            ) from None
        if self.variance.shape != (len(candidates),):
            raise ValueError("the kernel must have one output for each candidate")
        if not (self.variance.isfinite() & (self.variance >= 0)).all():
            raise ValueError("the kernel gives a negative, NaN or infinite variance")
        self.scale = float(self.variance.max()) or 1.0
        self._stored: Tensor | None = None
        if len(candidates) <= _LARGEST_STORED_POOL:
            self._stored = self.rows(torch.arange(len(candidates), device=self.device))

    def to(self, device: torch.device) -> KernelPrior:
        if device == self.device:
            return self
        return KernelPrior(self._candidates.to(device), self._kernel)

    def rows(self, arms: Tensor) -> Tensor:
        """The covariance of `arms` [M] with every arm, [M, L], in new memory."""
        if self._stored is not None:
            return self._stored.index_select(0, arms)
        step = max(_NUMBERS_PER_CHUNK[self.device.type] // len(self.variance), 1)
        if len(arms) <= step:
            return self._evaluate(arms)
        out = allocate((len(arms), len(self.variance)), self.device)
        for start in range(0, len(arms), step):
            out[start : start + step] = self._evaluate(arms[start : start + step])
        return out

    def _evaluate(self, arms: Tensor) -> Tensor:
        import gpytorch

        with gpytorch.settings.lazily_evaluate_kernels(False):
            rows = self._kernel(self._candidates[arms], self._candidates).to_dense()
        # A point's distance to itself comes out near 1e-8, which rough kernels pass on.
        return rows.scatter(1, arms[:, None], self.variance[arms, None]).contiguous()

    @cached_property
    def factor(self) -> tuple[Tensor, Tensor]:
        """F [r, L] and a remainder s [L], with the covariance close to F'F + diag(s^2).

        This is a Cholesky factorisation with random pivots, a block at a time. It stops when the
        remainder is negligible or F has used its memory.
        """
        from scipy.linalg.lapack import dpstrf

        size = len(self.variance)
        most_rows = min(size, max(_NUMBERS_IN_FACTOR[self.device.type] // size, 1))
        factor = torch.empty((most_rows, size), dtype=torch.float64, device=self.device)
        left, rank = self.variance.clone(), 0
        chance = np.random.default_rng(0)
        while (
            rank < most_rows and (largest := float(left.max())) > _NEGLIGIBLE_VARIANCE * self.scale
        ):
            # Dividing by a pivot far below the largest remainder would magnify rounding errors.
            least_pivot = 1e-2 * largest
            urgency = torch.where(left > least_pivot, left, 0.0)
            urgency /= as_tensor(chance.exponential(size=size)).to(self.device)
            block = min(_PIVOTS_PER_BLOCK, most_rows - rank, int(urgency.count_nonzero()))
            pivots = urgency.topk(block).indices
            rows = self.rows(pivots).addmm_(factor[:rank, pivots].T, factor[:rank], alpha=-1)
            corner, order, kept, _ = dpstrf(
                rows[:, pivots].cpu().numpy(), 0.5 * least_pivot, lower=1
            )
            if kept == 0:
                break
            order = as_tensor(order[:kept] - 1).to(self.device, torch.int64)
            corner = as_tensor(corner[:kept, :kept]).to(self.device)
            new = torch.linalg.solve_triangular(corner, rows[order], upper=False)
            factor[rank : rank + kept] = new
            left -= new.square().sum(0)
            rank += kept
        return factor[:rank], left.clamp_(min=0.0).sqrt_()
