"""Linear constraints on numeric inputs, in the user's units."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bayesband.optimization.columns import Columns
from bayesband.validation.arrays import as_scalar

_PROJECTIONS = 12


class Constraints:
    """Held as rows of matrix z <= limits, or == for equalities. z is each input's linear place in
    its range, so that no unit outweighs another."""

    def __init__(self, constraints: Iterable[Any] | None, columns: Columns) -> None:
        self._low, self._high = np.array([(c.low, c.high) for c in columns], dtype=float).T
        self._span, self._columns = self._high - self._low, columns
        parsed = [self._parse(constraint) for constraint in constraints or ()]
        weights = np.array([row for row, _, _ in parsed]).reshape(len(parsed), len(columns))
        matrix = weights * self._span
        norms = np.linalg.norm(matrix, axis=1)
        norms[norms == 0] = 1.0
        self._matrix = matrix / norms[:, None]
        self._limits = (np.array([limit for _, limit, _ in parsed]) - weights @ self._low) / norms
        self._equal = np.array([equal for _, _, equal in parsed], dtype=bool)
        self._inequalities = self._matrix[~self._equal], self._limits[~self._equal]
        self._equalities = self._matrix[self._equal], self._limits[self._equal]

    def __bool__(self) -> bool:
        return len(self._limits) > 0

    def hold(self, designs: np.ndarray, tolerance: float = 1e-11) -> np.ndarray:
        """Whether each of `designs` [N, P] meets them all."""
        excess = self._places(designs) @ self._matrix.T - self._limits
        return (np.where(self._equal, np.abs(excess), excess) <= tolerance).all(1)

    def repair(self, designs: np.ndarray) -> np.ndarray:
        """Nearby designs that meet them. Rounding a discrete input can leave some that do not."""
        if not self:
            return designs
        places, centre, size = self._places(designs), self._centre, len(self._low)
        faces, sides = self._inequalities
        onto_planes = self._projection(self._span > 0)
        for _ in range(_PROJECTIONS):
            for face, side in zip(faces, sides, strict=True):
                places -= np.maximum(places @ face - side, 0)[:, None] * face
            places = onto_planes(places.clip(0, 1))
        # Alternating projections only approach the feasible set; a step to its centre gets in.
        faces = np.vstack([faces, np.eye(size), -np.eye(size)])
        room = np.concatenate([sides, np.ones(size), np.zeros(size)]) - faces @ centre
        used = (places - centre) @ faces.T / np.maximum(room, 1e-12)
        places = centre + (places - centre) / np.maximum(used.max(1, keepdims=True), 1)
        designs = self._low + places * self._span
        real = np.array([column.size == np.inf for column in self._columns])
        for i in np.flatnonzero(~real):
            designs[:, i] = self._columns[i].from_unit(self._columns[i].to_unit(designs[:, i]))
        adjusted = self._low + self._projection(real)(self._places(designs)) * self._span
        return np.where(real, adjusted.clip(self._low, self._high), designs)

    @cached_property
    def _centre(self) -> np.ndarray:
        """The Chebyshev centre of the inequalities and the ranges that they involve."""
        from scipy.optimize import linprog

        size, used = len(self._low), (self._matrix != 0).any(0)
        (faces, sides), (planes, limits) = self._inequalities, self._equalities
        box = np.eye(size)[used]
        faces = np.vstack([faces, box, -box])
        sides = np.concatenate([sides, np.ones(len(box)), np.zeros(len(box))])
        # Only a face that the equalities leave room to move across can be kept at a distance.
        depths = np.linalg.norm(faces - faces @ np.linalg.pinv(planes) @ planes, axis=1)
        result = linprog(
            np.append(np.zeros(size), -1),
            np.column_stack([faces, depths]),
            sides,
            np.column_stack([planes, np.zeros(len(planes))]),
            limits,
            bounds=(0, 1),
        )
        if not result.success:
            raise ValueError("no design within the ranges meets the constraints")
        return np.where(used, result.x[:size], 0.5)

    def _places(self, designs: np.ndarray) -> np.ndarray:
        return (designs - self._low) / np.where(self._span > 0, self._span, 1.0)

    def _projection(self, movable: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """What takes places to the nearest that meet the equalities, moving only these inputs."""
        planes, limits = self._equalities
        inverse = np.linalg.pinv(planes * movable).T
        return lambda places: places - (places @ planes.T - limits) @ inverse

    def _parse(self, constraint: Any) -> tuple[np.ndarray, float, bool]:
        match constraint:
            case (Mapping() as terms, "<=" | ">=" | "==" as relation, limit):
                sign = -1 if relation == ">=" else 1
            case _:
                raise ValueError(
                    "constraints must be a list in which each is ({name: coefficient, ...}, "
                    f'"<=" or ">=" or "==", number), but got {constraint!r}'
                )
        numeric = {column.name: i for i, column in enumerate(self._columns) if column.numeric}
        row = np.zeros(len(self._columns))
        for name, coefficient in terms.items():
            if name not in numeric:
                raise ValueError(f"a constraint names {name!r}, which is not a numeric input")
            row[numeric[name]] = sign * as_scalar(coefficient, f"the coefficient of {name!r}")
        return row, sign * as_scalar(limit, "a constraint's limit"), relation == "=="
