"""Solvers that turn one score per arm into the best feasible action."""

from bayesband.oracles.base import Oracle
from bayesband.oracles.host import from_function

Oracle.from_function = staticmethod(from_function)
