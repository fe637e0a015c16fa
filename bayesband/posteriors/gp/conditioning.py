"""How a Gaussian process over a pool takes in, forgets and draws from its data."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.interrupts import interruptible
from bayesband.backend.precision import fits_float32
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations
from bayesband.posteriors.counts import count_arms, plan_discount
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.posteriors.gp.data import Dataset
from bayesband.posteriors.gp.factors import Factors
from bayesband.posteriors.gp.inducing import Inducing
from bayesband.posteriors.gp.pool import PoolPrior
from bayesband.posteriors.gp.process import LEAST_NOISE, Conditioned, Process, factorise
from bayesband.posteriors.gp.refit import next_refit, refit
from bayesband.posteriors.gp.summarising import (
    MOST_EXACT,
    MOST_RECENT,
    Past,
    check_room,
    fits_exactly,
    summarised,
)
from bayesband.posteriors.schedule import is_due

# Forgetting costs O(L n^2), so it waits until the weights should have fallen to this fraction.
_LEAST_PENDING = 0.95
# A row is dropped once its weight, and its prior variance over its noise, are both below this.
_NEGLIGIBLE = 1e-6
# Rounding V to float32 moves the covariance by 1e-7 of the prior's, which the noise must dwarf.
_SHARPEST_IN_FLOAT32 = 1e5
_MOST_KEPT_NORMALS = 1 << 16


class PoolPosterior(GaussianPosterior):
    """`process` at `candidates` [L, d], given the observations so far.

    Removed arms that were observed stay in the pool, and in its means and variances, after the L
    present ones. Once there are many observations, the `_past` ones are summed up in the priors
    that it holds, and `_data` has only those that came later.
    """

    _per_run = ("_mean", "_variance", "_counts", "_noise_variance", "_least_noise", "_unit")
    _unit: Tensor | None = None
    """Where the outcomes' mean and scale are learned: the prior mean, and a factor on the prior
    covariance, [runs, 2]. It stands beside the prior, which the runs can then go on sharing."""
    _past: Past | None = None

    def __init__(
        self, candidates: Tensor, process: Process, noise_std: float | None, learns: bool
    ) -> None:
        super().__init__(len(candidates), (), candidates.device, noise_std)
        self._candidates, self._learns = candidates, learns
        # One for all runs, or one for each once they have learned their own.
        self._priors = [prior := PoolPrior(process, candidates)]
        self._mean, self._variance = (
            owned(x[None], self.device) for x in (prior.mean, prior.variance)
        )
        self._counts = allocate((1, self.num_arms), self.device)
        self._least_noise = allocate((1,), self.device, fill=LEAST_NOISE * prior.scale)
        self._factors = Factors.empty(1, self.num_arms, 0, self.device, self.dtype)
        self._data, self._told, self._refit_due = Dataset.empty(1), np.zeros(1), np.ones(1)
        self._pending = 1.0
        """The true weights are this times the data's, the newest rows' included."""
        self._process: Process | None = None
        if process.fits_unit and noise_std is None:
            self._unit = owned(np.array([[0.0, 1.0]]), self.device)

    def _arms_as_points(self) -> Tensor:
        return self._candidates[: self.num_arms]

    @property
    def _before_data(self) -> tuple[list[PoolPrior], Tensor | None]:
        """The priors that `_data` condition, and any unit that stands beside them."""
        return (self._priors, self._unit) if self._past is None else (self._past.priors, None)

    @property
    def _all_data(self) -> Dataset:
        return self._data if self._past is None else self._past.data.followed_by(self._data)

    def process(self) -> Process:
        self._require_one_run()
        with self.plans.lock, torch.inference_mode(False):
            if self._process is None:
                data, ((prior,), unit) = self._data.merged(), self._before_data
                process = prior.in_unit(unit, 0)
                if data.size == 0:
                    return process
                sites, design = prior.sites(data.arms[0], data.amounts[0])
                noise = data.noise(self._noise_variance, self._least_noise)[0]
                values = owned(data.values[0], self.device)
                self._process = Conditioned(process, sites, values, noise, design)
            return self._process

    def freeze(self) -> None:
        self._learns = False

    def forget(self, keep: float) -> None:
        with self.plans.lock, Change(self):
            super().forget(keep)
            if self._pending < 1.0:
                self._recompute(self._all_data)

    def plan_seen(self, program: Program) -> Tensor:
        # A prior's own data are at no arm.
        has_data = isinstance(self._priors[0].process, Conditioned | Inducing)
        return super().plan_seen(program) if has_data else self._counts

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_present(program, self._mean)

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_present(program, self._variance)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        out = program.buffer(n, len(self._candidates))
        program.host(partial(self._draw, out, stream))
        return self._plan_present(program, out)

    def _plan_present(self, program: Program, table: Tensor) -> Tensor:
        """A `table` [runs, ..., pool] without the removed arms."""
        if table.shape[-1] == self.num_arms:
            return table
        out = program.buffer(*table.shape[1:-1], self.num_arms)
        program.dense(partial(out.copy_, table[..., : self.num_arms]))
        return out

    def plan_update(self, program: Program, seen: Observations) -> None:
        ports = [Port(tensor) for tensor in (*seen[:4], seen.counts)]
        program.host(lambda: self._observe(Dataset.from_sums(*(p.on_host() for p in ports))))
        program.launch(count_arms, seen, self._counts)

    def plan_forget(self, program: Program, keep: float) -> None:
        def discount() -> None:
            self.back_up(self._counts)
            if self._pending * keep < _LEAST_PENDING:
                self._recompute(self._all_data, keep)
            else:
                self._pending *= keep

        program.host(discount)
        plan_discount(program, keep, self._counts)

    def _convert(self, dtype: torch.dtype) -> None:
        self._recompute(self._all_data, dtype=dtype)

    def _relocate(self, device: torch.device, runs: int | None) -> None:
        factors = self._factors.copied(device, runs)
        super()._relocate(device, runs)
        self._priors = [prior.on(device, self._candidates) for prior in self._priors]
        repeat = partial(np.repeat, repeats=self.runs // len(self._refit_due), axis=0)
        self._data = Dataset(*map(repeat, self._data))
        if self._past is not None:
            priors = [prior.on(device, self._candidates) for prior in self._past.priors]
            self._past = Past(Dataset(*map(repeat, self._past.data)), priors)
        self._told, self._refit_due = repeat(self._told), repeat(self._refit_due)
        self._factors, self._process = factors, None

    def _normals(self, stream: Stream, n: int, count: int, use: str) -> Tensor:
        """[runs, n, count], in memory that a later call may reuse."""

        def build() -> tuple[Program, Tensor, Stream]:
            program = Program(self.runs, self.device)
            return program, plan_normals(program, stream.plan_keys(program), n * count), stream

        # The plan holds the stream, so that its id is not another's.
        is_small = self.runs * n * count <= _MOST_KEPT_NORMALS
        program, normals, _ = (
            self.plans.latest(use, (id(stream), n, count), build) if is_small else build()
        )
        program.run()
        return normals.view(self.runs, n, count)

    def _draw(self, draws: Tensor, stream: Stream) -> None:
        """Fill `draws` [runs, n, L]."""
        data, n, (priors, unit) = self._data, draws.shape[1], self._before_data
        dtype = self._factors.dtype
        normals = self._normals(
            stream, n, max(prior.num_normals(dtype) for prior in priors), "prior"
        )
        by_prior = (x.flatten(0, 1).chunk(len(priors)) for x in (normals, draws))
        signal_to_noise = _signal_to_noise(data, self._noise_variance, self._least_noise).max(
            initial=0
        )
        for prior, own_normals, out in zip(priors, *by_prior, strict=True):
            prior.prior_samples(
                own_normals[:, : prior.num_normals(dtype)], out, dtype, signal_to_noise, self.plans
            )
        if unit is not None:
            draws *= unit[:, 1, None, None].sqrt()
        noise = data.noise(self._noise_variance, self._least_noise)
        errors = self._normals(stream, n, data.size, "errors") * noise.sqrt()[:, None]
        if data.size:
            self._factors.condition(draws, data.sums_of(draws) + errors, self.plans)
            if any(prior.is_indefinite(dtype) for prior in priors):
                draws *= (self._variance / self._variance_of_draws(noise)).sqrt()[:, None]
        draws += self._mean[:, None]

    def _variance_of_draws(self, noise: Tensor) -> Tensor:
        """[runs, L]. Where an indefinite prior was mended for the draws, the data cannot take out
        what that added, so it is above the posterior's."""
        (priors, unit), data = self._before_data, self._data
        total = torch.full_like(self._mean, 1e-300)
        for run, prior in enumerate(priors * (self.runs // len(priors))):
            own = Dataset(*(part[run, None] for part in data))
            factors = Factors(*(table[run, None] for table in self._factors))
            scale = 1.0 if unit is None else unit[run, 1].sqrt()
            total[run] += factors.variance_of_draws(
                *prior.factor(factors.dtype), scale, own, noise[run]
            )
        return total

    def _observe(self, new: Dataset) -> None:
        if new.size == 0:
            return
        new = new.discounted(1 / self._pending)
        data, factors, self._process = self._data.followed_by(new), self._factors, None
        told = self._told + (arriving := (new.counts > 0).sum(1))
        due = is_due(self._told, arriving, self._refit_due) & self._learns
        dtype = _safe_dtype(factors.dtype, new, self._noise_variance, self._least_noise)
        is_batch, is_full = new.size > max(self._data.size // 8, 8), data.size > factors.room
        if self._past is None:
            starts_anew = is_batch or (is_full and not self._keeps_rows(data))
        else:
            starts_anew = data.size > MOST_RECENT or not self._has_room(data.size)
        if starts_anew or due.any() or dtype != factors.dtype:
            self._recompute(self._all_data.followed_by(new), told=told, due=due)
            return
        if is_full:
            self._factors = factors = factors.grown(data.size)
        self.back_up(self._mean, self._variance)
        if self._past is not None and new.size > 1:
            self._append_rows(new)
        else:
            self._extend(new)
        self._data, self._told = data, told

    def _keeps_rows(self, data: Dataset) -> bool:
        """Whether more room is the remedy for full factors, and neither merging nor a summary."""
        is_small = data.size <= MOST_EXACT and self._has_room(data.size)
        return is_small and data.merged().size >= 0.9 * data.size

    def _has_room(self, size: int) -> bool:
        return fits_exactly(size, len(self._candidates), self.runs, self.device)

    def _append_rows(self, new: Dataset) -> None:
        """All at once, since each row on its own would read the features of the whole pool."""
        (priors, unit), size = self._before_data, self._data.size
        known, noise = (
            self._factors.known_of(size, new),
            new.noise(self._noise_variance, self._least_noise),
        )
        corner = factorise(_grams(priors, new, unit) - known.mT @ known, noise)
        self._factors.append(size, corner, priors, new, self._mean, self._variance, unit)

    def _extend(self, new: Dataset) -> None:
        factors, unit = self._factors, self._before_data[1]
        width = new.arms.shape[2]
        version = width, factors.whitened.data_ptr(), factors.cholesky.data_ptr(), unit is None
        moments = self._mean, self._variance, self._noise_variance, self._least_noise
        build = partial(factors.extension, width, lambda: self._before_data[0], unit, *moments)
        self.plans.latest("extend", version, build)(new, self._data.size)

    @interruptible()
    def _recompute(
        self,
        data: Dataset,
        keep: float = 1.0,
        *,
        told: np.ndarray | None = None,
        due: np.ndarray | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Discount and merge all the `data`, refit the runs that are `due`, and compute the whole
        state, which also clears any rounding drift."""
        keep, priors, noise_variance = keep * self._pending, self._priors, self._noise_variance
        unit = self._unit
        data, told = data.discounted(keep).merged(), self._told if told is None else told
        refit_due = next_refit(self._refit_due, due, told, data.degrees.sum(1))
        check_room(data.size, len(self._candidates), self.runs, self.device)  # before the long fit
        if due is not None and due.any():
            priors, noise_variance, unit = refit(
                priors,
                self._candidates,
                data,
                np.flatnonzero(due),
                noise_variance,
                self._given_noise,
                unit,
            )
        each = priors * (self.runs // len(priors))
        least_noise = noise_variance.new_tensor([LEAST_NOISE * prior.scale for prior in each])
        least_noise *= 1.0 if unit is None else unit[:, 1]
        worth = np.maximum(data.counts, _signal_to_noise(data, noise_variance, least_noise))
        if (worth[data.counts > 0] < _NEGLIGIBLE).any():
            data = data.discounted(worth >= _NEGLIGIBLE).merged()
        dtype = _safe_dtype(dtype or self.dtype, data, noise_variance, least_noise)
        learns_noise = due is not None and self._given_noise is None and due
        noises = noise_variance, least_noise, np.broadcast_to(learns_noise, self.runs)
        past, noise_variance = summarised(each, unit, self._candidates, data, *noises)
        before = (priors, unit) if past is None else (past.priors, None)
        data = data if past is None else Dataset.empty(self.runs)
        factors = self._factors.with_room(data.size, len(self._candidates), dtype)
        cholesky = factorise(
            _grams(before[0], data, before[1]), data.noise(noise_variance, least_noise)
        )

        self.back_up(self._mean, self._variance, self._noise_variance, self._least_noise)
        if factors is self._factors:
            self.back_up(*factors.used(self._data.size))
        self._priors, self._data, self._factors, self._process = priors, data, factors, None
        self._told, self._refit_due, self._pending = told, refit_due, 1.0
        self._past = past
        self._noise_variance.copy_(noise_variance)
        self._least_noise.copy_(least_noise)
        if self._unit is not None and unit is not None:
            self.back_up(self._unit)
            self._unit.copy_(unit)
        factors.fill(cholesky, before[0], data, self._mean, self._variance, before[1])


def _grams(priors: list[PoolPrior], data: Dataset, unit: Tensor | None) -> Tensor:
    """The prior covariance of each run's rows, [runs, n, n]."""
    each = priors * (len(data.arms) // len(priors))
    grams = [prior.gram(data.arms[run], data.amounts[run]) for run, prior in enumerate(each)]
    stacked = grams[0][None] if len(grams) == 1 else torch.stack(grams)
    return stacked if unit is None else stacked.mul_(unit[:, 1, None, None])


def _signal_to_noise(data: Dataset, noise_variance: Tensor, least_noise: Tensor) -> np.ndarray:
    """A bound on each row's prior variance over its noise, [runs, n]."""
    ratio = (least_noise / LEAST_NOISE / torch.maximum(noise_variance, least_noise)).cpu().numpy()
    return ratio[:, None] * data.counts * np.square(np.abs(data.amounts).sum(2))


def _safe_dtype(
    wanted: torch.dtype, data: Dataset, noise_variance: Tensor, least_noise: Tensor
) -> torch.dtype:
    is_safe = (
        wanted == torch.float32
        and all(fits_float32((least / LEAST_NOISE) ** 0.5) for least in least_noise.tolist())
        and _signal_to_noise(data, noise_variance, least_noise).max(initial=0)
        <= _SHARPEST_IN_FLOAT32
    )
    return wanted if is_safe else torch.float64
