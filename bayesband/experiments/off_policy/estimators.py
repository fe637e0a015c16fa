"""Self-normalised importance weighting and doubly robust estimates, with their intervals.

A cell is an arm, or an arm at a position. The policy's demand for a cell in a round is the
probability that it chooses it, times the arm's known multiplier. A row's weight is the demand for
its cell over its propensity. With rewards r, a model q of them and the mean demand M of a round,

    importance weighted = M * sum(weight * r) / sum(weight)      (Swaminathan and Joachims 2015)
    doubly robust = mean over rounds of sum(demand * q) + sum(weight * (r - q))  (Dudik et al. 2011)

The second is not normalised, since that would double its bias under a logging policy that learns.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from bayesband.experiments.off_policy.rows import Rows
from bayesband.experiments.off_policy.trials import Trials
from bayesband.experiments.offline import beta_quantile

# In standard errors: a smaller shortfall of the weights is taken for chance, and a greater one for
# choices that the logging policy never makes. Between the two the interval widens gradually.
_CHANCE, _EVIDENT = 2.0, 3.0
# Chance can hide a real shortfall, so any is allowed rewards this many standard deviations away.
_DEVIATIONS = 1.5
_NUMBERS_PER_STEP = 1 << 20


class Estimate(NamedTuple):
    """A mean reward per round, and the ends of its interval."""

    value: float
    low: float
    high: float


class Predictions(NamedTuple):
    """What a model says of the rewards."""

    residuals: np.ndarray
    """[R]."""
    rounds: np.ndarray
    """[N], the sum over cells of demand times reward."""
    pairs: np.ndarray
    """[P], the sum over the group's rounds."""
    reach: tuple[float, float] = -1.0, 1.0
    """How far below and above its prediction a reward may lie."""


class Weighting:
    """A policy's `trials` beside a log's `rows`, whose rewards have been scaled to [0, 1].

    It holds the P pairs of a group and a cell for which there is any demand. Estimates are of the
    reward for each unit of demand, and so lie in [0, 1] too.
    """

    def __init__(self, rows: Rows, trials: Trials, multipliers: np.ndarray) -> None:
        self.rows, self.trials, size = rows, trials, len(multipliers)
        groups, draws, actions = trials
        self._sizes = np.bincount(groups)
        draw, slot = np.nonzero(actions >= 0)
        cells = actions[draw, slot] + slot * size * rows.by_position
        width = int(max(cells.max(initial=0), rows.cells.max())) + 1
        self._group_of_draw = np.repeat(np.arange(len(draws)), draws)
        keys, self._pair_of_pick, counts = np.unique(
            self._group_of_draw[draw] * width + cells, return_inverse=True, return_counts=True
        )
        if len(keys) == 0 or not multipliers[keys % width % size].any():
            raise ValueError("the policy chooses nothing that has any weight")
        self._draw_of_pick, (self._groups, cells) = draw, np.divmod(keys, width)
        self.cells = np.flatnonzero(is_wanted := np.bincount(cells, minlength=width) > 0)
        self._columns = (is_wanted.cumsum() - 1)[cells]
        self._multipliers = multipliers[cells % size]
        self._demand = counts / draws[self._groups] * self._multipliers
        self._round_demand = np.bincount(self._groups, self._demand, len(draws))[groups]
        self.demand = float(self._round_demand.sum())

        wanted = groups[rows.rounds] * width + rows.cells
        self._pair_of_row = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        is_match = keys[self._pair_of_row] == wanted
        self.weights = is_match * self._demand[self._pair_of_row] / rows.propensities
        self._round_weights = self._by_round(self.weights)
        self.total = float(self.weights.sum())
        self._is_unseen = np.bincount(rows.cells, minlength=width)[cells] == 0
        unseen = np.bincount(self._groups, self._demand * self._is_unseen, len(draws))[groups]
        self._unseen = float(unseen.sum()) / self.demand
        self._shortfall, self._error = self._shortfall_from(self._round_demand - unseen)

    @property
    def effective_sample_size(self) -> float:
        """Kish's, in rows."""
        return float(1 / np.square(self.weights / self.total).sum()) if self.total else 0.0

    @property
    def uncovered(self) -> float:
        """The share of the demand that is for cells with no row, or that the weights lack."""
        return min(self._unseen + self._evidence * self._shortfall, 1.0) if self.total else 1.0

    def predict(
        self, coefficients: np.ndarray, design: np.ndarray, folds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `rounds` and `pairs` of `Predictions`, from the `coefficients` [folds, C, D] of
        `cells`, and the rounds' `design` [N, D] and `folds` [N]."""
        groups, rounds = self.trials.groups, np.arange(len(folds))
        fold_of_group = np.zeros(len(self._sizes), np.int64)
        fold_of_group[groups] = folds
        table = coefficients.reshape(-1, design.shape[1])
        places = fold_of_group[self._groups] * len(self.cells) + self._columns
        shape = len(self._sizes), len(table)
        mixed = sparse.csr_array((self._demand, (self._groups, places)), shape) @ table
        sums = sparse.csr_array((np.ones(len(rounds)), (groups, rounds))) @ design
        return _products(design, rounds, mixed, groups), _products(
            sums, self._groups, table, places
        )

    def estimates(
        self, model: Predictions, level: float, floor: float, ceiling: float
    ) -> tuple[Estimate, Estimate]:
        """Without the model and with it. What is uncovered may earn from `floor` to `ceiling`."""
        if not self.total:
            return Estimate(math.nan, floor, ceiling), Estimate(math.nan, floor, ceiling)
        tail = (1 - level) / 2
        # Normalising the weights is the same as modelling every reward by their weighted mean.
        mean = float(self.weights @ self.rows.rewards) / self.total
        constant = Predictions(
            self.rows.rewards - mean, mean * self._round_demand, mean * self._sizes[self._groups]
        )
        plain = self._estimate(constant, self.total, tail, floor, ceiling)
        robust = self._estimate(model, self.demand, tail, floor, ceiling)
        # Manski's bounds. No model can narrow them, since it has no rows there to learn from.
        most = min(max(self._shortfall - special.ndtri(tail) * self._error, 0.0), 1.0)
        lowest = plain.low + most * (floor - plain.low)
        highest = plain.high + most * (ceiling - plain.high)

        def widened(it: Estimate, residuals: np.ndarray) -> Estimate:
            centred = residuals - self.weights @ residuals / self.total
            deviation = math.sqrt(self.weights @ centred**2 / self.total)
            gap = max(self._shortfall, 0.0) * _DEVIATIONS * deviation
            low = it.low - max(gap, self._evidence * (it.low - lowest))
            high = it.high + max(gap, self._evidence * (highest - it.high))
            return Estimate(it.value, max(low, floor), min(high, ceiling))

        return widened(plain, constant.residuals), widened(robust, model.residuals)

    def _estimate(
        self, model: Predictions, total: float, tail: float, floor: float, ceiling: float
    ) -> Estimate:
        """`total` is what the weighted residuals are divided by."""
        weighted, direct = self.weights * model.residuals, float(model.rounds.sum()) / self.demand
        value = direct + float(weighted.sum()) / total

        # A round's terms are added before they are squared, since the items of one slate meet the
        # same user. A log that has too few of the policy's choices is no more precise for that.
        terms = weighted / min(total, self.total)
        by_round = self._by_round(terms) + model.rounds / self.demand
        variance = float(by_round.var()) * len(by_round)
        by_pair = np.bincount(self._pair_of_row, terms, len(self._groups))
        worth = by_pair / self._demand.clip(1e-300) + model.pairs / self.demand
        variance += self._variance_of_trials(worth * self._multipliers)

        value = min(max(value, 0.0), 1.0)
        share = 1 / (1 + self.total / self._round_weights.max())
        unseen = float(self._demand @ (model.pairs * self._is_unseen)) / self.demand

        def end(reach: float, quantile: float, bound: float) -> float:
            # As in `mean_interval`, one more round is added at that end of the range. It has the
            # greatest weight, since that is the kind of round that a log most easily lacks.
            extra = min(max(value + reach, 0.0), 1.0)
            mean = value + share * (extra - value)
            padded = (1 - share) ** 2 * variance + share**2 * (extra - mean) ** 2
            own = beta_quantile(mean, padded, quantile)
            return own + self._unseen * bound - unseen if self._unseen else own

        low, high = end(model.reach[0], tail, floor), end(model.reach[1], 1 - tail, ceiling)
        return Estimate(value, max(min(low, value), floor), min(max(high, value), ceiling))

    def _variance_of_trials(self, worth: np.ndarray) -> float:
        """The Monte Carlo error that a group's rounds share, for what each pair is `worth`."""
        groups, draws = self._group_of_draw, self.trials.draws
        if len(draws) == self.rows.num_rounds:
            return 0.0
        values = np.bincount(self._draw_of_pick, worth[self._pair_of_pick], len(groups))
        values -= (np.bincount(groups, values) / draws)[groups]
        variances = np.bincount(groups, values**2) / (draws - 1)
        return float((variances / draws * (1 - 1 / self._sizes)).sum())

    def _shortfall_from(self, expected: np.ndarray) -> tuple[float, float]:
        """The share of the demand that the weights lack, and its standard error if none is lost.

        Where the logging policy could choose all that the policy does, a round's weights add up
        to its demand on average.
        """
        if not self.total:
            return 0.0, 0.0
        gaps = (expected - self._round_weights) / self.demand
        variance = np.square(gaps - gaps.mean()).sum() * max(expected.sum() / self.total, 1.0)
        return float(gaps.sum()), math.sqrt(variance) + 1e-9

    @property
    def _evidence(self) -> float:
        return min(max((self._shortfall / self._error - _CHANCE) / (_EVIDENT - _CHANCE), 0.0), 1.0)

    def _by_round(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows.rounds, values, self.rows.num_rounds)


def _products(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray) -> np.ndarray:
    """The inner product of each `left[i]` with its `right[j]`, in little memory."""
    step = _NUMBERS_PER_STEP // left.shape[1]
    parts = (slice(start, start + step) for start in range(0, len(i), step))
    return np.concatenate([np.einsum("nd,nd->n", left[i[it]], right[j[it]]) for it in parts])
