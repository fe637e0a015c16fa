"""The state of a contextual posterior: its tensors, and their refit."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, device_of, owned
from bayesband.backend.blas import single_threaded_torch
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.contextual import hierarchy, sharing
from bayesband.posteriors.contextual.columns import restandardise
from bayesband.posteriors.contextual.hierarchy import Fit, Scales, Solution, Variances, solve
from bayesband.posteriors.contextual.sharing import Sharing
from bayesband.posteriors.schedule import REFIT_GROWTH, next_due
from bayesband.saving.savable import root_of, shape_only
from bayesband.validation.alignment import by_rows, row_names
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_scale
from bayesband.validation.encoding import learn_encoding

MOST_OWN, MOST_SHARED = 1 << 26, 4096
"""The limits on L C^2, and on the number of shared weights."""
_WIDE = 256
"""A refit costs about as much as C rounds. Above this C, there are fewer and shorter ones."""
_NUMBERS_PER_REFIT = 1 << 22
_STEPS, _MOST_STEPS = 2, 16
"""Of the fixed point in one refit."""

LEAST_WEIGHT = 1e-100
"""A weight below this is 0, before it would turn into slow subnormal numbers."""


class ContextualState(Posterior):
    """Each arm has C weights: for a constant, for any kernel features, and for the c columns.

    Removed arms still tell of the shared weights. Some are therefore kept, after the L present
    ones, in the tensors that refits read.
    """

    supports = Posterior.supports | {"forget", "weights", "add_arms", "context"}
    _num_landmarks = 0
    _filters: ClassVar = "_own_mean", "_own_factor", "_shared_mean", "_shared_factor"
    _scales: ClassVar = "_levels", "_relevance", "_item_relevance", "_noise_variance"
    _per_run: tuple[str, ...] = (
        *_filters,
        *_scales,
        *("_own_precision", "_gram", "_degrees", "_counts", "_origin", "_unit", "_squares"),
        *("_fade", "_told", "_refit_due", "_fitted_to", "_extremes", "_centre", "_gain"),
        *("_metric", "_landmarks", "_whitening"),
    )
    _by_arm: tuple[str, ...] = ("_counts",)
    _own_mean: Tensor
    _own_factor: Tensor
    _shared_mean: Tensor
    _shared_factor: Tensor

    def __init__(
        self,
        num_arms: int,
        context_size: int,
        features: ArrayLike | None,
        given_prior: tuple[float, float] | None,
        noise_std: float | None,
    ) -> None:
        given_noise = None if noise_std is None else as_scale(noise_std, "noise_std") ** 2
        super().__init__(as_count(num_arms, "num_arms"), (), device_of(features))
        self.context_size = as_count(context_size, "context_size")
        self._given_prior, self._given_noise = given_prior, given_noise
        self._learns_prior = given_prior is None
        self.learns_scales = given_prior is None or given_noise is None
        self._check_size(self.num_arms, self.context_size, 0)
        if features is None:
            self._features = allocate((self.num_arms, 0), self.device)
        else:
            self._arm_names = row_names(features)
            if self._arm_names is not None:
                features = by_rows(features, self._arm_names, "features")
            self._feature_names, features = learn_encoding(features, "features")
            self._features = self._as_features(features, self.num_arms, None)
            self.supports = self.supports | {"points"}
        self.num_features = self._features.shape[1]
        self._check_size(self.num_arms, self.context_size, self.num_features)
        self._allocate()
        self._start_filters()

    @property
    def noise_std(self) -> Tensor:
        """The noise of one outcome of each arm, as given or as learned so far, [..., L]."""
        return self._shaped(self._noise_variance[:, : self.num_arms].sqrt())

    # Shapes.

    @property
    def _size(self) -> int:
        """C."""
        return 1 + self._num_landmarks + self.context_size

    @property
    def _rank(self) -> int:
        count = self._items.shape[1]
        return sharing.rank_for(count, self._size) if self._learns_prior else count

    @property
    def _growth(self) -> float:
        return 2.0 if self._size > _WIDE else REFIT_GROWTH

    def _check_size(self, num_arms: int, context_size: int, num_features: int) -> None:
        size = 1 + self._num_landmarks + context_size
        shared = size * (1 if self._learns_prior else 1 + num_features)
        if num_arms * size**2 > MOST_OWN:
            raise ValueError(
                f"{num_arms:,} arms with {size:,} weights each need {num_arms * size**2:,} "
                f"covariances, above the limit of {MOST_OWN:,}; use fewer arms or context columns"
            )
        if shared > MOST_SHARED:
            raise ValueError(
                f"the arms would share {shared:,} weights, above the limit of {MOST_SHARED:,}; "
                "use fewer context columns" + " or features, or no prior_std" * (shared > size)
            )

    def _as_features(self, features: ArrayLike, rows: int | None, columns: int | None) -> Tensor:
        table = as_finite(features, "features")
        fits = table.ndim == 2 and rows in (None, len(table)) and columns in (None, table.shape[1])
        if not fits or not table.size:
            needed = f"[{rows or 'N'}, {columns or 'd'}]"
            raise ValueError(f"features has shape {table.shape}, but {needed} is needed")
        return owned(table, self.device)

    def _allocate(self) -> None:
        """All but the filters, as before any data."""
        kept, size, count = len(self._features), self._size, self._num_landmarks

        def new(*shape: int, fill: float = 0.0) -> Tensor:
            return allocate((self.runs, *shape), self.device, fill=fill)

        self._gram, self._degrees = new(kept, size + 1, size + 1), new(kept)
        self._counts, self._noise_variance = new(self.num_arms), new(kept, fill=1.0)
        self._origin, self._squares, self._told, self._fitted_to = (new() for _ in range(4))
        self._unit, self._fade = new(fill=1.0), new(fill=1.0)
        self._refit_due = new(fill=1.0 if self.learns_scales else math.inf)
        self._levels = new(3, 3).copy_(self._unit.new_tensor(hierarchy.LEVELS))
        self._relevance, self._item_relevance = new(3, size, fill=1.0), new(0)
        self._extremes = new(4, self.context_size, fill=math.inf)
        self._extremes[:, 2:] = -math.inf
        self._centre, self._metric = new(self.context_size), new(self.context_size)
        self._gain = new(self.context_size, fill=float(not self._learns_prior))
        self._landmarks, self._whitening = new(count, self.context_size), new(count, count)

    def _item_columns(self) -> Tensor:
        """Centred columns that describe the arms, on the CPU."""
        return sharing.standardised(self._features.to(CPU))

    def _start_filters(self) -> None:
        """Build the items and the filters anew, for the present arms and columns."""
        items = torch.nn.functional.pad(self._features, (1, 0), value=1.0)
        if self._learns_prior and self.num_features:
            with single_threaded_torch():
                columns = self._item_columns()
                count = min(columns.shape[1], sharing.MOST_COMPONENTS)
                is_cut = sharing.rank_for(1 + count, self._size) <= columns.shape[1]
                items = sharing.as_items(columns, count, is_cut)
        self._items = owned(items, self.device)
        if self._item_relevance.shape[1] != items.shape[1]:
            self._item_relevance = allocate((self.runs, items.shape[1]), self.device, fill=1.0)
        runs, size, count = self.runs, self._size, items.shape[1]
        total = self._rank * (size - 1) + count
        self._own_precision = allocate((runs, size), self.device)
        own = runs, self.num_arms, size
        shapes = own, (*own, size), (runs, total), (runs, total, total)
        for name, shape in zip(self._filters, shapes, strict=True):
            vars(self)[name] = allocate(shape, self.device)
        with single_threaded_torch():
            for part in self._in_parts(list(range(runs))):
                self._rebuild_filters(part, 0)

    # Refits.

    def _refit(self, runs: list[int]) -> None:
        """Learn the scales of these runs, and rebuild their filters from the Gram matrices."""
        # A fit starts from the last, which a long log leaves far behind.
        is_far = (self._told > (1.5 * self._refit_due).maximum(self._refit_due + 16)).tolist()
        by_steps: dict[int, list[int]] = {}
        for run in runs:
            steps = _MOST_STEPS if is_far[run] else _STEPS
            by_steps.setdefault(steps // (1 + (self._size > _WIDE)), []).append(run)
        with single_threaded_torch():  # a worker has one, and must get the same result
            for steps, group in by_steps.items():
                for part in self._in_parts(group):
                    self._settle(part)
                    self._rebuild_filters(part, steps * self.learns_scales)
        if self.learns_scales:
            self._fitted_to[runs] = told = self._told[runs]
            left = self._degrees[runs].sum(1).minimum(told)  # after any forgetting
            due = told + (next_due(left, self._growth) - left).clamp(min=self._size // 8)
            self._refit_due[runs] = torch.where(told > 0, due, 1.0)

    def _in_parts(self, runs: list[int]) -> list[list[int]]:
        each = self._gram[0].numel() + self._shared_factor[0].numel()
        most = max(_NUMBERS_PER_REFIT // each, 1)
        return [runs[first : first + most] for first in range(0, len(runs), most)]

    def _settle(self, runs: list[int]) -> None:
        """Apply the discount that is due, and bring columns and outcomes to their new scales."""
        discount = self._fade[runs]
        gram = self._gram[runs].mul_(discount[:, None, None, None])
        self._degrees[runs] *= discount[:, None]
        self._fade[runs] = 1.0
        is_gone = gram[:, :, 1, 1] < LEAST_WEIGHT
        gram[is_gone] = 0.0
        if self._learns_prior:
            columns = self._extremes[runs], self._centre[runs], self._gain[runs], self._origin[runs]
            self._centre[runs], self._gain[runs], self._origin[runs] = restandardise(gram, *columns)
        self._gram[runs] = gram
        squares, weight = gram[:, :, 0, 0].sum(1), gram[:, :, 1, 1].sum(1).clamp(min=1e-300)
        size, old = self._origin[runs].square(), self._unit[runs]
        rounding = self._rounding(runs, weight)
        # While all outcomes are equal, their size is the only hint of the unit.
        hint = torch.where((self._fitted_to[runs] == 0) & (size > 1e-280), size, old)
        # Under a given prior the outcomes are not centred, and their mean is no spread.
        spread = squares - gram[:, :, 0, 1].sum(1).div(weight).square() * weight
        spread = torch.where(spread > 1e-12 * squares, spread, squares)
        self._unit[runs] = unit = torch.where(squares > rounding, spread / weight, hint)
        self._squares[runs] = squares.maximum(rounding)
        self._noise_variance[runs] *= (unit / old)[:, None]

    def _rounding(self, runs: list[int], weight: Tensor) -> Tensor:
        """The sum of squares that equal outcomes of this total `weight` may be left with."""
        return 1e-28 * self._origin[runs].square() * weight + 1e-280

    def _fit_of(self, runs: list[int]) -> Fit:
        """The Gram matrices of these runs, with each kind of basis function given equal weight."""
        gram, first = self._gram[runs], 1 + self._num_landmarks
        kinds = torch.full((self._size,), 2, device=self.device)
        kinds[:first], kinds[0] = 1, 0
        weight = gram[:, :, 1, 1].sum(1)[:, None].clamp(min=1e-300)
        means = gram[:, :, 1, 1:].sum(1) / weight
        spreads = (gram.diagonal(0, 2, 3)[:, :, 1:].sum(1) / weight - means.square()).clamp(0, 0.25)
        base = self._unit[runs][:, None].repeat(1, self._size)
        for part in (slice(1, first), slice(first, None)):
            total = spreads[:, part].sum(1, keepdim=True)
            base[:, part] /= torch.where(total > 0, total.clamp(min=0.01), 1.0)
        maps = Sharing(self._items, self._rank, self._size)
        has_spread = gram[:, :, 0, 0].sum(1) > self._rounding(runs, weight[:, 0])
        return Fit(gram, self._degrees[runs], maps, kinds, base, self._unit[runs], has_spread)

    def _variances(self, runs: list[int], fit: Fit) -> Variances:
        own, shared, noise = fit.variances(self._scales_of(runs))
        if self._given_prior is not None:
            own, shared = map(torch.full_like, (own, shared), self._given_prior)
        if self._given_noise is not None:
            noise = torch.full_like(noise, self._given_noise)
        return Variances(own, shared, noise)

    def _rebuild_filters(self, runs: list[int], steps: int) -> None:
        fit = self._fit_of(runs)
        for step in range(steps + 1):
            variances = self._variances(runs, fit)
            solution = solve(fit.gram, variances, fit.sharing)
            if step == steps or not fit.has_spread.any():
                break
            scales = fit.improved(self._scales_of(runs), variances, solution)
            for name, table in zip(self._scales, scales, strict=True):
                vars(self)[name][runs] = table
            if self._num_landmarks:
                self._adapt_basis(runs, fit, variances, solution)
                fit = self._fit_of(runs)
        self._own_mean[runs] = solution.means[:, : self.num_arms]
        self._own_factor[runs] = solution.factors[:, : self.num_arms]
        self._shared_mean[runs], self._shared_factor[runs] = solution[2:4]
        self._own_precision[runs], self._noise_variance[runs] = 1 / variances.own, variances.noise

    def _scales_of(self, runs: list[int]) -> Scales:
        return Scales(*(vars(self)[name][runs] for name in self._scales))

    def _adapt_basis(
        self, runs: list[int], fit: Fit, variances: Variances, solution: Solution
    ) -> None:
        """Improve the kernel features, and rebuild the Gram matrices under them."""

    # Saving.

    def _saved_arguments(self) -> dict[str, Any]:
        features = shape_only(self.num_arms, self.num_features) if self.num_features else None
        return {"features": features, "noise_std": root_of(self._given_noise)}

    def _restore(self, state: dict[str, Any]) -> None:
        if (kept := len(state["features"])) != len(self._features):
            if not self.num_arms <= kept <= 2 * MOST_OWN // self._size**2:
                raise ValueError(f"features has {kept} rows, for {self.num_arms} arms")
            self._features = allocate((kept, self.num_features), self.device)
            self._allocate()
            self._start_filters()
        super()._restore(state)
