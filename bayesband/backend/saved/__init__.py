"""Saved objects: one safetensors file of arrays, described by JSON. Nothing is pickled."""
