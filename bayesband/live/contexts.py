"""A caller's `features=` and `context=`, checked, for `ask` and for `tell`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import (
    ArrayLike,
    allocate,
    as_finite,
    as_numbers,
    as_tensor,
    broadcast,
    check_arms,
    check_size,
    owned,
)
from bayesband.backend.intake import Intake
from bayesband.backend.program import Port, Program
from bayesband.feedback import FullInformation
from bayesband.learner import Learner
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.coefficients import CoefficientPosterior
from bayesband.posteriors.context import Context


def with_features(posterior: object) -> CoefficientPosterior:
    if not isinstance(posterior, CoefficientPosterior):
        raise ValueError(
            f"{type(posterior).__name__} takes no features or context; "
            "use BayesianLinear or BayesianLogistic"
        )
    return posterior


class Given(NamedTuple):
    """What one `ask` was given. Each has a first axis of 1, or of one row for each user or run."""

    features: np.ndarray | Tensor | None  # [., L, d], not copied and not yet checked for NaN
    scales: np.ndarray | None  # [., d]
    users: set[int]
    """The numbers of users that their shapes imply."""

    @classmethod
    def check(cls, posterior: Posterior, features: ArrayLike, context: ArrayLike) -> Given:
        if features is None and context is None:
            return cls(None, None, set())
        size, users = with_features(posterior).num_features, set[int]()

        def as_rows(array: ArrayLike, name: str, *last: int) -> ArrayLike:
            batch, lead = posterior.batch_shape, tuple(array.shape[: -len(last)])
            fits = lead in ((), batch) or (not batch and len(lead) == 1)
            if tuple(array.shape[-len(last) :]) != last or not fits:
                one, many = list(last), [*(batch or ["users"]), *last]
                needed = f"{one} or {many}".replace("'", "")
                raise ValueError(f"{name} has shape {tuple(array.shape)}, but {needed} is needed")
            users.update(() if batch else lead)
            return array.reshape(-1, *last) if len(lead) != 1 else array

        if features is not None:
            is_ready = isinstance(features, Tensor) and features.is_floating_point()
            features = features.detach() if is_ready else as_numbers(features, "features")
            features = as_rows(features, "features", posterior.num_arms, size)
        if context is not None:
            context = as_rows(as_finite(context, "context"), "context", size)
        return cls(features, context, users)

    def view(self, posterior: Posterior) -> Posterior:
        """The belief of one user in this context."""
        if self.features is None and self.scales is None:
            return posterior
        scales = owned(np.zeros((1, 0)) if self.scales is None else self.scales, posterior.device)
        context = Context(self.features_for(slice(None), posterior.device), scales)
        return with_features(posterior).plan_view(Program(1, posterior.device), context)

    def features_for(self, rows: slice, device: torch.device) -> Tensor | None:
        """As a product takes them: in float32 or float64, and one row if all are views of it."""
        features = self.features
        if features is None:
            return None
        step = features.stride(0) if isinstance(features, Tensor) else features.strides[0]
        features = features[:1] if len(features) == 1 or step == 0 else features[rows]
        features = features if isinstance(features, Tensor) else as_tensor(features)
        return features.to(
            device, torch.float32 if features.dtype == torch.float32 else torch.float64
        )


def tell_in_context(
    policy: Learner,
    actions: np.ndarray,
    outcomes: np.ndarray,
    features: ArrayLike,
    context: ArrayLike,
) -> None:
    """Learn from `actions` [runs, N, K] and their `outcomes`, under the policy's lock."""
    arms = actions
    if policy.oracle.fractional or isinstance(policy.feedback, FullInformation):
        arms = np.broadcast_to(np.arange(policy.num_arms), (*actions.shape[:2], policy.num_arms))
    rows = _rows_told(with_features(policy.state), arms, features, context)

    def build() -> tuple[Intake, Port]:
        port = Port(allocate(rows.shape, policy.device))
        return policy.build_tell(actions.shape, port.tensor.flatten(1, 2)), port

    if actions.shape[1]:
        intake, port = policy.plans.get((policy, "rows", actions.shape), build, size=rows.size)
        port.write(rows)
        intake(actions, outcomes)


def _rows_told(
    model: CoefficientPosterior, arms: np.ndarray, features: ArrayLike, context: ArrayLike
) -> np.ndarray:
    """The features [runs, N, M, d] that `arms` [runs, N, M] had. Those of other arms are not read.

    `features` holds a row for every arm or for each of the M, in one round or in each.
    """
    (_, rounds, slots), batch, size = arms.shape, model.batch_shape, model.num_features
    check_arms(arms, model.num_arms)
    check_size((*arms.shape, size), model.device)

    def by_run(array: np.ndarray) -> np.ndarray:
        return array.reshape(rounds, model.runs, *array.shape[1 + len(batch) :]).swapaxes(0, 1)

    if features is None:
        rows = model.features_of(arms.clip(0))
    else:
        table = as_numbers(features, "features")
        listed = table.shape[-2] if table.ndim > 1 else -1
        if listed == 0 and (arms < 0).all():
            return np.zeros((*arms.shape, size))
        is_by_slot = listed != model.num_arms
        if is_by_slot and 0 < listed < slots and (arms[..., listed:] < 0).all():
            # Padding needs no rows.
            table = np.pad(table, [*[(0, 0)] * (table.ndim - 2), (0, slots - listed), (0, 0)])
            listed = slots
        if (is_by_slot and listed != slots) or table.shape[-1] != size:
            raise ValueError(
                f"features has shape {np.shape(features)}, but {size} numbers are needed for each "
                f"of the {model.num_arms} arms, or for each arm of the action"
            )
        if table.ndim == 2 and not is_by_slot:
            rows = table[arms]
        else:
            table = broadcast(table, (rounds, *batch, listed, size), "features")
            if not is_by_slot:
                *places, _ = np.indices((rounds, *batch, 1), sparse=True)
                table = table[(*places, arms.swapaxes(0, 1).reshape(rounds, *batch, slots))]
            rows = by_run(table)
    if arms.min(initial=0) < 0:
        rows = np.where(arms[..., None] >= 0, rows, 0.0)
    rows = as_finite(rows, "features")
    if context is None:
        return rows
    scales = broadcast(as_finite(context, "context"), (rounds, *batch, size), "context")
    return as_finite(rows * by_run(scales)[:, :, None], "features times context")
