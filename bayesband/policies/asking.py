"""Decisions in a context, and for many users in one call. The caller holds the policy's lock."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, owned
from bayesband.backend.program import Port, Program
from bayesband.policies.inputs import Given
from bayesband.policies.learner import Learner
from bayesband.posteriors.linear.coefficients import CoefficientPosterior
from bayesband.posteriors.linear.context import Context
from bayesband.validation.arrays import ArrayLike, as_count, as_finite

# Users are served in groups that are large enough for a quick product, or that fill the card.
_SCORES_PER_GROUP = {"cpu": 1 << 20, "cuda": 1 << 25}
_NUMBERS_PER_GROUP = {"cpu": 1 << 24, "cuda": 1 << 28}


class _Call:
    """One planned decision of a linear or logistic policy, for each of `runs` users or runs."""

    def __init__(self, policy: Learner, runs: int, is_crowd: bool, *has: bool) -> None:
        (has_mask, has_features, has_scales), model = has, policy.state
        assert isinstance(model, CoefficientPosterior)
        self.program = program = Program(runs, policy.device)
        width = policy.oracle.num_choices(policy.num_arms) * has_mask
        self.mask = Port(program.buffer(width, dtype=torch.bool))
        self.scales = Port(program.buffer(model.num_features * has_scales))
        stand_in = program.buffer(0, 0) if has_features else None
        self.context = Context(stand_in, self.scales.tensor, is_shared=model.runs == 1)
        self.twin = policy.viewing(program, model.plan_view(program, self.context), is_crowd)
        self.action = self.twin.plan_ask(program, self.mask.tensor)
        kind, numbers = policy.device.type, program.numbers + model.num_features**2
        most = min(_SCORES_PER_GROUP[kind] // policy.num_arms, _NUMBERS_PER_GROUP[kind] // numbers)
        # A user's function was written for one posterior, and might give all users one random draw.
        self.most_users = 1 if program.needs_host else max(most, 1)

    def __call__(self, mask: np.ndarray | None, given: Given, rows: slice) -> Tensor:
        for port, table in ((self.mask, mask), (self.scales, given.scales)):
            if table is not None:
                port.write(table if len(table) == 1 else table[rows])
        self.context.features = features = given.features_for(rows, self.program.device)
        try:
            self.program.run()
        except ValueError:
            # A pass over the features would cost as much as the decision, so a bad one is found
            # through the score that it spoils.
            if features is not None:
                as_finite(features, "features")
            raise
        finally:
            self.context.features = None
        return self.action


def count_users(
    policy: Learner, available: ArrayLike, given: Given, users: int | None
) -> int | None:
    """`None` where the call is for one user, or for each member of a batch of posteriors."""
    counts = given.users | ({as_count(users, "users")} if users is not None else set())
    if policy.state.batch_shape:
        if counts:
            raise ValueError("a batch of posteriors serves one user each; leave out users=")
        return None
    if getattr(available, "ndim", 0) == 2:
        counts = counts | {len(available)}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(
            f"the arguments are for different or no numbers of users: {sorted(counts)}"
        )
    return min(counts, default=None)


def decide(policy: Learner, available: ArrayLike, given: Given, users: int | None) -> Tensor:
    """Padded actions [users, K], each from its own random numbers, or else [..., K]."""
    state, mask = policy.state, None
    lead = state.batch_shape if users is None else (users,)
    if available is not None:
        mask = policy.oracle.as_available(available, (*lead, policy.num_arms))
        mask = mask.reshape(-1, mask.shape[-1])
    has = mask is not None, given.features is not None, given.scales is not None

    def planned(runs: int) -> _Call:
        key = policy, "context", runs, users is not None, *has
        return policy.plans.get(key, _Call, policy, *key[2:])

    with policy.stream.rewound_on_error():
        if not isinstance(state, CoefficientPosterior):
            actions = _one_by_one(policy, mask, users or 1)
            return actions[0] if users is None else actions
        if users is None:
            return planned(state.runs)(mask, given, slice(None)).view(*lead, -1).clone()
        return _in_groups(policy, planned, mask, given, users)


def _in_groups(
    policy: Learner,
    planned: Callable[[int], _Call],
    mask: np.ndarray | None,
    given: Given,
    users: int,
) -> Tensor:
    alone = planned(1)
    most, first, out = alone.most_users, 0, _room_for(users, alone.action)
    starts = owned(policy.stream.take_starts(users), policy.device)
    while first < users:
        # Powers of two, so that calls for any numbers of users share a few plans.
        rows = slice(first, first := first + (1 << (min(most, users - first).bit_length() - 1)))
        call = planned(rows.stop - rows.start)
        call.twin.stream.counters.copy_(starts[rows])
        out[rows] = call(mask, given, rows)
    return out


def _one_by_one(policy: Learner, mask: np.ndarray | None, users: int) -> Tensor:
    program, available, action, _ = policy.planned_ask(mask is not None)
    out = _room_for(users, action.tensor)
    rows: Any = out.numpy() if out.is_cpu else out
    read = action.on_host if out.is_cpu else partial(getattr, action, "tensor")
    for user in range(users):
        if mask is not None:
            available.write(mask[user])
        program.run()
        rows[user] = read()
    return out


def _room_for(users: int, action: Tensor) -> Tensor:
    return allocate((users, action.shape[-1]), action.device, action.dtype)
