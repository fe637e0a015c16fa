"""Exact samplers for routines. Each takes a lane's state and returns (value, next state)."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, Bits, routine
from bayesband.backend.special import vector_exp
from bayesband.backend.streams import lane_state, next_bits, next_uniform, to_uniform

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
def next_normal(state: Bits) -> tuple[float, Bits]:
    while True:
        bits, state = next_bits(state)
        layer = np.int64(bits & np.uint64(_LAYERS - 1))
        x = (2.0 * to_uniform(bits) - 1.0) * _EDGES[layer]
        if abs(x) < _EDGES[layer + 1]:
            return x, state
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
def next_gamma(shape: float, state: Bits) -> tuple[float, Bits]:
    """Gamma(shape, 1) for shape >= 1, by the method of Marsaglia and Tsang."""
    d = shape - 1.0 / 3.0
    c_squared = 1.0 / (9.0 * d)
    c = math.sqrt(c_squared)
    while True:
        z, state = next_normal(state)
        u, state = next_uniform(state)
        root = 1.0 + c * z
        cube = root * root * root
        # The log of the acceptance ratio is at least -z^4 / (108 d min(root, 1)). This squeeze
        # tightens as the shape grows, so a well-observed arm almost never takes a logarithm.
        if (1.0 - u) * min(root, 1.0) * 12.0 > z * z * z * z * c_squared:
            return d * cube, state
        if root > 0.0 and math.log(u) < 0.5 * z * z + d * (1.0 - cube + math.log(cube)):
            return d * cube, state


@routine
def next_beta(a: float, b: float, state: Bits) -> tuple[float, Bits]:
    x, state = next_gamma(a if a >= 1.0 else a + 1.0, state)
    y, state = next_gamma(b if b >= 1.0 else b + 1.0, state)
    if a < 1.0 or b < 1.0:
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
def _fill_uniform(run: int, keys: Array, out: Array) -> None:
    out[run] = next_uniform(lane_state(keys, run, 0))[0]


def plan_normals(program: Program, keys: Tensor, count: int) -> Tensor:
    """Standard normal draws [runs, count]."""
    return program.map(_fill_normal, count, keys)


def plan_uniform(program: Program, keys: Tensor) -> Tensor:
    """One draw from (0, 1) per run."""
    out = program.buffer()
    program.launch(_fill_uniform, keys, out)
    return out
