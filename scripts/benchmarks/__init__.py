"""Speed beside the fastest peers. Run with scripts/benchmark."""
