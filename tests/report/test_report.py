"""The HTML report, loaded in Chromium."""

import dataclasses
import datetime
import shutil

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax import report
from points_jax.report import charts, columns, map_script, markup, node_map
from points_jax.report.context import RunContext
from points_jax.tables.decisions.expected_errors import compute_expected_errors
from points_jax.tables.encoders.detection import fit_encoder
from points_jax.tables.evaluation import label_evaluation
from points_jax.tables.evaluation.learning_curve import LearningCurve, compute_learning_curves

SCRIPT_PAYLOAD = "<script>document.title='run'</script>"
IMAGE_PAYLOAD = "\"'><img/src=x/onerror=document.title='run'>"
DISABLED_FEATURES = "gpu background-networking component-update sync quic"


@pytest.fixture(scope="module")
def result(example):
    """Has markup in every user string that reaches the page, and 40 out-of-distribution nodes."""
    embeddings = example.embeddings.copy()
    outlier_ids = embeddings.index.difference(example.table.index)[:40]
    embeddings.loc[outlier_ids] = 0.1 * embeddings.loc[outlier_ids] + 9
    embeddings = embeddings.rename({name: IMAGE_PAYLOAD + 60 * "x" + name for name in outlier_ids})
    table = example.table.rename(columns={"age": SCRIPT_PAYLOAD})
    table["interest"] = table["interest"].replace("music", f"</script>{IMAGE_PAYLOAD}")
    table.loc[table.index[0], SCRIPT_PAYLOAD] = -999
    fused = pj.fuse_tables(embeddings, pd.concat([table, table[:1].set_axis([SCRIPT_PAYLOAD])]))
    inputs = [label_evaluation.EMBEDDINGS, label_evaluation.FUSED]
    scores = pd.DataFrame(
        {label_evaluation.UNMASKED: [0.6, 0.8], label_evaluation.MASKED: [0.6, 0.6]}, inputs
    )
    return dataclasses.replace(
        fused, label=label_evaluation.LabelEvaluation(IMAGE_PAYLOAD, "AUC", scores, scores / 100, 450, False)
    )


@pytest.fixture(scope="module")
def curves(result):
    return compute_learning_curves(result)


@pytest.fixture(scope="module")
def browser_session(result, curves, tmp_path_factory):
    """The loaded page, the URLs that it requested, and its console messages."""
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("no Chromium on PATH")
    path = tmp_path_factory.mktemp("report") / "report.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node_map, "_MAX_PLOTTED_NODES", 400)
        patch.setattr(node_map, "_MAX_LANDMARK_COUNT", 200)
        patch.setattr(columns, "compute_learning_curves", lambda result: curves)
        path.write_text(report.render(result, RunContext(SCRIPT_PAYLOAD, budget=20)), encoding="utf-8")
    arguments = ["--no-first-run", *(f"--disable-{name}" for name in DISABLED_FEATURES.split())]
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch(executable_path=browser, args=arguments).new_context()
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        requests, console_messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(path.as_uri())
        yield page, requests, console_messages


@pytest.fixture
def page(browser_session):
    return browser_session[0]


def read_marker_labels(page):
    """Returns the legend label of each plotted node's color, by id."""
    read_legend = "items => items.map(x => [getComputedStyle(x, '::before').backgroundColor, x.textContent])"
    labels_by_color = dict(page.locator("#color-legend button").evaluate_all(read_legend))
    markers = page.locator("#map [data-node]").evaluate_all(
        "xs => xs.map(x => [x.textContent, x.style.color])"
    )
    return pd.Series(dict(markers)).map(labels_by_color)


def read_selection(page):
    return set(page.input_value("#ids").splitlines())


def read_rows(locator):
    return locator.locator("tbody tr").evaluate_all(
        "rows => rows.map(x => [...x.cells].map(c => c.textContent))"
    )


def test_page_loads_no_external_resource(browser_session):
    page, requests, console_messages = browser_session
    assert (requests, console_messages) == ([page.url], [])


def test_user_text_is_escaped(page):
    assert page.locator("script").all_text_contents() == [map_script.SCRIPT]
    assert page.locator("img").count() == 0
    assert SCRIPT_PAYLOAD in page.locator(".column .name").first.inner_text()
    assert "</script>" in page.locator(".confusions").inner_text()
    assert SCRIPT_PAYLOAD in page.inner_text("#join")
    assert f"{IMAGE_PAYLOAD} was kept out" in page.inner_text("body")


def test_title_has_the_input_name_and_the_date(page):
    name, _, date = page.title().partition(": imputation report, ")
    assert name == SCRIPT_PAYLOAD
    assert abs(datetime.date.today() - datetime.date.fromisoformat(date)).days <= 1


def test_tiles_count_cells_and_every_link_has_a_target(page, result):
    imputed_count = result.completed.filter(like="_filled").sum().sum()
    assert f"{imputed_count:,}\ncells filled" in page.locator(".statistics a").all_inner_texts()
    assert page.evaluate("[...document.links].every(x => document.querySelector(x.hash))")


def test_each_column_leads_with_its_expected_error_and_has_one_score(page, result):
    errors, cards = compute_expected_errors(result, result.columns), page.locator(".column").all()
    for card, (name, error) in zip(cards, errors.items(), strict=False):
        row = result.columns.loc[name]
        outcome = error.median_error or f"about {error.wrong_count} wrong"
        assert card.locator(".outcome b").inner_text().startswith(f"{error.imputed_count} filled")
        assert outcome in card.locator(".outcome b").inner_text()
        text = card.locator("> p").inner_text()
        assert (
            row["verdict"] in text and f"is {row['score']:z.2f} ±" in text and text.count(row["metric"]) == 1
        )


def test_column_with_many_wrong_cells_is_not_green(page, result):
    assert result.columns.loc["interest", "verdict"] == "well predicted"
    assert page.locator(".column").nth(2).get_attribute("class") == "column weak"


def test_keyboard_picks_the_precision(page, result):
    card = page.locator(".column").nth(4)
    page.focus("#precision input:checked")
    page.keyboard.press("ArrowLeft")
    acceptance = result.compute_acceptance("subscriber", 0.8)
    counts = acceptance.accepted_count, acceptance.review_count
    assert card.locator(".choice:visible").all_inner_texts() == [
        "For 80% right, accept {} and review {}.".format(*counts)
    ]
    assert read_rows(card.locator(".acceptance"))[0] == [
        "80%",
        f"At least {acceptance.threshold:.1%} sure",
        *map(str, counts),
    ]


def test_estimates_show_shares_with_intervals(page, result):
    share, low, high = 100 * result.estimate_mean("subscriber").iloc[0]
    expected = ["True", f"{share:.1f}%", f"{low:.1f}% to {high:.1f}%"]
    assert read_rows(page.locator(".column").nth(4).locator(".estimates")) == [expected]


def test_each_column_kind_has_its_plots(page):
    kinds = "card => [...card.querySelectorAll('.plots figure')].map(figure => figure.className).join(' ')"
    assert [card.evaluate(kinds) for card in page.locator(".column").all()] == [
        *["scatter learning"] * 2,
        "confusions reliability learning",
        "scatter learning",
        "reliability learning",
        "scatter learning",
        "",
    ]


def test_learning_curve_rises_for_a_predictable_column(curves):
    assert curves["interest"].row_counts == [112, 225, 450]
    assert all(curves[name].scores[0] < curves[name].scores[2] for name in ("joined", "interest", "sessions"))
    assert curves["subscriber"].is_improving


def test_learning_curve_is_flat_for_noise(curves):
    assert not curves["lucky_number"].is_improving
    assert max(curves["lucky_number"].scores) < 0.02


def test_learning_curve_gain_is_per_doubling_and_must_be_significant():
    assert LearningCurve([10, 20, 320], [0.1, 0.2, 0.22], is_significant=True).is_improving is False
    assert LearningCurve([10, 20, 40], [-0.1, -0.2, 0], is_significant=True).is_improving is False
    assert LearningCurve([10, 20, 40], [0.1, 0.2, 0.22], is_significant=True).is_improving is True
    assert LearningCurve([10, 20, 40], [0.1, 0.2, 0.22], is_significant=False).is_improving is None


def test_map_samples_known_imputed_and_untrusted_nodes(page):
    counts = [page.locator(f"#map .{group} > *").count() for group in ("known", "completed", "untrusted")]
    assert sum(counts) == 400
    assert min(counts) > 0
    assert "400 of 900" in page.inner_text("#rows figcaption")


def test_page_warns_of_nodes_with_few_known_neighbors(page):
    assert "too sparse" in page.inner_text("#sparse")


def test_color_menu_lists_every_column(page, result):
    assert page.locator("#color option").all_inner_texts()[-7:] == [
        f"value of {x}" for x in result.columns.index
    ]


def test_map_colors_imputed_cells_by_doubt(page, result):
    page.select_option("#color", label="doubt in interest")
    labels = read_marker_labels(page)
    doubt = 1 - result.completed["interest_probability"][labels.index]
    assert (labels == "over 50% chance wrong").equals(doubt > 0.5)
    assert (labels == "given").equals(doubt == 0)


def test_map_colors_suspects_as_held_out_errors(page, result):
    page.select_option("#color", label="held-out error in interest")
    labels = read_marker_labels(page)
    assert set(labels[result.suspects().query("column == 'interest'")["id"]]) == {"predicted wrong"}
    assert (labels == "filled").equals(~result.known[labels.index])


def test_keyboard_selects_and_copies_the_suspects(page, result):
    page.press("[data-layer=suspect]", "Enter")
    page.press("#copy", "Enter")
    assert set(page.evaluate("navigator.clipboard.readText()").splitlines()) == set(result.suspects()["id"])


def test_color_legend_selects_its_group(page):
    page.select_option("#color", label="value of subscriber")
    page.locator("#color-legend button", has_text="True").click()
    labels = read_marker_labels(page)
    assert read_selection(page) == set(labels.index[labels == "True"])


def test_pointer_selects_a_box_or_one_node(page):
    page.locator("#map").scroll_into_view_if_needed()
    box = page.locator("#map").bounding_box()
    read_center = (
        "x => (b => [x.textContent, [b.x + b.width / 2, b.y + b.height / 2]])(x.getBoundingClientRect())"
    )
    centers = dict(page.locator("#map [data-node]").evaluate_all(f"xs => xs.map({read_center})"))
    right = box["x"] + box["width"] / 2
    page.mouse.move(box["x"] + 2, box["y"] + 2)
    page.mouse.down()
    page.mouse.move(right, box["y"] + box["height"] - 2)
    page.mouse.up()
    inner, outer = ({node for node, (x, _) in centers.items() if x < right + margin} for margin in (-1, 1))
    assert inner and inner <= read_selection(page) <= outer
    node = max(centers, key=centers.get)
    page.mouse.click(*centers[node])
    assert read_selection(page) == {node}


def test_page_reads_without_scripts(page):
    static = page.context.browser.new_context(java_script_enabled=False).new_page()
    static.goto(page.url)
    assert static.locator("#color:visible, #selection:visible").count() == 0
    assert static.locator("#map [data-node]").count() == 400
    static.check("#precision [value='99']")
    assert static.locator(".column .choice:visible").first.inner_text().startswith("For 99% right")


def test_shortened_text_keeps_both_ends_and_a_whole_tooltip():
    text = "<" + 70 * "a" + "z"
    assert markup.shorten_text(text, 9) == f'<span title="&lt;{text[1:]}">&lt;aaaa…aaz</span>'


def test_marker_colors_match_the_completed_values(page, result):
    page.select_option("#color", label="value of subscriber")
    labels = read_marker_labels(page)
    assert labels.tolist() == result.completed["subscriber"][labels.index].astype(str).tolist()


def test_color_legend_escapes_class_names(browser_session):
    page, _, console_messages = browser_session
    page.select_option("#color", label="value of interest")
    assert "</script>" in page.inner_text("#color-legend")
    assert (page.locator("img").count(), console_messages) == (0, [])


def test_suspects_table_starts_with_the_top_suspect_and_its_evidence(page, result):
    top_suspect, cells = result.suspects().iloc[0], read_rows(page.locator(".suspects"))[0]
    assert cells[:4] == [top_suspect["id"], SCRIPT_PAYLOAD, "-999", str(top_suspect["expected"])]
    node_id, value, weight = result.explain(top_suspect["id"], SCRIPT_PAYLOAD).iloc[0]
    assert cells[4].startswith(f"{value} ({node_id}, weight {weight:.0%})")


def test_python_steps_write_a_form_and_read_it(page, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_command, refit_command = page.locator("#suspects pre").all_inner_texts()
    exec(write_command, {"result": result})
    assert pd.read_csv("check.csv")["id"].tolist() == result.suspects()["id"].tolist()
    assert 'answers=["check.csv"]' in refit_command


def test_suggested_nodes_are_listed_with_whole_ids_and_circled(page, result):
    assert [row[0] for row in read_rows(page.locator(".suggestions"))] == result.suggest(20).tolist()
    assert IMAGE_PAYLOAD in page.text_content("#suggestions")
    assert page.locator("#map .suggested circle").count() == 20


def test_wide_table_collapses_most_cards(result, monkeypatch):
    monkeypatch.setattr(columns, "_MAX_VISIBLE_CARDS", 2)
    monkeypatch.setattr(columns, "MAX_PLOTTED_COLUMNS", 1)
    page = columns.render_columns(dataclasses.replace(result, is_out_of_sample=True), {}, RunContext())
    assert (page.count(' open=""'), page.count("<figure"), page.count('class="column')) == (1, 1, 7)
    assert ">5 more<" in page


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([1971, 2021], ["1980", "1990", "2000", "2010", "2020"]),
        ([0.012, 0.047], ["0.02", "0.03", "0.04"]),
        ([-1e5, 1e5], ["-100,000", "-50,000", "0", "50,000", "100,000"]),
        (["2020-01-01", "2020-04-10"], ["2020-01-16", "2020-02-20", "2020-03-26"]),
        (["2020-01-01 02:00", "2020-01-01 12:00"], ["03:30", "07:00", "10:30"]),
    ],
)
def test_ticks_are_round_values_in_the_column_units(values, ticks):
    column = fit_encoder(pd.Series(values, name="x"), None, decimal=".")
    assert [text for _, text in charts.compute_ticks(column, column.low, column.high)] == ticks


def test_overlapping_tick_labels_are_thinned():
    axis = charts.Axis("", 0, 2, [(0, "2021-07-25"), (1, "2023-01-14"), (2, "2024-07-05")])
    assert axis.layout_ticks(0, 120) == {0: "2021-07-25", 60: "", 120: "2024-07-05"}
    assert all(axis.layout_ticks(0, 200).values())


@pytest.mark.parametrize("width", [375, 1280])
def test_page_fits_the_viewport(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".acceptance").evaluate_all(
        "xs => xs.every(x => x.offsetWidth <= x.parentNode.offsetWidth)"
    )


def test_phone_shows_each_header_beside_its_cell(page):
    page.set_viewport_size({"width": 375, "height": 800})
    cell = page.locator(".suspects td").nth(4)
    assert cell.evaluate("x => getComputedStyle(x, '::before').content") == '"Chance wrong"'


@pytest.mark.parametrize("shape", [(1, 8), (3, 8), (5, 8), (30, 1), (30, 2)])
@pytest.mark.parametrize("scale", [0, 1])
def test_layout_stays_in_bounds_for_degenerate_embeddings(shape, scale):
    coordinates = node_map._compute_layout(scale * np.random.default_rng(0).normal(size=shape))
    assert coordinates.shape == (shape[0], 2)
    assert ((coordinates > 0) & (coordinates < 900)).all()
