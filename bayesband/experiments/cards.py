"""Spreads the worker processes of one machine over its CUDA cards."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from bayesband.backend.arrays import as_device
from bayesband.backend.locks import Guard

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
