"""A fit that checks itself: a guide, corrected by importance weights or by chains where need be."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from pyro.ops.stats import fit_generalized_pareto

from bayesband.posteriors.pyro import mcmc
from bayesband.posteriors.pyro.density import Density
from bayesband.posteriors.pyro.fit import Diagnostics, Fit, effective_size, resampled
from bayesband.posteriors.pyro.guide import Guide, balanced_normals
from bayesband.posteriors.pyro.variational import fit_guide

# Weights serve if the Pareto k of their tail is below the first, and their effective sample size
# over the draws is above the second. Above the third they are so even that their tail is moot.
_MOST_PARETO_K, _LEAST_ESS, _EVEN_ESS = 0.7, 0.7, 0.95
# Over hundreds of latents small errors add up to useless weights, though each marginal is right.
# There the guide is judged by the squared errors of its scores: their mean, and their largest.
_MANY_LATENTS, _MEAN_MISFIT, _MOST_MISFIT = 40, 0.03, 0.6
_PARTICLES = 64
_NUMBERS_FOR_WEIGHTS, _LEAST_WEIGHTED = 1 << 24, 128
_UNMIXED = 1.5

Proposal = Callable[[Density], tuple[np.ndarray, np.ndarray]]
"""Draws [n, D] and their log densities, for a density."""


def infer(
    density: Density,
    n: int,
    generator: torch.Generator,
    earlier: Fit | None = None,
    *,
    method: str = "svi",
    proposal: Proposal | None = None,
    is_current: bool = False,
) -> Fit:
    """n weighted draws, by "svi", "hmc" or "nuts". The first tries a user's `proposal` first.

    The search starts from an `earlier` fit, whose weights may be `is_current` for this density.
    """
    count, guide = density.num_params, None
    if density.size:
        start = earlier and Guide.unpack(earlier.guide)
        guide = fit_guide(density.with_params_free(), start, generator)
    params = guide.centre[:count] if guide else np.zeros(0)
    rest = density.with_params_at(params)
    if guide is None or rest.size == 0:
        drawn = np.zeros((n, 0)), np.zeros(n), Diagnostics("exact")
    else:
        starts = None
        if earlier is not None and is_current:
            starts = earlier.points[:, count : density.size], earlier.log_weights
        own = (
            proposal
            and method == "svi"
            and _importance_weighted(rest, *proposal(rest), "own guide")
        )
        is_good = own and _serves(own) and own[0].std(0).min() > 1e-9 * abs(own[0]).max()
        conditional = guide.given_first(count)
        drawn = own if own and is_good else _drawn(rest, conditional, n, generator, method, starts)
    points = density.completed(np.hstack([np.tile(params, (n, 1)), drawn[0]]), generator)
    return Fit.of(points, drawn[1], guide.pack() if guide else np.zeros((0, 3)), drawn[2])


Drawn = tuple[np.ndarray, np.ndarray, Diagnostics]


def _drawn(
    density: Density,
    guide: Guide,
    n: int,
    generator: torch.Generator,
    method: str,
    earlier: tuple[np.ndarray, np.ndarray] | None,
) -> Drawn:
    normals = balanced_normals(n, density.size, generator)
    points = guide.at(normals)
    some = slice(max(_NUMBERS_FOR_WEIGHTS // density.numbers, _LEAST_WEIGHTED))
    _, log_weights, found = drawn = _importance_weighted(
        density, points[some], guide.log_probs(normals[some])
    )
    if method == "svi" and _serves(drawn):
        return points, log_weights if len(log_weights) == n else np.zeros(n), found
    is_possible = log_weights > -np.inf
    if method == "svi" and density.size > _MANY_LATENTS and is_possible.all():
        misfits = _misfits(density, guide, normals[:_PARTICLES])
        if misfits.mean() < _MEAN_MISFIT and misfits.max() < _MOST_MISFIT:
            return points, np.zeros(n), found
    if method == "nuts":
        chains, is_stationary = mcmc.nuts(density, guide, n, generator), False
    else:
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        count = mcmc.num_chains(density, n)
        is_stationary = earlier is not None and effective_size(earlier[1]) > n / 8
        given = (
            earlier if earlier and is_stationary else (points, np.where(is_possible, 0, -np.inf))
        )
        starts = given[0][resampled(given[1], count, rng)]
        chains = mcmc.hmc(density, guide, starts, n, rng, is_stationary)
    if chains.r_hat > _UNMIXED and not is_stationary and n >= _LEAST_WEIGHTED:
        warnings.warn(
            f"the Pyro model's fit has not converged (R-hat {chains.r_hat:.2f}); is its density "
            "proper and smooth, and are its hierarchies not centred?",
            RuntimeWarning,
            stacklevel=2,
        )
    name = "nuts" if method == "nuts" else "hmc"
    return chains.points, np.zeros(n), Diagnostics(name, found.pareto_k, *chains[1:])


def _importance_weighted(
    density: Density, points: np.ndarray, log_probs: np.ndarray, method: str = "guide"
) -> Drawn:
    log_weights, k = pareto_smoothed(density.log_probs(points) - log_probs)
    return points, log_weights, Diagnostics(method, k)


def _serves(drawn: Drawn) -> bool:
    _, log_weights, found = drawn
    ess = effective_size(log_weights) / len(log_weights)
    return ess > (_LEAST_ESS if found.pareto_k < _MOST_PARETO_K else _EVEN_ESS)


def pareto_smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The largest weights become the quantiles of a generalised Pareto distribution that is fitted
    to them (Vehtari et al. 2024). Also returns its shape k, or NaN if there is no tail."""
    if log_weights.max() == -np.inf:
        raise ValueError("its log density is NaN or infinite on these observations")
    n, weights = len(log_weights), np.exp(log_weights - log_weights.max())
    order, count = np.argsort(weights), int(min(n / 5, 3 * math.sqrt(n)))
    floor, tail = weights[order[-count - 1]], order[n - count :]
    if count < 5 or weights[tail[count // 4 - 1]] - floor < 1e-12:
        return log_weights, math.nan
    k, scale = map(float, fit_generalized_pareto(torch.from_numpy(weights[tail] - floor)))
    levels = (np.arange(count) + 0.5) / count
    smoothed = log_weights - log_weights.max()
    with np.errstate(over="ignore"):
        excess = scale * np.expm1(-k * np.log1p(-levels)) / k
    smoothed[tail] = np.log(np.minimum(floor + excess, 1.0))
    return smoothed, k


def _misfits(density: Density, guide: Guide, normals: np.ndarray) -> np.ndarray:
    """Each coordinate's part [D] in the Fisher divergence, in the guide's standard units."""
    grads = guide.pulled_back(density.log_probs_and_grads(guide.at(normals))[1])
    return np.square(grads * np.exp(guide.skew * normals) + guide.skew + normals).mean(0)
