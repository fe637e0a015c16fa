"""Optimizing a plain function in one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from bayesband.optimization.optimizer import Optimizer
from bayesband.validation.arrays import as_count


def maximize(
    function: Callable[..., Any],
    space: Any,
    evaluations: int = 50,
    *,
    constraints: Iterable[Any] | None = None,
    seed: int | None = None,
) -> Optimizer:
    """Call `function(**design)` on up to `evaluations` designs, and return the optimizer.

    A result of `None` or NaN is a failed experiment. If the function raises, the error carries the
    optimizer as `error.optimizer`, so that the outcomes so far are not lost.
    """
    return _run(function, Optimizer(space, constraints=constraints, seed=seed), evaluations)


def minimize(
    function: Callable[..., Any],
    space: Any,
    evaluations: int = 50,
    *,
    constraints: Iterable[Any] | None = None,
    seed: int | None = None,
) -> Optimizer:
    """As `maximize`, for the least value."""
    optimizer = Optimizer(space, maximize=False, constraints=constraints, seed=seed)
    return _run(function, optimizer, evaluations)


def _run(function: Callable[..., Any], optimizer: Optimizer, evaluations: int) -> Optimizer:
    for _ in range(int(min(as_count(evaluations, "evaluations"), optimizer.remaining))):
        try:
            row = optimizer.ask()
            value = function(**row.to_dict("records")[0])
            if value is None or math.isnan(value):
                optimizer.tell_failed(row)
            else:
                optimizer.tell(row, value)
        except BaseException as error:
            error.optimizer = optimizer  # type: ignore[attr-defined]
            raise
    return optimizer
