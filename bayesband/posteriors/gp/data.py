"""What a Gaussian process has observed, on the host, in a form in which repeats can be merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import as_tensor
from bayesband.backend.random import mix
from bayesband.parts.observations import FORGOTTEN
from bayesband.saving.savable import checked_like
from bayesband.validation.arrays import check_arms

# Standardised outcomes are rounded, so that a change of unit cannot tip a close decision.
_OUTCOME_STEP = 2.0**-24


class Outcomes(NamedTuple):
    """For each of n distinct points: how often it was observed, the mean, and the sum of squared
    deviations from that mean."""

    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray

    def pooled(self, groups: np.ndarray) -> Outcomes:
        """With the rows of each group, numbered from 0, merged into one."""
        counts = np.bincount(groups, self.counts)
        means = np.bincount(groups, self.counts * self.means) / counts
        between = self.counts * np.square(self.means - means[groups])
        return Outcomes(counts, means, np.bincount(groups, self.squares + between))

    def unit(self) -> tuple[float, float]:
        """A centre and a scale. While all outcomes are equal, their size is the only hint."""
        if len(self.means) == 0:
            return 0.0, 1.0
        centre = float(self.means.mean())
        spread = math.sqrt(self.means.var() + self.squares.sum() / self.counts.sum())
        return centre, spread if spread > 1e-14 * abs(centre) else abs(centre) or 1.0

    def standardised(self) -> Outcomes:
        centre, scale = self.unit()
        means, roots = (self.means - centre) / scale, np.sqrt(self.squares) / scale
        means, roots = ((x / _OUTCOME_STEP).round() * _OUTCOME_STEP for x in (means, roots))
        return Outcomes(self.counts, means, roots**2)


class Dataset(NamedTuple):
    """Row i of a run says: `counts[i]` noisy sums of `amounts[i]` times the means of `arms[i]`
    averaged `values[i]`, with squared deviations that add up to `squares[i]`.

    Counts are sums of weights. They are above the `degrees` of freedom where means were told in
    place of outcomes. Padding has the amount 0, and a row of it has the count 0."""

    arms: np.ndarray  # [runs, n, W]
    amounts: np.ndarray  # [runs, n, W]
    counts: np.ndarray  # [runs, n]
    values: np.ndarray  # [runs, n]
    squares: np.ndarray  # [runs, n]
    degrees: np.ndarray  # [runs, n]

    @classmethod
    def empty(cls, runs: int, size: int = 0, width: int = 1) -> Dataset:
        terms, rows = (runs, size, width), (runs, size)
        return cls(np.zeros(terms, np.int64), np.zeros(terms), *np.zeros((4, *rows)))

    @classmethod
    def from_sums(
        cls,
        arms: np.ndarray,
        amounts: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        sizes: np.ndarray,
    ) -> Dataset:
        """From the fields of an `Observations` record, less the rows that every run skips.

        `sizes` are its counts.
        """
        present = arms >= 0
        if weights.size:
            present &= weights[:, :, None] >= FORGOTTEN
        counted = np.asarray(present.any(2))
        values = np.where(counted, values, 0.0)
        counts = counted * (weights if weights.size else 1.0)
        degrees = counts / np.where(counted, sizes, 1.0) if sizes.size else counts
        rows = cls(np.maximum(arms, 0), amounts * present, counts, values, 0.0 * values, degrees)
        return rows if counted.all() else cls(*(part[:, counted.any(0)] for part in rows))

    def saved(self) -> tuple[np.ndarray, ...]:
        """Without degrees that equal the counts, so that its digest is as in format 1."""
        return self[:5] if np.array_equal(self.degrees, self.counts) else self[:]

    @classmethod
    def checked(cls, parts: Sequence[np.ndarray], runs: int, num_arms: int) -> Dataset:
        """From a file. One without degrees holds no means."""
        parts = (*parts, parts[2]) if len(parts) == 5 else parts
        _, size, width = parts[0].shape
        like = zip(cls.empty(runs, size, width), parts, cls._fields, strict=True)
        data = cls(*(checked_like(*each) for each in like))
        check_arms(data.arms, num_arms)
        return data

    @property
    def size(self) -> int:
        return self.counts.shape[1]

    def discounted(self, keep: float | np.ndarray) -> Dataset:
        """With each row's weight times `keep`. A row with none left goes at the next merge."""
        counts, squares, degrees = self.counts * keep, self.squares * keep, self.degrees * keep
        return self._replace(counts=counts, squares=squares, degrees=degrees)

    def noise(self, variance: Tensor, least: Tensor) -> Tensor:
        """The rows' noise variances [runs, n], from one observation's and a floor, both [runs]."""
        counts = as_tensor(np.where(self.counts > 0, self.counts, 1.0)).to(variance.device)
        return torch.maximum(variance[:, None] / counts, least[:, None])

    def sums_of(self, per_arm: Tensor) -> Tensor:
        """The observed sums of each row of `per_arm` [runs, M, L], as [runs, M, n]."""
        arms, amounts = (as_tensor(x).to(per_arm.device)[:, None] for x in self[:2])
        terms = per_arm.gather(2, arms.flatten(2).expand(-1, per_arm.shape[1], -1))
        return (terms.unflatten(2, self.arms.shape[1:]) * amounts).sum(3)

    def followed_by(self, other: Dataset) -> Dataset:
        width = max(self.arms.shape[2], other.arms.shape[2])

        def widened(part: np.ndarray) -> np.ndarray:
            if part.ndim == 2 or part.shape[2] == width:
                return part
            return np.pad(part, ((0, 0), (0, 0), (0, width - part.shape[2])))

        pairs = zip(self, other, strict=True)
        return Dataset(*(np.concatenate([widened(a), widened(b)], axis=1) for a, b in pairs))

    def merged(self) -> Dataset:
        """The same information with one row for each distinct sum."""
        # A 64-bit digest that ignores the order of a sum's terms, and is exact for single arms.
        terms = mix(mix(self.amounts.view(np.uint64)) + self.arms.view(np.uint64))
        digests = np.where(self.amounts != 0, terms, np.uint64(0)).sum(2)
        groups = []
        for digest, counts in zip(digests, self.counts, strict=True):
            rows = np.flatnonzero(counts > FORGOTTEN**2)
            _, first, group = np.unique(digest[rows], return_index=True, return_inverse=True)
            groups.append((rows, rows[first], group))
        size = max(len(first) for _, first, _ in groups)
        out = Dataset.empty(len(groups), size, self.arms.shape[2])
        for run, (rows, first, group) in enumerate(groups):
            kept, counts = np.s_[run, : len(first)], self.counts[run, rows]
            out.arms[kept], out.amounts[kept] = self.arms[run, first], self.amounts[run, first]
            outcomes = Outcomes(counts, self.values[run, rows], self.squares[run, rows])
            out.counts[kept], out.values[kept], out.squares[kept] = outcomes.pooled(group)
            out.degrees[kept] = np.bincount(group, self.degrees[run, rows])
        return out
