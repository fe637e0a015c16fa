"""Users' own names for things that are numbered inside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.validation.alignment import Axis, as_label, by_last
from bayesband.validation.arrays import as_numbers, padded
from bayesband.validation.cells import lookalikes


def as_list(values: Iterable[Any]) -> list[Any]:
    """With Python's own numbers and strings in place of those of NumPy, pandas and torch."""
    if hasattr(values, "columns"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "M" and values.ndim == 1:
        import pandas as pd

        values = pd.Index(values)  # NumPy would list nanoseconds as whole numbers
    return values.tolist() if hasattr(values, "tolist") else list(map(as_label, values))


def are_numbers(names: Iterable[Hashable]) -> bool:
    return all(type(name) is int and 0 <= name < 2**63 for name in names)


class Labels:
    """Thing i has the distinct label `names[i]`. `missing` starts the error for an unknown one.

    Labels that are all whole numbers from 0 up come out as tensors, padded with -1. Others come out
    as lists, which need no padding.
    """

    def __init__(self, names: tuple[Hashable, ...], missing: str) -> None:
        self.names, self._missing = names, missing
        self.are_numbers = are_numbers(names)

    def __contains__(self, label: Any) -> bool:
        try:
            return label in self._places
        except TypeError:
            return False

    def index(self, label: Hashable) -> int:
        try:
            return self._places[as_label(label)]
        except (KeyError, TypeError):
            doubt = lookalikes([label], self.names)
            if alike := [name for name in self.names if str(name) == str(label)]:
                doubt = f"there is {alike[0]!r}, of the type {type(alike[0]).__name__}"
            raise KeyError(f"{self._missing} {label!r}" + f"; {doubt}" * bool(doubt)) from None

    def indices(self, labels: Any) -> np.ndarray:
        """[..., K] from one label or nested collections of them. Short rows are padded with -1."""
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            labels = [labels]
        elif isinstance(labels, np.ndarray | Tensor) and labels.ndim != 1:
            array = labels.numpy(force=True) if isinstance(labels, Tensor) else labels
            return self.indices(array.reshape(-1)).reshape(array.shape or 1)
        labels = as_list(labels)
        if labels and type(labels[0]) is bool and bool not in map(type, self.names):
            raise ValueError("labels are needed here, not a boolean mask")
        try:
            return np.fromiter(map(self._places.__getitem__, labels), np.int64, len(labels))
        except (KeyError, TypeError):
            pass
        if not all(isinstance(row, Iterable) and not isinstance(row, str) for row in labels):
            return np.array([-1 if self._pads(one) else self.index(one) for one in labels])
        if all(isinstance(row, tuple) for row in labels) and tuple in map(type, self.names):
            return np.array([self.index(one) for one in labels])
        return padded([self.indices(row) for row in labels], -1)

    def named(self, indices: Tensor) -> Any:
        """The labels of `indices` [..., K]."""
        if self.are_numbers:
            return torch.from_numpy(self._numbers[indices.numpy(force=True)]).to(indices.device)
        return self.listed(indices)

    def listed(self, indices: Tensor) -> list[Any]:
        """The labels of `indices` [..., K] as nested lists, without the padding."""
        if indices.dim() > 1:
            return [self.listed(row) for row in indices.cpu()]
        return [self.names[index] for index in indices.tolist() if index >= 0]

    def amounts(self, table: Tensor) -> Any:
        """Amounts [..., L] as dicts from the labels, in nested lists."""
        if table.dim() > 1:
            return [self.amounts(row) for row in table]
        return dict(zip(self.names, table.tolist(), strict=True))

    def mask(self, chosen: Any, name: str) -> np.ndarray:
        """Booleans [..., L], from such a mask or from the labels that it would allow."""
        is_listing = hasattr(chosen, "iloc") and chosen.ndim == 1 and not self._is_mask(chosen)
        chosen = chosen if is_listing else by_last(chosen, self.axis, name)
        if self._is_mask(chosen):
            return as_numbers(chosen, name)
        indices = self.indices(chosen)
        mask = np.zeros((*indices.shape[:-1], len(self.names) + 1), bool)
        np.put_along_axis(mask, indices, True, -1)
        return mask[..., :-1]

    def _is_mask(self, values: Any) -> bool:
        try:
            array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        except ValueError:  # rows of different lengths
            return False
        # No list of labels repeats 0 and 1.
        is_wide = array.dtype.kind in "iuf" and array.shape[-1:] == (len(self.names),)
        are_bits = is_wide and bool(((array == 0) | (array == 1)).all())
        return array.dtype.kind == "b" or (are_bits and not self._places.keys() <= {0, 1})

    def _pads(self, label: Any) -> bool:
        is_minus_one = isinstance(label, int | float) and label == -1 and -1 not in self._places
        return label is None or is_minus_one

    @cached_property
    def axis(self) -> Axis:
        return Axis(self.names)

    @cached_property
    def _places(self) -> dict[Hashable, int]:
        return self.axis.places

    @cached_property
    def _numbers(self) -> np.ndarray:
        return np.array([*self.names, -1], dtype=np.int64)


def as_ordered(labels: Iterable[Any]) -> list[Any]:
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise ValueError(f"labels must be a list in the arms' order, not {type(labels).__name__}")
    return as_list(labels)


def as_labels(labels: Iterable[Any], num_arms: int) -> Labels:
    names = tuple(as_ordered(labels))
    if len(names) != num_arms:
        raise ValueError(f"there are {len(names):,} labels, for {num_arms:,} arms")
    try:
        repeated = [name for name, count in Counter(names).items() if count > 1]
    except TypeError as error:
        raise ValueError(f"labels must be hashable: {error}") from None
    if repeated:
        raise ValueError(f"the label {repeated[0]!r} is used for two arms")
    if any(name is None or (isinstance(name, float) and np.isnan(name)) for name in names):
        raise ValueError("a label is missing (None or NaN)")
    return Labels(names, "no arm has the label")
