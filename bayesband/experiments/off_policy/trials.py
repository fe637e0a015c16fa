"""What a policy would choose in each round of a log, from trial actions of a copy."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesband.backend.arrays import CPU, check_size
from bayesband.experiments.off_policy.forms import row_hashes
from bayesband.policies.inputs import as_request
from bayesband.policies.learner import Request, _PlannedAsk
from bayesband.policies.policy import Policy

_LEAST_DRAWS, _DRAWS, _SCORES = 1000, 100_000, 20_000_000
# Few draws leave an estimate unbiased, but make the weights of a random policy more uneven.
_LEAST_PER_ROUND, _ENOUGH_PER_GROUP = 4, 256
_NUMBERS_PER_CALL = 1 << 22


class Trials(NamedTuple):
    """D trial actions. The rounds of a group have the same fold, and the same inputs to `ask`."""

    groups: np.ndarray
    """Each round's, [N], from 0."""
    draws: np.ndarray
    """How many actions each group has, [G]."""
    actions: np.ndarray
    """[D, K], in the order of the groups, and padded with -1."""


def draw_trials(
    policy: Policy, inputs: dict[str, Any], folds: np.ndarray, draws: int | None, seed: int
) -> Trials:
    twin = policy.replicate(1, policy.device, seed)
    vars(twin._state)["batch_shape"] = ()  # one posterior, which serves many users
    given: tuple[Any, ...] = _as_request(twin, inputs)[:3]
    keys = {i: row_hashes(it) for i, it in enumerate(given) if it is not None and len(it) > 1}
    groups = pd.factorize(row_hashes(pd.DataFrame(keys | {-1: folds})))[0]
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    draws = draws or _usual_draws(twin, given, len(sizes))
    least = np.minimum(_LEAST_PER_ROUND * sizes, _ENOUGH_PER_GROUP)
    counts = np.maximum(np.ceil(draws * (sizes / len(groups))).astype(np.int64), least)
    check_size((int(counts.sum()), policy.oracle.most_arms(policy.num_arms)), CPU)
    rounds, actions = np.repeat(firsts, counts), []
    width = policy.num_arms + sum(it[0].size for it in given if it is not None)
    step = max(_NUMBERS_PER_CALL // width, 1)
    try:
        for part in np.split(rounds, range(step, len(rounds), step)):
            own = [it if it is None or len(it) == 1 else it[part] for it in given]
            request = Request(own[0], own[1], own[2], len(part))
            action = twin._ask(twin.plan_ask, request, lambda port: port.tensor.numpy(force=True))
            # A route may be as long as the graph is large, but few are.
            actions.append(action[:, : max(int((action >= 0).any(0).sum()), 1)].astype(np.int32))
    finally:
        twin._state.plans.clear()
    most = max(it.shape[1] for it in actions)
    even = [np.pad(it, ((0, 0), (0, most - it.shape[1])), constant_values=-1) for it in actions]
    return Trials(groups, counts, np.concatenate(even))


def _usual_draws(policy: Policy, given: tuple[Any, ...], num_groups: int) -> int:
    """About a second's work at most, where the oracle is quick."""
    draws = min(_DRAWS, _SCORES // policy.num_arms)
    kind = tuple(it is not None for it in given)
    if _PlannedAsk(policy, policy.plan_ask, kind).program.needs_host:
        draws //= 10
    elif any(kind[1:]):  # users are then served in batches
        draws = min(max(draws, _ENOUGH_PER_GROUP * num_groups), 10 * draws)
    return max(draws, _LEAST_DRAWS)


def _as_request(policy: Policy, inputs: dict[str, Any]) -> Request:
    """A policy that cannot use a context or features goes without, as it would live."""
    available, features, context = map(inputs.get, ("available", "features", "context"))
    if isinstance(available, np.ndarray) and available.ndim == 1:
        available = _masks(policy, available)
    if isinstance(available, pd.DataFrame):
        available = available.reset_index(drop=True)
    if isinstance(context, pd.DataFrame):
        context = context.reset_index(drop=True)
    if isinstance(features, np.ndarray) and features.dtype == object:
        features = features.tolist()
    features = features if policy.takes_features else None
    context = context if policy.takes_features or policy.takes_context else None
    return as_request(policy, available, features, context, None, policy._mask_labels)


def _masks(policy: Policy, cells: np.ndarray) -> np.ndarray:
    """[N, L], from what `ask` takes as `available` for one user. `None` allows every arm."""
    check_size(shape := (len(cells), policy.num_arms), CPU)
    masks, known = np.ones(shape, bool), {}
    for row, cell in enumerate(cells):
        if cell is None or (isinstance(cell, float) and np.isnan(cell)):
            continue
        # Most logs repeat a few sets, and a look-up is many times quicker than the checks.
        plain = cell.tolist() if isinstance(cell, np.ndarray) else cell
        key = repr(plain) if type(plain) in (list, tuple) else row
        if key not in known:
            known[key] = row
            masks[row] = as_request(policy, cell, labels=policy._mask_labels).mask
        masks[row] = masks[known[key]]
    return masks
