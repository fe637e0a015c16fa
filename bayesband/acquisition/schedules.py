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
    """GP-UCB's beta for a function drawn from the prior on L arms (Srinivas et al. 2010).

    beta = 2 ln(L t^2 pi^2 / (6 delta)).

    Args:
        delta: The probability with which the regret bound may fail.
        scale: Multiplies beta. The paper's experiments use 0.2.

    Examples:
        >>> bb.UCB(bb.schedules.FinitePool(scale=0.2))
        UCB(...FinitePool(delta=0.1, scale=0.2)...)
    """

    def __call__(self, t: int, posterior: Any) -> float:
        """This round's beta.

        Args:
            t: The round, from 1.
            posterior: Its `num_arms` is L.
        """
        return self.scale * 2 * math.log(posterior.num_arms * (t * math.pi) ** 2 / (6 * self.delta))


class CompactDomain(_Schedule):
    """GP-UCB's beta for a function drawn from the prior on a convex set (Srinivas et al. 2010).

    beta = 2 ln(2 pi^2 t^2 / (3 delta)) + 2 d ln(t^2 d b side sqrt(ln(4 d a / delta))), where the
    last term is at least 0.

    Args:
        dimensions: d, the number of inputs.
        side: The set lies within [0, side]^d.
        a, b: Each partial derivative exceeds z with probability at most a exp(-(z / b)^2).
        delta: The probability with which the regret bound may fail.
        scale: Multiplies beta. The paper's experiments use 0.2.
    """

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
        """This round's beta.

        Args:
            t: The round, from 1.
            posterior: Not used.
        """
        d = self.dimensions
        cells = t * t * d * self.b * self.side * math.sqrt(math.log(4 * d * self.a / self.delta))
        union = math.log(2 * (math.pi * t) ** 2 / (3 * self.delta))
        return self.scale * 2 * (union + d * math.log(max(cells, 1.0)))


class BoundedNorm(_Schedule):
    """GP-UCB's beta for any function of bounded RKHS norm (Srinivas et al. 2010).

    beta = 2 squared_norm + 300 gamma_t ln(t / delta)^3.

    Args:
        squared_norm: A bound on the square of the function's RKHS norm.
        information_gain: A bound on gamma_t: a function of t, or one number for all rounds, such as
            the last of `information_bound`.
        delta: The probability with which the regret bound may fail.
        scale: Multiplies beta. The paper's experiments use 0.2.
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
        """This round's beta.

        Args:
            t: The round, from 1.
            posterior: Not used.
        """
        gain = self.information_gain
        gain = as_scalar(gain(t) if callable(gain) else gain, "information_gain", low=0)
        return self.scale * (2 * self.squared_norm + 300 * gain * math.log(t / self.delta) ** 3)
