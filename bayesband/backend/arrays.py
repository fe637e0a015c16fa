"""Tensors and devices: allocation within the size limit, and copies."""

from __future__ import annotations

import importlib.util
import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
MOST_NUMBERS = {"cpu": 1 << 28, "cuda": 1 << 30}
"""The most numbers in one tensor. A policy holds a handful of its largest."""
_BYTES_FOR_HUGE_PAGES = 1 << 22
_ALIGNMENT = 64


def check_size(shape: tuple[int, ...], device: torch.device) -> None:
    if math.prod(shape) > MOST_NUMBERS[device.type]:
        raise ValueError(
            f"this needs an array of {' x '.join(f'{n:,}' for n in shape)} numbers, above the "
            f"limit of {MOST_NUMBERS[device.type]:,}; use fewer runs, arms or draws at a time"
        )


def allocate(
    shape: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype = torch.float64,
    fill: float = 0,
) -> Tensor:
    check_size(shape, device)
    # State made in a caller's inference mode could not be updated outside it.
    with torch.inference_mode(False):
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _BYTES_FOR_HUGE_PAGES:
            return torch.full(shape, fill, dtype=dtype, device=device)
        # NumPy asks for huge pages and torch does not; they are quicker to fill and to scan.
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        tensor = torch.from_numpy(aligned).view(dtype).view(shape)
        return tensor.fill_(fill) if fill else tensor


def as_tensor(values: np.ndarray) -> Tensor:
    """A view where torch can share the memory, otherwise a copy."""
    is_shareable = values.flags.carray and min(values.strides, default=0) >= 0
    return torch.from_numpy(values if is_shareable else np.array(values, order="C"))


def owned(values: np.ndarray | Tensor, device: torch.device, runs: int | None = None) -> Tensor:
    """A contiguous copy on `device`; with `runs`, a leading axis of 1 is repeated that often."""
    if isinstance(values, np.ndarray):
        values = as_tensor(values)
    shape = tuple(values.shape) if runs is None else (runs, *values.shape[1:])
    return allocate(shape, device, values.dtype).copy_(values)


def as_device(device: str | torch.device) -> torch.device:
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}") from None
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device.type!r}")
    refuse_forked_cuda()
    if reason := _why_not_cuda():
        raise ValueError(f"CUDA was asked for, but {reason}")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no {device}: torch finds {torch.cuda.device_count()} devices")
    return torch.device("cuda", index)


def refuse_forked_cuda() -> None:
    """Raise in a process whose parent had started CUDA, which does not survive a fork."""
    # Torch has no public test for this.
    if getattr(torch.cuda, "_is_in_bad_fork", bool)():
        raise ValueError(
            "CUDA cannot be used in a process that was forked after CUDA had started; start "
            "workers by 'spawn', as in ProcessPoolExecutor(4, multiprocessing.get_context('spawn'))"
        )


def _why_not_cuda() -> str | None:
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "this build of torch has no CUDA support; use 'cpu', or install a CUDA build"
        return "torch finds no CUDA device; use 'cpu'"
    if importlib.util.find_spec("numba_cuda") is None:
        return "numba-cuda is missing; install bayesband with its 'cuda' extra"
    from numba import cuda

    with suppress(RuntimeError):  # which is how a library that cannot be loaded may be reported
        if cuda.is_available():
            return None
    # Torch's wheels bring the other CUDA libraries that numba-cuda needs, but not its compiler.
    extra = f"numba-cuda[cu{str(torch.version.cuda).split('.')[0]}]"
    return f"numba-cuda finds no driver or no NVVM compiler; pip install '{extra}'"


def device_of(*values: object) -> torch.device:
    """The device of the first tensor among `values` that is off the CPU, or else the CPU."""
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu:
            return as_device(value.device)
    return CPU
