"""Routines that fit the Beta prior of all the arms to their outcomes, by moments."""

from __future__ import annotations

from bayesband.backend.routine import Array, reordering_routine

_FITTING_STEPS = 3
# A learned prior's lesser shape. Any larger, and its tail is too thin to expect a few good arms
# among many poor ones.
_MOST_SHAPE = 2.0
# A policy sees its best arms most, which makes the arms seem further apart than they are.
_SELECTION_BIAS = 3.0
# Around guesses, a prior's first shape: where it starts, and the most that it can learn.
_FIRST_SHAPE, _SHARPEST_SHAPE = 2.0, 20.0
_LEAST_MEAN, _GREATEST_MEAN = 1e-6, 0.9


@reordering_routine
def fit_shared(run: int, counts: Array, sums: Array, alpha: Array, beta: Array) -> None:
    """Match a Beta prior to the seen arms' sample means, each weighted by how much it tells.

    One success and one failure are added, so that the prior starts at the mean 1/2.
    """
    strength = 2.0 * _MOST_SHAPE
    for _ in range(_FITTING_STEPS):
        successes, total = 1.0 / strength, 2.0 / strength
        for arm in range(counts.shape[1]):
            weight = 1.0 / (counts[run, arm] + strength)
            successes += weight * sums[run, arm]
            total += weight * counts[run, arm]
        mean = successes / total
        strength = _MOST_SHAPE / min(mean, 1.0 - mean)
    noise, excess, evidence = mean * (1.0 - mean), 0.0, 0.0
    for arm in range(counts.shape[1]):
        count = counts[run, arm]
        weight = 1.0 / (count + strength) ** 2
        excess += weight * ((sums[run, arm] - count * mean) ** 2 - count * noise)
        evidence += weight * count * max(count - 1.0, 0.0)
    if evidence > 0.0 and excess > 0.0:
        strength = min(strength, _SELECTION_BIAS * (noise * evidence / excess - 1.0))
    alpha[run, 0], beta[run, 0] = max(strength * mean, 1.0), max(strength * (1.0 - mean), 1.0)


@reordering_routine
def fit_to_guesses(
    run: int, counts: Array, sums: Array, guesses: Array, alpha: Array, beta: Array
) -> None:
    """Arm e gets the prior mean level + slope * guesses[e], and a spread in proportion to that.

    Two made-up arms that are as guessed start the line at the level 0 and the slope 1.
    """
    size, typical = counts.shape[1], 0.0
    for arm in range(size):
        typical += guesses[arm] / size
    strength = _FIRST_SHAPE / typical
    weights, xs, squares = 1.0, typical, 2.0 * typical * typical
    ys, products = xs, squares
    for arm in range(size):
        share, guess = 1.0 / (counts[run, arm] + strength), guesses[arm]
        weight, outcome = share * counts[run, arm], share * sums[run, arm]
        weights, xs, squares = weights + weight, xs + weight * guess, squares + weight * guess**2
        ys, products = ys + outcome, products + outcome * guess
    slope = max((weights * products - xs * ys) / (weights * squares - xs * xs), 0.0)
    level = max((ys - slope * xs) / weights, 0.0)
    slope = (ys - level * weights) / xs

    evidence = typical * typical
    excess = evidence / _FIRST_SHAPE
    for arm in range(size):
        count = counts[run, arm]
        mean = min(max(level + slope * guesses[arm], _LEAST_MEAN), _GREATEST_MEAN)
        # Outcomes vary more around a greater mean, so they tell less of the arms' relative spread.
        weight = (typical / (_FIRST_SHAPE + count * mean)) ** 2
        excess += weight * ((sums[run, arm] - count * mean) ** 2 - count * mean * (1.0 - mean))
        evidence += weight * count * max(count - 1.0, 0.0) * mean * mean * (1.0 - mean)
        alpha[run, arm] = mean
    shape = max(evidence / max(excess, evidence / _SHARPEST_SHAPE), 1.0)
    for arm in range(size):
        alpha[run, arm], beta[run, arm] = shape, shape / alpha[run, arm] - shape
