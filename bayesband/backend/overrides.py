"""Finds a user's methods that planned steps would pass over."""

from __future__ import annotations

from bayesband.backend.saved.layouts import is_ours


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
