"""What all acquisitions share, and the adapter that makes a plain function one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from bayesband.backend.program import Port, Program
from bayesband.backend.random import Stream, generator_from
from bayesband.parts.base import Frozen, overrides
from bayesband.posteriors.base import Posterior, as_posterior
from bayesband.posteriors.independent import IndependentPosterior
from bayesband.validation.alignment import by_last, is_labelled
from bayesband.validation.arrays import REAL, Range, as_numbers, as_scalar


class Round(NamedTuple):
    """What an acquisition knows besides the posterior."""

    t: Tensor  # [runs], counted from 1
    maximize: bool
    stream: Stream
    memory: Tensor  # [runs, memory_size]

    @property
    def sign(self) -> float:
        """The direction of optimism."""
        return 1.0 if self.maximize else -1.0


class Acquisition(Frozen, ABC):
    needs: ClassVar[type] = Posterior
    memory_size: ClassVar[int] = 0
    """How many numbers a policy keeps for this rule in each run. They start at 0."""
    follows_correlation: ClassVar[bool] = False
    """Whether its memory is the correlation that an independent posterior keeps, where a direct
    call finds it too."""
    only_ranks = False
    """Whether the scores are in some other unit than the outcomes."""
    bonus_per_arm = False
    """Whether each arm gets its own optimism, which is sound only if each is observed."""
    outcome_range: Range = REAL
    """The outcomes for which the rule is sound."""

    def __call__(
        self,
        posterior: Posterior,
        *,
        t: int = 1,
        maximize: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Scores [..., L] for round `t`. With `maximize=False`, optimism is the lower bound."""
        clock = as_scalar(t, "t", low=1)
        self.check_posterior(posterior)
        with posterior.plans.lock:
            version = self, bool(maximize)
            program, now, scores = posterior.plans.latest(
                type(self), version, self._build_call, posterior, bool(maximize)
            )
            now.t.fill_(clock)
            if now.stream.is_used:
                now.stream.restart(generator)
            program.run()
            return scores.read()

    def check_posterior(self, posterior: Posterior) -> None:
        if not isinstance(posterior, self.needs):
            kinds: list[type] = self.needs.__subclasses__() or [self.needs]
            raise ValueError(
                f"{type(self).__name__} does not work with {type(posterior).__name__}; "
                f"it needs a posterior such as {' or '.join(kind.__name__ for kind in kinds)}"
            )

    @abstractmethod
    def plan(self, program: Program, posterior: Any, now: Round) -> Tensor:
        """Scores [runs, L]."""

    def plan_remember(
        self, program: Program, posterior: Any, arms: Tensor, values: Tensor, memory: Tensor
    ) -> None:
        """Update `memory` once the posterior has observed `values` at `arms`, both [runs, N, M]."""
        if self.memory_in(posterior) is not None:
            posterior.plan_note_correlation(program, arms, values)

    def memory_in(self, posterior: object) -> Tensor | None:
        """Its memory, if the posterior keeps that."""
        if self.follows_correlation and isinstance(posterior, IndependentPosterior):
            return posterior._correlation
        return None

    def _build_call(self, posterior: Posterior, maximize: bool) -> tuple[Program, Round, Port]:
        program = Program(posterior.runs, posterior.device)
        stream = Stream(0, program.runs, program.device)
        now = Round(program.buffer(), maximize, stream, program.buffer(self.memory_size))
        scores = self.plan(program, posterior, now)
        return program, now, Port(scores.view(*posterior.batch_shape, -1))

    def __repr__(self) -> str:
        settings = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in vars(self).items()
            if not hasattr(Acquisition, name) and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"


class FromFunction(Acquisition):
    """Runs `function(posterior, *, t, maximize, generator)` on the host."""

    follows_correlation = True  # the function may call a rule that does

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, type) or not callable(function):
            raise ValueError(
                f"acquisition must be an object such as Thompson(), or a function, not {function!r}"
            )
        self.function = function
        if isinstance(function, Acquisition):
            self.only_ranks, self.bonus_per_arm = function.only_ranks, function.bonus_per_arm
            self.outcome_range = function.outcome_range

    def plan(self, program: Program, posterior: Posterior, now: Round) -> Tensor:
        keys, out = now.stream.plan_keys(program), program.buffer(posterior.num_arms)
        shape = (*posterior.batch_shape, posterior.num_arms)
        port = Port(out.view(shape))

        def score() -> None:
            scores = self.function(
                posterior, t=int(now.t[0]), maximize=now.maximize, generator=generator_from(keys)
            )
            if is_labelled(scores):
                scores = by_last(scores, posterior.arm_names(), "the acquisition's scores")
            scores = scores.detach() if isinstance(scores, Tensor) else as_numbers(scores, "scores")
            if tuple(scores.shape) != shape:
                raise ValueError(
                    f"the acquisition gave scores of shape {tuple(scores.shape)}, not {shape}"
                )
            port.write(scores)

        program.host(score)
        return out


def as_acquisition(acquisition: Acquisition | Callable[..., Any], posterior: object) -> Acquisition:
    """A learner's rule, once both it and the posterior are checked."""
    rule = acquisition if isinstance(acquisition, Acquisition) else FromFunction(acquisition)
    rule.check_posterior(as_posterior(posterior))
    return FromFunction(rule) if overrides(rule, "__call__") else rule
