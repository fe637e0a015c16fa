"""Posteriors over the arms' means."""

from bayesband.posteriors.base import Posterior
from bayesband.posteriors.plain import from_model

Posterior.from_model = staticmethod(from_model)
