"""Held-out evaluation of a fit: column scores, learning curves, and the gain on a downstream label."""
