"""The regret of a simulation, as tables and as a plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.copying import ByValue
from bayesband.plotting import axes_or_new
from bayesband.saving.file import PathLike
from bayesband.saving.values import Encoder
from bayesband.saving.writer import save
from bayesband.validation.arrays import ArrayLike, as_numbers, broadcast

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Span = tuple[int, int, int]
"""A seed, a first run and a number of runs."""

_UNKNOWN_SEED = -1


def _standard_error(regret: np.ndarray) -> np.ndarray:
    """Of the mean over runs; NaN for a single run."""
    if len(regret) == 1:
        return np.full(regret.shape[1:], np.nan)
    return regret.std(0, ddof=1) / math.sqrt(len(regret))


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

    Example:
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
        pieces: dict[Any, list[tuple[Span, Tensor]]] = {}
        seconds: dict[Any, float] = {}
        policies: dict[Any, str] = {}
        for part in parts:
            _check_alike(parts[0], part, strict)
            for name, regret in part.regret.items():
                spans = part.spans or ((_UNKNOWN_SEED, 0, len(regret)),)
                rows = regret.split([count for *_, count in spans])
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
        return replace(
            parts[0],
            regret={name: torch.cat([rows for _, rows in own]) for name, own in pieces.items()},
            seconds=seconds,
            spans=next(iter(covered.values())),
            policy_digests=policies,
        )

    def summary(self) -> pd.DataFrame:
        """Final regret, as a DataFrame with a row for each policy.

        Its columns are the mean over runs (`regret`), its `std_error`, the `median` and the
        `worst`. Regret that is not cumulative is first averaged over the rounds.
        """
        import pandas as pd

        finals = {
            name: (regret[:, -1] if self.cumulative else regret.mean(1)).numpy()
            for name, regret in self.regret.items()
        }
        rows = [
            (x.mean(), float(_standard_error(x)), np.median(x), x.max()) for x in finals.values()
        ]
        index = pd.Index(list(finals), name="policy", tupleize_cols=False)
        return pd.DataFrame(rows, index, columns=["regret", "std_error", "median", "worst"])

    def to_frame(self) -> pd.DataFrame:
        """All the regret as a long DataFrame, with the columns policy, run, round and regret."""
        import pandas as pd

        regret = np.stack([values.numpy() for values in self.regret.values()])
        levels = list(self.regret), range(regret.shape[1]), self.rounds.numpy()
        index = pd.MultiIndex.from_product(levels, names=["policy", "run", "round"])
        return pd.DataFrame({"regret": regret.reshape(-1)}, index).reset_index()

    def plot(
        self, ax: Axes | None = None, *, bounds: Mapping[str, ArrayLike] | None = None
    ) -> Axes:
        """Draw mean regret against rounds, with bands of two standard errors.

        Args:
            ax: The Matplotlib axes to draw on. By default those of a new figure.
            bounds: Curves to draw dashed, by name: values [R] at `self.rounds`, or a function of
                those rounds, such as one from `bayesband.bounds`.

        Returns:
            The axes.
        """
        overlays = {
            name: broadcast(
                as_numbers(b(self.rounds) if callable(b) else b, name),
                tuple(self.rounds.shape),
                name,
            )
            for name, b in (bounds or {}).items()
        }
        ax = axes_or_new(ax)
        start = int(self.cumulative)  # a sum is drawn from the origin
        rounds = np.pad(self.rounds.numpy(), (start, 0))
        lines = []
        for values in self.regret.values():
            regret = np.pad(values.numpy(), ((0, 0), (start, 0)))
            mean, band = regret.mean(0), 2 * _standard_error(regret)
            lines += ax.plot(rounds, mean)
            color = lines[-1].get_color()
            ax.fill_between(rounds, mean - band, mean + band, color=color, alpha=0.2, linewidth=0)
        for overlay in overlays.values():
            lines += ax.plot(rounds[start:], overlay, linestyle="--")
        names = [str(name) for name in (*self.regret, *overlays)]
        # Named afterwards, since Matplotlib 3.8 and 3.9 drop a name that starts with "_".
        texts = ax.legend(lines, [""] * len(lines), frameon=False).get_texts()
        for line, text, name in zip(lines, texts, names, strict=True):
            line.set_label(name)
            text.set(text=name, parse_math=False)
        measure = "Cumulative regret" if self.cumulative else "Regret of the best so far"
        ax.set(xlabel="Round", ylabel=f"{measure} (mean ± 2 standard errors)")
        ax.set_title(f"Against {self.comparator}", fontsize="medium")
        ax.margins(x=0)
        ax.grid(alpha=0.3)
        return ax

    def save(self, path: PathLike) -> None:
        """Write one file, which `load` opens.

        Args:
            path: Where to write. A file that is there is replaced.
        """
        Encoder().encode(list(self.regret))  # refuses a name that a file cannot hold
        save(self, path)

    def __repr__(self) -> str:
        runs = len(next(iter(self.regret.values())))
        table = self.summary().to_string(float_format=_four_digits, index_names=False)
        lead = "Regret after" if self.cumulative else "Mean regret of the best so far in"
        return (
            f"{lead} {int(self.rounds[-1]):,} rounds against {self.comparator}, "
            f"over {runs:,} run{'s' * (runs != 1)}\n{table}"
        )


def _four_digits(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def _check_alike(first: Results, other: Results, strict: bool) -> None:
    if not torch.equal(first.rounds, other.rounds):
        raise ValueError(
            "the results record different rounds; give all the same rounds and records"
        )
    if (first.comparator, first.cumulative) != (other.comparator, other.cumulative):
        raise ValueError(f"regret against {first.comparator} and {other.comparator} do not mix")
    if strict and first.problem_digest != other.problem_digest:
        raise ValueError("the results are of different problems; strict=False allows that")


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
