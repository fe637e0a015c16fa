"""Simulation and its results."""

from bayesband.experiments import bounds as bounds
