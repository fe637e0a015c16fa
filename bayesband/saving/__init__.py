"""The saved format: files with no pickle."""
