"""Turns an object into the contents of a file.

Each part is one entry of a table, so that what two parts share is still shared when loaded. What
only a user's code can provide becomes a "given" entry, which notes the arguments that lead to it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from bayesband.backend.digest import is_ours
from bayesband.saving import attributes, modules
from bayesband.saving.file import Contents, PathLike, write_file
from bayesband.saving.layouts import LAYOUTS, name_in_files, parameters_by_key
from bayesband.saving.savable import AttributesOf, Savable, StateOf, Unsavable, arguments_of
from bayesband.saving.values import Encoder


def save(part: object, path: PathLike) -> None:
    writer = Writer()
    write_file(path, writer.contents(writer.argument(part)))


class Writer(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._left_out: list[str] = []
        self._table: list[dict[str, Any]] = []
        # Held, so that no later object gets the id of an earlier one.
        self._entered: dict[int, tuple[object, int]] = {}
        self._route: list[list[str]] = []

    @property
    def is_complete(self) -> bool:
        """Whether the contents need nothing from the user, and miss nothing of their objects."""
        return not self._left_out and not any("given" in entry for entry in self._table)

    def contents(self, root: Any) -> Contents:
        return Contents({"root": root, "parts": self._table}, self.arrays)

    def argument(self, value: Any) -> Any:
        """As `encode`, but what cannot be saved is left for the user to pass to `load`."""
        try:
            return self._attempt(value)
        except Unsavable:
            return self._enter(value, self._given)

    def encode(self, value: Any) -> Any:
        if isinstance(value, StateOf):
            is_argument = id(value.part) in self._entered
            return None if is_argument else self.encode(value.part._saved_state())
        if isinstance(value, AttributesOf):
            return self._attributes(value.owner)
        kind = type(value)
        if name_in_files(kind) or (is_ours(kind) and isinstance(value, Savable)):
            return self._enter(value, self._part)
        if isinstance(value, modules.KINDS):
            return self._enter(value, lambda it: {"module": self.encode(modules.describe(it))})
        return super().encode(value)

    def _attempt(self, value: Any) -> Any:
        """Encode all of `value` or nothing."""
        sizes = len(self.arrays), len(self._table)
        try:
            return self.encode(value)
        except Unsavable:
            del self.arrays[sizes[0] :], self._table[sizes[1] :]
            self._entered = {key: it for key, it in self._entered.items() if it[1] < sizes[1]}
            raise

    def _enter(self, value: Any, describe: Callable[[Any], dict[str, Any]]) -> Any:
        if id(value) not in self._entered:
            self._table.append(describe(value))
            self._entered[id(value)] = value, len(self._table) - 1
        return {"part": self._entered[id(value)][1]}

    def _part(self, part: Any) -> dict[str, Any]:
        kind, given, arguments = type(part), arguments_of(part), {}
        if (name := name_in_files(kind)) is None or LAYOUTS[name].arguments is None:
            raise TypeError(f"{kind.__name__} cannot be saved: the format has no layout for it")
        keys = {parameter: key for key, parameter in parameters_by_key(name).items()}
        kept, self.keeps_types = self.keeps_types, False
        try:
            for parameter, value in given.items():
                self._route.append([name, key := keys.get(parameter, parameter)])
                try:
                    arguments[key] = self.argument(value)
                finally:
                    self._route.pop()
            state = self.encode(part._saved_state()) if isinstance(part, Savable) else None
        finally:
            self.keeps_types = kept
        # Format 1 has the class's module, although `layouts` finds it by name.
        return {"class": name, "in": kind.__module__, "with": arguments, "state": state}

    def _given(self, value: Any) -> dict[str, Any]:
        entry: dict[str, Any] = {"route": list(self._route), "name": modules.name_of(value)}
        if attributes.is_code(value):
            return {**entry, "given": "function", "name": getattr(value, "__name__", "partial")}
        if isinstance(value, Savable):
            return {**entry, "given": "subclass", "state": self.encode(value._saved_state())}
        if isinstance(value, Collection) and not callable(value):
            return {**entry, "given": "collection", "length": len(value)}
        given = "module" if isinstance(value, modules.KINDS) else "object"
        return {**entry, "given": given, "state": self._attributes(value)}

    def _attributes(self, owner: object) -> Any:
        kept, self.keeps_types = self.keeps_types, True
        try:
            return attributes.describe(owner, self._attempt, self._left_out)
        finally:
            self.keeps_types = kept
