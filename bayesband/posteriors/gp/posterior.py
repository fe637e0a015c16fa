"""A Gaussian process over a finite pool of candidates: how one is built, grown and saved."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, device_of, owned
from bayesband.backend.state import Change
from bayesband.parts.observations import FORGOTTEN
from bayesband.posteriors.gp.conditioning import PoolPosterior
from bayesband.posteriors.gp.conversion import process_of_botorch
from bayesband.posteriors.gp.data import Dataset
from bayesband.posteriors.gp.factors import Factors, rows_to_hold
from bayesband.posteriors.gp.kernel_fit import FittedKernel
from bayesband.posteriors.gp.matern import Inputs, MaternProcess
from bayesband.posteriors.gp.pool import PoolPrior
from bayesband.posteriors.gp.priors import KernelProcess, TabulatedProcess
from bayesband.posteriors.gp.process import Process
from bayesband.posteriors.gp.summarising import Past
from bayesband.posteriors.inputs import as_update
from bayesband.validation.alignment import Axis, by_rows, with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_scalar, as_scale
from bayesband.validation.encoding import learn_encoding, new_rows

_PROBES = 16
# As a fraction of `noise_std`. An error of 0 would be an infinite weight.
_LEAST_ERROR = 1e-6


def _as_pool(candidates: ArrayLike) -> Tensor:
    points = as_finite(candidates, "candidates")
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(f"candidates must be [L, d], but has shape {points.shape}")
    return owned(points.reshape(len(points), -1), device_of(candidates))


class GaussianProcess(PoolPosterior):
    """Gaussian process regression over a finite pool of candidates, which are the arms.

    An observation costs O(L n) for n distinct points so far. Beyond 4,096 of those, it sums them up
    at inducing points. What is left as `None` is learned, by its most probable value, each time
    that the data have grown by a fifth.

    Args:
        candidates: The arms' inputs, [L, d] or [L]. A DataFrame's labels are remembered, and its
            text and categories become indicators.
        kernel: A GPyTorch kernel, which is copied and stays as given unless `fit`. With a
            `noise_std` too, the prior mean is 0; without, a constant mean and a factor on the
            kernel are learned. By default a constant mean and a Matérn 5/2 kernel with a
            lengthscale for each input (ARD) are learned, in any unit.
        noise_std: The standard deviation of one observation's noise.
        fit: Whether to learn the given kernel's parameters too, under its own priors, with a
            constant mean. Those without `requires_grad` stay as they are.

    Examples:
        >>> x = np.linspace(0, 1, 21)
        >>> posterior = bb.GaussianProcess(x)
        >>> posterior.update(range(0, 21, 4), np.sin(np.pi * x[::4]))
        >>> int(posterior.mean.argmax())  # an arm that was never observed
        10
    """

    _by_arm = ("_counts",)

    def __init__(
        self,
        candidates: ArrayLike,
        kernel: Any = None,
        noise_std: float | None = None,
        *,
        fit: bool = False,
    ) -> None:
        self._arm_names = Axis.of_rows(candidates)
        if isinstance(candidates, Mapping):
            candidates = by_rows(candidates, self._arm_names, "candidates")
        if getattr(candidates, "ndim", 2) == 2:
            self._feature_names, candidates = learn_encoding(candidates, "candidates")
        elif hasattr(candidates, "iloc") and candidates.dtype.kind not in "biuf":
            self._feature_names, candidates = learn_encoding(candidates.to_frame(), "candidates")
        points = _as_pool(candidates)
        if kernel is None:
            kernel = MaternProcess(Inputs.spanning(points))
        elif fit:
            kernel = FittedKernel(kernel, Inputs.spanning(points).spans)
        elif not isinstance(kernel, Process):
            kernel = KernelProcess(kernel, points.shape[1], points.device)
        learns = noise_std is None or kernel.fits_kernel
        super().__init__(points, kernel, noise_std, learns)
        if kernel.fits_kernel:  # a kernel cannot be learned from totals
            self.supports = self.supports - {"sums"}

    @classmethod
    def from_covariance(
        cls, mean: ArrayLike, covariance: ArrayLike, noise_std: float | None = None
    ) -> Self:
        """A multivariate normal prior over the arms, with no kernel. It takes no new arms.

        Args:
            mean: [L], or one number for all arms.
            covariance: [L, L], symmetric and positive semi-definite. It may be singular.
            noise_std: The standard deviation of one observation's noise. By default it is learned.
        """
        names, (mean, covariance) = with_shared_axis(mean=mean, covariance=covariance)
        covariance = by_rows(covariance, names, "covariance")
        process = TabulatedProcess(mean, covariance, device_of(covariance, mean))
        posterior = cls(torch.arange(process.size, device=process.device), process, noise_std)
        posterior._arm_names = names
        return posterior

    @classmethod
    def from_botorch(
        cls,
        model: Any,
        candidates: ArrayLike,
        noise_std: float | None = None,
        *,
        output: int | None = None,
    ) -> Self:
        """A BoTorch model's posterior as the prior, with its data, mean and transforms.

        Its hyperparameters stay fixed, and inputs and outcomes are in the user's units.

        Args:
            model: An exact GP such as a `SingleTaskGP` or `MultiTaskGP`, a
                `SingleTaskVariationalGP`, or a list of such models, with no batch shape. It is
                copied. The only outcome transform allowed is `Standardize`.
            candidates: The arms' inputs, [L, d] or [L]. For a multi-task model they may include
                the task, and the arms of different tasks then learn from each other.
            noise_std: The standard deviation of later observations' noise. By default the model's.
            output: Which output to take, counted from 0, if the model has several.
        """
        process, noise = process_of_botorch(model, _as_pool(candidates)[:_PROBES], output)
        if noise is None and noise_std is None:
            kind = type(model.likelihood).__name__ if hasattr(model, "likelihood") else "likelihood"
            raise ValueError(f"the model's {kind} has no normal noise; give noise_std")
        return cls(candidates, process, noise if noise_std is None else noise_std)

    @property
    def kernel(self) -> Any:
        """A copy of the GPyTorch kernel, as given or as learned so far; `None` for other priors."""
        self._require_one_run()
        return self._prior.as_gpytorch()

    @property
    def num_inducing(self) -> int:
        """The number of inducing points that sum up its observations; 0 while it is exact."""
        self._require_one_run()
        return 0 if self._past is None else len(self._past.summaries()[0].sites)

    def update(
        self,
        arms: ArrayLike,
        values: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        counts: ArrayLike | None = None,
        std: ArrayLike | None = None,
    ) -> None:
        """Condition on observations. If this raises, nothing has changed.

        Args:
            arms: [..., K], or a log [N, ..., K]. An arm may repeat, and -1 is skipped.
            values: Their outcomes, in the same shape.
            mask: False where an entry is to be skipped, in the same shape.
            context: Refused, since a process takes none.
            counts: Each value is the mean of this many outcomes; one number, or in the same
                shape. With 0 it is skipped.
            std: In place of `counts`, each value's known standard error; one number, or in the same
                shape. It then has the weight (`noise_std` / std)^2. If `noise_std` was not given,
                these must be the first observations, and their median becomes `noise_std`.
        """
        if std is None or context is not None:
            return super().update(arms, values, mask, context=context, counts=counts)
        if counts is not None:
            raise ValueError("give std or counts, not both: std is the error of the whole value")
        indices, outcomes, given = as_update(self, arms, values, mask, std, "std")
        errors = as_finite(np.where(indices >= 0, np.asarray(given), 0.0), "std", 0)
        with self.plans.lock, Change(self):
            if self._given_noise is None and (indices >= 0).any():
                self._adopt_noise(errors[errors > 0], outcomes[indices >= 0])
            noise_std = math.sqrt(self._given_noise or 1.0)
            weights = np.square(noise_std / np.maximum(errors, _LEAST_ERROR * noise_std))
            return self._update(indices, outcomes, None, weights)

    def refit(self) -> None:
        """Learn now, from all the data, what it otherwise learns as they grow by a fifth.

        After `freeze`, this is the only thing that changes the hyperparameters.
        """
        if not (self._prior.fits_kernel or self._given_noise is None or self._unit is not None):
            raise ValueError(
                "this process has nothing to fit: its kernel and noise were given; build it with "
                "fit=True to learn a kernel's parameters"
            )
        with self.plans.lock, Change(self):
            data = self._all_data
            self._recompute(data, due=np.asarray((data.counts > FORGOTTEN**2).any(1)))

    def add_arms(self, candidates: ArrayLike) -> None:
        """Add arms after the present ones, in O(L n^2). What has been learned applies to them.

        Args:
            candidates: The new arms' inputs, [N, d].
        """
        if self._prior.points_are_arms:
            raise ValueError("a process from a covariance matrix has no prior for new arms")
        names, candidates = new_rows(candidates, self._feature_names, "candidates")
        new, dimensions = _as_pool(candidates), self._candidates.shape[1]
        if new.shape[1] != dimensions:
            shape = as_finite(candidates, "candidates").shape
            raise ValueError(f"candidates must be [N, {dimensions}], but has shape {shape}")
        with self.plans.lock, Change(self):
            size, (present, removed) = self.num_arms, self._candidates.tensor_split([self.num_arms])
            self._append(len(new), names, _counts=0.0)
            points = torch.cat([present, new.to(self.device), removed])
            priors = (prior.process for prior in self._priors)
            priors = (prior.spanning(points) if self._learns else prior for prior in priors)
            arms = self._all_data.arms
            self._set_pool(points, priors, arms + len(new) * (arms >= size))

    def numbers_per_run(self, rounds: int) -> int:
        rows = rows_to_hold(min(self._all_data.size + rounds, self.num_arms))
        own_prior = min(self.num_arms**2, 1 << 25) if self._learns_kernel else 0
        return (self.num_arms + rows) * (rows + 3) + own_prior

    @property
    def work_per_run(self) -> int:
        # Kernels are fitted and evaluated one run at a time, so a batch gains them little.
        return 4 * self.num_arms + (1 << 17) * self._learns_kernel

    @property
    def _prior(self) -> Process:
        """The first run's. The others differ only in what they have fitted."""
        return self._priors[0].process

    @property
    def _learns_kernel(self) -> bool:
        return self._learns and self._prior.fits_kernel

    def _adopt_noise(self, errors: np.ndarray, values: np.ndarray) -> None:
        """Stop learning the noise, since the first `values` come with their `errors`."""
        if self._all_data.size:
            raise ValueError(
                "std cannot join observations whose noise is being learned; give noise_std for "
                "those, or std from the first update on"
            )
        least = _LEAST_ERROR * (float(np.abs(as_finite(values, "values")).max()) or 1.0)
        self._given_noise = as_scale(np.median(errors) if len(errors) else least, "std") ** 2
        self._learns &= self._prior.fits_kernel or self._unit is not None
        self.back_up(self._noise_variance)
        self._noise_variance.fill_(self._given_noise)

    def _set_priors(self, processes: Iterable[Process]) -> None:
        self._priors = [PoolPrior(process, self._candidates) for process in processes]

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        data = self._all_data
        observed = data.arms[data.amounts != 0]
        order = [*order, *np.setdiff1d(observed, order).tolist()]
        places = np.zeros(len(self._candidates), np.int64)
        places[order] = np.arange(len(order))
        rows = slice(len(order)) if self._prior.points_are_arms else order
        priors = (prior.process.reordered(order) for prior in self._priors)
        self._set_pool(self._candidates[rows], priors, places[data.arms])

    def _set_pool(self, points: Tensor, priors: Iterable[Process], arms: np.ndarray) -> None:
        """Move to new `points`, among which the data are at `arms`."""
        self._candidates, shape = points, (self.runs, len(points))
        self._mean, self._variance = allocate(shape, self.device), allocate(shape, self.device)
        self._set_priors(priors)
        self._recompute(self._all_data._replace(arms=arms))

    def _saved_arguments(self) -> dict[str, Any]:
        return {**super()._saved_arguments(), "kernel": self._prior, "fit": None}

    def _saved_state(self) -> dict[str, Any]:
        past = {} if self._past is None else {"past": self._past.saved()}
        return super()._saved_state() | {
            **past,
            **self._factors.saved(self._data.size),
            "data": self._data.saved(),
            "fits": [prior.process.fit for prior in self._priors if prior.process.fits_kernel],
            "reads": [prior.reads for prior in self._priors],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        if 0 < (size := state["counts"].shape[-1]) < self.num_arms:  # the others were removed
            vars(self).update(num_arms=size, _counts=allocate((self.runs, size), self.device))
        if "unit" not in state:  # format 1 learns only the noise, under a mean of 0
            vars(self).pop("_unit", None)
        elif self._unit is None:  # its noise came with the first observations
            self._unit = allocate((self.runs, 2), self.device)
        super()._restore(state)
        as_scalar(self._pending, "pending", 0.5, 1)
        self._data = Dataset.checked(state["data"], self.runs, len(self._candidates))
        self._factors = Factors.restored(state, self._data.size, self._mean)
        if self._prior.fits_kernel:
            self._set_priors(self._prior.with_fit(*fit) for fit in state["fits"])
        if len(self._priors) not in (1, self.runs):
            raise ValueError("the process's kernels do not fit its runs")
        for prior, reads in zip(self._priors, state["reads"], strict=True):
            prior.reads = as_count(reads, "reads", least=0)
        if "past" in state:
            self._past = Past.restored(
                state["past"], self._priors, self._unit, self._candidates, self.runs
            )
        self._process = None
