"""A study repeated over a grid of settings."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesband.experiments.curves import add_legend, draw_curves
from bayesband.experiments.fingerprint import fingerprint
from bayesband.experiments.results import Results
from bayesband.experiments.simulate import simulate
from bayesband.saving.file import as_path

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CELLS, _MOST_PANELS, _PANELS_IN_A_ROW = 100_000, 64, 3
_OPTIONS = "rounds", "runs", "seed", "delay", "batch"
_MOST_TICKS = 5


def sweep(
    study: Callable[..., Any],
    grid: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]],
    **options: Any,
) -> Sweep:
    """Simulate a study at every combination of some settings, of its problem or its policies.

    All cells have the same seed, so their runs are paired as far as their problems allow.

    Args:
        study: `study(**settings)` gives `(problem, policies)`, or else the `Results` themselves.
        grid: The values of each setting, or a list of the combinations. A setting named "rounds",
            "runs", "seed", "delay" or "batch" goes to `simulate`, and to `study` if it takes it.
        **options: Those of `simulate`. Each cell's shards share the `executor`, and a `checkpoint`
            gets a folder for each cell, so a grid may grow.

    Examples:
        >>> def study(gap):
        ...     problem = bb.problems.Bernoulli([0.5, 0.5 - gap], bb.TopK(1))
        ...     return problem, {"default": bb.default_policy(problem)}
        >>> swept = bb.sweep(study, {"gap": [0.1, 0.4]}, rounds=50, runs=4)
        >>> list(swept.summary().columns)
        ['gap', 'policy', 'regret', 'std_error', 'median', 'worst']
    """
    cells, results = _as_cells(grid), []
    taken = inspect.signature(study).parameters
    for settings in cells:
        passed = {name: settings[name] for name in _OPTIONS if name in settings}
        own = {name: it for name, it in settings.items() if name in taken or name not in passed}
        try:
            results.append(
                _played(study(**own), settings, passed.keys() - own, options | passed, options)
            )
        except Exception as error:
            error.add_note(f"in the sweep's cell {_describe(settings)}")
            raise
    return Sweep(cells, results)


def _played(
    built: Any, settings: dict[str, Any], untaken: Any, every: dict[str, Any], given: dict[str, Any]
) -> Results:
    if isinstance(built, Results):
        if unused := [*given, *untaken]:
            raise ValueError(
                f"the study gives Results, so {unused[0]} would be ignored; let it give "
                "(problem, policies)"
            )
        return built
    if not isinstance(built, tuple | list) or len(built) != 2:
        raise ValueError(f"a study must give (problem, policies) or Results, not {built!r}")
    if every.get("checkpoint") is not None:
        folder = as_path(every["checkpoint"], "checkpoint")
        every["checkpoint"] = folder / f"cell-{fingerprint(sorted(settings.items()))[:16]}"
    return simulate(*built, **every)


def _as_cells(grid: Any) -> list[dict[str, Any]]:
    if isinstance(grid, Mapping):
        for name, values in grid.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise ValueError(f"grid must list the values of {name!r}, but has {values!r}")
        axes = [it.tolist() if hasattr(it, "tolist") else list(it) for it in grid.values()]
        if (count := math.prod(map(len, axes))) > _MOST_CELLS:
            raise ValueError(f"the grid has {count:,} cells, above the limit of {_MOST_CELLS:,}")
        grid = [dict(zip(grid, values, strict=True)) for values in product(*axes)]
    cells = list(grid) if isinstance(grid, Sequence) else []
    if not cells or not all(
        isinstance(it, Mapping) and it and it.keys() == cells[0].keys() for it in cells
    ):
        raise ValueError(
            "grid must give values by setting, or be a list of dicts with the same keys"
        )
    return [dict(it) for it in cells]


def _describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {f'{it:g}' if isinstance(it, float) else it}" for name, it in settings.items()
    )


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` gives. Printing it shows its summary.

    Args:
        settings: Those of each cell.
        results: Each cell's `Results`.
    """

    settings: list[dict[str, Any]]
    results: list[Results]

    def summary(self, metric: str = "regret") -> pd.DataFrame:
        """A tidy DataFrame: the settings, the policy, and the columns of `Results.summary`.

        Args:
            metric: "regret", or another that was recorded along with it.
        """
        return self._with_settings(lambda it: it.summary(metric).reset_index())

    def to_frame(self) -> pd.DataFrame:
        """A long DataFrame: the settings, and the columns of `Results.to_frame`."""
        return self._with_settings(Results.to_frame)

    def plot(
        self, x: str | None = None, *, metric: str = "regret", log: str = "", band: Any = "error"
    ) -> Figure:
        """Draw final values against one setting, with a panel for each combination of the others.

        Args:
            x: The setting; by default the first.
            metric, log, band: As for `Results.plot`.
        """
        if (x := next(iter(self.settings[0])) if x is None else x) not in self.settings[0]:
            raise ValueError(f"x must be one of the settings {list(self.settings[0])}, not {x!r}")
        panels: dict[str, list[tuple[Any, dict[str, np.ndarray]]]] = {}
        for settings, results in zip(self.settings, self.results, strict=True):
            others = _describe({name: it for name, it in settings.items() if name != x})
            panels.setdefault(others, []).append((settings[x], results.finals(metric)))
        figure, axes = _figure(list(panels))
        for ax, cells in zip(axes, panels.values(), strict=True):
            are_numbers = all(isinstance(value, Real) for value, _ in cells)
            cells = sorted(cells, key=lambda it: it[0]) if are_numbers else cells
            runs = max(len(it) for _, finals in cells for it in finals.values())
            if any(len(it) != runs for _, finals in cells for it in finals.values()):
                raise ValueError("the cells of a panel must have the same number of runs")
            names = [name for name in self._policies() if any(name in it for _, it in cells)]
            curves = {
                name: np.column_stack([it.get(name, np.full(runs, np.nan)) for _, it in cells])
                for name in names
            }
            places = np.array([value if are_numbers else str(value) for value, _ in cells])
            shown = draw_curves(ax, places, curves, band, log, {}, self._policies(), marks_all=True)
            ax.set_xlabel(x, parse_math=False)
            if are_numbers and "x" in log:  # within a decade, Matplotlib's own labels overlap
                ticks = places[:: -(-len(places) // _MOST_TICKS)]
                ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
                ax.set_xticks([], minor=True)
        return _finished(figure, f"{self.results[0]._measure(metric)} ({shown})")

    def plot_curves(self, *, metric: str = "regret", log: str = "", band: Any = "error") -> Figure:
        """Draw `Results.plot` in a panel for each cell. A policy looks the same in all.

        Args:
            metric, log, band: As for `Results.plot`.
        """
        titles = list(map(_describe, self.settings))
        figure, axes = _figure(titles)
        for ax, title, results in zip(axes, titles, self.results, strict=True):
            label = results._plot(ax, None, metric, log, band, self._policies()).get_ylabel()
            ax.set(title=title, ylabel="")
        return _finished(figure, label)

    def _policies(self) -> list[Any]:
        return list(dict.fromkeys(name for it in self.results for name in it.regret))

    def _with_settings(self, table_of: Callable[[Results], pd.DataFrame]) -> pd.DataFrame:
        import pandas as pd

        tables = list(map(table_of, self.results))
        if clashes := self.settings[0].keys() & set(tables[0].columns):
            raise ValueError(f"a setting must not be named {min(clashes)!r}, as a column is")
        rows = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        settings = pd.DataFrame(self.settings).iloc[rows].reset_index(drop=True)
        return pd.concat([settings, pd.concat(tables, ignore_index=True)], axis=1)

    def __repr__(self) -> str:
        return self.summary().to_string(index=False, float_format="{:.4g}".format, max_rows=60)


def _figure(titles: list[str]) -> tuple[Figure, list[Axes]]:
    import matplotlib.pyplot as plt

    if len(titles) > _MOST_PANELS:
        raise ValueError(f"{len(titles):,} panels are above the limit of {_MOST_PANELS}")
    rows = -(-len(titles) // _PANELS_IN_A_ROW)
    columns = -(-len(titles) // rows)
    figure = plt.figure(figsize=(3.6 * columns + 1.5, 3.0 * rows + 0.8), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(len(titles))]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, fontsize="medium", parse_math=False)
    return figure, axes


def _finished(figure: Figure, label: str) -> Figure:
    """With one label and one legend for all the panels."""
    lines = {str(line.get_label()): line for ax in figure.axes for line in ax.lines}
    for ax in figure.axes:
        ax.get_legend().remove()  # type: ignore[union-attr]
    add_legend(figure, lines, loc="outside right center")
    figure.supylabel(label, fontsize="medium", parse_math=False)
    return figure
