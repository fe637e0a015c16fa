"""A Pyro model as a log density over one unconstrained vector, its point."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta, MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, biject_to

from bayesband.backend.arrays import CPU
from bayesband.posteriors.pyro.isolation import DrawingFrom

# Bounds the memory of one vectorised call, counted over all its sites and points.
_NUMBERS_PER_CALL = 1 << 19

Read = Callable[[Any, dict[str, Tensor]], Tensor]
"""Picks what is wanted of a model from its return value and its sites' values."""


def _is_point_mass(distribution: Any) -> bool:
    """As at the sites of `pyro.deterministic` and of reparameterisers."""
    while isinstance(distribution, MaskedDistribution | Independent):
        distribution = distribution.base_dist
    return isinstance(distribution, Delta)


class Execution(Messenger):
    """Handles one call of a model. Latent values come from `point`, or else from their priors."""

    def __init__(self, dtype: torch.dtype, point: Tensor | None = None) -> None:
        self._dtype, self._point = dtype, point
        self.terms: list[Tensor] = []
        self.sites: dict[str, Tensor] = {}
        self.drawn: list[Tensor] = []
        self.observed: list[Any] = []
        """The distributions of the observed sites."""
        self.size = self.numbers = 0

    @property
    def log_density(self) -> Tensor:
        return torch.stack([term.sum(dtype=torch.float64) for term in self.terms]).sum()

    def _process_message(self, msg: Any) -> None:
        msg["stop"] = True
        name, prior = msg["name"], msg["fn"]
        if msg["type"] == "param":
            raise ValueError(f"{name!r} is a pyro.param; give it a prior with pyro.sample")
        if msg["type"] != "sample":
            return
        if site_is_subsample(msg):
            if prior.subsample_size is not None and prior.subsample_size < prior.size:
                raise ValueError(f"the plate {name!r} subsamples; leave out subsample_size")
            return
        if name in self.sites:
            raise ValueError(f"two sites are named {name!r}")
        is_latent, is_computed = msg["value"] is None, _is_point_mass(prior)
        if is_latent:
            if shape := msg["args"][0] if msg["args"] else msg["kwargs"].get("sample_shape"):
                prior = prior.expand((*shape, *prior.batch_shape))
            msg["value"] = prior.rsample() if is_computed else self._latent(name, prior)
        self.sites[name] = value = msg["value"]
        self.numbers += value.numel()
        if self._point is not None:
            self.observed += [] if is_latent or is_computed else [prior]
            self.terms.append(scale_and_mask(prior.log_prob(value), msg["scale"], msg["mask"]))

    def _latent(self, name: str, prior: Any) -> Tensor:
        if prior.support.is_discrete:
            raise ValueError(
                f"the site {name!r} is discrete and has no obs=; observe it, or sum it out as "
                "MixtureSameFamily does"
            )
        transform = biject_to(prior.support)
        if self._point is None:
            value = prior.sample().to(self._dtype)
            self.drawn.append(transform.inv(value).reshape(-1))
            return value
        shape = transform.inverse_shape(prior.batch_shape + prior.event_shape)
        start, self.size = self.size, self.size + math.prod(shape)
        free = self._point[start : self.size].reshape(shape).to(self._dtype)
        value = transform(free)
        self.terms.append(transform.log_abs_det_jacobian(free, value))
        return value


class Density:
    """The posterior of `model()`, which has its data bound. Use it only while `isolated`."""

    def __init__(self, model: Callable[[], Any], read: Read, dtype: torch.dtype) -> None:
        self._model, self._read, self._dtype = model, read, dtype
        with DrawingFrom(torch.Generator().manual_seed(0)), Execution(dtype) as first:
            model()
        if not first.drawn:
            raise ValueError("it has no latent pyro.sample site")
        self.size = sum(map(len, first.drawn))
        self._chunk = max(_NUMBERS_PER_CALL // first.numbers, 1)
        self._vectorises = True

    def from_prior(self, n: int, generator: torch.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points [n, D] drawn with no regard to observations, and what is read at each, [n, M]."""
        points, readings = [], []
        with DrawingFrom(generator), torch.no_grad():
            for _ in range(n):
                with Execution(self._dtype) as run:
                    readings.append(self._read(self._model(), run.sites))
                points.append(torch.cat(run.drawn))
        return torch.stack(points).double().numpy(), torch.stack(readings).double().numpy()

    def execute(self, point: Tensor) -> tuple[Execution, Tensor]:
        with Execution(self._dtype, point) as run:
            return run, self._read(self._model(), run.sites)

    def log_density(self, point: Tensor) -> Tensor:
        return self.execute(point)[0].log_density

    def log_probs_and_grads(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log densities [n] at `points` [n, D], and their gradients [n, D]."""
        log_probs, grads = [], []
        for chunk in torch.tensor(points, device=CPU).split(self._chunk):
            log_prob = self._each(self.log_density, chunk.requires_grad_())
            grads.append(torch.autograd.grad(log_prob.sum(), chunk)[0])
            log_probs.append(log_prob.detach())
        return torch.cat(log_probs).numpy(), torch.cat(grads).numpy()

    def readings(self, points: np.ndarray) -> np.ndarray:
        """What is read of the model at `points` [n, D], as [n, M]."""
        with torch.no_grad():
            chunks = torch.tensor(points, device=CPU).split(self._chunk)
            parts = [self._each(lambda point: self.execute(point)[1], chunk) for chunk in chunks]
        return torch.cat(parts).double().numpy()

    def _each(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        if self._vectorises:
            try:
                return torch.vmap(function)(points)
            except RuntimeError:  # the model branches on a latent value, or writes one in place
                self._vectorises = False
        return torch.stack([function(point) for point in points])
