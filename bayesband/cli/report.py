"""Runs a comparison, here or on a Dask cluster, and writes its table, plot and CSV."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bayesband as bb
from bayesband.cli.settings import Settings

_SECONDS_TO_CONNECT = 10


def report(
    title: str,
    problem: bb.problems.Problem,
    policies: Mapping[str, bb.Policy],
    settings: Settings,
    summary: str = "",
) -> None:
    """Simulate `policies` beside the default one. `summary` says how a file was understood."""
    from bayesband.backend.arrays import as_device
    from bayesband.backend.precision import as_dtype

    as_device(settings.device)  # checked before a cluster starts; "cuda" stays free for any card
    dtype = as_dtype(settings.dtype)
    compare = partial(
        bb.simulate,
        problem,
        {**policies, "Default": bb.default_policy(problem)},
        rounds=settings.rounds,
        runs=settings.runs,
        seed=settings.seed,
        device=settings.device,
        dtype=dtype,
        checkpoint=settings.checkpoint,
    )
    if summary:
        print(summary, file=sys.stderr)
    publish(title, compare, settings)


def publish(title: str, compare: Callable[..., bb.Results], settings: Settings) -> None:
    """`compare` takes `executor=`, a Dask client or `None`."""
    from matplotlib.figure import Figure

    out = Path(settings.out)
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    # Made first, so that a folder that cannot be written is found before the work and not after.
    with TemporaryDirectory(dir=out) as scratch, _cluster(settings) as client:
        print(title, flush=True)
        print(results := compare(executor=client))
        figure = Figure(figsize=(8, 5), layout="constrained")
        figure.suptitle(title, parse_math=False, wrap=True)
        results.plot(figure.subplots())
        figure.savefig(Path(scratch, "regret.png"), dpi=150)
        results.to_frame().to_csv(Path(scratch, "regret.csv"), index=False)
        for name in ("regret.png", "regret.csv"):
            Path(scratch, name).replace(out / name)
    print(f"Wrote {out / 'regret.png'} and {out / 'regret.csv'}")


@contextmanager
def _cluster(settings: Settings) -> Iterator[Any]:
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
            raise OSError("workers keep dying on one shard; they may be out of memory") from None
