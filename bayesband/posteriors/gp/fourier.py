"""Fourier features, which make sample paths of RBF and Matérn kernels."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.backend.precision import multiply

NUM_FEATURES = 2048
# Near data, the variance that is left comes from frequencies too rare for plain sampling to
# include. So the chance of exceeding a frequency's radius is a power of an even grid.
_TAIL_POWER = 3


@lru_cache(maxsize=16)
def _spectrum(dimensions: int, nu: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Frequencies [d, F] and amplitudes [F], fixed so that the caller's normals decide."""
    from scipy import special

    count, chance = NUM_FEATURES // 2, np.random.default_rng(0)
    grid = np.linspace(0, 1, count + 1) ** _TAIL_POWER
    tails = (grid[1:] + grid[:-1]) / 2
    if math.isinf(nu):
        squared_radii = special.chdtri(dimensions, tails)
    else:
        squared_radii = 2 * nu * (1 / special.betaincinv(nu, dimensions / 2, tails) - 1)
    # Neighbouring radii get orthogonal directions, which lowers the error.
    blocks = chance.normal(size=(-(-count // dimensions), dimensions, min(dimensions, count)))
    frames, triangles = np.linalg.qr(blocks)
    frames *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    frequencies = np.concatenate(frames, axis=1)[:, :count] * np.sqrt(squared_radii)
    return as_tensor(frequencies).to(device), as_tensor(np.sqrt(np.diff(grid))).to(device)


def fourier_paths(normals: Tensor, scaled: Tensor, nu: float, std: float) -> Tensor:
    """Paths [n, M] of this `std` from `normals` [n, NUM_FEATURES], at points [M, d] that are in
    units of the lengthscales. An infinite `nu` is the RBF kernel. They have the normals' type."""
    frequencies, amplitudes = _spectrum(scaled.shape[1], nu, scaled.device)
    # Always float64: in float32, points far from the origin would lose their phases.
    phases = frequencies.T @ scaled.T
    features = normals.new_empty(2, *phases.shape)
    torch.cos(phases, out=features[0])
    torch.sin(phases, out=features[1])
    weights = normals.unflatten(1, (2, -1)) * (std * amplitudes).to(normals.dtype)
    return multiply(weights.flatten(1), features.flatten(0, 1))
