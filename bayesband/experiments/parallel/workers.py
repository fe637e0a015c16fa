"""Hands shards to an executor, which decides where and when each is played."""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import (
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

import bayesband
from bayesband.backend.arrays import as_device, refuse_forked_cuda
from bayesband.backend.blas import single_threaded_scipy
from bayesband.backend.locks import Guard
from bayesband.experiments.player import Advance, Player, Plays, Progress

# Shards wait in this process until a worker is nearly free, since each may carry a snapshot.
_TASKS_PER_WORKER, _LEAST_TASKS, _WORKERS_IF_UNKNOWN = 2, 16, 128

Payload = bytes | Path
"""Pickled players as a task gets them: the bytes, or a file that holds them."""


def as_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # a Dask client
        return executor.get_executor(pure=False)
    if executor is not None and not isinstance(executor, Executor):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}"
        )
    return executor


class Workers(ExitStack):
    """A context to leave when the study ends or fails: its tasks in other processes then stop."""

    def __init__(self, executor: Executor, players: list[Plays]) -> None:
        super().__init__()
        self._executor, self._players = executor, players
        # No executor tells its size or its Dask client in public.
        client: Any = getattr(executor, "_client", None)
        self._client = client if hasattr(client, "nthreads") else None
        self.are_local = isinstance(executor, ThreadPoolExecutor)
        self._payload = self._send()

    @property
    def room(self) -> int:
        """How many tasks to keep submitted."""
        if self._client is not None:
            count = sum(self._client.nthreads().values())
        else:
            count = getattr(self._executor, "_max_workers", _WORKERS_IF_UNKNOWN)
        return max(_TASKS_PER_WORKER * count, _LEAST_TASKS)

    def submit(
        self, policy: int, runs: range, start: Progress | None, shortest: float, advance: Advance
    ) -> Future[Progress]:
        """Only a thread of this process can call `advance`."""
        segment = runs, start, shortest
        if self.are_local:
            return self._executor.submit(play_segment, self._players[policy], *segment, advance)
        if self._payload is not None:
            return self._executor.submit(play_sent_segment, self._payload, policy, *segment)
        return self._executor.submit(play_sent_segment, self._packed_each[policy], 0, *segment)

    @cached_property
    def _packed_each(self) -> list[bytes]:
        return [pack([player]) for player in self._players]

    def _send(self) -> Any:
        """What stands for all the players in a task; `None` if each task must carry its own.

        They are pickled together, so the problem that they share travels once.
        """
        if self._client is not None:
            # A task's result and not scattered data, since only that is made again if workers die.
            packed = pack(self._players)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._client.submit(bytes, packed, pure=False)
            self.callback(future.release)
            return future
        if not isinstance(self._executor, ProcessPoolExecutor):
            return None
        packed = pack(self._players)
        try:
            folder = tempfile.TemporaryDirectory(prefix="bayesband-", ignore_cleanup_errors=True)
            path = Path(self.enter_context(folder), "players")
            path.write_bytes(packed)
        except OSError:  # without room on the disk, the bytes go with every task
            return packed
        return path


def pack(players: list[Any]) -> bytes:
    """With cloudpickle, which unlike an executor's own pickle takes lambdas and closures."""
    import cloudpickle

    try:
        return cloudpickle.dumps((bayesband.__version__, players))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"a part that you wrote cannot be sent to another process ({error}); "
            "use a ThreadPoolExecutor, or no executor"
        ) from None


def unpack(payload: Payload) -> list[Any]:
    """New copies for every task, so that none sees what another did to a user's object."""
    try:
        data = payload.read_bytes() if isinstance(payload, Path) else payload
        version, players = pickle.loads(data)
    except RuntimeError as error:
        if "CUDA" in str(error):
            refuse_forked_cuda()
        raise
    if version != bayesband.__version__:
        raise ValueError(
            f"a worker has bayesband {bayesband.__version__}, but the study was started with "
            f"{version}; install one version everywhere"
        )
    return players


def is_wanted(payload: Payload) -> bool:
    """In a task, whether its study still waits for it. No executor stops a running task."""
    if isinstance(payload, Path):
        return payload.exists()
    if "distributed" in sys.modules:
        with suppress(ValueError, AttributeError, KeyError):  # this thread is no Dask worker's
            worker = sys.modules["distributed"].get_worker()
            return worker.state.tasks[worker.get_current_task()].state != "cancelled"
    return True


def play_segment(
    player: Plays, runs: range, start: Progress | None, shortest: float, advance: Advance
) -> Progress:
    with _one_thread():
        return next(player.segments(runs, start, shortest, advance))


def play_sent_segment(
    payload: Payload, place: int, runs: range, start: Progress | None, shortest: float
) -> Progress:
    def stop_if_unwanted(count: int) -> None:
        if not is_wanted(payload):
            raise CancelledError

    with _one_thread(), ExitStack() as stack:
        player = unpack(payload)[place]
        if isinstance(player, Player) and player.device.type == "cuda":
            refuse_forked_cuda()
            if player.any_card:
                player = replace(player, device=own_card())
            # For tensors that a user's own part puts on plain "cuda".
            stack.enter_context(torch.cuda.device(player.device))
        end = play_segment(player, runs, start, shortest, stop_if_unwanted)
        return end if end.policy is None else end._replace(policy=pack([end.policy]))


class _OneThread:
    """Workers already fill the cores. The limits are lifted when a process's last task ends."""

    def __init__(self) -> None:
        self._guard = Guard(keeps_state=False)
        self._tasks, self._usual, self._limits = 0, 1, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._guard.lock:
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
            with self._guard.lock:
                self._tasks -= 1
                torch.set_num_threads(self._usual)
                if self._tasks == 0:
                    self._limits.close()


_one_thread = _OneThread()


# Some file systems refuse every lock, which looks as if all were held.
_MOST_WORKERS = 1024
_CLAIMING = Guard(keeps_state=False)


def own_card() -> torch.device:
    """The card that this process keeps to. Workers share one only once each card has a worker."""
    cards = torch.cuda.device_count()
    if cards > 1:
        with _CLAIMING.lock, suppress(OSError):
            return as_device(f"cuda:{_claim(os.getpid())[0] % cards}")
    return as_device("cuda")


@cache
def _claim(process: int) -> tuple[int, Any]:
    """The first number that no living worker has, and the lock that holds it until `process` ends.

    A file lock works under any executor, and a worker that dies leaves its number to its successor.
    """
    from filelock import FileLock, Timeout

    # Workers that were each given their own list of cards must not count each other.
    peers = os.path.expanduser("~"), os.environ.get("CUDA_VISIBLE_DEVICES")
    name = f"bayesband-{hashlib.sha256(repr(peers).encode()).hexdigest()[:12]}"
    for number in range(_MOST_WORKERS):
        path = Path(tempfile.gettempdir(), f"{name}-worker-{number}.lock")
        lock = FileLock(path, timeout=0, thread_local=False)
        with suppress(Timeout):
            lock.acquire()
            return number, lock
    raise OSError("no lock can be taken")
