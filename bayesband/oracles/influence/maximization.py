"""Whom to seed, so that an independent cascade reaches the most nodes."""

from __future__ import annotations

import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import MOST_NUMBERS, device_of
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.graph import Graph, as_graph
from bayesband.oracles.base import evaluate_pairs
from bayesband.oracles.influence import reverse_sets, seed_search
from bayesband.oracles.influence.cascades import (
    count_workers,
    plan_scratch,
    plan_spread,
    plan_weighted,
)
from bayesband.oracles.influence.nodes import (
    GREEDY_RATIO,
    NO_NODE_AVAILABLE,
    NodeOracle,
    checked_probabilities,
)
from bayesband.validation.arrays import ArrayLike, as_count, as_scalar

MOST_SAMPLES = 10**9
_SAMPLES_FOR_A_VALUE = 4000
# Sampling goes on past the certificate until the seeds cover this many sets, or this much work is
# done for each node and edge. Both are for epsilon = 0.1, and grow with 1 / epsilon^2.
_COVERED, _COVERED_PER_SEED = 1700, 35
_WORK, _LEAST_WORK = 16, 1 << 18
# The certificate and its checks can take this many times that work, if all nodes are alike.
_MOST_WORK_OVER_GOAL = 3
# A direct call is one decision and not one of many rounds, so it gets more time and memory.
_MORE_WORK_IN_A_CALL, _MOST_MORE_WORK, _ROOM_IN_A_CALL = 36, 8_000_000, 8
# While no set is large, it also does this much for each node, to tell similar nodes apart.
_WORK_PER_NODE_IN_A_CALL = 180
_ENTRIES_PER_NODE, _LEAST_ENTRIES_PER_NODE, _MOST_ENTRIES = 4, 400, 88_000_000
_EDGES_WORTH_THREADS = 1 << 21
_SPARE_SETS, _WHOLE_SETS_PER_WORKER = 4096, 8


class Seeds(NamedTuple):
    """What `InfluenceMaximization.solve` gives: seeds, and the bounds that certify them.

    The bounds hold together with probability at least 1 - 1 / max(nodes, 1000).

    Args:
        nodes: The seeds by label, best first, [..., k]. They are a tensor if all labels are whole
            numbers from 0 up, and otherwise a list.
        ratio: [...], the fraction of the best possible spread that the seeds reach at least.
        least_spread: [...], a lower bound on their spread.
        most_possible: [...], an upper bound on the spread of any k seeds.
    """

    nodes: Any
    ratio: Tensor
    least_spread: Tensor
    most_possible: Tensor


class InfluenceMaximization(NodeOracle):
    """The k seeds from which an independent cascade reaches the most nodes, best first.

    The scores are the edges' probabilities. Seeds are chosen greedily from reverse-reachable sets
    (SUBSIM; Guo, Wang, Wei and Chen 2020), which are drawn until the seeds' spread is certified to
    be at least 1 - 1/e - epsilon of the best (OPIM-C; Tang, Tang, Xiao and Yuan 2018). That fails
    with probability at most 1 / max(nodes, 1000).

    Args:
        graph: A `Graph`, whose edges are the arms. An undirected edge works both ways, with one
            probability.
        k: How many seeds to choose.
        epsilon: The slack in the guarantee, from 0.001 to 0.6. Time grows as 1 / epsilon^2, and a
            smaller one gives slightly better seeds.
        seed: The random seed. With the same one, the same input gives the same answer.

    Examples:
        >>> graph = bb.Graph([("Ann", "Bo"), ("Ann", "Cy"), ("Ann", "Dee"), ("Eve", "Flo")])
        >>> bb.InfluenceMaximization(graph, k=2)(0.9)
        ['Ann', 'Eve']
    """

    passes_on = True

    def __init__(self, graph: Graph, k: int, epsilon: float = 0.1, *, seed: int = 0) -> None:
        super().__init__(graph, k, as_graph(graph).num_nodes, "nodes")
        self.epsilon = as_scalar(epsilon, "epsilon", 0.001, 0.6)
        self.seed = as_count(seed, "seed", least=0)
        self.guarantee = GREEDY_RATIO - self.epsilon
        self.failure_chance = 1 / max(graph.num_nodes, 1000)
        self._roots = np.random.default_rng(seed).permutation(graph.num_nodes).astype(np.uint32)

    def __call__(self, scores: ArrayLike, available: ArrayLike | None = None) -> Any:
        """The seeds by label, [..., k]: the `nodes` of `solve`.

        Args:
            scores: Each edge's probability: [..., E], one number for all, "1/in-degree",
                or a name in `graph.edge_data`.
            available: The nodes that may be seeds: their labels, or a mask in the order of
                `graph.nodes`. By default all.
        """
        return self.solve(scores, available).nodes

    def solve(self, probabilities: ArrayLike | str, available: ArrayLike | None = None) -> Seeds:
        """The seeds, with the approximation ratio that was certified for them.

        It warns if the memory for samples fills before the ratio reaches the guarantee.

        Args:
            probabilities: Each edge's probability: [..., E], one number for all, "1/in-degree",
                or a name in `graph.edge_data`.
            available: The nodes that may be seeds: their labels, or a mask in the order of
                `graph.nodes`. By default all.

        Returns:
            `nodes`, `ratio`, and the bounds behind that, `least_spread` and `most_possible`.
        """
        with self._plans.lock:
            program, action = self._run(probabilities, available)
            bounds = self._certificate(program).clone().view(*action.tensor.shape[:-1], 2)
            lower, upper = bounds.unbind(-1)
            seeds = Seeds(self.read_action(action), (lower / upper).clamp(max=1.0), lower, upper)
        if (worst := float(seeds.ratio.min())) < self.guarantee:
            warnings.warn(
                f"sampling reached its memory limit at the certified ratio {worst:.3f}; "
                "raise epsilon, or solve fewer inputs at a time",
                RuntimeWarning,
                stacklevel=2,
            )
        return seeds

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        return self._plan_search(program, scores, available, more_work=0, room=1)

    def plan_value(self, program: Program, action: Tensor, means: Tensor) -> Tensor:
        return _plan_estimate(self.graph, _SAMPLES_FOR_A_VALUE, self.seed, program, action, means)

    def _plan_call(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        more_work = min(_MORE_WORK_IN_A_CALL * self.graph.num_edges, _MOST_MORE_WORK)
        return self._plan_search(program, scores, available, more_work, _ROOM_IN_A_CALL)

    def _plan_search(
        self,
        program: Program,
        scores: Tensor,
        available: Tensor,
        more_work: int,
        room: int,
    ) -> Tensor:
        size, goal = self.graph.num_nodes, self._goal(more_work)
        weighted = plan_weighted(program, self.graph.incoming, scores, are_fixed=False)
        pools = self._plan_pools(program, goal, room)
        workers = pools[0].shape[1]
        scratch = plan_scratch(program, workers, size)
        search = program.buffer(reverse_sets.COLUMNS, dtype=torch.int64)
        tallies = program.buffer(workers, reverse_sets.COLUMNS, dtype=torch.int64)
        gains = program.buffer(size)
        heap = program.buffer(size), program.buffer(size, dtype=torch.int64)
        action, is_seed = self.new_action(program, size), program.buffer(size, dtype=torch.bool)
        sample, answer = (gains, pools, tallies), (action, is_seed, self._certificate(program))
        roots, flag = program.constant(self._roots), program.flag(NO_NODE_AVAILABLE)
        stop = program.stop_flag(_MOST_WORK_OVER_GOAL * goal[-1])
        by_worker = partial(program.launch, lanes=workers, coarse=workers > 1)

        program.launch(seed_search.begin, scores, self.seed % 2**63, search)
        # The stages are all planned, and do nothing once the search is done, so no host decides.
        for stage in range(seed_search.STAGES):
            by_worker(
                reverse_sets.draw_sets, weighted, roots, search, scratch, pools, tallies, stop
            )
            by_worker(seed_search.add_totals, search, pools[1], gains)
            program.launch(seed_search.choose, stage, goal, available, sample, heap, search, answer)
            by_worker(reverse_sets.check_seeds, weighted, is_seed, search, scratch, tallies, stop)
            program.launch(seed_search.judge, goal, tallies, search, answer, flag)
        return action

    def _build_call(
        self, shape: tuple[int, ...], device: torch.device, masked: bool
    ) -> tuple[Program, Port, Port, Port]:
        if len(shape) > 1:  # a batch's sets take far more memory than its scores, so one is kept
            self._plans.clear()
        return super()._build_call(shape, device, masked)

    def _certificate(self, program: Program) -> Tensor:
        return program.once(self, partial(program.buffer, 2))

    def _goal(self, more_work: int) -> tuple[float, ...]:
        effort, size = (0.1 / self.epsilon) ** 2, self.graph.num_nodes
        work = max(_WORK * (size + self.graph.num_edges) + more_work, _LEAST_WORK)
        return (
            self.guarantee,
            math.log(2 * seed_search.GRID_POINTS / self.failure_chance),
            math.log(2 * seed_search.STAGES / self.failure_chance),
            effort * (_COVERED + _COVERED_PER_SEED * self.k),
            effort * work,
            effort * max(work, _WORK_PER_NODE_IN_A_CALL * size if more_work else 0),
        )

    def _plan_pools(
        self, program: Program, goal: tuple[float, ...], room: int
    ) -> tuple[Tensor, ...]:
        size, (*_, covered, _, work) = self.graph.num_nodes, goal
        # An entry takes two units of work, and no node has more entries than the seeds cover sets.
        # The certificate can need more, if all nodes are alike.
        per_node = max(_ENTRIES_PER_NODE / self.epsilon**2, _LEAST_ENTRIES_PER_NODE)
        wanted = min(covered * size, work / 2) + room * per_node * size
        entries = min(wanted + min(_SPARE_SETS * size, _LEAST_WORK), _MOST_ENTRIES)
        entries = min(entries, MOST_NUMBERS[program.device.type] // (3 * program.runs))
        threads = torch.get_num_threads() if self.graph.num_edges >= _EDGES_WORTH_THREADS else 1
        workers = count_workers(program, _WHOLE_SETS_PER_WORKER * size + 64, threads)
        workers = max(min(workers, int(entries) // size), 1)
        # Workers cannot lend each other room, and any of them may draw sets of all the nodes.
        each = max(int(entries) // workers, _WHOLE_SETS_PER_WORKER * size * (workers > 1))
        return (
            program.buffer(workers, size, dtype=torch.uint32),
            program.buffer(workers, size),
            program.buffer(workers, size),
            program.buffer(workers, each, 3, dtype=torch.uint32),
            program.buffer(workers, each // 2, dtype=torch.uint32),
            program.buffer(workers, each // 2),
        )

    def __repr__(self) -> str:
        return f"InfluenceMaximization({self.graph!r}, k={self.k}, epsilon={self.epsilon:g})"


def _plan_estimate(
    graph: Graph, samples: int, seed: int, program: Program, seeds: Tensor, probs: Tensor
) -> Tensor:
    """All runs meet the same worlds, so their differences are more exact than their values."""
    keys = Stream(seed, 1, program.device).counters.repeat(program.runs)
    counts = program.buffer(dtype=torch.int64, fill=samples)
    weighted = plan_weighted(program, graph.outgoing, probs, are_fixed=True)
    return plan_spread(program, weighted, seeds, keys, counts, samples)


def expected_spread(
    graph: Graph, probabilities: ArrayLike | str, seeds: Any, samples: int = 1000, *, seed: int = 0
) -> Tensor:
    """How many nodes an independent cascade reaches, the seeds included, by Monte Carlo.

    All entries of a batch use the same random numbers, so their differences are more exact than
    their values.

    Args:
        graph: A `Graph` with E edges.
        probabilities: Each edge's probability: [..., E], one number for all, "1/in-degree",
            or a name in `graph.edge_data`.
        seeds: A list of nodes by label, or nested lists [..., K] for a batch.
        samples: How many cascades to average.
        seed: The random seed.

    Returns:
        The spread [...], with the batch's shape.

    Examples:
        >>> chain = bb.Graph([("a", "b"), ("b", "c")])
        >>> bb.expected_spread(chain, 1.0, [["a"], ["c"]]).tolist()
        [3.0, 1.0]
    """
    device = device_of(probabilities)
    probs = checked_probabilities(as_graph(graph), probabilities)
    seed = as_count(seed, "seed", least=0)
    if as_count(samples, "samples") > MOST_SAMPLES:
        raise ValueError(f"samples must be at most {MOST_SAMPLES:,}, but got {samples:,}")
    plan = partial(_plan_estimate, graph, samples, seed)
    return evaluate_pairs(graph.labels.indices(seeds), probs, device, plan)
