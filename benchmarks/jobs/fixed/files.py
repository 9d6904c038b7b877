"""From a file to a fit. The peer of a CSV job only reads the file, so the goal is 0.8x."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import hatmatrix as hm
from benchmarks.datasets import make_linear_data, name_columns
from benchmarks.harness import PythonCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def build_frame(row_count, column_count):
    return pl.DataFrame(name_columns(*make_linear_data(row_count, column_count)))


def build_fit_call(file_name):
    """Return a temporary path, and a call that fits the file there and keeps it from removal."""
    directory = tempfile.TemporaryDirectory()
    path = Path(directory.name, file_name)

    def fit_file(directory=directory):
        return hm.ols("y ~ .", path).coefficients()

    return path, PythonCall("", fit_file, lambda table: table["estimate"])


def build_csv_case(frame, float_precision=6):
    path, ours = build_fit_call("data.csv")
    frame.write_csv(path, float_precision=float_precision)
    peer = PythonCall(
        "polars, reading only", lambda: pl.read_csv(path), lambda data: hm.ols("y ~ .", data).coef
    )
    return FixedCase(ours, [peer])


@register_job("CSV file to fit, 6 decimals", "2e6 x 20")
def build_rounded_case():
    return build_csv_case(build_frame(2_000_000, 20))


@register_job("CSV file to fit, all digits", "2e6 x 20")
def build_every_digit_case():
    return build_csv_case(build_frame(2_000_000, 20), float_precision=None)


@register_job("CSV file to fit, short", "1e5 x 10")
def build_short_case():
    return build_csv_case(build_frame(100_000, 10))


@register_job("CSV file to fit, wide", "5e4 x 200")
def build_wide_case():
    return build_csv_case(build_frame(50_000, 200))


@register_job("CSV file to fit, two text columns", "5e5 x 12")
def build_text_case():
    labels = np.random.default_rng(0).choice(["north", "south", "east", "west"], (2, 500_000))
    return build_csv_case(build_frame(500_000, 10).with_columns(g=labels[0], h=labels[1]))


@register_job("Workbook to fit", "2e4 x 10")
def build_workbook_case():
    path, ours = build_fit_call("data.xlsx")
    build_frame(20_000, 10).write_excel(path)

    def fit_with_cholesky():
        from sklearn.linear_model import Ridge

        frame = pl.read_excel(path)
        return Ridge(alpha=0, solver="cholesky").fit(frame.drop("y").to_numpy(), frame["y"])

    peer = PythonCall(
        "polars and scikit-learn", fit_with_cholesky, lambda fit: np.r_[fit.intercept_, fit.coef_]
    )
    return FixedCase(ours, [peer])
