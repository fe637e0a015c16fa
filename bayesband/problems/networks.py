"""Problems in which a policy chooses nodes, and sees whether the edges that they set off fired."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, routine, row_of
from bayesband.graph import Graph
from bayesband.oracles.base import pad_from
from bayesband.oracles.influence import coverage
from bayesband.oracles.influence.cascades import (
    plan_scratch,
    plan_spread,
    plan_weighted,
    reach,
    reach_all,
    unmark,
)
from bayesband.oracles.influence.maximization import InfluenceMaximization
from bayesband.oracles.influence.nodes import NodeOracle, checked_probabilities
from bayesband.problems.base import Problem, Turn, as_table, by_oracle
from bayesband.problems.ledger import Ledger, plan_shortfall
from bayesband.problems.regret import is_rescaled, measured
from bayesband.validation.alignment import row_names
from bayesband.validation.arrays import BINARY, ArrayLike

# The comparator is found once, so it can afford nine times the samples.
_FINER_COMPARATOR = 3
_FEWEST_WORLDS, _MOST_WORLDS, _EDGES_PER_ROUND = 8, 64, 1 << 20


@routine
def _fires(run: int, edge: int, keys: Array, probs: Array) -> bool:
    """An edge's coin is its own, so policies that set off the same edge see the same."""
    return next_uniform(lane_state(keys, run, edge))[0] < probs[row_of(probs, run), edge]


@routine
def _toss(run: int, slot: int, edges: Array, keys: Array, probs: Array, out: Array) -> None:
    if edges[run, slot] >= 0:
        out[run, slot] = _fires(run, edges[run, slot], keys, probs)


@routine
def _set_off(
    run: int,
    network: tuple[Array, ...],
    world: tuple[Array, Array],
    action: Array,
    passes_on: int,
    arriving: tuple[Array, Array],
    scratch: tuple[Array, ...],
    seen_edges: Array,
) -> None:
    """List the edges that start at a chosen node, or if it `passes_on`, at an influenced one.

    So are those that end there, if `arriving` has each node's.
    """
    (starts, neighbours, edges), (keys, probs) = network, world
    queue, seen, listed = scratch[0][run, 0], scratch[1][run, 0], scratch[2][run]
    size, done, count = reach_all(action[run], queue, seen), 0, 0
    while done < np.int64(size):
        for slot in range(starts[queue[done]], starts[queue[done] + 1]):
            edge = edges[slot]
            if not listed[edge]:  # an undirected edge has two slots
                seen_edges[run, count], listed[edge], count = edge, True, count + 1
            if passes_on:
                size = reach(neighbours[slot], _fires(run, edge, keys, probs), queue, seen, size)
        done += 1
    for place in range(np.int64(size) if len(arriving[0]) else 0):
        for slot in range(arriving[0][queue[place]], arriving[0][queue[place] + 1]):
            edge = arriving[1][slot]
            if not listed[edge]:
                seen_edges[run, count], listed[edge], count = edge, True, count + 1
    unmark(queue, seen, size)
    unmark(seen_edges[run], listed, count)
    pad_from(seen_edges, run, count)


@routine
def _worlds_needed(
    run: int,
    action: Array,
    best: Array,
    worlds: int,
    always: int,
    keys: Array,
    counts: Array,
    own_keys: Array,
) -> None:
    """None, if the seeds are the comparator's. The worlds get keys apart from the edges' coins."""
    shared = 0
    for slot in range(action.shape[1]):
        for other in range(best.shape[1]):
            shared += action[run, slot] == best[row_of(best, run), other]
    counts[run] = worlds if always or shared < best.shape[1] else 0
    own_keys[run] = ~keys[run]


class _NodeProblem(Problem):
    oracle: NodeOracle
    chooses_nodes = True
    observed = "source"
    comparator = "the oracle's answer on the true probabilities"

    def __init__(
        self,
        oracle: NodeOracle,
        comparator: NodeOracle,
        probabilities: ArrayLike | str,
        features: ArrayLike | None,
        regret: str,
    ) -> None:
        probs = checked_probabilities(oracle.graph, probabilities)
        names = (
            oracle.graph.axis_for(row_names(features))
            or by_oracle(probabilities, oracle, "probabilities")[0]
        )
        super().__init__(probs.shape, oracle, None, BINARY, features, names)
        measure = measured(self, regret)  # checked before the long search for the best
        self.graph, self.k, self.probabilities = oracle.graph, oracle.k, owned(probs, CPU)
        self._table = as_table(probs)
        self._best = owned(
            np.stack([comparator.as_action(comparator(p), 0) for p in self._table]), CPU
        )
        vars(self).update(measure)

    def plan_arms(self, program: Program, action: Tensor, keys: Tensor) -> Tensor:
        adjacency, width = self._adjacency()
        listed = program.buffer(self.num_arms, dtype=torch.bool)
        scratch = *plan_scratch(program, 1, self.graph.num_nodes), listed
        network = tuple(map(program.constant, adjacency))
        edges = program.buffer(width, dtype=torch.int64, fill=-1)
        world, passes_on = (keys, program.rows(self._table)), self.oracle.passes_on
        no_arcs = (part[:0].copy() for part in adjacency)
        starts, _, inward = self.graph.incoming if self.observed == "either" else no_arcs
        arriving = program.constant(starts), program.constant(inward)
        program.launch(_set_off, network, world, action, passes_on, arriving, scratch, edges)
        return edges[:, None]

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        probs = program.rows(self._table)
        best = program.buffer(self.k, dtype=torch.int64).copy_(program.rows(self._best))
        values = self._plan_values(program, best, turn, probs)
        plan_shortfall(program, *values, 1.0, turn.regret)
        return program.map(_toss, turn.arms.shape[1], turn.arms, turn.keys, probs)

    def _adjacency(self) -> tuple[tuple[np.ndarray, ...], int]:
        """The edges by their start, and how many of them one round can set off."""
        return self.graph.outgoing, self.num_arms

    def _plan_values(
        self, program: Program, best: Tensor, turn: Turn, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The values [runs] of the comparator and of the policy's action."""
        value = self.oracle.plan_value
        return value(program, best, probs), value(program, turn.action, probs)


class Influence(_NodeProblem):
    """Online influence maximization under the independent cascade model, with edge feedback.

    Each round, k seeds start a cascade, and an edge is seen when its start is reached (Wen, Kveton,
    Valko and Vaswani 2017). The policy's spread and the best are estimated in the same fresh
    worlds, so the error averages out over the rounds, and is 0 when the seeds are the same.

    Args:
        graph: A `Graph`, whose E edges are the arms.
        probabilities: Each edge's probability: [E], [runs, E], one number for all, "1/in-degree",
            or a name in `graph.edge_data`.
        k: How many seeds a round has.
        epsilon: That of the `InfluenceMaximization` oracle. The best seeds are found with a third.
        features: What a policy may know about the edges in advance, [E, d] or [runs, E, d].
        regret: With a the oracle's approximation ratio times the probability that it holds, a round
            adds best - own ("oracle"), a * best - own ("approximation", as for CUCB) or
            best - own / a ("scaled", as for IMLinUCB).
        observed: An edge is seen when its "source" is reached, or when "either" end is. One whose
            target alone is reached shows whether it would have fired, and reaches no one.

    Examples:
        >>> graph = bb.Graph([("Ann", "Bo"), ("Bo", "Cy"), ("Dee", "Cy")])
        >>> problem = bb.problems.Influence(graph, 1.0, k=1, observed="either")
        >>> study = {"rounds": 5, "runs": 1, "keep_policies": True}
        >>> results = bb.simulate(problem, bb.default_policy(problem), **study)
        >>> results.policies["policy"].posterior.counts[0, 2].item()
        5.0
    """

    def __init__(
        self,
        graph: Graph,
        probabilities: ArrayLike | str,
        k: int,
        *,
        epsilon: float = 0.1,
        features: ArrayLike | None = None,
        regret: str = "oracle",
        observed: str = "source",
    ) -> None:
        if not isinstance(observed, str) or observed not in ("source", "either"):
            raise ValueError(f'observed must be "source" or "either", not {observed!r}')
        if observed != self.observed:  # which keeps the digests of studies that have the default
            self.observed = observed
        oracle = InfluenceMaximization(graph, k, epsilon)
        finer = InfluenceMaximization(graph, k, max(oracle.epsilon / _FINER_COMPARATOR, 0.001))
        super().__init__(oracle, finer, probabilities, features, regret)

    def _plan_values(
        self, program: Program, best: Tensor, turn: Turn, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        worlds = min(max(_EDGES_PER_ROUND // self.num_arms, _FEWEST_WORLDS), _MOST_WORLDS)
        counts, keys = (program.buffer(dtype=torch.int64) for _ in range(2))
        always = is_rescaled(self) or Ledger.of(program).wants_value
        program.launch(_worlds_needed, turn.action, best, worlds, always, turn.keys, counts, keys)
        weighted = plan_weighted(program, self.graph.outgoing, probs, are_fixed=True)
        return (
            plan_spread(program, weighted, best, keys, counts, worlds),
            plan_spread(program, weighted, turn.action, keys, counts, worlds),
        )


class Coverage(_NodeProblem):
    """Online probabilistic maximum coverage (Chen, Wang and Yuan 2013).

    Each round, k sources try all their edges, which are seen, and earn the number of targets that
    they reach. Regret is exact, and against the greedy sources under the true probabilities.

    Args:
        graph: A `Graph` whose E edges, the arms, each run from a source to a target.
        probabilities: Each edge's probability: [E], [runs, E], one number for all, "1/in-degree",
            or a name in `graph.edge_data`.
        k: How many sources a round has.
        features: What a policy may know about the edges in advance, [E, d] or [runs, E, d].
        regret: With a = 1 - 1/e, a round adds best - own ("oracle"), a * best - own
            ("approximation") or best - own / a ("scaled").
    """

    oracle: coverage.Coverage

    def __init__(
        self,
        graph: Graph,
        probabilities: ArrayLike | str,
        k: int,
        *,
        features: ArrayLike | None = None,
        regret: str = "oracle",
    ) -> None:
        oracle = coverage.Coverage(graph, k)
        super().__init__(oracle, oracle, probabilities, features, regret)

    def _adjacency(self) -> tuple[tuple[np.ndarray, ...], int]:
        network = self.oracle.network
        return network, int(np.sort(np.diff(network.starts))[-self.k :].sum())
