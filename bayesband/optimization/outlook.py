"""What a model says of the space as a whole: which inputs matter, and what is left to gain."""

from __future__ import annotations

import numpy as np
import torch

from bayesband.backend.arrays import as_tensor
from bayesband.optimization.model import Model

_DRAWS = 4000


def total_effects(model: Model, designs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sobol's total-effect indices [P, K] of the posterior means over `designs` [N, P], by Jansen's
    estimator: half the mean squared change when one input is drawn anew, over the variance."""
    means, effects = model.means(model.encoding(designs)), []
    for i in range(designs.shape[1]):
        changed = designs.copy()
        changed[:, i] = rng.permutation(designs[:, i])
        changes = model.means(model.encoding(model.columns.settled(changed))) - means
        effects.append(np.square(changes).mean(0) / 2)
    return np.array(effects) / np.maximum(means.var(0), 1e-12)


def expected_gain(model: Model, best: int, designs: np.ndarray, rng: np.random.Generator) -> float:
    """By how much the best of `designs` that is within the limits beats the trial `best`, on
    average over joint draws, in the objective's unit."""
    if fidelity := model.encoding.fidelity:
        designs = fidelity.for_real(designs)
    points, draws = model.encoding(np.vstack([model.designs[best], designs])), []
    for surrogate in model.surrogates:
        encoded = surrogate.process.encode(points)
        variances, axes = torch.linalg.eigh(surrogate.process.covariance(encoded, encoded))
        normals = as_tensor(rng.standard_normal((_DRAWS, len(points))))
        values = surrogate.process.mean(encoded) + (normals * variances.clamp(0).sqrt()) @ axes.T
        draws.append(surrogate.in_unit(values.numpy()))
    outcomes = np.stack(draws, -1)
    is_met = model.objectives.are_met(outcomes.reshape(-1, len(draws))).reshape(_DRAWS, -1)
    # A poor draw of the best design may lie among diverged runs, which it is known not to be.
    now = np.maximum(outcomes[:, :1, 0], model.surrogates[0].warp.low)
    return float(np.where(is_met, outcomes[..., 0] - now, 0).max(1).clip(0).mean())
