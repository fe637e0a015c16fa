"""Acquisitions that work with any posterior."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.acquisition.whole_actions import plan_best_of_correlated
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Port, Program
from bayesband.backend.random import plan_uniforms
from bayesband.backend.routine import Array, routine
from bayesband.oracles.base import Oracle
from bayesband.parts.base import overrides
from bayesband.posteriors.base import Posterior
from bayesband.validation.arrays import ArrayLike, as_finite, as_scalar, broadcast


@routine
def _bound(mean: float, variance: float, beta: float, sign: float, cap: float) -> float:
    return min(mean + sign * math.sqrt(beta * variance), cap)


@routine
def _optimistic_level(run: int, t: Array, delta: float, maximize: int, levels: Array) -> None:
    tail = delta if delta > 0.0 else 1.0 / max(t[run], 2.0)
    levels[run] = 1.0 - tail if maximize else tail


def plan_bound(
    program: Program, posterior: Posterior, beta: Tensor, sign: float, cap: float | None = None
) -> Tensor:
    """mean + sign sqrt(beta) std, for `beta` [runs]."""
    inputs: Any = {
        "mean": posterior.plan_mean(program),
        "variance": posterior.plan_variance(program),
    }
    inputs |= {"beta": beta, "sign": sign, "cap": math.inf if cap is None else cap}
    return plan_elementwise(program, posterior.num_arms, _bound, inputs)


class Greedy(Acquisition):
    """The posterior mean. It never explores on purpose."""

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        return posterior.plan_mean(program)


class Thompson(Acquisition):
    """Thompson sampling: one joint draw from the posterior.

    Args:
        shared: Put every arm at the same random quantile instead. The arms of a large action then
            look good together, which independent draws almost never do (Jin et al. 2026).

    Examples:
        >>> bb.Thompson()(bb.BetaBernoulli(4)).shape
        torch.Size([4])
    """

    def __init__(self, *, shared: bool = False) -> None:
        self.shared = self.bonus_per_arm = bool(shared)
        self.requires = frozenset({"quantile" if shared else "sample"})

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        if self.shared:
            levels = plan_uniforms(program, now.stream.plan_keys(program), 1)[:, 0]
            return posterior.plan_quantile(program, levels)
        return posterior.plan_draws(program, now.stream, 1)[:, 0]


class Optimism(Acquisition):
    """A bound of some standard deviations. Under `Total()` it is on the whole action's total."""

    bonus_per_arm = True
    bounds_totals = True

    @abstractmethod
    def _plan_beta(self, program: Program, posterior: Any, now: Round) -> Tensor:
        """The square of their number, [runs]."""

    @property
    def chooses_action(self) -> bool:
        return hasattr(self, "choose") or overrides(self, "plan_action")

    def plan_action(
        self, program: Program, posterior: Posterior, oracle: Oracle, now: Round, available: Tensor
    ) -> Tensor:
        is_of_sums = now.sees_totals and oracle.combines(posterior.num_arms)
        if not (is_of_sums and self.bonus_per_arm) or hasattr(self, "choose"):
            return super().plan_action(program, posterior, oracle, now, available)
        beta = self._plan_beta(program, posterior, now)
        return plan_best_of_correlated(program, posterior, beta, oracle, now, available)


class UCB(Optimism):
    """The upper confidence bound mean +- sqrt(beta) std, as in GP-UCB (Srinivas et al. 2010).

    Under `Total()` the bound is that of the whole action's total. `Enumerated` actions are all
    tried; with any other oracle a local search from four starts approximates the best.

    Args:
        beta: A number, or a schedule `beta(t, posterior)` such as those in `bb.schedules`, which
            gives a number or [...].
        cap: No score is above it. Not under `Total()`.

    Examples:
        >>> posterior = bb.NormalGamma(2, [0.0, 1.0], prior_std=1.0, noise_std=1.0)
        >>> bb.UCB(beta=4.0)(posterior).tolist()
        [2.0, 3.0]
    """

    requires = frozenset({"variance"})

    def __init__(
        self, beta: float | Callable[[int, Any], ArrayLike], *, cap: float | None = None
    ) -> None:
        self.beta = beta if callable(beta) else as_scalar(beta, "beta", low=0)
        self.cap = None if cap is None else as_scalar(cap, "cap")

    @property
    def bounds_totals(self) -> bool:  # type: ignore[override]
        return self.cap is None

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        beta = self._plan_beta(program, posterior, now)
        return plan_bound(program, posterior, beta, now.sign, self.cap)

    def _plan_beta(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        schedule = self.beta
        beta = program.buffer(fill=0.0 if callable(schedule) else schedule)
        if callable(schedule):
            port, clock = Port(beta), Port(now.t)

            def follow_schedule() -> None:
                value = as_finite(schedule(int(clock.on_host()[0]), posterior), "beta", low=0)
                if value.ndim:
                    value = np.ravel(broadcast(value, posterior.batch_shape, "beta"))
                port.write(value)

            program.host(follow_schedule)
        return beta


class BayesUCB(Optimism):
    """The posterior's 1 - delta quantile, or for costs its delta quantile.

    Under `Total()` it is that of the whole action's total, which is found as for `UCB`.

    Args:
        delta: At most 1/2. By default it is 1 / t, and 1/2 in the first round.
    """

    requires = frozenset({"quantile"})

    def __init__(self, delta: float | None = None) -> None:
        self.delta = None if delta is None else as_scalar(delta, "delta", 1e-15, 0.5)

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        levels = program.buffer()
        program.launch(_optimistic_level, now.t, self.delta or 0.0, now.maximize, levels)
        return posterior.plan_quantile(program, levels)

    def _plan_beta(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        tails, beta = program.buffer(), program.buffer()
        program.launch(_optimistic_level, now.t, self.delta or 0.0, False, tails)
        program.dense(lambda: torch.special.ndtri(tails, out=beta).square_())
        return beta
