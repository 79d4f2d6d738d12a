"""Exact k-nearest-neighbor search. Every implementation returns the same neighbors."""
