"""The best set of arms within a budget."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.heap import heap_pop, heap_push
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle, is_available, pad_from
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_finite, as_scalar

MOST_SETS = 1 << 23
"""The most partial sets that one input's search may visit."""
MOST_SETS_IN_A_BATCH = 1 << 27
_SETS_PER_FRONT_SLOT = 8
# Lets costs of 0.1 and 0.2 fit a budget of 0.3.
_ROUNDING = 1e-12


@routine
def _is_useful(
    run: int, arm: int, scores: Array, available: Array, costs: Array, budget: float
) -> bool:
    return scores[run, arm] > 0.0 and costs[arm] <= budget and is_available(available, run, arm)


@routine
def _relax(
    run: int,
    scores: Array,
    available: Array,
    costs: Array,
    budget: float,
    heap: tuple[Array, Array],
) -> tuple[float, float]:
    """The price of a unit of budget in the fractional problem, and how far that problem's optimum
    lies above the greedy set."""
    keys, arms, size = heap[0][run], heap[1][run], 0
    for arm in range(costs.shape[0]):
        if _is_useful(run, arm, scores, available, costs, budget):
            heap_push(keys, arms, size, costs[arm] / scores[run, arm], arm)
            size += 1
    price, spent, greedy, fractional = 0.0, 0.0, 0.0, 0.0
    for left in range(size, 0, -1):
        arm = heap_pop(keys, arms, left)[1]
        if spent + costs[arm] <= budget * (1.0 - 0.5 * _ROUNDING):
            spent, greedy = spent + costs[arm], greedy + scores[run, arm]
        elif price == 0.0:
            price = scores[run, arm] / costs[arm]
            fractional = greedy + price * (budget - spent)
    return price, max(fractional - greedy, 0.0) + 1e-11 * max(fractional, greedy)


@routine
def _queue_clearest_first(
    run: int,
    scores: Array,
    available: Array,
    costs: Array,
    budget: float,
    price: float,
    heap: tuple[Array, Array],
) -> int:
    """Arms that gain or lose much leave one set standing, so the front grows only near the end."""
    size = 0
    for arm in range(costs.shape[0]):
        if _is_useful(run, arm, scores, available, costs, budget):
            gain = scores[run, arm] - price * costs[arm]
            heap_push(heap[0][run], heap[1][run], size, -abs(gain), arm)
            size += 1
    return size


@routine
def _pack(
    run: int,
    scores: Array,
    available: Array,
    costs: Array,
    budget: float,
    heap: tuple[Array, Array],
    scratch: tuple[Array, ...],
    action: Array,
    flag: Array,
) -> None:
    """Keep the front of sets that no cheaper set beats, adding one arm at a time.

    Costs may be any real numbers. At the fractional price an arm gains score - price * cost; a set
    that has forgone more gain than the greedy set did cannot win, and is dropped. A set is stored
    as its last arm and the set that it extends.
    """
    price, allowance = _relax(run, scores, available, costs, budget, heap)
    spent, worth, sets = scratch[0][run], scratch[1][run], scratch[2][run]
    last_arm, extends = scratch[3][run], scratch[4][run]
    spent[0, 0], worth[0, 0], sets[0, 0] = 0.0, 0.0, 0
    old, size, stored, least_gain = 0, 1, 1, -allowance
    keys, arms = heap[0][run], heap[1][run]
    for left in range(
        _queue_clearest_first(run, scores, available, costs, budget, price, heap), 0, -1
    ):
        arm = heap_pop(keys, arms, left)[1]
        cost, score = costs[arm], scores[run, arm]
        least_gain += max(score - price * cost, 0.0)
        new, without, extended, kept, best = 1 - old, 0, 0, 0, -1.0
        while True:
            plain_cost = spent[old, without] if without < size else math.inf
            added_cost = spent[old, extended] + cost if extended < size else math.inf
            if min(plain_cost, added_cost) > budget:
                break
            adds = added_cost < plain_cost
            source = extended if adds else without
            total, value = min(plain_cost, added_cost), worth[old, source] + adds * score
            extended, without = extended + adds, without + 1 - adds
            if value > best and value - price * total >= least_gain:
                kept -= kept > 0 and spent[new, kept - 1] == total
                if kept == spent.shape[1] or stored == last_arm.shape[0]:
                    flag[0] = 1
                    pad_from(action, run, 0)
                    return
                last_arm[stored], extends[stored] = arm, sets[old, source]
                spent[new, kept], worth[new, kept] = total, value
                sets[new, kept] = stored if adds else np.int64(sets[old, source])
                kept, stored, best = kept + 1, stored + adds, value
        old, size = new, kept
    length, node = 0, sets[old, size - 1]
    while node != 0:
        heap_push(keys, arms, length, 1.0 * last_arm[node], last_arm[node])
        length, node = length + 1, extends[node]
    pad_from(action, run, length)
    for slot in range(length):
        action[run, slot] = heap_pop(keys, arms, length - slot)[1]


@routine
def _fits_budget(run: int, action: Array, costs: Array, budget: float, feasible: Array) -> None:
    spent = 0.0
    for slot in range(action.shape[1]):
        if feasible[run] and action[run, slot] >= 0:
            spent += costs[action[run, slot]]
    feasible[run] &= spent <= budget


class Knapsack(Oracle):
    """The 0/1 knapsack, solved exactly: the arms with the greatest total score within a budget.

    Arms come in the order of their numbers. One whose score is not positive is left out, so the
    action can be empty. An input that needs more than 2^23 partial sets raises an error;
    whole-number costs with L * budget up to a million never do.

    Args:
        costs: [L], each at least 0. They need not be whole numbers.
        budget: The most that an action's costs may add up to.

    Examples:
        >>> bb.Knapsack(costs=[3, 2, 2], budget=4)([5.0, 3.0, 3.0])
        tensor([1, 2])
    """

    _argument_by_arm = "costs", 0

    def __init__(self, costs: ArrayLike, budget: float) -> None:
        self._arm_names, (costs,) = with_shared_axis(costs=costs)
        self._costs = as_finite(costs, "costs", low=0).copy()
        if self._costs.ndim != 1 or self._costs.size == 0:
            raise ValueError(f"costs must be [L], but has shape {self._costs.shape}")
        super().__init__(True, len(self._costs))
        self.budget = as_scalar(budget, "budget", low=0)
        self._reach = self.budget * (1 + _ROUNDING)

    def most_arms(self, num_arms: int) -> int:
        cheapest_first = np.sort(self._costs).cumsum()
        return max(int((cheapest_first <= self._reach * (1 + _ROUNDING)).sum()), 1)

    def plan(self, program: Program, scores: Tensor, available: Tensor) -> Tensor:
        limit = max(min(MOST_SETS, MOST_SETS_IN_A_BATCH // program.runs), _SETS_PER_FRONT_SLOT)
        widest = 2 ** min(len(self._costs), 40)
        if (self._costs == self._costs.round()).all():
            widest = min(widest, int(self._reach) + 1)
        stored = min(limit, len(self._costs) * widest + 2)
        front = min(widest, limit // _SETS_PER_FRONT_SLOT)
        scratch = (
            program.buffer(2, front),
            program.buffer(2, front),
            program.buffer(2, front, dtype=torch.uint32),
            program.buffer(stored, dtype=torch.uint32),
            program.buffer(stored, dtype=torch.uint32),
        )
        heap = program.buffer(scores.shape[1]), program.buffer(scores.shape[1], dtype=torch.int64)
        action = self.new_action(program, scores.shape[1])
        flag = program.flag(
            f"this knapsack is above the limit of {limit:,} partial sets for an exact answer; "
            "round the costs to fewer digits, or solve fewer inputs at a time"
        )
        costs = program.constant(self._costs)
        program.launch(_pack, scores, available, costs, self._reach, heap, scratch, action, flag)
        return action

    def _plan_constraints(self, program: Program, action: Tensor, feasible: Tensor) -> None:
        # The costs are added in another order than in the search, and so round differently.
        reach = self._reach * (1 + _ROUNDING)
        program.launch(_fits_budget, action, program.constant(self._costs), reach, feasible)

    def _constraints(self) -> tuple[ArrayLike, ...]:
        return self._costs, self.budget

    def __repr__(self) -> str:
        return f"Knapsack({self.num_arms:,} arms, budget={self.budget:g})"
