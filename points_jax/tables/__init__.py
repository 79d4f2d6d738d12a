"""Tables of mixed columns: joined to embeddings by id, encoded as features, and imputed."""

from points_jax.tables.pipeline import fuse_tables
from points_jax.tables.prediction import predict_tables
from points_jax.tables.result import TableResult

__all__ = ["TableResult", "fuse_tables", "predict_tables"]
