"""Routines that spread an independent cascade over an adjacency, in either direction.

A world (a live-edge graph) is one outcome of every edge's coin. It is never stored: a node's coins
are a function of the world's key and the node, so different seed sets can meet the same world.

A node does not toss a coin for each edge. It skips to the next edge that would fire at the node's
`bound`, and keeps that one with probability p / bound. Only edges above the bound get a coin each.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.numerics import vector_log
from bayesband.backend.program import Program
from bayesband.backend.random import branch, lane_state, mix, next_exponential, next_uniform
from bayesband.backend.routine import Array, Bits, routine, row_of
from bayesband.graph import Adjacency

RngState = tuple[float, float, Bits]
"""An exponential step, the next one (drawn early, so that no branch waits for it) and a state."""

# A node's record: its edges per exponential step, its bound (0 if all its edges are equal, so that
# none is dropped), and how many edges are above that.
_PACE, _BOUND, _HEAVY = range(3)
_BOUND_OVER_MEAN = 3.0
# Above this bound, a coin for each edge is quicker than skipping.
_HIGHEST_BOUND = 0.3
_FEW_EDGES = 8
_ONE = np.uint64(1)
_NUMBERS_FOR_WORKERS = 1 << 28
_WORKERS_ON_CUDA = 8192


@routine
def _pace(p: float) -> float:
    """1 / -ln(1 - p), kept finite."""
    if p < 1e-6:
        return 1.0 / (p * (1.0 + 0.5 * p) + 1e-300)
    return -1.0 / vector_log(max(1.0 - p, 1e-300))


@routine
def _weigh(run: int, node: int, network: tuple[Array, ...], probs: Array, table: Array) -> None:
    starts, _, edges = network
    record, marks, heavy, p = table[0][run, node], table[1][run], table[2][run], probs[run]
    first, end = np.uint64(starts[node]), np.uint64(starts[node + 1])
    usual, degree = p[edges[first]] if first < end else 0.0, np.int64(end - first)
    slot = first
    while slot < end and p[edges[slot]] == usual:
        slot += _ONE
    if slot == end and (usual <= _HIGHEST_BOUND or degree <= _FEW_EDGES):
        record[_PACE], record[_BOUND], record[_HEAVY] = _pace(usual), 0.0, 0.0
        return
    total, highest = 0.0, 0.0
    for slot in range(first, end):
        marks[slot] = p[edges[slot]]
        total, highest = total + marks[slot], max(highest, marks[slot])
    bound, last = min(highest, _BOUND_OVER_MEAN * total / degree), first
    bound = bound if bound <= _HIGHEST_BOUND else 0.0
    if bound < highest:
        for slot in range(first, end):
            heavy[last] = slot
            last += np.uint64(marks[slot] > bound)
    record[_PACE], record[_BOUND], record[_HEAVY] = _pace(bound), bound, last - first


@routine
def reach(node: int, fires: bool, queue: Array, seen: Array, size: Bits) -> Bits:
    """Queue a node that was not seen yet. That cannot be predicted, so no branch depends on it."""
    queue[size] = node
    size += np.uint64(fires > seen[node])
    seen[node] |= fires
    return size


@routine
def start_rng(state: Bits) -> RngState:
    step, state = next_exponential(state)
    spare, state = next_exponential(state)
    return step, spare, state


@routine
def fire(
    node: int, rng: RngState, graph: tuple[Array, ...], queue: Array, seen: Array, size: Bits
) -> tuple[Bits, int, RngState]:
    """Queue what the node's edges reach. Returns the queue's size, the work done and the new `rng`.

    What is left of an exponential step is exponential again, so the next node can use it.
    """
    (starts, neighbours, records, marks, heavy), (step, spare, state) = graph, rng
    slot, end = np.uint64(starts[node]), np.uint64(starts[node + 1])
    pace, bound = records[node, _PACE], records[node, _BOUND]
    coins = np.int64(records[node, _HEAVY])
    for place in range(slot, slot + np.uint64(coins)):
        coin, state = next_uniform(state)
        size = reach(neighbours[heavy[place]], coin < marks[heavy[place]], queue, seen, size)
    work = 1 + (coins >> 1)
    while step * pace < np.int64(end - slot):
        slot, fires, step = slot + np.uint64(np.int64(step * pace)), True, spare
        spare, state = next_exponential(state)
        if bound > 0.0:
            coin, state = next_uniform(state)
            fires = (coin * bound < marks[slot]) & (marks[slot] <= bound)
        size, slot, work = reach(neighbours[slot], fires, queue, seen, size), slot + _ONE, work + 1
    return size, work, (step - np.int64(end - slot) / pace, spare, state)


@routine
def unmark(queue: Array, seen: Array, size: Bits) -> None:
    for place in range(size):
        seen[queue[place]] = False


@routine
def reach_all(nodes: Array, queue: Array, seen: Array) -> Bits:
    size = np.uint64(0)
    for slot in range(nodes.shape[0]):
        if nodes[slot] >= 0:
            size = reach(nodes[slot], True, queue, seen, size)
    return size


@routine
def graph_of(run: int, weighted: tuple[Array, ...]) -> tuple[Array, ...]:
    """One run's part of what `plan_weighted` gave, as `fire` takes it."""
    starts, neighbours, records, marks, heavy = weighted
    row = row_of(records, run)
    return starts, neighbours, records[row], marks[row], heavy[row]


@routine
def _spread(
    run: int,
    worker: int,
    weighted: tuple[Array, ...],
    seeds: Array,
    keys: Array,
    samples: Array,
    scratch: tuple[Array, Array],
    totals: Array,
    stop: Array,
) -> None:
    graph, total = graph_of(run, weighted), 0
    queue, seen = scratch[0][run, worker], scratch[1][run, worker]
    for sample in range(worker, samples[run], totals.shape[1]):
        if stop[0]:
            return
        world, done = mix(lane_state(keys, run, sample)), np.uint64(0)
        size = reach_all(seeds[row_of(seeds, run)], queue, seen)
        while done < size:
            node, done = queue[done], done + _ONE
            size = fire(node, start_rng(branch(world, node)), graph, queue, seen, size)[0]
        unmark(queue, seen, size)
        total += np.int64(size)
    totals[run, worker] = total


@routine
def _average(run: int, totals: Array, samples: Array, out: Array) -> None:
    total = 0
    for worker in range(totals.shape[1]):
        total += totals[run, worker]
    out[run] = total / max(samples[run], 1)


def plan_weighted(
    program: Program, adjacency: Adjacency, probs: Tensor, are_fixed: bool
) -> tuple[Tensor, ...]:
    """The adjacency under `probs` [runs, E]. Fixed ones are weighed now, and may be [1, E]."""
    own = Program(len(probs), program.device) if are_fixed else program
    network = tuple(map(program.constant, adjacency))
    num_nodes = len(adjacency.starts) - 1
    slots = len(adjacency.edges)
    table = own.buffer(num_nodes, 3), own.buffer(slots), own.buffer(slots, dtype=torch.uint32)
    own.launch(_weigh, network, probs, table, lanes=num_nodes)
    if are_fixed:
        own.run()
    return *network[:2], *table


def count_workers(program: Program, numbers_each: int, cpu_threads: int = 1) -> int:
    """How many lanes of a run work side by side. No result depends on it."""
    wanted = _WORKERS_ON_CUDA if program.device.type == "cuda" else cpu_threads
    return max(min(wanted, _NUMBERS_FOR_WORKERS // numbers_each) // program.runs, 1)


def plan_scratch(program: Program, workers: int, num_nodes: int) -> tuple[Tensor, Tensor]:
    """Each worker's queue, and its marks of the nodes in it."""
    # A spare cache line keeps one thread's writes away from the next one's.
    return (
        program.buffer(workers, num_nodes + 16, dtype=torch.uint32),
        program.buffer(workers, num_nodes + 64, dtype=torch.bool),
    )


def plan_spread(
    program: Program,
    weighted: tuple[Tensor, ...],
    seeds: Tensor,
    keys: Tensor,
    samples: Tensor,
    most_samples: int,
) -> Tensor:
    """The nodes [runs] that `seeds` [1 or runs, K] reach, averaged over `samples` [runs] worlds."""
    num_nodes, out = len(weighted[0]) - 1, program.buffer()
    workers = count_workers(program, num_nodes + 64, torch.get_num_threads())
    totals = program.buffer(workers, dtype=torch.int64)
    work = seeds, keys, samples, plan_scratch(program, workers, num_nodes), totals
    stop = program.stop_flag(most_samples * (num_nodes + len(weighted[1])))
    program.launch(_spread, weighted, *work, stop, lanes=workers, coarse=workers > 1)
    program.launch(_average, totals, samples, out)
    return out
