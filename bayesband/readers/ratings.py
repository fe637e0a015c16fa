"""Tables of user, item and rating."""

from __future__ import annotations

import os

import pandas as pd

from bayesband.readers.files import read_text
from bayesband.readers.tables import Table

_ROLES = {
    "user": ("user", "userid", "username", "customer", "customerid", "reviewerid", "uid"),
    "item": ("item", "itemid", "movie", "movieid", "film", "product", "productid", "iid"),
    "rating": ("rating", "ratings", "score", "stars", "click", "clicked", "liked"),
}


def read_ratings(path: str | os.PathLike[str]) -> pd.DataFrame:
    """The columns `user`, `item` and `rating`, found by their usual names or else by position.

    Users and items keep their own ids, as categories.
    """
    table = Table(read_text(path), path, {name for names in _ROLES.values() for name in names})
    user, item, rating = table.assign(_ROLES)
    table.load([user, item, rating], ids=[user, item])

    def ids(column: int) -> pd.Categorical:
        codes, names = table.labels(column)
        return pd.Categorical.from_codes(codes[:, 0], names)

    return pd.DataFrame({"user": ids(user), "item": ids(item), "rating": table.numbers(rating)})
