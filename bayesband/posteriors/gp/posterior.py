"""A Gaussian process over a finite pool of candidates.

With K the prior covariance and A the observed sums, the state is the Cholesky factor C of
A K A' + noise, and V = K A' C^-T [L, n]. The posterior covariance is K - V V'. An observation adds
a row to C and a column to V, in O(L n).
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import (
    ArrayLike,
    allocate,
    as_count,
    as_finite,
    as_scale,
    as_tensor,
    device_of,
    owned,
)
from bayesband.backend.program import Port, Program
from bayesband.backend.samplers import plan_normals
from bayesband.backend.streams import Stream
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.posteriors.gp.data import Observations
from bayesband.posteriors.gp.extend import extend_cholesky, extend_columns
from bayesband.posteriors.gp.matern import Inputs, MaternProcess
from bayesband.posteriors.gp.pool import PoolPrior
from bayesband.posteriors.gp.priors import KernelProcess, TabulatedProcess, process_of_botorch
from bayesband.posteriors.gp.process import LEAST_NOISE, Conditioned, Process, chunks, factorise
from bayesband.posteriors.gp.refit import refit
from bayesband.posteriors.scales import REFIT_GROWTH

_LEAST_SPARE_ROWS = 32
_PROBES = 16


def _as_pool(candidates: ArrayLike) -> Tensor:
    points = as_finite(candidates, "candidates")
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(f"candidates must be [L, d], but has shape {points.shape}")
    return owned(points.reshape(len(points), -1), device_of(candidates))


def _noise(variance: Tensor, least: Tensor, counts: Tensor) -> Tensor:
    """The noise variance [runs, n] of rows that average `counts` [runs, n] observations."""
    return torch.maximum(variance[:, None] / counts.clamp(min=1.0), least[:, None])


class GaussianProcess(GaussianPosterior):
    """The arms' means are a Gaussian process at `candidates`, [L, d] or [L].

    A GPyTorch `kernel` is copied and stays as given, and the prior mean is then 0. With `None`, a
    Matérn 5/2 kernel and a constant mean are learned, in any unit. So is `noise_std`.
    """

    _per_run = ("_mean", "_variance", "_cholesky", "_columns", "_noise_variance", "_least_noise")
    _also_saved = ("_learns", "_refit_due")

    def __init__(
        self, candidates: ArrayLike, kernel: Any = None, noise_std: float | None = None
    ) -> None:
        self._candidates = points = _as_pool(candidates)
        super().__init__(len(points), (), points.device, noise_std)
        if kernel is None:
            kernel = MaternProcess(Inputs.spanning(points))
        elif not isinstance(kernel, Process):
            kernel = KernelProcess(kernel, points.shape[1], self.device)
        self._learns = noise_std is None or isinstance(kernel, MaternProcess)
        # One for all runs, or one for each once they have learned their own.
        self._priors = [prior := PoolPrior(kernel, points)]
        self._mean, self._variance = (
            owned(x[None], self.device) for x in (prior.mean, prior.variance)
        )
        self._least_noise = allocate((1,), self.device, fill=LEAST_NOISE * prior.scale)
        self._cholesky = allocate((1, 0, 0), self.device)
        self._columns = allocate((1, self.num_arms, 0), self.device)
        self._data, self._refit_due = Observations.empty(1), np.ones(1)
        self._process: Process | None = None

    @classmethod
    def from_covariance(
        cls, mean: ArrayLike, covariance: ArrayLike, noise_std: float | None = None
    ) -> Self:
        """From a prior `mean` [L] and `covariance` [L, L], which may be singular."""
        process = TabulatedProcess(mean, covariance, device_of(covariance, mean))
        return cls(torch.arange(process.size, device=process.device), process, noise_std)

    @classmethod
    def from_botorch(
        cls, model: Any, candidates: ArrayLike, noise_std: float | None = None
    ) -> Self:
        """A single-output exact GP's posterior, with its data, mean and transforms, in the user's
        units. Its hyperparameters stay fixed; later outcomes have its noise unless one is given."""
        points = _as_pool(candidates)
        process, noise = process_of_botorch(model, points[:_PROBES])
        return cls(
            points, process, noise if noise_std is None else as_scale(noise_std, "noise_std")
        )

    @property
    def kernel(self) -> Any:
        """The GPyTorch kernel, as given or as learned so far; `None` for other priors."""
        self._require_one_run()
        return getattr(self._priors[0].process, "kernel", None)

    @property
    def inputs(self) -> Tensor:
        return self._candidates

    def process(self) -> Process:
        self._require_one_run()
        if self._process is None:
            data, prior = self._data.merged(), self._priors[0]
            if data.size == 0:
                return prior.process
            sites, design = prior.sites(data.arms[0], data.amounts[0])
            values, noise = self._on_device(data.values[0]), self._noise_of(data.counts)[0]
            self._process = Conditioned(prior.process, sites, values, noise, design)
        return self._process

    def freeze(self) -> None:
        self._learns = False

    def check_totals(self) -> None:
        if isinstance(self._priors[0].process, MaternProcess):
            raise ValueError("a kernel cannot be learned from totals; give GaussianProcess one")

    def numbers_per_run(self, rounds: int) -> int:
        rows = 5 * min(self._data.size + rounds, self.num_arms) // 4 + _LEAST_SPARE_ROWS
        own_prior = min(self.num_arms**2, 1 << 25) if self._learns_kernel else 0
        return (self.num_arms + rows) * (rows + 2) + own_prior

    @property
    def work_per_run(self) -> int:
        # Kernels are fitted and evaluated one run at a time, so a batch gains them little.
        return 4 * self.num_arms + (1 << 17) * self._learns_kernel

    @property
    def _learns_kernel(self) -> bool:
        return self._learns and isinstance(self._priors[0].process, MaternProcess)

    def plan_seen(self, program: Program) -> Tensor:
        seen = Port(program.buffer(self.num_arms))
        if isinstance(self._priors[0].process, Conditioned):  # its own data are at no arm
            return seen.tensor

        def mark() -> None:
            marks, (arms, amounts, *_) = np.zeros(seen.tensor.shape), self._data
            marks[np.nonzero(amounts)[0], arms[amounts != 0]] = 1.0
            seen.write(marks)

        program.host(mark)
        return seen.tensor

    def plan_mean(self, program: Program) -> Tensor:
        return self._mean

    def plan_variance(self, program: Program) -> Tensor:
        return self._variance

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        out = program.buffer(n, self.num_arms)
        program.host(partial(self._draw, out, stream))
        return out

    def plan_update_sums(
        self,
        program: Program,
        arms: Tensor,
        amounts: Tensor,
        values: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        if arms.shape[2] > 1:
            self.check_totals()
        ports = [Port(tensor) for tensor in (arms, amounts, values)]
        program.host(lambda: self._observe(Observations.from_sums(*(p.on_host() for p in ports))))

    def _relocate(self, device: torch.device, runs: int | None) -> None:
        super()._relocate(device, runs)
        if device != self._priors[0].device:
            self._priors = [PoolPrior(p.process.to(device), self._candidates) for p in self._priors]
        self._priors = [copy.copy(prior) for prior in self._priors]  # each counts its own reads
        repeat = partial(np.repeat, repeats=self.runs // len(self._refit_due), axis=0)
        self._data, self._refit_due = (
            Observations(*map(repeat, self._data)),
            repeat(self._refit_due),
        )
        self._process = None

    def _saved_arguments(self) -> dict[str, Any]:
        return {**super()._saved_arguments(), "kernel": self._priors[0].process}

    def _saved_state(self) -> dict[str, Any]:
        size = self._data.size
        fits = [p.process for p in self._priors if isinstance(p.process, MaternProcess)]
        return super()._saved_state() | {
            "cholesky": self._cholesky[:, :size, :size],
            "columns": self._columns[:, :, :size],
            "room": self._cholesky.shape[1],
            "data": self._data,
            "fits": [(fit.logs, fit.centre, fit.scale) for fit in fits],
            "reads": [prior.reads for prior in self._priors],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        runs, size = state["cholesky"].shape[:2]
        room, first = as_count(state["room"], "room", least=size), self._priors[0].process
        self._cholesky = allocate((self.runs, size, size), self.device)
        self._columns = allocate((self.runs, self.num_arms, size), self.device)
        super()._restore(state)
        self._data = Observations.checked(state["data"], self.runs, self.num_arms)
        if isinstance(first, MaternProcess):
            fits = (MaternProcess(first.inputs, *fit) for fit in state["fits"])
            self._priors = [PoolPrior(process, self._candidates) for process in fits]
        if self._data.size != size or len(self._priors) not in (1, runs):
            raise ValueError("the process's data do not fit its factors")
        for prior, reads in zip(self._priors, state["reads"], strict=True):
            prior.reads = as_count(reads, "reads", least=0)
        self._move_into(self._allocate(room))
        self._process = None

    def _on_device(self, array: np.ndarray) -> Tensor:
        return as_tensor(array).to(self.device)

    def _noise_of(self, counts: np.ndarray) -> Tensor:
        return _noise(self._noise_variance, self._least_noise, self._on_device(counts))

    def _normals(self, stream: Stream, n: int, count: int) -> Tensor:
        program = Program(self.runs, self.device)
        normals = plan_normals(program, stream.plan_keys(program), n * count)
        program.run()
        return normals.view(self.runs, n, count)

    def _draw(self, draws: Tensor, stream: Stream) -> None:
        """Matheron's rule: move prior draws [runs, n, L] by what they would have observed."""
        data, n, priors = self._data, draws.shape[1], self._priors
        normals = self._normals(stream, n, max(prior.num_normals for prior in priors))
        by_prior = (x.flatten(0, 1).chunk(len(priors)) for x in (normals, draws))
        for prior, own_normals, out in zip(priors, *by_prior, strict=True):
            prior.deviations(own_normals[:, : prior.num_normals], out)
        errors = self._normals(stream, n, data.size) * self._noise_of(data.counts).sqrt()[:, None]
        if data.size:
            seen, cholesky = (
                self._sums(draws, data) + errors,
                self._cholesky[:, : data.size, : data.size],
            )
            weights = torch.linalg.solve_triangular(cholesky, seen.mT, upper=False)
            draws.baddbmm_(weights.mT, self._columns[:, :, : data.size].mT, alpha=-1)
        draws += self._mean[:, None]

    def _sums(self, per_arm: Tensor, data: Observations) -> Tensor:
        """The observed sums of each row of `per_arm` [runs, M, L], as [runs, M, n]."""
        arms = self._on_device(data.arms).flatten(1)[:, None].expand(-1, per_arm.shape[1], -1)
        terms = per_arm.gather(2, arms).unflatten(2, data.arms.shape[1:])
        return (terms * self._on_device(data.amounts)[:, None]).sum(3)

    def _covariance(self, arms: Tensor, amounts: Tensor, part: slice = slice(None)) -> Tensor:
        """The prior covariance of sums [runs, ..., W] with a part of the pool, [runs, ..., N]."""

        def term(i: int) -> Tensor:
            by_prior = zip(self._priors, arms[..., i].reshape(len(self._priors), -1), strict=True)
            rows = [prior.rows(own_arms, part) for prior, own_arms in by_prior]
            joined = rows[0] if len(rows) == 1 else torch.cat(rows)
            return joined.view(*arms.shape[:-1], -1).mul_(amounts[..., i, None])

        return sum(map(term, range(1, arms.shape[-1])), term(0))

    def _observe(self, new: Observations) -> None:
        data, self._process = self._data.followed_by(new), None
        counts = data.counts.sum(1)
        due = (counts >= self._refit_due) & self._learns
        in_one_go = due.any() or new.size > max(self._data.size // 8, 8)
        if in_one_go or data.size > self._cholesky.shape[1]:
            merged = data.merged()
            if in_one_go or merged.size < 0.9 * data.size:
                self._recompute(merged, np.flatnonzero(due))
                self._refit_due = np.where(due, counts * REFIT_GROWTH, self._refit_due)
                return
            self._move_into(self._room_for(data.size))
        for row in range(new.size):
            self._extend(new, row)
        self._data = data

    def _room_for(self, rows: int) -> tuple[Tensor, Tensor]:
        """Memory for C and V, with rows to spare so that merging and copying are rare."""
        # An odd number of cache lines per arm, or the arms would compete for the same cache sets.
        room = (rows + max(rows // 4, _LEAST_SPARE_ROWS) + 15) // 16 * 16 + 8
        if rows + max(rows // 8, _LEAST_SPARE_ROWS) <= self._cholesky.shape[1]:
            return self._cholesky, self._columns
        return self._allocate(room)

    def _allocate(self, room: int) -> tuple[Tensor, Tensor]:
        shapes = (self.runs, room, room), (self.runs, self.num_arms, room)
        return allocate(shapes[0], self.device), allocate(shapes[1], self.device)

    def _move_into(self, room: tuple[Tensor, Tensor]) -> None:
        (cholesky, columns), size = room, self._data.size
        cholesky[:, :size, :size] = self._cholesky[:, :size, :size]
        columns[:, :, :size] = self._columns[:, :, :size]
        self._cholesky, self._columns = room

    def _build_extension(self, width: int) -> tuple[Program, list[Port]]:
        program = Program(self.runs, self.device)
        arms, amounts = program.buffer(width, dtype=torch.int64), program.buffer(width)
        values, sizes, surprise = (
            program.buffer(),
            program.buffer(dtype=torch.int64),
            program.buffer(),
        )
        covariance, noise = program.buffer(self.num_arms), program.buffer()
        program.dense(lambda: covariance.copy_(self._covariance(arms, amounts)))
        program.dense(partial(torch.maximum, self._noise_variance, self._least_noise, out=noise))
        state = self._cholesky, self._columns, self._mean, self._variance
        new = arms, amounts, values, noise, covariance
        program.launch(extend_cholesky, new, state, sizes, surprise)
        program.launch(extend_columns, covariance, state, sizes, surprise, lanes=self.num_arms)
        return program, [Port(tensor) for tensor in (arms, amounts, values, sizes)]

    def _extend(self, new: Observations, row: int) -> None:
        width = new.arms.shape[2]
        version = width, self._columns.data_ptr(), self._cholesky.data_ptr()
        program, ports = self.plans.latest("extend", version, self._build_extension, width)
        inputs = new.arms[:, row], new.amounts[:, row], new.values[:, row], self._data.size + row
        for port, values in zip(ports, inputs, strict=True):
            port.write(np.asarray(values))
        program.run()

    def _recompute(self, data: Observations, due: np.ndarray) -> None:
        """Refit the runs that are `due`, then compute the whole state from merged data, which also
        clears any rounding drift. What can fail comes before the first change."""
        room, priors, noise_variance = self._room_for(data.size), self._priors, self._noise_variance
        if len(due):
            priors, noise_variance = refit(
                priors, self._candidates, data, due, noise_variance, self._given_noise
            )
        each = list(zip(priors * (self.runs // len(priors)), range(self.runs), strict=True))
        gram = torch.stack([prior.gram(data.arms[run], data.amounts[run]) for prior, run in each])
        least_noise = gram.new_tensor([LEAST_NOISE * prior.scale for prior, _ in each])
        cholesky = factorise(
            gram, _noise(noise_variance, least_noise, self._on_device(data.counts))
        )

        self._priors, self._data, (self._cholesky, self._columns) = priors, data, room
        self._noise_variance.copy_(noise_variance)
        self._least_noise.copy_(least_noise)
        self._cholesky[:, : data.size, : data.size] = cholesky
        self._mean.copy_(torch.stack([prior.mean for prior in priors]))
        self._variance.copy_(torch.stack([prior.variance for prior in priors]))
        errors = self._on_device(data.values) - self._sums(self._mean[:, None], data)[:, 0]
        whitened = torch.linalg.solve_triangular(cholesky, errors[:, :, None], upper=False)
        sums = self._on_device(data.arms), self._on_device(data.amounts)
        for part in chunks(self.num_arms, self.runs * data.size, self.device, least=1024):
            covariance = self._covariance(*sums, part).mT
            columns = torch.linalg.solve_triangular(cholesky.mT, covariance, upper=True, left=False)
            self._columns[:, part, : data.size] = columns
            self._mean[:, part] += (columns @ whitened)[:, :, 0]
            self._variance[:, part] -= columns.square_().sum(2)
        self._variance.clamp_(min=0.0)
