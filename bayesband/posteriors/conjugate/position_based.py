"""The posterior of items' attractions, and of positions' examination, from clicks on lists."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.random import Stream, lane_state, next_beta, next_uniform
from bayesband.backend.routine import Array, routine, row_of
from bayesband.parts.observations import Observations
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.examination import ClickTables, evidence_of, totals_of
from bayesband.posteriors.lists import ListPosterior
from bayesband.validation.arrays import ArrayLike, as_count
from bayesband.validation.positions import as_examination

_TABLES = "_views", "_clicks", "_examination", "_factor", "_until_refit"
_BY_ARM = "_views", "_clicks"
_MOST_TRIES = 1000


@routine
def _summarize(
    run: int, arms: Array, is_refitted: Array, tables: tuple[Array, ...], counts: Array, sums: Array
) -> None:
    for place in range(counts.shape[1] if is_refitted[run] else arms.shape[1]):
        arm = place if is_refitted[run] else arms[run, place, 0]
        if arm >= 0:
            counts[run, arm], sums[run, arm] = evidence_of(run, arm, tables)


@routine
def _log_prob(theta: float, powers: tuple[float, float], item: tuple[Array, ...]) -> float:
    (a, b), (views, clicks, kappa) = powers, item
    total = a * math.log(theta) + (b * math.log1p(-theta) if b > 0.0 else 0.0)
    for position in range(len(kappa)):
        if views[position] > clicks[position]:
            total += (views[position] - clicks[position]) * math.log1p(-kappa[position] * theta)
    return total


@routine
def _slope_and_curvature(
    theta: float, powers: tuple[float, float], item: tuple[Array, ...]
) -> tuple[float, float]:
    (a, b), (views, clicks, kappa) = powers, item
    slope, curvature = a / theta - b / (1.0 - theta), a / theta**2 + b / (1.0 - theta) ** 2
    for position in range(len(kappa)):
        ratio = kappa[position] / (1.0 - kappa[position] * theta)
        slope -= (views[position] - clicks[position]) * ratio
        curvature += (views[position] - clicks[position]) * ratio * ratio
    return slope, curvature


@routine
def _mass(rate: float, length: float) -> float:
    """The integral of exp(rate x) from 0 to `length`."""
    return math.expm1(min(rate * length, 700.0)) / rate if rate != 0.0 else length


@routine
def _draw_exactly(
    run: int, lane: int, keys: Array, shapes: tuple[Array, ...], tables: tuple, out: Array
) -> None:
    """The density is log-concave, so tangents on both sides of its mode bound it for rejection."""
    (alpha, beta, means, variances), arm = shapes, lane % tables[0].shape[2]
    a = alpha[row_of(alpha, run), min(arm, alpha.shape[1] - 1)]
    b = beta[row_of(beta, run), min(arm, beta.shape[1] - 1)]
    state, (shown, _, clicked) = lane_state(keys, run, lane), totals_of(run, arm, tables)
    if shown == 0.0:
        out[run, lane] = next_beta(a, b, state)[0]
        return
    powers = a - 1.0 + clicked, b - 1.0
    item = tables[0][run, :, arm], tables[1][run, :, arm], tables[2][run]
    mode, std = means[run, arm], math.sqrt(variances[run, arm])
    for _ in range(_MOST_TRIES):
        slope, curvature = _slope_and_curvature(mode, powers, item)
        step = min(max(slope / max(curvature, 1.0), -0.5 * mode), 0.5 * (1.0 - mode))
        mode += step
        if abs(step) < 0.5 * std:
            break
    low, high = max(mode - std, 0.5 * mode), min(mode + std, 0.5 + 0.5 * mode)
    rise, fall = (
        _slope_and_curvature(low, powers, item)[0],
        _slope_and_curvature(high, powers, item)[0],
    )
    at_low, at_high = _log_prob(low, powers, item), _log_prob(high, powers, item)
    knot = low + (at_high - at_low - fall * (high - low)) / max(rise - fall, 1e-300)
    knot = min(max(knot, low), high)
    peak = max(at_low + rise * (knot - low), at_high + fall * (knot - high))
    left, right, theta = _mass(-rise, knot), _mass(fall, 1.0 - knot), mode
    for _ in range(_MOST_TRIES):
        u, state = next_uniform(state)
        v, state = next_uniform(state)
        area = u * (left + right) - left
        rate = rise if area < 0.0 else fall
        shift = math.log1p(max(rate * area, 1e-16 - 1.0)) / rate if rate != 0.0 else area
        theta = min(max(knot + shift, 1e-300), 1.0 - 1e-16)
        if math.log(v) <= _log_prob(theta, powers, item) - peak - rate * shift:
            break
    out[run, lane] = theta


class PositionBasedModel(ListPosterior, BetaBernoulli):
    """The items' attractions under position-based clicks, from the clicks at each position.

    An item of attraction theta is clicked at position i with the probability examination[i] theta.
    Each item has the Beta of the same estimate and information, given the examination. It is
    worked out anew from all the clicks whenever a learned examination changes. Where that is given
    instead, draws are from the exact posterior.

    `update` takes lists [..., k] and their clicks.

    Args:
        num_arms: L.
        k: The length of a list.
        examination: Each position's probability of being examined, [k]. By default it is learned,
            and scaled to be 1 at the best position.
        learn_prior: Fit one Beta prior to all the items. By default it is uniform.

    Examples:
        >>> posterior = bb.PositionBasedModel(3, 2)
        >>> posterior.update([[0, 1], [1, 0]], [[0.4, 0.1], [0.2, 0.2]], counts=10_000)
        >>> [round(it, 2) for it in posterior.examination.tolist()]
        [1.0, 0.5]
    """

    supports = BetaBernoulli.supports | {"positions"}
    feedbacks = ("PositionBased",)
    _per_run = _TABLES

    def __init__(
        self,
        num_arms: int,
        k: int,
        examination: ArrayLike | None = None,
        *,
        learn_prior: bool = False,
    ) -> None:
        super().__init__(num_arms, *(None if learn_prior else 1.0,) * 2)
        self.k, self.learn_prior = as_count(k, "k"), bool(learn_prior)
        self._known = as_examination(examination, self.k)
        tables = ClickTables.empty(1, self.num_arms, self.k, self._known, self.device)
        vars(self).update(zip(_TABLES, tables, strict=True))

    @property
    def examination(self) -> Tensor:
        """Each position's probability of being examined, as given or as learned, [..., k]."""
        with self.plans.lock:
            return self._shaped(self.tables.examination.clone())

    @property
    def tables(self) -> ClickTables:
        """Its own memory, for an acquisition's plan."""
        return ClickTables(*(vars(self)[name] for name in _TABLES))

    def add_arms(self, count: int) -> None:  # type: ignore[override]
        """Add items at the end, with no data.

        Args:
            count: N, how many.
        """
        super().add_arms(count)

    def plan_rounds(self, program: Program, seen: Observations, rounds: int, keep: float) -> None:
        tables = self.tables
        tables.plan_check(program, seen, rounds)
        if keep < 1.0:
            self.plan_forget(program, keep**rounds)
        is_refitted = tables.plan_tally(program, seen.discounted(program, rounds, keep), rounds)
        program.launch(_summarize, seen.arms, is_refitted, tables, self._counts, self._sums)

    def plan_forget(self, program: Program, keep: float) -> None:
        super().plan_forget(program, keep)
        self.tables.plan_forget(program, keep)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        if self._known is None:
            return super().plan_draws(program, stream, n)
        prior = program.once(self, lambda: self._plan_prior(program))
        moments = self.plan_mean(program), self.plan_variance(program)
        given = stream.plan_keys(program), (prior["alpha"], prior["beta"], *moments), self.tables
        return program.map(_draw_exactly, n * self.num_arms, *given).view(-1, n, self.num_arms)

    @property
    def _by_arm(self) -> tuple[str, ...]:  # type: ignore[override]
        return *super()._by_arm, *_BY_ARM

    def _append(self, count: int, names: Any, **columns: Tensor | float) -> None:
        super()._append(count, names, **columns, **dict.fromkeys(_BY_ARM, 0.0))

    def _saved_arguments(self) -> dict[str, Any]:
        return {"examination": self._known}
