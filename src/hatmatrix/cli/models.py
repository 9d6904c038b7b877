"""Commands that read a data file, call a library function and show its result."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from cyclopts import Group, Parameter

from hatmatrix.cli.advice import AdviceTranslator, create_translator
from hatmatrix.cli.options import (
    Option,
    build_options,
    flatten_annotation,
    get_signature,
    pop_option_values,
    set_signature,
)
from hatmatrix.cli.output import OUTPUT_GROUP, OutputOptions, show_fit
from hatmatrix.cli.paths import check_output_paths
from hatmatrix.data.files import read

MODEL_GROUP = Group("Model", sort_key=1)
READING_OPTIONS = build_options(read, Group("Reading", sort_key=3), skip=1)
DATA_HELP = 'A CSV, TSV, xlsx, Parquet, Stata, SPSS or SAS file, or "-" for standard input.'
_OUTPUT_PATH_OPTIONS = ("save", "plot", "output")


def build_data_command(
    function: Callable[..., Any],
    show_result: Callable[..., None],
    output_options: Sequence[Option],
) -> Callable[..., None]:
    """Return a command that passes `function(formula, data, ...)` to `show_result`."""
    model_options = build_options(function, MODEL_GROUP, skip=2)
    options = [*model_options, *output_options, *READING_OPTIONS]

    def run_command(data: str, formula: str, **values: Any) -> None:
        if "~" in data and "~" not in formula:
            data, formula = formula, data
        outputs = {
            option.name: values.get(option.name, option.default)
            for option in output_options
            if option.name in _OUTPUT_PATH_OPTIONS
        }
        check_output_paths(outputs, [data, values.get("sigma")])
        translator = create_translator(options, data, formula, *values.values())
        with translator.translate_messages():
            source = read(data, **pop_option_values(READING_OPTIONS, values))
            translator.preserve_texts(source.names)
            result = function(
                formula, source, **pop_option_values(model_options, values, source.names)
            )
            show_result(result, translator, **values)
        # The text summary of a fit already includes these remarks.
        if values.get("json") or not hasattr(result, "notes"):
            translator.print_remarks(source.remarks)

    arguments = [
        build_argument("data", DATA_HELP),
        build_argument("formula", 'Such as "y ~ x + g", in quotes.'),
    ]
    set_signature(run_command, [*arguments, *options])
    run_command.__doc__ = (inspect.getdoc(function) or "").partition("\n\n")[0]
    return run_command


def build_argument(name: str, help_text: str) -> inspect.Parameter:
    settings = Parameter(help=help_text, allow_leading_hyphen=help_text is DATA_HELP)
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_ONLY, annotation=Annotated[str, settings]
    )


def build_model_command(model: Callable[..., Any]) -> Callable[..., None]:
    result_types = list(flatten_annotation(get_signature(model).return_annotation))
    options = [
        option
        for option in build_options(OutputOptions, OUTPUT_GROUP, skip=0)
        if any(OutputOptions.is_supported(option.name, each) for each in result_types)
    ]

    def show_result(fit: Any, translator: AdviceTranslator, **values: Any) -> None:
        show_fit(fit, OutputOptions(**values), translator)

    return build_data_command(model, show_result, options)
