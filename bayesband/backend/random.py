"""Counter-based random streams, the same on every device and under any number of threads.

A run's stream is a counter that starts from (seed, purpose, run). Each use in a program takes the
next key from it. Within a use, word `i` of lane `lane` is `mix(key + lane * A + i * B)`, so lanes
need no shared state. `mix` is the SplitMix64 finaliser.

With `hasty`, a sampler gives NaN unless its first proposal passes its cheapest test. It then has no
loop, so a loop around it can be vectorised. Any other result is the one that it gives anyway.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import check_size, owned
from bayesband.backend.copying import ByValue
from bayesband.backend.numerics import vector_exp
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, Bits, routine

POLICY, WORLD = 0, 1
"""Purposes: one seed gives a policy and its world unrelated streams."""

Rng = tuple[Array, int, bool]
"""What `bb.scalar` draws from: the arms' states, one arm, and whether to be hasty."""
FAILED = 0
"""The state of an arm once a hasty draw has failed."""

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


class ShardSeed(int):
    """The seed of a study, for its runs from `first_run` on. It passes for the seed itself."""

    first_run: int

    def __new__(cls, seed: int, first_run: int = 0) -> ShardSeed:
        self = super().__new__(cls, seed)
        self.first_run = first_run
        return self

    @classmethod
    def first_run_of(cls, seed: int | None) -> int:
        return seed.first_run if isinstance(seed, cls) else 0


def _starts(entropy: int | list[int] | None, runs: int, first: int = 0) -> np.ndarray:
    root = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    return mix(root + np.arange(first, first + runs, dtype=np.uint64) * _LANE_STRIDE).view(np.int64)


class Stream(ByValue):
    """One random stream per run. With `seed=None` it starts from the system's entropy."""

    def __init__(
        self, seed: int | None, runs: int, device: torch.device, purpose: int = POLICY
    ) -> None:
        entropy = None if seed is None else [purpose, int(seed)]
        check_size((runs,), device)
        self.counters = owned(_starts(entropy, runs, ShardSeed.first_run_of(seed)), device)
        self.is_used = False

    def _saved_state(self) -> dict[str, Tensor]:
        return {"counters": self.counters}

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
            self.counters.copy_(torch.from_numpy(_starts(None, len(self.counters))))
        elif not isinstance(generator, torch.Generator):
            raise ValueError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        elif (
            starts := self.counters.to(generator.device).random_(
                -(2**63), None, generator=generator
            )
        ) is not self.counters:
            self.counters.copy_(starts)


# The ziggurat of Marsaglia and Tsang (2000) with 256 layers of equal area.
_LAYERS = 256
_TAIL_START = 3.6541528853610088


def _layer_edges() -> np.ndarray:
    height = math.exp(-0.5 * _TAIL_START**2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    edges = [area / height, _TAIL_START]
    for _ in range(_LAYERS - 2):
        height += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(height)))
    return np.array([*edges, 0.0])


_EDGES = _layer_edges()
_HEIGHTS = np.exp(-0.5 * _EDGES**2)

# The same for the exponential distribution.
_EXPONENTIAL_TAIL = 7.69711747013104972


def _exponential_edges() -> np.ndarray:
    height = math.exp(-_EXPONENTIAL_TAIL)
    area = (_EXPONENTIAL_TAIL + 1.0) * height
    edges = [area / height, _EXPONENTIAL_TAIL]
    for _ in range(_LAYERS - 2):
        height += area / edges[-1]
        edges.append(-math.log(height))
    return np.array([*edges, 0.0])


_STEPS = _exponential_edges()
_RISES = np.exp(-_STEPS)


@routine
def next_exponential(state: Bits) -> tuple[float, Bits]:
    offset = 0.0
    while True:
        bits, state = next_bits(state)
        layer = np.int64(bits & np.uint64(_LAYERS - 1))
        x = to_uniform(bits) * _STEPS[layer]
        if x < _STEPS[layer + 1]:
            return offset + x, state
        if layer == 0:  # the tail is the whole distribution again, shifted
            offset += _EXPONENTIAL_TAIL
            continue
        u, state = next_uniform(state)
        if _RISES[layer] + u * (_RISES[layer + 1] - _RISES[layer]) < vector_exp(-x):
            return offset + x, state


@routine
def next_normal(state: Bits, hasty: bool = False) -> tuple[float, Bits]:
    while True:
        bits, state = next_bits(state)
        layer = np.int64(bits & np.uint64(_LAYERS - 1))
        x = (2.0 * to_uniform(bits) - 1.0) * _EDGES[layer]
        if abs(x) < _EDGES[layer + 1]:
            return x, state
        if hasty:
            return math.nan, state
        u, state = next_uniform(state)
        if layer == 0:
            while True:
                excess = -math.log(u) / _TAIL_START
                u, state = next_uniform(state)
                if -2.0 * math.log(u) > excess * excess:
                    return math.copysign(_TAIL_START + excess, x), state
                u, state = next_uniform(state)
        if _HEIGHTS[layer] + u * (_HEIGHTS[layer + 1] - _HEIGHTS[layer]) < math.exp(-0.5 * x * x):
            return x, state


@routine
def next_gamma(shape: float, state: Bits, hasty: bool = False) -> tuple[float, Bits]:
    """Gamma(shape, 1) for shape >= 1, by the method of Marsaglia and Tsang."""
    d = shape - 1.0 / 3.0
    c_squared = 1.0 / (9.0 * d)
    c = math.sqrt(c_squared)
    while True:
        z, state = next_normal(state, hasty)
        u, state = next_uniform(state)
        root = 1.0 + c * z
        cube = root * root * root
        # The log of the acceptance ratio is at least -z^4 / (108 d min(root, 1)). This squeeze
        # tightens as the shape grows, so a well-observed arm almost never takes a logarithm.
        if (1.0 - u) * min(root, 1.0) * 12.0 > z * z * z * z * c_squared:
            return d * cube, state
        if hasty:
            return math.nan, state
        if root > 0.0 and math.log(u) < 0.5 * z * z + d * (1.0 - cube + math.log(cube)):
            return d * cube, state


@routine
def next_beta(a: float, b: float, state: Bits, hasty: bool = False) -> tuple[float, Bits]:
    x, state = next_gamma(a if a >= 1.0 else a + 1.0, state, hasty)
    y, state = next_gamma(b if b >= 1.0 else b + 1.0, state, hasty)
    if a < 1.0 or b < 1.0:
        if hasty:
            return math.nan, state
        # Gamma(a) is Gamma(a + 1) U^(1/a). Both powers can underflow, so take only their ratio.
        u, state = next_uniform(state)
        v, state = next_uniform(state)
        exponent = (math.log(v) / b if b < 1.0 else 0.0) - (math.log(u) / a if a < 1.0 else 0.0)
        y *= math.exp(min(exponent, 700.0))
    return x / (x + y), state


@routine
def _fill_normal(run: int, lane: int, keys: Array, out: Array) -> None:
    out[run, lane] = next_normal(lane_state(keys, run, lane))[0]


@routine
def _fill_uniform(run: int, lane: int, keys: Array, out: Array) -> None:
    out[run, lane] = next_uniform(lane_state(keys, run, lane))[0]


def plan_normals(program: Program, keys: Tensor, count: int) -> Tensor:
    """Standard normal draws [runs, count]."""
    return program.map(_fill_normal, count, keys)


def plan_uniforms(program: Program, keys: Tensor, count: int) -> Tensor:
    """Draws from (0, 1), [runs, count]."""
    return program.map(_fill_uniform, count, keys)
