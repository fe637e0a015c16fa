"""Compares optimizers over seeds, by simple regret or hypervolume."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from bayesband.backend.arrays import CPU, allocate
from bayesband.backend.clock import work_clock
from bayesband.experiments.fingerprint import fingerprint
from bayesband.experiments.parallel.dispatch import Dispatch
from bayesband.experiments.parallel.workers import as_executor
from bayesband.experiments.player import Advance, Progress
from bayesband.experiments.results import Results
from bayesband.optimization.optimizer import Optimizer
from bayesband.optimization.tasks import FinishedTable, SyntheticFunction
from bayesband.saving.file import PathLike
from bayesband.validation.arrays import as_count


class _Searches(NamedTuple):
    """Plays shards of one run each, which are too short to need a snapshot."""

    task: FinishedTable | SyntheticFunction
    build: Callable[..., Any] | None
    experiments: int
    starts: int
    batch: int
    seed: int

    def segments(
        self, runs: range, start: Progress | None, shortest: float, advance: Advance
    ) -> Iterator[Progress]:
        began = work_clock()
        rows = self._search(int(np.random.default_rng([self.seed, runs.start]).integers(2**62)))
        seconds = work_clock() - began
        advance(self.experiments)
        yield Progress(self.experiments, self.task.regret(rows)[None], seconds)

    def _search(self, seed: int) -> pd.DataFrame:
        task, rng = self.task, np.random.default_rng(seed)
        random = task.random(self.experiments, rng)
        if self.build is None:
            return random
        optimizer = self.build(copy.deepcopy(task.space), objectives={**task.objectives}, seed=seed)
        tried, left = [random.iloc[: self.starts]], self.experiments - self.starts
        while left > 0:
            if len(rows := tried[-1]):
                values = pd.DataFrame(task.measure(rows, rng), rows.index, list(task.objectives))
                vouched = {"std": 0} if type(optimizer) is Optimizer else {}  # none is mistyped
                optimizer.tell(rows.copy(), values, **vouched)
            tried.append(optimizer.ask(count := min(self.batch, left)))
            if not isinstance(tried[-1], pd.DataFrame) or len(tried[-1]) != count:
                raise ValueError(f"ask({count}) must give a DataFrame of {count} rows")
            left -= count
        return pd.concat([rows for rows in tried if len(rows)])


def compare_optimizers(
    problem: Any,
    optimizers: Mapping[str, Callable[..., Any] | None],
    *,
    objectives: Mapping[Any, str] | None = None,
    experiments: int = 50,
    runs: int = 12,
    starts: int = 5,
    batch: int = 1,
    seed: int = 0,
    executor: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Results:
    """Run optimizers on one problem, each run from the same random designs for all of them.

    With one objective the regret is simple regret: that of the best design so far, without noise.
    On a table it is divided by the mean's. With several it is the fraction of the hypervolume that
    is still missing, counted from a table's worst outcomes or a function's reference point.

    Args:
        problem: A finished table, whose other columns are the inputs, or a BoTorch test function.
        optimizers: By name, what builds one from `(space, objectives=, seed=)`, as `Optimizer` and
            a `functools.partial` of it do; `None` is random search. Yours needs `ask(n)`, which
            gives a DataFrame, and `tell(rows, values)`, which takes two.
        objectives: For a table, "max" or "min" by column.
        experiments: In each run, the starts included; at most a table's designs.
        runs: Of each optimizer.
        starts: The random designs that are told first.
        batch: How many designs are asked for at a time.
        seed: Of all randomness.
        executor, checkpoint, progress: As for `simulate`.

    Examples:
        >>> table = pd.DataFrame({"x": range(40), "y": [-abs(x - 25) for x in range(40)]})
        >>> rivals = {"Random": None, "Default": bb.Optimizer}
        >>> settings = {"experiments": 12, "runs": 2, "progress": False}
        >>> results = bb.compare_optimizers(table, rivals, objectives={"y": "max"}, **settings)
        >>> results.regret["Default"][:, -1].tolist()
        [0.0, 0.0]
    """
    task: FinishedTable | SyntheticFunction
    if isinstance(problem, pd.DataFrame):
        task = FinishedTable(problem, objectives)
    elif objectives is None:
        task = SyntheticFunction(problem)
    else:
        raise ValueError("a test function has its own objectives; leave them out")
    is_dict = isinstance(optimizers, Mapping) and optimizers
    if not is_dict or not all(it is None or callable(it) for it in optimizers.values()):
        raise ValueError("optimizers must be a dict of classes or functions that build one")
    rounds = int(min(as_count(experiments, "experiments"), task.size))
    runs, starts = as_count(runs, "runs"), as_count(starts, "starts", least=0)
    batch, seed = as_count(batch, "batch"), as_count(seed, "seed", least=0)
    regret = {name: allocate((runs, rounds), CPU) for name in optimizers}
    players = {
        name: _Searches(task, it, rounds, starts, batch, seed) for name, it in optimizers.items()
    }
    study = Dispatch(
        players, [[range(run, run + 1) for run in range(runs)]] * len(players), regret, rounds
    )
    if checkpoint is not None:
        counts = {"rounds": rounds, "runs": runs, "seed": seed, "batch": batch, "starts": starts}
        given = {"the problem": (problem, objectives), "the optimizers": dict(optimizers)}
        study.keep_in(checkpoint, counts | {name: fingerprint(it) for name, it in given.items()})
    study.play(as_executor(executor), progress)
    recorded = torch.arange(1, rounds + 1, device=CPU)
    return Results(recorded, regret, task.comparator, study.seconds, cumulative=False)
