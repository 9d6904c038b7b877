"""NIST's 27 nonlinear regression sets, from both starting points, at default settings."""

import re

import numpy as np
import pytest

import hatmatrix as hm
from tests.reference import test_nist

pytestmark = test_nist.pytestmark

NAMES = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1 Kirby2
Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42 Rat43
Roszman1 Thurber"""


def read_problem(name):
    """Return the formula, the data, and rows of two starts, the estimate and its standard error."""
    path = test_nist.NIST_DIRECTORY / "nonlinear" / f"{name}.dat"
    text = path.read_text()
    sides = re.search(r"^\s+(y|log\[y\])\s+=(.*?)\+\s+e\s*$", text, re.M | re.S).groups()
    formula = "~".join(sides).replace("[", "(").replace("]", ")").replace("arctan", "atan")
    values = np.array(re.findall(r"^\s+b\d+ =" + r"\s+(\S+)" * 4, text, re.M), float)
    y, *xs = np.loadtxt(path, skiprows=60).T
    return formula, {"y": y, "x": xs[0], "x1": xs[0], "x2": xs[-1]}, values.T


@pytest.mark.parametrize("start_index", [0, 1])
@pytest.mark.parametrize("name", NAMES.split())
def test_eight_digits_in_every_parameter_and_standard_error(name, start_index):
    formula, data, values = read_problem(name)
    start = {f"b{index}": value for index, value in enumerate(values[start_index], 1)}
    table = hm.nonlinear_regression(formula, data, start=start).coefficients()
    np.testing.assert_allclose(table["estimate"], values[2], rtol=1e-8)
    # The residuals of Lanczos1 are 1e-13, so rounding the data to float64 leaves three digits.
    np.testing.assert_allclose(table["std_error"], values[3], 1e-2 if name == "Lanczos1" else 1e-8)
