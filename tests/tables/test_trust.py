"""Imputed values are trusted only inside the validation set's distribution."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from tests import cases
from tests.cases import DIMENSION_COUNT, NODE_COUNT

EMBEDDINGS, _, CLUSTERS = cases.make_clustered_data(3)
RNG = np.random.default_rng(0)
TRUTH = pd.DataFrame(
    {
        "size": 2 * EMBEDDINGS[:, 0] - EMBEDDINGS[:, 1] + RNG.normal(0, 0.3, NODE_COUNT),
        "color": np.array(["red", "green", "blue"])[CLUSTERS % 3],
    }
).rename(index="n{}".format)
KNOWN_MASK = cases.make_alternating_mask()
OUTLIER_MASK = np.arange(NODE_COUNT) >= 440


def to_frame(embeddings, prefix=""):
    return pd.DataFrame(embeddings, prefix + TRUTH.index)


def fuse_with_intervals(embeddings=EMBEDDINGS, table=TRUTH[KNOWN_MASK]):
    return pj.fuse_tables(to_frame(embeddings), table, intervals=True)


@pytest.fixture(scope="module")
def baseline():
    return fuse_with_intervals()


def assert_falls_back_to_marginal(rows):
    """Asserts that `rows` are untrusted, and have about the marginal distribution."""
    sizes = TRUTH["size"][KNOWN_MASK]
    majority_rate = TRUTH["color"][KNOWN_MASK].value_counts(normalize=True).max()
    assert not rows["trusted"].any()
    assert (rows["size"] - sizes.mean()).abs().max() < 0.3 * sizes.std()
    assert (rows["size_high"] - rows["size_low"]).min() > 3 * sizes.std()
    assert rows["color_probability"].max() < majority_rate + 0.1


def test_representative_sample_is_trusted(baseline):
    trusted = baseline.completed["trusted"]
    assert trusted[KNOWN_MASK].all()
    assert trusted[~KNOWN_MASK].mean() >= 0.97


def test_summary_counts_the_trusted_rows(baseline):
    assert f"Trusted rows: {baseline.completed['trusted'].sum()} of 500." in str(baseline)


@pytest.mark.parametrize("distance", [25, 1e6])
def test_distant_cluster_falls_back_to_the_mean_in_fit_and_prediction(distance, baseline):
    shifted = EMBEDDINGS + distance * OUTLIER_MASK[:, None]
    fitted = fuse_with_intervals(shifted, TRUTH[KNOWN_MASK & ~OUTLIER_MASK])
    for rows in (
        fitted.completed,
        pj.predict_tables(baseline.model, to_frame(shifted, "new"), intervals=True).completed,
    ):
        assert_falls_back_to_marginal(rows[OUTLIER_MASK])
        assert rows["trusted"][~OUTLIER_MASK].mean() > 0.9
    assert "are unlike the known rows" in str(fitted)


def test_zero_vectors_count_as_missing_in_fit_and_prediction(baseline):
    zeroed = EMBEDDINGS * ~OUTLIER_MASK[:, None]
    rows = fuse_with_intervals(zeroed).completed
    assert_falls_back_to_marginal(rows[OUTLIER_MASK & ~KNOWN_MASK])
    assert TRUTH["size"].between(rows["size_low"], rows["size_high"])[OUTLIER_MASK & ~KNOWN_MASK].mean() > 0.8
    pd.testing.assert_frame_equal(rows[KNOWN_MASK][list(TRUTH)], TRUTH[KNOWN_MASK], check_names=False)
    assert_falls_back_to_marginal(
        pj.predict_tables(baseline.model, to_frame(zeroed, "new"), intervals=True).completed[OUTLIER_MASK]
    )


def test_zero_vectors_get_the_mean_of_known_zero_vectors():
    truth = TRUTH.assign(size=np.where(OUTLIER_MASK, 30 + RNG.normal(size=NODE_COUNT), TRUTH["size"]))
    result = fuse_with_intervals(EMBEDDINGS * ~OUTLIER_MASK[:, None], truth[KNOWN_MASK])
    rows = result.completed[OUTLIER_MASK & ~KNOWN_MASK]
    assert (rows["size"] - 30).abs().max() < 2


def test_zero_vector_is_valid_among_one_hot_embeddings():
    one_hot = np.eye(DIMENSION_COUNT + 1)[CLUSTERS % (DIMENSION_COUNT + 1), :-1]
    assert fuse_with_intervals(one_hot).completed["trusted"].mean() > 0.97


def test_unlabeled_class_rarely_gets_a_confident_trusted_label():
    unlabeled_mask = CLUSTERS <= 1
    rows = fuse_with_intervals(table=TRUTH[KNOWN_MASK & ~unlabeled_mask]).completed
    confident_mask = rows["trusted"] & (rows["color_probability"] > 0.8)
    assert confident_mask[unlabeled_mask].mean() < 0.15
    assert confident_mask[~unlabeled_mask & ~KNOWN_MASK].mean() > 0.4


@pytest.mark.parametrize(
    "table", [TRUTH, TRUTH.assign(size=TRUTH["size"].where(np.arange(NODE_COUNT) % 3 > 0))]
)
def test_fitted_nodes_passed_again_get_the_same_cells(table):
    embeddings = EMBEDDINGS.copy()
    embeddings[1:40:4] = embeddings[3:42:4]  # identical unknown nodes
    fitted = fuse_with_intervals(embeddings, table[KNOWN_MASK])
    again = pj.predict_tables(fitted.model, to_frame(embeddings), table[KNOWN_MASK]).completed
    pd.testing.assert_frame_equal(again, fitted.completed[list(again)], atol=0.005)


def test_selective_batch_changes_only_the_trust(baseline):
    new_nodes = to_frame(EMBEDDINGS + RNG.normal(0, 0.7, EMBEDDINGS.shape), "new")
    whole = pj.predict_tables(baseline.model, new_nodes, intervals=True)
    ids = whole.embeddings.pow(2).sum(axis=1).nlargest(25).index
    selected = pj.predict_tables(baseline.model, new_nodes.loc[ids], intervals=True).completed
    expected = whole.completed.loc[ids]
    pd.testing.assert_frame_equal(
        selected.drop(columns="trusted"), expected.drop(columns="trusted"), atol=0.01
    )
    assert not selected["trusted"].any() and expected["trusted"].any()


def test_single_node_of_a_new_cluster_is_untrusted():
    rng = np.random.default_rng(0)
    clusters = np.arange(NODE_COUNT) % 10
    embeddings = to_frame(2 * np.eye(10, 20)[clusters] + rng.normal(0, 0.35, (NODE_COUNT, 20)))
    fitted_mask = (clusters < 9) & (np.arange(NODE_COUNT) < 400)
    table = pd.DataFrame({"cluster": [f"c{cluster}" for cluster in clusters]}, TRUTH.index)
    model = pj.fuse_tables(embeddings[fitted_mask], table[fitted_mask].sample(120, random_state=0)).model
    batches = (embeddings.iloc[start : start + 10] for start in range(400, NODE_COUNT, 10))
    trusted = pd.concat(pj.predict_tables(model, batch).trusted for batch in batches)
    assert trusted[clusters[400:] == 9].mean() <= 0.2
    assert trusted[clusters[400:] < 9].mean() >= 0.85


def test_unvalidated_column_is_never_trusted():
    result = fuse_with_intervals(table=TRUTH[EMBEDDINGS[:, 2] > np.median(EMBEDDINGS[:, 2])])
    assert set(result.columns["verdict"]) == {"cannot be validated"}
    assert not result.trusted[~result.known].any()


def test_column_observed_in_one_region_is_validated_separately():
    region_mask = EMBEDDINGS[:, 2] > np.median(EMBEDDINGS[:, 2])
    result = fuse_with_intervals(table=TRUTH.assign(size=TRUTH["size"].where(region_mask))[KNOWN_MASK])
    assert result.columns["verdict"].tolist() == ["cannot be validated", "well predicted"]
    assert "unlike those that lack it" in result.columns["note"]["size"]
    assert not result.completed["trusted"][~region_mask].any()


def test_values_missing_at_random_change_no_verdict():
    result = fuse_with_intervals(
        table=TRUTH.assign(size=TRUTH["size"].where(RNG.random(NODE_COUNT) < 0.6))[KNOWN_MASK]
    )
    assert result.columns["verdict"].tolist() == ["well predicted"] * 2
    assert result.completed["trusted"].mean() > 0.97


def test_trend_is_not_extrapolated_beyond_the_observed_region():
    coordinates = np.pad(RNG.uniform(0, 10, (NODE_COUNT, 2)), [(0, 0), (0, DIMENSION_COUNT - 2)])
    truth = TRUTH.assign(size=np.minimum(coordinates[:, 0], 2.5) + RNG.normal(0, 0.05, NODE_COUNT))
    region_mask, distant_mask = coordinates[:, 0] < 2.5, coordinates[:, 0] > 6
    for table in (truth[region_mask], truth.assign(size=truth["size"].where(region_mask))):
        result = fuse_with_intervals(coordinates, table)
        estimates = result.arrays.attributes[distant_mask, 0]  # standardized, and not clipped
        assert np.abs(estimates).mean() < 0.5
        assert not result.completed["trusted"][distant_mask].any()


@pytest.mark.parametrize("change", ["rotated", "stretched", "shrunk"])
def test_embeddings_from_another_space_are_untrusted(change, baseline):
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(DIMENSION_COUNT, DIMENSION_COUNT)))[0]
    variants = {"rotated": EMBEDDINGS @ rotation, "stretched": 3 * EMBEDDINGS + 1, "shrunk": EMBEDDINGS / 20}
    result = pj.predict_tables(baseline.model, to_frame(variants[change], "new"))
    assert result.completed["trusted"].mean() < 0.2
    assert set(result.columns["verdict"]) == {"cannot be validated"}
    assert "same training run" in str(result)
    assert "well predicted" not in str(result)


def test_many_rare_classes_do_not_degrade_the_ridge_baseline():
    rare_classes = np.argmax(EMBEDDINGS @ RNG.normal(size=(DIMENSION_COUNT, 100)), 1)
    attributes = np.hstack(
        [
            TRUTH[["size"]].where(RNG.random((NODE_COUNT, 1)) < 0.85),
            np.eye(100)[rare_classes][:, np.unique(rare_classes[KNOWN_MASK])],
        ]
    )
    report = pj.fuse(EMBEDDINGS, cases.mask_rows(attributes, KNOWN_MASK)).report
    assert report.columns[0].baselines["ridge"].r2 > 0.97


def test_summary_does_not_count_empty_rows():
    table = TRUTH[["size", "color"]].where(pd.Series(KNOWN_MASK, TRUTH.index), axis=0)
    known_count, unknown_count = KNOWN_MASK.sum(), (~KNOWN_MASK).sum()
    assert str(pj.fuse_tables(to_frame(EMBEDDINGS), table)).startswith(
        f"{known_count} of {len(table)} nodes have attributes. "
        f"Cells: {2 * known_count} given, {2 * unknown_count} imputed."
    )
