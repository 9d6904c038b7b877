"""`glm` against R's glm, MASS::glm.nb, mgcv and sandwich. glm.R writes the expected values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm

DIRECTORY = Path(__file__).parent
CASES = json.loads((DIRECTORY / "glm.json").read_text())


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: "-".join(map(str, [case["data"], *case["options"].values()]))
)
def test_fit_matches_r(case):
    data = pd.read_csv(DIRECTORY.parent / "data" / f"{case['data']}.csv")
    fit = hm.glm(case["formula"], data, **case["options"])
    robust = hm.glm(case["formula"], data, **case["options"], covariance="HC0")
    intervals = fit.intervals(data[:3], "confidence")
    actual = fit.statistics() | {
        **fit.coefficients(),
        "hc0": robust.coefficients()["std_error"],
        "fitted": intervals["fitted"],
        "fitted_std_error": intervals["std_error"],
    }
    for name in case.keys() - {"data", "formula", "options"}:
        # R's standard error of theta is from the last iteration but one, at a fixed tolerance.
        rtol, atol = {"p_value": (1e-6, 1e-6), "theta_std_error": (1e-4, 0)}.get(name, (1e-6, 0))
        if case[name] is not None:
            np.testing.assert_allclose(actual[name], case[name], rtol, atol, err_msg=name)
