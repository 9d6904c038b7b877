"""NIST's Statistical Reference Datasets, read from the directory HATMATRIX_NIST."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import hatmatrix as hm
from tests.support import ROOT

NIST_DIRECTORY = Path(os.environ.get("HATMATRIX_NIST", ROOT.parent / "shared" / "data" / "nist"))
pytestmark = pytest.mark.skipif(
    not NIST_DIRECTORY.is_dir(), reason=f"{NIST_DIRECTORY} does not exist"
)

DEGREES = {"Norris": 1, "Pontius": 2, "Filip": 10} | {f"Wampler{i}": 5 for i in range(1, 6)}
LINEAR = [(name, f"y ~ poly(x1, {degree}, raw=TRUE)") for name, degree in DEGREES.items()]
LINEAR += [
    (name, "y ~ x1" + "".join(f" + I(x1^{power})" for power in range(2, degree + 1)))
    for name, degree in DEGREES.items()
]
LINEAR += [("NoInt1", "y ~ 0 + x1"), ("NoInt2", "y ~ x1 - 1"), ("Longley", "y ~ .")]

# The digits of the exact answer once the data are rounded to float64.
F_LIMITS = {"SiRstv": 13.1, "AtmWtAg": 10.2}
F_LIMITS |= {f"SmLs0{i}": (15, 10.2, 4.2)[(i - 1) // 3] for i in range(1, 10)}


def count_correct_digits(actual, certified):
    errors = np.abs(np.asarray(actual) - certified) / np.where(certified, np.abs(certified), 1)
    return -np.log10(max(np.max(errors), 1e-15))


def count_linear_digits(name, formula):
    path = NIST_DIRECTORY / "linear" / f"{name}.dat"
    certified = np.array(re.findall(r"^\s+B\d+\s+(\S+)\s+(\S+)", path.read_text(), re.M), float)
    y, *xs = np.loadtxt(path, skiprows=60).T
    table = hm.ols(formula, {"y": y} | {f"x{i}": x for i, x in enumerate(xs, 1)}).coefficients()
    return count_correct_digits(table["estimate"], certified[:, 0]), count_correct_digits(
        table["std_error"], certified[:, 1]
    )


def count_f_statistic_digits(name):
    path = NIST_DIRECTORY / "anova" / f"{name}.dat"
    certified = float(re.search(r"^Between.*\s(\S+)\s*$", path.read_text(), re.M)[1])
    group, y = np.loadtxt(path, skiprows=60).T
    fit = hm.ols("y ~ factor(group)", {"group": group, "y": y})
    return count_correct_digits(fit.statistics()["f_statistic"], certified)


@pytest.mark.parametrize(("name", "formula"), LINEAR)
def test_thirteen_digits_in_every_coefficient_and_standard_error(name, formula):
    assert min(count_linear_digits(name, formula)) >= 13


@pytest.mark.parametrize("name", F_LIMITS)
def test_f_statistic_is_within_a_digit_of_the_limit(name):
    assert count_f_statistic_digits(name) >= F_LIMITS[name] - 1
