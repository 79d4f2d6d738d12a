"""A synthetic dataset of an app's users: embeddings for all, a noisy table for some, and the ground truth."""

import dataclasses
import hashlib
import pathlib
import shlex
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

from points_jax.cli import options
from points_jax.errors import InputError
from points_jax.io import atomic
from points_jax.io.write import write_frame
from points_jax.tables import TableResult, fuse_tables
from points_jax.tables.encoders.base import ImputableEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.formatting import format_number, format_text_table

_WORDS_BY_INTEREST = {
    "music": "playlist concert guitar album vinyl lyrics",
    "sport": "match league running score workout coach",
    "games": "quest console level puzzle arcade multiplayer",
    "food": "recipe baking spices dinner kitchen vegan",
    "travel": "flight hostel beach hiking passport itinerary",
    "books": "novel author chapter library poetry reading",
}
_COMMON_WORDS = "great app love really easy slow useful daily friends update better found"
_INPUT_FILES = ("users.emb", "users.csv", "new_users.emb", "truth.csv")
_OUTPUT_FILES = {
    "-o": "fused.parquet",
    "--completed": "completed.csv",
    "--suspects": "suspects.csv",
    "--suggest": "form.csv",
    "--report": "report.html",
    "--model": "model.npz",
}
_CHECKSUM_FILE = ".points-demo.sha256"
_LABELING_BUDGET = 50


@dataclasses.dataclass(frozen=True)
class Example:
    """The synthetic dataset. Every frame is indexed by user id."""

    embeddings: pd.DataFrame
    table: pd.DataFrame  # a shuffled subset of the users, with missing values
    truth: pd.DataFrame
    new_embeddings: pd.DataFrame  # embeddings of users who are not in `embeddings`


def make_example(user_count: int = 2_000, width: int = 32, known_fraction: float = 0.4) -> Example:
    """Generates clustered users, whose embeddings and attributes are noisy functions of 6 latent factors."""
    rng = np.random.default_rng(0)
    total_count = user_count + user_count // 10
    cluster_count = max(len(_WORDS_BY_INTEREST), user_count // 60)
    clusters = rng.integers(cluster_count, size=total_count)
    factors = rng.normal(size=(cluster_count, 6))[clusters] + 0.5 * rng.normal(size=(total_count, 6))
    vectors = np.tanh(factors @ rng.normal(size=(6, width)) / 2)
    vectors += 0.3 * rng.normal(size=vectors.shape)

    def sample_trait(factor_index: int, noise: float) -> np.ndarray:
        """Sums a latent factor, a per-cluster effect and Gaussian noise."""
        cluster_effects = rng.normal(size=cluster_count)[clusters]
        return 0.6 * factors[:, factor_index] + 0.6 * cluster_effects + noise * rng.normal(size=total_count)

    names = np.array(list(_WORDS_BY_INTEREST))
    noise_mask = rng.random(total_count) < 0.2
    interests = names[np.where(noise_mask, rng.integers(len(names), size=total_count), clusters % len(names))]
    activity, tenure = sample_trait(0, 0.5), sample_trait(1, 0.8)
    days = np.clip(900 + 250 * tenure, 0, None).astype(int)
    vocabularies = {name: f"{words} {_COMMON_WORDS}".split() for name, words in _WORDS_BY_INTEREST.items()}
    columns = {
        "age": np.clip(36 + 8 * sample_trait(2, 0.5), 16, 85).round().astype(int),
        "sessions": rng.poisson(np.exp(3 + 1.2 * activity)),
        "interest": interests,
        "joined": (np.datetime64("2025-06-30") - days.astype("timedelta64[D]")).astype(str),
        "subscriber": activity + 0.3 * rng.logistic(size=total_count) > 0.5,
        "lucky_number": rng.integers(1, 100, size=total_count),
        "review": [" ".join(rng.choice(vocabularies[name], rng.integers(5, 12))) for name in interests],
    }
    truth = pd.DataFrame(columns, pd.Index([f"u{index:05}" for index in range(total_count)], name="user"))
    embeddings = pd.DataFrame(vectors.round(4).astype(np.float32), truth.index).add_prefix("v")
    table = truth.iloc[rng.permutation(user_count)[: round(known_fraction * user_count)]].convert_dtypes()
    for name, missing_fraction in {"age": 0.1, "review": 0.3}.items():
        table[name] = table[name].mask(rng.random(len(table)) < missing_fraction)
    return Example(embeddings[:user_count], table, truth[:user_count], embeddings[user_count:])


def inject_errors(example: Example) -> Example:
    """Injects four data-entry errors: two digit transpositions, extra zeros, and a wrong decade."""
    table = example.table.copy()
    young_ids = table.index[table["age"].isin([17, 18, 19, 28, 29])][:2]
    table.loc[young_ids, "age"] = table.loc[young_ids, "age"].astype(str).str[::-1].astype(int)
    first_id, second_id = table.index[-2:]
    table.loc[first_id, "sessions"] = 10_000 * (1 + table.loc[first_id, "sessions"])
    table.loc[second_id, "joined"] = table.loc[second_id, "joined"].replace("202", "201", 1)
    return dataclasses.replace(example, table=table)


def write_example(example: Example, directory: pathlib.Path) -> None:
    """Writes the four frames of `example` into `directory`."""
    frames = (example.embeddings, example.table, example.new_embeddings, example.truth)
    for name, frame in zip(_INPUT_FILES, frames, strict=True):
        write_frame(frame, directory / name)


def run_demo(directory: pathlib.Path, run_fuse: Callable[[options.Request], TableResult]) -> None:
    """Writes the example into `directory`, fuses it with `run_fuse`, and prints its scores.

    An existing file is overwritten only if its checksum shows that an earlier demo wrote it.
    """
    paths = [directory / name for name in (*_INPUT_FILES, *_OUTPUT_FILES.values())]
    checksum_path, remedy = directory / _CHECKSUM_FILE, "Name another directory: points demo DIRECTORY."
    checksums = checksum_path.read_text().splitlines() if checksum_path.is_file() else []
    for path in paths:
        is_demo_file = path.is_file() and _compute_checksum(path) in checksums
        if path.is_symlink() or (path.exists() and not is_demo_file):
            raise InputError(f"The demo would replace your {path}. {remedy}")
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. {remedy}")
    directory.mkdir(parents=True, exist_ok=True)
    example = inject_errors(make_example())
    outputs = [word for flag, name in _OUTPUT_FILES.items() for word in (flag, str(directory / name))]
    argv = ["fuse", str(paths[0]), str(paths[1]), *outputs, "--budget", str(_LABELING_BUDGET)]
    request = options.parse_arguments(argv)
    assert isinstance(request, options.Request)
    try:
        write_example(example, directory)
        print(f"Generated {len(example.truth):,} synthetic users. Running:\n", file=sys.stderr)
        print(f"  points {shlex.join(argv)}\n", file=sys.stderr)
        result = run_fuse(request)
    finally:
        with atomic.write_atomically(checksum_path) as temp_path:
            temp_path.write_text("".join(f"{_compute_checksum(path)}\n" for path in paths if path.is_file()))
    print(f"\n{_compare_with_baselines(example, result)}\n{_simulate_review(example, result)}")


def _compute_checksum(path: pathlib.Path) -> str:
    """Returns the line that `sha256sum` prints for `path`."""
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}"


def _compare_with_baselines(example: Example, result: TableResult) -> str:
    """Tabulates the scores on the unknown users, beside those of three scikit-learn regressors."""
    from sklearn.dummy import DummyRegressor
    from sklearn.linear_model import RidgeCV
    from sklearn.neighbors import KNeighborsRegressor

    baselines = [DummyRegressor(), RidgeCV(alphas=np.logspace(-2, 3, 11)), KNeighborsRegressor(10)]
    unknown_mask = ~result.known.to_numpy()
    rows = [["column", "metric", "points", "mean", "ridge", "10-NN"]]
    for encoder in _get_imputable_encoders(result):
        features = encoder.encode(result.cells[encoder.name])
        observed_mask = ~np.isnan(features[:, 0])
        predictions = [encoder.encode(result.completed[encoder.name][unknown_mask])]
        for baseline in baselines:
            baseline.fit(result.vectors[result.node_indices[observed_mask]], features[observed_mask])
            predictions.append(baseline.predict(result.vectors[unknown_mask]).reshape(predictions[0].shape))
        metric = "R² of the log" if encoder.description.startswith("heavy") else "R²"
        metric = "accuracy" if isinstance(encoder, CategoricalEncoder) else metric
        scores = (format_number(_compute_score(encoder, example.truth[unknown_mask], x)) for x in predictions)
        rows.append([encoder.name, metric, *scores])
    title = f"Scores against the ground truth for the {unknown_mask.sum():,} users with no row:"
    return "\n".join([title, *format_text_table(rows, left_aligned_count=2)])


def _simulate_review(example: Example, result: TableResult) -> str:
    """Corrects the suspects and labels the suggested users from the ground truth, then refits."""
    table, truth, suspects = example.table.copy(), example.truth, result.suspects()
    error_mask = table.ne(truth.loc[table.index]).fillna(False)
    detected_count = 0
    for user, name in zip(suspects["id"], suspects["column"], strict=True):
        detected_count += error_mask.loc[user, name]
        table.loc[user, name] = truth.loc[user, name]
    refit = fuse_tables(example.embeddings, pd.concat([table, truth.loc[result.suggest(_LABELING_BUDGET)]]))
    unknown_mask, encoders = ~refit.known.to_numpy(), _get_imputable_encoders(result)
    before, after = (
        np.mean([_compute_score(x, truth[unknown_mask], x.encode(imputed[x.name])) for x in encoders])
        for imputed in (result.completed[unknown_mask], refit.completed[unknown_mask])
    )
    return (
        f"Errors injected into users.csv: {error_mask.sum().sum()}, of which {detected_count} are among the "
        f"{len(suspects)} suspects. Most others are interests that were drawn at random.\nWith those "
        f"corrected and the {_LABELING_BUDGET} suggested users labeled, "
        f"the mean score goes from {before:.3f} to {after:.3f}."
    )


def _get_imputable_encoders(result: TableResult) -> list[ImputableEncoder]:
    """Returns the encoders of the columns that `result` imputes."""
    return [encoder for encoder in result.schema.encoders if isinstance(encoder, ImputableEncoder)]


def _compute_score(encoder: ImputableEncoder, truth: pd.DataFrame, predictions: np.ndarray) -> float:
    """Computes the accuracy of encoded `predictions`, or their R² relative to the observed mean."""
    targets = encoder.encode(truth[encoder.name])
    if isinstance(encoder, CategoricalEncoder):
        true_codes = encoder.to_class_scores(targets).argmax(1)
        return (encoder.to_class_scores(predictions).argmax(1) == true_codes).mean()
    return 1 - np.square(predictions - targets).sum() / np.square(encoder.center - targets).sum()
