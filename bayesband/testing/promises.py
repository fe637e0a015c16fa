"""How a check states what it expects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def expect(holds: Any, promise: str) -> None:
    if not holds:
        raise AssertionError(promise)


def expect_error(call: Callable[[], object], promise: str) -> None:
    try:
        call()
    except (ValueError, IndexError):
        return
    raise AssertionError(promise)


def close(a: Tensor, b: Tensor, tolerance: float = 1e-8) -> bool:
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * float(b.abs().max()))
