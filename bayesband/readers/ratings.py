"""Tables of user, item and rating, and implicit feedback in the same form."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from bayesband.readers.cells import plain_name
from bayesband.readers.files import File, read_file, reading
from bayesband.readers.formats import MATRIX_MARKET, read_matrix_market
from bayesband.readers.roles import assign, by_name, has_decimals, header_test
from bayesband.readers.tables import Column, Table

_COUNTS = "(play|listen|view|visit|click|purchase)(s|count)|count|hours|quantity|playtime"
_GOODS = "(movie|film|product|book|game|song)(id)?|iid|asin|isbn"
_VAGUE = "weight|value|label|grade|mark|votes?|preference|relevance|strength|freq(uency)?|n|total"
_SMALL_NUMBER = r"(?i)-?(\d|10)([.,]\d*)?|true|false|"
_ROLES = {
    "user": ("user(id)?(token)?", "username|uid|(customer|visitor|reviewer)(id)?"),
    "item": ("item(id)?(token)?", _GOODS, "track(id)?", "artist(id)?"),
    "rating": ("ratings?(float)?|score|stars|overall", "click|clicked|liked|.+rating", _COUNTS),
}


def read_ratings(
    path: File,
    *,
    user: Column | None = None,
    item: Column | None = None,
    rating: Column | None = None,
) -> pd.DataFrame:
    """Read explicit ratings or implicit feedback, such as MovieLens or a table of play counts.

    Without a column of ratings, each row is a rating of 1. A table with a 0/1 column for each item
    gives a row for each cell.

    Args:
        path: Text, xlsx, Parquet or Matrix Market.
        user: The column of users, by name or by its number from 1. By default it is the one with
            a usual name, or else the first, if nothing else could be meant.
        item: The column of items, likewise.
        rating: The column of ratings, clicks or counts, likewise.

    Returns:
        The columns `user`, `item` and `rating`, in which users and items keep their own ids.
        `attrs["summary"]` says how the file was understood.

    Examples:
        >>> plays = pd.DataFrame({"user": ["ann", "bob"], "artist": "Bach", "plays": [40, 2]})
        >>> plays.to_csv("plays.csv", index=False)
        >>> bb.read_ratings("plays.csv")
          user  item  rating
        0  ann  Bach    40.0
        1  bob  Bach     2.0
    """
    content, asked = read_file(path), {"user": user, "item": item, "rating": rating}
    if isinstance(content, str) and MATRIX_MARKET.match(content):
        with reading(path, "Matrix Market"):
            content = read_matrix_market(content, is_graph=False).rows
    table = Table(content, path, header_test(_ROLES, asked.values()))
    if item is None and (wide := _item_columns(table)):
        ratings, source = _from_wide(table, wide), "a 0/1 column for each item"
    else:
        keys = [c for c in table.used if re.search(r"[\W_]id$|I[Dd]$", table.names[c])]
        columns = assign(table, _ROLES, asked, keys)
        ids, values = columns[:2], columns[2:]
        if values and rating is None:
            _refuse_other_measures(table, values[0])
        table.load(values, ids)
        ratings = pd.DataFrame(dict(zip(_ROLES, map(table.categories, ids), strict=False)))
        ratings["rating"] = table.numbers(values[0]) if values else 1.0
        named = zip(_ROLES, map(table.title, columns), strict=False)
        source = ", ".join(f"the {role} in {title}" for role, title in named)
        source += "" if values else ", and no rating, so each row is a like"
        if values and re.fullmatch(_COUNTS, plain_name(table.names[values[0]])):
            ratings.attrs["implicit"] = True
    ratings.attrs["summary"] = (
        f"Read {len(ratings):,} ratings of {len(ratings.item.cat.categories):,} items by "
        f"{len(ratings.user.cat.categories):,} users, with {source}.{table.remarks()}"
    )
    return ratings


def _refuse_other_measures(table: Table, column: int) -> None:
    """Under a name that says nothing of ratings, only the values can show that they are ratings."""
    is_named = re.fullmatch("|".join([*_ROLES["rating"], _VAGUE]), plain_name(table.names[column]))
    if table.has_header and not is_named and not table.all_fit(column, _SMALL_NUMBER):
        raise ValueError(
            f"{table.source}: {table.title(column)} does not look like ratings; if it holds them "
            "or counts, give it to --rating-column (rating=), and otherwise delete it"
        )


def _item_columns(table: Table) -> list[int]:
    """The 0/1 columns of a table that has a row for each user, who may be named in the first."""
    others = table.used[1:]
    if not others or {"item", "rating"} & set(by_name(table.names, _ROLES, table.source, {})):
        return []
    clicks = [c for c in table.used if table.all_fit(c, r"(?i)[01](\.0*)?|true|false|")]
    if clicks == table.used or (clicks == others and len(others) > 2 - table.has_header):
        return clicks
    # Below a header of numeric ids, which cannot be told from a row.
    are_clicks = all(len(table.sample[c]) > 2 and {*table.sample[c][1:]} <= {*"01"} for c in others)
    are_stars = all(table.all_fit(c, r"(?i)(\d|10)([.,]\d+)?|nan?|") for c in others)
    is_wide = len(others) > 3 and (are_stars or has_decimals(table, others[0]))
    if is_wide or (are_clicks and len(others) > 1):
        raise ValueError(
            f"{table.source} looks like a column of ratings for each item; list one user, item and "
            "rating in each row, or give --item-column (item=)"
        )
    return []


def _from_wide(table: Table, items: list[int]) -> pd.DataFrame:
    ids = [c for c in table.used if c not in items]
    table.load(items, ids)
    read = [table.with_gaps(c) if c in table.numeric else table.numbers(c) for c in items]
    clicks = np.stack(read, axis=1)
    users = table.categories(ids[0]) if ids else pd.Categorical(np.arange(len(clicks)) + 1)
    names = pd.Categorical([table.names[c] if table.has_header else c + 1 for c in items])
    row, column = np.nonzero(~np.isnan(clicks))
    return pd.DataFrame({"user": users[row], "item": names[column], "rating": clicks[row, column]})
