import numpy as np
import torch

from bayesband.backend.generators import plan_generators
from bayesband.backend.program import Program


def test_each_generator_is_numpys_for_its_key(rng, device):
    program = Program(40, device)
    keys = program.buffer(dtype=torch.int64)
    reseed = plan_generators(program, keys)
    for _ in range(2):
        seeds = [0, 1, -1, 2**32 - 1, 2**32, *rng.integers(-(2**63), 2**63, 35).tolist()]
        keys.copy_(torch.tensor(seeds))
        program.run()
        for own, seed in zip(reseed(), seeds, strict=True):
            assert (
                own.bit_generator.state == np.random.default_rng(seed % 2**64).bit_generator.state
            )
            own.random(dtype=np.float32)  # leaves half a word behind
