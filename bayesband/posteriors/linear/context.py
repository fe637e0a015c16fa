"""One round's features, in place of the arms' own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bayesband.backend.precision import multiply
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, reordering_routine, routine, row_of
from bayesband.posteriors.gp.process import chunks

# Up to these sizes, a call of torch costs more than its product saves over a routine's.
_MOST_VECTORS, _MOST_NUMBERS, _MOST_NUMBERS_COPIED = 16, 1 << 17, 1 << 14
_ARMS_PER_LANE = 256


@routine
def _fold(
    run: int,
    vector: int,
    vectors: Array,
    centre: Array,
    scales: Array,
    is_centred: int,
    weights: Array,
    shifts: Array,
) -> None:
    """Fold the scales, the centre and the offset into the coefficients, which are far fewer."""
    size = weights.shape[2]
    shift = vectors[run, vector, size] if vectors.shape[2] > size else 0.0
    for i in range(size):
        plain = vectors[run, vector, i]
        weights[run, vector, i] = weight = plain * (scales[run, i] if scales.shape[1] else 1.0)
        shift += centre[row_of(centre, run), i] * (is_centred * weight - plain)
    shifts[run, vector, 0] = shift


@routine
def _by_columns(
    run: int, lane: int, vectors: Array, features: Array, shifts: Array, out: Array
) -> None:
    """For `features` [1, D, L], four at a time, over a block of arms that stays in the cache."""
    first, last = lane * _ARMS_PER_LANE, vectors.shape[2] - 1
    for vector in range(vectors.shape[1]):
        v, sums = vectors[run, vector], out[run, vector, first : first + _ARMS_PER_LANE]
        shift = shifts[run, vector, 0]
        for arm in range(len(sums)):
            sums[arm] = shift
        for i in range(0, last + 1, 4):
            j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            a, b, c, d = v[i], v[j] * (j > i), v[k] * (k > j), v[m] * (m > k)
            if a == b == c == d == 0.0:  # as for a position that was not examined
                continue
            w, x = features[0, i, first:], features[0, j, first:]
            y, z = features[0, k, first:], features[0, m, first:]
            for arm in range(len(sums)):
                sums[arm] += (a * w[arm] + b * x[arm]) + (c * y[arm] + d * z[arm])


@reordering_routine
def _by_rows(
    run: int, arm: int, vectors: Array, features: Array, shifts: Array, out: Array
) -> None:
    """For `features` [1, L, d]."""
    for vector in range(vectors.shape[1]):
        total = 0.0
        for i in range(vectors.shape[2]):
            total += vectors[run, vector, i] * features[0, arm, i]
        out[run, vector, arm] = total + shifts[run, vector, 0]


def is_small_product(
    program: Program, vectors: int, num_arms: int, size: int, copies: bool = False
) -> bool:
    """Whether a routine is quicker than torch, even if each call `copies` the features in."""
    is_small = num_arms * size <= (_MOST_NUMBERS_COPIED if copies else _MOST_NUMBERS)
    return (
        is_small and vectors <= _MOST_VECTORS and program.runs == 1 and program.device.type == "cpu"
    )


def plan_small_product(
    program: Program,
    vectors: Tensor,
    features: Tensor,
    shifts: Tensor | None = None,
    by_rows: bool = False,
) -> Tensor | None:
    """`vectors` [1, M, d] times the first d of `features` [1, D, L], or `by_rows` of [1, L, d],
    plus `shifts` [1, M, 1]. That is [1, M, L], or `None` where it is left to torch."""
    (_, count, size), num_arms = vectors.shape, features.shape[1 if by_rows else 2]
    fits = features.dtype == torch.float64 and features.is_contiguous() and vectors.is_contiguous()
    if not (fits and num_arms and is_small_product(program, count, num_arms, size)):
        return None
    program.separates_runs = False  # a larger batch is rounded as torch does it
    out = program.buffer(count, num_arms)
    arguments = vectors, features, program.buffer(count, 1) if shifts is None else shifts, out
    if by_rows:
        program.launch(_by_rows, *arguments, lanes=num_arms)
    else:
        program.launch(_by_columns, *arguments, lanes=-(-num_arms // _ARMS_PER_LANE))
    return out


def product(
    vectors: Tensor, features: Tensor, out: Tensor, has_offset: bool = False
) -> Callable[[], object]:
    """What fills `out` with `vectors` [runs, M, d] times `features` [1 or runs, d, L].

    `has_offset` says that the last feature is 1 for every arm.
    """
    is_by_arm = vectors.shape[1] == 1 and len(features) == len(out) and features.stride(1) == 1
    if is_by_arm and features.dtype == out.dtype:
        # A caller's tables hold a row for each arm, which is read half again as fast this way.
        return partial(torch.bmm, features.mT, vectors.mT, out=out.view(len(out), -1, 1))
    if len(features) == 1:
        vectors, features, out = vectors.flatten(0, 1), features[0], out.flatten(0, 1)
    if features.dtype == out.dtype:
        return partial(torch.mm if features.dim() == 2 else torch.bmm, vectors, features, out=out)
    d = vectors.shape[-1] - has_offset
    slopes, offsets, features = vectors[..., :d], vectors[..., d:], features[..., :d, :]

    def in_float32() -> None:
        # The outcomes' unit and offset stay out of it, so that neither can overflow or swamp it.
        unit = slopes.abs().amax(-1, keepdim=True).clamp_(min=1e-300)
        out.copy_(multiply(slopes / unit, features))
        torch.addcmul(offsets, out, unit, out=out) if has_offset else out.mul_(unit)

    return in_float32


@dataclass
class Context:
    """Arm e has features[e] * scales, entry by entry.

    `features` is [1 or runs, L, d], or `None` for the arms' own. If it is empty when steps are
    planned, each call puts its own table here, which is read where it lies. `scales` is [runs, d],
    or [runs, 0] for none.
    """

    features: Tensor | None
    scales: Tensor
    is_shared: bool = False
    """Whether all runs have the same posterior."""
    is_alike: bool = False
    """Whether they all have the same `scales` too."""

    def plan_products(
        self, program: Program, vectors: Tensor, own: Tensor, centre: Tensor
    ) -> Tensor:
        """[runs, M, L], for `vectors` [runs, M, D] and the arms' `own` stored features."""
        weights, shifts = self._plan_folded(program, vectors, centre)
        table = own if self.features is None else self.features
        if (
            small := plan_small_product(program, weights, table, shifts, table is not own)
        ) is not None:
            return small
        out = program.buffer(vectors.shape[1], own.shape[2])

        def products() -> None:
            product(weights, self._columns(own, centre), out)()
            if vectors.shape[2] > centre.shape[1]:
                out.add_(shifts)

        program.dense(products)
        return out

    def plan_variance(
        self,
        program: Program,
        factor: Tensor,
        own: Tensor,
        centre: Tensor,
        less: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """[runs, L], for coefficients with the covariance `factor` `factor`'.

        The features first lose `less`: k [runs, L] times a table [1 or runs, D, L].
        """
        size, num_arms = factor.shape[1], own.shape[2]
        vectors, out = program.buffer(size, size), program.buffer(num_arms)
        program.dense(lambda: vectors.copy_(factor.mT))
        weights, shifts = self._plan_folded(program, vectors, centre)

        def variance() -> None:
            columns = self._columns(own, centre)
            is_one = self.is_shared and len(columns) == 1 and not self.scales.numel()
            runs = 1 if is_one else len(out)
            for part in chunks(num_arms, runs * size, out.device):
                seen = out.new_empty(runs, size, part.stop - part.start)
                product(weights[:runs], columns[:, :, part], seen)()
                if less is not None:
                    k, table = less
                    anchors = vectors[: len(table)] @ table[:, :, part]
                    seen.addcmul_(anchors, k[:runs, None, part], value=-1.0)
                out[:, part] = seen.add_(shifts[:runs]).square_().sum(1)

        program.dense(variance)
        return out

    def _columns(self, own: Tensor, centre: Tensor) -> Tensor:
        return own[:, : centre.shape[1]] if self.features is None else self.features.mT

    def _plan_folded(self, program: Program, vectors: Tensor, centre: Tensor) -> tuple[Tensor, ...]:
        count = vectors.shape[1]
        folded = program.buffer(count, centre.shape[1]), program.buffer(count, 1)
        is_centred = self.features is None
        program.launch(_fold, vectors, centre, self.scales, is_centred, *folded, lanes=count)
        return folded
