"""Rules that turn a posterior into one score per arm."""
