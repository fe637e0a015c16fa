"""The cross-fitted linear model of rewards behind the doubly robust estimate."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from bayesband.backend.arrays import CPU, check_size
from bayesband.experiments.off_policy.rows import Rows
from bayesband.validation.arrays import LARGEST

FOLDS = 5
_MOST_COLUMNS, _MOST_CATEGORIES = 64, 32
_MOST_DEVIATIONS = 4.0
_ROWS_FOR_DIRECTIONS = 10_000
_ROWS_TO_TRUST_WEIGHTS = 10


def design_matrix(context: Any, num_rounds: int) -> np.ndarray:
    """[N, D]: a column of ones, then the contexts in standard units, with text as indicators.

    A poor model costs the estimate only precision, so gaps are filled and outliers are cut.
    """
    columns = []
    for _, column in () if context is None else pd.DataFrame(context).infer_objects().items():
        if column.dtype.kind in "biuf":
            columns.append(_standardised(column.to_numpy(float, na_value=np.nan)))
        else:
            codes = pd.factorize(column, use_na_sentinel=False)[0]
            commonest = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_CATEGORIES]
            columns += [_standardised(1.0 * (codes == code)) for code in commonest]
        check_size((num_rounds, len(columns)), CPU)
    design = np.stack([np.ones(num_rounds), *(it for it in columns if it.any())], 1)
    if design.shape[1] <= 1 + _MOST_COLUMNS:
        return design
    sample = design[:: num_rounds // _ROWS_FOR_DIRECTIONS + 1, 1:]
    directions = np.linalg.svd(sample, full_matrices=False)[2][:_MOST_COLUMNS]
    leading = design[:, 1:] @ directions.T
    return np.hstack([design[:, :1], leading / leading.std()])


def _standardised(values: np.ndarray) -> np.ndarray:
    is_known = np.abs(values) <= LARGEST
    known = values[is_known]
    if len(known) == 0 or known.min() == known.max():
        return np.zeros(len(values))
    scores = np.where(is_known, values - known.mean(), 0.0) / (known.std() or 1.0)
    return scores.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)


def fit_rewards(
    rows: Rows, design: np.ndarray, folds: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients [FOLDS, C, D] of `cells` [C], and the rows' residuals [R].

    Each fold's model is fitted without its own rounds. It is a sum of ridge regressions, each on
    what the last left: one for all rows, an offset for each position, one for each arm, and an
    offset for each cell. So an arm with few rows stays near the others. The last goes by inverse
    propensity, which takes out the bias from whatever the logging policy knew and the log omits.
    """
    check_size(shape := (FOLDS, len(cells), design.shape[1]), CPU)
    x, held_out, coefficients = design[rows.rounds], folds[rows.rounds], np.zeros(shape)
    left, num_arms = np.tile(rows.rewards, (FOLDS, 1)), len(rows.items)
    is_seen = held_out != np.arange(FOLDS)[:, None]

    def fit_offsets(keys: np.ndarray, wanted: np.ndarray, weights: Any = 1, prior: int = 1) -> None:
        """Weighted means, shrunk as if there were `prior` more rows with no residual."""
        size = max(keys.max(), wanted.max()) + 1
        for fold, own in enumerate(is_seen * weights):
            totals, squares = (np.bincount(keys, it, size) for it in (own, own**2))
            more = prior * squares / totals.clip(1) + (totals == 0)
            offsets = np.bincount(keys, left[fold] * own, size) / (totals + more)
            coefficients[fold, :, 0] += offsets[wanted]
            left[fold] -= offsets[keys]

    def fit_slopes(own: np.ndarray | slice, wanted: np.ndarray | slice) -> None:
        fitted = _ridge(x[own], left[:, own], is_seen[:, own])
        coefficients[:, wanted] += fitted[:, None]
        left[:, own] -= fitted @ x[own].T

    # The mean is not shrunk, so that the rewards' offset does not matter.
    means = (left * is_seen).sum(1, keepdims=True) / is_seen.sum(1, keepdims=True).clip(1)
    coefficients[:, :, 0], left = means, left - means
    if design.shape[1] > 1:
        fit_slopes(slice(None), slice(None))
    if rows.by_position:
        fit_offsets(rows.cells // num_arms, cells // num_arms)
    if design.shape[1] > 1:
        rows_of, cells_of = (_places(it % num_arms) for it in (rows.cells, cells))
        for arm, own in rows_of.items():
            fit_slopes(own, cells_of.get(arm, slice(0)))
    else:
        fit_offsets(rows.cells % num_arms, cells % num_arms)
    fit_offsets(rows.cells, cells, 1 / rows.propensities, _ROWS_TO_TRUST_WEIGHTS)
    return coefficients, left[held_out, np.arange(len(held_out))]


def _places(keys: np.ndarray) -> dict[int, np.ndarray]:
    return pd.Series(keys).groupby(keys).indices


def _ridge(x: np.ndarray, y: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    """[FOLDS, D]. The prior is that all slopes together explain as much as the noise does."""
    size = x.shape[1]
    penalty = np.diag([1.0, *[size - 1.0] * (size - 1)])
    parts = np.stack([own.T @ own for own in (x[~seen] for seen in is_seen)])
    return np.linalg.solve(parts.sum(0) - parts + penalty, ((y * is_seen) @ x)[..., None])[..., 0]
