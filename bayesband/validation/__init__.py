"""Checks users' input, and matches it by label."""
