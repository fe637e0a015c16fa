"""Problems whose true means differ from round to round. Regret is against each round's best."""

from __future__ import annotations

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, check_size, owned
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, lane_state, next_normal, next_uniform
from bayesband.backend.routine import Array, routine, row_of
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle
from bayesband.policies.learner import Learner, advance
from bayesband.problems.base import Problem, Turn, as_table, by_oracle, refuse_clicks
from bayesband.problems.fixed_means import draw_bernoulli, draw_gaussian
from bayesband.problems.ledger import plan_shortfall
from bayesband.validation.alignment import Axis, by_rows, row_names, with_shared_axis
from bayesband.validation.arrays import BINARY, REAL, ArrayLike, as_count, as_finite, as_scalar


@routine
def _locate(
    run: int, played: Array, starts: Array, period: int, phase: Array, fraction: Array
) -> None:
    """The row in force and the part of it that is over, by the `period` or else the `starts`."""
    if period:
        phase[run], fraction[run] = played[run] // period, (played[run] % period) / period
        return
    row, beyond = 0, len(starts)
    while beyond - row > 1:
        middle = (row + beyond) // 2
        row, beyond = (middle, beyond) if starts[middle] <= played[run] else (row, middle)
    phase[run], fraction[run] = row, 0.0
    if beyond < len(starts):
        fraction[run] = (played[run] - starts[row]) / (starts[beyond] - starts[row])


@routine
def _drift(
    run: int, arm: int, phases: Array, phase: Array, fraction: Array, gradual: int, out: Array
) -> None:
    now, then = phases[phase[run] % len(phases), arm], phases[(phase[run] + 1) % len(phases), arm]
    out[run, arm] = now + gradual * fraction[run] * (then - now)


@routine
def _draw_context(run: int, arm: int, keys: Array, contexts: Array, out: Array) -> None:
    row = int(next_uniform(lane_state(keys, run, out.shape[1]))[0] * len(contexts))
    state, size = lane_state(keys, run, arm), out.shape[2]
    for i in range(size):
        if len(contexts):
            out[run, arm, i] = contexts[row, arm, i]
        else:
            normal, state = next_normal(state)
            out[run, arm, i] = normal / math.sqrt(size)


@routine
def _mean_in_context(
    run: int, arm: int, features: Array, theta: Array, is_binary: int, out: Array
) -> None:
    total = 0.0
    for i in range(theta.shape[1]):
        total += features[run, arm, i] * theta[row_of(theta, run), i]
    out[run, arm] = 0.5 + 0.5 * math.tanh(0.5 * total) if is_binary else total


class _Changing(Problem):
    comparator = "the oracle's answer on each round's true means"

    def __init__(
        self,
        shape: tuple[int, ...],
        oracle: Oracle,
        noise_std: float | None,
        feedback: Feedback | None,
        features: ArrayLike | None,
        names: Axis | None = None,
    ) -> None:
        refuse_clicks(feedback)
        super().__init__(
            shape, oracle, feedback, BINARY if noise_std is None else REAL, features, names
        )
        self.noise_std = None if noise_std is None else as_scalar(noise_std, "noise_std", low=0)

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        means, oracle, size = self._plan_means(program), self.oracle, self.num_arms
        values = self._plan_best(program, means), oracle.plan_value(program, turn.action, means)
        plan_shortfall(program, *values, oracle.sign, turn.regret)
        seen = turn.arms.shape[1], turn.arms, turn.keys, means
        if self.noise_std is None:
            return program.map(draw_bernoulli, *seen, program.constant(np.arange(size)))
        return program.map(draw_gaussian, *seen, program.buffer(size, fill=self.noise_std))

    @abstractmethod
    def _plan_means(self, program: Program) -> Tensor:
        """This round's, [runs, L]."""


class Drifting(_Changing):
    """A non-stationary bandit, whose means go through P phases.

    Regret is dynamic: it is against the oracle's answer on each round's means.

    Args:
        means: [P, L], a row for each phase.
        oracle: The feasible actions, and their direction.
        period: The rounds in a phase. After the last phase, the first comes again.
        change_points: Instead of a period: the first round, counted from 1, of each row but the
            first, [P - 1]. The last row then lasts for ever.
        gradual: Move in a straight line from each row to the next, instead of jumping.
        noise_std: Of Gaussian outcomes. By default outcomes are 0/1.
        features: What a policy may know about the arms in advance, [L, d] or [runs, L, d].
        feedback: What a policy observes; by default `SemiBandit()`. Click models are refused.

    Examples:
        >>> problem = bb.problems.Drifting([[1, 0], [0, 1]], bb.TopK(1), change_points=[3])
        >>> first = bb.Policy(bb.BetaBernoulli(2, [99, 1], [1, 99]), bb.Greedy(), bb.TopK(1))
        >>> bb.simulate(problem, first, rounds=4, runs=1).regret["policy"].tolist()
        [[0.0, 0.0, 1.0, 2.0]]
    """

    change_points: tuple[int, ...] | None = None

    def __init__(
        self,
        means: ArrayLike,
        oracle: Oracle,
        period: int | None = None,
        *,
        change_points: ArrayLike | None = None,
        gradual: bool = False,
        noise_std: float | None = None,
        features: ArrayLike | None = None,
        feedback: Feedback | None = None,
    ) -> None:
        names, means = by_oracle(means, oracle, "means")
        phases = as_finite(means, "means", *(BINARY if noise_std is None else REAL)[:2])
        if phases.ndim != 2 or phases.size == 0:
            raise ValueError(f"means must be [P, L], but has shape {phases.shape}")
        super().__init__(phases.shape[1:], oracle, noise_std, feedback, features, names)
        self.phases, self.gradual = owned(phases, CPU), bool(gradual)
        if (period is None) == (change_points is None):
            raise ValueError("give either a period or change_points")
        self.period = None if period is None else as_count(period, "period")
        as_scalar(self.period or 1, "period", 1, 1e18)
        if change_points is not None:
            self.change_points = _as_change_points(change_points, len(phases))

    def _mean_bounds(self) -> tuple[float, float]:
        return float(self.phases.min()), float(self.phases.max())

    def _plan_means(self, program: Program) -> Tensor:
        phases, played = program.constant(self.phases), program.memory(dtype=torch.int64)
        starts = program.constant(np.array([1, *(self.change_points or ())], np.int64) - 1)
        place = program.buffer(dtype=torch.int64), program.buffer()
        program.launch(_locate, played, starts, self.period or 0, *place)
        program.launch(advance, played, 1)
        return program.map(_drift, self.num_arms, phases, *place, self.gradual)


def _as_change_points(points: ArrayLike, num_rows: int) -> tuple[int, ...]:
    rounds = as_finite(points, "change_points", 2, 1e15)
    if rounds.shape != (num_rows - 1,):
        raise ValueError(
            f"{num_rows} rows of means need change_points of shape ({num_rows - 1},), "
            f"not {rounds.shape}"
        )
    if (rounds % 1).any() or (np.diff(rounds) <= 0).any():
        raise ValueError("change_points must be whole rounds, in increasing order")
    return tuple(map(int, rounds))


class Contextual(_Changing):
    """A contextual bandit: each round brings features [L, d], and the means are features @ theta.

    A policy sees the features if its posterior is linear or logistic, and otherwise plays blind.

    Args:
        theta: [d] or [runs, d], the true coefficients.
        oracle: The feasible actions. Under a `Knapsack`, each round has that budget.
        contexts: [T, L, d], of which each round draws one; or the number of arms, whose features
            are then drawn from N(0, I / d). By default it is the oracle's number of arms.
        noise_std: Of Gaussian outcomes. With `None`, outcomes are 0/1 and features @ theta is their
            log-odds.
        feedback: What a policy observes; by default `SemiBandit()`. Click models are refused.
    """

    def __init__(
        self,
        theta: ArrayLike,
        oracle: Oracle,
        contexts: ArrayLike | int | None = None,
        noise_std: float | None = 1.0,
        *,
        feedback: Feedback | None = None,
    ) -> None:
        columns, (contexts, theta) = with_shared_axis(contexts=contexts, theta=theta)
        names, theta = row_names(contexts), as_finite(theta, "theta")
        if theta.ndim not in (1, 2) or theta.size == 0:
            raise ValueError(f"theta must be [d] or [runs, d], but has shape {theta.shape}")
        size = theta.shape[-1]
        contexts = getattr(oracle, "num_arms", None) if contexts is None else contexts
        if contexts is None:
            raise ValueError("give contexts= a table [T, L, d] or the number of arms")
        if np.isscalar(contexts):
            table = np.empty((0, as_count(contexts, "the number of arms"), size))
            check_size(table.shape[1:], CPU)
            typical = np.random.default_rng(0).normal(0, size**-0.5, table.shape[1:])
        else:
            table = as_finite(by_rows(contexts, names, "contexts"), "contexts")
            if table.ndim != 3 or table.size == 0 or table.shape[2] != size:
                raise ValueError(f"contexts must be [T, L, {size}], but has shape {table.shape}")
            typical = table[0]
        super().__init__(
            (*theta.shape[:-1], table.shape[1]), oracle, noise_std, feedback, typical, names
        )
        self._feature_names = columns
        self._theta, self._contexts = as_table(theta), owned(table, CPU)

    def check_learner(self, learner: Learner) -> None:
        super().check_learner(learner)
        size, own = self._theta.shape[1], getattr(learner._state, "num_features", None)
        if own not in (None, size):
            raise ValueError(f"it has {own} features, but the problem's contexts have {size}")
        mine, theirs = self._feature_names, learner._state._feature_names
        if mine and theirs and mine.has_labels and mine.conflicts_with(theirs):
            raise ValueError("its features have other names than the problem's, or another order")

    def _plan_features(self, program: Program, world: Stream) -> Tensor:
        features, keys = self._features(program), world.plan_keys(program)
        table = program.constant(self._contexts)
        program.launch(_draw_context, keys, table, features, lanes=self.num_arms)
        return features

    def _features(self, program: Program) -> Tensor:
        return program.once(self, lambda: program.buffer(*self._contexts.shape[1:]))

    def _plan_means(self, program: Program) -> Tensor:
        truth = program.rows(self._theta), self.noise_std is None
        return program.map(_mean_in_context, self.num_arms, self._features(program), *truth)
