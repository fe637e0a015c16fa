"""Optimizing a plain function in one call."""

from __future__ import annotations

import math
import warnings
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
    """Search for the greatest value of a black-box function, by Bayesian optimization.

    If the function raises, the error carries the optimizer as `error.optimizer`, so that the
    outcomes so far are not lost.

    Args:
        function: Called with each input as a keyword. A result of `None` or NaN is a failed
            experiment.
        space: A DataFrame with a row for each candidate, or a dict that gives each input
            `(low, high)`, `Integer(low, high)`, `Log(low, high)` or a list of choices.
        evaluations: The most calls of `function`. A finite space may run out sooner.
        constraints: Linear constraints, each like `({"a": 1, "b": 1}, "<=", 100)`.
        seed: Seed of all randomness; by default a fresh one.

    Returns:
        The `Optimizer`, with its `best()` design and its `history`.

    Example:
        >>> optimizer = bb.maximize(lambda x: -((x - 3) ** 2), {"x": bb.Integer(0, 9)}, 8, seed=0)
        >>> optimizer.best()["x"]
        3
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
    """Search for the least value of a black-box function, by Bayesian optimization.

    If the function raises, the error carries the optimizer as `error.optimizer`, so that the
    outcomes so far are not lost.

    Args:
        function: Called with each input as a keyword. A result of `None` or NaN is a failed
            experiment.
        space: A DataFrame with a row for each candidate, or a dict that gives each input
            `(low, high)`, `Integer(low, high)`, `Log(low, high)` or a list of choices.
        evaluations: The most calls of `function`. A finite space may run out sooner.
        constraints: Linear constraints, each like `({"a": 1, "b": 1}, "<=", 100)`.
        seed: Seed of all randomness; by default a fresh one.

    Returns:
        The `Optimizer`, with its `best()` design and its `history`.

    Example:
        >>> optimizer = bb.minimize(lambda x: (x - 3) ** 2, {"x": bb.Integer(0, 9)}, 8, seed=0)
        >>> optimizer.best()["x"]
        3
    """
    optimizer = Optimizer(space, maximize=False, constraints=constraints, seed=seed)
    return _run(function, optimizer, evaluations)


def _run(function: Callable[..., Any], optimizer: Optimizer, evaluations: int) -> Optimizer:
    evaluations, size = as_count(evaluations, "evaluations"), optimizer.remaining
    if size < evaluations and (doubt := optimizer._two_choices()):
        warnings.warn(f"the search ends after {size} evaluations{doubt}", stacklevel=3)
    for _ in range(int(min(evaluations, size))):
        try:
            row = optimizer.ask()
            value = function(**row.to_dict("records")[0])
            if value is None or math.isnan(value):
                optimizer.tell_failed(row)
            else:
                optimizer._record(row, value, warns=False)  # a function makes no slips of the pen
        except BaseException as error:
            error.optimizer = optimizer  # type: ignore[attr-defined]
            raise
    return optimizer
