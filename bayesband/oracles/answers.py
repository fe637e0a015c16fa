"""Takes in the actions that users' code gives: a solver, a `choose`, or a learner's `ask`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.oracles.base import Oracle
from bayesband.validation.arrays import padded


def plan_answers(
    oracle: Oracle,
    program: Program,
    num_arms: int,
    ask: Callable[[], Any],
    available: Tensor,
    who: str,
    run_by_run: bool = True,
) -> Tensor:
    """The action [runs, K] from `ask()`, users' code that gives one for each run.

    It must be distinct choices among `num_arms` that are `available`, or the error names `who`.
    `run_by_run` is as for `Program.host`.
    """
    action = oracle.new_action(program, num_arms)
    masks, out, padded_rows = Port(available), Port(action), action.cpu().numpy().copy()

    def take() -> None:
        answers = ask()
        try:
            rows = _as_actions(oracle, answers, num_arms)
        except (ValueError, IndexError) as error:
            raise type(error)(f"from {who}: {error}") from None
        # From a batch, a flat list could as well be one action for all the runs.
        if rows.ndim == 1 and (run_by_run or 1 in action.shape):
            rows = rows[:, None]
        if rows.ndim != 2 or len(rows) != len(action):
            raise ValueError(f"{who} must give one action [K] for each run, not {rows.shape}")
        if not oracle.fractional:
            rows = _checked(rows, action.shape[1], masks.on_host(), who)
        elif available.numel() and rows[~masks.on_host()].any():
            raise ValueError(f"{who} gave an amount of an unavailable arm")
        padded_rows[:, : rows.shape[1]], padded_rows[:, rows.shape[1] :] = rows, -1
        out.write(padded_rows)

    program.host(take, run_by_run=run_by_run)
    return action


def _as_actions(oracle: Oracle, answers: Any, num_arms: int) -> np.ndarray:
    try:
        return oracle.as_action(answers, num_arms)
    except ValueError:  # they are sets, or of different lengths; any other fault comes again
        listed = (sorted(it) if isinstance(it, set | frozenset) else it for it in answers)
        return padded([oracle.as_action(it, num_arms) for it in listed], -1)


def _checked(rows: np.ndarray, room: int, available: np.ndarray, who: str) -> np.ndarray:
    """Actions [runs, K] with their padding at the end, and no wider than `room`."""
    ordered = np.sort(rows)
    if (repeats := (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        raise ValueError(
            f"{who} must give distinct arms [K], but gave {rows[repeats.any(1)][0].tolist()}"
        )
    if rows.size and ordered[:, 0].min() < 0:
        rows = np.take_along_axis(rows, np.argsort(rows < 0, kind="stable"), 1)
    if rows.shape[1] > room and (most := (rows >= 0).sum(1).max()) > room:
        raise ValueError(f"{who} gave {most} arms, but no action has over {room}")
    if (
        available.size
        and (closed := rows[~np.take_along_axis(available, rows, 1) & (rows >= 0)]).size
    ):
        raise ValueError(f"nothing is feasible: {who} chose the unavailable arm {closed[0]}")
    return rows[:, :room]
