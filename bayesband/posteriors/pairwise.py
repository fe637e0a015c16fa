"""TopRank's state: which items are known to attract more clicks than which."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, allocate, owned
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_uniforms
from bayesband.backend.routine import Array, routine
from bayesband.backend.state import Change
from bayesband.parts.observations import Observations
from bayesband.posteriors.base import grown
from bayesband.posteriors.counts import count_arms
from bayesband.posteriors.lists import ListPosterior
from bayesband.validation.arrays import BINARY, as_count, as_scalar

_CONFIDENCE_CONSTANT = 3.43


@routine
def _regroup(run: int, relation: Array, groups: Array) -> None:
    """An item's block is one below the lowest of those that beat it. The relation has no cycle,
    since each pair is decided while both are in one block."""
    beats, blocks, is_moving = relation[run], groups[run], True
    for item in range(len(blocks)):
        blocks[item] = 0.0
    for _ in range(len(blocks)):
        if is_moving:
            is_moving = False
            for winner in range(len(blocks)):
                for loser in range(len(blocks)):
                    if beats[winner, loser] and blocks[loser] <= blocks[winner]:
                        blocks[loser], is_moving = blocks[winner] + 1.0, True


@routine
def _compare(
    run: int, arms: Array, clicks: Array, log_level: float, state: tuple[Array, ...], clicked: Array
) -> None:
    wins, beats, blocks = state[0][run], state[1][run], state[2][run]
    for step in range(arms.shape[1]):
        is_decided = False
        for slot in range(arms.shape[2]):
            if arms[run, step, slot] >= 0 and clicks[run, step, slot] != 0.0:
                clicked[run, arms[run, step, slot]] = True
        for slot in range(arms.shape[2]):
            item = arms[run, step, slot]
            for other in range(len(blocks) if item >= 0 and clicks[run, step, slot] else 0):
                if blocks[other] == blocks[item] and not clicked[run, other]:
                    wins[item, other] += 1.0
                    lead = wins[item, other] - wins[other, item]
                    count = wins[item, other] + wins[other, item]
                    if lead > 0.0 and lead * lead >= count * (2.0 * log_level + math.log(count)):
                        beats[item, other], is_decided = True, True
        for slot in range(arms.shape[2]):
            clicked[run, max(arms[run, step, slot], 0)] = False
        if is_decided:
            _regroup(run, state[1], state[2])


@routine
def _place(block: float, level: float) -> float:
    return level - 1.0 - block


@routine
def _scatter(run: int, lane: int, blocks: Array, levels: Array, out: Array) -> None:
    out[run, lane] = _place(blocks[run, lane % blocks.shape[1]], levels[run, lane])


class ClickOrder(ListPosterior):
    """Blocks of items, each known to attract more clicks than the next (Lattimore et al. 2018).

    In a round, a clicked item wins against each of its block that is not clicked, shown or not. It
    is known to be the better once it leads by sqrt(2 N ln(3.43 sqrt(N) / delta)) in N such rounds.
    An item's "mean" is no click rate but its place: uniform on (-b - 1, -b) in block b, from 0. So
    `Thompson` shuffles each block. It takes L^2 numbers.

    Args:
        num_arms: L.
        k: The length of a list.
        delta: The probability of a wrong decision for one pair.
    """

    outcome_range = BINARY
    supports = ListPosterior.supports | {"add_arms"}
    feedbacks = "PositionBased", "Cascade", "DependentClick"
    _per_run = "_wins", "_beats", "_blocks", "_counts"
    _by_arm = "_blocks", "_counts"

    def __init__(self, num_arms: int, k: int, delta: float) -> None:
        super().__init__(num_arms, (), CPU)
        self.k, self.delta = as_count(k, "k"), as_scalar(delta, "delta", 1e-300, 1)
        self._wins = allocate((1, self.num_arms, self.num_arms), CPU)
        self._beats = allocate(tuple(self._wins.shape), CPU, torch.bool)
        self._blocks, self._counts = (allocate((1, self.num_arms), CPU) for _ in range(2))

    def add_arms(self, count: int) -> None:
        """Add items at the end. They start in the first block.

        Args:
            count: N, how many.
        """
        count = as_count(count, "count")
        with self.plans.lock, Change(self):
            for name in ("_wins", "_beats"):
                vars(self)[name] = grown(grown(vars(self)[name], 1, count), 2, count)
            self._append(count, None, _blocks=0.0, _counts=0.0)

    def plan_mean(self, program: Program) -> Tensor:
        return self.plan_quantile(program, program.buffer(fill=0.5))

    def plan_variance(self, program: Program) -> Tensor:
        return program.buffer(self.num_arms, fill=1 / 12)

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        inputs: Any = {"block": self._blocks, "level": levels}
        return plan_elementwise(program, self.num_arms, _place, inputs)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        levels = plan_uniforms(program, stream.plan_keys(program), size := n * self.num_arms)
        return program.map(_scatter, size, self._blocks, levels).view(-1, n, self.num_arms)

    def plan_rounds(self, program: Program, seen: Observations, rounds: int, keep: float) -> None:
        lists = (table.view(program.runs, rounds, -1) for table in (seen.arms, seen.values))
        state, level = (self._wins, self._beats, self._blocks), _CONFIDENCE_CONSTANT / self.delta
        clicked = program.buffer(self.num_arms, dtype=torch.bool)
        program.launch(_compare, *lists, math.log(level), state, clicked)
        program.launch(count_arms, seen, self._counts)

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        for name in ("_wins", "_beats"):
            vars(self)[name] = owned(vars(self)[name][:, order][:, :, order], self.device)
        # An item that only removed ones had beaten moves up.
        program = Program(self.runs, self.device, changes_state=True)
        program.launch(_regroup, self._beats, self._blocks)
        program.run()
