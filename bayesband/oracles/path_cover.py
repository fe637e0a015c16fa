"""A few routes that together use every edge that any route can use."""

from __future__ import annotations

import numpy as np

from bayesband.backend.arrays import CPU, check_size
from bayesband.oracles.paths import LongestPath


def path_cover(longest: LongestPath) -> np.ndarray:
    """Routes [C, K], padded with -1. Each takes as many edges as it can that no earlier one has."""
    uncovered = np.zeros(longest.graph.num_edges)
    uncovered[longest.routes.arcs.edges] = 1.0
    paths: list[np.ndarray] = []
    width = longest.routes.most_edges
    while uncovered.any():
        check_size((len(paths) + 1, width), CPU)
        path = longest(uncovered).numpy()
        uncovered[path] = 0.0
        paths.append(np.pad(path, (0, width - len(path)), constant_values=-1))
    return np.array(paths)
