"""Pyro's No-U-Turn sampler, in the coordinates in which a guide is a standard normal."""

from __future__ import annotations

import numpy as np
import torch
from pyro.infer import NUTS
from torch import Tensor

from bayesband.posteriors.pyro.density import Density
from bayesband.posteriors.pyro.isolation import SamplingFrom
from bayesband.posteriors.pyro.variational import Guide

# The guide gives the start and the mass matrix, which leaves only the step size to adapt.
_WARM_UP_SHARE = 0.15
_LEAST_WARM_UP = 30
_MOST_TREE_DEPTH = 8


def nuts_points(density: Density, guide: Guide, n: int, generator: torch.Generator) -> np.ndarray:
    """[n, D], from one chain."""
    centre, factor = torch.from_numpy(guide.centre), torch.from_numpy(guide.factor)

    def potential(state: dict[str, Tensor]) -> Tensor:
        offset = factor[:, 0] * state["z"] if guide.is_diagonal else factor @ state["z"]
        return -density.log_density(centre + offset)

    warm_up = max(int(_WARM_UP_SHARE * n), _LEAST_WARM_UP)
    kernel = NUTS(potential_fn=potential, adapt_mass_matrix=False, max_tree_depth=_MOST_TREE_DEPTH)
    kernel.initial_params = state = {"z": torch.zeros_like(centre)}
    chain = []
    with SamplingFrom(generator):
        kernel.setup(warm_up)
        for _ in range(warm_up + n):
            state = kernel.sample(state)
            chain.append(state["z"].detach())
    return guide.place(torch.stack(chain[warm_up:]).numpy())
