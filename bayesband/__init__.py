"""Bayesian decisions over sets: a posterior, an acquisition and a combinatorial oracle."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so `bayesband --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.3.0"
