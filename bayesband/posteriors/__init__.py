"""Beliefs about the arms' means."""
