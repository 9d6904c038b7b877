"""Time and peak memory of streamed fits: `python -m benchmarks.large_file DIRECTORY [WORD...]`.

Writes a 3 GB CSV file and a tenth of it into the directory, unless they are there, and runs each
command whose name has one of the words in a process of its own. Needs a POSIX system.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

BLOCK_ROWS = 100_000
SIZES = {"tenth.csv": 15, "whole.csv": 150}

COMMANDS = {
    "ols": ["ols", "FILE", "y ~ .", "--save", "MODEL"],
    "robust": ["ols", "FILE", "y ~ .", "--covariance", "HC3", "--anova"],
    "boxcox": ["boxcox", "FILE", "exp(y / 20) ~ ."],
    "stepwise": ["stepwise", "FILE", "y ~ ."],
    "subsets": ["best_subsets", "FILE", "y ~ . - g"],
    "pcr": ["pcr", "FILE", "y ~ ."],
    "ridge": ["ridge", "FILE", "y ~ ."],
    "lasso": ["lasso", "FILE", "y ~ ."],
    "splines": ["ols", "FILE", "y ~ ns(x1, df=5) + g"],
    "knots": ["regression_spline", "FILE", "y ~ x1"],
    "glm": ["glm", "FILE", "(y > 0) ~ .", "--family", "binomial"],
    "gam": ["gam", "FILE", "y ~ s(x1) + s(x2) + g"],
    "predict": ["predict", "MODEL", "FILE", "-o", "OUTPUT"],
}


def write_table(path, blocks):
    import numpy as np
    import polars as pl

    from benchmarks.datasets import make_linear_data, name_columns

    with open(path, "wb") as file:
        for block in range(int(blocks)):
            random = np.random.default_rng(block)
            x = make_linear_data(BLOCK_ROWS, 20, seed=block)[0]
            y = x[:, :10].sum(axis=1) + np.sin(x[:, 0]) + random.standard_normal(BLOCK_ROWS)
            frame = pl.DataFrame(
                name_columns(x, y) | {"g": random.choice(list("abcde"), BLOCK_ROWS)}
            )
            frame.write_csv(file, include_header=not block, float_precision=6)


def measure_command(arguments):
    started = time.perf_counter()
    command = [sys.executable, "-m", "hatmatrix", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - started:6.1f} s {peak / 1e6:5.0f} MB"


def main(directory, *words):
    paths = [Path(directory, name) for name in SIZES]
    for path in paths:
        if not path.exists():
            # In another process, since a child's peak memory counts its parent's.
            code = "from benchmarks.large_file import write_table\n"
            code += f"write_table({str(path)!r}, {SIZES[path.name]})"
            subprocess.run([sys.executable, "-c", code], check=True)
    print(" " * 8, *(f"{path.stat().st_size / 1e9:14.1f} GB" for path in paths))
    placeholders = {
        "MODEL": Path(directory, "model.json"),
        "OUTPUT": Path(directory, "predictions.csv"),
    }
    for name, arguments in COMMANDS.items():
        if not words or any(word in name for word in words):
            runs = (
                [(placeholders | {"FILE": path}).get(a, a) for a in arguments] for path in paths
            )
            print(f"{name:8}", *map(measure_command, runs), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
