"""What `bayesband run pool` compares: strategies that replay a finished table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import bayesband as bb
from bayesband.backend.arrays import CPU, allocate, as_device
from bayesband.backend.clock import work_clock
from bayesband.backend.precision import as_dtype
from bayesband.cli.settings import Settings
from bayesband.experiments.fingerprint import fingerprint
from bayesband.experiments.parallel.dispatch import Dispatch
from bayesband.experiments.parallel.workers import as_executor
from bayesband.experiments.player import Advance, Progress
from bayesband.optimization.replay import averaged, replay, shortfall
from bayesband.readers.experiments import Experiments

_STRATEGIES = {"Random": None, "Greedy": "greedy", "UCB": "ucb", "Default": "ei"}


class _Replays(NamedTuple):
    """Plays shards of one run each, which are too short to need a snapshot."""

    designs: pd.DataFrame
    values: np.ndarray
    rounds: int
    acquisition: str | None
    batch: int
    seed: int

    def segments(
        self, runs: range, start: Progress | None, shortest: float, advance: Advance
    ) -> Iterator[Progress]:
        began = work_clock()
        seed = int(np.random.default_rng([self.seed, runs.start]).integers(2**62))
        tried = replay(self.designs, self.values, self.rounds, self.acquisition, seed, self.batch)
        advance(self.rounds)
        yield Progress(self.rounds, shortfall(self.values, tried)[None], work_clock() - began)


def only_target(targets: list[str]) -> str:
    if len(targets) > 1:
        raise ValueError(f"give one --target, not {' and '.join(targets)}; --ignore other outcomes")
    return targets[0]


def compare(
    table: Experiments, maximize: bool, batch: int, settings: Settings, executor: Any
) -> bb.Results:
    if as_device(settings.device) != CPU:
        raise ValueError("a table is replayed on the CPU; leave out --device")
    if as_dtype(settings.dtype) != torch.float64:
        raise ValueError("a table is replayed in float64; leave out --dtype")
    if table.outcomes.count() < 2:
        raise ValueError("at least 2 rows must have an outcome for a table to be replayed")
    designs, values = averaged(table.inputs, table.outcomes if maximize else -table.outcomes)
    rounds = min(settings.rounds, len(values))
    regret = {name: allocate((settings.runs, rounds), CPU) for name in _STRATEGIES}
    players = {
        name: _Replays(designs, values, rounds, acquisition, batch, settings.seed)
        for name, acquisition in _STRATEGIES.items()
    }
    shards = [range(run, run + 1) for run in range(settings.runs)]
    study = Dispatch(players, [shards] * len(players), regret, rounds)
    if settings.checkpoint is not None:
        counts = {"rounds": rounds, "runs": settings.runs, "seed": settings.seed, "batch": batch}
        study.keep_in(settings.checkpoint, {**counts, "the table": fingerprint((designs, values))})
    study.play(as_executor(executor), progress=True)
    comparator = f"the best of {len(values):,} designs (1 is an average design)"
    recorded = torch.arange(1, rounds + 1)
    return bb.Results(recorded, regret, comparator, study.seconds, cumulative=False)
