"""Routines that draw reverse-reachable sets: the nodes that reach a random root in a random world.

Seeds hit such a set with probability spread / nodes. Where cascades take off, most sets are huge
and nearly equal. So a set whose work passes an allowance plays Russian roulette: it survives with
probability allowance / work, or 1/48 if that is more, and its importance weight is the inverse of
that. Totals stay unbiased, and far more roots are tried for the same time and memory.

Each worker keeps its own sets, as a linked list of entries for each node. Where the roots go round
all the nodes several times, each root's sets are drawn together, while its neighbours are cached.
"""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.random import branch, mix, next_uniform, to_uniform
from bayesband.backend.routine import Array, Bits, routine
from bayesband.oracles.influence.cascades import fire, graph_of, reach, start_rng, unmark

# What a run's search has decided, by column. ROOM is how many sets can be expected to fit.
KEY, FIRST, DRAWN, ALLOWANCE, CHECKS, DONE, ROOM = range(7)
# What a worker has counted, by column. A set is large if its work passed the allowance.
ENTRIES, SETS, LARGE, WORK, FULL, HITS, LARGE_KEPT = range(7)
# Two cache lines, so that one thread's counts stay clear of the next one's.
COLUMNS = 16
# An entry says that a node is in a set, and links to the node's previous entry. 0 is no entry.
_NODE, _SET, _EARLIER = range(3)

# With fewer of the huge sets, seeds would be chosen that only happen to hit them all.
_MOST_WEIGHT = 48.0
_ONE = np.uint64(1)


@routine
def _store(queue: Array, size: Bits, weight: float, pool: tuple[Array, ...], tally: Array) -> None:
    lasts, totals, singles, entries, ends, weights = pool
    if size == 1:
        # No other node can take such a set away, so a count is all that it needs.
        totals[queue[0]] += weight
        singles[queue[0]] += weight
        return
    entry, number = np.uint64(tally[ENTRIES]), tally[SETS]
    if entry + size >= entries.shape[0] or number + 1 >= weights.shape[0]:
        tally[FULL] = 1
        return
    weights[number], ends[number + 1] = weight, entry + size
    for place in range(size):
        node, entry = queue[place], entry + _ONE
        entries[entry, _NODE], entries[entry, _SET] = node, number
        entries[entry, _EARLIER] = lasts[node]
        lasts[node] = entry
        totals[node] += weight
    tally[ENTRIES], tally[SETS] = entry, number + 1


@routine
def _empty(pool: tuple[Array, ...], tally: Array) -> None:
    for node in range(pool[0].shape[0]):
        pool[0][node], pool[1][node], pool[2][node] = 0, 0.0, 0.0
    for column in range(tally.shape[0]):
        tally[column] = 0


@routine
def draw_sets(
    run: int,
    worker: int,
    weighted: tuple[Array, ...],
    roots: Array,
    search: Array,
    scratch: tuple[Array, Array],
    pools: tuple[Array, ...],
    tallies: Array,
    stop: Array,
) -> None:
    """Draw the sets FIRST to DRAWN. Their roots go round the shuffled nodes, `roots`.

    Where FIRST is 0, they replace all earlier ones.
    """
    if search[run, DONE]:
        return
    graph, tally, key = graph_of(run, weighted), tallies[run, worker], np.uint64(search[run, KEY])
    queue, seen = scratch[0][run, worker], scratch[1][run, worker]
    lasts, totals, singles, entries, ends, weights = pools
    pool = (
        lasts[run, worker],
        totals[run, worker],
        singles[run, worker],
        entries[run, worker],
        ends[run, worker],
        weights[run, worker],
    )
    if search[run, FIRST] == 0:
        _empty(pool, tally)
    for number in range(tally[SETS]):  # open the sets that the previous choice covered
        weights[run, worker, number] = abs(weights[run, worker, number])
    allowance, offset = search[run, ALLOWANCE], np.int64(mix(key) >> np.uint64(32))
    first, last, num_nodes = search[run, FIRST], search[run, DRAWN], roots.shape[0]
    # Sets that may not fit keep their turn, so that a full pool favours no root.
    laps = (min(last, search[run, ROOM]) - first) // num_nodes
    for turn in range(worker, last - first, tallies.shape[1]):
        if tally[FULL] or stop[0]:
            return
        number = first + (
            turn // laps + turn % laps * num_nodes if turn < laps * num_nodes else turn
        )
        # Unmixed, the lanes' states are evenly spread, so that the survivors' number varies little.
        uniform = to_uniform(branch(key, number + 1))
        limit = allowance / uniform if uniform * _MOST_WEIGHT > 1.0 else math.inf
        rng, done, work = start_rng(mix(branch(key, number + 1))), np.uint64(0), 0
        size = reach(roots[(offset + number) % num_nodes], True, queue, seen, done)
        while done < size and work <= limit:
            size, cost, rng = fire(queue[done], rng, graph, queue, seen, size)
            done, work = done + _ONE, work + cost
        unmark(queue, seen, size)
        tally[WORK] += work
        tally[LARGE] += work > allowance
        if work <= limit:
            tally[LARGE_KEPT] += work > allowance
            _store(queue, size, min(max(work / allowance, 1.0), _MOST_WEIGHT), pool, tally)


@routine
def check_seeds(
    run: int,
    worker: int,
    weighted: tuple[Array, ...],
    is_seed: Array,
    search: Array,
    scratch: tuple[Array, Array],
    tallies: Array,
    stop: Array,
) -> None:
    """Count the hits among CHECKS fresh sets. A set stops at its first seed, and is not stored.

    All nodes are roots equally often, and the sets that are left over have random roots.
    """
    if search[run, DONE]:
        return
    graph, seeds, hits = graph_of(run, weighted), is_seed[run], 0
    queue, seen = scratch[0][run, worker], scratch[1][run, worker]
    key = mix(branch(~np.uint64(search[run, KEY]), search[run, DRAWN]))
    key = mix(branch(key, search[run, ALLOWANCE]))
    num_nodes = seeds.shape[0]
    laps = search[run, CHECKS] // num_nodes
    for number in range(worker, search[run, CHECKS], tallies.shape[1]):
        if stop[0]:
            return
        uniform, state = next_uniform(branch(key, number))
        rng, done, tested = start_rng(state), np.uint64(0), np.uint64(0)
        root = number // laps if number < laps * num_nodes else np.int64(uniform * num_nodes)
        size = reach(root, True, queue, seen, done)
        while True:
            while tested < size and not seeds[queue[tested]]:
                tested += _ONE
            if tested < size or done == size:
                break
            size, _, rng = fire(queue[done], rng, graph, queue, seen, size)
            done += _ONE
        hits += tested < size
        unmark(queue, seen, size)
    tallies[run, worker, HITS] = hits


@routine
def cover(run: int, node: int, pools: tuple[Array, ...], gains: Array) -> tuple[float, float]:
    """Take the node's open sets out of every node's `gains`, and mark them by a negative weight.

    Returns how many they were, and how many of them were not large.
    """
    lasts, _, singles, entries, ends, weights = pools
    count, small = 0.0, 0.0
    for worker in range(lasts.shape[1]):
        entry, own = lasts[run, worker, node], entries[run, worker]
        count, small = count + singles[run, worker, node], small + singles[run, worker, node]
        while entry:
            number, entry = own[entry, _SET], own[entry, _EARLIER]
            weight = weights[run, worker, number]
            if weight > 0.0:
                count, small = count + 1.0, small + (weight == 1.0)
                weights[run, worker, number] = -weight
                for member in range(ends[run, worker, number], ends[run, worker, number + 1]):
                    gains[own[np.uint64(member) + _ONE, _NODE]] -= weight
    return count, small
