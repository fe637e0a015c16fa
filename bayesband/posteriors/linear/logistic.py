"""Bayesian logistic regression with a Laplace approximation."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, device_of, owned
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.random import Stream
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations
from bayesband.posteriors.gaussian import plan_normal_quantile
from bayesband.posteriors.linear.evidence import Evidence
from bayesband.posteriors.linear.hierarchical import HierarchicalRegression
from bayesband.posteriors.linear.kalman import absorb, gain_row, predict, sum_features
from bayesband.posteriors.linear.laplace import LEAST_CURVATURE, Laplace, Trials
from bayesband.posteriors.linear.logit_normal import plan_moments, sigmoid, to_probability
from bayesband.posteriors.linear.residuals import add_to_means, lone_arm
from bayesband.posteriors.schedule import Schedule
from bayesband.validation.arrays import UNIT, ArrayLike

# Outcomes in contexts are kept for refits until there are this many. A quarter more fit in, so that
# any update of up to that size finds room.
_MOST_KEPT, _SPARE = 2048, 512
_MOST_NEWTON_STEPS = 100


@routine
def _mode(mean: float, pull: float, outcome: float) -> float:
    """The z with z = mean + pull (outcome - sigmoid(z)), by Newton's steps within a bracket."""
    low, high, z = mean + pull * (outcome - 1.0), mean + pull * outcome, mean
    for _ in range(_MOST_NEWTON_STEPS):
        p = sigmoid(z)
        miss = z - mean - pull * (outcome - p)
        low, high = (low, z) if miss > 0.0 else (z, high)
        step = miss / (1.0 + pull * p * (1.0 - p))
        if abs(step) < 1e-6:
            return z - step
        z = z - step if 2.0 * abs(step) < high - low or abs(step) < 0.5 else 0.5 * (low + high)
    return z


@routine
def _observe(
    run: int,
    seen: tuple[Array, ...],
    design: tuple[Array, ...],
    state: tuple[Array, ...],
    residuals: tuple[Array, ...],
    scratch: Array,
    gains: Array,
) -> None:
    """An outcome is taken as the Gaussian one with its slope and curvature at the new mode."""
    coefficients, factors, trials, successes = state
    (arms, _, values, _, rows, _), row = seen, scratch[run, 0]
    for slot in range(values.shape[1]):
        gain = gains[run, gain_row(run, slot, gains)]
        weight = sum_features(run, slot, seen, design, row)
        if weight == 0.0:
            continue
        arm = lone_arm(run, slot, seen, residuals[0])
        mean, variance, own = predict(run, arm, state, residuals, scratch)
        z = _mode(mean, weight * (variance + own), values[run, slot])
        p = sigmoid(z)
        curvature = max(weight * p * (1.0 - p), LEAST_CURVATURE)
        target, noise = z + weight * (values[run, slot] - p) / curvature, 1.0 / curvature + own
        absorb(
            coefficients[run], factors[run], scratch[run, 1], target - mean, variance, noise, gain
        )
        if arm >= 0:
            row[len(row) - 1] = target
            add_to_means(run, arm, residuals[0], curvature, row)
        if rows.shape[1] == 0:
            trials[run, arms[run, slot, 0]] += weight
            successes[run, arms[run, slot, 0]] += weight * values[run, slot]


@routine
def _keep(
    run: int,
    seen: tuple[Array, ...],
    design: tuple[Array, ...],
    kept: tuple[Array, ...],
    due: Array,
) -> None:
    rows, weights, arms, filled = kept
    for slot in range(seen[2].shape[1]):
        row = rows[run, filled[run]]
        weights[run, filled[run]] = sum_features(run, slot, seen, design, row)
        row[len(row) - 1] = seen[2][run, slot]
        if arms.shape[1]:
            arms[run, filled[run]] = max(seen[0][run, slot, 0], 0)
        filled[run] += weights[run, filled[run]] > 0.0
    if filled[run] > _MOST_KEPT:
        due[run] = True


@routine
def _rate(trials: float, successes: float) -> float:
    return successes / max(trials, 1e-300)


class BayesianLogistic(HierarchicalRegression):
    """Bayesian logistic regression with a Laplace approximation.

    Arm e has the log-odds features[e] . theta plus a residual, with theta ~ N(0, prior_std^2 I),
    and outcomes are in [0, 1]. The approximation is updated online, and found anew from all the
    data each time that they have grown by a fifth. Of outcomes in contexts, the latest thousand or
    two are kept for that, and older ones stay as the Gaussian that they then amounted to.

    Args:
        features: [L, d], or [..., L, d] for a batch.
        prior_std: Of each coefficient. By default it is learned, along with an intercept, and the
            features' units and offsets do not matter. If it is given there is no intercept.
        residual_std: Of each arm's own deviation in log-odds, with which a wrong model recovers.
            By default it is learned if `prior_std` is, and otherwise 0.

    Examples:
        >>> posterior = bb.BayesianLogistic([[10.0], [50.0], [90.0]])  # prices
        >>> posterior.update([0, 1], [0.06, 0.02], counts=1000)
        >>> posterior.mean[:2].round(decimals=2).tolist()
        [0.06, 0.02]
    """

    outcome_range = UNIT
    _offset_variance = 9.0
    _tables = ("_residuals", "_settled")
    _per_arm = (*HierarchicalRegression._per_arm, "_trials", "_successes")
    _for_refits = ("_gram", "_settled", "_rows", "_weights", "_row_arms", "_filled")
    _per_run = (
        *HierarchicalRegression._belief,
        *_per_arm,
        *HierarchicalRegression._for_learning,
        *(*_for_refits, "_told", "_refit_due"),
    )

    def __init__(
        self,
        features: ArrayLike,
        prior_std: float | None = None,
        *,
        residual_std: float | None = None,
    ) -> None:
        device, features = device_of(features), self._named_features(features)
        super().__init__(features.shape[-2], features.shape[:-2], device)
        self._set_prior(features, prior_std, residual_std)
        self._trials, self._successes = (torch.zeros_like(self._counts) for _ in range(2))
        runs, size = self._theta.shape
        # Each has an outcome, or for the Gaussian its precision times its mean, as a last column.
        self._gram = allocate((runs, size, size + 1), device)
        self._filled = allocate((runs,), device, torch.int64)
        self._told = allocate((runs,), device)
        self._refit_due = allocate((runs,), device, fill=2.0)
        if self._has_residuals:
            self._settled = torch.zeros_like(self._residuals)
        self._make_room(0 if self._has_residuals else _MOST_KEPT + _SPARE)

    def _make_room(self, rows: int) -> None:
        self._rows = allocate((self.runs, rows, self._theta.shape[1] + 1), self.device)
        self._weights = allocate((self.runs, rows), self.device)
        if self._has_residuals:
            self._row_arms = allocate((self.runs, rows), self.device, torch.int64)

    def _grow_tables(self) -> None:
        super()._grow_tables()
        self._make_room(_MOST_KEPT + _SPARE)

    @property
    def _most_rows(self) -> int:
        return self._rows.shape[1]

    def plan_mean(self, program: Program) -> Tensor:
        return self._plan_moments(program)[0]

    def plan_variance(self, program: Program) -> Tensor:
        return self._plan_moments(program)[1]

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        latent = self._plan_centres(program), self._plan_spreads(program)
        return program.map(
            to_probability, self.num_arms, plan_normal_quantile(program, *latent, levels)
        )

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        log_odds = self._plan_samples(program, stream, n)
        return program.map(to_probability, n * self.num_arms, log_odds.flatten(1)).view_as(log_odds)

    def _plan_moments(self, program: Program) -> tuple[Tensor, ...]:
        def plan() -> tuple[Tensor, ...]:
            return plan_moments(program, self._plan_centres(program), self._plan_spreads(program))

        return program.once(self, plan)

    def _plan_own_outcomes(self, program: Program, sign: float) -> dict[str, Tensor | float]:
        tables = {"trials": self._trials, "successes": self._successes}
        rates = plan_elementwise(program, self.num_arms, _rate, tables)
        return {"count": self._trials, "own": rates, "noise": 0.0, "worst": math.nan}

    def _plan_observing(
        self, program: Program, seen: Observations, scratch: Tensor, gains: Tensor
    ) -> Tensor | None:
        schedule, design = Schedule(self._told, self._refit_due), (self._features, self._centre)
        due = schedule.plan_due(program, seen)
        schedule.plan_count(program, seen)
        if seen.features.shape[1] > _SPARE:
            program.host(partial(self._take_log, seen))
            return None
        state = self._theta, self._factor, self._trials, self._successes
        program.launch(_observe, seen, design, state, self._plan_residuals(program), scratch, gains)
        if seen.features.shape[1]:
            arms = self._row_arms if self._has_residuals else program.buffer(0, dtype=torch.int64)
            program.launch(
                _keep, seen, design, (self._rows, self._weights, arms, self._filled), due
            )
        return due

    def _statistics(self) -> tuple[Tensor, ...]:
        return self._trials, self._successes, self._gram, self._weights

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if not 0 <= self._filled.min() <= self._filled.max() <= min(_MOST_KEPT, self._most_rows):
            raise ValueError("the number of kept outcomes is out of range")

    def _take_log(self, seen: Observations) -> None:
        """Too many to keep, so they are fitted as a whole while they are at hand."""
        arms, _, values, weights, features, _ = seen
        trials = (arms[:, :, 0] >= 0) * (weights if weights.numel() else torch.ones_like(values))
        features = torch.nn.functional.pad(
            features - self._centre[:, None], (0, int(self._has_offset)), value=1.0
        )
        log = Trials(features.mT, trials, values.where(trials > 0, 0.0), arms[:, :, 0].clamp(min=0))
        for runs, known in self._in_parts(list(range(self.runs))):
            self._fit(runs, known, True, Trials(*(part[runs] for part in log)))
        self._drop_variances()

    def _trials_of(self, runs: Tensor, arms: Tensor) -> Trials:
        """A row for each of the `arms` with its own features, and then the kept rows."""
        trials = self._trials[runs[:, None], arms]
        rates = self._successes[runs[:, None], arms] / trials.clamp(min=1e-300)
        own = Trials(self._own_rows(runs, arms), trials, rates, arms.expand_as(trials))
        if not (most := int(self._filled[runs].max())):
            return own
        rows, is_kept = (
            self._rows[runs, :most],
            torch.arange(most, device=self.device) < self._filled[runs, None],
        )
        kept_arms = self._row_arms[runs, :most] if self._has_residuals else 0 * is_kept
        weights = self._weights[runs, :most] * is_kept
        return own.followed_by(Trials(rows.mT[:, :-1], weights, rows[:, :, -1], kept_arms))

    def _fit(self, runs: Tensor, arms: Tensor, learns: bool, log: Trials | None = None) -> None:
        trials = self._trials_of(runs, arms)
        trials = trials if log is None else trials.followed_by(log)
        problem = self._laplace(runs, arms, trials)
        log_odds = self._log_odds(runs, arms, problem)
        in_context = (trials.counts[:, len(arms) :] > 0).any(1)
        evidence = problem.evidence(log_odds)
        frame, regression = self._prepare(runs, evidence, in_context, learns)
        frame.centre[:, -1] = 0.0  # the intercept's prior is about even odds
        log_odds, evidence, solution = problem.maximize(log_odds, frame, regression)
        self._adopt(runs, frame, regression, solution, learns)
        if self._has_residuals:
            self._store(self._residuals, runs, arms, evidence)
        if log is not None or trials.counts.shape[1] > len(arms) + _MOST_KEPT:
            is_row = trials.counts > 0
            is_row[:, : len(arms)] = False
            later = is_row.flip(1).cumsum(1).flip(1)
            is_old = is_row & (later > _MOST_KEPT // 2) & (later[:, :1] > _MOST_KEPT)
            self._settle(runs, arms, problem, log_odds, is_old, torch.zeros_like(arms))

    def _pool(self, runs: Tensor, arms: Tensor, is_leaving: Tensor) -> None:
        problem = self._laplace(runs, arms, self._trials_of(runs, arms))
        is_old = is_leaving[problem.trials.arms]
        is_old[:, len(arms) :] &= self._has_residuals  # otherwise a kept row has no arm
        log_odds = self._log_odds(runs, arms, problem)
        self._settle(runs, arms, problem, log_odds, is_old, is_leaving[arms])

    def _reorder(self, order: list[int]) -> None:
        places = allocate((self.num_arms,), self.device, torch.int64)
        places[order] = torch.arange(len(order), device=self.device)
        super()._reorder(order)
        if self._has_residuals:
            self._row_arms = owned(places[self._row_arms], self.device)

    def _laplace(self, runs: Tensor, arms: Tensor, trials: Trials) -> Laplace:
        gram = torch.nn.functional.pad(self._gram[runs], (0, 0, 0, 1))
        gram[:, -1] = gram[:, :, -1].clone()
        if not self._has_seen_features:
            return Laplace(trials, gram)
        slots = torch.searchsorted(arms, trials.arms.contiguous()).clamp_(max=len(arms) - 1)
        return Laplace(trials, gram, slots, self._arm_rows(self._settled, runs, arms))

    def _log_odds(self, runs: Tensor, arms: Tensor, problem: Laplace) -> Tensor:
        """Of each row, at the present means."""
        theta = self._theta[runs]
        if not self._has_residuals:
            return problem.log_odds(theta, None)
        means, weights = self._arm_rows(self._residuals, runs, arms)
        signal = weights * self._residual_variance[runs, None]
        errors = means[:, -1] - (theta[:, None] @ means[:, :-1])[:, 0]
        return problem.log_odds(theta, signal / (signal + 1) * errors)

    def _store(self, table: Tensor, runs: Tensor, arms: Tensor, evidence: Evidence) -> None:
        _, means, weights = evidence
        rows = torch.cat([weights[:, None], means[:, -1:], means[:, :-1]], 1)
        table[runs[:, None], :, arms] = rows[:, : table.shape[1]].mT

    def _settle(
        self,
        runs: Tensor,
        arms: Tensor,
        problem: Laplace,
        log_odds: Tensor,
        is_old: Tensor,
        is_leaving: Tensor,
    ) -> None:
        """Keep the rows of `problem`, but those that are old only as the Gaussian that they are."""
        trials = problem.trials
        old = problem._replace(trials=trials._replace(counts=trials.counts * is_old))
        evidence = old.evidence(log_odds)
        precisions = self._precisions(runs, evidence.weights)
        if self._has_seen_features:
            self._store(self._settled, runs, arms, evidence)
            precisions *= is_leaving
        self._gram[runs] = evidence.all_pooled(precisions)[:, :-1]
        rows, is_kept = trials.rows(trials.rates).mT, (trials.counts > 0) & ~is_old
        is_kept[:, : len(arms)] = False
        for place, run in enumerate(runs.tolist()):
            kept = is_kept[place].nonzero()[:, 0]
            self._filled[run], first = len(kept), (run, slice(len(kept)))
            self._rows[first], self._weights[first] = rows[place, kept], trials.counts[place, kept]
            if self._has_residuals:
                self._row_arms[first] = trials.arms[place, kept]
