"""Recorded outcomes, played back one row a round."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, check_size, owned
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, Bits, routine
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle
from bayesband.oracles.top_k import TopK
from bayesband.problems.base import Problem, Turn, as_table, by_oracle, refuse_position_based
from bayesband.validation.arrays import BINARY, ArrayLike, Range, as_finite, as_numbers

_ONE_PER_BYTE = np.uint64(0x0101010101010101)
_ODD_BITS, _ODD_PAIRS, _ODD_NIBBLES = (
    np.uint64(byte) * _ONE_PER_BYTE for byte in (0x55, 0x33, 0x0F)
)


@routine
def pick_row(run: int, keys: Array, num_rows: int) -> int:
    return np.int64(next_uniform(lane_state(keys, run, 0))[0] * num_rows)  # type: ignore[return-value]


@routine
def _read_row(run: int, slot: int, arms: Array, keys: Array, matrix: Array, out: Array) -> None:
    if arms[run, slot] >= 0:
        out[run, slot] = matrix[pick_row(run, keys, matrix.shape[0]), arms[run, slot]]


@routine
def _count_bits(word: Bits) -> Bits:
    # Unsigned throughout: the compiler may assume that signed arithmetic never overflows.
    bits = np.uint64(word)
    bits -= (bits >> np.uint64(1)) & _ODD_BITS
    bits = (bits & _ODD_PAIRS) + ((bits >> np.uint64(2)) & _ODD_PAIRS)
    bits = (bits + (bits >> np.uint64(4))) & _ODD_NIBBLES
    return np.int64((bits * _ONE_PER_BYTE) >> np.uint64(56))


@routine
def _show_list(
    run: int, action: Array, keys: Array, fans: Array, num_users: int, value: Array, clicks: Array
) -> None:
    user, reading = pick_row(run, keys, num_users), 1
    for slot in range(action.shape[1]):
        item = action[run, slot]
        click = (fans[item, user >> 6] >> (user & 63)) & reading if item >= 0 else 0
        clicks[run, slot] = click
        reading -= click
    reached = 0
    for word in range(fans.shape[1]):
        either = 0
        for slot in range(action.shape[1]):
            if action[run, slot] >= 0:
                either |= fans[action[run, slot], word]
        reached += _count_bits(either)
    value[run] = reached / num_users


class Replay(Problem):
    """Recorded outcomes: each round is a row of a table, drawn at random with replacement.

    A row is a user, or a time step. An action is worth its average over the rows, and regret is
    against the best fixed action.

    Args:
        matrix: [rows, L], every arm's outcome in every row.
        oracle: The feasible actions, such as `TopK(k)`.
        feedback: What a policy sees; by default `SemiBandit()`. Under `Cascade()` the entries must
            be 0 or 1 and the oracle `TopK(k)`: the user clicks the first item with a 1, and a list
            is worth the fraction of rows in which it has one.
        features: What a policy may know about the arms in advance, [L, d].

    Examples:
        >>> likes = [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
        >>> bb.problems.Replay(likes, bb.TopK(2), bb.Cascade()).num_rows
        3
    """

    def __init__(
        self,
        matrix: ArrayLike,
        oracle: Oracle,
        feedback: Feedback | None = None,
        *,
        features: ArrayLike | None = None,
    ) -> None:
        names, matrix = by_oracle(matrix, oracle, "matrix")
        matrix = as_numbers(matrix, "matrix")
        if matrix.ndim != 2 or matrix.size == 0:
            raise ValueError(f"matrix must be [rows, L], but has shape {matrix.shape}")
        check_size(matrix.shape, CPU)
        if (reach := Range.spanning(matrix)) != BINARY:
            matrix = as_finite(matrix, "matrix")
        super().__init__(matrix.shape[1:], oracle, feedback, reach, features, names)
        refuse_position_based(self.feedback)
        self.num_rows = len(matrix)
        self.comparator = "the best fixed action"
        if self.feedback.by_position:
            self._prepare_lists(matrix)
        else:
            self._matrix = owned(matrix.astype(np.float64, copy=False), CPU)
            self._means = as_table(matrix.mean(0))
            self._best = self.oracle.value(self.oracle(self._means), self._means)

    def _prepare_lists(self, matrix: np.ndarray) -> None:
        if self.outcome_range != BINARY:
            raise ValueError("under Cascade() the matrix must hold only 0 and 1")
        if not (isinstance(self.oracle, TopK) and self.oracle.maximize):
            raise ValueError(f"under Cascade() the oracle must be TopK(k), not {self.oracle!r}")
        fans = pack_users(matrix != 0)
        reached, proved = best_coverage(fans, self.oracle.k)
        self._fans = owned(fans, CPU)
        self._best = torch.tensor([reached / self.num_rows], dtype=torch.float64, device=CPU)
        if not proved:
            vars(self)["comparator"] = "the best fixed list found by a bounded search"

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        if self.feedback.by_position:
            value, outcomes = program.buffer(), program.buffer(turn.action.shape[1])
            fans = program.constant(self._fans)
            program.launch(_show_list, turn.action, turn.keys, fans, self.num_rows, value, outcomes)
        else:
            value = self.oracle.plan_value(program, turn.action, program.constant(self._means))
            matrix = program.constant(self._matrix)
            outcomes = program.map(_read_row, turn.arms.shape[1], turn.arms, turn.keys, matrix)
        self._plan_regret(program, turn, self._best, value)
        return outcomes


# About a second of work, counted in 64-bit words.
_SEARCH_BUDGET = 200_000_000
_WORDS_PER_STEP = 5_000


def pack_users(likes: np.ndarray) -> np.ndarray:
    """Booleans [users, L] as one bit set per item, int64 [L, words]."""
    padded = np.pad(likes.T, ((0, 0), (0, -len(likes) % 64)))
    return np.ascontiguousarray(np.packbits(padded, axis=1, bitorder="little")).view(np.int64)


def _gains(fans: np.ndarray, reached: np.ndarray) -> np.ndarray:
    return np.bitwise_count(fans & ~reached).sum(1, dtype=np.int64)


def _greedy_coverage(fans: np.ndarray, k: int) -> int:
    reached = np.zeros_like(fans[0])
    for _ in range(k):
        reached |= fans[_gains(fans, reached).argmax()]
    return int(np.bitwise_count(reached).sum())


def best_coverage(fans: np.ndarray, k: int) -> tuple[int, bool]:
    """The most users that k items reach, and whether the search proved that no list does better.

    `fans` is from `pack_users`. The answer is never below the greedy list's.
    """
    fans = fans.view(np.uint64)
    best, budget = _greedy_coverage(fans, k), _SEARCH_BUDGET
    stack = [(fans, np.zeros_like(fans[0]), 0, k)]
    while stack and budget > 0:
        items, reached, count, left = stack.pop()
        budget -= items.size + _WORDS_PER_STEP
        gains = _gains(items, reached)
        order = np.argsort(-gains)
        gains = gains[order]
        best = max(best, count + int(gains[0]))
        # Gains only shrink as a list grows, so the best few together bound what is still to come.
        if left == 1 or len(items) == 1 or count + gains[:left].sum() <= best:
            continue
        useful = max(np.count_nonzero(count + gains[: left - 1].sum() + gains > best), left)
        top, rest = items[order[0]], items[order[1:useful]]
        stack.append((rest, reached, count, left))
        stack.append((rest, reached | top, count + int(gains[0]), left - 1))
    return best, not stack
