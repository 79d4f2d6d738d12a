"""HTML construction. Every string that is not `Markup` is escaped, so user data cannot inject markup."""

from collections.abc import Sequence

from markupsafe import Markup, escape

from points_jax.io.cells import format_cell

type Row = list[str]


def join_markup(*children: object) -> Markup:
    """Concatenates `children`, escaping those that are not `Markup`."""
    return Markup().join(map(escape, children))


def make_tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Makes an element. In `attributes`, `class_` becomes class and `aria_label` becomes aria-label."""
    pairs = [Markup(' %s="%s"') % (key.rstrip("_").replace("_", "-"), x) for key, x in attributes.items()]
    template = "<{0}{1}>" if name == "input" else "<{0}{1}>{2}</{0}>"
    return Markup(template).format(name, join_markup(*pairs), join_markup(*children))


def make_table(
    header: Row, rows: list[Row], visible_count: int = 20, text_column_count: int = 1, **attributes: object
) -> Markup:
    """Makes a table, in which the rows from `visible_count` on are collapsed.

    The first column holds row headers, and the columns from `text_column_count` on are numeric. Each cell
    has its header as `data-label`, which a narrow screen shows for the class "stacked".
    """

    def make_row(values: Row, cell_tag: str) -> Markup:
        cells = [make_tag("th", values[0], scope="row" if cell_tag == "td" else "col")]
        for index, value in enumerate(values[1:], 1):
            style = {"class_": "number"} if index >= text_column_count else {}
            cells.append(make_tag(cell_tag, make_tag("div", value), data_label=header[index], **style))
        return make_tag("tr", *cells)

    def make_part(part_rows: list[Row]) -> Markup:
        body = make_tag("tbody", *(make_row(values, "td") for values in part_rows))
        table = make_tag("table", make_tag("thead", make_row(header, "th")), body, **attributes)
        return make_tag("div", table, class_="scroll")

    overflow = make_overflow(len(rows) - visible_count, make_part(rows[visible_count:]))
    return join_markup(make_part(rows[:visible_count]), overflow)


def make_overflow(hidden_count: int, *content: Markup) -> Markup:
    """Makes a collapsed element for the `hidden_count` items beyond a list's limit, if there are any."""
    summary = make_tag("summary", f"{hidden_count:,} more")
    return make_tag("details", summary, *content, class_="overflow") if hidden_count > 0 else Markup()


def make_list(name: str, items: Sequence[object], **attributes: object) -> Markup:
    """Makes a "ul" or "ol" element."""
    return make_tag(name, *(make_tag("li", item) for item in items), **attributes)


def truncate_text(value: object, max_length: int = 60) -> str:
    """Formats a cell's value in at most `max_length` characters. It keeps both ends, as either may differ."""
    text, end_length = format_cell(value), max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - end_length - 1]}…{text[-end_length:]}"


def shorten_text(value: object, max_length: int = 60) -> Markup:
    """Renders `truncate_text`, with the whole text as its tooltip."""
    text, shortened = format_cell(value), truncate_text(value, max_length)
    return escape(text) if shortened == text else make_tag("span", shortened, title=text)
