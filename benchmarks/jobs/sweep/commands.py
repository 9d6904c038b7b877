"""Each family's command in a new process, beside a script that a user would otherwise run."""

import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.datasets import NUMERIC, SUM
from benchmarks.harness import PythonCall
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job

PREAMBLE = f"""import sys, polars
d = polars.read_csv(sys.argv[1]); X, y = d[{NUMERIC}].to_numpy(), d["y"].to_numpy()
"""
SCALED = "from sklearn.linear_model import *; X = (X - X.mean(0)) / X.std(0)\n"
SCRIPTS = {
    "ols": (
        f"y ~ {SUM}",
        "import statsmodels.api as sm; print(sm.OLS(y, sm.add_constant(X)).fit().summary())",
    ),
    "ridge": (f"y ~ {SUM}", SCALED + "print(RidgeCV().fit(X, y).coef_)"),
    "lasso": (f"y ~ {SUM}", SCALED + "print(LassoCV(cv=10).fit(X, y).coef_)"),
    "loess": (
        "curve ~ x5",
        "from fastloess import Loess\n"
        "loess = Loess(0.75, iterations=0, degree='quadratic')\n"
        "print(loess.fit(d['x5'].to_numpy(), d['curve'].to_numpy()))",
    ),
}


class Command(SweepCase):
    def iterate_calls(self, table, directory):
        yield "command", self.call, None


def register(model, formula, script):
    @register_job(f"command, {model}")
    def command(table):
        directory = tempfile.TemporaryDirectory()  # removed once the entry is garbage-collected
        pl.from_pandas(table).write_csv(path := Path(directory.name, "table.csv"))

        def run(*arguments, directory=directory):
            return subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

        # The other jobs compare the answers; these only have to succeed.
        peer = PythonCall(
            "a Python script", lambda: run("-c", PREAMBLE + script, path), lambda _: 1
        )
        return Command(
            lambda: run("-m", "hatmatrix", model, path, formula), "", lambda _: 1, [peer]
        )


for model, (formula, script) in SCRIPTS.items():
    register(model, formula, script)
