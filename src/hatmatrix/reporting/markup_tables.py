"""Rows of text as a Markdown or LaTeX table, with markup characters escaped."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

from hatmatrix.errors import escape_control_characters

Rows = Sequence[Sequence[str]]

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break, a bracket or a star would be read as its option.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "²": r"\textsuperscript{2}",
    "–": "--",
} | {character: "\\" + character for character in "&%$#_{}"}


def format_markdown(header: Sequence[str], body: Rows, footer: Rows, remark: str) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", escape_control_characters(text))

    rows = [list(map(escape_text, row)) for row in (header, *body, *footer)]
    widths = [max(3, *map(cell_len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, [":".ljust(widths[0], "-"), *(":".rjust(width, "-") for width in widths[1:])])
    lines = []
    for first, *rest in rows:
        cells = [" " * (w - cell_len(c)) + c for c, w in zip(rest, widths[1:], strict=True)]
        lines.append(f"| {' | '.join([first + ' ' * (widths[0] - cell_len(first)), *cells])} |")
    return "\n".join([*lines, *(["", escape_text(remark)] if remark else [])])


def format_latex(header: Sequence[str], body: Rows, footer: Rows, remark: str) -> str:
    """Return a `tabular` environment that requires no package."""

    def escape_text(text: str) -> str:
        text = escape_control_characters(text).translate(str.maketrans(_LATEX_ESCAPES))
        return re.sub(r"^-(?=\d)", "$-$", text)

    lines = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline"]
    for rows in ([header], body, footer):
        lines += [*(" & ".join(map(escape_text, row)) + r" \\" for row in rows), r"\hline"]
    if remark:
        lines.append(
            rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {escape_text(remark)}}} \\"
        )
    return "\n".join([*lines, r"\end{tabular}"])
