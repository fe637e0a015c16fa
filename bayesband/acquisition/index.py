"""Index policies: a score that is a compiled function of one arm's own numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cloudpickle
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round
from bayesband.backend.copying import Reduced
from bayesband.backend.elementwise import parameters_of, plan_elementwise, settings_of
from bayesband.backend.program import Program
from bayesband.backend.random import plan_normals, plan_uniforms
from bayesband.backend.routine import routine
from bayesband.saving.savable import arguments_of
from bayesband.validation.arrays import as_scalar

_INPUTS: dict[str, Callable[[Program, Any, Round], Tensor | float]] = {
    "mean": lambda program, posterior, _: posterior.plan_mean(program),
    "variance": lambda program, posterior, _: posterior.plan_variance(program),
    "sample_mean": lambda program, posterior, _: posterior.plan_sample_means(program),
    "count": lambda program, posterior, _: posterior.plan_counts(program),
    "t": lambda program, posterior, now: now.t,
    "age": lambda program, posterior, now: _plan_ages(program, posterior.num_arms, now),
    "num_arms": lambda program, posterior, _: posterior.num_arms,
    "sign": lambda program, posterior, now: now.sign,
    "uniform": lambda p, posterior, now: plan_uniforms(
        p, now.stream.plan_keys(p), posterior.num_arms
    ),
    "normal": lambda p, posterior, now: plan_normals(
        p, now.stream.plan_keys(p), posterior.num_arms
    ),
    "shared_uniform": lambda p, _, now: plan_uniforms(p, now.stream.plan_keys(p), 1),
    "shared_normal": lambda p, _, now: plan_normals(p, now.stream.plan_keys(p), 1),
}
_REQUIRED = {"variance": "variance", "sample_mean": "sample_means"}


@routine
def _cheapest_if_infinite(score: float) -> float:
    return -math.inf if score == math.inf else score


@routine
def _age(t: float, restarted: float) -> float:
    return t - restarted


def _plan_ages(program: Program, num_arms: int, now: Round) -> Tensor:
    if now.restarted is None:
        return now.t
    return plan_elementwise(program, num_arms, _age, {"t": now.t, "restarted": now.restarted})


class Index(Acquisition):
    """An acquisition from a scalar function, which is compiled for the CPU and for CUDA.

    The function gives one arm's score. By name it takes any of these, all as floats:

    - `mean` and `variance`, the posterior's; `sample_mean` (0 until the arm is seen) and `count`;
    - `t`, the round from 1; `num_arms`; `sign`, which is -1 where the oracle minimizes and else 1;
    - `age`, which is `t` counted from the arm's last restart under `Policy(restarts=)`;
    - `uniform` and `normal`, drawn anew for each arm and round; `shared_uniform` and
      `shared_normal`, one draw for all the arms.

    Its other parameters are numeric settings. `index(c=2)` is the same index with another, and
    needs no new compilation. The score `math.inf` means "first", whichever the direction. The
    function may call `math`, `bb.scalar` and other such functions.

    Args:
        function: As above.
        **settings: In place of the function's defaults.

    Examples:
        >>> import math
        >>> @bb.Index
        ... def bonus(sample_mean, count, sign, c=1.0):
        ...     return sample_mean + sign * c / math.sqrt(count) if count else math.inf
        >>> posterior = bb.BetaBernoulli(2)
        >>> posterior.update([0], [1])
        >>> bonus(c=0.5)(posterior).tolist()
        [1.5, inf]
    """

    allows_infinity = True

    def __init__(self, function: Callable[..., float], **settings: float) -> None:
        settings = settings_of(function, _INPUTS, settings)
        self._function, self._settings = function, tuple(settings)
        self.requires = frozenset(_REQUIRED[n] for n in parameters_of(function) if n in _REQUIRED)
        for name, value in settings.items():
            if hasattr(self, name) or name in ("posterior", "maximize", "generator", "choose"):
                raise ValueError(f"a setting of {function.__name__} cannot be named {name!r}")
            if not (isinstance(value, float) and math.isinf(value)):
                as_scalar(value, name)
            setattr(self, name, value if isinstance(value, int) else float(value))

    def __call__(self, posterior: Any = None, **settings: Any) -> Any:
        """The arms' scores [..., L], or without a posterior, this index with other settings.

        Args:
            posterior: With the batch shape `...`.
            **settings: With a posterior, `t`, `maximize` and `generator` as for any acquisition.
        """
        if posterior is None:
            return self._rebuild(arguments_of(self) | settings)
        return super().__call__(posterior, **settings)

    def plan(self, program: Program, posterior: Any, now: Round) -> Tensor:
        inputs = {
            name: _INPUTS[name](program, posterior, now) if name in _INPUTS else getattr(self, name)
            for name in parameters_of(self._function)
        }
        scores = plan_elementwise(program, posterior.num_arms, self._function, inputs)
        if now.maximize:
            return scores
        return plan_elementwise(
            program, posterior.num_arms, _cheapest_if_infinite, {"score": scores}
        )

    def _saved_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._settings}

    def _sealed(self, name: str, value: Any, is_sent: bool) -> Any:
        # Under a decorator, the function's name leads to this object, so pickle cannot find it.
        if name == "_function":
            return Reduced((cloudpickle.loads, (cloudpickle.dumps(value),)))
        return super()._sealed(name, value, is_sent)

    def __repr__(self) -> str:
        name = self._function.__name__ if type(self) is Index else type(self).__name__
        return f"{name}({super().__repr__().partition('(')[2]}"
