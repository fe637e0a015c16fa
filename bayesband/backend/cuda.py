"""Runs launches as CUDA kernels on torch's current stream, one thread per work item."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import cuda

from bayesband.backend.arrays import refuse_forked_cuda
from bayesband.backend.compile_cache import compile_cached
from bayesband.backend.routine import Launch, entry_name, rebind, translate

# numba-cuda 0.30 looks this name up as it loads its compiler, and NumPy 2.5 no longer has it.
if "row_stack" not in vars(np):
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

_LARGEST_BLOCK = 128
_BLOCKS_TO_FILL_A_CARD = 1024
# Torch allows one capture at a time in a process.
_CAPTURE_LOCK = threading.Lock()

# The templates below see this under another value; see `rebind`.
body: Any = None

_kernels: dict[tuple[str, object], Any] = {}
# To destroy a graph during a capture spoils the capture, so graphs are owned here and not by their
# users, whom the collector may free at any time.
_graphs: dict[object, torch.cuda.CUDAGraph] = {}
_finished: list[object] = []


def _run_kernel(items: int, lanes: int, arguments: Any) -> None:
    item = cuda.grid(1)
    if item < items:
        body(item, *arguments)


def _lanes_kernel(items: int, lanes: int, arguments: Any) -> None:
    item = cuda.grid(1)
    if item < items:
        run = item // lanes
        body(run, item - run * lanes, *arguments)


def _jit(function: Any, reorders_sums: bool, checks_bounds: bool) -> Any:
    return cuda.jit(device=True)(function)


def kernel_source(function: Any, layout: tuple[Any, ...], has_lanes: bool) -> Any:
    """The uncompiled kernel `(items, lanes, arguments)` for a routine."""
    template = _lanes_kernel if has_lanes else _run_kernel
    name = entry_name(function, layout, has_lanes)
    return rebind(template, name, body=translate(function, _jit))


def _kernel(launch: Launch, arguments: tuple[Any, ...]) -> Any:
    """Compiled now and not by its first launch, so that a damaged cache can be rebuilt."""
    kind = launch.routine, launch.layout, launch.lanes is not None
    signature = tuple(map(numba.typeof, arguments))
    key = entry_name(*kind), signature
    if key not in _kernels:
        kernel = compile_cached(kernel_source(*kind), partial(_compiler, signature))
        _kernels.setdefault(key, kernel)
    return _kernels[key]


def _compiler(signature: tuple[Any, ...], cache: bool) -> Callable[[Any], Any]:
    def compile_kernel(source: Any) -> Any:
        kernel = cuda.jit(cache=cache)(source)
        if hasattr(kernel, "compile"):  # the simulator's kernels stay Python
            kernel.compile(signature)
        return kernel

    return compile_kernel


def _device_view(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_device_view, argument))
    if isinstance(argument, torch.Tensor):
        # Everything runs on torch's stream, so Numba has nothing to wait for.
        return cuda.as_cuda_array(argument, sync=False)
    return argument


class Kernels:
    """Consecutive launches, bound to their tensors."""

    def __init__(self, launches: Sequence[Launch], runs: int, device: torch.device) -> None:
        self._device = device
        self._calls = []
        self._configured: dict[int, list[Any]] = {}
        with cuda.gpus[device.index]:
            for launch in launches:
                items = runs * launch.width
                # Threads of one warp wait for each other's branches, so while the card has room,
                # whole-run routines (searches, heaps) get a warp each.
                block = _LARGEST_BLOCK
                if launch.width == 1:
                    block = min(block, -(-items // _BLOCKS_TO_FILL_A_CARD))
                arguments = (items, launch.width, _device_view(launch.arguments))
                kernel = _kernel(launch, arguments)
                self._calls.append((kernel, -(-items // block), block, arguments))

    def _configure(self, handle: int) -> list[Any]:
        stream = cuda.external_stream(handle)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Grid size")
            return [kernel[grid, block, stream] for kernel, grid, block, _ in self._calls]

    def __call__(self, repeats: int = 1) -> None:
        refuse_forked_cuda()
        handle = torch.cuda.current_stream(self._device).cuda_stream
        with cuda.gpus[self._device.index]:
            if handle not in self._configured:
                self._configured[handle] = self._configure(handle)
            for _ in range(repeats):
                for configured, call in zip(self._configured[handle], self._calls, strict=True):
                    configured(*call[-1])


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record `step` as a CUDA graph, without running it, and return what replays it."""
    key = object()

    def replay() -> None:
        _graphs[key].replay()

    _graphs[key] = torch.cuda.CUDAGraph()
    weakref.finalize(replay, _retire, key).atexit = False
    # By default, CUDA calls of other threads would spoil the capture.
    options: Any = {"stream": torch.cuda.Stream(device), "capture_error_mode": "thread_local"}
    with (
        _CAPTURE_LOCK,
        _collector_paused(),
        torch.cuda.device(device),
        torch.cuda.graph(_graphs[key], **options),
    ):
        step()
    _destroy_finished()
    return replay


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold a user's own graph, or memory whose release calls the driver."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _retire(key: object) -> None:
    _finished.append(key)
    _destroy_finished()


def _destroy_finished() -> None:
    """Does nothing during a capture, be it ours or the user's; a later call catches up."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    if _CAPTURE_LOCK.acquire(blocking=False):
        try:
            while _finished:
                del _graphs[_finished.pop()]
        finally:
            _CAPTURE_LOCK.release()
