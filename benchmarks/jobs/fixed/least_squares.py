"""Least squares and start-up."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd

import hatmatrix as hm
from benchmarks.datasets import make_linear_data, name_columns
from benchmarks.harness import ExternalPythonCall, PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def get_estimates(table):
    return table["estimate"]


def build_formula_case(formula, frame, r_setup=""):
    def statsmodels():
        import statsmodels.formula.api as smf

        fit = smf.ols(formula, frame).fit()
        return fit.params, fit.bse, fit.pvalues

    numbers = {
        name: pd.factorize(v, sort=True)[0] if name == "g" else v for name, v in frame.items()
    }
    setup = f"d <- data.frame({', '.join(frame)}); {r_setup}"
    return FixedCase(
        PythonCall(
            "", lambda: hm.ols(formula, frame).coefficients(), lambda t: sorted(get_estimates(t))
        ),
        [
            RCall("R lm", numbers, setup, f"summary(lm({formula}, d))", "sort(coef(result)[, 1])"),
            PythonCall("statsmodels", statsmodels, lambda result: sorted(result[0])),
        ],
    )


@register_job("OLS, formula to table", "100 x 5")
def build_small_case():
    frame = pd.DataFrame(name_columns(*make_linear_data(100, 5)))
    return build_formula_case("y ~ x1 + x2 + x3 + x4 + x5", frame)


@register_job("OLS, formula with a text factor to table", "100 x 3")
def build_small_with_factor_case():
    frame = pd.DataFrame(name_columns(*make_linear_data(100, 2)))
    frame["g"] = np.random.default_rng(1).choice(list("abc"), 100)
    return build_formula_case("y ~ x1 * g + x2", frame, "d$g <- letters[g + 1]")


@register_job("OLS with standard errors", "1e6 x 50")
def build_tall_case():
    x, y = make_linear_data(1_000_000, 50)

    def cholesky():
        from sklearn.linear_model import Ridge

        return Ridge(alpha=0, solver="cholesky").fit(x, y)

    return FixedCase(
        PythonCall("", lambda: hm.ols(x, y).coefficients(), get_estimates),
        [
            PythonCall("scikit-learn", cholesky, lambda fit: np.r_[fit.intercept_, fit.coef_]),
            RCall(
                "R .lm.fit", {"x": x, "y": y}, "x <- cbind(1, x)", ".lm.fit(x, y)", "coef(result)"
            ),
        ],
    )


def build_factor_case(levels):
    x, y = make_linear_data(200_000, 10)
    random = np.random.default_rng(1)
    codes = random.integers(levels, size=len(y))
    y += random.standard_normal(levels)[codes]
    frame = pd.DataFrame(name_columns(x, y) | {"g": [f"level {code:03}" for code in codes]})
    slopes = "y ~ " + " + ".join(f"x{j}" for j in range(1, 11))

    def run_ours():
        return hm.ols(f"{slopes} + g", frame).coefficients()

    data = {"x": x, "y": y, "g": codes}
    lm = RCall("R lm", data, "g <- factor(g)", "summary(lm(y ~ x + g))", "coef(result)[2:11, 1]")
    setup = (
        "import pandas, pyfixest; d = pandas.DataFrame({f'x{j + 1}': v for j, v in enumerate(x.T)})"
        ".assign(y=y, g=[f'level {code:03.0f}' for code in g])"
    )
    run = f"pyfixest.feols('{slopes} | g', d, vcov='iid')"
    fixest = ExternalPythonCall("pyfixest", data, setup, run, "result.coef()", 1e-6)
    peers = [fixest, lm] if levels <= 200 else [fixest]
    return FixedCase(PythonCall("", run_ours, lambda table: get_estimates(table)[1:11]), peers)


@register_job("OLS with a 200-level factor", "2e5 x 10")
def build_many_levels_case():
    return build_factor_case(200)


@register_job("OLS with a 1,000-level factor", "2e5 x 10")
def build_very_many_levels_case():
    return build_factor_case(1000)


@register_job("OLS, a cold command", "13 x 4")
def build_cold_command_case():
    def output(*arguments):
        return json.loads(subprocess.check_output([sys.executable, *arguments]))

    script = (
        "import pandas, statsmodels.formula.api as smf;"
        "fit = smf.ols('y ~ x1 + x2 + x3 + x4', pandas.read_csv('examples/cement.csv')).fit();"
        "print(fit.params.tolist())"
    )
    command = ["-m", "hatmatrix", "ols", "examples/cement.csv", "y ~ .", "--json"]
    return FixedCase(
        PythonCall(
            "", lambda: output(*command), lambda o: [get_estimates(r) for r in o["coefficients"]]
        ),
        [PythonCall("pandas and statsmodels", lambda: output("-c", script))],
    )
