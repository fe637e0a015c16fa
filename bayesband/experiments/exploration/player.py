"""Plays one policy until every run of a shard has stopped, and judges the answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.clock import compiling, work_clock
from bayesband.backend.program import Port, Program
from bayesband.backend.random import WORLD, ShardSeed, Stream
from bayesband.backend.routine import Array, routine
from bayesband.experiments.exploration.plain import PlainContestant
from bayesband.experiments.player import Advance, Player, Progress
from bayesband.oracles.answers import plan_answers
from bayesband.parts.observations import Played
from bayesband.policies.identifier import Identifier
from bayesband.policies.learner import Learner
from bayesband.problems.fixed_means import FixedMeans
from bayesband.problems.ledger import add_shortfall

# Rounds between two looks at whether all runs are over, on the CPU and on CUDA.
_ROUNDS_PER_LOOP, _ROUNDS_PER_GRAPH = 1024, 16


@routine
def _is_within(run: int, bounds: Array, tolerance: float, out: Array) -> None:
    out[run] = bounds[run] <= tolerance


@routine
def _count_samples(
    run: int, arms: Array, stops: Array, limit: int, answer: Array, tally: tuple[Array, ...]
) -> None:
    """End a run that `stops`, or whose round would pass the `limit`, and keep its `answer`."""
    is_over, has_stopped, samples, rounds, answers = tally
    if is_over[run]:
        return
    size = 0
    for slot in range(arms.shape[1]):
        size += arms[run, slot] >= 0
    # A policy that samples nothing must end too.
    if stops[run] or samples[run] + size > limit or max(samples[run], rounds[run]) == limit:
        is_over[run], has_stopped[run] = True, stops[run]
        for slot in range(answer.shape[1]):
            answers[run, slot] = answer[run, slot]
    else:
        samples[run], rounds[run] = samples[run] + size, rounds[run] + 1


@routine
def _go_on(run: int, is_over: Array, rounds: Array, going: Array) -> None:
    rounds[run] += 1
    going[run] = not is_over[run] and rounds[run] % _ROUNDS_PER_LOOP != 0


class Tally(NamedTuple):
    """Each run's course so far."""

    is_over: Tensor
    has_stopped: Tensor
    samples: Tensor
    rounds: Tensor
    answers: Tensor  # [runs, K]

    @classmethod
    def blank(cls, program: Program, width: int) -> Tally:
        flags = [program.buffer(dtype=torch.bool) for _ in range(2)]
        counts = [program.buffer(*shape, dtype=torch.int64) for shape in ((), (), (width,))]
        return cls(*flags, *counts)


class Search(NamedTuple):
    """Some rounds of every run. A run that is over may play on, but its tally stands."""

    program: Program
    tally: Tally
    answers: Callable[[], Any]


@dataclass(frozen=True)
class Explorer(Player):
    """The last of `recorded` is the most samples of a run."""

    problem: FixedMeans
    referee: Any = None
    """An `Identifier` that is told every outcome, and answers for a policy that cannot."""
    stops: bool = True
    """False under a fixed budget."""

    def plan(self, learner: Learner, runs: range) -> tuple[Search, list[Learner]]:  # type: ignore[override]
        """Also gives all who learn."""
        seed = ShardSeed(self.seed, runs.start)
        program = Program(len(runs), learner.device, runs.start)
        judge = learner if isinstance(learner, Identifier) else None
        if judge is None and not getattr(learner, "has_own_answer", False):
            judge = self.referee.replicate(len(runs), self.device, seed)
        learners = [learner] if judge is None or judge is learner else [learner, judge]
        world = Stream(seed, len(runs), program.device, WORLD)
        if program.device.type != "cpu":  # where the round is repeated as a graph
            return self._plan_round(program, learners, judge, world), learners
        going, rounds = program.buffer(dtype=torch.bool), program.buffer(dtype=torch.int64)
        with program.loop(going):  # so that a run that is over costs next to nothing
            search = self._plan_round(program, learners, judge, world)
            program.launch(_go_on, search.tally.is_over, rounds, going)
        return search, learners

    def segments(
        self, runs: range, start: Progress | None, shortest: float, advance: Advance
    ) -> Iterator[Progress]:
        """One, to the end. `advance` is told the percentage of the runs that have just ended."""
        began, learner = work_clock(), self.replicate(runs)
        own: Any = self._with_own_problem(learner)
        (program, tally, answers), learners = own.plan(learner, runs)
        try:
            with compiling():
                program.bind()
            is_over, done = Port(tally.is_over), 0
            while done < len(runs):
                program.run(1 if self.device.type == "cpu" else _ROUNDS_PER_GRAPH)
                before, done = done, int(is_over.on_host().sum())
                advance(100 * (done - before) / len(runs))
        finally:
            for it in learners:
                it._state.plans.clear()
        actions, regret = own._judged(answers(), runs, learner)
        metrics = {"samples": tally.samples, "stopped": tally.has_stopped, "answers": actions}
        tables = {name: it.cpu().numpy() for name, it in metrics.items()}
        yield Progress(100, regret[:, None], work_clock() - began, None, tables)

    def _plan_round(
        self, program: Program, learners: list[Learner], judge: Identifier | None, world: Stream
    ) -> Search:
        learner = learners[0]
        plain = learner if isinstance(learner, PlainContestant) else None
        everything, stops = program.buffer(0, dtype=torch.bool), program.buffer(dtype=torch.bool)
        arms = learner.plan_ask(program, everything)
        memo = learner.plan_memo(program, arms)
        answer = program.buffer(0, dtype=torch.int64)
        if judge is not None:
            answer, _, bounds, _ = judge.plan_verdict(program, everything)
            if self.stops:
                program.launch(_is_within, bounds, judge._rule.tolerance, stops)
        if plain and plain.has_own_stop:
            stops = plain.plan_stops(program)
        tally = Tally.blank(program, answer.shape[1])
        program.launch(_count_samples, arms, stops, self.recorded[-1], answer, tally)
        own = plain.plan_leaving(program, tally.is_over) if plain else []

        outcome = self.problem._plan_outcomes(program, arms, world.plan_keys(program))
        played = Played(arms[:, None], memo=None if memo is None else memo[:, None])
        for it in learners:
            it.plan_tell(program, played, outcome[:, None])
        return Search(program, tally, own.copy if judge is None else Port(tally.answers).on_host)

    def _judged(self, answers: Any, runs: range, learner: Any) -> tuple[Tensor, np.ndarray]:
        """The `answers` [runs, K], which must be feasible, and their shortfalls [runs]."""
        problem = self.problem
        oracle, size = problem.oracle, problem.num_arms
        program = Program(len(runs), self.device, runs.start)
        who = f"{type(getattr(learner, '_learner', learner)).__name__}.answer"
        everything, regret = program.buffer(0, dtype=torch.bool), program.buffer()
        actions = plan_answers(oracle, program, size, lambda: answers, everything, who)
        actions = oracle.plan_admitted(program, actions, size, allow_fewer=False)
        value = oracle.plan_value(program, actions, program.rows(problem._worth))
        program.launch(add_shortfall, program.rows(problem._best), value, oracle.sign, regret)
        program.run()
        return actions, regret.cpu().numpy()
