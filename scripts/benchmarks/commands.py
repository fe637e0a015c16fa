"""Whole commands with their default settings and on all cores, as a user runs them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import pandas as pd

from benchmarks.harness import DATA, duration, print_head, print_row

_REACTIONS = "edbo/direct_arylation/experiment_index.csv"
_FACEBOOK = "snap/facebook_combined.txt"
# Each command, what its file holds, the file, and its options.
_COMMANDS = [
    ("--help", "", "", ""),
    ("run", "", "", ""),
    ("run matching", "", "", ""),
    ("run ranking", "MovieLens `ml-latest-small`", "ml-latest-small/ratings.csv", ""),
    (
        "run routing",
        "Chicago Sketch (2,950 edges)",
        "tntp/Chicago-Sketch/ChicagoSketch_net.tntp",
        "--source 1 --target 387",
    ),
    ("run spanning-tree", "Rocketfuel 1221", "rocketfuel/1221/latencies.intra", ""),
    ("seeds -k 10", "Facebook", _FACEBOOK, "--undirected"),
    ("run influence", "Facebook", _FACEBOOK, "--undirected"),
    ("run pool", "direct arylation", _REACTIONS, "--target yield --ignore entry"),
    ("suggest --batch 8", "the same, with 40 results", _REACTIONS, "--target yield --ignore entry"),
    ("run sensors", "METR-LA", "metr-la/los_speed.csv", ""),
]


def _seconds(words, folder):
    environment, start = {**os.environ, "NUMBA_CACHE_DIR": folder}, perf_counter()
    command = [sys.executable, "-m", "bayesband", *words]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return perf_counter() - start


def _with_few_results(file, folder):
    table, copy = pd.read_csv(file).sample(frac=1, random_state=0), Path(folder, file.name)
    table.iloc[40:, -1] = None
    table.to_csv(copy, index=False)
    return copy


def print_table():
    """All share a new cache of compiled code, which a first, short run of each command fills."""
    print_head(f"Command, on {os.cpu_count()} cores", "Time")
    with tempfile.TemporaryDirectory() as folder:
        for command, holds, name, options in _COMMANDS:
            file = DATA / name
            if name and not file.exists():
                continue
            file = _with_few_results(file, folder) if command.startswith("suggest") else file
            words = [*command.split(), *[str(file)] * bool(name), *options.split()]
            shorter = ["--rounds", "6", "--runs", "2"] * command.startswith("run")
            first = _seconds(words + shorter, folder)
            if command == "run":
                print_row("`run --rounds 6`, the first time, with compilation", duration(first))
            print_row(f"`{command}`{f', {holds}' * bool(holds)}", duration(_seconds(words, folder)))
