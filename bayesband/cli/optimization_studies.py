"""What `bayesband run pool` and `bayesband run sensors` compare."""

from __future__ import annotations

from pathlib import Path
from time import perf_counter

import numpy as np
import torch

import bayesband as bb
from bayesband.backend.arrays import CPU, allocate, as_device, as_tensor
from bayesband.cli.settings import Settings
from bayesband.cli.studies import Study
from bayesband.experiments.simulate import progress_bar
from bayesband.learner import Learner
from bayesband.optimization.replay import averaged, replay, shortfall
from bayesband.readers.experiments import Experiments
from bayesband.readers.readings import read_readings

_STRATEGIES = {"Random": None, "Greedy": "greedy", "UCB": "ucb", "Default": "ei"}
_PAPERS_SCALE = 0.2


def pool(table: Experiments, maximize: bool, batch: int, settings: Settings) -> bb.Results:
    if as_device(settings.device) != CPU:
        raise ValueError("a table is replayed on the CPU; leave out --device")
    if table.outcomes.count() < 2:
        raise ValueError("at least 2 rows must have an outcome for a table to be replayed")
    designs, values = averaged(table.inputs, table.outcomes if maximize else -table.outcomes)
    rounds, regret, seconds = min(settings.rounds, len(values)), {}, {}
    for name, acquisition in _STRATEGIES.items():
        regret[name], start = allocate((settings.runs, rounds), CPU), perf_counter()
        with progress_bar(name, settings.runs * rounds, wanted=True) as advance:
            for run in range(settings.runs):
                seed = int(np.random.default_rng([settings.seed, run]).integers(2**62))
                tried = replay(designs, values, rounds, acquisition, seed, batch)
                regret[name][run] = as_tensor(shortfall(values, tried))
                advance(rounds)
        seconds[name] = perf_counter() - start
    comparator = f"the best of {len(values):,} designs (1 is an average design)"
    return bb.Results(torch.arange(1, rounds + 1), regret, comparator, seconds, cumulative=False)


def sensors(
    file: Path, test: Path | None, in_rows: bool | None, maximize: bool, settings: Settings
) -> Study:
    earlier, in_rows = read_readings(file, in_rows)
    if test is None:
        split = 2 * len(earlier) // 3
        earlier, later = earlier.iloc[:split], earlier.iloc[split:]
    else:
        later = read_readings(test, in_rows)[0]
        if set(later.columns) != set(earlier.columns):
            raise ValueError(f"{test} and {file} do not have the same sensors")
        later = later[earlier.columns] if earlier.columns.is_unique else later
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
    return Study(title, problem, policies)
