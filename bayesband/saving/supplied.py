"""Matches what a user passes to `load` with what the file could not hold."""

from __future__ import annotations

import copy
from typing import Any

from bayesband.backend.digest import is_ours
from bayesband.saving.attributes import with_attributes
from bayesband.saving.layouts import name_in_files, parameters_by_key
from bayesband.saving.modules import name_of
from bayesband.saving.savable import arguments_of

Entry = dict[str, Any]

# For a user's subclass of the saved object itself, which is the argument of nothing.
_WHOLE = "like"


class NotAsSaved(ValueError):
    """The fault is in what was passed, and not in the file."""


class UserParts:
    """The parts that a user wrote and passed to `load`, matched with the file's "given" entries.

    An entry may be passed under the name of any argument that leads to it, bare or wrapped.
    """

    def __init__(self, table: list[Entry], passed: dict[str, Any], path: object) -> None:
        self._entries, self._passed = [entry for entry in table if "given" in entry], passed
        missing = [entry for entry in self._entries if not passed.keys() & _keywords(entry)]
        if missing:
            wanted = " and ".join(f"{self._keyword(e)}= ({_describe(e)})" for e in missing)
            raise NotAsSaved(
                f"{path} was saved with parts that you wrote, and a file holds no code; "
                f"pass {wanted} to load"
            )
        if spare := passed.keys() - {name for e in self._entries for name in _keywords(e)}:
            raise NotAsSaved(f"{path} needs no {min(spare)}=; pass only parts that you wrote")

    def take(self, entry: Entry, state: Any) -> Any:
        """What was passed for `entry`; if it has a state, a copy in that state."""
        keyword, value = self._find(entry)
        kind = entry["given"]
        if _is_family(entry):
            fits = getattr(value, "__name__", None) == entry["name"]
        elif kind == "function":
            fits = callable(value)
        elif kind == "collection":
            fits = hasattr(value, "__len__") and len(value) == entry["length"]
        else:
            fits = name_of(value) == entry["name"]
        if not fits or (is_ours(type(value)) and len(entry["route"]) > 1):
            raise NotAsSaved(f"{keyword}= must be {_describe(entry)}, not {value!r}")
        try:
            if kind == "subclass":
                value = copy.deepcopy(value)
                value._restore(state)
            elif kind not in ("function", "collection"):
                value = copy.deepcopy(value).double() if kind == "module" else value
                value = with_attributes(value, state)
        except (ValueError, RuntimeError, LookupError, AttributeError, TypeError) as error:
            raise NotAsSaved(f"{keyword}= is not built as the saved one was: {error}") from None
        return value

    def _find(self, entry: Entry) -> tuple[str, Any]:
        names = _keywords(entry)
        depth = max(i for i, name in enumerate(names) if name in self._passed)
        keyword = names[depth]
        given = value = self._passed[keyword]
        for kind, name in entry["route"][depth + 1 :]:
            if name_in_files(type(value)) == kind:
                value = arguments_of(value)[parameters_by_key(kind)[name]]
        if value is given and depth < len(names) - 1 and self._keyword(entry) != keyword:
            others = (e for e in self._entries if e is not entry and keyword in _keywords(e))
            if any(others):
                raise NotAsSaved(f"pass {self._keyword(entry)}= ({_describe(entry)}) to load")
        return keyword, value

    def _keyword(self, entry: Entry) -> str:
        """The name of the whole part, where that is enough to tell what is meant."""
        names = _keywords(entry)
        is_alone = sum(names[0] in _keywords(other) for other in self._entries) == 1
        return names[0] if is_alone and entry["given"] != "module" else names[-1]


def _is_family(entry: Entry) -> bool:
    return entry["route"][-1:] == [["Conjugate", "family"]]


def _keywords(entry: Entry) -> list[str]:
    return [name for _, name in entry["route"]] or [_WHOLE]


def _describe(entry: Entry) -> str:
    name, route = entry["name"], entry["route"]
    what = {
        "function": f"the class {name}" if _is_family(entry) else f"the function {name}",
        "collection": f"the {name} of length {entry.get('length')}",
    }.get(entry["given"], f"a {name} built as the saved one was")
    return f"{what}, which was {route[-1][0]}'s {route[-1][1]}" if route else what
