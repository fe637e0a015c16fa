"""A Gaussian belief about arm means that are linear in known features."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, allocate, as_finite, as_scale, as_tensor, device_of
from bayesband.backend.blas import single_threaded_torch
from bayesband.backend.program import Program
from bayesband.backend.samplers import plan_normals
from bayesband.backend.saved.savable import root_of, shape_only
from bayesband.backend.streams import Stream
from bayesband.posteriors import kalman
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.posteriors.gp.priors import LinearProcess
from bayesband.posteriors.gp.process import Process
from bayesband.posteriors.scales import REFIT_GROWTH, fit_scales

_NUMBERS_PER_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 26}
# In observations. It only keeps the belief proper while no total has told anything of the offset.
_OFFSET_PRIOR_WEIGHT = 1e-12


class BayesianLinear(GaussianPosterior):
    """Arm e has the mean features[e] . theta, with theta ~ N(0, prior_std^2 I).

    `features` is [..., L, d]. A scale left `None` is learned, and with `prior_std=None` so is an
    offset common to all arms; with both given this is the plain Kalman filter.
    """

    _per_run = (
        "_theta",
        "_factor",
        "_information",
        "_noise_variance",
        "_prior_variance",
        "_variance",
        "_variance_start",
        "_gram",
        "_origin",
        "_count",
        "_refit_due",
    )
    _by_member = ("_features", "_centre", "_signal")
    _also_saved = ("_features", "_centre", "_signal", "_unread")

    def __init__(
        self, features: ArrayLike, prior_std: float | None = None, noise_std: float | None = None
    ) -> None:
        device = device_of(features)
        features = as_finite(features, "features")
        if features.ndim < 2 or features.size == 0:
            raise ValueError(f"features must be [..., L, d], but has shape {features.shape}")
        *batch_shape, num_arms, self.num_features = features.shape
        super().__init__(num_arms, tuple(batch_shape), device, noise_std)
        self._given_prior = None if prior_std is None else as_scale(prior_std, "prior_std") ** 2
        self._has_offset = prior_std is None
        self.learns_scales = prior_std is None or noise_std is None
        self._store_features(features)

        runs, size = self.runs, self._features.shape[1]
        self._prior_variance = allocate((runs,), device, fill=self._given_prior or 1.0)
        self._information = allocate((runs,), device)
        self._theta = allocate((runs, size), device)
        self._factor = allocate((runs, size, size), device)
        self._factor.diagonal(dim1=1, dim2=2).copy_(self._prior_variance.sqrt()[:, None])
        self._variance = allocate((runs, num_arms), device)
        self._variance_start = allocate((runs, num_arms), device)
        # Observations since the variances were last read. They are kept current for `size`
        # observations; after that, computing them anew on demand is cheaper.
        self._unread = size + 1
        if self.learns_scales:
            self._gram = allocate((runs, size + 1, size + 1), device)
            self._origin, self._count = allocate((runs,), device), allocate((runs,), device)
            self._refit_due = allocate((runs,), device, fill=1.0)

    @property
    def prior_std(self) -> Tensor:
        """The coefficients' prior scale, as given or as learned so far, [...]."""
        return self._shaped(self._prior_variance.sqrt())

    @property
    def inputs(self) -> Tensor:
        return self._features[0, : self.num_features].T + self._centre[0]

    def process(self) -> Process:
        self._require_one_run()
        with self.plans.lock:
            return LinearProcess(self._centre[0], self._theta[0].clone(), self._factor[0].clone())

    def freeze(self) -> None:
        if self.learns_scales:
            self._refit_due.fill_(torch.inf)

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_per_arm(program, self._theta[:, None])[:, 0]

    def plan_variance(self, program: Program) -> Tensor:
        program.dense(self._read_variance)
        return self._variance

    def plan_coefficients(self, program: Program) -> tuple[Tensor, Tensor]:
        """Their mean [runs, D], and S [runs, D, D] with the covariance S S'."""
        return self._theta, self._factor

    def plan_information(self, program: Program) -> Tensor:
        """Half the log of det(prior covariance) / det(covariance), [runs], for given scales."""
        return self._information

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        size = self._theta.shape[1]
        normals = plan_normals(program, stream.plan_keys(program), n * size)
        thetas = program.map(kalman.draw_coefficients, n * size, self._theta, self._factor, normals)
        return self._plan_per_arm(program, thetas.view(-1, n, size))

    def plan_update_sums(
        self, program: Program, arms: Tensor, amounts: Tensor, values: Tensor
    ) -> None:
        sums, count, size = (arms, amounts, values), values.shape[1], self._theta.shape[1]
        scratch = program.buffer(2, size + 1)
        gains = program.buffer(count if count <= size else 1, size)
        state = self._theta, self._factor, self._noise_variance, self._information
        program.launch(kalman.observe, sums, self._features, state, scratch, gains)
        if self.learns_scales:
            statistics = self._gram, self._origin, self._count
            program.launch(
                kalman.accumulate, sums, self._features, self._has_offset, statistics, scratch
            )
        # Built on first use: Thompson sampling never reads a variance.
        lowering = cache(partial(self._build_lowering, gains))
        program.dense(partial(self._follow_variance, count, lowering))
        if self.learns_scales:
            program.host(self._refit_if_due)

    def _saved_arguments(self) -> dict[str, Any]:
        batch = self._as_given(self._features).shape[:-2]
        features = shape_only(*batch, self.num_arms, self.num_features)
        own = {"features": features, "prior_std": root_of(self._given_prior)}
        return super()._saved_arguments() | own

    def _store_features(self, features: np.ndarray) -> None:
        """As [1 or runs, D, L], the layout in which a product with few vectors is quickest."""
        given = as_tensor(features).view(-1, *features.shape[-2:]).mT
        shape = (len(given), self.num_features + self._has_offset, self.num_arms)
        self._features = allocate(shape, self.device, fill=1.0)
        stored = self._features[:, : self.num_features].copy_(given)
        # An offset absorbs any shift, and centred features keep the Gram matrix accurate.
        self._centre = stored.mean(2) * self._has_offset
        stored -= self._centre[:, :, None]
        signal = torch.linalg.vector_norm(stored, dim=(1, 2)).square() / self.num_arms
        self._signal = torch.where(signal > 0, signal, 1.0)

    def _plan_per_arm(self, program: Program, vectors: Tensor) -> Tensor:
        """The product of `vectors` [runs, M, D] with every arm's features, [runs, M, L]."""
        out = program.buffer(vectors.shape[1], self.num_arms)
        if len(self._features) == 1:
            flat, flat_out = vectors.flatten(0, 1), out.flatten(0, 1)
            program.dense(partial(torch.mm, flat, self._features[0], out=flat_out))
        else:
            program.dense(partial(torch.bmm, vectors, self._features, out=out))
        return out

    def _build_lowering(self, gains: Tensor) -> Program:
        program = Program(self.runs, self.device)
        drops = self._plan_per_arm(program, gains)
        state = self._features, self._factor, self._variance, self._variance_start
        program.launch(kalman.lower_variance, drops, *state, lanes=self.num_arms)
        return program

    def _follow_variance(self, count: int, lowering: Callable[[], Program]) -> None:
        self._unread += count
        if self._unread <= self._theta.shape[1]:
            lowering().run()

    def _read_variance(self) -> None:
        if self._unread > self._theta.shape[1]:
            step = max(_NUMBERS_PER_CHUNK[self.device.type] // self._theta.numel(), 64)
            for start in range(0, self.num_arms, step):
                seen = self._factor.mT @ self._features[:, :, start : start + step]
                self._variance[:, start : start + step] = seen.square_().sum(1)
            self._variance_start.copy_(self._variance)
        self._unread = 0

    def _refit_if_due(self) -> None:
        due = self._count >= self._refit_due
        if due.any():
            self._refit(due.nonzero()[:, 0])
            self._unread = self._theta.shape[1] + 1

    def _refit(self, runs: Tensor) -> None:
        """Learn the scales of these runs, and rebuild their beliefs from the Gram matrix."""
        d, gram, count = self.num_features, self._gram[runs], self._count[runs]
        if self._has_offset:
            # Under a flat prior the offset drops out of the regression on the other features.
            weight = gram[:, d, d] + _OFFSET_PRIOR_WEIGHT
            average = gram[:, d] / weight[:, None]
            gram = gram - gram[:, d, :, None] * average[:, None]
        with single_threaded_torch():  # rounding picks the basis where eigenvalues are equal
            eigenvalues, basis = torch.linalg.eigh(gram[:, :d, :d])
        eigenvalues = eigenvalues.clamp(min=0.0)
        projections = (gram[:, -1:, :d] @ basis)[:, 0]
        # While all outcomes are equal, their size is the only hint of the unit.
        squares, hint = gram[:, -1, -1], self._origin[runs].square()
        no_spread = squares <= 1e-28 * count * hint
        squares = torch.where(no_spread, torch.where(hint > 0, hint, 1.0), squares)
        signal = self._signal.expand(self.runs)[runs]
        given = self._given_prior, self._given_noise
        degrees = count - float(self._has_offset)
        prior, noise = fit_scales(eigenvalues, projections, squares, degrees, signal, *given)

        precision = eigenvalues + (noise / prior)[:, None]
        theta = (basis @ (projections / precision)[:, :, None])[:, :, 0]
        factor = basis * (noise[:, None] / precision).sqrt()[:, None]
        self._theta[runs, :d] = theta
        self._factor[runs] = 0.0
        self._factor[runs, :d, :d] = factor
        if self._has_offset:
            offset = self._origin[runs] + average[:, -1] - (average[:, :d] * theta).sum(1)
            self._theta[runs, d] = offset
            self._factor[runs, d, :d] = -(average[:, None, :d] @ factor)[:, 0]
            self._factor[runs, d, d] = (noise / weight).sqrt()
        self._prior_variance[runs], self._noise_variance[runs] = prior, noise
        self._refit_due[runs] = torch.where(no_spread, count + 1.0, count * REFIT_GROWTH)
