"""The RBF and Matérn kernels: covariances in few passes over memory, and sample paths from Fourier
features. An infinite `nu` is the RBF kernel."""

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
# include. So the probability of exceeding a frequency's radius is a power of an even grid.
_TAIL_POWER = 3


def is_plain(left: Tensor, right: Tensor) -> bool:
    """Whether `fast_covariance` serves: it works in place, on points with no batch or gradient."""
    return left.dim() == right.dim() == 2 and not (left.requires_grad or right.requires_grad)


def fast_covariance(
    left: Tensor, right: Tensor, nu: float, variance: float, lengthscales: Tensor | None = None
) -> Tensor:
    """[M, N], for points [M, d] and [N, d]. Without `lengthscales` [d], they are in that unit."""
    rates = left.new_full(left.shape[1:], (0.5 if math.isinf(nu) else 2 * nu) ** 0.5)
    rates = rates if lengthscales is None else rates.div_(lengthscales)
    squares = _squared_distances(left, right, rates)
    if math.isinf(nu):
        return squares.neg_().exp_().mul_(variance)
    distance = squares.sqrt()
    if nu == 0.5:
        return distance.neg_().exp_().mul_(variance)
    growth = torch.add(distance, squares, alpha=(nu - 1.5) / 3, out=squares)
    decay = distance.neg_().exp_().mul_(variance)
    return decay.addcmul_(decay, growth)


def _squared_distances(left: Tensor, right: Tensor, rates: Tensor) -> Tensor:
    if len(left) == 1:
        return rates.square()[None] @ (right.T - left.T).square_()
    # Far from the origin, the squares of the points would swamp those of their differences.
    centre = left.mean(0)
    x, y = (left - centre) * rates, (right - centre) * rates
    # Rounded down, so that points that coincide come out at exactly 0.
    down = 1 - (2 + len(rates) ** 0.5) * torch.finfo(x.dtype).eps
    x_squares, y_squares = (z.square().sum(1, keepdim=True) * down for z in (x, y))
    x = torch.cat([-2 * x, x_squares, torch.ones_like(x_squares)], 1)
    y = torch.cat([y, torch.ones_like(y_squares), y_squares], 1)
    return (x @ y.T).clamp_(min=0.0)


@lru_cache(maxsize=16)
def _spectrum(dimensions: int, nu: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Frequencies [d, F] and amplitudes [F], fixed so that the caller's normals decide."""
    from scipy import special

    count, rng = NUM_FEATURES // 2, np.random.default_rng(0)
    grid = np.linspace(0, 1, count + 1) ** _TAIL_POWER
    tails = (grid[1:] + grid[:-1]) / 2
    if math.isinf(nu):
        squared_radii = special.chdtri(dimensions, tails)
    else:
        squared_radii = 2 * nu * (1 / special.betaincinv(nu, dimensions / 2, tails) - 1)
    # Neighbouring radii get orthogonal directions, which lowers the error.
    blocks = rng.normal(size=(-(-count // dimensions), dimensions, min(dimensions, count)))
    frames, triangles = np.linalg.qr(blocks)
    frames *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    frequencies = np.concatenate(frames, axis=1)[:, :count] * np.sqrt(squared_radii)
    return as_tensor(frequencies).to(device), as_tensor(np.sqrt(np.diff(grid))).to(device)


def fourier_paths(normals: Tensor, scaled: Tensor, nu: float, std: float) -> Tensor:
    """Paths [n, M] of this `std` from `normals` [n, NUM_FEATURES], at points [M, d] that are in
    units of the lengthscales. They have the normals' type."""
    frequencies, amplitudes = _spectrum(scaled.shape[1], nu, scaled.device)
    # Always float64: in float32, points far from the origin would lose their phases.
    phases = frequencies.T @ scaled.T
    features = normals.new_empty(2, *phases.shape)
    torch.cos(phases, out=features[0])
    torch.sin(phases, out=features[1])
    weights = normals.unflatten(1, (2, -1)) * (std * amplitudes).to(normals.dtype)
    return multiply(weights.flatten(1), features.flatten(0, 1))
