"""Pure exploration: which arm to sample next, which action is the best, and when to stop."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.acquisition.bayesian import Thompson
from bayesband.acquisition.sequences import is_bounded, plan_intervals
from bayesband.backend.program import Program
from bayesband.backend.random import branch, mix, next_uniform, plan_uniforms
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle, is_available
from bayesband.posteriors.base import Posterior
from bayesband.validation.arrays import REAL, Range, as_count, as_scalar, as_scale

# Equal sample means are common, and must not always go to the lowest arm. This is a few roundings.
_TIE_NOISE, _SIZE_OF_ZERO = 2.0**-48, 1e-150
_MOST_REDRAWS = 5  # a program has room for only so many oracles' flags
_LEADS, _CHALLENGES = 1, 2
# An arm that may hide jumps gets at least this share of the most sampled arm's count.
_LEAST_SHARE = 1 / 32


@routine
def _estimate(
    run: int, data: tuple[Array, ...], sign: float, ends: tuple[float, float], out: Array
) -> None:
    """The arms' sample means, weighed. An unseen arm is as bad as the worst that was seen."""
    counts, means, weights, salts = data
    worst = math.inf
    for arm in range(counts.shape[1]):
        if counts[run, arm] > 0.0:
            worst = min(worst, sign * weights[arm] * means[run, arm])
    worst = sign * worst if worst < math.inf else 0.0
    for arm in range(counts.shape[1]):
        is_known = counts[run, arm] > 0.0 or weights[arm] == 0.0
        score = weights[arm] * means[run, arm] if is_known else worst
        noise = _TIE_NOISE * (abs(score) + _SIZE_OF_ZERO) * salts[run, arm]
        out[run, arm] = min(max(score + noise, ends[0]), ends[1])


@routine
def _salt(run: int, arm: int, first_run: int, out: Array) -> None:
    out[run, arm] = next_uniform(branch(mix(np.uint64(first_run + run + 1)), arm))[0]


@routine
def _mark(action: Array, run: int, side: int, sides: Array) -> None:
    for slot in range(action.shape[1]):
        if action[run, slot] >= 0:
            sides[run, action[run, slot]] |= side


@routine
def _is_disputed(side: int) -> bool:
    return _LEADS <= side <= _CHALLENGES  # and not in neither, or in both


@routine
def _pessimistic(
    run: int,
    leader: Array,
    known: tuple[Array, ...],
    sign: float,
    ends: tuple[float, float],
    sides: Array,
    out: Array,
) -> None:
    """Each of the leader's arms at the bad end of its interval, and each other at the good end."""
    intervals, weights, _, _, _ = known
    for arm in range(sides.shape[1]):
        sides[run, arm] = 0
    _mark(leader, run, _LEADS, sides)
    for arm in range(sides.shape[1]):
        is_upper = (sign > 0.0) != (sides[run, arm] == _LEADS)
        end = intervals[run, arm, 1 if is_upper else 0]
        # An endless interval is sampled whatever the oracle says, and would swamp its sums.
        out[run, arm] = min(
            max(weights[arm] * end if abs(end) < math.inf else 0.0, ends[0]), ends[1]
        )


@routine
def _width(known: tuple[Array, ...], run: int, arm: int) -> float:
    intervals, weights, _, available, _ = known
    if weights[arm] == 0.0 or not is_available(available, run, arm):
        return 0.0
    return weights[arm] * (intervals[run, arm, 1] - intervals[run, arm, 0])


@routine
def _most_lost(
    run: int,
    rival: Array,
    known: tuple[Array, ...],
    scores: Array,
    sign: float,
    sides: Array,
    out: tuple[Array, Array],
) -> None:
    """The rival's lead under the pessimistic `scores`, summed only where the two differ.

    The first of `out` is endless while an arm may hide jumps.
    """
    _mark(rival, run, _CHALLENGES, sides)
    lead, is_waiting = 0.0, False
    for arm in range(sides.shape[1]):
        is_waiting |= known[4][run, arm] and _width(known, run, arm) > 0.0
        if _width(known, run, arm) == math.inf:
            lead = math.inf
        elif sides[run, arm] == _LEADS:
            lead -= sign * scores[run, arm]
        elif sides[run, arm] == _CHALLENGES:
            lead += sign * scores[run, arm]
    out[0][run], out[1][run] = math.inf if is_waiting else max(lead, 0.0), lead


@routine
def _try_challenger(run: int, leader: Array, other: Array, own: Array, sides: Array) -> None:
    """Let `other` be the challenger in `sides`, unless it is the leader again."""
    for arm in range(own.shape[1]):
        own[run, arm] = 0
    _mark(leader, run, _LEADS, own)
    _mark(other, run, _CHALLENGES, own)
    differs = False
    for arm in range(own.shape[1]):
        differs |= _is_disputed(own[run, arm])
    for arm in range(own.shape[1] if differs else 0):
        sides[run, arm] = own[run, arm]


@routine
def _widest(
    run: int,
    known: tuple[Array, ...],
    trial: tuple[Array, Array],
    tolerance: float,
    coins: Array,
    out: Array,
) -> None:
    """The widest interval of the first of these kinds that has one: endless; disputed, on the side
    of the coin if there is one; disputed; any. Of equal ones, it is the least sampled.

    An arm that may hide jumps counts as endless once nothing else is in dispute, or if it has
    fallen far behind. So it takes little of a small budget."""
    (_, _, counts, available, is_waiting), (sides, lead), most = known, trial, 0.0
    for arm in range(sides.shape[1]):
        most = max(most, counts[run, arm])
    enough = math.inf if lead[run] <= tolerance else _LEAST_SHARE * most
    favoured = -1 if coins.shape[1] == 0 else _LEADS if coins[run, 0] < 0.5 else _CHALLENGES
    best, top_rank, top_width = -1, -1, 0.0
    for arm in range(sides.shape[1]):
        width, side = _width(known, run, arm), sides[run, arm]
        if is_waiting[run, arm] and width > 0.0 and counts[run, arm] < enough:
            width = math.inf
        is_disputed = width > 0.0 and _is_disputed(side)
        rank = 3 if width == math.inf else (2 if side == favoured else 1) if is_disputed else 0
        if rank < top_rank or not is_available(available, run, arm):
            continue
        if (
            rank > top_rank
            or width > top_width
            or (width == top_width and counts[run, arm] < counts[run, best])
        ):
            best, top_rank, top_width = arm, rank, width
    out[run, 0] = best


class Verdict(NamedTuple):
    """How an action stands against its most dangerous rival."""

    action: Tensor  # [runs, K]
    sides: Tensor  # [runs, L], whether an arm is in the action, in the rival, in both or in neither
    regret_bound: Tensor  # [runs], the most by which the action can fall short of the best
    lead: Tensor  # [runs], the rival's, which is that bound if no arm hides rare jumps


class PureExploration(Acquisition):
    """What rules of pure exploration share: the answer, and when it is certain enough.

    Every arm has an interval, and with probability `confidence` none ever misses its mean. The
    answer is the oracle's on the sample means. It may stand once no action beats it by over
    `tolerance` even with its arms at their bad ends, and all others at their good ends.
    """

    requires = frozenset({"sample_means"})

    def __init__(
        self,
        confidence: float = 0.95,
        *,
        tolerance: float = 0.0,
        outcome_range: Any = None,
        noise_std: float | None = None,
    ) -> None:
        self.confidence = as_confidence(confidence)
        self.tolerance = as_scalar(tolerance, "tolerance", low=0)
        stated = REAL if outcome_range is None else outcome_range
        self.outcome_range = Range.between(stated, "outcome_range").of_means
        self.noise_std = None if noise_std is None else as_scale(noise_std, "noise_std")

    @property
    def learns_scale(self) -> bool:
        """Whether only the outcomes themselves say how noisy they are."""
        return self.noise_std is None and not is_bounded(self.outcome_range)

    def check_scale(self, posterior: Posterior) -> None:
        """Raise unless it has a way to know how noisy the outcomes are.

        Args:
            posterior: That of its learner.
        """
        if self.learns_scale and not hasattr(posterior, "_extremes"):
            raise ValueError(
                f"with {type(posterior).__name__}, {type(self).__name__} needs a bounded "
                "outcome_range or a noise_std; algorithms.clucb and top_two_ts need neither"
            )

    def plan_intervals(self, program: Program, posterior: Posterior) -> tuple[Tensor, Tensor]:
        """The ends [runs, L, 2] of the intervals for the means of `posterior`, and the arms
        [runs, L] that may still hide rare jumps."""
        self.check_scale(posterior)
        settings = self.confidence, self.outcome_range, self.noise_std
        return program.once(
            (self, posterior, "intervals"), lambda: plan_intervals(program, posterior, *settings)
        )

    def plan_verdict(
        self, program: Program, posterior: Any, oracle: Oracle, now: Round, available: Tensor
    ) -> Verdict:
        """On the answer of `oracle` under `posterior`, `now`, among the `available` arms."""

        def plan() -> Verdict:
            size, ends = posterior.num_arms, oracle.score_range[:2]
            known = _, weights, counts, _, _ = self._plan_known(program, posterior, now, available)
            salts = program.map(_salt, size, program.first_run)
            data = counts, posterior.plan_sample_means(program), weights, salts
            program.launch(_estimate, data, now.sign, ends, scores := program.buffer(size))
            return _plan_trial(program, oracle, oracle.plan(program, scores, available), known)

        return program.once((self, posterior, "verdict"), plan)

    def _plan_known(
        self, program: Program, posterior: Posterior, now: Round, available: Tensor
    ) -> tuple[Tensor, ...]:
        weights = np.ones(posterior.num_arms) if now.weights is None else now.weights
        intervals, is_waiting = self.plan_intervals(program, posterior)
        counts = posterior.plan_counts(program)
        return intervals, program.constant(weights), counts, available, is_waiting

    def _saved_arguments(self) -> dict[str, Any]:
        return {"outcome_range": self.outcome_range[:2]}

    def __repr__(self) -> str:
        shown = {name: it for name, it in vars(self).items() if not name.startswith("_")}
        shown["outcome_range"] = self.outcome_range != REAL and self.outcome_range[:2]
        settings = ", ".join(f"{name}={it!r}" for name, it in shown.items() if it)
        return f"{type(self).__name__}({settings})"


class CLUCB(PureExploration):
    """Combinatorial lower-upper confidence bounds (Chen, Lin, King, Lyu and Chen 2014).

    It samples the arm with the widest interval among those on which the answer and its most
    dangerous rival differ. The intervals are confidence sequences, and not the paper's.

    Args:
        confidence: The probability, from 0.5 to below 1, that it never stops on a wrong answer.
        tolerance: An answer within this of the best action's value is right.
        outcome_range: (low, high), if outcomes are known to lie there.
        noise_std: Their noise, if it is known to be sub-Gaussian with at most this scale.

    Examples:
        >>> rule = bb.CLUCB(0.99, outcome_range=(0, 1))
        >>> bb.Identifier(bb.BetaBernoulli(3), rule, bb.TopK(2)).may_stop()
        False
    """

    def plan_action(
        self, program: Program, posterior: Posterior, oracle: Oracle, now: Round, available: Tensor
    ) -> Tensor:
        trial = self.plan_verdict(program, posterior, oracle, now, available)
        known = self._plan_known(program, posterior, now, available)
        return _plan_sample(program, known, trial, self.tolerance, program.buffer(0))


class TopTwoThompson(PureExploration):
    """Top-two Thompson sampling (Russo 2016), for the actions of any exact oracle.

    The leader is the best action under one posterior draw, and the challenger under the first
    further draw at which that differs. A fair coin picks one of the two, and the arm with the
    widest interval that only this one has is sampled. As the posterior narrows, a challenger takes
    ever more draws, so after a few it is the leader's most dangerous rival under the intervals.

    Args:
        confidence: The probability, from 0.5 to below 1, that it never stops on a wrong answer.
        tolerance: An answer within this of the best action's value is right.
        outcome_range: (low, high), if outcomes are known to lie there.
        noise_std: Their noise, if it is known to be sub-Gaussian with at most this scale.
        redraws: How many further draws, from 0 to 5. Each costs a call of the oracle.

    Examples:
        >>> rule = bb.TopTwoThompson(outcome_range=(0, 1))
        >>> len(bb.Identifier(bb.BetaBernoulli(3), rule, bb.TopK(2)).ask())
        1
    """

    requires = PureExploration.requires | {"sample"}

    def __init__(
        self,
        confidence: float = 0.95,
        *,
        tolerance: float = 0.0,
        outcome_range: Any = None,
        noise_std: float | None = None,
        redraws: int = 2,
    ) -> None:
        super().__init__(
            confidence, tolerance=tolerance, outcome_range=outcome_range, noise_std=noise_std
        )
        self.redraws = as_count(redraws, "redraws", least=0)
        if self.redraws > _MOST_REDRAWS:
            raise ValueError(f"redraws must be at most {_MOST_REDRAWS}, but got {redraws}")

    def plan_action(
        self, program: Program, posterior: Posterior, oracle: Oracle, now: Round, available: Tensor
    ) -> Tensor:
        leader, *others = (
            Thompson().plan_action(program, posterior, oracle, now, available)
            for _ in range(1 + self.redraws)
        )
        known = self._plan_known(program, posterior, now, available)
        trial = _plan_trial(program, oracle, leader, known)
        scratch = program.buffer(posterior.num_arms, dtype=torch.int64)
        for other in reversed(others):
            program.launch(_try_challenger, leader, other, scratch, trial.sides)
        coins = plan_uniforms(program, now.stream.plan_keys(program), 1)
        return _plan_sample(program, known, trial, self.tolerance, coins)


def as_confidence(confidence: float) -> float:
    if not 0.5 <= (level := as_scalar(confidence, "confidence")) < 1:
        raise ValueError(
            "confidence is the probability of a right answer, such as 0.95; it must be at least "
            f"0.5 and below 1, but got {level:g}"
        )
    return level


def _plan_trial(
    program: Program, oracle: Oracle, action: Tensor, known: tuple[Tensor, ...]
) -> Verdict:
    size, sign, bounds = len(known[1]), oracle.sign, (program.buffer(), program.buffer())
    sides, scores = program.buffer(size, dtype=torch.int64), program.buffer(size)
    program.launch(_pessimistic, action, known, sign, oracle.score_range[:2], sides, scores)
    rival = oracle.plan(program, scores, known[3])
    program.launch(_most_lost, rival, known, scores, sign, sides, bounds)
    return Verdict(action, sides, *bounds)


def _plan_sample(
    program: Program, known: tuple[Tensor, ...], trial: Verdict, tolerance: float, coins: Tensor
) -> Tensor:
    arm = program.buffer(1, dtype=torch.int64)
    program.launch(_widest, known, (trial.sides, trial.lead), tolerance, coins, arm)
    return arm
