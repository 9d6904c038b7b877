"""python -m benchmarks.first_call [WORD ...]: fits in a new process with an empty cache.

Each cell gives the seconds of a first fit with its printout, imports included, and of the slowest
of four repeats.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.datasets import SUM, make_mixed_table

LINEAR, CURVE = f"y ~ {SUM} + g", "curve ~ x5"
CALLS = [
    *((model, LINEAR) for model in ("ols", "stepwise", "best_subsets", "pcr", "ridge", "lasso")),
    *((model, CURVE) for model in ("regression_spline", "smoothing_spline", "local_polynomial")),
    ("loess", CURVE),
    ("loess", "curve ~ x4 + x5"),
    ("gam", "curve ~ s(x2) + s(x4) + s(x5) + g"),
    ("analyze", LINEAR),
]
SCRIPT = """import sys, time
started, seconds = time.perf_counter(), []
import hatmatrix
for _ in range(5):
    str(getattr(hatmatrix, sys.argv[1])(*sys.argv[2:]))
    seconds.append(time.perf_counter() - started - sum(seconds))
print(f"{seconds[0]:.1f}, {max(seconds[1:]):.1f}")
"""


def time_first_call(model, formula, rows):
    with tempfile.TemporaryDirectory() as directory:
        pl.from_pandas(make_mixed_table(rows)).write_csv(path := Path(directory, "table.csv"))
        command = [sys.executable, "-c", SCRIPT, model, formula, path]
        return subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": directory})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 1000, 10_000])
    options = parser.parse_args()
    print(f"| Model | Formula | {' | '.join(f'{rows:,} rows' for rows in options.rows)} |")
    print("|---" * (2 + len(options.rows)) + "|")
    for model, formula in CALLS:
        if any(word in model for word in options.words):
            cells = [
                time_first_call(model, formula, rows).decode().strip() for rows in options.rows
            ]
            print(f"| {model} | {formula.replace(SUM, '...')} | {' | '.join(cells)} |", flush=True)


main()
