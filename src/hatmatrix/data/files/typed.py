"""Files that declare the types of their columns: Parquet, Stata, SPSS and SAS."""

import functools
import importlib.util
import itertools
import re
from collections.abc import Mapping
from typing import Any

lazy import polars as pl
lazy import pyarrow.parquet
lazy import pyreadstat

from hatmatrix.data.columns import format_label
from hatmatrix.data.files.grid import SAMPLE_ROWS, Block, BlockJobs, Grid, ReadOptions, Request
from hatmatrix.data.files.stored import StoredFile
from hatmatrix.data.lazy import translate_polars_errors
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.fork_safety import require_polars

#: The group that matches a file's first bytes names its format.
TYPED_SIGNATURE = re.compile(
    rb"(?P<parquet>PAR1[\0-\x1f])|(?P<sav>\$FL[23])|(?P<dta><stata_dta>|[\x66-\x73][\1\2]\1\0)"
    rb"|(?P<sas7bdat>\0{12}\xc2\xea\x81\x60)|(?P<xport>HEADER RECORD\*{7}LIB)"
)
_BLOCK_CELLS, _BLOCKS_PER_QUERY = 1 << 20, 8
_MAX_BUFFERED_BYTES = 1 << 20  # polars starts faster on bytes than on a path.


class TypedGrid(Grid):
    def __init__(
        self, file: StoredFile, kind: str, options: ReadOptions, partition: Mapping[str, Any]
    ) -> None:
        require_polars(file.origin)
        self.file, self.origin = file, file.origin
        is_large = file.size > _MAX_BUFFERED_BYTES
        with translate_polars_errors(self.origin):
            if kind == "parquet":
                frame = pl.scan_parquet(file.path if is_large else file.read_bytes(), glob=False)
            else:
                frame = _read_statistical_file(file, kind, options.encoding).lazy()
            if partition:
                frame = frame.with_columns(value.alias(key) for key, value in partition.items())
            self.frame = frame.head(options.last_row) if options.last_row else frame
            schema = frame.collect_schema()
            self.expected_rows = file.size / 8 / (len(schema) + 1)
            if is_large:
                self.expected_rows = self.frame.select(pl.len()).collect().item()
        self.dtypes = schema.dtypes()
        # pandas stores an unnamed index as a column.
        self.header = ["" if name.startswith("__index_level_") else name for name in schema]
        self.has_factors = kind == "parquet" and pl.Categorical in self.dtypes
        if self.has_factors and importlib.util.find_spec("pyarrow") is None:
            self.has_factors = False
            self.remarks = [f"Install pyarrow to keep the order of levels in {self.origin}."]

    def get_level_order(self, index: int) -> tuple[tuple[str, ...], bool] | None:
        """polars discards the level order of a dictionary column, so pyarrow reads it."""
        if not self.has_factors or self.dtypes[index] != pl.Categorical:
            return None
        with self.file.open_stream() as stream:
            reader = pyarrow.parquet.ParquetFile(stream)
            if reader.metadata.created_by.startswith("Polars"):  # Its Categorical has no order.
                return None
            batches = reader.iter_batches(columns=[self.header[index]])
            arrays = (batch.column(0) for batch in batches)
            orders = {(tuple(a.dictionary.to_pylist()), a.type.ordered) for a in arrays}
        return orders.pop() if len(orders) == 1 else None

    def iter_blocks(self, request: Request, keeps_empty_rows: bool) -> BlockJobs:
        # Select by index, because polars reads some names as patterns.
        query = self.frame.select(pl.nth(list(request) or [0]))
        block_rows = max(_BLOCK_CELLS // (len(request) + 1), SAMPLE_ROWS)
        step = _BLOCKS_PER_QUERY * block_rows  # A streaming query would read far ahead.
        for start in itertools.count(0, step):
            try:
                with translate_polars_errors(self.origin):
                    frame = query.slice(start, step).collect()
            finally:
                self.file.check_unchanged()
            # Split between row groups, so that their numbers need no copy.
            begin = 0
            for end in itertools.accumulate(frame.to_series().chunk_lengths() or [0]):
                if end - begin >= block_rows // 4 or end == frame.height:
                    part, begin = frame.slice(begin, end - begin), end
                    cells: Any = dict(zip(request, part.get_columns(), strict=False))
                    yield functools.partial(Block, cells, range(part.height), part.height)
            if frame.height < step:
                return


def _read_statistical_file(file: StoredFile, kind: str, encoding: str | None) -> pl.DataFrame:
    """Read a whole file. A column whose values all have labels becomes an ordered factor."""
    try:
        read_file = getattr(pyreadstat, f"read_{kind}")
        frame, metadata = read_file(file.path, encoding=encoding, output_format="polars")
        label_sets = metadata.value_labels
        catalogs = file.path.with_suffix(".sas7bcat"), file.path.with_name("formats.sas7bcat")
        if kind == "sas7bdat" and (catalog := next((c for c in catalogs if c.exists()), None)):
            label_sets = pyreadstat.read_sas7bcat(catalog, output_format="dict")[1].value_labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise HatmatrixError(f"{file.origin} is not a readable .{kind} file: {error}") from error
    file.check_unchanged()
    columns = []
    for column in frame:
        if column.dtype == pl.String:
            column = column.replace("", None)
        labels = label_sets.get(metadata.variable_to_label.get(column.name), {})
        values = column.drop_nulls().unique().sort().to_list() if labels else []
        if values and all(value in labels for value in values):
            levels = [format_label(labels[value]) for value in values]
            factor = pl.Enum(list(dict.fromkeys(levels)))
            column = column.replace_strict(values, levels, return_dtype=factor)
        columns.append(column)
    return pl.DataFrame(columns)
