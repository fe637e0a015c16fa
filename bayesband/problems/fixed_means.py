"""Problems in which each arm has a fixed distribution and an action earns their sum."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.generators import plan_generators
from bayesband.backend.program import Port, Program
from bayesband.backend.random import lane_state, next_normal, next_uniform
from bayesband.backend.routine import Array, routine, row_of
from bayesband.feedback import Feedback
from bayesband.oracles.base import Oracle
from bayesband.posteriors.base import Posterior
from bayesband.problems.base import Problem, Turn, as_table, by_oracle, plan_pick, refuse_clicks
from bayesband.validation.alignment import Axis, by_last, by_rows
from bayesband.validation.arrays import (
    BINARY,
    REAL,
    ArrayLike,
    Range,
    as_finite,
    as_indices,
    as_numbers,
    as_weights,
    broadcast,
)

# An outcome's lane is its arm, not its slot, so policies that choose the same arm see the same.


@routine
def draw_bernoulli(
    run: int, slot: int, arms: Array, keys: Array, means: Array, groups: Array, out: Array
) -> None:
    arm = arms[run, slot]
    if arm >= 0:
        draw = next_uniform(lane_state(keys, run, groups[arm]))[0]
        out[run, slot] = draw < means[row_of(means, run), arm]


@routine
def draw_gaussian(
    run: int, slot: int, arms: Array, keys: Array, means: Array, spread: Array, out: Array
) -> None:
    arm, row = arms[run, slot], row_of(means, run)
    if arm >= 0:
        noise = next_normal(lane_state(keys, run, arm))[0]
        out[run, slot] = means[row, arm] + spread[row, arm] * noise


@routine
def _uniform(
    run: int, slot: int, arms: Array, keys: Array, low: Array, high: Array, out: Array
) -> None:
    arm, row = arms[run, slot], row_of(low, run)
    if arm >= 0:
        fraction = next_uniform(lane_state(keys, run, arm))[0]
        out[run, slot] = low[row, arm] + fraction * (high[row, arm] - low[row, arm])


class FixedMeans(Problem):
    """An action is worth the sum of its arms' `means`, each times its known weight if any."""

    def __init__(
        self,
        means: np.ndarray,
        oracle: Oracle,
        outcome_range: Range,
        features: ArrayLike | None,
        weights: ArrayLike | None,
        feedback: Feedback | None,
        names: Axis | None = None,
    ) -> None:
        refuse_clicks(feedback)
        super().__init__(means.shape, oracle, feedback, outcome_range, features, names)
        self.means = owned(means, CPU)
        self.weights = as_weights(self._by_arm(weights, "weights"), self.num_arms)
        self._worth = as_table(means if self.weights is None else means * self.weights.numpy())
        self._best = self.oracle.value(self.oracle(self._worth), self._worth)

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        value = self.oracle.plan_value(program, turn.action, program.rows(self._worth))
        self._plan_regret(program, turn, self._best, value)
        return self._plan_outcomes(program, turn.arms, turn.keys)

    def _mean_bounds(self) -> tuple[float, float]:
        return float(self._worth.min()), float(self._worth.max())

    @abstractmethod
    def _plan_outcomes(self, program: Program, arms: Tensor, keys: Tensor) -> Tensor: ...


class Bernoulli(FixedMeans):
    """A stochastic combinatorial bandit with 0/1 outcomes. An action earns their sum.

    Args:
        means: [L] or [runs, L], each arm's probability of a 1.
        oracle: The feasible actions, and their direction.
        features: What a policy may know about the arms in advance, [L, d] or [runs, L, d].
        weights: [L], known factors by which the arms' outcomes count in an action's value.
        feedback: What a policy observes; by default `SemiBandit()`. Click models are refused.
        groups: Integers [L]. Arms with the same one share a uniform draw, which correlates them as
            strongly as their means allow. By default all are independent.

    Examples:
        >>> problem = bb.problems.Bernoulli([0.1, 0.5, 0.9], bb.TopK(2))
        >>> results = bb.simulate(problem, bb.default_policy(problem), rounds=100, runs=4)
        >>> bool((results.regret["policy"][:, -1] < 20).all())
        True
    """

    def __init__(
        self,
        means: ArrayLike,
        oracle: Oracle,
        *,
        features: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        feedback: Feedback | None = None,
        groups: ArrayLike | None = None,
    ) -> None:
        names, means = by_oracle(means, oracle, "means")
        means = as_finite(means, "means", 0, 1)
        super().__init__(means, oracle, BINARY, features, weights, feedback, names)
        groups = self._by_arm(groups, "groups")
        lanes = np.arange(self.num_arms) if groups is None else as_indices(groups, "groups")
        if lanes.shape != (self.num_arms,):
            raise ValueError(f"groups has shape {lanes.shape}, for {self.num_arms} arms")
        self._groups = lanes.astype(np.int64)

    def _plan_outcomes(self, program: Program, arms: Tensor, keys: Tensor) -> Tensor:
        means = program.rows(self.means.view(-1, self.num_arms))
        return program.map(
            draw_bernoulli, arms.shape[1], arms, keys, means, program.constant(self._groups)
        )


class Gaussian(FixedMeans):
    """A stochastic combinatorial bandit with independent normal outcomes, which an action sums.

    Args:
        means: [L] or [runs, L], each arm's mean.
        oracle: The feasible actions, and their direction.
        noise_std: The outcomes' standard deviation: a number, [L] or the shape of `means`.
        features: What a policy may know about the arms in advance, [L, d] or [runs, L, d].
        weights: [L], known factors by which the arms' outcomes count in an action's value.
        feedback: What a policy observes; by default `SemiBandit()`. Click models are refused.
        prior: A posterior over the L arms, from a copy of which `default_policy` starts.
    """

    def __init__(
        self,
        means: ArrayLike,
        oracle: Oracle,
        noise_std: ArrayLike = 1.0,
        *,
        features: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        feedback: Feedback | None = None,
        prior: Posterior | None = None,
    ) -> None:
        names, means = by_oracle(means, oracle, "means")
        means = as_finite(means, "means")
        super().__init__(means, oracle, REAL, features, weights, feedback, names)
        if prior is not None and getattr(prior, "num_arms", None) != self.num_arms:
            raise ValueError(f"prior must be a posterior over {self.num_arms} arms, not {prior!r}")
        if prior is not None and self._arm_names and prior._arm_names:
            prior = copy.deepcopy(prior)
            prior._serves_a_learner = False
            prior.arrange(self._arm_names, prior.order_for(self._arm_names), adopts_names=True)
        self.prior, noise_std = prior, self._by_arm(noise_std, "noise_std")
        spread = broadcast(as_finite(noise_std, "noise_std", low=0), means.shape, "noise_std")
        self._tables = as_table(means), as_table(spread)

    def _plan_outcomes(self, program: Program, arms: Tensor, keys: Tensor) -> Tensor:
        tables = map(program.rows, self._tables)
        return program.map(draw_gaussian, arms.shape[1], arms, keys, *tables)


class Uniform(FixedMeans):
    """A stochastic combinatorial bandit with independent uniform outcomes, which an action sums.

    Args:
        low: [L] or [runs, L], each arm's least outcome.
        high: Each arm's greatest outcome, broadcast to the shape of `low`.
        oracle: The feasible actions, and their direction.
        features: What a policy may know about the arms in advance, [L, d] or [runs, L, d].
        weights: [L], known factors by which the arms' outcomes count in an action's value.
        feedback: What a policy observes; by default `SemiBandit()`. Click models are refused.
    """

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        oracle: Oracle,
        *,
        features: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        feedback: Feedback | None = None,
    ) -> None:
        names, low = by_oracle(low, oracle, "low")
        low, high = as_finite(low, "low"), by_last(high, names, "high")
        high = broadcast(as_finite(high, "high"), low.shape, "high")
        if (low > high).any():
            raise ValueError("low must not be above high")
        reach = Range(float(low.min(initial=np.inf)), float(high.max(initial=-np.inf)))
        super().__init__((low + high) / 2, oracle, reach, features, weights, feedback, names)
        self._tables = as_table(low), as_table(high)

    def _plan_outcomes(self, program: Program, arms: Tensor, keys: Tensor) -> Tensor:
        tables = map(program.rows, self._tables)
        return program.map(_uniform, arms.shape[1], arms, keys, *tables)


class Sampled(FixedMeans):
    """A stochastic combinatorial bandit with any joint distribution of outcomes.

    Args:
        means: [L], which must be the expectation of `sample`. Regret is measured from them.
        oracle: The feasible actions, and their direction.
        sample: `sample(rng)` gives one round's outcomes [L] from a NumPy generator.
        outcome_range: (low, high), which says which posteriors can play.
        features: What a policy may know about the arms in advance, [L, d].
        weights: [L], known factors by which the arms' outcomes count in an action's value.
        feedback: What a policy observes; by default `SemiBandit()`. Click models are refused.
    """

    def __init__(
        self,
        means: ArrayLike,
        oracle: Oracle,
        sample: Callable[[np.random.Generator], ArrayLike],
        *,
        outcome_range: tuple[float, float] = REAL[:2],
        features: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        feedback: Feedback | None = None,
    ) -> None:
        reach = Range.between(outcome_range, "outcome_range")
        names, means = by_oracle(means, oracle, "means")
        means = as_finite(means, "means", reach.low, reach.high)
        if means.ndim != 1 or not callable(sample):
            raise ValueError("means must be [L], and sample a function of a NumPy generator")
        super().__init__(means, oracle, reach, features, weights, feedback, names)
        self._sample = sample

    def _plan_outcomes(self, program: Program, arms: Tensor, keys: Tensor) -> Tensor:
        row = Port(program.buffer(self.num_arms))
        rngs = plan_generators(program, keys)

        def sample_each() -> None:
            samples = by_rows([self._sample(rng) for rng in rngs()], self._arm_names, "samples")
            self.outcome_range.check(draws := as_numbers(samples, "samples"), "samples")
            if draws.shape != row.tensor.shape:
                raise ValueError(
                    f"sample gave the shape {draws.shape[1:]}, for {self.num_arms} arms"
                )
            row.write(draws)

        program.host(sample_each, run_by_run=True)
        return plan_pick(program, arms, row.tensor)
