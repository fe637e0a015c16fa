"""The RBF and Matérn kernels, in few passes over memory. An infinite `nu` is the RBF kernel."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def is_plain(left: Tensor, right: Tensor) -> bool:
    """Whether `covariance` serves: it works in place, on points that have no batch or gradient."""
    return left.dim() == right.dim() == 2 and not (left.requires_grad or right.requires_grad)


def covariance(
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
