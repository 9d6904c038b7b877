"""The printed output and the output files of a model command."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from cyclopts import Group

from hatmatrix.cli.advice import AdviceTranslator
from hatmatrix.cli.options import get_signature, parse_assignments
from hatmatrix.errors import HatmatrixError, check_level
from hatmatrix.reporting.page import MAX_ROWS, Section, render_section
from hatmatrix.reporting.tables import Table, convert_to_table, list_records
lazy from hatmatrix.runtime.atomic_write import open_atomic

OUTPUT_GROUP = Group("Output", sort_key=2)

_COMMON_OPTIONS = ("json", "plot", "plot_kind", "plot_x", "plot_by", "level")
# Options that are an argument of a method, and the name of that method.
_REQUIRED_METHODS = {
    "importance": "compute_importance",
    "anova_type": "anova",
    "adjust": "contrasts",
    "comparison": "contrasts",
    "control_level": "contrasts",
    "ratio": "contrasts",
    "average": "means",
    "average_slopes": "slopes",
    "by": "means",
    "scale": "calibrate",
    "at": "calibrate",
    "solve_for": "calibrate",
}


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """The options that select the output. Most call the fit's method of the same name.

    json
        Print strict JSON.
    plot
        Write the plot to this file (.png, .svg or .pdf).
    plot_kind
        The kind of plot.
    plot_x
        Plot the predictions along this predictor, with others fixed by --at.
    plot_by
        Plot a curve for each value of this predictor.
    save
        Write the model to this file, for `hatmatrix predict`.
    level
        The confidence level.
    interval
        The method of the coefficients' intervals: wald or profile.
    anova
        Show the ANOVA table.
    anova_type
        Its type: 1, 2 or 3.
    checks
        Show the tests of the model's assumptions.
    collinearity
        Show variance inflation and near-dependencies.
    standardized
        Show the standardised coefficients.
    observations
        Show each row's fitted value, residual and influence (all rows with --json).
    test
        Test a hypothesis such as "x1 = x2, x3 = 0".
    estimate_expression
        Estimate an expression in the coefficients, such as "x1 / x2".
    means
        Show this factor's adjusted means.
    contrasts
        Show the differences between this factor's adjusted means.
    adjust
        How to adjust their p-values: tukey, dunnett, holm, bonferroni or none.
    comparison
        Which contrasts: pairwise, control, consecutive, polynomial, or weights as in "a=1, b=-1".
    control_level
        Compare each level with this one.
    ratio
        Show ratios in place of differences.
    by
        Give means, contrasts and slopes within each level of this factor.
    average
        Average means, contrasts and slopes over the rows of the data.
    average_slopes
        Show the average marginal effect of every predictor.
    equal_slopes
        Test whether the groups share each slope.
    slopes
        Show this variable's slope at each value of --at.
    calibrate
        Find the x that explains this observed response.
    control
        Find the x that keeps the response within LOW,HIGH.
    solve_for
        The variable that --calibrate and --control solve for.
    scale
        The scale of means, contrasts and slopes: link, response, or original, which undoes a
        transform such as log(y). --calibrate and --control also take original.
    at
        Values of the other variables, as in "g=a, z=1,2,3".
    steps
        Show the steps of the search.
    subsets
        Show the best subset of each size.
    cv
        Show the cross-validation errors.
    rules
        Show the k that each rule chooses.
    trace
        Show the coefficients along k.
    profile
        Show the profile likelihood.
    effects
        Show this smooth's curve with its band.
    importance
        Show the permutation importance of each term.
    basis_check
        Show whether each smooth's basis is large enough.
    concurvity
        Show how closely the other terms can approximate each smooth.
    """

    json: bool = False
    plot: str | None = None
    plot_kind: str | None = None
    plot_x: str | None = None
    plot_by: str | None = None
    save: str | None = None
    level: float = 0.95
    interval: str | None = None
    anova: bool = False
    anova_type: int | None = None
    checks: bool = False
    collinearity: bool = False
    standardized: bool = False
    observations: bool = False
    test: str | None = None
    estimate_expression: str | None = None
    means: str | None = None
    contrasts: str | None = None
    adjust: str | None = None
    comparison: str = "pairwise"
    control_level: str | None = None
    ratio: bool = False
    by: str | None = None
    average: bool = False
    average_slopes: bool = False
    equal_slopes: bool = False
    slopes: str | None = None
    calibrate: float | None = None
    control: str | None = None
    solve_for: str | None = None
    scale: str | None = None
    at: str | None = None
    steps: bool = False
    subsets: bool = False
    cv: bool = False
    rules: bool = False
    trace: bool = False
    profile: bool = False
    effects: str | None = None
    importance: bool = False
    basis_check: bool = False
    concurvity: bool = False

    @staticmethod
    def is_supported(option: str, result_type: Any) -> bool:
        """Whether a result has the option's method. An unresolved type supports every option."""
        if option in _COMMON_OPTIONS or result_type is Any or not isinstance(result_type, type):
            return True
        if option == "interval":
            method = getattr(result_type, "coefficients", None)
            return method is not None and option in get_signature(method).parameters
        return hasattr(result_type, _REQUIRED_METHODS.get(option, option))


def _call_requested_methods(fit: Any, output: OutputOptions) -> Iterator[tuple[str, Any]]:
    """Yield the name and result of each method that the options request."""
    level = {"level": output.level}
    at = parse_assignments(output.at) if output.at else None
    inverse = {"solve_for": output.solve_for, "at": at, "scale": output.scale, **level}
    if output.interval:
        yield "coefficients", fit.coefficients(output.level, interval=output.interval)
    if output.anova or output.anova_type:
        yield "anova", fit.anova(type=output.anova_type or 2)
    if output.test:
        yield "test", fit.test(output.test)
    if output.estimate_expression:
        yield "estimate_expression", fit.estimate_expression(output.estimate_expression, **level)
    margins = {"at": at, "by": output.by, "scale": output.scale, "average": output.average, **level}
    if output.means:
        yield "means", fit.means(output.means, **margins)
    if output.contrasts:
        text = output.comparison
        comparison = parse_assignments(text) if "=" in text else text
        options = {"comparison": comparison, "control": output.control_level, "ratio": output.ratio}
        yield "contrasts", fit.contrasts(output.contrasts, output.adjust, **options, **margins)
    if output.slopes:
        yield "slopes", fit.slopes(output.slopes, **margins)
    if output.average_slopes:
        yield "average_slopes", fit.slopes(**margins | {"average": True})
    if output.effects:
        yield "effects", fit.effects(output.effects, at=at, **level)
    if output.calibrate is not None:
        yield "calibration", fit.calibrate(output.calibrate, **inverse)
    if output.control:
        yield "control", fit.control(*_parse_bounds(output.control), **inverse)
    for name, value in vars(output).items():
        if value is True and name not in ("json", "ratio", "average", "average_slopes", "anova"):
            yield name, getattr(fit, name if hasattr(fit, name) else _REQUIRED_METHODS[name])()


def _parse_bounds(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise HatmatrixError(f"--control takes two numbers, as in 20,100, not {text!r}.") from None
    return low, high


def _convert_to_json(value: Any) -> Any:
    """Convert to JSON types, with null for NaN and infinity."""
    if hasattr(value, "columns"):
        value = list_records(convert_to_table(value))
    elif dataclasses.is_dataclass(value):
        value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(document: Any) -> None:
    print(json.dumps(_convert_to_json(document), allow_nan=False))


def _write_plot(figure: Any, path: str) -> None:
    extension = path.rpartition(".")[2].lower()
    if extension not in figure.canvas.get_supported_filetypes():
        raise HatmatrixError(f"--plot must end in .png, .svg or .pdf, not {path!r}.")
    with open_atomic(path) as file:
        figure.savefig(file, format=extension, dpi=150)


def show_fit(fit: Any, output: OutputOptions, translator: AdviceTranslator) -> None:
    results = dict(_call_requested_methods(fit, output))
    if output.plot:
        options: dict[str, Any] = {"kind": output.plot_kind} if output.plot_kind else {}
        if output.plot_x or output.plot_by:
            at = parse_assignments(output.at) if output.at else None
            options |= {"x": output.plot_x, "by": output.plot_by, "at": at}
        _write_plot(fit.plot(**options), output.plot)
    if output.save:
        fit.save(output.save)
    if output.json:
        for name, result in results.items():
            if hasattr(result, "columns"):
                results[name] = list_records(_translate_table(convert_to_table(result), translator))
        print_json(_build_json_document(fit, output.level, translator) | results)
        return
    if output.level != 0.95 and not output.interval and hasattr(fit, "coefficients"):
        heading = f"coefficients at level {output.level:g}"
        results = {heading: fit.coefficients(output.level)} | results
    blocks = [translator.translate_page(fit.build_page()).render_text()]
    blocks += [_format_result(fit, name, result, translator) for name, result in results.items()]
    print(*blocks, sep="\n\n")


def _translate_table(table: Table, translator: AdviceTranslator) -> Table:
    if "advice" not in table:
        return table
    return table | {"advice": list(map(translator.translate_text, table["advice"]))}


def _format_result(fit: Any, name: str, result: Any, translator: AdviceTranslator) -> str:
    if isinstance(result, dict):
        table = {key: [value] for key, value in result.items()}
    elif hasattr(result, "columns"):
        table = _translate_table(convert_to_table(result), translator)
    elif hasattr(result, "build_page"):
        return translator.translate_page(result.build_page()).render_text()
    else:
        return repr(result)
    if name == "observations":
        table["row"][:MAX_ROWS] = map(fit.frame.source.row_label, table["row"][:MAX_ROWS])
    heading = name.upper() if name in ("anova", "cv") else name.replace("_", " ").capitalize()
    return render_section(Section(heading, table))


def _build_json_document(fit: Any, level: float, translator: AdviceTranslator) -> dict[str, Any]:
    if hasattr(fit, "coefficients"):  # Unlike `coefficients`, it does not import polars.
        coefficients = list_records(fit.tabulate_coefficients(check_level(level)))
    else:
        coefficients = fit.coefficients(level) if hasattr(fit, "coefficients") else []
    notes = list(map(translator.translate_text, fit.notes))
    document = {"coefficients": coefficients, "statistics": fit.statistics(), "notes": notes}
    return document | ({"smooths": fit.smooths()} if hasattr(fit, "smooths") else {})
