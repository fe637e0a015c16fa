"""Plays policies against a problem, all runs at once."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, as_count, as_device
from bayesband.backend.program import Port, Program
from bayesband.backend.streams import WORLD, Stream
from bayesband.experiments.results import Results
from bayesband.learner import Learner
from bayesband.problems.base import Problem, as_problem

_MOST_ROUNDS = 10**12
_RECORDS = 200
_RECORDED_NUMBERS = 10**7
# How long a call into compiled code may keep Ctrl-C and the progress bar waiting.
_SECONDS_PER_BURST = 0.25


def simulate(
    problem: Problem,
    policies: Mapping[str, Learner] | Learner,
    *,
    rounds: int,
    runs: int = 20,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool = True,
    records: int | None = None,
) -> Results:
    """Play `runs` copies of each policy for `rounds` rounds, and record their regret.

    The given policies are left untouched; copies start from what they have learned. Run r has the
    same random stream and the same world whichever other runs and policies there are. Regret is
    recorded at `records` evenly spaced rounds: 200 by default, and fewer above 50,000 runs.
    """
    rounds, runs = as_count(rounds, "rounds"), as_count(runs, "runs")
    seed, device = as_count(seed, "seed", least=0), as_device(device)
    if rounds > _MOST_ROUNDS:
        raise ValueError(f"rounds must be at most {_MOST_ROUNDS:,}, but got {rounds:,}")
    named = _check(problem, policies, runs)
    if records is None:
        records = max(min(_RECORDS, _RECORDED_NUMBERS // runs), 1)
    records = min(as_count(records, "records"), rounds)
    regret = {name: allocate((runs, records), CPU) for name in named}
    recorded = [(i + 1) * rounds // records for i in range(records)]
    seconds = {}
    for name, policy in named.items():
        with progress_bar(name, rounds, progress) as advance:
            start = perf_counter()
            learner = policy.replicate(runs, device, seed)
            program, total = plan_step(problem, learner, runs, seed)
            _play(program, Port(total), recorded, regret[name].numpy(), advance)
            # Plans and their owner refer to each other, which would keep the memory until a sweep.
            learner.plans.clear()
            seconds[name] = perf_counter() - start
    return Results(torch.tensor(recorded, device=CPU), regret, problem.comparator, seconds)


def plan_step(problem: Problem, learner: Learner, runs: int, seed: int) -> tuple[Program, Tensor]:
    """One round of every run, and the regret [runs] to which it adds."""
    program = Program(runs, learner.device)
    regret = program.memory()
    problem.plan_play(program, learner, Stream(seed, runs, program.device, WORLD), regret)
    return program, regret


def _check(problem: Problem, policies: object, runs: int) -> dict[str, Learner]:
    if as_problem(problem).runs not in (None, 1, runs):
        raise ValueError(f"the problem has true values for {problem.runs} runs, but runs={runs}")
    if isinstance(policies, Learner):
        policies = {"policy": policies}
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError("policies must be a policy, or a dict from names to at least one policy")
    for name, policy in policies.items():
        try:
            if not isinstance(policy, Learner):
                raise ValueError(f"it is a {type(policy).__name__}, not a policy")
            problem.check_learner(policy)
        except ValueError as error:
            raise ValueError(f"{name!r} does not fit the problem: {error}") from None
    return dict(policies)


def _play(
    program: Program,
    total: Port,
    recorded: list[int],
    out: np.ndarray,
    advance: Callable[[int], object],
) -> None:
    played, burst = 0, 1
    for column, until in enumerate(recorded):
        while played < until:
            count, start = min(burst, until - played), perf_counter()
            program.run(count)
            pace = count / max(perf_counter() - start, 1e-9)
            burst = max(min(8 * burst, int(pace * _SECONDS_PER_BURST)), 1)
            played += count
            advance(count)
        out[:, column] = total.on_host()


@contextmanager
def progress_bar(name: str, rounds: int, wanted: bool) -> Iterator[Callable[[int], object]]:
    # A bar would only clutter a log file; a notebook shows one although it is no terminal.
    if not wanted or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda count: None
        return
    with warnings.catch_warnings():
        # In a notebook without ipywidgets tqdm warns, and then draws a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    with tqdm(
        total=rounds, desc=str(name), unit=" rounds", unit_scale=True, leave=False, delay=0.5
    ) as bar:
        yield bar.update
