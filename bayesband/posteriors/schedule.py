"""Stops a program for a refit when a run's data have grown enough."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.validation.arrays import as_scalar

Arrivals = dict[int, tuple[np.ndarray, np.ndarray]]
"""For some of the runs, the arms and values [M] that are about to be recorded."""


@routine
def _mark_due(run: int, arms: Array, clock: Array, marks: Array) -> None:
    arriving = 0.0
    for slot in range(arms.shape[1]):
        arriving += arms[run, slot] >= 0
    marks[run] = arriving > 0.0 and clock[run, 0] + arriving >= clock[run, 1]


@routine
def _count(run: int, arms: Array, clock: Array) -> None:
    for slot in range(arms.shape[1]):
        clock[run, 0] += arms[run, slot] >= 0


def as_growth(refit_growth: float | None) -> float | None:
    return None if refit_growth is None else as_scalar(refit_growth, "refit_growth", low=1)


def next_due(observations: float, refit_growth: float | None) -> float:
    return math.inf if refit_growth is None else observations * refit_growth


def fit_generator(seed: int, observations: float) -> torch.Generator:
    """The randomness of one fit. It is the same in every run, so a run can be repeated alone."""
    state = np.random.SeedSequence([seed, int(observations)]).generate_state(1)
    return torch.Generator().manual_seed(int(state[0]))


def plan_due(program: Program, arms: Tensor, clock: Tensor) -> Tensor:
    """Marks [runs] for those that `arms` make due.

    `clock` [runs, 2] has the number of observations so far, and the number at which a fit is due.
    """
    marks = program.buffer(dtype=torch.bool)
    program.launch(_mark_due, arms, clock, marks)
    return marks


def plan_count(program: Program, arms: Tensor, clock: Tensor) -> None:
    program.launch(_count, arms, clock)


def plan_on_marked(
    program: Program, marks: Tensor, arms: Tensor, values: Tensor, act: Callable[[Arrivals], None]
) -> None:
    """Call `act` if any run is marked. Plan it before any change, so that it is free to raise."""
    ports, unmarked = (Port(marks), Port(arms), Port(values)), bytes(program.runs)

    def step() -> None:
        if ports[0].on_host().tobytes() != unmarked:
            marked, seen, told = (port.on_host() for port in ports)
            runs, is_real = np.flatnonzero(marked).tolist(), seen >= 0
            act({run: (seen[run, is_real[run]], told[run, is_real[run]]) for run in runs})

    program.host(step)
