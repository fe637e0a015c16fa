"""Optimizing a plain function in one call."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd

from bayesband.optimization.optimizer import Optimizer
from bayesband.optimization.space import PENDING
from bayesband.validation.arrays import as_count


def maximize(
    function: Callable[..., Any],
    space: Any,
    evaluations: int = 50,
    *,
    batch: int = 1,
    executor: Any = None,
    **options: Any,
) -> Optimizer:
    """Search for the greatest value of a black-box function, by Bayesian optimization.

    If the function raises, the error carries the optimizer as `error.optimizer`, so that the
    outcomes so far are not lost.

    Args:
        function: Called with each input as a keyword. A result of `None` or NaN is a failed
            experiment. With `objectives` or `limits` it gives a dict of outcomes.
        space: As for `Optimizer`; or an `Optimizer` to go on with, from its pending designs.
        evaluations: The most calls of `function`. A finite space may run out sooner.
        batch: How many designs are chosen at a time, and evaluated side by side on an executor.
        executor: A `concurrent.futures.Executor` or a Dask client. It does not affect the result.
        **options: For `Optimizer`, such as `constraints` and `seed`.

    Returns:
        The `Optimizer`, with its `best()` design and its `history`.

    Examples:
        >>> optimizer = bb.maximize(lambda x: -((x - 3) ** 2), {"x": bb.Integer(0, 9)}, 8, seed=0)
        >>> optimizer.best()["x"]
        3
    """
    return _run(function, _as_optimizer(space, True, options), evaluations, batch, executor)


def minimize(
    function: Callable[..., Any],
    space: Any,
    evaluations: int = 50,
    *,
    batch: int = 1,
    executor: Any = None,
    **options: Any,
) -> Optimizer:
    """Search for the least value of a black-box function, by Bayesian optimization.

    If the function raises, the error carries the optimizer as `error.optimizer`, so that the
    outcomes so far are not lost.

    Args:
        function: Called with each input as a keyword. A result of `None` or NaN is a failed
            experiment. With `objectives` or `limits` it gives a dict of outcomes.
        space: As for `Optimizer`; or an `Optimizer` to go on with, from its pending designs.
        evaluations: The most calls of `function`. A finite space may run out sooner.
        batch: How many designs are chosen at a time, and evaluated side by side on an executor.
        executor: A `concurrent.futures.Executor` or a Dask client. It does not affect the result.
        **options: For `Optimizer`, such as `constraints` and `seed`.

    Returns:
        The `Optimizer`, with its `best()` design and its `history`.

    Examples:
        >>> optimizer = bb.minimize(lambda x: (x - 3) ** 2, {"x": bb.Integer(0, 9)}, 8, seed=0)
        >>> optimizer.best()["x"]
        3
    """
    return _run(function, _as_optimizer(space, False, options), evaluations, batch, executor)


def _as_optimizer(space: Any, maximize: bool, options: dict[str, Any]) -> Optimizer:
    if not isinstance(space, Optimizer):
        space = Optimizer(space, maximize=maximize or bool(options.get("objectives")), **options)
    elif options:
        raise ValueError(f"an optimizer goes on with its own settings; leave out {min(options)}")
    if space._goals.count == 1 and (space._goals.signs[0] > 0) != maximize:
        raise ValueError(f"the optimizer seeks the {'least' if maximize else 'greatest'} outcome")
    return space


def _run(
    function: Callable[..., Any], optimizer: Optimizer, evaluations: int, batch: int, executor: Any
) -> Optimizer:
    left, batch = as_count(evaluations, "evaluations"), as_count(batch, "batch")
    if executor is not None and not hasattr(executor, "submit"):
        raise ValueError(f"executor must be an Executor or a Dask Client, not {executor!r}")
    rows = optimizer._space.frame([it for it in optimizer._trials if it.status == PENDING][:left])
    if (size := len(rows) + optimizer.remaining) < left and (doubt := optimizer._two_choices()):
        warnings.warn(f"the search ends after {size} evaluations{doubt}", stacklevel=3)
    left = int(min(left, size))
    try:
        while left:
            rows = rows if len(rows) else optimizer.ask(min(batch, left))
            _evaluate(function, optimizer, rows, executor)
            rows, left = rows.iloc[:0], left - len(rows)
    except BaseException as error:
        error.optimizer = optimizer  # type: ignore[attr-defined]
        raise
    return optimizer


def _evaluate(
    function: Callable[..., Any], optimizer: Optimizer, rows: pd.DataFrame, executor: Any
) -> None:
    """On an executor, one call's error waits until the others' outcomes are told."""
    calls: list[Any] = [partial(function, **design) for design in rows.to_dict("records")]
    futures, errors = [executor.submit(call) for call in calls] if executor else [], []
    try:
        for place, call in enumerate([future.result for future in futures] or calls):
            try:
                value, row = call(), rows if len(rows) == 1 else rows.iloc[[place]]
            except Exception as error:
                if not futures:
                    raise
                errors.append(error)
                continue
            outcomes = value.values() if isinstance(value, Mapping) else [value]
            if all(outcome is None or math.isnan(outcome) for outcome in outcomes):
                optimizer.tell_failed(row)
            else:
                optimizer.tell(row, value, std=0)  # a function makes no slips of the pen
    finally:
        for future in futures:
            future.cancel()
    if errors:
        raise errors[0]
