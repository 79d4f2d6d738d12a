"""Decisions on a completed table: which imputed cells to accept, and estimates of means and shares."""
