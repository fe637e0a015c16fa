"""Learns routes through an acyclic graph whose losses an adversary chooses."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, check_size, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.graph import Graph
from bayesband.oracles.base import is_available
from bayesband.oracles.paths.best_path import LongestPath, ShortestPath
from bayesband.oracles.paths.routes import Routes
from bayesband.policies.adversarial.base import AdversarialLearner
from bayesband.policies.adversarial.estimates import BASELINES, UNIT, Estimates, gain_of
from bayesband.policies.adversarial.path_weights import (
    draw_route,
    spread_probabilities,
    weigh_turns,
)
from bayesband.validation.arrays import as_count, as_scalar, check_arms

# With a learned scale, the rate is this multiple of the one for losses in [0, 1].
_RATE_PER_UNIT = 0.4


class Tuning(NamedTuple):
    """In the notation of Gyorgy et al. (2007). Without a horizon, the rate is eta / sqrt(t)."""

    eta: float
    gamma: float
    beta: float


@routine
def _rate(eta: float, anytime: int, t: float) -> float:
    return eta / math.sqrt(max(t, 1.0)) if anytime else eta


@routine
def _weigh_routes(
    run: int,
    graph: tuple[Array, ...],
    estimates: tuple[Array, ...],
    available: Array,
    clock: tuple[Array, float],
    settings: tuple[float, float, int],
    out: tuple[Array, ...],
    flag: Array,
) -> None:
    network, floors = graph[0], graph[1]
    (gains, asleep, scale), (eta, gamma, anytime) = estimates, settings
    (turns, probabilities, nodes), told = out, clock[0][run] + clock[1]
    rate = _rate(eta, anytime, told) / scale[run, UNIT]
    for arc in range(gains.shape[1]):
        gain = scale[run, BASELINES] + gain_of(gains, asleep, run, arc, told + 1.0)
        is_open = is_available(available, run, network[3][arc])
        turns[run, arc] = rate * gain if is_open else -math.inf
    weigh_turns(network, nodes[run], turns[run])
    if nodes[run, 0] == -math.inf:
        flag[0] = 1
    spread_probabilities(network, turns[run], floors, gamma, nodes[run], probabilities[run])


@routine
def _count_routes(run: int, network: tuple[Array, ...], total: Array, turns: Array) -> None:
    weigh_turns(network, total[run], turns[run])


@routine
def _weights(
    run: int,
    slot: int,
    route: Array,
    arc_of: Array,
    probabilities: Array,
    t: Array,
    settings: tuple[float, float, int],
    out: Array,
) -> None:
    """1 / the probability of each of the route's edges, and in any further slots of every arc."""
    (eta, _, anytime), width = settings, route.shape[1]
    if slot < width and route[run, slot] < 0:
        out[run, slot] = 0.0
    else:
        arc = arc_of[route[run, slot]] if slot < width else slot - width
        implicit = 0.5 * _rate(eta, anytime, t[run]) if anytime else 0.0
        out[run, slot] = 1.0 / (probabilities[run, arc] + implicit)


@routine
def _estimate_padded(
    run: int, told: tuple[Array, ...], graph: tuple[Array, ...], beta: float, gains: Array
) -> None:
    """The paper's estimate, where an arc is a chain of edges that each gain at most 1."""
    (route, losses, weights), (_, _, lengths, arc_of) = told, graph
    first = weights.shape[2] - gains.shape[1]
    for slot in range(route.shape[2]):
        if route[run, 0, slot] >= 0:
            arc = arc_of[route[run, 0, slot]]
            gains[run, arc] += (lengths[arc] - losses[run, 0, slot]) * weights[run, 0, slot]
    for arc in range(gains.shape[1]):
        gains[run, arc] += lengths[arc] * beta * weights[run, 0, first + arc]


class _Weights(Estimates):
    _per_run = ("turns", "probabilities", "nodes")

    def __init__(self, num_edges: int, routes: Routes) -> None:
        super().__init__(num_edges, len(routes.arcs.edges))
        self.turns, self.probabilities = (allocate(self.gains.shape, CPU) for _ in range(2))
        self.nodes = allocate((1, routes.num_nodes), CPU)


class AdversarialPath(AdversarialLearner):
    """Exponential weights over routes, from the losses in [0, 1] of the edges travelled.

    With a `horizon` this is the algorithm of Gyorgy, Linder, Lugosi and Ottucsak (2007), whose
    bound holds with probability 1 - delta. It builds its own path cover, and counts an edge that
    skips levels as a chain with free edges, so that all routes have one length.

    Without one it uses a falling rate and implicit exploration (Neu 2015): an edge's loss is
    divided by its probability plus half the rate. That needs no forced rounds and is far faster.
    Only then does `ask` take a mask.

    Args:
        dag: A directed graph with no cycle.
        source, target: The routes' ends.
        horizon: The number of rounds, if it is known.
        delta: The probability with which the bound for that horizon may fail.
        learn_scale: Take losses in any unit, and follow their level and spread. Not with a horizon.
        seed: Starts its random stream.
    """

    _state: _Weights

    def __init__(
        self,
        dag: Graph,
        source: Hashable,
        target: Hashable,
        *,
        horizon: int | None = None,
        delta: float = 0.001,
        learn_scale: bool | None = None,
        seed: int | None = None,
    ) -> None:
        oracle = ShortestPath(dag, source, target)
        self._routes = routes = oracle.routes
        if not routes.acyclic:
            raise ValueError("the adversarial learner needs a directed graph with no cycle")
        if learn_scale and horizon is not None:
            raise ValueError("the rule for a horizon needs losses in [0, 1]; leave out learn_scale")
        super().__init__(_Weights(dag.num_edges, routes), oracle, learn_scale, seed)
        self.horizon = None if horizon is None else as_count(horizon, "horizon")
        self.delta = as_scalar(delta, "delta", 1e-100, 1)
        tails, heads, edges = routes.arcs
        self._lengths = (routes.depths[heads] - routes.depths[tails]).astype(np.float64)
        self._column_of = np.full(dag.num_edges, -1)
        self._column_of[edges] = np.arange(len(edges))
        self._sizes_differ = bool(self._lengths.max() > 1)
        self.route_length, self.padded_edges = routes.most_edges, int(self._lengths.sum())
        cover = (
            np.empty((0, 0), np.int64)
            if horizon is None
            else path_cover(LongestPath(dag, source, target))
        )
        self.cover = owned(cover, CPU)
        uses = np.bincount(cover[cover >= 0], minlength=dag.num_edges)
        self._floors = uses[edges] / max(len(cover), 1)
        self.log_routes = self._count_routes()
        """The logarithm of the number of routes."""
        self.tuning = self._tune()
        self._plan_refresh(program := Program(1, CPU))
        program.run()

    @property
    def edge_probabilities(self) -> Tensor:
        """The probability that the next route has each edge, [..., E]."""
        probabilities = self._state.probabilities
        out = allocate((len(probabilities), self.num_arms), self.device)
        with self._state.plans.lock:
            out[:, self._routes.arcs.edges] = probabilities
        return out.view(*self._state.batch_shape, -1)

    def _plan_choice(self, program: Program, available: Tensor) -> Tensor:
        turns, _, _ = self._plan_distribution(program, available)
        action = self.oracle.new_action(program, self.num_arms)
        keys, network = self._stream.plan_keys(program), self._graph(program)[0]
        exploration = program.constant(self.cover), self.tuning.gamma
        program.launch(draw_route, keys, network, turns, *exploration, action)
        return action

    def _plan_weights(self, program: Program, arms: Tensor, available: Tensor) -> Tensor:
        _, probabilities, _ = self._plan_distribution(program, available)
        size = arms.shape[1] + (0 if self.horizon is None else probabilities.shape[1])
        given = arms, program.constant(self._column_of), probabilities
        return program.map(_weights, size, *given, self._t, self._settings)

    def _plan_estimate(self, program: Program, told: tuple[Tensor, ...], *state: Tensor) -> None:
        if self.horizon is None:
            return super()._plan_estimate(program, told, *state)
        program.launch(_estimate_padded, told, self._graph(program), self.tuning.beta, state[0])

    def _plan_refresh(self, program: Program) -> None:
        everything = program.buffer(0, dtype=torch.bool)
        self._plan_weighing(program, everything, 0.0, self._plan_distribution(program, everything))

    def _plan_distribution(self, program: Program, available: Tensor) -> tuple[Tensor, ...]:
        """The turns, the arcs' probabilities, and working memory for the nodes."""
        kept = self._state.turns, self._state.probabilities, self._state.nodes
        if not available.numel():
            return kept
        if self.horizon is not None:
            raise ValueError("the guarantee for a horizon has no place for `available`")

        def plan() -> tuple[Tensor, ...]:
            out = tuple(program.buffer(it.shape[1]) for it in kept)
            self._plan_weighing(program, available, -1.0, out)
            return out

        return program.once((self, "distribution"), plan)

    def _plan_weighing(
        self, program: Program, available: Tensor, lag: float, out: tuple[Tensor, ...]
    ) -> None:
        """The clock plus `lag` is the number of rounds that the estimates hold."""
        state, flag = self._state, program.buffer(dtype=torch.int64)
        if available.numel():
            flag = program.flag("the target is unreachable over the available edges")
        given = self._graph(program), (state.gains, state.asleep, state.scale), available
        program.launch(_weigh_routes, *given, (self._t, lag), self._settings, out, flag)

    @property
    def _settings(self) -> tuple[float, float, bool]:
        return self.tuning.eta, self.tuning.gamma, self.horizon is None

    def _check_unasked(self, arms: np.ndarray) -> None:
        """Only a whole route has a probability by which its losses can be weighed."""
        check_arms(arms, self.num_arms)
        tails, heads, _ = self._routes.arcs
        arcs, used = self._column_of[arms], arms >= 0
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
        return network, *map(program.constant, (self._floors, self._lengths, self._column_of))

    def _count_routes(self) -> float:
        program = Program(1, CPU)
        total, turns = program.buffer(self._routes.num_nodes), program.buffer(len(self._lengths))
        program.launch(_count_routes, self._graph(program)[0], total, turns)
        program.run()
        return float(total[0, 0])

    def _tune(self) -> Tuning:
        n, k, edges, cover = self.horizon, self.route_length, self.padded_edges, len(self.cover)
        if n is None:
            eta = math.sqrt(2 * self.log_routes / len(self._lengths)) or 1.0
            return Tuning(eta * (_RATE_PER_UNIT if self.learn_scale else 1.0), 0.0, 0.0)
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
