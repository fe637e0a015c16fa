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
    contextual,
    gaussian_processes,
    gpu,
    growth,
    identification,
    influence,
    linear,
    many_observations,
    off_policy,
    oracles,
    own_parts,
    precision,
    refitted,
    serving,
    studies,
)
from benchmarks.harness import duration

GROUPS = {
    "simulate": bandits.simulated,
    "live": bandits.live,
    "linear": linear.rows,
    "contexts": contextual.rows,
    "serving": serving.rows,
    "gp": gaussian_processes.on_a_pool,
    "gp-scale": many_observations.rows,
    "optimizer": gaussian_processes.with_fitting,
    "influence": influence.rows,
    "oracles": oracles.rows,
    "own": own_parts.rows,
    "algorithms": algorithms.rows,
    "pyro": refitted.rows,
    "studies": studies.rows,
    "identify": identification.rows,
    "adaptive": adaptive.episodes,
    "replay": adaptive.replays,
    "evaluate": off_policy.evaluations,
    "float32": precision.rows,
    "cuda": gpu.rows,
}
TABLES = {"growth": growth.print_table}
"""Groups that print a table of their own shape."""


def print_table(rows, threads):
    print("| Work | bayesband | Peer | Peer's time | Ratio | Target |\n|---|--:|---|--:|--:|--:|")
    for row in rows:
        # Entered for each row, since building it may load another BLAS.
        with threadpool_limits(threads):
            ours, *peer = row.measure()
        cells = [row.label, duration(ours), row.peer_name, "", "", ""]
        if peer:
            ratio = peer[0] / ours
            cells[3:5] = duration(peer[0]), f"{ratio:.1f}x"
            if row.target:
                cells[5] = f"{row.target:.2g}x" + (" MISSED" if ratio < row.target else "")
        print(f"| {' | '.join(cells)} |")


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
