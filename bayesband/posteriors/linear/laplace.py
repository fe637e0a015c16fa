"""The mode of a logistic regression, as a sequence of Gaussian ones (Newton's method, or IRLS)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from bayesband.posteriors.linear.evidence import RESIDUAL, Evidence, Frame, Regression, Solution

LEAST_CURVATURE = 1e-12
_MOST_STEPS, _MOST_HALVINGS = 100, 60
# Newton's decrement, in squared standard deviations: below the first the variances may be learned,
# and below the second the mode is found.
_NEAR, _FOUND = 1.0, 1e-6


class Trials(NamedTuple):
    """N rows of 0/1 outcomes for each of B runs."""

    features: Tensor  # [B, D, N]
    counts: Tensor  # [B, N]
    rates: Tensor  # [B, N], the mean outcomes
    arms: Tensor  # [B, N]

    def followed_by(self, others: Trials) -> Trials:
        return Trials(*(torch.cat(both, -1) for both in zip(self, others, strict=True)))

    def rows(self, outcomes: Tensor) -> Tensor:
        return torch.cat([self.features, outcomes[:, None]], 1)


class Laplace(NamedTuple):
    """Trials, beside what older ones amounted to."""

    trials: Trials
    pooled: Tensor  # [B, D + 1, D + 1]
    slots: Tensor | None = None  # [B, N], each row's place among M arms, unless each is an arm
    settled: tuple[Tensor, ...] = ()  # their older mean rows [B, D + 1, M] and weights [B, M]

    def evidence(self, log_odds: Tensor) -> Evidence:
        """Gaussian outcomes with the trials' slopes and curvatures at `log_odds` [B, N]."""
        probabilities = log_odds.sigmoid()
        curvatures = (probabilities * (-log_odds).sigmoid()).clamp_(min=LEAST_CURVATURE)
        rows = self.trials.rows(log_odds + (self.trials.rates - probabilities) / curvatures)
        weights = self.trials.counts * curvatures
        if self.slots is None:
            return Evidence(self.pooled, rows, weights)
        older, older_weights = self.settled
        every = torch.arange(older.shape[2], device=older.device).expand_as(older_weights)
        rows, weights = torch.cat([rows, older], 2), torch.cat([weights, older_weights], 1)
        grouped = Evidence.of_rows(rows, weights, torch.cat([self.slots, every], 1), older.shape[2])
        return grouped._replace(pooled=grouped.pooled + self.pooled)

    def log_odds(self, theta: Tensor, residuals: Tensor | None) -> Tensor:
        """[B, N], for `theta` [B, D] and the arms' `residuals` [B, M]."""
        linear = (theta[:, None] @ self.trials.features)[:, 0]
        if residuals is None:
            return linear
        return linear + (residuals if self.slots is None else residuals.gather(1, self.slots))

    def maximize(
        self, log_odds: Tensor, frame: Frame, regression: Regression
    ) -> tuple[Tensor, Evidence, Solution]:
        """From `log_odds` to the mode, learning the variances on the way."""
        ones, counts = log_odds.new_ones(len(log_odds)), self.trials.counts
        for _ in range(_MOST_STEPS):
            evidence = self.evidence(log_odds)
            standard = frame.applied_to(evidence)
            solution = regression.solve(standard)
            theta, _ = frame.restored(solution.theta, solution.factor[:, :, :0])
            residuals = regression.variances[:, RESIDUAL, None] * solution.precisions
            step = self.log_odds(theta, residuals * solution.errors) - log_odds
            lengths, decrement = _step_lengths(log_odds, step, counts)
            decrement = torch.where(lengths < 1, torch.inf, decrement)
            if regression.is_learning.any():
                regression.learn(standard, solution, ones, ones, decrement < _NEAR)
            is_moving = regression.is_learning | (decrement > _FOUND)
            if not is_moving.any():
                break
            log_odds = torch.addcmul(log_odds, (lengths * is_moving)[:, None], step)
        return log_odds, evidence, solution


def _step_lengths(log_odds: Tensor, step: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Fractions [B] of Newton's `step` that surely gain, and the trials' part of its decrement.

    The step gains at least that part times its length, less what the trials lose to their tangents.
    """
    probabilities, lengths = log_odds.sigmoid(), log_odds.new_ones(len(log_odds))
    curvatures = (probabilities * (1 - probabilities)).clamp_(min=LEAST_CURVATURE)
    decrement = (counts * curvatures * step.square()).sum(1)
    for _ in range(_MOST_HALVINGS):
        moved = lengths[:, None] * step
        bend = softplus(log_odds + moved, threshold=40) - softplus(log_odds, threshold=40)
        loss = (counts * (bend - probabilities * moved)).sum(1)
        is_long = loss > 0.9 * lengths * decrement + _FOUND
        if not is_long.any():
            break
        lengths = torch.where(is_long, lengths / 2, lengths)
    return lengths, decrement
