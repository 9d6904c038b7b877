"""Loess and kernel regression.

R's loess interpolates by default, and strays by a fifth of the curve's height or more in several
predictors. Its default also finds the degrees of freedom, in quadratic time, so it is timed as well
with `statistics = "none"`, which gives fitted values alone.
"""

from functools import partial

import numpy as np
from statsmodels.nonparametric.kernel_regression import KernelReg

import hatmatrix as hm
from benchmarks.datasets import make_r_peer
from benchmarks.harness import PythonCall
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job
from hatmatrix import sklearn

PREDICTORS = ["x5", "x2", "x6", "x4"]
GRID = np.linspace(0.1, 0.5, 401)
IN_MEMORY = ["pandas", "polars", "C array", "F array"]


def get_formula(count=1):
    return f"curve ~ {' + '.join(PREDICTORS[:count])}"


def make_r_loess_peer(name, table, count, options, run="%s", answer="fitted(result)"):

    tolerance = 1e-6 if "direct" in options else 0.1 if count == 1 else 1.0
    call = run % f"loess({get_formula(count)}, d, {options})".replace(", )", ")")
    return make_r_peer(name, table, call, answer, tolerance, setup="d$x6 <- d$x6 - 1.7e9")


def compute_fitted(*data, **options):
    return hm.loess(*data, **options).predict()


def build_fitted_values_case(table, count, robust=False):
    family = 'family = "symmetric", ' * robust
    rows = len(table)
    peers = [make_r_loess_peer("R, no statistics", table, count, f'{family}statistics = "none"')]
    if rows <= 1000:
        direct = f'{family}statistics = "none", surface = "direct"'
        peers.append(make_r_loess_peer("R direct", table, count, direct))
    # A million rows take minutes in three or four predictors.
    interfaces = IN_MEMORY if rows <= 1e4 else ["pandas"] * (count <= 2 or rows <= 1e5)
    call = partial(compute_fitted, robust=robust)
    return SweepCase(call, get_formula(count), np.asarray, peers, interfaces=interfaces)


def build_summary_case(table, count):
    def call(*data):
        fit = hm.loess(*data)
        return fit.predict(), fit.statistics()

    peers = [make_r_loess_peer("R default", table, count, "")] if len(table) <= 1e4 else []
    interfaces = ["pandas"] * (len(table) <= 1e4 or count == 1)
    return SweepCase(
        call, get_formula(count), lambda result: result[0], peers, interfaces=interfaces
    )


for count in range(1, 5):
    register_job(f"loess in {count}, fitted values")(partial(build_fitted_values_case, count=count))
    register_job(f"loess in {count}, with sigma and df")(partial(build_summary_case, count=count))
register_job("loess in 1, robust")(partial(build_fitted_values_case, count=1, robust=True))


@register_job("loess in 2, robust")
def build_robust_surface_case(table):
    entry = build_fitted_values_case(table, 2, robust=True)
    entry.interfaces = ["pandas"] * (len(table) <= 1e5)
    return entry


@register_job("loess, estimator")
def build_estimator_case(table):
    peers = [make_r_loess_peer("R, no statistics", table, 1, 'statistics = "none"')]

    def call(x, y):
        return sklearn.Loess().fit(x, y).predict(x)

    return SweepCase(call, get_formula(), np.asarray, peers, interfaces=["C array"])


@register_job("loess, bands")
def build_bands_case(table):
    peer = make_r_loess_peer("R", table, 1, "", "predict(%s, se = TRUE)", "result$fit")
    return SweepCase(
        lambda *data: hm.loess(*data).intervals(kind="confidence"),
        get_formula(),
        lambda result: result["fitted"],
        [peer] if len(table) <= 5000 else [],
        interfaces=["pandas"],
    )


def register_without_peer(name, call, count=1, max_rows=np.inf):
    """A job that no peer does."""

    def build_case(table):
        interfaces = ["pandas"] * (len(table) <= max_rows)
        return SweepCase(call, get_formula(count), lambda _: [], [], interfaces=interfaces)

    register_job(name)(build_case)


register_without_peer("loess in 1, span by CV", partial(hm.loess, span="cv"))
register_without_peer("loess in 2, span by CV", partial(hm.loess, span="cv"), count=2, max_rows=1e4)
register_without_peer("loess, slopes", lambda *data: hm.loess(*data).predict(derivative=1))
register_without_peer("loess, calibrate", lambda *data: hm.loess(*data).calibrate(0.5))
for kernel in ("uniform", "epanechnikov", "biweight", "triweight"):
    call = partial(hm.local_polynomial, kernel=kernel)
    register_without_peer(
        f"local linear, {kernel}, CV", call, max_rows=1e5 if kernel == "uniform" else np.inf
    )


def build_on_grid_case(table, bandwidth, in_kernsmooth, degree=1, derivative=0):
    def call(*data):
        fit = hm.local_polynomial(*data, degree=degree, bandwidth=bandwidth)
        new = {"x5": GRID} if isinstance(data[0], str) else GRID
        return fit.predict(new, derivative=derivative)

    run = f"with(d, locpoly(x5, curve, {derivative}, {degree}, bandwidth = {in_kernsmooth}))"
    answer = "approx(result, xout = seq(0.1, 0.5, length.out = 401))$y"
    peer = make_r_peer("KernSmooth", table, run, answer, 0.05, "library(KernSmooth)")
    return SweepCase(call, get_formula(), np.asarray, [peer])


register_job("local linear, plug-in bandwidth")(
    lambda t: build_on_grid_case(t, "plugin", "dpill(x5, curve)")
)
register_job("local linear, given bandwidth")(lambda t: build_on_grid_case(t, 0.04, 0.04))
register_job("local quadratic, slopes")(
    lambda t: build_on_grid_case(t, 0.04, 0.04, degree=2, derivative=1)
)


def build_cross_validated_case(table, model, kind):
    x, y = table["x5"].to_numpy(), table["curve"].to_numpy()
    peer = PythonCall(
        "statsmodels", lambda: KernelReg(y, x, "c", kind), lambda f: f.fit(GRID)[0], 0.05
    )
    peers = [peer] if len(table) <= 1000 else []
    return SweepCase(
        model, get_formula(), lambda fit: fit.predict({"x5": GRID}), peers, interfaces=IN_MEMORY
    )


register_job("local linear, gaussian, CV")(
    partial(build_cross_validated_case, model=hm.local_polynomial, kind="ll")
)
register_job("nadaraya_watson, CV")(
    partial(build_cross_validated_case, model=hm.nadaraya_watson, kind="lc")
)
