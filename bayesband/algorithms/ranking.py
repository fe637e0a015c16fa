"""Algorithms that learn to rank from clicks."""

from __future__ import annotations

from collections.abc import Sequence

from bayesband.acquisition.base import Acquisition
from bayesband.acquisition.bayesian import Thompson
from bayesband.acquisition.clicks import PBMUCB
from bayesband.acquisition.confidence import KLUCB, UCB1, UCBV, CascadeThompson
from bayesband.feedback import Cascade, DependentClick, PositionBased
from bayesband.oracles.top_k import TopK
from bayesband.policies.policy import Policy
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.position_based import PositionBasedModel
from bayesband.posteriors.pairwise import ClickOrder
from bayesband.validation.arrays import ArrayLike, as_count
from bayesband.validation.positions import best_positions


def cascade_ucb1(
    num_items: int, k: int, *, order: str = "best_first", seed: int | None = None
) -> Policy:
    """CascadeUCB1 for cascading bandits (Kveton, Szepesvari, Wen and Ashkan 2015).

    It lists the k items with the greatest w + sqrt(1.5 ln(t - 1) / N), and observes them through
    the first click. w is an item's sample mean, N its number of observations and t the round.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        order: "best_first", "worst_first", or a permutation of range(k) that puts the i-th best
            item at position `order[i]`.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_items), UCB1(), TopK(k, order=order), Cascade(), seed=seed)


def cascade_kl_ucb(
    num_items: int, k: int, *, order: str = "best_first", seed: int | None = None
) -> Policy:
    """CascadeKL-UCB for cascading bandits (Kveton, Szepesvari, Wen and Ashkan 2015).

    An item's score is the largest q with N kl(w, q) <= ln t + 3 ln ln t, where w is an item's
    sample mean, N its number of observations and t the round. The k best are listed, and observed
    through the first click.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        order: "best_first", "worst_first", or a permutation of range(k) that puts the i-th best
            item at position `order[i]`.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> policy = bb.algorithms.cascade_kl_ucb(num_items=16, k=4, seed=0)
        >>> shown = policy.ask()
        >>> policy.tell(shown, [0, 1, 0, 0])  # a click on the second item
        >>> shown.shape
        torch.Size([4])
    """
    return Policy(BetaBernoulli(num_items), KLUCB(), TopK(k, order=order), Cascade(), seed=seed)


def cascade_ucb_v(num_items: int, k: int, *, seed: int | None = None) -> Policy:
    """CascadeUCB-V, a variance-aware UCB for cascading bandits (Vial et al. 2022).

    An item's score is w + sqrt(4 w (1 - w) u) + 6 u, with u = ln t / N. w is an item's sample mean,
    N its number of observations and t the round.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_items), UCBV(), TopK(k), Cascade(), seed=seed)


def ts_cascade(num_items: int, k: int, *, seed: int | None = None) -> Policy:
    """TS-Cascade, Thompson sampling for cascading bandits (Cheung, Tan and Zhong 2019).

    An item's score is w + Z max(sqrt(w (1 - w) u), u), with u = ln(t + 1) / (N + 1) and one
    standard normal Z a round for all items. w is an item's sample mean, N its number of
    observations and t the round.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return Policy(BetaBernoulli(num_items), CascadeThompson(), TopK(k), Cascade(), seed=seed)


def dcm_kl_ucb(
    num_items: int, k: int, *, order: str | Sequence[int] = "best_first", seed: int | None = None
) -> Policy:
    """dcmKL-UCB for the dependent click model (Katariya et al. 2016).

    It scores items as `cascade_kl_ucb` does, and observes them through the last of any number of
    clicks.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        order: The positions, from that where a click is most likely to satisfy the user to the
            least; or "best_first" or "worst_first".
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    oracle = TopK(k, order=order)
    return Policy(BetaBernoulli(num_items), KLUCB(), oracle, DependentClick(), seed=seed)


def pbm_ucb(
    num_items: int,
    k: int,
    examination: ArrayLike | None = None,
    *,
    epsilon: float = 0.01,
    seed: int | None = None,
) -> Policy:
    """PBM-UCB for position-based clicks (Lagrée, Vernade and Cappé 2016).

    An item's score is clicks / M + sqrt(N / M) sqrt((1 + epsilon) ln t / (2 M)), where N counts its
    views, M adds up their examination and t is the round. The best go to the most examined places.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        examination: Each position's probability of being examined, [k], which the paper takes as
            known. By default it is learned, and the first positions are taken to be the best.
        epsilon: Widens the bound.
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    return _position_based(num_items, k, examination, PBMUCB(epsilon), seed)


def pbm_ts(
    num_items: int, k: int, examination: ArrayLike | None = None, *, seed: int | None = None
) -> Policy:
    """PBM-TS, Thompson sampling for position-based clicks (Lagrée, Vernade and Cappé 2016).

    An item's score is an exact draw from the density in proportion to the product over positions
    of theta^clicks (1 - examination theta)^misses. The best go to the most examined places.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        examination: Each position's probability of being examined, [k], which the paper takes as
            known. By default it is drawn too, and the first positions are taken to be the best.
        seed: Seed of the policy's random stream; by default a fresh one.

    Examples:
        >>> policy = bb.algorithms.pbm_ts(10, 3, examination=[1.0, 0.6, 0.3], seed=0)
        >>> policy.tell(policy.ask(), [1, 0, 1])
        >>> policy.ask().shape
        torch.Size([3])
    """
    return _position_based(num_items, k, examination, Thompson(), seed)


def top_rank(
    num_items: int,
    k: int,
    *,
    horizon: int | None = None,
    delta: float | None = None,
    order: str | Sequence[int] = "best_first",
    seed: int | None = None,
) -> Policy:
    """TopRank, for cascade and position-based clicks alike (Lattimore et al. 2018).

    It keeps the items in ordered blocks, shuffles each block and lists the first k. An item moves
    below another of its block once it is sqrt(2 N ln(3.43 sqrt(N) / delta)) clicks behind, in the N
    rounds in which just one of the two was clicked.

    Args:
        num_items: The number of items, L.
        k: The length of a list.
        horizon: The number of rounds, which gives delta = 1 / horizon.
        delta: Instead of that: the probability of a wrong decision for one pair.
        order: The positions, from the most examined to the least; or "best_first".
        seed: Seed of the policy's random stream; by default a fresh one.
    """
    if (horizon is None) == (delta is None):
        raise ValueError("give either horizon= or delta=")
    blocks = ClickOrder(num_items, k, 1 / as_count(horizon, "horizon") if delta is None else delta)
    return Policy(blocks, Thompson(), TopK(k, order=order), PositionBased(), seed=seed)


def _position_based(
    num_items: int, k: int, examination: ArrayLike | None, rule: Acquisition, seed: int | None
) -> Policy:
    posterior = PositionBasedModel(num_items, k, examination)
    oracle = TopK(k, order=best_positions(posterior.examination.numpy()))
    return Policy(posterior, rule, oracle, PositionBased(examination), seed=seed)
