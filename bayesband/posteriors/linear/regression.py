"""Bayesian linear regression, by a square-root Kalman filter."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, device_of
from bayesband.backend.blas import single_threaded_torch
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations, degrees_of
from bayesband.posteriors.gaussian import GaussianPosterior
from bayesband.posteriors.gp.priors import LinearProcess
from bayesband.posteriors.gp.process import Process
from bayesband.posteriors.linear import kalman, sums
from bayesband.posteriors.linear.coefficients import OFFSET_PRIOR_WEIGHT
from bayesband.posteriors.linear.evidence import NOISE, RESIDUAL, Evidence
from bayesband.posteriors.linear.hierarchical import HierarchicalRegression
from bayesband.posteriors.linear.process import ResidualProcess
from bayesband.posteriors.linear.residuals import OUTCOME, WEIGHT, copy_row
from bayesband.posteriors.schedule import Schedule, plan_on_marked
from bayesband.validation.arrays import ArrayLike

_MOST_STEPS = 40
_ROUNDING = 1e-14


@routine
def _note(
    run: int, seen: tuple[Array, ...], has_offset: int, statistics: tuple[Array, ...], due: Array
) -> None:
    """Count the outcomes. With an offset the first sets the origin, so that their squares do not
    swamp their spread. The first that differs shows their unit, and is worth a refit."""
    origins, degrees, in_context, is_flat, lowest, highest = statistics
    arms, amounts, values, _, rows, _ = seen
    for slot in range(values.shape[1]):
        constant, is_seen = 0.0, False
        for term in range(arms.shape[2]):
            if arms[run, slot, term] >= 0:
                constant, is_seen = constant + amounts[run, slot, term], True
        if is_seen and degrees_of(seen, run, slot) > 0.0:
            if has_offset and degrees[run] == 0.0 and abs(constant) >= 0.5:
                origins[run] = values[run, slot] / constant
            degrees[run] += degrees_of(seen, run, slot)
            lowest[run] = min(lowest[run], values[run, slot])
            highest[run] = max(highest[run], values[run, slot])
            in_context[run] += rows.shape[1] > 0
            expected = origins[run] * constant
            if is_flat[run] and abs(values[run, slot] - expected) > 1e-14 * abs(expected):
                due[run], is_flat[run] = True, False


class BayesianLinear(HierarchicalRegression, GaussianPosterior):
    """Bayesian linear regression: arm e has the mean features[e] . theta, plus a residual.

    With `prior_std` and `noise_std` given it is the Kalman filter for theta ~ N(0, prior_std^2 I).
    A scale left `None` is learned by marginal likelihood. What sums of arms tell of the residuals
    is approximated arm by arm.

    Args:
        features: [L, d], or [..., L, d] for a batch.
        prior_std: Of each coefficient. With `None`, an offset common to all arms is learned too,
            and the features' units and offsets do not matter.
        noise_std: Of one outcome.
        residual_std: Of each arm's own deviation from what its features predict, with which a wrong
            model recovers. By default it is learned if `prior_std` is, and otherwise 0.

    Examples:
        >>> posterior = bb.BayesianLinear([[1.0], [2.0]], prior_std=1.0, noise_std=1.0)
        >>> posterior.update([0], [4.0])
        >>> posterior.mean.round(decimals=6).tolist()
        [2.0, 4.0]
    """

    _offset_variance = 1 / OFFSET_PRIOR_WEIGHT
    _belief = (*HierarchicalRegression._belief, "_information", "_noise_variance")
    _for_refits = ("_gram", "_origin", "_weight", "_told", "_in_context", "_is_flat", "_refit_due")
    _per_run = (
        *_belief,
        *HierarchicalRegression._per_arm,
        *HierarchicalRegression._for_learning,
        *(*_for_refits, "_lowest", "_highest", "_shares", "_tally"),
    )
    _by_member = (*HierarchicalRegression._by_member, "_signal")
    # Those of `sums.py`. They exist only once a sum has been told.
    _shares: Tensor
    _tally: Tensor

    def __init__(
        self,
        features: ArrayLike,
        prior_std: float | None = None,
        noise_std: float | None = None,
        *,
        residual_std: float | None = None,
    ) -> None:
        device, features = device_of(features), self._named_features(features)
        super().__init__(features.shape[-2], features.shape[:-2], device, noise_std)
        self._set_prior(features, prior_std, residual_std)
        self._learns_noise = noise_std is None
        self.learns_scales = prior_std is None or noise_std is None
        self._is_refitted = self.learns_scales or self._has_residuals
        supports = HierarchicalRegression.supports | GaussianPosterior.supports
        supports -= {"sums"} if residual_std else set()
        self.supports = supports if self._is_refitted else supports | {"ellipsoid"}
        stored = self._features[:, : self.num_features]
        signal = torch.linalg.vector_norm(stored, dim=(1, 2)).square() / self.num_arms
        self._signal = torch.where(signal > 0, signal, 1.0)
        runs, size = self._theta.shape
        self._information = allocate((runs,), device)
        if self._is_refitted:
            self._gram = allocate((runs, size + 1, size + 1), device)
            self._origin, self._weight, self._told, self._in_context = (
                allocate((runs,), device) for _ in range(4)
            )
            self._lowest, self._highest = (
                allocate((runs,), device, fill=it) for it in (math.inf, -math.inf)
            )
            self._is_flat = allocate((runs,), device, torch.bool, fill=self.learns_scales)
            self._refit_due = allocate(
                (runs,), device, fill=1.0 if self.learns_scales else math.inf
            )

    def _arms_as_points(self) -> Tensor:
        return self._features[0, : self.num_features].T + self._centre[0]

    def process(self) -> Process:
        self._require_one_run()
        with self.plans.lock:
            linear = LinearProcess(self._centre[0], self._theta[0].clone(), self._factor[0].clone())
            if not self._has_residuals:
                return linear
            every = torch.arange(self.num_arms, device=self.device)
            (rows,), (weights,) = self._arm_rows(self._residuals, every[:1], every)
            signal = weights * self._residual_variance
            k = signal / (signal + self._noise_variance)
            stds = torch.nn.functional.pad(1 - k, (0, 1), value=1.0).sqrt() * self.residual_std
            return ResidualProcess(linear, self._arms_as_points(), (k * rows).T, stds)

    def _arms_for_paths(self) -> Tensor:
        points = self._arms_as_points()
        if not self._has_residuals:
            return points
        return torch.cat([points, torch.arange(self.num_arms, device=self.device)[:, None]], 1)

    def freeze(self) -> None:
        if self.learns_scales:
            self._refit_due.fill_(torch.inf)
            self._is_flat.fill_(False)

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_centres(program)

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_spreads(program)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        return self._plan_samples(program, stream, n)

    def plan_information(self, program: Program) -> Tensor:
        """Half the log of det(prior covariance) / det(covariance), [runs], for given scales."""
        return self._information

    def _plan_own_outcomes(self, program: Program, sign: float) -> dict[str, Tensor | float]:
        count, own = (
            program.map(copy_row, self.num_arms, self._residuals, row) for row in (WEIGHT, OUTCOME)
        )
        worst = self._lowest if sign > 0 else self._highest
        return {"count": count, "own": own, "noise": self._noise_variance, "worst": worst}

    def plan_update(self, program: Program, seen: Observations) -> None:
        # With as many features as arms, a residual would add nothing to what theta can express.
        has_sums = seen.arms.shape[2] > 1 and self.num_features < self.num_arms
        if not (has_sums and self._has_residuals) or seen.features.shape[1]:
            return super().plan_update(program, seen)
        self._expect_sums()
        due = Schedule(self._told, self._refit_due).plan_due(program, seen)
        super().plan_update(program, seen)
        model, state = (self._features, self._theta), (self._shares, self._tally)
        given = seen, model, self._plan_residuals(program), state, (self._gram, self._origin)
        scratch = program.buffer(2, self._theta.shape[1] + 1), program.buffer(self.num_arms)
        program.launch(sums.share_out, *given, *scratch)
        plan_on_marked(program, due, self._fit_residual_variance)

    def _expect_sums(self) -> None:
        if not self._has_shares:
            shares = allocate((self.runs, 2, self.num_arms), self.device)
            vars(self).update(_shares=shares, _tally=allocate((self.runs, 2), self.device))

    @property
    def _has_shares(self) -> bool:
        return "_shares" in vars(self)

    @property
    def _per_arm(self) -> tuple[str, ...]:  # type: ignore[override]
        return *HierarchicalRegression._per_arm, *("_shares",) * self._has_shares

    def _fit_residual_variance(self, runs: list[int]) -> None:
        with single_threaded_torch():
            for part, arms in self._in_parts(runs):
                theta, counts, size = self._theta[part], self._counts[part], self._theta.shape[1]
                means, weights = self._arm_rows(self._residuals, part, arms)
                errors = means[:, -1] - (theta[:, None] @ means[:, :-1])[:, 0]
                noise = self._noise_variance[part]
                errors /= noise[:, None].sqrt()
                ratio = sums.residual_variance(errors, weights, size, counts.mean(1))
                own = self._features if len(self._features) == 1 else self._features[part]
                predictions = (theta[:, None] @ own.double())[:, 0]
                least = sums.least_variance(predictions, counts, self._tally[part], size)
                self._residual_variance[part] = torch.maximum(ratio * noise, least)

    def _plan_observing(
        self, program: Program, seen: Observations, scratch: Tensor, gains: Tensor
    ) -> Tensor | None:
        due, statistics = None, (program.buffer(0, 0), program.buffer())
        if self._is_refitted:
            schedule, statistics = Schedule(self._told, self._refit_due), (self._gram, self._origin)
            due = schedule.plan_due(program, seen)
            noted = self._origin, self._weight, self._in_context, self._is_flat
            extremes = self._lowest, self._highest
            program.launch(_note, seen, self._has_offset, (*noted, *extremes), due)
            schedule.plan_count(program, seen)
        state = self._theta, self._factor, self._noise_variance, self._information
        model = (self._features, self._centre), state, self._plan_residuals(program)
        program.launch(kalman.observe, seen, *model, statistics, scratch, gains)
        return due if self.learns_scales else None

    def _statistics(self) -> tuple[Tensor, ...]:
        return (self._gram, self._weight) if self._is_refitted else ()

    def _evidence(self, runs: Tensor, arms: Tensor) -> Evidence:
        """With outcomes relative to the origin."""
        gram = self._gram[runs]
        if not self._has_residuals:
            return Evidence(gram, gram[:, :, :0], gram[:, 0, :0])
        is_own = self._residuals[runs[:, None], WEIGHT, arms] > 0
        if self._has_shares:
            is_own &= self._shares[runs[:, None], sums.IS_SHARED, arms] == 0
        arms, is_own = arms[is_own.any(0)], is_own[:, is_own.any(0)]
        means, weights = self._arm_rows(self._residuals, runs, arms)
        means[:, -1] -= self._origin[runs, None]
        return Evidence(gram, means, weights * is_own)

    def _pool(self, runs: Tensor, arms: Tensor, is_leaving: Tensor) -> None:
        if self._has_residuals:
            evidence = self._evidence(runs, arms[is_leaving[arms]])
            self._gram[runs] = evidence.all_pooled(self._precisions(runs, evidence.weights))

    def _fit(self, runs: Tensor, arms: Tensor, learns: bool) -> None:
        evidence, origin = self._evidence(runs, arms), self._origin[runs]
        frame, regression = self._prepare(runs, evidence, self._in_context[runs] > 0, learns)
        evidence = frame.applied_to(evidence)
        degrees = (self._weight[runs] - float(self._has_offset)).clamp(min=1.0)
        # While all outcomes are equal, their size is the only hint of the unit.
        squares, hint = evidence.squares()[:, -1] / degrees, origin.square()
        is_flat = squares <= 1e-28 * hint
        squares = torch.where(
            is_flat, torch.where(hint > 0, hint, 1.0), _ROUNDING * squares * degrees
        )
        solution, every = regression.solve(evidence), torch.ones_like(is_flat)
        for _ in range(_MOST_STEPS * learns):
            regression.learn(evidence, solution, degrees, squares, every)
            if not regression.is_learning.any():
                break
            solution = regression.solve(evidence)
        if self._has_shares:
            self._carry_shares(runs, regression.variances)
        self._adopt(runs, frame, regression, solution, learns)
        self._theta[runs, -1] += origin
        self._noise_variance[runs] = regression.variances[:, NOISE]

    def _carry_shares(self, runs: Tensor, variances: Tensor) -> None:
        """Keep what imagined outcomes have told, across a refit that has found `variances` [B, 4].

        The noise of a sum includes what the features miss, which falls as the actions settle. That
        makes the earlier outcomes no more precise.
        """
        shared, held = self._shares[runs, sums.IS_SHARED], self._residual_variance[runs]
        fall = (variances[:, NOISE] / self._noise_variance[runs]).clamp(max=1.0)
        self._residuals[runs, WEIGHT] *= torch.where(shared > 0, fall[:, None], 1.0)
        variances[:, RESIDUAL] = torch.where(shared.any(1), held, variances[:, RESIDUAL])

    def _restore(self, state: dict[str, Any]) -> None:
        if "shares" in state:
            self._expect_sums()
        super()._restore(state)
