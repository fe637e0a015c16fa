"""Oracles that choose nodes: influence maximization and coverage."""
