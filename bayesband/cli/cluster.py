"""The Dask cluster that `--workers` starts or `--scheduler` joins."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bayesband.cli.settings import Settings

_SECONDS_TO_CONNECT = 10


@contextmanager
def cluster_of(settings: Settings) -> Iterator[Any]:
    """A Dask client, or `None` to work in this process."""
    if settings.workers is None and settings.scheduler is None:
        yield None
        return
    if settings.workers is not None and settings.scheduler is not None:
        raise ValueError("give --workers to start a cluster or --scheduler to join one, not both")
    try:
        from distributed import Client, KilledWorker, LocalCluster
    except ImportError:
        raise ValueError(
            "--workers and --scheduler need Dask; install bayesband with its 'dask' extra"
        ) from None
    with ExitStack() as stack:
        cluster = settings.scheduler
        if settings.workers is not None:
            cluster = stack.enter_context(
                LocalCluster(
                    n_workers=settings.workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    # Dask would otherwise serve its status pages on a fixed port.
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = Client(cluster, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"no Dask scheduler answers at {cluster}: {error}") from None
        try:
            yield stack.enter_context(client)
        except KilledWorker:
            raise OSError("workers keep dying on one share; they may be out of memory") from None
