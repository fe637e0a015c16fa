"""Which runs of which problem some results hold, so that those of separate jobs can be joined."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from bayesband.experiments.results import Results

Span = tuple[int, int, int]
"""A seed, a first run and a number of runs."""

_UNKNOWN_SEED = -1


def joined(parts: Sequence[Results], strict: bool) -> dict[str, Any]:
    """The fields of the whole."""
    first = parts[0]
    pieces: dict[Any, list[tuple[Span, Tensor]]] = {}
    seconds: dict[Any, float] = {}
    policies: dict[Any, str] = {}
    for part in parts:
        _check_alike(first, part, strict)
        for name, regret in part.regret.items():
            spans = part.spans or ((_UNKNOWN_SEED, 0, len(regret)),)
            rows = regret.split([count for *_, count in spans])
            pieces.setdefault(name, []).extend(zip(spans, rows, strict=True))
            seconds[name] = seconds.get(name, 0.0) + part.seconds.get(name, 0.0)
            digest = part.policy_digests.get(name, "")
            if policies.setdefault(name, digest) != digest and strict:
                raise ValueError(f"{name!r} names different policies; strict=False allows that")
    for own in pieces.values():
        own.sort(key=lambda piece: piece[0])
    covered = {name: _merged(name, [span for span, _ in own]) for name, own in pieces.items()}
    for (one, its), (other, others) in pairwise(covered.items()):
        if its != others:
            raise ValueError(f"{one!r} and {other!r} were not played on the same runs and seeds")
    return {
        "regret": {name: torch.cat([rows for _, rows in own]) for name, own in pieces.items()},
        "seconds": seconds,
        "spans": next(iter(covered.values())),
        "policy_digests": policies,
    }


def _check_alike(first: Results, other: Results, strict: bool) -> None:
    if not torch.equal(first.rounds, other.rounds):
        raise ValueError(
            "the results record different rounds; give all the same rounds and records"
        )
    if (first.comparator, first.cumulative) != (other.comparator, other.cumulative):
        raise ValueError(f"regret against {first.comparator} and {other.comparator} do not mix")
    if strict and first.problem_digest != other.problem_digest:
        raise ValueError("the results are of different problems; strict=False allows that")


def _merged(name: object, spans: list[Span]) -> tuple[Span, ...]:
    merged = spans[:1]
    for seed, first, count in spans[1:]:
        last_seed, last_first, last_count = merged[-1]
        if seed == last_seed and first < last_first + last_count:
            raise ValueError(
                f"run {first} of {name!r} is there twice; give each job its own first_run or seed"
            )
        if seed == last_seed and first == last_first + last_count:
            merged[-1] = seed, last_first, last_count + count
        else:
            merged.append((seed, first, count))
    return tuple(merged)
