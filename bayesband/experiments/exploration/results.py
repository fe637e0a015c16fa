"""What `identify` found, as a table and as a plot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from bayesband.backend.copying import ByValue
from bayesband.experiments.curves import t_interval
from bayesband.experiments.offline import as_level, mean_interval
from bayesband.experiments.results import four_digits
from bayesband.plotting import axes_or_new
from bayesband.saving.file import PathLike
from bayesband.saving.values import Encoder
from bayesband.saving.writer import save

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# A shortfall is a difference of sums, and may pass the tolerance by their rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Identification(ByValue):
    """The samples and the answers of each policy, as `identify` gives them. It prints a summary.

    Args:
        samples: By policy, how many outcomes each run used, [runs].
        answers: By policy, the arms of each run's answer, [runs, K], padded with -1.
        regret: By policy, how far each answer's value falls short of the best, [runs].
        finished: By policy, False for a run that was given up before it stopped, [runs].
        confidence: That at which runs stopped, or `None` under a budget.
        budget: The samples that a run had, or `None` under a confidence.
        tolerance: An answer with no more regret than this is right.
        seconds: By policy, the time taken, added up over its workers. Compilation is left out.

    Examples:
        >>> problem = bb.problems.Gaussian([0.0, 1.0, 5.0], bb.TopK(1))
        >>> found = bb.identify(problem, {"CLUCB": bb.algorithms.clucb(3, bb.TopK(1))}, budget=30)
        >>> found.answers["CLUCB"].unique(), found.wrong["CLUCB"].shape
        (tensor([2]), torch.Size([100]))
    """

    samples: dict[str, Tensor]
    answers: dict[str, Tensor]
    regret: dict[str, Tensor]
    finished: dict[str, Tensor]
    confidence: float | None
    budget: int | None
    tolerance: float
    seconds: dict[str, float]

    @property
    def wrong(self) -> dict[str, Tensor]:
        """By policy, whether each run finished with a wrong answer, [runs]."""
        most = self.tolerance * (1 + _ROUNDING)
        return {name: (it > most) & self.finished[name] for name, it in self.regret.items()}

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A DataFrame with a row for each policy.

        It has the mean of the `samples` with its t interval (`samples_low`, `samples_high`), the
        `error_rate` with its exact binomial interval (`error_low`, `error_high`), the answers' mean
        `regret`, and the number of `unfinished` runs, whose samples count as far as they went.

        Args:
            level: The intervals' probability.
        """
        import pandas as pd

        rows, level = [], as_level(level)
        for name, wrong in self.wrong.items():
            errors = wrong.double().numpy()
            rate = errors.mean(), *mean_interval(errors, 0.0, 1.0, level)
            rest = self.regret[name].numpy().mean(), len(wrong) - int(self.finished[name].sum())
            rows.append((*t_interval(self.samples[name].numpy(), level), *rate, *rest))
        columns = (
            "samples samples_low samples_high error_rate error_low error_high regret unfinished"
        )
        index = pd.Index(list(self.samples), name="policy", tupleize_cols=False)
        return pd.DataFrame(rows, index, columns.split())

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with the columns policy, run, samples, regret, finished and wrong."""
        import pandas as pd

        columns = {
            name: np.concatenate([it.numpy() for it in getattr(self, name).values()])
            for name in ("samples", "regret", "finished", "wrong")
        }
        policies = pd.Index(list(self.samples), tupleize_cols=False).repeat(self._runs)
        runs = np.tile(np.arange(self._runs), len(self.samples))
        return pd.DataFrame({"policy": policies, "run": runs, **columns})

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a row for each policy: under a confidence, the spread of its samples and its error
        rate; under a budget, its error rate with a 95% interval.

        Args:
            ax: The Matplotlib axes to draw on. By default those of a new figure.

        Returns:
            The axes.
        """
        ax, table = axes_or_new(ax), self.summary()
        rows, names = np.arange(len(table)), [str(name) for name in self.samples]
        if self.confidence is None:
            centre, low, high = table[["error_rate", "error_low", "error_high"]].to_numpy().T
            label = "Error rate, with its 95% interval"
        else:
            samples = np.stack([it.numpy() for it in self.samples.values()])
            low, first, centre, third, high = np.quantile(samples, [0.05, 0.25, 0.5, 0.75, 0.95], 1)
            ax.hlines(rows, first, third, color="C0", linewidth=6, alpha=0.5)
            rates = zip(names, table.error_rate, strict=True)
            names = [f"{name}\n{rate:.1%} wrong" for name, rate in rates]
            label = "Samples (median, quartiles, 5% to 95%)"
        ax.errorbar(centre, rows, xerr=[centre - low, high - centre], fmt="o", capsize=3)
        ax.set_yticks(rows, names, parse_math=False)
        ax.set(xlabel=label, xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        ax.set_title(self._title, fontsize="medium")
        ax.grid(axis="x", alpha=0.3)
        return ax

    def save(self, path: PathLike) -> None:
        """Write one file, which `load` opens.

        Args:
            path: Where to write. A file that is there is replaced.
        """
        Encoder().encode(list(self.samples))  # refuses a name that a file cannot hold
        save(self, path)

    @property
    def _runs(self) -> int:
        return len(next(iter(self.samples.values())))

    @property
    def _title(self) -> str:
        goal = (
            f"An action within {self.tolerance:g} of the best"
            if self.tolerance
            else "The best action"
        )
        if self.confidence is None:
            return f"{goal} after {self.budget:,} samples"
        return f"{goal} at a confidence of {self.confidence:.10g}"

    def __repr__(self) -> str:
        table = self.summary().to_string(float_format=four_digits, index_names=False)
        return f"{self._title}, over {self._runs:,} run{'s' * (self._runs != 1)}\n{table}"
