"""The definitions of the terms on the page, for a reader who knows no machine learning."""

from points_jax.report.markup import Markup, join_markup, make_tag
from points_jax.tables import metrics

METRIC_DEFINITIONS = {
    metrics.R2: "The fraction of the differences between rows that the predictions explain.",
    metrics.ACCURACY: "The fraction of values that are right.",
    metrics.AUC: "How often a row with “true” is ranked above a row with “false”.",
    metrics.F1: "The overlap between the predicted tags and the true ones.",
}
_DEFINITIONS = {
    "Row, node": "One item with an id. A known row has at least one given value.",
    "Given, filled": "A given value comes from your table. A filled, or imputed, value is a prediction.",
    "Embedding": "A list of numbers that describes a row. Similar rows have similar embeddings.",
    "Held out": "A given value that is hidden and then predicted, to measure the errors.",
    "Trusted": "A row that resembles the known rows, so that the measured errors apply to it. Its values may "
    "still be wrong.",
    "Verdict": "How much better the predictions are than one constant answer. Even a “well predicted” column "
    "can have many wrong values.",
    "Score, ±": "A score of 1 is perfect. The figure after ± is its standard error, or typical uncertainty.",
    "95% interval": "A range that contains the true figure in 95% of cases.",
    "Weight": "A known row's part in the vote of the rows that are most similar to this one.",
    "Ridge regression, nearest neighbors": "Two standard methods: a weighted sum of an embedding's numbers, "
    "and the average of the most similar known rows.",
    "Fusion": "New embeddings that combine the old ones with the table, for use in other programs.",
}


def render_terms() -> Markup:
    """Renders every definition."""
    definitions = _DEFINITIONS | {
        name[0].upper() + name[1:]: text for name, text in METRIC_DEFINITIONS.items()
    }
    return make_tag(
        "dl", *(join_markup(make_tag("dt", x), make_tag("dd", text)) for x, text in definitions.items())
    )
