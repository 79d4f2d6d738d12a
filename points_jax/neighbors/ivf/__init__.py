"""Approximate k-nearest-neighbor search with an inverted file (IVF) index."""
