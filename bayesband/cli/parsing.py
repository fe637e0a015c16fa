"""The options of `bayesband suggest`, parsed from their words."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from bayesband.optimization.columns import Integer, Log
from bayesband.readers.cells import NUMBER
from bayesband.validation.arrays import as_scalar


def objectives(targets: list[str], minimize: bool) -> dict[str, str]:
    """From `COLUMN`, `COLUMN:min` or `COLUMN:max`."""
    found = []
    for word in targets:
        name, _, direction = word.rpartition(":")
        if direction not in ("min", "max") or not name:
            name, direction = word, "min" if minimize else "max"
        elif minimize and direction == "max":
            raise ValueError(f"--minimize contradicts --target {word}")
        found.append((name, direction))
    return _once(found, "--target")


def limits(words: list[str]) -> dict[str, tuple[float | None, float | None]]:
    """From `COLUMN<=NUMBER` and `COLUMN>=NUMBER`."""
    ends = []
    for word in words:
        if not (parts := re.fullmatch(r"(.+?)\s*([<>])=\s*(.+)", word)):
            raise ValueError(f"--limit must be like 'impurity<=2' or 'purity>=95%', not {word!r}")
        ends.append(((parts[1], parts[2]), number(parts[3], "--limit")))
    given = _once(ends, "--limit")
    return {name: (given.get((name, ">")), given.get((name, "<"))) for name, _ in given}


def pairs(words: list[str], option: str) -> dict[str, str]:
    """From `COLUMN=VALUE`."""
    parts = [word.partition("=") for word in words]
    for word, (name, _, value) in zip(words, parts, strict=True):
        if not (name.strip() and value.strip()):
            raise ValueError(f"{option} must be COLUMN=VALUE, not {word!r}")
    return _once(((name.strip(), value.strip()) for name, _, value in parts), option)


def number(word: str, option: str) -> float:
    """As in a table, 1% is 0.01."""
    digits = word.removesuffix("%").strip()
    if not _is_number(digits):
        raise ValueError(f"{option} needs a number, but has {word!r}")
    return as_scalar(float(digits) / (100 if word.endswith("%") else 1), option)


def factor(word: str, are_choices: bool) -> Any:
    """From `a,b,c` or `LOW..HIGH`, which `:log` or `:int` may follow."""
    if "," not in word and (parts := re.fullmatch(r"(.+?)\.\.(.+?)(:log|:int)?", word)):
        low, high = number(parts[1], "--factor"), number(parts[2], "--factor")
        if parts[3] == ":int" and (low % 1 or high % 1):
            raise ValueError(f"--factor {word} must have whole numbers at its ends")
        if parts[3]:
            return Log(low, high) if parts[3] == ":log" else Integer(int(low), int(high))
        return low, high
    levels = [level.strip() for level in word.split(",")]
    if are_choices or not all(map(_is_number, levels)):
        return levels
    return list(map(float, levels))


def _is_number(word: str) -> bool:
    return word.isascii() and "," not in word and bool(NUMBER.fullmatch(word))


def _once(items: Iterable[tuple[Any, Any]], option: str) -> dict[Any, Any]:
    found = {}
    for key, value in items:
        if key in found:
            raise ValueError(f"{option} is given twice for {''.join(key)!r}")
        found[key] = value
    return found
