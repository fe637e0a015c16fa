"""Batches under rules that bind their designs together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from bayesband.optimization.candidates import Candidates
from bayesband.optimization.space import Options, Scores, Space, SpaceFilling, Trial
from bayesband.oracles.base import Oracle
from bayesband.validation.alignment import Axis, beside
from bayesband.validation.arrays import as_count, as_finite, as_mask, as_scalar

# In a space of ranges, the settings of `same` that are tried before giving up.
_MOST_SETTINGS = 16
_SOLVER = {"mip_rel_gap": 0.01, "node_limit": 1000}

AcquisitionAfter = Callable[[list[Trial]], Scores | None]
"""The acquisition function after these trials, or `None` while the space is still being filled."""


def restricted(space: Space, available: Any, is_table: bool, rng: np.random.Generator) -> Space:
    """The part that is `available`: some values by input, or a mask of a table's rows."""
    if available is None:
        return space
    if not isinstance(available, Mapping):
        table = _table_of(space, is_table, "a mask in available")
        mask = as_mask(beside(available, table, "available"), "available", (len(table),))
        return cast(Candidates, space).masked(mask)
    allowed = {}
    for name, values in available.items():
        if not pd.api.types.is_list_like(values) or len(values) == 0:
            raise ValueError(f"available must list the values of {name!r}, but has {values!r}")
        i, cells = space.columns.position(name), pd.Series(list(values), dtype=object, name=name)
        allowed[i] = space.columns[i].read(cells)
        if not (is_inside := space.columns[i].holds(allowed[i])).all():
            raise ValueError(f"{cells[is_inside.argmin()]!r} is outside the space of {name!r}")
    return space.restricted(allowed, rng)


class Plate:
    """Picks one design at a time, as the best member of the best plate that completes the earlier
    picks. So each pick sees the believer's new scores, and the rules can always be met."""

    def __init__(
        self, space: Space, is_table: bool, same: Any, at_most: Any, budget: Any, oracle: Any
    ) -> None:
        self._space, columns = space, space.columns
        if at_most is not None and not isinstance(at_most, Mapping):
            raise ValueError(f"at_most must be a dict of counts by input, not {at_most!r}")
        names = same if pd.api.types.is_list_like(same) else [] if same is None else [same]
        self._same = [columns.position(name) for name in names]
        self._caps = {
            columns.position(name): as_count(cap, f"at_most of {name!r}")
            for name, cap in (at_most or {}).items()
        }
        self._price, self._budget = _as_budget(budget, space, is_table)
        self._oracle = None
        if oracle is not None:
            if self.has_rules:
                raise ValueError("an oracle decides alone; leave out same, at_most and budget")
            self._oracle = _as_oracle(oracle, _table_of(space, is_table, "an oracle"))

    @property
    def has_rules(self) -> bool:
        return bool(self._same or self._caps or self._price or self._oracle)

    def fill(
        self,
        n: int,
        trials: list[Trial],
        acquisition_after: AcquisitionAfter,
        rng: np.random.Generator,
    ) -> list[Trial]:
        """n picks; under an oracle, those of its action, up to n."""
        if self._oracle is not None:
            return self._follow(self._oracle, n, trials, acquisition_after, rng)
        for space in self._settings(n, trials, acquisition_after, rng):
            picks: list[Trial] = []
            planned = np.empty((0, len(space.columns)))
            while len(picks) < n:
                options = _options(space, trials + picks, acquisition_after, planned, rng)
                if (plan := self._complete(n - len(picks), options, picks)) is None:
                    break
                picks.append(Trial(options.designs[plan[0]], int(options.numbers[plan[0]])))
                planned = options.designs[plan[1:]]
            else:
                return picks
        rules = {"same": self._same, "at_most": self._caps, "budget": self._price}
        given = " and ".join(name for name, rule in rules.items() if rule)
        raise ValueError(f"no {n} open designs were found that meet {given}")

    def _settings(
        self,
        n: int,
        trials: list[Trial],
        acquisition_after: AcquisitionAfter,
        rng: np.random.Generator,
    ) -> Iterator[Space]:
        """The space under each setting of `same`, by the worth of its n best designs."""
        space = self._space
        if not self._same:
            yield space
            return
        options = _options(space, trials, acquisition_after, space.stacked([]), rng)
        settings, groups = np.unique(options.designs[:, self._same], axis=0, return_inverse=True)
        groups, worth = groups.ravel(), _worth(options.scores)
        is_listed = isinstance(space, Candidates)
        # A search visits near copies of its best design, which are not worth as much each.
        totals = np.bincount(groups, worth * (_ranks(worth, groups) < (n if is_listed else 1)))
        order = np.argsort(-totals)
        for group in (
            order[np.bincount(groups)[order] >= n] if is_listed else order[:_MOST_SETTINGS]
        ):
            yield space.restricted(
                dict(zip(self._same, settings[group, :, None], strict=True)), rng
            )

    def _complete(self, k: int, options: Options, picks: list[Trial]) -> np.ndarray | None:
        """The k options of the greatest worth that the rules allow beside the picks, best first.

        Caps on several inputs, a count and a budget make no matroid, so this is an integer program.
        """
        from scipy import sparse
        from scipy.optimize import LinearConstraint, milp

        if (size := len(options.scores)) < k:
            return None
        worth, picked = _worth(options.scores), self._space.stacked(picks)
        rows, room, orders = [], [], [worth]
        for i, cap in self._caps.items():
            levels, codes = np.unique(options.designs[:, i], return_inverse=True)
            rows.append(sparse.csr_array((np.ones(size), (codes, np.arange(size)))))
            room.append(cap - (levels[:, None] == picked[:, i]).sum(1))
        if self._price:
            unit, numbers = self._budget or 1.0, np.array([t.number for t in picks], int)
            prices = self._price(options.designs, options.numbers) / unit
            rows.append(sparse.csr_array(prices[None]))
            room.append(np.array([self._budget - self._price(picked, numbers).sum()]) / unit)
            orders += [-prices, worth / (abs(prices) + 1e-9)]
        best = np.argsort(-worth)[:k]
        if not rows:
            return best
        matrix, limits = sparse.vstack(rows).tocsc(), np.concatenate(room)
        if (matrix[:, best].sum(1) <= limits).all():
            return best
        # Of the options that the caps treat alike, only the best and the cheapest few can matter.
        cells = np.unique(options.designs[:, list(self._caps)], axis=0, return_inverse=True)[1]
        kept = np.flatnonzero(np.min([_ranks(it, cells.ravel()) for it in orders], axis=0) < k)
        rules = [
            LinearConstraint(matrix[:, kept], ub=limits),
            LinearConstraint(np.ones(len(kept)), k, k),
        ]
        taken = milp(
            -worth[kept], integrality=1, bounds=(0, 1), constraints=rules, options={**_SOLVER}
        ).x
        if taken is None:
            return None
        plan = kept[taken > 0.5]
        return plan[np.argsort(-worth[plan])]

    def _follow(
        self,
        oracle: Oracle,
        n: int,
        trials: list[Trial],
        acquisition_after: AcquisitionAfter,
        rng: np.random.Generator,
    ) -> list[Trial]:
        """The earlier picks are kept in the oracle's action by scores that outweigh all others."""
        space, action = cast(Candidates, self._space), np.empty(0, int)
        picks: list[Trial] = []
        while len(picks) < n and space.count_open(trials + picks):
            options = _options(space, trials + picks, acquisition_after, space.stacked([]), rng)
            scores, picked = np.zeros(len(space.table)), [trial.number for trial in picks]
            scores[options.numbers] = _worth(options.scores)
            scores[picked] = 2 * scores.sum()
            proposed = oracle(
                (scores / scores.max()).clip(*oracle.score_range[:2]), scores > 0
            ).numpy()
            # A heuristic may drop a pick all the same. Its last action then stands.
            action = proposed if np.isin(picked, proposed).all() else action
            if not len(rest := np.setdiff1d(action, picked)):
                break
            picks.append(space.trial(rest[scores[rest].argmax()]))
        return picks


def _options(
    space: Space,
    trials: list[Trial],
    acquisition_after: AcquisitionAfter,
    planned: np.ndarray,
    rng: np.random.Generator,
) -> Options:
    return space.options(
        acquisition_after(trials) or SpaceFilling(space, trials, rng), trials, planned, rng
    )


def _worth(scores: np.ndarray) -> np.ndarray:
    """Positive and additive, from logarithms. Ranks keep the order where those underflow."""
    ranks = np.argsort(np.argsort(scores, kind="stable")) + 1
    return np.exp(scores - scores.max()) + 1e-3 * ranks / len(scores)


def _ranks(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Within each group, from 0 for the greatest."""
    return pd.Series(values).groupby(groups).rank(method="first", ascending=False).to_numpy() - 1


def _table_of(space: Space, is_table: bool, who: str) -> pd.DataFrame:
    if not is_table:
        raise ValueError(f"{who} goes by the rows of a table, so the space must be a DataFrame")
    return cast(Candidates, space).table


def _as_budget(
    budget: Any, space: Space, is_table: bool
) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray] | None, float]:
    """What gives the prices of designs with their numbers, and the most that a plate may cost."""
    if budget is None:
        return None, 0.0
    if not isinstance(budget, tuple | list) or len(budget) != 2:
        raise ValueError(f"budget must be (an input or the rows' prices, a total), not {budget!r}")
    prices, total = budget[0], as_scalar(budget[1], "the budget's total", low=0)
    if not pd.api.types.is_list_like(prices):
        if not space.columns[i := space.columns.position(prices)].numeric:
            raise ValueError(f"a budget needs numbers, but {prices!r} holds choices")
        return lambda designs, _: designs[:, i], total
    table = _table_of(space, is_table, "a list of prices")
    listed = as_finite(beside(prices, table, "the prices"), "the prices")
    if listed.shape != (len(table),):
        raise ValueError(f"the prices have shape {listed.shape}, for {len(table)} candidates")
    return lambda _, numbers: listed[numbers], total


def _as_oracle(oracle: Any, table: pd.DataFrame) -> Oracle:
    if not isinstance(oracle, Oracle) or not oracle.maximize:
        raise ValueError(f"oracle must be one that maximises, such as TopK(8), not {oracle!r}")
    if oracle.fractional or oracle.chooses_nodes:
        raise ValueError(f"{oracle!r} does not choose a set of arms, as a batch is")
    oracle.check_num_arms(len(table))
    return oracle.arranged(Axis.of_rows(table), Axis.of_rows(table))
