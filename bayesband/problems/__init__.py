"""Worlds in which to simulate policies."""

from bayesband.problems.base import Problem
from bayesband.problems.independent import Bernoulli, Gaussian, Uniform
from bayesband.problems.ranking import Ranking
from bayesband.problems.ratings import Ratings
from bayesband.problems.replay import Replay

__all__ = ["Bernoulli", "Gaussian", "Problem", "Ranking", "Ratings", "Replay", "Uniform"]
