"""Prints a Markdown table of our time, the peer's and their ratio."""

import argparse
import os
import warnings

import torch
from figures import recorded
from threadpoolctl import threadpool_limits

from benchmarks import (
    adaptive,
    algorithms,
    bandits,
    commands,
    contextual,
    gaussian_processes,
    gpu,
    growth,
    identification,
    influence,
    linear,
    many_observations,
    memory,
    off_policy,
    oracles,
    own_parts,
    precision,
    refitted,
    serving,
    studies,
)
from benchmarks.harness import duration, print_row, times

GROUPS = {
    "simulate": bandits.simulated,
    "live": bandits.live,
    "linear": linear.rows,
    "contexts": contextual.rows,
    "serving": serving.rows,
    "gp": gaussian_processes.on_a_pool,
    "gp-scale": many_observations.rows,
    "optimizer": gaussian_processes.with_fitting,
    "cascades": influence.cascades,
    "seeds": influence.seeds,
    "oracles": oracles.rows,
    "own": own_parts.rows,
    "pyro": refitted.rows,
    "studies": studies.with_options,
    "processes": studies.on_processes,
    "identify": identification.rows,
    "adaptive": adaptive.episodes,
    "replay": adaptive.replays,
    "float32": precision.rows,
    "cuda": gpu.rows,
}
TABLES = {
    "algorithms": algorithms.print_table,
    "posteriors": serving.print_posteriors,
    "evaluate": off_policy.print_table,
    "commands": commands.print_table,
    "memory": memory.print_table,
    "growth": growth.print_tables,
}
"""Groups that print a table of their own shape."""


def print_table(rows, threads):
    print("| Work | bayesband | Peer | Peer's time | Ratio | Target |\n|---|--:|---|--:|--:|--:|")
    for row in rows:
        # Entered for each row, since building it may load another BLAS.
        with threadpool_limits(threads):
            ours, *peer = row.measure()
        cells = [row.label, duration(ours), row.peer_name, "", "", ""]
        if peer:
            cells[3:5] = duration(peer[0]), times(peer[0] / ours)
        if row.target:
            cells[5] = f"{row.target:.2g}x" + " MISSED" * (peer[0] / ours < row.target)
        elif row.most_seconds:
            is_missed = ours - sum(peer) > row.most_seconds
            cells[5] = "+" * len(peer) + duration(row.most_seconds) + " MISSED" * is_missed
        print_row(*cells)


def main() -> None:
    every = [*GROUPS, *TABLES]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(every)}")
    parser.add_argument("--threads", type=int, default=1, help="for both sides (default: 1)")
    parser.add_argument("--write", action="store_true", help="also replace those in docs/figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(every):
        parser.error(f"unknown group {unknown.pop()!r}")
    warnings.simplefilter("ignore")
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)  # for the peers written in Rust
    torch.set_num_threads(arguments.threads)
    for name in arguments.groups or [n for n in every if n != "cuda" or torch.cuda.is_available()]:
        with recorded(f"speed-{name}", f"scripts/benchmark {name}", arguments.write):
            if name in GROUPS:
                print_table(GROUPS[name](), arguments.threads)
            else:
                with threadpool_limits(arguments.threads):
                    TABLES[name]()


if __name__ == "__main__":
    main()
