"""Learns routes through an acyclic graph whose losses an adversary chooses."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, check_size, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.feedback import SemiBandit
from bayesband.graph import Graph
from bayesband.oracles.paths.best_path import LongestPath, ShortestPath
from bayesband.oracles.paths.routes import Routes
from bayesband.parts.batched import BatchedState
from bayesband.parts.observations import Played
from bayesband.policies.inputs import as_told
from bayesband.policies.learner import NO_REQUEST, Learner
from bayesband.policies.path_weights import draw_route, spread_probabilities, weigh_turns
from bayesband.validation.arrays import UNIT, ArrayLike, as_count, as_scalar, check_arms


class Tuning(NamedTuple):
    """In the notation of Gyorgy et al. (2007). Without a horizon, the rate is eta / sqrt(t)."""

    eta: float
    gamma: float
    beta: float


@routine
def _count_routes(
    run: int, network: tuple[Array, ...], gains: Array, total: Array, turns: Array
) -> None:
    weigh_turns(network, gains[run], 0.0, total[run], turns[run])


@routine
def _refresh(
    run: int, graph: tuple[Array, ...], state: tuple[Array, ...], rate: float, gamma: float
) -> None:
    network, floors = graph[0], graph[1]
    gains, turns, probabilities, nodes = state
    weigh_turns(network, gains[run], rate, nodes[run], turns[run])
    spread_probabilities(network, turns[run], floors, gamma, nodes[run], probabilities[run])


@routine
def _learn(
    run: int,
    routes: Array,
    losses: Array,
    graph: tuple[Array, ...],
    state: tuple[Array, ...],
    t: Array,
    tuning: tuple[float, float, float],
    anytime: int,
) -> None:
    _, _, lengths, arc_of = graph
    gains, _, probabilities, _ = state
    eta, gamma, beta = tuning
    for step in range(routes.shape[1]):
        rate = eta / math.sqrt(t[run] + step) if anytime else eta
        for slot in range(routes.shape[2]):
            if routes[run, step, slot] >= 0:
                arc, loss = arc_of[routes[run, step, slot]], losses[run, step, slot]
                if anytime:
                    gains[run, arc] -= loss / (probabilities[run, arc] + 0.5 * rate)
                else:
                    gains[run, arc] += (lengths[arc] - loss) / probabilities[run, arc]
        if not anytime:
            for arc in range(gains.shape[1]):
                gains[run, arc] += lengths[arc] * beta / probabilities[run, arc]
        _refresh(run, graph, state, rate, gamma)


class _Weights(BatchedState):
    _per_run = ("gains", "turns", "probabilities", "nodes")

    def __init__(self, num_edges: int, routes: Routes) -> None:
        super().__init__(num_edges, (), CPU)
        self.gains, self.turns, self.probabilities = (
            allocate((1, len(routes.arcs.edges)), CPU) for _ in range(3)
        )
        self.nodes = allocate((1, routes.num_nodes), CPU)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.gains, self.turns, self.probabilities, self.nodes


class AdversarialPath(Learner):
    """Exponential weights over routes, from the losses in [0, 1] of the edges travelled.

    With a `horizon` this is the algorithm of Gyorgy, Linder, Lugosi and Ottucsak (2007), whose
    bound holds with probability 1 - delta. It builds its own path cover, and counts an edge that
    skips levels as a chain with free edges, so that all routes have one length.

    Without one it uses a falling rate and implicit exploration (Neu 2015): an edge's loss is
    divided by its probability plus half the rate. That needs no forced rounds and is far faster.

    Args:
        dag: A directed graph with no cycle.
        source, target: The routes' ends.
        horizon: The number of rounds, if it is known.
        delta: The probability with which the bound for that horizon may fail.
        seed: Starts its random stream.
    """

    def __init__(
        self,
        dag: Graph,
        source: Hashable,
        target: Hashable,
        *,
        horizon: int | None = None,
        delta: float = 0.001,
        seed: int | None = None,
    ) -> None:
        oracle = ShortestPath(dag, source, target)
        self._routes = routes = oracle.routes
        if not routes.acyclic:
            raise ValueError("the adversarial learner needs a directed graph with no cycle")
        super().__init__(_Weights(dag.num_edges, routes), oracle, SemiBandit(), UNIT, seed)
        self.horizon = None if horizon is None else as_count(horizon, "horizon")
        self.delta = as_scalar(delta, "delta", 1e-100, 1)
        tails, heads, edges = routes.arcs
        self._lengths = (routes.depths[heads] - routes.depths[tails]).astype(np.float64)
        self._arc_of = np.full(dag.num_edges, -1)
        self._arc_of[edges] = np.arange(len(edges))
        self.route_length, self.padded_edges = routes.most_edges, int(self._lengths.sum())
        cover = (
            np.empty((0, 0), np.int64)
            if horizon is None
            else path_cover(LongestPath(dag, source, target))
        )
        self.cover = owned(cover, CPU)
        uses = np.bincount(cover[cover >= 0], minlength=dag.num_edges)
        self._floors = uses[edges] / max(len(cover), 1)
        self.log_routes = self._start(0.0)
        """The logarithm of the number of routes."""
        self.tuning = self._tune()
        self._start(self.tuning.gamma)

    @property
    def edge_probabilities(self) -> Tensor:
        """The probability that the next route has each edge, [..., E]."""
        probabilities = self._weights.probabilities
        out = allocate((len(probabilities), self.num_arms), self.device)
        out[:, self._routes.arcs.edges] = probabilities
        return out.view(*self._state.batch_shape, -1)

    @property
    def _weights(self) -> _Weights:
        return cast(_Weights, self._state)

    def ask(self, available: ArrayLike | None = None) -> Tensor:
        """A route, as its edges [K] in travel order. Only the randomness advances.

        Args:
            available: Refused, since the guarantee has no place for a mask.
        """
        if available is not None:
            raise ValueError("the adversarial learner's guarantee has no place for `available`")
        with self._state.plans.lock:
            return self._ask(self.plan_ask, NO_REQUEST, self.oracle.read_action)

    def tell(self, action: ArrayLike, outcome: ArrayLike) -> None:
        """Learn from one round, or from a log of N. If this raises, nothing has changed.

        Args:
            action: The edges of a whole route, [K] or [N, K], with -1 as padding.
            outcome: Their losses in [0, 1], in the same shape.
        """
        with self._state.plans.lock:
            routes, losses = as_told(self, action, outcome)
            self._check_routes(routes)
            self._tell(routes, losses)

    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        action = self.oracle.new_action(program, self.num_arms)
        keys, network = self._stream.plan_keys(program), self._graph(program)[0]
        exploration = program.constant(self.cover), self.tuning.gamma
        program.launch(draw_route, keys, network, self._weights.turns, *exploration, action)
        return action

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        state = self._graph(program), self._weights.tensors, self._t
        program.launch(_learn, played.arms, outcome, *state, self.tuning, self.horizon is None)

    def _check_routes(self, routes: np.ndarray) -> None:
        """Only a whole route has a probability by which its losses can be weighed."""
        check_arms(routes, self.num_arms)
        tails, heads, _ = self._routes.arcs
        arcs, used = self._arc_of[routes], routes >= 0
        left = np.sort(np.where(used, tails[arcs], self._routes.target))
        entered = np.sort(np.where(used, heads[arcs], self._routes.target))
        connected = (left[..., 1:] == entered[..., :-1]).all() and not left[..., 0].any()
        if (
            not connected
            or (entered[..., -1] != self._routes.target).any()
            or (arcs[used] < 0).any()
        ):
            raise ValueError("action must be the edges of a whole route from source to target")

    def _saved_arguments(self) -> dict[str, Any]:
        oracle = cast(ShortestPath, self.oracle)
        ends = {"source": oracle.source, "target": oracle.target}
        return {**super()._saved_arguments(), "dag": oracle.graph, **ends}

    def _graph(self, program: Program) -> tuple[Array, ...]:
        network = tuple(map(program.constant, (self._routes.starts, *self._routes.arcs)))
        return network, *map(program.constant, (self._floors, self._lengths, self._arc_of))

    def _start(self, gamma: float) -> float:
        """Give all routes the weight 1, and return the logarithm of their total."""
        program, weights = Program(1, CPU), self._weights
        graph, total = self._graph(program), program.buffer(self._routes.num_nodes)
        program.launch(_count_routes, graph[0], weights.gains, total, weights.turns)
        program.launch(_refresh, graph, weights.tensors, 0.0, gamma)
        program.run()
        return float(total[0, 0])

    def _tune(self) -> Tuning:
        n, k, edges, cover = self.horizon, self.route_length, self.padded_edges, len(self.cover)
        if n is None:
            return Tuning(math.sqrt(2 * self.log_routes / len(self._lengths)) or 1.0, 0.0, 0.0)
        # The caps are the theorem's conditions, which a very short horizon would break.
        gamma = min(2 * k * cover * math.sqrt(self.log_routes / (4 * n * k * k * cover)), 0.5)
        beta = min(math.sqrt(k * math.log(edges / self.delta) / (n * edges)), 1.0)
        return Tuning(gamma / (2 * k * cover), gamma, beta)

    def __repr__(self) -> str:
        return f"AdversarialPath({self.oracle!r}, horizon={self.horizon}, t={self.t})"


def path_cover(longest: LongestPath) -> np.ndarray:
    """Routes [C, K], padded with -1. Each takes as many edges as it can that no earlier one has."""
    uncovered = np.zeros(longest.graph.num_edges)
    uncovered[longest.routes.arcs.edges] = 1.0
    paths: list[np.ndarray] = []
    width = longest.routes.most_edges
    while uncovered.any():
        check_size((len(paths) + 1, width), CPU)
        path = longest(uncovered).numpy()
        uncovered[path] = 0.0
        paths.append(np.pad(path, (0, width - len(path)), constant_values=-1))
    return np.array(paths)
