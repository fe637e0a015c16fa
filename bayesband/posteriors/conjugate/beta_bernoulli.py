"""Independent Beta posteriors, for outcomes in [0, 1]."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from bayesband import scalar
from bayesband.backend.arrays import device_of
from bayesband.backend.program import Program
from bayesband.backend.random import Rng
from bayesband.backend.routine import Array, routine
from bayesband.posteriors.conjugate.base import Conjugate
from bayesband.posteriors.conjugate.beta_quantiles import plan_beta_quantiles
from bayesband.posteriors.conjugate.learned_prior import fit_shared, fit_to_guesses
from bayesband.posteriors.removed import KeepsRemoved
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import UNIT, ArrayLike, as_finite, as_positive

# Beyond these, the log-gamma function is too coarse for quantiles.
SHAPE_RANGE = 1e-8, 1e10
_HOPE_PER_COUNT, _MOST_HOPE = 0.025, 12.0


@routine
def _hope(run: int, lane: int, average: Array, out: Array) -> None:
    # A few outcomes overrule a prior that misjudges an arm. Bounded ones hide nothing beyond that.
    out[run, lane] = min(_HOPE_PER_COUNT * average[run], _MOST_HOPE)


class Beta:
    outcome_range = UNIT

    @staticmethod
    @routine
    def parameters(count: float, total: float, alpha: float, beta: float) -> tuple[float, float]:
        return alpha + total, beta + (count - total)

    @staticmethod
    @routine
    def successes(a: float, b: float) -> float:
        return a

    @staticmethod
    @routine
    def failures(a: float, b: float) -> float:
        return b

    @staticmethod
    @routine
    def mean(a: float, b: float) -> float:
        return a / (a + b)

    @staticmethod
    @routine
    def variance(a: float, b: float) -> float:
        return a * b / ((a + b) * (a + b) * (a + b + 1.0))

    @staticmethod
    @routine
    def quantile(a: float, b: float, q: float) -> float:
        return scalar.beta_quantile(a, b, q)

    @staticmethod
    @routine
    def sample(a: float, b: float, rng: Rng) -> float:
        return scalar.beta(rng, a, b)


class BetaBernoulli(KeepsRemoved, Conjugate):
    """Each arm's mean is Beta(alpha, beta). An outcome y in [0, 1] adds y and 1 - y to those.

    Args:
        num_arms: L.
        alpha, beta: The prior: each a number, [L], or [..., L] for a batch. With both `None`, one
            prior for all the arms is learned from their outcomes (empirical Bayes).
        guess: Rough means [L] for a learned prior, which starts there and learns how far to trust
            them.

    Examples:
        >>> posterior = bb.BetaBernoulli(3)
        >>> posterior.update([0, 0, 2, 2], [1, 1, 0, 0])
        >>> posterior.mean.tolist()
        [0.75, 0.5, 0.25]
    """

    _unfading = ("_prior_guess",)
    _prior_alpha: Tensor
    _prior_beta: Tensor

    def __init__(
        self,
        num_arms: int,
        alpha: ArrayLike | None = 1.0,
        beta: ArrayLike | None = 1.0,
        *,
        guess: ArrayLike | None = None,
    ) -> None:
        self._learns_prior = alpha is None
        if (beta is None) != self._learns_prior:
            raise ValueError("give both alpha and beta, or leave both None to learn the prior")
        if guess is not None and not self._learns_prior:
            raise ValueError("a guess is for a learned prior; leave alpha and beta None")
        if self._learns_prior:
            alpha = beta = 1.0
        super().__init__(Beta, num_arms, alpha=alpha, beta=beta)
        self._pooled = ("_counts", "_sums") * self._learns_prior
        if guess is not None:
            self._pooled += ("_prior_guess",)
            self._arm_names, (means,) = with_shared_axis(guess=guess)
            self._prior_guess = self._as_table(self._as_prior(means, "guess"), (num_arms,), "guess")
            self._priors += ("guess",)
            self.to(device_of(guess))

    def add_arms(  # type: ignore[override]
        self,
        count: int,
        *,
        alpha: ArrayLike | None = None,
        beta: ArrayLike | None = None,
        guess: ArrayLike | None = None,
    ) -> None:
        """Add arms at the end, with no data.

        Args:
            count: N, how many.
            alpha, beta: Their prior, each a number or [..., N]; by default what the others share.
            guess: Their rough means [N], if the others have such; by default the average.
        """
        if self._learns_prior and (alpha is not None or beta is not None):
            raise ValueError("the prior is learned, so new arms take no alpha or beta")
        if guess is None and "guess" in self._priors:
            guess = self._prior_guess.mean()
        super().add_arms(count, alpha=alpha, beta=beta, guess=guess)

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        a, b = (self._plan_query(program, name) for name in ("successes", "failures"))
        return plan_beta_quantiles(program, a, b, levels)

    def plan_hope(self, program: Program, sign: float, average: Tensor) -> Tensor:
        """`GuardedThompson`'s allowance [runs, 1] for any `sign`, at the `average` count [runs]."""
        return program.map(_hope, 1, average)

    def _as_prior(self, values: ArrayLike, name: str) -> np.ndarray:
        if name == "guess":
            return as_finite(values, name, 0, 1).clip(1e-6)
        return as_finite(as_positive(values, name), name, *SHAPE_RANGE)

    def _plan_prior(self, program: Program) -> dict[str, Tensor]:
        if not self._learns_prior:
            return super()._plan_prior(program)
        counts, sums, *guesses = self._plan_pooled(program)
        alpha, beta = (program.buffer(counts.shape[1] if guesses else 1) for _ in range(2))
        fit = fit_to_guesses if guesses else fit_shared
        program.launch(fit, counts, sums, *(it[0] for it in guesses), alpha, beta)
        alpha, beta = (self._plan_present(program, it) for it in (alpha, beta))
        return {"alpha": alpha, "beta": beta}

    def _saved_arguments(self) -> dict[str, Any]:
        given = super()._saved_arguments()
        if self._learns_prior:
            return given | {"alpha": None, "beta": None, "guess": given.get("guess")}
        return given | {"num_arms": self.num_arms, "guess": None}
