"""Linear constraints on numeric inputs, in the user's units, and the user's own tests."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesband.optimization.designs import Columns
from bayesband.validation.arrays import as_scalar

_PROJECTIONS = 12


class _Test(NamedTuple):
    function: Callable[..., Any]
    columns: Columns

    def passes(self, designs: np.ndarray) -> np.ndarray:
        verdicts = np.asarray(self.function(self.columns.write(designs)))
        if verdicts.dtype != bool or verdicts.shape != (len(designs),):
            raise ValueError(
                "a constraint that is a function takes a DataFrame and gives a boolean for each "
                f"row, but for {len(designs)} rows it gave {verdicts.dtype} {verdicts.shape}"
            )
        return verdicts


class Constraints:
    """Held as rows of matrix z <= limits, or == for equalities. z is each input's linear place in
    its range, so that no unit outweighs another."""

    def __init__(self, constraints: Iterable[Any] | None, columns: Columns) -> None:
        self._low, self._high = np.array([(c.low, c.high) for c in columns], dtype=float).T
        self._span, self._columns = self._high - self._low, columns
        if callable(constraints):
            raise ValueError("constraints must be a list, even of one function")
        self.given = [_Test(it, columns) if callable(it) else it for it in constraints or ()]
        """What builds them again, for columns that hold the same designs."""
        self._tests = [it for it in self.given if isinstance(it, _Test)]
        parsed = [self._parse(it) for it in self.given if not isinstance(it, _Test)]
        weights = np.array([row for row, _, _ in parsed]).reshape(len(parsed), len(columns))
        matrix = weights * self._span
        norms = np.linalg.norm(matrix, axis=1)
        norms[norms == 0] = 1.0
        self._matrix = matrix / norms[:, None]
        self._limits = (np.array([limit for _, limit, _ in parsed]) - weights @ self._low) / norms
        self._equal = np.array([equal for _, _, equal in parsed], dtype=bool)
        self._inequalities = self._matrix[~self._equal], self._limits[~self._equal]
        self._equalities = self._matrix[self._equal], self._limits[self._equal]
        self.involved = (self._matrix != 0).any(0)

    def __bool__(self) -> bool:
        return bool(self.given)

    def hold(self, designs: np.ndarray, tolerance: float = 1e-11) -> np.ndarray:
        """Whether each of `designs` [N, P] meets them all."""
        excess = self._places(designs) @ self._matrix.T - self._limits
        holds = (np.where(self._equal, np.abs(excess), excess) <= tolerance).all(1)
        for test in self._tests:
            if holds.any():
                holds[holds] = test.passes(designs[holds])
        return holds

    def repair(self, designs: np.ndarray) -> np.ndarray:
        """Nearby designs that meet them. Rounding a discrete input can leave some that do not."""
        if not self.involved.any():
            return self._columns.settled(designs)
        places = self._pulled_in(self._places(designs))
        designs = self._low + places * self._span
        real = np.array([column.size == np.inf for column in self._columns])
        for i in np.flatnonzero(~real):
            designs[:, i] = self._columns[i].from_unit(self._columns[i].to_unit(designs[:, i]))
        adjusted = self._low + self._projection(real)(self._places(designs)) * self._span
        return self._columns.settled(np.where(real, adjusted.clip(self._low, self._high), designs))

    def inside(self, designs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Starts for a `walk`: `designs` moved onto the feasible set, and some way into it."""
        places = self._pulled_in(self._places(designs))
        inwards = rng.random((len(places), 1)) / self.involved.sum().clip(2) * self.involved
        return self._low + (places + inwards * (self._centre - places)) * self._span

    def walk(self, designs: np.ndarray, rng: np.random.Generator, sweeps: int) -> np.ndarray:
        """Feasible `designs` after Gibbs sampling, which tends to the uniform distribution over the
        feasible set, on each input's own scale. Discrete inputs are left for `repair` to round."""
        places, planes = self._places(designs), self._equalities[0]
        faces, sides = self._faces(self.involved)
        for i in np.tile(np.flatnonzero(self.involved), sweeps):
            # The equalities are kept by a few other inputs, which are drawn anew for each step.
            weights = np.exp(rng.uniform(-8, 0, len(self._low)))
            weights[i] = 0.0
            direction = -weights * (np.linalg.pinv(planes * weights) @ planes[:, i])
            direction[i] = 1.0
            if np.abs(planes @ direction).max(initial=0) > 1e-9:  # the equalities fix this input
                continue
            rates, room = faces @ direction, (sides - places @ faces.T).clip(0)
            back, forth = (
                (room[:, sign * rates > 1e-9] / abs(rates[sign * rates > 1e-9])).min(1)
                for sign in (-1, 1)
            )
            uniforms = rng.random(len(places))
            step = uniforms * (back + forth) - back
            if self._columns[i].log:
                now = places[:, i] + self._low[i] / self._span[i]
                least = np.maximum(now - back, self._low[i] / self._span[i])
                step = least * ((now + forth) / least) ** uniforms - now
            places += step[:, None] * direction
        return self._low + places * self._span

    def narrowed(self) -> Columns:
        """The columns, cut to what is feasible where that is under half of a range. Steps and
        lengthscales are fractions of a range, and would otherwise be far too long."""
        from scipy.optimize import linprog

        columns = list(self._columns)
        for i in np.flatnonzero(self.involved):
            cost, column = np.arange(len(columns)) == i, columns[i]
            ends = [
                linprog(sign * cost, *self._inequalities, *self._equalities, bounds=(0, 1))
                for sign in (1, -1)
            ]
            if all(end.success for end in ends) and not column.choices:
                low, high = (float(self._low[i] + end.x[i] * self._span[i]) for end in ends)
                if 1e-6 < np.ptp(column.scaled(np.array([low, high]))) < 0.5:
                    low, high = (
                        (math.floor(low), math.ceil(high)) if column.integer else (low, high)
                    )
                    columns[i] = replace(column, low=low, high=high)
        return Columns(columns)

    def _pulled_in(self, places: np.ndarray) -> np.ndarray:
        centre, onto_planes = self._centre, self._projection(self._span > 0)
        for _ in range(_PROJECTIONS):
            for face, side in zip(*self._inequalities, strict=True):
                places -= np.maximum(places @ face - side, 0)[:, None] * face
            places = onto_planes(places.clip(0, 1))
        # Alternating projections only approach the feasible set; a step to its centre gets in.
        faces, sides = self._faces(self.involved)
        used = (places - centre) @ faces.T / np.maximum(sides - faces @ centre, 1e-12)
        inside = centre + (places - centre) / used.max(1, keepdims=True, initial=1)
        return np.where(self.involved, inside, places)

    def _faces(self, bounded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inequalities, with the ranges of the inputs in the mask `bounded`."""
        (faces, sides), box = self._inequalities, np.eye(len(bounded))[bounded]
        ends = np.repeat([1.0, 0.0], len(box))
        return np.vstack([faces, box, -box]), np.concatenate([sides, ends])

    @cached_property
    def _centre(self) -> np.ndarray:
        """The Chebyshev centre of the inequalities and the ranges that they involve."""
        from scipy.optimize import linprog

        size, used = len(self._low), self.involved
        (faces, sides), (planes, limits) = self._faces(used), self._equalities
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
                    f'"<=" or ">=" or "==", number) or a function, but got {constraint!r}'
                )
        numeric = {column.name: i for i, column in enumerate(self._columns) if column.numeric}
        row = np.zeros(len(self._columns))
        for name, coefficient in terms.items():
            if name not in numeric:
                raise ValueError(f"a constraint names {name!r}, which is not a numeric input")
            if self._columns[numeric[name]].when:
                raise ValueError(f"a linear constraint names {name!r}, which does not always exist")
            row[numeric[name]] = sign * as_scalar(coefficient, f"the coefficient of {name!r}")
        return row, sign * as_scalar(limit, "a constraint's limit"), relation == "=="
