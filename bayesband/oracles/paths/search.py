"""Routines that find the cheapest route.

A network is (starts, tails, heads, edges), as in `Routes`. A search fills `found`: each node's
distance, and the arc by which it was reached.
"""

from __future__ import annotations

import math

from bayesband.backend.heap import heap_pop, heap_push
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import is_available, pad_from


@routine
def _append_way_back(
    network: tuple[Array, ...], last_arc: Array, node: int, root: int, route: Array, length: int
) -> int:
    """Add the edges from `node` back to the search's `root`, and return the new length."""
    _, tails, _, edges = network
    while node != root:
        route[length] = edges[last_arc[node]]
        node = tails[last_arc[node]]
        length += 1
    return length


@routine
def _reverse(route: Array, length: int) -> None:
    for i in range(length // 2):
        route[i], route[length - 1 - i] = route[length - 1 - i], route[i]


@routine
def sweep(
    run: int,
    scores: Array,
    available: Array,
    network: tuple[Array, ...],
    found: tuple[Array, Array],
    sign: float,
    action: Array,
    flag: Array,
) -> None:
    """One pass over an acyclic network, from its first node to its last."""
    _, tails, heads, edges = network
    distance, last_arc = found[0][run], found[1][run]
    for node in range(distance.shape[0]):
        distance[node] = math.inf
    distance[0] = 0.0
    for arc in range(edges.shape[0]):
        if is_available(available, run, edges[arc]):
            head, length = heads[arc], distance[tails[arc]] + sign * scores[run, edges[arc]]
            # Arithmetic in place of a branch, which random scores would mispredict half the time.
            last_arc[head] += (length < distance[head]) * (arc - last_arc[head])
            distance[head] = min(distance[head], length)
    target, count = distance.shape[0] - 1, 0
    if distance[target] == math.inf:
        flag[0] = 1
    else:
        count = _append_way_back(network, last_arc, target, 0, action[run], 0)
        _reverse(action[run], count)
    pad_from(action, run, count)


@routine
def _last_shared_node(
    tails: Array, distance: Array, last_arc: Array, source: int, target: int, meeting: int
) -> int:
    """Where to join the two searches' paths: over free edges they can cross more than once."""
    node = meeting
    while node != source:
        distance[node] = -1.0
        node = tails[last_arc[node]]
    node = meeting + 1
    while node != target:
        node = tails[last_arc[node]]
        if distance[node - 1] < 0.0 or node - 1 == source:
            meeting = node - 1
    return meeting


@routine
def dijkstra(
    run: int,
    scores: Array,
    available: Array,
    network: tuple[Array, ...],
    found: tuple[Array, Array],
    ends: tuple[int, int],
    heaps: tuple[Array, Array],
    action: Array,
    flag: Array,
) -> None:
    """Dijkstra's search from both ends in turn, over the network of `Routes.mirrored`."""
    starts, tails, heads, edges = network
    distance, last_arc = found[0][run], found[1][run]
    source, target = ends
    for node in range(distance.shape[0]):
        distance[node] = math.inf
    distance[source], distance[target] = 0.0, 0.0
    keys, nodes = heaps[0][run], heaps[1][run]
    keys[0, 0], nodes[0, 0], keys[1, 0], nodes[1, 0] = 0.0, source, 0.0, target
    side, size, other_size, best, meeting = 0, 1, 1, math.inf, -1
    while size > 0 and other_size > 0 and keys[0, 0] + keys[1, 0] < best:
        reached, node = heap_pop(keys[side], nodes[side], size)
        size -= 1
        if reached == distance[node]:
            for arc in range(starts[node], starts[node + 1]):
                head, length = heads[arc], reached + scores[run, edges[arc]]
                if length < distance[head] and is_available(available, run, edges[arc]):
                    distance[head], last_arc[head] = length, arc
                    heap_push(keys[side], nodes[side], size, length, head)
                    size += 1
                    if length + distance[head ^ 1] < best:
                        best, meeting = length + distance[head ^ 1], head - side
        side, size, other_size = 1 - side, other_size, size
    count = 0
    if meeting < 0:
        flag[0] = 1
    else:
        meeting = _last_shared_node(tails, distance, last_arc, source, target, meeting)
        count = _append_way_back(network, last_arc, meeting, source, action[run], 0)
        _reverse(action[run], count)
        count = _append_way_back(network, last_arc, meeting + 1, target, action[run], count)
    pad_from(action, run, count)
