"""The action with the best confidence bound on its total, sign mean + sqrt(variance).

That is no sum over arms, so no oracle finds it at once. `Enumerated` actions are all tried. For any
other oracle a search calls it several times, and keeps the best action that it meets.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bayesband.acquisition.base import TIE_NOISE, Round
from bayesband.backend.program import Program
from bayesband.backend.random import branch, lane_state, mix, next_normal, next_uniform
from bayesband.backend.routine import Array, reordering_routine, routine, row_of
from bayesband.oracles.base import Oracle, is_available
from bayesband.oracles.enumerated import Enumerated
from bayesband.oracles.feasibility import mark
from bayesband.oracles.top_k import TopK
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.linear.coefficients import CoefficientPosterior

# The columns of a search's state.
_BEST, _PASSES, _SLOPE, _LOW, _HIGH, _LEAST, _VARIANCE, _PROBES_DONE, _PROBED = range(9)
_START, _HEIGHT = 2, 3

_MOST_PASSES, _PRECISION, _PROBES = 40, 1.02, 6
_STARTS, _DRAWS = 4, 32


@routine
def _keep_best(run: int, index: float, action: Array, search: Array, best: Array) -> bool:
    is_best = search[run, _PASSES] == 0.0 or index > search[run, _BEST]
    if is_best:
        search[run, _BEST] = index
        for slot in range(action.shape[1]):
            best[run, slot] = action[run, slot]
    search[run, _PASSES] += 1.0
    return is_best


@routine
def _add_root(run: int, choice: int, totals: Array, variances: Array, out: Array) -> None:
    out[run, choice] = totals[run, choice] + math.sqrt(variances[run, choice])


@routine
def _first_slope(run: int, variances: Array, k: int, search: Array, going: Array) -> None:
    total, least = 0.0, math.inf
    for arm in range(variances.shape[1]):
        total, least = total + variances[run, arm], min(least, variances[run, arm])
    search[run, _LEAST] = least = max(least, 1e-200)
    search[run, _SLOPE] = 0.5 / math.sqrt(max(k * total / variances.shape[1], least))
    search[run, _PASSES], search[run, _LOW], search[run, _HIGH] = 0.0, 0.0, math.inf
    search[run, _PROBES_DONE], search[run, _PROBED], going[run] = 0.0, -1.0, True


@routine
def _tangent(
    run: int, arm: int, terms: tuple[Array, ...], search: Array, ends: tuple[float, ...], out: Array
) -> None:
    (means, variances), (sign, low, high) = terms, ends
    slope = search[run, _SLOPE]
    bonus = 1.0 / slope if arm == search[run, _PROBED] else slope * variances[run, arm]
    out[run, arm] = min(max(means[run, arm] + sign * bonus, low), high)


@routine
def _next_slope(
    run: int,
    terms: tuple[Array, ...],
    settings: tuple[float, int, Array],
    action: Array,
    search: Array,
    going: Array,
    best: Array,
) -> None:
    if not going[run]:
        return
    mean, variance, own, (sign, probes, t) = 0.0, 0.0, search[run], settings
    for arm in action[run]:
        if arm >= 0:
            mean, variance = mean + terms[0][run, arm], variance + terms[1][run, arm]
    if _keep_best(run, sign * mean + math.sqrt(variance), action, search, best):
        own[_VARIANCE] = max(variance, own[_LEAST])
    if own[_PROBED] < 0.0:
        slope, wanted = own[_SLOPE], 0.5 / math.sqrt(max(variance, own[_LEAST]))
        is_new = own[_LOW] < wanted < own[_HIGH]
        own[_LOW] = max(own[_LOW], min(slope, wanted))
        own[_HIGH] = min(own[_HIGH], max(slope, wanted))
        own[_SLOPE] = wanted if is_new else math.sqrt(own[_LOW]) * math.sqrt(own[_HIGH])
        going[run] = abs(wanted - slope) > 1e-9 * slope
        if not going[run] or (own[_HIGH] > _PRECISION * own[_LOW] and own[_PASSES] < _MOST_PASSES):
            return
    probed = int(t[run] * probes + own[_PROBES_DONE]) % terms[0].shape[1]
    going[run], own[_PROBED] = own[_PROBES_DONE] < probes, probed
    own[_SLOPE] = 0.5 / math.sqrt(own[_VARIANCE] + terms[1][run, probed])
    own[_PROBES_DONE] += 1.0


@routine
def _swap_while_better(
    run: int, terms: tuple[Array, ...], sign: float, available: Array, action: Array, chosen: Array
) -> None:
    """Leaves the better set in `chosen` [runs, L]."""
    means, variances, arms = terms[0][run], terms[1][run], action[run]
    for arm in range(len(means)):
        chosen[run, arm] = False
    length = mark(action, run, chosen, True)
    for _ in range(_MOST_PASSES):
        variance, most, leaving, entering = 0.0, 0.0, -1, -1
        for slot in range(length):
            variance += variances[arms[slot]]
        root = math.sqrt(variance)
        for slot in range(length):
            rest, lost = max(variance - variances[arms[slot]], 0.0), sign * means[arms[slot]]
            for arm in range(len(means)):
                gain = sign * means[arm] - lost + (math.sqrt(rest + variances[arm]) - root)
                if gain > most and not chosen[run, arm] and is_available(available, run, arm):
                    most, leaving, entering = gain, slot, arm
        if most <= TIE_NOISE * root:
            return
        chosen[run, arms[leaving]], chosen[run, entering], arms[leaving] = False, True, entering


def plan_best_of_independent(
    program: Program, terms: tuple[Tensor, Tensor], oracle: Oracle, t: Tensor, available: Tensor
) -> Tensor:
    """The action [runs, K], whose mean and variance are sums of the arms' `terms` [runs, L].

    The root lies below its tangents, and under a tangent the bound is a sum over arms. The search
    is for the slope at which the oracle's answer has the variance where that tangent touches. Such
    an answer is the best of all. If there is none, the best may be the answer for no slope. Under
    `TopK` single arms are then swapped while that helps. Otherwise a few arms, taken in turn over
    the rounds `t` [runs], are each forced in, so that such an action is late and not lost.
    """
    (means, variances), size = terms, terms[0].shape[1]
    if isinstance(oracle, Enumerated):
        totals = oracle.plan_totals(program, means, available, oracle.sign)
        spreads = oracle.plan_totals(program, variances, program.buffer(0, dtype=torch.bool), 1.0)
        return oracle.plan_best(program, program.map(_add_root, totals.shape[1], totals, spreads))
    search, going = program.buffer(_PROBED + 1), program.buffer(dtype=torch.bool)
    probes = 0 if type(oracle) is TopK else min(_PROBES, size)
    program.launch(_first_slope, variances, oracle.most_arms(size), search, going)
    tangent = _tangent, size, terms, search, (oracle.sign, *oracle.score_range[:2])
    with program.loop(going):
        action = oracle.plan(program, program.map(*tangent), available)
        best = oracle.new_action(program, size)
        program.launch(_next_slope, terms, (oracle.sign, probes, t), action, search, going, best)
    if probes:
        return best
    chosen = program.buffer(size, dtype=torch.bool)
    program.launch(_swap_while_better, terms, oracle.sign, available, best, chosen)
    return oracle.plan(program, program.map(*tangent), chosen)  # which puts them in its order


# A Gaussian is (means [runs, L], F [1 or runs, D, L], S [runs, D, D], beta [runs]): the arms' means
# are `means` + F' S z for a standard normal z. `work` [runs, 2, D] holds a z, and room beside it.


@reordering_routine
def _deviation(run: int, gaussian: tuple[Array, ...], work: Array) -> float:
    """From an action's features in `work[1]`: its standard deviation, and in `work[0]` the z that
    raises its total most within the confidence ellipsoid."""
    factor, z, summed, square = gaussian[2][run], work[run, 0], work[run, 1], 0.0
    for j in range(len(z)):
        z[j] = 0.0
    for i in range(len(z)):
        if summed[i] != 0.0:
            for j in range(len(z)):
                z[j] += summed[i] * factor[i, j]
    for j in range(len(z)):
        square += z[j] * z[j]
    scale = math.sqrt(gaussian[3][run] / square) if square > 0.0 else 0.0
    for j in range(len(z)):
        z[j] *= scale
    return math.sqrt(square)


@routine
def _add_arm(run: int, gaussian: tuple[Array, ...], arm: int, amount: float, work: Array) -> float:
    features = gaussian[1][row_of(gaussian[1], run)]
    for i in range(features.shape[0]):
        work[run, 1, i] += amount * features[i, arm]
    return amount * gaussian[0][run, arm]


@routine
def _bound(
    run: int, gaussian: tuple[Array, ...], arms: Array, amounts: Array, sign: float, work: Array
) -> float:
    """Of the action with these `arms` [K], and their `amounts` [K] or else [0]."""
    mean = 0.0
    for i in range(work.shape[2]):
        work[run, 1, i] = 0.0
    for slot in range(len(arms)):
        if arms[slot] >= 0:
            mean += _add_arm(
                run, gaussian, arms[slot], amounts[slot] if len(amounts) else 1.0, work
            )
    return sign * mean + math.sqrt(gaussian[3][run]) * _deviation(run, gaussian, work)


@routine
def _bound_listed(
    run: int,
    gaussian: tuple[Array, ...],
    listed: tuple[Array, Array],
    given: tuple[Array, Array],
    sign: float,
    work: Array,
    totals: Array,
) -> None:
    (starts, arms), (keys, ones) = listed, given
    for choice in range(totals.shape[1]):
        if totals[run, choice] > -math.inf:
            own = arms[starts[choice] : starts[choice + 1]]
            bound = _bound(run, gaussian, own, ones[run], sign, work)
            noise = TIE_NOISE * next_uniform(lane_state(keys, run, choice))[0]
            totals[run, choice] = bound + noise * abs(bound)


@routine
def _start_climbing(run: int, start: float, state: tuple[Array, ...]) -> None:
    """From the means themselves at first, and then from draws of the posterior."""
    keys, work, search, going = state
    if start == 0.0:
        search[run, _PASSES] = 0.0
    search[run, _START], search[run, _HEIGHT], going[run] = start, -math.inf, start < _STARTS
    key = mix(lane_state(keys, run, int(start)))
    for j in range(work.shape[2]):
        work[run, 0, j] = next_normal(branch(key, j))[0] * (1.0 if start else TIE_NOISE)


@reordering_routine
def _hopeful_means(
    run: int, gaussian: tuple[Array, ...], ends: tuple[float, ...], work: Array, out: Array
) -> None:
    (means, features, factor, _), (sign, low, high) = gaussian, ends
    z, row, scores = work[run, 0], row_of(features, run), out[run]
    for arm in range(len(scores)):
        scores[arm] = means[run, arm]
    for i in range(len(z)):
        shift = 0.0
        for j in range(len(z)):
            shift += factor[run, i, j] * z[j]
        for arm in range(len(scores)):
            scores[arm] += sign * shift * features[row, i, arm]
    for arm in range(len(scores)):
        scores[arm] = min(max(scores[arm], low), high)


@routine
def _climb(
    run: int,
    gaussian: tuple[Array, ...],
    found: tuple[Array, ...],
    sign: float,
    state: tuple[Array, ...],
    best: Array,
) -> None:
    (action, arms, amounts), (_, work, search, going) = found, state
    if not going[run]:
        return
    bound = _bound(run, gaussian, arms[run], amounts[run], sign, work)
    _keep_best(run, bound, action, search, best)
    has_risen = bound - 1e-9 * abs(bound) > search[run, _HEIGHT]
    search[run, _HEIGHT] = bound
    if not has_risen or search[run, _PASSES] % _MOST_PASSES == 0.0:
        _start_climbing(run, search[run, _START] + 1.0, state)


@routine
def _scaled_deviation(run: int, lane: int, draws: Array, means: Array, out: Array) -> None:
    draw, arm = lane // means.shape[1], lane % means.shape[1]
    out[run, lane] = (draws[run, draw, arm] - means[run, arm]) / math.sqrt(draws.shape[1])


def _plan_gaussian(program: Program, posterior: Posterior, now: Round) -> tuple[Tensor, ...]:
    """A linear model's own covariance, or else that of a few draws."""
    means, size = posterior.plan_mean(program), posterior.num_arms
    if isinstance(posterior, CoefficientPosterior) and posterior._context is None:
        return means, posterior._features, posterior.plan_coefficients(program)[1]
    draws, factor = (
        posterior.plan_draws(program, now.stream, _DRAWS),
        program.buffer(_DRAWS, _DRAWS),
    )
    factor.diagonal(dim1=1, dim2=2).fill_(1.0)
    deviations = program.map(_scaled_deviation, _DRAWS * size, draws, means)
    return means, deviations.view(-1, _DRAWS, size), factor


def plan_best_of_correlated(
    program: Program, posterior: Posterior, beta: Tensor, oracle: Oracle, now: Round, mask: Tensor
) -> Tensor:
    """The action [runs, K], where its variance is `beta` [runs] times that of its posterior total.

    The search alternates between the point of the confidence ellipsoid that favours an action most
    and the oracle's answer there, which never lowers the bound. It has a few starts.
    """
    gaussian, size = (*_plan_gaussian(program, posterior, now), beta), posterior.num_arms
    keys, ones = now.stream.plan_keys(program), program.buffer(0)
    work = program.buffer(2, gaussian[1].shape[1])
    if isinstance(oracle, Enumerated):
        totals = oracle.plan_totals(program, gaussian[0], mask, oracle.sign)
        listed = tuple(map(program.constant, oracle._constraints()))
        program.launch(_bound_listed, gaussian, listed, (keys, ones), oracle.sign, work, totals)
        return oracle.plan_best(program, totals)
    scores, going = program.buffer(size), program.buffer(dtype=torch.bool)
    state = keys, work, program.buffer(_HEIGHT + 1), going
    program.launch(_start_climbing, 0.0, state)
    with program.loop(going):
        program.launch(
            _hopeful_means, gaussian, (oracle.sign, *oracle.score_range[:2]), work, scores
        )
        action = oracle.plan(program, scores, mask)
        arms = oracle.plan_arms(program, action[:, None])[:, 0]
        found = action, arms, action if oracle.fractional else ones
        best = program.buffer(action.shape[1], dtype=action.dtype)
        program.launch(_climb, gaussian, found, oracle.sign, state, best)
    return best
