"""Acquisitions that work with any posterior."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Port, Program
from bayesband.backend.random import plan_uniforms
from bayesband.backend.routine import Array, routine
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

    Example:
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


class UCB(Acquisition):
    """The upper confidence bound mean +- sqrt(beta) std, as in GP-UCB (Srinivas et al. 2010).

    Args:
        beta: A number, or a schedule `beta(t, posterior)` such as those in `bb.schedules`, which
            gives a number or [...].
        cap: No score is above it.

    Example:
        >>> posterior = bb.NormalGamma(2, [0.0, 1.0], prior_std=1.0, noise_std=1.0)
        >>> bb.UCB(beta=4.0)(posterior).tolist()
        [2.0, 3.0]
    """

    requires = frozenset({"variance"})
    bonus_per_arm = True

    def __init__(
        self, beta: float | Callable[[int, Any], ArrayLike], *, cap: float | None = None
    ) -> None:
        self.beta = beta if callable(beta) else as_scalar(beta, "beta", low=0)
        self.cap = None if cap is None else as_scalar(cap, "cap")

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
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
        return plan_bound(program, posterior, beta, now.sign, self.cap)


class BayesUCB(Acquisition):
    """The posterior's 1 - delta quantile, or for costs its delta quantile.

    Args:
        delta: At most 1/2. By default it is 1 / t, and 1/2 in the first round.
    """

    requires = frozenset({"quantile"})
    bonus_per_arm = True

    def __init__(self, delta: float | None = None) -> None:
        self.delta = None if delta is None else as_scalar(delta, "delta", 1e-15, 0.5)

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        levels = program.buffer()
        program.launch(_optimistic_level, now.t, self.delta or 0.0, now.maximize, levels)
        return posterior.plan_quantile(program, levels)
