"""What works across models: comparison, the report, plots, saving, and scikit-learn's predict."""

import io
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LassoCV, LinearRegression, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hatmatrix as hm
from benchmarks.datasets import NUMERIC, SUM, make_r_peer
from benchmarks.harness import PythonCall
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job
from hatmatrix.sklearn import OLS

FORMULA = f"y ~ {SUM}"


def get_arrays(table):
    return table[NUMERIC].to_numpy(float), table["y"].to_numpy()


def build_case_without_peer(call, formula=FORMULA):
    return SweepCase(call, formula, lambda _: 1, [], interfaces=["pandas"])


@register_job("compare: OLS, ridge and lasso")
def build_compare_case(table):
    (x, y), folds = get_arrays(table), np.arange(len(table)) % 10

    def peer():
        models = LinearRegression(), RidgeCV(np.logspace(-3, 3, 25)), LassoCV(cv=10)
        pipelines = [make_pipeline(StandardScaler(), model) for model in models]
        return [cross_val_predict(each, x, y, cv=PredefinedSplit(folds)) for each in pipelines]

    def ols_error(predictions):
        return np.sqrt(np.mean((predictions[0] - y) ** 2))

    return SweepCase(
        lambda *data: hm.compare(*data, models=["ols", "ridge", "lasso"], folds=folds),
        FORMULA,
        lambda result: dict(zip(result["model"], result["rmse"], strict=True))["ols"],
        [PythonCall("scikit-learn", peer, ols_error)] * (len(table) < 1e5),
        interfaces=["pandas", "polars", "C array", "CSV"],
    )


@register_job("analyze")
def build_analyze_case(table):
    return build_case_without_peer(
        lambda *data: hm.analyze(*data).html, f"{FORMULA} + g + incomplete"
    )


@register_job("residual plots")
def build_residual_plots_case(table):
    def draw(*data):
        hm.ols(*data).plot("residuals").savefig(io.BytesIO(), format="png", dpi=100)

    code = f"png(tempfile(), 900, 700); par(mfrow = c(2, 2)); plot(lm({FORMULA}, d)); dev.off()"
    peers = [make_r_peer("R plot.lm", table, code, "1")] * (len(table) < 1e5)
    return SweepCase(draw, FORMULA, lambda _: 1, peers, interfaces=["pandas"])


@register_job("save and load")
def build_save_and_load_case(table):
    def round_trip(*data):
        with tempfile.TemporaryDirectory() as directory:
            hm.ols(*data).save(path := Path(directory, "model.json"))
            return hm.load(path)

    code = f"path <- tempfile(); saveRDS(lm({FORMULA}, d), path, compress = FALSE); readRDS(path)"
    peer = make_r_peer("R saveRDS", table, code, "coef(result)")
    return SweepCase(round_trip, FORMULA, lambda fit: fit.coef, [peer], interfaces=["pandas"])


@register_job("scikit-learn's predict")
def build_predict_case(table):
    x, y = get_arrays(table)
    ours = OLS().fit(x, y)
    theirs = LinearRegression(tol=0).fit(x, y)
    peer = PythonCall("scikit-learn", lambda: theirs.predict(x), tolerance=1e-6)
    interfaces = ["C array", "F array"]
    return SweepCase(
        lambda x, y: ours.predict(x), FORMULA, np.asarray, [peer], interfaces=interfaces
    )
