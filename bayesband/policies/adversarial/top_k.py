"""Adversarial learners for k of L arms, which keep each arm's inclusion probability."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle, is_available
from bayesband.oracles.top_k import TopK
from bayesband.policies.adversarial.base import AdversarialLearner
from bayesband.policies.adversarial.estimates import UNIT, Estimates, gain_of
from bayesband.policies.adversarial.marginals import (
    capped_weights,
    hybrid_marginals,
    round_dependently,
)
from bayesband.validation.arrays import as_count, as_scalar

# With a learned scale: the rate times unit sqrt(t), and the least probability times sqrt(t L / k).
_RATE, _IMPLICIT = 0.8, 0.15


@routine
def _scores(run: int, given: tuple[Array, ...], t: float, rate: float, out: Array) -> int:
    """rate x the estimated gains, or -inf, and the number of available arms."""
    gains, asleep, _, available, scores = given
    count = 0
    for arm in range(gains.shape[1]):
        is_awake = is_available(available, run, arm)
        scores[run, arm] = rate * gain_of(gains, asleep, run, arm, t) if is_awake else -math.inf
        out[run, arm], count = is_awake, count + is_awake
    return count


@routine
def _exp3m(
    run: int, given: tuple[Array, ...], clock: tuple[Array, float], k: int, gamma: float, out: Array
) -> None:
    count = _scores(run, given, clock[0][run] + clock[1], k * gamma / out.shape[1], out)
    if count > k:
        capped_weights(given[4][run], k, count, gamma, out[run])


@routine
def _hybrid(
    run: int,
    given: tuple[Array, ...],
    clock: tuple[Array, float],
    settings: tuple[int, float, float],
    starts: tuple[Array, Array],
    out: Array,
) -> None:
    t, (k, gamma, rate) = clock[0][run] + clock[1], settings
    count = _scores(run, given, t, rate / (given[2][run, UNIT] * math.sqrt(t)), out)
    for i in range(starts[0].shape[1]):
        starts[1][run, i] = starts[0][run, i]
    if count > k:
        hybrid_marginals(given[4][run], k, count, gamma, starts[1][run], out[run])


@routine
def _inverse(
    run: int,
    slot: int,
    arms: Array,
    probabilities: Array,
    t: Array,
    settings: tuple[float, int],
    out: Array,
) -> None:
    (implicit, skips_capped), p = settings, probabilities[run, max(arms[run, slot], 0)]
    is_skipped = arms[run, slot] < 0 or (skips_capped and p == 1.0)
    out[run, slot] = 0.0 if is_skipped else 1.0 / max(p, implicit / math.sqrt(t[run]))


def as_top_k(oracle: Oracle | int) -> TopK:
    if isinstance(oracle, Oracle) and not isinstance(oracle, TopK):
        raise ValueError(f"this learner needs TopK; for {oracle!r} use algorithms.ftpl")
    return oracle if isinstance(oracle, TopK) else TopK(oracle)


class _Marginals(Estimates):
    _per_run = ("probabilities", "start")

    def __init__(self, num_arms: int) -> None:
        super().__init__(as_count(num_arms, "num_arms"), num_arms)
        self.probabilities = allocate((1, num_arms), CPU)
        self.start = allocate((1, num_arms + 1), CPU)


class _TopKLearner(AdversarialLearner):
    _state: _Marginals
    _weighing: tuple[float, bool]
    """The least probability times sqrt(t), and whether an arm that is sure to be played learns
    nothing."""

    def __init__(
        self, num_arms: int, oracle: TopK | int, learn_scale: bool | None, seed: int | None
    ) -> None:
        super().__init__(_Marginals(num_arms), as_top_k(oracle), learn_scale, seed)

    @property
    def probabilities(self) -> Tensor:
        """The probability that the next action has each arm, if all are available, [..., L]."""
        with self._state.plans.lock:
            return self._state._shaped(self._state.probabilities.clone())

    @abstractmethod
    def _plan_solve(
        self, program: Program, given: tuple[Tensor, ...], lead: float, start: Tensor, out: Tensor
    ) -> None:
        """Fill `out` [runs, L] for the round that is `lead` after the clock's."""

    def _start(self) -> None:
        self._plan_into(program := Program(1, CPU), None, 0.0)
        program.run()

    def _plan_refresh(self, program: Program) -> None:
        self._plan_into(program, None, 1.0)

    def _plan_into(self, program: Program, available: Tensor | None, lead: float) -> Tensor:
        """The probabilities under a mask, or else the state's own."""
        state = self._state
        start, out = state.start, state.probabilities
        if available is None:
            available = program.buffer(0, dtype=torch.bool)
        else:
            start, out = program.buffer(start.shape[1]), program.buffer(self.num_arms)
        given = state.gains, state.asleep, state.scale, available, program.buffer(self.num_arms)
        self._plan_solve(program, given, lead, start, out)
        return out

    def _plan_probabilities(self, program: Program, available: Tensor) -> Tensor:
        if not available.numel():
            return self._state.probabilities
        return program.once((self, "masked"), lambda: self._plan_into(program, available, 0.0))

    def _plan_choice(self, program: Program, available: Tensor) -> Tensor:
        probabilities = self._plan_probabilities(program, available)
        keys, scores = self._stream.plan_keys(program), program.buffer(self.num_arms)
        program.launch(round_dependently, keys, probabilities, self.oracle.sign, scores)
        return self.oracle.plan(program, scores, available)

    def _plan_weights(self, program: Program, arms: Tensor, available: Tensor) -> Tensor:
        given = arms, self._plan_probabilities(program, available), self._t, self._weighing
        return program.map(_inverse, arms.shape[1], *given)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_arms:,} arms, {self.oracle!r}, t={self.t})"


class Exp3M(_TopKLearner):
    """Exp3.M: exponential weights for multiple plays (Uchiya, Nakamura and Kudo 2010).

    An arm's probability is k ((1 - gamma) w / sum(w) + gamma / L), with the largest weights capped
    so that none passes 1, and the action is drawn by dependent rounding. A played arm that was not
    capped has its weight multiplied by exp(k gamma gain / (L probability)).

    Args:
        num_arms: L.
        oracle: A `TopK`, or k. Outcomes are gains in [0, 1], or losses if it minimises.
        gamma: The share of uniform exploration, above 0 and at most 1.
        seed: Starts its random stream.
    """

    def __init__(
        self, num_arms: int, oracle: TopK | int, gamma: float, *, seed: int | None = None
    ) -> None:
        super().__init__(num_arms, oracle, None, seed)
        self.gamma = as_scalar(gamma, "gamma", 1e-12, 1)
        self._baseline -= 1.0  # the worst gain, so an arm that is left out looks ever worse
        self._weighing = 0.0, True
        self._start()

    def _plan_solve(
        self, program: Program, given: tuple[Tensor, ...], lead: float, start: Tensor, out: Tensor
    ) -> None:
        program.launch(_exp3m, given, (self._t, lead), self._width, self.gamma, out)


class HybridFTRL(_TopKLearner):
    """Follow the regularised leader, with the hybrid regulariser of Zimmert, Luo and Wei (2019).

    Its regret is logarithmic if outcomes are independent draws, and of the optimal order otherwise.
    The inclusion probabilities x add up to k, and for the estimated total losses C they minimise

        2 x . C / sqrt(t) + sum(-sqrt(x) + gamma (1 - x) ln(1 - x)).

    gamma is 1 for k < L / 2, and otherwise min(1, 1 / sqrt(ln k)), as in the authors' code.

    Args:
        num_arms: L.
        oracle: A `TopK`, or k. Outcomes are gains in [0, 1], or losses if it minimises.
        learn_scale: Take outcomes in any unit, and follow their level and spread. The constants are
            then practical ones, with no theorem.
        seed: Starts its random stream.

    Examples:
        >>> policy = bb.HybridFTRL(4, bb.TopK(2), seed=0)
        >>> policy.tell([0, 1], [1.0, 0.0])
        >>> [round(p, 2) for p in policy.probabilities.tolist()]
        [0.65, 0.04, 0.65, 0.65]
    """

    def __init__(
        self,
        num_arms: int,
        oracle: TopK | int,
        *,
        learn_scale: bool | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_arms, oracle, learn_scale, seed)
        k = self._width
        gamma = 1.0 if 2 * k < num_arms else 1 / math.sqrt(max(math.log(k), 1.0))
        self._settings = k, gamma, _RATE if learn_scale else 2.0
        self._weighing = _IMPLICIT * math.sqrt(k / num_arms) if learn_scale else 0.0, False
        self._start()

    def _plan_solve(
        self, program: Program, given: tuple[Tensor, ...], lead: float, start: Tensor, out: Tensor
    ) -> None:
        starts = self._state.start, start
        program.launch(_hybrid, given, (self._t, lead), self._settings, starts, out)
