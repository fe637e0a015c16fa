"""Suggests experiments and learns from their outcomes."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from bayesband.backend.locks import Guard
from bayesband.optimization import plots
from bayesband.optimization.candidates import Candidates
from bayesband.optimization.columns import Column, Columns
from bayesband.optimization.ranges import Ranges
from bayesband.optimization.space import DONE, FAILED, PENDING, Space, Trial
from bayesband.optimization.surrogate import ACQUISITIONS, Surrogate
from bayesband.posteriors.gp.matern import MaternProcess
from bayesband.posteriors.schedule import next_due
from bayesband.readers.cells import unused_name
from bayesband.saving.file import PathLike
from bayesband.saving.savable import Savable, checked_like
from bayesband.saving.writer import save
from bayesband.validation.alignment import beside
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_TRIALS = 10_000
MOST_IN_A_BATCH = 1536
_LARGEST_LISTED_SPACE = 20_000
# Up to this many outcomes a fit is cheap, and follows every one; then only growth by a tenth.
_ALWAYS_REFIT, _REFIT_GROWTH = 100, 1.1


class Optimizer(Savable):
    """Ask-and-tell Bayesian optimization over a table of candidates, or ranges and choices.

    The first designs fill the space. Later ones maximise an acquisition function under a Gaussian
    process with a Matérn 5/2 kernel, fitted to the outcomes. A call that raises changes nothing.

    Args:
        space: A DataFrame with a row for each candidate, or a dict that gives each input
            `(low, high)`, `Integer(low, high)`, `Log(low, high)` or a list of choices.
        maximize: Whether greater outcomes are better.
        constraints: Linear constraints on numeric inputs, each like
            `({"a": 1, "b": 1}, "<=", 100)`, with "<=", ">=" or "==". They limit what is
            suggested, and not what may be told.
        seed: Seed of all randomness; by default a fresh one.
        initial: The number of space-filling designs; by default 5 of a table, and 5 to 10 of
            ranges. They go on until 2 outcomes are known.
        acquisition: "ei" (expected improvement), "pi" (probability of improvement), "ucb"
            (mean + 2 std) or "greedy" (the mean).

    Example:
        >>> optimizer = bb.Optimizer({"heat": (20, 120), "solvent": ["THF", "DMF"]}, seed=0)
        >>> plate = optimizer.ask(3)
        >>> optimizer.tell(plate.iloc[:2], [12.0, 48.5])
        >>> optimizer
        Optimizer(['heat', 'solvent'], maximize=True; 2 done, 1 pending, 0 failed)
    """

    def __init__(
        self,
        space: pd.DataFrame | Mapping[Any, Any],
        *,
        maximize: bool = True,
        constraints: Iterable[Any] | None = None,
        seed: int | None = None,
        initial: int | None = None,
        acquisition: str = "ei",
    ) -> None:
        if acquisition not in ACQUISITIONS:
            known = ", ".join(ACQUISITIONS)
            raise ValueError(f"acquisition must be one of {known}, not {acquisition!r}")
        self._acquisition, self._sign = acquisition, 1.0 if maximize else -1.0
        fresh = int(np.random.default_rng().integers(2**62))
        self._seed, self._asks = as_count(fresh if seed is None else seed, "seed", least=0), 0
        constraints = list(constraints) if isinstance(constraints, Iterator) else constraints
        self._space = _as_space(space, constraints, np.random.default_rng(self._seed))
        self._columns, self._constraints = self._space.columns, copy.deepcopy(constraints)
        is_table = isinstance(space, pd.DataFrame)
        self._ranges = None if is_table else {name: copy.copy(it) for name, it in space.items()}
        self._guard = Guard()
        usual = min(max(2 * len(self._columns), 5), 10) if isinstance(self._space, Ranges) else 5
        self.initial = usual if initial is None else as_count(initial, "initial", least=0)
        # Outcomes are stored with the sign that makes more better.
        self._trials: list[Trial] = []
        self._prior, self._fitted_at = MaternProcess(self._columns.inputs()), 0
        self._surrogate: Surrogate | None = None

    def ask(self, n: int = 1) -> pd.DataFrame:
        """Suggest the designs to try next, which become pending.

        Pending designs and earlier picks of the batch count as measured at their predicted means.

        Args:
            n: The size of the batch.

        Returns:
            n rows, with a column for each input. Candidates keep their index.
        """
        with self._guard.lock:
            n, trials, left = as_count(n, "n"), list(self._trials), self.remaining
            if left == 0:
                raise ValueError(
                    "the pool is exhausted: every candidate has been tried or is pending"
                )
            if n > left:
                raise ValueError(f"{n} were asked for, but only {left} candidates are left")
            if n > MOST_IN_A_BATCH:
                raise ValueError(f"a batch of {n:,} is above the limit of {MOST_IN_A_BATCH:,}")
            _check_count(len(trials) + n)
            rng, model = np.random.default_rng([self._seed, self._asks + 1]), None
            done, failed, search = self._count(DONE), self._count(FAILED), self._space.searcher(rng)
            for _ in range(n):
                if done < 2 or len(trials) - failed < self.initial:
                    trials.append(self._space.space_filling(trials, rng))
                else:
                    model = self._model()
                    trials.append(search(model.acquisition(self._acquisition, trials), trials))
            designs, fit = self._space.frame(trials[-n:]), {}
            # Only here does a fit become the next one's start: looking at a model changes nothing.
            if model is not None and model.prior is not self._prior:
                fit = {"_prior": model.prior, "_fitted_at": done}
            # In one step, even under Ctrl-C.
            vars(self).update(fit, _trials=trials, _asks=self._asks + 1)
            return designs

    def tell(self, rows: Any, values: ArrayLike) -> None:
        """Record the outcomes of experiments. A row that is told again is a replicate.

        Args:
            rows: N designs, as a DataFrame, a Series, a dict or a list of dicts. They are matched
                with the inputs by name, and need not come from `ask`.
            values: [N] outcomes. A Series is matched with the rows by label, unless it has only
                row numbers; a list or an array by position.
        """
        rows = self._columns.as_frame(rows)
        outcomes = as_numbers(beside(values, rows, "values"), "values")
        if outcomes.size != len(rows) or np.squeeze(outcomes).ndim > 1:
            raise ValueError(f"values has shape {outcomes.shape}, for {len(rows)} rows")
        if np.isnan(outcomes).any():
            row = rows.index[np.isnan(outcomes).argmax()]
            raise ValueError(f"row {row} has the value NaN; if it failed, use tell_failed")
        self._record(rows, DONE, self._sign * as_finite(outcomes, "values").ravel())

    def tell_failed(self, rows: Any) -> None:
        """Record experiments that gave no outcome. They, and designs like them, are avoided.

        Args:
            rows: The designs, as for `tell`.
        """
        rows = self._columns.as_frame(rows)
        self._record(rows, FAILED, np.full(len(rows), np.nan))

    def add_pending(self, rows: Any) -> None:
        """Record experiments that are under way, but did not come from `ask`.

        Args:
            rows: The designs, as for `tell`.
        """
        rows = self._columns.as_frame(rows)
        with self._guard.lock:
            _check_count(len(self._trials) + len(rows))
            # Numbered as if the pending ones were over: a second run of a design is a new trial.
            others = [trial._replace(status=DONE) for trial in self._trials]
            self._trials = [*self._trials, *self._space.identify(rows, others)]

    def cancel(self, rows: Any) -> None:
        """Take back pending experiments, which may then be suggested again.

        Args:
            rows: The designs, as for `tell`. Each must be pending.
        """
        with self._guard.lock:
            rows, trials = self._columns.as_frame(rows), list(self._trials)
            for row, trial in enumerate(self._space.identify(rows, trials)):
                if (place := _place_of_pending(trials, trial)) is None:
                    cells = self._space.describe(rows, row)
                    raise ValueError(f"row {rows.index[row]} is not pending: {cells}")
                del trials[place]
            self._trials = trials

    @property
    def history(self) -> pd.DataFrame:
        """Every trial in the order begun, with its `value` and `status`: pending, done or failed.

        If an input has one of those two names, an underscore is added to ours.
        """
        with self._guard.lock:
            frame = self._space.frame(self._trials)
            frame[unused_name("value", frame.columns)] = self._outcomes()
            frame[unused_name("status", frame.columns)] = [trial.status for trial in self._trials]
            return frame

    @property
    def remaining(self) -> float:
        """How many designs can still be suggested; infinite for a dict of more than 20,000."""
        return self._space.count_open(self._trials)

    def predict(self, rows: Any) -> pd.DataFrame:
        """The posterior of the noise-free outcome.

        Args:
            rows: The designs, as for `tell`. They need not be candidates.

        Returns:
            The columns `mean` and `std`, with the index of `rows`.
        """
        rows = self._columns.as_frame(rows)
        designs = self._columns.read(rows)
        if np.isnan(designs).any():
            row, column = np.argwhere(np.isnan(designs))[0]
            name = self._columns[column].name
            raise ValueError(f"row {rows.index[row]}: {name!r} cannot be {rows[name].iloc[row]!r}")
        mean, std = self._model().predict(designs)
        return pd.DataFrame({"mean": self._sign * mean, "std": std}, index=rows.index)

    def best(self) -> pd.Series:
        """The tested design with the best posterior mean, which may not have the best outcome."""
        return self._space.frame([self._best()]).astype(object).iloc[0]

    def plot_progress(self, ax: Axes | None = None) -> Axes:
        """Plot each outcome in order, and the best so far.

        Args:
            ax: The Matplotlib axes to draw on; by default those of a new figure.
        """
        failed = [trial.status == FAILED for trial in self._trials]
        return plots.progress(self._outcomes(), failed, self._sign, ax)

    def plot_predictions(self, ax: Axes | None = None) -> Axes:
        """Plot each tested design's leave-one-out prediction against what was measured.

        Args:
            ax: The Matplotlib axes to draw on; by default those of a new figure.
        """
        return plots.predictions(self._model(), self._sign, ax)

    def plot_posterior(self, x: Any, y: Any = None, ax: Axes | None = None) -> Axes:
        """Plot the prediction over one or two inputs, with the others as in `best()`.

        Args:
            x: The name of the input along the horizontal axis.
            y: The name of a second input, for a heat map of the posterior mean.
            ax: The Matplotlib axes to draw on; by default those of a new figure.
        """
        columns, names = self._columns, [x] if y is None else [x, y]
        if unknown := [name for name in names if name not in columns.names]:
            raise ValueError(f"there is no input {unknown[0]!r}")
        varied = [columns.names.index(name) for name in names]
        return plots.posterior(self._model(), columns, self._best().design, varied, self._sign, ax)

    def save(self, path: PathLike) -> None:
        """Write the space, every trial and the random state to one file that `load` opens.

        Args:
            path: The file. An existing one is replaced in one step.
        """
        with self._guard.lock:
            save(self, path)

    def __repr__(self) -> str:
        counts = ", ".join(f"{self._count(status)} {status}" for status in (DONE, PENDING, FAILED))
        names = self._columns.names
        inputs = names if len(names) <= 8 else f"{len(names):,} inputs"
        return f"Optimizer({inputs}, maximize={self._sign > 0}; {counts})"

    def _saved_arguments(self) -> dict[str, Any]:
        space = self._ranges or cast(Candidates, self._space).table
        return {"space": space, "maximize": self._sign > 0, "acquisition": self._acquisition}

    def _saved_state(self) -> dict[str, Any]:
        trials, model = self._trials, self._surrogate
        return super()._saved_state() | {
            "designs": np.reshape([t.design for t in trials], (len(trials), len(self._columns))),
            "numbers": [trial.number for trial in trials],
            "statuses": [trial.status for trial in trials],
            "outcomes": [float(trial.outcome) for trial in trials],
            "fit": (self._prior.logs, self._prior.centre, self._prior.scale),
            # A second fit to the same outcomes would start from the first, and so differ.
            "fit_is_current": model is not None and model.prior is self._prior,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        numbers, (logs, centre, scale) = state["numbers"], state["fit"]
        like = np.zeros((len(numbers), len(self._columns)))
        fields = checked_like(like, state["designs"], "designs"), numbers, state["statuses"]
        self._trials = [Trial(*trial) for trial in zip(*fields, state["outcomes"], strict=True)]
        logs = checked_like(self._prior.logs, logs, "logs")
        self._prior, self._surrogate = MaternProcess(self._prior.inputs, logs, centre, scale), None
        if state["fit_is_current"]:
            self._surrogate = Surrogate(self._columns, self._trials, self._prior, refit=False)

    def _reseed(self, seed: int) -> None:
        self._seed, space = seed, self._saved_arguments()["space"]
        self._space = _as_space(space, self._constraints, np.random.default_rng(seed))

    def _guard_of_state(self) -> Guard:
        return self._guard

    def _count(self, status: str) -> int:
        return sum(trial.status == status for trial in self._trials)

    def _outcomes(self) -> np.ndarray:
        return self._sign * np.array([trial.outcome for trial in self._trials])

    def _best(self) -> Trial:
        model = self._model()
        return model.tested[int(model.fitted.argmax())]

    def _model(self) -> Surrogate:
        with self._guard.lock:
            if self._surrogate is None:
                if (done := self._count(DONE)) == 0:
                    raise ValueError("no outcome has been told yet")
                refit = done <= _ALWAYS_REFIT or done >= next_due(self._fitted_at, _REFIT_GROWTH)
                self._surrogate = Surrogate(self._columns, self._trials, self._prior, refit)
            return self._surrogate

    def _record(self, rows: pd.DataFrame, status: str, outcomes: np.ndarray) -> None:
        with self._guard.lock:
            trials, pending = list(self._trials), self._count(PENDING)
            _check_count(len(trials) - pending + len(rows))
            for trial, outcome in zip(self._space.identify(rows, trials), outcomes, strict=True):
                place = _place_of_pending(trials, trial) if pending else None
                where = slice(len(trials), None) if place is None else slice(place, place + 1)
                trials[where] = [trial._replace(status=status, outcome=outcome)]
            surrogate = None if status == DONE else self._surrogate
            vars(self).update(_trials=trials, _surrogate=surrogate)


def _place_of_pending(trials: list[Trial], wanted: Trial) -> int | None:
    pending = (i for i, trial in enumerate(trials) if trial.status == PENDING)
    return next((i for i in pending if trials[i].number == wanted.number), None)


def _check_count(trials: int) -> None:
    if trials > MOST_TRIALS:
        raise ValueError(f"{trials:,} experiments are above the limit of {MOST_TRIALS:,}")


def _as_space(space: Any, constraints: Any, rng: np.random.Generator) -> Space:
    if isinstance(space, pd.DataFrame):
        return Candidates(space, constraints)
    if not isinstance(space, Mapping) or not space:
        raise ValueError("space must be a DataFrame of candidates, or a dict of ranges and choices")
    columns = Columns(Column.from_range(name, allowed) for name, allowed in space.items())
    if math.prod(column.size for column in columns) > _LARGEST_LISTED_SPACE:
        return Ranges(columns, constraints, rng)
    levels = [c.from_unit((np.arange(c.size) + 0.5) / c.size) for c in columns]
    return Candidates(columns.write(np.array(list(product(*levels)))), constraints, columns)
