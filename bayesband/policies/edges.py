"""What a policy that chooses nodes is told: edges, by number or as pairs of nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.graph import Graph
from bayesband.oracles.influence.nodes import NodeOracle
from bayesband.validation.arrays import as_indices, as_numbers
from bayesband.validation.labels import Labels, as_list

_ADVICE = (
    "tell takes the edges that start at a reached node, as (source, target) pairs, and whether "
    "each fired"
)


def numbered_edges(
    graph: Graph, labels: Labels | None, action: Any, outcome: Any, batch_axes: int
) -> Any:
    """The arms for pairs of nodes, or `None` if `action` holds no pairs.

    An action of pairs is nested one level deeper than its outcome, which has one value for each.
    """
    depth = _depth(outcome)
    first = _first(action, depth)
    if isinstance(first, str) and labels is None:
        raise ValueError(f"{first!r} is no edge: {_ADVICE}")
    if not _is_nested(first) or (labels is not None and first in labels):
        return None
    if depth == 0:
        return _arms_of(graph, action if len(action) == 1 else [action], 1)
    # One outcome may serve a whole batch of actions, so these could be numbers of edges.
    if depth <= batch_axes and isinstance(_first(first, 1), Real):
        return None
    return _arms_of(graph, action, depth)


def refuse_nodes(oracle: NodeOracle, action: Any, outcome: Any, seeds: Any) -> None:
    """Raise if whole numbers, told for one round, look like nodes and not like edges.

    They do if a cascade cannot have shown just those edges, and they are all said to have fired,
    or are all the nodes, or hold the `seeds` that were last asked for.
    """
    graph = oracle.graph
    if getattr(action, "holds_edges", False):
        return
    try:
        arms, fired = as_indices(action, "action"), as_numbers(outcome, "outcome")
    except ValueError:  # a ragged log
        arms = fired = np.zeros((len(action), 0))
    if arms.ndim == 2 and len(arms) == len(outcome):
        rounds = zip(
            *(x if isinstance(x, list) else as_list(x) for x in (action, outcome)), strict=True
        )
        for edges, values in rounds:
            refuse_nodes(oracle, edges, values, None)
    if arms.ndim > 1:
        return
    arms, fired = arms.ravel(), fired.ravel()
    if arms.shape != fired.shape:
        raise ValueError(f"there are {arms.size} arms, but {fired.size} outcomes: {_ADVICE}")
    arms, fired = arms[arms >= 0], fired[arms >= 0] != 0
    if not len(arms) or not all(arm in graph.labels for arm in arms.tolist()):
        return
    has_seeds = seeds is not None and np.ndim(seeds) == 1 and np.isin(as_list(seeds), arms).all()
    looks_so = has_seeds or len(arms) == graph.num_nodes or (len(arms) > 1 and fired.all())
    if arms.max() >= graph.num_edges or (looks_so and not oracle.could_show(arms, fired)):
        raise ValueError(
            f"these numbers look like nodes, and no round can have shown just such edges: {_ADVICE}"
        )


def _arms_of(graph: Graph, pairs: Any, depth: int) -> Any:
    if depth > 1:
        return [_arms_of(graph, row, depth - 1) for row in pairs]
    arms = graph.edge_ids(pairs).numpy()
    if (twins := arms[graph.is_parallel[arms]]).size:
        tail, head = graph.endpoints(twins[0])[0]
        raise ValueError(f"several edges lead from {tail!r} to {head!r}; tell them by number")
    return arms


def _is_nested(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Sized) and not is_scalar


def _depth(outcome: Any) -> int:
    if isinstance(outcome, Mapping):
        return 1
    if hasattr(outcome, "ndim") or not _is_nested(outcome):
        return getattr(outcome, "ndim", 0)
    return 1 + _depth(next(iter(outcome), 0))


def _first(nested: Any, depth: int) -> Any:
    """The first entry that many levels down, or `None` if there is none."""
    if depth == 0 or not _is_nested(nested):
        return nested.item() if isinstance(nested, Tensor) and not nested.ndim else nested
    rows = nested.to_numpy() if hasattr(nested, "iloc") else nested
    entries = (
        _first(row, depth - 1)
        for row in (rows.numpy(force=True) if isinstance(rows, Tensor) else rows)
    )
    return next((entry for entry in entries if entry is not None), None)
