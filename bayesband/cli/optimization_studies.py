"""What `bayesband run pool` and `bayesband run sensors` compare."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import bayesband as bb
from bayesband.backend.arrays import CPU, allocate, as_device
from bayesband.backend.clock import work_clock
from bayesband.backend.precision import as_dtype
from bayesband.cli.settings import Settings
from bayesband.cli.studies import Study
from bayesband.experiments.fingerprint import fingerprint
from bayesband.experiments.parallel.dispatch import Dispatch
from bayesband.experiments.parallel.workers import as_executor
from bayesband.experiments.player import Advance, Progress
from bayesband.optimization.replay import averaged, replay, shortfall
from bayesband.policies.learner import Learner
from bayesband.readers.experiments import Experiments
from bayesband.readers.readings import read_readings

_STRATEGIES = {"Random": None, "Greedy": "greedy", "UCB": "ucb", "Default": "ei"}
_PAPERS_SCALE = 0.2


class _Replays(NamedTuple):
    """Plays shares of one run each, which are too short to need a snapshot."""

    designs: pd.DataFrame
    values: np.ndarray
    rounds: int
    acquisition: str | None
    batch: int
    seed: int

    def legs(
        self, runs: range, start: Progress | None, shortest: float, advance: Advance
    ) -> Iterator[Progress]:
        began = work_clock()
        seed = int(np.random.default_rng([self.seed, runs.start]).integers(2**62))
        tried = replay(self.designs, self.values, self.rounds, self.acquisition, seed, self.batch)
        advance(self.rounds)
        yield Progress(self.rounds, shortfall(self.values, tried)[None], work_clock() - began)


def describe_pool(table: Experiments) -> str:
    unused = table.outcomes.isna().sum()
    return table.summary + (f" Rows left out for want of an outcome: {unused:,}." if unused else "")


def pool(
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
    shares = [range(run, run + 1) for run in range(settings.runs)]
    study = Dispatch(players, [shares] * len(players), regret, rounds)
    if settings.checkpoint is not None:
        counts = {"rounds": rounds, "runs": settings.runs, "seed": settings.seed, "batch": batch}
        study.keep_in(settings.checkpoint, {**counts, "the table": fingerprint((designs, values))})
    study.play(as_executor(executor), progress=True)
    comparator = f"the best of {len(values):,} designs (1 is an average design)"
    recorded = torch.arange(1, rounds + 1)
    return bb.Results(recorded, regret, comparator, study.seconds, cumulative=False)


def sensors(
    file: Path,
    test: Path | None,
    in_rows: bool | None,
    ignore: Collection[str],
    sheet: str | None,
    maximize: bool,
    settings: Settings,
) -> Study:
    earlier = read_readings(file, in_rows, ignore=ignore, sheet=sheet)
    in_rows, summary = earlier.attrs["sensors_in_rows"], earlier.attrs["summary"]
    if empty := earlier.isna().all(axis=1).sum():
        earlier = earlier.dropna(how="all")
        summary += f" Times left out, with no reading: {empty:,}."
    if test is None:
        split = 2 * len(earlier) // 3
        earlier, later = earlier.iloc[:split], earlier.iloc[split:]
    else:
        later = read_readings(test, in_rows, ignore=ignore, sheet=sheet)
        summary += f" For the runs: {later.attrs['summary']}"
        if sorted(later.columns) != sorted(earlier.columns):
            raise ValueError(f"{test} and {file} do not have the same sensors")
        later = later[earlier.columns] if earlier.columns.is_unique else later
    if (known := earlier.count().to_numpy() > 1).any() and not known.all():
        unknown = ", ".join(map(str, earlier.columns[~known]))
        summary += f" Left out, with fewer than 2 readings for the prior: {unknown}."
        earlier, later = earlier.loc[:, known], later.loc[:, known]
    problem = bb.problems.Sensors(
        earlier, later, runs=settings.runs, maximize=maximize, seed=settings.seed
    )
    rules = {
        "GP-UCB": bb.UCB(bb.schedules.FinitePool(scale=_PAPERS_SCALE)),
        "GP Thompson": bb.Thompson(),
        "Probability of improvement": bb.ProbabilityOfImprovement(margin=problem.noise_std / 4),
        "Mean only": bb.Greedy(),
    }
    policies: dict[str, Learner] = {
        name: bb.Policy(problem.prior, rule, problem.oracle) for name, rule in rules.items()
    }
    title = (
        f"Finding the {'highest' if maximize else 'lowest'} of {problem.num_arms:,} sensors "
        f"({'rows' if in_rows else 'columns'}; prior from {len(earlier):,} times, "
        f"runs from {len(later):,})"
    )
    return Study(title, problem, policies, summary)
