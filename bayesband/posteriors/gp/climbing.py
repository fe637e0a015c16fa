"""Finds the maximum of each of many functions in a box, all at once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

# How many steps are taken, and how many of each function's climbers then go on.
_STAGES = (12, 3), (20, 1), (100, 1)
_FIRST_MOVE, _LEAST_MOVE = 0.02, 1e-7


def climb(evaluate: Callable[[Tensor], Tensor], starts: Tensor) -> Tensor:
    """The best point [n, d] of the unit cube that each function's `starts` [n, k, d] lead to.

    `evaluate` gives function i's values [n, k] at its own points. This is projected gradient ascent
    with Barzilai-Borwein steps, in which every climber has a step size of its own.
    """

    def with_grads(points: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            values = evaluate(points := points.detach().requires_grad_())
            return values.detach()[..., None], torch.autograd.grad(values.sum(), points)[0]

    points = best = starts
    best_values, grads = with_grads(points)
    baseline, step_sizes = (
        best_values,
        _FIRST_MOVE / grads.norm(dim=2, keepdim=True).clamp(min=1e-300),
    )
    for steps, survivors in _STAGES:
        for _ in range(steps):
            moves = (points + step_sizes * grads).clamp(0.0, 1.0) - points
            if float(moves.abs().max()) < _LEAST_MOVE:
                break
            values, new_grads = with_grads(points + moves)
            best, best_values = (
                best.where(values <= best_values, points + moves),
                values.maximum(best_values),
            )
            # These steps are quick because they need not be monotone: only a long fall is undone.
            is_taken = values >= baseline
            baseline = torch.where(is_taken, torch.lerp(baseline, values, 0.3), baseline)
            curvature = (moves * (grads - new_grads)).sum(2, keepdim=True)
            proposed = torch.where(
                curvature > 0, moves.square().sum(2, keepdim=True) / curvature, torch.inf
            )
            step_sizes = proposed.minimum(
                torch.where(is_taken, 8 * step_sizes, step_sizes / 2)
            ).clamp(max=1e300)
            points, grads = (
                points.where(~is_taken, points + moves),
                new_grads.where(is_taken, grads),
            )
        kept = best_values.topk(min(survivors, best_values.shape[1]), dim=1).indices
        points, grads, best, best_values, baseline, step_sizes = (
            it.take_along_dim(kept, 1)
            for it in (points, grads, best, best_values, baseline, step_sizes)
        )
    return best[:, 0].clamp(0.0, 1.0)
