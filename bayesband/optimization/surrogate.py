"""The optimizer's model of one outcome."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor
from bayesband.optimization.fits import Draws, fit_surrogate
from bayesband.optimization.large import LEAST_SITES, CholeskyCache, Large
from bayesband.optimization.trended import Trended
from bayesband.optimization.warp import ABSURD, UNLIKELY, Warp
from bayesband.posteriors.gp.data import Outcomes
from bayesband.posteriors.gp.kernel_fit import FittedKernel
from bayesband.posteriors.gp.matern import MaternProcess
from bayesband.posteriors.gp.priors import KernelProcess
from bayesband.posteriors.gp.process import Conditioned, Process

# As a fraction of the signal variance. A pending design counts as known almost exactly, or noisy
# data would make a batch of near copies look worthwhile.
_PENDING_NOISE = 1e-6
# To overrule a result, the model must explain this fraction of the variance of the others. One hit
# among results that are only noise is no slip, but all that is known.
_LEAST_EXPLAINED = 0.2
# A result is unexpected at this many standard deviations from what the others predict.
_UNEXPECTED = 5.0
# In standard deviations of all results. With this error, a result says next to nothing.
_MOST_ERROR = 100.0


def suspects(warp: Warp, designs: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The warp's `isolation`, but 0 for a result with an error of 0, or which a replicate among
    `designs` [N, P] confirms."""
    isolation = np.where(errors == 0, 0, warp.isolation())
    rows = np.flatnonzero(isolation)
    for row in rows[np.isfinite(warp.values[rows])]:
        if (designs[rows] == designs[row]).all(1).sum() > 1:
            isolation[row] = 0
    return isolation


def _kernel_sum(prior: Process, sites: Tensor, weights: Tensor, points: Tensor) -> Tensor:
    return prior.covariance(prior.encode(points), sites) @ weights


class Method(NamedTuple):
    """What a user gave in place of the default kernel, the trend of related campaigns, and the
    factor that one step leaves for the next."""

    kernel: Any = None
    surrogate: Any = None
    trend: Callable[[Tensor], Tensor] | None = None
    cache: CholeskyCache | None = None

    @classmethod
    def checked(cls, kernel: Any, surrogate: Any, dimensions: int) -> Method:
        if kernel is not None and surrogate is not None:
            raise ValueError("a surrogate has its own kernel; give only one of the two")
        if kernel is not None:
            trial = KernelProcess(kernel, dimensions, CPU)
            trial.variance(as_tensor(np.zeros((2, dimensions))))
        if "context" in getattr(surrogate, "supports", ()) and hasattr(surrogate, "model"):
            surrogate = surrogate.model
        if surrogate is None:
            return cls(kernel)
        import gpytorch

        is_built = isinstance(surrogate, gpytorch.Module)
        if is_built or not callable(surrogate):
            raise ValueError(
                "surrogate must be a class or a function that is called with the data, such as "
                f"SingleTaskGP, and not a {type(surrogate).__name__} that was built already"
            )
        return cls(kernel, surrogate)


class Surrogate:
    """A Gaussian process on warped, standardised outcomes, of which more is better.

    It is built from N results, with their `points` [N, d], `values` and standard `errors` (NaN
    where unknown). Replicates are pooled into one site, unless their errors are known.
    """

    def __init__(
        self,
        points: Tensor,
        values: np.ndarray,
        errors: np.ndarray,
        method: Method,
        prior: MaternProcess,
        refit: bool,
    ) -> None:
        self.warp, self._method, self._refit = Warp(values), method, refit
        self.isolation = suspects(self.warp, points.numpy(), errors)
        is_suspect, self._is_vouched = self.isolation >= UNLIKELY, errors == 0
        # A result that is too good to be true is muted, if the others make sense without it.
        self._fit(points, np.where(is_suspect & self.warp.is_ahead, np.inf, errors), prior)
        self.overruled = is_suspect if self._explains(is_suspect) else self.isolation == ABSURD
        """Which results [N] are taken for slips."""
        if (is_suspect & self.warp.is_ahead & ~self.overruled).any():
            self._fit(points, np.where(self.overruled & self.warp.is_ahead, np.inf, errors), prior)

    @property
    def has_grads(self) -> bool:
        """Whether its process is known to be differentiable in the points."""
        return self._method.trend is None and isinstance(self.process, Conditioned)

    def believing(self, points: Tensor) -> Process:
        """The process once `points` have been measured at their means (the kriging believer)."""
        encoded = self.process.encode(points)
        means = self.process.mean(encoded)
        noise = torch.full_like(means, _PENDING_NOISE * self.prior.signal_variance)
        return Conditioned(self.process, encoded, means, noise)

    def means_at_results(self, points: Tensor) -> Tensor:
        """The process's mean at `points`, among which are all that it was built from, in order."""
        if not isinstance(self.process, Large):
            return self.process.predict(points)[0]
        if len(points) == len(self._groups):
            return self.process.means_at_sites()[self._groups]
        return self.process.predict_roughly(points)[0]

    def mean_function(self) -> Callable[[Tensor], Tensor]:
        """The default process's mean less its constant, without the cost of a variance."""
        weights = cast(Conditioned, self.process).site_weights()
        return partial(_kernel_sum, self.prior, self.prior.encode(self._sites), weights)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        """Numbers in the outcomes' unit, on the process's scale."""
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        warped = np.where(np.isinf(values), values, self.warp.forward(finite, self.overruled))
        return (warped - self.centre) / self.scale

    def in_unit(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `standardised`."""
        values = self.centre + self.scale * values
        return values if self.warp.is_identity else self.warp.inverse(values, self.overruled)

    def predict(self, points: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the function, in the outcomes' unit."""
        return self._moments(*self.process.predict(points))

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each result [N] as the other sites predict it, with the standard deviation of that."""
        residuals, variances = self.process.leave_one_out()
        mean, std = self._moments(self._values - residuals, variances)
        return mean[self._groups], std[self._groups]

    def outliers(self) -> np.ndarray:
        """Which results [N] stand far apart from the others, or from what those predict."""
        residuals, variances = (part.numpy() for part in self.process.leave_one_out())
        # The fit has widened the deviations to take in the outlier, which the median undoes.
        z_scores = abs(residuals) / np.sqrt(variances)
        least = max(_UNEXPECTED * np.median(z_scores) / 0.6745, 3.0)
        is_unexpected = (z_scores > least) & (abs(residuals) > 1) & (np.bincount(self._groups) == 1)
        return (self.isolation > 0) | (is_unexpected[self._groups] & ~self._is_vouched)

    def _fit(self, points: Tensor, errors: np.ndarray, prior: MaternProcess) -> None:
        apart, ones = np.where(np.isnan(errors), -1, np.arange(len(errors))), np.ones(len(errors))
        keys = np.column_stack([points.numpy(), apart])
        as_bytes = keys.view(f"V{keys.shape[1] * keys.itemsize}").ravel()  # quicker than axis=0
        _, first, self._groups = np.unique(as_bytes, return_index=True, return_inverse=True)
        if len(first) >= LEAST_SITES:  # in the order told, so that a new site extends the factor
            first, self._groups = np.unique(first[self._groups], return_inverse=True)
        self._sites = points[first]
        outcomes = Outcomes(ones, self.warp.warped, 0 * ones).pooled(self._groups)
        (self.centre, self.scale), scaled = outcomes.unit(), outcomes.standardised()
        self._values, self.prior = as_tensor(scaled.means), prior
        self.noise_variance = prior.noise_variance
        self.process: Conditioned | Draws
        if (surrogate := self._method.surrogate) is not None:
            self.process = fit_surrogate(surrogate, self._sites, self._values)
        else:
            errors = np.nan_to_num(errors[first] / self.scale).clip(max=_MOST_ERROR)
            self.process = self._conditioned(self._method, scaled, as_tensor(errors**2))

    def _conditioned(self, method: Method, scaled: Outcomes, variances: Tensor) -> Conditioned:
        sites, features = self._sites, self._sites[:, :0]
        if method.trend is not None:
            features = method.trend(sites)
            features = features - (centre := features.mean(0))
            scaled = scaled._replace(means=scaled.means - features[:, 0].numpy())
        known = variances, features[:, 1:]
        prior: Process = self.prior
        if method.kernel is not None:
            start = FittedKernel(method.kernel, torch.ones_like(sites[0]))
            prior = start.fitted(sites, scaled, known=known)
        elif self._refit:
            prior = self.prior = self.prior.fitted(sites, scaled, known=known)
        self.noise_variance = prior.noise_variance
        if method.trend is not None:
            prior = Trended(prior, method.trend, centre)
        noise = as_tensor(self.noise_variance / scaled.counts) + variances
        given = prior, prior.encode(sites), self._values, noise
        if method.cache is not None and len(sites) >= LEAST_SITES:
            return Large(*given, method.cache)
        return Conditioned(*given)

    def _explains(self, left_out: np.ndarray) -> bool:
        if not left_out.any() or left_out.all():
            return False
        others = np.unique(self._groups[~left_out])
        unexplained = self.process.leave_one_out()[0].numpy()[others] ** 2
        return bool(
            unexplained.mean() < (1 - _LEAST_EXPLAINED) * self._values.numpy()[others].var()
        )

    def _moments(self, mean: Tensor, variance: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Under a warp, the median and half the width of the interval of one deviation."""
        centre, std = mean.numpy(), variance.sqrt().numpy()
        if self.warp.is_identity:
            return self.in_unit(centre), self.scale * std
        return self.in_unit(centre), (self.in_unit(centre + std) - self.in_unit(centre - std)) / 2
