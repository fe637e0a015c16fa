"""What sums of several arms tell of each arm's residual, with no covariance between arms.

Theta is fitted to the sums as if there were no residuals. What a sum is then off by, beyond what
the recent sums were, is put down to the arms in which its action differs from the recent ones.
Each of those gets an imagined outcome of its own in the table of `residuals.py`, with the other
arms' uncertainty as further noise. So an action that is repeated teaches almost nothing of its arms
one by one, which stay uncertain until they are tried apart.

`shares` is [runs, 2, L]: each arm's average amount in the recent actions, and whether it has had an
imagined outcome. Such arms are left out of the fit of theta, which has had their sums already.
"""

from __future__ import annotations

from torch import Tensor

from bayesband.backend.routine import Array, routine, row_of
from bayesband.parts.observations import weight_of
from bayesband.posteriors.linear.kalman import add_outer
from bayesband.posteriors.linear.residuals import (
    FEATURES,
    OUTCOME,
    WEIGHT,
    add_to_means,
    integrate_out,
    shrinkage,
)

RECENT, IS_SHARED = 0, 1
BASELINE, TRIED = 0, 1
# The latest action's part in the recent ones.
_RATE = 0.1
# The part of the recent ones that is taken off an action. The rest corrects their own sum, since
# arms that were chosen for their errors would otherwise keep them.
_CENTRING = 0.96
# An amount below this fraction of the action's largest is none.
_NEGLIGIBLE = 0.01
# The residuals' variance is raised by this * (the average count)^(1/4) standard errors.
_BENEFIT_OF_DOUBT = 0.2
# Residuals show in the noise of the sums, so their variance is at most this multiple of that.
_MOST_RATIO = 4.0
# Before the features have been tested, the residuals' variance is this share of what they predict.
# The test is so many actions with an arm that is new, for each coefficient and for two more.
# Any other action counts for a little, so that the test ends.
_UNTESTED, _TRIALS, _REPEATED = 0.25, 4.0, 0.03
_STEPS = 10


@routine
def _mean(run: int, arm: int, model: tuple[Array, ...], residuals: tuple, scratch: Array) -> float:
    """Leaves the arm's features in scratch[run, 0]."""
    (features, theta), x, shrunk = model, scratch[run, 0], scratch[run, 1]
    for i in range(theta.shape[1]):
        x[i] = features[row_of(features, run), i, arm]
    mean = integrate_out(run, arm, residuals, x, shrunk)[0]
    for i in range(theta.shape[1]):
        mean += shrunk[i] * theta[run, i]
    return mean


@routine
def _pool(run: int, arm: int, residuals: tuple, statistics: tuple[Array, ...], x: Array) -> None:
    """Keep for refits what the arm's own outcomes have told of theta. `x` is its features."""
    table, (gram, origins), size = residuals[0][run], statistics, len(x) - 1
    for i in range(table.shape[0] - FEATURES):
        x[i] = table[FEATURES + i, arm]
    x[size] = table[OUTCOME, arm] - origins[run]
    add_outer(gram[run], table[WEIGHT, arm] * (1.0 - shrinkage(run, arm, residuals)[0]), x)


@routine
def share_out(
    run: int,
    seen: tuple[Array, ...],
    model: tuple[Array, ...],
    residuals: tuple[Array, ...],
    state: tuple[Array, ...],
    statistics: tuple[Array, ...],
    scratch: Array,
    novelty: Array,
) -> None:
    """`model` is the features and theta, and `state` the shares and a tally [runs, 2] of the recent
    sums' error and of the trials of the features. `novelty` [runs, L] is 0 before and after.
    """
    (arms, amounts, values, weights, _, _), (shares, tally) = seen, state
    table, noise, recent = residuals[0], residuals[2][run], shares[run, RECENT]
    new, row = novelty[run], scratch[run, 0]
    for slot in range(arms.shape[1]):
        weight, error, least = weight_of(weights, run, slot), values[run, slot], 0.0
        for term in range(arms.shape[2] if weight > 0.0 else 0):
            arm, amount = arms[run, slot, term], amounts[run, slot, term]
            if arm >= 0:
                error -= amount * _mean(run, arm, model, residuals, scratch)
                new[arm] += amount
                least = max(least, _NEGLIGIBLE * abs(amount))
        if least == 0.0:
            continue
        usual, is_novel = tally[run, BASELINE], False
        error, tally[run, BASELINE] = error - _CENTRING * usual, usual + _RATE * (error - usual)
        variance = blur = max(noise, residuals[1][run] / _MOST_RATIO) / weight
        for arm in range(len(new)):
            if new[arm] != 0.0 or recent[arm] != 0.0:
                is_gone = new[arm] == 0.0 and abs(recent[arm]) < least
                moved = recent[arm] + _RATE * (new[arm] - recent[arm])
                new[arm] -= _CENTRING * recent[arm]
                recent[arm] = 0.0 if is_gone else moved
                variance += new[arm] ** 2 * shrinkage(run, arm, residuals)[1]
        for arm in range(len(new)):
            amount, new[arm] = new[arm], 0.0
            if abs(amount) < least:
                continue
            if not shares[run, IS_SHARED, arm]:
                shares[run, IS_SHARED, arm], is_novel = 1.0, True
                _mean(run, arm, model, residuals, scratch)
                _pool(run, arm, residuals, statistics, row)
            others = max(variance - amount**2 * shrinkage(run, arm, residuals)[1], blur)
            row[len(row) - 1] = _mean(run, arm, model, residuals, scratch) + error / amount
            add_to_means(run, arm, table, amount**2 * noise / others, row)
        tally[run, TRIED] += 1.0 if is_novel else _REPEATED


def residual_variance(errors: Tensor, weights: Tensor, size: int, average: Tensor) -> Tensor:
    """As a multiple of the noise's, [B], from the arms' `errors` [B, M] in the noise's unit.

    Theta has `size` entries, with which it can fit as many of the best-known arms whatever their
    residuals are, so those are left out. The variance is kept above its estimate, and more so at a
    high `average` count [B]: at 0, nothing would ever show that the features are wrong.
    """
    weights = weights.scatter(1, weights.topk(min(size, weights.shape[1])).indices, 0.0)
    excess, ratio = weights * errors.square() - 1, errors.new_ones(len(errors))
    for _ in range(_STEPS):
        # Fisher scoring, for errors with the variances ratio + 1 / weights.
        kept = (1 + ratio[:, None] * weights).reciprocal()
        information = (weights * kept).square().sum(1).clamp(min=1e-300)
        estimate = (weights * kept.square() * excess).sum(1) / information
        doubt = _BENEFIT_OF_DOUBT * average**0.25 * (2 / information).sqrt().clamp(max=1.0)
        ratio = (estimate.clamp(min=0.0) + doubt).clamp(max=_MOST_RATIO)
    return ratio


def least_variance(predictions: Tensor, counts: Tensor, tally: Tensor, size: int) -> Tensor:
    """The residuals', [B], from the arms' `predictions` and `counts` [B, L].

    Theta, of this `size`, fits a few actions exactly however wrong the features are.
    """
    untested = (1 - tally[:, TRIED] / (_TRIALS * (size + 2))).clamp(min=0.0)
    return _UNTESTED * untested * (counts == 0).double().mean(1) * predictions.var(1)
