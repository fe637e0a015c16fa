"""A policy: a posterior, an acquisition, an oracle and a kind of feedback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from torch import Tensor

from bayesband.acquisition.base import Acquisition, FromFunction, Round
from bayesband.backend.arrays import CPU, LARGEST, ArrayLike, as_finite, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.backend.streams import lane_state, next_uniform
from bayesband.feedback import ClickFeedback, Feedback, Played, Total, as_feedback
from bayesband.learner import Learner
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.gaussian import GaussianPosterior

# Scores move by up to this share of their size: enough to survive the rounding of a long path's
# sum, and far below any difference that data could establish.
_TIE_NOISE = 2.0**-40
_SIZE_OF_ZERO = 1e-150


@routine
def _prepare_score(
    run: int,
    arm: int,
    scores: Array,
    weights: Array,
    low: float,
    high: float,
    keys: Array,
    flag: Array,
    out: Array,
) -> None:
    """Weigh a score, clip it to what the oracle accepts, and break its ties at random."""
    score = scores[run, arm] * weights[arm]
    if not abs(score) <= LARGEST:
        flag[0] = 1
        score = 0.0
    clipped = min(max(score, low), high)
    size = abs(clipped if clipped != 0.0 else score) + _SIZE_OF_ZERO
    noise = _TIE_NOISE * size * next_uniform(lane_state(keys, run, arm))[0]
    out[run, arm] = clipped + noise if clipped + noise <= high else clipped - noise


class Policy(Learner):
    """Scores the arms with `acquisition` over `posterior`, and lets `oracle` choose.

    `feedback` is `SemiBandit()` by default. `weights` [L] are known multipliers of the arms' means,
    such as prices; outcomes are told without them.
    """

    def __init__(
        self,
        posterior: Posterior,
        acquisition: Acquisition | Callable[..., Any],
        oracle: Oracle,
        feedback: Feedback | None = None,
        *,
        weights: ArrayLike | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(posterior, Posterior):
            raise ValueError(
                f"posterior must be an object such as NormalGamma(9), not {posterior!r}"
            )
        oracle, feedback = as_oracle(oracle), as_feedback(feedback)
        self.acquisition = acquisition
        self._rule = (
            acquisition if isinstance(acquisition, Acquisition) else FromFunction(acquisition)
        )
        self._rule.check_posterior(posterior)
        oracle.check_num_arms(posterior.num_arms)
        accepted = posterior.outcome_range.meet(self._rule.outcome_range)
        if feedback.outcome_range.ends_only and not accepted.covers(feedback.outcome_range):
            raise ValueError(f"{feedback!r} gives 0 or 1, but outcomes must be {accepted}")
        self.weights = as_weights(weights, posterior.num_arms)
        accepted = accepted.meet(feedback.outcome_range)
        super().__init__(posterior, oracle, feedback, accepted, seed, self._rule.memory_size)
        self._check_parts()

    @property
    def posterior(self) -> Posterior:
        return cast(Posterior, self._state)

    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        now = Round(self._t, self.oracle.maximize, self._stream, self._memory)
        scores = self._rule.plan(program, self.posterior, now)
        weights = program.constant(np.ones(self.num_arms) if self.weights is None else self.weights)
        low, high, _ = self.oracle.score_range
        keys = self._stream.plan_keys(program)
        flag = program.flag("the acquisition gave a score that is NaN, infinite or above 1e100")
        scores = program.map(_prepare_score, self.num_arms, scores, weights, low, high, keys, flag)
        return self.oracle.plan(program, scores, available)

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        if isinstance(self.feedback, Total):
            cast(GaussianPosterior, self._state).plan_update_sums(
                program, *played, outcome[:, :, 0]
            )
        else:
            arms, values = self.feedback.plan_observed(program, played.arms, outcome)
            self.posterior.plan_update(program, arms.flatten(1), values.flatten(1))
            self._rule.plan_remember(program, self.posterior, arms, values, self._memory)

    def _check_parts(self) -> None:
        feedback, oracle, posterior = self.feedback, self.oracle, self.posterior
        if self._rule.only_ranks and (oracle.adds_scores or self.weights is not None):
            raise ValueError(
                f"{self.acquisition!r} only ranks the arms; its scores cannot be weighted, or "
                "added up over an action"
            )
        if isinstance(feedback, ClickFeedback) and oracle.fractional:
            raise ValueError(f"{feedback!r} needs a list of items, but {oracle!r} gives amounts")
        if oracle.chooses_nodes and isinstance(feedback, ClickFeedback | Total):
            raise ValueError(f"{oracle!r} learns from single edges, so it cannot use {feedback!r}")
        if not isinstance(feedback, Total):
            return
        if not isinstance(posterior, GaussianPosterior):
            raise ValueError(
                f"{type(posterior).__name__} cannot learn from Total(); "
                "use BayesianLinear or GaussianProcess"
            )
        if self.weights is not None:
            raise ValueError("under Total(), fold the weights into the features")
        if not oracle.combines(posterior.num_arms):
            return
        posterior.check_totals()
        if self._rule.bonus_per_arm:
            raise ValueError(
                f"{self.acquisition!r} gives each arm a bonus, but under Total() the bonus belongs "
                "to the whole action; use Thompson(), or algorithms.lin_ucb on action vectors"
            )

    def __repr__(self) -> str:
        parts = self.posterior, self.acquisition, self.oracle, self.feedback
        return f"Policy({', '.join(map(repr, parts))}, t={self.t})"


def as_weights(weights: ArrayLike | None, num_arms: int) -> Tensor | None:
    """Known multipliers [L], checked. A negative one would turn optimism into pessimism."""
    if weights is None:
        return None
    weights = as_finite(weights, "weights", low=0)
    if weights.shape != (num_arms,):
        raise ValueError(f"weights has shape {weights.shape}, for {num_arms} arms")
    return owned(weights, CPU)
