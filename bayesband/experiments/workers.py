"""Hands shares to an executor, which decides where and when each is played."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from bayesband.backend.blas import single_threaded_scipy
from bayesband.experiments.player import Advance, Plays, Progress

# Shares wait in this process until a worker is nearly free, since each carries the whole problem.
_TASKS_PER_WORKER, _LEAST_TASKS, _WORKERS_IF_UNKNOWN = 2, 16, 128


def as_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # a Dask client
        return executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}"
        )
    return executor


class Workers:
    def __init__(self, executor: Executor, players: list[Plays]) -> None:
        self._executor = executor
        self.are_local = isinstance(executor, ThreadPoolExecutor)
        self._players = players if self.are_local else list(map(_pack, players))

    @property
    def room(self) -> int:
        """How many tasks to keep submitted. No executor tells its size in public."""
        client = getattr(self._executor, "_client", None)
        if client is not None and hasattr(client, "nthreads"):
            count = sum(client.nthreads().values())
        else:
            count = getattr(self._executor, "_max_workers", _WORKERS_IF_UNKNOWN)
        return max(_TASKS_PER_WORKER * count, _LEAST_TASKS)

    def submit(
        self, policy: int, runs: range, start: Progress | None, shortest: float, advance: Advance
    ) -> Future[Progress]:
        """Only a thread of this process can call `advance`."""
        watch = advance if self.are_local else None
        return self._executor.submit(play_leg, self._players[policy], runs, start, shortest, watch)


def _pack(player: Plays) -> bytes:
    """With cloudpickle, which unlike an executor's own pickle takes lambdas and closures."""
    import cloudpickle

    try:
        return cloudpickle.dumps(player)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"a part that you wrote cannot be sent to another process ({error}); "
            "use a ThreadPoolExecutor, or no executor"
        ) from None


def play_leg(
    player: Plays | bytes, runs: range, start: Progress | None, shortest: float, watch: Any
) -> Progress:
    with _one_thread():
        plays: Plays = pickle.loads(player) if isinstance(player, bytes) else player
        return next(plays.legs(runs, start, shortest, watch or (lambda count: None)))


class _OneThread:
    """Workers already fill the cores. The limits are lifted when a process's last task ends."""

    def __init__(self) -> None:
        self._lock, self._tasks, self._usual, self._limits = threading.Lock(), 0, 1, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            # This also settles the thread's own count, which torch sets on its first use.
            threads = torch.get_num_threads()
            if self._tasks == 0:
                self._usual = threads
                self._limits.enter_context(single_threaded_scipy())
            self._tasks += 1
            torch.set_num_threads(1)
        try:
            yield
        finally:
            with self._lock:
                self._tasks -= 1
                torch.set_num_threads(self._usual)
                if self._tasks == 0:
                    self._limits.close()


_one_thread = _OneThread()
