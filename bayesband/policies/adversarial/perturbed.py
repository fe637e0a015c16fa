"""Follow the perturbed leader, with geometric resampling (Neu and Bartok 2013)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.random import branch, lane_state, mix, next_exponential, next_uniform
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.policies.adversarial.base import AdversarialLearner
from bayesband.policies.adversarial.estimates import BASELINES, UNIT, Estimates, gain_of
from bayesband.validation.arrays import as_count

# With a learned scale: the noise as a multiple of unit sqrt(t), and the cap as one of sqrt(t).
_NOISE, _CAP = 1.0, 6.0
_TIE_NOISE = 2.0**-30


@routine
def _root_of_rounds(t: float, horizon: float) -> float:
    return math.sqrt(horizon if horizon > 0.0 else t)


@routine
def _centre(
    run: int,
    arm: int,
    estimates: tuple[Array, ...],
    t: Array,
    scales: tuple[float, ...],
    width: Array,
    out: Array,
) -> None:
    """The arm's estimated gain and the noise's width, for one round, as an oracle expects them."""
    (gains, asleep, scale), (noise, _, horizon) = estimates, scales
    out[run, arm] = (scale[run, BASELINES] + gain_of(gains, asleep, run, arm, t[run])) / t[run]
    if arm == 0:
        width[run] = noise * scale[run, UNIT] * _root_of_rounds(t[run], horizon) / t[run]


@routine
def _perturb(
    run: int,
    arm: int,
    spread: tuple[Array, Array],
    keys: Array,
    tries: Array,
    settings: tuple[float, float, float, int],
    out: Array,
) -> None:
    (centres, width), (sign, low, high, is_heavy) = spread, settings
    noise, state = next_exponential(branch(mix(lane_state(keys, run, tries[run])), arm))
    score = sign * (
        centres[run, arm] + width[run] * (1.0 / math.sqrt(noise) if is_heavy else noise)
    )
    if not low <= score <= high:
        inward = _TIE_NOISE * min(high - low, width[run]) * next_uniform(state)[0]
        score = low + inward if score < low else high - inward
    out[run, arm] = score


@routine
def _await(run: int, arms: Array, waiting: Array, tries: Array, going: Array, out: Array) -> None:
    tries[run], going[run] = 0, True
    for slot in range(arms.shape[1]):
        out[run, slot] = 0.0
        if arms[run, slot] >= 0:
            waiting[run, arms[run, slot]] = True


@routine
def _count_try(
    run: int,
    asked: tuple[Array, Array],
    redrawn: Array,
    t: Array,
    scales: tuple[float, ...],
    tries: Array,
    going: Array,
    out: Array,
) -> None:
    """Each arm's count grows until the arm has come up again, or the cap is reached."""
    if not going[run]:
        return
    (arms, waiting), (_, cap, horizon) = asked, scales
    tries[run] += 1
    for slot in range(arms.shape[1]):
        out[run, slot] += arms[run, slot] >= 0 and waiting[run, arms[run, slot]]
    for slot in range(redrawn.shape[1]):
        if redrawn[run, slot] >= 0:
            waiting[run, redrawn[run, slot]] = False
    is_capped, going[run] = tries[run] >= cap * _root_of_rounds(t[run], horizon), False
    for slot in range(arms.shape[1]):
        if arms[run, slot] >= 0:
            waiting[run, arms[run, slot]] &= not is_capped
            going[run] |= waiting[run, arms[run, slot]]


class FTPL(AdversarialLearner):
    """Follow the perturbed leader, with geometric resampling (Neu and Bartok 2013), on any oracle.

    It plays the oracle's answer on the estimated total losses less exponential noise of mean
    1 / eta. A loss counts for the number of further such draws, at most M, until its arm recurs,
    which estimates 1 / its probability. With l = ln(L / K) + 1 and n the horizon or else the round,

        eta = sqrt(l / (2 L n)),    M = ceil(sqrt(L n / (2 l)) / (e K)).

    A round calls the oracle at most M + 1 times, and on average at most L + 1 times.

    Args:
        num_arms: L.
        oracle: Any whose actions are worth the sum of their arms. Outcomes are in [0, 1]: losses if
            it minimises, and gains if it maximises.
        horizon: The number of rounds, if it is known.
        learn_scale: Take outcomes in any unit, and follow their level and spread. The noise is then
            Frechet with shape 2, and the constants are practical ones with no theorem.
        seed: Starts its random stream.

    Examples:
        >>> policy = bb.FTPL(9, bb.Matching(3, 3, maximize=False), learn_scale=True, seed=0)
        >>> policy.tell(policy.ask(), [12.5, 40.0, 7.0])
        >>> policy.t
        2
    """

    def __init__(
        self,
        num_arms: int,
        oracle: Oracle,
        *,
        horizon: int | None = None,
        learn_scale: bool | None = None,
        seed: int | None = None,
    ) -> None:
        size = as_count(num_arms, "num_arms")
        super().__init__(Estimates(size, size), as_oracle(oracle), learn_scale, seed)
        self.horizon = None if horizon is None else as_count(horizon, "horizon")
        k = max(self._width, 1)
        noise = math.sqrt(2 * size / (math.log(size / k) + 1))
        cap = noise / (2 * math.e * k)
        if learn_scale:
            noise, cap = _NOISE, _CAP
        self._scales = noise, cap, float(self.horizon or 0)
        """The noise's scale and the cap, as multiples of the root of the rounds; the horizon."""

    def _plan_choice(self, program: Program, available: Tensor) -> Tensor:
        keys, tries = self._stream.plan_keys(program), program.buffer(dtype=torch.int64)
        return self._plan_draw(program, keys, tries, available)

    def _plan_weights(self, program: Program, arms: Tensor, available: Tensor) -> Tensor:
        self._plan_spread(program)  # once, and not in each pass
        keys = self._stream.plan_keys(program)
        waiting, going = (program.buffer(*it, dtype=torch.bool) for it in ([self.num_arms], []))
        counts = program.buffer(dtype=torch.int64), going, program.buffer(arms.shape[1])
        program.launch(_await, arms, waiting, *counts)
        program.stop_flag(self.num_arms**2)
        with program.loop(going):
            action = self._plan_draw(program, keys, counts[0], available)
            redrawn = self.oracle.plan_arms(program, action[:, None])[:, 0]
            program.launch(_count_try, (arms, waiting), redrawn, self._t, self._scales, *counts)
        return counts[2]

    def _plan_spread(self, program: Program) -> tuple[Tensor, Tensor]:
        def plan() -> tuple[Tensor, Tensor]:
            state, width = self._state, program.buffer()
            given = (state.gains, state.asleep, state.scale), self._t, self._scales
            return program.map(_centre, self.num_arms, *given, width), width

        return program.once((self, "spread"), plan)

    def _plan_draw(
        self, program: Program, keys: Tensor, tries: Tensor, available: Tensor
    ) -> Tensor:
        settings = self.oracle.sign, *self.oracle.score_range[:2], bool(self.learn_scale)
        scores = program.map(
            _perturb, self.num_arms, self._plan_spread(program), keys, tries, settings
        )
        return self.oracle.plan(program, scores, available)

    def __repr__(self) -> str:
        return f"FTPL({self.num_arms:,} arms, {self.oracle!r}, t={self.t})"
