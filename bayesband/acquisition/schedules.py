"""GP-UCB's published values of beta (Srinivas et al. 2010), for `UCB(beta)`.

Each holds with probability 1 - delta. `scale` multiplies beta; the paper's experiments use 0.2.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from bayesband.parts.base import Frozen
from bayesband.validation.arrays import as_count, as_scalar, as_scale


class _Schedule(Frozen):
    def __init__(self, delta: float = 0.1, scale: float = 1.0) -> None:
        self.delta, self.scale = as_scalar(delta, "delta", 1e-100, 1), as_scale(scale, "scale")

    def __repr__(self) -> str:
        settings = (f"{k}={getattr(v, '__name__', None) or repr(v)}" for k, v in vars(self).items())
        return f"{type(self).__name__}({', '.join(settings)})"


class FinitePool(_Schedule):
    """For a function drawn from the prior, on the posterior's L arms."""

    def __call__(self, t: int, posterior: Any) -> float:
        return self.scale * 2 * math.log(posterior.num_arms * (t * math.pi) ** 2 / (6 * self.delta))


class CompactDomain(_Schedule):
    """For a function drawn from the prior on a convex part of [0, side]^dimensions, whose partial
    derivatives each exceed z with probability at most a exp(-(z / b)^2)."""

    def __init__(
        self,
        dimensions: int,
        side: float = 1.0,
        a: float = 1.0,
        b: float = 1.0,
        delta: float = 0.1,
        scale: float = 1.0,
    ) -> None:
        super().__init__(delta, scale)
        self.dimensions, self.side = as_count(dimensions, "dimensions"), as_scale(side, "side")
        self.a, self.b = as_scalar(a, "a", low=1), as_scale(b, "b")

    def __call__(self, t: int, posterior: Any) -> float:
        d = self.dimensions
        cells = t * t * d * self.b * self.side * math.sqrt(math.log(4 * d * self.a / self.delta))
        union = math.log(2 * (math.pi * t) ** 2 / (3 * self.delta))
        return self.scale * 2 * (union + d * math.log(max(cells, 1.0)))


class BoundedNorm(_Schedule):
    """For any function whose squared RKHS norm is at most `squared_norm`.

    `information_gain` bounds gamma_t: a function of t, or one number for all rounds, such as the
    last of `information_bound`.
    """

    def __init__(
        self,
        squared_norm: float,
        information_gain: float | Callable[[int], float],
        delta: float = 0.1,
        scale: float = 1.0,
    ) -> None:
        super().__init__(delta, scale)
        self.squared_norm = as_scalar(squared_norm, "squared_norm", low=0)
        self.information_gain = information_gain

    def __call__(self, t: int, posterior: Any) -> float:
        gain = self.information_gain
        gain = as_scalar(gain(t) if callable(gain) else gain, "information_gain", low=0)
        return self.scale * (2 * self.squared_norm + 300 * gain * math.log(t / self.delta) ** 3)
