"""The calls of a policy. `composition.py` has how its parts work together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition
from bayesband.backend.program import Port
from bayesband.backend.state import Change
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.oracles.influence.nodes import NodeOracle
from bayesband.policies.asking import count_users, decide
from bayesband.policies.composition import Composition, as_weights
from bayesband.policies.edges import numbered_edges, refuse_nodes
from bayesband.policies.explain import Decision, belief_table, inclusion, plot_beliefs, propensities
from bayesband.policies.inputs import FEATURES_OF, Given, tell_in_context
from bayesband.policies.learner import Learner
from bayesband.policies.naming import NewArms, as_labels, named_action
from bayesband.posteriors.base import Posterior, as_posterior
from bayesband.validation.alignment import (
    Axis,
    beside,
    by_rows,
    in_order_of,
    is_labelled,
    row_names,
    shared_axis,
)
from bayesband.validation.arrays import ArrayLike, as_count, as_numbers
from bayesband.validation.labels import Labels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Policy(Composition):
    """Scores the arms with `acquisition` over `posterior`, and lets `oracle` choose.

    `feedback` is `SemiBandit()` by default. `weights` [L] are known multipliers of the arms' means,
    such as prices; outcomes are told without them. With `labels` [L], arms go by those in every
    call. With a `half_life`, an outcome counts for half after that many rounds.

    Parts that were built from pandas objects are matched with `labels`, or else with each other, by
    label. The posterior's arms are put in that order in place.
    """

    _labels: Labels | None = None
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
        seed: int | None = None,
    ) -> None:
        size, table = as_posterior(posterior).num_arms, Axis.of_rows(labels)
        as_oracle(oracle).check_num_arms(size)
        self._labels = None if labels is None else as_labels(labels, size)
        arms = self._labels.axis if self._labels else _arms_of(posterior, oracle, weights)
        order, oracle = posterior.order_for(arms, table), oracle.arranged(arms, table)
        super().__init__(posterior, acquisition, oracle, feedback, half_life, seed)
        self._weights = as_weights(in_order_of(weights, arms, table, "weights"), size)
        self._check_parts(oracle, size)
        self._goes_by_numbers = labels is None and not oracle.chooses_nodes
        posterior.arrange(arms, order, adopts_names=labels is None)
        posterior._serves_a_learner = True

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
        if is_plain and available is None and self._goes_by_numbers:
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
        features_of: str | None = None,
    ) -> None:
        """Learn from one round, or from a log of N rounds along one more leading axis.

        `action` is [..., K], with -1 as padding, and need not come from `ask`. `outcome` is what
        the feedback part describes. Where the oracle chooses nodes, `action` is the edges that
        were seen, as pairs of nodes or as arms.

        Give the `features` and `context` under which it was chosen. `features` has a row for every
        arm, [L, d], or for each of the action's, [K, d]. Where K = L, `features_of` must say which:
        "arms" or "action". If this raises, nothing has changed.
        """
        is_plain = features is None and context is None and features_of is None
        if is_plain and self._goes_by_numbers:
            return Learner.tell(self, action, outcome)
        if features_of is not None and (features_of not in FEATURES_OF or features is None):
            raise ValueError("features_of is 'arms' or 'action', and goes with features")
        with self.plans.lock:
            arms = self._numbered(action, outcome)
            if is_labelled(outcome):
                outcome = self._outcome_in_order(outcome, action, arms)
            if is_plain:
                return Learner.tell(self, arms, outcome)
            tell_in_context(self, action, arms, outcome, features, context, features_of)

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
        with self.plans.lock, Change(self._state):
            self._follow_state()
            others = *prior.values(), weights
            new = NewArms.check(self.posterior, self._labels, arms, labels, features, others)
            size, names = self.num_arms + new.number, self._state._arm_names
            if (weights is None) != (self._weights is None):
                raise ValueError("give the new arms' weights exactly if the others have weights")
            if self._weights is not None:
                weights = cast(Tensor, as_weights(new.in_order(weights, "weights"), new.number))
                weights = torch.cat([self._weights, weights])
            names = names and names.followed_by(new.names, new.number)
            oracle = self._grown_oracle(oracle, size)
            oracle = oracle.arranged(new.labels.axis if new.labels else names)
            prior = {name: new.in_order(values, name) for name, values in prior.items()}
            self.posterior.add_arms(new.described, **prior)
            if names is not None:
                self._state._arm_names = new.labels.axis if new.labels else names
            vars(self).update(_weights=weights, oracle=oracle, _labels=new.labels, _arms_known=size)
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
        weights = 1.0 if self._weights is None else self._weights.numpy()
        return plot_beliefs(table, self.oracle.sign * weights, level, top, ax)

    def arm_names(self, values: Any = None) -> Axis:
        return super().arm_names(values) if self._labels is None else self._labels.axis

    def _numbered(self, action: Any, outcome: Any) -> ArrayLike:
        """An action as the arms' numbers. Amounts are matched with their labels later."""
        oracle, labels = self.oracle, self._labels
        if isinstance(oracle, NodeOracle) and not self._outcome_width:
            axes = len(self._state.batch_shape)
            if (edges := numbered_edges(oracle.graph, labels, action, outcome, axes)) is not None:
                return edges
            if labels is None and not is_labelled(outcome):
                refuse_nodes(oracle, action, outcome, self._last_seeds)
        return action if labels is None or oracle.fractional else labels.indices(action)

    def _as_request(
        self, available: ArrayLike, features: ArrayLike, context: ArrayLike
    ) -> tuple[ArrayLike, Given]:
        if getattr(available, "ndim", 0) == getattr(context, "ndim", 0) == 2:
            available = beside(available, context, "available")
        names = self.oracle.graph.labels if isinstance(self.oracle, NodeOracle) else self._labels
        if available is not None and names:
            available = names.mask(available, "available")
        elif available is not None:
            available = as_numbers(self._mask_in_order(available), "available")
        if rows := row_names(features):
            features = by_rows(features, self.arm_names(rows), "features")
        return available, Given.check(self.posterior, features, context)

    def _trials(self, available: ArrayLike, given: Given, draws: int) -> Tensor:
        if self._state.batch_shape or count_users(self, available, given, None):
            raise ValueError("chances are for one posterior and one user at a time")
        self._follow_state()
        with self._stream.aside():
            return decide(self, available, given, as_count(draws, "draws"))

    def _read(self, action: Tensor) -> Any:
        return self._named(self.oracle.read_action(Port(action)))

    def _named(self, action: Any) -> Any:
        if self.oracle.chooses_nodes:
            self._last_seeds = action.tolist() if isinstance(action, Tensor) else None
        if self._labels is None or self.oracle.chooses_nodes:
            return action
        return named_action(self._labels, self.oracle, action)

    def _saved_arguments(self) -> dict[str, Any]:
        return super()._saved_arguments() | {"labels": self.labels}

    def __repr__(self) -> str:
        rule = getattr(self.acquisition, "__name__", None) or repr(self.acquisition)
        parts = [repr(self.posterior), rule, repr(self.oracle), repr(self.feedback)]
        weights = None if self._weights is None else [float(f"{w:g}") for w in self._weights[:4]]
        for name, values in (("weights", weights), ("labels", self.labels)):
            if values is not None:
                first = ", ".join(repr(value)[:40] for value in values[:3])
                parts.append(f"{name}=[{first}{', ...' * (len(values) > 3)}]")
        if self.half_life is not None:
            parts.append(f"half_life={self.half_life:g}")
        return f"Policy({', '.join(parts)}, t={self.t})"


def _arms_of(posterior: Posterior, oracle: Oracle, weights: ArrayLike) -> Axis:
    """What the arms go by where there are no labels. A graph's order of edges comes first."""
    given = (
        posterior._arm_names,
        oracle._arm_names,
        Axis.positions(posterior.num_arms),
        Axis.of_last(weights),
    )
    graph = getattr(oracle, "graph", None)
    edges = [graph.axis_for(axis) for axis in given if axis] if graph else []
    return cast(Axis, shared_axis(*edges, *given))
