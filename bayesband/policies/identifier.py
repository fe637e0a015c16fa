"""A policy that seeks the best action, and not reward along the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Round
from bayesband.acquisition.exploration import PureExploration, Verdict
from bayesband.backend.program import Port, Program
from bayesband.oracles.base import Oracle, as_oracle
from bayesband.policies.inputs import as_request
from bayesband.policies.policy import Policy
from bayesband.posteriors.base import Posterior, as_posterior
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.extremes import NormalGammaWithExtremes
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma
from bayesband.validation.arrays import UNIT, ArrayLike


class Identifier(Policy):
    """Samples one arm at a time to find an oracle's best action, and says when that is certain.

    `ask` gives a list of one arm, and `tell` takes any arms. The promise of `may_stop` holds
    however the arms were chosen, and however often it is called.

    Args:
        posterior: One with independent arms. It is updated in place.
        acquisition: `CLUCB()` or `TopTwoThompson()`, with an `outcome_range` or a `noise_std`.
            For outcomes of unknown scale, use `algorithms.clucb` or `algorithms.top_two_ts`.
        oracle: An exact one, whose actions are sets of arms that are worth their sum.
        weights: Known multipliers [L] of the arms' means. Outcomes are told without them.
        labels: The arms' ids [L], by which they then go in every call.
        seed: Starts its random stream; by default the system's entropy does.

    Examples:
        >>> learner = bb.algorithms.clucb(3, bb.TopK(2), outcome_range=(0, 1), labels=list("abc"))
        >>> while not learner.may_stop():
        ...     arms = learner.ask()
        ...     learner.tell(arms, [arms != ["b"]])
        >>> sorted(learner.answer())
        ['a', 'c']
    """

    _rule: PureExploration

    def __init__(
        self,
        posterior: Posterior,
        acquisition: PureExploration,
        oracle: Oracle,
        *,
        weights: ArrayLike | None = None,
        labels: Iterable[Hashable] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(acquisition, PureExploration):
            raise ValueError(
                f"acquisition must be CLUCB() or TopTwoThompson(), not {acquisition!r}"
            )
        check_exact(oracle)
        as_posterior(posterior).require(acquisition.requires, type(acquisition).__name__)
        acquisition.check_scale(posterior)
        super().__init__(posterior, acquisition, oracle, weights=weights, labels=labels, seed=seed)

    def answer(self, available: ArrayLike | None = None) -> Any:
        """The best action under the sample means, [..., K], or a list of its arms' labels.

        Args:
            available: As for `ask`: the arms from which an action may be made.
        """
        return self._query(self._plan_answer, available, self._read_named)

    def regret_bound(self, available: ArrayLike | None = None) -> Any:
        """The most by which `answer` can fall short of the best action, at the confidence.

        It is a number, or a tensor [...] for a batch, and infinite until every arm has an interval.

        Args:
            available: As for `answer`.
        """
        bounds = self._query(self._plan_regret_bound, available, Port.read)[..., 0]
        return bounds if self._state.batch_shape else bounds.item()

    def may_stop(self, available: ArrayLike | None = None) -> Any:
        """Whether `regret_bound` is within the tolerance; a tensor [...] for a batch.

        Args:
            available: As for `answer`.
        """
        return self.regret_bound(available) <= self._rule.tolerance

    @property
    def intervals(self) -> Tensor:
        """The ends [..., L, 2] of the intervals for the arms' means, without any weights."""
        return self._query(self._plan_intervals, None, Port.read).unflatten(-1, (-1, 2))

    def plan_verdict(self, program: Program, available: Tensor) -> Verdict:
        """The answer among the `available` arms, and the bound on its regret."""
        now = Round(self._t, self.oracle.maximize, self._stream, self._weights)
        return self._rule.plan_verdict(program, self._state, self.oracle, now, available)

    def _plan_answer(self, program: Program, available: Tensor) -> Tensor:
        return self.plan_verdict(program, available).action

    def _plan_regret_bound(self, program: Program, available: Tensor) -> Tensor:
        return self.plan_verdict(program, available).regret_bound

    def _plan_intervals(self, program: Program, available: Tensor) -> Tensor:
        intervals, is_waiting = self._rule.plan_intervals(program, self._state)
        endless = program.constant(np.array([-np.inf, np.inf]))
        out = program.buffer(self.num_arms, 2)
        program.dense(lambda: torch.where(is_waiting[..., None], endless, intervals, out=out))
        return out

    def _query(self, plan: Callable[..., Tensor], available: Any, read: Callable[..., Any]) -> Any:
        with self._state.plans.lock:
            request = as_request(self, available, labels=self._labels)
            if request.users is not None:
                raise ValueError(f"available must be one mask [L], but has {request.users} rows")
            key = plan, request.mask is not None
            program, mask, result = self._state.plans.get(key, self._build_query, *key)
            if request.mask is not None:
                mask.write(request.mask)
            program.run()
            return read(result)

    def _build_query(self, plan: Callable[..., Tensor], masked: bool) -> tuple[Program, Port, Port]:
        self._follow_state()
        program = Program(self._state.runs, self.device)
        mask = program.buffer(masked * self.num_arms, dtype=torch.bool)
        return program, Port(mask), Port(plan(program, mask).view(*self._state.batch_shape, -1))

    def __repr__(self) -> str:
        return super().__repr__().replace("Policy", "Identifier", 1)


def posterior_for(rule: PureExploration, num_arms: int) -> Posterior:
    """One that suits what `rule` was told of the outcomes."""
    if rule.outcome_range == UNIT:
        return BetaBernoulli(num_arms)
    if rule.learns_scale:
        return NormalGammaWithExtremes(num_arms)
    return NormalGamma(num_arms, noise_std=rule.noise_std)


def check_exact(oracle: Oracle) -> None:
    if as_oracle(oracle).fractional:
        raise ValueError(f"{oracle!r} gives amounts, but only a set of arms can be identified")
    if oracle.guarantee != 1 or oracle.failure_chance:
        raise ValueError(f"{oracle!r} is approximate, so it cannot certify that an action is best")
