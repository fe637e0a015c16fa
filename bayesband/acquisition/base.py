"""What all acquisitions share, and the adapter that makes a plain function one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.generators import plan_torch_generator
from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream, lane_state, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.oracles.answers import plan_answers
from bayesband.oracles.base import Oracle
from bayesband.parts.base import Frozen, overrides
from bayesband.posteriors.base import Posterior, as_posterior
from bayesband.validation.alignment import Axis, by_last, is_labelled
from bayesband.validation.arrays import LARGEST, REAL, Range, as_numbers, as_scalar

# Scores move by up to this fraction of their size: enough to survive the rounding of a long path's
# sum, and far below any difference that data could establish.
TIE_NOISE = 2.0**-40
_SIZE_OF_ZERO = 1e-150
# What an infinite score becomes. It leaves room for weights and for sums over an action.
_BEYOND_ALL = 1e80


@routine
def _weighed(score: float, weight: float, infinity: float) -> float:
    return (math.copysign(infinity, score) if abs(score) == math.inf else score) * weight


@routine
def _note_bad_score(run: int, given: tuple[Any, ...], t: Array, flag: Array, bad: Array) -> None:
    """Keep the round, the arm and the value of a run's first. It would slow the loop below."""
    scores, weights, infinity = given
    for arm in range(scores.shape[1] if flag[0] else 0):
        score = _weighed(scores[run, arm], weights[arm], infinity)
        if bad[run, 0] == 0.0 and not abs(score) <= LARGEST:
            bad[run, 0], bad[run, 1], bad[run, 2] = t[run], arm, score


@routine
def _prepare_score(
    run: int,
    arm: int,
    given: tuple[Any, ...],
    low: float,
    high: float,
    keys: Array,
    flag: Array,
    out: Array,
) -> None:
    """Weigh a score, clip it to what the oracle accepts, and break its ties at random."""
    score = _weighed(given[0][run, arm], given[1][arm], given[2])
    if not abs(score) <= LARGEST:
        flag[0], score = 1, 0.0
    clipped = min(max(score, low), high)
    size = abs(clipped if clipped != 0.0 else score) + _SIZE_OF_ZERO
    noise = TIE_NOISE * size * next_uniform(lane_state(keys, run, arm))[0]
    out[run, arm] = clipped + noise if clipped + noise <= high else clipped - noise


class Round(NamedTuple):
    """What an acquisition knows besides the posterior."""

    t: Tensor  # [runs], counted from 1
    maximize: bool
    stream: Stream
    weights: Tensor | None = None  # [L]
    arm_names: Callable[..., Axis] | None = None  # gives what the arms go by in a table
    oracle: Oracle | None = None  # None, like the next, where the rule is called by itself
    sees_totals: bool | None = None  # whether the feedback is one sum over the action
    restarted: Tensor | None = None  # [runs, L], the round of each arm's last restart, or 0
    plan_doubt: Callable[..., Tensor] | None = None  # moves scores by a draw of what they assume

    @property
    def sign(self) -> float:
        """The direction of optimism."""
        return 1.0 if self.maximize else -1.0


class Acquisition(Frozen):
    """Turns a posterior into a score for each arm, or chooses the whole action.

    For a formula of each arm's own numbers, see `Index`. In plain Python, a subclass defines
    `__call__`, or else `choose(posterior, oracle, *, t, available, generator)`, which gives the
    action [..., K] itself. `available` is then a boolean mask [..., L]. In `simulate`, `...` is an
    axis of runs.

    Attributes:
        requires: What it needs of a posterior, in the words of `Posterior.supports`.
        outcome_range: The outcomes for which it is sound.
        only_ranks: Whether the scores are in some other unit than the outcomes.
        bonus_per_arm: Whether each arm gets its own optimism, which is sound only if each is seen.
    """

    requires: Collection[str] = frozenset()
    outcome_range: Range = REAL
    only_ranks = False
    bonus_per_arm = False
    bounds_totals = False
    """Whether, under `Total()`, it bounds the whole action in place of each arm."""
    allows_infinity: ClassVar[bool] = False
    follows_correlation: ClassVar[bool] = False
    """Whether an independent posterior is to follow how one round's outcomes move together."""
    _has_plain_route = True

    def __call__(
        self,
        posterior: Posterior,
        *,
        t: int = 1,
        maximize: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The arms' scores, [..., L].

        Args:
            posterior: With the batch shape `...`.
            t: The round, counted from 1.
            maximize: If false, outcomes are costs, and optimism is the lower bound.
            generator: The source of any random draws; by default the system's entropy.
        """
        clock = as_scalar(t, "t", low=1)
        posterior.require(self.requires, type(self).__name__)
        with posterior.plans.lock:
            version = self, bool(maximize)
            program, now, scores = posterior.plans.latest(
                id(type(self)), version, self._build_call, posterior, bool(maximize)
            )
            now.t.fill_(clock)
            if now.stream.is_used:
                now.stream.restart(generator)
            program.run()
            return scores.read()

    @property
    def chooses_action(self) -> bool:
        """Whether it chooses the action itself, and not through scores and the oracle."""
        return hasattr(self, "choose") or type(self).plan_action is not Acquisition.plan_action

    def check_oracle(self, oracle: Oracle) -> None:
        """Raise if it cannot choose among an oracle's actions.

        Args:
            oracle: That of the policy.
        """

    def plan(self, program: Program, posterior: Any, now: Round) -> Tensor:
        """Scores [runs, L] under `posterior`, in the round `now`."""
        raise ValueError(f"{type(self).__name__} gives no scores; define __call__ for that")

    def plan_scores(
        self, program: Program, posterior: Posterior, now: Round, accepted: Range
    ) -> Tensor:
        """As `plan` for `posterior` and `now`, but weighed, within `accepted` and free of ties."""
        scores = self.plan(program, posterior, now)
        if now.plan_doubt is not None:
            scores = now.plan_doubt(program, scores, now.stream)
        bad, first = program.buffer(3), program.first_run

        def error() -> ValueError:
            t, arm, score, run = min((*row, run) for run, row in enumerate(bad.tolist()) if row[0])
            bad.zero_()
            name = now.arm_names().names[int(arm)] if now.arm_names else int(arm)
            where = f" of run {first + run}" * (len(now.t) > 1 or first > 0)
            return ValueError(
                f"{self!r} gave arm {name!r} the score {score:g} in round {int(t)}{where}; "
                "no score may be NaN, infinite or above 1e100"
            )

        size, infinity = posterior.num_arms, _BEYOND_ALL if self.allows_infinity else math.inf
        weights = program.constant(np.ones(size) if now.weights is None else now.weights)
        given, flag = (scores, weights, infinity), program.flag(error)
        keys = now.stream.plan_keys(program)
        out = program.map(_prepare_score, size, given, *accepted[:2], keys, flag)
        program.launch(_note_bad_score, given, now.t, flag, bad)
        return out

    def plan_action(
        self, program: Program, posterior: Posterior, oracle: Oracle, now: Round, available: Tensor
    ) -> Tensor:
        """The action [runs, K] of `oracle` under `posterior`, in the round `now`.

        `available` is as the oracle takes it. An index on whole actions overrides this.
        """
        if not hasattr(self, "choose"):
            scores = self.plan_scores(program, posterior, now, oracle.score_range)
            return oracle.plan(program, scores, available)
        size, lead, choose = posterior.num_arms, posterior.batch_shape, self.choose
        generator, clock = plan_torch_generator(now.stream.plan_keys(program)), Port(now.t)
        mask = available
        if not mask.numel():
            mask = program.buffer(oracle.num_choices(size), dtype=torch.bool, fill=True)

        def ask() -> Any:
            t, allowed = int(clock.on_host()[0]), mask.view(*lead, -1).clone()
            action = choose(posterior, oracle, t=t, available=allowed, generator=generator())
            return action if lead else [action]

        who = f"{type(self).__name__}.choose"
        action = plan_answers(oracle, program, size, ask, available, who, run_by_run=False)
        return oracle.plan_admitted(program, action, size, allow_fewer=True)

    def _build_call(self, posterior: Posterior, maximize: bool) -> tuple[Program, Round, Port]:
        program = Program(posterior.runs, posterior.device)
        now = Round(program.buffer(), maximize, Stream(0, program.runs, program.device))
        scores = self.plan(program, posterior, now)
        return program, now, Port(scores.view(*posterior.batch_shape, -1))

    def __repr__(self) -> str:
        settings = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in vars(self).items()
            if not hasattr(Acquisition, name) and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"


class FromFunction(Acquisition):
    """Runs `function(posterior, *, t, maximize, generator)` on the host."""

    follows_correlation = True  # the function may call a rule that does

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, type) or not callable(function):
            raise ValueError(
                f"acquisition must be an object such as Thompson(), or a function, not {function!r}"
            )
        self.function = function
        if isinstance(function, Acquisition):
            self.only_ranks, self.bonus_per_arm = function.only_ranks, function.bonus_per_arm
            self.outcome_range = function.outcome_range

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        generator, clock = plan_torch_generator(now.stream.plan_keys(program)), Port(now.t)
        out, shape = (
            program.buffer(posterior.num_arms),
            (*posterior.batch_shape, posterior.num_arms),
        )
        port, function, maximize = Port(out.view(shape)), self.function, now.maximize

        def score() -> None:
            t = int(clock.on_host()[0])
            scores = function(posterior, t=t, maximize=maximize, generator=generator())
            if not isinstance(scores, Tensor):
                if is_labelled(scores):
                    scores = by_last(
                        scores,
                        now.arm_names(scores) if now.arm_names else posterior.arm_names(),
                        "the acquisition's scores",
                    )
                scores = as_numbers(scores, "scores")
            elif scores.requires_grad:
                scores = scores.detach()
            if scores.shape != shape:
                raise ValueError(
                    f"the acquisition gave scores of shape {tuple(scores.shape)}, not {shape}"
                )
            port.write(scores)

        program.host(score)
        return out

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_acquisition(acquisition: Acquisition | Callable[..., Any], posterior: object) -> Acquisition:
    """A learner's rule, once both it and the posterior are checked."""
    rule = acquisition if isinstance(acquisition, Acquisition) else FromFunction(acquisition)
    as_posterior(posterior).require(rule.requires, repr(rule).partition("(")[0])
    if rule.chooses_action:
        return rule
    if overrides(rule, "__call__"):
        return FromFunction(rule)
    if type(rule).plan is Acquisition.plan:
        raise ValueError(
            f"{type(rule).__name__} must define __call__ for scores, or choose for an action"
        )
    return rule
