"""What an optimization has found: its model, predictions, best designs and plots."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesband.optimization import outlook, plots
from bayesband.optimization.campaign import Campaign
from bayesband.optimization.encoding import Encoding
from bayesband.optimization.large import CholeskyCache
from bayesband.optimization.model import Model
from bayesband.optimization.related import trends_of, with_levels_of
from bayesband.optimization.space import DONE, FAILED, Space
from bayesband.optimization.surrogate import Method
from bayesband.posteriors.gp.matern import MaternProcess
from bayesband.posteriors.schedule import next_due
from bayesband.readers.cells import unused_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Up to this many outcomes a fit is cheap, and follows every one; then only growth by a tenth.
_ALWAYS_REFIT, _REFIT_GROWTH = 100, 1.1


class Findings(Campaign):
    """The part of `Optimizer` that fits a model when one is needed, and reads it."""

    _descriptors: dict[Any, pd.DataFrame]
    _related: list[pd.DataFrame]
    _fidelity: Any
    _kernel: Any
    _encoding: Encoding
    _methods: list[Method]
    _priors: list[MaternProcess]
    _fitted_at: int
    _model: Model | None

    def predict(self, rows: Any) -> pd.DataFrame:
        """The posterior of the noise-free outcome, in its own unit.

        Args:
            rows: The designs, as for `tell`. They need not be candidates.

        Returns:
            The columns `mean` and `std`, with the index of `rows`. With several outcomes, those two
            under each one's name.
        """
        model = self._fitted()
        rows = model.columns.as_frame(rows)
        designs = model.columns.read(rows)
        if np.isnan(designs).any():
            row, column = np.argwhere(np.isnan(designs))[0]
            name = model.columns[column].name
            raise ValueError(f"row {rows.index[row]}: {name!r} cannot be {rows[name].iloc[row]!r}")
        names, (means, stds) = self._goals.names, model.predict(designs)
        tables = [
            pd.DataFrame({"mean": mean, "std": std}, index=rows.index)
            for mean, std in zip(means.T, stds.T, strict=True)
        ]
        return tables[0] if len(tables) == 1 else pd.concat(tables, axis=1, keys=names)

    def best(self) -> pd.Series:
        """The tested design with the best posterior mean, which may not have the best outcome.

        Its results are within the limits. It warns where an outlier bears on the answer.
        """
        with self._guard.lock:
            row, model = self._best(), self._fitted()
            self._warn_of_slips(model, row)
            return self._space.frame([model.done[row]]).astype(object).iloc[0]

    def pareto(self) -> pd.DataFrame:
        """The tested designs within the limits that no other beats in every objective.

        Returns:
            Their inputs and measured outcomes, with replicates averaged, from the best in the first
            objective down.
        """
        with self._guard.lock:
            model = self._fitted()
            self._warn_of_slips(model, rows := model.front())
            outcomes = model.averages[rows] * self._goals.signs
            return self._with_outcomes([model.done[row] for row in rows], outcomes)

    def outliers(self) -> pd.DataFrame:
        """The results that the model cannot believe, to be checked and perhaps `retract`ed.

        Returns:
            Their rows of `history`, with the name of the doubtful `outcome` and what the other
            designs had `expected` of it.
        """
        with self._guard.lock:
            model, signs = self._fitted(), self._goals.signs
            rows, ks = model.outliers.nonzero()
            frame = self._with_outcomes([model.done[i] for i in rows], model.outcomes[rows] * signs)
            frame[unused_name("outcome", frame.columns)] = [self._goals.names[k] for k in ks]
            frame[unused_name("expected", frame.columns)] = (model.expected * signs)[rows, ks]
            return frame

    def importance(self) -> pd.Series | pd.DataFrame:
        """Which inputs matter: the share of the prediction's variance over the space that each has
        a part in, alone or with others (Sobol's total effect). Shares may add up to more than 1.

        Returns:
            A Series by input, from the greatest down. With several outcomes, a column for each.
        """
        with self._guard.lock:
            model, rng = self._fitted(), np.random.default_rng(self._seed)
            effects = outlook.total_effects(model, self._space.sample(rng), rng)
        inputs, names = pd.Index(model.columns.names, tupleize_cols=False), self._goals.names
        table = pd.DataFrame(effects, inputs, names).sort_values(names[0], ascending=False)
        return table if len(names) > 1 else table[names[0]]

    def plot_progress(self, ax: Axes | None = None, *, outcome: Any = None) -> Axes:
        """Plot each outcome in order, and the best so far that is within the limits.

        Args:
            ax: The Matplotlib axes to draw on; by default those of a new figure.
            outcome: The name of the outcome; by default the first objective.
        """
        goals, outcomes, k = self._goals, self._outcomes(), self._goals.position(outcome)
        failed = [trial.status == FAILED for trial in self._trials]
        counted = goals.are_met(outcomes * goals.signs)
        if fidelity := self._encoding.fidelity:
            counted &= fidelity.counts(self._space.stacked(self._trials))
        return plots.progress(outcomes[:, k], counted, failed, goals.signs[k], ax)

    def plot_predictions(self, ax: Axes | None = None, *, outcome: Any = None) -> Axes:
        """Plot each tested design's leave-one-out prediction against what was measured.

        Args:
            ax, outcome: As for `plot_progress`.
        """
        return plots.predictions(self._fitted(), self._goals.position(outcome), ax)

    def plot_posterior(
        self, x: Any, y: Any = None, ax: Axes | None = None, *, outcome: Any = None
    ) -> Axes:
        """Plot the prediction over one or two inputs, with the others as in the best design.

        Args:
            x: The name of the input along the horizontal axis.
            y: The name of a second input, for a heat map of the posterior mean.
            ax, outcome: As for `plot_progress`.
        """
        varied = list(map(self._space.columns.position, [x] if y is None else [x, y]))
        return plots.posterior(self._fitted(), self._goals.position(outcome), varied, ax)

    def plot_pareto(self, x: Any = None, y: Any = None, ax: Axes | None = None) -> Axes:
        """Plot two outcomes of each tested design, with those of `pareto()` marked.

        Args:
            x, y: The names of the outcomes; by default the first two.
            ax: As for `plot_progress`.
        """
        goals = self._goals
        if len(goals.names) < 2:
            raise ValueError("plot_pareto needs two outcomes, but there is one")
        across = goals.position(x)
        up = int(across == 0) if y is None else goals.position(y)
        return plots.pareto(self._fitted(), across, up, ax)

    def _unfitted(self, space: Space) -> dict[str, Any]:
        columns, designs = with_levels_of(self._related, space.columns)
        encoding = Encoding(columns, self._descriptors, self._fidelity)
        method = Method.checked(self._kernel, self._surrogate, encoding.dimensions)
        trends = trends_of(self._related, designs, encoding, self._goals)
        return {
            "_encoding": encoding,
            "_methods": [method._replace(trend=trend, cache=CholeskyCache()) for trend in trends],
            "_priors": [encoding.prior()] * len(trends),
            "_fitted_at": 0,
            "_model": None,
        }

    def _best(self) -> int:
        if self._goals.count > 1:
            raise ValueError("with several objectives no one design is best; see pareto()")
        if (row := self._fitted().best(0)) is None:
            real = " at the fidelity that counts" * (self._fidelity is not None)
            limited = " within the limits" * (not self._goals.is_plain)
            raise ValueError(f"no design has a result{real}{limited}")
        return row

    def _fitted(self) -> Model:
        with self._guard.lock:
            if self._model is None:
                if (untold := np.isnan(self._outcomes()).all(0)).any():
                    name = f" of {self._goals.names[untold.argmax()]!r}" * (not untold.all())
                    raise ValueError(f"no outcome{name} has been told yet")
                done = self._count(DONE)
                is_due = done <= _ALWAYS_REFIT or done >= next_due(self._fitted_at, _REFIT_GROWTH)
                self._model = self._new_model(is_due)
            return self._model

    def _new_model(self, refit: bool) -> Model:
        done = [trial for trial in self._trials if trial.status == DONE]
        return Model(self._encoding, self._goals, done, self._methods, self._priors, refit)

    def _warn_of_slips(self, model: Model, chosen: Any) -> None:
        """Of a result that was passed over, or of a surprisingly good one among those `chosen`."""
        is_doubtful = model.overruled.copy()
        is_doubtful[chosen] |= (model.outliers & (model.outcomes > model.expected))[chosen]
        for row, k in np.argwhere(is_doubtful)[:1]:
            value, name = self._goals.signs[k] * model.outcomes[row, k], self._goals.names[k]
            verdict = "is not believed" if model.overruled[row, k] else "may be mistyped"
            warnings.warn(
                f"the {name} {value:g} of row {self._space.frame([model.done[row]]).index[0]} "
                f"{verdict}. Retract it; if it is right, tell it anew with std=0",
                stacklevel=3,
            )
