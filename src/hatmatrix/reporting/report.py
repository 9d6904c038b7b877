"""A document of text, tables and plots as one self-contained HTML page."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.text import Text

from hatmatrix.errors import escape_control_characters
from hatmatrix.reporting.page import format_columns
from hatmatrix.reporting.tables import Table

_MAX_VECTOR_POINTS = 200


@dataclass(frozen=True)
class ReportBlock:
    """`draw_figure` is called only when the page is rendered."""

    heading: str = ""
    paragraphs: Sequence[str] = ()
    table: Table | None = None
    draw_figure: Callable[[], Any] | None = None
    caption: str = ""


@dataclass(frozen=True)
class ReportSection:
    heading: str
    blocks: Sequence[ReportBlock]


@dataclass(frozen=True)
class Document:
    language: str
    title: str
    formula: str
    findings_heading: str
    findings: Sequence[str]
    caveat: str
    sections: Sequence[ReportSection]
    code_heading: str
    code: str


def render_document(
    document: Document, column_name: Callable[[str], str], labels: Mapping[str, str]
) -> str:
    """`labels` translates the fixed texts of the plots."""
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_value,
    )
    template = environment.from_string(
        files(__package__).joinpath("report.html").read_text("utf-8")
    )
    render_figure = partial(_render_figure, labels=labels)
    return template.render(
        **vars(document),
        format_columns=format_columns,
        get_column_name=column_name,
        render_figure=render_figure,
    )


def _escape_value(value: Any) -> Any:
    return escape_control_characters(value, keep_newlines=True) if type(value) is str else value


def _translate_label(text: str, labels: Mapping[str, str]) -> str:
    """Translate a plot label, which may be followed by a colon and a number."""
    name, colon, number = text.rpartition(": ")
    return labels.get(text) or labels.get(name, name) + colon + number


def draw_translated_figure(draw_figure: Callable[[], Any], labels: Mapping[str, str]) -> Any:
    figure = draw_figure()
    for text in figure.findobj(Text) if labels else ():
        text.set_text(_translate_label(text.get_text(), labels))
    return figure


def _render_figure(draw_figure: Callable[[], Any], labels: Mapping[str, str]) -> str:
    """Return an SVG data URI with <text> elements, which the browser renders in any language."""
    figure = draw_translated_figure(draw_figure, labels)
    for axes in figure.axes:
        for points in axes.collections:
            if max(len(points.get_offsets()), len(points.get_paths())) > _MAX_VECTOR_POINTS:
                points.set_rasterized(True)
    image = io.BytesIO()
    with warnings.catch_warnings(), mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(image, format="svg", dpi=110, metadata=empty_metadata)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
