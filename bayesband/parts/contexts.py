"""Users' contexts, on their way to a posterior that supports "context".

It has a `context_size` c, and a method `_widen(count)` that adds as many columns, which were 0 in
all that it has seen. Those are for the indicators of levels that it is told for the first time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesband.backend.arrays import check_size
from bayesband.backend.state import Change
from bayesband.validation.alignment import Axis, beside, is_labelled, shared_axis
from bayesband.validation.arrays import ArrayLike, as_finite, broadcast, is_sparse
from bayesband.validation.encoding import Encoding, encoded, live_encoding, with_new_levels


def missing_context(state: Any) -> ValueError:
    return ValueError(
        f"{type(state).__name__} depends on a context, so every round needs one; give context="
    )


def asked_contexts(state: Any, context: ArrayLike, keep_sparse: bool = False) -> Any:
    """[..., c]. With `keep_sparse`, many sparse rows stay so. Nothing is remembered."""
    if type(context) is np.ndarray:
        return _as_numbers(context, None, state.context_size)
    if is_labelled(context := _as_table(context)):
        return _as_numbers(context, _columns_for(state, context), state.context_size)
    is_kept = keep_sparse and is_sparse(context) and context.shape[1:] == (state.context_size,)
    if is_kept and context.shape[0] > 1:
        as_finite((context := context.tocsr()).data, "context")
        return context
    return _as_numbers(context, None, state.context_size)


def learn_in_contexts(
    state: Any,
    context: ArrayLike,
    action: Any,
    told: tuple[Any, ...],
    learn: Callable[..., None],
    is_by_slot: bool = True,
) -> None:
    """Call `learn(*told, contexts)`, with the contexts [runs, N, 1, c] of the N rounds.

    `told` starts with the arms, which the caller gave as `action`, and their outcomes. Each entry
    is [runs, N, .] or `None`. `is_by_slot` says that each arm of a list has its own outcome.
    The columns and levels are kept if it succeeds.
    """
    context, (runs, rounds, slots) = _as_table(context), told[0].shape
    if is_by_slot and runs == rounds == 1 < slots and _has_rows(context, slots):
        # A flat list of arms with a context for each is a log of single picks.
        told, rounds = tuple(it if it is None else it.swapaxes(1, 2) for it in told), slots
    elif rounds == 1 and _has_rows(context, 0) and (told[0] < 0).all():
        return None  # an empty log
    columns, size = state._context_names, state.context_size
    if is_labelled(context):
        if getattr(context, "ndim", 0) == 2 and not len(context) == rounds == 1:
            context = beside(context, action, "context")
        columns = _columns_for(state, context)
        if isinstance(columns, Encoding):
            columns, context = with_new_levels(columns, context, "context")
            size = max(size, columns.width)
            context = _with_spare(context, size)
    table = _as_numbers(context, columns, size)
    if table.ndim == 1 and rounds == 1 and not state.batch_shape:
        table = table[None, None, None]
    else:
        check_size(shape := (rounds, *state.batch_shape, size), state.device)
        table = broadcast(table, shape, "context").reshape(rounds, state.runs, 1, size)
        table = table.swapaxes(0, 1)
    if columns is state._context_names or not rounds:
        return learn(*told, table)
    with Change(state):
        if size > state.context_size:
            state._widen(size - state.context_size)
            state.plans.clear()
        learn(*told, table)
        state._context_names = columns


def _has_rows(context: ArrayLike, count: int) -> bool:
    if isinstance(context, list | tuple):
        return len(context) == count > 0 and (is_labelled(context) or np.ndim(context[0]) == 1)
    return getattr(context, "ndim", 1) == 2 and context.shape[0] == count


def _as_table(context: Any) -> Any:
    """A dict of columns becomes a DataFrame, and a named tuple a dict."""
    if hasattr(context, "_asdict"):
        return context._asdict()
    first = next(iter(context.values()), 0) if type(context) is dict else 0
    if isinstance(first, list) or getattr(first, "ndim", 0) > 0:
        import pandas as pd

        return pd.DataFrame(context)
    return context


def _columns_for(state: Any, context: Any) -> Axis | None:
    known, size = state._context_names, state.context_size
    if known is not None:
        is_final = known.has_labels or isinstance(known, Encoding)
        return known if is_final else shared_axis(known, Axis.of_last(context))
    columns = live_encoding(context, "context")
    has_levels = isinstance(columns, Encoding)
    # A size above the number of columns may have counted the indicators.
    if columns and len(columns.names) != size and not (has_levels and len(columns.names) < size):
        raise ValueError(f"context has {len(columns.names)} columns, but context_size is {size}")
    if has_levels and state.counts.any():
        raise ValueError(
            f"context has text or categories, but {type(state).__name__} has so far been told "
            "plain numbers; go on with those, or tell a new one tables from the start"
        )
    return columns


def _as_numbers(context: Any, columns: Axis | None, size: int) -> np.ndarray:
    if columns is not None and is_labelled(context):
        context = encoded(context, columns, "context")
        context = _with_spare(context, size) if isinstance(columns, Encoding) else context
    table = as_finite(context, "context")
    if table.shape[-1:] != (size,):
        raise ValueError(f"context has shape {table.shape}, but [{size}] or [N, {size}] is needed")
    return table


def _with_spare(table: np.ndarray, size: int) -> np.ndarray:
    """With zeros for the columns that were counted for indicators, but have no level yet."""
    spare = size - table.shape[-1]
    return np.concatenate([table, np.zeros((*table.shape[:-1], spare))], -1) if spare else table
