"""A ranking problem from real ratings, set up as in Zong et al. (2016)."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesband.backend.arrays import CPU, check_size
from bayesband.feedback import Cascade
from bayesband.oracles.top_k import TopK
from bayesband.problems.replay import Replay
from bayesband.validation.arrays import as_count, as_finite, as_scalar

MOST_REPLAYED_USERS = 20_000
_LIKED_FRACTION_OF_SCALE = 0.6
_LARGEST_DENSE_SVD = 2_000_000


class Ratings(Replay):
    """A cascading bandit from real ratings, as in Zong et al. (2016).

    Users click the first item of a list that they like. A random half of them gives `features`
    [L, dimensions] through an SVD, and up to 20,000 of the others are replayed.

    Args:
        ratings: A DataFrame with `user`, `item` and `rating`. Of a user's ratings of one item, the
            last counts.
        k: The length of a list.
        items: How many of the most liked items to keep, at most.
        dimensions: The number of features of each item.
        liked: The least rating that is a like. By default that is 60% of the way from the lowest
            rating to the highest; among counts, such as plays, it is any above 0.
        seed: Decides which users are replayed.
    """

    def __init__(
        self,
        ratings: Any,
        k: int = 4,
        *,
        items: int = 3000,
        dimensions: int = 20,
        liked: float | None = None,
        seed: int = 0,
    ) -> None:
        check_ratings(ratings, "rating")
        ratings = ratings.drop_duplicates(["user", "item"], keep="last")
        values = as_finite(ratings["rating"], "ratings")
        if liked is None and _are_counts(values, ratings.attrs.get("implicit", False)):
            liked = values[values > 0].min()
        elif liked is None:
            liked = values.min() + _LIKED_FRACTION_OF_SCALE * np.ptp(values)
        self.liked = as_scalar(liked, "liked")
        likes, self.items = _most_liked(ratings, values >= self.liked, as_count(items, "items"))
        if likes.shape[1] == 0:
            raise ValueError(f"no rating reaches {self.liked:g}, so no item is liked")
        if likes.shape[0] < 2:
            raise ValueError("ratings from at least 2 users are needed: half of them are replayed")
        users = np.random.default_rng(as_count(seed, "seed", least=0)).permutation(likes.shape[0])
        known, replayed = users[: len(users) // 2], users[len(users) // 2 :][:MOST_REPLAYED_USERS]
        check_size((len(replayed), likes.shape[1]), CPU)
        features = _item_features(likes[known].astype(float), as_count(dimensions, "dimensions"))
        super().__init__(likes[replayed].toarray(), TopK(k), Cascade(), features=features)


def check_table(table: Any, name: str, *columns: str) -> None:
    import pandas as pd

    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"{name} must be a DataFrame, not a {type(table).__name__}")
    if missing := [column for column in columns if column not in table]:
        raise ValueError(f"{name} has no column {missing[0]!r}")


def check_ratings(ratings: Any, *others: str) -> None:
    check_table(ratings, "ratings", "user", "item", *others)
    if len(ratings) == 0 or ratings[["user", "item"]].isna().any(axis=None):
        raise ValueError("ratings must have rows, and each row a user and an item")


def _are_counts(values: np.ndarray, is_stated: bool) -> bool:
    """Implicit feedback has no top of the scale: it passes 100, or has a long tail beyond 10."""
    low, median, high = np.quantile(values, [0, 0.5, 1])
    is_unbounded = high > 100 or (high > 10 and median < low + (high - low) / 4)
    return bool(low >= 0 and high > 0 and (is_stated or is_unbounded))


def _most_liked(ratings: Any, is_like: np.ndarray, count: int) -> tuple[Any, list[Any]]:
    """Sparse likes [users, L] of the most liked items, and those items' ids."""
    import pandas as pd
    from scipy.sparse import csr_matrix

    user, users = pd.factorize(ratings["user"], sort=True)
    item, ids = pd.factorize(ratings["item"], sort=True)
    cells = np.ones(is_like.sum(), dtype=bool), (user[is_like], item[is_like])
    likes = csr_matrix(cells, shape=(len(users), len(ids)))
    fans = np.bincount(item[is_like], minlength=len(ids))
    kept = np.sort(np.argsort(-fans, kind="stable")[: min(count, np.count_nonzero(fans))])
    return likes[:, kept], ids[kept].tolist()


def _item_features(likes: Any, dimensions: int) -> np.ndarray:
    """V S from likes = U S V', scaled so that the longest row has the norm 1."""
    from scipy.sparse.linalg import svds

    small = likes.shape[0] * likes.shape[1] <= _LARGEST_DENSE_SVD
    if small or min(likes.shape) <= dimensions or likes.nnz == 0:
        _, values, vectors = np.linalg.svd(likes.toarray(), full_matrices=False)
    else:
        start = np.random.default_rng(0).normal(size=min(likes.shape))
        _, values, vectors = svds(likes, dimensions, v0=start)
    features = (vectors.T * values)[:, np.argsort(-values)[:dimensions]]
    return features / (np.linalg.norm(features, axis=1).max() or 1.0)
