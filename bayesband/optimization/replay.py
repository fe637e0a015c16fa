"""Replays a finished table of experiments, to see how soon a strategy would have found the best."""

from __future__ import annotations

import numpy as np
import pandas as pd

from bayesband.optimization.optimizer import Optimizer

RANDOM_STARTS = 5


def averaged(inputs: pd.DataFrame, outcomes: pd.Series) -> tuple[pd.DataFrame, np.ndarray]:
    """The distinct designs that have an outcome, and the mean of each one's replicates."""
    inputs, outcomes = inputs[outcomes.notna()], outcomes.dropna()
    groups = inputs.groupby(list(inputs.columns), observed=True, dropna=False, sort=False).ngroup()
    designs = inputs[~groups.duplicated()].reset_index(drop=True)
    return designs, outcomes.groupby(groups).mean().to_numpy()


def replay(
    designs: pd.DataFrame,
    values: np.ndarray,
    rounds: int,
    acquisition: str | None,
    seed: int,
    batch: int = 1,
) -> np.ndarray:
    """The rows [rounds] that an optimizer tries after a few random ones, to maximise `values`.

    With `acquisition=None` all are random. A seed has the same start under every acquisition.
    """
    shuffled = np.random.default_rng(seed).permutation(len(values))[:rounds]
    if acquisition is None:
        return shuffled
    tried = shuffled[:RANDOM_STARTS].tolist()
    optimizer = Optimizer(designs, seed=seed, acquisition=acquisition)
    optimizer._record(designs.iloc[tried], values[tried], warns=False)
    while len(tried) < len(shuffled):
        rows = optimizer.ask(min(batch, len(shuffled) - len(tried)))
        optimizer._record(rows, values[rows.index], warns=False)
        tried += rows.index.tolist()
    return np.array(tried)


def shortfall(values: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """After each try, (best possible - best so far) / (best possible - the pool's mean)."""
    best = values.max()
    return (best - np.maximum.accumulate(values[tried])) / (best - values.mean() or 1.0)
