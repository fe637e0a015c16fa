"""Bayesian optimization in the terms of the user: named inputs, tables and ranges."""
