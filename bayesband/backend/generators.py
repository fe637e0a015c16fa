"""NumPy and torch generators for users' code, seeded from a stream's keys in every round."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, Bits, routine

# Building a NumPy generator takes 10 microseconds, and setting its state one. So the state that
# `default_rng(key)` would start in is computed here, with the constants of SeedSequence and PCG64.
_POOL_START, _POOL_FACTOR = np.uint64(0x43B0D7E5), np.uint64(0x931E8875)
_WORD_START, _WORD_FACTOR = np.uint64(0x8B51F9DD), np.uint64(0x58F38DED)
_LEFT_FACTOR, _RIGHT_FACTOR = np.uint64(0xCA01F9DD), np.uint64(0x4973F715)
_PCG_FACTOR = 0x2360ED051FC65DA44385DF649FCCF645
_LOW_32, _LOW_128 = np.uint64(2**32 - 1), 2**128 - 1


@routine
def _fold(word: Bits) -> Bits:
    return np.int64((word & _LOW_32) ^ ((word & _LOW_32) >> np.uint64(16)))


@routine
def _hash(word: Bits, salt: Bits, factor: Bits) -> tuple[Bits, Bits]:
    return _fold((np.uint64(word) ^ salt) * (salt * factor)), salt * factor


@routine
def _seed_words(run: int, keys: Array, use: int, pool: Array, words: Array) -> None:
    """`SeedSequence(key).generate_state(8)`."""
    key, salt = keys[run] ^ use, _POOL_START
    for i in range(4):
        pool[run, i], salt = _hash(key >> 32 * i if i < 2 else 0, salt, _POOL_FACTOR)
    for source in range(4):
        for i in range(4):
            if i != source:
                word, salt = _hash(pool[run, source], salt, _POOL_FACTOR)
                own = np.uint64(pool[run, i])
                pool[run, i] = _fold(_LEFT_FACTOR * own - _RIGHT_FACTOR * np.uint64(word))
    salt = _WORD_START
    for i in range(8):
        words[run, i], salt = _hash(pool[run, i % 4], salt, _WORD_FACTOR)


def plan_generators(
    program: Program, keys: Tensor, use: int = 0
) -> Callable[[], list[np.random.Generator]]:
    """For a host step: what gives each run's `np.random.default_rng(key)`, for `keys` [runs].

    Another `use` gives unrelated generators for the same keys.
    """
    words = Port(program.buffer(8, dtype=torch.uint32))
    program.launch(_seed_words, keys, use, program.buffer(4, dtype=torch.int64), words.tensor)
    rngs: list[np.random.Generator] = []
    pcg: dict[str, int] = {}
    state = {"bit_generator": "PCG64", "state": pcg, "has_uint32": 0, "uinteger": 0}

    def reseed() -> list[np.random.Generator]:
        if not rngs:
            rngs.extend([np.random.default_rng((key ^ use) % 2**64) for key in keys.tolist()])
        for rng, (a, b, c, d) in zip(rngs, words.on_host().view(np.uint64).tolist(), strict=True):
            pcg["inc"] = step = (c << 65 | d << 1 | 1) & _LOW_128
            pcg["state"] = ((step + (a << 64 | b)) * _PCG_FACTOR + step) & _LOW_128
            rng.bit_generator.state = state
        return rngs

    return reseed


def plan_torch_generator(keys: Tensor) -> Callable[[], torch.Generator]:
    """For a host step: what gives one generator for the whole batch."""
    generator, port = torch.Generator(keys.device), Port(keys)
    return lambda: generator.manual_seed(int(port.on_host()[0]))
