"""Parts that remember the labels of the tables from which they were built."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile
from typing import Any, ClassVar, Self

import numpy as np

from bayesband.backend.copying import shallow_copy
from bayesband.backend.digest import is_ours
from bayesband.saving.savable import Savable, Unsavable, arguments_of
from bayesband.saving.values import Encoder
from bayesband.validation.alignment import Axis
from bayesband.validation.encoding import Encoding


class Frozen(Savable):
    """Refuses to change a public attribute, since plans have the old value built in."""

    _is_plain = False

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        # A user's plain Python is run as it stands, so it may keep state in attributes.
        users = list(takewhile(lambda kind: not is_ours(kind), cls.__mro__))
        has_plans = any(name.startswith("plan") for kind in users for name in vars(kind))
        is_open = "_has_plain_route" in vars(cls.__mro__[len(users)])
        if users and is_open and not has_plans:
            cls._is_plain = True

    def __setattr__(self, name: str, value: object) -> None:
        if not self._is_plain and name in vars(self) and not name.startswith("_"):
            kind = type(self).__name__
            raise AttributeError(f"{kind}.{name} cannot be changed; build a new {kind}")
        super().__setattr__(name, value)


NAME_KEYS = {name: f"_{name}" for name in ("arm_names", "feature_names", "context_names")}


class Named(Frozen):
    _arm_names: Axis | None = None
    _feature_names: Axis | None = None
    _context_names: Axis | None = None
    _argument_by_arm: ClassVar[tuple[str, int]] = "", 0
    """For a part that never changes: the constructor's argument that runs over the arms, and the
    axis along which it does."""

    def order_for(self, arms: Axis, table: Axis | None = None) -> list[int] | None:
        """Where this part has each of `arms`, or `None` if it has them in that order.

        Args:
            arms: The L labels, in the order that is wanted.
            table: The index of the column that held those labels. A part from the same table goes
                with it by position.
        """
        own = self._arm_names
        if own is None or own.is_same(table):
            return None
        return arms.order_in(own, f"the table behind {type(self).__name__}")

    def names_under(self, arms: Axis) -> Axis | None:
        """What its arms are called once they have been matched with `arms`.

        Args:
            arms: The L labels.
        """
        own = self._arm_names
        return arms if own and own.has_labels else own if arms.equals(own) else None

    def arranged(self, arms: Axis | None, table: Axis | None = None) -> Self:
        """This part, or a copy that has its arms in the order of `arms`.

        Args:
            arms: The L labels, or `None` to keep the order.
            table: As for `order_for`.
        """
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
        """Raise unless its arms can be reordered, which those of a user's subclass cannot.

        Args:
            is_possible: False to raise in any case.
            reason: Added to the message.
        """
        if not (is_possible and is_ours(type(self))):
            raise ValueError(
                f"{type(self).__name__} has its arms in another order than the labels{reason}; "
                "build it from a table in the labels' order"
            )

    def _saved_state(self) -> dict[str, Any]:
        names: dict[str, Any] = {}
        for key, attribute in NAME_KEYS.items():
            if isinstance(axis := getattr(self, attribute), Encoding):
                names[key] = axis.names, axis.kind, axis.slots, axis.unproven
            elif axis is not None:
                with suppress(Unsavable):  # labels of a user's class must not cost the whole part
                    Encoder().encode(axis.names)
                    names[key] = axis.names, axis.kind
        return super()._saved_state() | names

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        for key in NAME_KEYS.keys() & state.keys():
            setattr(self, NAME_KEYS[key], (Encoding if state[key][2:] else Axis)(*state[key]))


def overrides(part: object, method: str, planned_as: str | None = None) -> bool:
    """Whether a user has replaced `method`, and has not also replaced what plans it."""
    if method in vars(part):
        return True
    for kind in type(part).__mro__:
        if planned_as in vars(kind):
            return False
        if method in vars(kind):
            return not is_ours(kind)
    return False


def refuse_overrides(part: object, planned_as: dict[str, str | None], advice: str) -> None:
    for method, plan in planned_as.items():
        if overrides(part, method, plan):
            raise ValueError(
                f"{type(part).__name__} overrides {method}, which compiled rounds never call; "
                f"{advice}"
            )
