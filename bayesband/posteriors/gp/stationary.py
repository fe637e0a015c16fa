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
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine

NUM_FEATURES = 2048
# Near data, the variance that is left comes from frequencies too rare for plain sampling to
# include. So they are importance-sampled by their tail, the probability of exceeding their radius.
# It is a power of a uniform number or, for a fraction of them, log-uniform down to the least
# variance that noiseless data can leave.
_TAIL_POWER, _LOG_UNIFORM, _LEAST_LOG_TAIL = 3, 0.2, math.log(1e-15)
# The features of this many points stay in a CPU's cache between their making and their use.
_POINTS_IN_CACHE = 128
# Up to this typical phase, float32 moves a path by about a millionth of its standard deviation.
_MOST_TURNS_IN_FLOAT32 = 2.0
_ROUNDER = 1.5 * 2.0**52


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


def tail_quantiles(levels: np.ndarray) -> np.ndarray:
    """Of the distribution from which the frequencies' tails are sampled."""
    logs = np.linspace(_LEAST_LOG_TAIL, 0, 4096)
    below = (1 - _LOG_UNIFORM) * np.exp(logs / _TAIL_POWER) + _LOG_UNIFORM * (1 - logs / logs[0])
    return np.exp(np.interp(levels, below, logs))


def tail_densities(tails: np.ndarray) -> np.ndarray:
    """Of the same distribution."""
    by_power = (1 - _LOG_UNIFORM) * tails ** (1 / _TAIL_POWER) / _TAIL_POWER
    return (by_power - _LOG_UNIFORM / _LEAST_LOG_TAIL) / tails


def squared_radii(dimensions: int, nu: float, tails: np.ndarray) -> np.ndarray:
    """Those that a frequency of the kernel exceeds with the probabilities `tails`."""
    from scipy import special

    if math.isinf(nu):
        return special.chdtri(dimensions, tails)
    return 2 * nu * (1 / special.betaincinv(nu, dimensions / 2, tails) - 1)


def directions(dimensions: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform unit vectors [d, count]. Neighbours are orthogonal, which lowers the error."""
    blocks = rng.normal(size=(-(-count // dimensions), dimensions, min(dimensions, count)))
    frames, triangles = np.linalg.qr(blocks)
    frames *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    return np.concatenate(frames, axis=1)[:, :count]


@lru_cache(maxsize=16)
def spectrum(dimensions: int, nu: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Frequencies [d, F] and amplitudes [F], fixed so that the caller's normals decide."""
    count = NUM_FEATURES // 2
    grid = tail_quantiles(np.linspace(0, 1, count + 1))
    radii = np.sqrt(squared_radii(dimensions, nu, (grid[1:] + grid[:-1]) / 2))
    frequencies = directions(dimensions, count, np.random.default_rng(0)) * radii
    with torch.inference_mode(False):
        return as_tensor(frequencies).to(device), as_tensor(np.sqrt(np.diff(grid))).to(device)


@routine
def fill_waves(run: int, point: int, turns: Array, waves: Array) -> None:
    """The cosines and then the sines of 2 pi `turns` [M, F], to about 1e-15, in `waves` [M, 2F].

    Pure arithmetic, which is vectorised, and shares its work between the two.
    """
    given, count = turns[point], turns.shape[1]
    cosines, sines = waves[point], waves[point, count:]
    for j in range(count):
        part = given[j] - ((given[j] + _ROUNDER) - _ROUNDER)
        x = min(max(part, -0.5), 0.5) * (math.pi / 2)
        z = x * x
        high = 1 / 362880 + z * (-1 / 39916800 + z * (1 / 6227020800 - z * (1 / 1307674368000)))
        sine = x + x * z * (-1 / 6 + z * (1 / 120 + z * (-1 / 5040 + z * high)))
        high = 1 / 40320 + z * (-1 / 3628800 + z * (1 / 479001600 - z * (1 / 87178291200)))
        cosine = 1.0 + z * (-1 / 2 + z * (1 / 24 + z * (-1 / 720 + z * high)))
        sine, cosine = 2.0 * sine * cosine, 1.0 - 2.0 * sine * sine
        sines[j], cosines[j] = 2.0 * sine * cosine, 1.0 - 2.0 * sine * sine


def fourier_features(points: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Tensor:
    """The cosines and then the sines, [2F, M], at `points` [M, d]."""
    # Always float64: in float32, points far from the origin would lose their phases.
    phases = frequencies.T @ points.T
    if phases.requires_grad:
        return torch.cat([phases.cos(), phases.sin()]).to(dtype)
    features = phases.new_empty(2, *phases.shape, dtype=dtype)
    torch.cos(phases, out=features[0])
    torch.sin(phases, out=features[1])
    return features.flatten(0, 1)


def weighted_features(points: Tensor, nu: float, std: float) -> Tensor:
    """[2F, M], whose products with standard normals are paths at `points` [M, d]."""
    frequencies, amplitudes = spectrum(points.shape[1], nu, points.device)
    features = fourier_features(points, frequencies, points.dtype)
    return features.mul_(std * amplitudes.repeat(2)[:, None])


def fourier_paths(
    normals: Tensor, points: Tensor, frequencies: Tensor, amplitudes: Tensor
) -> Tensor:
    """Paths [n, M] from `normals` [n, 2F], and of their type, at `points` [M, d]."""
    weights = (normals.unflatten(1, (2, -1)) * amplitudes.to(normals.dtype)).flatten(1)
    block = max(_POINTS_IN_CACHE, min(2 * len(normals), len(points), 4 * _POINTS_IN_CACHE))
    if points.requires_grad or points.device.type != "cpu" or len(points) < block:
        return multiply(weights, fourier_features(points, frequencies, weights.dtype))
    program, rates = Program(1, points.device), frequencies / (2 * math.pi)
    if weights.dtype == torch.float32:
        shares = amplitudes.square() / amplitudes.square().sum()
        if (points.square() @ (rates.square() @ shares)).max() <= _MOST_TURNS_IN_FLOAT32**2:
            points, rates = points.float(), rates.float()
    turns, waves = (
        points.new_empty(block, len(amplitudes)),
        weights.new_empty(block, 2 * len(amplitudes)),
    )
    program.launch(fill_waves, turns, waves, lanes=block, items_per_lane=len(amplitudes))
    paths = weights.new_empty(len(weights), len(points))
    for start in range(0, len(points), block):
        # The last block overlaps the one before it.
        part = slice(start := min(start, len(points) - block), start + block)
        torch.mm(points[part], rates, out=turns)
        program.run()
        paths[:, part] = multiply(waves, weights.T).T
    return paths
