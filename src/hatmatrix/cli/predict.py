"""The `predict` command: a saved model applied to a file of any size."""

import dataclasses
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

from cyclopts import Group

from hatmatrix.cli.advice import create_translator
from hatmatrix.cli.models import DATA_HELP, READING_OPTIONS, build_argument
from hatmatrix.cli.options import build_options, pop_option_values, set_signature
from hatmatrix.cli.paths import check_output_paths
from hatmatrix.cli.table_output import OutputBlock, convert_column, write_csv, write_xlsx
from hatmatrix.data.files import add_raw_columns, read
from hatmatrix.data.files.grid import Dialect
from hatmatrix.data.source import Chunk, Source
from hatmatrix.data.stream import StreamSource
from hatmatrix.design.frame_builder import select_columns
from hatmatrix.errors import HatmatrixError, HatmatrixWarning, check_choice, check_level, warn
from hatmatrix.reporting.tables import Table
from hatmatrix.runtime.atomic_write import open_atomic
from hatmatrix.serialization.model_file import load

_CHUNK_CELLS = 1 << 20
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsm", ".ods", ".parquet", ".gz", ".json", ".dta", ".sav")


@dataclasses.dataclass(frozen=True)
class PredictOptions:
    """The options of `hatmatrix predict`.

    output
        The .csv, .tsv or .xlsx file to write, in place of standard output.
    intervals
        Which intervals to add: prediction, confidence or none. By default, prediction intervals
        if the model can give them.
    level
        Their confidence level.
    weights
        The column of precisions that prediction intervals need after a weighted fit.
    scale
        "original" inverts a transform such as log(y), which gives the median of y.
    mean
        With a transform inverted, give the mean of y and no intervals.
    """

    output: str | None = None
    intervals: str | None = None
    level: float = 0.95
    weights: str | None = None
    scale: str | None = None
    mean: bool = False

    def __post_init__(self) -> None:
        check_level(self.level)
        if self.intervals is not None:
            check_choice("intervals", self.intervals, ("prediction", "confidence", "none"))
        if self.mean and self.intervals not in (None, "none"):
            raise HatmatrixError(f"--mean cannot be combined with --intervals {self.intervals}.")
        if self.suffix in _UNSUPPORTED_SUFFIXES:
            raise HatmatrixError(f"--output must be CSV, TSV or xlsx, not {self.output!r}.")

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.output or "")[1].lower()


_OPTIONS = [*build_options(PredictOptions, Group("Output", sort_key=2), skip=0), *READING_OPTIONS]


def write_predictions(model: str, new: str, /, **values: Any) -> None:
    """Write each row of a file with a saved model's prediction for it, as CSV or xlsx."""
    check_output_paths({"output": values.get("output")}, [model, new])
    translator = create_translator(_OPTIONS, model, new, *values.values())
    with translator.translate_messages():
        reading_values = pop_option_values(READING_OPTIONS, values)
        options, fit = PredictOptions(**values), load(model)
        if not hasattr(fit, "predict"):
            raise HatmatrixError(f"{model!r} holds a {type(fit).__name__}, which has no predict.")
        source = read(new, **reading_values)
        translator.preserve_texts(source.names)
        with warnings.catch_warnings(record=True) as caught:
            _predict_file(
                dataclasses.replace(
                    fit, training=dataclasses.replace(fit.training, is_pandas=False)
                ),
                source,
                options,
            )
        if messages := [each.message for each in caught if each.category is HatmatrixWarning]:
            warn(f"{messages[0]}" + " More follow in later rows." * (len(messages) > 1))


_ARGUMENTS = [
    build_argument("model", "A file that --save wrote."),
    build_argument("new", DATA_HELP),
]
set_signature(write_predictions, [*_ARGUMENTS, *_OPTIONS])


def _predict_file(fit: Any, source: StreamSource, options: PredictOptions) -> None:
    design = fit.design
    inputs = dict.fromkeys([*design.inputs, *filter(None, [options.weights])])
    if absent := [name for name in inputs if name not in source.names]:
        select_columns(source, absent, "The new data")  # raises, suggesting the closest name
    if design.decimal:
        source = source.with_default_decimal(design.decimal)
    raw = add_raw_columns(source.with_text_columns(design.text_inputs))
    table: Any = raw.source.table
    source = StreamSource(table, [*inputs, *raw.names])
    source.may_cache = False  # A single pass needs no cache.

    def build_block(chunk: Chunk) -> OutputBlock:
        results = _compute_results(fit, source.wrap_chunk(chunk), options)
        columns = [convert_column(chunk.columns[name], source.unit(name)) for name in raw.names]
        columns += map(convert_column, results.values())
        return OutputBlock(_build_header(raw.header, results), columns)

    def write_chunks(chunks: Iterator[Chunk]) -> Dialect:
        file.seek(0)  # The reader restarts the pass if a late row changes a column's type.
        file.truncate()
        blocks, dialect = map(build_block, chunks), raw.dialect
        if options.suffix == ".xlsx":
            decimal = dialect.decimal if table.grids[0].separator else None
            write_xlsx(file, blocks, decimal, table.options.text)
        else:
            is_file = options.output not in (None, "-")
            write_csv(file, blocks, _match_suffix(dialect, options.suffix), allow_bom=is_file)
        return dialect

    chunk_rows = _CHUNK_CELLS // len(source.names) + 1
    with _open_output(options.output) as file:
        if source.consume_chunks(write_chunks, chunk_rows) != raw.dialect:  # a late decimal comma
            source.consume_chunks(write_chunks, chunk_rows)


def _match_suffix(dialect: Dialect, suffix: str) -> Dialect:
    """Return the input's dialect, with another separator if the output's suffix requires it."""
    if suffix == ".tsv":
        return dataclasses.replace(dialect, separator="\t")
    if suffix == ".csv" and dialect.separator in "\t ":
        return dataclasses.replace(dialect, separator=";" if dialect.decimal == "," else ",")
    return dialect


def _build_header(input_names: Sequence[str], results: Table) -> list[str]:
    """Return the input's names and then the results'. A name in both gets the suffix _input."""
    header = list(input_names)
    for index, name in enumerate(input_names):
        while name in results and header[index] in (*results, *input_names):
            header[index] += "_input"
    return [*header, *results]


def _compute_results(fit: Any, rows: Source, options: PredictOptions) -> Table:
    if getattr(fit, "is_multiple", False):
        return {
            f"{name}_{single.quantiles[0]:g}": column
            for single in fit.single_fits
            for name, column in _compute_results(single, rows, options).items()
        }
    kind, weights, scale = options.intervals, options.weights, options.scale
    if options.mean:
        return {"fitted": fit.predict(rows, scale=scale, mean=True, weights=weights)}
    if kind != "none":
        try:
            frame = fit.intervals(rows, kind or "prediction", options.level, weights, scale=scale)
            return {name: frame[name].to_numpy() for name in frame.columns}
        except HatmatrixError:
            # If the rows are invalid, `predict` raises the same error below.
            if kind or weights:
                raise
    return {"fitted": fit.predict(rows, scale=scale)}


@contextmanager
def _open_output(path: str | None) -> Iterator[BinaryIO]:
    """Open a seekable file whose content reaches `path`, or stdout, only once it is complete."""
    is_stdout = path in (None, "-")
    with nullcontext(sys.stdout.buffer) if is_stdout else open_atomic(str(path)) as file:
        if not is_stdout and os.path.isfile(file.name):
            yield file
            return
        with tempfile.TemporaryFile() as buffer:
            yield buffer
            buffer.seek(0)
            shutil.copyfileobj(buffer, file)
