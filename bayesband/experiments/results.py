"""The regret of a simulation, as tables and as a plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import ArrayLike, as_numbers, broadcast
from bayesband.backend.copying import ByValue
from bayesband.backend.figures import axes_or_new
from bayesband.backend.saved.file import PathLike
from bayesband.backend.saved.values import Encoder
from bayesband.backend.saved.writer import save
from bayesband.experiments.joining import Span, joined

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def _standard_error(regret: np.ndarray) -> np.ndarray:
    """Of the mean over runs; NaN for a single run."""
    if len(regret) == 1:
        return np.full(regret.shape[1:], np.nan)
    return regret.std(0, ddof=1) / math.sqrt(len(regret))


@dataclass(frozen=True, eq=False, repr=False)
class Results(ByValue):
    rounds: Tensor
    """The recorded rounds [R], ending with the last."""
    regret: dict[str, Tensor]
    """Each policy's cumulative regret [runs, R], on the CPU."""
    comparator: str
    """What the regret is measured against."""
    seconds: dict[str, float]
    """The time that each policy took, added up over its workers. Compilation is left out."""
    cumulative: bool = True
    """False where `regret` is that of the best design so far, and not a sum over the rounds."""
    spans: tuple[Span, ...] = ()
    """The rows of `regret` in turn, as (seed, first run, number of runs)."""
    problem_digest: str = ""
    policy_digests: dict[str, str] = field(default_factory=dict)

    def join(self: Results | Iterable[Results], *others: Results, strict: bool = True) -> Results:
        """The results of separate jobs as one: `a.join(b)`, or `Results.join([a, b, c])`.

        Jobs may differ in `first_run`, in `seed` or in their policies, but in the end every policy
        must have the same runs, once each. With `strict=False` the problem, and the policy under
        a name, may differ between jobs.
        """
        parts: list[Any] = [*(self if isinstance(self, Iterable) else [self]), *others]
        if not parts or not all(isinstance(part, Results) for part in parts):
            raise ValueError("join takes Results, at least one")
        return replace(parts[0], **joined(parts, strict))

    def summary(self) -> pd.DataFrame:
        """Final regret by policy: the mean over runs, its standard error, the median and worst.

        Regret that is not cumulative is first averaged over the rounds.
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
        """One row for each policy, run and recorded round."""
        import pandas as pd

        regret = np.stack([values.numpy() for values in self.regret.values()])
        levels = list(self.regret), range(regret.shape[1]), self.rounds.numpy()
        index = pd.MultiIndex.from_product(levels, names=["policy", "run", "round"])
        return pd.DataFrame({"regret": regret.reshape(-1)}, index).reset_index()

    def plot(
        self, ax: Axes | None = None, *, bounds: Mapping[str, ArrayLike] | None = None
    ) -> Axes:
        """Mean regret against rounds, with bands of two standard errors.

        `bounds` are drawn dashed, each from its values at `self.rounds` or from a function of them.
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
        """Write one file, which `load` opens."""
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
