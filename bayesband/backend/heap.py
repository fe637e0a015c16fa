"""A binary min-heap for routines, over the first `size` entries of two arrays."""

from __future__ import annotations

from bayesband.backend.routine import Array, routine


@routine
def heap_push(keys: Array, items: Array, size: int, key: float, item: int) -> None:
    """Put an entry into the free slot `size` and let it rise."""
    slot = size
    while slot > 0:
        parent = (slot - 1) >> 1
        if keys[parent] <= key:
            break
        keys[slot], items[slot] = keys[parent], items[parent]
        slot = parent
    keys[slot], items[slot] = key, item


@routine
def heap_replace_least(keys: Array, items: Array, size: int, key: float, item: int) -> None:
    """Drop the least entry and add this one.

    The gap sinks to a leaf before the entry rises: which child is smaller cannot be predicted,
    and this way no branch depends on it.
    """
    slot, child = 0, 1
    while child + 1 < size:
        child += keys[child + 1] < keys[child]
        keys[slot], items[slot] = keys[child], items[child]
        slot, child = child, 2 * child + 1
    if child < size:
        keys[slot], items[slot] = keys[child], items[child]
        slot = child
    heap_push(keys, items, slot, key, item)


@routine
def heap_pop(keys: Array, items: Array, size: int) -> tuple[float, int]:
    """Take out the least entry. The caller's size is then one less."""
    key, item = keys[0], items[0]
    heap_replace_least(keys, items, size - 1, keys[size - 1], items[size - 1])
    return key, item
