"""Draws the curves of a study so that they can be told apart in print."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesband.validation.arrays import as_finite

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With 5 dashes, 12 markers and 10 colours, the first twelve differ in marker and neighbours in all.
_DASHES = "-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))
_MARKERS = "os^vDPX*<>1x"
_MARKERS_PER_CURVE = 8


def standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean over runs; NaN for a single run."""
    if len(values) == 1:
        return np.full(values.shape[1:], np.nan)
    return values.std(0, ddof=1) / math.sqrt(len(values))


def t_interval(values: np.ndarray, level: float) -> tuple[float, float, float]:
    """The mean of `values` [runs], and the ends of its Student-t interval; NaN for a single run."""
    from scipy.special import stdtrit

    mean = float(values.mean())
    reach = float(standard_error(values) * stdtrit(len(values) - 1, 0.5 + level / 2))
    return mean, mean - reach, mean + reach


def draw_curves(
    ax: Axes,
    x: np.ndarray,
    curves: Mapping[Any, np.ndarray],
    band: Any,
    log: str,
    overlays: Mapping[Any, np.ndarray] = {},
    order: list[Any] | None = None,
    marks_all: bool = False,
) -> str:
    """Draw `curves` [runs, X], each in the style of its place in `order`, and `overlays` [X] in
    black. Returns what the lines and bands show, in words."""
    if log not in ("", "x", "y", "xy"):
        raise ValueError(f'log must be "x", "y" or "xy", not {log!r}')
    levels, lines = _as_levels(band), []
    ax.set(**{f"{axis}scale": "log" for axis in log})
    for name, values in curves.items():
        place = (order or list(curves)).index(name)
        if levels is None:
            middle, reach = values.mean(0), 2 * standard_error(values)
            low, high = middle - reach, middle + reach
        else:
            low, middle, high = np.quantile(values, [levels[0], 0.5, levels[1]], axis=0)
        # Spaced along the curve as it is drawn, and staggered so that equal curves all show.
        spacing = (place % 4 + 1) / 4 / _MARKERS_PER_CURVE, 1 / _MARKERS_PER_CURVE
        lines += ax.plot(
            x,
            np.where(middle > 0, middle, np.nan) if "y" in log else middle,
            color=f"C{place}",
            linestyle=_DASHES[place % len(_DASHES)],
            marker=_MARKERS[place % len(_MARKERS)],
            markersize=5,
            markevery=None if marks_all else spacing,
        )
        if band is not None:
            ax.fill_between(x, low, high, color=f"C{place}", alpha=0.15, linewidth=0)
    for place, values in enumerate(overlays.values()):
        style = _DASHES[1 + place % (len(_DASHES) - 1)]
        lines += ax.plot(x[-len(values) :], values, color="k", linestyle=style, linewidth=1)
    add_legend(
        ax,
        dict(zip(map(str, (*curves, *overlays)), lines, strict=True)),
        ncols=1 + (len(lines) > 8),
    )
    ax.grid(alpha=0.3)
    if levels is not None:
        return f"median, {100 * levels[0]:g}% to {100 * levels[1]:g}%"
    return "mean" if band is None else "mean ± 2 standard errors"


def add_legend(where: Any, lines: Mapping[str, Any], **settings: Any) -> None:
    """To axes or a figure."""
    # Named afterwards, since Matplotlib 3.8 and 3.9 drop a name that starts with "_".
    blank = [""] * len(lines)
    legend = where.legend(list(lines.values()), blank, frameon=False, handlelength=3.5, **settings)
    for (name, line), text in zip(lines.items(), legend.get_texts(), strict=True):
        line.set_label(name)
        text.set(text=name, parse_math=False)


def _as_levels(band: Any) -> np.ndarray | None:
    if band is None or (isinstance(band, str) and band == "error"):
        return None
    levels = np.zeros(0) if isinstance(band, str) else as_finite(band, "band", 0, 1)
    if levels.shape != (2,) or not levels[0] <= 0.5 <= levels[1]:
        raise ValueError(f'band must be "error", None or quantiles like (0.1, 0.9), not {band!r}')
    return levels
