"""Times two ways of doing the same work, in turns, so that both meet the same machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

DATA = Path(__file__).parents[3] / "shared" / "data"
"""Public data sets, which the project does not ship. Work on them is skipped if they are absent."""
_SECONDS_PER_TURN = 0.05


@dataclass
class Work:
    """`call` does `units` of the thing that is timed. `reset` runs untimed before each turn.

    Long work gets a `rehearsal`, a smaller call that warms it up in place of a whole one.
    """

    call: Callable[[], object]
    units: int = 1
    reset: Callable[[], object] | None = None
    calls_per_turn: int | None = None
    rehearsal: Callable[[], object] | None = None

    def warm_up(self) -> None:
        (self.rehearsal or self.call)()
        if self.calls_per_turn is None:
            start, self.calls_per_turn = perf_counter(), 0
            while perf_counter() - start < _SECONDS_PER_TURN:
                self.call()
                self.calls_per_turn += 1

    def turn(self) -> float:
        if self.reset:
            self.reset()
        start = perf_counter()
        for _ in range(self.calls_per_turn):
            self.call()
        return (perf_counter() - start) / (self.calls_per_turn * self.units)


@dataclass
class Row:
    label: str
    ours: Work
    peer: Work | None = None
    peer_name: str = ""
    target: float | None = None
    turns: int = 5
    most_seconds: float | None = None
    """A target for our time, beyond the peer's if there is one."""

    def measure(self) -> list[float]:
        """The median seconds per unit: ours, then the peer's if there is one."""
        works = [self.ours, *([self.peer] if self.peer else [])]
        for work in works:
            work.warm_up()
        turns = [[work.turn() for work in works] for _ in range(self.turns)]
        return [median(times) for times in zip(*turns, strict=True)]


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= 0.9995 * size or unit == "ns":
            return f"{seconds / size:.3g} {unit}"
    raise AssertionError


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(first: str, *numbers: str) -> None:
    print_row(first, *numbers)
    print_row("---", *["--:"] * len(numbers))
