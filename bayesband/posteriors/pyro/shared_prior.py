"""The Pyro model behind `HierarchicalBernoulli`: a Beta prior for each group of arms."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import pyro
import torch
from pyro.distributions import Normal
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.posteriors.pyro.density import Density
from bayesband.posteriors.pyro.isolation import isolated
from bayesband.posteriors.pyro.variational import Guide, fit_guide

# A Beta has two traits here: the logit of its mean, and the log of alpha beta / (alpha + beta),
# which is about the precision of its logit. Unlike alpha + beta, that is as likely to be near 1 for
# rates of 0.1% as for rates of 50%.
_TRAIT_MEANS = 0.0, math.log(1.5)
_TRAIT_STDS = 2.5, 1.0
# How far groups typically lie from each other in each trait; the log of that is uncertain by 1.
_GROUP_SPREADS = 0.5, 0.25
# Beyond these, the rounding of the log-gamma function could pass for a good fit.
_TRAIT_LIMITS = 14.0, 7.0
_DRAWS = 256


def guide_shape(num_groups: int) -> tuple[int, int]:
    return Guide.packed_shape(2 if num_groups == 1 else 4 + 2 * num_groups)


def _model(num_groups: int, group: Tensor, wins: Tensor, losses: Tensor, repeats: Tensor) -> Tensor:
    """Alpha and beta, [2, G]. The arms' own rates are integrated out."""
    constant = wins.new_tensor
    traits = pyro.sample("overall", Normal(constant(_TRAIT_MEANS), constant(_TRAIT_STDS)))[None]
    if num_groups > 1:
        spread = pyro.sample("log_spread", Normal(constant(_GROUP_SPREADS).log(), 1.0)).exp()
        traits = pyro.sample("groups", Normal(traits.expand(num_groups, 2), spread))
    limits = constant(_TRAIT_LIMITS)
    odds, precision = traits.clamp(-limits, limits).exp().unbind(1)
    alpha, beta = precision * (1.0 + odds), precision * (1.0 + 1.0 / odds)
    after = _log_beta(alpha[group] + wins, beta[group] + losses)
    pyro.factor("outcomes", (repeats * (after - _log_beta(alpha, beta)[group])).sum())
    return torch.stack([alpha, beta])


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def fit_shared_prior(
    groups: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
    start: np.ndarray,
    generator: torch.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each arm's alpha and beta [L], and the packed guide. The data are [L], `start` is packed.

    The Beta has the mean and variance of a new arm of the group, so it is wider while the group's
    own prior is in doubt.
    """
    seen = np.column_stack([groups, sums, counts - sums])[counts > 0]
    alike, repeats = np.unique(seen, axis=0, return_counts=True)
    with isolated():
        group, wins, losses = torch.tensor(alike.T, device=CPU)
        data = group.long(), wins, losses, wins.new_tensor(repeats)
        model = partial(_model, int(groups.max()) + 1, *data)
        density = Density(model, lambda shapes, _: shapes, torch.float64)
        guide = fit_guide(density, Guide.unpack(start), generator)
        shapes = density.readings(guide.draws(_DRAWS, generator))
    means = shapes[:, 0] / shapes.sum(1)
    variance = (means * (1.0 - means) / (shapes.sum(1) + 1.0)).mean(0) + means.var(0)
    mean = means.mean(0)
    strength = mean * (1.0 - mean) / variance - 1.0
    return (strength * mean)[groups], (strength * (1.0 - mean))[groups], guide.pack()
