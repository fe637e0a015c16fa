"""Parts that remember the labels of the tables from which they were built."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np

from bayesband.backend.alignment import Axis
from bayesband.backend.copying import shallow_copy
from bayesband.backend.program import Frozen
from bayesband.backend.saved.layouts import is_ours
from bayesband.backend.saved.savable import arguments_of
from bayesband.backend.saved.values import Encoder, Unsavable

NAME_KEYS = {"arm_names": "_arm_names", "feature_names": "_feature_names"}


class Named(Frozen):
    _arm_names: Axis | None = None
    _feature_names: Axis | None = None
    _argument_by_arm: ClassVar[tuple[str, int]] = "", 0
    """For a part that never changes: the constructor's argument that runs over the arms, and the
    axis along which it does."""

    def order_for(self, arms: Axis, table: Axis | None = None) -> list[int] | None:
        """Where this part has each of `arms`, or `None` if it has them in that order.

        `table` is the index of the column that held their labels. A part from the same table
        goes with it by position.
        """
        own = self._arm_names
        if own is None or own.is_same(table):
            return None
        return arms.order_in(own, f"the table behind {type(self).__name__}")

    def names_under(self, arms: Axis) -> Axis | None:
        """What its arms are called once they have been matched with `arms`."""
        own = self._arm_names
        return arms if own and own.has_labels else own if arms.equals(own) else None

    def arranged(self, arms: Axis | None, table: Axis | None = None) -> Self:
        """This part, or a copy that has its arms in the order of `arms`."""
        if arms is None or self._arm_names is None or arms.equals(self._arm_names):
            return self
        order, (name, axis) = self.order_for(arms, table), self._argument_by_arm
        if order is None:
            twin = shallow_copy(self)
        else:
            self.check_reordering(bool(name))
            arguments = arguments_of(self)
            twin = self._rebuild(arguments | {name: np.asarray(arguments[name]).take(order, axis)})
        twin._arm_names = self.names_under(arms)
        return twin

    def check_reordering(self, is_possible: bool, reason: str = "") -> None:
        if not (is_possible and is_ours(type(self))):
            raise ValueError(
                f"{type(self).__name__} has its arms in another order than the labels{reason}; "
                "build it from a table in the labels' order"
            )

    def _saved_state(self) -> dict[str, Any]:
        names = {}
        for key, attribute in NAME_KEYS.items():
            if (axis := getattr(self, attribute)) is not None:
                with suppress(Unsavable):  # labels of a user's class must not cost the whole part
                    Encoder().encode(axis.names)
                    names[key] = axis.names, axis.kind
        return super()._saved_state() | names

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        for key in NAME_KEYS.keys() & state.keys():
            setattr(self, NAME_KEYS[key], Axis(*state[key]))
