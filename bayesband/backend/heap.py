"""A min-heap for routines, over the first `size` entries of two arrays.

Each entry has four children, which halves the chain of dependent loads. Slots are unsigned, which
spares compiled code its test for a negative index.
"""

from __future__ import annotations

import numpy as np

from bayesband.backend.routine import Array, Bits, routine

_ONE, _TWO = np.uint64(1), np.uint64(2)


@routine
def heap_push(keys: Array, items: Array, size: Bits, key: float, item: int) -> None:
    """Put an entry into the free slot `size` and let it rise."""
    slot = np.uint64(size)
    while slot:
        parent = (slot - _ONE) >> _TWO
        if keys[parent] <= key:
            break
        keys[slot], items[slot] = keys[parent], items[parent]
        slot = parent
    keys[slot], items[slot] = key, item


@routine
def heap_replace_least(keys: Array, items: Array, size: int, key: float, item: int) -> None:
    """Drop the least entry and add this one.

    The gap sinks to a leaf before the entry rises: which child is least cannot be predicted, and
    this way no branch depends on it.
    """
    slot, a, last = np.uint64(0), _ONE, np.uint64(max(size - 1, 0))
    while a <= last:
        b, c, d = min(a + _ONE, last), min(a + _TWO, last), min(a + _TWO + _ONE, last)
        left, right = a + np.uint64(keys[b] < keys[a]), c + np.uint64(keys[d] < keys[c])
        goes_right = np.uint64(min(keys[c], keys[d]) < min(keys[a], keys[b]))
        child = left + (right - left) * goes_right
        keys[slot], items[slot] = keys[child], items[child]
        slot, a = child, (child << _TWO) + _ONE
    heap_push(keys, items, slot, key, item)


@routine
def heap_pop(keys: Array, items: Array, size: int) -> tuple[float, int]:
    """Take out the least entry. The caller's size is then one less."""
    key, item = keys[0], items[0]
    heap_replace_least(keys, items, size - 1, keys[size - 1], items[size - 1])
    return key, item


@routine
def heap_keep_greatest(
    keys: Array, items: Array, size: int, room: int, key: float, item: int
) -> int:
    """Offer an entry to a heap that keeps only the `room` greatest, and return the new size."""
    if size < room:
        heap_push(keys, items, size, key, item)
        return size + 1
    if key > keys[0]:
        heap_replace_least(keys, items, size, key, item)
    return size
