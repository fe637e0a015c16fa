"""Guards an object's state: its planned calls, and changes that are whole or absent."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from bayesband.backend.interrupts import Uninterrupted
from bayesband.backend.locks import Guard

Plan = TypeVar("Plan")


class Plans(Guard):
    """An object's planned calls, with the lock that guards their working memory.

    Plans point at raw memory, so a copy or a pickle of this is empty.
    """

    _MOST_PLANS = 256
    _MOST_NUMBERS = 1 << 24

    def __init__(self, keeps_state: bool = True) -> None:
        self.backups: list[tuple[Tensor, Tensor]] | None = None
        """During a change: each tensor that it overwrites, with what that held."""
        self._plans: dict[Hashable, Any] = {}
        self.find = self._plans.get
        """The plan under a key, if there is one: for live calls, where `get` would show."""
        self._numbers = 0
        super().__init__(keeps_state)

    def get(
        self, key: Hashable, build: Callable[..., Plan], *arguments: Any, size: int = 0
    ) -> Plan:
        """The plan under `key`, built by `build(*arguments)` if new.

        `size` counts the numbers in a plan whose shape the caller's input decides, so that calls
        of ever new shapes cannot fill the memory.
        """
        plan = self._plans.get(key)
        if plan is None:
            plan = build(*arguments)
            if size > self._MOST_NUMBERS:
                return plan
            if len(self._plans) == self._MOST_PLANS or self._numbers + size > self._MOST_NUMBERS:
                self.clear()
            self._plans[key] = plan
            self._numbers += size
        return plan

    def latest(
        self, key: Hashable, version: object, build: Callable[..., Plan], *arguments: Any
    ) -> Plan:
        """As `get`, but a new `version` replaces the plan and frees what the old one held."""
        kept = self._plans.get(key)
        if kept is None or kept[0] != version:
            self._plans[key] = kept = version, build(*arguments)
        return kept[1]

    def clear(self) -> None:
        self._plans.clear()
        self._numbers = 0


class Change(Uninterrupted):
    """A context in which a `state`, which has `plans`, changes whole or not at all.

    The caller holds its lock. Signals wait for the end, apart from work marked `interruptible`.
    After any exception the state has its attributes again, and the contents of the tensors that it
    gave to `back_up`.
    """

    def __init__(self, state: Any) -> None:
        self._attributes, self._plans = vars(state), state.plans
        self._backups: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> None:
        self._before, self._outer = self._attributes.copy(), self._plans.backups
        super().__enter__()
        self._plans.backups = self._backups

    def __exit__(self, *error: Any) -> None:
        try:
            self._plans.backups = self._outer
            if error[0] is not None:
                self._undo()
            elif self._outer is not None:
                self._outer += self._backups
        finally:
            super().__exit__(*error)

    def _undo(self) -> None:
        for tensor, contents in reversed(self._backups):
            tensor.copy_(contents)
        self._attributes.update(self._before)
        for name in self._attributes.keys() - self._before.keys():
            del self._attributes[name]
        self._plans.clear()
