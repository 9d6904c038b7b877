"""The printed summary of a result, rendered as text or HTML."""

import html
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len

from hatmatrix.errors import escape_control_characters
from hatmatrix.reporting.console import escape_for_stream
from hatmatrix.reporting.numbers import format_column
from hatmatrix.reporting.tables import Table

MAX_ROWS = 60
_LINE_WIDTH = 96


@dataclass(frozen=True)
class Section:
    """A heading, a table and lines of text below it, each of which is optional."""

    heading: str = ""
    table: Table | None = None
    lines: Sequence[str] = ()


@dataclass(frozen=True, repr=False)
class Page:
    title: str
    sections: Sequence[Section]
    notes: Sequence[str] = field(default_factory=list)
    notes_heading: str = "Notes"

    def __repr__(self) -> str:
        return self.render_text()

    def _repr_html_(self) -> str:
        return self.render_html()

    def render_text(self) -> str:
        blocks = [_escape_text(self.title), *map(render_section, self.sections)]
        if self.notes:
            notes = [_wrap_text(note, "  - ", "    ") for note in self.notes]
            blocks.append("\n".join([_escape_text(self.notes_heading), *notes]))
        return "\n\n".join(blocks)

    def render_html(self) -> str:
        parts = [f"<p><strong>{_escape_html(self.title)}</strong></p>"]
        for section in self.sections:
            if section.heading:
                parts.append(f"<p><strong>{_escape_html(section.heading)}</strong></p>")
            if section.table:
                parts.append(_render_table_html(section.table))
            if section.lines:
                parts.append(f"<p>{'<br>'.join(map(_escape_html, section.lines))}</p>")
        if self.notes:
            items = "".join(f"<li>{_escape_html(note)}</li>" for note in self.notes)
            parts.append(f"<p><strong>{self.notes_heading}</strong></p><ul>{items}</ul>")
        # The classes keep a notebook from interpreting dollar signs in a name as TeX.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _escape_text(text: str) -> str:
    return escape_for_stream(text, sys.stdout)


def _escape_html(text: str) -> str:
    return html.escape(escape_control_characters(text))


def _wrap_text(text: str, first_indent: str = "", next_indent: str = "") -> str:
    """Wrap to `_LINE_WIDTH` terminal cells, breaking at spaces or after a CJK character."""
    if cell_len(line := first_indent + _escape_text(text)) <= _LINE_WIDTH:
        return line.rstrip()
    lines = [first_indent]
    for word in re.findall(
        r"[^ \u3000-\u9fff]*[\u3000-\u9fff][，。；：）、]* *|[^ ]+ *", _escape_text(text)
    ):
        if (
            cell_len(lines[-1] + word.rstrip()) > _LINE_WIDTH
            and lines[-1].strip() != first_indent.strip()
        ):
            lines.append(next_indent)
        lines[-1] += word
    return "\n".join(line.rstrip() for line in lines)


class FormattedColumn(NamedTuple):
    name: str
    cells: list[str]
    is_text: bool


def format_columns(table: Table, max_rows: int = MAX_ROWS) -> tuple[list[FormattedColumn], int]:
    """Return each column's first `max_rows` cells as text, and the number of omitted rows."""
    columns, omitted_count = [], 0
    for name, values in table.items():
        visible, omitted_count = values[:max_rows], max(len(values) - max_rows, 0)
        visible = (
            visible.tolist() if getattr(visible, "dtype", None) == "float64" else list(visible)
        )
        columns.append(
            FormattedColumn(
                name, format_column(name, visible), any(isinstance(v, str) for v in visible)
            )
        )
    return columns, omitted_count


def _format_table(table: Table) -> tuple[list[FormattedColumn], str]:
    columns, omitted_count = format_columns(table)
    return columns, f"... and {omitted_count:,} more rows" * bool(omitted_count)


def render_section(section: Section) -> str:
    lines = [_escape_text(section.heading)] if section.heading else []
    if section.table:
        columns, remark = _format_table(section.table)
        padded = [_pad_column(name, cells, is_text) for name, cells, is_text in columns]
        header, *rows = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        rule = _escape_text("─") * min(max(map(cell_len, [header, *rows])), 120)
        lines += [header, rule, *rows, *filter(None, [remark])]
    return "\n".join([*lines, *map(_wrap_text, section.lines)])


def _pad_column(name: str, cells: list[str], is_text: bool) -> list[str]:
    cells = [_escape_text(cell) for cell in cells]
    if not is_text:
        # Align the decimal points.
        fraction_lengths = [len(cell) - len(cell.partition(".")[0]) for cell in cells]
        longest = max(fraction_lengths, default=0)
        cells = [
            cell + " " * (longest - length)
            for cell, length in zip(cells, fraction_lengths, strict=True)
        ]
    cells = [_escape_text(name), *cells]
    lengths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
    width = max(lengths)
    paddings = [" " * (width - length) for length in lengths]
    return [
        cell + padding if is_text else padding + cell
        for cell, padding in zip(cells, paddings, strict=True)
    ]


def _render_table_html(table: Table) -> str:
    columns, remark = _format_table(table)
    html_columns = []
    for name, cells, is_text in columns:
        style = f'style="text-align:{"left" if is_text else "right"};padding:2px 10px"'
        html_columns.append(
            [f"<th {style}>{_escape_html(name)}</th>"]
            + [f"<td {style}>{_escape_html(cell)}</td>" for cell in cells]
        )
    header, *rows = (f"<tr>{''.join(row)}</tr>" for row in zip(*html_columns, strict=True))
    footer = f"<p>{remark}</p>" if remark else ""
    return (
        '<table style="font-variant-numeric:tabular-nums">'
        f"<thead>{header}</thead><tbody>{''.join(rows)}</tbody></table>{footer}"
    )
