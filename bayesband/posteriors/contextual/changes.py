"""Arms and context columns that come and go."""

from __future__ import annotations

import math
from typing import Any

import torch

from bayesband.backend.arrays import owned
from bayesband.backend.state import Change
from bayesband.posteriors.base import grown
from bayesband.posteriors.contextual.state import MOST_OWN, ContextualState
from bayesband.validation.arrays import as_count
from bayesband.validation.encoding import new_rows

_LEAST_REMEMBERED = 256
"""As many removed arms are kept for refits as there were arms, or this many; the latest first."""


class ChangingState(ContextualState):
    """Each change replaces tensors and overwrites none, so that it can be undone."""

    def add_arms(self, arms: Any) -> None:
        """Add arms at the end. They start from what the others share.

        Args:
            arms: Their features [N, d], or their number if the others have no features.
        """
        if self.num_features:
            names, table = new_rows(arms, self._feature_names, "features")
            new = self._as_features(table, None, self.num_features)
            count = len(new)
        else:
            names, count = None, as_count(arms, "the number of arms")
        with self.plans.lock, Change(self):
            size, kept = self.num_arms, len(self._features)
            self._check_size(size + count, self.context_size, self.num_features)
            new = new if self.num_features else self._features.new_zeros(count, 0)
            typical = self._noise_variance.mean(1)[:, None].expand(-1, count)
            self._noise_variance = torch.cat([self._noise_variance, typical], 1)
            self._features = torch.cat([self._features, new])
            self._gram, self._degrees = (grown(it, 1, count) for it in (self._gram, self._degrees))
            self._append(count, names, _counts=0.0)
            self._arrange_rows([*range(size), *range(kept, kept + count), *range(size, kept)])

    def _reorder(self, order: list[int]) -> None:
        size, kept, staying = self._counts.shape[1], len(self._features), set(order)
        super()._reorder(order)
        vars(self)["num_arms"] = len(order)
        has_data = (self._degrees > 0).any(0).tolist()
        removed = [arm for arm in range(kept) if arm not in staying and has_data[arm]]
        most = min(max(size, _LEAST_REMEMBERED), MOST_OWN // self._size**2 - len(order))
        self._arrange_rows([*order, *removed[:most]])

    def _arrange_rows(self, rows: list[int]) -> None:
        """Keep these arms in the tensors that refits read, and rebuild the filters."""
        self._features = owned(self._features[rows], self.device)
        for name in ("_gram", "_degrees", "_noise_variance"):
            vars(self)[name] = owned(vars(self)[name][:, rows], self.device)
        self._start_filters()

    def _widen(self, count: int) -> None:
        """Append `count` columns to the context, which were 0 in all that has been observed."""
        with self.plans.lock, Change(self):
            self._check_size(self.num_arms, self.context_size + count, self.num_features)
            rank, size = self._rank, self._size
            vars(self)["context_size"] += count
            self._grow_columns(count)
            self.plans.clear()
            if rank != 1 or self._rank != 1 or self._items.shape[1] != 1:
                return self._start_filters()
            # The new weights are independent of the others, so no refit is needed.
            runs = list(range(self.runs))
            own, shared, _ = self._variances(runs, self._fit_of(runs))
            self._own_precision = grown(self._own_precision, 1, count)
            self._own_precision[:, size:] = 1 / own[:, size:]
            for name in self._filters:
                table = grown(vars(self)[name], -1, count)
                vars(self)[name] = grown(table, -2, count) if "factor" in name else table
            self._own_factor.diagonal(0, 2, 3)[..., size:] = own[:, None, size:].sqrt()
            self._shared_factor.diagonal(0, 1, 2)[:, size:] = shared[:, size:].sqrt()

    def _grow_columns(self, count: int) -> None:
        self._gram = grown(grown(self._gram, 2, count), 3, count)
        self._relevance = grown(self._relevance, 2, count, 1.0)
        self._gain = grown(self._gain, 1, count, float(not self._learns_prior))
        for name in ("_centre", "_metric", "_landmarks", "_extremes"):
            vars(self)[name] = grown(vars(self)[name], -1, count)
        unset = self._extremes.new_tensor([math.inf, math.inf, -math.inf, -math.inf])[:, None]
        needed = self._told.new_tensor([1, 2, 2, 1])[:, None]
        is_set = (self._told[:, None, None] >= needed) & self._learns_prior
        self._extremes[:, :, -count:] = torch.where(is_set, 0.0, unset)
