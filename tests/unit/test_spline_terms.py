"""bs(), ns(), tp() and cut(), and the fits that are built on them."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.interpolate import BSpline

import hatmatrix as hm
from hatmatrix.core.bsplines import clamp_knots, evaluate_bspline_matrix
from hatmatrix.data.memory import MemorySource
from tests.curve_support import solve_exactly
from tests.support import assert_close, dataset, reference

WAGE, MCYCLE = dataset("Wage"), dataset("mcycle")


@pytest.mark.parametrize("degree", range(5))
def test_bsplines_and_their_derivatives_match_scipy(degree):
    knots, x = clamp_knots(np.array([0, 1, 1, 2.5, 4]), degree), np.linspace(-1, 5, 25)
    expected = BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    for order in range(degree + 2):
        assert_close(evaluate_bspline_matrix(x, knots, degree, order), expected(x, order), 1e-11)


@pytest.mark.parametrize("case", reference("curves")["terms"], ids=lambda case: case["formula"])
def test_terms_give_the_columns_of_r(case):
    fit = hm.ols(case["formula"], dataset(case["data"]))
    assert_close(fit.coef, case["coef"])
    bands = fit.intervals(case["new"])
    assert_close(bands["fitted"], case["fit"])
    assert_close(bands["std_error"], case["se"])
    if "cut" in case["formula"]:
        level = case["names"][1].split(")", 2)[-1][-5:]
        assert fit.design.names[1].endswith(level + "]")


def test_knots_that_ties_put_on_the_boundary_move_inside_as_in_r():
    x = np.r_[np.zeros(50), np.arange(1, 21), np.full(50, 30)]
    fit = hm.ols("y ~ ns(x, 6)", {"x": x, "y": np.sin(x)})
    breaks = fit.design.variables[0].node.basis.breaks
    assert_close(breaks[1:-1], [1.3125, 1.3125, 10.5, 27.5625, 27.5625])


def test_truncated_powers_are_the_textbook_columns_and_span_the_bsplines():
    fit = hm.ols("wage ~ tp(age, knots = c(30, 50))", WAGE)
    by_hand = "wage ~ poly(age, 3, raw=TRUE) + I(pmax(age - 30, 0)^3) + I(pmax(age - 50, 0)^3)"
    assert_close(fit.coef, hm.ols(by_hand, WAGE).coef)
    assert_close(fit.predict(), hm.ols("wage ~ bs(age, knots = c(30, 50))", WAGE).predict())


@pytest.mark.parametrize("term", ["bs(age, 5)", "ns(age, 4)", "tp(age, 5)", "cut(age, 3)"])
def test_missing_values_stay_missing_and_extrapolation_is_flagged(term):
    bands = hm.ols(f"wage ~ {term}", WAGE).intervals({"age": [40, np.nan, 81]})
    assert list(np.isnan(bands["fitted"])) == [False, True, False]
    assert list(bands["extrapolated"]) == [False, False, True]


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("bs(age, df=2)", "df must be a whole number from 3"),
        ("ns(age, df=1e9)", "to 2,000"),
        ("ns(age, knots=c(10, 40))", "knot 10 is not inside"),
        ("ns(age, 3, Boundary.knots=5)", "two different"),
        ("ns(age, 3, Boundary.knots=c(1, 2))", "no values between"),
        ("bs(0 * age)", "constant"),
        ("cut(age, c(1, 1, 90))", "all different"),
        ("cut(age, 3, labels=c('a', 'b'))", "3 different labels"),
        ("cut(age, c(20, 40, 90))", "age = 18"),
    ],
)
def test_invalid_term_errors_name_the_cause(term, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(f"wage ~ {term}", WAGE)


def test_polynomial_is_weighted_least_squares_on_plain_powers():
    w = 1.0 + np.arange(len(WAGE)) % 3
    fit = hm.polynomial("wage ~ age", WAGE, degree=4, weights=w)
    expected = np.polynomial.Polynomial.fit(WAGE["age"], WAGE["wage"], 4, w=np.sqrt(w))
    assert (fit.degree, fit.df) == (4, 5)
    assert_close(fit.coef, expected.convert().coef)
    for order in range(4):
        assert_close(fit.predict([20, 85], derivative=order), expected.deriv(order)([20, 85]))


@pytest.mark.parametrize("natural", [True, False])
def test_regression_spline_is_ols_on_the_term_and_has_its_slope(natural):
    fit = hm.regression_spline("accel ~ times", MCYCLE, knots=5, natural=natural)
    term = "ns(times, df=6)" if natural else "bs(times, df=8)"
    assert_close(fit.coef, hm.ols(f"accel ~ {term}", MCYCLE).coef)
    assert_close(fit.knots, np.quantile(MCYCLE["times"], np.arange(1, 6) / 6))
    x = np.array([-5.0, 20, 33, 70])
    slope = (fit.predict(x + 1e-4) - fit.predict(x - 1e-4)) / 2e-4
    assert_close(fit.predict(x, derivative=1), slope, 1e-6)


def compute_refit_error(columns, y, w, folds):
    errors = np.empty(len(y))
    for fold in np.unique(folds):
        out, sqrt_weights = folds == fold, np.sqrt(w[folds != fold])
        coef = np.linalg.lstsq(columns[~out] * sqrt_weights[:, None], y[~out] * sqrt_weights)[0]
        errors[out] = y[out] - columns[out] @ coef
    return w @ errors**2 / w.sum()


@pytest.mark.parametrize("kind", ["polynomial", "natural", "cubic"])
def test_cv_errors_equal_refits(kind):
    from scipy.interpolate import CubicSpline

    random = np.random.default_rng(3)
    x, w, folds = random.beta(2, 3, 300), random.uniform(0.5, 2, 300), np.arange(300) % 5
    y = np.sin(9 * x) + random.normal(0, 0.3, 300)

    def build_columns(size):
        breaks = np.quantile(x, np.linspace(0, 1, size + 2))
        if kind == "polynomial":
            return np.polynomial.legendre.legvander(2 * x - 1, size)
        if kind == "natural":
            return CubicSpline(breaks, np.eye(size + 2), bc_type="natural")(x)
        return BSpline.design_matrix(x, np.pad(breaks, 3, mode="edge"), 3).toarray()

    if kind == "polynomial":
        fit = hm.polynomial(x, y, weights=w, folds=folds)
        sizes, chosen = fit.cv()["degree"], fit.degree
    else:
        fit = hm.regression_spline(x, y, natural=kind == "natural", weights=w, folds=folds)
        sizes, chosen = fit.cv()["knots"], len(fit.knots)
    expected = [compute_refit_error(build_columns(size), y, w, folds) for size in sizes]
    assert_close(fit.cv()["error"], expected, 1e-6)
    assert chosen == sizes[int(np.argmin(expected))]


@pytest.mark.parametrize("natural", [True, False])
def test_spline_cv_errors_keep_precision_with_an_outlier(natural):
    """So far out, the row pins only a coefficient that the others cannot feel."""
    random = np.random.default_rng(0)
    x = random.random(300)
    y = np.r_[np.sin(9 * x) + random.normal(0, 0.1, 300), 0]
    near, far = (
        hm.regression_spline(np.r_[x, outlier_x], y, natural=natural) for outlier_x in (1e6, 1e12)
    )
    assert_close(far.cv()["error"], near.cv()["error"], 1e-4)


def test_the_grid_grows_or_a_note_says_that_it_cannot():
    random = np.random.default_rng(0)
    x = random.random(3000)
    y = np.sin(120 * x) + random.normal(0, 0.1, 3000)
    assert len(hm.regression_spline(x, y).knots) > 50
    assert hm.polynomial(x, np.sin(25 * x) + y / 50).degree > 10
    x = np.repeat([0.0, 1, 2], 20)
    assert "cannot go further" in hm.polynomial(x, x**2 + y[:60] / 9).notes[0]


@pytest.mark.parametrize("far", [[1e4], [-1e6, -1e6], [-300, 2e3, 1e5]])
def test_polynomial_keeps_full_rank_with_outliers(far):
    random = np.random.default_rng(0)
    x = np.r_[far, random.random(300)]
    y = np.sin(6 * x) + random.normal(0, 0.3, len(x))
    powers = np.array([[Fraction(value) ** k for k in range(11)] for value in x])
    system = powers.T @ np.column_stack([powers, [Fraction(value) for value in y]])
    expected = powers @ solve_exactly(system)
    assert_close(hm.polynomial(x, y, degree=10).predict(), expected.astype(float), 1e-7)


@pytest.mark.parametrize("shift", [0, 1.7e9])
def test_derivatives_of_a_polynomial_are_accurate_with_an_outlier(shift):
    x = np.r_[np.arange(64) / 64, 1024]
    fit = hm.polynomial(x + shift, x * (x - 1024), degree=6)
    assert_close(fit.predict([shift + 0.5], derivative=2), [2], 1e-6)


def test_degree_search_recovers_an_exact_polynomial():
    x = np.linspace(-3, 8, 80)
    assert hm.polynomial(x, x**3 - x).degree == 3


def test_tied_quantiles_give_fewer_knots_and_a_note():
    x = np.r_[np.zeros(60), np.arange(40)]
    fit = hm.regression_spline(x, np.sqrt(x), knots=4)
    assert_close(fit.knots, [np.quantile(x, 0.8)])
    assert "only 1 distinct knots" in fit.notes[0]


@pytest.mark.parametrize("model", [hm.polynomial, hm.regression_spline])
def test_a_streamed_table_gives_the_same_choice_and_fit(model):
    import dask.dataframe as dd

    unchunked = model("accel ~ times", MCYCLE)
    chunked = model("accel ~ times", dd.from_pandas(MCYCLE, npartitions=4))
    assert_close(chunked.cv()["error"], unchunked.cv()["error"], 1e-7)
    assert_close(chunked.predict(MCYCLE), unchunked.predict(MCYCLE))


@pytest.mark.parametrize(
    ("model", "options", "most_passes"),
    [
        (hm.polynomial, {"degree": 2}, 2),
        (hm.polynomial, {}, 5),
        (hm.regression_spline, {"knots": 4}, 2),
        (hm.regression_spline, {}, 3),
    ],
)
def test_chunking_with_dropped_rows_preserves_the_fit_and_pass_count(
    model, options, most_passes, monkeypatch
):
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(-1, 1, 6000))
    y = np.where(x < -0.9, np.nan, 1e4 + 5 * np.exp(x) + random.normal(size=6000))
    unchunked, reduce, passes = model(x, y, **options), MemorySource.reduce, []

    def reduce_in_chunks(source, summarize, merge, _):
        passes.append(summarize)
        return reduce(source, summarize, merge, 250)

    monkeypatch.setattr(MemorySource, "reduce", reduce_in_chunks)
    chunked = model(x, y, **options)
    assert len(passes) <= most_passes
    assert_close(chunked.coef, unchunked.coef)
    if not options:
        assert_close(chunked.cv()["error"], unchunked.cv()["error"])
