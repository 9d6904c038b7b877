import re

import numpy as np
import pytest

import hatmatrix as hm
from tests.support import assert_close, dataset, reference

STATISTICS = ["n", "df_residual", "sigma", "r_squared", "adj_r_squared", "f_statistic"]
STATISTICS += ["log_likelihood", "aic", "bic"]


def normalize_name(name):
    return re.sub(r"""[][()\s"']""", "", name)


@pytest.mark.parametrize("case", reference("least_squares"), ids=lambda case: case["formula"])
def test_lm_and_predict(case):
    data = dataset(case["data"])
    fit = hm.ols(case["formula"], data, weights=case["weights"])
    table = fit.coefficients()
    assert list(map(normalize_name, table["term"])) == list(map(normalize_name, case["names"]))
    assert_close(fit.coef, case["coef"])
    estimated = table.dropna(subset="estimate").iloc[:, 1:].to_numpy()
    for actual, expected in zip(estimated.T, np.array(case["table"]).T, strict=True):
        assert_close(actual, expected)
    for name in STATISTICS:
        assert_close(fit.statistics()[name], case[name])
    assert_close(fit.observations()["residual"][:6], case["residuals"])

    new = data.iloc[case["rows"]]
    intervals = fit.intervals(new, level=0.9, weights=case["weights"])
    assert_close(intervals[["fitted", "lower", "upper", "std_error"]], case["intervals"])
    assert_close(fit.predict(new), intervals["fitted"])
    assert list(intervals.index) == case["rows"]
