"""Converts the findings of a linear fit to notes."""

from collections.abc import Iterable, Sequence
from typing import Any

from hatmatrix.core.moments import Moments
from hatmatrix.core.note import Note
from hatmatrix.design.design import Design
from hatmatrix.inference.finding import Finding
from hatmatrix.models.linear.findings import MIN_SKEWNESS, find_degeneracies
from hatmatrix.reporting.numbers import format_p_statement


def convert_findings(findings: Iterable[Finding]) -> list[Note]:
    """Return a note for each finding that needs attention."""
    findings, omitted = tuple(findings), {"equal_slopes"}
    discrete = [f for f in findings if f.kind in ("binary_response", "count_response")]
    for finding in discrete:
        # A robust covariance makes the tests of a linear probability model valid.
        is_valid = finding.kind == "binary_response" and finding.figures.get("is_robust")
        omitted |= {"non_normal", "unequal_variance", *[finding.kind] * bool(is_valid)}
    return [_convert_finding(f, bool(discrete)) for f in findings if f.kind not in omitted]


def list_degeneracy_notes(design: Design, moments: Moments) -> list[Note]:
    return convert_findings(find_degeneracies(design, moments))


def _convert_finding(finding: Finding, is_discrete: bool) -> Note:
    kind, columns, figures = finding.kind, finding.columns, finding.figures
    first = columns[0] if columns else ""
    values: dict[str, Any] = {**figures, "columns": columns, "equations": finding.equations}
    match kind:
        case "dependency":
            kind = kind if len(columns) > 1 else "zero_column"
            values = {"first": first, "others": columns[1:], "equations": finding.equations}
        case "saturated":
            values = {"coefficient_count": figures["rows"]}
        case "constant_response" | "perfect_fit" | "unequal_slopes":
            values = {**figures, "first": first, "last": columns[-1]}
        case "curvature" | "unequal_variance":
            values |= {"first": first, "is_plain_column": bool(first) and "(" not in first}
            if is_discrete and not values["is_plain_column"]:
                values["is_plain_column"] = "discrete"
        case "non_normal":
            skew = "right_skewed" if figures["skewness"] > 0 else "left_skewed"
            values["shape"] = skew if abs(figures["skewness"]) >= MIN_SKEWNESS else "heavy_tailed"
    if finding.rows:
        values |= {"rows": finding.rows, "row_count": finding.count_rows()}
    return Note(f"linear.{kind}", **values)


def format_slope_comparisons(findings: Sequence[Finding]) -> list[str]:
    """Summary lines for the slope comparisons that produce no note."""
    tests: list[Any] = [
        (*f.columns, f.figures["p_value"]) for f in findings if f.kind == "equal_slopes"
    ]
    if any(finding.kind == "unequal_slopes" for finding in findings):
        return []
    if len(tests) <= 2:
        verbs = {True: "differ", False: "do not differ significantly"}
        return [
            f"The slopes of {x} {verbs[p < 0.05]} by {g} ({format_p_statement(p)})."
            for x, g, p in tests
        ]
    x, g, min_p_value = min(tests, key=lambda test: test[2])
    adjusted = min_p_value * len(tests)
    if adjusted < 0.05:
        return [
            f"The slopes of {x} differ by {g} (adjusted {format_p_statement(adjusted)}). See "
            f".equal_slopes()."
        ]
    return [f"In {len(tests)} comparisons, slopes do not differ significantly between groups."]
