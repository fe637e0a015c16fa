"""Gains: what each item would add to an episode, given the picks so far, if its state were 1."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, check_size, owned
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.base import Named
from bayesband.validation.alignment import Axis, by_rows, with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_finite, as_mask, as_numbers

GainFunction = Callable[[np.ndarray, np.ndarray], ArrayLike]

_REMEMBERED_NUMBERS = 1 << 22
_MOST_REMEMBERED = 1 << 15


class Picks(NamedTuple):
    """An episode so far, both [runs, K]. Items are padded with -1."""

    items: Tensor
    states: Tensor

    @classmethod
    def empty(cls, program: Program, k: int) -> Picks:
        return cls(program.buffer(k, dtype=torch.int64, fill=-1), program.buffer(k))


class Gain(Named, ABC):
    num_items: int

    @abstractmethod
    def plan(self, program: Program, picks: Picks) -> Tensor:
        """The gains [runs, L]. A program that asks again for the same picks reuses the tensor."""


@routine
def _found(picks: tuple[Array, Array], run: int, slot: int) -> int:
    return picks[0][run, slot] if picks[1][run, slot] > 0.0 else -1


@routine
def _follow_coverage(
    run: int, picks: tuple[Array, Array], cover: tuple[Array, ...], memo: tuple[Array, ...]
) -> None:
    """`memo` holds the gains once the items in `applied` are found; only new finds cost work."""
    item_starts, elements, element_starts, owners, weights, totals = cover
    gains, covered, applied = memo[0][run], memo[1][run], memo[2][run]
    is_stale = False
    for slot in range(applied.shape[0]):
        if applied[slot] >= 0 and applied[slot] != _found(picks, run, slot):
            is_stale = True
    if is_stale:
        for item in range(gains.shape[0]):
            gains[item] = totals[item]
        for element in range(covered.shape[0]):
            covered[element] = False
    for slot in range(applied.shape[0]):
        item = _found(picks, run, slot)
        if item >= 0 and (is_stale or applied[slot] < 0):
            for place in range(item_starts[item], item_starts[item + 1]):
                element = elements[place]
                if not covered[element]:
                    covered[element] = True
                    for owner in range(element_starts[element], element_starts[element + 1]):
                        gains[owners[owner]] -= weights[element]
        applied[slot] = item


class CoverageGain(Gain):
    """The marginal gain of weighted coverage, for `AdaptiveSubmodular`.

    An item gains the weight of the elements that it covers and that no found item does. An item is
    found when it has been picked and its state is 1.

    Args:
        covers: [L, M], 1 where an item covers an element and otherwise 0.
        weights: [M], each element's worth, at least 0. By default all are 1.
    """

    _argument_by_arm = "covers", 0

    def __init__(self, covers: ArrayLike, weights: ArrayLike | None = None) -> None:
        self._arm_names = Axis.of_rows(covers)
        _, (covers, weights) = with_shared_axis(covers=covers, weights=weights)
        covers = as_numbers(covers, "covers")
        if covers.ndim != 2 or covers.size == 0:
            raise ValueError(f"covers must be [items, elements], but has shape {covers.shape}")
        check_size(covers.shape, CPU)
        covers = as_mask(covers, "covers", covers.shape)
        self.num_items, num_elements = covers.shape
        weights = as_finite(np.ones(num_elements) if weights is None else weights, "weights", low=0)
        if weights.shape != (num_elements,):
            raise ValueError(f"weights has shape {weights.shape}, for {num_elements} elements")
        self.covers, self.weights = owned(covers, CPU), owned(weights, CPU)

        # Elements that the same items cover count as one.
        packed = np.ascontiguousarray(np.packbits(covers, axis=0).T)
        kinds = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, firsts, kind = np.unique(kinds, return_index=True, return_inverse=True)
        covers, weights = covers[:, firsts], np.bincount(kind, weights)
        # On this grid all sums are exact, so a gain falls to exactly 0 in any order of finds.
        unit = 2 * np.spacing(weights.sum())
        weights = np.round(weights / unit) * unit
        totals = np.einsum("ij,j", covers, weights)  # unlike @, with no copy of `covers` as floats
        self._cover = *_by_row(covers), *_by_row(covers.T), weights, totals

    def plan(self, program: Program, picks: Picks) -> Tensor:
        cover = program.once(self, lambda: tuple(map(program.constant, self._cover)))

        def new_memo() -> tuple[Tensor, ...]:
            return (
                program.buffer(self.num_items).copy_(cover[-1]),
                program.buffer(len(cover[-2]), dtype=torch.bool),
                program.buffer(picks.items.shape[1], dtype=torch.int64, fill=-1),
            )

        memo = program.once((self, id(picks.items)), new_memo)
        program.launch(_follow_coverage, picks, cover, memo)
        return memo[0]

    def __repr__(self) -> str:
        return f"CoverageGain({self.num_items:,} items, {len(self.weights):,} elements)"


def _by_row(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each row starts among the columns of the true entries, and those columns."""
    return np.append(0, np.cumsum(matrix.sum(1))), np.ascontiguousarray(np.nonzero(matrix)[1])


class FunctionGain(Gain):
    """Runs `function(items, states)` on the host. With `remember`, once for each history."""

    def __init__(self, function: GainFunction, num_items: int, remember: bool) -> None:
        self.function, self.num_items, self.remember = function, num_items, remember

    def plan(self, program: Program, picks: Picks) -> Tensor:
        size = min(_REMEMBERED_NUMBERS // self.num_items, _MOST_REMEMBERED) * self.remember
        evaluate = program.once(self, lambda: lru_cache(size)(self._evaluate))
        out = program.once((self, id(picks.items)), lambda: Port(program.buffer(self.num_items)))
        ports = [Port(tensor) for tensor in picks]

        def consult() -> None:
            items, states = (port.on_host() for port in ports)
            codes = (2 * items + (states > 0) * (items >= 0)).tolist()
            out.write(np.array([evaluate(tuple(history)) for history in codes]))

        program.host(consult)
        return out.tensor

    def _evaluate(self, history: tuple[int, ...]) -> np.ndarray:
        """`history` holds 2 item + state for each pick, and is negative at the padding."""
        items, states = np.divmod(np.array([code for code in history if code >= 0], np.int64), 2)
        names = self._arm_names or Axis.positions(self.num_items)
        gains = as_numbers(
            by_rows(self.function(items.copy(), states), names, "gains"), "gains"
        ).astype(np.float64)
        if gains.shape != (self.num_items,):
            raise ValueError(
                f"the gain function gave the shape {gains.shape}, for {self.num_items} items"
            )
        gains[items] = 0.0
        # A difference of two equal sums may round to just below 0.
        gains[(gains < 0) & (gains > -1e-9 * max(gains.max(), 1.0))] = 0.0
        return as_finite(gains, "gains", low=0)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_gain(
    gain: Gain | GainFunction, num_items: int, names: Axis | None = None, remember: bool = False
) -> Gain:
    if isinstance(gain, Gain):
        if gain.num_items != num_items:
            raise ValueError(f"{gain!r} does not fit {num_items} items")
        return gain
    if isinstance(gain, type) or not callable(gain):
        raise ValueError(
            "gain must be a function gain(items, states) or a CoverageGain, "
            f"not a {type(gain).__name__}"
        )
    own = FunctionGain(gain, num_items, remember)
    own._arm_names = names
    return own
