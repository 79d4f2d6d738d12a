import hashlib
import http.server
import pathlib
import pickle
import threading

import numpy as np
import pytest
from scipy import sparse

from experiments import data
from points_jax.errors import InputError

CONTENT = b"published bytes"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
DATA_DIRECTORY = pathlib.Path(__file__).parents[3] / "shared" / "data" / "upstream"
PUBLISHED_COUNTS = {  # nodes, edges, terms, classes
    "citeseer": (3312, 4536, 3703, 6),
    "cora": (2708, 5278, 1433, 7),
    "wiki": (2405, 11596, 4973, 17),
    "pubmed": (19717, 44324, 500, 3),
}


class FileHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = {"/good.npz": CONTENT, "/changed.npz": CONTENT.upper(), "/truncated.npz": CONTENT[:5]}.get(
            self.path
        )
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        """Suppresses the request log."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_fetch_downloads_a_file_once(server, tmp_path):
    for _ in range(2):
        path = data.fetch(f"{server.url}/good.npz", SHA256, tmp_path / "new")
        assert path.read_bytes() == CONTENT
    assert server.requests == ["/good.npz"]
    assert list(path.parent.iterdir()) == [tmp_path / "new" / "good.npz"]


@pytest.mark.parametrize(
    ("name", "cause"), [("changed", "SHA-256"), ("truncated", "truncated"), ("absent", "404")]
)
def test_failed_fetch_leaves_no_file(server, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        data.fetch(f"{server.url}/{name}.npz", SHA256, tmp_path)
    assert not list(tmp_path.iterdir())


def test_fetch_rejects_an_existing_file_with_another_hash_without_deleting_it(server, tmp_path):
    (tmp_path / "good.npz").write_bytes(b"unrelated")
    with pytest.raises(InputError, match="not the published file"):
        data.fetch(f"{server.url}/good.npz", SHA256, tmp_path)
    assert (tmp_path / "good.npz").read_bytes() == b"unrelated"


def test_unpickler_rejects_types_other_than_arrays_and_containers(tmp_path):
    path = tmp_path / "part"
    path.write_bytes(pickle.dumps(pathlib.PurePath("x")))
    with pytest.raises(pickle.UnpicklingError, match="not an array"):
        data.load_pickled_arrays(path)


def test_adjacency_is_symmetric_without_self_loops_or_duplicates():
    edges = data.links_from([(0, 1), (0, 1), (1, 0), (2, 1), (2, 2)], node_count=4)
    adjacency = data.Network(edges, np.eye(4), np.arange(4)).build_adjacency()
    np.testing.assert_array_equal(adjacency.toarray(), [[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0] * 4])


@pytest.mark.parametrize("term_count", [10, 200])
def test_attributes_preserve_cosine_similarities(term_count):
    counts = np.random.default_rng(0).random((130, 5)) @ np.random.default_rng(1).random((5, term_count))
    attributes = data.Network(sparse.eye_array(130), counts, np.arange(130)).compute_attributes()
    unit_rows = counts / np.linalg.norm(counts, axis=1, keepdims=True)
    assert attributes.shape == (130, min(term_count, 128))
    np.testing.assert_allclose(attributes @ attributes.T, unit_rows @ unit_rows.T, atol=1e-6)


@pytest.fixture(scope="module", params=PUBLISHED_COUNTS)
def published_dataset(request):
    if not DATA_DIRECTORY.exists():
        pytest.skip(f"the published data sets are not in {DATA_DIRECTORY}")
    return request.param, data.DATASETS[request.param].load(DATA_DIRECTORY)


def test_published_dataset_has_the_expected_counts(published_dataset):
    name, network = published_dataset
    edge_count, term_count = network.build_adjacency().nnz // 2, network.term_weights.shape[1]
    assert (len(network.labels), edge_count, term_count, len(set(network.labels))) == PUBLISHED_COUNTS[name]


def test_published_labels_align_with_the_edges(published_dataset):
    """Planetoid stores the last 1,000 nodes out of order; if misaligned, they would lose their homophily."""
    _, network = published_dataset
    sources, targets = network.build_adjacency().nonzero()
    last_mask = sources >= len(network.labels) - 1000
    assert np.mean(network.labels[sources[last_mask]] == network.labels[targets[last_mask]]) > 0.55
