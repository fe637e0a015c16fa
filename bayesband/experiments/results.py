"""What a simulation recorded, as tables and as a plot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.copying import ByValue
from bayesband.experiments.curves import draw_curves, standard_error, t_interval
from bayesband.experiments.metrics import NOT_CURVES
from bayesband.plotting import axes_or_new
from bayesband.saving.file import PathLike
from bayesband.saving.values import Encoder
from bayesband.saving.writer import save
from bayesband.validation.arrays import ArrayLike, as_numbers, as_scalar, broadcast

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Span = tuple[int, int, int]
"""A seed, a first run and a number of runs."""

_UNKNOWN_SEED = -1
_SUMS = {"regret": "Cumulative regret", "reward": "Cumulative reward", "optimal": "Optimal rounds"}


class Comparison(NamedTuple):
    """Of one policy less another, over runs that shared their worlds."""

    difference: float
    low: float
    high: float
    std_error: float
    share_below: float
    """Of the runs, those in which the first was below the second; a tie counts half."""


@dataclass(frozen=True, eq=False, repr=False)
class Results(ByValue):
    """The regret of each policy in a study, as `simulate` gives it. Printing it shows a summary.

    Args:
        rounds: The recorded rounds [R], ending with the last.
        regret: By policy, the cumulative regret [runs, R], on the CPU.
        comparator: What the regret is measured against, in words.
        seconds: By policy, the time taken, added up over its workers. Compilation is left out.
        cumulative: False where `regret` is simple regret, that of the best design so far.
        spans: The rows of `regret` in turn, as (seed, first run, number of runs).
        problem_digest: Identifies the problem, so that `join` can refuse another.
        policy_digests: The same for each policy.
        metrics: By metric and then by policy, what `simulate` was asked to record, [runs, ...].

    Attributes:
        policies: By name, those that were kept. Neither `save` nor `join` carries them.

    Examples:
        >>> problem = bb.problems.Bernoulli([0.2, 0.5, 0.8], bb.TopK(1))
        >>> results = bb.simulate(problem, {"TS": bb.default_policy(problem)}, rounds=50, runs=4)
        >>> results.regret["TS"].shape
        torch.Size([4, 50])
        >>> list(results.summary().columns)
        ['regret', 'std_error', 'median', 'worst']
    """

    rounds: Tensor
    regret: dict[str, Tensor]
    comparator: str
    seconds: dict[str, float]
    cumulative: bool = True
    spans: tuple[Span, ...] = ()
    problem_digest: str = ""
    policy_digests: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    policies: dict[str, Any] = field(default_factory=dict, init=False)

    def join(self: Results | Iterable[Results], *others: Results, strict: bool = True) -> Results:
        """The results of separate jobs as one: `a.join(b)`, or `Results.join([a, b, c])`.

        Jobs may differ in `first_run`, in `seed` or in their policies, but in the end every policy
        must have the same runs, once each.

        Args:
            *others: The other jobs' results, which recorded the same rounds.
            strict: Whether to refuse another problem, or another policy under the same name.
        """
        parts: list[Any] = [*(self if isinstance(self, Iterable) else [self]), *others]
        if not parts or not all(isinstance(part, Results) for part in parts):
            raise ValueError("join takes Results, at least one")
        pieces: dict[Any, list[tuple[Span, tuple[Tensor, ...]]]] = {}
        seconds: dict[Any, float] = {}
        policies: dict[Any, str] = {}
        for part in parts:
            _check_alike(parts[0], part, strict)
            for name, regret in part.regret.items():
                spans = part.spans or ((_UNKNOWN_SEED, 0, len(regret)),)
                tables = regret, *(part.metrics[metric][name] for metric in parts[0].metrics)
                rows = zip(
                    *(it.split([count for *_, count in spans]) for it in tables), strict=True
                )
                pieces.setdefault(name, []).extend(zip(spans, rows, strict=True))
                seconds[name] = seconds.get(name, 0.0) + part.seconds.get(name, 0.0)
                digest = part.policy_digests.get(name, "")
                if policies.setdefault(name, digest) != digest and strict:
                    raise ValueError(f"{name!r} names different policies; strict=False allows that")
        for own in pieces.values():
            own.sort(key=lambda piece: piece[0])
        covered = {name: _merged(name, [span for span, _ in own]) for name, own in pieces.items()}
        for (one, its), (other, theirs) in pairwise(covered.items()):
            if its != theirs:
                raise ValueError(
                    f"{one!r} and {other!r} were not played on the same runs and seeds"
                )
        regrets, *metrics = (
            {name: torch.cat([rows[place] for _, rows in own]) for name, own in pieces.items()}
            for place in range(1 + len(parts[0].metrics))
        )
        return replace(
            parts[0],
            regret=regrets,
            metrics=dict(zip(parts[0].metrics, metrics, strict=True)),
            seconds=seconds,
            spans=next(iter(covered.values())),
            policy_digests=policies,
        )

    def summary(self, metric: str = "regret") -> pd.DataFrame:
        """Final values, as a DataFrame with a row for each policy.

        Its columns are the mean over runs (named as the metric), its `std_error`, the `median`, and
        the `worst` regret or another metric's `least` and `most`. Regret that is not cumulative is
        first averaged over the rounds.

        Args:
            metric: "regret", or another that was recorded along with it.
        """
        import pandas as pd

        finals = self.finals(metric)
        ends = {"worst": np.max} if metric == "regret" else {"least": np.min, "most": np.max}
        measures: dict[str, Any] = {
            metric: np.mean,
            "std_error": standard_error,
            "median": np.median,
        } | ends
        rows = [[float(measure(x)) for measure in measures.values()] for x in finals.values()]
        index = pd.Index(list(finals), name="policy", tupleize_cols=False)
        return pd.DataFrame(rows, index, columns=list(measures))

    def finals(self, metric: str = "regret") -> dict[str, np.ndarray]:
        """By policy, the values [runs] that `summary` and `compare` go by.

        Args:
            metric: As for `summary`.
        """
        curves = self._curves(metric).items()
        return {name: it[:, -1] if self.cumulative else it.mean(1) for name, it in curves}

    def compare(self, a: str, b: str, *, level: float = 0.95, metric: str = "regret") -> Comparison:
        """The mean of `a`'s final regret less `b`'s, with a paired Student-t interval.

        Run r has the same world for both, so this is often far narrower than their own errors.

        Args:
            a, b: The names of two policies.
            level: The interval's probability.
            metric: As for `summary`.

        Returns:
            A named tuple of `difference`, `low`, `high`, `std_error` and `share_below`.
        """
        finals, level = self.finals(metric), as_scalar(level, "level", 1e-9, 1 - 1e-9)
        if unknown := [name for name in (a, b) if name not in finals]:
            raise ValueError(f"{unknown[0]!r} is none of the policies {list(finals)}")
        gaps = finals[a] - finals[b]
        share_below = 0.5 - float(np.sign(gaps).mean()) / 2
        return Comparison(*t_interval(gaps, level), float(standard_error(gaps)), share_below)

    def to_frame(self) -> pd.DataFrame:
        """A long DataFrame with the columns policy, run, round, regret and each such metric."""
        import pandas as pd

        names = ["regret", *(name for name in self.metrics if name not in NOT_CURVES)]
        tables = {name: np.stack(list(self._curves(name).values())) for name in names}
        levels = list(self.regret), range(tables["regret"].shape[1]), self.rounds.numpy()
        index = pd.MultiIndex.from_product(levels, names=["policy", "run", "round"])
        return pd.DataFrame({name: it.ravel() for name, it in tables.items()}, index).reset_index()

    def plot(
        self,
        ax: Axes | None = None,
        *,
        bounds: Mapping[str, ArrayLike] | None = None,
        metric: str = "regret",
        log: str = "",
        band: Any = "error",
    ) -> Axes:
        """Draw a curve against rounds for each policy, each with a marker and a dash of its own.

        Args:
            ax: The Matplotlib axes to draw on. By default those of a new figure.
            bounds: Curves to draw dashed, by name: values [R] at `self.rounds`, or a function of
                those rounds, such as one from `bayesband.bounds`.
            metric: As for `summary`.
            log: The logarithmic axes: "x", "y" or "xy".
            band: "error" for two standard errors about the mean, two quantiles such as (0.1, 0.9)
                about the median, or `None` for the mean alone.

        Returns:
            The axes.
        """
        return self._plot(ax, bounds, metric, log, band, None)

    def _curves(self, metric: str) -> dict[str, np.ndarray]:
        known = {"regret": self.regret} | {
            k: v for k, v in self.metrics.items() if k not in NOT_CURVES
        }
        if metric not in known:
            raise ValueError(f"metric must be one recorded by round, {list(known)}, not {metric!r}")
        return {name: table.numpy() for name, table in known[metric].items()}

    def _plot(
        self, ax: Axes | None, bounds: Any, metric: str, log: str, band: Any, order: Any
    ) -> Axes:
        overlays = {
            name: broadcast(
                as_numbers(b(self.rounds) if callable(b) else b, name),
                tuple(self.rounds.shape),
                name,
            )
            for name, b in (bounds or {}).items()
        }
        curves, is_sum = self._curves(metric), self.cumulative and metric in _SUMS
        ax, start = axes_or_new(ax), int(is_sum and not log)  # a sum is drawn from the origin
        curves = {name: np.pad(it, ((0, 0), (start, 0))) for name, it in curves.items()}
        rounds = np.pad(self.rounds.numpy(), (start, 0))
        shown = draw_curves(ax, rounds, curves, band, log, overlays, order)
        ax.set_xlabel("Round")
        ax.set_ylabel(f"{self._measure(metric)} ({shown})", parse_math=False)
        if metric in ("regret", "optimal"):
            ax.set_title(f"Against {self.comparator}", fontsize="medium")
        ax.margins(x=0)
        return ax

    def _measure(self, metric: str) -> str:
        return _SUMS.get(metric, metric) if self.cumulative else "Regret of the best so far"

    def save(self, path: PathLike) -> None:
        """Write one file, which `load` opens.

        Args:
            path: Where to write. A file that is there is replaced.
        """
        Encoder().encode(list(self.regret))  # refuses a name that a file cannot hold
        save(self, path)

    def __repr__(self) -> str:
        runs = len(next(iter(self.regret.values())))
        table = self.summary().to_string(float_format=four_digits, index_names=False)
        lead = "Regret after" if self.cumulative else "Mean regret of the best so far in"
        return (
            f"{lead} {int(self.rounds[-1]):,} rounds against {self.comparator}, "
            f"over {runs:,} run{'s' * (runs != 1)}\n{table}"
        )


def four_digits(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def _check_alike(first: Results, other: Results, strict: bool) -> None:
    if not torch.equal(first.rounds, other.rounds):
        raise ValueError(
            "the results record different rounds; give all the same rounds and records"
        )
    if (first.comparator, first.cumulative) != (other.comparator, other.cumulative):
        raise ValueError(f"regret against {first.comparator} and {other.comparator} do not mix")
    if first.metrics.keys() != other.metrics.keys():
        raise ValueError("the results record different metrics; give all the same ones")
    if strict and first.problem_digest != other.problem_digest:
        raise ValueError(
            "the results are of different problems, delays or batches; strict=False allows that"
        )


def _merged(name: object, spans: list[Span]) -> tuple[Span, ...]:
    merged = spans[:1]
    for seed, first, count in spans[1:]:
        last_seed, last_first, last_count = merged[-1]
        if seed == last_seed and first < last_first + last_count:
            raise ValueError(
                f"run {first} of {name!r} is there twice; give each job its own first_run or seed"
            )
        if seed == last_seed and first == last_first + last_count:
            merged[-1] = seed, last_first, last_count + count
        else:
            merged.append((seed, first, count))
    return tuple(merged)
