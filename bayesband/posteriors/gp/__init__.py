"""Gaussian processes: over points, and as a posterior over a pool of them."""
