"""Routines for a hierarchical linear model: Kalman filters for each arm and for what they share.

A context is expanded to a basis vector x [C]: a constant, any kernel features, and its columns.
Arm a has the mean x . w_a, with w_a ~ N(g_a, diag(1 / precision)) and g_a linear in the shared
weights. Given those, the arms are independent, and w_a ~ N(m_a + P_a (precision g_a), P_a). So the
joint posterior needs only m_a and P_a = T_a' T_a for each arm, and one filter for the shared
weights.

`own` is (m [runs, L, C], T [runs, L, C, C], precision [runs, C]), `shared` is their mean [runs, S]
and factor [runs, S, S], and `items` [L, D] is as in `sharing.py`. One run's state may serve many.
"""

from __future__ import annotations

import math

from bayesband.backend.numerics import vector_exp
from bayesband.backend.random import lane_state, next_normal
from bayesband.backend.routine import Array, reordering_routine, routine, row_of
from bayesband.parts.observations import degrees_of, weight_of
from bayesband.posteriors.contextual.columns import note_context
from bayesband.posteriors.linear.kalman import absorb, add_outer, project


@reordering_routine
def expand(run: int, context: Array, basis: tuple[Array, ...], x: Array) -> None:
    """Fill x [C] from a `context` [c]."""
    centre, gain, metric, landmarks, whitening = basis
    count = landmarks.shape[1]
    x[0] = 1.0
    for i in range(count):
        distance = 0.0
        for j in range(centre.shape[1]):
            step = (context[j] - landmarks[run, i, j]) * metric[run, j]
            distance += step * step
        x[1 + i] = vector_exp(-0.5 * min(distance, 200.0))
    for i in range(count - 1, -1, -1):  # `whitening` is lower triangular
        total = 0.0
        for j in range(i + 1):
            total += whitening[run, i, j] * x[1 + j]
        x[1 + i] = total
    for j in range(centre.shape[1]):
        x[1 + count + j] = (context[j] - centre[run, j]) * gain[run, j]


@routine
def expand_context(run: int, contexts: Array, basis: tuple[Array, ...], out: Array) -> None:
    expand(row_of(basis[0], run), contexts[run], basis, out[run])


@reordering_routine
def _project_own(x: Array, mean: Array, factor: Array, u: Array) -> tuple[float, float]:
    """x . m and x' P x. Fills u with P x, in one pass over the factor, which dominates a round."""
    size, centre, variance = mean.shape[0], 0.0, 0.0
    for j in range(size):
        u[j] = 0.0
        centre += x[j] * mean[j]
    # Four rows at a time keep the vector units busy, and store u a quarter as often.
    for i in range(0, size - 3, 4):
        a = b = c = d = 0.0
        for j in range(size):
            a += factor[i, j] * x[j]
            b += factor[i + 1, j] * x[j]
            c += factor[i + 2, j] * x[j]
            d += factor[i + 3, j] * x[j]
        variance += a * a + b * b + c * c + d * d
        for j in range(size):
            u[j] += (
                a * factor[i, j]
                + b * factor[i + 1, j]
                + c * factor[i + 2, j]
                + d * factor[i + 3, j]
            )
    for i in range(size - size % 4, size):
        a = 0.0
        for j in range(size):
            a += factor[i, j] * x[j]
        variance += a * a
        for j in range(size):
            u[j] += a * factor[i, j]
    return centre, variance


@routine
def _load(u: Array, precision: Array, item: Array, loadings: Array) -> None:
    """Fill `loadings` [S] with the slopes of an arm's mean in the shared weights."""
    size, total = precision.shape[0], loadings.shape[0]
    rank = (total - item.shape[0]) // max(size - 1, 1)
    for k in range(rank):
        block = loadings[k * size :]
        for j in range(size):
            block[j] = u[j] * precision[j] * item[k]
    for k in range(rank, item.shape[0]):
        loadings[rank * (size - 1) + k] = u[0] * precision[0] * item[k]


@reordering_routine
def look(
    run: int,
    arm: int,
    x: Array,
    own: tuple[Array, ...],
    shared_mean: Array,
    items: Array,
    origin: Array,
    scratch: Array,
    out: tuple[Array, ...],
) -> None:
    """An arm's mean, its variance given the shared weights, and its loadings on those."""
    (means, factors, precision), (centres, variances, loadings) = own, out
    row, u = row_of(means, run), scratch[run, arm]
    centre, variances[run, arm] = _project_own(x[run], means[row, arm], factors[row, arm], u)
    _load(u, precision[row], items[arm], loadings[run, arm])
    for i in range(loadings.shape[2]):
        centre += loadings[run, arm, i] * shared_mean[row, i]
    centres[run, arm] = origin[row] + centre


@reordering_routine
def add_squares(run: int, arm: int, variances: Array, terms: Array, out: Array) -> None:
    row, total = row_of(terms, run), 0.0
    for i in range(terms.shape[2]):
        total += terms[row, arm, i] * terms[row, arm, i]
    out[run, arm] = variances[row, arm] + total


@reordering_routine
def draw(
    run: int, lane: int, looked: tuple[Array, ...], shifts: Array, keys: Array, out: Array
) -> None:
    """Entry `lane` of [n, L], where the shared weights lie `shifts` [runs, n, S] off their mean."""
    centres, variances, loadings = looked
    row, number, arm = row_of(centres, run), lane // centres.shape[1], lane % centres.shape[1]
    value = math.sqrt(variances[row, arm]) * next_normal(lane_state(keys, run, lane))[0]
    for i in range(shifts.shape[2]):
        value += loadings[row, arm, i] * shifts[run, number, i]
    out[run, lane] = centres[row, arm] + value


@routine
def is_observed(seen: tuple[Array, ...], run: int, slot: int) -> bool:
    return seen[0][run, slot, 0] >= 0 and weight_of(seen[3], run, slot) > 0.0


@routine
def note_contexts(
    run: int,
    seen: tuple[Array, ...],
    columns: tuple[Array, ...],
    told: Array,
    marks: Array,
    out: Array,
) -> None:
    """Fill `out` [runs, M, c] with the contexts as the model takes them. Marks stale runs."""
    contexts, count, last = seen[4], told[run], -1
    for slot in range(out.shape[1]):
        if not is_observed(seen, run, slot):
            continue
        # The arms of one round share a context, whose wild value must not count as recurring.
        is_new = last < 0
        for j in range(out.shape[2]):
            is_new |= contexts[run, slot, j] != contexts[run, max(last, 0), j]
        for j in range(out.shape[2]):
            out[run, slot, j] = contexts[run, slot, j] if is_new else out[run, last, j]
        if is_new:
            marks[run] |= note_context(run, out[run, slot], columns, count)
        count, last = count + 1.0, slot


@routine
def note_outcomes(
    run: int,
    seen: tuple[Array, ...],
    has_offset: int,
    told: Array,
    origin: Array,
    squares: Array,
    marks: Array,
) -> None:
    """Take the first outcome as the origin. Mark a run where one outweighs all the spread."""
    is_first = has_offset != 0 and told[run] == 0.0
    for slot in range(seen[2].shape[1]):
        if is_observed(seen, run, slot):
            origin[run], is_first = seen[2][run, slot] if is_first else origin[run], False
            marks[run] |= (seen[2][run, slot] - origin[run]) ** 2 > squares[run]


@reordering_routine
def _absorb_own(
    x: Array, u: Array, mean: Array, factor: Array, error: float, variance: float, noise: float
) -> None:
    """Potter's update, as in `kalman.absorb`, of the transposed factor."""
    shrink = 1.0 / (variance + noise + math.sqrt(noise) * math.sqrt(variance + noise))
    for i in range(mean.shape[0]):
        f = 0.0
        for j in range(mean.shape[0]):
            f += factor[i, j] * x[j]
        for j in range(mean.shape[0]):
            factor[i, j] -= f * shrink * u[j]
        mean[i] += u[i] * (error / (variance + noise))


@routine
def observe(
    run: int,
    seen: tuple[Array, ...],
    contexts: Array,
    basis: tuple[Array, ...],
    own: tuple[Array, ...],
    shared: tuple[Array, ...],
    items: Array,
    outcomes: tuple[Array, ...],
    statistics: tuple[Array, ...],
    marks: Array,
    scratch: tuple[Array, ...],
) -> None:
    """Add each observation to its arm's Gram matrix of (y, x), and filter it.

    Marked runs are about to be rebuilt from those matrices, so their filters are left alone.
    """
    (means, factors, precision), (origin, noises, discount), (gram, degrees) = (
        own,
        outcomes,
        statistics,
    )
    row, u = scratch[0][run, 0], scratch[0][run, 1]
    loadings, f, gain = scratch[1][run, 0], scratch[1][run, 1], scratch[1][run, 2]
    x = row[1:]
    for slot in range(contexts.shape[1]):
        if not is_observed(seen, run, slot):
            continue
        arm, weight = seen[0][run, slot, 0], weight_of(seen[3], run, slot) / discount[run]
        expand(run, contexts[run, slot], basis, x)
        row[0] = seen[2][run, slot] - origin[run]
        add_outer(gram[run, arm], weight, row)
        degrees[run, arm] += degrees_of(seen, run, slot) / discount[run]
        if marks[run]:
            continue
        mean, factor, noise = means[run, arm], factors[run, arm], noises[run, arm] / weight
        centre, variance = _project_own(x, mean, factor, u)
        _load(u, precision[run], items[arm], loadings)
        shift, spread = project(loadings, shared[0][run], shared[1][run], f)
        error = row[0] - centre
        absorb(shared[0][run], shared[1][run], f, error - shift, spread, variance + noise, gain)
        _absorb_own(x, u, mean, factor, error, variance, noise)


@routine
def discount_data(run: int, keep: float, least: float, discount: Array, marks: Array) -> None:
    discount[run] *= keep
    marks[run] = discount[run] < least
