"""What earlier campaigns say about this one.

Each is smoothed by a process of its own. Their average is a trend whose weight is learned, and may
fall to nothing, and their differences from it are a low-rank kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor
from bayesband.optimization.designs import Columns
from bayesband.optimization.encoding import Encoding
from bayesband.optimization.objectives import Objectives, refuse_respelled
from bayesband.optimization.space import Trial, designs_of
from bayesband.optimization.surrogate import Method, Surrogate
from bayesband.optimization.trended import Trended
from bayesband.posteriors.gp.matern import MOST_FITTED_POINTS, MaternProcess
from bayesband.posteriors.gp.process import Conditioned, chunks
from bayesband.validation.arrays import as_numbers

MOST_CAMPAIGNS = 100
_MOST_RESULTS = 4 * MOST_FITTED_POINTS
# Enough that the first results differ in what the campaigns expect, and so can show them wrong.
_OPTIMISM = 3.0


def as_related(related: Any, columns: Columns, goals: Objectives) -> list[pd.DataFrame]:
    """A user's tables, checked, with only the inputs that vary here and the outcomes."""
    tables = [related] if isinstance(related, pd.DataFrame) else [] if related is None else related
    if not isinstance(tables, list | tuple) or not all(isinstance(t, pd.DataFrame) for t in tables):
        raise ValueError("related must be a list of DataFrames, such as optimizers' histories")
    if len(tables) > MOST_CAMPAIGNS:
        raise ValueError(f"{len(tables)} campaigns are above the limit of {MOST_CAMPAIGNS}")
    kept = []
    for number, table in enumerate(tables):
        if goals.count == 1 and goals.names[0] not in table and "value" not in columns.names:
            table = table.rename(columns={"value": goals.names[0]})
        if not (names := [name for name in goals.names if name in table]):
            raise ValueError(f"related[{number}] has no column {goals.names[0]!r}")
        try:
            refuse_respelled([name for name in table if name not in columns.names], goals.names)
            columns.check_spelling(table)
        except ValueError as error:
            raise ValueError(f"related[{number}]: {error}") from None
        told = ~np.isnan(as_numbers(table[names], f"related[{number}]").astype(float))
        if told.sum(0).max() < 2:
            raise ValueError(f"related[{number}] must have at least 2 results")
        inputs = [name for name in columns.names if name in table]
        kept.append(table.loc[told.any(1), inputs + names].copy())
    return kept


def with_levels_of(
    tables: list[pd.DataFrame], columns: Columns
) -> tuple[Columns, list[np.ndarray]]:
    """The columns with room for the tables, and the tables' designs. An input that is constant
    here, such as the substrate, is what sets campaigns apart, so theirs is taken to be ours."""
    fixed = {c.name: c.choices[0] if c.choices else c.low for c in columns if not c.varies}
    designs = []
    for number, table in enumerate(tables):
        frame = table.copy()
        for name, value in fixed.items():
            frame[name] = pd.Series([value] * len(frame), frame.index, dtype=object)
        try:
            columns, tried = columns.admitting(columns.as_frame(frame))
            designs.append(tried)
        except ValueError as error:
            raise ValueError(f"related[{number}]: {error}") from None
    return columns, designs


class Trend:
    """Features [M, 2 + J] of points [M, d], from J campaigns: a prior mean, and then those whose
    weights are standard normal. The average is both, so its weight is 1 ± 1."""

    def __init__(self, campaigns: list[tuple[Tensor, np.ndarray]], blank: MaternProcess) -> None:
        self._means = []
        for points, values in campaigns:
            kept = np.random.default_rng(0).permutation(len(values))[:_MOST_RESULTS]
            errors = np.full(len(kept), np.nan)
            smooth = Surrogate(points[kept], values[kept], errors, Method(), blank, refit=True)
            self._means.append(smooth.mean_function())

    def __call__(self, points: Tensor) -> Tensor:
        each = points.new_empty(len(points), len(self._means))
        for part in chunks(len(points), 64, CPU):
            each[part] = torch.stack([mean(points[part]) for mean in self._means], 1)
        average = each.mean(1, keepdim=True)
        spread = (each - average) / math.sqrt(len(self._means))
        return torch.cat([average, average, spread], 1)


def trends_of(
    tables: list[pd.DataFrame], designs: list[np.ndarray], encoding: Encoding, goals: Objectives
) -> list[Trend | None]:
    """For each outcome, unless no table has two different results of it."""
    trends: list[Trend | None] = []
    for name, sign in zip(goals.names, goals.signs, strict=True):
        campaigns = []
        for table, tried in zip(tables, designs, strict=True):
            if name in table and table[name].nunique() > 1:
                values = sign * table[name].to_numpy(float, na_value=np.nan)
                campaigns.append((encoding(tried[~np.isnan(values)]), values[~np.isnan(values)]))
        trends.append(Trend(campaigns, MaternProcess(encoding.inputs)) if campaigns else None)
    return trends


class Opening:
    """Scores designs before there are results: the campaigns' average, plus what a trial would
    reveal that the `trials` so far do not."""

    never_rises, rough = False, None

    def __init__(
        self, encoding: Encoding, trends: list[Callable[[Tensor], Tensor]], trials: list[Trial]
    ) -> None:
        self._encoding, self._trends = encoding, trends
        self._designs = designs_of(trials, encoding.columns)

    def __call__(self, designs: np.ndarray) -> np.ndarray:
        points, tried = self._encoding(designs), self._encoding(self._designs)
        blank, scores = MaternProcess(self._encoding.inputs), points.new_zeros(len(points))
        for trend in self._trends:
            scores += trend(points)[:, 0]
            if len(tried):
                prior = Trended(blank, trend, trend(tried).mean(0))
                noise = as_tensor(np.full(len(tried), 1e-6))
                process = Conditioned(prior, prior.encode(tried), noise, noise)
                scores += _OPTIMISM * process.predict(points)[1].sqrt()
        return scores.numpy()

    def leaders(self, rng: np.random.Generator) -> np.ndarray:
        return self._designs
