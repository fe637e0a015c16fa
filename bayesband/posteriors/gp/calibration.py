"""How much of a function its inducing points have missed, as the errors of their fit show it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# Relative standard errors: of an extrapolation from neighbours, and of a noise that was fitted to
# a part of the data, or given.
_OF_SHAPE, _OF_FITTED_NOISE, _OF_GIVEN_NOISE = 0.1, 0.3, 0.02
# Of the share that is left, and of its logarithm.
_PRIOR_MEDIAN, _PRIOR_SPREAD = 0.5, 2.5
_LEAST_CORRELATION = 0.1
EVEN = 0.3
"""The prior's residual is 0 at an inducing point, but a least-squares fit spreads its errors. This
share of them is taken to be the same everywhere."""


class Errors(NamedTuple):
    """For B blocks of N neighbouring observations."""

    products: Tensor
    """[B, N, N], of their errors from the fit."""
    expected: Tensor
    """[B, N, N], the prior's residual covariance."""
    noise: Tensor
    """[B, N], the variances that the fit assumed."""
    counts: Tensor  # [B N], and so are the next two, as in a `Dataset`
    squares: Tensor
    degrees: Tensor

    @property
    def residual(self) -> Tensor:
        return self.expected.diagonal(0, 1, 2)

    def kept(self, learns_noise: bool) -> float:
        """The share of the residual variance that is left, as its posterior mean on a grid."""
        estimate, variance = self._from_neighbours()
        grid = torch.logspace(-4, 1, 401, dtype=estimate.dtype, device=estimate.device)
        unsure = variance + (_OF_SHAPE * grid).square()
        misfit = (estimate - grid).square() / unsure + unsure.log()
        # The squared errors tell it as far as the noise is known.
        parts = self.products.diagonal(0, 1, 2), self.noise, self.residual
        total, noise, residual = ((it / (self.noise + self.residual)).mean() for it in parts)
        doubt = _OF_FITTED_NOISE if learns_noise else _OF_GIVEN_NOISE
        unsure = 2 * total.square() / self.noise.numel() + (doubt * noise).square()
        # With heavy tails, since the noise may be far from what was assumed.
        misfit += 4 * ((total - noise - grid * residual).square() / (3 * unsure)).log1p()
        misfit += ((grid / _PRIOR_MEDIAN).log() / _PRIOR_SPREAD).square()
        return float(torch.softmax(-misfit / 2, 0) @ grid)

    def noise_variance(self, kept: float) -> float | None:
        """Of one observation; `None` where it is lost in the residual."""
        total = self.counts @ self.products.diagonal(0, 1, 2).flatten() + self.squares.sum()
        explained = kept * self.counts @ self.residual.flatten()
        return float((total - explained) / self.degrees.sum()) if total > 1.15 * explained else None

    def residual_fraction(self) -> float:
        """In the variance that the fit assumed for an observation."""
        return float((self.residual / (self.noise + self.residual)).mean())

    def dispersion(self, kept: float, noise_factor: float) -> float:
        """The observations' variance over that which the fit assumed."""
        found = noise_factor * self.noise + kept * self.residual
        return float((found / (self.noise + self.residual)).mean())

    def _from_neighbours(self) -> tuple[Tensor, Tensor]:
        """An estimate of `kept`, with its variance.

        Noise is independent, so the products of different errors show only the residual. They are
        regressed on its prior correlation, and read off where that is 1. The curve may bend, since
        the fit leaves a residual that is rougher or smoother than the prior's.
        """
        stds = self.residual.sqrt().clamp(min=1e-150)
        correlation = (self.expected / stds[:, :, None] / stds[:, None]).clamp(0.0, 1.0).triu(1)
        is_pair = correlation > _LEAST_CORRELATION
        roots = (self.noise + self.residual).rsqrt()
        weights = (roots[:, :, None] * roots[:, None])[is_pair]
        products, expected = self.products[is_pair] * weights, self.expected[is_pair] * weights
        design = torch.stack([expected, expected * (1 - correlation[is_pair])], 1)
        # The ridge keeps it defined however few pairs there are.
        gram = design.T @ design + 1e-6 * torch.eye(2, out=design.new_empty(0))
        inverse = torch.linalg.inv(gram)
        terms = design @ inverse[0] * products
        variance = (products.square().mean().nan_to_num(1.0) * inverse[0, 0]).maximum(terms @ terms)
        return terms.sum(), 2 * variance + 1e-300


def widened(precisions: Tensor, dispersion: float, more: float) -> Tensor:
    """The variances [m] of standard normal weights, of which the data have these `precisions`.

    The data's `dispersion` is raised until the variances of the fitted values, each over its
    observation's, add up to so much `more`.
    """
    grid = dispersion * torch.logspace(0, 6, 601, dtype=precisions.dtype, device=precisions.device)
    variances = grid[:, None] / (grid[:, None] + precisions)
    totals = variances @ precisions
    return variances[(totals - totals[0] - more).abs().argmin()]
