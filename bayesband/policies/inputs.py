"""A learner's boundary: labels, names of columns, logs and many users become plain arrays here."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.parts.contexts import asked_contexts
from bayesband.policies.features import by_feature
from bayesband.policies.learner import Learner, Request
from bayesband.validation.alignment import (
    beside,
    by_last,
    by_rows,
    by_slot,
    is_labelled,
    row_names,
    without_labels,
)
from bayesband.validation.arrays import (
    ArrayLike,
    as_count,
    as_finite,
    as_indices,
    as_numbers,
    as_rounds,
    padded,
)
from bayesband.validation.labels import Labels


def as_request(
    learner: Learner,
    available: ArrayLike,
    features: ArrayLike = None,
    context: ArrayLike = None,
    users: int | None = None,
    labels: Labels | None = None,
) -> Request:
    """The arguments of `ask`. `labels` are those of what a mask runs over."""
    state: Any = learner._state
    if available is None and users is None and learner.takes_features and not state.batch_shape:
        # One user's plain arrays, for which all that follows would cost a fifth of the call.
        if context is None and _is_plain(features, state.num_arms, state.num_features):
            return Request(None, features[None])
        if features is None and _is_plain(context, state.num_features):
            return Request(None, None, as_finite(context, "context")[None])
    batch, counts = state.batch_shape, {as_count(users, "users")} if users is not None else set()

    def as_rows(array: Any, name: str, *last: int) -> Any:
        lead = tuple(array.shape[: -len(last)])
        if tuple(array.shape[-len(last) :]) != last or not (
            lead in ((), batch) or (not batch and len(lead) == 1)
        ):
            needed = f"{list(last)} or {[*(batch or ['users']), *last]}".replace("'", "")
            raise ValueError(f"{name} has shape {tuple(array.shape)}, but {needed} is needed")
        counts.update(() if batch else lead)
        return array.reshape(-1, *last) if len(lead) != 1 else array

    if available is not None:
        if getattr(available, "ndim", 0) == getattr(context, "ndim", 0) == 2:
            available = beside(available, context, "available")
        if labels is None and is_labelled(available):
            available = by_last(available, learner._arm_axis(available), "available")
        available = (
            labels.mask(available, "available") if labels else as_numbers(available, "available")
        )
        counts.update(available.shape[:1] if available.ndim == 2 and not batch else ())
    if learner.takes_context:
        refuse_features(state, features)
        if context is not None:
            context = asked_contexts(state, context, keep_sparse=not batch)
            context = as_rows(context, "context", state.context_size)
    elif features is not None or context is not None:
        if not learner.takes_features:
            state.require({"features"}, "features= or context=")
        if is_labelled(features) or is_labelled(context):
            if rows := row_names(features):
                features = by_rows(features, learner._arm_axis(rows), "features")
            _, features, context = by_feature(state, features, context)
    if features is not None:
        is_ready = isinstance(features, Tensor) and features.is_floating_point()
        features = features.detach() if is_ready else as_numbers(features, "features")
        features = as_rows(features, "features", state.num_arms, state.num_features)
    if context is not None and not learner.takes_context:
        context = as_rows(as_finite(context, "context"), "context", state.num_features)
    if batch and counts:
        raise ValueError("a batch of posteriors serves one user each; leave out users=")
    if len(counts) > 1 or 0 in counts:
        raise ValueError(
            f"the arguments are for different or no numbers of users: {sorted(counts)}"
        )
    if available is not None:
        available = learner.oracle.as_available(available, (*(counts or batch), state.num_arms))
        available = available.reshape(-1, available.shape[-1])
    return Request(available, features, context, counts.pop() if counts else None)


def _is_plain(values: ArrayLike, *shape: int) -> bool:
    return type(values) is np.ndarray and values.shape == shape and values.dtype.kind == "f"


def refuse_features(state: Any, features: ArrayLike) -> None:
    if features is not None:
        raise ValueError(
            f"{type(state).__name__} takes no features round by round; give the user's as "
            "context=, and the arms' to its constructor"
        )


def as_told(
    learner: Learner, action: Any, outcome: Any, arms: ArrayLike = None, name: str = "outcome"
) -> tuple[np.ndarray, np.ndarray]:
    """The arguments of `tell`, as [runs, N, K] and [runs, N, M].

    `arms` is the action by number, if the caller gave it in some other way.
    """
    state, oracle, width = learner._state, learner.oracle, learner._outcome_width
    arms = action if arms is None else arms
    if name == "counts" and learner.feedback.outcome_size:
        width = 1  # however many numbers an outcome has, it is of one round
    if is_labelled(outcome):
        outcome = outcome_in_order(learner, outcome, action, arms, name)
    if oracle.fractional:
        arms = by_last(arms, learner._arm_axis(arms), "action") if is_labelled(arms) else arms
        action, given = oracle.as_action(arms, state.num_arms), as_numbers(outcome, name)
    else:
        try:
            action, given = as_indices(arms, "action"), as_numbers(outcome, name)
        except ValueError:
            action, given = _as_ragged_log(arms, outcome, width, name)
    is_flat = not (width or state.batch_shape or oracle.chooses_nodes)
    if action.ndim == 1 and action.shape == given.shape and action.size and is_flat:
        return action[None, None], given[None, None]
    outcome = given[..., None] if width == 1 and given.ndim < action.ndim else given
    actions = as_rounds(action, state.batch_shape, "action")
    outcomes = as_rounds(outcome, state.batch_shape, name)
    if outcomes.shape != (actions.shape if width is None else (*actions.shape[:2], width)):
        takes = (
            f"{width} number{'s' * (width > 1)}"
            if width
            else "one value for each arm of the action"
        )
        takes = "one value for every arm, chosen or not" if width == state.num_arms > 1 else takes
        raise ValueError(
            f"action has shape {action.shape}, but {name} has shape {given.shape}; "
            f"{learner.feedback!r} takes {takes}"
        )
    # Choosing nothing is a round too. Cascades are of every length, so they share a few plans.
    slots = actions.shape[2]
    if slots == 0 or oracle.chooses_nodes:
        padding = (0, 0), (0, 0), (0, (1 << slots.bit_length()) - slots)
        actions = np.pad(actions, padding, constant_values=-1)
        outcomes = outcomes if width else np.pad(outcomes, padding)
    return actions, outcomes


def as_counts_told(
    learner: Learner, action: Any, counts: Any, arms: ArrayLike, outcomes: np.ndarray
) -> np.ndarray:
    """How many outcomes each of `outcomes` [runs, N, M] is the mean of, as [runs, N, M or 1]."""
    if not learner.feedback.takes_counts:
        raise ValueError(
            f"counts= does not work with {learner.feedback!r}: what was seen of a list depends on "
            "each user's own clicks, which a mean has lost. Tell the lists one by one, or tell "
            "each item's clicks / views under SemiBandit()"
        )
    learner._state._require_counts()  # type: ignore[attr-defined]
    shape = None
    if not is_labelled(counts):
        with suppress(ValueError):  # rounds of different lengths
            shape = as_numbers(counts, "counts").shape
    if shape == () or (shape == (outcomes.shape[1], 1) and len(outcomes) == 1):
        width = 1 if learner.feedback.outcome_size else outcomes.shape[2]
        return np.broadcast_to(as_numbers(counts, "counts"), (*outcomes.shape[:2], width))
    return as_told(learner, action, counts, arms, "counts")[1]


def outcome_in_order(
    learner: Learner, outcome: Any, action: Any, arms: ArrayLike, name: str = "outcome"
) -> ArrayLike:
    """Numbers by position, for the `arms` that the caller gave as `action`."""
    names, is_log = learner._arm_axis(outcome), getattr(action, "ndim", 0) == 2
    if learner.feedback.outcome_size:
        outcome = beside(outcome, action, name) if is_log else outcome
    elif learner.feedback.reveals_all or learner.oracle.fractional:
        outcome = by_last(outcome, names, name)
        if is_log and getattr(outcome, "ndim", 0) == 2:
            outcome = beside(outcome, action, name)
    else:
        arms = np.atleast_1d(as_indices(padded(arms, -1), "action"))
        outcome = by_slot(outcome, action, arms, names, name)
    return without_labels(outcome, name)


def _as_ragged_log(
    action: Any, outcome: Any, width: int | None, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Rounds of different lengths. A missing outcome becomes NaN, which is refused later."""
    arms = as_indices(padded(action, -1), "action")
    values = as_numbers(outcome if width else padded(outcome, np.nan), name)
    if (
        arms.shape == values.shape
        and not width
        and (stray := (arms == -1) & ~np.isnan(values)).any()
    ):
        raise ValueError(
            f"round {np.argwhere(stray)[0, 0]} has more {name.removesuffix('s')}s than arms"
        )
    return arms, values
