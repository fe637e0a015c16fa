"""One routine with its arguments, in the form that both targets take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Launch:
    routine: Callable[..., None]
    arguments: tuple[Any, ...]
    """Tensors, ints, floats and tuples of these."""
    lanes: int | None
    coarse: bool = False
    """Whether each lane is long work, so that even two of them are worth two threads."""

    @property
    def width(self) -> int:
        """Work items per run."""
        return 1 if self.lanes is None else self.lanes

    @property
    def numbers(self) -> int:
        """How many numbers its tensors hold."""
        return _count(self.arguments)

    @property
    def layout(self) -> tuple[Any, ...]:
        """What the compiled code depends on: each argument's type and number of axes."""
        return tuple(map(_kind, self.arguments))


class TensorKind(NamedTuple):
    dtype: torch.dtype
    axes: int


def _count(argument: Any) -> int:
    if isinstance(argument, tuple):
        return sum(map(_count, argument))
    return argument.numel() if isinstance(argument, Tensor) else 0


def _kind(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    if isinstance(argument, Tensor):
        return TensorKind(argument.dtype, argument.dim())
    return type(argument)
