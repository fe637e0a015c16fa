"""What a study records besides regret. None of it draws from a stream or changes a learner."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.parts.on_host import plan_rounds_on_host
from bayesband.policies.learner import Learner
from bayesband.policies.plain import PlainLearner
from bayesband.problems.base import Problem
from bayesband.problems.ledger import ROUNDING, Ledger
from bayesband.validation.arrays import as_numbers

NOT_CURVES = "pulls", "actions"
_BUILT_IN = "reward", "optimal", *NOT_CURVES

Metrics = Mapping[str, Callable[..., Any] | None]
"""By name, a user's function, or `None` for one of ours."""


def as_metrics(metrics: Any) -> Metrics:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else [*(metrics or ())]
        names = (it if isinstance(it, str) else getattr(it, "__name__", None) for it in listed)
        pairs = list(zip(names, listed, strict=True))
    for name, metric in pairs:
        if not (callable(metric) or (metric == name and name in _BUILT_IN)):
            raise ValueError(
                f"a metric is one of {', '.join(_BUILT_IN)} or a function, not {metric!r}"
            )
        if callable(metric) and (not isinstance(name, str) or name in (*_BUILT_IN, "regret")):
            raise ValueError(f"{metric!r} needs a name of its own; give metrics= as a dict")
        if [it for it, _ in pairs].count(name) > 1:
            raise ValueError(f"two metrics are named {name!r}; give metrics= as a dict")
    return {name: metric if callable(metric) else None for name, metric in pairs}


@routine
def _add(run: int, value: Array, total: Array) -> None:
    total[run] += value[run]


@routine
def _add_outcomes(run: int, arms: Array, outcome: Array, total: Array) -> None:
    for slot in range(outcome.shape[2]):
        if arms.shape[2] != outcome.shape[2] or arms[run, 0, slot] >= 0:
            total[run] += outcome[run, 0, slot]


@routine
def _count_best(run: int, best: Array, value: Array, sign: float, total: Array) -> None:
    total[run] += sign * (best[row_of(best, run)] - value[run]) <= ROUNDING * abs(value[run])


@routine
def _count_without_regret(run: int, regret: Array, before: Array, total: Array) -> None:
    total[run] += regret[run] - before[run] <= ROUNDING * abs(regret[run])
    before[run] = regret[run]


@routine
def _count_pulls(run: int, action: Array, are_amounts: int, pulls: Array) -> None:
    for slot in range(action.shape[1]):
        if are_amounts:
            pulls[run, slot] += action[run, slot]
        elif action[run, slot] >= 0:
            pulls[run, int(action[run, slot])] += 1.0


@routine
def _log_action(run: int, action: Array, played: Array, actions: Array) -> None:
    for slot in range(action.shape[1]):
        actions[run, played[run], slot] = action[run, slot]
    played[run] += 1


class Recorder:
    """Adds the `metrics` to a program that has planned a round of `problem`."""

    def __init__(
        self,
        program: Program,
        problem: Problem,
        learner: Learner,
        regret: Tensor,
        metrics: Metrics,
        horizon: int,
    ) -> None:
        self._program, self._ledger, self._learner = program, Ledger.of(program), learner
        self._problem, self._regret = problem, regret
        self._curves: dict[str, Callable[[], np.ndarray]] = {"regret": Port(regret).on_host}
        self._tables: dict[str, Tensor] = {}
        for name, function in metrics.items():
            if name in NOT_CURVES:
                self._tables[name] = (
                    self._plan_pulls() if name == "pulls" else self._plan_log(horizon)
                )
            elif function and [*inspect.signature(function).parameters] == ["policy"]:
                self._curves[name] = partial(self._read_policy, name, function)
            else:
                self._curves[name] = Port(self._plan_total(name, function)).on_host

    def blank(self, records: int) -> dict[str, np.ndarray]:
        return {name: np.zeros((self._program.runs, records)) for name in self._curves}

    def record(self, curves: dict[str, np.ndarray], column: int) -> None:
        for name, read in self._curves.items():
            curves[name][:, column] = read()

    def tables(self) -> dict[str, np.ndarray]:
        return {name: table.cpu().numpy() for name, table in self._tables.items()}

    def _plan_total(self, name: str, function: Callable[..., Any] | None) -> Tensor:
        program, ledger, total = self._program, self._ledger, self._program.memory()
        if function is not None:
            program.launch(_add, self._plan_function(name, function), total)
        elif name == "reward" and ledger.value is not None:
            program.launch(_add, ledger.value, total)
        elif name == "reward":
            self._check_outcomes_add_up()
            program.launch(_add_outcomes, ledger.told[0].arms, ledger.told[1], total)
        elif ledger.best is not None:
            program.launch(_count_best, ledger.best, ledger.value, self._problem.oracle.sign, total)
        else:
            program.launch(_count_without_regret, self._regret, program.memory(), total)
        return total

    def _check_outcomes_add_up(self) -> None:
        feedback, oracle = self._problem.feedback, self._problem.oracle
        if not feedback.is_total and (feedback.outcome_width(1) or oracle.fractional):
            raise ValueError(
                f"{type(self._problem).__name__} states no reward, and under {feedback!r} its "
                "outcomes do not add up to one; give a function (action, outcome) as the metric"
            )

    def _plan_function(self, name: str, function: Callable[..., Any]) -> Tensor:
        played, outcome = self._ledger.told
        rounds = plan_rounds_on_host(played, outcome, self._learner._outcome_width)
        out = Port(self._program.buffer())

        def measure() -> None:
            out.write(self._checked(name, list(map(function, *rounds()))))

        self._program.host(measure, run_by_run=True)
        return out.tensor

    def _read_policy(self, name: str, function: Callable[..., Any]) -> np.ndarray:
        # Even reading a posterior can change how its later updates are rounded.
        return self._checked(name, function(copy.deepcopy(as_played(self._learner, self._program))))

    def _checked(self, name: str, values: Any) -> np.ndarray:
        numbers = as_numbers(values, f"the metric {name!r}")
        if numbers.size != self._program.runs:
            raise ValueError(f"the metric {name!r} must give one number for each run")
        return numbers.reshape(-1)

    def _plan_pulls(self) -> Tensor:
        oracle, program = self._problem.oracle, self._program
        pulls = program.memory(oracle.num_choices(self._problem.num_arms))
        program.launch(_count_pulls, self._ledger.action, oracle.fractional, pulls)
        return pulls

    def _plan_log(self, horizon: int) -> Tensor:
        program, action = self._program, self._ledger.action
        actions = program.memory(horizon, action.shape[1], dtype=action.dtype)
        program.launch(_log_action, action, program.memory(dtype=torch.int64), actions)
        return actions


def as_played(learner: Learner, program: Program) -> Any:
    """The policy as its user knows it: ours with a batch of runs, or the copies of theirs."""
    return learner.as_played(program) if isinstance(learner, PlainLearner) else learner
