"""What optimizers are compared on: a finished table, or one of BoTorch's test functions."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch

from bayesband.optimization.objectives import Objectives
from bayesband.validation.arrays import as_finite


class FinishedTable:
    """Replicates are averaged. Regret is relative to what the whole table holds."""

    def __init__(self, table: pd.DataFrame, objectives: Any) -> None:
        if objectives is None:
            raise ValueError('a table needs objectives, such as {"yield": "max"}')
        goals = Objectives(True, objectives, None, [])
        if missing := [name for name in goals.names if name not in table]:
            raise ValueError(f"the table has no column {missing[0]!r}")
        rows = table.dropna(subset=goals.names).reset_index(drop=True)
        inputs, self.objectives = rows.drop(columns=goals.names), dict(objectives)
        if len(rows) < 2 or inputs.empty:
            raise ValueError("the table must have an input, and at least 2 rows with every outcome")
        pools = [averaged(inputs, rows[name]) for name in goals.names]
        self.space, self.size, self._signs = pools[0][0], len(pools[0][0]), goals.signs
        self._outcomes = as_finite(np.column_stack([values for _, values in pools]), "the outcomes")
        self.comparator = f"the best of {self.size:,} designs (1 is an average design)"
        if goals.count > 1:
            self.comparator = f"the hypervolume of all {self.size:,} designs, as a fraction"

    def random(self, count: int, rng: np.random.Generator) -> pd.DataFrame:
        return self.space.iloc[rng.permutation(self.size)[:count]]

    def measure(self, rows: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        return self._outcomes[self._numbers(rows)]

    def regret(self, rows: pd.DataFrame) -> np.ndarray:
        outcomes, tried = self._outcomes * self._signs, self._numbers(rows)
        if len(self._signs) == 1:
            return shortfall(outcomes[:, 0], tried)
        above = outcomes - outcomes.min(0)
        return 1 - _volumes(above[tried]) / (_volume(above) or 1.0)

    def _numbers(self, rows: pd.DataFrame) -> np.ndarray:
        if not rows.index.isin(self.space.index).all():
            raise ValueError("an optimizer must ask for rows of the table, with their index")
        return rows.index.to_numpy()


class SyntheticFunction:
    """Outcomes are as `evaluate_true` gives them, with the function's noise added."""

    size = np.inf

    def __init__(self, function: Any) -> None:
        if not hasattr(function, "evaluate_true"):
            raise ValueError(
                f"problem must be a DataFrame or a BoTorch test function, not {function!r}"
            )
        if any(
            getattr(function, it, 0)
            for it in ("num_constraints", "discrete_inds", "categorical_inds")
        ):
            raise ValueError("a test function must have real inputs and no constraints")
        self._function, count = function, getattr(function, "num_objectives", 1)
        self._sign = -1.0 if getattr(function, "_is_minimization_by_default", True) else 1.0
        self._bounds = function.bounds.double().numpy()
        self.space = {f"x{i}": (low, high) for i, (low, high) in enumerate(self._bounds.T.tolist())}
        direction = "max" if self._sign > 0 else "min"
        self.objectives = {f"y{k}": direction for k in range(count)}
        as_given = -self._sign if function.negate else self._sign
        try:
            self._best = function.max_hv if count > 1 else as_given * function.optimal_value
        except NotImplementedError as error:
            raise ValueError(f"regret needs the optimum: {error}") from None
        self._reference = as_given * function.ref_point.double().numpy() if count > 1 else None
        self.comparator = "the greatest hypervolume, as a fraction" if count > 1 else "the optimum"

    def random(self, count: int, rng: np.random.Generator) -> pd.DataFrame:
        points = rng.uniform(self._bounds[0], self._bounds[1], (count, len(self.space)))
        return pd.DataFrame(points, columns=list(self.space))

    def measure(self, rows: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        outcomes = self._true(rows)
        return outcomes + rng.normal(0, self._function.noise_std or 0.0, outcomes.shape)

    def regret(self, rows: pd.DataFrame) -> np.ndarray:
        outcomes = self._sign * self._true(rows)
        if self._reference is None:
            return self._best - np.maximum.accumulate(outcomes[:, 0])
        return 1 - _volumes(outcomes - self._reference) / self._best

    def _true(self, rows: pd.DataFrame) -> np.ndarray:
        points = torch.tensor(rows[list(self.space)].to_numpy(float), device="cpu")
        return self._function.evaluate_true(points).reshape(len(rows), -1).numpy()


def averaged(inputs: pd.DataFrame, outcomes: pd.Series) -> tuple[pd.DataFrame, np.ndarray]:
    """The distinct designs that have an outcome, and the mean of each one's replicates."""
    inputs, outcomes = inputs[outcomes.notna()], outcomes.dropna()
    groups = inputs.groupby(list(inputs.columns), observed=True, dropna=False, sort=False).ngroup()
    designs = inputs[~groups.duplicated()].reset_index(drop=True)
    return designs, outcomes.groupby(groups).mean().to_numpy()


def shortfall(values: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """After each try, (best possible - best so far) / (best possible - the pool's mean)."""
    best = values.max()
    return (best - np.maximum.accumulate(values[tried])) / (best - values.mean() or 1.0)


def _volume(outcomes: np.ndarray) -> float:
    """The hypervolume of `outcomes` [N, K] above 0."""
    from botorch.utils.multi_objective.box_decompositions.dominated import DominatedPartitioning

    points = torch.tensor(outcomes, device="cpu")
    return float(DominatedPartitioning(0 * points[0], points).compute_hypervolume())


def _volumes(outcomes: np.ndarray) -> np.ndarray:
    return np.array([_volume(outcomes[: count + 1]) for count in range(len(outcomes))])
