"""Independent Beta beliefs about outcomes in [0, 1]."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import check_size, device_of
from bayesband.backend.numerics import beta_quantile
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, lane_state, next_beta
from bayesband.backend.routine import Array, routine, row_of
from bayesband.backend.state import Change
from bayesband.posteriors.base import batch_of, per_arm
from bayesband.posteriors.conjugate.learned_prior import fit_shared, fit_to_guesses
from bayesband.posteriors.fading import or_even, plan_fade, weight_of
from bayesband.posteriors.independent import IndependentPosterior, arm_of
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import UNIT, ArrayLike, as_count, as_finite, as_positive, broadcast

# Beyond these, the log-gamma function is too coarse for quantiles.
SHAPE_RANGE = 1e-8, 1e10


@routine
def _shapes(run: int, arm: int, state: tuple[Array, ...]) -> tuple[float, float]:
    alpha, beta, counts, sums = state
    successes = sums[run, arm]
    failures = counts[run, arm] - successes
    return _prior(alpha, run, arm) + successes, _prior(beta, run, arm) + failures


@routine
def _prior(table: Array, run: int, arm: int) -> float:
    return table[row_of(table, run), arm if table.shape[1] > 1 else 0]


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
    a, b = _shapes(run, arm_of(lane, state[2].shape[1]), state)
    out[run, lane] = next_beta(a, b, lane_state(keys, run, lane))[0]


@routine
def sample_mean(run: int, arm: int, counts: Array, sums: Array, out: Array) -> None:
    out[run, arm] = sums[run, arm] / (counts[run, arm] if counts[run, arm] > 0.0 else 1.0)


@routine
def add_outcomes(
    run: int, arms: Array, values: Array, weights: Array, counts: Array, sums: Array
) -> None:
    for slot in range(arms.shape[1]):
        arm = arms[run, slot]
        if arm >= 0:
            counts[run, arm] += weight_of(weights, slot)
            sums[run, arm] += weight_of(weights, slot) * values[run, slot]


def _as_shape(value: ArrayLike, name: str) -> np.ndarray:
    return as_finite(as_positive(value, name), name, *SHAPE_RANGE)


class BetaBernoulli(IndependentPosterior):
    """Arm means are Beta(alpha, beta); an outcome y in [0, 1] adds y to alpha and 1 - y to beta.

    `alpha` and `beta` are each a number, [L], or [..., L] for a batch. With both `None`, one prior
    for all the arms is learned from their outcomes. With a `guess` [L] at their means too, the
    prior starts there, and learns how far to trust it.
    """

    outcome_range = UNIT
    can_forget = True
    _per_run = ("_counts", "_sums")
    _by_member = ("_alpha", "_beta", "_guess")
    _by_arm = (*_per_run, *_by_member)

    def __init__(
        self,
        num_arms: int,
        alpha: ArrayLike | None = 1.0,
        beta: ArrayLike | None = 1.0,
        *,
        guess: ArrayLike | None = None,
    ) -> None:
        device, num_arms = device_of(alpha, beta, guess), as_count(num_arms, "num_arms")
        names, (alpha, beta, guess) = with_shared_axis(alpha=alpha, beta=beta, guess=guess)
        self._arm_names, self._learns_prior = names, alpha is None
        if (beta is None) != self._learns_prior:
            raise ValueError("give both alpha and beta, or leave both None to learn the prior")
        if self._learns_prior:
            alpha = beta = 1.0
        alpha, beta = _as_shape(alpha, "alpha"), _as_shape(beta, "beta")
        super().__init__(num_arms, batch_of(num_arms, alpha=alpha, beta=beta), device)
        shape = (*self.batch_shape, num_arms)
        self._alpha, self._beta = per_arm(alpha, shape, device), per_arm(beta, shape, device)
        self._sums = torch.zeros_like(self._counts)
        self._guess = None if guess is None else self._as_guess(guess, num_arms)

    def add_arms(
        self,
        count: int,
        *,
        alpha: ArrayLike | None = None,
        beta: ArrayLike | None = None,
        guess: ArrayLike | None = None,
    ) -> None:
        """Add `count` arms, by default with the prior that the others share."""
        count, columns = as_count(count, "count"), {}
        names, (alpha, beta, guess) = with_shared_axis(alpha=alpha, beta=beta, guess=guess)
        if self._learns_prior and (alpha is not None or beta is not None):
            raise ValueError("the prior is learned, so new arms take no alpha or beta")
        if guess is not None and self._guess is None:
            raise ValueError("the other arms have no guess, so new ones take none")
        with self.plans.lock, Change(self):
            check_size((self.runs, self.num_arms + count), self.device)
            for name, table, given in (("alpha", self._alpha, alpha), ("beta", self._beta, beta)):
                given = None if given is None else _as_shape(given, name)
                columns[f"_{name}"] = self._new_prior(table, given, count, name)
            if self._guess is not None:
                usual = self._guess.mean() if guess is None else guess
                columns["_guess"] = self._as_guess(usual, count)
            self._append(count, names, _counts=0.0, _sums=0.0, **columns)

    def _as_guess(self, guess: ArrayLike, count: int) -> Tensor:
        if not self._learns_prior:
            raise ValueError("a guess is for a learned prior; leave alpha and beta None")
        guess = broadcast(as_finite(guess, "guess", 0, 1), (count,), "guess")
        return per_arm(guess.clip(1e-6), (count,), self.device)

    def _saved_arguments(self) -> dict[str, Any]:
        if self._learns_prior:
            return {
                "alpha": None,
                "beta": None,
                "guess": None if self._guess is None else self._guess[0],
            }
        return {"alpha": self._as_given(self._alpha), "beta": self._as_given(self._beta)}

    def _plan_state(self, program: Program) -> tuple[Tensor, ...]:
        def plan_fit() -> tuple[Tensor, ...]:
            seen, guess = (self._counts, self._sums), self._guess
            alpha, beta = (program.buffer(1 if guess is None else self.num_arms) for _ in range(2))
            if guess is None:
                program.launch(fit_shared, *seen, alpha, beta)
            else:
                program.launch(fit_to_guesses, *seen, guess[0], alpha, beta)
            return alpha, beta

        prior = program.once(self, plan_fit) if self._learns_prior else (self._alpha, self._beta)
        return *prior, self._counts, self._sums

    def plan_mean(self, program: Program) -> Tensor:
        return program.map(_mean, self.num_arms, self._plan_state(program))

    def plan_variance(self, program: Program) -> Tensor:
        return program.map(_variance, self.num_arms, self._plan_state(program))

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        return program.map(_quantile, self.num_arms, self._plan_state(program), levels)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        draws = program.map(
            _draw, n * self.num_arms, self._plan_state(program), stream.plan_keys(program)
        )
        return draws.view(-1, n, self.num_arms)

    def plan_sample_means(self, program: Program) -> Tensor:
        return program.map(sample_mean, self.num_arms, self._counts, self._sums)

    def plan_update(self, program: Program, arms: Tensor, values: Tensor) -> None:
        self.plan_weighted_update(program, arms, values, or_even(program, None))

    def plan_weighted_update(
        self, program: Program, arms: Tensor, values: Tensor, weights: Tensor
    ) -> None:
        program.launch(add_outcomes, arms, values, weights, self._counts, self._sums)

    def plan_forget(self, program: Program, keep: float) -> None:
        plan_fade(program, keep, self._counts, self._sums)
