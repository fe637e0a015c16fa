"""Checks a log's rows against a policy, and turns them into arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesband.experiments.logged import as_arms, as_slots, items_of
from bayesband.experiments.off_policy.forms import Shown
from bayesband.oracles.partition import PartitionMatroid
from bayesband.policies.policy import Policy
from bayesband.readers.logs import refuse_gaps
from bayesband.validation.alignment import as_label
from bayesband.validation.arrays import LARGEST, as_finite, as_numbers

# Right propensities pass both, however they were rounded: a count that is this many standard
# errors, and this many times, above what they allow.
_TOO_MANY_ERRORS, _TOO_MANY_TIMES = 6.0, 1.25


class Rows(NamedTuple):
    """The R items that a log of N rounds showed, each [R]."""

    rounds: np.ndarray
    cells: np.ndarray
    """position * L + arm, where the position is 0 unless the log is `by_position`."""
    rewards: np.ndarray
    propensities: np.ndarray
    """The probability that a round has a row in that cell."""
    scales: np.ndarray
    """1, but where rows are single draws from slates: 1 / the share of rows at that position."""
    num_rounds: int
    by_position: bool
    items: pd.Index
    """[L]: the policy's arms, then any that only the log has."""


def as_rows(shown: Shown, policy: Policy, by_position: bool | None) -> Rows:
    columns, rounds = shown.columns, shown.rounds
    if by_position is None:
        has_both = {"propensity", "position_propensity"} <= columns.keys()
        is_only_by_position = "position_propensity" in columns and not has_both
        by_position = "position" in columns or is_only_by_position or (has_both and _ranks(policy))
    role = "position_propensity" if by_position else "propensity"
    if not by_position and role not in columns:
        raise ValueError("by_position=False needs the probability of being shown anywhere")
    if shown.are_lists and -1 not in (policy.labels or ()):
        is_item = ~columns["item"].isin([-1]).to_numpy()  # the rest is padding
        columns, rounds = {k: column[is_item] for k, column in columns.items()}, rounds[is_item]
    index = columns["item"].index
    refuse_gaps(columns)
    # Items come and go, but an unknown arm number more likely means that the log counts from 1.
    arms = as_arms(columns["item"], policy, allow_others=policy.labels is not None)
    codes, others = pd.factorize(columns["item"][arms < 0].astype(object))
    arms[arms < 0] = policy.num_arms + codes
    items = items_of(policy).astype(object).append(others)
    slots = _slots(columns, rounds, shown, policy) if by_position else np.zeros_like(arms)
    _refuse_repeats(rounds * len(items) + arms, index, "item")
    if by_position:
        _refuse_repeats(rounds * (slots.max() + 1) + slots, index, "position")
    counts = np.bincount(slots)
    scales = (len(slots) / counts)[slots] if shown.are_apart else np.ones(len(slots))
    propensities = _as_propensities(columns[role if role in columns else "propensity"]) / scales
    rewards = as_finite(columns["reward"], "the log's rewards")
    cells, layout = slots * len(items) + arms, (shown.num_rounds, bool(by_position), items)
    _check_frequencies(rows := Rows(rounds, cells, rewards, propensities, scales, *layout))
    return rows


def _ranks(policy: Policy) -> bool:
    """Whether an action may be a list that users read, and not a route, a tree or the like."""
    oracle = policy.oracle
    is_a_set = (
        oracle.adds_scores or hasattr(oracle, "graph") or isinstance(oracle, PartitionMatroid)
    )
    return policy.feedback.by_position or not is_a_set


def _slots(
    columns: dict[str, pd.Series], rounds: np.ndarray, shown: Shown, policy: Policy
) -> np.ndarray:
    if "position" in columns:
        return as_slots(columns["position"])
    if shown.are_apart and policy.oracle.most_arms(policy.num_arms) > 1:
        raise ValueError("to go by position, the log needs a column of positions or of rounds")
    return pd.Series(rounds).groupby(rounds).cumcount().to_numpy()


def _refuse_repeats(keys: np.ndarray, index: pd.Index, what: str) -> None:
    if not (np.diff(keys) > 0).all() and (again := pd.Index(keys).duplicated()).any():
        raise ValueError(
            f"row {index[again.argmax()]} of the log repeats the {what} of another in its round; "
            "a round is one decision, so drop or rename a column of rounds that holds batches"
        )


def _as_propensities(column: pd.Series) -> np.ndarray:
    values = as_numbers(column, "the log's propensities").astype(np.float64)
    # Single precision can round a sum of probabilities to just above 1.
    if (wrong := ~((values >= 1 / LARGEST) & (values <= 1 + 1e-6))).any():
        value = values[wrong.argmax()]
        advice = "an item that was shown had a probability above 0 and at most 1"
        if value == 0:
            advice = "an item that was shown cannot have had none; were they saved with few digits?"
        elif values.min() > 0 and values.max() <= 100:
            advice = "if they are in percent divide by 100, and if they are weights take 1 / weight"
        raise ValueError(
            f"row {column.index[wrong.argmax()]} of the log has the propensity {value:g}: {advice}"
        )
    return values


def _check_frequencies(rows: Rows) -> None:
    """A cell's inverse propensities add up to the number of rounds in which it could be shown."""
    inverses = 1 / rows.propensities
    totals, squares = (np.bincount(rows.cells, it) for it in (inverses, inverses**2))
    is_sure = totals - rows.num_rounds > _TOO_MANY_ERRORS * np.sqrt(squares)
    if (wrong := is_sure & (totals > _TOO_MANY_TIMES * rows.num_rounds)).any():
        slot, arm = divmod(cell := int(wrong.argmax()), len(rows.items))
        place = f" at its position number {slot + 1}" if rows.by_position else ""
        raise ValueError(
            f"the log shows item {as_label(rows.items[arm])!r}{place} "
            f"{totals[cell] / rows.num_rounds:.3g} times as often as its propensities allow; each "
            f"must be the probability of showing that one item {'there' if place else 'anywhere'}, "
            "and no rows may have been dropped for their item or their reward"
        )
