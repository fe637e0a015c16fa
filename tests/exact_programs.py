"""Small linear programs, solved in exact arithmetic by visiting every vertex."""

from fractions import Fraction
from itertools import combinations

import numpy as np


def exact(values):
    return np.vectorize(lambda value: Fraction(float(value)), otypes=[object])(values)


def _solution(rows):
    """Of the square system [A, b], or None if it is singular."""
    rows = rows.copy()
    for i in range(len(rows)):
        pivot = next((j for j in range(i, len(rows)) if rows[j, i]), None)
        if pivot is None:
            return None
        rows[[i, pivot]] = rows[[pivot, i]]
        rows[i] = rows[i] / rows[i, i]
        for j in range(len(rows)):
            if j != i and rows[j, i]:
                rows[j] = rows[j] - rows[j, i] * rows[i]
    return rows[:, -1]


def vertices(matrix, limits):
    """Of x >= 0 with matrix x <= limits."""
    size = np.shape(matrix)[1]
    faces = exact(np.vstack([np.column_stack([matrix, limits]), -np.eye(size, size + 1)]))
    points = (_solution(np.array(tight)) for tight in combinations(faces, size))
    return [x for x in points if x is not None and (faces[:, :-1] @ x <= faces[:, -1]).all()]


def optimum(matrix, limits, gains):
    """The best vertex, or "feasible" or "unbounded": a word of the error that is due."""
    corners, gains = vertices(matrix, limits), exact(gains)
    if not corners:
        return "feasible"
    rays = vertices([*matrix, np.ones(len(gains))], [*np.zeros(len(limits)), 1])
    if any(gains @ ray > 0 for ray in rays):
        return "unbounded"
    return max(corners, key=gains.dot).astype(float)
