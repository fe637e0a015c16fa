"""Regression with a residual for each arm, and the prior that is learned for both."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.blas import single_threaded_torch
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations
from bayesband.posteriors.linear import hope, residuals
from bayesband.posteriors.linear.coefficients import CoefficientPosterior
from bayesband.posteriors.linear.context import Context, product
from bayesband.posteriors.linear.evidence import (
    CONTINUOUS,
    INDICATOR,
    NOISE,
    RESIDUAL,
    Columns,
    Evidence,
    Frame,
    Regression,
    Solution,
)
from bayesband.posteriors.linear.residuals import FEATURES, OUTCOME, WEIGHT
from bayesband.posteriors.schedule import REFIT_GROWTH, next_due, plan_on_marked
from bayesband.saving.savable import root_of
from bayesband.validation.arrays import as_scalar, as_scale

# Forgetting scales theta's precision, which is not exact beside residuals. So the posterior is
# rebuilt from the statistics once they have lost this much.
_RETAINED_UNTIL_REBUILT = 0.7
# A refit costs about as many rounds as there are coefficients, so large models wait longer for one.
_GROWTH_PER_COEFFICIENT, _MOST_GROWTH = 1 / 250, 4.0
_NUMBERS_PER_FIT = 1 << 22
# Where the four variances of `evidence.py` are kept, and what each is in a model that lacks it.
_VARIANCES = {
    "_prior_variance": 1.0,
    "_indicator_variance": 1.0,
    "_residual_variance": 0.0,
    "_noise_variance": 1.0,
}


@routine
def _mark_stale(run: int, keep: float, retained: Array, marks: Array) -> None:
    retained[run] *= keep
    marks[run] = retained[run] < _RETAINED_UNTIL_REBUILT


class HierarchicalRegression(CoefficientPosterior):
    """Arm e has features[e] . theta + u[e]. Without residuals or a learned prior, the attributes
    that hold those do not exist."""

    _belief = (*CoefficientPosterior._belief, "_residual_variance")
    _for_learning = ("_residuals", "_retained", "_indicator_variance", "_coefficient_variances")
    _by_member = (*CoefficientPosterior._by_member, "_columns")
    _offset_variance: ClassVar[float]
    """The offset's prior variance, as a multiple of the noise's."""
    _tables: ClassVar[tuple[str, ...]] = ("_residuals",)
    """Those that are laid out as in `residuals.py`."""
    _for_refits: ClassVar[tuple[str, ...]]
    _learns_noise = False
    _told: Tensor
    _refit_due: Tensor

    def _set_prior(
        self, features: np.ndarray, prior_std: float | None, residual_std: float | None
    ) -> None:
        self._given_prior = None if prior_std is None else as_scale(prior_std, "prior_std") ** 2
        if residual_std is not None and as_scalar(residual_std, "residual_std", low=0):
            as_scale(residual_std, "residual_std")
        self._given_residual = None if residual_std is None else float(residual_std)
        self._has_offset = prior_std is None
        self._has_residuals = self._has_offset if residual_std is None else bool(residual_std)
        self._start(features, self._has_offset, self._given_prior or 1.0)
        runs, device = self.runs, self.device
        if self._has_residuals:
            self._residuals = allocate((runs, FEATURES, self.num_arms), device)
            self._residual_variance = allocate((runs,), device, fill=(residual_std or 1.0) ** 2)
            self._retained = allocate((runs,), device, fill=1.0)
        if self._has_offset:
            self._measure_columns()
            columns = Columns(*self._columns.unbind(1))
            signals = columns.signals()[:, :RESIDUAL].expand(runs, -1)
            start = 1 / torch.where(signals > 0, signals, 1.0)
            self._prior_variance.copy_(start[:, CONTINUOUS])
            self._indicator_variance = owned(start[:, INDICATOR], device)
            standard = (columns.members() @ start[:, :, None])[:, :, 0]
            self._coefficient_variances = owned(standard * columns.factors.square(), device)
            stds = self._factor.diagonal(dim1=1, dim2=2)
            stds[:, :-1], stds[:, -1] = self._coefficient_variances.sqrt(), 1.0

    @property
    def residual_std(self) -> Tensor:
        """How far the arms are from what their features predict, as given or learned, [...]."""
        variance = self._residual_variance if self._has_residuals else 0 * self._prior_variance
        return self._shaped(variance.sqrt())

    @property
    def _by_arm(self) -> tuple[str, ...]:  # type: ignore[override]
        return *self._per_arm, "_features", *self._tables * self._has_residuals

    def _append(self, count: int, names: Any, **columns: Tensor | float) -> None:
        blank = dict.fromkeys(self._tables * self._has_residuals, 0.0)
        super()._append(count, names, **columns, **blank)
        if self._has_offset:
            self._measure_columns()

    def _reorder(self, order: list[int]) -> None:
        if len(order) < self.num_arms:
            self.back_up(*(vars(self)[name] for name in self._for_refits if name in vars(self)))
            is_leaving = allocate((self.num_arms,), self.device, torch.bool, fill=True)
            is_leaving[order] = False
            for runs, arms in self._in_parts(list(range(self.runs))):
                self._pool(runs, arms, is_leaving)
        super()._reorder(order)

    @abstractmethod
    def _pool(self, runs: Tensor, arms: Tensor, is_leaving: Tensor) -> None:
        """Keep, for refits, what the arms that are leaving [L] have told of theta."""

    def _precisions(self, runs: Tensor, weights: Tensor) -> Tensor:
        """What arms' `weights` [B, M] tell of theta, beside their residuals."""
        ratio = (self.residual_std.view(-1).square() / vars(self).get("_noise_variance", 1.0))[runs]
        return weights / (1 + weights * ratio[:, None])

    def _measure_columns(self) -> None:
        self._columns = torch.stack(Columns.of(self._features[:, : self.num_features]), 1)

    # Scores.

    def plan_at(self, program: Program, context: Context) -> Self:
        if context.features is not None or context.scales.numel():
            self._expect_features()
        return super().plan_at(program, context)

    def _expect_features(self) -> None:
        """From now on, each arm's mean features may differ from its own, and need a table."""
        if self._has_residuals and not self._has_seen_features:
            with Change(self):
                self._grow_tables()
                self.plans.clear()

    def _grow_tables(self) -> None:
        shape = self.runs, FEATURES + self._theta.shape[1], self.num_arms
        for name in self._tables:
            table = allocate(shape, self.device)
            table[:, :FEATURES], table[:, FEATURES:] = vars(self)[name], self._features
            vars(self)[name] = table

    @property
    def _has_seen_features(self) -> bool:
        return self._has_residuals and self._residuals.shape[1] > FEATURES

    def _plan_residuals(self, program: Program) -> tuple[Tensor, ...]:
        noise = vars(self).get("_noise_variance", program.buffer(fill=1.0))
        if not self._has_residuals:
            return program.buffer(0, 0), program.buffer(), noise
        return self._residuals, self._residual_variance, noise

    def _plan_means(self, program: Program, thetas: Tensor, stream: Stream | None) -> Tensor:
        anchors = products = self._plan_per_arm(program, thetas)
        if not self._has_residuals:
            return products
        if self._has_seen_features:
            anchors = program.buffer(*products.shape[1:])
            program.dense(product(thetas, self._residuals[:, FEATURES:], anchors))
        normals, size = program.buffer(0), products[0].numel()
        if stream is not None:
            normals = plan_normals(program, stream.plan_keys(program), size)
        given = products.flatten(1), anchors.flatten(1), normals, self._plan_residuals(program)
        return program.map(residuals.add_to_products, size, *given).view_as(products)

    def _plan_spreads(self, program: Program) -> Tensor:
        if not self._has_residuals:
            return super()._plan_spreads(program)
        size, own = self.num_arms, self._plan_residuals(program)
        if self._has_seen_features:
            context = self._context or Context(None, program.buffer(0))
            less = program.map(residuals.shrinkages, size, own), self._residuals[:, FEATURES:]
            design = self._features, self._centre
            linear = context.plan_variance(program, self._factor, *design, less)
        else:
            linear = super()._plan_spreads(program)
        return program.map(residuals.add_to_variance, size, linear, self._has_seen_features, own)

    def plan_hope(self, program: Program, sign: float, average: Tensor) -> Tensor | float:
        """`GuardedThompson`'s allowance [runs, L] towards `sign`, at the `average` count [runs].

        It is 0 once features have varied, since an arm's own mean then says little of this round.
        """
        if not self._has_residuals or self._has_seen_features:
            return 0.0
        own = self._plan_own_outcomes(program, sign)
        return hope.plan_hope(program, sign, mean=self.plan_mean(program), average=average, **own)

    @abstractmethod
    def _plan_own_outcomes(self, program: Program, sign: float) -> dict[str, Tensor | float]:
        """The `count`, `own`, `noise` and `worst` of `hope.plan_hope`."""

    # Learning.

    def plan_update(self, program: Program, seen: Observations) -> None:
        if seen.features.shape[1]:
            self._expect_features()
        super().plan_update(program, seen)

    def plan_forget(self, program: Program, keep: float) -> None:
        super().plan_forget(program, keep)
        if self._has_residuals and keep < 1.0:
            for name in self._tables:
                program.launch(residuals.discount, keep, vars(self)[name], lanes=self.num_arms)
            marks = program.buffer(dtype=torch.bool)
            program.launch(_mark_stale, keep, self._retained, marks)
            plan_on_marked(program, marks, partial(self._refit, learns=False))

    def _fade(self, runs: list[int], keeps: Tensor) -> None:
        """Forget in some `runs` only, each by its own of `keeps` [runs]. It needs residuals."""
        weights = (vars(self)[name][:, WEIGHT] for name in self._tables)
        for table in (self._counts, *self._statistics(), *weights):
            kept = table[runs] * keeps[runs].view(-1, *[1] * (table.dim() - 1))
            table[runs] = kept.where(kept.abs() > 1e-290, 0.0)
        self._refit(runs, learns=False)

    def _plan_prior_variances(self, program: Program) -> Tensor:
        if self._has_offset:
            return self._coefficient_variances
        return super()._plan_prior_variances(program)

    def _refit(self, runs: list[int], learns: bool = True) -> None:
        with single_threaded_torch():
            for part, arms in self._in_parts(runs):
                self._fit(part, arms, learns)
        self._drop_variances()

    def _in_parts(self, runs: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs [B] to fit together, with the arms [M] that any of them has seen."""
        index = torch.tensor(runs, device=self.device)
        arms, size = self._counts[index].any(0).nonzero()[:, 0], self._theta.shape[1]
        most = _NUMBERS_PER_FIT // (size * (len(arms) + size + self._most_rows))
        return ((part, arms) for part in index.split(max(most, 1)))

    @property
    def _most_rows(self) -> int:
        """How many rows a fit goes through besides those of the arms."""
        return 0

    @abstractmethod
    def _fit(self, runs: Tensor, arms: Tensor, learns: bool) -> None:
        """Rebuild the posteriors of `runs` [B], which have seen only `arms` [M]."""

    def _of_runs(self, table: Tensor, runs: Tensor) -> Tensor:
        """A constant [1 or runs, ...], as [B, ...]."""
        return table[runs] if len(table) > 1 else table.expand(len(runs), *table.shape[1:])

    def _arm_rows(self, table: Tensor, runs: Tensor, arms: Tensor) -> tuple[Tensor, Tensor]:
        """A table's mean rows [B, D + 1, M] and their weights [B, M]."""
        table = table[runs[:, None], :, arms].mT
        features = table[:, FEATURES:] if self._has_seen_features else self._own_rows(runs, arms)
        return torch.cat([features, table[:, OUTCOME, None]], 1), table[:, WEIGHT]

    def _own_rows(self, runs: Tensor, arms: Tensor) -> Tensor:
        if len(self._features) > 1:
            return self._features[runs[:, None], :, arms].mT.double()
        return self._of_runs(self._features[:, :, arms].double(), runs)

    def _prepare(
        self, runs: Tensor, evidence: Evidence, in_context: Tensor, learns: bool
    ) -> tuple[Frame, Regression]:
        frame, columns = self._standardise(runs, evidence, in_context)
        variances, is_free = self._variances(runs, (evidence.weights > 0).any(1), learns)
        offset = self._offset_variance if self._has_offset else None
        return frame, Regression(columns, variances, is_free, in_context, offset)

    def _standardise(
        self, runs: Tensor, evidence: Evidence, in_context: Tensor
    ) -> tuple[Frame, Columns]:
        """Where rounds bring their own features, the arms' may be no more than placeholders."""
        sums = evidence.products_with(-2)
        if not self._has_offset:
            ones = torch.ones_like(sums)
            signal = vars(self).get("_signal", ones[:1, 0])
            variances = self._of_runs(signal, runs)[:, None] * ones[:, 1:] / self.num_features
            return Frame(0 * ones, ones), Columns(ones[:, 1:], variances, 0 * variances)
        centre = sums / sums[:, -2, None].clamp(min=1e-300)
        centre[:, -2] = 0.0
        columns = self._of_runs(self._columns, runs)
        if in_context.any():
            seen = torch.stack(Columns.seen_in(evidence, centre), 1)
            columns = torch.where(in_context[:, None, None], seen, columns)
        factors = torch.nn.functional.pad(columns[:, 0], (0, 2), value=1.0)
        return Frame(centre, factors), Columns(*columns.unbind(1))

    def _variances(self, runs: Tensor, saw_arms: Tensor, learns: bool) -> tuple[Tensor, Tensor]:
        """The four variances [B, 4] from which a fit starts, and which of them it may change."""
        variances = allocate((len(runs), len(_VARIANCES)), self.device)
        for kind, (name, absent) in enumerate(_VARIANCES.items()):
            variances[:, kind] = vars(self)[name][runs] if name in vars(self) else absent
        learns_residual = self._has_residuals and self._given_residual is None
        kinds = self._has_offset, self._has_offset, learns_residual, self._learns_noise
        is_frozen = self._refit_due[runs, None] == torch.inf
        is_free = torch.tensor(kinds, device=self.device) & ~is_frozen & learns
        # Only an arm's own outcomes tell this fit of residuals; see `sums.py` for the others.
        residual = variances[:, RESIDUAL]
        start = saw_arms * torch.where(residual > 0, residual, variances[:, NOISE])
        residual.copy_(torch.where(is_free[:, RESIDUAL], start, residual))
        return variances, is_free & (variances > 0)

    def _adopt(
        self, runs: Tensor, frame: Frame, regression: Regression, solution: Solution, learns: bool
    ) -> None:
        self._theta[runs], self._factor[runs] = frame.restored(solution.theta, solution.factor)
        variances = regression.variances
        if self._has_offset:
            self._prior_variance[runs], self._indicator_variance[runs] = variances[:, :RESIDUAL].T
            standard = regression.coefficient_variances()
            self._coefficient_variances[runs] = standard * frame.factors[:, :-2].square()
        if self._has_residuals:
            self._residual_variance[runs], self._retained[runs] = variances[:, RESIDUAL], 1.0
        if learns:
            growth = min(
                max(self._theta.shape[1] * _GROWTH_PER_COEFFICIENT, REFIT_GROWTH), _MOST_GROWTH
            )
            due = next_due(self._told[runs], growth)
            self._refit_due[runs] = torch.where(self._refit_due[runs] < torch.inf, due, torch.inf)

    # Files.

    def _saved_arguments(self) -> dict[str, Any]:
        given = {"prior_std": root_of(self._given_prior), "residual_std": self._given_residual}
        return super()._saved_arguments() | given

    def _restore(self, state: dict[str, Any]) -> None:
        if self._has_residuals and state.get("residuals", self._residuals).shape[1] > FEATURES:
            self._expect_features()
        super()._restore(state)
        if self._has_offset and "columns" not in state:
            # The file's model had one prior variance and no residuals, as this has until its refit.
            self._measure_columns()
            self._coefficient_variances.copy_(self._prior_variance[:, None])
            self._residual_variance.zero_()
