import numpy as np
import pytest
from scipy import sparse

from experiments.data import Network


@pytest.fixture(scope="session")
def planted_network():
    """Three planted communities, in both the edges and the terms. The last node is isolated."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat([0, 1, 2], 50))
    edges = rng.random((150, 150)) < np.where(labels[:, None] == labels, 0.08, 0.002)
    edges[-1] = edges[:, -1] = False
    term_counts = rng.poisson(np.where(np.arange(140) % 3 == labels[:, None], 0.6, 0.2))
    return Network(
        sparse.csr_array(edges, dtype=float), sparse.csr_array(term_counts), np.array(list("abc"))[labels]
    )
