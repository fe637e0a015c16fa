"""What `evaluate` gives, for one policy and for several."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import pandas as pd

from bayesband.experiments.off_policy.estimators import Estimate

_NAMES = {
    "doubly_robust": "Doubly robust",
    "importance_weighted": "Importance weighted",
    "logged": "Logging policy",
}
_WORTH_A_HINT = 0.25
_HINT = (
    "Either the logging policy rarely or never made those choices, or the propensities are too "
    "large:\nin percent, for any position where the log has positions, or for slates with no "
    "column of rounds."
)
_IN_SAMPLE = "{} seems to have learned from these rows, which flatters it; use later ones."


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A policy's mean reward per round, as `evaluate` estimates it. Printing it shows a summary.

    Args:
        doubly_robust: (value, low, high), with a model of the rewards. The value is NaN if no row
            shows what the policy would choose.
        importance_weighted: The same, by self-normalised importance weighting.
        logged: The same for the logging policy: the log's own mean. It is NaN if the policy has
            `weights`, but none for some of the log's items.
        level: The confidence level of the intervals.
        rounds: The number of rounds in the log.
        effective_sample_size: How many rows of equal weight would be as precise.
        uncovered: The share of the policy's choices that the log cannot speak for. The values take
            them to be like the rest, and the intervals allow them any reward.
        by_position: Whether an item counted only at the position that the policy gives it.
        maximize: Whether the rewards are gains, and not costs.
        in_sample: Whether the policy has been told each arm just as often as the log shows it. It
            has then learned from these rows, which flatters it.
        other_items: Those of the log that the policy does not have.
    """

    doubly_robust: Estimate
    importance_weighted: Estimate
    logged: Estimate
    level: float
    rounds: int
    effective_sample_size: float
    uncovered: float
    by_position: bool
    maximize: bool
    in_sample: bool
    other_items: tuple[Hashable, ...] = ()

    @property
    def estimate(self) -> float:
        """The doubly robust value."""
        return self.doubly_robust.value

    @property
    def interval(self) -> tuple[float, float]:
        """(low, high), for `estimate`."""
        return self.doubly_robust.low, self.doubly_robust.high

    def summary(self) -> pd.DataFrame:
        """A row for each estimator and one for the log, with `estimate`, `low` and `high`."""
        index = pd.Index(list(_NAMES), name="estimator")
        return pd.DataFrame(
            [getattr(self, it) for it in _NAMES], index, ["estimate", "low", "high"]
        )

    def __repr__(self) -> str:
        lines = [
            f"Mean {'reward' if self.maximize else 'cost'} per round, from {self.rounds:,} rounds"
            + ", by position" * self.by_position
        ]
        for field, name in _NAMES.items():
            value, low, high = getattr(self, field)
            digits = _digits(value, high - low)
            interval = f"{100 * self.level:g}% interval {low:.{digits}g} to {high:.{digits}g}"
            lines.append(f"{name:<20} {value:.{digits}g} ({interval})")
        lines.append(
            f"Effective sample size {self.effective_sample_size:,.0f}. The log cannot speak for "
            f"{self.uncovered:.1%} of the policy's choices."
        )
        if others := self.other_items:
            lines.append(
                f"The policy lacks {len(others):,} of the log's items, such as {others[0]!r}."
            )
        lines += [_HINT] * (self.uncovered > _WORTH_A_HINT)
        return "\n".join(lines + [_IN_SAMPLE.format("The policy")] * self.in_sample)


def _digits(value: float, width: float) -> int:
    """Enough to tell the ends of a narrow interval apart."""
    return next(
        (digits for digits in range(4, 15) if not abs(value) > width * 10 ** (digits - 2)), 4
    )


class Evaluations(dict[Hashable, Evaluation]):
    """A dict of each policy's `Evaluation`. Printing it shows a summary.

    Args:
        results: By the policies' names.
    """

    def __init__(self, results: Mapping[Hashable, Evaluation]) -> None:
        super().__init__(results)

    def summary(self) -> pd.DataFrame:
        """A row for each policy: the doubly robust `estimate` with `low` and `high`, the
        `importance_weighted` and `logged` values, `effective_sample_size` and `uncovered`."""
        rows = [
            {
                "estimate": it.estimate,
                "low": it.interval[0],
                "high": it.interval[1],
                "importance_weighted": it.importance_weighted.value,
                "logged": it.logged.value,
                "effective_sample_size": it.effective_sample_size,
                "uncovered": it.uncovered,
            }
            for it in self.values()
        ]
        return pd.DataFrame(rows, pd.Index(list(self), name="policy", tupleize_cols=False))

    def __repr__(self) -> str:
        formats = {"effective_sample_size": "{:,.0f}".format, "uncovered": "{:.1%}".format}
        table = self.summary().to_string(formatters=formats) if self else "Evaluations()"
        notes = [_IN_SAMPLE.format(repr(name)) for name, it in self.items() if it.in_sample]
        return "\n".join([table, *notes])
