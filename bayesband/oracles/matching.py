"""Assignments of rows to columns."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, Bits, routine
from bayesband.oracles.base import NOTHING_AVAILABLE, Oracle, is_available, pad_from
from bayesband.oracles.feasibility import plan_capacities
from bayesband.validation.arrays import ArrayLike, as_count

_INFINITY_BITS = int(np.float64(math.inf).view(np.int64))


@routine
def _fill_costs(
    run: int, scores: Array, available: Array, sign: float, steps: tuple[int, int], costs: Array
) -> None:
    """Costs with the short side first. A masked cell costs more than a matching can save by it."""
    least, most = math.inf, -math.inf
    for arm in range(available.shape[1]):
        if available[run, arm]:
            least, most = min(least, -sign * scores[run, arm]), max(most, -sign * scores[run, arm])
    # The margin is in the scores' own unit, since a larger one would round their differences away.
    margin = abs(most) or abs(least) or 1.0
    forbidden = most + costs.shape[0] * (most - least) + margin if least <= most else 0.0
    for i in range(costs.shape[0]):
        for j in range(costs.shape[1]):
            cell: Bits = np.uint64(i * steps[0] + j * steps[1])
            allowed = is_available(available, run, cell)
            costs[i, j] = -sign * scores[run, cell] if allowed else forbidden


@routine
def _give_cheapest_rows(costs: Array, price: Array, indices: Array) -> None:
    """A head start where every column must be matched: each takes its cheapest row, if free."""
    owner, partner, cheapest = indices[0], indices[1], indices[2]
    for j in range(costs.shape[1]):
        price[j] = math.inf
    for i in range(costs.shape[0]):
        for j in range(costs.shape[1]):
            cheapest[j] = i if costs[i, j] < price[j] else cheapest[j]
            price[j] = min(price[j], costs[i, j])
    for j in range(costs.shape[1]):
        if partner[cheapest[j]] < 0:
            owner[j], partner[cheapest[j]] = cheapest[j], j


@routine
def _augment(start: int, costs: Array, reals: Array, indices: Array) -> None:
    """Match one more row along a shortest augmenting path, keeping the prices optimal."""
    price, distance, closed = reals[0], reals[1], reals[2]
    owner, partner, before = indices[0], indices[1], indices[2]
    size = costs.shape[1]
    shift = math.inf
    for j in range(size):
        distance[j], closed[j] = math.inf, 0.0
        shift = min(shift, costs[start, j] - price[j])
    row, offset, reach = np.uint64(start), -shift, 0.0
    while True:
        # Distances are never negative, so their bits order as they do; an integer minimum can be
        # vectorised and a floating-point one cannot.
        least: Bits = _INFINITY_BITS
        for j in range(size):
            through = max(costs[row, j] - price[j] + offset, reach)
            before[j] = np.int64(row) if through < distance[j] else before[j]
            distance[j] = min(distance[j], through)
            least = min(least, np.float64(distance[j] + closed[j]).view(np.int64))
        reach, code = np.int64(least).view(np.float64), 2 * size
        for j in range(size):
            # Among equally near columns, a free one ends the search.
            rank = j + size * (owner[j] >= 0)
            code = min(code, rank if distance[j] + closed[j] == reach else 2 * size)
        if code < size:
            break
        column = code - size
        closed[column], row = math.inf, np.uint64(owner[column])
        offset = reach - (costs[row, column] - price[column])
    for j in range(size):
        price[j] -= max(reach - distance[j], 0.0)
    while code >= 0:
        taker = before[code]
        owner[code] = taker
        code, partner[taker] = partner[taker], code


@routine
def _assign(
    run: int,
    scores: Array,
    available: Array,
    sign: float,
    steps: tuple[int, int],
    transposed: int,
    scratch: tuple[Array, ...],
    action: Array,
    flag: Array,
) -> None:
    costs, reals, indices = scratch[0][run], scratch[1][run], scratch[2][run]
    _fill_costs(run, scores, available, sign, steps, costs)
    short, long = costs.shape
    for j in range(long):
        reals[0, j], indices[0, j], indices[1, j] = 0.0, -1, -1
    if short == long:
        _give_cheapest_rows(costs, reals[0], indices)
    for i in range(short):
        if indices[1, i] < 0:
            _augment(i, costs, reals, indices)
    length = 0
    for row in range(long if transposed else short):
        i, j = (indices[0, row], row) if transposed else (row, indices[1, row])
        if i >= 0 and is_available(available, run, i * steps[0] + j * steps[1]):
            action[run, length] = i * steps[0] + j * steps[1]
            length += 1
    if length == 0:
        flag[0] = 1
    pad_from(action, run, length)


class Matching(Oracle):
    """Weighted bipartite matching (the assignment problem), by shortest augmenting paths.

    The arms are the cells of a table: arm = row * columns + column. An action holds cells that
    share no row or column, in the order of their rows. It is as large as the available cells
    allow, and the best of that size.

    Args:
        rows: The number of nodes on one side.
        columns: The number on the other, which may differ.
        maximize: Whether the greatest total score is best, or the least.

    Examples:
        >>> scores = np.array([[0.9, 0.8], [0.7, 0.1]])
        >>> bb.Matching(2, 2)(scores.ravel())
        tensor([1, 2])
    """

    takes_most_arms = True

    def __init__(self, rows: int, columns: int, maximize: bool = True) -> None:
        self.rows, self.columns = as_count(rows, "rows"), as_count(columns, "columns")
        super().__init__(maximize, self.rows * self.columns)

    def most_arms(self, num_arms: int) -> int:
        return min(self.rows, self.columns)

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        short, long = sorted((self.rows, self.columns))
        transposed = self.rows > self.columns
        steps = (1, self.columns) if transposed else (self.columns, 1)
        scratch = (
            program.buffer(short, long),
            program.buffer(3, long),
            program.buffer(3, long, dtype=torch.int64),
        )
        action, flag = self.new_action(program, scores.shape[1]), program.flag(NOTHING_AVAILABLE)
        inputs = scores, available, self.sign, steps, transposed
        program.launch(_assign, *inputs, scratch, action, flag)
        return action

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        for lines in np.divmod(np.arange(self.rows * self.columns), self.columns):
            plan_capacities(program, action, lines, np.ones(lines.max() + 1), feasible)

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self.rows, self.columns

    def __repr__(self) -> str:
        return f"Matching({self.rows}, {self.columns}, maximize={self.maximize})"
