"""The full analysis, which has a budget in seconds and no peer."""

import numpy as np
import pandas as pd

import hatmatrix as hm
from benchmarks.datasets import make_linear_data, name_columns
from benchmarks.harness import PythonCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def build_analysis_case(rows, columns, level_count=4):
    """Data with a factor, a curve, unequal variance and skewed errors, so that remedies run."""
    x, y = make_linear_data(rows, columns - 1)
    random = np.random.default_rng(1)
    frame = pd.DataFrame(name_columns(x, np.exp((y + 2 * np.sin(2 * x[:, 0])) / y.std() / 3)))
    frame["g"] = random.choice([f"level {index}" for index in range(level_count)], rows)

    def size(page):
        print(f"The report of {rows:,} rows takes {len(page) / 1e6:.1f} MB.")

    return FixedCase(PythonCall("", lambda: hm.analyze("y ~ .", frame).html.encode(), size), [])


register_job("Analysis and report", "3000 x 10")(lambda: build_analysis_case(3000, 10))
register_job("Analysis and report, large", "1e6 x 20")(lambda: build_analysis_case(1_000_000, 20))
register_job("Analysis and report, many levels", "20000 x 5, 1000 levels")(
    lambda: build_analysis_case(20_000, 5, 1000)
)
