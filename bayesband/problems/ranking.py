"""A user reads a list from the top, clicks what attracts them, and may then stop."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, routine, row_of
from bayesband.feedback import Cascade, DependentClick
from bayesband.oracles.top_k import TopK
from bayesband.problems.base import Problem, Turn, as_table
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import BINARY, ArrayLike, as_finite, broadcast


@routine
def _browse(
    run: int,
    action: Array,
    keys: Array,
    attraction: Array,
    stop: Array,
    value: Array,
    clicks: Array,
) -> None:
    reading, unsatisfied = True, 1.0
    for slot in range(action.shape[1]):
        item = action[run, slot]
        prob = attraction[row_of(attraction, run), item] if item >= 0 else 0.0
        # One draw settles both: below `prob` is a click, and the lowest part of that a last one.
        draw = next_uniform(lane_state(keys, run, item))[0]
        clicks[run, slot] = reading & (draw < prob)
        reading &= draw >= prob * stop[slot]
        unsatisfied *= 1.0 - prob * stop[slot]
    value[run] = 1.0 - unsatisfied


class Ranking(Problem):
    """Learning to rank under the cascade model, or the dependent click model (DCM).

    A user reads k items from the top and clicks each that attracts them. After a click at position
    i they stop, satisfied, with probability `stop[i]`. A list is worth the probability of that,
    1 - prod(1 - stop[i] * attraction[item i]) (Kveton, Szepesvári, Wen and Ashkan 2015; Katariya
    et al. 2016).

    Args:
        attraction: Each item's probability of a click when it is read, [L] or [runs, L].
        k: The length of a list.
        stop: [k], or one number for all positions. The default, 1, is the cascade model.
        features: What a policy may know about the items in advance, [L, d] or [runs, L, d].

    Example:
        >>> problem = bb.problems.Ranking([0.3, 0.2, 0.05, 0.05], k=2)
        >>> problem.oracle, problem.feedback
        (TopK(2), Cascade())
    """

    comparator = "the best list under the true attractions"

    def __init__(
        self,
        attraction: ArrayLike,
        k: int,
        stop: ArrayLike | None = None,
        *,
        features: ArrayLike | None = None,
    ) -> None:
        names, (attraction,) = with_shared_axis(attraction=attraction)
        attraction = as_finite(attraction, "attraction", 0, 1)
        oracle = TopK(k)
        oracle.check_num_arms(attraction.shape[-1] if attraction.ndim else 0)
        stop = broadcast(as_finite(1.0 if stop is None else stop, "stop", 0, 1), (k,), "stop")
        # A policy may know which positions satisfy most, though not how much.
        if (np.diff(stop) > 0).any():
            oracle = TopK(k, order=np.argsort(-stop, kind="stable").tolist())
        feedback = Cascade() if (stop == 1).all() else DependentClick()
        super().__init__(attraction.shape, oracle, feedback, BINARY, features, names)
        self.attraction, self.k, self.stop = owned(attraction, CPU), k, owned(stop, CPU)
        self._table = as_table(attraction)
        # The most attractive items belong where a click is most likely to satisfy.
        best = self._table.topk(k).values * self.stop.sort(descending=True).values
        self._best = 1.0 - (1.0 - best).prod(1)

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        value, clicks = program.buffer(), program.buffer(turn.action.shape[1])
        # A user's solver pads its list beyond k.
        stop = np.pad(self.stop.numpy(), (0, max(turn.action.shape[1] - self.k, 0)))
        truth = program.rows(self._table), program.constant(stop)
        program.launch(_browse, turn.action, turn.keys, *truth, value, clicks)
        self._plan_regret(program, turn, self._best, value)
        return clicks
