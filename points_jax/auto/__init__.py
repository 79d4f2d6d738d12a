"""The default method: imputation by a cross-validated stacked ensemble, then fusion on a joint graph."""
