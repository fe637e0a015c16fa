"""Posteriors from Pyro models. The posteriors' own modules load without Pyro."""

import importlib
import sys

from torch.distributions import Distribution


def import_pyro() -> None:
    """Call before importing a module that needs Pyro, whose import turns torch's validation on."""
    is_new, validates = "pyro" not in sys.modules, Distribution._validate_args
    importlib.import_module("pyro")
    if is_new:
        Distribution.set_default_validate_args(validates)
