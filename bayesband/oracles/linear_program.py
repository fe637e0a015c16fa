"""Linear programs in any units, solved by SciPy's HiGHS, whose tolerances are absolute."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

# HiGHS takes costs below its tolerance for zero, so they are scaled up to this size.
_LARGEST_COST = 1e6
# Costs this far below the largest are in danger still.
_FAINT_COST = 1e-9
_ROUNDING = 1e-12
# What a feasible point may miss by: a fraction of a row's terms, and one of its largest amount.
_ROW_SLACK, _AMOUNT_SLACK = 1e-7, 1e-9
# What the best value may be above an answer's, as a fraction of the terms of both.
_GAP = 1e-6
# Scaled numbers between this and its inverse are safe from HiGHS's tolerances.
_SAFE = 1e-6
_SOLVED, _INFEASIBLE, _UNBOUNDED = 0, 2, 3
_NO_ANSWER = {
    _INFEASIBLE: "nothing is feasible: no x >= 0 on the available arms has A x <= b",
    _UNBOUNDED: "there is no best action: the polytope is unbounded for these scores",
}


class LinearProgram:
    """Maximises gains . x over x >= 0 with `matrix` [M, L] x <= `limits` [M].

    Amounts get the units that bring all the numbers closest to 1, which do not depend on the units
    that they came in. Numbers that stay far apart, as in a limit of 1e30 that stands for none, have
    no best units; several are then tried, and the best answer is taken if the dual proves it.
    """

    def __init__(self, matrix: np.ndarray, limits: np.ndarray) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        self._matrix, self._limits, self._sizes = matrix, limits, np.abs(matrix)
        self._usable = _usable(matrix, limits)
        matrix = matrix * self._usable
        (rows, columns), (height, width) = np.nonzero(matrix), matrix.shape
        links = coo_array((np.ones(len(rows)), (columns, width + rows)), (width + height,) * 2)
        blocks = connected_components(links, directed=False)[1]
        self._row_blocks, self._blocks = blocks[width:], blocks[:width]
        """Amounts in different blocks share no constraint."""
        balanced = _balanced_exponents(np.column_stack([matrix, limits]))
        self._least, most = self._reaching_limits(limits != 0, self._matrix != 0, balanced)
        capped, _ = self._reaching_limits(limits > 0, matrix > 0, balanced)
        between = (capped + self._least) // 2
        self._other_exponents = capped, self._least, between, most, 0 * balanced
        self._balanced = _Scaling(matrix, limits, balanced)

    def holds(self, amounts: np.ndarray, slack: float = _AMOUNT_SLACK) -> bool:
        """Whether `amounts` [L] are feasible, if each may be off by `slack` of the largest."""
        with np.errstate(all="ignore"):
            largest = min(np.abs(np.ldexp(amounts, -self._least)).max(), 1.0)
            doubt = np.ldexp(slack * largest, self._least)
            excess = self._matrix @ amounts - self._limits
            allowed = self._sizes @ (_ROW_SLACK * np.abs(amounts) + doubt)
        within = excess <= allowed + _ROW_SLACK * np.abs(self._limits)
        return bool(within.all() and (amounts >= -doubt).all() and np.isfinite(amounts).all())

    def solve(self, gains: np.ndarray, available: np.ndarray) -> np.ndarray:
        """The best x [L] that is 0 wherever `available` [L] is false."""
        available = available & self._usable
        # Older HiGHS gives no verdict on a row that has a negative limit and no entry.
        if (self._matrix[self._limits < 0][:, available] >= 0).all(1).any():
            raise ValueError(_NO_ANSWER[_INFEASIBLE])
        gains = self._relative(np.where(available, gains, 0.0))
        first = self._solve_in(self._balanced, gains, available)
        if self._balanced.is_safe and self._is_feasible(first):
            return first.x
        if self._balanced.is_safe and first.status in _NO_ANSWER:
            raise ValueError(_NO_ANSWER[first.status])
        results = [first, *(self._solve_in(it, gains, available) for it in self._other_scalings)]
        solved = [result.x for result in results if self._is_feasible(result)]
        statuses = [result.status for result in results]
        if _UNBOUNDED in statuses and self._has_ray(gains, available):
            raise ValueError(_NO_ANSWER[_UNBOUNDED])
        if solved and self._is_proved_best(best := self._best_of(solved, gains), gains, available):
            return best
        if not solved and _INFEASIBLE in statuses:
            raise ValueError(_NO_ANSWER[_INFEASIBLE])
        raise ValueError("there is no best action: A and b span too many magnitudes in any units")

    @cached_property
    def _other_scalings(self) -> list[_Scaling]:
        matrix = self._matrix * self._usable
        return [_Scaling(matrix, self._limits, each) for each in self._other_exponents]

    def _has_ray(self, gains: np.ndarray, available: np.ndarray) -> bool:
        """Whether some direction gains without end. HiGHS says so too where it lost a limit."""
        cone = LinearProgram(self._matrix, np.zeros_like(self._limits))
        best = cone._solve_in(cone._balanced, gains, available & cone._usable, most=1.0)
        return cone._is_feasible(best) and np.bincount(self._blocks, gains * best.x).max() > 0

    def _is_proved_best(
        self, amounts: np.ndarray, gains: np.ndarray, available: np.ndarray
    ) -> bool:
        """Whether in each block some feasible prices of the dual program leave no gap."""
        if not available.any():
            return True
        dual = LinearProgram(-self._matrix[:, available].T, -gains[available])
        blocks = np.append(self._blocks, self._row_blocks)
        is_open = np.ones(blocks.max() + 1, bool)
        for scaling in dual._balanced, *dual._other_scalings:
            prices = dual._solve_in(scaling, dual._relative(-self._limits), dual._usable)
            if dual._is_feasible(prices):
                terms = np.append(-gains * amounts, self._limits * prices.x)
                is_open &= np.bincount(blocks, terms - _GAP * np.abs(terms)) > 0
                if not is_open.any():
                    return True
        return False

    def _is_feasible(self, result: Any) -> bool:
        return result.status == _SOLVED and self.holds(result.x, 0.0)

    def _solve_in(
        self, scaling: _Scaling, gains: np.ndarray, available: np.ndarray, most: float = np.inf
    ) -> Any:
        """Huge gains or costs drown faint ones, which are settled with the other amounts fixed."""
        gains = self._relative(np.ldexp(gains, scaling.exponents))
        low, high = np.zeros(len(gains)), np.where(available, most, 0.0)
        result = scaling.solve(gains, low, high)
        while result.status == _SOLVED and gains[faint := np.abs(gains) < _FAINT_COST].any():
            low, high = np.where(faint, low, result.x), np.where(faint, high, result.x)
            gains = self._relative(gains * faint)
            finer = scaling.solve(gains, low, high)
            result = finer if finer.status in (_SOLVED, _UNBOUNDED) else result
        if result.status == _SOLVED:
            result.x = np.ldexp(np.where(result.x > _ROUNDING, result.x, 0.0), scaling.exponents)
        return result

    def _relative(self, gains: np.ndarray) -> np.ndarray:
        """`gains` over the largest of each block, whose best amounts that leaves as they are."""
        largest = np.zeros(len(gains))
        np.maximum.at(largest, self._blocks, np.abs(gains))
        return gains / np.where(largest > 0, largest, 1.0)[self._blocks]

    def _best_of(self, answers: list[np.ndarray], gains: np.ndarray) -> np.ndarray:
        """Block by block, since a block in small units would not show in the total."""
        values = [np.bincount(self._blocks, gains * amounts) for amounts in answers]
        return np.array(answers)[np.argmax(values, 0)[self._blocks], np.arange(len(gains))]

    def _reaching_limits(
        self, rows: np.ndarray, entries: np.ndarray, otherwise: np.ndarray
    ) -> np.ndarray:
        """The least and greatest power of 2 [2, L] at which an amount alone fills one of `rows`."""
        ratios = np.frexp(self._limits)[1][:, None] - np.frexp(self._matrix)[1]
        counted = entries & rows[:, None]
        least = ratios.min(0, where=counted, initial=ratios.max())
        most = ratios.max(0, where=counted, initial=ratios.min())
        return np.where(counted.any(0), [least, most], otherwise)


class _Scaling:
    """The constraints with amounts in units of 2 ** `exponents` [L], which rounds nothing."""

    def __init__(self, matrix: np.ndarray, limits: np.ndarray, exponents: np.ndarray) -> None:
        from scipy.optimize import LinearConstraint
        from scipy.sparse import csc_array

        self.exponents = exponents
        sizes, used = np.frexp(matrix)[1] + exponents, matrix != 0
        largest = sizes.max(1, where=used, initial=sizes.min())
        rows = np.where(used.any(1), largest, np.frexp(limits)[1])
        scaled = csc_array(np.ldexp(matrix, exponents - rows[:, None]))
        with np.errstate(over="ignore"):
            limits = np.ldexp(limits, -rows)
        self._constraint = LinearConstraint(scaled, ub=limits)
        # To lose a positive entry only loosens its row, and that shows in the answer.
        vital = np.abs(np.append(scaled.data[scaled.data < 0], limits[limits != 0]))
        self.is_safe = bool(((vital >= _SAFE) & (vital <= 1 / _SAFE)).all())
        """Whether an answer that is feasible can be trusted to be the best."""

    def solve(self, gains: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
        """SciPy's result for amounts between `low` and `high`, all [L] and in these units."""
        from scipy.optimize import Bounds, milp

        # With no integer variable this is linprog's solver, with half of its overhead.
        return milp(
            -_LARGEST_COST * gains,
            constraints=self._constraint,
            bounds=Bounds(low, high),
            options={"presolve": False},
        )


def _usable(matrix: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """False [L] for amounts that a limit of 0 rules out, however small their entries are."""
    usable, rows = np.ones(matrix.shape[1], dtype=bool), matrix[limits == 0]
    while (barred := (rows[(rows[:, usable] >= 0).all(1)] > 0).any(0) & usable).any():
        usable &= ~barred
    return usable


def _balanced_exponents(table: np.ndarray) -> np.ndarray:
    """Units [L] for the amounts of `table` [A, b], as powers of 2.

    As in Curtis and Reid's scaling, each row and column gets the factor that minimises the squares
    of the entries' logarithms.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import lsqr

    (rows, columns), (height, width) = np.nonzero(table), table.shape
    if not len(rows):
        return np.zeros(width - 1, dtype=np.int32)
    logs, places = np.log2(np.abs(table[rows, columns])), np.column_stack([columns, width + rows])
    starts = 2 * np.arange(len(rows) + 1)
    design = csr_array((np.ones(places.size), places.ravel(), starts), (len(rows), width + height))
    factors = lsqr(design, -logs, atol=1e-10, btol=1e-10, conlim=0)[0]
    return np.rint(factors[: width - 1] - factors[width - 1]).astype(np.int32)
