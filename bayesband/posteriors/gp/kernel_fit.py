"""A user's GPyTorch kernel, fitted to data under its own priors."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor
from bayesband.backend.blas import single_threaded_scipy
from bayesband.posteriors.gp.data import Outcomes
from bayesband.posteriors.gp.features import seen_by
from bayesband.posteriors.gp.matern import MOST_FITTED_POINTS, Inputs, known_covariance
from bayesband.posteriors.gp.priors import KernelProcess, dense, frozen
from bayesband.posteriors.gp.process import factorise

_NOISE_MEDIAN, _NOISE_SPREAD, _LEAST_NOISE = math.log(0.01), 2.0, 1e-8
# A parameter without a prior is pulled weakly to where it was set, since a few outcomes decide
# little. The spread is that of its logarithm, if it is positive.
_PARAMETER_SPREAD, _FARTHEST = 2.0, 25.0
_LENGTHSCALE = 0.3
# The cost where there is none. The line search steps back from it, which it cannot from infinity.
_HOPELESS = 1e10
_IN_INPUT_UNITS = ("RBFKernel", "MaternKernel", "RQKernel", "PiecewisePolynomialKernel")


class FittedKernel(KernelProcess):
    """A constant mean and a multiple of `kernel`, which describes standardised outcomes.

    Those of its parameters that are `learned` are fitted; by default those that require a gradient.
    `spans` [d] are the inputs' ranges. `fit` holds all the raw parameters in one array, the mean,
    the root of the multiple and the noise's variance.
    """

    fits_kernel, fits_unit = True, False

    def __init__(
        self,
        kernel: Any,
        spans: Tensor,
        learned: list[bool] | None = None,
        fit: tuple[Any, ...] | None = None,
    ) -> None:
        super().__init__(kernel, len(spans), spans.device)
        self._given, self._spans = frozen(kernel, CPU), spans
        self._learned = (
            [it.requires_grad for it in kernel.parameters()] if learned is None else learned
        )
        self._is_fitted = fit is not None
        if fit is None:
            start = frozen(kernel, CPU)
            _scale_to_inputs(start, spans.cpu(), self._learned)
            fit = _raw_values(start), 0.0, 1.0, math.exp(_NOISE_MEDIAN)
        self.fit = raw, self._shift, self._scale, self.noise_variance = tuple(fit)
        _set_raw_values(self.kernel, raw)
        self._read_kernel()

    def _saved_arguments(self) -> dict[str, Any]:
        return {"kernel": self._given, "fit": self.fit if self._is_fitted else None}

    def as_gpytorch(self) -> Any:
        kernel = copy.deepcopy(self.kernel)
        for part in _scales_of(kernel):
            value = self._scale**2 * part.outputscale
            if not part.raw_outputscale_constraint.check(value):
                from gpytorch.constraints import Positive

                part.register_constraint("raw_outputscale", Positive().to(value))
            part.outputscale = value
        return kernel

    def with_fit(self, *fit: Any) -> Self:
        is_new = not self._is_fitted and all(map(np.array_equal, fit, self.fit))
        return self if is_new else type(self)(self._given, self._spans, self._learned, fit)

    def spanning(self, points: Tensor) -> Self:
        fit = self.fit if self._is_fitted else None
        return type(self)(self._given, Inputs.spanning(points).spans, self._learned, fit)

    def to(self, device: torch.device) -> Self:
        moved = super().to(device)
        moved._given = self._given
        return moved

    def fitted(
        self,
        points: Tensor,
        outcomes: Outcomes,
        noise_variance: float | None = None,
        known: tuple[Tensor, Tensor] | None = None,
        most: int = MOST_FITTED_POINTS,
    ) -> Self:
        """The most probable parameters, searched from these or from the given ones, whichever are
        the more probable. The arguments are as for `MaternProcess.fitted`."""
        from scipy.optimize import minimize

        (centre, scale), outcomes = outcomes.unit(), outcomes.standardised()
        kept = np.random.default_rng(0).permutation(len(points))[:most]
        with torch.inference_mode(False), torch.enable_grad(), single_threaded_scipy():
            points, fixed = points.cpu()[kept].clone(), known_covariance(known, kept) / scale**2
            kernel = frozen(self._given, CPU).train()
            _scale_to_inputs(kernel, self._spans.cpu(), self._learned)
            noise = noise_variance and max(noise_variance / scale**2, _LEAST_NOISE)
            seen = Outcomes(*(part[kept] for part in outcomes))
            cost = _NegativeLogPosterior(kernel, self._learned, points, seen, fixed, noise)
            starts = [cost.centres]
            if self._is_fitted:
                raw, shift, root, last_noise = self.fit
                unit = (shift - centre) / scale, (root / scale) ** 2, last_noise / scale**2
                starts.append(cost.position_of(raw, *unit))
            start = min(starts, key=lambda it: cost(it)[0])
            settings = {"bounds": cost.bounds, "options": {"ftol": 1e-5, "maxiter": 100}}
            best = minimize(cost, start, jac=True, method="L-BFGS-B", **settings).x
            raw, mean, factor, noise = cost.values_at(best)
        return self.with_fit(
            raw, centre + scale * mean, scale * math.sqrt(factor), scale**2 * noise
        )


def _raw_values(kernel: Any) -> np.ndarray:
    return np.concatenate(
        [np.empty(0), *(it.detach().numpy().ravel() for it in kernel.parameters())]
    )


def _set_raw_values(kernel: Any, raw: np.ndarray) -> None:
    sizes = [parameter.numel() for parameter in kernel.parameters()]
    for parameter, own in zip(kernel.parameters(), as_tensor(raw).split(sizes), strict=True):
        parameter.data.copy_(own.view_as(parameter))


def _scales_of(kernel: Any) -> list[Any]:
    """The `ScaleKernel`s that, all multiplied by a number, multiply `kernel` by it; if any do."""
    name = type(kernel).__name__
    if name not in ("AdditiveKernel", "ProductKernel"):
        return [kernel] if name == "ScaleKernel" else []
    parts = [_scales_of(part) for part in kernel.kernels]
    if name == "ProductKernel":
        return next(filter(None, parts), [])
    return [scale for part in parts for scale in part] if all(parts) else []


def _leaves(kernel: Any, columns: list[int]) -> Iterator[tuple[Any, list[int]]]:
    if type(kernel).__name__ == "ScaleKernel":
        yield from _leaves(kernel.base_kernel, columns)
    elif type(kernel).__name__ in ("AdditiveKernel", "ProductKernel"):
        for part in kernel.kernels:
            yield from _leaves(part, seen_by(part, columns))
    else:
        yield kernel, columns


def _scale_to_inputs(kernel: Any, spans: Tensor, learned: list[bool]) -> None:
    """Start each lengthscale that is still GPyTorch's default, and has no prior, at its inputs'
    scale. On inputs in the thousands, the default's gradient would be 0."""
    free = {id(it) for it, is_free in zip(kernel.parameters(), learned, strict=True) if is_free}
    for leaf, columns in _leaves(kernel, seen_by(kernel, list(range(len(spans))))):
        if type(leaf).__name__ not in _IN_INPUT_UNITS or id(leaf.raw_lengthscale) not in free:
            continue
        raw, lengths = leaf.raw_lengthscale, _LENGTHSCALE * len(columns) ** 0.5 * spans[columns]
        lengths = lengths if raw.numel() == len(lengths) else lengths.square().mean().sqrt()
        is_default = not (raw.any() or list(leaf.named_priors()))
        if is_default and leaf.raw_lengthscale_constraint.check(lengths):
            leaf.lengthscale = lengths.expand_as(raw)


class _Coordinate:
    """A raw parameter, as a number without bounds: the logarithm of a positive one."""

    def __init__(self, parameter: Tensor, constraint: Any) -> None:
        self.parameter, self._constraint = parameter, constraint
        self._has_low = constraint is not None and bool(constraint.lower_bound.isfinite().all())
        self._has_high = self._has_low and bool(constraint.upper_bound.isfinite().all())

    def position(self) -> Tensor:
        raw, limits = self.parameter.detach(), self._constraint
        if not self._has_low:
            return raw.clone()
        above = limits.transform(raw) - limits.lower_bound
        if self._has_high:
            return (above / (limits.upper_bound - limits.lower_bound)).logit(1e-9)
        return above.clamp(min=1e-100).log()

    def raw(self, position: Tensor) -> Tensor:
        limits = self._constraint
        if not self._has_low:
            return position
        width = limits.upper_bound - limits.lower_bound
        above = width * position.sigmoid() if self._has_high else position.exp()
        return limits.inverse_transform(limits.lower_bound + above)


class _NegativeLogPosterior:
    """With its gradient, at a position: the kernel's `_Coordinate`s, then the mean and the
    logarithms of a factor on the kernel and of the noise's variance."""

    def __init__(
        self,
        kernel: Any,
        learned: list[bool],
        points: Tensor,
        outcomes: Outcomes,
        fixed: Tensor | float,
        noise: float | None,
    ) -> None:
        self._kernel, self._points, self._fixed = kernel, points, fixed
        self._values, self._counts = as_tensor(outcomes.means), as_tensor(outcomes.counts)
        # Under a known noise these are a constant, and a large one would end the search early.
        self._squares = float(outcomes.squares.sum()) * (noise is None)
        self._repeats = float((outcomes.counts - 1).sum()) * (noise is None)
        named = zip(kernel.named_parameters_and_constraints(), learned, strict=True)
        self._free = [
            _Coordinate(it.requires_grad_(), limits)
            for (_, it, limits), is_free in named
            if is_free
        ]
        self._parameters = [it.parameter for it in self._free]
        self._sizes = [it.numel() for it in self._parameters]
        grads = self._grads(self._log_prior())
        self._pulls = np.repeat([(it is None) / _PARAMETER_SPREAD**2 for it in grads], self._sizes)
        self._pulls = np.append(self._pulls, [1.0, 1.0, _NOISE_SPREAD**-2])
        # A scale of the kernel's own, under a prior of its own, leaves no work for the factor.
        scales = {id(part.raw_outputscale) for part in _scales_of(kernel)}
        ruled = {
            id(it) for it, grad in zip(self._parameters, grads, strict=True) if grad is not None
        }
        has_scale = bool(scales) and scales <= ruled
        typical = float(kernel(points, diag=True).to_dense().detach().mean()) or 1.0
        factor = 1.0 if has_scale else 1 / abs(typical)
        self.centres = self._position(0.0, factor, noise or math.exp(_NOISE_MEDIAN))
        self.bounds = self.centres[:, None] + [-_FARTHEST, _FARTHEST]
        self.bounds[-1] = np.log([noise or _LEAST_NOISE, noise or 10.0])
        if has_scale:
            self.bounds[-2] = 0.0

    def position_of(self, raw: np.ndarray, mean: float, factor: float, noise: float) -> np.ndarray:
        _set_raw_values(self._kernel, raw)
        return self._position(mean, factor, noise).clip(*self.bounds.T)

    def values_at(self, position: np.ndarray) -> tuple[np.ndarray, float, float, float]:
        self._move_to(as_tensor(position))
        mean, factor, noise = position[-3:].tolist()
        return _raw_values(self._kernel), mean, math.exp(factor), math.exp(noise)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        at = as_tensor(position.copy()).requires_grad_()
        raws, (mean, log_factor, log_noise) = self._move_to(at), at[-3:]
        noise, errors = log_noise.exp() / self._counts, self._values - mean
        gram = log_factor.exp() * dense(self._kernel, self._points, self._points) + self._fixed
        try:
            cholesky = factorise(gram.detach(), noise.detach())
        except ValueError:
            return _HOPELESS, np.zeros_like(position)
        inverse = torch.cholesky_inverse(cholesky)
        weights = inverse @ errors.detach()
        by_gram = inverse.addr_(weights, weights, alpha=-1) / 2
        # It has the likelihood's gradient, with no pass back through the factorisation.
        stand_in = (by_gram * gram).sum() + by_gram.diagonal() @ noise + weights @ errors
        rest = (self._squares / log_noise.exp() + self._repeats * log_noise) / 2 - self._log_prior()
        *by_raw, direct = torch.autograd.grad(
            stand_in + rest, [*self._parameters, at], allow_unused=True
        )
        chained = [(raw * it).sum() for raw, it in zip(raws, by_raw, strict=True) if it is not None]
        gradient = direct + torch.autograd.grad(chained, at)[0] if chained else direct
        offsets = position - self.centres
        cost = (weights @ errors / 2 + cholesky.diagonal().log().sum() + rest).item()
        if not (math.isfinite(cost) and gradient.isfinite().all()):
            return _HOPELESS, np.zeros_like(position)
        return cost + self._pulls @ offsets**2 / 2, gradient.numpy() + self._pulls * offsets

    def _position(self, mean: float, factor: float, noise: float) -> np.ndarray:
        own = [it.position().numpy().ravel() for it in self._free]
        return np.concatenate([*own, [mean, math.log(factor), math.log(noise)]])

    def _move_to(self, position: Tensor) -> list[Tensor]:
        parts = zip(self._free, position[:-3].split(self._sizes), strict=True)
        raws = [it.raw(own.view_as(it.parameter)) for it, own in parts]
        for parameter, raw in zip(self._parameters, raws, strict=True):
            parameter.data.copy_(raw.detach())
        return raws

    def _log_prior(self) -> Tensor:
        total = self._values.new_zeros(())
        for _, module, prior, read, _ in self._kernel.named_priors():
            try:
                total = total + prior.log_prob(read(module)).sum()
            except ValueError:  # outside its support
                return total - math.inf
        return total

    def _grads(self, value: Tensor) -> tuple[Tensor | None, ...]:
        if not value.requires_grad:
            return (None,) * len(self._parameters)
        return torch.autograd.grad(value, self._parameters, allow_unused=True)
