"""Posteriors over arms whose means depend on a user's context."""
