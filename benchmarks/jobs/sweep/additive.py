"""Additive models, and generalised linear ones. Answers are fitted values on the first rows."""

import re
from functools import partial

import numpy as np
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hatmatrix as hm
from benchmarks.datasets import NUMERIC, SUM, make_r_peer
from benchmarks.harness import PythonCall
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job
from hatmatrix import sklearn

COMPARED_ROWS, MAX_FOR_GAM, MAX_FOR_SLOW = 80, 1000, 100_000
NONLINEAR = ["x2", "x4", "x5", "x6"]
FOUR_SMOOTHS = " + ".join(f"s({name}, bs='cr', k=10)" for name in NONLINEAR)
R_FAMILIES = {"gamma": "Gamma('log')"}
# bam rounds x to a grid and approximates the criterion, so its fit agrees only roughly.
BAM_TOLERANCE = 0.15
FIRST = f"[1:{COMPARED_ROWS}]"


def get_first_fitted(fit):
    return fit.predict()[:COMPARED_ROWS]


def make_mgcv_peers(
    table, formula, more="", then="fit", answer=f"fitted(result){FIRST}", **options
):
    """`then` is R code for what is asked of the `fit`. A `slow` job is left out on many rows."""
    if options.get("slow") and len(table) > MAX_FOR_SLOW:
        return []
    calls = {"bam": options.get("how", "discrete=TRUE")}
    if len(table) <= MAX_FOR_GAM:
        calls["gam"] = options.get("how", "method='REML'")
    used = table[[name for name in table if re.search(rf"\b{name}\b", formula + more)]]
    setup = "library(mgcv); d[] <- lapply(d, function(v) if (is.character(v)) factor(v) else v)"
    runs = {
        name: f"fit <- {name}({formula}, data=d, {how}{more}); {then}"
        for name, how in calls.items()
    }
    return [
        make_r_peer(f"mgcv {name}", used, run, answer, BAM_TOLERANCE, setup)
        for name, run in runs.items()
    ]


def make_gamrs_peers(table, response, family="gaussian", weighted=False, predicts=False):
    """On many rows bam is the faster."""
    x, y = table[NONLINEAR].to_numpy(float), table[response].to_numpy(float)
    weights = {"sample_weight": table["w"].to_numpy()} if weighted else {}

    def run():
        from gamrs import CrTerm, Gam

        fit = Gam(terms=[CrTerm(j, k=10) for j in range(4)], family=family).fit(x, y, **weights)
        return fit.predict(x) if predicts else fit

    def answer(result):
        return result[:COMPARED_ROWS] if predicts else result.predict(x[:COMPARED_ROWS])

    return [PythonCall("gamrs", run, answer, BAM_TOLERANCE)] * (len(table) <= MAX_FOR_SLOW)


def register_four_curves(response, family, weighted=False):
    @register_job(f"gam, four curves, {family}" + ", weighted" * weighted)
    def build_case(table):
        formula, link = f"{response} ~ {FOUR_SMOOTHS}", "log" if family == "gamma" else None
        more = f", family={R_FAMILIES.get(family, family)}" + ", weights=w" * weighted
        peers = make_mgcv_peers(table, formula, more)
        if not link:
            peers += make_gamrs_peers(table, response, family, weighted)

        def call(*data, **weights):
            return hm.gam(*data, family=family, link=link, **weights)

        return SweepCase(call, formula, get_first_fitted, peers, weighted)


register_four_curves("curve", "gaussian", weighted=True)
register_four_curves("success", "binomial")
register_four_curves("count", "poisson")
register_four_curves("exp(curve)", "gamma")


@register_job("gam, automatic k")
def build_automatic_case(table):
    """The peers keep k = 10, which on many rows is too small."""
    peers = make_mgcv_peers(table, f"curve ~ {FOUR_SMOOTHS}") + make_gamrs_peers(table, "curve")
    formula = "curve ~ " + " + ".join(f"s({name})" for name in NONLINEAR)
    return SweepCase(
        hm.gam, formula, get_first_fitted, peers, predictors=NONLINEAR, estimator=sklearn.GAM
    )


def register_model(name, terms, options=(), **peer):
    @register_job(f"gam, {name}")
    def build_case(table):
        formula = f"curve ~ {terms}"
        call = partial(hm.gam, **dict(options))
        return SweepCase(call, formula, get_first_fitted, make_mgcv_peers(table, formula, **peer))


register_model("P-splines", "s(x5, bs='ps', k=20) + s(x4, bs='ps', k=20)")
register_model("cyclic", "s(x6, bs='cc', k=20)")
register_model("thin plates of one variable", "s(x5, bs='tp', k=10) + s(x4, bs='tp', k=10)")
register_model("thin plate of two variables", "s(x5, x7, k=30)", slow=True)
register_model("te", "te(x4, x5, k=5)")
register_model("ti", "s(x4, bs='cr', k=10) + s(x5, bs='cr', k=10) + ti(x4, x5, k=5)", slow=True)
register_model("by a factor", "h + s(x5, bs='cr', k=10, by=h)")
register_model("by a number", "s(x5, bs='cr', k=10) + s(x6, bs='cr', k=10, by=x7)")
register_model("random effect", "s(x5, bs='cr', k=10) + s(g, bs='re')")
register_model("ordinary terms, missing values", "s(x5, bs='cr', k=10) + g + x1 + x3 + incomplete")
register_model("select", FOUR_SMOOTHS, {"select": True}, more=", select=TRUE")
register_model("GCV", FOUR_SMOOTHS, {"method": "gcv"}, how="method='GCV.Cp'", slow=True)


def register_method(name, query, numbers, then, answer, **peer):
    @register_job(f"gam, fit and {name}")
    def build_case(table):
        def call(formula, data):
            return query(hm.gam(formula, data), data)

        peers = make_mgcv_peers(table, f"curve ~ {FOUR_SMOOTHS}", "", then, answer, **peer)
        peers += make_gamrs_peers(table, "curve", predicts=True) if name == "predict" else []
        return SweepCase(call, f"curve ~ {FOUR_SMOOTHS}", numbers, peers, interfaces=["pandas"])


def make_column_getter(column):
    return lambda table: table[column][:COMPARED_ROWS]


register_method(
    "smooths", lambda f, _: f.smooths(), make_column_getter("edf"), "summary(fit)", "result$edf"
)
register_method(
    "predict",
    lambda f, d: f.predict(d),
    lambda p: p[:COMPARED_ROWS],
    "predict(fit, d)",
    f"result{FIRST}",
)
register_method(
    "intervals",
    lambda fit, data: fit.intervals(data, "confidence"),
    make_column_getter("fitted"),
    "predict(fit, d, se.fit=TRUE)",
    f"result$fit{FIRST}",
)
register_method(
    "effects",
    lambda fit, data: fit.effects("x5", at=data[:COMPARED_ROWS]),
    lambda table: np.diff(table["estimate"]),  # bam centres a curve on its grid
    f"predict(fit, d[1:{COMPARED_ROWS}, ], type='terms', terms='s(x5)', se.fit=TRUE)",
    "diff(result$fit)",
)
register_method(
    "concurvity",
    lambda fit, _: fit.concurvity(),
    make_column_getter("worst"),
    "concurvity(fit)",
    "result['worst', -1]",
    how="method='REML'",  # concurvity() misreads a discretised fit
    slow=True,
)
register_method(
    "printout with notes",
    lambda fit, _: (repr(fit), fit),
    lambda both: both[1].smooths()["edf"],
    "list(summary(fit), AIC(fit), k.check(fit))",
    "result[[1]]$edf",
    slow=True,
)


def register_glm(response, family, estimator):
    @register_job(f"gam with no smooths, {family}")
    def build_case(table):
        x, y = table[NUMERIC].to_numpy(float), table[response].to_numpy(float)
        link = "log" if family == "gamma" else None

        def fitted(fit):
            is_binary = family == "binomial"
            return (
                fit.predict_proba(x[:COMPARED_ROWS])[:, 1]
                if is_binary
                else fit.predict(x[:COMPARED_ROWS])
            )

        def run():
            return make_pipeline(StandardScaler(), estimator).fit(x, y)

        peers = [PythonCall("scikit-learn", run, fitted, 0.01)]
        if len(table) <= MAX_FOR_SLOW:
            call = f"glm({response} ~ {SUM}, {R_FAMILIES.get(family, family)}, d)"
            peers.append(make_r_peer("R glm", table, call, f"fitted(result){FIRST}", 1e-4))
        return SweepCase(
            lambda *data: hm.gam(*data, family=family, link=link),
            f"{response} ~ {SUM}",
            get_first_fitted,
            peers,
            interfaces=["pandas", "polars", "CSV", "Parquet"],
        )


register_glm("success", "binomial", LogisticRegression(C=np.inf))
register_glm("count", "poisson", PoissonRegressor(alpha=0))
register_glm("y", "gamma", GammaRegressor(alpha=0))
