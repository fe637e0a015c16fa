"""Checks that a log fits a policy and was made uniformly at random, and turns it into arrays."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from bayesband.backend.arrays import CPU, check_size
from bayesband.policies.policy import Policy
from bayesband.readers.logs import find_roles, read_log, refuse_gaps
from bayesband.validation.arrays import as_finite, as_indices
from bayesband.validation.cells import lookalikes

FALSE_ALARM = 1e-6
"""The probability that each of the two tests of the item counts refuses a uniform log."""
_LEAST_COUNT_FOR_CHI_SQUARE = 5
# A propensity that was saved with two digits is off by up to this fraction.
_ROUNDING = 0.05


class Logged(NamedTuple):
    """The N rows of a log, each [N]."""

    arms: np.ndarray
    slots: np.ndarray
    """From 0, or all -1 where the log has no positions."""
    rewards: np.ndarray


def as_logged(log: Any, policy: Policy) -> Logged:
    if isinstance(log, str | os.PathLike):
        log = read_log(log)
    if not isinstance(log, pd.DataFrame):
        raise ValueError(f"log must be a DataFrame or a file's path, not a {type(log).__name__}")
    columns = {role: log.iloc[:, c] for role, c in find_roles(list(log), "the log").items()}
    if len(log) == 0:
        raise ValueError("the log has no rows")
    refuse_gaps(columns)
    size, arms = policy.num_arms, as_arms(columns["item"], policy)
    most = policy.oracle.most_arms(size)
    rewards = as_finite(columns["reward"], "the log's rewards")
    policy.outcome_range.check(rewards, "for this policy, the log's rewards")
    slots = as_slots(columns["position"]) if "position" in columns else np.full(len(log), -1)
    if "propensity" in columns:
        _check_propensities(as_finite(columns["propensity"], "propensities", 0, 1), size, most)
    _check_counts(arms, slots, items_of(policy))
    return Logged(arms, slots, rewards)


def items_of(policy: Policy) -> pd.Index:
    labels = policy.labels
    if labels is None:
        return pd.RangeIndex(policy.num_arms)
    return pd.Index(labels, tupleize_cols=False)


def as_arms(column: pd.Series, policy: Policy, allow_others: bool = False) -> np.ndarray:
    """With `allow_others`, some of the items may be unknown to the policy, and are -1."""
    items = items_of(policy)
    arms = items.get_indexer(column).astype(np.int64)
    if (arms < 0).all() and items.inferred_type == "string":  # a file gives the id "7" as 7
        arms = items.get_indexer(column.astype(str)).astype(np.int64)
    if (arms < 0).all() if allow_others else (arms < 0).any():
        own = "labels" if policy.labels else f"arms 0 to {len(items) - 1}; give it labels="
        unknown = column[arms < 0].tolist()[0]
        raise ValueError(f"the log's item {unknown!r} is not among the policy's {own}")
    if doubt := lookalikes(column[arms < 0].unique(), items):
        raise ValueError(
            f"among the policy's labels and the log's items, {doubt}; spell them alike"
        )
    return arms


def as_slots(column: pd.Series) -> np.ndarray:
    positions = as_indices(column, "the log's positions").astype(np.int64)
    present = np.unique(positions)
    if present[0] not in (0, 1) or present[-1] - present[0] != len(present) - 1:
        raise ValueError(
            f"the log's positions must count from 0 or 1 with no gap, but start {present[:9]}"
        )
    return positions - present[0]


def _check_propensities(propensities: np.ndarray, size: int, most: int) -> None:
    low, high = propensities.min(), propensities.max()
    if high > low * (1 + _ROUNDING):
        raise ValueError(f"the log is not uniform: its propensities run from {low:g} to {high:g}")
    # Some logs give the probability of being anywhere in the slate.
    if all(abs(high * size / shown - 1) > _ROUNDING for shown in (1, most)):
        raise ValueError(
            f"the log is not uniform over the policy's {size} items: "
            f"its propensity is {high:g}, not {1 / size:g}"
        )


def _check_counts(arms: np.ndarray, slots: np.ndarray, items: pd.Index) -> None:
    """An exact test of each item's count at each position, then one of all the counts together."""
    size, shape = len(items), (max(int(slots.max()), 0) + 1, len(items))
    check_size(shape, CPU)
    cells = np.maximum(slots, 0) * size + arms
    counts = np.bincount(cells, minlength=shape[0] * size).reshape(shape)
    rows = counts.sum(1, keepdims=True)
    expected = rows / size
    fewest, most = counts.min(1, keepdims=True), counts.max(1, keepdims=True)
    tails = np.hstack(
        [special.bdtr(fewest, rows, 1 / size), special.bdtrc(most - 1, rows, 1 / size)]
    )
    is_uneven = 2 * counts.size * tails.min() < FALSE_ALARM
    if size > 1 and expected.min() >= _LEAST_COUNT_FOR_CHI_SQUARE:
        statistic = ((counts - expected) ** 2 / expected).sum()
        is_uneven |= special.chdtrc(counts.size - len(counts), statistic) < FALSE_ALARM
    if is_uneven:
        slot, is_most = np.unravel_index(tails.argmin(), tails.shape)
        arm = counts[slot].argmax() if is_most else counts[slot].argmin()
        place = f" at its position number {slot + 1}" if len(counts) > 1 else ""
        raise ValueError(
            f"the log is not uniform over the policy's {size} items{place}: "
            f"item {items.tolist()[arm]!r} has {counts[slot, arm]:,} rows, "
            f"where about {expected[slot, 0]:,.1f} are expected"
        )
