"""Pareto fronts and their hypervolume. More is better in each of K objectives."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.improvement import log_expected_improvement
from bayesband.backend.arrays import CPU, as_tensor
from bayesband.posteriors.gp.process import chunks

_MOST_BOXES = 2048


def is_on_front(outcomes: np.ndarray) -> np.ndarray:
    """Which rows of `outcomes` [N, K] no other row dominates."""
    kept = np.ones(len(outcomes), bool)
    for row in np.argsort(-outcomes[:, 0]):
        if kept[row]:
            kept &= (outcomes > outcomes[row]).any(1) | (outcomes == outcomes[row]).all(1)
    return kept


def open_boxes(front: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners [B, K] of disjoint boxes that cover all above `reference` [K] that `front` [P, K]
    does not dominate. Of too many, the smallest are left out."""
    low, high = reference[None], np.full((1, len(reference)), np.inf)
    for point in front[np.argsort(-front[:, 0])]:
        is_cut = (low < point).all(1)
        pieces, cut_low, cut_high = [(low[~is_cut], high[~is_cut])], low[is_cut], high[is_cut]
        for k, level in enumerate(point):
            sticks_out = cut_high[:, k] > level
            pieces.append((cut_low[sticks_out], cut_high[sticks_out]))
            pieces[-1][0][:, k] = level
            cut_high[:, k] = np.minimum(cut_high[:, k], level)
        low, high = map(np.concatenate, zip(*pieces, strict=True))
        if len(low) > _MOST_BOXES:
            volumes = (np.minimum(high, front.max(0) + 1) - low).prod(1)
            kept = np.argsort(-volumes)[:_MOST_BOXES]
            low, high = low[kept], high[kept]
    return low, high


def log_hypervolume_improvement(
    means: Tensor, stds: Tensor, boxes: tuple[np.ndarray, np.ndarray]
) -> Tensor:
    """The log of the expected gain in hypervolume [N], for independent normal outcomes [N, K].

    A box gains the product of its sides' expected lengths, and each of those is a difference of two
    expected improvements.
    """
    sides = [np.unique(side, return_inverse=True) for side in np.stack(boxes).transpose(2, 0, 1)]
    gains = means.new_empty(len(means))
    for part in chunks(len(means), len(boxes[0]), CPU):
        volumes: Tensor | float = 1.0
        for k, (levels, places) in enumerate(sides):
            lead = means[part, k] - as_tensor(levels)[:, None]
            beyond = log_expected_improvement(lead, stds[part, k]).exp()
            low, high = as_tensor(places.reshape(2, -1))
            volumes = volumes * (beyond[low] - beyond[high])
        gains[part] = torch.as_tensor(volumes).sum(0)
    return gains.clamp(min=1e-300).log()
