"""An input that says how an outcome is measured: roughly and cheaply, or for real."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesband.optimization.designs import Columns
from bayesband.validation.arrays import as_scale


class Fidelity:
    """From a user's `(input, {level: cost})`, whose last level is the one that counts."""

    def __init__(self, fidelity: Any, columns: Columns) -> None:
        match fidelity:
            case (name, Mapping() as costs) if len(costs) > 1:
                self.position = columns.position(name)
            case _:
                raise ValueError(
                    "fidelity must be (an input, {level: cost, ...}) with at least 2 levels, "
                    f"not {fidelity!r}"
                )
        column = columns[self.position]
        self._levels = column.read(pd.Series(list(costs), dtype=object, name=name))
        self._costs = np.array(
            [as_scale(cost, f"the cost of {it!r}") for it, cost in costs.items()]
        )
        if not (is_known := column.holds(self._levels)).all():
            raise ValueError(f"{list(costs)[is_known.argmin()]!r} is outside the space of {name!r}")
        if column.choices and len(column.choices) > len(costs):
            raise ValueError(f"fidelity must give a cost for each of {list(column.choices)}")
        if self._costs[-1] < self._costs.max():
            raise ValueError("the last fidelity is the one that counts, so it must cost the most")
        self.offered = {self.position: self._levels}

    def counts(self, designs: np.ndarray) -> np.ndarray:
        return designs[:, self.position] == self._levels[-1]

    def for_real(self, designs: np.ndarray) -> np.ndarray:
        real = designs.copy()
        real[:, self.position] = self._levels[-1]
        return real

    def log_savings(self, designs: np.ndarray) -> np.ndarray:
        """ln(the cost of the real measurement / the cost of each design)."""
        levels = (designs[:, self.position, None] == self._levels).argmax(1)
        return np.log(self._costs[-1] / self._costs[levels])
