"""Users' contexts, on their way to a posterior that supports "context"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesband.backend.arrays import check_size
from bayesband.backend.state import Change
from bayesband.validation.alignment import Axis, beside, by_last, is_labelled, shared_axis
from bayesband.validation.arrays import ArrayLike, as_finite, as_numbers, broadcast


def missing_context(state: Any) -> ValueError:
    return ValueError(
        f"{type(state).__name__} depends on a context, so every round needs one; give context="
    )


def asked_contexts(state: Any, context: ArrayLike) -> np.ndarray:
    """[..., c]. Nothing is remembered."""
    return _read(state, context)[0]


def learn_in_contexts(
    state: Any,
    context: ArrayLike,
    action: Any,
    rounds: int,
    learn: Callable[[np.ndarray], None],
) -> None:
    """Call `learn` with the contexts [runs, N, 1, c] of the N `rounds` that the caller gave as
    `action`. The names of their columns are kept if it succeeds."""
    if getattr(context, "ndim", 0) == 2:
        context = beside(context, action, "context")
    table, names = _read(state, context)
    if table.ndim == 1 and rounds == 1 and not state.batch_shape:
        table = table[None, None, None]
    else:
        shape = rounds, *state.batch_shape, table.shape[-1]
        check_size(shape, state.device)
        table = broadcast(table, shape, "context").reshape(rounds, state.runs, 1, shape[-1])
        table = table.swapaxes(0, 1)
    if names is state._context_names:
        return learn(table)
    with Change(state):
        learn(table)
        state._context_names = names


def has_row_for_each(context: ArrayLike, arms: ArrayLike) -> bool:
    """Whether a flat list of `arms` has a context for each, and so is a log of single picks."""
    if isinstance(context, list | tuple):
        is_table = bool(context) and (is_labelled(context) or np.ndim(context[0]) == 1)
        rows = len(context) if is_table else 1
    else:
        rows = context.shape[0] if getattr(context, "ndim", 1) == 2 else 1
    return rows > 1 and np.shape(arms) == (rows,)


def as_single_picks(*told: np.ndarray | None) -> list[Any]:
    """One round [1, 1, N] of each, as N rounds."""
    return [None if table is None else table.swapaxes(1, 2) for table in told]


def _read(state: Any, context: ArrayLike) -> tuple[np.ndarray, Axis | None]:
    names, size = state._context_names, state.context_size
    if is_labelled(context):
        names = shared_axis(names, Axis.of_last(context))
        context = by_last(context, names, "context")
    table = as_finite(as_numbers(context, "context"), "context")
    if table.shape[-1:] != (size,):
        raise ValueError(f"context has shape {table.shape}, but [{size}] or [N, {size}] is needed")
    return table, names
