"""Learners: objects with `ask` and `tell`."""
