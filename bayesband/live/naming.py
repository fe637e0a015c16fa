"""Calls in which the arms go by the user's own labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, as_count, as_numbers
from bayesband.backend.labels import Labels, as_list
from bayesband.feedback import Feedback, FullInformation
from bayesband.oracles.base import Oracle
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.coefficients import CoefficientPosterior
from bayesband.posteriors.gaussian import GaussianPosterior


def _as_ordered(labels: Iterable[Any]) -> list[Any]:
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise ValueError(f"labels must be a list in the arms' order, not {type(labels).__name__}")
    return as_list(labels)


def as_labels(labels: Iterable[Any], num_arms: int) -> Labels:
    names = tuple(_as_ordered(labels))
    if len(names) != num_arms:
        raise ValueError(f"there are {len(names):,} labels, for {num_arms:,} arms")
    try:
        repeated = [name for name, count in Counter(names).items() if count > 1]
    except TypeError as error:
        raise ValueError(f"labels must be hashable: {error}") from None
    if repeated:
        raise ValueError(f"the label {repeated[0]!r} is used for two arms")
    if any(name is None or (isinstance(name, float) and np.isnan(name)) for name in names):
        raise ValueError("a label is missing (None or NaN)")
    return Labels(names, "no arm has the label")


def named_action(labels: Labels, oracle: Oracle, action: Tensor) -> Any:
    """A list of labels, or a dict from labels to amounts; for a batch, nested lists of those."""
    if not oracle.fractional:
        return labels.listed(action)
    if action.dim() > 1:
        return [named_action(labels, oracle, row) for row in action]
    return dict(zip(labels.names, action.tolist(), strict=True))


def numbered_round(
    labels: Labels, oracle: Oracle, feedback: Feedback, action: Any, outcome: Any, features: Any
) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """The action is by label. The other two are by position, or else dicts or tables by label."""
    if oracle.fractional:
        is_log = isinstance(action, list) and all(isinstance(row, Mapping) for row in action)
        rows = [labels.across(row, "action") for row in (action if is_log else [action])]
        outcome = labels.across(outcome, "outcome")
        return rows if is_log else rows[0], outcome, labels.in_order(features, "features")
    arms, played = labels.indices(action), labels
    if isinstance(feedback, FullInformation):
        return arms, labels.across(outcome, "outcome"), labels.in_order(features, "features")
    if arms.ndim == 1 and (hasattr(outcome, "items") or hasattr(features, "items")):
        played = Labels(tuple(labels.listed(torch.from_numpy(arms))), "the action has no arm")
        if not _are_from_one_table(action, outcome):
            outcome = played.in_order(outcome, "outcome")
    if hasattr(features, "items") and len(features) == len(labels.names):
        features = labels.in_order(features, "features")
    elif not _are_from_one_table(action, features):
        features = played.in_order(features, "features")
    return arms, outcome, features


def _are_from_one_table(action: Any, values: Any) -> bool:
    return hasattr(action, "iloc") and hasattr(values, "iloc") and action.index.equals(values.index)


class NewArms(NamedTuple):
    """The arguments of `add_arms`, sorted out."""

    number: int
    described: Any
    """As the posterior takes them: their number, or their features."""
    labels: Labels | None
    """Of the old and the new arms."""
    own_labels: Labels | None

    def in_order(self, values: Any, name: str) -> Any:
        return values if self.own_labels is None else self.own_labels.in_order(values, name)

    @classmethod
    def check(
        cls, posterior: Posterior, old: Labels | None, arms: Any, labels: Any, features: ArrayLike
    ) -> NewArms:
        has_features = isinstance(posterior, CoefficientPosterior | GaussianPosterior)
        kind, count = type(posterior).__name__, None
        if isinstance(arms, Integral):
            count = as_count(arms, "the number of arms")
        elif arms is not None and has_features and features is None:
            features = arms
        elif arms is not None and labels is None:
            labels = arms
        elif arms is not None:
            raise ValueError("the new arms are given twice")
        if has_features == (features is None):
            raise ValueError(f"new arms of {kind} {'need' if has_features else 'take no'} features")
        if (old is None) != (labels is None):
            raise ValueError("give the new arms' labels exactly if the others have labels")
        own = None
        if labels is not None:
            labels = [labels] if isinstance(labels, str | Integral) else _as_ordered(labels)
            own = as_labels(labels, len(labels))
            features = own.in_order(features, "features")
        counts = {count, None if labels is None else len(labels)}
        if has_features:
            features = np.atleast_1d(as_numbers(features, "features"))
            counts.add(features.shape[-min(features.ndim, 2)])
        if len(known := [n for n in counts if n is not None]) != 1:
            raise ValueError(f"one number of new arms is needed, but the arguments give {known}")
        size = posterior.num_arms + known[0]
        merged = None if old is None else as_labels([*old.names, *labels], size)
        return cls(known[0], features if has_features else known[0], merged, own)
