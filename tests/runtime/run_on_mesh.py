"""Fuses over every device that JAX has, and saves the results. `test_mesh.py` runs it in subprocesses."""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import points_jax as pj
from points_jax.neighbors.search import build_knn_graph
from points_jax.runtime.arrays import is_row_sharded, pad_rows
from points_jax.runtime.selection import select_backend
from tests import cases

NODE_COUNT = 499  # which no number of devices divides
EMBEDDINGS, TRUTH, _ = cases.make_clustered_data(0, NODE_COUNT)
ATTRIBUTES = cases.mask_rows(TRUTH, cases.make_alternating_mask(NODE_COUNT))
NEW_EMBEDDINGS = EMBEDDINGS[:5] + 0.1
SOURCES = {"all": EMBEDDINGS, "noise": np.random.default_rng(0).normal(size=EMBEDDINGS.shape)}
SEARCH_POINTS, K = cases.make_clustered_data(0, 20_001)[0].astype(np.float32), 6


def search_approximately(mesh):
    backend = select_backend(mesh=mesh)
    points = backend.shard_rows(pad_rows(SEARCH_POINTS, backend.get_bucket_size(len(SEARCH_POINTS))))
    neighbors, state = build_knn_graph(backend, points, len(SEARCH_POINTS), K, exact=False)
    assert len(neighbors.indices.addressable_shards[0].data) == len(points) // jax.device_count()
    return {"recall": state.recall, "indices": backend.to_host(neighbors.indices)}


def main(output_path, methods, address=None, process_index=None):
    if address:
        jax.distributed.initialize(address, 2, int(process_index), coordinator_bind_address=address)
    mesh, outputs = jax.make_mesh((jax.device_count(),), ("devices",)), {}
    for method in methods.split(","):
        result = pj.fuse(EMBEDDINGS, ATTRIBUTES, method=method, mesh=mesh)
        tables = list(filter(is_row_sharded, jax.tree.leaves(result.model.predictor, is_row_sharded)))
        assert tables
        for array in (result.fused, result.attributes, *jax.tree.leaves(tables)):
            assert len(array.addressable_shards[0].data) == -(-NODE_COUNT // jax.device_count())
        for name in ("fused", "attributes"):
            outputs[f"{method} {name}"] = multihost_utils.process_allgather(getattr(result, name), tiled=True)
        if method == "auto":
            outputs["r2"] = result.report.r2
        if method == "light" or (method == "auto" and not address):
            outputs[f"{method} predicted"] = result.model.predict(NEW_EMBEDDINGS).fused
    if not address:
        outputs["sources"] = pj.fuse(SOURCES, ATTRIBUTES, mesh=mesh).fused
    np.savez(output_path, **outputs, **search_approximately(mesh))


if __name__ == "__main__":
    main(*sys.argv[1:])
