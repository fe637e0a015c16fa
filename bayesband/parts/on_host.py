"""Hands rounds to users' plain Python, and takes its answers back, for all runs at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.backend.program import Port
from bayesband.parts.observations import Played
from bayesband.validation.alignment import is_labelled
from bayesband.validation.arrays import Range, as_numbers


def without_padding(arms: np.ndarray, *tables: np.ndarray) -> list[Sequence[np.ndarray]]:
    """For users' code: copies of the rows of `tables` [n, K], less where `arms` [n, K] is -1."""
    if (is_arm := arms >= 0).all():
        return [list(table.copy()) for table in tables]
    return [[row[kept] for row, kept in zip(table, is_arm, strict=True)] for table in tables]


def plan_rounds_on_host(
    played: Played, values: Tensor, width: int | None
) -> Callable[[], list[Any]]:
    """What gives the actions and the `values` [runs, N, .] of all rounds, as two lists of arrays.

    Values of the `width` 1 come as numbers, and with no `width` they go with the action's arms.
    """
    is_fractional = played.amounts is not None
    action, told = (
        Port(it.flatten(0, 1))
        for it in (played.amounts if played.amounts is not None else played.arms, values)
    )

    def read() -> list[Any]:
        actions, numbers = action.on_host(), told.on_host()
        if not (is_fractional or width):
            return without_padding(actions, actions, numbers)
        rows = list(actions.copy()) if is_fractional else without_padding(actions, actions)[0]
        return [rows, numbers[:, 0].tolist() if width == 1 else list(numbers.copy())]

    return read


def with_padding(answers: Sequence[Any], arms: np.ndarray, who: str) -> np.ndarray:
    """A table like `arms` [n, K] from n answers, each with a number for each arm that is not -1."""
    if is_labelled(answers):
        raise ValueError(
            f"{who} must give plain numbers in the order of the arms, as from .to_numpy()"
        )
    with suppress(ValueError):
        if (given := as_numbers(list(answers), who)).ndim < 3 and arms.min() >= 0:
            return given.reshape(arms.shape)
    table = np.zeros(arms.shape)
    for row, kept, answer in zip(table, arms >= 0, answers, strict=True):
        numbers, count = as_numbers(answer, f"what {who} gives"), np.count_nonzero(kept)
        if numbers.ndim > 1 or numbers.size != count:
            raise ValueError(
                f"{who} gave the shape {numbers.shape}, but {count} numbers are needed"
            )
        row[kept] = numbers
    return table


def as_outcomes(
    answers: Sequence[Any], arms: np.ndarray, width: int | None, accepted: Range, who: str
) -> np.ndarray:
    """Each run's outcome, checked: `width` numbers, or one for each of its `arms` [runs, K]."""
    slots = np.zeros((len(arms), width), int) if width else arms
    table = with_padding(answers, slots, who)
    accepted.check(table[slots >= 0], f"what {who} gives")
    return table
