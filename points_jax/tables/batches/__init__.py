"""Batch correction of embeddings, before the fit and for new nodes."""
