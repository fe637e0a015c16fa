"""Routines for a posterior that is a mixture over S weighted draws.

Given a draw the arms are independent. `table` [runs, S, P, L] then holds each arm's mean itself,
or the P = 3 numbers of a conjugate family, which the arm's `moments` update exactly: its count,
number of values, sample mean and squares, each [runs, L]. `line` [2, L] is the slope and the shift
that turn a family's parameter into the arm's mean.
"""

from __future__ import annotations

import math

from bayesband.backend.numerics import beta_quantile, student_quantile, vector_exp, vector_log
from bayesband.backend.random import lane_state, next_beta, next_gamma, next_normal, next_uniform
from bayesband.backend.routine import Array, reordering_routine, routine, row_of
from bayesband.posteriors.independent import arm_of
from bayesband.scalar import gamma_quantile

POINTS, BETA, GAMMA, NORMAL = range(4)
"""The families' numbers are (alpha, beta, trials), (shape, rate, 0), and the prior's mean and
variance with the noise's variance."""
LEAST_ESS = 0.5
"""The least effective sample size, as a fraction of the draws."""


@routine
def log_evidence(
    family: int, prior: tuple[float, float, float], seen: tuple[float, float, float, float]
) -> float:
    """Of an arm's outcomes, with its own parameter integrated out, but for a constant.

    A fit runs it on tensors, with torch in the place of `math`.
    """
    (a, b, c), (count, values, mean, squares) = prior, seen
    if family == NORMAL:
        misfit = squares / c + count * (mean - a) ** 2 / (c + count * b)
        return -0.5 * (values * math.log(c) + math.log1p(count * b / c) + misfit)
    gain = math.lgamma(a + count * mean) - math.lgamma(a)
    if family == GAMMA:
        return gain + a * math.log(b) - (a + count * mean) * math.log(b + count)
    gain += math.lgamma(b + count * (c - mean)) - math.lgamma(b)
    return gain + math.lgamma(a + b) - math.lgamma(a + b + count * c)


@routine
def _seen(moments: tuple[Array, ...], run: int, arm: int) -> tuple[float, float, float, float]:
    return moments[0][run, arm], moments[1][run, arm], moments[2][run, arm], moments[3][run, arm]


@routine
def reweigh(
    run: int,
    family: int,
    table: Array,
    old: tuple[Array, ...],
    new: tuple[Array, ...],
    log_weights: Array,
    due: Array,
    marks: Array,
) -> None:
    """Follow the moments from `old` to `new`. Marks a run that is `due`, or has too few draws."""
    weights, size = log_weights[run], table.shape[1]
    for arm in range(table.shape[3] if size > 1 else 0):
        if old[0][run, arm] == new[0][run, arm] and old[2][run, arm] == new[2][run, arm]:
            continue
        before, after = _seen(old, run, arm), _seen(new, run, arm)
        wins = before[0] * before[2]
        outcome = after[0] * after[2] - wins
        is_toss = family == BETA and table[run, 0, 2, arm] == 1.0 and after[0] - before[0] == 1.0
        if is_toss and abs(outcome * (1.0 - outcome)) < 1e-9:
            side, own = (0, wins) if outcome > 0.5 else (1, before[0] - wins)
            for s in range(size):
                strength = table[run, s, 0, arm] + table[run, s, 1, arm] + before[0]
                weights[s] += vector_log((table[run, s, side, arm] + own) / strength)
            continue
        for s in range(size):
            prior = table[run, s, 0, arm], table[run, s, 1, arm], table[run, s, 2, arm]
            weights[s] += log_evidence(family, prior, after) - log_evidence(family, prior, before)
    top, total, squares = _greatest(weights), 0.0, 0.0
    for s in range(size):
        weight = vector_exp(max(weights[s] - top, -300.0))
        total, squares = total + weight, squares + weight * weight
    marks[run] = due[run] or not total * total >= LEAST_ESS * size * squares


@routine
def check_values(
    run: int, seen: tuple[Array, ...], most: float, are_whole: int, bad: Array, flag: Array
) -> None:
    """Outcomes lie from 0 to `most`. If they `are_whole`, only a mean may be a fraction."""
    for slot in range(seen[2].shape[1]):
        value, is_mean = seen[2][run, slot], seen[5].shape[1] > 0 and seen[5][run, slot] != 1.0
        is_fraction = are_whole and not is_mean and value % 1.0 != 0.0
        if seen[0][run, slot, 0] >= 0 and (is_fraction or not 0.0 <= value <= most):
            bad[0], flag[0] = value, 1


@routine
def _greatest(values: Array) -> float:
    top = -math.inf
    for i in range(len(values)):
        top = max(top, values[i])
    return top


@reordering_routine
def normalise(run: int, log_weights: Array, out: Array) -> None:
    own, total = log_weights[row_of(log_weights, run)], 0.0
    top = _greatest(own)
    for s in range(len(own)):
        out[run, s] = vector_exp(max(own[s] - top, -300.0))
        total += out[run, s]
    for s in range(len(own)):
        out[run, s] *= 1.0 / total


@routine
def _updated(
    family: int, state: tuple[Array, ...], run: int, s: int, arm: int
) -> tuple[float, float]:
    """The family's two parameters after the arm's outcomes."""
    table, counts, means, _ = state
    row = row_of(table, run)
    a, b, c = table[row, s, 0, arm], table[row, s, 1, arm], table[row, s, 2, arm]
    count, mean = counts[row, arm], means[row, arm]
    if family == NORMAL:
        inverse = b / (c + count * b)
        return a + count * inverse * (mean - a), c * inverse
    return a + count * mean, b + count * (max(c - mean, 0.0) if family == BETA else 1.0)


@routine
def _component(
    family: int, state: tuple[Array, ...], run: int, s: int, arm: int
) -> tuple[float, float]:
    """The mean and the variance of the family's parameter."""
    if family == POINTS:
        return state[0][row_of(state[0], run), s, 0, arm], 0.0
    a, b = _updated(family, state, run, s, arm)
    if family == NORMAL:
        return a, b
    if family == GAMMA:
        return a / b, a / (b * b)
    return a / (a + b), a * b / ((a + b) * (a + b) * (a + b + 1.0))


@routine
def moments(
    run: int, family: int, state: tuple[Array, ...], weights: Array, out: tuple[Array, Array]
) -> None:
    """By West's running update, which no offset can swamp."""
    (means, variances), line, total = out, state[3], 0.0
    for arm in range(means.shape[1]):
        means[run, arm], variances[run, arm] = 0.0, 0.0
    for s in range(weights.shape[1]):
        total += weights[run, s]
        share = weights[run, s] / total
        for arm in range(means.shape[1]):
            mean, variance = _component(family, state, run, s, arm)
            step = mean - means[run, arm]
            means[run, arm] += share * step
            variance += (1.0 - share) * step * step
            variances[run, arm] += share * (variance - variances[run, arm])
    for arm in range(means.shape[1]):
        means[run, arm] = line[0, arm] * means[run, arm] + line[1, arm]
        variances[run, arm] *= line[0, arm] * line[0, arm]


@routine
def pick(run: int, number: int, weights: Array, keys: Array, out: Array) -> None:
    left, s = next_uniform(lane_state(keys, run, number))[0] - weights[run, 0], 0
    while left > 0.0 and s + 1 < weights.shape[1]:
        s += 1
        left -= weights[run, s]
    out[run, number] = s


@routine
def draw(
    run: int,
    lane: int,
    family: int,
    state: tuple[Array, ...],
    picks: Array,
    keys: Array,
    out: Array,
) -> None:
    """Entry `lane` of [n, L], given the draws `picks` [runs, n]."""
    table, size = state[0], state[0].shape[3]
    arm, s = arm_of(lane, size), picks[run, 0 if lane < size else lane // size]
    if family == POINTS:
        out[run, lane] = table[row_of(table, run), s, 0, arm]
        return
    (a, b), bits = _updated(family, state, run, s, arm), lane_state(keys, run, lane)
    if family == BETA:
        value = next_beta(a, b, bits)[0]
    elif family == NORMAL:
        value = a + math.sqrt(b) * next_normal(bits)[0]
    else:
        value, bits = next_gamma(a if a >= 1.0 else a + 1.0, bits)
        value *= (1.0 if a >= 1.0 else next_uniform(bits)[0] ** (1.0 / a)) / b
    out[run, lane] = state[3][0, arm] * value + state[3][1, arm]


@routine
def quantile(
    run: int, arm: int, family: int, state: tuple[Array, ...], levels: Array, out: Array
) -> None:
    """For a family with only one draw."""
    (a, b), slope = _updated(family, state, run, 0, arm), state[3][0, arm]
    q = levels[run] if slope >= 0.0 else 1.0 - levels[run]
    if family == BETA:
        value = beta_quantile(a, b, q)
    elif family == NORMAL:
        value = a + math.sqrt(b) * student_quantile(1e6, q)
    else:
        value = gamma_quantile(a, q) / b
    out[run, arm] = slope * value + state[3][1, arm]
