"""The calls of a policy. `composition.py` has how its parts work together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition
from bayesband.backend.arrays import (
    ArrayLike,
    as_count,
    as_numbers,
)
from bayesband.backend.program import Port
from bayesband.backend.state import Change
from bayesband.composition import Composition, as_weights
from bayesband.feedback import Feedback
from bayesband.learner import Learner
from bayesband.live.asking import count_users, decide
from bayesband.live.contexts import Given, tell_in_context
from bayesband.live.explaining import Decision, belief_table, inclusion, plot_beliefs, propensities
from bayesband.live.naming import NewArms, as_labels, named_action, numbered_round
from bayesband.oracles.base import Oracle
from bayesband.oracles.nodes import NodeOracle
from bayesband.posteriors.base import Posterior

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Policy(Composition):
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
        super().__init__(posterior, acquisition, oracle, feedback, half_life, seed)
        self._labels = None if labels is None else as_labels(labels, self.num_arms)
        self.weights = as_weights(self._in_order(weights, "weights"), self.num_arms)
        self._check_parts(self.oracle, self.num_arms)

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
        with self.plans.lock, Change(self._state):
            self._follow_state()
            new = NewArms.check(self.posterior, self._labels, arms, labels, features)
            size = self.num_arms + new.number
            if (weights is None) != (self.weights is None):
                raise ValueError("give the new arms' weights exactly if the others have weights")
            if self.weights is not None:
                weights = new.in_order(weights, "weights")
                weights = torch.cat([self.weights, cast(Tensor, as_weights(weights, new.number))])
            oracle = self._grown_oracle(oracle, size)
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
