"""Markov chains that start from a guide, which also gives their mass matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from pyro.infer import NUTS
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor

from bayesband.posteriors.pyro.density import Density
from bayesband.posteriors.pyro.guide import Guide
from bayesband.posteriors.pyro.isolation import SamplingFrom

# The guide leaves NUTS only the step size to adapt.
_WARM_UP_FRACTION, _LEAST_WARM_UP, _MOST_TREE_DEPTH = 0.15, 30, 8
# Transitions in each block of HMC. A block warms up the next, and is the last if it has mixed.
_BLOCKS, _KEPT_PER_CHAIN, _MIXED = (8, 16, 32, 64, 128), 16, 1.1
_ACCEPTANCE, _MOST_LEAPFROG_STEPS, _DIVERGENT = 0.8, 24, 1000.0
# In the guide's standard deviations. A quarter of an orbit, pi / 2, gives an independent draw.
_TRAJECTORY = 1.2, 2.4
# Up to this many numbers, a call costs little more for many chains than for one.
_NUMBERS_FOR_FREE = 1 << 16


class Chains(NamedTuple):
    points: np.ndarray  # [n, D]
    r_hat: float
    divergences: int


def nuts(density: Density, guide: Guide, n: int, generator: torch.Generator) -> Chains:
    """Pyro's sampler, with one chain."""
    centre, factor = torch.from_numpy(guide.centre), torch.from_numpy(guide.factor)

    def potential(state: dict[str, Tensor]) -> Tensor:
        offset = factor[:, 0] * state["z"] if guide.is_diagonal else factor @ state["z"]
        return -density.log_density(centre + offset)

    warm_up = max(int(_WARM_UP_FRACTION * n), _LEAST_WARM_UP)
    kernel = NUTS(potential_fn=potential, adapt_mass_matrix=False, max_tree_depth=_MOST_TREE_DEPTH)
    kernel.initial_params = state = {"z": torch.zeros_like(centre)}
    chain = []
    # Pyro's own loop, `MCMC`, would hide the handler and draw from the global generator.
    with SamplingFrom(generator):
        kernel.setup(warm_up)
        for _ in range(warm_up + n):
            state = kernel.sample(state)
            chain.append(state["z"].detach())
    points = guide.place(torch.stack(chain[warm_up:]).numpy())
    return Chains(points, _r_hat(density, points[None]), len(kernel.diagnostics()["divergences"]))


def num_chains(density: Density, n: int) -> int:
    least = max(-(-n // _KEPT_PER_CHAIN), 16)
    return max(min(_NUMBERS_FOR_FREE // density.numbers, n // 4), least)


def hmc(
    density: Density,
    guide: Guide,
    starts: np.ndarray,
    n: int,
    rng: np.random.Generator,
    is_stationary: bool,
) -> Chains:
    """Hamiltonian Monte Carlo, with a chain from each of `starts` [C, D], all stepped at once.

    Starts that are draws from the posterior already need only be moved apart.
    """
    ensemble = _Ensemble(density, guide, starts, rng)
    with np.errstate(all="ignore"):
        for length in _BLOCKS[is_stationary:]:
            ensemble.rescale()
            states = [ensemble.step() for _ in range(length)]
            if length < _KEPT_PER_CHAIN:
                continue
            kept = guide.place(np.stack(states[:: -length // _KEPT_PER_CHAIN], 1))
            if (r_hat := _r_hat(density, kept)) < _MIXED or is_stationary:
                break
    # The latest of each chain come first, and then those that are furthest from them.
    spaced = np.linspace(0, _KEPT_PER_CHAIN, -(-n // len(starts)), endpoint=False).astype(int)
    points = kept[:, spaced].swapaxes(0, 1).reshape(-1, density.size)[:n]
    return Chains(points, r_hat, ensemble.divergences)


class _Ensemble:
    """Chains in the guide's standard units, with one step size that follows their acceptance."""

    def __init__(
        self, density: Density, guide: Guide, starts: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._density, self._guide, self._rng = density, guide, rng
        self._z, self._step_size = guide.standardised(starts), min(1.2 * density.size**-0.25, 0.7)
        self._log_probs, self._grads = self._evaluate(self._z)

    def rescale(self) -> None:
        """Begin a block, with the spread that the chains have by now."""
        self._scales, self.divergences = self._z.std(0).clip(0.3, 10.0), 0

    def step(self) -> np.ndarray:
        rng, count = self._rng, len(self._z)
        leapfrog_steps = min(
            math.ceil(rng.uniform(*_TRAJECTORY) / self._step_size), _MOST_LEAPFROG_STEPS
        )
        # Some chains take short steps, without which none would enter the neck of a funnel.
        sizes = self._step_size * np.exp(0.3 - 0.5 * rng.exponential(size=(count, 1)))
        sizes, z, grads = sizes * self._scales, self._z, self._grads
        momenta = rng.standard_normal(z.shape)
        energies = 0.5 * np.square(momenta).sum(1) - self._log_probs
        for _ in range(leapfrog_steps):
            momenta = momenta + 0.5 * sizes * grads
            log_probs, grads = self._evaluate(z := np.nan_to_num(z + sizes * momenta))
            momenta = momenta + 0.5 * sizes * grads
        errors = 0.5 * np.square(momenta).sum(1) - log_probs - energies
        self.divergences += int(((errors > _DIVERGENT) & np.isfinite(log_probs)).sum())
        acceptance = np.exp(-np.nan_to_num(errors, nan=np.inf, neginf=np.inf).clip(0))
        moves = (rng.random(count) < acceptance)[:, None]
        self._z, self._grads = np.where(moves, z, self._z), np.where(moves, grads, self._grads)
        self._log_probs = np.where(moves[:, 0], log_probs, self._log_probs)
        # A chain that has left the support says nothing of the step size.
        if (is_inside := log_probs != -np.inf).any():
            change = math.exp(acceptance[is_inside].mean() - _ACCEPTANCE)
            self._step_size = min(self._step_size * change, 1.0)
        return self._z

    def _evaluate(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_probs, grads = self._density.log_probs_and_grads(self._guide.place(z))
        return log_probs, self._guide.pulled_back(grads)


def _r_hat(density: Density, chains: np.ndarray) -> float:
    """The worst over the ranks of what is read of [C, T, D]. The latents themselves need never mix,
    where factors can be rotated or components can swap."""
    if chains.shape[1] < 4:
        return math.nan
    points = chains.reshape(-1, density.size)
    watched = points if density.num_discrete else density.readings(points).reshape(len(points), -1)
    watched = watched[:, np.ptp(watched, axis=0) > 0]
    ranks = torch.from_numpy(watched).argsort(0).argsort(0).double()
    r_hats = split_gelman_rubin(ranks.unflatten(0, chains.shape[:2]))
    return float(r_hats.max()) if len(r_hats) else 1.0
