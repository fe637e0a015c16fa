"""Adaptive submodular maximization: episodes in which each pick is seen before the next."""
