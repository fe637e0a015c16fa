"""One call of a Pyro model, with its parameters and latents taken from a vector, its point.

A point holds the unconstrained `pyro.param`s, then the unconstrained continuous latents, and then,
unless they are to be summed out, the discrete latents.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import Delta, MaskedDistribution, TorchDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_site_shape
from torch import Tensor
from torch.distributions import (
    Categorical,
    Independent,
    Transform,
    biject_to,
    constraints,
    transform_to,
)

from bayesband.posteriors.pyro.elimination import (
    MOST_VARIABLES,
    Term,
    Variable,
    eliminate,
    plates_of,
    sampled,
)
from bayesband.posteriors.pyro.isolation import Swapping

LATENT, OBSERVED, COMPUTED, SKIPPED = range(4)
"""A site's roles. Those of `pyro.deterministic` and of reparameterisers are computed."""


class Sites(NamedTuple):
    """What a model's sites have been found to be."""

    dtype: torch.dtype
    params: Mapping[str, tuple[Tensor, Transform]] = {}
    """The unconstrained start of each `pyro.param`, and what constrains it."""
    latents: frozenset[str] = frozenset()
    """The continuous ones."""
    discrete: Mapping[str, Tensor] = {}
    """An example of each discrete latent that a point may hold."""
    summed: frozenset[str] = frozenset()
    """The discrete latents that it never holds, since each row has its own."""
    idle: frozenset[str] = frozenset()
    """Latents on which nothing depends, and which are left out."""
    by_row: frozenset[str] = frozenset()
    """The observed sites that have a term for each row of the data."""
    depth: int = 0
    """How many dimensions the plates take."""

    @property
    def num_params(self) -> int:
        return sum(start.numel() for start, _ in self.params.values())

    @property
    def num_discrete(self) -> int:
        return sum(example.numel() for example in self.discrete.values())

    @classmethod
    def found(cls, function: Callable[[], Any], dtype: torch.dtype) -> tuple[Sites, Execution]:
        """With the call that showed them, which drew from the prior."""
        with pyro.get_param_store().scope() as store:
            run = Execution(cls(dtype)).of(function)
        params = {
            name: (start.detach().clone(), transform_to(store["constraints"][name]))
            for name, start in store["params"].items()
        }
        latents = run.values(LATENT)
        discrete = {n: it for n, it in latents.items() if run.sites[n]["fn"].support.is_discrete}
        frames = (frame for site in run.sites.values() for frame in site["cond_indep_stack"])
        depth = max((-frame.dim for frame in frames if frame.vectorized), default=0)
        return cls(dtype, params, frozenset(latents.keys() - discrete), discrete, depth=depth), run


def bare(distribution: Any) -> Any:
    """Without `mask` and `to_event`."""
    while isinstance(distribution, MaskedDistribution | Independent):
        distribution = distribution.base_dist
    return distribution


def log_probs(distribution: Any, value: Tensor) -> Tensor:
    """Before `to_event` has summed them. With validation off, torch would not heed a bound."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    terms = distribution.log_prob(value)
    if any(map(torch.is_tensor, bounds_of(distribution))):
        return terms.where(distribution.support.check(value), -math.inf)
    return terms


def bounds_of(distribution: Any) -> list[Any]:
    support = getattr(bare(distribution), "support", None)
    return [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]


class _Weighted(TorchDistribution):
    """Each row counts `weights` [N] times. `poutine.scale` cannot reach within `to_event`."""

    support = constraints.real  # its base heeds any bounds

    def __init__(self, base: Any, weights: Tensor) -> None:
        self.base, self._weights = base, weights
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        terms = log_probs(self.base, value).where(self._weights > 0, 0.0) * self._weights
        summed = len(self.event_shape) - len(bare(self.base).event_shape)
        return terms.flatten(-summed).sum(-1) if summed else terms


class Execution(Messenger):
    """Handles a call. With no `point`, latents are those `given`, or are drawn from their priors.

    Sites in `fixed` take those values and count for nothing. With `reads_only`, the same goes for
    all that a point does not hold, at any value. `weights` [N] multiply the rows' terms.
    """

    def __init__(
        self,
        known: Sites,
        point: Tensor | None = None,
        *,
        given: Mapping[str, Tensor] = {},
        fixed: Mapping[str, Tensor] = {},
        weights: Tensor | None = None,
        reads_only: bool = False,
    ) -> None:
        self._known, self._point, self._given, self._fixed = known, point, given, fixed
        self._weights, self._reads_only = weights, reads_only
        self._held: dict[str, Tensor] = {}
        self._variables: list[Variable] = []
        self._swaps = Swapping()

    def holding(self, discrete: Tensor) -> Execution:
        """With the discrete latents at these values, if there are any."""
        examples = self._known.discrete if len(discrete) else {}
        parts = discrete.split([it.numel() for it in examples.values()]) if examples else ()
        for (name, example), part in zip(examples.items(), parts, strict=True):
            self._held[name] = part.reshape(example.shape).to(example.dtype)
        return self

    def of(self, function: Callable[[], Any]) -> Execution:
        self.sites: dict[str, Any] = {}
        self.roles: dict[str, int] = {}
        self.unconstrained: list[Tensor] = []
        self.jacobians: list[Tensor] = []
        self.params, self._used = self._constrained_params(), self._known.num_params
        with self, self._swaps if self.params else nullcontext():
            self.returned = function()
        return self

    def values(self, *roles: int) -> dict[str, Tensor]:
        return {name: it["value"] for name, it in self.sites.items() if self.roles[name] in roles}

    def terms(self, *roles: int) -> dict[str, Tensor]:
        """The log probability of each site that has one of the `roles`, but for Jacobians."""
        return {name: self.term(name) for name in self.values(*roles)}

    def term(self, name: str) -> Tensor:
        site = self.sites[name]
        distribution, value = site["fn"], site["value"]
        is_bounded = self.roles[name] == OBSERVED and not distribution.event_shape
        terms = log_probs(distribution, value) if is_bounded else distribution.log_prob(value)
        return scale_and_mask(terms, site["scale"], site["mask"])

    def log_density(self, function: Callable[[], Any]) -> Tensor:
        """At the point, with the discrete latents that it does not hold summed out."""
        return total([*self._summed_out(function)[0], *self.jacobians])

    def draw_discrete(self, function: Callable[[], Any], uniforms: Tensor) -> Tensor:
        """From their posterior given the point, by as many `uniforms` as they have numbers."""
        conditionals, examples = self._summed_out(function)[1], self._known.discrete
        parts = zip(examples, uniforms.split([it.numel() for it in examples.values()]), strict=True)
        shapes = {
            name: it.shape[: it.dim() - len(self.sites[name]["fn"].event_shape)]
            for name, it in examples.items()
        }
        own = {name: it[: shapes[name].numel()].reshape(shapes[name]) for name, it in parts}
        return self.discrete_values({**examples} | sampled(conditionals, own))

    def discrete_values(self, values: Mapping[str, Tensor]) -> Tensor:
        """As a point holds them."""
        parts = (values[name].reshape(-1).double() for name in self._known.discrete)
        return torch.cat([torch.zeros(0, dtype=torch.float64), *parts])

    def _summed_out(self, function: Callable[[], Any]) -> tuple[list[Tensor], list[Any]]:
        terms = self.of(function).terms(LATENT, OBSERVED, COMPUTED)
        if not self._variables:
            return list(terms.values()), []
        for name, term in terms.items():
            check_site_shape(self.sites[name] | {"log_prob": term}, self._known.depth)
        placed = [Term(name, plates_of(self.sites[name]), it) for name, it in terms.items()]
        return eliminate(placed, self._variables)

    def check_shapes(self) -> None:
        """As Pyro does. A model that has nothing to sum out may leave a site outside all plates."""
        for name, value in self.values(LATENT, OBSERVED).items():
            site = self.sites[name] | {"log_prob": self.sites[name]["fn"].log_prob(value)}
            if site["cond_indep_stack"] or self._known.discrete or self._known.summed:
                check_site_shape(site, math.inf)  # type: ignore[arg-type]
            elif (terms := log_probs(site["fn"], value)).numel() > value.numel() > 0:
                raise ValueError(
                    f"at site {name!r}, a value of shape {list(value.shape)} is broadcast to the "
                    f"shape {list(terms.shape)}, and so counts several times"
                )

    def _constrained_params(self) -> dict[str, Tensor]:
        params, first = {}, 0
        for name, (start, transform) in self._known.params.items():
            free = start if self._point is None else self._point[first : first + start.numel()]
            params[name] = transform(free.reshape(start.shape).to(start.dtype))
            first += start.numel()
        return params

    def _pyro_param(self, msg: Any) -> None:
        msg["stop"] = True
        if (value := self.params.get(msg["name"])) is not None:
            msg["value"] = value
            # `pyro.module` leaves a module with its own tensors, whatever it is answered.
            if isinstance(own := msg["args"][-1], torch.nn.Parameter):
                self._swaps.tensors[id(own)] = value

    def _pyro_sample(self, msg: Any) -> None:
        name, prior = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if prior.subsample_size is not None and prior.subsample_size < prior.size:
                raise ValueError(f"the plate {name!r} subsamples; leave out subsample_size")
            return
        if name in self.roles:
            raise ValueError(f"two sites are named {name!r}")
        if shape := msg["args"][0] if msg["args"] else msg["kwargs"].get("sample_shape"):
            prior = prior.expand((*shape, *prior.batch_shape))
        if isinstance(bare(prior), Delta):
            role, msg["value"] = COMPUTED, prior.rsample() if msg["value"] is None else msg["value"]
        elif msg["value"] is not None:
            role = OBSERVED
            if self._weights is not None and name in self._known.by_row:
                msg["fn"] = _Weighted(prior, self._weights)
        elif (value := self._stand_in(name, prior)) is not None:
            role, msg["value"], msg["mask"] = SKIPPED, value, False
        elif prior.support.is_discrete:
            role, msg["value"] = LATENT, self._discrete(msg, prior)
        else:
            role, msg["value"] = LATENT, self._continuous(name, prior)
            # An entry that is masked out is not used, but without its prior it would be improper.
            msg["mask"] = None if torch.is_tensor(msg["mask"]) else msg["mask"]
        self.roles[name] = role

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.roles:
            self.sites[msg["name"]] = msg

    def _stand_in(self, name: str, prior: Any) -> Tensor | None:
        is_held = name in self._known.latents or name in self._held
        if name in self._fixed or not (name in self._known.idle or (self._reads_only > is_held)):
            return self._fixed.get(name)
        shape = prior.batch_shape + prior.event_shape
        if prior.support.is_discrete:
            is_index = isinstance(bare(prior), Categorical)
            return torch.zeros(shape, dtype=torch.int64 if is_index else self._known.dtype)
        transform = biject_to(prior.support)
        return transform(torch.zeros(transform.inverse_shape(shape), dtype=self._known.dtype))

    def _discrete(self, msg: Any, prior: Any) -> Tensor:
        if not prior.has_enumerate_support:
            raise ValueError(
                f"the site {msg['name']!r} is discrete, has no obs=, and has too many values to be "
                "summed out"
            )
        if self._point is None or msg["name"] in self._held:
            return prior.sample() if self._point is None else self._held[msg["name"]]
        if len(self._variables) == MOST_VARIABLES:
            raise ValueError(f"it has over {MOST_VARIABLES} discrete sites; put them in a plate")
        values, dim = prior.enumerate_support(False), -1 - self._known.depth - len(self._variables)
        self._variables.append(
            Variable(msg["name"], plates_of(msg), dim, values.reshape(-1, *prior.event_shape))
        )
        return values.reshape(-1, *[1] * (-1 - dim), *prior.event_shape)

    def _continuous(self, name: str, prior: Any) -> Tensor:
        transform, dtype = biject_to(prior.support), self._known.dtype
        if self._point is None:
            value = (self._given[name] if name in self._given else prior.sample()).to(dtype)
            self.unconstrained.append((free := transform.inv(value)).reshape(-1))
        else:
            batch = prior.batch_shape
            if self._known.discrete or self._known.summed:  # less the dimensions of enumeration
                batch = batch[max(len(batch) - self._known.depth, 0) :]
            shape = transform.inverse_shape(batch + prior.event_shape)
            first, self._used = self._used, self._used + math.prod(shape)
            value = transform(free := self._point[first : self._used].reshape(shape).to(dtype))
        self.jacobians.append(transform.log_abs_det_jacobian(free, value))
        return value


def total(terms: Any) -> Tensor:
    zero = torch.zeros((), dtype=torch.float64)
    return sum((term.sum(dtype=torch.float64) for term in terms), zero)
