"""The `compare` and `analyze` commands."""

from collections.abc import Callable
from typing import Any

from hatmatrix.cli.advice import AdviceTranslator
from hatmatrix.cli.models import build_data_command
from hatmatrix.cli.options import build_options
from hatmatrix.cli.output import OUTPUT_GROUP, print_json
from hatmatrix.reporting.page import Section, render_section
from hatmatrix.reporting.tables import convert_to_table, list_records


def _show_comparison(frame: Any, translator: AdviceTranslator, json: bool = False) -> None:
    """Print the comparison table.

    json
        Print strict JSON.
    """
    table = convert_to_table(frame)
    table["remark"] = list(map(translator.translate_text, table["remark"]))
    if json:
        print_json({"models": list_records(table)})
        return
    models_by_remark: dict[str, list[str]] = {}
    for model, remark in zip(table["model"], table.pop("remark"), strict=True):
        models_by_remark.setdefault(remark, []).append(model)
    lines = ["Recommended is the smallest model within one standard error of the best."]
    lines += [f"{', '.join(models)}: {text}" for text, models in models_by_remark.items() if text]
    table["recommended"] = ["yes" if flag else "" for flag in table["recommended"]]
    print(render_section(Section(table=table, lines=lines)))


def _write_report(
    report: Any,
    translator: AdviceTranslator,
    output: str = "report.html",
    save: str | None = None,
    json: bool = False,
) -> None:
    """Write the report and print its findings.

    output
        The HTML file to write, or a Word file if its name ends in .docx.
    save
        Write the recommended model to this JSON file, for `hatmatrix predict`.
    json
        Print the findings as strict JSON.
    """
    report.save(output)
    if save:
        report.recommended_fit.save(save)
    page = translator.translate_page(report.build_page())
    if json:
        print_json({"findings": page.notes[: len(report.findings)], "report": output})
    else:
        confirmation = render_section(
            Section(lines=[report.catalog.format_message("report_written", path=output)])
        )
        print(page.render_text(), confirmation, sep="\n\n")


def build_analysis_command(function: Callable[..., Any]) -> Callable[..., None]:
    show_result: Any = _show_comparison if function.__name__ == "compare" else _write_report
    options = build_options(show_result, OUTPUT_GROUP, skip=2)
    return build_data_command(function, show_result, options)
