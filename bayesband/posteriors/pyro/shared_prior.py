"""The Pyro models behind the ready hierarchical posteriors: a prior for each group of arms.

A prior has two traits, about which the groups lie. The arms' own means are integrated out. Each fit
gives the prior with the mean and the variance of a new arm of the group, which is wider while the
group's own traits are in doubt.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyro
import torch
from pyro.distributions import Normal
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.posteriors.pyro.collapse import tensor_log_evidence
from bayesband.posteriors.pyro.density import Density
from bayesband.posteriors.pyro.guide import Guide
from bayesband.posteriors.pyro.isolation import isolated
from bayesband.posteriors.pyro.mixture import BETA, GAMMA, NORMAL
from bayesband.posteriors.pyro.variational import fit_guide

# How far groups typically lie from each other in each trait; the log of that is uncertain by 1.
_GROUP_SPREADS = 0.5, 0.25
# Beyond these, the rounding of the log-gamma function could pass for a good fit.
_TRAIT_LIMITS = 14.0, 7.0
_DRAWS = 256
# Each group's prior is read by itself, so the dependence between many is not worth its cost.
_MOST_CORRELATED = 100


class Family(NamedTuple):
    number: int
    """As in `mixture.py`."""
    means: tuple[float, float]
    stds: tuple[float, float]
    """Those two are of the traits."""
    parameters: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _beta(log_odds: Tensor, log_precision: Tensor) -> tuple[Tensor, Tensor]:
    # alpha beta / (alpha + beta) is about the precision of the logit. Unlike alpha + beta, it is
    # as likely to be near 1 for rates of 0.1% as for rates of 50%.
    odds, precision = log_odds.exp(), log_precision.exp()
    return precision * (1.0 + odds), precision * (1.0 + 1.0 / odds)


def _gamma(log_mean: Tensor, log_shape: Tensor) -> tuple[Tensor, Tensor]:
    return log_shape.exp(), (log_shape - log_mean).exp()


def _normal(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    return mean, (2 * log_std).exp()


class Search(NamedTuple):
    """What a fit needs besides the data: the arms' `groups` [L], and a packed guide to start at."""

    groups: np.ndarray
    start: np.ndarray
    generator: torch.Generator

    def draws(self, family: Family, moments: np.ndarray, third: float) -> tuple[np.ndarray, ...]:
        """Of the two parameters, each [n, G], and the packed guide. `moments` is [4, L]."""
        seen = np.column_stack([self.groups, *moments])[moments[0] > 0]
        alike, repeats = np.unique(seen, axis=0, return_counts=True)
        with isolated():
            group, *own = torch.tensor(alike.T, device=CPU)
            data = group.long(), tuple(own), group.new_tensor(repeats), group.new_tensor(third)
            model = partial(_model, family, int(self.groups.max()) + 1, *data)
            density = Density.of_model(model, lambda run: run.returned, torch.float64)
            guide = fit_guide(density, Guide.unpack(self.start), self.generator, _MOST_CORRELATED)
            parameters = density.readings(guide.draws(_DRAWS, self.generator))
        return *parameters.swapaxes(0, 1), guide.pack()


def guide_shape(num_groups: int) -> tuple[int, int]:
    return Guide.packed_shape(2 if num_groups == 1 else 4 + 2 * num_groups, _MOST_CORRELATED)


def _model(
    family: Family,
    num_groups: int,
    group: Tensor,
    moments: tuple[Tensor, ...],
    repeats: Tensor,
    third: Tensor,
) -> Tensor:
    """The two parameters, [2, G]."""
    constant = repeats.new_tensor
    traits = pyro.sample("overall", Normal(constant(family.means), constant(family.stds)))[None]
    if num_groups > 1:
        spread = pyro.sample("log_spread", Normal(constant(_GROUP_SPREADS).log(), 1.0)).exp()
        traits = pyro.sample("groups", Normal(traits.expand(num_groups, 2), spread))
    limits = constant(_TRAIT_LIMITS)
    a, b = family.parameters(*traits.clamp(-limits, limits).unbind(1))
    evidence = tensor_log_evidence(family.number, (a[group], b[group], third), moments)
    pyro.factor("outcomes", (repeats * evidence).sum())
    return torch.stack([a, b])


def fit_beta(search: Search, counts: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each group's alpha and beta [G], and the packed guide."""
    family = Family(BETA, (0.0, math.log(1.5)), (2.5, 1.0), _beta)
    a, b, guide = search.draws(family, _moments(counts, sums), 1.0)
    mean, variance = _mixed(a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1.0)))
    strength = mean * (1.0 - mean) / variance - 1.0
    return strength * mean, strength * (1.0 - mean), guide


def fit_gamma(search: Search, counts: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each group's shape and rate [G], and the packed guide."""
    # With exposures in place of counts, the rates are about 1 whatever their unit.
    unit = (sums.sum() + 1.0) / counts.sum()
    family = Family(GAMMA, (0.0, math.log(2.0)), (1.0, 1.0), _gamma)
    a, b, guide = search.draws(family, _moments(counts * unit, sums), 0.0)
    mean, variance = _mixed(a / b, a / b**2)
    return mean**2 / variance, mean / variance / unit, guide


def fit_normal(
    search: Search, counts: np.ndarray, values: np.ndarray, means: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each group's mean and variance [G], and the packed guide. Both are 0 while nothing varies."""
    is_seen = counts > 0
    centre, between = means[is_seen].mean(), means[is_seen].var()
    # As in `NormalGamma`, the spread between arms counts as one observation of the noise.
    noise = (squares.sum() + between * counts.sum() / values.sum()) / (
        (values - 1).clip(0).sum() + 1
    )
    unit = math.sqrt(between + noise / np.median(counts[is_seen]))
    if unit <= 1e-14 * abs(centre):
        return *np.zeros((2, search.groups.max() + 1)), search.start
    family = Family(NORMAL, (0.0, math.log(0.5)), (2.0, 1.0), _normal)
    moments = _moments(counts, counts * (means - centre) / unit)
    a, b, guide = search.draws(family, moments, max(noise / unit**2, 1e-12))
    mean, variance = _mixed(a, b)
    return centre + unit * mean, unit**2 * variance, guide


def _moments(counts: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """As far as they bear on the priors."""
    return np.stack([counts, 0 * counts, sums / counts.clip(1e-300), 0 * counts])


def _mixed(means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return means.mean(0), variances.mean(0) + means.var(0)
