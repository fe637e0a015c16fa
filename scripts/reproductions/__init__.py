"""The published experiments, rerun. Run with scripts/reproduce."""
