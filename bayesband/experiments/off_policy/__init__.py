"""Off-policy evaluation from a log with propensities."""
