"""Solvers that turn one score per arm into the best feasible action."""
