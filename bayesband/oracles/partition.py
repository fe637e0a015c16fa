"""The best few arms of each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.heap import heap_keep_greatest, heap_pop
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, Bits, routine
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle, is_available, pad_from
from bayesband.oracles.feasibility import plan_capacities
from bayesband.oracles.top_k import NO_KEY, VECTOR, keys_for_few, pick_from_few
from bayesband.validation.alignment import Axis, with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_indices

_LEAST_FOR_PASSES = 6


@routine
def _best_of_each(
    run: int,
    scores: Array,
    available: Array,
    sign: float,
    groups: tuple[Array, ...],
    scratch: tuple[Array, ...],
    ranks: Array,
    action: Array,
    flag: Array,
) -> None:
    starts, members, capacities = groups
    values, arms, few = scratch[0][run], scratch[1][run], scratch[2][run]
    keys, places, length = scratch[3][run], scratch[4][run], 0
    for group in range(capacities.shape[0]):
        size = np.uint64(0)
        for arm in members[starts[group] : starts[group + 1]]:
            values[size], arms[size] = sign * scores[run, arm], arm
            size += np.uint64(is_available(available, run, arm))
        count: Bits = np.int64(size)
        k, padded = min(capacities[group], count), -(-count // VECTOR) * VECTOR
        best = action[run, length : length + k]
        by_passes = len(few) > 0 and count >= _LEAST_FOR_PASSES
        for place in range(count, padded if by_passes else 0):
            few[place] = NO_KEY
        if not (by_passes and pick_from_few(values[:count], 1.0, few[:padded], ranks, best)):
            kept = 0
            for place in range(count if k else 0):
                kept = heap_keep_greatest(keys, places, kept, k, values[place], place)
            for rank in range(k - 1, -1, -1):
                best[rank] = heap_pop(keys, places, rank + 1)[1]
        for rank in range(k):
            best[rank] = arms[best[rank]]
        length += k
    if length == 0:
        flag[0] = 1
    pad_from(action, run, length)


class PartitionMatroid(Oracle):
    """From each group, as many of its best arms as its capacity allows.

    An action lists the groups in sorted order, and each group's arms best first.

    Args:
        groups: [L], each arm's group: 0, 1, ... if `capacities` is a list, and otherwise any
            labels.
        capacities: How many arms to take from each group: one number for all, a dict or Series by
            label, or a list [G].
        maximize: Whether the highest scores are best, or the lowest.

    Examples:
        >>> bb.PartitionMatroid(["a", "a", "b", "b"], 1)([0.1, 0.7, 0.4, 0.2])
        tensor([1, 2])
    """

    adds_scores = False
    _argument_by_arm = "groups", 0
    takes_most_arms = True

    def __init__(self, groups: Any, capacities: Any, maximize: bool = True) -> None:
        self._arm_names, (groups,) = with_shared_axis(groups=groups)
        codes, limits = _numbered(groups, capacities)
        if limits.min() < 0:
            raise ValueError(f"capacities must be at least 0, but got {limits.min()}")
        super().__init__(maximize, len(codes))
        sizes = np.bincount(codes, minlength=len(limits))
        self._groups = codes.astype(np.int64)
        self._capacities = np.minimum(limits, sizes).astype(np.int64)
        self._starts, self._members = np.append(0, sizes.cumsum()), codes.argsort(kind="stable")
        if not self._capacities.any():
            raise ValueError("nothing is feasible: every group that has arms has the capacity 0")

    def most_arms(self, num_arms: int) -> int:
        return int(self._capacities.sum())

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        room, size = int(self._capacities.max()), int(np.diff(self._starts).max())
        scratch = (
            program.buffer(size),
            program.buffer(size, dtype=torch.int64),
            keys_for_few(program, size, room),
            program.buffer(room),
            program.buffer(room, dtype=torch.int64),
        )
        groups = self._starts, self._members.astype(np.uint32), self._capacities
        inputs = scores, available, self.sign, tuple(map(program.constant, groups))
        action, flag = self.new_action(program, scores.shape[1]), program.flag(NOTHING_AVAILABLE)
        ranks = program.constant(np.arange(room))
        program.launch(_best_of_each, *inputs, scratch, ranks, action, flag)
        return action

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        plan_capacities(program, action, self._groups, self._capacities, feasible)

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self._starts, self._members, self._capacities

    def __repr__(self) -> str:
        groups = f"{len(self._capacities):,} groups"
        return f"PartitionMatroid({self.num_arms:,} arms in {groups}, maximize={self.maximize})"


def _numbered(groups: Any, capacities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each arm's group number [L], and each group's capacity."""
    groups = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if groups.ndim != 1 or groups.size == 0:
        raise ValueError(f"groups must hold one label for each arm, but has shape {groups.shape}")
    if hasattr(capacities, "iloc") and (axis := Axis.of_rows(capacities)) and axis.has_labels:
        capacities = dict(zip(axis.names, capacities.tolist(), strict=True))
    if isinstance(capacities, Mapping) or np.ndim(capacities) == 0:
        import pandas as pd

        codes, labels = pd.factorize(groups, sort=True)
        if codes.min() < 0:
            raise ValueError(f"arm {codes.argmin()} has no group (None or NaN)")
        if not isinstance(capacities, Mapping):
            return codes, np.full(len(labels), as_indices(capacities, "capacities"))
        if missing := [label for label in labels.tolist() if label not in capacities]:
            raise ValueError(f"group {missing[0]!r} has no capacity")
        return codes, as_indices([capacities[label] for label in labels.tolist()], "capacities")
    codes, limits = as_indices(groups, "groups"), as_indices(capacities, "capacities").ravel()
    outside = (codes < 0) | (codes >= len(limits))
    if outside.any():
        raise ValueError(f"group {codes[outside][0]} has no capacity; {len(limits)} were given")
    return codes, limits
