"""Feedback: which arms an action's outcome tells about, and what it tells."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.digest import is_ours
from bayesband.backend.generators import plan_generators
from bayesband.backend.program import Port, Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations, Played
from bayesband.parts.on_host import as_outcomes, plan_rounds_on_host, with_padding
from bayesband.saving.savable import Savable
from bayesband.validation.arrays import BINARY, NON_NEGATIVE, REAL, ArrayLike, Range
from bayesband.validation.positions import as_examination


@routine
def _examined(run: int, step: int, arms: Array, clicks: Array, to_last: int, seen: Array) -> None:
    width = arms.shape[2]
    end = width
    for slot in range(width):
        if (
            arms[run, step, slot] >= 0
            and clicks[run, step, slot] != 0.0
            and (to_last or end == width)
        ):
            end = slot
    for slot in range(width):
        seen[run, step, slot] = arms[run, step, slot] if slot <= end else -1


@routine
def _add_up(run: int, lane: int, seen: tuple[Array, ...], outcomes: Array, out: Array) -> None:
    (arms, amounts, _, _, _, _), total = seen, 0.0
    for slot in range(arms.shape[2]):
        if arms[run, 0, slot] >= 0:
            total += amounts[run, 0, slot] * outcomes[run, slot]
    out[run, lane] = total


class Feedback(Savable):
    """Says what the outcome of an action tells about the arms.

    In plain Python, a subclass defines one or both of these. They get one round of one run, as
    NumPy arrays with no padding, and each run of a simulation has its own copy of the object.

    - `observe(action, outcome)` gives a value for each arm of the action, with NaN for one that
      was not seen. If `requires` has "weights", it gives a pair: those, and what each counts for.
    - `outcome(action, values, rng)` makes a simulated round's outcome from the values that the
      problem drew for those arms. Without it, they are the outcome.

    Attributes:
        requires: What it needs of a posterior, in the words of `Posterior.supports`.
        outcome_size: The numbers in one outcome; by default, one for each of those values.
        reveals_all: Whether the values are those of all L arms, and not only the action's.
        by_position: Whether an action is a list that is read from the top.
        takes_counts: Whether an outcome may be the mean of several, for `tell(counts=)`. By
            default it may, unless it is read `by_position`. `observe` then gets the mean.
    """

    requires: Collection[str] = frozenset()
    outcome_range: Range = REAL
    outcome_size: int | None = None
    reveals_all = False
    by_position = False
    _has_plain_route = True

    @property
    def takes_counts(self) -> bool:
        """Whether the mean of several outcomes tells what they would."""
        return not self.by_position

    @property
    def is_total(self) -> bool:
        """Whether an outcome is the sum over the action."""
        return "sums" in self.requires

    def outcome_width(self, num_arms: int) -> int | None:
        """The numbers in one outcome, or `None` for one for each arm of the action.

        Args:
            num_arms: L.
        """
        return self.outcome_size or (num_arms if self.reveals_all else None)

    def plan_revealed(self, program: Program, arms: Tensor, num_arms: int) -> Tensor:
        """Those [runs, N, M] of `num_arms` that the actions' `arms` [runs, N, K] may tell about."""
        if not self.reveals_all:
            return arms
        every = program.buffer(arms.shape[1], num_arms, dtype=torch.int64)
        return every.copy_(torch.arange(num_arms, device=program.device))

    def plan_observe(
        self, program: Program, played: Played, outcome: Tensor, num_arms: int, accepted: Range
    ) -> Observations:
        """What `outcome` [runs, N, .] of `played` shows of `num_arms` arms, within `accepted`."""
        revealed = self.plan_revealed(program, played.arms, num_arms)
        if not hasattr(self, "observe"):
            return Observations.of(program, Played(revealed, None, played.features), outcome)
        shown, who = Port(revealed.flatten(0, 1)), f"{self!r}.observe"
        shape, is_weighted = revealed.shape[1:], "weights" in self.requires
        arms, values = program.buffer(*shape, dtype=torch.int64), program.buffer(*shape)
        weights = program.buffer(*shape) if is_weighted else None
        ports = [Port(it.flatten(0, 1)) for it in (arms, values, weights) if it is not None]
        copies: list[Any] = [it for it in program.copies(self) for _ in range(outcome.shape[1])]
        rounds = plan_rounds_on_host(played, outcome, self.outcome_width(num_arms))

        def observe() -> None:
            answers = [it.observe(*told) for it, *told in zip(copies, *rounds(), strict=True)]
            are_pairs = type(answers[0]) is tuple and np.ndim(answers[0][0]) > 0
            if is_weighted != are_pairs:
                wanted = '(values, weights) exactly if requires = {"weights"}'
                raise ValueError(f"{who} must give {wanted}")
            columns = zip(*answers, strict=True) if is_weighted else [answers]
            tables = [with_padding(column, shown.on_host(), who) for column in columns]
            is_seen = (shown.on_host() >= 0) & ~np.isnan(tables[0])
            ports[0].write(np.where(is_seen, shown.on_host(), -1))
            for port, table, fits in zip(ports[1:], tables, (accepted, NON_NEGATIVE), strict=False):
                fits.check(table[is_seen], f"what {who} gives")
                port.write(np.where(is_seen, table, 0.0))

        program.host(observe, run_by_run=True)
        return Observations.of(program, Played(arms, None, played.features), values, weights)

    def plan_outcome(
        self, program: Program, played: Played, values: Tensor, keys: Tensor, accepted: Range
    ) -> Tensor:
        """In a simulation: the outcome [runs, .] of `played`, within `accepted`, that the revealed
        arms' `values` [runs, M] and draws from the round's `keys` make."""
        if not hasattr(self, "outcome"):
            return values
        width = self.outcome_width(values.shape[1])
        out, arms = Port(program.buffer(width or values.shape[1])), Port(played.arms[:, 0])
        copies, rngs = program.copies(self), plan_generators(program, keys, use=1)
        rounds = plan_rounds_on_host(played, values[:, None], self.reveals_all and values.shape[1])

        def draw() -> None:
            answers = [
                it.outcome(*given) for it, *given in zip(copies, *rounds(), rngs(), strict=True)
            ]
            out.write(as_outcomes(answers, arms.on_host(), width, accepted, f"{self!r}.outcome"))

        program.host(draw, run_by_run=True)
        return out.tensor

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class SemiBandit(Feedback):
    """Semi-bandit feedback: the outcome is one value for each arm of the action."""


class ClickFeedback(Feedback):
    """The outcome is the raw 0/1 clicks by position. With no click, the whole list was examined.

    Items that were not examined are not counted as skipped.
    """

    outcome_range = BINARY
    by_position = True
    _through_last_click: ClassVar[bool]

    def plan_observe(
        self, program: Program, played: Played, outcome: Tensor, num_arms: int, accepted: Range
    ) -> Observations:
        arms, to_last = played.arms, self._through_last_click
        seen = program.buffer(*arms.shape[1:], dtype=torch.int64)
        program.launch(_examined, arms, outcome, to_last, seen, lanes=arms.shape[1])
        return Observations.of(program, played._replace(arms=seen), outcome)


class Cascade(ClickFeedback):
    """The cascade model: 0/1 clicks by position, from a user who stopped at the first click."""

    _through_last_click = False


class DependentClick(ClickFeedback):
    """The dependent click model: 0/1 clicks by position, examined through the last click."""

    _through_last_click = True


class PositionBased(Feedback):
    """The position-based model: 0/1 clicks by position, each of which needs a look and attraction.

    Position i is examined with the probability `examination[i]`, whatever happens at the others.
    The arms' means are their attractions. A `PositionBasedModel` models the clicks as they are. Any
    other posterior gets a click as a 1, and no click as a 0 weighted by the probability that the
    item was examined. Give `TopK` an `order` if the first positions are not the most examined.

    Args:
        examination: [k]. By default it is learned, and scaled to be 1 at the best position.

    Examples:
        >>> clicks = bb.PositionBased([1.0, 0.1])
        >>> policy = bb.Policy(bb.BetaBernoulli(3), bb.Greedy(), bb.TopK(2), clicks)
        >>> policy.tell([0, 1], [0, 0])  # the second item was hardly seen
        >>> policy.ask().tolist()
        [2, 1]
    """

    outcome_range = BINARY
    by_position = True
    takes_counts = True

    def __init__(self, examination: ArrayLike | None = None) -> None:
        known = as_examination(examination)
        self.examination = None if known is None else tuple(known.tolist())

    def __repr__(self) -> str:
        shown = [f"{it:g}" for it in self.examination or ()]
        listed = f"[{', '.join(shown[:5])}{', ...' * (len(shown) > 5)}]"
        return f"{type(self).__name__}({listed if shown else ''})"


class Total(Feedback):
    """Full-bandit feedback: one number, the sum over the action. It needs a Gaussian posterior."""

    requires = frozenset({"sums"})
    outcome_size = 1

    def plan_observe(
        self, program: Program, played: Played, outcome: Tensor, num_arms: int, accepted: Range
    ) -> Observations:
        return Observations.of(program, played, outcome)

    def plan_outcome(
        self, program: Program, played: Played, values: Tensor, keys: Tensor, accepted: Range
    ) -> Tensor:
        return program.map(_add_up, 1, Observations.of(program, played, program.buffer(1)), values)


class FullInformation(Feedback):
    """The outcome is every arm's value, whether it was chosen or not."""

    reveals_all = True


def as_feedback(feedback: object) -> Feedback:
    """`None` is the default, `SemiBandit()`."""
    if feedback is None:
        return SemiBandit()
    if not isinstance(feedback, Feedback):
        raise ValueError(f"feedback must be an object such as SemiBandit(), not {feedback!r}")
    kind = type(feedback)
    for method in ("observe", "outcome"):
        if hasattr(feedback, method) and getattr(kind, f"plan_{method}") is not getattr(
            Feedback, f"plan_{method}"
        ):
            raise ValueError(
                f"{kind.__name__}.{method} would never be called; subclass Feedback itself"
            )
    if kind.plan_observe is Feedback.plan_observe and not hasattr(feedback, "observe"):
        is_idle = kind.__base__ is Feedback and not (is_ours(kind) or hasattr(feedback, "outcome"))
        if is_idle or feedback.outcome_size:
            raise ValueError(f"{kind.__name__} needs a method observe(action, outcome)")
    return feedback
