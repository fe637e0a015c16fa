"""Outcomes that follow no fixed distribution."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.feedback import SemiBandit
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.policies.adversarial.base import refuse_nodes
from bayesband.problems.base import Problem, Turn, by_oracle, plan_pick
from bayesband.problems.ledger import Ledger
from bayesband.validation.alignment import by_last
from bayesband.validation.arrays import REAL, UNIT, ArrayLike, Range, as_finite, broadcast


@routine
def _next_row(run: int, arm: int, table: Array, played: Array, out: Array) -> None:
    out[run, arm] = table[played[run] % table.shape[0], arm]


@routine
def _add_row(run: int, arm: int, row: Array, played: Array, totals: Array, means: Array) -> None:
    totals[run, arm] += row[run, arm]
    means[run, arm] = totals[run, arm] / (played[run] + 1)  # an oracle may take no larger scores


@routine
def _settle(
    run: int, value: Array, best: Array, sign: float, own: Array, played: Array, regret: Array
) -> None:
    own[run] += value[run]
    played[run] += 1
    regret[run] = sign * (best[run] - own[run])


class Adversarial(Problem):
    """An adversarial semi-bandit: every arm's loss is chosen by an opponent.

    Regret is against the best fixed action in hindsight. Under a maximising oracle the numbers are
    gains.

    Args:
        losses: For an oblivious adversary, a table [T, L], played in order and then repeated. For
            an adaptive one, a function `losses(t, previous)` of the round and of the previous
            actions [runs, K] (`None` in round 1), which gives [L] or [runs, L].
        oracle: The feasible actions, such as a `ShortestPath`.
        num_arms: L, needed only for a function under an oracle that takes any number of arms.
        outcome_range: (low, high) of the losses, either of which may be infinite. By default it is
            (0, 1), or for a table that goes beyond those, from its least number to its greatest.
    """

    comparator = "the best fixed action in hindsight"

    def __init__(
        self,
        losses: ArrayLike | Callable[[int, Tensor | None], ArrayLike],
        oracle: Oracle,
        *,
        num_arms: int | None = None,
        outcome_range: tuple[float, float] | None = None,
    ) -> None:
        refuse_nodes(as_oracle(oracle))
        ends = None if outcome_range is None else Range.between(outcome_range, "outcome_range")
        names, losses = by_oracle(losses, oracle, "losses")
        if callable(losses):
            self._losses, num_arms = losses, num_arms or getattr(oracle, "num_arms", None)
            if num_arms is None:
                raise ValueError("give num_arms=, since neither a table nor the oracle tells it")
        else:
            table = as_finite(losses, "losses", *(ends or REAL)[:2])
            if table.ndim != 2 or table.size == 0:
                raise ValueError(f"losses must be [T, L], but has shape {table.shape}")
            self._losses, num_arms = owned(table, CPU), table.shape[1]
            seen = Range(float(table.min()), float(table.max()))
            if ends is None and not UNIT.covers(seen):
                ends = seen
        ends = ends or UNIT
        if oracle.score_range.low > ends.low or oracle.score_range.high < ends.high:
            raise ValueError(
                f"{oracle!r} needs losses {oracle.score_range}, but they can be {ends}"
            )
        super().__init__((num_arms,), oracle, SemiBandit(), ends, None, names)

    def plan_round(self, program: Program, turn: Turn) -> Tensor:
        played, own = program.memory(dtype=torch.int64), program.memory()
        row, totals = self._plan_row(program, turn.action, played), program.memory(self.num_arms)
        means = program.map(_add_row, self.num_arms, row, played, totals)
        hindsight = self.oracle.plan(program, means, program.buffer(0, dtype=torch.bool))
        best = self.oracle.plan_value(program, hindsight, totals)
        value = self.oracle.plan_value(program, turn.action, row)
        Ledger.note(program, value)
        program.launch(_settle, value, best, self.oracle.sign, own, played, turn.regret)
        return plan_pick(program, turn.arms, row)

    def _plan_row(self, program: Program, action: Tensor, played: Tensor) -> Tensor:
        adversary = self._losses
        if isinstance(adversary, Tensor):
            return program.map(_next_row, self.num_arms, program.constant(adversary), played)
        row, previous = Port(program.buffer(self.num_arms)), torch.empty_like(action)
        low, high, _ = self.outcome_range

        def consult() -> None:
            t = int(played[0]) + 1
            answer = adversary(t, previous.clone() if t > 1 else None)
            losses = as_finite(by_last(answer, self._arm_names, "losses"), "losses", low, high)
            row.write(broadcast(losses, tuple(row.tensor.shape), "losses"))
            previous.copy_(action)

        program.host(consult)
        program.hides_state = True  # an adversary may well remember more than the last round
        return row.tensor
