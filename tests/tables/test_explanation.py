"""The known rows behind a prediction."""

import numpy as np
import pytest

import points_jax as pj
from points_jax.errors import InputError


def test_evidence_is_observed_cells_of_the_column_by_descending_weight(fitted, example):
    for node_id in fitted.ids[~fitted.known][:10]:
        evidence = fitted.explain(node_id, "age", count=100)
        assert evidence["value"].tolist() == example.table["age"].dropna()[evidence["id"]].tolist()
        assert evidence["weight"].is_monotonic_decreasing
        np.testing.assert_allclose(evidence["weight"].sum(), 1)
        assert fitted.explain(node_id, "age").equals(evidence[:5])


def test_evidence_agrees_with_the_imputed_class(fitted):
    ids = fitted.ids[~fitted.known][:40]
    votes = [fitted.explain(x, "interest", 32).groupby("value")["weight"].sum().idxmax() for x in ids]
    assert (fitted.completed["interest"][ids] == votes).mean() >= 0.85


def test_known_node_and_its_copies_are_not_its_evidence(example):
    embeddings, (node_id, copy_id) = example.embeddings.copy(), example.table.index[:2]
    embeddings.loc[copy_id] = embeddings.loc[node_id]
    result = pj.fuse_tables(embeddings, example.table[["sessions"]])
    assert {node_id, copy_id}.isdisjoint(result.explain(node_id, "sessions", 100)["id"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nobody", "age"), "No node has"),
        (("u00001", "agee"), "not a fused column"),
        (("u00001", "age", 0), "count"),
    ],
)
def test_invalid_arguments_are_rejected(fitted, arguments, message):
    with pytest.raises(InputError, match=message):
        fitted.explain(*arguments)


def test_new_nodes_cannot_be_explained(fitted, example):
    result = pj.predict_tables(fitted.model, example.new_embeddings)
    with pytest.raises(InputError, match="fuse_tables"):
        result.explain(result.ids[0], "age")
