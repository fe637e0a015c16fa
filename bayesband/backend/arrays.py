"""The boundary: users' values become checked arrays, numbers and devices."""

from __future__ import annotations

import importlib.util
import math
import operator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = Any
"""A list, a NumPy array, a pandas object or a tensor."""

CPU = torch.device("cpu")
LARGEST = 1e100
"""The largest magnitude of an input. Sums of squares of such values still fit a float64."""
MOST_NUMBERS = {"cpu": 1 << 28, "cuda": 1 << 30}
"""The most numbers in one tensor. A policy holds a handful of its largest."""
_BYTES_FOR_HUGE_PAGES = 1 << 22
_ALIGNMENT = 64
_PLAIN_TYPES = {list, np.ndarray, float, int}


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


def as_numbers(values: ArrayLike, name: str, are_ids: bool = False) -> np.ndarray:
    """Booleans, integers or floats on the host. May share memory with `values`.

    Only numbers that `are_ids` may come from a pandas Categorical.
    """
    if isinstance(values, Tensor):
        try:
            array = values.numpy()
        except (TypeError, RuntimeError):  # off the CPU, tracked by autograd, or bfloat16
            array = (values.double() if values.is_floating_point() else values).numpy(force=True)
    else:
        if type(values) not in _PLAIN_TYPES and not are_ids:
            _refuse_categories(values, name)
        try:
            array = np.asarray(values)
            if array.dtype.kind == "O":
                array = array.astype(np.float64)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
        # Converting drops the mask, and would bring back the values under it.
        if array is not values and isinstance(values, np.ndarray) and np.ma.is_masked(values):
            raise ValueError(f"{name} has masked entries; fill them or leave them out")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype.name} values")
    return array


def _refuse_categories(values: Any, name: str) -> None:
    is_table = hasattr(values, "iloc") and values.ndim == 2
    for column, dtype in (
        values.dtypes.items() if is_table else [(None, getattr(values, "dtype", 0))]
    ):
        if hasattr(dtype, "categories") and dtype.categories.dtype.kind != "b":
            where = f"column {column!r} of {name}" if is_table else name
            raise ValueError(
                f"{where} is categorical, so its values are no numbers; use pd.get_dummies for "
                "a column for each category, or .astype(float) if they are numbers after all"
            )


def padded(rows: Any, fill: float) -> Any:
    """A list of lists or arrays of different lengths as one array; anything else as it is."""
    if (
        not isinstance(rows, list | tuple)
        or not rows
        or not all(hasattr(r, "__len__") for r in rows)
    ):
        return rows
    rows = [as_numbers(row, "each row") for row in rows]
    if any(row.ndim == 0 or row.shape[:-1] != rows[0].shape[:-1] for row in rows):
        return rows
    lengths = np.array([row.shape[-1] for row in rows])
    check_size(shape := (len(rows), *rows[0].shape[:-1], int(lengths.max())), CPU)
    out = np.full(shape, fill, np.result_type(fill, *{row.dtype for row in rows if row.size}, int))
    for own, row in zip(out, rows, strict=True):
        own[..., : row.shape[-1]] = row
    return out


def describe_range(low: float, high: float) -> str:
    if low > -LARGEST and high < LARGEST:
        return f"in [{low:g}, {high:g}]"
    if low > -LARGEST:
        return f"at least {low:g}"
    return f"at most {high:g}" if high < LARGEST else "any real number"


def range_error(name: str, value: float, low: float, high: float) -> ValueError:
    if not math.isfinite(value):
        return ValueError(f"{name} must be finite, but got {'NaN' if math.isnan(value) else value}")
    if abs(value) > LARGEST:
        return ValueError(f"{name} must be at most {LARGEST:g} in magnitude, but got {value:g}")
    return ValueError(f"{name} must be {describe_range(low, high)}, but got {value!r}")


def as_finite(
    values: ArrayLike, name: str, low: float = -LARGEST, high: float = LARGEST
) -> np.ndarray:
    """Float64 values within [low, high]. May share memory with `values`."""
    array = as_numbers(values, name)
    check_size(array.shape, device_of(values))
    array = array.astype(np.float64, copy=False)
    if array.size and not low <= array.min() <= array.max() <= high:
        raise range_error(name, float(array[~((low <= array) & (array <= high))][0]), low, high)
    return array


def as_positive(values: ArrayLike, name: str) -> np.ndarray:
    array = as_finite(values, name)
    if array.size and array.min() < 1 / LARGEST:
        raise ValueError(f"{name} must be positive (1e-100 or more), but got {array.min():g}")
    return array


def as_scalar(value: ArrayLike, name: str, low: float = -LARGEST, high: float = LARGEST) -> float:
    array = as_finite(value, name, low, high)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}")
    return float(array.item())


def as_scale(value: ArrayLike, name: str) -> float:
    return as_scalar(as_positive(value, name), name)


def as_count(value: Any, name: str, least: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, but got {value!r}") from None
    if count < least or isinstance(value, bool):
        raise ValueError(f"{name} must be a whole number of at least {least}, but got {value}")
    return count


def as_indices(values: ArrayLike, name: str) -> np.ndarray:
    """Whole numbers on the host, not yet checked for range."""
    array = as_numbers(values, name, True)
    kind = array.dtype.kind
    if kind == "i":
        return array
    if kind == "b":
        raise ValueError(f"{name} must be indices, not a boolean mask")
    whole = np.isfinite(array) & (array == np.floor(array))
    if not whole.all():
        raise ValueError(f"{name} must be whole numbers, but got {array[~whole][0]}")
    if array.size and np.abs(array).max() >= 2.0**62:
        raise IndexError(f"{name} holds an index out of range: {np.abs(array).max()}")
    return array.astype(np.int64)


def check_arms(arms: np.ndarray, num_arms: int) -> None:
    """Raise unless every entry is an arm or the padding, -1."""
    outside = (arms < -1) | (arms >= num_arms)
    if outside.any():
        raise IndexError(f"arm {arms[outside][0]} is out of range for {num_arms} arms")


def as_mask(values: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans with `shape`, to which leading axes are broadcast."""
    array = as_numbers(values, name)
    if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name} must be a boolean mask, not indices or other numbers")
    if array.shape != shape:
        if array.shape[-1:] != shape[-1:]:
            raise ValueError(f"{name} has shape {array.shape}, but {shape} is needed")
        array = broadcast(array, shape, name)
    return array.astype(np.bool_, copy=False)


def broadcast(array: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, but {shape} is needed") from None
