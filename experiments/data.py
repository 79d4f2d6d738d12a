"""The data set registry. To add one, decorate a function from a directory to a `Network` with `@dataset`."""

import collections
import dataclasses
import hashlib
import http.client
import pathlib
import pickle
import shutil
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import scipy.io
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from points_jax.errors import InputError
from points_jax.io.atomic import write_atomically

DIMENSIONS = 128
TIMEOUT_SECONDS = 60

_GITHUB = "https://raw.githubusercontent.com"
_GNN_BENCHMARK = f"{_GITHUB}/shchur/gnn-benchmark/1e72912a0810cdf27ae54fd589a3b43358a2b161/data/npz"
_AGC = f"{_GITHUB}/karenlatong/AGC-master/7425be3b6b9cc2b0adaf65b184f3cbb9beb1af7b"
_PLANETOID = f"{_GITHUB}/kimiyoung/planetoid/af6abf468a772cc055bec88c52e4d6f51b7c37e3/data"
_PUBMED_SHA256 = {
    "allx": "508e538e2abdccdd54c4d3e9f49d638b4af7107d85845f66ddea5a5152658b7e",
    "ally": "0c37bbe3b5014ec365e9d393cf4791925e5ed94fb194305d74f064a8d7b50f0e",
    "tx": "4eb5f5d0f30f26497eb0ac6ac9719d09c67e284f1ed0385c93f3ef27a671da3d",
    "ty": "ee2e0d4819d9fbcc403689c3bf2e49face401b605932f093bc58ab6461130fdd",
    "graph": "5b89f0036ca22909471f1e6558eb42fa06e0c730a577bde5b058b40638f81dc9",
    "test.index": "b101d421688bbaecbd82e8a18f1e282378d6830f3a37666f28ebc47f844341b5",
}


@dataclasses.dataclass(frozen=True)
class Network:
    """An attributed graph with a class label for each node.

    Attributes:
      edges: (node_count, node_count), which may be directed and weighted.
      term_weights: (node_count, term_count), the document-term matrix.
      labels: (node_count,).
    """

    edges: sparse.sparray
    term_weights: sparse.sparray | np.ndarray
    labels: np.ndarray

    def build_adjacency(self) -> sparse.csr_array:
        """Returns the symmetric 0/1 adjacency matrix, without self-loops."""
        upper = sparse.triu(sparse.csr_array(abs(self.edges) + abs(self.edges).T > 0), k=1)
        return sparse.csr_array(upper + upper.T, dtype=np.float32).sorted_indices()

    def compute_attributes(self) -> np.ndarray:
        """Returns the unit-norm term weights, reduced by SVD if they have more than `DIMENSIONS` columns."""
        term_weights = normalize(self.term_weights)
        if term_weights.shape[1] <= DIMENSIONS:
            return sparse.csr_array(term_weights).toarray()
        return TruncatedSVD(DIMENSIONS, n_iter=10, random_state=0).fit_transform(term_weights)


type Loader = Callable[[pathlib.Path], Network]


@dataclasses.dataclass(frozen=True)
class Dataset:
    title: str
    label_rate: float
    load: Loader


DATASETS: dict[str, Dataset] = {}


def dataset(title: str, label_rate: float = 0.1) -> Callable[[Loader], Loader]:
    """Registers a loader under its function name, without any `load_` prefix.

    Args:
      title: the name in tables and figures.
      label_rate: the fraction of nodes that train the classifier.
    """

    def register_dataset(load: Loader) -> Loader:
        DATASETS[load.__name__.removeprefix("load_")] = Dataset(title, label_rate, load)
        return load

    return register_dataset


@dataset("Citeseer")
def load_citeseer(directory: pathlib.Path) -> Network:
    sha256 = "280278b21b434c047922e8389518861416fb3ad39389c27865ff0e6bbb0aaab7"
    return _read_gnn_benchmark(fetch(f"{_GNN_BENCHMARK}/citeseer.npz", sha256, directory))


@dataset("Cora")
def load_cora(directory: pathlib.Path) -> Network:
    sha256 = "068e22d90c3849b4057dfb05851741428992af058efcd4e7ebb4186f3d581de2"
    return _read_gnn_benchmark(fetch(f"{_GNN_BENCHMARK}/cora.npz", sha256, directory))


@dataset("Wiki")
def load_wiki(directory: pathlib.Path) -> Network:
    sha256 = "1b59b0b19cbf398bbc5c1c940f3c262300bcd56dae04890094666f9d220533b3"
    file = scipy.io.loadmat(fetch(f"{_AGC}/wiki.mat", sha256, directory), spmatrix=False)
    return Network(file["W"], file["fea"], file["gnd"].ravel())


@dataset("Pubmed", label_rate=0.01)
def load_pubmed(directory: pathlib.Path) -> Network:
    paths = {
        part: fetch(f"{_PLANETOID}/ind.pubmed.{part}", sha256, directory)
        for part, sha256 in _PUBMED_SHA256.items()
    }
    test_indices = np.loadtxt(paths.pop("test.index"), dtype=int)
    parts = {part: load_pickled_arrays(path) for part, path in paths.items()}
    order = np.argsort(test_indices)  # row j of tx and ty is node test_indices[j]
    term_weights = sparse.csr_array(sparse.vstack([parts["allx"], parts["tx"][order]]))
    labels = np.vstack([parts["ally"], parts["ty"][order]]).argmax(axis=1)
    pairs = [(source, target) for source, targets in parts["graph"].items() for target in targets]
    return Network(links_from(pairs, len(labels)), term_weights, labels)


def links_from(pairs: Sequence[tuple[int, int]], node_count: int) -> sparse.coo_array:
    """Converts (source, target) pairs to a (node_count, node_count) matrix."""
    return sparse.coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))), shape=(node_count, node_count))


def fetch(url: str, sha256: str, folder: pathlib.Path) -> pathlib.Path:
    """Returns the path of `url`'s file in the directory `folder`, and downloads it if it is absent.

    Raises:
      InputError: if the download fails, or the file's SHA-256 is not `sha256`.
    """
    path = folder / url.rpartition("/")[2]
    if path.exists():
        if _compute_sha256(path) != sha256:
            raise InputError(f"{path} is not the published file (wrong SHA-256). Remove it and run again.")
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            with (
                urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
                temporary_path.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
            if _compute_sha256(temporary_path) != sha256:
                raise InputError(f"{url} arrived truncated or modified (wrong SHA-256). Try again.")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url} into {folder}: {error}. Set --data_dir to a directory with the file."
        ) from error
    return path


def _compute_sha256(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_gnn_benchmark(path: pathlib.Path) -> Network:
    with np.load(path) as file:
        edges, counts = (
            sparse.csr_array(
                (file[f"{name}_data"], file[f"{name}_indices"], file[f"{name}_indptr"]), file[f"{name}_shape"]
            )
            for name in ("adj", "attr")
        )
        return Network(edges, TfidfTransformer().fit_transform(counts), file["class_names"][file["labels"]])


class _ArrayUnpickler(pickle.Unpickler):
    ALLOWED_GLOBALS: ClassVar[dict[tuple[str, str], Any]] = {
        ("__builtin__", "list"): list,
        ("collections", "defaultdict"): collections.defaultdict,
        ("numpy", "dtype"): np.dtype,
        ("numpy", "ndarray"): np.ndarray,
        ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
        ("scipy.sparse.csr", "csr_matrix"): sparse.csr_matrix,
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self.ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not an array or a container")
        return self.ALLOWED_GLOBALS[module, name]


def load_pickled_arrays(path: pathlib.Path) -> Any:
    """Reads a Python 2 pickle whose hash is verified, and rejects all types but arrays and containers."""
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()
