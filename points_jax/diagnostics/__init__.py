"""Held-out scores, covariate shift, the applicability domain, and each node's expected error."""
