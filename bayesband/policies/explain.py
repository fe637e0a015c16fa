"""Why a policy chooses as it does: its posterior, and each arm's probability of being chosen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.oracles.base import Oracle
from bayesband.plotting import axes_or_new
from bayesband.posteriors.base import Posterior
from bayesband.validation.arrays import ArrayLike, as_count, as_scalar

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Decision(NamedTuple):
    """An action with what off-policy estimators need of it. The tensors are [K], in its order."""

    action: Any
    probabilities: Tensor
    """The probability that each of its arms is chosen."""
    position_probabilities: Tensor
    """The probability that each is chosen at the position that it has here."""


def inclusion(actions: Tensor, width: int) -> Tensor:
    """The fraction [width] of `actions` [n, K] that hold each choice, or their mean amounts."""
    if actions.is_floating_point():
        return actions.mean(0)
    return torch.bincount(actions[actions >= 0], minlength=width).double() / len(actions)


def propensities(action: Tensor, others: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The action counts as one of the draws, so no estimate is 0, and its inverse, by which an
    estimator weighs, is nearly unbiased."""
    draws, length = torch.cat([action[None], others]), int((action >= 0).sum())
    return inclusion(draws, width)[action[:length]], (draws == action).double().mean(0)[:length]


def posterior_table(
    posterior: Posterior, oracle: Oracle, chosen: Tensor, labels: Any, level: float
) -> pd.DataFrame:
    import pandas as pd

    tail = (1 - as_scalar(level, "level", 1e-9, 1 - 1e-9)) / 2
    graph = getattr(oracle, "graph", None)
    if graph is not None and oracle.chooses_nodes:
        chosen = chosen.cpu()[graph.tails]
    columns = {
        "mean": posterior.mean,
        "low": posterior.quantile(tail),
        "high": posterior.quantile(1 - tail),
        "count": posterior.counts,
        "amount" if oracle.fractional else "chance": chosen,
    }
    index = (
        pd.RangeIndex(posterior.num_arms)
        if labels is None
        else pd.Index(labels, tupleize_cols=False)
    )
    table = pd.DataFrame({name: it.cpu().numpy() for name, it in columns.items()}, index)
    if graph is not None:
        nodes = np.fromiter(graph.nodes, object, graph.num_nodes)
        table = table.assign(source=nodes[graph.tails], target=nodes[graph.heads])
    return table.rename_axis("arm")


def plot_posterior(
    table: pd.DataFrame, worth: ArrayLike, level: float, top: int, ax: Axes | None
) -> Axes:
    """The `top` arms of a `posterior_table` that are chosen most, by their mean times `worth`."""
    ax, used = axes_or_new(ax), table.columns[4]
    valued = table.assign(worth=worth * table["mean"])
    shown = valued.nlargest(as_count(top, "top"), [used, "worth"]).sort_values("worth")
    places, names = np.arange(len(shown)), shown.index.map(str)
    if "source" in shown and table.index.dtype.kind == "i":
        names = shown["source"].map(str) + " → " + shown["target"].map(str)
    ax.hlines(places, shown["low"], shown["high"], color="0.6", zorder=1)
    most = table[used].max() if used == "amount" else 1.0
    points = ax.scatter(shown["mean"], places, c=shown[used], vmin=0, vmax=most, zorder=2)
    ax.figure.colorbar(
        points, ax=ax, label="Mean amount" if used == "amount" else "Probability of being chosen"
    )
    ax.set_yticks(places, names, parse_math=False, fontsize="small")
    ax.set_xlabel(f"Posterior mean, with its {100 * level:g}% interval")
    ax.grid(axis="x", alpha=0.3)
    return ax
