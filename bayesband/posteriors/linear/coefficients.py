"""The base of posteriors in which arm e depends on features[e] . theta, for a Gaussian theta."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor, owned
from bayesband.backend.copying import shallow_copy
from bayesband.backend.precision import FLOAT32_REACH
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.backend.state import Change
from bayesband.parts.observations import FORGOTTEN, Observations
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.counts import count_arms, plan_discount
from bayesband.posteriors.gp.process import chunks
from bayesband.posteriors.linear import kalman
from bayesband.posteriors.linear.context import Context, plan_small_product, product
from bayesband.posteriors.schedule import plan_on_marked
from bayesband.saving.savable import shape_only
from bayesband.validation.alignment import by_rows, row_names
from bayesband.validation.arrays import ArrayLike, as_finite, broadcast
from bayesband.validation.encoding import learn_encoding, new_rows

OFFSET_PRIOR_WEIGHT = 1e-12
"""It only keeps the posterior proper while nothing has been told of the offset."""
_LEAST_INDICATORS = 128


def as_features(features: ArrayLike) -> np.ndarray:
    features = as_finite(features, "features")
    if features.ndim < 2 or features.size == 0:
        raise ValueError(f"features must be [..., L, d], but has shape {features.shape}")
    return features


def _check_fit(features: Tensor, dtype: torch.dtype, least: float = 0.0) -> None:
    """`least` bounds the largest entry of each feature [..., D, L] that is not all 0."""
    if dtype == torch.float32:
        for size in torch.linalg.vector_norm(features, torch.inf, dim=(0, 2)).tolist():
            if size > FLOAT32_REACH or 0 < size < least:
                raise ValueError(f"a feature of size {size:g} does not fit float32; rescale it")


class CoefficientPosterior(Posterior):
    """theta has D entries: one for each of the d features, and perhaps an offset."""

    supports = Posterior.supports | {"forget", "weights", "add_arms", "features", "points"}
    _belief: ClassVar[tuple[str, ...]] = ("_theta", "_factor", "_prior_variance")
    """The tensors that decide a round in a context."""
    _per_arm: ClassVar[tuple[str, ...]] = ("_variance", "_variance_start", "_counts")
    _by_arm: tuple[str, ...] = (*_per_arm, "_features")
    _by_member: tuple[str, ...] = ("_features", "_centre")
    _context: Context | None = None

    def _named_features(self, features: ArrayLike) -> np.ndarray:
        """The constructor's, checked. Of a batch of tables, the first gives the names."""
        self._arm_names = row_names(features)
        if self._arm_names is not None:
            features = by_rows(features, self._arm_names, "features")
        self._feature_names, features = learn_encoding(features, "features")
        return as_features(features)

    def _start(self, features: np.ndarray, has_offset: bool, prior_variance: float) -> None:
        """Features are kept as [1 or runs, D, L], for quick products with few vectors."""
        given, device = as_tensor(features).view(-1, *features.shape[-2:]).mT, self.device
        self.num_features = given.shape[1]
        runs, size = self.runs, self.num_features + has_offset
        self._features = allocate((len(given), size, self.num_arms), device, fill=1.0)
        stored = self._features[:, : self.num_features].copy_(given)
        # An offset absorbs any shift, and centred features keep the Gram matrix accurate.
        self._centre = stored.mean(2) * has_offset
        stored -= self._centre[:, :, None]
        self._prior_variance = allocate((runs,), device, fill=prior_variance)
        self._theta = allocate((runs, size), device)
        self._factor = allocate((runs, size, size), device)
        self._factor.diagonal(dim1=1, dim2=2).copy_(self._prior_variance.sqrt()[:, None])
        self._variance, self._variance_start, self._counts = (
            allocate((runs, self.num_arms), device) for _ in range(3)
        )
        self._drop_variances()

    @property
    def prior_std(self) -> Tensor:
        """The coefficients' prior scale, [...]; a learned one is for standardised features."""
        return self._shaped(self._prior_variance.sqrt())

    @property
    def coefficients(self) -> tuple[Tensor, Tensor]:
        """The mean [..., d] and the covariance [..., d, d] of theta, without any offset."""
        with self.plans.lock:
            factor = self._factor[:, : self.num_features]
            mean = self._theta[:, : self.num_features].clone()
            return self._shaped(mean), self._shaped(factor @ factor.mT)

    def add_arms(self, features: ArrayLike) -> None:
        """Add arms at the end. What has been learned applies to them.

        Args:
            features: A row for each, [N, d] or [..., N, d].
        """
        names, features = new_rows(features, self._feature_names, "features")
        features, shared = as_features(features), len(self._features) == 1
        count = features.shape[-2]
        shape = (*(() if shared else self.batch_shape), count, self.num_features)
        if features.shape[-1] != self.num_features:
            raise ValueError(f"features has shape {features.shape}, but {shape} is needed")
        rows = owned(broadcast(features, shape, "features"), self.device).view(-1, *shape[-2:])
        with self.plans.lock, Change(self):
            offset = (0, 0, 0, self._theta.shape[1] - self.num_features)
            new = torch.nn.functional.pad(rows.mT - self._centre[:, :, None], offset, value=1.0)
            _check_fit(new, self.dtype)
            blank = {name: 0.0 for name in self._per_arm}
            self._append(count, names, _features=new, **blank)
            self._drop_variances()

    def features_of(self, arms: np.ndarray) -> np.ndarray:
        """Some arms' own features, [runs, ..., d], on the host.

        Args:
            arms: [runs, ...].
        """
        runs, index = (
            np.arange(self.runs)[:, None] % len(self._features),
            arms.reshape(len(arms), -1),
        )
        if self._features.is_cpu:  # NumPy is several times quicker to call
            rows = self._features.numpy()[runs, :, index]
        else:
            places = (as_tensor(it).to(self.device) for it in (runs, index))
            rows = self._features.mT[tuple(places)].cpu().numpy()
        rows = rows[..., : self.num_features] + self._centre.numpy(force=True)[:, None]
        return rows.reshape(*arms.shape, -1)

    def plan_at(self, program: Program, context: Context) -> Self:
        """A read-only view of it in a `context`. One run may serve all the program's."""
        view = shallow_copy(self)
        view._context = context
        if program.runs != self.runs:
            copies = {
                name: owned(vars(self)[name], self.device, program.runs)
                for name in self._belief
                if name in vars(self)
            }
            counts = self._counts.expand(program.runs, -1)
            vars(view).update(copies, batch_shape=(program.runs,), _counts=counts)
            program.dense(lambda: [own.copy_(vars(self)[name]) for name, own in copies.items()])
        return view

    def plan_coefficients(self, program: Program) -> tuple[Tensor, Tensor]:
        """Their mean [runs, D], and S [runs, D, D] with the covariance S S'."""
        return self._theta, self._factor

    def plan_update(self, program: Program, seen: Observations) -> None:
        count, size = seen.values.shape[1], self._theta.shape[1]
        gains = program.buffer(count if count <= size else 1, size)
        program.launch(count_arms, seen, self._counts)
        due = self._plan_observing(program, seen, program.buffer(3, size + 1), gains)
        # Built on first use: Thompson sampling never reads a variance.
        lowering = cache(partial(self._build_lowering, gains))
        program.upkeep(partial(self._follow_variance, count, lowering), self._drop_variances)
        if due is not None:
            plan_on_marked(program, due, self._refit)

    def plan_forget(self, program: Program, keep: float) -> None:
        if keep == 1.0:
            return
        keep, scratch = max(keep, FORGOTTEN), program.buffer(2, self._theta.shape[1])
        state = self._theta, self._factor, self._prior_variance
        prior = self._plan_prior_variances(program)
        program.launch(kalman.discount, keep, state, prior, OFFSET_PRIOR_WEIGHT, scratch)
        plan_discount(program, keep, self._counts)
        for statistic in self._statistics():
            flat = statistic.view(self.runs, -1)
            program.launch(kalman.scale, keep, flat, lanes=flat.shape[1])
        program.dense(self._drop_variances)

    @abstractmethod
    def _plan_observing(
        self, program: Program, seen: Observations, scratch: Tensor, gains: Tensor
    ) -> Tensor | None:
        """Update theta, as `kalman.observe` does, and the statistics. Marks the runs to refit."""

    @abstractmethod
    def _statistics(self) -> tuple[Tensor, ...]:
        """The sums over observations from which `_refit` starts."""

    @abstractmethod
    def _refit(self, runs: list[int]) -> None:
        """Rebuild these runs' posteriors from the statistics, drop the variances, and set
        when they are due again."""

    def _plan_prior_variances(self, program: Program) -> Tensor:
        """Those of the d coefficients, [runs, d]."""
        return program.buffer(self.num_features).copy_(self._prior_variance[:, None])

    def _plan_centres(self, program: Program) -> Tensor:
        """The mean of each features[e] . theta, [runs, L]."""
        plan = partial(self._plan_means, program, self._theta[:, None], None)
        return program.once((self, "centres"), plan)[:, 0]

    def _plan_spreads(self, program: Program) -> Tensor:
        """Their variances."""
        if self._context is not None:
            return self._context.plan_variance(program, self._factor, self._features, self._centre)
        program.dense(self._read_variance)
        return self._variance

    def _plan_samples(self, program: Program, stream: Stream, n: int) -> Tensor:
        """Their joint draws, [runs, n, L]."""
        size = self._theta.shape[1]
        normals = plan_normals(program, stream.plan_keys(program), n * size)
        thetas = program.map(kalman.draw_coefficients, n * size, self._theta, self._factor, normals)
        return self._plan_means(program, thetas.view(-1, n, size), stream)

    def _plan_means(self, program: Program, thetas: Tensor, stream: Stream | None) -> Tensor:
        """The arms' means [runs, M, L] under `thetas` [runs, M, D], drawn from any `stream`."""
        return self._plan_per_arm(program, thetas)

    def _plan_per_arm(self, program: Program, vectors: Tensor) -> Tensor:
        """The product of `vectors` [runs, M, D] with every arm's features, [runs, M, L]."""
        if self._context is not None:
            return self._context.plan_products(program, vectors, self._features, self._centre)
        d, features, has_indicators = self.num_features, self._features, self._has_indicators()
        out = None if has_indicators else plan_small_product(program, vectors, features)
        if out is not None:
            return out
        out = program.buffer(vectors.shape[1], self.num_arms)
        if has_indicators:
            # Each arm's features are the first arm's, with the 1 in another place.
            common = features[:, :, :1].double().clone()
            common[:, 0] -= 1.0
            program.dense(lambda: torch.add(vectors[:, :, :d], vectors @ common, out=out))
        else:
            program.dense(product(vectors, features, out, vectors.shape[2] > d))
        return out

    def _has_indicators(self) -> bool:
        """Whether the features are a large identity matrix, by which no one need multiply."""
        if not _LEAST_INDICATORS <= self.num_arms == self.num_features:
            return False
        rest = self._features[:, : self.num_features] + self._centre[:, :, None]
        rest.diagonal(dim1=1, dim2=2).sub_(1.0)
        return bool(rest.abs_().max() < 1e-15)

    def _convert(self, dtype: torch.dtype) -> None:
        _check_fit(self._features, dtype, least=FLOAT32_REACH**-2)
        self._features = allocate(self._features.shape, self.device, dtype).copy_(self._features)
        self._drop_variances()

    def _saved_arguments(self) -> dict[str, Any]:
        batch = self._as_given(self._features).shape[:-2]
        features = shape_only(*batch, self.num_arms, self.num_features)
        return super()._saved_arguments() | {"features": features}

    def _build_lowering(self, gains: Tensor) -> Program:
        program = Program(self.runs, self.device, changes_state=True)
        drops = self._plan_per_arm(program, gains)
        state = self._features, self._factor, self._variance, self._variance_start
        fall = kalman.FALL_BEFORE_RECOMPUTING[self._features.element_size()]
        program.launch(kalman.lower_variance, drops, fall, *state, lanes=self.num_arms)
        return program

    def _drop_variances(self) -> None:
        # Observations since the variances were last read. They are kept current for D
        # observations; after that, computing them anew on demand is cheaper.
        self._unread = self._theta.shape[1] + 1

    def _follow_variance(self, count: int, lowering: Callable[[], Program]) -> None:
        self._unread += count
        if self._unread <= self._theta.shape[1]:
            lowering().run()

    def _read_variance(self) -> None:
        if self._unread > self._theta.shape[1]:
            for part in chunks(self.num_arms, self._theta.numel(), self.device):
                seen = self._factor.mT @ self._features[:, :, part].double()
                self._variance[:, part] = seen.square_().sum(1)
            self._variance_start.copy_(self._variance)
        self._unread = 0
