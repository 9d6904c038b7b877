"""Formatting of numbers for display."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

MISSING_MARKER = "–"


def format_number(value: Any, digits: int = 4) -> str:
    """Format a value to `digits` significant digits, without rounding its integer part."""
    if not isinstance(value, float):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return MISSING_MARKER if value is None else str(value)
        if isinstance(value, numbers.Integral):
            return f"{int(value):,}"
    if value != value:
        return MISSING_MARKER
    magnitude = abs(float(value))
    if magnitude == 0 or magnitude == math.inf:
        return f"{float(value) + 0.0:g}"
    if not 1e-4 <= magnitude < 1e9:
        return f"{float(value):.{digits - 1}e}"
    rounded = float(f"{magnitude:.{digits - 1}e}")
    return f"{float(value):.{max(digits - 1 - math.floor(math.log10(rounded)), 0)}f}"


def format_p_value(p_value: float) -> str:
    if p_value != p_value:
        return MISSING_MARKER
    return "<0.0001" if p_value < 1e-4 else f"{p_value:.4f}"


def format_p_statement(p_value: float) -> str:
    """Format a p-value for a sentence: "p = 0.0312" or "p < 0.0001"."""
    return "p < 0.0001" if p_value < 1e-4 else f"p = {format_p_value(p_value)}"


def format_column(name: str, values: Sequence[Any]) -> list[str]:
    if name.endswith("p_value"):
        return [MISSING_MARKER if value is None else format_p_value(value) for value in values]
    if name == "row":
        return [str(value) for value in values]
    if name == "statistic":
        return [f"{v:.2f}" if v is not None and abs(v) < 1e6 else format_number(v) for v in values]
    if name == "size" and not all(isinstance(value, numbers.Integral) for value in values):
        return [f"{value:.1f}" if value == value else MISSING_MARKER for value in values]
    is_numeric = all(isinstance(value, numbers.Real) for value in values) if name == "df" else False
    if is_numeric and all(value != value or value % 1 == 0 for value in values):
        return [format_number(value if value != value else int(value)) for value in values]
    return [format_number(value) for value in values]


def format_linear_combination(coefficients: Sequence[float], names: Sequence[str]) -> str:
    """Format a linear combination such as "32 + 1.8 celsius". The intercept is a bare constant."""
    text = ""
    for coefficient, name in zip(coefficients, names, strict=True):
        magnitude = f"{abs(coefficient):.6g}"
        part = (
            magnitude
            if name == "Intercept"
            else name
            if magnitude == "1"
            else f"{magnitude} {name}"
        )
        sign = "-" if coefficient < 0 else "+"
        text += f" {sign} {part}" if text else f"-{part}" if sign == "-" else part
    return text or "0"


def format_summary_lines(statistics: dict[str, Any]) -> list[str]:
    """Format the summary statistics that follow a fit's tables."""
    available = {name: value for name, value in statistics.items() if value == value}
    first_line, second_line = [], []
    if "sigma" in available:
        df = (
            f" on {format_number(available.get('df_sigma', available['df_residual']))} df"
            if "df_residual" in available
            else ""
        )
        first_line.append(f"Residual SD {format_number(available['sigma'])}{df}")
    if "r_squared" in available:
        adjusted = (
            f" (adjusted {available['adj_r_squared']:.4f})" if "adj_r_squared" in available else ""
        )
        first_line.append(f"R² {available['r_squared']:.4f}{adjusted}")
    if "f_statistic" in available:
        denominator_df = available.get("df_tests", available["df_residual"])
        numerator_df = available.get("df_overall", available["df_model"])
        df = f"{format_number(numerator_df)} and {format_number(denominator_df)} df"
        second_line.append(
            f"F {format_number(available['f_statistic'])} on {df}, "
            f"{format_p_statement(available['f_p_value'])}"
        )
    second_line += [
        f"{name.upper()} {available[name]:.1f}" for name in ("aic", "bic") if name in available
    ]
    return ["   ".join(parts) for parts in (first_line, second_line) if parts]
