"""Fits a user's BoTorch or Pyro model, in place of the default process.

Each takes distinct `sites` [n, d] and their standardised outcomes, and starts afresh every time.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor
from bayesband.backend.blas import single_threaded_scipy
from bayesband.backend.precision import multiply
from bayesband.posteriors.gp.conversion import process_of_botorch
from bayesband.posteriors.gp.process import Conditioned, Process
from bayesband.posteriors.pyro import import_pyro

_DRAWS, _PROBES = 128, 16


def fit_surrogate(
    surrogate: Callable[..., Any], sites: Tensor, values: Tensor
) -> Conditioned | Draws:
    """The posterior of a user's model. What it returns tells BoTorch's from Pyro's."""
    import_pyro()
    from bayesband.posteriors.pyro.isolation import DrawingFrom, isolated

    if _takes_context(surrogate):
        surrogate = partial(_as_one_arm, surrogate)

    generator = torch.Generator().manual_seed(0)
    with isolated(torch.float64):
        sites, values = sites.clone(), values[:, None].clone()
        with DrawingFrom(generator):
            model = surrogate(sites, values)
        if isinstance(model, Tensor):
            return Draws(surrogate, sites, values, generator)
        if not (hasattr(model, "posterior") and hasattr(model, "likelihood")):
            raise ValueError(
                "surrogate(X, Y) must return an exact BoTorch GP, or be a Pyro model that returns "
                f"the means, but it returned {type(model).__name__}"
            )
        if model.training:
            from botorch.optim.fit import fit_gpytorch_mll_scipy
            from gpytorch.mlls import ExactMarginalLogLikelihood

            with single_threaded_scipy():
                fit_gpytorch_mll_scipy(ExactMarginalLogLikelihood(model.likelihood, model))
        process = process_of_botorch(model, sites[:_PROBES])[0]
    assert isinstance(process, Conditioned)
    return process


def _takes_context(surrogate: Callable[..., Any]) -> bool:
    """Whether it is `model(arms, values, context)`, as `PyroPosterior` takes it."""
    function = surrogate.forward if isinstance(surrogate, torch.nn.Module) else surrogate
    parameters = list(inspect.signature(function).parameters.values())
    needed = sum(
        it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters
    )
    return needed == 3 or [it.name for it in parameters[1:3]] == ["values", "context"]


def _as_one_arm(model: Callable[..., Any], points: Tensor, values: Tensor) -> Any:
    return model(points.new_zeros(len(points), dtype=torch.int64), values[:, 0], points)


class Draws(Process):
    """The Gaussian process with the moments of a Pyro model's posterior draws of the function. A
    point's encoding is its value in each draw."""

    num_normals = width = _DRAWS

    def __init__(
        self, model: Callable[..., Any], sites: Tensor, values: Tensor, generator: torch.Generator
    ) -> None:
        from bayesband.posteriors.pyro.fit import resampled
        from bayesband.posteriors.pyro.inference import infer

        self.dimensions, self.device, self._model = sites.shape[1], CPU, model
        self._sites, self._values = sites, values[:, 0]
        density = self._density(sites, values)
        fit, self._size = infer(density, _DRAWS, generator), density.size
        self._latents = fit.points[resampled(fit.log_weights, _DRAWS, np.random.default_rng(0))]

    def encode(self, points: Tensor) -> Tensor:
        from bayesband.posteriors.pyro.isolation import isolated

        with isolated(torch.float64):
            density = self._density(points, points.new_zeros(len(points), 1))
            if density.size != self._size:
                raise ValueError("the surrogate's latents must not depend on the number of rows")
            return as_tensor(density.readings(self._latents).T)

    def mean(self, encoded: Tensor) -> Tensor:
        return encoded.mean(-1)

    def variance(self, encoded: Tensor) -> Tensor:
        return encoded.var(-1, correction=0)

    def covariance(self, left: Tensor, right: Tensor) -> Tensor:
        return _centred(left) @ _centred(right).mT

    def prior_samples(self, normals: Tensor, encoded: Tensor) -> Tensor:
        return multiply(normals, _centred(encoded).T.to(normals.dtype))

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """From the leverages, as for a linear model."""
        mean, variance = self.predict(self._sites)
        noise = ((self._values - mean).square() + variance).mean()
        left = (1 - variance / noise).clamp(min=0.05)
        return (self._values - mean) / left, noise / left

    def _density(self, points: Tensor, values: Tensor) -> Any:
        from bayesband.posteriors.pyro.density import Density

        def read(run: Any) -> Tensor:
            if (means := run.returned).numel() != len(points):
                raise ValueError(f"the surrogate gave {means.numel()} means for {len(points)} rows")
            return means.reshape(-1)

        return Density.of_model(partial(self._model, points, values), read, torch.float64)


def _centred(draws: Tensor) -> Tensor:
    return (draws - draws.mean(-1, keepdim=True)) / math.sqrt(_DRAWS)
