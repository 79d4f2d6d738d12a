"""Which imputed cells to accept at a precision that the reader picks, and estimates of means and shares."""

from points_jax.errors import InputError
from points_jax.report.context import RunContext
from points_jax.report.markup import Markup, join_markup, make_table, make_tag, shorten_text
from points_jax.report.review import render_step
from points_jax.tables.decisions.acceptance import Acceptance
from points_jax.tables.decisions.estimation import has_classes
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.formatting import format_interval
from points_jax.tables.result import TableResult

# The style sheet has a rule for each, which shows the elements of the chosen one without a script.
PRECISIONS, _DEFAULT_PRECISION = (0.8, 0.9, 0.95, 0.99), 0.9
_REVIEW_TEXT = "The completed table marks accepted values in a column NAME_accepted. A file lists the others."
_MAX_VISIBLE_CLASSES, _MAX_CLASSES = 5, 50


def render_precision_picker(context: RunContext) -> Markup:
    """Renders a radio button for each precision, and the steps of a review at the chosen one."""
    buttons, steps = [], []
    for precision in PRECISIONS:
        checked = {"checked": ""} if precision == _DEFAULT_PRECISION else {}
        button = make_tag("input", type="radio", name="precision", value=f"{100 * precision:.0f}", **checked)
        buttons.append(make_tag("label", button, f" {precision:.0%}"))
        step = render_step(context.make_step("review", precision), "Write the right values under “answer” in")
        steps.append(make_tag("div", step, class_=f"choice {_get_style(precision)}"))
    legend = make_tag("legend", "How many of the values that you use unchecked must be right?")
    review = make_tag(
        "details",
        make_tag("summary", "How to accept those values, and review the rest"),
        make_tag("p", _REVIEW_TEXT),
        *steps,
    )
    return make_tag("fieldset", legend, *buttons, review, id="precision")


def render_acceptance_advice(acceptances: list[Acceptance]) -> Markup:
    """Renders what to do at each precision. Only the chosen one is visible."""
    sentences = []
    for x in acceptances:
        text = f"For {x.precision:.0%} right, accept {x.accepted_count:,} and review {x.review_count:,}."
        if not x.accepted_count:
            remedy = x.needed_label_count and f", or label about {x.needed_label_count:,} more rows at random"
            text = f"For {x.precision:.0%} right, review all of them{remedy or ''}."
        sentences.append(make_tag("span", text, class_=f"choice {_get_style(x.precision)}"))
    return join_markup(*sentences)


def render_acceptance_table(encoder: ColumnEncoder, acceptances: list[Acceptance]) -> Markup:
    """Renders the threshold and the counts of each precision."""
    rows = []
    for x in acceptances:
        rule = "None."
        if x.accepted_count and isinstance(encoder, CategoricalEncoder):
            rule = f"At least {x.threshold:.1%} sure"
        elif x.accepted_count:
            rule = f"At most {x.threshold:.2g} expected errors in the tags"
        elif x.needed_label_count:
            rule += f" About {x.needed_label_count:,} more random labels would change that."
        precision = make_tag("span", f"{x.precision:.0%}", class_=_get_style(x.precision))
        rows.append([precision, rule, f"{x.accepted_count:,}", f"{x.review_count:,}"])
    table = make_table(
        ["Right", "Values to accept", "Accepted", "To review"], rows, text_column_count=2, class_="acceptance"
    )
    caption = f"Each row holds with {acceptances[0].confidence:.0%} confidence."
    return make_tag(
        "figure", make_tag("h3", "What can be used unchecked"), table, make_tag("figcaption", caption)
    )


def render_estimates(result: TableResult, encoder: ColumnEncoder) -> Markup:
    """Renders the column's mean, or its largest shares, over all nodes, if they can be estimated."""
    try:
        estimates = result.estimate_mean(encoder.name).sort_values("estimate", ascending=False, kind="stable")
    except InputError:
        return Markup()
    is_share = has_classes(encoder) or isinstance(encoder, BooleanEncoder)
    rows = []
    for label, row in estimates.dropna()[:_MAX_CLASSES].iterrows():
        label = encoder.classes[1] if isinstance(encoder, BooleanEncoder) else label
        values = row[["estimate", "low", "high"]]
        estimate, low, high = map("{:.1%}".format, values) if is_share else format_interval(*values)
        rows.append([shorten_text(label), estimate, f"{low} to {high}"])
    header = ["Value", "Share", "95% interval"] if is_share else ["Column", "Mean", "95% interval"]
    table = make_table(header, rows, _MAX_VISIBLE_CLASSES, class_="estimates")
    caption = "Use these for totals. Counting or adding the filled values would be biased."
    caption += f" These are the largest {_MAX_CLASSES}." * (len(estimates) > _MAX_CLASSES)
    title = make_tag("h3", f"Estimated over all {len(result.ids):,} rows")
    return make_tag("figure", title, table, make_tag("figcaption", caption)) if rows else Markup()


def _get_style(precision: float) -> str:
    return f"at-{100 * precision:.0f}"
