"""Least squares, and what is asked of a linear fit."""

from functools import partial

import numpy as np
from sklearn.linear_model import Ridge

import hatmatrix as hm
from benchmarks.datasets import NUMERIC, SUM, make_r_peer
from benchmarks.harness import PythonCall
from benchmarks.interfaces import INTERFACES, SweepCase
from benchmarks.registry import register_job
from hatmatrix import sklearn

PLAIN, MIXED, CROSSED = f"y ~ {SUM}", "y ~ x1 + x2 + incomplete + g + h", "y ~ x2 + x7 * g + g * h"
WELL_SCALED = "y ~ x2 + x4 + x7 + x9"  # R's sandwich fails on the badly scaled columns
NEW = {"x2": [1e-4, 2e-4], "x4": [30, 50], "x7": [0, 1], "x9": [0, 1]}
R_NEW = f"data.frame({', '.join(f'{name} = c{tuple(v)}' for name, v in NEW.items())})"
T_VALUES = "result[, 3]"


def compute_coefficients(*data, **options):
    return hm.ols(*data, **options).coefficients()


def make_column_getter(name, rows=slice(None)):
    return lambda table: np.asarray(table[name])[rows]


def register_linear_job(
    name, formula, query, answer, r_code, r_answer="result", max_rows=2e6, tolerance=1e-6, **options
):
    """`query(fit)` beside `r_code`, which finds R's `fit` and is left out above `max_rows`.

    `options` may name the `model`, the `interfaces`, and a function that makes further `peers`.
    """
    model, more = options.pop("model", hm.ols), options.pop("peers", lambda table: [])
    interfaces = options.pop("interfaces", ["pandas"])
    run = f"fit <- lm({formula}, d); {r_code}" if "fit" in r_code else r_code

    @register_job(name)
    def build_case(table):
        peers = (
            [make_r_peer("R", table, run, r_answer, tolerance)] if len(table) <= max_rows else []
        )
        call = lambda *data: query(model(*data, **options))  # noqa: E731
        return SweepCase(call, formula, answer, peers + more(table), interfaces=interfaces)


def register_t_values(name, formula, r_code="coef(summary(fit))", **options):
    query, answer = lambda fit: fit.coefficients(), make_column_getter("statistic")
    register_linear_job(name, formula, query, answer, r_code, T_VALUES, **options)


def make_fixest_peer(formula, covariance, table):
    def run():
        import pyfixest

        return pyfixest.feols(formula, table, vcov=covariance)

    return [
        PythonCall("pyfixest", run, lambda fit: fit.tstat(), 0.05)
    ]  # it scales HC3 by n / (n - p)


@register_job("ols, weighted")
def build_weighted_case(table):
    x, y, w = table[NUMERIC].to_numpy(float), table["y"].to_numpy(), table["w"].to_numpy()
    peers = [
        make_r_peer("R lm", table, f"summary(lm({PLAIN}, d, weights = w))", "coef(result)[-1, 1]"),
        PythonCall("scikit-learn", lambda: Ridge(0).fit(x, y, w), lambda fit: fit.coef_, 1e-6),
    ]
    slopes = make_column_getter("estimate", slice(1, None))
    return SweepCase(
        compute_coefficients, PLAIN, slopes, peers, weighted=True, estimator=sklearn.OLS
    )


register_t_values("ols, text and missing values", MIXED, interfaces=INTERFACES)
register_t_values("ols, interactions", CROSSED, interfaces=["pandas", "polars"])
register_t_values(
    "ols, transforms", "log(y) ~ log(x2) + poly(x4, 3) + x7 + I(x7^2) + factor(x10 > 2)"
)
register_t_values(
    "ols, HC3",
    WELL_SCALED,
    "lmtest::coeftest(fit, sandwich::vcovHC(fit))",
    covariance="HC3",
    peers=partial(make_fixest_peer, WELL_SCALED, "HC3"),
    max_rows=1e5,
)
register_t_values(
    "ols, clusters",
    WELL_SCALED,
    "lmtest::coeftest(fit, sandwich::vcovCL(fit, d$x4))",
    cluster="x4",
    peers=partial(make_fixest_peer, WELL_SCALED, {"CRV1": "x4"}),
)
register_t_values(
    "ols, HAC",
    WELL_SCALED,
    "lmtest::coeftest(fit, sandwich::NeweyWest(fit, lag = 5, prewhite = FALSE))",
    covariance="HAC",
    lags=5,
)
register_t_values(  # the lags that the two choose can differ
    "ols, HAC, prewhitened",
    WELL_SCALED,
    "lmtest::coeftest(fit, sandwich::NeweyWest(fit))",
    covariance="HAC",
    max_rows=1e5,
    tolerance=0.5,
)
for name, ours, theirs in [
    ("AR(1)", {"correlation": "ar1"}, "correlation = nlme::corAR1()"),
    ("variance model", {"variance": "~ x7"}, "weights = nlme::varExp(form = ~x7)"),
]:
    code = f"summary(nlme::gls({WELL_SCALED}, d, {theirs}))$tTable"
    max_rows = 1000 if "correlation" in ours else 1e5
    register_t_values(
        f"gls, {name}", WELL_SCALED, code, model=hm.gls, max_rows=max_rows, tolerance=1e-3, **ours
    )

register_linear_job(
    "ols, constraints",
    WELL_SCALED,
    lambda fit: fit.coef,
    np.asarray,
    f"x <- model.matrix({WELL_SCALED}, d); quadprog::solve.QP(crossprod(x), crossprod(x, d$y),"
    "cbind(c(0, 0, 1, 0, -1), c(0, 0, 0, 1, 0)), meq = 1)$solution",
    constraints="x4 = x9, x7 >= 0",
)
register_linear_job(
    "boxcox",
    WELL_SCALED.replace("y", "x5"),
    lambda fit: fit.power,
    np.asarray,
    "MASS::boxcox(fit, plotit = FALSE)",
    "result$x[which.max(result$y)]",
    tolerance=0.3,  # its grid has steps of 0.1
    model=hm.boxcox,
    max_rows=1e5,
)


@register_job("gls, known covariance of up to 2,000 rows")
def build_known_covariance_case(table):
    from statsmodels.api import GLS

    table = table[:2000]
    indices = np.arange(len(table))
    sigma = 0.5 ** np.abs(indices - indices[:, None]).clip(max=60)
    x, y = np.c_[indices * 0 + 1, table[["x2", "x4", "x7", "x9"]]], table["y"].to_numpy()
    peer = PythonCall("statsmodels", lambda: GLS(y, x, sigma).fit().tvalues)

    def call(formula, data):
        return hm.gls(formula, data[:2000], sigma=sigma).coefficients()

    return SweepCase(
        call, WELL_SCALED, make_column_getter("statistic"), [peer], interfaces=["pandas"]
    )


@register_job("anova of nested fits")
def build_nested_case(table):
    def call(formula, data):
        return hm.anova(hm.ols("y ~ x2 + g", data), hm.ols(formula, data))

    peer = make_r_peer("R", table, f"anova(lm(y ~ x2 + g, d), lm({CROSSED}, d))", "result$F[2]")
    return SweepCase(
        call, CROSSED, make_column_getter("statistic", 1), [peer], interfaces=["pandas"]
    )


def register_method(name, formula, answer, r_code, r_answer, *arguments):
    """The fit and then one of its methods, which is the first word of the name."""
    query = lambda fit: getattr(fit, name.split(",")[0])(*arguments)  # noqa: E731
    max_rows = 1e5 if "::" in r_code and "vif" not in r_code else 2e6  # R's packages take seconds
    register_linear_job(f"linear {name}", formula, query, answer, r_code, r_answer, max_rows)


F_VALUES, ESTIMATES = make_column_getter("statistic", slice(-1)), make_column_getter("estimate")
TRENDS = "summary(emmeans::emtrends(fit, 'g', 'x7'), infer = TRUE)"
CHECKS = (
    "list(lmtest::bptest(fit), lmtest::dwtest(fit), lmtest::resettest(fit), car::outlierTest(fit),"
    "shapiro.test(head(resid(fit), 5000)))"
)
# R has no inverse prediction, so its users solve for the three crossings.
CROSSINGS = (
    "sapply(1:3, function(k) uniroot(function(x7) predict(fit, data.frame(x7), interval = 'p')[k]"
    "- 500, c(-50, 50), tol = 1e-8)$root)"
)
for name, formula in [("", PLAIN), (", factors", MIXED)]:
    r_squared = lambda text: float(text.split("R² ")[1][:6])  # noqa: E731
    code = "capture.output(print(s <- summary(fit))); s"
    register_linear_job(
        f"linear print{name}", formula, str, r_squared, code, "result$r.squared", tolerance=1e-2
    )
register_method(
    "statistics", PLAIN, make_column_getter("sigma", ()), "AIC(fit); summary(fit)", "result$sigma"
)
register_method(
    "observations",
    PLAIN,
    make_column_getter("dffits", slice(50)),
    "i <- lm.influence(fit, FALSE); rstudent(fit, i); rstandard(fit, i); covratio(fit, i);"
    "cooks.distance(fit, i); dffits(fit, i)",
    "result[1:50]",
)
register_method("dfbetas", PLAIN, lambda changes: changes[0], "dfbetas(fit)", "result[1, ]")
register_method("press", PLAIN, float, "sum(rstandard(fit, type = 'pred')^2)", "result")
register_method("predict", WELL_SCALED, np.asarray, f"predict(fit, {R_NEW})", "result", NEW)
register_method(
    "intervals",
    WELL_SCALED,
    make_column_getter("upper"),
    f"predict(fit, {R_NEW}, interval = 'p')",
    "result[, 3]",
    NEW,
)
register_method("anova, type 1", CROSSED, F_VALUES, "anova(fit)", "na.omit(result$F)", 1)
register_method("anova, type 2", CROSSED, F_VALUES, "car::Anova(fit)", "na.omit(result$F)")
register_method(
    "anova, type 3",
    "y ~ x2 + x7 * h",
    F_VALUES,
    "car::Anova(lm(y ~ x2 + x7 * h, d, contrasts = list(h = contr.sum)), type = 3)",
    "result$F[2:5]",
    3,
)
register_method(
    "test",
    WELL_SCALED,
    make_column_getter("statistic", ()),
    "car::linearHypothesis(fit, c('x4 = x7', 'x9 = 0'))",
    "result$F[2]",
    "x4 = x7, x9 = 0",
)
register_method(
    "means", MIXED, ESTIMATES, "summary(emmeans::emmeans(fit, 'g'))", "result$emmean", "g"
)
register_method(
    "contrasts",
    MIXED,
    make_column_getter("p_value"),
    "summary(pairs(emmeans::emmeans(fit, 'g')), infer = TRUE)",
    "result$p.value",
    "g",
)
register_method("slopes", "y ~ x2 + x7 * g", ESTIMATES, TRENDS, "result$x7.trend", "x7")
register_method(
    "equal_slopes",
    "y ~ x7 + g",
    make_column_getter("statistic"),
    "anova(fit, lm(y ~ x7 * g, d))",
    "result$F[2]",
)
register_method(
    "standardized",
    WELL_SCALED,
    ESTIMATES,
    f"summary(lm({WELL_SCALED}, data.frame(scale(d[all.vars({WELL_SCALED})]))))",
    "coef(result)[-1, 1]",
)
register_method(
    "checks",
    WELL_SCALED,
    make_column_getter("statistic", [0, 1, 3]),
    CHECKS,
    "sapply(result[1:3], `[[`, 'statistic')",
)
register_method("collinearity", PLAIN, lambda found: found.vif["vif"], "car::vif(fit)", "result")
register_method("calibrate", "y ~ x7", ESTIMATES, CROSSINGS, "result[1]", 500)
register_method("control", "y ~ x7", make_column_getter("upper"), CROSSINGS, "result[2]", 500, None)
