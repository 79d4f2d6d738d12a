"""Human review after a fit: which observed values to check, and which nodes to label next."""
