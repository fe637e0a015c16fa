"""The k best arms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.heap import heap_keep_greatest, heap_pop
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle, is_available
from bayesband.validation.arrays import ArrayLike, as_count, as_indices

_BLOCK, _SCANNED_ONE_BY_ONE = 32, 32
_FEW, _LAST = 128, 2**63 - 1
VECTOR, NO_KEY = 16, -_LAST


@routine
def pick_from_few(scores: Array, sign: float, keys: Array, positions: Array, action: Array) -> bool:
    """Fill `action` by k vectorised passes, unless scores so nearly tie that the heap must decide.

    A key is a whole number in the order of its score, with the arm in its last bits. Beyond
    the scores, `keys` must hold `NO_KEY`.
    """
    for arm in range(len(scores)):
        bits = np.float64(sign * scores[arm] + 0.0).view(np.int64)
        keys[arm] = (bits ^ ((bits >> 63) & _LAST)) & -_FEW | arm
    last = _LAST
    for rank in range(len(action) + 1):
        best = NO_KEY
        for arm in range(len(keys)):
            best = max(best, keys[arm] if keys[arm] < last else NO_KEY)
        if (best ^ last) & -_FEW == 0:
            return False
        if rank < len(action):
            action[positions[rank]], last = best & (_FEW - 1), best
    return True


def keys_for_few(program: Program, size: int, k: int) -> Tensor:
    """The keys [runs, .] with which to pick k of `size` arms; none where the heap is quicker."""
    is_few = size <= _FEW and k <= 16 and program.device.type == "cpu"  # a card has no vectors
    return program.buffer(is_few * -(-size // VECTOR) * VECTOR, dtype=torch.int64, fill=NO_KEY)


@routine
def _top_k(
    run: int,
    scores: Array,
    available: Array,
    sign: float,
    positions: Array,
    heap: tuple[Array, Array],
    few: Array,
    action: Array,
    flag: Array,
) -> None:
    if few.shape[1] and pick_from_few(scores[run], sign, few[run], positions, action[run]):
        return
    keys, arms, k = heap[0][run], heap[1][run], action.shape[1]
    size, to_beat = 0, -math.inf
    own, arm = scores[run], 0
    while arm < len(own):
        # Late in a long list hardly any arm is good enough, and a block is ruled out at once.
        while arm >= _SCANNED_ONE_BY_ONE * k and arm + _BLOCK <= len(own):
            block, better = own[arm : arm + _BLOCK], 0
            for place in range(_BLOCK):
                better += sign * block[place] > to_beat
            if better:
                break
            arm += _BLOCK
        for candidate in range(np.uint64(arm), np.uint64(min(arm + _BLOCK, len(own)))):
            score = sign * own[candidate]
            if score > to_beat and is_available(available, run, candidate):
                size = heap_keep_greatest(keys, arms, size, k, score, candidate)
                if size == k:
                    to_beat = keys[0]
        arm += _BLOCK
    for rank in range(size, k):
        action[run, positions[rank]] = -1
    for rank in range(size - 1, -1, -1):
        action[run, positions[rank]] = heap_pop(keys, arms, rank + 1)[1]
    if size == 0:
        flag[0] = 1
    elif size < k:
        filled = 0
        for slot in range(k):
            arm, action[run, slot] = action[run, slot], -1
            if arm >= 0:
                action[run, filled] = arm
                filled += 1


class TopK(Oracle):
    """The k arms with the best scores, or all that are available if those are fewer.

    This is the oracle of multiple-play bandits and of ranked lists: a uniform matroid.

    Args:
        k: How many arms an action has.
        maximize: Whether the highest scores are best, or the lowest.
        order: "best_first", "worst_first", or a permutation of range(k) that puts the i-th best
            arm at position `order[i]`.

    Examples:
        >>> bb.TopK(2)([0.1, 0.7, 0.4])
        tensor([1, 2])
        >>> bb.TopK(2)([0.1, 0.7, 0.4], available=[True, False, True])
        tensor([2, 0])
    """

    adds_scores = False
    takes_most_arms = True

    def __init__(
        self, k: int, maximize: bool = True, *, order: str | Sequence[int] = "best_first"
    ) -> None:
        super().__init__(maximize, None)
        self.k = as_count(k, "k")
        self.order = (
            order if isinstance(order, str) else tuple(as_indices(order, "order").ravel().tolist())
        )
        if self.order not in ("best_first", "worst_first") and (
            len(self.order) != self.k or sorted(self.order) != list(range(self.k))
        ):
            raise ValueError(
                f"order must be 'best_first', 'worst_first' or a permutation of range({k}), "
                f"but got {order!r}"
            )

    def check_num_arms(self, num_arms: int) -> None:
        if self.k > num_arms:
            raise ValueError(f"k={self.k} is above the number of arms, {num_arms}")

    def most_arms(self, num_arms: int) -> int:
        return self.k

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        ranks = np.arange(self.k)
        named = {"best_first": ranks, "worst_first": self.k - 1 - ranks}
        positions = named[self.order] if isinstance(self.order, str) else np.array(self.order)
        heap = program.buffer(self.k), program.buffer(self.k, dtype=torch.int64)
        action, flag = self.new_action(program, scores.shape[1]), program.flag(NOTHING_AVAILABLE)
        few = keys_for_few(
            program, scores.shape[1] * (self.k > 1 and not available.numel()), self.k
        )
        places = program.constant(positions.astype(np.int64))
        program.launch(_top_k, scores, available, self.sign, places, heap, few, action, flag)
        return action

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return (self.k,)

    def __repr__(self) -> str:
        order = "" if self.order == "best_first" else f", order={self.order!r}"
        return f"TopK({self.k}{'' if self.maximize else ', maximize=False'}{order})"
