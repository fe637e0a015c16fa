"""Learns which items to try when each one's state is seen before the next is picked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.base import Acquisition, Round, as_acquisition
from bayesband.backend.arrays import CPU, allocate, owned
from bayesband.backend.interrupts import Uninterrupted
from bayesband.backend.program import Program
from bayesband.feedback import SemiBandit
from bayesband.parts.observations import Observations, Played
from bayesband.policies.adaptive.episode import OpenEpisode, StepByStep
from bayesband.policies.adaptive.gains import Gain, GainFunction, Picks, as_gain
from bayesband.policies.inputs import as_told, outcome_in_order
from bayesband.policies.learner import NO_REQUEST, Learner
from bayesband.posteriors.base import Posterior
from bayesband.validation.alignment import by_last, is_labelled, shared_axis
from bayesband.validation.arrays import BINARY, ArrayLike, Range, as_indices, as_mask, as_numbers

# Scores of 0 or less become this, so that among them the gain still decides.
_POSITIVE = Range(1e-100)


class AdaptiveSubmodular(Learner):
    """Adaptive submodular maximization, as in OASM (Gabillon et al. 2013).

    It picks up to k items in each episode, and sees each one's 0/1 state before the next pick. A
    pick is the unused item with the greatest score x gain.

    Args:
        posterior: Over each of L items' probability of the state 1. It learns when an episode ends.
        acquisition: Scores those probabilities, once for each episode.
        gain: A `CoverageGain`, or a function `gain(items, states)` of the episode so far, as two
            NumPy arrays, that gives what each item would add if its state were 1, [L].
        k: The picks in an episode.
        seed: Starts its random stream.

    Examples:
        >>> gain = bb.CoverageGain([[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]])
        >>> learner = bb.AdaptiveSubmodular(bb.BetaBernoulli(3), bb.Greedy(), gain, k=2)
        >>> int(learner.ask())
        0
        >>> learner.tell(0, 1)  # item 1 now adds nothing
        >>> int(learner.ask())
        2
    """

    _rule: Acquisition
    _per_run = ("_items", "_states", "_scores")

    def __init__(
        self,
        posterior: Posterior,
        acquisition: Acquisition | Callable[..., Any],
        gain: Gain | GainFunction,
        k: int,
        *,
        seed: int | None = None,
    ) -> None:
        rule = as_acquisition(acquisition, posterior)
        if rule.only_ranks or rule.chooses_action:
            raise ValueError(f"{rule!r} only ranks the items; its scores cannot weigh a gain")
        accepted = posterior.outcome_range.meet(Range.between(rule.outcome_range, "outcome_range"))
        if not accepted.covers(BINARY):
            raise ValueError(f"states are 0 or 1, but outcomes must be {accepted}")
        oracle = StepByStep(k)
        oracle.check_num_arms(posterior.num_arms)
        super().__init__(posterior, oracle, SemiBandit(), BINARY, seed, rule)
        own = as_gain(gain, posterior.num_arms, posterior._arm_names)
        names = shared_axis(posterior._arm_names, own._arm_names)
        self._gain = own.arranged(names)
        self.acquisition, self.gain = acquisition, self._gain if own is gain else gain
        self.k = oracle.k
        if names is not None:
            posterior.arrange(names, posterior.order_for(names), adopts_names=True)
        posterior._serves_a_learner = True
        # The open episode stays on the CPU, where its answers arrive. Scores are 0 until drawn.
        self._items = allocate((1, self.k), CPU, torch.int64, fill=-1)
        self._states = allocate((1, self.k), CPU)
        self._scores = allocate((1, self.num_arms), CPU)

    @property
    def posterior(self) -> Posterior:
        """The posterior itself, as it has learned so far."""
        return cast(Posterior, self._state)

    @property
    def picks(self) -> list[tuple[int, int]]:
        """(item, state) for each pick told in the open episode."""
        with self._state.plans.lock:
            pairs = zip(self._items.tolist()[0], self._states.tolist()[0], strict=True)
        return [(item, int(state)) for item, state in pairs if item >= 0]

    def ask(self, available: ArrayLike | None = None) -> Tensor:
        """The next item, of those not yet told in this episode. It stays so until one is told.

        Args:
            available: A mask [L] of the items that may be picked.
        """
        if is_labelled(available):
            available = by_last(available, self._arm_axis(available), "available")
        mask = True if available is None else as_mask(available, "available", (self.num_arms,))
        with self._state.plans.lock:
            episode = self._episode()
            if episode.scores[0] == 0.0:
                try:
                    self._ask(
                        lambda program, _: self.plan_scores(program),
                        NO_REQUEST,
                        lambda scores: np.copyto(episode.scores, scores.on_host()),
                    )
                except BaseException:  # the stream is back where it was, so these go too
                    episode.scores[:] = 0.0
                    raise
            item = episode.pick(mask)
            return item if self.device is CPU else item.to(self.device)

    def tell(self, action: ArrayLike, outcome: ArrayLike) -> None:
        """Report the 0/1 state of an item, or of several. The k-th one ends the episode.

        If this raises, nothing has changed.

        Args:
            action: An item or a list, which need not come from `ask`. A table [N, K], with -1 as
                padding, is N whole episodes, and leaves the open one as it is.
            outcome: Their states, in the same shape.
        """
        if is_labelled(outcome):
            outcome = outcome_in_order(self, outcome, action, action)
        items, states = as_indices(action, "item"), as_numbers(outcome, "state")
        if items.shape != states.shape or items.ndim > 2:
            raise ValueError(
                f"item has shape {items.shape} and state has shape {states.shape}; give one of "
                "each, lists of both, or [N, K] of both for N whole episodes"
            )
        with self._state.plans.lock:
            episode = self._episode()
            if items.ndim == 2:
                self._tell_episodes(items, states)
                return
            told, answers = episode.followed_by(items.ravel().tolist(), states.ravel().tolist())
            if len(told) == self.k:
                self._finish(episode, np.array(told), np.array(answers))
            else:
                # The states come first, since a state counts only once its item is there.
                episode.states[: len(told)] = answers
                episode.items[: len(told)] = told

    def end_episode(self) -> None:
        """End the open episode early, and learn from its picks. Without any, it is not counted."""
        with self._state.plans.lock:
            episode = self._episode()
            self._finish(episode, episode.items, episode.states)

    def replicate(self, runs: int, device: torch.device, seed: int) -> Self:
        # The copy starts a new episode, without the open one's picks.
        twin = super().replicate(runs, device, seed)
        twin._items = owned(self._items, CPU).fill_(-1)
        twin._states, twin._scores = (owned(x, CPU).zero_() for x in (self._states, self._scores))
        return twin

    def plan_scores(self, program: Program) -> Tensor:
        """Positive scores [runs, L] for one episode, with their ties broken at random."""
        return self._rule.plan_scores(
            program, self.posterior, Round(self._t, True, self._stream), _POSITIVE
        )

    def plan_gains(self, program: Program, picks: Picks) -> Tensor:
        """What each item would add after these `picks`, [runs, L]."""
        return self._gain.plan(program, picks)

    def plan_ask(self, program: Program, available: Tensor) -> Tensor:
        raise ValueError(
            "AdaptiveSubmodular sees each pick's state before the next pick; "
            "simulate it on problems.Adaptive or problems.AdaptiveCoverage"
        )

    def _plan_learning(self, program: Program, played: Played, outcome: Tensor) -> None:
        posterior: Any = self._state
        posterior.plan_update(program, seen := Observations.of(program, played, outcome))
        if self._correlation is not None:
            posterior.plan_note_correlation(program, seen, outcome.shape[1])

    def _episode(self) -> OpenEpisode:
        return self._state.plans.get((self, "episode"), self._build_episode)

    def _build_episode(self) -> OpenEpisode:
        if self._state.batch_shape:
            raise ValueError(
                "episodes are played live one at a time; a posterior with the batch shape "
                f"{self._state.batch_shape} can only be simulated"
            )
        return OpenEpisode(Picks(self._items, self._states), self._scores, self._gain)

    def _tell_episodes(self, items: np.ndarray, states: np.ndarray) -> None:
        ordered = np.sort(items)
        repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        if repeats.any():
            row, slot = np.argwhere(repeats)[0]
            raise ValueError(f"episode {row} has the item {ordered[row, slot]} twice")
        has_picks = (items != -1).any(1)
        self._tell(*as_told(self, items[has_picks], states[has_picks]))

    def _finish(self, episode: OpenEpisode, items: np.ndarray, states: np.ndarray) -> None:
        with Uninterrupted():
            if items[0] >= 0:
                self._tell(items[None, None], states[None, None])
            episode.clear()

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if not self._state.batch_shape:  # routines trust the picks, so they are checked again
            episode = self._episode()
            told = episode.items != -1
            items, states = episode.items[told], episode.states[told]
            episode.items[:] = -1
            self.tell(items, states)

    def _reseed(self, seed: int) -> None:
        super()._reseed(seed)
        self._scores.zero_()

    def __repr__(self) -> str:
        parts = ", ".join(map(repr, (self.posterior, self.acquisition, self._gain)))
        return f"AdaptiveSubmodular({parts}, k={self.k}, t={self.t}, picks={self.picks})"
