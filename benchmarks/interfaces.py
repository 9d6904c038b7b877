"""The calls that a job times: one fixed call, or one call through each interface."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import PythonCall

INTERFACES = ["pandas", "polars", "C array", "F array", "scikit-learn", "CSV", "Parquet", "command"]


@dataclass
class FixedCase:
    """One call on data of a fixed size, and its peers."""

    ours: PythonCall
    peers: list
    interfaces = ("fixed",)

    @property
    def answer(self):
        return self.ours.answer

    def iterate_calls(self, table, directory):
        yield "fixed", self.ours.run, None


@dataclass
class SweepCase:
    """`call(formula, data)` or `call(X, y)` does the job; `answer` takes numbers from its result.

    Arrays hold `predictors`, which are those of the formula if it is a plain sum of numeric
    columns. A `weighted` call is also given `weights=`. `estimator` makes the scikit-learn
    estimator for the same job. A job that only reads a finished fit needs few `interfaces`.
    """

    call: Callable
    formula: str
    answer: Callable
    peers: list
    weighted: bool = False
    predictors: list | None = None
    estimator: Callable | None = None
    interfaces: list = field(default_factory=INTERFACES.copy)

    def iterate_calls(self, table, directory):
        """For each interface: its name, our call, and any reading that a peer must do as well."""
        response = re.findall(r"\w+", self.formula.split("~")[0])[-1]
        words = {*re.findall(r"\w+", self.formula), *(["w"] if self.weighted else [])}
        frame = table[[name for name in table if name in words]]
        by_name = {"weights": "w"} if self.weighted else {}
        in_polars = pl.from_pandas(frame)

        def on(data):
            return lambda: self.call(self.formula, data, **by_name)

        yield "pandas", on(frame), None
        yield "polars", on(in_polars), None
        if predictors := self.predictors or self._parse_plain_sum(frame):
            y = frame[response].to_numpy(float)
            weights = {"weights": frame["w"].to_numpy()} if self.weighted else {}
            for order in "CF":
                x = np.array(frame[predictors], float, order=order)
                yield f"{order} array", lambda x=x: self.call(x, y, **weights), None
            if self.estimator:
                given = {"sample_weight": weights["weights"]} if weights else {}
                yield "scikit-learn", lambda: self.estimator().fit(x, y, **given), None
        for name, write, read in [
            ("CSV", in_polars.write_csv, pl.read_csv),
            ("Parquet", in_polars.write_parquet, pl.read_parquet),
        ]:
            if name in self.interfaces:
                write(path := Path(directory, f"table.{name.lower()}"))
                yield name, on(path), lambda read=read, path=path: read(path)

    def _parse_plain_sum(self, frame):
        terms = [term.strip() for term in self.formula.split("~")[1].split("+")]
        return terms if set(terms) <= set(frame.select_dtypes("number")) else None
