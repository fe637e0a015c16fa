"""How designs become the coordinates that a model sees."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bayesband.backend.arrays import CPU, as_tensor, check_size
from bayesband.optimization.columns import Column
from bayesband.optimization.designs import Columns
from bayesband.optimization.fidelity import Fidelity
from bayesband.posteriors.gp.matern import Inputs, MaternProcess

MOST_COORDINATES = 2000
# The mean squared distance between two choices, where the two ends of a range are 1 apart.
_CHOICE_DISTANCE, _DESCRIBED_DISTANCE = 0.15, 0.05
# Descriptors never say all, so each of a few choices keeps this fraction of its variance to itself.
_OWN_VARIANCE = 0.1
_MOST_COMPONENTS = 128
# A cheap measurement is offered because it is much like the real one.
_FIDELITY_SPAN = 2.5
# In ranges: how far outside its own a number is put at most, and in deviations, a descriptor.
_FARTHEST, _MOST_DEVIATIONS = 1e3, 5.0
# The factor on squared distances between choices that goes with the lengthscales of `_Smooth`.
_SMOOTH_CHOICES = 10.0


class _Smooth(MaternProcess):
    """Long lengthscales and large variances, much as in EDBO (Shields et al. 2021). Experiments
    then go to telling the choices apart, rather than to the numbers beside them."""

    medians = 1.5, 4.0, 8.0, 0.01


class Encoding:
    """A number becomes its place in its range, and a choice a 0 or 1 for each level, or else the
    principal components of its descriptors. An input that never varies is hidden."""

    def __init__(
        self, columns: Columns, descriptors: Mapping[Hashable, pd.DataFrame], fidelity: Any
    ) -> None:
        self.columns = columns
        self.fidelity = None if fidelity is None else Fidelity(fidelity, columns)
        varying = [i for i, column in enumerate(columns) if column.varies] or [0]
        self._embeddings = {
            columns.position(name): _embedding(columns[columns.position(name)], table)
            for name, table in descriptors.items()
        }
        widths = [self._width(i) for i in varying]
        if sum(widths) > MOST_COORDINATES:
            widest = columns[varying[int(np.argmax(widths))]]
            raise ValueError(
                f"numeric inputs and choices add up to {sum(widths):,}, above the limit of "
                f"{MOST_COORDINATES:,}; {widest.name!r} alone has {max(widths):,}"
            )
        self._starts = dict(zip(varying, np.cumsum([0, *widths]).tolist(), strict=False))
        is_choice = np.repeat([not columns[i].numeric for i in varying], widths)
        distances = [
            _DESCRIBED_DISTANCE if i in self._embeddings else _CHOICE_DISTANCE for i in varying
        ]
        spans = np.where(is_choice, np.sqrt(2 / np.repeat(distances, widths)), 1.0)
        owners = np.repeat(np.arange(len(widths)), widths)
        if self.fidelity:
            spans[np.array(varying)[owners] == self.fidelity.position] *= _FIDELITY_SPAN
        parts = 0.5 * ~is_choice, spans, owners, np.flatnonzero(is_choice)
        self.inputs, self.dimensions = Inputs(*map(as_tensor, parts)), sum(widths)

    def __call__(self, designs: np.ndarray) -> Tensor:
        """The coordinates [N, d] of `designs` [N, P]."""
        check_size((len(designs), self.dimensions), CPU)
        points, rows = np.zeros((len(designs), self.dimensions)), np.arange(len(designs))
        for i, start in self._starts.items():
            if self.columns[i].numeric:
                points[:, start] = self.columns[i].scaled(designs[:, i])
            elif (embedding := self._embeddings.get(i)) is not None:
                points[:, start : start + embedding.shape[1]] = embedding[designs[:, i].astype(int)]
            else:
                points[rows, start + designs[:, i].astype(int)] = 1.0
        return as_tensor(points).clamp_(-_FARTHEST, _FARTHEST)

    def prior(self) -> MaternProcess:
        """For an outcome. It is smooth only where most inputs are described choices: where several
        numbers matter, a smooth prior misses their optimum."""
        if 2 * len(self._embeddings.keys() & self._starts) <= len(self._starts):
            return MaternProcess(self.inputs)
        spans = self.inputs.spans.clone()
        spans[self.inputs.choices] /= math.sqrt(_SMOOTH_CHOICES)
        return _Smooth(self.inputs._replace(spans=spans))

    def _width(self, i: int) -> int:
        if i in self._embeddings:
            return self._embeddings[i].shape[1]
        return 1 if self.columns[i].numeric else len(self.columns[i].levels)


def as_descriptors(descriptors: Any) -> dict[Hashable, pd.DataFrame]:
    """A user's tables, checked and copied."""
    if descriptors is None:
        return {}
    if not isinstance(descriptors, Mapping):
        raise ValueError("descriptors must be a dict with a DataFrame for each described input")
    for name, table in descriptors.items():
        if not isinstance(table, pd.DataFrame) or table.empty:
            raise ValueError(f"the descriptors of {name!r} must be a DataFrame, indexed by choice")
        if texts := [column for column, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
            raise ValueError(f"the descriptor {texts[0]!r} of {name!r} does not hold numbers")
    return {name: table.copy() for name, table in descriptors.items()}


def _embedding(column: Column, table: pd.DataFrame) -> np.ndarray:
    """A row for each level, with a mean squared distance of 2, as 0s and 1s have. A missing
    descriptor, or a level that was only told and has none, counts as average."""
    name, count = column.name, len(column.choices)
    if column.numeric:
        raise ValueError(f"{name!r} holds numbers; for descriptors make it text or a category")
    places = column.read(pd.Series(table.index.tolist(), dtype=object))
    rows = np.flatnonzero(~np.isnan(places))
    found = np.bincount(places[rows].astype(int), minlength=len(column.levels))
    if (wrong := (found > 1) | ((found == 0) & (np.arange(len(found)) < count))).any():
        level, times = column.levels[wrong.argmax()], found[wrong.argmax()] or "no"
        raise ValueError(f"the descriptors of {name!r} have {times} rows for {level!r}")
    values = np.full((len(found), table.shape[1]), np.nan)
    values[places[rows].astype(int)] = table.iloc[rows].to_numpy(float, na_value=np.nan)
    known = pd.DataFrame(np.where(np.isfinite(values), values, np.nan))
    known = known.loc[:, known[:count].max() > known[:count].min()]
    if known.empty and count > 1:
        raise ValueError(f"no descriptor of {name!r} differs between its choices")
    # The bits of a fingerprint keep their unit, or the rarest would count most.
    is_bit = (known.isin([0, 1]) | known.isna()).all()
    units = known[:count].std(ddof=0).mask(is_bit, 0.5)
    centred = ((known - known[:count].mean()) / units).fillna(0).to_numpy()
    centred = centred.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    centred /= math.sqrt(np.square(centred[:count]).sum() / max(count - 1, 1)) or 1.0
    if len(found) <= _MOST_COMPONENTS:
        own = math.sqrt(_OWN_VARIANCE) * np.eye(len(found))
        centred = np.hstack([math.sqrt(1 - _OWN_VARIANCE) * centred, own])
    left, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    return (left * sizes)[:, :_MOST_COMPONENTS]
