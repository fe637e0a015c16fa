"""Independent Beta beliefs about outcomes in [0, 1]."""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, as_count, as_positive, device_of
from bayesband.backend.intake import UNIT
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.backend.samplers import next_beta
from bayesband.backend.special import beta_quantile
from bayesband.backend.streams import Stream, lane_state
from bayesband.posteriors.base import batch_of, per_arm
from bayesband.posteriors.independent import IndependentPosterior, arm_of


@routine
def _shapes(run: int, arm: int, state: tuple[Array, ...]) -> tuple[float, float]:
    alpha, beta, counts, sums = state
    successes = sums[run, arm]
    failures = counts[run, arm] - successes
    return alpha[row_of(alpha, run), arm] + successes, beta[row_of(beta, run), arm] + failures


@routine
def _mean(run: int, arm: int, state: tuple[Array, ...], out: Array) -> None:
    a, b = _shapes(run, arm, state)
    out[run, arm] = a / (a + b)


@routine
def _variance(run: int, arm: int, state: tuple[Array, ...], out: Array) -> None:
    a, b = _shapes(run, arm, state)
    out[run, arm] = a / (a + b) * b / (a + b) / (a + b + 1.0)


@routine
def _quantile(run: int, arm: int, state: tuple[Array, ...], levels: Array, out: Array) -> None:
    a, b = _shapes(run, arm, state)
    out[run, arm] = beta_quantile(a, b, levels[run])


@routine
def _draw(run: int, lane: int, state: tuple[Array, ...], keys: Array, out: Array) -> None:
    a, b = _shapes(run, arm_of(lane, state[0].shape[1]), state)
    out[run, lane] = next_beta(a, b, lane_state(keys, run, lane))[0]


@routine
def _sample_mean(run: int, arm: int, counts: Array, sums: Array, out: Array) -> None:
    out[run, arm] = sums[run, arm] / (counts[run, arm] if counts[run, arm] > 0.0 else 1.0)


@routine
def _update(run: int, arms: Array, values: Array, counts: Array, sums: Array) -> None:
    for slot in range(arms.shape[1]):
        arm = arms[run, slot]
        if arm >= 0:
            counts[run, arm] += 1.0
            sums[run, arm] += values[run, slot]


class BetaBernoulli(IndependentPosterior):
    """Arm means are Beta(alpha, beta); an outcome y in [0, 1] adds y to alpha and 1 - y to beta.

    `alpha` and `beta` are each a number, [L], or [..., L] for a batch.
    """

    outcome_range = UNIT
    _per_run = ("_counts", "_sums")

    def __init__(self, num_arms: int, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0) -> None:
        device = device_of(alpha, beta)
        alpha, beta = as_positive(alpha, "alpha"), as_positive(beta, "beta")
        num_arms = as_count(num_arms, "num_arms")
        super().__init__(num_arms, batch_of(num_arms, alpha=alpha, beta=beta), device)
        shape = (*self.batch_shape, num_arms)
        self._alpha, self._beta = per_arm(alpha, shape, device), per_arm(beta, shape, device)
        self._sums = torch.zeros_like(self._counts)

    @property
    def _state(self) -> tuple[Tensor, ...]:
        return self._alpha, self._beta, self._counts, self._sums

    def plan_mean(self, program: Program) -> Tensor:
        return program.map(_mean, self.num_arms, self._state)

    def plan_variance(self, program: Program) -> Tensor:
        return program.map(_variance, self.num_arms, self._state)

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        return program.map(_quantile, self.num_arms, self._state, levels)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        draws = program.map(_draw, n * self.num_arms, self._state, stream.plan_keys(program))
        return draws.view(-1, n, self.num_arms)

    def plan_sample_means(self, program: Program) -> Tensor:
        return program.map(_sample_mean, self.num_arms, self._counts, self._sums)

    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        program.launch(_update, arms, values, self._counts, self._sums)
