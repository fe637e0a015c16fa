"""Turns users' values into checked arrays and numbers."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, MOST_NUMBERS, check_size, device_of, owned

ArrayLike = Any
"""A list, a NumPy array, a pandas object or a tensor."""
LARGEST = 1e100
"""The largest magnitude of an input. Sums of squares of such values still fit a float64."""
_PLAIN_TYPES = {list, np.ndarray, float, int}
_FLOAT64 = np.dtype(np.float64)
_FEW = 4096


def as_numbers(values: ArrayLike, name: str, are_ids: bool = False) -> np.ndarray:
    """Booleans, integers or floats on the host. May share memory with `values`.

    Only numbers that `are_ids` may come from a pandas Categorical.
    """
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values
    if isinstance(values, Tensor):
        try:
            array = values.numpy()
        except (TypeError, RuntimeError):  # off the CPU, tracked by autograd, or bfloat16
            array = (values.double() if values.is_floating_point() else values).numpy(force=True)
    else:
        if type(values) not in _PLAIN_TYPES:
            values = _dense(values, name) if is_sparse(values) else values
            if not are_ids:
                _refuse_categories(values, name)
        elif type(values) is list and values and is_sparse(values[0]):
            check_size((len(values), *values[0].shape), CPU)
            values = [as_numbers(part, name) for part in values]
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
        held = "text" if array.dtype.kind in "US" else f"{array.dtype.name} values"
        raise ValueError(f"{name} must hold real numbers, not {held}")
    return array


def is_sparse(values: object) -> bool:
    """Whether it is a SciPy sparse matrix or array."""
    return hasattr(type(values), "tocsr")


def _dense(values: Any, name: str) -> np.ndarray:
    if math.prod(values.shape) > (most := MOST_NUMBERS["cpu"]):
        shape = " x ".join(f"{n:,}" for n in values.shape)
        raise ValueError(
            f"{name} is sparse, but is needed in full: {shape} numbers, above the limit of "
            f"{most:,}; use fewer rows at a time, or fewer columns"
        )
    return values.toarray()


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
    is_small = type(values) is np.ndarray and values.size <= _FEW and values.dtype is _FLOAT64
    # One call in place of a minimum and a maximum, which would take much of a small live round.
    if is_small and low == -LARGEST and high == LARGEST and np.vdot(values, values) < LARGEST**2:
        return values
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


def check_arms(arms: np.ndarray, num_arms: int, least: int = -1) -> None:
    """Raise unless every entry is an arm or, by default, the padding, -1."""
    outside = (arms < least) | (arms >= num_arms)
    if outside.any():
        raise IndexError(f"arm {arms[outside][0]} is out of range for {num_arms} arms")


def arms_left(removed: ArrayLike, num_arms: int) -> list[int]:
    """The arms that stay, of which there must be one."""
    removed = list(removed) if isinstance(removed, set | frozenset) else removed
    arms = as_indices(removed, "arms").reshape(-1)
    check_arms(arms, num_arms, least=0)
    stays = np.ones(num_arms, bool)
    stays[arms] = False
    if not stays.any():
        raise ValueError("that would remove every arm; add the new ones first")
    return np.flatnonzero(stays).tolist()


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


class Range(NamedTuple):
    """The values that a part accepts or gives: an interval, or only its two ends."""

    low: float = -LARGEST
    high: float = LARGEST
    ends_only: bool = False

    @classmethod
    def between(cls, ends: ArrayLike, name: str) -> Range:
        """From a caller's (low, high), either of which may be infinite, or the set {0, 1}."""
        if isinstance(ends, cls):
            return ends
        if isinstance(ends, set | frozenset):
            return cls.between(sorted(ends), name)._replace(ends_only=True)
        ends = as_finite(as_numbers(ends, name).astype(float).clip(-LARGEST, LARGEST), name)
        if ends.shape != (2,) or ends[0] > ends[1]:
            raise ValueError(f"{name} must be (low, high), but is {ends.tolist()}")
        return cls(*ends.tolist())

    @classmethod
    def spanning(cls, values: np.ndarray) -> Range:
        """The set {0, 1} if `values` has no others, or else from its least to its greatest."""
        is_binary = ((values == 0) | (values == 1)).all()
        return BINARY if is_binary else cls(float(values.min()), float(values.max()))

    @property
    def of_means(self) -> Range:
        """Where the mean of several such values lies."""
        return self._replace(ends_only=False)

    def covers(self, other: Range) -> bool:
        if self.ends_only:
            return other == self
        return self.low <= other.low and other.high <= self.high

    def meet(self, other: Range) -> Range:
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Range(low, high, self.ends_only or other.ends_only)

    def check(self, values: np.ndarray, name: str) -> None:
        low, high = self.low, self.high
        fit = (
            (values == low) | (values == high)
            if self.ends_only
            else (values >= low) & (values <= high)
        )
        if not fit.all():
            raise self.error(name, float(values[~fit][0]))

    def error(self, name: str, value: float) -> ValueError:
        if self.ends_only and abs(value) <= LARGEST:
            return ValueError(f"{name} must be {self}, but got {value!r}")
        return range_error(name, value, self.low, self.high)

    def __str__(self) -> str:
        if self.ends_only:
            return f"{self.low:g} or {self.high:g}"
        return describe_range(self.low, self.high)


REAL = Range()
NON_NEGATIVE = Range(0.0)
UNIT = Range(0.0, 1.0)
BINARY = Range(0.0, 1.0, ends_only=True)


def as_rounds(array: np.ndarray, batch_shape: tuple[int, ...], name: str) -> np.ndarray:
    """[K], [..., K] or a log [N, ..., K], as [runs, N, K]."""
    if array.ndim <= 1 and not batch_shape:
        return array.reshape(1, 1, array.size)
    if array.ndim <= 1:
        array = np.broadcast_to(array, (*batch_shape, array.size))
    if array.shape[:-1] == batch_shape:
        array = array[None]
    if array.shape[1:-1] != batch_shape:
        one_round = ", ".join([*map(str, batch_shape), "K"])
        raise ValueError(
            f"{name} has shape {array.shape}, but [{one_round}] is needed, "
            f"or [N, {one_round}] for a log of N rounds"
        )
    runs = int(np.prod(batch_shape))
    return array.reshape(len(array), runs, array.shape[-1]).swapaxes(0, 1)


def as_weights(weights: ArrayLike | None, num_arms: int) -> Tensor | None:
    """Known multipliers [L], checked. A negative one would turn optimism into pessimism."""
    if weights is None:
        return None
    weights = as_finite(weights, "weights", low=0)
    if weights.shape != (num_arms,):
        raise ValueError(f"weights has shape {weights.shape}, for {num_arms} arms")
    return owned(weights, CPU)
