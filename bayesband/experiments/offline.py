"""What a policy would have earned, from a log of uniformly random choices (Li et al. 2011)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from bayesband.backend.arrays import as_device, as_tensor
from bayesband.backend.copying import ByValue
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.experiments.logged import Logged, as_logged
from bayesband.parts.base import refuse_overrides
from bayesband.parts.observations import Played
from bayesband.policies.policy import Policy
from bayesband.validation.arrays import Range, as_count, as_scalar

_MOST_ROUNDS_PER_BURST = 4096


@dataclass(frozen=True, eq=False, repr=False)
class ReplayResult(ByValue):
    """The off-policy estimate that `replay` gives, beside the logging policy's own reward.

    Args:
        estimate: The policy's mean reward for each item that it showed.
        interval: (low, high), for the true mean reward of the choices that it made in this replay.
        level: The confidence level of both intervals.
        rows: The matched rows [matched], counted from 0.
        rewards: Their rewards [matched], in order.
        logged_rate: The logging policy's mean reward, at the positions that the policy fills.
        logged_interval: (low, high), for the true value of `logged_rate`.
        logged_rows: The number of rows behind `logged_rate`.
    """

    estimate: float
    interval: tuple[float, float]
    level: float
    rows: Tensor
    rewards: Tensor
    logged_rate: float
    logged_interval: tuple[float, float]
    logged_rows: int

    @property
    def matched(self) -> int:
        """The number of rows that showed what the policy chose."""
        return len(self.rows)

    def __repr__(self) -> str:
        def line(name: str, mean: float, ends: tuple[float, float], rows: int) -> str:
            return (
                f"{name:<15} {mean:.4g} ({100 * self.level:g}% interval {ends[0]:.4g} to "
                f"{ends[1]:.4g}), from a total reward of {mean * rows:,.10g} in {rows:,}"
            )

        own = line("Replayed policy", self.estimate, self.interval, self.matched)
        logged = line("Logging policy", self.logged_rate, self.logged_interval, self.logged_rows)
        return f"Mean reward for each item shown\n{own} matched rows\n{logged} rows"


@routine
def _check_width(run: int, action: Array, positions: int, flag: Array) -> None:
    if action[run, positions] >= 0:
        flag[0] = 1


@routine
def _next_match(
    run: int,
    action: Array,
    log: tuple[Array, Array, Array],
    marks: tuple[Array, Array, Array],
    arm: Array,
    reward: Array,
) -> None:
    """Skip to the next row that shows what the action does, and give its arm, or -1 for none."""
    arms, slots, rewards = log
    cursor, slot_of, matched = marks
    for slot in range(action.shape[1]):
        if action[run, slot] >= 0:
            slot_of[run, action[run, slot]] = slot
    row, arm[run, 0, 0] = cursor[run], -1
    while row < arms.shape[0] and arm[run, 0, 0] < 0:
        slot = slot_of[run, arms[row]]
        if slot >= 0 and (slots[row] < 0 or slots[row] == slot):
            arm[run, 0, 0], reward[run, 0, 0] = arms[row], rewards[row]
            matched[run, row] = True
        row += 1
        if action[run, 0] < 0:  # no row matches an empty action, so it costs one and is asked anew
            break
    cursor[run] = row
    for slot in range(action.shape[1]):
        if action[run, slot] >= 0:
            slot_of[run, action[run, slot]] = -1


def replay(
    policy: Policy,
    log: Any,
    *,
    level: float = 0.95,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> ReplayResult:
    """Off-policy evaluation by replay of a log of uniformly random choices (Li et al. 2011).

    A copy of the policy acts, and rows are skipped until one shows an item of its action, at the
    same position if the log has positions. The copy learns that one reward and acts again. On a
    uniform log this has the same distribution as asking anew for every row.

    Args:
        policy: It is left as it is. Its labels, or else its arms' numbers, are the log's items.
        log: A file's path, or a DataFrame with the columns that `read_log` looks for, in the order
            of time. A log that is evidently not uniform is refused.
        level: The confidence level of the intervals, strictly between 0 and 1.
        seed: Starts the copy's random stream.
        device: Where the copy runs.

    Examples:
        >>> items = np.random.default_rng(0).integers(3, size=600)
        >>> log = pd.DataFrame({"item": items, "reward": 1.0 * (items == 2)})
        >>> result = bb.replay(bb.Policy(bb.BetaBernoulli(3), bb.Thompson(), bb.TopK(1)), log)
        >>> result.estimate > 0.9 > result.logged_rate
        True
    """
    check_fits_a_log(policy, "replay", learns=True)
    level = as_level(level)
    learner = policy.replicate(1, as_device(device), as_count(seed, "seed", least=0))
    logged = as_logged(log, policy)
    rows = np.flatnonzero(_play(learner, logged))
    if len(rows) == 0:
        raise ValueError(f"none of the log's {len(logged.arms):,} rows shows what the policy chose")
    own = logged.rewards[rows]
    comparable = logged.rewards[logged.slots < policy.oracle.most_arms(policy.num_arms)]
    low, high, _ = Range.spanning(logged.rewards)
    return ReplayResult(
        float(own.mean()),
        mean_interval(own, low, high, level),
        level,
        as_tensor(rows),
        as_tensor(own),
        float(comparable.mean()),
        mean_interval(comparable, low, high, level),
        len(comparable),
    )


def check_fits_a_log(policy: Policy, caller: str, learns: bool) -> None:
    if not isinstance(policy, Policy):
        raise ValueError(f"{caller} needs a Policy, not {type(policy).__name__}")
    advice = "put that logic in an acquisition or an oracle, or play the rounds in a loop"
    refuse_overrides(policy, {"ask": "plan_ask", "tell": "plan_tell"}, advice)
    if policy.oracle.fractional:
        raise ValueError(f"a log has items, but {policy.oracle!r} gives amounts")
    if policy.oracle.chooses_nodes:
        raise ValueError(f"a log has arms, but {policy.oracle!r} chooses nodes and sees edges")
    if policy.feedback.reveals_all or (learns and hasattr(policy.feedback, "observe")):
        raise ValueError(
            f"a row of a log has one item's reward, but {policy.feedback!r} needs all of a round"
        )


def as_level(level: float) -> float:
    level = as_scalar(level, "level")
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, but got {level:g}")
    return level


def _play(learner: Policy, logged: Logged) -> np.ndarray:
    """Which rows matched, [N]."""
    program, length = Program(1, learner.device), len(logged.arms)
    action = learner.plan_ask(program, program.buffer(0, dtype=torch.bool))
    if 0 < (positions := int(logged.slots.max()) + 1) < action.shape[1]:
        flag = program.flag(
            f"the policy shows more items than the log has positions, {positions}; show fewer, "
            "or drop the position column to count an item wherever it is shown"
        )
        program.launch(_check_width, action, positions, flag)
    cursor = Port(program.buffer(dtype=torch.int64))
    matched = Port(program.buffer(length, dtype=torch.bool))
    slot_of = program.buffer(learner.num_arms, dtype=torch.int64, fill=-1)
    arm, reward = program.buffer(1, 1, dtype=torch.int64), program.buffer(1, 1)
    log = tuple(program.constant(as_tensor(column)) for column in logged)
    program.launch(_next_match, action, log, (cursor.tensor, slot_of, matched.tensor), arm, reward)
    learner.plan_tell(program, Played(arm), reward)
    try:
        # A round takes at most L rows on average, so few rounds are played past the log's end.
        while left := length - int(cursor.on_host()[0]):
            program.run(min(left // learner.num_arms + 1, _MOST_ROUNDS_PER_BURST))
    finally:
        learner._state.plans.clear()
    return matched.on_host()[0]


def mean_interval(values: np.ndarray, low: float, high: float, level: float) -> tuple[float, float]:
    """For the mean of `values` in [low, high]. For 0/1 values it is Clopper and Pearson's.

    Each end is a quantile of the Bayesian bootstrap, taken as the Beta with its mean and variance,
    after one more value is added at that end of the range. That value keeps the interval wide
    where large rewards are too rare to have been seen.
    """
    if low == high:
        return float(low), float(high)
    shares, tail = (values - low) / (high - low), (1 - level) / 2

    def end(extra: float, quantile: float) -> float:
        padded = np.append(shares, extra)
        share = beta_quantile(padded.mean(), padded.var() / (len(padded) + 1), quantile)
        return float(low + (high - low) * share)

    return end(0.0, tail), end(1.0, 1 - tail)


def beta_quantile(mean: float, variance: float, quantile: float) -> float:
    """Of the Beta with this mean and variance, or an end of [0, 1] if none is that wide."""
    if variance <= 0 or not 0 < mean < 1:
        return float(mean)
    strength = mean * (1 - mean) / variance - 1
    if strength <= 0:
        return float(quantile > 0.5)
    return float(betaincinv(strength * mean, strength * (1 - mean), quantile))
