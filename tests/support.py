"""Data and stored reference results that several test files use."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parent.parent

#: Eight rows whose slope in y ~ x is 107/84.
D = {"x": np.arange(1.0, 9.0), "g": list("aaabbbbb"), "y": np.array([1.0, 3, 2, 6, 5, 8, 7, 11])}


def dataset(name):
    """Read a table from examples/ or tests/data/ as R's read.csv does."""
    path = ROOT / "examples" / f"{name}.csv"
    path = path if path.exists() else ROOT / "tests" / "data" / f"{name}.csv"
    return pd.read_csv(path, keep_default_na=False, na_values=["NA"])


@cache
def reference(name):
    """Load the JSON output of tests/reference/<name>.R."""
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text("utf-8"))


def assert_close(actual, expected, tolerance=1e-8):
    """Compare with rtol=`tolerance` and atol=`tolerance` * max|expected| / 1000. None is NaN."""
    expected = np.array(expected, dtype=float)
    largest = np.max(np.abs(expected), initial=0.0, where=np.isfinite(expected))
    np.testing.assert_allclose(
        np.array(actual, dtype=float), expected, rtol=tolerance, atol=tolerance * largest * 1e-3
    )
