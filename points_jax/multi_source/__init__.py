"""Several embedding sources: a model for each, the blend of their predictions, and their merged space."""
