"""Plays every shard of a study, here or on workers, and gathers the regret."""

from __future__ import annotations

import math
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, as_tensor
from bayesband.experiments.fingerprint import packages_in
from bayesband.experiments.parallel.checkpoint import Checkpoint
from bayesband.experiments.parallel.workers import Workers, unpack
from bayesband.experiments.player import Plays, Progress
from bayesband.oracles.feasibility import InfeasibleAction
from bayesband.saving.file import PathLike

SECONDS_TO_FIRST_SNAPSHOT = 1.0
# A wait without an end is deaf to Ctrl-C on Windows, and to a notebook's interrupt.
_SECONDS_PER_WAIT = 0.25

Report = Callable[[range, int], object]
"""Takes a shard, and a number of rounds that it has played."""


class Dispatch:
    """Fills each policy's `regret` [runs, records] from its `shards` of the runs."""

    unit = " rounds"
    """What the progress bar counts."""

    def __init__(
        self,
        players: Mapping[Any, Plays],
        shards: list[list[range]],
        regret: Mapping[Any, Tensor],
        rounds: int,
    ) -> None:
        self._names, self._players = list(players), list(players.values())
        self._shards, self._regret, self._rounds = shards, regret, rounds
        self._checkpoint: Checkpoint | None = None
        self._shortest = math.inf
        self.seconds = dict.fromkeys(players, 0.0)
        self.metrics: dict[str, dict[Any, Tensor]] = {}
        self.policies: dict[Any, Any] = {}

    def keep_in(self, folder: PathLike, settings: dict[str, Any]) -> None:
        self._checkpoint = Checkpoint(folder, settings, self._shards, packages_in(self._players))
        self._shards, self._shortest = self._checkpoint.shards, SECONDS_TO_FIRST_SNAPSHOT

    def play(self, executor: Executor | None, progress: bool) -> None:
        bar = partial(_bar, runs=sum(map(len, self._shards[0])), wanted=progress, unit=self.unit)
        if executor is not None:
            with (
                bar("all policies", self._rounds * len(self._names)) as report,
                Workers(executor, self._players) as workers,
            ):
                self._play_on(workers, report)
            return
        for policy, name in enumerate(self._names):
            with bar(name, self._rounds) as report, _naming(name):
                for runs, start in self._unfinished(policy, report):
                    own = partial(report, runs)
                    for segment in self._players[policy].segments(runs, start, self._shortest, own):
                        self._note(policy, runs, segment)

    def _play_on(self, workers: Workers, report: Report) -> None:
        policies, stopped = range(len(self._names)), threading.Event()
        waiting = ((p, *shard) for p in policies for shard in self._unfinished(p, report))
        paused: deque[tuple[int, range, Progress | None]] = deque()
        running: dict[Future[Progress], tuple[int, range, int]] = {}

        def watch(runs: range, count: int) -> None:
            if stopped.is_set():
                raise CancelledError
            report(runs, count)

        try:
            while True:
                for _ in range(workers.room - len(running)):
                    if (task := paused.popleft() if paused else next(waiting, None)) is None:
                        break
                    policy, runs, start = task
                    future = workers.submit(*task, self._shortest, partial(watch, runs))
                    running[future] = policy, runs, start.played if start else 0
                if not running:
                    return
                for future in wait(running, _SECONDS_PER_WAIT, FIRST_COMPLETED).done:
                    policy, runs, before = running.pop(future)
                    with _naming(self._names[policy]):
                        segment = future.result()
                    self._note(policy, runs, segment)
                    if not workers.are_local:
                        watch(runs, segment.played - before)
                    if segment.snapshot is not None:
                        paused.append((policy, runs, segment))
        finally:
            stopped.set()
            for future in running:
                future.cancel()

    def _unfinished(self, policy: int, report: Report) -> Iterator[tuple[range, Progress | None]]:
        for runs in self._shards[policy]:
            start = self._checkpoint.read(policy, runs) if self._checkpoint else None
            if start is not None:
                report(runs, start.played)
            if start is None or start.snapshot is not None:
                yield runs, start
            else:
                self._gather(policy, runs, start)

    def _note(self, policy: int, runs: range, segment: Progress) -> None:
        if self._checkpoint:
            self._checkpoint.write(policy, runs, segment)
        if segment.snapshot is None:
            self._gather(policy, runs, segment)

    def _gather(self, policy: int, runs: range, end: Progress) -> None:
        name, row = self._names[policy], runs.start - self._shards[policy][0].start
        self._regret[name].numpy()[row : row + len(runs)] = end.regret
        self.seconds[name] += end.seconds
        for metric, rows in end.metrics.items():
            tables, part = self.metrics.setdefault(metric, {}), as_tensor(rows)
            if name not in tables:
                tables[name] = allocate((len(self._regret[name]), *part.shape[1:]), CPU, part.dtype)
            tables[name][row : row + len(runs)] = part
        if end.policy is not None:
            self.policies[name] = unpack(end.policy)[0] if type(end.policy) is bytes else end.policy


@contextmanager
def _naming(policy: object) -> Iterator[None]:
    try:
        yield
    except InfeasibleAction as error:
        raise ValueError(f"{policy!r} does not fit the problem: {error}") from None


@contextmanager
def _bar(name: object, rounds: int, runs: int, wanted: bool, unit: str) -> Iterator[Report]:
    """It counts rounds of all the `runs`, of which a shard plays a part."""
    # A bar would only clutter a log file; a notebook shows one although it is no terminal.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not wanted or not (sys.stderr.isatty() or hasattr(shell, "kernel")):
        yield lambda shard, count: None
        return
    with warnings.catch_warnings():
        # In a notebook without ipywidgets tqdm warns, and then draws a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    with tqdm(
        total=rounds, desc=str(name), unit=unit, unit_scale=True, leave=False, delay=0.5
    ) as bar:
        # Fractions can add up to a little over the total, of which tqdm would warn.
        yield lambda shard, count: bar.update(min(count * len(shard) / runs, rounds - bar.n))
