"""Gets a study's players to other processes once, however many tasks there are.

The players are packed together, so the problem that they share is in a parcel once.
"""

from __future__ import annotations

import pickle
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from bayesband.backend.arrays import refuse_forked_cuda
from bayesband.experiments.player import Plays

Parcel = bytes | Path
"""Packed players as a task gets them: the bytes, or a file that holds them."""


def pack(players: list[Plays]) -> bytes:
    """With cloudpickle, which unlike an executor's own pickle takes lambdas and closures."""
    import cloudpickle

    try:
        return cloudpickle.dumps(players)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"a part that you wrote cannot be sent to another process ({error}); "
            "use a ThreadPoolExecutor, or no executor"
        ) from None


def unpack(parcel: Parcel) -> list[Plays]:
    """New copies for every task, so that none sees what another did to a user's object."""
    try:
        return pickle.loads(parcel.read_bytes() if isinstance(parcel, Path) else parcel)
    except RuntimeError as error:
        if "CUDA" in str(error):
            refuse_forked_cuda()
        raise


@contextmanager
def in_file(packed: bytes) -> Iterator[Parcel]:
    """For workers on this machine. Without room on the disk, the bytes go with every task."""
    with ExitStack() as stack:
        parcel: Parcel = packed
        with suppress(OSError):
            folder = tempfile.TemporaryDirectory(prefix="bayesband-", ignore_cleanup_errors=True)
            path = Path(stack.enter_context(folder), "players")
            path.write_bytes(packed)
            parcel = path
        del packed
        yield parcel


@contextmanager
def on_cluster(client: Any, packed: bytes) -> Iterator[Any]:
    """A Dask future, which a task gets as the bytes.

    It is a task's result and not scattered data, since only that is made again if its workers die.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        future = client.submit(bytes, packed, pure=False)
    del packed
    try:
        yield future
    finally:
        future.release()


def is_wanted(parcel: Parcel) -> bool:
    """In a task, whether its study still waits for it. No executor stops a running task."""
    if isinstance(parcel, Path):
        return parcel.exists()
    if "distributed" in sys.modules:
        with suppress(ValueError, AttributeError, KeyError):  # this thread is no Dask worker's
            worker = sys.modules["distributed"].get_worker()
            return worker.state.tasks[worker.get_current_task()].state != "cancelled"
    return True
