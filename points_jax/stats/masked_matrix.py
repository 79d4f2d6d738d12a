"""A matrix of which only some entries are observed."""

from typing import Annotated, NamedTuple

from points_jax.runtime.arrays import Array
from points_jax.serialization.records import StoredAs


class MaskedMatrix(NamedTuple):
    """(n, m) `values`, valid only where the bool `mask` is set. It is (n, m), or (n, 1) for whole rows."""

    values: Annotated[Array, StoredAs("completed")]
    mask: Annotated[Array, StoredAs("given")]
