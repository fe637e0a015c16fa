"""The k items that attract the most users: maximum coverage, by branch and bound."""

from __future__ import annotations

import numpy as np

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
