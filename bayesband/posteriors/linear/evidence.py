"""A Gaussian regression from its sufficient statistics, and its variances from the evidence.

A row is the D features, of which the last may be the constant 1, and then the outcome.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bayesband.posteriors.gp.process import factorise

CONTINUOUS, INDICATOR, RESIDUAL, NOISE = range(4)
"""The four variances: of the two kinds of coefficient, of an arm's residual, and of an outcome."""
# The Dirichlet prior of their shares in an outcome's variance. Since it vanishes at 0, each stays
# about as large as the data allow, and is not dropped merely because they do not yet demand it.
_CONCENTRATION = 0.5
# A policy sees mostly the arms that the features favour, where even a curved truth looks linear, so
# residuals are given more. Changing features let every arm win some rounds, which shows them.
_OF_RESIDUALS, _OF_RESIDUALS_IN_CONTEXT = 1.25, 0.1
_TOLERANCE = 0.05
_TINY = 1e-300


class Evidence(NamedTuple):
    """What B runs have seen."""

    pooled: Tensor  # [B, D + 1, D + 1], the weighted outer products of rows with no residual
    means: Tensor  # [B, D + 1, M], the mean row of each of M arms; the scatter about it is pooled
    weights: Tensor  # [B, M]

    @classmethod
    def of_rows(cls, rows: Tensor, weights: Tensor, arms: Tensor, count: int) -> Evidence:
        """From `rows` [B, D + 1, N] with `weights` [B, N], of `arms` [B, N] below `count`."""
        index = arms[:, None].expand_as(rows)
        totals = weights.new_zeros(len(rows), count).scatter_add_(1, arms, weights)
        means = rows.new_zeros(*rows.shape[:2], count)
        means.scatter_add_(2, index, rows * weights[:, None]).div_(totals.clamp(min=_TINY)[:, None])
        deviations = rows - means.gather(2, index)
        return cls(deviations * weights[:, None] @ deviations.mT, means, totals)

    def all_pooled(self, weights: Tensor) -> Tensor:
        """`pooled`, with the arms' means as rows of these `weights` [B, M]."""
        return torch.baddbmm(self.pooled, self.means * weights[:, None], self.means.mT)

    def products_with(self, entry: int) -> Tensor:
        """The weighted sum of each entry of a row times this one, [B, D + 1]."""
        weighted = self.weights * self.means[:, entry]
        return self.pooled[:, entry] + (self.means @ weighted[:, :, None])[:, :, 0]

    def squares(self) -> Tensor:
        """The weighted sum of each entry's squares, [B, D + 1]."""
        between = (self.means.square() @ self.weights[:, :, None])[:, :, 0]
        return self.pooled.diagonal(0, 1, 2) + between

    def shifted(self, centre: Tensor) -> Evidence:
        """As if each row had lost `centre` [B, D + 1] times its constant."""
        pooled = self.pooled - centre[:, :, None] * self.pooled[:, -2, None]
        pooled -= pooled[:, :, -2, None] * centre[:, None]
        means = self.means - centre[:, :, None] * self.means[:, -2, None]
        return Evidence(pooled, means, self.weights)

    def scaled(self, factors: Tensor) -> Evidence:
        pooled = self.pooled * factors[:, :, None] * factors[:, None]
        return Evidence(pooled, self.means * factors[:, :, None], self.weights)


class Columns(NamedTuple):
    """How the d features are standardised. Each is [1 or B, d]."""

    factors: Tensor  # 0 for a constant feature, which says nothing beside an offset
    variances: Tensor  # once they have been multiplied by those
    indicators: Tensor  # 1 or 0

    @classmethod
    def of(cls, features: Tensor) -> Columns:
        """For `features` [., d, L]."""
        low, high = features.amin(2).double(), features.amax(2).double()
        variances, means = (it.double() for it in torch.var_mean(features, 2, correction=0))
        # Only a feature with two values reaches this bound. Its coefficient is the effect of being
        # in a group, which is no larger for a small group.
        indicators = variances >= (high - means) * (means - low) * (1 - 1e-5)
        factors = 1 / torch.where(indicators, high - low, variances.sqrt())
        factors = torch.where((high > low) & (variances > 0), factors, 0.0)
        return cls(factors, variances * factors.square(), indicators.double())

    @classmethod
    def seen_in(cls, evidence: Evidence, centre: Tensor) -> Columns:
        """For rows with the mean `centre` [B, D + 1]."""
        squares = evidence.shifted(centre).squares()
        rounding = 1e-13 * evidence.pooled.diagonal(0, 1, 2) + 1e-26 * evidence.squares()
        varies = (squares > rounding)[:, :-2]
        factors = torch.where(varies, (squares[:, -2, None] / squares[:, :-2]).sqrt(), 0.0)
        return cls(factors, varies.double(), torch.zeros_like(factors))

    def members(self) -> Tensor:
        """[., d, 2], which is 1 at each feature's kind."""
        return torch.stack([1 - self.indicators, self.indicators], 2)

    def signals(self) -> Tensor:
        """What each of the four variances adds to an outcome's, for each unit of it, [., 4]."""
        kinds = (self.variances[:, None] @ self.members())[:, 0]
        return torch.nn.functional.pad(kinds, (0, 2), value=1.0)


class Frame(NamedTuple):
    """Standard units for rows that have a constant: (row - centre) * factors, both [B, D + 1]."""

    centre: Tensor
    factors: Tensor

    def applied_to(self, evidence: Evidence) -> Evidence:
        return evidence.shifted(self.centre).scaled(self.factors)

    def restored(self, theta: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Coefficients [B, D] and their covariance's factor [B, D, D], for the raw rows."""
        both = torch.cat([theta[:, :, None], factor], 2).mul_(self.factors[:, :-1, None])
        both[:, -1] -= (self.centre[:, None, :-1] @ both)[:, 0]
        both[:, -1, 0] += self.centre[:, -1]
        return both[:, :, 0], both[:, :, 1:]


class Solution(NamedTuple):
    theta: Tensor  # [B, D]
    factor: Tensor  # [B, D, D], of its covariance
    errors: Tensor  # [B, M], the arms' mean outcomes less what theta predicts
    precisions: Tensor  # [B, M], of those


class Regression:
    """Bayesian regression in standard units, with the variances [B, 4] that it has learned so far.

    `learns` [B, 4] says which may change, and `in_context` [B] whether rounds brought features.
    `offset_variance` is the prior's, as a multiple of the noise's, or `None` for no offset.
    """

    def __init__(
        self,
        columns: Columns,
        variances: Tensor,
        learns: Tensor,
        in_context: Tensor,
        offset_variance: float | None,
    ) -> None:
        self.variances = variances
        self._members, self._signals = columns.members(), columns.signals()
        self._learns, self._offset_variance = learns & (self._signals > 0), offset_variance
        is_present = self._signals * variances > 0
        self._concentration = torch.full_like(variances, _CONCENTRATION)
        self._concentration[:, RESIDUAL].fill_(_OF_RESIDUALS).masked_fill_(
            in_context, _OF_RESIDUALS_IN_CONTEXT
        )
        self._concentration *= is_present
        self._has_any_unit = (self._learns | ~is_present).all(1, keepdim=True)

    def coefficient_variances(self) -> Tensor:
        """Under the prior, [B, d]."""
        return (self._members @ self.variances[:, :RESIDUAL, None])[:, :, 0]

    def solve(self, evidence: Evidence) -> Solution:
        _, means, weights = evidence
        residual, noise = self.variances[:, RESIDUAL, None], self.variances[:, NOISE, None]
        prior = self.coefficient_variances()
        if self._offset_variance is not None:
            prior = torch.cat([prior, self._offset_variance * noise], 1)
        precisions = weights / torch.addcmul(noise, weights, residual)
        gram = evidence.all_pooled(precisions * noise).div_(noise[:, None])
        cholesky = factorise(gram[:, :-1, :-1], 1 / prior)
        identity = torch.eye(prior.shape[1], dtype=prior.dtype, device=prior.device)
        factor = torch.linalg.solve_triangular(cholesky.mT, identity, upper=True)
        theta = gram[:, -1:, :-1] @ factor @ factor.mT
        return Solution(
            theta[:, 0], factor, means[:, -1] - (theta @ means[:, :-1])[:, 0], precisions
        )

    @property
    def is_learning(self) -> Tensor:
        """[B]. A run that has settled stays so, which makes it independent of the others."""
        return self._learns.any(1)

    def learn(
        self,
        evidence: Evidence,
        solution: Solution,
        degrees: Tensor,
        squares: Tensor,
        is_ready: Tensor,
    ) -> None:
        """One of MacKay's steps toward the most probable variances, where a run `is_ready` [B].

        Each becomes the sum of the squares that it explains, over the number of those that the data
        determine. The noise has `degrees` [B] before the fit, and `squares` [B] besides the errors.
        """
        (theta, factor, errors, precisions), old = solution, self.variances
        size, prior = self._members.shape[1], self.coefficient_variances()
        determined = 1 - factor[:, :size].square().sum(2) / prior
        kinds = torch.stack([theta[:, :size].square() / prior, determined], 1) @ self._members

        k = precisions * old[:, RESIDUAL, None]
        leverages = precisions * (factor.mT @ evidence.means[:, :-1]).square_().sum(1)
        misfits = precisions * errors.square()
        arms = (torch.stack([misfits, 1 - leverages], 1) * k[:, None]).sum(2)

        row = torch.nn.functional.pad(theta, (0, 1), value=-1.0)[:, None]
        within = (row @ evidence.pooled @ row.mT)[:, 0, 0].clamp(min=0.0) + squares
        left = degrees - kinds[:, 1].sum(1) - arms[:, 1]
        noise = torch.stack([within / old[:, NOISE] + (misfits * (1 - k)).sum(1), left], 1)

        explained, counted = torch.cat([kinds, arms[:, :, None], noise[:, :, None]], 2).unbind(1)
        # A common factor of all four changes no estimate, so it is found in one step.
        unit = explained.sum(1, keepdim=True) / degrees[:, None]
        unit = torch.where(self._has_any_unit, unit, 1.0)
        shares, imagined = old * self._signals, 2 * self._concentration
        # A residual counts as one more sight of the noise, which a few equal outcomes would make 0.
        imagined[:, NOISE] += old[:, RESIDUAL] / old[:, NOISE]
        shares *= self._concentration.sum(1, keepdim=True) / shares.sum(1, keepdim=True)
        change = (explained + imagined * unit) / (counted.clamp(min=0) + 2 * shares)
        change = torch.where(self._learns, change, 1.0)
        self._learns &= (change.log().abs() > _TOLERANCE).any(1, keepdim=True) | ~is_ready[:, None]
        self.variances = torch.where(self._learns & is_ready[:, None], old * change, old)
