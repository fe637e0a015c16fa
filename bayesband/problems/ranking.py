"""Users who click on ranked lists."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.program import Program
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import Array, routine, row_of
from bayesband.feedback import Cascade, DependentClick, Feedback, PositionBased
from bayesband.oracles.top_k import TopK
from bayesband.problems.base import Problem, Turn, as_table
from bayesband.validation.alignment import with_shared_axis
from bayesband.validation.arrays import BINARY, ArrayLike, as_finite, broadcast
from bayesband.validation.positions import as_examination, best_positions


@routine
def _browse(
    run: int,
    action: Array,
    keys: Array,
    by_item: tuple[Array, Array],
    stop: Array,
    value: Array,
    clicks: Array,
) -> None:
    (attraction, satisfaction), reading, unsatisfied = by_item, True, 1.0
    for slot in range(action.shape[1]):
        item = action[run, slot]
        prob = attraction[row_of(attraction, run), item] if item >= 0 else 0.0
        last = satisfaction[row_of(satisfaction, run), item] * stop[slot] if item >= 0 else 0.0
        # One draw settles both: below `prob` is a click, and the lowest part of that a last one.
        draw = next_uniform(lane_state(keys, run, item))[0]
        clicks[run, slot] = reading & (draw < prob)
        reading &= draw >= last
        unsatisfied *= 1.0 - last
    value[run] = 1.0 - unsatisfied


@routine
def _glance(
    run: int,
    action: Array,
    keys: Array,
    by_item: tuple[Array, Array],
    examination: Array,
    value: Array,
    clicks: Array,
) -> None:
    attraction, value[run] = by_item[0], 0.0
    for slot in range(action.shape[1]):
        item = action[run, slot]
        prob = attraction[row_of(attraction, run), item] * examination[slot] if item >= 0 else 0.0
        clicks[run, slot] = next_uniform(lane_state(keys, run, item))[0] < prob
        value[run] += prob


class Ranking(Problem):
    """Learning to rank under the cascade, dependent click (DCM) or position-based (PBM) model.

    A user reads k items from the top and clicks each that attracts them. After a click on item e at
    position i they stop, satisfied, with the probability stop[i] * item_stop[e]. A list is worth
    the probability that they do (Kveton, Szepesvári, Wen and Ashkan 2015; Katariya et al. 2016).

    With `examination`, they instead look at each position independently, and a list is worth its
    expected clicks, sum(examination[i] * attraction[item i]) (Lagrée, Vernade and Cappé 2016).

    The oracle knows the order of the positions. Neither it nor the feedback has their numbers.

    Args:
        attraction: Each item's probability of a click when it is read, [L] or [runs, L].
        k: The length of a list.
        stop: [k], or one number for all positions. The default, 1, is the cascade model.
        item_stop: Each item's probability of satisfying a user who clicks it, [L] or [runs, L].
        examination: Each position's probability of being looked at, [k].
        features: What a policy may know about the items in advance, [L, d] or [runs, L, d].

    Examples:
        >>> problem = bb.problems.Ranking([0.3, 0.2, 0.05, 0.05], k=2)
        >>> problem.oracle, problem.feedback
        (TopK(2), Cascade())
        >>> problem = bb.problems.Ranking([0.3, 0.2, 0.05, 0.05], k=2, examination=[0.4, 0.9])
        >>> problem.oracle, problem.feedback
        (TopK(2, order=(1, 0)), PositionBased())
    """

    comparator = "the best list under the true attractions"
    item_stop: Tensor | None = None
    examination: Tensor | None = None

    def __init__(
        self,
        attraction: ArrayLike,
        k: int,
        stop: ArrayLike | None = None,
        *,
        item_stop: ArrayLike | None = None,
        examination: ArrayLike | None = None,
        features: ArrayLike | None = None,
    ) -> None:
        names, (attraction, item_stop) = with_shared_axis(
            attraction=attraction, item_stop=item_stop
        )
        attraction = as_finite(attraction, "attraction", 0, 1)
        TopK(k).check_num_arms(attraction.shape[-1] if attraction.ndim else 0)
        examination = as_examination(examination, k)
        if examination is not None and not (stop is None and item_stop is None):
            raise ValueError("with examination a user never stops, so give no stop or item_stop")
        stop = as_finite(1.0 if stop is None else stop, "stop", 0, 1)
        if stop.size not in (1, k) and stop.shape[-1:] == attraction.shape[-1:]:
            raise ValueError(f"stop is by position, [{k}]; for one by item, give item_stop=")
        stop = broadcast(stop, (k,), "stop")
        is_by_item = item_stop is not None
        item_stop = as_finite(1.0 if item_stop is None else item_stop, "item_stop", 0, 1)
        if item_stop.ndim == 2 and attraction.ndim == 1:
            attraction = np.tile(attraction, (len(item_stop), 1))
        item_stop = broadcast(item_stop, attraction.shape, "item_stop")
        feedback: Feedback = PositionBased()
        if examination is None:
            feedback = Cascade() if (stop == 1).all() and not is_by_item else DependentClick()
        worth = stop if examination is None else examination
        super().__init__(
            attraction.shape,
            TopK(k, order=best_positions(worth)),
            feedback,
            BINARY,
            features,
            names,
        )
        self.attraction, self.k, self.stop = owned(attraction, CPU), k, owned(stop, CPU)
        if is_by_item:
            self.item_stop = owned(item_stop, CPU)
        if examination is not None:
            self.examination = owned(examination, CPU)
        self._table = as_table(attraction)
        # The best items belong in the best positions.
        best = self._satisfaction.topk(k).values * owned(worth, CPU).sort(descending=True).values
        self._best = 1.0 - (1.0 - best).prod(1) if examination is None else best.sum(1)

    @property
    def _satisfaction(self) -> Tensor:
        """Each item's probability of a click that satisfies, but for its position's `stop`."""
        return self._table if self.item_stop is None else self._table * self.item_stop

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        value, clicks = program.buffer(), program.buffer(turn.action.shape[1])
        user, worth = (
            (_browse, self.stop) if self.examination is None else (_glance, self.examination)
        )
        # A user's solver pads its list beyond k.
        padded = np.pad(worth.numpy(), (0, max(turn.action.shape[1] - self.k, 0)))
        by_item = program.rows(self._table), program.rows(self._satisfaction)
        truth = by_item, program.constant(padded)
        program.launch(user, turn.action, turn.keys, *truth, value, clicks)
        self._plan_regret(program, turn, self._best, value)
        return clicks
