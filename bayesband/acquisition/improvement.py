"""Acquisitions that compare each arm with the best so far, taking its posterior to be Gaussian."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.program import Program
from bayesband.posteriors.base import Posterior
from bayesband.validation.arrays import as_scalar

# Keeps an arm that is known exactly at a finite score below all others.
_MOST_DEVIATIONS = 1e15
_LEAST_STD = 1e-150


def _deviations(lead: Tensor, std: Tensor) -> Tensor:
    return (lead / std.clamp(min=_LEAST_STD)).clamp(min=-_MOST_DEVIATIONS)


def log_expected_improvement(lead: Tensor, std: Tensor) -> Tensor:
    """ln E max(lead + std Z, 0), accurate long after the expectation itself has underflowed."""
    std = torch.maximum(std, lead / _MOST_DEVIATIONS).clamp(min=_LEAST_STD)
    z = _deviations(lead, std)
    log_density = -0.5 * (z.square() + math.log(2 * math.pi))
    near = torch.addcmul(log_density.exp(), z, torch.special.ndtr(z)).log()
    # Below -1 the two terms cancel, so the density is factored out; far below, so is the rest.
    mills = math.sqrt(math.pi / 2) * torch.special.erfcx(z * -math.sqrt(0.5))
    rest = torch.where(z > -1e4, torch.log1p(z * mills), -2 * z.abs().log())
    return torch.where(z > -1, near, log_density + rest) + std.log()


class _Improvement(Acquisition):
    requires = frozenset({"variance"})
    bonus_per_arm = True
    only_ranks = True

    def __init__(self, best: float | None = None, margin: float = 0.0) -> None:
        self.best = None if best is None else as_scalar(best, "best")
        self.margin = as_scalar(margin, "margin", low=0)

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        mean, variance = posterior.plan_mean(program), posterior.plan_variance(program)
        seen, out = posterior.plan_seen(program), program.buffer(posterior.num_arms)

        def score() -> None:
            worth = now.sign * mean
            if self.best is None:
                counted = (seen > 0) | (seen.amax(1, keepdim=True) == 0)
                lead = worth - torch.where(counted, worth, -torch.inf).amax(1, keepdim=True)
            else:
                lead = worth - now.sign * self.best
            torch.mul(self._value(lead - self.margin, variance.sqrt()), now.sign, out=out)

        program.dense(score)
        return out

    @abstractmethod
    def _value(self, lead: Tensor, std: Tensor) -> Tensor: ...


class ExpectedImprovement(_Improvement):
    """The log expected improvement, ln E max(f - best - margin, 0), under a Gaussian marginal f.

    Scores are negated for a minimising oracle.

    Args:
        best: By default the best posterior mean of an observed arm; of any arm, if none is known
            to have been observed.
        margin: How much better an improvement must be.
    """

    def _value(self, lead: Tensor, std: Tensor) -> Tensor:
        return log_expected_improvement(lead, std)


class ProbabilityOfImprovement(_Improvement):
    """The probability of improvement, P(f > best + margin), under a Gaussian marginal f.

    Args:
        best, margin: As for `ExpectedImprovement`.
    """

    def _value(self, lead: Tensor, std: Tensor) -> Tensor:
        z = _deviations(lead, std)
        # Where the probability underflows, a vanishing number that rises with z keeps the order.
        return torch.maximum(torch.special.log_ndtr(z).exp(), 1e-138 / (1 + z.abs()))
