"""Independent Normal-Gamma posteriors, for real outcomes whose means and scales are unknown."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from bayesband import scalar
from bayesband.backend.elementwise import plan_elementwise
from bayesband.backend.program import Program
from bayesband.backend.random import Rng
from bayesband.backend.routine import Array, reordering_routine, routine, row_of
from bayesband.posteriors.conjugate.base import Conjugate
from bayesband.posteriors.conjugate.tails import hope_for_tails
from bayesband.posteriors.removed import KeepsRemoved
from bayesband.saving.savable import root_of
from bayesband.validation.arrays import ArrayLike, as_scale

# The Gamma prior's shape: the least whole number at which an unseen arm has a variance.
_PRIOR_SHAPE = 2.0
# Differences below this fraction of the outcomes' size are rounding, not spread.
_RESOLUTION = 1e-14


@reordering_routine
def _fit_prior(
    run: int,
    data: tuple[Array, ...],
    learn_offset: int,
    prior_variance: float,
    noise_variance: float,
    prior: tuple[Array, ...],
) -> None:
    """Pool the arms into the prior's offset and variances. A variance given as 0 is learned."""
    counts, centres, num_values, means, squares = data
    row = row_of(centres, run)
    seen, total, size, degrees, within = 0.0, 0.0, 0.0, 0.0, 0.0
    outcomes, values, between = 0.0, 0.0, 0.0
    # With no branches these loops are vectorised. An unseen arm's statistics are all 0.
    for arm in range(counts.shape[1]):
        is_seen = 1.0 if counts[run, arm] > 0.0 else 0.0
        seen, size = seen + is_seen, size + abs(means[run, arm])
        total += is_seen * (means[run, arm] - centres[row, arm])
        degrees += max(num_values[run, arm] - 1.0, 0.0)
        outcomes, values = outcomes + counts[run, arm], values + num_values[run, arm]
        within += squares[run, arm]
    offset, size = total / max(seen, 1.0) if learn_offset else 0.0, size / max(seen, 1.0)
    for arm in range(counts.shape[1]):
        deviation = means[run, arm] - centres[row, arm] - offset
        between += deviation * deviation if counts[run, arm] > 0.0 else 0.0
    # Values that are means of so many outcomes have that much less of the noise's variance.
    per_value = outcomes / values if values > 0.0 else 1.0
    if noise_variance == 0.0:
        # The spread between arms counts as one observation of the noise, and below the noise
        # counts as one arm, so either stands in while nothing is known of the other.
        pooled = within / per_value + between / max(seen, 1.0)
        if pooled <= (_RESOLUTION * size) ** 2:
            pooled = prior_variance or size * size or 1.0
        noise_variance = per_value * pooled / (degrees + 1.0)
    if prior_variance == 0.0:
        between += noise_variance / per_value
        prior_variance = between / max(seen + 1.0 - learn_offset, 1.0)
    prior[0][run] = offset
    prior[1][run] = noise_variance / prior_variance
    prior[2][run] = (_PRIOR_SHAPE - 1.0) * noise_variance


class StudentT:
    """An arm's mean is centre + sqrt(rate / G) Z, for G ~ Gamma(shape) and Z ~ N(0, 1)."""

    @staticmethod
    @routine
    def parameters(
        count: float,
        sample_mean: float,
        squares: float,
        num_values: float,
        prior_mean: float,
        offset: float,
        strength: float,
        rate: float,
    ) -> tuple[float, float, float]:
        centre, inverse = prior_mean + offset, 1.0 / (strength + count)
        shift = count * inverse * (sample_mean - centre)
        rate += 0.5 * (squares + strength * shift * (sample_mean - centre))
        return centre + shift, _PRIOR_SHAPE + 0.5 * num_values, rate * inverse

    @staticmethod
    @routine
    def mean(centre: float, shape: float, rate: float) -> float:
        return centre

    @staticmethod
    @routine
    def variance(centre: float, shape: float, rate: float) -> float:
        return rate / (shape - 1.0)

    @staticmethod
    @routine
    def quantile(centre: float, shape: float, rate: float, q: float, unseen: float) -> float:
        t = unseen if shape == _PRIOR_SHAPE else scalar.student_quantile(2.0 * shape, q)
        return centre + t * math.sqrt(rate / shape)

    @staticmethod
    @routine
    def sample(centre: float, shape: float, rate: float, rng: Rng) -> float:
        precision = scalar.gamma(rng, shape)
        return centre + scalar.normal(rng) * math.sqrt(rate / precision)


class NormalGamma(KeepsRemoved, Conjugate):
    """Each arm has its own unknown mean and noise, under a Normal-Gamma prior of shape 2.

    What is left `None` is estimated from all the arms together, so little-seen arms borrow their
    scale from the rest and any unit will do.

    Args:
        num_arms: L.
        prior_mean: A number, [L], or [..., L] for a batch.
        prior_std: The spread of the arms' means around it.
        noise_std: The typical noise of one outcome.

    Examples:
        >>> posterior = bb.NormalGamma(2, 0.0, prior_std=1.0, noise_std=1.0)
        >>> posterior.update([1], [3.0])
        >>> posterior.mean.tolist()
        [0.0, 1.5]
    """

    _pooled = "_counts", "_prior_prior_mean", "_num_values", "_means", "_squares"
    _unfading = "_prior_prior_mean", "_means"
    _fitted = ("offset", "strength", "rate")

    def __init__(
        self,
        num_arms: int,
        prior_mean: ArrayLike | None = None,
        *,
        prior_std: float | None = None,
        noise_std: float | None = None,
    ) -> None:
        super().__init__(StudentT, num_arms, prior_mean=0.0 if prior_mean is None else prior_mean)
        self._learn_offset = prior_mean is None
        self._prior_variance = 0.0 if prior_std is None else as_scale(prior_std, "prior_std") ** 2
        self._noise_variance = 0.0 if noise_std is None else as_scale(noise_std, "noise_std") ** 2

    def add_arms(self, count: int, *, prior_mean: ArrayLike | None = None) -> None:  # type: ignore[override]
        """Add arms at the end, with no data.

        Args:
            count: N, how many.
            prior_mean: A number or [..., N]; by default what the others share.
        """
        if prior_mean is not None and self._learn_offset:
            raise ValueError("the prior mean is learned, so new arms take none")
        super().add_arms(count, prior_mean=prior_mean)

    def plan_quantile(self, program: Program, levels: Tensor) -> Tensor:
        # Most edges of a large network are never tried, and they all share one t quantile.
        inputs: Any = {"degrees": 2.0 * _PRIOR_SHAPE, "q": levels}
        unseen = plan_elementwise(program, 1, scalar.student_quantile, inputs)
        return self._plan_query(program, "quantile", extras=(levels, unseen))

    def plan_hope(self, program: Program, sign: float, average: Tensor) -> Tensor:
        """`GuardedThompson`'s allowance [runs, L] towards `sign`, at the `average` count [runs]."""
        moments = self._num_values, self._means, self._squares, self._skews
        program.launch(hope_for_tails, moments, sign, average, out := program.buffer(self.num_arms))
        return out

    def _plan_prior(self, program: Program) -> dict[str, Tensor]:
        prior, fitted = super()._plan_prior(program), tuple(program.buffer() for _ in self._fitted)
        data = self._plan_pooled(program)
        given = self._learn_offset, self._prior_variance, self._noise_variance
        program.launch(_fit_prior, data, *given, fitted)
        return prior | dict(zip(self._fitted, fitted, strict=True))

    def _saved_arguments(self) -> dict[str, Any]:
        return ({"prior_mean": None} if self._learn_offset else super()._saved_arguments()) | {
            "prior_std": root_of(self._prior_variance),
            "noise_std": root_of(self._noise_variance),
        }

    def _saved_state(self) -> dict[str, Any]:
        # Leaving out what loading implies keeps the digests of older studies.
        state = super()._saved_state()
        if self._num_values.equal(self._counts):
            del state["num_values"]
        if not self._skews.any():
            del state["skews"]
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore({"num_values": state["counts"]} | state)
