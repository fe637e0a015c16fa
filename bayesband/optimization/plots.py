"""Pictures of an optimization. `k` is the number of the outcome that is shown."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bayesband.optimization.columns import Column
from bayesband.optimization.model import Model
from bayesband.plotting import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STEPS = 80
_LONGEST_LABEL = 20


def progress(
    outcomes: np.ndarray, counted: np.ndarray, failed: list[bool], sign: float, ax: Axes | None
) -> Axes:
    ax, numbers = axes_or_new(ax), np.arange(1, len(outcomes) + 1)
    ax.plot(numbers, outcomes, "o", alpha=0.6, label="Outcome")
    best = sign * np.fmax.accumulate(np.where(counted, sign * outcomes, np.nan))
    ax.step(numbers, best, where="post", label="Best so far")
    if any(failed):
        bottom = ax.get_xaxis_transform()
        ax.plot(numbers[failed], [0.02] * sum(failed), "x", transform=bottom, label="Failed")
    ax.set(xlabel="Experiment", ylabel="Outcome")
    ax.legend(frameon=False)
    return ax


def predictions(model: Model, k: int, ax: Axes | None) -> Axes:
    ax, (mean, std) = axes_or_new(ax), model.surrogates[k].leave_one_out()
    sign, outcomes = model.objectives.signs[k], model.outcomes[:, k]
    ax.errorbar(
        sign * outcomes[~np.isnan(outcomes)],
        sign * mean,
        2 * std,
        fmt="o",
        alpha=0.6,
        elinewidth=0.7,
    )
    ax.axline((sign * np.median(mean),) * 2, slope=1, color="gray", linewidth=0.8)
    ax.set(xlabel="Measured", ylabel="Predicted from the other designs (± 2 std)")
    return ax


def pareto(model: Model, x: int, y: int, ax: Axes | None) -> Axes:
    ax, objectives = axes_or_new(ax), model.objectives
    shown, is_met = (model.averages * objectives.signs)[:, [x, y]], model.eligible
    ax.plot(*shown[is_met].T, "o", color="gray", alpha=0.5, label="Tested")
    if not is_met.all():
        ax.plot(*shown[~is_met].T, "x", color="gray", alpha=0.5, label="Not eligible")
    ax.plot(*shown[model.front()].T, "o", label="Pareto front")
    for axis, k in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_label_text(str(objectives.names[k]), parse_math=False)
    ax.legend(frameon=False)
    return ax


def posterior(model: Model, k: int, varied: list[int], ax: Axes | None) -> Axes:
    columns, row = model.columns, model.best(k)
    best = model.designs[model.fitted[:, k].argmax() if row is None else row]
    ax, levels = axes_or_new(ax), [_levels(columns[i]) for i in varied]
    grids = np.meshgrid(*levels)
    designs = np.tile(best, (grids[0].size, 1))
    designs[:, varied] = np.stack([grid.ravel() for grid in grids], axis=1)
    mean, std = (moment[:, k] for moment in model.predict(designs))
    sign, tested = model.objectives.signs[k], model.designs[:, varied].T
    if len(varied) == 2:
        mesh = ax.pcolormesh(*levels, mean.reshape(grids[0].shape), shading="nearest")
        ax.figure.colorbar(mesh, ax=ax, label="Predicted outcome")
        ax.plot(*tested, "o", color="white", markeredgecolor="black", markersize=4)
        _label(ax.yaxis, ax.set_yscale, columns[varied[1]])
    else:
        if columns[varied[0]].numeric:
            ax.plot(levels[0], mean, label="Predicted (± 2 std)")
            ax.fill_between(levels[0], mean - 2 * std, mean + 2 * std, alpha=0.2, linewidth=0)
        else:
            ax.errorbar(levels[0], mean, 2 * std, fmt="s", label="Predicted (± 2 std)")
        label = "Measured" + " (all designs)" * (len(columns) > 1)
        ax.plot(tested[0], sign * model.outcomes[:, k], ".", color="gray", label=label)
        ax.set_ylabel("Outcome")
        ax.legend(frameon=False)
    _label(ax.xaxis, ax.set_xscale, columns[varied[0]])
    if len(columns) > len(varied):
        ax.set_title("Other inputs as in the best design", fontsize="medium")
    return ax


def _levels(column: Column) -> np.ndarray:
    return np.unique(column.from_unit(np.linspace(0, 1, max(_STEPS, 2 * len(column.choices)))))


def _label(axis: Any, set_scale: Any, column: Column) -> None:
    axis.set_label_text(str(column.name), parse_math=False)
    if column.log:
        set_scale("log")
    if not column.numeric:
        names = [_shortened(str(choice)) for choice in column.levels]
        slant = {"rotation": 30, "ha": "right"} if axis.axis_name == "x" else {}
        axis.set_ticks(range(len(names)), names, parse_math=False, **slant)


def _shortened(text: str) -> str:
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[-half:]}"
