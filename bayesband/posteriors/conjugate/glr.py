"""The routines of a generalised likelihood ratio (GLR) test for a change in one arm's mean.

An arm's outcomes since its last restart are kept as a fixed number of blocks, oldest first. A
change is sought between them. Neighbours are merged so that blocks grow with their age.
"""

from __future__ import annotations

import math

from bayesband.backend.routine import Array, routine

NUM_BLOCKS = 24
# What is kept of a block.
COUNT, NUM_VALUES, MEAN, SQUARES, LOW, HIGH = range(6)
# Differences below this fraction of the outcomes' size are rounding, not change.
_RESOLUTION = 1e-13
# An outcome that is this many standard deviations from the mean is an outlier.
_OUTLYING = 5.0

Summary = tuple[float, float, float, float, float, float]


@routine
def read(blocks: Array, at: int) -> Summary:
    return blocks[at, 0], blocks[at, 1], blocks[at, 2], blocks[at, 3], blocks[at, 4], blocks[at, 5]


@routine
def write(blocks: Array, at: int, summary: Summary) -> None:
    for row in range(len(summary)):
        blocks[at, row] = summary[row]


@routine
def _joined(first: Summary, second: Summary) -> Summary:
    count, gap = first[COUNT] + second[COUNT], second[MEAN] - first[MEAN]
    shift = gap * (second[COUNT] / count)
    return (
        count,
        first[NUM_VALUES] + second[NUM_VALUES],
        first[MEAN] + shift,
        first[SQUARES] + second[SQUARES] + first[COUNT] * gap * shift,
        min(first[LOW], second[LOW]),
        max(first[HIGH], second[HIGH]),
    )


@routine
def keep_from(blocks: Array, first: int, size: int) -> int:
    """Drop the blocks before `first`, and give the number that are left."""
    write(blocks, NUM_BLOCKS, read(blocks, min(first, size - 1)))
    for at in range(first, size):
        write(blocks, at - first, read(blocks, at))
        if at > first:
            write(blocks, NUM_BLOCKS, _joined(read(blocks, NUM_BLOCKS), read(blocks, at)))
    return size - first


@routine
def append(blocks: Array, size: int, outcome: Summary, is_new_block: bool) -> int:
    """Add an outcome, and give the number of blocks. The place after the last has their total."""
    write(blocks, NUM_BLOCKS, _joined(read(blocks, NUM_BLOCKS), outcome) if size else outcome)
    if size and not is_new_block:
        write(blocks, size - 1, _joined(read(blocks, size - 1), outcome))
        return size
    if size == NUM_BLOCKS:
        # The pair that is the smallest beside all that came after it.
        best, least, beside, later = 0, 1.0, 0.0, outcome[COUNT]
        for at in range(size - 2, -1, -1):
            pair = blocks[at, COUNT] + blocks[at + 1, COUNT]
            if pair * beside < least * later:
                best, least, beside = at, pair, later
            later += blocks[at + 1, COUNT]
        write(blocks, best, _joined(read(blocks, best), read(blocks, best + 1)))
        size -= 1
        for at in range(best + 1, size):
            write(blocks, at, read(blocks, at + 1))
    write(blocks, size, outcome)
    return size + 1


@routine
def _divergence(deviation: float, variance: float, down: float, up: float) -> float:
    """Bennett's rate for a sample mean that is so far from a mean with this variance and reach.

    It is the Bernoulli divergence of the two-point distribution that has the variance and the
    extreme on that side. For 0/1 outcomes, that is their own distribution.
    """
    reach = max(up if deviation > 0.0 else down, abs(deviation)) / math.sqrt(variance)
    if reach == 0.0:
        return 0.0
    scale = 1.0 / (1.0 + reach * reach)
    ratio = 1.0 + reach * abs(deviation) / math.sqrt(variance)
    prob = min(scale * ratio, 1.0)
    rest = (1.0 - prob) * math.log((1.0 - prob) / (reach * reach * scale)) if prob < 1.0 else 0.0
    return prob * math.log(ratio) + rest


@routine
def _is_within(blocks: Array, at: int, low: float, high: float) -> bool:
    return low <= blocks[at, LOW] and blocks[at, HIGH] <= high


@routine
def _best_split(blocks: Array, size: int, total: Summary, log_level: float, is_unit: int) -> int:
    """The test, on the blocks that lie within the extremes of their `total`."""
    count, num_values, mean, squares, low, high = total
    variance, worth = squares / count, num_values / count
    if is_unit:
        variance, worth, low, high = mean * (1.0 - mean), 1.0, 0.0, 1.0
    if not variance > (_RESOLUTION * mean) ** 2:
        return 0
    best, to_beat = 0, (log_level + 1.5 * math.log(max(worth * count, 1.0))) / worth
    after, excess = 0.0, 0.0
    for at in range(size - 1, 0, -1):
        if not _is_within(blocks, at, total[LOW], total[HIGH]):
            continue
        after += blocks[at, COUNT]
        excess += blocks[at, COUNT] * (blocks[at, MEAN] - mean)
        before = count - after
        # No divergence is above the chi-square one, which needs no logarithm.
        if before > 0.0 and excess * (excess / variance) * count > to_beat * before * after:
            ratio = after * _divergence(excess / after, variance, mean - low, high - mean)
            ratio += before * _divergence(-excess / before, variance, mean - low, high - mean)
            if ratio >= to_beat:
                best, to_beat = at, ratio
    return best


@routine
def find_change(blocks: Array, size: int, log_level: float, is_unit: int) -> int:
    """The block with which a change most likely began, or 0 if the test does not pass.

    An outlier's variance would hide any change in the other outcomes. So the test is repeated
    without the blocks that hold outliers, until the rest have none.
    """
    total = read(blocks, NUM_BLOCKS)
    while total[COUNT] > 0.0:
        first = _best_split(blocks, size, total, log_level, is_unit)
        reach = _OUTLYING * math.sqrt(total[SQUARES] / total[COUNT])
        low, high = max(total[MEAN] - reach, total[LOW]), min(total[MEAN] + reach, total[HIGH])
        if first or is_unit or not (low > total[LOW] or high < total[HIGH]):
            return first
        total = 0.0, 0.0, 0.0, 0.0, math.inf, -math.inf
        for at in range(size):
            if _is_within(blocks, at, low, high):
                total = _joined(total, read(blocks, at))
    return 0
