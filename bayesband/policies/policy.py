"""How a posterior, an acquisition, an oracle and a kind of feedback make one round."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round, as_acquisition
from bayesband.backend.arrays import owned
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.state import Change
from bayesband.feedback import Feedback, as_feedback
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.parts.contexts import learn_in_contexts, missing_context
from bayesband.parts.observations import Played
from bayesband.policies.companions import WithCompanions
from bayesband.policies.edges import numbered_edges, refuse_nodes
from bayesband.policies.explain import (
    Decision,
    inclusion,
    plot_posterior,
    posterior_table,
    propensities,
)
from bayesband.policies.features import as_features_told
from bayesband.policies.fit import arms_of, check_parts, oracle_for
from bayesband.policies.inputs import as_counts_told, as_request, as_told, refuse_features
from bayesband.policies.learner import NO_REQUEST, Request, features_for
from bayesband.policies.new_arms import NewArms
from bayesband.posteriors.base import Posterior, as_posterior
from bayesband.posteriors.conjugate.restarts import GLR
from bayesband.posteriors.linear.context import Context
from bayesband.validation.alignment import Axis, in_order_of, is_labelled
from bayesband.validation.arrays import ArrayLike, Range, arms_left, as_count, as_scale, as_weights
from bayesband.validation.labels import Labels, as_labels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Policy(WithCompanions):
    """A combinatorial bandit policy: it scores the arms, lets an oracle choose, and learns.

    Parts that do not fit together are refused here. Parts that were built from pandas objects are
    matched with `labels`, or else with each other, by label; the posterior's arms are put in that
    order in place.

    Args:
        posterior: Over the means of L arms, with the batch shape `...`. It is updated in place.
        acquisition: An `Acquisition`, or a function `(posterior, *, t, maximize, generator)` that
            gives scores [..., L].
        oracle: Chooses the best feasible action for the scores.
        feedback: What an outcome tells about the arms; by default `SemiBandit()`.
        weights: Known multipliers [L] of the arms' means, such as prices. Outcomes are told
            without them.
        labels: The arms' ids [L], by which they then go in every call.
        half_life: An outcome counts for half after this many rounds.
        restarts: A `GLR` test, which starts an arm anew once its mean has changed.
        seed: Starts its random stream; by default the system's entropy does.

    Examples:
        >>> parts = bb.BetaBernoulli(3), bb.Greedy(), bb.TopK(2), bb.Cascade()
        >>> policy = bb.Policy(*parts, labels=["a", "b", "c"])
        >>> policy.tell(["a", "b"], [0, 1])
        >>> policy.ask()
        ['b', 'c']
    """

    _state: Posterior
    _rule: Acquisition
    _last_seeds: Any = None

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
        restarts: GLR | None = None,
        seed: int | None = None,
    ) -> None:
        size, table = as_posterior(posterior).num_arms, Axis.of_rows(labels)
        as_oracle(oracle).check_num_arms(size)
        self._labels: Labels | None = None if labels is None else as_labels(labels, size)
        arms = self._labels.axis if self._labels else arms_of(posterior, oracle, weights)
        order, oracle = posterior.order_for(arms, table), oracle.arranged(arms, table)
        rule, feedback = as_acquisition(acquisition, posterior), as_feedback(feedback)
        self._learnable = accepted = posterior.outcome_range.meet(
            Range.between(rule.outcome_range, "outcome_range")
        )
        told = Range.between(feedback.outcome_range, "outcome_range")
        if not hasattr(feedback, "observe"):  # then outcomes reach the posterior as they are told
            if told.ends_only and not accepted.covers(told):
                raise ValueError(f"{feedback!r} gives 0 or 1, but outcomes must be {accepted}")
            told = told.meet(accepted)
        super().__init__(posterior, oracle, feedback, told, seed, rule)
        self.acquisition = acquisition
        self.half_life = None if half_life is None else as_scale(half_life, "half_life")
        self._weights = as_weights(in_order_of(weights, arms, table, "weights"), size)
        check_parts(self, oracle, size)
        self._start_companions(restarts)
        self.uses_its_oracle = not rule.chooses_action
        self.takes_features = "features" in posterior.supports
        self.takes_context = "context" in posterior.supports
        self._goes_by_numbers = labels is None and not oracle.chooses_nodes
        posterior.arrange(arms, order, adopts_names=labels is None)
        posterior._serves_a_learner = True

    @property
    def posterior(self) -> Posterior:
        """The posterior itself, as it has learned so far."""
        return self._state

    @property
    def weights(self) -> Tensor | None:
        """A copy of the known multipliers of the arms' means, [L], if there are any."""
        return None if self._weights is None else self._weights.clone()

    @property
    def labels(self) -> tuple[Hashable, ...] | None:
        """The arms' ids [L], if they have any."""
        return None if self._labels is None else self._labels.names

    # One round. Live calls, `simulate` and `replay` all run these two plans.

    def plan_ask(
        self,
        program: Program,
        available: Tensor,
        context: Context | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        """The action [runs, K] among the `available` arms, in a `context`. With a `stream` of their
        own, the program's runs are users who share one posterior."""
        posterior: Any = self._state
        if self.takes_context and (context is None or not context.scales.numel()):
            raise missing_context(posterior)
        t = self._t
        if program.runs != len(t):
            t = program.buffer()
            program.dense(lambda: t.copy_(self._t))
        now = Round(t, self.oracle.maximize, stream or self._stream, self._weights, self._arm_axis)
        now = now._replace(oracle=self.oracle, sees_totals=self.feedback.is_total)
        now = self._informed(now)
        posterior = posterior if context is None else posterior.plan_at(program, context)
        return self._rule.plan_action(program, posterior, self.oracle, now, available)

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        posterior: Any = self._state
        if self.takes_context and played.features is None:
            raise missing_context(posterior)
        accepted = self._learnable if played.counts is None else self._learnable.of_means
        seen = self._observer.plan_observe(program, played, outcome, posterior.num_arms, accepted)
        seen = seen.counted(program, played.counts)
        keep = 1.0 if self.half_life is None else 0.5 ** (1 / self.half_life)
        self._plan_teaching(program, seen, outcome.shape[1], keep)
        if self._correlation is not None:
            posterior.plan_note_correlation(program, seen, outcome.shape[1])

    # The calls.

    def ask(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        users: int | None = None,
    ) -> Any:
        """The action to take now. Only the randomness advances.

        A leading axis on any of the first three arguments asks for one action for each user.

        Args:
            available: A mask [..., L], or with labels also those that are allowed.
            features: [..., L, d], in place of the arms' own for this round.
            context: [..., c], for a posterior that depends on one. For another with features it
                is [..., d], and multiplies them entry by entry.
            users: How many independent actions.

        Returns:
            The arms [..., K] or [users, K] as the oracle gives them, or lists of their labels.
        """
        with self._state.plans.lock:
            request = NO_REQUEST
            if not (available is None and features is None and context is None and users is None):
                request = as_request(self, available, features, context, users, self._mask_labels)
            read = self.oracle.read_action if self._goes_by_numbers else self._read_named
            return self._ask(self.plan_ask, request, read)

    def tell(
        self,
        action: ArrayLike,
        outcome: ArrayLike,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        counts: ArrayLike | None = None,
        features_of: str | None = None,
    ) -> None:
        """Learn from one round, or from a log of N rounds along one more leading axis.

        If this raises, nothing has changed.

        Args:
            action: [..., K], with -1 as padding; it need not come from `ask`. Where the oracle
                chooses nodes, it is the edges that were seen, as pairs of nodes or as arms.
            outcome: As the feedback describes; by default a value for each arm, [..., K].
            features: Those under which it was chosen: a row for every arm, [..., L, d], or for
                each of the action's, [..., K, d].
            context: That under which it was chosen, as for `ask`. A flat list of N arms with N
                contexts is a log of single picks.
            counts: Each outcome is the mean of this many, as clicks / impressions is of the
                impressions; one number, or given as the outcome is. With 0 it is skipped.
            features_of: "arms" or "action", to say which of the two where K = L.
        """
        state = self._state
        with state.plans.lock:
            arms = action if self._goes_by_numbers else self._numbered(action, outcome)
            actions, outcomes = as_told(self, action, outcome, arms)
            if counts is not None:
                counts = as_counts_told(self, action, counts, arms, outcomes)
            if features is None and context is None and features_of is None:
                return self._tell(actions, outcomes, counts)
            if self.takes_context:
                refuse_features(state, features_of if features is None else features)
                told = actions, outcomes, counts
                is_by_slot = not (self._outcome_width or self.oracle.fractional)
                return learn_in_contexts(state, context, action, told, self._tell, is_by_slot)
            rows, names = as_features_told(
                self, action, arms, actions, features, context, features_of
            )
            if names is state._feature_names:
                return self._tell(actions, outcomes, counts, rows)
            with Change(state):
                self._tell(actions, outcomes, counts, rows)
                state._feature_names = names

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

        Args:
            arms: Their number, their labels, or their features.
            labels: Their ids [N], exactly if the others have labels.
            features: Their features or candidates [N, d], if the posterior has such.
            weights: Their multipliers [N], exactly if the others have weights.
            oracle: One for L + N arms, if the present one was built for L.
            **prior: What the posterior's `add_arms` takes, such as `alpha=`.
        """
        with self._state.plans.lock, Change(self._state):
            self._follow_state()
            self._state.require({"add_arms"}, "add_arms")
            others = *prior.values(), weights
            new = NewArms.check(self.posterior, self._labels, arms, labels, features, others)
            size, names = self.num_arms + new.number, self._state._arm_names
            if (weights is None) != (self._weights is None):
                raise ValueError("give the new arms' weights exactly if the others have weights")
            if self._weights is not None:
                weights = cast(Tensor, as_weights(new.in_order(weights, "weights"), new.number))
                weights = torch.cat([self._weights, weights])
            names = names and names.followed_by(new.names, new.number)
            oracle = oracle_for(self, oracle, size)
            oracle = oracle.arranged(new.labels.axis if new.labels else names)
            prior = {name: new.in_order(values, name) for name, values in prior.items()}
            companions = self._companions_for(oracle, range(self.num_arms), new.number)
            self.posterior.add_arms(new.described, **prior)
            vars(self).update(companions)
            if names is not None:
                self._state._arm_names = new.labels.axis if new.labels else names
            self._take_arms(new.labels, weights, oracle)

    def remove_arms(self, arms: Any, *, oracle: Oracle | None = None) -> None:
        """Take arms out for good, keeping what their outcomes have taught of the others.

        The others keep their order and labels, and are numbered anew from 0. So without labels,
        tell any late feedback first. With labels, feedback for a removed arm raises a `KeyError`.

        Args:
            arms: Their labels, or their numbers if there are no labels.
            oracle: One for the arms that are left, if the present one was built for L.
        """
        state = self._state
        with state.plans.lock, Change(state):
            self._follow_state()
            state.require({state._word_for_removing}, "remove_arms")
            labels, weights = self._labels, self._weights
            if labels is not None:
                arms = labels.indices([arms] if arms in labels else arms)
            kept = arms_left(arms, self.num_arms)
            if oracle is None and len(kept) == self.num_arms:
                return
            labels = labels and as_labels(labels.axis.at(kept).names, len(kept))
            names = labels.axis if labels else state._arm_names and state._arm_names.at(kept)
            oracle = oracle_for(self, oracle, len(kept)).arranged(names)
            companions = self._companions_for(oracle, kept)
            state.remove_arms(np.delete(np.arange(self.num_arms), kept))
            vars(self).update(companions)
            state.plans.clear()
            self._take_arms(labels, None if weights is None else weights[kept], oracle)

    def chances(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        draws: int = 1000,
    ) -> Tensor:
        """Each arm's probability [L] of being in the action that `ask` would give.

        Under an oracle that chooses nodes it is each node's. Nothing changes, not even the stream.

        Args:
            available, features, context: As for `ask`, for one user.
            draws: How many trial actions the estimate is from.
        """
        with self._state.plans.lock:
            _, actions = self._trials(available, features, context, draws)
            return inclusion(actions, self.oracle.num_choices(self.num_arms))

    def decide(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        draws: int = 1000,
    ) -> Decision:
        """What `ask` would give, with the propensities [K] that off-policy estimators need.

        Args:
            available, features, context: As for `ask`, for one user.
            draws: How many more trial actions the propensities are from.
        """
        if self.oracle.fractional:
            raise ValueError(f"{self.oracle!r} gives amounts, which have no inclusion probability")

        def read(action: Port) -> Decision:
            width = self.oracle.num_choices(self.num_arms)
            return Decision(self._read_named(action), *propensities(action.tensor, others, width))

        with self._state.plans.lock:
            request, others = self._trials(available, features, context, draws)
            return self._ask(self.plan_ask, request, read)

    def explain(
        self,
        available: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        context: ArrayLike | None = None,
        level: float = 0.9,
        draws: int = 1000,
    ) -> pd.DataFrame:
        """Each arm's `mean`, interval (`low`, `high`), `count` and `chance` of being chosen.

        Args:
            available, features, context: As for `ask`, for one user.
            level: The intervals' probability.
            draws: As for `chances`.
        """
        posterior: Any = self._state
        with posterior.plans.lock:
            request, actions = self._trials(available, features, context, draws)
            if features is not None or context is not None:
                table = (
                    None
                    if request.features is None
                    else features_for(request.features, slice(None), self.device)
                )
                scales = owned(
                    np.zeros((1, 0)) if request.context is None else request.context, self.device
                )
                posterior = posterior.plan_at(Program(1, self.device), Context(table, scales))
            chosen = inclusion(actions, self.oracle.num_choices(self.num_arms))
            return posterior_table(posterior, self.oracle, chosen, self.labels, level)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        top: int = 30,
        context: ArrayLike | None = None,
        level: float = 0.9,
        draws: int = 1000,
    ) -> Axes:
        """Plot the means and intervals of the arms that are chosen most.

        Args:
            ax: Where to draw; by default a new figure.
            top: How many arms.
            context, level, draws: As for `explain`.
        """
        table = self.explain(context=context, level=level, draws=draws)
        weights = 1.0 if self._weights is None else self._weights.numpy()
        return plot_posterior(table, self.oracle.sign * weights, level, top, ax)

    def _trials(
        self, available: Any, features: Any, context: Any, draws: int
    ) -> tuple[Request, Tensor]:
        request = as_request(self, available, features, context, None, self._mask_labels)
        if request.users == 1:  # a table of one row
            request = request._replace(users=None)
        if self._state.batch_shape or request.users:
            raise ValueError("chances are for one posterior and one user at a time")
        self._follow_state()
        with self._stream.aside():
            trials = request._replace(users=as_count(draws, "draws"))
            return request, self._ask(self.plan_ask, trials, lambda actions: actions.tensor)

    # Labels and nodes.

    def _take_arms(self, labels: Labels | None, weights: Tensor | None, oracle: Oracle) -> None:
        """Follow a posterior whose arms have just been changed through this policy."""
        vars(self).update(_labels=labels, _weights=weights, oracle=oracle)
        self._arms_known, self._removals_known = self.num_arms, self._state._removals
        self._outcome_width = self.feedback.outcome_width(self.num_arms)

    def _arm_axis(self, values: Any = None) -> Axis:
        return super()._arm_axis(values) if self._labels is None else self._labels.axis

    @property
    def _mask_labels(self) -> Labels | None:
        return vars(self.oracle)["graph"].labels if self.oracle.chooses_nodes else self._labels

    def _numbered(self, action: Any, outcome: Any) -> ArrayLike:
        """An action as the arms' numbers. Amounts are matched with their labels later."""
        oracle: Any = self.oracle
        labels, axes = self._labels, len(self._state.batch_shape)
        if oracle.chooses_nodes and not self._outcome_width:
            if (edges := numbered_edges(oracle.graph, labels, action, outcome, axes)) is not None:
                return edges
            if labels is None and not is_labelled(outcome):
                refuse_nodes(oracle, action, outcome, self._last_seeds)
        return action if labels is None or oracle.fractional else labels.indices(action)

    def _read_named(self, port: Port) -> Any:
        action = self.oracle.read_action(port)
        if self.oracle.chooses_nodes:
            self._last_seeds = action.tolist() if isinstance(action, Tensor) else None
        elif self._labels is not None:
            return (self._labels.amounts if self.oracle.fractional else self._labels.listed)(action)
        return action

    def _saved_arguments(self) -> dict[str, Any]:
        return super()._saved_arguments() | {"labels": self.labels}

    def __repr__(self) -> str:
        parts = [repr(part) for part in (self.posterior, self._rule, self.oracle, self.feedback)]
        weights = None if self._weights is None else [float(f"{w:g}") for w in self._weights[:4]]
        for name, values in (("weights", weights), ("labels", self.labels)):
            if values is not None:
                first = ", ".join(repr(value)[:40] for value in values[:3])
                parts.append(f"{name}=[{first}{', ...' * (len(values) > 3)}]")
        if self.half_life is not None:
            parts.append(f"half_life={self.half_life:g}")
        if self.restarts is not None:
            parts.append(f"restarts={self.restarts!r}")
        return f"Policy({', '.join(parts)}, t={self.t})"
