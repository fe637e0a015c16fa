"""Plays the shards of a study on executors, with checkpoints."""
