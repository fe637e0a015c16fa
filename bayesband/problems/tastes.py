"""Which genres users favour, from tables of ratings and films in the MovieLens layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesband.backend.arrays import CPU, check_size
from bayesband.problems.ratings import check_ratings, check_table
from bayesband.validation.arrays import as_count

_NO_GENRE = ("", "(no genres listed)")


def genre_tastes(
    ratings: Any, movies: Any, films: int, favourites: int
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The L genres, the fraction of users who favour each, and [L, M] for the most rated films."""
    import pandas as pd
    from scipy.sparse import csr_matrix

    films, favourites = as_count(films, "films"), as_count(favourites, "favourites")
    check_ratings(ratings)
    check_table(movies, "movies", "genres")
    ids = pd.Index(movies.iloc[:, 0])
    if ids.has_duplicates:
        raise ValueError(f"movies lists the film {ids[ids.duplicated()].tolist()[0]!r} twice")
    ratings = ratings.drop_duplicates(["user", "item"])
    film = ids.get_indexer(ratings["item"])
    if (film < 0).any():
        unknown = ratings["item"][film < 0].tolist()[0]
        raise ValueError(f"the rated film {unknown!r} is not in the first column of movies")

    lists = movies["genres"].astype("string").fillna("").str.split("|").reset_index(drop=True)
    tags = lists.explode().str.strip()
    tags = tags[~tags.isin(_NO_GENRE) & tags.index.isin(film)]
    genre, genres = pd.factorize(tags, sort=True)
    user, users = pd.factorize(ratings["user"])
    if len(genres) == 0:
        raise ValueError("no rated film has a genre")
    check_size((max(len(ids), len(users)), len(genres)), CPU)
    has_genre = np.zeros((len(ids), len(genres)))
    has_genre[tags.index, genre] = 1.0

    counts = csr_matrix((np.ones(len(film)), (user, film)), (len(users), len(ids))) @ has_genre
    expected = np.outer(np.bincount(user), counts.sum(0) / len(film))
    # In standard deviations of the count, or a single film would make a rare genre a favourite.
    excess = (counts - expected) / np.sqrt(expected)
    ranks = np.argsort(np.argsort(-excess, kind="stable"))
    favoured = (ranks < favourites) & (excess > 0)
    raters = np.bincount(film, minlength=len(ids))
    most_rated = np.argsort(-raters, kind="stable")[: min(films, np.count_nonzero(raters))]
    return genres.tolist(), favoured.mean(0), has_genre[most_rated].T
