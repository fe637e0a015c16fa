"""What `bayesband run pool` compares: strategies that replay a finished table."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from bayesband.backend.arrays import CPU, as_device
from bayesband.backend.precision import as_dtype
from bayesband.cli.settings import Settings
from bayesband.experiments.results import Results
from bayesband.optimization.compare import compare_optimizers
from bayesband.optimization.optimizer import Optimizer
from bayesband.readers.cells import unused_name
from bayesband.readers.experiments import Experiments

_STRATEGIES = {
    "Random": None,
    "Greedy": partial(Optimizer, acquisition="greedy"),
    "UCB": partial(Optimizer, acquisition="ucb"),
    "Default": Optimizer,
}


def only_target(targets: list[str]) -> str:
    if len(targets) > 1:
        raise ValueError(f"give one --target, not {' and '.join(targets)}; --ignore other outcomes")
    return targets[0]


def compare(
    table: Experiments, maximize: bool, batch: int, settings: Settings, executor: Any
) -> Results:
    if as_device(settings.device) != CPU:
        raise ValueError("a table is replayed on the CPU; leave out --device")
    if as_dtype(settings.dtype) != torch.float64:
        raise ValueError("a table is replayed in float64; leave out --dtype")
    if table.outcomes.count() < 2:
        raise ValueError("at least 2 rows must have an outcome for a table to be replayed")
    target = unused_name("value", table.inputs.columns)
    return compare_optimizers(
        table.inputs.assign(**{target: table.outcomes}),
        _STRATEGIES,
        objectives={target: "max" if maximize else "min"},
        experiments=settings.rounds,
        runs=settings.runs,
        batch=batch,
        seed=settings.seed,
        executor=executor,
        checkpoint=settings.checkpoint,
    )
