"""Runs the CUDA tests, then the GPU targets, and prints one table. Exits with 1 on any failure."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import torch

from bayesband.backend.arrays import as_device
from benchmarks.gpu import GOALS, GROWING, Bench, Goal
from benchmarks.harness import Row, duration

ROOT = Path(__file__).parents[2]
_MOST_SECONDS_FOR_TESTS = 270
_OPTIONAL = ("cynetdiff", "dask", "distributed", "nbclient", "nbformat", "openpyxl", "pyro")
_PARTS = ["tests", *GOALS, "sizes"]

Line = tuple[str, str, str, str]
"""The work, what was measured, the target and the verdict."""


def _tests(bench: Bench) -> Iterator[Line]:
    lacking = [package for package in _OPTIONAL if not find_spec(package)]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", bench.device]
    if bench.small:
        command[-1] += " and run_in_order"
    elif find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, 8))]
    command += ["tests/backend/test_backend.py" if bench.small else "tests"]
    command += [f"--may-lack={package}" for package in lacking]
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=_MOST_SECONDS_FOR_TESTS
    )
    print(done.stdout, flush=True)
    summary = done.stdout.strip().rpartition("\n")[2]
    yield f"on {bench.device}", summary, "all pass", "FAILED" if done.returncode else "ok"
    if lacking:
        yield "skipped where they need", ", ".join(lacking), "", ""


def _peak_bytes(goal: Goal) -> int:
    torch.cuda.reset_peak_memory_stats()
    goal.row.ours.call()
    return torch.cuda.max_memory_allocated()


def _quickly(row: Row, bench: Bench) -> list[float]:
    if bench.small:
        row.turns = 1
        for work in filter(None, (row.ours, row.peer)):
            work.calls_per_turn = 1
    return row.measure()


def _judged(goal: Goal, bench: Bench) -> Line:
    row = goal.row
    seconds, *peer = _quickly(row, bench)
    measured, targets = [duration(seconds)], {}
    if goal.most_seconds:
        targets[duration(goal.most_seconds)] = seconds <= goal.most_seconds
    if goal.most_bytes and bench.device == "cuda":
        peak = _peak_bytes(goal)
        measured.append(f"{peak / 1e9:.2f} GB")
        targets[f"{goal.most_bytes / 1e9:g} GB"] = peak <= goal.most_bytes
    if peer:
        measured.append(f"{peer[0] / seconds:.1f}x {row.peer_name}")
        if row.target:
            targets[f"{row.target:g}x"] = peer[0] / seconds >= row.target
    verdict = "ok" if all(targets.values()) else "MISSED"
    is_trial = bench.small or bench.device != "cuda"
    return row.label, ", ".join(measured), ", ".join(targets), "not judged" if is_trial else verdict


def _sizes(bench: Bench, all_threads: int) -> Iterator[Line]:
    """The least power of two at which the device is quicker than the CPU."""
    sizes = [2**power for power in range(bench.size(15, 2))]

    def wins(work, size):
        sides = work(bench, size), work(Bench("cpu", bench.small), size)
        ours, cpu = _quickly(Row("", *sides, turns=1), bench)
        return ours < cpu

    for label, work in GROWING.items():
        found, remaining = [], sizes
        for threads in sorted({1, all_threads}):
            torch.set_num_threads(threads)
            least = next((size for size in remaining if wins(work, size)), None)
            start = f"from {least:,}" if least else f"not up to {sizes[-1]:,}"
            found.append(f"{start} against {threads} CPU thread{'s' * (threads > 1)}")
            remaining = [size for size in sizes if least and size >= least]
        yield f"{bench.device} wins: {label}", "; ".join(found), "", ""


def _lines(part: str, bench: Bench, all_threads: int) -> Iterator[Line]:
    torch.set_num_threads(1)
    try:
        if part == "tests":
            yield from _tests(bench)
        elif part == "sizes":
            yield from _sizes(bench, all_threads)
        else:
            yield from (_judged(goal, bench) for goal in GOALS[part](bench))
    except Exception as error:  # the other parts are still worth the time on the card
        traceback.print_exc()
        yield "", repr(error)[:80], "", "FAILED"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(_PARTS)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes; no target is judged")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    try:
        as_device(arguments.device)
    except ValueError as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        return 1
    warnings.simplefilter("ignore")
    bench, threads = Bench(arguments.device, arguments.small), torch.get_num_threads()
    start, table = perf_counter(), []
    for part in arguments.parts or _PARTS:
        for line in _lines(part, bench, threads):
            table.append((part, *line))
            print(f"[{perf_counter() - start:.0f} s]", part, *line, flush=True)
    name = torch.cuda.get_device_name() if bench.device == "cuda" else "CPU"
    print(f"\n{name}, torch {torch.__version__}, {perf_counter() - start:.0f} s\n")
    print("| Part | Work | Measured | Target | |\n|---|---|---|---|---|")
    for line in table:
        print(f"| {' | '.join(line)} |")
    return int(any(line[-1] in ("FAILED", "MISSED") for line in table))


if __name__ == "__main__":
    sys.exit(main())
