"""The posterior of how often items satisfy, where each has its own stopping probability."""

from __future__ import annotations

import torch
from torch import Tensor

from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.observations import Observations, weight_of
from bayesband.posteriors.conjugate.base import Conjugate
from bayesband.posteriors.conjugate.beta_bernoulli import Beta
from bayesband.posteriors.conjugate.examination import efficiency_of, rough_rate
from bayesband.posteriors.lists import ListPosterior
from bayesband.validation.arrays import BINARY, as_count


@routine
def _read_lists(run: int, seen: tuple[Array, ...], width: int, tables: tuple[Array, ...]) -> None:
    """Online EM. That a user read on after a click shows only if they clicked again."""
    (arms, _, clicks, weights, _, _), (counts, sums, chances, returns) = seen, tables
    for first in range(0, arms.shape[1], width):
        last, unclicked, reading = -1, 1.0, 1.0
        # From the bottom up, `unclicked` is the probability that nothing further down attracts.
        for slot in range(first + width - 1, first - 1, -1):
            arm, weight = arms[run, slot, 0], weight_of(weights, run, slot)
            if arm >= 0 and clicks[run, slot] != 0.0:
                going_on = rough_rate(returns[run, arm], chances[run, arm])
                weight *= efficiency_of(1.0 - unclicked, going_on)
                chances[run, arm] += weight * (1.0 - unclicked)
                if last >= 0:
                    returns[run, arm] += weight
                else:
                    last = slot
                    reading = going_on * unclicked / (1.0 - going_on + going_on * unclicked)
            if arm >= 0:
                unclicked *= 1.0 - rough_rate(sums[run, arm], counts[run, arm])
        for slot in range(first, first + width):
            arm, weight = arms[run, slot, 0], weight_of(weights, run, slot)
            if arm >= 0:
                counts[run, arm] += weight * (reading if slot > last else 1.0)
                sums[run, arm] += weight * clicks[run, slot]


class _Product(Beta):
    """The Beta with the mean and the variance of attraction times stopping probability."""

    outcome_range = BINARY

    @staticmethod
    @routine
    def parameters(
        count: float, total: float, chances: float, returns: float
    ) -> tuple[float, float]:
        clicks, views = 1.0 + total, 2.0 + count
        stops, tries = 1.0 + max(chances - returns, 0.0), 2.0 + max(chances, returns)
        mean = clicks / views * stops / tries
        # The second moment over the first.
        ratio = (clicks + 1.0) / (views + 1.0) * (stops + 1.0) / (tries + 1.0)
        strength = (1.0 - ratio) / max(ratio - mean, 1e-12 * mean)
        return strength * mean, strength * (1.0 - mean)


class DependentClickModel(ListPosterior, Conjugate):
    """Each item's probability of being clicked and then satisfying, under `DependentClick()`.

    That is its attraction times its own stopping probability, and both are learned. It is the
    dynamic Bayesian network model of a user who never gives up. Whether a user stopped is not seen,
    so this is learned from how often a click on the item is followed by another.

    `update` takes lists [..., k] and their 0/1 clicks.

    Args:
        num_arms: L.
        k: The length of a list.

    Examples:
        >>> posterior = bb.DependentClickModel(3, 2)
        >>> posterior.update([[0, 2], [1, 2]] * 20, [[1, 1], [1, 0]] * 20)
        >>> bool(posterior.mean[1] > 5 * posterior.mean[0])  # nobody stops at item 0
        True
    """

    supports = Conjugate.supports - {"sample_means"}
    feedbacks = ("DependentClick",)
    _fitted = "chances", "returns"

    def __init__(self, num_arms: int, k: int) -> None:
        super().__init__(_Product, num_arms)
        self.k = as_count(k, "k")
        self._chances, self._returns = (torch.zeros_like(self._counts) for _ in range(2))
        self._statistics += "_chances", "_returns"
        self._per_run += "_chances", "_returns"

    def plan_rounds(self, program: Program, seen: Observations, rounds: int, keep: float) -> None:
        if seen.counts.numel():
            raise ValueError(
                "counts= does not work with DependentClickModel; tell lists one by one"
            )
        if keep < 1.0:
            self.plan_forget(program, keep**rounds)
        tables = self._counts, self._sums, self._chances, self._returns
        width = seen.values.shape[1] // rounds
        program.launch(_read_lists, seen.discounted(program, rounds, keep), width, tables)

    def _plan_prior(self, program: Program) -> dict[str, Tensor]:
        return {"chances": self._chances, "returns": self._returns}
