"""Constraints between columns: found in the observed rows, and enforced on imputed cells."""
