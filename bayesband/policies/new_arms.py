"""The arguments of `add_arms`, in each of the ways that users give them."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from bayesband.posteriors.base import Posterior
from bayesband.validation.alignment import (
    Axis,
    in_order_of,
    row_names,
    rows_in_order_of,
    shared_axis,
    without_labels,
)
from bayesband.validation.arrays import ArrayLike, as_count, as_numbers
from bayesband.validation.encoding import by_column, is_one_point
from bayesband.validation.labels import Labels, as_labels, as_ordered


class NewArms(NamedTuple):
    """The arguments of `add_arms`, sorted out."""

    number: int
    described: Any
    """As the posterior takes them: their number, or their features."""
    labels: Labels | None
    """Of the old and the new arms."""
    names: Axis
    """What the new arms go by in the other arguments."""
    table: Axis | None
    """The index of the column that held their labels."""

    def in_order(self, values: Any, name: str) -> Any:
        """An argument [..., N], with no labels left to match."""
        values = in_order_of(values, self.names, self.table, name)
        return (
            values.to_numpy()
            if name == "groups" and hasattr(values, "iloc")
            else without_labels(values, name)
        )

    @classmethod
    def check(
        cls,
        posterior: Posterior,
        old: Labels | None,
        arms: Any,
        labels: Any,
        features: ArrayLike,
        others: Iterable[Any],
    ) -> NewArms:
        has_features = "points" in posterior.supports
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
        if is_one_point(features, posterior._feature_names):
            features = [features]
        table, names = Axis.of_rows(labels), Axis.of_rows(features)
        if old is not None and labels is None and names and names.has_labels:
            labels = names.names
        if (old is None) != (labels is None):
            raise ValueError("give the new arms' labels= exactly if the others have labels")
        if labels is not None:
            labels = [labels] if isinstance(labels, str | Integral) else as_ordered(labels)
            names = as_labels(labels, len(labels)).axis
        names = names if labels is not None else shared_axis(names, *map(Axis.of_last, others))
        counts = {count, None if labels is None else len(labels)}
        if has_features:
            if Axis.of_rows(features) or row_names(features):
                features = rows_in_order_of(features, names, table, "features")
            features = by_column(features, posterior._feature_names, "features")
            features = np.atleast_1d(as_numbers(features, "features"))
            counts.add(features.shape[-min(features.ndim, 2)])
        if len(known := [n for n in counts if n is not None]) != 1:
            raise ValueError(f"one number of new arms is needed, but the arguments give {known}")
        size = posterior.num_arms + known[0]
        merged = None if old is None else as_labels([*old.names, *labels], size)
        return cls(
            known[0],
            features if has_features else known[0],
            merged,
            names or Axis.positions(known[0]),
            table,
        )
