"""A user's Pyro model, held to its contract."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import NUTS
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.posteriors.pyro.density import Density, Execution
from bayesband.posteriors.pyro.isolation import DrawingFrom, SamplingFrom, isolated
from bayesband.posteriors.pyro.variational import Guide, fit_guide
from bayesband.validation.arrays import as_finite

_CONTRACT = (
    "A model is model(arms, values), for tensors [N] of the observations so far. It observes the "
    "values with obs=, and returns the means of all {} arms, or has them in a site named 'means'."
)
_MEAN_SITES = ("means", "mean")
_DRAWS_FOR_NOISE = 16
# Each costs a call of the model. The last terms are those of the observations and of their means.
_TERMS_CHECKED = 12
# torch's default dtype, then that of the values and latents. torch will not multiply matrices of
# two dtypes, so the tensors that a model holds decide which pair works.
_PRECISIONS = (
    (torch.float32, torch.float64),
    (torch.float32, torch.float32),
    (torch.float64, torch.float64),
)


class ArmModel:
    """Observations are NumPy arrays [N]. Whatever goes wrong in the model is a ValueError."""

    def __init__(self, function: Callable[..., Any], num_arms: int) -> None:
        self._function, self._num_arms = function, num_arms
        failures = []
        for self._default_dtype, self._dtype in _PRECISIONS:
            try:
                with self._running("does not fit PyroPosterior", explain=True):
                    self.guide_shape = Guide.packed_shape(self._inspect())
                return
            except ValueError as failure:
                failures.append(failure)
        # A clash of dtypes is a RuntimeError, and may hide a fault that another pair reached.
        raise min(failures, key=lambda failure: isinstance(failure.__cause__, RuntimeError))

    def prior_draws(self, n: int, generator: torch.Generator) -> np.ndarray:
        """The arms' means, [n, L]."""
        with self._running("cannot be drawn from"):
            try:
                density = self._density(np.zeros(0), np.zeros(0))
                return as_finite(density.from_prior(n, generator)[1], "the means")
            except Exception:
                # pyro.plate refuses the size 0, and a draw from the prior ignores what is observed.
                density = self._density(*self._stand_ins())
                return as_finite(density.from_prior(n, generator)[1], "the means")

    def check(self, arms: np.ndarray, values: np.ndarray, start: np.ndarray) -> None:
        """Raise if Pyro's validation refuses these observations. `start` is a packed guide."""
        with self._running("refuses these observations"):
            density, guide = self._density(arms, values), Guide.unpack(start)
            is_known = guide is not None and len(start) == density.size
            point = torch.tensor(start[:, 0] if is_known else np.zeros(density.size), device=CPU)
            with pyro.validation_enabled(True):
                log_prob = density.log_density(point)
            if log_prob.isnan() or (is_known and log_prob.isinf()):
                raise ValueError(f"their log density is {float(log_prob)}")

    def fit(
        self,
        arms: np.ndarray,
        values: np.ndarray,
        start: np.ndarray,
        method: str,
        n: int,
        generator: torch.Generator,
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Draws of the means [n, L], the stated noise, and the packed guide for the next fit."""
        with self._running("could not be fitted"):
            density = self._density(arms, values)
            guide = fit_guide(density, Guide.unpack(start), generator)
            if method == "nuts":
                points = nuts_points(density, guide, n, generator)
            else:
                points = guide.draws(n, generator)
            draws = as_finite(density.readings(points), "the means")
            noise = _stated_noise(density, points[:_DRAWS_FOR_NOISE], arms)
        # With a latent for each observation the size changes, and every fit starts afresh.
        return draws, noise, guide.pack() if density.size == len(start) else np.zeros_like(start)

    @contextmanager
    def _running(self, problem: str, explain: bool = False) -> Iterator[None]:
        try:
            with isolated(self._default_dtype):
                yield
        except Exception as error:
            cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            contract = f"\n{_CONTRACT.format(self._num_arms)}" if explain else ""
            raise ValueError(f"the model {problem}: {cause}{contract}") from error

    def _stand_ins(self) -> tuple[np.ndarray, np.ndarray]:
        """Not L of them, so that one number for each cannot pass for one for each arm."""
        count = 3 if self._num_arms == 2 else 2
        return np.zeros(count), np.ones(count)

    def _bound(self, arms: np.ndarray, values: np.ndarray) -> Callable[[], Any]:
        return partial(
            self._function,
            torch.tensor(arms, dtype=torch.int64, device=CPU),
            torch.tensor(values, dtype=self._dtype, device=CPU),
        )

    def _density(self, arms: np.ndarray, values: np.ndarray) -> Density:
        return Density(self._bound(arms, values), self._read, self._dtype)

    def _read(self, returned: Any, sites: dict[str, Tensor]) -> Tensor:
        means = returned if self._site is None else sites[self._site]
        if means.shape != (self._num_arms,):
            raise ValueError(f"its means have the shape {list(means.shape)}")
        return means

    def _inspect(self) -> int:
        """Find where the means are, try all that a fit will do, and count the latent numbers."""
        with DrawingFrom(torch.Generator().manual_seed(0)), Execution(self._dtype) as run:
            returned = self._bound(*self._stand_ins())()
        places = {None: returned} | {name: run.sites.get(name) for name in _MEAN_SITES}
        shapes = {at: list(value.shape) for at, value in places.items() if torch.is_tensor(value)}
        found = [at for at, shape in shapes.items() if shape == [self._num_arms]]
        if not found:
            seen = [f"{at or 'its result'} has the shape {shape}" for at, shape in shapes.items()]
            raise ValueError(" and ".join(seen) or "it gives no tensor of means")
        self._site = found[0]
        density = self._density(*self._stand_ins())
        point = torch.zeros(density.size, dtype=torch.float64, device=CPU)
        (first, means), (second, again) = density.execute(point), density.execute(point)
        if not first.observed:
            raise ValueError("it observes nothing")
        for pair in (means, again), (first.log_density, second.log_density):
            if not torch.allclose(*pair, equal_nan=True):
                raise ValueError("it is random outside pyro.sample")
        _check_gradients(density)
        return density.size


def _check_gradients(density: Density) -> None:
    """Raise if a term moves with latents in which its gradient is 0, which no fit can follow."""
    generator = torch.Generator().manual_seed(0)
    point, step = torch.rand(2, density.size, generator=generator, dtype=torch.float64, device=CPU)
    run, _ = density.execute(point.requires_grad_())
    for place, term in list(enumerate(run.terms))[-_TERMS_CHECKED:]:
        (grad,) = torch.autograd.grad(term.sum() + 0 * point.sum(), point, retain_graph=True)
        # A smooth term moves at every step. One that branches on a latent may jump at one of them.
        steps = (size * step * (grad == 0) for size in (0.01, -0.01))
        others = (density.execute(point.detach() + it)[0].terms for it in steps)
        if all(
            len(terms) == len(run.terms)
            and not torch.allclose(terms[place].sum(), term.sum(), 1e-6, 1e-6, equal_nan=True)
            for terms in others
        ):
            raise ValueError(
                "a latent value loses its gradient, as through torch.tensor([...]), item(), "
                "detach() or NumPy; use torch's operations, such as torch.stack"
            )


def _stated_noise(density: Density, points: np.ndarray, arms: np.ndarray) -> np.ndarray | None:
    """Each observation's variance [N], if the model draws it directly around its arm's mean."""
    variances = []
    for point in points:
        run, means = density.execute(torch.from_numpy(point))
        try:
            (site,) = run.observed
            centres, variance = (part.expand(len(arms)) for part in (site.mean, site.variance))
        except (ValueError, RuntimeError):  # several sites, other shapes, or no moments
            return None
        if not torch.allclose(centres.double(), means[arms].double(), rtol=1e-4, atol=0.0):
            return None
        variances.append(variance.detach().double().numpy())
    noise = np.mean(variances, axis=0)
    return noise if np.isfinite(noise).all() else None


# The guide gives the start and the mass matrix, which leaves only the step size to adapt.
_WARM_UP_FRACTION = 0.15
_LEAST_WARM_UP = 30
_MOST_TREE_DEPTH = 8


def nuts_points(density: Density, guide: Guide, n: int, generator: torch.Generator) -> np.ndarray:
    """[n, D], from one chain."""
    centre, factor = torch.from_numpy(guide.centre), torch.from_numpy(guide.factor)

    def potential(state: dict[str, Tensor]) -> Tensor:
        offset = factor[:, 0] * state["z"] if guide.is_diagonal else factor @ state["z"]
        return -density.log_density(centre + offset)

    warm_up = max(int(_WARM_UP_FRACTION * n), _LEAST_WARM_UP)
    kernel = NUTS(potential_fn=potential, adapt_mass_matrix=False, max_tree_depth=_MOST_TREE_DEPTH)
    kernel.initial_params = state = {"z": torch.zeros_like(centre)}
    chain = []
    with SamplingFrom(generator):
        kernel.setup(warm_up)
        for _ in range(warm_up + n):
            state = kernel.sample(state)
            chain.append(state["z"].detach())
    return guide.place(torch.stack(chain[warm_up:]).numpy())
