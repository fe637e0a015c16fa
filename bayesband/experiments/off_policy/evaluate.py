"""What a policy would earn as it stands, from a log of another policy's random choices."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from bayesband.experiments.off_policy.estimators import Estimate, Predictions, Weighting
from bayesband.experiments.off_policy.forms import Shown, as_shown
from bayesband.experiments.off_policy.results import Evaluation, Evaluations
from bayesband.experiments.off_policy.reward_model import FOLDS, design_matrix, fit_rewards
from bayesband.experiments.off_policy.rows import Rows, as_rows
from bayesband.experiments.off_policy.trials import draw_trials
from bayesband.experiments.offline import as_level, check_fits_a_log, mean_interval
from bayesband.feedback import ClickFeedback
from bayesband.policies.policy import Policy
from bayesband.validation.arrays import BINARY, LARGEST, UNIT, Range, as_count


def evaluate(
    policy: Policy | Mapping[Hashable, Policy],
    log: Any,
    *,
    context: Any = None,
    available: Any = None,
    features: Any = None,
    item: Hashable | None = None,
    reward: Hashable | None = None,
    propensity: Hashable | None = None,
    position: Hashable | None = None,
    round: Hashable | None = None,
    by_position: bool | None = None,
    reward_range: tuple[float, float] | None = None,
    level: float = 0.95,
    draws: int | None = None,
    seed: int = 0,
) -> Any:
    """Off-policy evaluation: a policy's mean reward per round, from a log with propensities.

    It gives self-normalised importance weighting and doubly robust estimates, with intervals. The
    policy is valued as it stands, without further learning, and should not have learned from these
    rows. An item's reward is taken not to depend on the items beside it. A round's reward is the
    sum over its items, each times the policy's `weights`.

    Args:
        policy: Or a dict of several. It is left as it is, with its random stream. Its labels, or
            else its arms' numbers, are the log's items.
        log: A DataFrame or a file's path, with a row for each item shown, or a row of lists for
            each round. Or a list of dicts with such columns, or of tuples `(decision, outcome)`
            from `Policy.decide`, followed by any context and `available`.
        context: The names of the columns that describe the user, or a table with a row for each
            of the log's; by default the column "context". The model of rewards uses it, and so
            does a policy whose `ask` takes one.
        available: The arms that each round allowed, likewise, as masks [L] or lists of labels.
        features: Each round's features [L, d], likewise.
        item, reward, propensity, position, round: Those columns' names, if they are not the usual
            ones. A propensity is the probability with which the row's item was shown, at its
            position if the log has positions. Rows with the same round were one decision.
        by_position: Whether an item counts only at the position that the policy gives it. By
            default it does if the log has positions, or holds decisions and the oracle ranks.
        reward_range: (low, high) of one item's reward, for what the log does not cover. By default
            it is (0, 1) for clicks, and otherwise comes from the log.
        level: The confidence level of the intervals, strictly between 0 and 1.
        draws: How many trial actions the policy's probabilities are from; by default 1,000 to a
            million, as their cost allows. Each distinct context gets at least 4.
        seed: Starts the trial actions and the split into folds.

    Returns:
        An `Evaluation`, or for a dict of policies an `Evaluations`.

    Examples:
        >>> live = bb.Policy(bb.BetaBernoulli(3), bb.Thompson(), bb.TopK(1), seed=0)
        >>> decisions = [live.decide() for _ in range(300)]
        >>> log = [(decision, decision.action == 2) for decision in decisions]
        >>> last = bb.Policy(bb.BetaBernoulli(3, [1, 1, 9]), bb.Greedy(), bb.TopK(1))
        >>> result = bb.evaluate(last, log)
        >>> result.logged.high < 0.5 < 0.9 < result.interval[0]
        True
    """
    policies = dict(policy) if isinstance(policy, Mapping) else {None: policy}
    if not policies:
        raise ValueError("the dict of policies is empty")
    for each in policies.values():
        _check_policy(each)
    level, draws = as_level(level), None if draws is None else as_count(draws, "draws")
    limits = None if reward_range is None else Range.between(reward_range, "reward_range")
    rng = np.random.default_rng(as_count(seed, "seed", least=0))
    names = {"item": item, "reward": reward, "propensity": propensity, "position": position}
    inputs = {"context": context, "available": available, "features": features}
    shown = as_shown(log, names | {"round": round}, inputs)
    design = design_matrix(shown.inputs.get("context"), shown.num_rounds)
    folds = rng.permutation(shown.num_rounds) % FOLDS
    # Under `seed` itself the trials would repeat the draws of a logging policy with that seed.
    settings = level, draws, int(rng.integers(2**62))
    results = {
        name: _evaluate(
            each, shown, as_rows(shown, each, by_position), design, folds, limits, *settings
        )
        for name, each in policies.items()
    }
    return Evaluations(results) if isinstance(policy, Mapping) else results[None]


def _check_policy(policy: Policy) -> None:
    check_fits_a_log(policy, "evaluate", learns=False)
    if policy.posterior.batch_shape:
        raise ValueError("evaluate takes one posterior at a time, not a batch")
    if policy.oracle.combines(policy.num_arms):
        if isinstance(policy.feedback, ClickFeedback):
            raise ValueError(
                f"under {policy.feedback!r} a click depends on the items above it, which the "
                "propensities of single items cannot correct for; `replay` takes such a policy"
            )
        if policy.feedback.outcome_size:
            raise ValueError(
                f"under {policy.feedback!r} a log has only each round's sum or summary, which the "
                "propensities of single items cannot correct for"
            )


def _evaluate(
    policy: Policy,
    shown: Shown,
    rows: Rows,
    design: np.ndarray,
    folds: np.ndarray,
    limits: Range | None,
    level: float,
    draws: int | None,
    seed: int,
) -> Evaluation:
    rewards, multipliers = rows.rewards, np.ones(len(rows.items))
    if (weights := policy.weights) is not None:
        multipliers[: len(weights)], multipliers[len(weights) :] = weights.numpy(force=True), np.nan
    if policy.feedback.by_position:
        UNIT.check(rewards, f"under {policy.feedback!r}, the log's clicks")
    if limits is None and Range.spanning(rewards) == BINARY:
        limits = UNIT
    if limits is not None:
        limits.of_means.check(rewards, "by reward_range, the log's rewards")
    low, high = _seen_range(rewards, limits)
    scaled = rows._replace(rewards=(rewards - low) / (high - low))

    trials = draw_trials(policy, shown.inputs, folds, draws, seed)
    weighting = Weighting(scaled, trials, multipliers)
    coefficients, residuals = fit_rewards(scaled, design, folds, weighting.cells)
    model = Predictions(residuals, *weighting.predict(coefficients, design, folds))
    if limits is None and np.ptp(rewards):
        model = model._replace(reach=(min(residuals.min(), 0.0), max(residuals.max(), 0.0)))
    ends = _possible_range(low, high, limits, weighting.uncovered)
    floor, ceiling = ((end - low) / (high - low) for end in ends)
    demand = weighting.demand / rows.num_rounds
    plain, robust = (
        Estimate(*(float(demand * (low + (high - low) * share)) for share in estimate))
        for estimate in weighting.estimates(model, level, floor, ceiling)
    )

    counts = np.bincount(rows.cells % len(multipliers), minlength=policy.num_arms)
    return Evaluation(
        doubly_robust=robust,
        importance_weighted=plain,
        logged=_own_mean(rows, multipliers, low, high, level),
        level=level,
        rounds=rows.num_rounds,
        effective_sample_size=weighting.effective_sample_size,
        uncovered=weighting.uncovered,
        by_position=rows.by_position,
        maximize=policy.oracle.maximize,
        in_sample=np.array_equal(policy.posterior.counts.numpy(force=True), counts),
        other_items=tuple(rows.items[policy.num_arms :]),
    )


def _own_mean(
    rows: Rows, multipliers: np.ndarray, low: float, high: float, level: float
) -> Estimate:
    amounts = rows.scales * multipliers[rows.cells % len(multipliers)]
    if np.isnan(amounts).any():
        return Estimate(math.nan, math.nan, math.nan)
    totals = np.bincount(rows.rounds, amounts * rows.rewards, rows.num_rounds)
    fullest = np.bincount(rows.rounds, amounts).max()
    least, most = min(totals.min(), fullest * low), max(totals.max(), fullest * high)
    return Estimate(float(totals.mean()), *mean_interval(totals, least, most, level))


def _seen_range(rewards: np.ndarray, limits: Range | None) -> tuple[float, float]:
    """The rewards that the log might as well have shown: up to any finite limit."""
    low, high = float(rewards.min()), float(rewards.max())
    if limits is not None:
        low = limits.low if limits.low > -LARGEST else low
        high = limits.high if limits.high < LARGEST else high
    if low == high:  # equal rewards give no scale but their own
        low, high = min(low, 0.0), max(high, 0.0) if high else 1.0
    return low, high


def _possible_range(
    low: float, high: float, limits: Range | None, uncovered: float
) -> tuple[float, float]:
    """The mean rewards that uncovered choices may have.

    The more the log misses, the less its own range bounds them. With no stated limit, the range
    grows by the odds of being uncovered, though never through 0.
    """
    reach = (high - low) * uncovered / (1 - uncovered) if uncovered < 1 else math.inf
    least, most = (0.0 if low >= 0 else -LARGEST), (0.0 if high <= 0 else LARGEST)
    if limits is not None:
        least, most = limits.low, limits.high
    return (
        low - reach if least == -LARGEST else max(low - reach, least),
        high + reach if most == LARGEST else min(high + reach, most),
    )
