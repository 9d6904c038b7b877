"""The Python script that reproduces a report. User text appears in it only in string literals."""

import os
from typing import Any

from hatmatrix.analysis.model_spec import ModelCall
from hatmatrix.analysis.summary import Summary
from hatmatrix.analysis.validation import FINAL


class _Variable(str):
    """The name of a variable in the script."""

    def __repr__(self) -> str:
        return str(self)


def build_script(summary: Summary, data: Any) -> str:
    """An array that was passed to `analyze` appears as a variable, such as `weights`."""
    model, validation, catalog = summary.model, summary.validation, summary.catalog
    is_path = isinstance(data, str | os.PathLike)
    read_call = f"hm.read({os.fspath(data)!r})" if is_path else getattr(data, "call", "")
    lines = ["import hatmatrix as hm", ""]
    lines.append(f"data = {read_call}" if read_call else f"# {catalog.format_message('code_data')}")
    if (model.table.positions[1:] < model.table.positions[:-1]).any():
        lines.append(f"# {catalog.format_message('code_sort')}")
    row_count, overrides = len(model.table), {}
    if len(model.bad_rows):
        lines.append(
            f"excluded = {model.bad_rows.tolist()}  # {catalog.format_message('code_indices')}"
        )
        lines.append(f"is_used = [index not in excluded for index in range({row_count})]")
        overrides["weights"] = _Variable("is_used")
        if weights := model.spec.weights:
            column = "weights" if weights == "(weights)" else f"data[{weights!r}]"
            lines.append(f"weights = [weight * flag for weight, flag in zip({column}, is_used)]")
            overrides["weights"] = _Variable("weights")

    def format_call(call: ModelCall) -> str:
        return f"hm.{call.model}({call.formula!r}, data{_format_options(call.options | overrides)})"

    if model.fit is not None:
        lines += ["", f"fit = {format_call(model.spec.build_call())}", "print(fit)"]
        if not model.is_degenerate:
            lines += ["print(fit.anova())", 'fit.plot("residuals")']
            is_checked = not (model.has_many_levels or model.spec.has_smooths)
            lines += ["print(fit.checks())"] * is_checked
    if validation.rows:
        names = sorted(
            {row["model"] for row in validation.rows} - {FINAL, *validation.skipped_models}
        )
        lines += ["", f"models = {{name: name for name in {names!r}}}"]
        if validation.get_row(FINAL):
            call = validation.fold_call
            lines.append(
                f"models[{FINAL!r}] = lambda formula, data, **options: hm.{call.model}("
                f"{call.formula!r}, data{_format_options(call.options)}, **options)"
            )
        options = {"models": _Variable("models")} | validation.options
        if validation.scheme == "blocks":
            count = validation.fold_count
            lines.append(f"folds = [i * {count} // {row_count} for i in range({row_count})]")
        if not isinstance(options["folds"], int | str):
            options["folds"] = _Variable("folds")
        lines.append(f"print({format_call(ModelCall('compare', validation.formula, options))})")
        if summary.recommended and (summary.recommended != FINAL or model.spec.is_log):
            call = validation.build_call(summary.recommended)
            lines.append(f"recommended = {format_call(call)}")
    return "\n".join(lines)


def _format_options(options: dict[str, Any]) -> str:
    return "".join(
        f", {name}={name if value == f'({name})' else repr(value)}"
        for name, value in options.items()
        if value is not None
    )
