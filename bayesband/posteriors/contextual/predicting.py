"""Reads any posterior that supports "context" in users' contexts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bayesband.backend.arrays import owned
from bayesband.backend.program import Program
from bayesband.parts.contexts import asked_contexts
from bayesband.posteriors.gp.process import chunks
from bayesband.posteriors.linear.context import Context
from bayesband.validation.arrays import ArrayLike


def predict_in_contexts(
    posterior: Any, context: ArrayLike, numbers_each: int
) -> tuple[Tensor, Tensor]:
    """The arms' means and variances [..., L], in parts of which each user takes `numbers_each`."""
    with posterior.plans.lock:
        table = asked_contexts(posterior, context)
        batch, runs = posterior.batch_shape, posterior.runs
        lead, rows = table.shape[:-1], owned(table, posterior.device).view(-1, table.shape[-1])
        if batch and lead not in ((), batch):
            raise ValueError(f"context has shape {table.shape}, for a batch {batch}")
        rows = rows.expand(runs, -1) if runs > 1 else rows
        out = rows.new_empty(2, len(rows), posterior.num_arms)
        for part in chunks(len(rows), numbers_each, posterior.device, least=runs):
            program = Program(part.stop - part.start, posterior.device)
            view = posterior.plan_at(program, Context(None, program.constant(rows[part])))
            moments = view.plan_mean(program), view.plan_variance(program)
            program.run()
            out[:, part] = torch.stack(moments)
        mean, variance = out.view(2, *(batch or lead), posterior.num_arms)
        return mean, variance
