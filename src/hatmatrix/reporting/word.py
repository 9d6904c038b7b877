"""A document of text, tables and plots as a Word file."""

import importlib.util
import io
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

lazy import docx
lazy from docx.enum.text import WD_ALIGN_PARAGRAPH
lazy from docx.oxml import OxmlElement
lazy from docx.oxml.ns import qn
lazy from docx.shared import Inches, Pt

from hatmatrix.errors import HatmatrixError, escape_control_characters
from hatmatrix.reporting.page import format_columns
from hatmatrix.reporting.report import Document, ReportBlock, draw_translated_figure
from hatmatrix.reporting.tables import Table

_MAX_TABLE_ROWS, _MAX_FORMULA_LENGTH = 300, 600
_TEXT_WIDTH_INCHES, _MAX_FIGURE_HEIGHT_INCHES = 6.5, 7.5
_INVALID_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")


def render_word_document(
    document: Document, column_name: Callable[[str], str], labels: Mapping[str, str]
) -> bytes:
    """Return the contents of a .docx file. The arguments are those of `render_document`."""
    if importlib.util.find_spec("docx") is None:
        raise HatmatrixError("A .docx report requires python-docx: pip install 'hatmatrix[docx]'")
    word = docx.Document()
    word.sections[0].left_margin = word.sections[0].right_margin = Inches(1)
    properties = word.core_properties
    properties.title, properties.author, properties.comments = _escape(document.title)[:255], "", ""
    for language in word.styles.element.iter(qn("w:lang")):
        language.set(qn("w:eastAsia"), "zh-CN")
    for language in word.settings.element.iter(qn("w:themeFontLang")):
        language.set(qn("w:eastAsia"), "zh-CN")
    word.styles["macro"].font.size = Pt(8.5)

    word.add_heading(_escape(document.title), 0)
    formula = document.formula
    formula = formula[:_MAX_FORMULA_LENGTH] + "…" * (len(formula) > _MAX_FORMULA_LENGTH)
    word.add_paragraph(_escape(formula), "macro")
    word.add_heading(_escape(document.findings_heading), 1)
    for finding in document.findings:
        word.add_paragraph(_escape(finding), "List Bullet")
    if document.caveat:
        word.add_paragraph(_escape(document.caveat))
    for section in document.sections:
        word.add_heading(_escape(section.heading), 1)
        for block in section.blocks:
            _add_block(word, block, column_name, labels)
    word.add_heading(_escape(document.code_heading), 1)
    word.add_paragraph(_escape(document.code), "macro")
    word.save(file := io.BytesIO())
    return file.getvalue()


def _escape(text: str) -> str:
    return _INVALID_XML.sub("\ufffd", escape_control_characters(text, keep_newlines=True))


def _add_block(
    word: Any, block: ReportBlock, column_name: Callable[[str], str], labels: Mapping[str, str]
) -> None:
    if block.heading:
        word.add_heading(_escape(block.heading), 2)
    for paragraph in block.paragraphs:
        word.add_paragraph(_escape(paragraph))
    if block.table:
        _add_table(word, block.table, column_name)
    if block.draw_figure:
        figure, image = draw_translated_figure(block.draw_figure, labels), io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(image, format="png", dpi=150)
        width, height = figure.get_size_inches()
        scale = min(0.8, _TEXT_WIDTH_INCHES / width, _MAX_FIGURE_HEIGHT_INCHES / height)
        word.add_picture(image, width=Inches(scale * width))
        word.paragraphs[-1].paragraph_format.keep_with_next = True
        word.add_paragraph(_escape(block.caption), "Caption")


def _add_table(word: Any, table: Table, column_name: Callable[[str], str]) -> None:
    """Add a table that has rules above, below and under its header, which repeats on each page."""
    columns, omitted_count = format_columns(table, _MAX_TABLE_ROWS)
    texts = [[column_name(column.name), *column.cells] for column in columns]
    grid = word.add_table(len(texts[0]), len(columns))
    lengths = [min(max(map(len, cells)), 30) + 4 for cells in texts]
    widths = [Inches(_TEXT_WIDTH_INCHES * length / max(sum(lengths), 75)) for length in lengths]
    for grid_column, width in zip(grid.columns, widths, strict=True):
        grid_column.width = width
    rows = list(grid.rows)
    rows[0]._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))
    for index, row in enumerate(rows):
        sides = ("top", "bottom") if not index else ("bottom",) * (index == len(rows) - 1)
        for cell, column, cells, width in zip(row.cells, columns, texts, widths, strict=True):
            cell.width, paragraph = width, cell.paragraphs[0]
            run = paragraph.add_run(_escape(cells[index]))
            run.font.size, run.bold = Pt(9), not index
            paragraph.alignment = None if column.is_text else WD_ALIGN_PARAGRAPH.RIGHT
            paragraph.paragraph_format.space_after = Pt(1)
            paragraph.paragraph_format.keep_with_next = index < min(len(rows) - 1, 12)
            if sides:
                cell._tc.get_or_add_tcPr().append(borders := OxmlElement("w:tcBorders"))
                style = {qn("w:val"): "single", qn("w:sz"): "6"}
                borders.extend(OxmlElement(f"w:{side}", style) for side in sides)
    word.add_paragraph(f"… +{omitted_count}" * bool(omitted_count))
