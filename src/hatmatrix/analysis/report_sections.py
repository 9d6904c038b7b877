"""The sections of a report, between its findings and its code."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.analysis.effects import Effects
from hatmatrix.analysis.final_model import FinalModel
from hatmatrix.analysis.input_table import InputTable, sample_rows
from hatmatrix.analysis.model_summary import build_model_summary
from hatmatrix.analysis.summary import Summary
from hatmatrix.analysis.validation import FINAL, MAX_COMPARISON_ROWS
from hatmatrix.data.columns import DAYS, convert_to_categorical
from hatmatrix.inference.estimates import compute_critical_value
from hatmatrix.reporting import report_plots
from hatmatrix.reporting.localization import MessageCatalog
from hatmatrix.reporting.report import ReportBlock, ReportSection
from hatmatrix.reporting.tables import build_table, convert_to_table

_MAX_TABLE_COLUMNS, _MAX_PLOT_COLUMNS, _MAX_CURVES = 60, 11, 6
_MAX_POINTS = 100_000


def build_sections(summary: Summary) -> list[ReportSection]:
    model, catalog = summary.model, summary.catalog
    is_testable = model.fit is not None and not model.is_degenerate
    blocks = {
        "choices": [ReportBlock(paragraphs=summary.list_choices())] * is_testable,
        "data": [*_build_data_blocks(summary), *_build_exclusion_blocks(summary)],
        "fit": list(_build_fit_blocks(model, summary.effects, catalog)) if model.fit else [],
        "checks": list(_build_check_blocks(summary)) if is_testable else [],
        "comparison": list(_build_comparison_blocks(summary)),
    }
    sections = []
    for key, parts in blocks.items():
        sections += [ReportSection(catalog.format_message(key), parts)] * bool(parts)
        if key == "fit" and is_testable:
            sections.append(build_model_summary(model.fit, catalog.language))
    return sections


def _convert_axis(table: InputTable, name: str, values: Any) -> Any:
    """Return the values of a date or timestamp column as datetime64, and others unchanged."""
    if (day_length := table.get_day_length(name)) is None:
        return values
    first = table.convert_to_datetime(name, values[0]).replace(tzinfo=None)
    seconds = ((values - values[0]) * (86_400 / day_length)).astype("timedelta64[s]")
    return np.datetime64(first, "s") + seconds


def _build_data_blocks(summary: Summary) -> Iterator[ReportBlock]:
    model, catalog, effects = summary.model, summary.catalog, summary.effects
    table, frame, y, inputs = model.used_table, model.frame, model.response, model.spec.inputs
    format_message = catalog.format_message
    sentences = [format_message("rows", n=len(table))]
    sentences += [format_message("dropped", count=frame.n_dropped)] * bool(frame.n_dropped)
    sentences += [format_message("weighted")] * bool(model.spec.weights)
    sentences += [
        format_message("similar_levels", name=name, levels=similar_levels)
        for name, similar_levels in frame.design.similar_levels.items()
    ]
    if len(inputs) > _MAX_TABLE_COLUMNS:
        sentences += [format_message("first_columns", shown=_MAX_TABLE_COLUMNS, count=len(inputs))]
    responses = model.profile.y[model.rows]
    label = effects.outcome if model.fit else y
    numeric_rows, factor_rows = [_summarize_numbers(label, responses)], []
    panels: dict[str, Any] = {}
    plotted = sample_rows(np.arange(len(table)), _MAX_POINTS)
    for name in inputs[:_MAX_TABLE_COLUMNS]:
        values = table.get_numbers(name)
        if values is None or (model.fit and effects.is_categorical(name)):
            column = convert_to_categorical(table.columns[name])
            counts = np.bincount(column.codes + 1, minlength=len(column.levels) + 1)[1:]
            levels = [
                f"{column.levels[code]} ({counts[code]:,})"
                for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            ]
            factor_rows.append((name, catalog.format_list(levels)))
            panels[name] = column.codes[plotted], column.levels
            continue
        if table.get_day_length(name):
            ends = (table.format_value(name, get(values)) for get in (np.nanmin, np.nanmax))
            first, last = ends
            sentences.append(format_message("date_range", name=name, first=first, last=last))
        else:
            numeric_rows.append(_summarize_numbers(name, values))
        if len(panels) < _MAX_PLOT_COLUMNS:
            panels[name] = _convert_axis(table, name, values[plotted]), None
    yield ReportBlock(
        paragraphs=[catalog.join_sentences(*sentences), *table.origin.remarks],
        table=build_table(
            ("column", "mean_value", "sd", "minimum", "median", "maximum"), numeric_rows
        ),
    )
    if factor_rows:
        yield ReportBlock(table=build_table(("column", "levels"), factor_rows))
    caption = catalog.join_sentences(
        format_message("overview", y=y),
        format_message("first_columns", shown=_MAX_PLOT_COLUMNS, count=len(inputs))
        * (len(inputs) > _MAX_PLOT_COLUMNS),
        format_message("sampled", count=len(plotted)) * (len(plotted) < len(table)),
    )
    panels = dict(list(panels.items())[:_MAX_PLOT_COLUMNS])
    draw_figure = partial(report_plots.plot_overview, label, responses[plotted], panels)
    yield ReportBlock(draw_figure=draw_figure, caption=caption)


def _summarize_numbers(name: str, values: Any) -> tuple[Any, ...]:
    x = values[np.isfinite(values)]
    std = x.std(ddof=1) if len(x) > 1 else np.nan
    return name, x.mean(), std, x.min(), np.median(x), x.max()


def _build_exclusion_blocks(summary: Summary) -> Iterator[ReportBlock]:
    model, catalog = summary.model, summary.catalog
    if not len(model.bad_rows):
        return
    table, origin = model.profile.table.select_rows(model.bad_rows[:50]), model.table.origin
    columns: dict[str, Any] = {"row": [str(origin.row_label(int(p))) for p in table.positions]}
    columns[f"{model.response}\u200b"] = model.profile.y[model.bad_rows[:50]]
    for name in model.spec.inputs[:6]:
        values: Any = table.get_numbers(name)
        values = convert_to_categorical(table.columns[name]).codes if values is None else values
        # The zero-width space keeps a user's column name from being translated.
        columns[f"{name}\u200b"] = [table.format_value(name, value) for value in values]
    has_header = origin.index is None and origin.row_label(0) != 0
    numbering = catalog.format_message("numbering_file" if has_header else "numbering")
    yield ReportBlock(catalog.format_message("exclusion_heading"), [numbering], columns)
    if coefficients := summary.exclusion_table:
        coefficients = {name: coefficients[name] for name in ("term", "before", "after")}
        yield ReportBlock(
            "", [catalog.format_message("exclusion_table")], _label_terms(coefficients, catalog)
        )


def _label_terms(table: dict[str, Any], catalog: MessageCatalog) -> dict[str, Any]:
    terms = list(table["term"])
    return table | {
        "term": [catalog.get_name(t) if t == "Intercept" else t for t in terms[:1]] + terms[1:]
    }


def _build_fit_blocks(
    model: FinalModel, effects: Effects, catalog: MessageCatalog
) -> Iterator[ReportBlock]:
    fit, table = model.fit, model.fit.tabulate_coefficients()
    sentences = [catalog.format_message("coefficients")]
    sentences += [
        catalog.format_message("days" if unit == DAYS else "seconds", name=name)
        for name, unit in fit.design.units.items()
    ]
    if effects.scale != "difference":
        with np.errstate(over="ignore"):
            ratios = {name: np.exp(table[name]) for name in ("estimate", "lower", "upper")}
        table = {name: values for name, values in table.items() if name not in ("lower", "upper")}
        table |= {effects.scale: ratios.pop("estimate")} | ratios
        sentences[0] = catalog.format_message("ratios")
    yield ReportBlock("", [catalog.join_sentences(*sentences)], _label_terms(table, catalog))
    if model.is_degenerate:
        return
    if len(effects.tests) > 1:
        rows = [(effects.format_label(t), t.df, t.p_value, t.adjusted) for t in effects.tests]
        tests = build_table(("predictor", "df", "p_value", "adjusted_p_value"), rows)
        yield ReportBlock(paragraphs=[catalog.format_message("terms")], table=tests)
    yield from _build_curve_blocks(model, effects, catalog)


def _build_curve_blocks(
    model: FinalModel, effects: Effects, catalog: MessageCatalog
) -> Iterator[ReportBlock]:
    table, time = model.used_table, model.profile.time
    if model.spec.has_smooths:
        yield ReportBlock(draw_figure=model.fit.plot, caption=catalog.format_message("smooths"))
        return
    critical, curves = compute_critical_value(0.95, model.fit.estimates.df), {}
    for name in [test.name for test in effects.significant_tests if not test.season][:_MAX_CURVES]:
        is_curved = effects.is_curved(name) or model.spec.replacements.get(name, "")[:4] == "log("
        if is_curved and not effects.list_partners(name):
            grid = effects.build_grid(name)
            estimate, std_error = effects.estimate_differences(name, grid, grid[len(grid) // 2])
            band = estimate + critical * np.array([[0], [-1], [1]]) * std_error
            band = band if effects.scale == "difference" else np.exp(band)
            curves[name] = _convert_axis(table, name, grid), band
    if curves:
        draw_figure = partial(report_plots.plot_curves, curves, catalog.get_name(effects.scale))
        yield ReportBlock(draw_figure=draw_figure, caption=catalog.format_message("curves"))
    if time and not model.spec.cluster and (times := table.get_numbers(time)) is not None:
        rows = sample_rows(np.flatnonzero(np.isfinite(times)), 5000)
        fitted = model.fit.predict(table.select_rows(rows).source)
        draw_figure = partial(
            report_plots.plot_series,
            _convert_axis(table, time, times[rows]),
            model.profile.y[model.rows[rows]],
            np.exp(fitted) if model.spec.is_log else fitted,
            (time, model.response),
        )
        caption = catalog.format_message("series", y=model.response)
        yield ReportBlock(draw_figure=draw_figure, caption=caption)


def _build_check_blocks(summary: Summary) -> Iterator[ReportBlock]:
    model, catalog, table = summary.model, summary.catalog, None
    fit = model.fit if model.spec.covariance == "ar1" else model.independent_fit
    cautions = catalog.join_sentences(*summary.describe_cautions())
    if not (model.has_many_levels or model.spec.has_smooths):
        checks = convert_to_table(fit.checks())
        if not model.profile.has_row_order:
            kept = [i for i, test in enumerate(checks["test"]) if test != "durbin_watson"]
            checks = {name: [values[i] for i in kept] for name, values in checks.items()}
        table = {"test": list(map(catalog.get_name, checks["test"]))}
        table |= {name: checks[name] for name in ("statistic", "p_value")}
    rule = catalog.format_message("skipped_steps" if model.has_many_levels else "check_rule")
    draw_figure, caption = partial(fit.plot, "residuals"), catalog.format_message("residuals")
    yield ReportBlock("", list(filter(None, [rule, cautions])), table, draw_figure, caption)


def _build_comparison_blocks(summary: Summary) -> Iterator[ReportBlock]:
    validation, catalog, model = summary.validation, summary.catalog, summary.model
    scored = [row for row in validation.rows if validation.get_row(row["model"])]
    if not (scored and validation.comparison):
        return
    metric, skipped = validation.metric, validation.skipped_models
    failed = [r["model"] for r in validation.rows if r not in scored and r["model"] not in skipped]
    fold_count = validation.comparison.fold_count
    sentences = [catalog.format_message("method", folds=fold_count)]
    if validation.get_row(FINAL):
        is_selected = model.spec.build_call().formula != model.profile.spec.build_call().formula
        sentences += [catalog.format_message("final_optimism")] * is_selected
        sentences += [catalog.format_message("gamma_form", y=model.response)] * model.spec.is_log
    if len(model.rows) > MAX_COMPARISON_ROWS:
        sentences.append(catalog.format_message("sampled", count=MAX_COMPARISON_ROWS))
    if failed:
        sentences.append(
            catalog.format_message("not_fitted", models=list(map(catalog.get_name, failed)))
        )
    table: dict[str, Any] = {"model": [catalog.get_label(row["model"]) for row in scored]}
    columns = [name for name in scored[0] if name not in ("model", "recommended", "remark")]
    table |= {name: np.array([row[name] for row in scored], dtype=float) for name in columns}
    is_recommended = [row["model"] == summary.recommended for row in scored]
    table["recommended"] = ["✓" * flag for flag in is_recommended]
    arguments = table["model"], table[metric], table["std_error"], is_recommended
    draw_figure = partial(report_plots.plot_comparison, *arguments, catalog.get_name(metric))
    paragraphs = [catalog.join_sentences(*sentences), summary.describe_prediction()]
    yield ReportBlock("", paragraphs, table, draw_figure, catalog.format_message("errors"))
