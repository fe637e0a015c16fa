"""Sums up many observations at inducing points, in O(n m^2) time and O(m^2) memory.

The inducing points are observed ones, chosen by a pivoted Cholesky factorisation. What they cannot
express of an observation counts as noise (FITC, Snelson and Ghahramani 2006). The fit takes up
much of that residual, so how much is left of it is then measured on the data.
"""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import MOST_NUMBERS, allocate, as_tensor
from bayesband.posteriors.gp.calibration import EVEN, Errors, widened
from bayesband.posteriors.gp.data import Dataset
from bayesband.posteriors.gp.factors import rows_to_hold
from bayesband.posteriors.gp.inducing import Inducing, Summary
from bayesband.posteriors.gp.pivots import pivoted_cholesky
from bayesband.posteriors.gp.pool import PoolPrior, check_pool
from bayesband.posteriors.gp.process import Process, chunks
from bayesband.validation.arrays import as_count

MOST_EXACT = 4096
"""Up to this many distinct observations, a process is always exact."""
MOST_RECENT = 512
"""After a summary, so many observations are taken in exactly before the next."""
_LEAST_INDUCING, _MOST_INDUCING, _ELIGIBLE_PER_POINT = 256, 1024, 8
# The mean residual variance over the noise's: at which more inducing points gain nothing, and
# above which they lose too much.
_ENOUGH, _TOO_COARSE = 0.003, 1.0
_NEGLIGIBLE = 1e-10
_BLOCK, _MOST_BLOCKS = 256, 64


class Past(NamedTuple):
    """Observations, and the `Inducing` processes that sum them up: one, or one for each run."""

    data: Dataset
    priors: list[PoolPrior]

    def summaries(self) -> list[Summary]:
        return [cast(Inducing, prior.process).summary for prior in self.priors]

    def saved(self) -> dict[str, Any]:
        summaries, reads = [it[:] for it in self.summaries()], [it.reads for it in self.priors]
        return {"data": self.data.saved(), "summaries": summaries, "reads": reads}

    @classmethod
    def restored(
        cls,
        state: dict[str, Any],
        priors: list[PoolPrior],
        unit: Tensor | None,
        candidates: Tensor,
        runs: int,
    ) -> Past:
        if len(state["summaries"]) not in (1, runs):
            raise ValueError("the process's inducing points do not fit its runs")
        own = []
        for run, (summary, reads) in enumerate(
            zip(state["summaries"], state["reads"], strict=True)
        ):
            process = Inducing(priors[run % len(priors)].in_unit(unit, run), *summary)
            own.append(PoolPrior(process, candidates))
            own[-1].reads = as_count(reads, "reads", least=0)
        return cls(Dataset.checked(state["data"], runs, len(candidates)), own)


def fits_exactly(size: int, pool: int, runs: int, device: torch.device) -> bool:
    """Whether the factors of `size` distinct observations are within the limit."""
    rows = size and rows_to_hold(size)
    return runs * rows * max(rows, pool) <= MOST_NUMBERS[device.type]


def check_room(size: int, pool: int, runs: int, device: torch.device) -> None:
    """Refuse what can be held neither exactly nor by inducing points."""
    if size > MOST_EXACT:
        check_pool(pool, 2 * _LEAST_INDUCING, f"a summary of {size:,} observations", device, runs)
    elif not fits_exactly(size, pool, runs, device):
        what = f"{size:,} distinct observed points and room for more"
        check_pool(pool, rows_to_hold(size), what, device, runs)


def summarised(
    priors: list[PoolPrior],
    unit: Tensor | None,
    candidates: Tensor,
    data: Dataset,
    noise: Tensor,
    least_noise: Tensor,
    learns_noise: np.ndarray,
) -> tuple[Past | None, Tensor]:
    """The `data` under each run's prior, or `None` if the process is to be exact; and the `noise`
    variances [runs], which are corrected in the runs that `learns_noise` marks."""
    if data.size <= MOST_EXACT:
        return None, noise
    runs, device, each = len(priors), candidates.device, []
    for run, prior in enumerate(priors):
        room = MOST_NUMBERS[device.type] // (runs * prior.size) - prior.encoded.shape[1] - 1
        given = prior.in_unit(unit, run), prior.encoded, Rows.of(data, run, device)
        most = min(max(room, _LEAST_INDUCING), _MOST_INDUCING)
        each.append(Summariser(*given, float(noise[run]), float(least_noise[run]), most))
        if each[-1].is_coarse and fits_exactly(data.size, prior.size, runs, device):
            return None, noise
    processes, noises = zip(*map(Summariser.process, each, learns_noise), strict=True)
    return Past(data, [PoolPrior(it, candidates) for it in processes]), noise.new_tensor(noises)


class Rows(NamedTuple):
    """One run's observations on the prior's device, with the fields of a `Dataset`."""

    arms: Tensor
    amounts: Tensor
    counts: Tensor
    values: Tensor
    squares: Tensor
    degrees: Tensor

    @classmethod
    def of(cls, data: Dataset, run: int, device: torch.device) -> Rows:
        return cls(*(as_tensor(it[run, data.counts[run] > 0]).to(device) for it in data))

    def at(self, rows: Tensor | slice) -> Rows:
        return Rows(*(part[rows] for part in self))


class Summariser:
    """For `prior` over a pool that is `encoded` [L, D], observed with the variance `noise`. It
    chooses at `most` so many inducing points."""

    def __init__(
        self,
        prior: Process,
        encoded: Tensor,
        rows: Rows,
        noise: float,
        least_noise: float,
        most: int,
    ) -> None:
        self._prior, self._encoded, self._rows = prior, encoded, rows
        self._noise, self._least_noise, device = noise, least_noise, encoded.device
        precisions = rows.amounts.square() / self._noise_of(rows)[:, None]
        arms, places = np.unique(rows.arms.cpu().numpy(), return_inverse=True)
        totals = np.bincount(places.ravel(), precisions.cpu().numpy().ravel(), len(arms))
        priority = totals / np.random.default_rng(0).exponential(size=len(arms))
        picks = np.argsort(-priority)[: _ELIGIBLE_PER_POINT * most]
        eligible, weights = (as_tensor(it[picks]).to(device) for it in (arms, totals))
        points = encoded[eligible] if len(eligible) else encoded[:1]
        variance = prior.variance(points)
        factor, left, pivots, _ = pivoted_cholesky(
            lambda chosen: prior.covariance(points[chosen], points).contiguous(),
            variance,
            min(most, len(points)),
            _NEGLIGIBLE * float(variance.max()),
            weights if len(eligible) else None,
            _ENOUGH,
        )
        self._sites, self._upper = points[pivots], factor[:, pivots].triu()
        self.is_coarse = bool(len(eligible)) and float((left * weights).mean()) > _TOO_COARSE
        """Whether the inducing points miss more of the observations than the noise hides."""

    def process(self, learns_noise: bool) -> tuple[Inducing, float]:
        """And the noise's variance, which is corrected from all the data if it `learns_noise`."""
        size, rows, device = len(self._sites), self._rows, self._sites.device
        precision, information = allocate((size, size), device), allocate((size,), device)
        nearest, half = torch.empty_like(rows.arms[:, 0]), size // 2
        scales = self._prior.variance(self._sites).rsqrt()
        for part in chunks(len(nearest), size * rows.arms.shape[1], device, least=512):
            covariance, features, residual, errors = self._read(some := rows.at(part))
            nearest[part] = covariance.mul_(scales).argmax(1) if size else 0
            roots = (self._noise_of(some) + residual).rsqrt()
            features *= roots[:, None]
            precision[:, :half].addmm_(features.T, features[:, :half])
            precision[half:, half:].addmm_(features[:, half:].T, features[:, half:])
            information.addmv_(features.T, errors * roots)
        values, axes = torch.linalg.eigh(precision)  # which reads only the lower triangle
        values, information = values.clamp(min=0.0), information @ axes
        projection = torch.linalg.solve_triangular(self._upper, axes, upper=True)
        summary = Summary(self._sites, projection, information / (1 + values), 1 / (1 + values))
        if rows.arms.shape[1] > 1 or len(nearest) < _BLOCK or size == 0:
            return Inducing(self._prior, *summary), self._noise
        found = self._neighbours(summary, axes, nearest)
        kept, reach = found.kept(learns_noise), max(float(found.residual.max()), self._least_noise)
        noise = (learns_noise and found.noise_variance(kept)) or self._noise
        ratio = found.dispersion(kept, noise / self._noise)
        even = EVEN * kept * found.residual_fraction() * len(nearest)
        means, variances = information / (ratio + values), widened(values, ratio, even)
        kept *= 1 - EVEN
        return Inducing(self._prior, self._sites, projection, means, variances, kept, reach), noise

    def _noise_of(self, rows: Rows) -> Tensor:
        return (self._noise / rows.counts).clamp(min=self._least_noise)

    def _read(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows' covariances with the inducing points and their whitened features, [n, m], and
        their residual variances and their errors from the prior mean, [n]."""
        prior, points, amounts = self._prior, self._encoded[rows.arms.flatten()], rows.amounts
        covariance = prior.covariance(points, self._sites)
        features = torch.linalg.solve_triangular(self._upper, covariance, upper=True, left=False)
        residual = (prior.variance(points) - features.norm(dim=1).square()).clamp(min=0.0)
        residual = (residual.view_as(amounts) * amounts.square()).sum(1)
        errors = rows.values - (prior.mean(points).view_as(amounts) * amounts).sum(1)
        if amounts.shape[1] == 1:
            return covariance, features.mul_(amounts), residual, errors
        summed = (features.unflatten(0, amounts.shape) * amounts[..., None]).sum(1)
        return covariance[:: amounts.shape[1]], summed, residual, errors

    def _neighbours(self, summary: Summary, axes: Tensor, nearest: Tensor) -> Errors:
        """The fit's errors in blocks of rows that share their `nearest` inducing points."""
        order = nearest.argsort(stable=True)
        blocks = order[: len(order) // _BLOCK * _BLOCK].view(-1, _BLOCK)
        blocks = blocks[:: -(-len(blocks) // _MOST_BLOCKS)]
        root, weights, parts = axes * summary.variances.sqrt(), axes @ summary.means, []
        for block in blocks:
            _, features, residual, errors = self._read(rows := self._rows.at(block))
            points, spread = self._encoded[rows.arms[:, 0]], features @ root
            errors = errors - features @ weights
            # The fit has taken its own covariance out of the errors.
            products = torch.outer(errors, errors).addmm_(spread, spread.T)
            expected = self._prior.covariance(points, points) * rows.amounts * rows.amounts.T
            expected.addmm_(features, features.T, alpha=-1).diagonal().copy_(residual)
            parts.append((products, expected, self._noise_of(rows)))
        rows = self._rows.at(blocks.flatten())
        products, expected, noise = map(torch.stack, zip(*parts, strict=True))
        return Errors(products, expected, noise, rows.counts, rows.squares, rows.degrees)
