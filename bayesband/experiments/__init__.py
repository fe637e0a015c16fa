"""Simulation and its results."""
