"""The base of posteriors in which each arm's mean is a regression on the user's context."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from bayesband.backend.copying import shallow_copy
from bayesband.backend.program import Program
from bayesband.backend.random import Stream, plan_normals
from bayesband.backend.routine import Array, routine, row_of
from bayesband.parts.contexts import missing_context
from bayesband.parts.observations import FORGOTTEN, Observations
from bayesband.posteriors.contextual import filtering
from bayesband.posteriors.contextual.changes import ChangingState
from bayesband.posteriors.contextual.columns import clip_context
from bayesband.posteriors.contextual.predicting import predict_in_contexts
from bayesband.posteriors.counts import count_arms, plan_discount
from bayesband.posteriors.gaussian import plan_normal_quantile
from bayesband.posteriors.linear.context import Context, product
from bayesband.posteriors.schedule import Schedule, plan_on_marked
from bayesband.validation.arrays import ArrayLike

# An arm that has not paid is tried until about count^2 = this * guard * the average count.
_PATIENCE = 8.0
# Below this average count, that holds only as far as arms have been seen to differ by context.
_LONG_RUN = 500.0


@routine
def _copy_row(run: int, lane: int, table: Array, out: Array) -> None:
    out[run, lane] = table[row_of(table, run), lane]


@routine
def _hope(
    run: int, arm: int, gram: Array, levels: Array, sign: float, average: Array, out: Array
) -> None:
    """For an arm whose outcomes were all the same, a multiple of their gap to the mean."""
    row = row_of(gram, run)
    own, by_context = gram[row, arm], levels[row, 0, 2]
    squares, total, weight = own[0, 0], own[0, 1], own[1, 1]
    is_constant = weight > 1.5 and total * total >= (1.0 - 1e-9) * squares * weight
    gap = max(-sign * total, 0.0) / weight if is_constant else 0.0
    out[run, arm] = _PATIENCE * average[run] * gap * min(by_context + average[run] / _LONG_RUN, 1.0)


@routine
def _either(run: int, others: Array, marks: Array) -> None:
    marks[run] |= others[run]


class ContextualPosterior(ChangingState):
    """Plans the reads and the updates of the model in `filtering.py`."""

    _context: Context | None = None

    def predict(self, context: ArrayLike) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each arm's mean in a context, without outcome noise.

        Args:
            context: [c], or [N, c] for N users, which gives two tensors [N, L]. For a batch of
                posteriors it is [c] or [..., c].
        """
        return predict_in_contexts(self, context, self.num_arms * self._shared_mean.shape[1])

    def plan_at(self, program: Program, context: Context) -> Self:
        """A read-only view of it in a `context`. One run may serve all the program's."""
        view = shallow_copy(self)
        view._context = context
        if program.runs != self.runs:
            vars(view)["batch_shape"] = (program.runs,)
        return view

    def plan_counts(self, program: Program) -> Tensor:
        return self._for_each_run(program, self._counts)

    def plan_seen(self, program: Program) -> Tensor:
        return self.plan_counts(program)

    def plan_mean(self, program: Program) -> Tensor:
        return self._for_each_run(program, self._plan_look(program)[0])

    def plan_variance(self, program: Program) -> Tensor:
        _, variances, loadings = self._plan_look(program)
        terms = self._looker(program).buffer(*loadings.shape[1:])
        program.dense(product(loadings, self._shared_factor, terms))
        return program.map(filtering.add_squares, self.num_arms, variances, terms)

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        moments = self.plan_mean(program), self.plan_variance(program)
        return plan_normal_quantile(program, *moments, levels)

    def plan_draws(self, program: Program, stream: Stream, n: int) -> Tensor:
        looked, size = self._plan_look(program), self._shared_mean.shape[1]
        normals = plan_normals(program, stream.plan_keys(program), n * size).view(-1, n, size)
        shifts = program.buffer(n, size)
        program.dense(product(normals, self._shared_factor.mT, shifts))
        keys = stream.plan_keys(program)
        draws = program.map(filtering.draw, n * self.num_arms, looked, shifts, keys)
        return draws.view(-1, n, self.num_arms)

    def plan_hope(self, program: Program, sign: float, average: Tensor) -> Tensor | float:
        """`GuardedThompson`'s allowance [runs, L] towards `sign`, at the `average` count [runs]."""
        if not self._learns_prior:
            return 0.0
        return program.map(_hope, self.num_arms, self._gram, self._levels, sign, average)

    def plan_update(self, program: Program, seen: Observations) -> None:
        self._plan_learning(program, seen, None)

    def plan_forget(self, program: Program, keep: float) -> None:
        plan_on_marked(program, self._plan_discounting(program, keep, 1.0), self._refit)

    def plan_rounds(self, program: Program, seen: Observations, rounds: int, keep: float) -> None:
        # A discount costs as much as a refit. So new data are weighted up instead, which lets the
        # prior be discounted with the old data until a refit restores it.
        least = 1.0 / self._growth if self.learns_scales else 1.0
        overdue = self._plan_discounting(program, keep**rounds, least)
        self._plan_learning(program, seen.discounted(program, rounds, keep), overdue)

    def _plan_discounting(self, program: Program, keep: float, least: float) -> Tensor:
        marks = program.buffer(dtype=torch.bool)
        program.launch(filtering.discount_data, max(keep, FORGOTTEN), least, self._fade, marks)
        plan_discount(program, keep, self._counts)
        return marks

    def _plan_learning(self, program: Program, seen: Observations, overdue: Tensor | None) -> None:
        schedule, contexts = Schedule(self._told, self._refit_due), seen.features
        marks = schedule.plan_due(program, seen)
        if overdue is not None:
            program.launch(_either, overdue, marks)
        if self._learns_prior:
            contexts = program.buffer(*contexts.shape[1:])
            columns = self._extremes, self._centre, self._gain
            program.launch(filtering.note_contexts, seen, columns, self._told, marks, contexts)
        if self.learns_scales:
            outcomes = self._told, self._origin, self._squares
            program.launch(filtering.note_outcomes, seen, self._learns_prior, *outcomes, marks)
        program.launch(
            filtering.observe,
            seen,
            contexts,
            self._basis,
            (self._own_mean, self._own_factor, self._own_precision),
            (self._shared_mean, self._shared_factor),
            self._items,
            (self._origin, self._noise_variance, self._fade),
            (self._gram, self._degrees),
            marks,
            (program.buffer(2, self._size + 1), program.buffer(3, self._shared_mean.shape[1])),
        )
        self._plan_keeping(program, seen, contexts)
        program.launch(count_arms, seen, self._counts)
        schedule.plan_count(program, seen)
        if self.learns_scales or overdue is not None:
            plan_on_marked(program, marks, self._refit)

    def _plan_keeping(self, program: Program, seen: Observations, contexts: Tensor) -> None:
        """Keep what a refit needs besides the Gram matrices."""

    @property
    def _basis(self) -> tuple[Tensor, ...]:
        return self._centre, self._gain, self._metric, self._landmarks, self._whitening

    def _looker(self, program: Program) -> Program:
        """Where all the runs have one posterior and one context, a program that looks once."""
        if program.runs == 1 or not (self._context and self._context.is_alike):
            return program
        return program.once((id(self), "looker"), lambda: Program(1, program.device))

    def _plan_look(self, program: Program) -> tuple[Tensor, ...]:
        """What `filtering.look` gives, with a row for each run or one for all."""
        if self._context is None:
            raise ValueError(f"{missing_context(self)}, or call predict(context)")
        return program.once((id(self), "look"), partial(self._build_look, program, self._context))

    def _build_look(self, outer: Program, context: Context) -> tuple[Tensor, ...]:
        program, size = self._looker(outer), self.num_arms
        ranges = self._extremes, self._told
        contexts = program.map(clip_context, self.context_size, context.scales, *ranges)
        x, scratch = program.buffer(self._size), program.buffer(size, self._size)
        program.launch(filtering.expand_context, contexts, self._basis, x)
        loadings = program.buffer(size, self._shared_mean.shape[1])
        out = program.buffer(size), program.buffer(size), loadings
        own = self._own_mean, self._own_factor, self._own_precision
        state: Any = own, self._shared_mean, self._items, self._origin
        work = self._size**2 // 32
        program.launch(filtering.look, x, *state, scratch, out, lanes=size, items_per_lane=work)
        if program is not outer:
            outer.dense(program.run)
        return out

    @staticmethod
    def _for_each_run(program: Program, table: Tensor) -> Tensor:
        return (
            table if len(table) == program.runs else program.map(_copy_row, table.shape[1], table)
        )
