"""How a posterior, an acquisition, an oracle and a kind of feedback make one round."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round, as_acquisition
from bayesband.backend.arrays import CPU, owned
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.feedback import ClickFeedback, Feedback, Played, Total, as_feedback
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.policies.learner import Learner
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.fading import FORGOTTEN
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.validation.arrays import LARGEST, ArrayLike, as_finite, as_scale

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


class Composition(Learner):
    """See `Policy`, which adds the calls that users make."""

    _rule: Acquisition
    _weights: Tensor | None = None

    def __init__(
        self,
        posterior: Posterior,
        acquisition: Acquisition | Callable[..., Any],
        oracle: Oracle,
        feedback: Feedback | None,
        half_life: float | None,
        seed: int | None,
    ) -> None:
        rule, self.acquisition = as_acquisition(acquisition, posterior), acquisition
        oracle, feedback = as_oracle(oracle), as_feedback(feedback)
        oracle.check_num_arms(posterior.num_arms)
        accepted = posterior.outcome_range.meet(rule.outcome_range)
        if feedback.outcome_range.ends_only and not accepted.covers(feedback.outcome_range):
            raise ValueError(f"{feedback!r} gives 0 or 1, but outcomes must be {accepted}")
        self.half_life = None if half_life is None else as_scale(half_life, "half_life")
        if half_life is not None:
            posterior.check_forgetting()
        accepted = accepted.meet(feedback.outcome_range)
        super().__init__(posterior, oracle, feedback, accepted, seed, rule)

    @property
    def posterior(self) -> Posterior:
        return cast(Posterior, self._state)

    @property
    def weights(self) -> Tensor | None:
        """A copy of the known multipliers of the arms' means, [L], if there are any."""
        return None if self._weights is None else self._weights.clone()

    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        now = Round(self._t, self.oracle.maximize, self._stream, self._memory)
        scores = self._rule.plan(program, self.posterior, now)
        weights = program.constant(
            np.ones(self.num_arms) if self._weights is None else self._weights
        )
        low, high, _ = self.oracle.score_range
        keys = self._stream.plan_keys(program)
        flag = program.flag("the acquisition gave a score that is NaN, infinite or above 1e100")
        scores = program.map(_prepare_score, self.num_arms, scores, weights, low, high, keys, flag)
        return self.oracle.plan(program, scores, available)

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        posterior: Any = self.posterior
        rounds, extras = outcome.shape[1], () if played.rows is None else (played.rows,)
        keep = 0.5 ** (1 / self.half_life) if self.half_life else 1.0

        def weights(each: int) -> Tensor | None:
            if keep == 1.0 or rounds == 1:
                return None
            ages = (keep ** np.arange(rounds)[::-1]).repeat(each)
            return program.constant(np.where(ages >= FORGOTTEN, ages, 0.0))

        if keep < 1.0:
            posterior.plan_forget(program, keep**rounds)
        if isinstance(self.feedback, Total):
            sums = played.arms, played.amounts, outcome[:, :, 0]
            posterior.plan_update_sums(program, *sums, weights(1), *extras)
            return
        arms, values = self.feedback.plan_observed(program, played.arms, outcome)
        seen, ages = (arms.flatten(1), values.flatten(1)), weights(arms.shape[2])
        if ages is None and not extras:
            posterior.plan_update(program, *seen)
        else:
            posterior.plan_weighted_update(program, *seen, ages, *extras)
        self._rule.plan_remember(program, posterior, arms, values, self._memory)

    def _check_parts(self, oracle: Oracle, num_arms: int) -> None:
        feedback, posterior = self.feedback, self.posterior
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
        if not oracle.combines(num_arms):
            return
        posterior.check_totals()
        if self._rule.bonus_per_arm:
            raise ValueError(
                f"{self.acquisition!r} gives each arm a bonus, but under Total() the bonus belongs "
                "to the whole action; use Thompson(), or algorithms.lin_ucb on action vectors"
            )

    def _grown_oracle(self, new: Oracle | None, num_arms: int) -> Oracle:
        old = self.oracle
        if new is None and old.num_arms is not None:
            raise ValueError(f"{old!r} is for {old.num_arms} arms; give oracle= one for {num_arms}")
        new = old if new is None else as_oracle(new)
        if type(new) is not type(old) or new.maximize != old.maximize:
            raise ValueError(f"{new!r} is of another kind or direction than {old!r}")
        new.check_num_arms(num_arms)
        self._check_parts(new, num_arms)
        return new


def as_weights(weights: ArrayLike | None, num_arms: int) -> Tensor | None:
    """Known multipliers [L], checked. A negative one would turn optimism into pessimism."""
    if weights is None:
        return None
    weights = as_finite(weights, "weights", low=0)
    if weights.shape != (num_arms,):
        raise ValueError(f"weights has shape {weights.shape}, for {num_arms} arms")
    return owned(weights, CPU)
