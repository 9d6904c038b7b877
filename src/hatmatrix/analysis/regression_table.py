"""The coefficients of several fits side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.models.fit import Fit
from hatmatrix.reporting import markup_tables
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.tables import convert_to_table, list_records

_FORMATS = {"markdown": markup_tables.format_markdown, "latex": markup_tables.format_latex}
_STATISTICS = {
    "n": "Rows",
    "r_squared": "R²",
    "adj_r_squared": "Adjusted R²",
    "quantile": "Quantile",
    "pseudo_r_squared": "Pseudo R²",
    "sigma": "Residual SD",
    "aic": "AIC",
}
_SIGNIFICANCE_LEVELS = (0.05, 0.01, 0.001)


@check_keywords
def table(
    fits: Fit | Sequence[Fit] | Mapping[str, Fit],
    *,
    format: str = "markdown",
    digits: int = 4,
    stars: bool = False,
) -> str:
    """A coefficient table for a paper, with standard errors in brackets where a model has them.

    Parameters
    ----------
    fits
        A fit, a list of fits, or a dict of them by column heading.
    format
        "markdown" or "latex".
    digits
        Significant digits.
    stars
        Whether to mark p-values below 0.05, 0.01 and 0.001.

    Examples
    --------
    >>> print(hm.table({"Distance": hm.ols("dist ~ speed", "examples/cars.csv")}, digits=3))
    |             | Distance |
    | :---------- | -------: |
    | Intercept   |    -17.6 |
    |             |   (6.76) |
    | speed       |     3.93 |
    ...
    """
    render = _FORMATS[check_choice("format", format, _FORMATS)]
    digits = check_count("digits", digits, most=17)
    if not isinstance(fits, Mapping):
        fit_list: Sequence[Any] = fits if isinstance(fits, list | tuple) else [fits]
        fits = {f"({index})": fit for index, fit in enumerate(fit_list, 1)}
    if not fits or not all(hasattr(fit, "coefficients") for fit in fits.values()):
        raise HatmatrixError("fits must be one or more fits that have coefficients.")
    fits = dict(pair for heading, fit in fits.items() for pair in _split_quantiles(heading, fit))
    columns = [_index_coefficients(fit) for fit in fits.values()]
    body = []
    for key in dict.fromkeys(key for column in columns for key in column):
        estimates, errors = zip(
            *(_format_cells(c.get(key), digits, stars) for c in columns), strict=True
        )
        body += [[key[0], *estimates], *[["", *errors]] * any(errors)]
    statistics = [fit.statistics() for fit in fits.values()]
    footer = [
        [
            label,
            *(
                format_number(values[name], digits) if name in values else ""
                for values in statistics
            ),
        ]
        for name, label in _STATISTICS.items()
        if any(name in values for values in statistics)
    ]
    remarks = ["Standard errors are in brackets."] * any(not row[0] for row in body)
    remarks += ["* p < 0.05, ** p < 0.01, *** p < 0.001."] * bool(stars)
    if stars and any(getattr(fit, "selection", None) for fit in fits.values()):
        remarks.append("P-values of selected models are adjusted for selection.")
    return render(["", *map(str, fits)], body, footer, " ".join(remarks))


def _split_quantiles(heading: str, fit: Any) -> list[tuple[str, Fit]]:
    """A fit of several quantiles gets a column for each."""
    if not getattr(fit, "is_multiple", False):
        return [(heading, fit)]
    return [(f"{heading} {single.quantiles[0]:g}", single) for single in fit.single_fits]


def _index_coefficients(fit: Any) -> dict[tuple[str, int], dict[str, Any]]:
    """Key each coefficient by its name and occurrence, since two columns can share a name."""
    rows, occurrences = {}, Counter[str]()
    for index, row in enumerate(list_records(convert_to_table(fit.coefficients()))):
        term = row["term"]
        if term == "Intercept" and (index or not fit.design.intercept):
            term = "`Intercept`"  # a data column of that name
        rows[term, occurrences[term]] = row
        occurrences[term] += 1
    return rows


def _format_cells(row: dict[str, Any] | None, digits: int, stars: bool) -> tuple[str, str]:
    if row is None:
        return "", ""
    asterisks = (
        "*" * sum(row.get("p_value", 1) < level for level in _SIGNIFICANCE_LEVELS) if stars else ""
    )
    has_error = row.get("std_error", -1) >= 0
    error = f"({format_number(row['std_error'], digits)})" if has_error else ""
    return format_number(row["estimate"], digits) + asterisks, error
