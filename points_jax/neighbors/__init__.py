"""Exact and approximate k-nearest-neighbor search, and diffusion on the neighbor graph."""
