"""Conformance checks that every part passes, yours included.

Each raises `AssertionError` with the broken promise. The random ones are seeded, and would wrongly
fail a correct part under fewer than one seed in ten thousand.
"""

from bayesband.testing.suites import (
    check_acquisition,
    check_learner,
    check_oracle,
    check_policy,
    check_posterior,
    check_problem,
)

__all__ = [
    "check_acquisition",
    "check_learner",
    "check_oracle",
    "check_policy",
    "check_posterior",
    "check_problem",
]
