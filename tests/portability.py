"""Three checks of the CUDA path that need no card. Each changes its process, so runs in its own:

    NUMBA_ENABLE_CUDASIM=1 python tests/portability.py simulator [SCENARIO...]
    python tests/portability.py ptx [SCENARIO...]
    python tests/portability.py pretend [SCENARIO...]

The last line printed is JSON: the failures by scenario, and the routines that were reached.
"""

import copy
import gc
import json
import os
import sys
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from helpers import assert_close
from mistakes import MISTAKES
from scenarios import SCENARIOS
from torch.utils._pytree import tree_leaves

from bayesband.backend.arrays import CPU
from bayesband.backend.cpu import Tape, numba_type
from bayesband.backend.program import Program

_REPLAYS = 3
"""Of each routine in each scenario: the first, and the last ones."""
reached = set()


def name_of(code):
    return f"{code.co_filename.rpartition('bayesband' + os.sep)[2]}: {code.co_name}"


def _copied(launch):
    # One deep copy of all the arguments, so that views of one tensor stay views.
    return replace(launch, arguments=copy.deepcopy(launch.arguments))


def record(scenario):
    """(runs, launch before, launch after) for some of each routine's launches on the CPU."""
    records = {}

    def bind(program, launches):
        def run(repeats=1):
            # One pass through a loop shows its routines.
            for launch in [replace(each, closes_loop=None) for each in launches] * repeats:
                before = _copied(launch)
                Tape([launch], program.runs)()
                kept = records.setdefault((launch.routine, launch.layout), [])
                kept.append((program.runs, before, _copied(launch)))
                del kept[1 : 1 - _REPLAYS]

        return run

    with patch.object(Program, "_bind_launches", bind):
        scenario(CPU)
    return [launch for kept in records.values() for launch in kept]


@contextmanager
def _blaming(launch):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {name_of(launch.routine.__code__)}")
        raise


def assert_same(actual, expected):
    for pair in zip(*map(tree_leaves, (actual, expected)), strict=True):
        if torch.is_tensor(pair[0]) and not pair[0].is_floating_point():
            np.testing.assert_array_equal(*(tensor.cpu().numpy() for tensor in pair))
        else:
            assert_close(*pair, 1e-4 if getattr(pair[0], "dtype", 0) == torch.float32 else 1e-7)


def _run_backwards(launch, runs):
    """A card runs work items in any order, and the simulator nearly always in the CPU's."""
    from bayesband.backend.cuda import _device_view

    arguments = _device_view(launch.arguments)
    sys.setprofile(lambda frame, *_: reached.add(frame.f_code))
    try:
        for run, lane in reversed(list(np.ndindex(runs, launch.width))):
            launch.routine(*([run] if launch.lanes is None else [run, lane]), *arguments)
    finally:
        sys.setprofile(None)


def check_simulator(scenario):
    from numba import cuda

    from bayesband.backend.cuda import Kernels

    sys.setswitchinterval(1e-5)  # the simulator spins while it waits for its threads
    warnings.filterwarnings("ignore", "overflow")  # the random streams wrap round by design
    cuda.as_cuda_array = lambda tensor, sync: tensor.numpy()
    cuda.external_stream = lambda handle: 0
    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0)
    for runs, before, after in record(scenario):
        with _blaming(before):
            twin = _copied(before)
            Kernels([before], runs, torch.device("cuda", 0))()
            assert_same(before.arguments, after.arguments)
            _run_backwards(twin, runs)
            assert_same(twin.arguments, after.arguments)


_compiled = set()


def check_ptx(scenario):
    from numba import cuda, types

    from bayesband.backend.cuda import kernel_source

    # Only NVVM is installed. The driver and NVRTC would be asked for no more than this.
    cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    cuda.cudadrv.nvrtc.get_supported_ccs = lambda: [(9, 0)]
    cuda.cuda_paths._get_nvrtc_path = lambda: None
    for _, launch, _ in record(scenario):
        key = launch.routine, launch.layout, launch.lanes is not None
        if key in _compiled:
            continue
        signature = types.int64, types.int64, numba_type(launch.layout)
        with _blaming(launch):
            ptx, _ = cuda.compile_ptx(kernel_source(*key), signature, cc=(9, 0))
            assert ".entry" in ptx
            assert "NRT_" not in ptx, "a routine may not allocate"
        _compiled.add(key)


def check_pretend(scenario):
    from pretend_cuda import pretend_cuda

    expected = scenario(CPU)
    with pretend_cuda() as card:
        assert_same(scenario(card), expected)


def main(check, *names):
    scenarios = SCENARIOS | {name: m[0] for name, m in MISTAKES.items() if m[1] == check}
    failures = {}
    for name in names or scenarios:
        try:
            globals()[f"check_{check}"](scenarios[name])
        except Exception:
            failures[name] = traceback.format_exc(-4)
            print(name, failures[name], file=sys.stderr)
    print(json.dumps({"failures": failures, "reached": sorted(map(name_of, reached))}))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # compilers make many objects, and few cycles
    main(*sys.argv[1:])
