"""Counter-based random streams, the same on every device and under any number of threads.

A run's stream is a counter that starts from (seed, purpose, run). Each use in a program takes the
next key from it. Within a use, word `i` of lane `lane` is `mix(key + lane * A + i * B)`, so lanes
need no shared state. `mix` is the SplitMix64 finaliser.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_count, check_size, owned
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, Bits, routine
from bayesband.backend.saved.savable import Savable

POLICY, WORLD = 0, 1
"""Purposes: one seed gives a policy and its world unrelated streams."""

_LANE_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_WORD_STRIDE = np.uint64(0xD1B54A32D192ED03)
_FIRST_FACTOR = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_FACTOR = np.uint64(0x94D049BB133111EB)


@routine
def mix(bits: Bits) -> Bits:
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_FACTOR
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_FACTOR
    return bits ^ (bits >> np.uint64(31))


@routine
def branch(key: Bits, lane: int) -> Bits:
    """The start of one lane's own sequence. Mixed, it is a key for lanes of its own."""
    return np.uint64(key) + np.uint64(lane) * _LANE_STRIDE


@routine
def lane_state(keys: Array, run: int, lane: int) -> Bits:
    return branch(keys[run], lane)


@routine
def next_bits(state: Bits) -> tuple[Bits, Bits]:
    return mix(state), state + _WORD_STRIDE


@routine
def to_uniform(bits: Bits) -> float:
    """A number in (0, 1), ends excluded, from the top 52 bits."""
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@routine
def next_uniform(state: Bits) -> tuple[float, Bits]:
    bits, state = next_bits(state)
    return to_uniform(bits), state


@routine
def _take_key(run: int, counters: Array, keys: Array) -> None:
    key, counter = next_bits(np.uint64(counters[run]))
    keys[run] = np.int64(key)
    counters[run] = np.int64(counter)


class ShareSeed(int):
    """The seed of a study, for its runs from `first_run` on. It passes for the seed itself."""

    first_run: int

    def __new__(cls, seed: int, first_run: int = 0) -> ShareSeed:
        self = super().__new__(cls, seed)
        self.first_run = first_run
        return self

    @classmethod
    def first_run_of(cls, seed: int | None) -> int:
        return seed.first_run if isinstance(seed, cls) else 0


def _starts(entropy: int | list[int] | None, runs: int, first: int = 0) -> np.ndarray:
    root = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    return mix(root + np.arange(first, first + runs, dtype=np.uint64) * _LANE_STRIDE).view(np.int64)


class Stream(Savable):
    """One random stream per run. With `seed=None` it starts from the system's entropy."""

    _per_run = ("counters",)

    def __init__(
        self, seed: int | None, runs: int, device: torch.device, purpose: int = POLICY
    ) -> None:
        entropy = None if seed is None else [purpose, int(as_count(seed, "seed", least=0))]
        check_size((runs,), device)
        self.counters = owned(_starts(entropy, runs, ShareSeed.first_run_of(seed)), device)
        self.is_used = False

    def plan_keys(self, program: Program) -> Tensor:
        """Keys [runs] for one use, new each time that the program runs."""
        self.is_used = True
        keys = program.buffer(dtype=torch.int64)
        program.launch(_take_key, self.counters, keys)
        return keys

    def take_starts(self, count: int) -> np.ndarray:
        """Advance the first run by one use, which starts `count` new streams."""
        counter = self.counters[:1].cpu().numpy().view(np.uint64)
        starts = mix(mix(counter) + np.arange(count, dtype=np.uint64) * _LANE_STRIDE)
        self.counters[:1] = torch.from_numpy((counter + _WORD_STRIDE).view(np.int64))
        return starts.view(np.int64)

    @contextmanager
    def rewound_on_error(self) -> Iterator[None]:
        noted = self.counters.clone()
        try:
            yield
        except BaseException:
            self.counters.copy_(noted)
            raise

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Draws in here come from another stream, and leave this one where it is."""
        noted = self.counters.clone()
        try:
            self.counters.bitwise_not_()
            yield
        finally:
            self.counters.copy_(noted)

    def restart(self, generator: torch.Generator | None) -> None:
        """Start again from a caller's generator, which advances, or from the system's entropy."""
        if generator is None:
            starts = torch.from_numpy(_starts(None, len(self.counters)))
        elif isinstance(generator, torch.Generator):
            starts = torch.empty_like(self.counters, device=generator.device)
            starts.random_(-(2**63), None, generator=generator)
        else:
            raise ValueError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        self.counters.copy_(starts)


def generator_from(keys: Tensor) -> torch.Generator:
    """A torch generator for code of the user's, seeded from the keys of this use."""
    return torch.Generator(keys.device).manual_seed(int(keys[0]))


def numpy_generators(keys: Tensor) -> list[np.random.Generator]:
    """A NumPy generator for each run, for unbatched code of the user's."""
    return [np.random.default_rng(key % 2**64) for key in keys.tolist()]
