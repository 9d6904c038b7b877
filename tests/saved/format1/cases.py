"""Model calls that cover every option that changes a format-1 file, and the answers to record."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse

import hatmatrix as hm

ROW_COUNT = 48


def make_table(row_count=ROW_COUNT, seed=0):
    random = np.random.default_rng(seed)
    index = np.arange(row_count)
    x, z = random.uniform(1, 6, row_count).round(2), random.normal(size=row_count).round(2)
    g, dose = np.array(["m", "t", "a"])[index % 3], np.array([2, 3, 10, 50])[index // 3 % 4]
    y = 9 + 2 * np.sin(x) + z + (g == "t") + np.log(dose) + random.normal(0, 0.5, row_count)
    day = pd.Timestamp("2021-03-01") + pd.to_timedelta(index * 7 % 31, "D")
    time = day + pd.to_timedelta(index * 5 % 23, "h")
    grades = np.array(["low", "mid", "high"])
    columns = {
        "x": x,
        "z": z,
        "g": g,
        "y": y.round(3),
        "dose": dose,
        "w": random.uniform(0.5, 2, row_count).round(2),
        "count": random.poisson(y),
        "successes": random.binomial(10, 1 / (1 + np.exp(-z))),
        "answer": np.where(random.random(row_count) < 1 / (1 + np.exp(-z)), "yes", "no"),
        "flag": index % 5 < 2,
        "nullable": pd.array(index % 5 < 2, dtype="boolean"),
        "v": np.where(index % 7 == 1, np.nan, index % 9),
        "o": pd.Categorical(grades[index // 2 % 3], grades, ordered=True),
        "digits": np.array(["1", "20", "5"])[index // 4 % 3],
        "id": index % 6 + 301,
        "long_id": 2**60 + index % 4 * 1024 + index // 4 % 2,
        "single": np.array([0.1, 0.2, 0.7], dtype=np.float32)[index % 3],
        "day": day.date,
        "time": time,
        "zoned": time.tz_localize("Asia/Shanghai"),
        "duration": time - time[0],
        "twice": 2 * x,
        "constant": 1.0,
        "spike": np.where(index == 7, 60.0, y.round(3)),
        "unit price": z * z,
    }
    return pd.DataFrame(columns, index=[f"person{number}" for number in index])


EXPRESSIONS = [
    "ifelse(flag == 1, x, 1/x)",
    "ifelse(nullable == 1, x, 1/x)",
    "ifelse(nullable != 0, x, 1/x)",
    "ifelse(nullable == TRUE, x, 1/x)",
    "ifelse(nullable == 'TRUE', x, 1/x)",
    "ifelse((x > 4) == 1, x, 1/x)",
    "ifelse(x > 4, z > 0, z < 0)",
    "ifelse(x %in% c(1, 2), 0, x)",
    "ifelse(nullable %in% c(1), x, z)",
    "I(!is.na(v) & v > 4)",
    "I(is.na(v) | v > 4)",
    "I(v %in% c(1, 5, 7))",
    "I(g %in% c('a', 't'))",
    "I(g == 'a') + I(dose == '10')",
    "I(factor(dose) == 10)",
    "I(o != 'mid')",
    "I(x * nullable)",
    "as.numeric(factor(dose))",
    "as.integer(factor(dose))",
    "as.numeric(digits)",
    "log(factor(dose))",
    "I(digits * 2)",
    "poly(digits, 2)",
    "relevel(factor(dose), ref=2)",
    "relevel(g, 't')",
    "factor(g, levels=c('t', 'm', 'a'), labels=c('T', 'M', 'A'))",
    "C(dose) + o + flag + nullable",
    "factor(long_id)",
    "factor(single)",
    "factor(day > 18700)",
    "I(time - day)",
    "I(time > day * 86400 + 4e4) : x + I(day - 18000)",
    "ifelse(time == '2021-03-01', x, z)",
    "time + x",
    "day + duration",
    "zoned",
    "I(x - mean(x)) + I(z / sd(z)):I(x - median(x))",
    "I(x - min(constant)) + I(x - max(constant)):z",
    "I(x %% 2) + I(x %/% 2) + round(z, 1) + log(x, base=2) + pmin(x, 3) + pmax(z, 0)",
    "I(v^0) : x + I(-z)",
    "cut(x, c(-Inf, 2, 4, Inf), right=FALSE, include.lowest=TRUE)",
    "cut(x, 3, labels=c('1', '5', '7')) + as.numeric(cut(z, 2, labels=c('10', '20')))",
    "poly(x, 3, raw=TRUE) + scale(z, center=FALSE)",
    "0 + bs(x, knots=c(3, 3), degree=2, intercept=TRUE)",
    "ns(x, df=2, Boundary.knots=c(2, 5)) + tp(z, degree=1)",
    "`unit price` + offset(log(x))",
    "0 + g + g:x",
    "g / x + g:o",
    "1",
    "abs(" * 55 + "x" + ")" * 55,
    "I(x" + " * 1" * 110 + ")",
    "I(is.na(v)) + ifelse(is.na(v), 0, v)",
    "pmin(x, Inf) + I(round(z * 10, -1))",
]
SMOOTHS = [
    "s(x, k=4, m=1)",
    "s(x, k=4, bs='cc', m=3) + s(z, k=4, bs='cs', m=1)",
    "s(x, k=4, bs='tp', m=1) + s(z, k=5, bs='ps', m=c(1, 1))",
    "s(x, k=4) + s(x, k=4, by=o)",
    "g + s(x, k=3, by=g)",
    "s(x, k=4, by=z)",
    "s(x, k=3, by=flag)",
    "s(id, bs='re') + s(x, id, bs='re')",
    "s(g, o, bs='re') + s(x, g, bs='re')",
    "s(x, z, bs='re')",
    "s(id, bs='re', by=g)",
    "s(x, z, k=6)",
    "s(x, k=3) + ti(x, z, k=3)",
    "s(x, k=3) + te(x, z, k=c(3, 4), bs=c('cr', 'ps'))",
    "s(x, k=4, fx=TRUE) + s(z, k=4, sp=2)",
    "s(dose) + s(single, bs='tp') + s(log(x), k=4)",
    "x + twice + s(z, k=4) + offset(w)",
    "0 + s(time, k=4)",
    "x * g",
    "s(x, k=4, sp=0) + s(z, k=4, sp=1e30)",
    "te(x, z, k=3, sp=c(-1, 2))",
    "x + s(x, k=3) + s(twice, k=3)",
    "g + s(g, bs='re', fx=TRUE)",
    "s(as.numeric(flag))",
    "te(x, z, w, d=c(2, 1), k=c(4, 3))",
]
LINEAR, ALIASED, CURVE = "y ~ x + z + g", "y ~ x + twice + constant + g", "y ~ x"
#: The function, the formula and the options.
CALLS = [
    *(("ols", f"y ~ {terms}", {}) for terms in EXPRESSIONS),
    *(("gam", f"y ~ {terms}", {}) for terms in SMOOTHS),
    *(("ols", LINEAR, {"covariance": kind}) for kind in ("HC0", "HC1", "HC2")),
    ("ols", LINEAR, {"covariance": "HAC", "lags": 2}),
    ("ols", LINEAR, {"covariance": "HC2", "cluster": "id"}),
    ("ols", LINEAR, {"constraints": "x >= 1, z <= 5, g[m] = 0.5"}),
    ("ols", LINEAR, {"constraints": "z >= -5", "covariance": "HC1"}),
    ("ols", ALIASED, {"weights": "w"}),
    ("ols", ALIASED, {"constraints": "g[m] = g[t]"}),
    ("ols", "spike ~ x", {}),
    ("ols", "twice ~ x", {"covariance": "HC3"}),
    ("ols", "constant ~ x", {}),
    ("ols", "y ~ x", {"constraints": "Intercept = 1, x = 2"}),
    ("ols", "y ~ 0 + constant + twice + x", {}),
    ("ridge", "y ~ constant", {"k": 1}),
    ("lasso", "y ~ constant", {"penalty": 1}),
    ("ols", "scale(y) ~ x", {}),
    ("ols", "sqrt(y + 1) ~ x", {}),
    ("gls", LINEAR, {"correlation": "ar1", "constraints": "x = z"}),
    ("gls", "y ~ 0 + x", {"correlation": "ar1", "covariance": "HC1"}),
    ("gls", CURVE, {"variance": "~ g + poly(z, 2)", "weights": "w"}),
    ("gls", CURVE, {"sigma": np.diag(1.0 + np.arange(ROW_COUNT))}),
    ("boxcox", "I(y * 1e100) ~ x + g", {}),
    ("boxcox", "I(y + 1e4) ~ x", {}),
    ("stepwise", "y ~ x + z + w + v", {"criterion": "f", "direction": "forward"}),
    ("stepwise", "w ~ x + z", {"criterion": "bic"}),
    ("best_subsets", "y ~ x + z + w + g", {"criterion": "cp"}),
    ("best_subsets", "w ~ x + z", {}),
    ("polynomial", "y ~ time", {"degree": 3}),
    ("polynomial", "y ~ `unit price`", {}),
    ("regression_spline", CURVE, {"knots": 2, "natural": False}),
    ("regression_spline", CURVE, {"knots": 0}),
    ("ridge", ALIASED, {"k": 0.5, "weights": "w"}),
    ("ridge", ALIASED, {"k": 0}),
    ("ridge", "y ~ 0 + x + z", {"k": "hkb"}),
    ("ridge", "constant ~ x", {}),
    ("pcr", ALIASED, {"components": 2}),
    ("lasso", ALIASED, {"penalty": 0}),
    ("lasso", "y ~ 0 + x + z", {"penalty": 0.1}),
    ("lasso", LINEAR, {"penalty": "1se", "penalties": [1, 0.3, 0.1]}),
    ("lasso", "constant ~ x", {"penalties": [1, 0.1]}),
    ("elastic_net", LINEAR, {"mix": [0.2, 0.9], "penalties": [1, 0.1]}),
    ("penalty_path", ALIASED, {"penalties": [0.5, 0]}),
    ("smoothing_spline", CURVE, {"df": 4, "weights": "w"}),
    ("smoothing_spline", "y ~ dose", {"smoothing": "reml"}),
    ("smoothing_spline", "y ~ time", {"smoothing": 0}),
    ("local_polynomial", "y ~ time", {"bandwidth": 2e6}),
    ("local_polynomial", CURVE, {"kernel": "uniform", "bandwidth": 1e300, "degree": 2}),
    ("local_polynomial", CURVE, {"kernel": 7, "degree": 3, "weights": "w"}),
    ("local_polynomial", CURVE, {"bandwidth": "plugin"}),
    ("nadaraya_watson", "w ~ time", {"kernel": "epanechnikov"}),
    ("loess", "spike ~ x", {"robust": True, "weights": "w"}),
    ("loess", "y ~ x + offset(z)", {"span": "cv", "degree": 1}),
    ("loess", "y ~ x * z", {"span": 2e6, "degree": 0, "normalize": False}),
    ("gam", "y ~ s(x, k=4) + s(w, k=4)", {"method": "gcv", "select": True, "weights": "w"}),
    ("gam", "y ~ s(x, bs='cc')", {"knots": {"x": [0, 2, 4, 5, 7]}}),
    ("gam", "twice ~ s(x, k=4)", {}),
    ("gam", "y ~ s(x, k=4)", {"family": "gamma"}),
    ("gam", "y ~ s(x, k=4)", {"family": "gamma", "link": "log"}),
    ("gam", "I(count / dose) ~ s(x, k=4)", {"family": "poisson", "weights": "dose"}),
    ("gam", "answer ~ s(z, k=4)", {"family": "binomial"}),
    ("gam", "I(x > 3) ~ x", {"family": "binomial"}),
    ("gam", "cbind(successes, 10 - successes) ~ s(z, k=4)", {"family": "binomial"}),
]
TABLE, NEW_TABLE = make_table(), make_table(12, seed=1)
MATRIX, NEW_MATRIX = (table[["x", "z", "w"]].to_numpy() for table in (TABLE, NEW_TABLE))
RESPONSE, WIDE = TABLE["y"].to_numpy(), np.random.default_rng(0).normal(size=(8, 9)).round(1)
POLARS_TABLE = pl.from_pandas(TABLE[["y", "x", "flag", "g"]])
SPARSE_MATRIX = scipy.sparse.csr_array(MATRIX)

#: By name: the function, its two positional arguments, its options and the rows to predict.
CASES = {
    f"{function} {formula} {list(options.values())}"[:110].replace("\n", ""): (
        function,
        (formula, TABLE),
        options,
        NEW_TABLE,
    )
    for function, formula, options in CALLS
} | {
    "ols polars": ("ols", ("y ~ . + I(x * (flag == 1))", POLARS_TABLE), {}, POLARS_TABLE[:6]),
    "ols matrix": ("ols", (MATRIX, RESPONSE), {}, NEW_MATRIX),
    "ols saturated": ("ols", (MATRIX[:4], RESPONSE[:4]), {}, NEW_MATRIX),
    "stepwise matrix": ("stepwise", (MATRIX, RESPONSE), {}, {"x1": [2], "x2": [0], "x3": [1]}),
    "ridge wide": ("ridge", (WIDE[:6], RESPONSE[:6]), {"k": 1}, WIDE),
    "pcr wide": ("pcr", (WIDE[:6], RESPONSE[:6]), {"components": 2}, WIDE),
    "lasso sparse": ("lasso", (SPARSE_MATRIX, RESPONSE), {"penalty": 0.1}, NEW_MATRIX),
}
METHODS = "statistics coefficients covariance anova cv steps subsets rules smooths profile"


def collect_answers(fit, new):
    """The numeric answers of a fit, by name. A call that is refused has no entry."""
    calls = {name: getattr(fit, name) for name in METHODS.split() if hasattr(fit, name)}
    calls["predict"] = lambda: fit.predict(new)
    calls["original"] = lambda: fit.predict(new, scale="original")
    calls["intervals"] = lambda: fit.intervals(new, weights=2.0)
    answers = {}
    for name, call in calls.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                result = call()
        except hm.HatmatrixError:
            continue
        if isinstance(result, np.ndarray):
            result = {"": result}
        for key in getattr(result, "columns", result):
            values = np.asarray(result[key])
            if values.dtype.kind in "fib":
                answers[f"{name}.{key}"] = values.astype(float).tolist()
            elif key == "term":
                answers[f"{name}.{key}"] = values.tolist()
    return answers
