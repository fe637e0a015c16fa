"""The record of an optimization: its space, and every experiment begun in it."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, cast

import numpy as np
import pandas as pd

from bayesband.backend.locks import Guard
from bayesband.optimization.candidates import Candidates
from bayesband.optimization.constraints import Constraints
from bayesband.optimization.designs import Columns
from bayesband.optimization.objectives import Objectives
from bayesband.optimization.ranges import Ranges
from bayesband.optimization.space import DONE, FAILED, PENDING, Space, Trial
from bayesband.optimization.surrogate import suspects
from bayesband.optimization.warp import Warp
from bayesband.readers.cells import unused_name
from bayesband.validation.alignment import beside

MOST_TRIALS = 10_000
_LARGEST_LISTED_SPACE = 20_000
_AS_BEFORE: Any = object()


class Campaign:
    """The part of `Optimizer` that keeps the books. Each change of state is one step."""

    _space: Space
    _ranges: dict[Any, Any] | None
    _constraints: Any
    _goals: Objectives
    _trials: list[Trial]
    _guard: Guard
    _seed: int
    _surrogate: Any

    def tell(self, rows: Any, values: Any, std: Any = None) -> None:
        """Record the outcomes of experiments. A row that is told again is a replicate.

        It warns of a result that stands far apart from all the others, and of a new choice.

        Args:
            rows: N designs, as a DataFrame, a Series, a dict or a list of dicts. They are matched
                with the inputs by name, and need not come from `ask` or lie within the space.
            values: [N] outcomes, which may be infinite. With several objectives or limits, a table
                with a column for each, and NaN for what was not measured. A Series or DataFrame is
                matched with the rows by label, unless it has only row numbers; a list or an array
                by position.
            std: The standard errors of the values, where they are known: in the same form, or one
                number for each outcome. Noise beyond them is still learned. A result with the error
                0 is never taken for a slip.
        """
        with self._guard.lock:
            rows = self._space.columns.as_frame(rows)
            outcomes, errors = self._goals.read(values, rows), self._goals.read_errors(std, rows)
            if isinstance(values, pd.DataFrame) and len(values) == len(rows):
                self._space.columns.check_order(rows, beside(values, rows, "values"))
            if self._surrogate is not None and (errors > 0).any():
                raise ValueError("a surrogate of your own models its noise itself; leave out std")
            space, found = self._identify(rows, self._trials)
            told = zip(found, outcomes, errors, strict=True)
            trials = self._closing([Trial(it.design, it.number, DONE, *rest) for it, *rest in told])
            if doubt := self._first_doubt(space, trials):
                warnings.warn(doubt, stacklevel=2)
            self._commit(space, trials, _model=None)

    def tell_failed(self, rows: Any) -> None:
        """Record experiments that gave no outcome. They, and designs like them, are avoided.

        Args:
            rows: The designs, as for `tell`.
        """
        with self._guard.lock:
            space, found = self._identify(rows, self._trials)
            self._commit(space, self._closing([it._replace(status=FAILED) for it in found]))

    def add_pending(self, rows: Any) -> None:
        """Record experiments that are under way, but did not come from `ask`.

        Args:
            rows: The designs, as for `tell`.
        """
        with self._guard.lock:
            # Numbered as if the pending ones were over: a second run of a design is a new trial.
            space, found = self._identify(rows, [it._replace(status=DONE) for it in self._trials])
            self._commit(space, self._trials + found)

    def cancel(self, rows: Any) -> None:
        """Take back pending experiments, which may then be suggested again.

        Args:
            rows: The designs, as for `tell`. Each must be pending.
        """
        with self._guard.lock:
            space, trials = self._space, list(self._trials)
            rows = space.columns.as_frame(rows)
            found = space.identify(space.columns.read(rows), rows.index, trials)
            for row, trial in enumerate(found):
                if (place := _place_of_pending(trials, trial)) is None:
                    cells = space.describe(rows, row)
                    raise ValueError(f"row {rows.index[row]} is not pending: {cells}")
                del trials[place]
            self._commit(space, trials)

    def retract(self, rows: Any) -> None:
        """Take back results or failures, such as one that was mistyped and is to be told anew.

        Args:
            rows: The designs, as for `tell`. Of replicates the last goes, unless the rows have the
                columns of the outcomes, as those of `history` and `outliers()` do.
        """
        with self._guard.lock:
            space, goals, trials = self._space, self._goals, list(self._trials)
            rows = space.columns.as_frame(rows)
            named = [k for k, name in enumerate(goals.names) if name in rows]
            told = rows[[goals.names[k] for k in named]].to_numpy(float)
            wanted = np.hstack([space.columns.read(rows), told])
            held = np.hstack([space.stacked(trials), self._outcomes()[:, named]])
            kept = np.ones(len(trials), bool)
            is_over = np.array([trial.status != PENDING for trial in trials], bool)
            for row, cells in enumerate(wanted):
                is_equal = np.isclose(held, cells, 1e-6, 0, equal_nan=True).all(1)
                if not len(places := np.flatnonzero(is_equal & is_over & kept)):
                    design = space.describe(rows, row)
                    raise ValueError(f"row {rows.index[row]} has no such result: {design}")
                kept[places[-1]] = False
            self._commit(
                space, [trials[i] for i in np.flatnonzero(kept)], _fitted_at=0, _model=None
            )

    def set_space(self, space: Any, constraints: Iterable[Any] | None = _AS_BEFORE) -> None:
        """Go on in another space with the same inputs. Every trial is kept, even if it is outside.

        Args:
            space: As for `Optimizer`, with other ranges, choices or candidates.
            constraints: New ones, or `None` for none. By default they stay.
        """
        with self._guard.lock:
            state = self._built(
                space, self._constraints if constraints is _AS_BEFORE else constraints
            )
            new, old = state.pop("_space"), self._space
            if differing := set(new.columns.names) ^ set(old.columns.names):
                name = min(differing, key=str)
                raise ValueError(f"the new space must have the same inputs, but {name!r} differs")
            rows = old.frame(self._trials)
            new, designs = new.admitting(rows)
            found = new.identify(designs, rows.index, [])
            keeps_labels = isinstance(old, Ranges) and isinstance(new, Ranges)
            trials = [
                trial._replace(design=it.design, number=trial.number if keeps_labels else it.number)
                for trial, it in zip(self._trials, found, strict=True)
            ]
            self._commit(new, trials, **state)

    @property
    def history(self) -> pd.DataFrame:
        """Every trial in the order begun, with its `value` and `status`: pending, done or failed.

        Named outcomes have a column each in place of `value`. If an input has the name of one of
        our columns, an underscore is added to ours.
        """
        with self._guard.lock:
            frame = self._with_outcomes(self._trials, self._outcomes())
            frame[unused_name("status", frame.columns)] = [trial.status for trial in self._trials]
            return frame

    @property
    def remaining(self) -> float:
        """How many designs can still be suggested; infinite for a dict of more than 20,000."""
        return self._space.count_open(self._trials)

    def _unfitted(self, space: Space) -> dict[str, Any]:
        """The state of a model that has to start afresh."""
        raise NotImplementedError

    def _built(self, space: Any, constraints: Any) -> dict[str, Any]:
        """The state that stands for a user's space."""
        constraints = list(constraints) if isinstance(constraints, Iterator) else constraints
        built = _as_space(space, constraints, np.random.default_rng(self._seed))
        is_table = isinstance(space, pd.DataFrame)
        ranges = None if is_table else {name: copy.copy(it) for name, it in space.items()}
        return {"_space": built, "_ranges": ranges, "_constraints": copy.deepcopy(constraints)}

    def _given_space(self) -> Any:
        return self._ranges or cast(Candidates, self._space).table

    def _commit(self, space: Space, trials: list[Trial], **state: Any) -> None:
        check_count(len(trials))
        if space is not self._space:
            state |= self._unfitted(space)
        vars(self).update(state, _space=space, _trials=trials)  # in one step, even under Ctrl-C

    def _identify(self, rows: Any, trials: list[Trial]) -> tuple[Space, list[Trial]]:
        """The space with room for the rows, and their trials."""
        rows = self._space.columns.as_frame(rows)
        check_count(len(rows))
        self._space.columns.check_spelling(rows)
        space, designs = self._space.admitting(rows)
        found = space.identify(designs, rows.index, trials)
        for old, new in zip(self._space.columns, space.columns, strict=True):
            if not new.numeric and (added := new.others[len(old.others) :]):
                warnings.warn(
                    f"{added[0]!r} is a new choice of {new.name!r}. It is learned from, but not "
                    "suggested unless set_space adds it",
                    stacklevel=3,
                )
        return space, found

    def _closing(self, finished: list[Trial]) -> list[Trial]:
        """All trials, with each of the `finished` in place of its pending one, or at the end."""
        trials, has_pending = list(self._trials), self._count(PENDING) > 0
        for trial in finished:
            place = _place_of_pending(trials, trial) if has_pending else None
            trials[slice(len(trials), None) if place is None else slice(place, place + 1)] = [trial]
        return trials

    def _first_doubt(self, space: Space, trials: list[Trial]) -> str:
        """Names a result that is suspect among `trials` and was not before, if there is one."""
        done = [trial for trial in trials if trial.status == DONE]
        for k, name in enumerate(self._goals.names):
            if doubted := _suspect(space, done, k):
                before = _suspect(space, [t for t in self._trials if t.status == DONE], k)
                for trial in (it for it in doubted if not any(it is old for old in before)):
                    value = self._goals.signs[k] * trial.outcomes[k]
                    return (
                        f"the {name} {value:g} of row {space.frame([trial]).index[0]} stands far "
                        "apart from all others. If it is mistyped, retract it; see outliers()"
                    )
        return ""

    def _two_choices(self) -> str:
        """A remark on a list that may have been meant as a range, if there is one."""
        for column in self._space.columns:
            if column.numeric and len(column.choices) == 2:
                return (
                    f"; {column.name!r} is the list {list(column.choices)}, which is two choices. "
                    f"For a range, write the tuple {column.choices}"
                )
        return ""

    def _count(self, status: str) -> int:
        return sum(trial.status == status for trial in self._trials)

    def _outcomes(self, field: str = "outcomes") -> np.ndarray:
        """[N, K], in the user's signs; or with another `field` of the trials, that as it is."""
        table = np.full((len(self._trials), len(self._goals.names)), np.nan)
        for row, trial in enumerate(self._trials):
            if trial.status == DONE:
                table[row] = getattr(trial, field)
        return table * self._goals.signs if field == "outcomes" else table

    def _with_outcomes(self, trials: list[Trial], outcomes: np.ndarray) -> pd.DataFrame:
        frame = self._space.frame(trials)
        for name, values in zip(self._goals.names, outcomes.T, strict=True):
            frame[name] = values
        return frame


def check_count(trials: int) -> None:
    if trials > MOST_TRIALS:
        raise ValueError(f"{trials:,} experiments are above the limit of {MOST_TRIALS:,}")


def _suspect(space: Space, done: list[Trial], k: int) -> list[Trial]:
    values = np.array([trial.outcomes[k] for trial in done])
    rows = np.flatnonzero(~np.isnan(values))
    if (warp := Warp(values[rows])).is_identity:
        return []
    errors = np.array([trial.errors[k] for trial in done])[rows]
    return [done[row] for row in rows[suspects(warp, space.stacked(done)[rows], errors) > 0]]


def _place_of_pending(trials: list[Trial], wanted: Trial) -> int | None:
    pending = (i for i, trial in enumerate(trials) if trial.status == PENDING)
    return next((i for i in pending if trials[i].number == wanted.number), None)


def _as_space(space: Any, constraints: Any, rng: np.random.Generator) -> Space:
    if isinstance(space, pd.DataFrame):
        return Candidates(space, constraints)
    if not isinstance(space, Mapping) or not space:
        raise ValueError("space must be a DataFrame of candidates, or a dict of ranges and choices")
    columns = Columns.from_space(space)
    if math.prod(column.size for column in columns) > _LARGEST_LISTED_SPACE:
        return Ranges(Constraints(constraints, columns).narrowed(), constraints, rng)
    designs = columns.settled(np.array(list(product(*(c.every_value() for c in columns)))))
    first = np.sort(np.unique(designs, axis=0, return_index=True)[1])
    return Candidates(columns.write(designs[first]), constraints, columns)
