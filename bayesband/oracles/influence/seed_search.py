"""Routines that choose seeds from reverse-reachable sets, and decide when there are enough.

The stop is that of OPIM-C (Tang, Tang, Xiao and Yuan 2018): the sets from which the seeds were
chosen bound the best spread from above, fresh ones bound the seeds' spread from below, and the
search ends when the ratio is high enough. Both are Chernoff bounds in their exact, KL form.
"""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.heap import heap_pop, heap_push, heap_replace_least
from bayesband.backend.numerics import kl_upper_bound
from bayesband.backend.random import branch, mix, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import is_available
from bayesband.oracles.influence.reverse_sets import (
    ALLOWANCE,
    CHECKS,
    DONE,
    DRAWN,
    ENTRIES,
    FIRST,
    FULL,
    HITS,
    KEY,
    LARGE,
    LARGE_KEPT,
    ROOM,
    WORK,
    cover,
)

STAGES = 20
# The number of sets is a power of this, so that the upper bound can hold at all of them at once.
_GRID = 2.0**0.25
GRID_POINTS = 160
_FIRST_SETS = 256
_FIRST_ALLOWANCE, _ALLOWANCE_GROWTH = 256, 8
_MOST_LARGE_PER_HIT, _MOST_MISSED_PER_HIT = 0.2, 1.5
_MOST_GROWTH, _RELIABLE_COUNT = 64.0, 400.0
_LEAST_CHECKS, _MOST_CHECKS_PER_SET = 48, 8
_SAFE_FILL = 0.8
_TIE_NOISE = 1e-3
_SCORES_IN_THE_KEY = 64
# The columns of a certificate.
LOWER, UPPER = 0, 1


@routine
def begin(run: int, probs: Array, seed: int, search: Array) -> None:
    """The key comes from the input: a call is repeatable, and a policy's rounds still differ."""
    key, size = np.uint64(seed), probs.shape[1]
    for edge in range(0, size, max(size // _SCORES_IN_THE_KEY, 1)):
        key = mix(branch(key, int(probs[run, edge] * 2.0**62) + 1))
    search[run, KEY], search[run, FIRST], search[run, DRAWN] = np.int64(key), 0, _FIRST_SETS
    search[run, ALLOWANCE], search[run, DONE], search[run, ROOM] = _FIRST_ALLOWANCE, 0, 0


@routine
def add_totals(run: int, worker: int, search: Array, totals: Array, gains: Array) -> None:
    if not search[run, DONE]:
        for node in range(worker, gains.shape[1], totals.shape[1]):
            total = 0.0
            for other in range(totals.shape[1]):
                total += totals[run, other, node]
            gains[run, node] = total


@routine
def _tallied(run: int, tallies: Array, column: int) -> int:
    total = 0
    for worker in range(tallies.shape[1]):
        total += tallies[run, worker, column]
    return total


@routine
def _pop_best(gains: Array, keys: Array, nodes: Array, size: int) -> int:
    """Gains only fall, so only the head of the min-heap of their negatives must be up to date."""
    while keys[0] != -gains[nodes[0]]:
        heap_replace_least(keys, nodes, size, -gains[nodes[0]], nodes[0])
    return heap_pop(keys, nodes, size)[1]


@routine
def _greatest_sum(gains: Array, keys: Array, nodes: Array, size: int, k: int) -> float:
    total, rest = 0.0, max(size - k, 0)
    for left in range(size, rest, -1):
        nodes[left - 1] = _pop_best(gains, keys, nodes, left)
        total += gains[nodes[left - 1]]
    for left in range(rest, size):
        heap_push(keys, nodes, left, -gains[nodes[left]], nodes[left])
    return total


@routine
def _choose_greedily(
    run: int,
    key: int,
    available: Array,
    gains: Array,
    pools: tuple[Array, ...],
    heap: tuple[Array, Array],
    action: Array,
) -> tuple[float, float, float]:
    """Returns how many sets are covered, how many small ones, and how many any seeds could hit."""
    keys, nodes, size, k = heap[0][run], heap[1][run], 0, action.shape[1]
    for node in range(gains.shape[0]):
        if is_available(available, run, node):
            gains[node] += _TIE_NOISE * next_uniform(branch(~key, node))[0]
            heap_push(keys, nodes, size, -gains[node], node)
            size += 1
    # By submodularity, any k seeds add to those so far at most the k greatest gains that are left.
    count, small, most = 0.0, 0.0, math.inf
    for slot in range(k):
        action[run, slot] = -1
        if size:
            if slot == 0 or slot == k // 2 or slot == k - 1:
                most = min(most, small + _greatest_sum(gains, keys, nodes, size, k))
            node = _pop_best(gains, keys, nodes, size)
            most = min(most, small + k * gains[node])
            covered, covered_small = cover(run, node, pools, gains)
            count, small = count + covered, small + covered_small
            action[run, slot], size = node, size - 1
    return count, small, most


@routine
def _grow(run: int, factor: float, allowance_factor: int, search: Array) -> None:
    """Ask for `factor` times the sets.

    If large sets make up much of the upper bound, only a greater allowance can lower it. The same
    sets are then drawn again, so the bound still holds at every number of them.
    """
    wanted = max(search[run, DRAWN] * min(factor, _MOST_GROWTH), _FIRST_SETS)
    search[run, FIRST] = search[run, DRAWN]
    if allowance_factor > 1:
        search[run, FIRST] = search[run, ROOM] = 0
    search[run, DRAWN] = np.int64(_GRID ** math.ceil(math.log(wanted) / math.log(_GRID) - 1e-6))
    search[run, ALLOWANCE] = min(search[run, ALLOWANCE] * allowance_factor, 1 << 40)


@routine
def _lower_bound(hit_rate: float, sets: int, level: float) -> float:
    """It holds with probability 1 - exp(-level)."""
    return 1.0 - kl_upper_bound(1.0 - hit_rate, level / sets)


@routine
def choose(
    run: int,
    stage: int,
    goal: tuple[float, ...],
    available: Array,
    sample: tuple[Array, ...],
    heap: tuple[Array, Array],
    search: Array,
    answer: tuple[Array, ...],
) -> None:
    """Choose seeds, then ask either for more sets or for CHECKS fresh ones."""
    ratio, upper_level, lower_level, enough_covered, work_if_large, work_if_small = goal
    (gains, pools, tallies), (action, is_seed, certificate) = sample, answer
    if search[run, DONE]:
        return
    for slot in range(action.shape[1]):
        is_seed[run, max(action[run, slot], 0)] = False
    count, small, most = _choose_greedily(
        run, search[run, KEY], available, gains[run], pools, heap, action
    )
    for slot in range(action.shape[1]):
        if action[run, slot] >= 0:
            is_seed[run, action[run, slot]] = True

    sets, is_full = search[run, DRAWN], _tallied(run, tallies, FULL) > 0
    large, stored = _tallied(run, tallies, LARGE), _tallied(run, tallies, ENTRIES)
    room = _SAFE_FILL * pools[3].shape[1] * pools[3].shape[2]
    search[run, ROOM] = int(sets * room / (stored + _RELIABLE_COUNT))
    # Any large set may have been hit. So may a set for which there was no room.
    best = 1.0 if is_full else min((most + large) / sets, 1.0)
    upper = min(kl_upper_bound(best, upper_level / sets), 1.0)
    if stage:
        upper = min(upper, certificate[run, UPPER] / is_seed.shape[1])
    certificate[run, UPPER] = upper * is_seed.shape[1]
    # A certificate alone comes early, with seeds that are still a few percent short.
    enough_work = work_if_large if large else work_if_small
    short = min(enough_covered / max(count, 0.5), enough_work / _tallied(run, tallies, WORK))
    is_last = is_full or stage == STAGES - 1 or action[run, 0] < 0
    covered_rate = (count - small) / max(_tallied(run, tallies, LARGE_KEPT), 1)
    missed, hit = (1.0 - covered_rate) * large, small + covered_rate * large
    if large > _RELIABLE_COUNT and missed > _MOST_MISSED_PER_HIT * hit and not is_last:
        search[run, CHECKS] = 0
        _grow(run, 1.0, _ALLOWANCE_GROWTH, search)
        return
    if short > _GRID and not is_last:
        search[run, CHECKS] = 0
        # A small count says little of how many sets are needed, so it must not settle that.
        most_growth = max(_RELIABLE_COUNT / max(count, 0.5), 8.0)
        _grow(run, min(short / math.sqrt(_GRID), most_growth), 1, search)
        return
    # Seeds hit fewer fresh sets than those from which they were chosen, and the count varies.
    expected, checks = 0.88 * min((small + large) / sets, 1.0), max(sets >> 4, _LEAST_CHECKS)
    if is_last or search[run, FIRST] == sets:  # no more sets will come, and checks need no memory
        checks = int(
            min(max(enough_covered / max(expected, 1e-9), sets), _MOST_CHECKS_PER_SET * sets)
        )
    while checks < sets and _lower_bound(expected, checks, lower_level) < ratio * upper:
        checks += checks >> 2
    search[run, CHECKS] = checks
    search[run, FIRST] = -1 if is_last else sets


@routine
def judge(
    run: int,
    goal: tuple[float, ...],
    tallies: Array,
    search: Array,
    answer: tuple[Array, ...],
    flag: Array,
) -> None:
    """Certify the seeds, or ask for more sets. `flag` is set if no node is available."""
    (action, is_seed, certificate), checks = answer, search[run, CHECKS]
    if search[run, DONE] or checks == 0:
        return
    hit_rate = _tallied(run, tallies, HITS) / checks
    lower = _lower_bound(hit_rate, checks, goal[2]) * is_seed.shape[1]
    seeds = 0
    for slot in range(action.shape[1]):
        seeds += action[run, slot] >= 0
    if seeds == 0:
        flag[0] = 1
    certificate[run, LOWER] = max(lower, seeds)
    if certificate[run, LOWER] >= goal[0] * certificate[run, UPPER] or search[run, FIRST] < 0:
        search[run, DONE] = 1
        return
    is_near = hit_rate * is_seed.shape[1] > 1.15 * goal[0] * certificate[run, UPPER]
    if is_near and checks < search[run, DRAWN]:
        return
    excess = _tallied(run, tallies, LARGE) / search[run, DRAWN] / _MOST_LARGE_PER_HIT
    if excess > hit_rate:
        steps = 2 if excess > _ALLOWANCE_GROWTH * hit_rate else 1
        _grow(run, 1.0 / _ALLOWANCE_GROWTH, _ALLOWANCE_GROWTH**steps, search)
    else:
        _grow(run, 2.0, 1, search)
