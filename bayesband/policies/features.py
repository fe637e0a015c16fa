"""The features under which rounds were played, in each of the ways that `tell` takes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesband.backend.arrays import check_size
from bayesband.policies.learner import Learner
from bayesband.posteriors.linear.coefficients import CoefficientPosterior
from bayesband.validation.alignment import (
    Axis,
    beside,
    by_rows,
    by_slot,
    is_labelled,
    row_names,
    shared_axis,
)
from bayesband.validation.arrays import (
    ArrayLike,
    as_finite,
    as_indices,
    as_numbers,
    broadcast,
    check_arms,
    is_sparse,
    padded,
)
from bayesband.validation.encoding import Encoding, encoded

FEATURES_OF = "arms", "action"


def as_features_told(
    policy: Learner,
    action: Any,
    arms: ArrayLike,
    rounds: np.ndarray,
    features: ArrayLike,
    context: ArrayLike,
    features_of: str | None,
) -> tuple[np.ndarray, Axis | None]:
    """The features [runs, N, M, d] of the arms that were seen, and the names of their columns.

    `action` is as the caller gave it, `arms` is that by number, and `rounds` is [runs, N, K].
    """
    model: Any = policy._state
    if features_of is not None and (features_of not in FEATURES_OF or features is None):
        raise ValueError("features_of is 'arms' or 'action', and goes with features")
    if not policy.takes_features:
        model.require({"features"}, "features= or context=")
    names, sees_all = model._feature_names, policy.oracle.fractional or policy.feedback.reveals_all
    if sees_all and features_of == "action":
        raise ValueError("this outcome tells of every arm, so give every arm's features")
    if is_labelled(features) or is_labelled(context):
        features, features_of = _rows_in_order(
            policy, features, action, arms, "arms" if sees_all else features_of
        )
        if getattr(action, "ndim", 0) == getattr(context, "ndim", 0) == 2:
            context = beside(context, action, "context")
        names, features, context = by_feature(model, features, context)
    if sees_all:
        rounds = np.broadcast_to(np.arange(model.num_arms), (*rounds.shape[:2], model.num_arms))
    if is_sparse(features) and features.ndim == 2 and features.shape[0] > rounds.shape[2]:
        features = features.tocsr()  # only the rows that were played are made dense
    elif features is not None:
        features = as_numbers(features, "features")
    if features_of is not None or sees_all or not _could_list_either(policy, rounds, features):
        return _rows_told(model, rounds, features, context, features_of), names
    rows, others = (_rows_told(model, rounds, features, context, it) for it in FEATURES_OF)
    if not np.array_equal(rows, others):
        raise ValueError(
            f"features has {model.num_arms} rows, which could be one for each arm or one for "
            "each slot of the action; say which, with features_of='arms' or 'action'"
        )
    return rows, names


def by_feature(
    model: Any, features: ArrayLike, context: ArrayLike
) -> tuple[Axis | None, ArrayLike, ArrayLike]:
    """Both as numbers in the posterior's order of columns, and the names of that order.

    A posterior that was built from an array has no names until it is told a table.
    """
    names = model._feature_names
    if not isinstance(names, Encoding):
        names = shared_axis(names, Axis.of_last(features), Axis.of_last(context))
    # The rows of arms that were not played may have gaps.
    features = encoded(features, names, "features", allow_nan=True)
    return names, features, encoded(context, names, "context")


def _rows_in_order(
    policy: Learner, features: Any, action: Any, arms: ArrayLike, features_of: str | None
) -> tuple[Any, str | None]:
    """Rows that go by label, and so say whose they are, are put in order. Others stay."""
    if (given := row_names(features)) is None:
        return features, features_of
    names = policy._arm_axis(given)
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
    table: Any,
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
        rows = model.features_of(np.maximum(arms, 0))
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
            rows = as_numbers(table[arms.ravel()], "features").reshape(*arms.shape, size)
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
    scales = as_finite(context, "context")
    if scales.shape != (size,):
        scales = by_run(broadcast(scales, (rounds, *batch, size), "context"))[:, :, None]
    return as_finite(rows * scales, "features times context")
