"""A caller's `features=` and `context=`, checked, for `ask` and for `tell`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor, check_size, owned
from bayesband.backend.program import Port, Program
from bayesband.backend.state import Change
from bayesband.feedback import FullInformation
from bayesband.parts.observations import Intake
from bayesband.policies.learner import Learner
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.linear.coefficients import CoefficientPosterior
from bayesband.posteriors.linear.context import Context
from bayesband.validation.alignment import (
    Axis,
    beside,
    by_last,
    by_rows,
    by_slot,
    is_labelled,
    row_names,
    shared_axis,
    without_labels,
)
from bayesband.validation.arrays import (
    ArrayLike,
    as_finite,
    as_indices,
    as_numbers,
    broadcast,
    check_arms,
    padded,
)

FEATURES_OF = "arms", "action"


def with_features(posterior: object) -> CoefficientPosterior:
    if not isinstance(posterior, CoefficientPosterior):
        raise ValueError(
            f"{type(posterior).__name__} takes no features or context; "
            "use BayesianLinear or BayesianLogistic"
        )
    return posterior


def by_feature(
    posterior: Posterior, features: ArrayLike, context: ArrayLike
) -> tuple[Axis | None, ArrayLike, ArrayLike]:
    """Both with their columns in the posterior's order, and the names of that order.

    A posterior that was built from an array has no names until it is told a table.
    """
    names = shared_axis(posterior._feature_names, Axis.of_last(features), Axis.of_last(context))
    return names, by_last(features, names, "features"), by_last(context, names, "context")


class Given(NamedTuple):
    """What one `ask` was given. Each has a first axis of 1, or of one row for each user or run."""

    features: np.ndarray | Tensor | None  # [., L, d], not copied and not yet checked for NaN
    scales: np.ndarray | None  # [., d]
    users: set[int]
    """The numbers of users that their shapes imply."""

    @classmethod
    def check(cls, posterior: Posterior, features: ArrayLike, context: ArrayLike) -> Given:
        if features is None and context is None:
            return cls(None, None, set())
        size, users = with_features(posterior).num_features, set[int]()
        if is_labelled(features) or is_labelled(context):
            _, features, context = by_feature(posterior, features, context)

        def as_rows(array: ArrayLike, name: str, *last: int) -> ArrayLike:
            batch, lead = posterior.batch_shape, tuple(array.shape[: -len(last)])
            fits = lead in ((), batch) or (not batch and len(lead) == 1)
            if tuple(array.shape[-len(last) :]) != last or not fits:
                one, many = list(last), [*(batch or ["users"]), *last]
                needed = f"{one} or {many}".replace("'", "")
                raise ValueError(f"{name} has shape {tuple(array.shape)}, but {needed} is needed")
            users.update(() if batch else lead)
            return array.reshape(-1, *last) if len(lead) != 1 else array

        if features is not None:
            is_ready = isinstance(features, Tensor) and features.is_floating_point()
            features = features.detach() if is_ready else as_numbers(features, "features")
            features = as_rows(features, "features", posterior.num_arms, size)
        if context is not None:
            context = as_rows(as_finite(context, "context"), "context", size)
        return cls(features, context, users)

    def view(self, posterior: Posterior) -> Posterior:
        """The belief of one user in this context."""
        if self.features is None and self.scales is None:
            return posterior
        scales = owned(np.zeros((1, 0)) if self.scales is None else self.scales, posterior.device)
        context = Context(self.features_for(slice(None), posterior.device), scales)
        return with_features(posterior).plan_view(Program(1, posterior.device), context)

    def features_for(self, rows: slice, device: torch.device) -> Tensor | None:
        """As a product takes them: in float32 or float64, and one row if all are views of it."""
        features = self.features
        if features is None:
            return None
        step = features.stride(0) if isinstance(features, Tensor) else features.strides[0]
        features = features[:1] if len(features) == 1 or step == 0 else features[rows]
        features = features if isinstance(features, Tensor) else as_tensor(features)
        return features.to(
            device, torch.float32 if features.dtype == torch.float32 else torch.float64
        )


def tell_in_context(
    policy: Learner,
    action: Any,
    arms: ArrayLike,
    outcome: ArrayLike,
    features: ArrayLike,
    context: ArrayLike,
    features_of: str | None,
) -> None:
    """Learn from `arms`, which the caller gave as `action`, under the policy's lock."""
    model, names = with_features(policy.state), None
    actions, outcomes = policy._as_rounds(arms, outcome)
    sees_all = policy.oracle.fractional or isinstance(policy.feedback, FullInformation)
    if sees_all and features_of == "action":
        raise ValueError("this outcome tells of every arm, so give every arm's features")
    if is_labelled(features) or is_labelled(context):
        features, features_of = _rows_in_order(
            policy, features, action, arms, "arms" if sees_all else features_of
        )
        names, features, context = by_feature(model, features, context)
        if getattr(action, "ndim", 0) == getattr(context, "ndim", 0) == 2:
            context = beside(context, action, "context")
    arms = actions
    if sees_all:
        arms = np.broadcast_to(np.arange(policy.num_arms), (*actions.shape[:2], policy.num_arms))
    if features is not None:
        features = as_numbers(without_labels(features, "features"), "features")
    if features_of is None and not sees_all and _could_list_either(policy, arms, features):
        rows, others = (_rows_told(model, arms, features, context, it) for it in FEATURES_OF)
        if not np.array_equal(rows, others):
            raise ValueError(
                f"features has {policy.num_arms} rows, which could be one for each arm or one for "
                "each slot of the action; say which, with features_of='arms' or 'action'"
            )
    else:
        rows = _rows_told(model, arms, features, context, features_of)

    def build() -> tuple[Intake, Port]:
        port = Port(allocate(rows.shape, policy.device))
        return policy.build_tell(actions.shape, port.tensor.flatten(1, 2)), port

    if actions.shape[1]:
        intake, port = policy.plans.get((policy, "rows", actions.shape), build, size=rows.size)
        port.write(rows)
        if names is None or names is model._feature_names:
            return intake(actions, outcomes)
        with Change(model):
            intake(actions, outcomes)
            model._feature_names = names


def _rows_in_order(
    policy: Learner, features: Any, action: Any, arms: ArrayLike, features_of: str | None
) -> tuple[Any, str | None]:
    """Rows that go by label, and so say whose they are, are put in order. Others stay."""
    if (given := row_names(features)) is None:
        return features, features_of
    names = policy.arm_names(given)
    if features_of == "arms":
        return by_rows(features, names, "features"), features_of
    played = np.atleast_1d(as_indices(padded(arms, -1), "action"))
    first = played[0] if played.ndim > 1 and len(played) else played
    if features_of is None and len(given.names) != policy.num_arms:
        features_of = "action"
    elif features_of is None and given.has_labels:
        is_own_table = hasattr(action, "iloc") and given.is_same(Axis.of_rows(action))
        is_as_played = not names.has_labels and given.equals(Axis(first.tolist()))
        if is_own_table or is_as_played:
            features_of = "action"
        elif names.has_same_names(given):
            features_of = "arms"
    if features_of != "action":
        return by_rows(features, names, "features"), features_of
    if played.ndim > 1 and not isinstance(features, list | tuple):
        return features, features_of
    return by_slot(features, action, played, names, "features"), features_of


def _could_list_either(policy: Learner, arms: np.ndarray, features: np.ndarray | None) -> bool:
    size = policy.num_arms
    if features is None or features.ndim < 2 or features.shape[-2] != size:
        return False
    # A cascade's edges have been padded, so only their number says how many were listed.
    is_as_wide = arms.shape[2] == size and not policy.oracle.chooses_nodes
    is_as_long = arms.shape[2] >= size and (arms[..., size - 1] >= 0).any()
    return bool(is_as_wide or (is_as_long and (arms[..., size:] < 0).all()))


def _rows_told(
    model: CoefficientPosterior,
    arms: np.ndarray,
    table: np.ndarray | None,
    context: ArrayLike,
    features_of: str | None,
) -> np.ndarray:
    """The features [runs, N, M, d] that `arms` [runs, N, M] had. Those of other arms are not read.

    `table` holds a row for every arm or for each of the M, in one round or in each.
    """
    (_, rounds, slots), batch, size = arms.shape, model.batch_shape, model.num_features
    check_arms(arms, model.num_arms)
    check_size((*arms.shape, size), model.device)

    def by_run(array: np.ndarray) -> np.ndarray:
        return array.reshape(rounds, model.runs, *array.shape[1 + len(batch) :]).swapaxes(0, 1)

    if table is None:
        rows = model.features_of(arms.clip(0))
    else:
        shape, listed = table.shape, table.shape[-2] if table.ndim > 1 else -1
        if listed == 0 and (arms < 0).all():
            return np.zeros((*arms.shape, size))
        is_by_slot = features_of == "action" if features_of else listed != model.num_arms
        if is_by_slot and 0 < listed < slots and (arms[..., listed:] < 0).all():
            # Padding needs no rows.
            table = np.pad(table, [*[(0, 0)] * (table.ndim - 2), (0, slots - listed), (0, 0)])
            listed = slots
        if listed != (slots if is_by_slot else model.num_arms) or table.shape[-1] != size:
            raise ValueError(
                f"features has shape {shape}, but {size} numbers are needed for each "
                f"of the {model.num_arms} arms, or for each arm of the action"
            )
        if table.ndim == 2 and not is_by_slot:
            rows = table[arms]
        else:
            table = broadcast(table, (rounds, *batch, listed, size), "features")
            if not is_by_slot:
                *places, _ = np.indices((rounds, *batch, 1), sparse=True)
                table = table[(*places, arms.swapaxes(0, 1).reshape(rounds, *batch, slots))]
            rows = by_run(table)
    if arms.min(initial=0) < 0:
        rows = np.where(arms[..., None] >= 0, rows, 0.0)
    rows = as_finite(rows, "features")
    if context is None:
        return rows
    scales = broadcast(as_finite(context, "context"), (rounds, *batch, size), "context")
    return as_finite(rows * by_run(scales)[:, :, None], "features times context")
