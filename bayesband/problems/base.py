"""What all problems share."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.copying import shallow_copy
from bayesband.backend.digest import is_ours
from bayesband.backend.generators import plan_generators
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.feedback import Feedback, PositionBased, as_feedback
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.parts.base import Named
from bayesband.parts.observations import Played
from bayesband.parts.on_host import as_outcomes, without_padding
from bayesband.policies.learner import Learner
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.linear.context import Context
from bayesband.problems.ledger import Ledger, add_shortfall, plan_shortfall, plan_telling
from bayesband.problems.regret import is_rescaled, measured, plan_rescaled
from bayesband.validation.alignment import (
    Axis,
    by_last,
    by_rows,
    is_labelled,
    row_names,
    shared_axis,
)
from bayesband.validation.arrays import REAL, ArrayLike, Range, as_count, as_finite
from bayesband.validation.encoding import learn_encoding
from bayesband.validation.labels import as_labels


@routine
def _gather_rows(run: int, slot: int, arms: Array, features: Array, out: Array) -> None:
    for i in range(features.shape[2]):
        out[run, slot, i] = features[run, max(arms[run, slot], 0), i]


@routine
def _repeat_row(run: int, slot: int, row: Array, out: Array) -> None:
    for i in range(row.shape[1]):
        out[run, slot, i] = row[run, i]


@routine
def _clip(run: int, arm: int, means: Array, low: float, high: float, out: Array) -> None:
    out[run, arm] = min(max(means[run, arm], low), high)


@routine
def _pick(run: int, slot: int, arms: Array, row: Array, out: Array) -> None:
    if arms[run, slot] >= 0:
        out[run, slot] = row[run, arms[run, slot]]


def plan_pick(program: Program, arms: Tensor, row: Tensor) -> Tensor:
    """The entries of `row` [runs, L] at `arms` [runs, M]."""
    return program.map(_pick, arms.shape[1], arms, row)


class Turn(NamedTuple):
    """One simulated round, as a problem sees it."""

    action: Tensor  # [runs, K], from the policy
    arms: Tensor  # [runs, M], whose outcomes the feedback needs
    keys: Tensor  # [runs], the same whichever policy plays
    regret: Tensor  # [runs], the total so far


class Problem(Named):
    """A world to simulate: the feasible actions, what an action yields, and its regret.

    In plain Python, a subclass defines `step(action, rng)`, which plays one round of one run. It
    gets the arms as a NumPy array and a NumPy generator, and gives the outcome, as `tell` takes
    it, and the round's regret. Each run has its own copy of the object, so it may keep state.

    Args:
        shape: L, the number of arms; or that of the true values, [L] or [runs, L].
        oracle: The feasible actions, and their direction.
        feedback: What an outcome is; by default `SemiBandit()`.
        outcome_range: (low, high), or {0, 1}. A policy that cannot take those is refused.
        features: What a policy may know about the arms in advance, [L, d] or [runs, L, d].
        names: The arms' labels [L], with which other tables are matched.

    Examples:
        >>> class Tiring(bb.Problem):
        ...     pulls = 0
        ...     def step(self, action, rng):
        ...         self.pulls += 1
        ...         return rng.normal(1 / self.pulls, size=len(action)), 0.5
        >>> problem = Tiring(4, bb.TopK(2))
        >>> results = bb.simulate(problem, bb.default_policy(problem), rounds=10, runs=2)
        >>> results.regret["policy"][:, -1].tolist()
        [5.0, 5.0]
    """

    comparator = "the oracle's answer on the true means"
    chooses_nodes = False
    weights: Tensor | None = None
    prior: Posterior | None = None
    """What a policy may believe about the means in advance."""
    context_size: int | None = None
    """The numbers in a user's context, where each round has one."""
    _has_plain_route = True
    _factors = 1.0, 1.0
    """In the regret, those of the best value and of the action's."""
    _optimum: Tensor | None = None

    def __init__(
        self,
        shape: int | tuple[int, ...],
        oracle: Oracle,
        feedback: Feedback | None = None,
        outcome_range: Any = REAL,
        features: ArrayLike | None = None,
        names: Any = None,
    ) -> None:
        if hasattr(self, "step") != (type(self).plan_round is Problem.plan_round):
            raise ValueError(
                f"{type(self).__name__} must subclass Problem itself, and define step(action, rng)"
            )
        if hasattr(self, "step") and self.comparator is Problem.comparator:
            self.comparator = "the problem's own comparator"
        shape = shape if isinstance(shape, tuple) else (as_count(shape, "the number of arms"),)
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(f"true values must be [L] or [runs, L], but have shape {shape}")
        self.num_arms = shape[-1]
        self.runs = shape[0] if len(shape) == 2 else None
        as_oracle(oracle).check_num_arms(self.num_arms)
        if oracle.chooses_nodes and not self.chooses_nodes:
            raise ValueError("to choose nodes, use problems.Influence or problems.Coverage")
        names = (
            names
            if names is None or isinstance(names, Axis)
            else as_labels(names, self.num_arms).axis
        )
        self._arm_names = names = shared_axis(names, oracle._arm_names, row_names(features))
        self.oracle, self.feedback = oracle.arranged(names), as_feedback(feedback)
        self.outcome_range = Range.between(outcome_range, "outcome_range")
        self.features = None if features is None else self._as_features(features)

    def with_regret(self, regret: str, *, optimum: ArrayLike | None = None) -> Self:
        """A copy whose regret allows for an approximate oracle. Its `comparator` says how.

        Args:
            regret: With a the oracle's `guarantee` times the probability that it holds, a round
                adds best - own ("oracle"), a * best - own ("approximation") or best - own / a
                ("scaled"). For costs the signs are the other way.
            optimum: The best value in every round, if you know it: a number, or [runs]. By default
                it is that of the oracle's answer on the true means, which may be worse.

        Examples:
            >>> greedy = bb.Oracle.from_function(lambda scores: [scores.argmax()], guarantee=0.5)
            >>> bb.problems.Bernoulli([0.2, 0.8], greedy).with_regret("approximation").comparator
            "0.5 of the oracle's answer on the true means"
        """
        if hasattr(self, "step") or type(self).plan_play is not Problem.plan_play:
            raise ValueError(f"{type(self).__name__} has its own regret, which cannot be scaled")
        vars(twin := shallow_copy(self)).update(measured(self, regret, optimum))
        return twin

    def check_learner(self, learner: Learner) -> None:
        """Raise if a learner was built for another problem, where its regret would mean nothing.

        Args:
            learner: A policy.
        """
        if learner.num_arms != self.num_arms:
            raise ValueError(f"it has {learner.num_arms} arms, but the problem has {self.num_arms}")
        needs_context = learner.takes_context and hasattr(learner._state, "context_size")
        if needs_context and self.context_size is None:
            raise ValueError("it needs a context in each round, as problems.Classification has")
        own, theirs = self._arm_names, learner._arm_axis()
        if own and own.has_labels and theirs.has_labels and own.conflicts_with(theirs):
            raise ValueError("its arms have other labels than the problem's, or another order")
        if not self.oracle.same_choices(learner.oracle):
            raise ValueError(f"it uses {learner.oracle!r}, but the problem uses {self.oracle!r}")
        mine, its, size = self.feedback, learner.feedback, self.num_arms
        if mine.by_position and (its.reveals_all or its.is_total):
            raise ValueError(f"it uses {its!r}, but the problem gives only clicks")
        if mine.is_total and not its.is_total and self.oracle.combines(size):
            raise ValueError(f"it uses {its!r}, but the problem gives only totals")
        forms = {(it.outcome_width(size), it.reveals_all, it.is_total) for it in (mine, its)}
        if self._makes_outcomes and len(forms) > 1:
            raise ValueError(f"it uses {its!r}, but the problem gives the outcomes of {mine!r}")
        maker = mine if self._makes_outcomes else its
        if hasattr(maker, "outcome") and not hasattr(self, "step"):
            return  # only the rounds themselves can show what that gives
        if maker.outcome_size and not maker.is_total and not hasattr(self, "step"):
            raise ValueError(f"to be simulated, {maker!r} needs outcome(action, values, rng)")
        if not learner.outcome_range.covers(self.outcome_range):
            is_stated = hasattr(self, "step") or hasattr(self, "_sample")
            raise ValueError(
                f"its outcomes must be {learner.outcome_range}, "
                f"but the problem's can be {self.outcome_range}"
                + "; if they cannot, give it outcome_range="
                * is_stated
            )

    def plan_play(self, program: Program, learner: Learner, world: Stream, regret: Tensor) -> None:
        """One round: `learner` acts, the `world` answers, `regret` grows, and it is told."""
        features, keys = self._plan_features(program, world), world.plan_keys(program)
        features = features if learner.takes_features else None
        contexts = [] if features is None else [Context(features, program.buffer(0))]
        user = self._plan_context(program, keys) if learner.takes_context else None
        contexts = contexts if user is None else [Context(None, user)]
        action = learner.plan_ask(program, program.buffer(0, dtype=torch.bool), *contexts)
        memo = learner.plan_memo(program, action)
        oracle, is_trusted = self.oracle, learner.uses_its_oracle and is_ours(type(learner))
        if not (is_trusted and oracle.vouches_for(learner.oracle)):
            # A forbidden action could beat the best. To leave an arm out is a mere loss only where
            # no arm can have a harmful mean.
            allow_fewer = min(oracle.sign * end for end in self._mean_bounds()) >= 0
            action = oracle.plan_admitted(program, action, self.num_arms, allow_fewer)
        amounts = action[:, None] if oracle.fractional else None
        played = Played(self.plan_arms(program, action, keys), amounts)
        played = played if memo is None else played._replace(memo=memo[:, None])
        feedback = self.feedback if self._makes_outcomes else learner.feedback
        revealed = feedback.plan_revealed(program, played.arms, self.num_arms)[:, 0]
        plain = program.buffer() if is_rescaled(self) else regret
        outcome = self.plan_round(program, Turn(action, revealed, keys, plain))
        if plain is not regret:
            plan_rescaled(program, self, Ledger.of(program), regret)
        if not hasattr(self, "step"):
            outcome = feedback.plan_outcome(program, played, outcome, keys, learner.outcome_range)
        if features is not None:
            rows = program.buffer(revealed.shape[1], features.shape[2])
            program.launch(_gather_rows, revealed, features, rows, lanes=revealed.shape[1])
            played = played._replace(features=rows)
        if user is not None:
            rows = program.buffer(revealed.shape[1], user.shape[1])
            program.launch(_repeat_row, user, rows, lanes=revealed.shape[1])
            played = played._replace(features=rows)
        plan_telling(program, learner, action, played, outcome)

    def plan_arms(self, program: Program, action: Tensor, keys: Tensor) -> Tensor:
        """The arms [runs, 1, M] that `action` [runs, K] sets off in the world of these `keys`."""
        return self.oracle.plan_arms(program, action[:, None])

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        """Add the shortfall of this `turn` to its regret, and give its arms' outcomes [runs, M]."""
        width, is_fractional = self.feedback.outcome_width(self.num_arms), self.oracle.fractional
        width = width or (self.num_arms if is_fractional else None)
        out = Port(program.buffer(width or turn.arms.shape[1]))
        action, shortfall = Port(turn.action), Port(program.buffer())
        copies: list[Any] = program.copies(self)
        rngs = plan_generators(program, turn.keys)
        who = f"{type(self).__name__}.step"

        def step_each() -> None:
            table = action.on_host()
            actions = table.copy() if is_fractional else without_padding(table, table)[0]
            answers = [
                it.step(arms, rng) for it, arms, rng in zip(copies, actions, rngs(), strict=True)
            ]
            if set(map(type, answers)) != {tuple} or set(map(len, answers)) != {2}:
                raise ValueError(f"{who} must give a pair, (outcome, regret)")
            outcomes, regrets = zip(*answers, strict=True)
            out.write(as_outcomes(outcomes, table, width, self.outcome_range, who))
            shortfall.write(as_finite(regrets, "regret").reshape(len(table)))

        program.host(step_each, run_by_run=True)
        program.launch(add_shortfall, shortfall.tensor, program.buffer(), 1.0, turn.regret)
        return out.tensor

    @property
    def _makes_outcomes(self) -> bool:
        """Whether users' code decides what a learner is told, whatever its own feedback."""
        return hasattr(self, "step") or hasattr(self.feedback, "outcome")

    def _plan_features(self, program: Program, world: Stream) -> Tensor | None:
        """This round's, [runs, L, d], where each round has its own."""
        return None

    def _plan_context(self, program: Program, keys: Tensor) -> Tensor | None:
        """The user's in the round of these `keys`, [runs, c], if there is a `context_size`."""
        return None

    def _plan_best(self, program: Program, means: Tensor) -> Tensor:
        """The value [runs] of the oracle's answer on this round's `means` [runs, L]."""
        scores = program.map(_clip, self.num_arms, means, *self.oracle.score_range[:2])
        best = self.oracle.plan(program, scores, program.buffer(0, dtype=torch.bool))
        return self.oracle.plan_value(program, best, means)

    def _mean_bounds(self) -> tuple[float, float]:
        """No arm's mean is ever outside these."""
        return self.outcome_range.low, self.outcome_range.high

    def _plan_regret(self, program: Program, turn: Turn, best: Tensor, value: Tensor) -> None:
        """`best` is [1 or runs] and `value` is [runs]."""
        plan_shortfall(program, program.rows(best), value, self.oracle.sign, turn.regret)

    def _by_arm(self, values: ArrayLike, name: str) -> ArrayLike:
        """`values` [..., L] in the order of the true values."""
        if self._arm_names is None and is_labelled(values):
            self._arm_names = shared_axis(Axis.positions(self.num_arms), Axis.of_last(values))
        return by_last(values, self._arm_names, name)

    def _as_features(self, features: ArrayLike) -> Tensor:
        if row_names(features):
            features = by_rows(features, self._arm_names, "features")
        self._feature_names, features = learn_encoding(features, "features")
        features = as_finite(features, "features")
        if features.ndim not in (2, 3) or features.shape[-2] != self.num_arms:
            raise ValueError(f"features has shape {features.shape}, for {self.num_arms} arms")
        return owned(features, CPU)

    def __repr__(self) -> str:
        parts = [f"{self.num_arms:,} arms", repr(self.oracle), repr(self.feedback)]
        if self.features is not None:
            parts.append(f"num_features={self.features.shape[-1]}")
        for name in ("context_size", "num_rows", "period", "runs"):
            if value := getattr(self, name, None):
                parts.append(f"{name}={value}")
        return f"{type(self).__name__}({', '.join(parts)})"


def by_oracle(values: ArrayLike, oracle: Oracle, name: str) -> tuple[Axis | None, ArrayLike]:
    """True values [..., L] and their labels. Those of a graph's edges are put in its order."""
    graph = getattr(oracle, "graph", None)
    names = (graph.axis_for(values) if graph else None) or Axis.of_last(values)
    return names, by_last(values, names, name)


def as_table(values: np.ndarray) -> Tensor:
    """True values [L] or [runs, L] as [1 or runs, L]."""
    return owned(np.atleast_2d(values), CPU)


def refuse_clicks(feedback: Feedback | None) -> None:
    """For a problem in which an action is worth the sum of its arms."""
    if feedback is not None and as_feedback(feedback).by_position:
        raise ValueError(
            "the value of a list under clicks is not a sum; use problems.Ranking, or write one"
        )


def refuse_position_based(feedback: Feedback) -> None:
    """For a problem whose users read a list up to its first click."""
    if isinstance(feedback, PositionBased):
        raise ValueError("these users click as a cascade; use problems.Ranking(examination=)")


def as_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise ValueError(
            f"problem must be a Problem, such as those in bayesband.problems, not {problem!r}"
        )
    if not hasattr(problem, "outcome_range"):
        raise ValueError(
            f"{type(problem).__name__}.__init__ must call super().__init__(num_arms, oracle)"
        )
    return problem
