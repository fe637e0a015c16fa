"""A policy: a posterior, an acquisition, an oracle and a kind of feedback."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round, as_acquisition
from bayesband.backend.arrays import (
    CPU,
    LARGEST,
    ArrayLike,
    as_count,
    as_finite,
    as_numbers,
    as_scale,
    owned,
)
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.backend.streams import lane_state, next_uniform
from bayesband.feedback import ClickFeedback, Feedback, Played, Total, as_feedback
from bayesband.learner import Learner
from bayesband.live.asking import count_users, decide
from bayesband.live.contexts import Given, tell_in_context
from bayesband.live.explaining import Decision, belief_table, inclusion, plot_beliefs, propensities
from bayesband.live.naming import NewArms, as_labels, named_action, numbered_round
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.oracles.nodes import NodeOracle
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.fading import FORGOTTEN
from bayesband.posteriors.gaussian import GaussianPosterior

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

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
    such as prices; outcomes are told without them. With `labels` [L], arms go by those in every
    call. With a `half_life`, an outcome counts for half after that many rounds.
    """

    def __init__(
        self,
        posterior: Posterior,
        acquisition: Acquisition | Callable[..., Any],
        oracle: Oracle,
        feedback: Feedback | None = None,
        *,
        weights: ArrayLike | None = None,
        labels: Iterable[Hashable] | None = None,
        half_life: float | None = None,
        seed: int | None = None,
    ) -> None:
        self._rule = as_acquisition(acquisition, posterior)
        oracle, feedback = as_oracle(oracle), as_feedback(feedback)
        self.acquisition = acquisition
        oracle.check_num_arms(posterior.num_arms)
        accepted = posterior.outcome_range.meet(self._rule.outcome_range)
        if feedback.outcome_range.ends_only and not accepted.covers(feedback.outcome_range):
            raise ValueError(f"{feedback!r} gives 0 or 1, but outcomes must be {accepted}")
        self._labels = None if labels is None else as_labels(labels, posterior.num_arms)
        self.weights = as_weights(self._in_order(weights, "weights"), posterior.num_arms)
        self.half_life = None if half_life is None else as_scale(half_life, "half_life")
        if half_life is not None:
            posterior.check_forgetting()
        accepted = accepted.meet(feedback.outcome_range)
        super().__init__(posterior, oracle, feedback, accepted, seed, self._rule.memory_size)
        self._check_parts(oracle, posterior.num_arms)

    @property
    def posterior(self) -> Posterior:
        return cast(Posterior, self._state)

    @property
    def labels(self) -> tuple[Hashable, ...] | None:
        return None if self._labels is None else self._labels.names

    def ask(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        users: int | None = None,
    ) -> Any:
        """The action to take now. Only the randomness advances.

        `available` is a mask [..., L], or with labels also those that are allowed. `features`
        [L, d] replace the arms' own for this round, and `context` [d] multiplies them entry by
        entry. A leading axis on any of the three, or a number of `users`, asks for that many
        independent actions, [users, K].
        """
        is_plain = features is None and context is None and users is None
        if is_plain and available is None and self._labels is None:
            return Learner.ask(self)
        with self.plans.lock:
            available, given = self._as_request(available, features, context)
            users = count_users(self, available, given, users)
            if is_plain and users is None:
                return self._named(Learner.ask(self, available))
            return self._read(decide(self, available, given, users))

    def tell(
        self,
        action: ArrayLike,
        outcome: ArrayLike,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
    ) -> None:
        """Learn from one round, or from a log of N rounds along one more leading axis.

        `action` is [..., K], with -1 as padding, and need not come from `ask`. `outcome` is what
        the feedback part describes. Give the `features` and `context` under which it was chosen;
        `features` may hold only the action's rows, [K, d]. If this raises, nothing has changed.
        """
        if features is None and context is None and self._labels is None:
            return Learner.tell(self, action, outcome)
        with self.plans.lock:
            if self._labels is not None:
                parts = self._labels, self.oracle, self.feedback
                action, outcome, features = numbered_round(*parts, action, outcome, features)
            if features is None and context is None:
                return Learner.tell(self, action, outcome)
            tell_in_context(self, *self._as_rounds(action, outcome), features, context)

    def add_arms(
        self,
        arms: Any = None,
        *,
        labels: Iterable[Hashable] | None = None,
        features: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        oracle: Oracle | None = None,
        **prior: Any,
    ) -> None:
        """Add N arms at the end, keeping all that has been learned.

        `arms` is their number, their labels, or their features or candidates [N, d]; the last two
        may be given by name instead. An oracle that was built for L arms must be replaced by an
        `oracle` for L + N. `prior` is what the posterior's `add_arms` takes, such as `alpha=`.
        """
        with self.plans.lock:
            self._follow_state()
            new = NewArms.check(self.posterior, self._labels, arms, labels, features)
            size = self.num_arms + new.number
            if (weights is None) != (self.weights is None):
                raise ValueError("give the new arms' weights exactly if the others have weights")
            if self.weights is not None:
                weights = new.in_order(weights, "weights")
                weights = torch.cat([self.weights, cast(Tensor, as_weights(weights, new.number))])
            oracle = _grown_oracle(self.oracle, oracle, size)
            self._check_parts(oracle, size)
            prior = {name: new.in_order(values, name) for name, values in prior.items()}
            self.posterior.add_arms(new.described, **prior)
            vars(self).update(weights=weights, oracle=oracle, _labels=new.labels, _arms_known=size)
            self._outcome_width = self.feedback.outcome_width(size)

    def chances(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        draws: int = 1000,
    ) -> Tensor:
        """Each arm's chance [L] of being in the action that `ask` would give, from `draws` trials.

        Under an oracle that chooses nodes it is each node's. Nothing changes, not even the stream.
        """
        with self.plans.lock:
            actions = self._trials(*self._as_request(available, features, context), draws)
            return inclusion(actions, self.oracle.num_choices(self.num_arms))

    def decide(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        draws: int = 1000,
    ) -> Decision:
        """What `ask` would give one user, with its arms' probabilities from `draws` more trials."""
        if self.oracle.fractional:
            raise ValueError(f"{self.oracle!r} gives amounts, which have no inclusion probability")
        with self.plans.lock:
            available, given = self._as_request(available, features, context)
            others = self._trials(available, given, draws)
            action = decide(self, available, given, None)
            chances = propensities(action, others, self.oracle.num_choices(self.num_arms))
            return Decision(self._read(action), *chances)

    def explain(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        level: float = 0.9,
        draws: int = 1000,
    ) -> pd.DataFrame:
        """Each arm's `mean`, interval (`low`, `high`), `count` and `chance` of being chosen."""
        with self.plans.lock:
            chances = self.chances(available, features, context=context, draws=draws)
            belief = self._as_request(None, features, context)[1].view(self.posterior)
            return belief_table(belief, self.oracle, chances, self.labels, level)

    def plot(
        self, ax: Axes | None = None, *, top: int = 30, level: float = 0.9, draws: int = 1000
    ) -> Axes:
        """The means and intervals of the `top` arms that are chosen most."""
        table = self.explain(level=level, draws=draws)
        weights = 1.0 if self.weights is None else self.weights.numpy()
        return plot_beliefs(table, self.oracle.sign * weights, level, top, ax)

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

    def _in_order(self, values: ArrayLike, name: str) -> ArrayLike:
        return values if self._labels is None else self._labels.in_order(values, name)

    def _as_request(
        self, available: ArrayLike, features: ArrayLike, context: ArrayLike
    ) -> tuple[ArrayLike, Given]:
        names = self.oracle.graph.labels if isinstance(self.oracle, NodeOracle) else self._labels
        if available is not None:
            available = (
                names.mask(available, "available") if names else as_numbers(available, "available")
            )
        return available, Given.check(self.posterior, self._in_order(features, "features"), context)

    def _trials(self, available: ArrayLike, given: Given, draws: int) -> Tensor:
        if self._state.batch_shape or count_users(self, available, given, None):
            raise ValueError("chances are for one posterior and one user at a time")
        self._follow_state()
        with self._stream.aside():
            return decide(self, available, given, as_count(draws, "draws"))

    def _read(self, action: Tensor) -> Any:
        return self._named(self.oracle.read_action(Port(action)))

    def _named(self, action: Any) -> Any:
        if self._labels is None or self.oracle.chooses_nodes:
            return action
        return named_action(self._labels, self.oracle, action)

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

    def _saved_arguments(self) -> dict[str, Any]:
        return super()._saved_arguments() | {"labels": self.labels}

    def __repr__(self) -> str:
        rule = getattr(self.acquisition, "__name__", None) or repr(self.acquisition)
        parts = [repr(self.posterior), rule, repr(self.oracle), repr(self.feedback)]
        weights = None if self.weights is None else [float(f"{w:g}") for w in self.weights[:4]]
        for name, values in (("weights", weights), ("labels", self.labels)):
            if values is not None:
                first = ", ".join(repr(value)[:40] for value in values[:3])
                parts.append(f"{name}=[{first}{', ...' * (len(values) > 3)}]")
        if self.half_life is not None:
            parts.append(f"half_life={self.half_life:g}")
        return f"Policy({', '.join(parts)}, t={self.t})"


def _grown_oracle(old: Oracle, new: Oracle | None, num_arms: int) -> Oracle:
    if new is None and old.num_arms is not None:
        raise ValueError(f"{old!r} is for {old.num_arms} arms; give oracle= one for all {num_arms}")
    new = old if new is None else as_oracle(new)
    if type(new) is not type(old) or new.maximize != old.maximize:
        raise ValueError(f"{new!r} is of another kind or direction than {old!r}")
    new.check_num_arms(num_arms)
    return new


def as_weights(weights: ArrayLike | None, num_arms: int) -> Tensor | None:
    """Known multipliers [L], checked. A negative one would turn optimism into pessimism."""
    if weights is None:
        return None
    weights = as_finite(weights, "weights", low=0)
    if weights.shape != (num_arms,):
        raise ValueError(f"weights has shape {weights.shape}, for {num_arms} arms")
    return owned(weights, CPU)
