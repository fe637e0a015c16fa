"""Worlds in which to simulate policies."""

from bayesband.problems.adaptive import Adaptive, AdaptiveCoverage
from bayesband.problems.adversarial import Adversarial
from bayesband.problems.base import Problem
from bayesband.problems.changing import Contextual, Drifting
from bayesband.problems.classification import Classification
from bayesband.problems.fixed_means import Bernoulli, Gaussian, Sampled, Uniform
from bayesband.problems.instances import (
    disjoint_actions,
    disjoint_paths,
    grid,
    grid_graph,
    linear,
    linear_grid,
    one_per_group,
    pricing,
    ray,
    star,
    two_level_ranking,
)
from bayesband.problems.networks import Coverage, Influence
from bayesband.problems.ranking import Ranking
from bayesband.problems.ratings import Ratings
from bayesband.problems.replay import Replay
from bayesband.problems.sensors import Sensors

__all__ = [
    "Adaptive",
    "AdaptiveCoverage",
    "Adversarial",
    "Bernoulli",
    "Classification",
    "Contextual",
    "Coverage",
    "Drifting",
    "Gaussian",
    "Influence",
    "Problem",
    "Ranking",
    "Ratings",
    "Replay",
    "Sampled",
    "Sensors",
    "Uniform",
    "disjoint_actions",
    "disjoint_paths",
    "grid",
    "grid_graph",
    "linear",
    "linear_grid",
    "one_per_group",
    "pricing",
    "ray",
    "star",
    "two_level_ranking",
]
