"""Files as people save them. The peer is polars, told how to read each, and then scikit-learn."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import polars as pl
from sklearn.linear_model import Ridge

import hatmatrix as hm
from benchmarks.harness import PythonCall
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job

NUMBERS = ["y", "x4", "x5", "x7", "x9", "x10"]
EXTRA = pl.col("extra")


@dataclass
class FileCase(SweepCase):
    """A job that brings its own data, and whose peers do their own reading."""

    def iterate_calls(self, table, directory):
        yield self.interfaces[0], self.call, None


def fit_ridge(frame):
    if frame.schema["extra"] == pl.String:
        frame = frame.to_dummies("extra", drop_first=True)
    frame = frame.drop_nulls()
    return Ridge(0).fit(frame.drop("y").to_numpy(), frame["y"].to_numpy())


def build_file_case(table, extra, write, read, data=Path, interface="CSV"):
    """`y ~ .` on six plain columns and an `extra` one, from the file that `write` makes."""
    directory = tempfile.TemporaryDirectory()  # removed once the entry is garbage-collected
    path = Path(directory.name, "table")
    write(pl.from_pandas(table).select(*NUMBERS, extra=extra), path)
    peer = PythonCall(
        "polars, scikit-learn", lambda: fit_ridge(read(path)), lambda f: f.coef_[:5], 1e-6
    )

    def run_ours(directory=directory):
        return hm.ols("y ~ .", data(path)).coefficients()

    return FileCase(run_ours, "", lambda fit: fit["estimate"][1:6], [peer], interfaces=[interface])


def register_csv_job(name, extra, parsed=None, written=None, read=None, data=Path):
    def reader(path):
        frame = pl.read_csv(path, **read or {})
        return frame if parsed is None else frame.with_columns(parsed)

    write = partial(pl.DataFrame.write_csv, **written or {})
    register_job(f"CSV with {name}")(
        partial(build_file_case, extra=extra, write=write, read=reader, data=data)
    )


def format_column(column, spell):
    return pl.col(column).map_elements(spell, pl.String)


TIMESTAMP = pl.from_epoch(pl.col("x6").cast(pl.Int64))
EUROPEAN = {"separator": ";", "decimal_comma": True}
SPACES = {"separator": " "}

register_csv_job("a text factor", "g")
register_csv_job(
    "quotes and CRLF", "g", written={"quote_style": "always", "line_terminator": "\r\n"}
)
register_csv_job(
    "missing values", "incomplete", written={"null_value": "NA"}, read={"null_values": "NA"}
)
register_csv_job("exponents", "x3", written={"float_scientific": True})
register_csv_job("decimal commas", "x3", written=EUROPEAN, read=EUROPEAN)
register_csv_job("spaces", "x3", written=SPACES, read=SPACES, data=partial(hm.read, **SPACES))
register_csv_job("gzip", "x3", written={"compression": "gzip", "check_extension": False})
register_csv_job(
    "thousands", format_column("x3", "{:,.2f}".format), EXTRA.str.replace_all(",", "").cast(float)
)
register_csv_job(
    "percent signs", format_column("x3", "{:.2f}%".format), EXTRA.str.strip_suffix("%").cast(float)
)
for kind, form in {"ISO dates": "%F", "ISO times": "%FT%T", "US times": "%m/%d/%Y %H:%M"}.items():
    register_csv_job(
        kind, TIMESTAMP.dt.strftime(form), EXTRA.str.to_datetime(form).dt.epoch("s") / 1e7
    )


@register_job("Parquet with a text factor")
def build_parquet_case(table):
    return build_file_case(
        table, "g", pl.DataFrame.write_parquet, pl.read_parquet, interface="Parquet"
    )


@register_job("LazyFrame of Parquet")
def build_lazy_case(table):
    write, read = pl.DataFrame.write_parquet, pl.read_parquet
    return build_file_case(table, "x3", write, read, pl.scan_parquet, "polars")


@register_job("Dask DataFrame in memory")
def build_partitioned_case(table):
    frame = dd.from_pandas(table[[*NUMBERS, "x3"]].rename(columns={"x3": "extra"}), 4).persist()
    return build_file_case(
        table,
        "x3",
        pl.DataFrame.write_ipc,
        lambda _: pl.from_pandas(frame.compute()),
        lambda _: frame,
        "pandas",
    )
