"""Types in expressions. Expected values are R 4.5's, or follow from an equivalent plain column."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hatmatrix as hm
from hatmatrix.formula.parser import parse
from tests import model_registry
from tests.support import ROOT, D, assert_close, dataset

X, Y = D["x"], D["y"]
FLAG = [True, False, True, True, False, False, True, False]
V = [1, None, 5, 2, None, 7, 8, 3]
DATES = [datetime.date(2021, 3, day) for day in (1, 3, 2, 4, 4, 7, 5, 8)]
TIMES = [datetime.datetime(2021, 3, 1 + i, 3 * (i % 3)) for i in range(8)]
ORDERED = pd.Categorical(["low", "high", "mid", "mid"] * 2, ["low", "mid", "high"], ordered=True)
ZONED = pd.DatetimeIndex(TIMES).tz_localize("America/New_York")
TYPED = D | {"d": DATES, "t": TIMES, "z": ZONED, "o": ORDERED, "v": V, "f": pd.Categorical(D["g"])}


def assert_same_column(expression, expected, data=TYPED):
    plain = hm.ols("y ~ e", {"y": Y, "e": np.array(expected, dtype=float)})
    assert_close(hm.ols(f"y ~ I({expression})", data).coef, plain.coef)


@pytest.mark.parametrize(
    "convert", [np.array, list, pl.Series, pa.array, lambda x: pd.array(x, "boolean")]
)
@pytest.mark.parametrize("test", ["flag == 1", "flag != 0", "flag == T", "flag %in% 1", "flag"])
def test_logical_compares_as_number(convert, test):
    fit = hm.ols(f"y ~ ifelse({test}, x, 1/x)", D | {"flag": convert(FLAG)})
    assert fit.coef[1] == pytest.approx(-0.01722, abs=5e-6)


def test_comparison_result_compares_as_number():
    assert_same_column("(x > 4) == 1", X > 4)


@pytest.mark.parametrize("test", ["!is.na(v) & v > 4", "!(is.na(v) | v <= 4)", "v %in% 5:8"])
def test_logic_is_three_valued(test):
    fit = hm.ols(f"y ~ I({test})", TYPED)
    assert fit.n == 8
    assert_close(fit.coef[1], 7 / 15)


@pytest.mark.parametrize("function", ["as.numeric", "as.integer", "unclass"])
def test_factor_converts_to_codes(function):
    fit = hm.ols(f"y ~ {function}(factor(dose))", {"y": Y, "dose": [1, 1, 2, 2, 10, 10, 50, 50]})
    assert_close(fit.coef[1], 2.35)
    assert_close(fit.predict({"dose": [50, None]}), [fit.coef @ [1, 4], None])
    with pytest.raises(hm.HatmatrixError, match="never saw, '7'"):
        fit.predict({"dose": [7]})


@pytest.mark.parametrize(
    "term",
    [
        "relevel(factor(dose), ref=2)",
        "relevel(factor(dose), '3')",
        "I(relevel(factor(dose), '3'))",
        "C(dose, base=2)",
        "C(dose, Treatment(3))",
        "C(dose, Treatment(reference=1))",
    ],
)
def test_reference_level(term):
    fit = hm.ols(f"y ~ {term}", {"y": Y, "dose": [2, 2, 3, 3, 10, 10, 50, 50]})
    assert_close(fit.coef, [4, -2, 2.5, 5])


LONG_IDS = ROOT / "tests" / "data" / "long_ids.csv"


@pytest.mark.parametrize(
    "kind", ["csv", "int64", "Int64", "UInt64", "int64[pyarrow]", "object", "polars", "decimal"]
)
@pytest.mark.parametrize("has_missing", [False, True])
def test_long_ids_stay_distinct(kind, has_missing, tmp_path):
    data = tmp_path / "ids.csv"
    data.write_text(LONG_IDS.read_text() + ",1,1\n" * (has_missing and kind != "int64"))
    if kind in ("polars", "decimal"):
        data = pl.read_csv(data).cast({"id": pl.UInt64 if kind == "polars" else pl.Decimal(20, 0)})
    elif kind != "csv":
        data = pd.read_csv(data, dtype={"id": "Int64"}).astype({"id": kind})
    assert hm.ols("y ~ x + factor(id)", data).coef[1] == pytest.approx(0.91525, abs=5e-6)
    clustered = hm.ols("y ~ x", data, cluster="id").coefficients()
    assert clustered["std_error"].to_list()[1] == pytest.approx(0.33528, abs=5e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_long_integer_literals_are_exact(sign):
    ids = [sign * (2**60 + offset) for offset in (0, 1, 2, 1, 0, 2, 1, 0)]
    for column in (ids, [*ids[:-1], None]):
        expected = [np.nan if value is None else value == ids[1] for value in column]
        assert_same_column(f"id == {ids[1]}", expected, {"y": Y, "id": column})
        assert_same_column(f"id %in% c({ids[1]})", np.nan_to_num(expected), {"y": Y, "id": column})
    assert len(hm.ols(f"y ~ I(id == {ids[0]}) + I(id == {ids[1]})", D | {"id": ids}).coef) == 3


SECONDS = np.array(TIMES, "datetime64[s]").astype(float)
MIDNIGHTS = np.array(DATES, "datetime64[s]").astype(float)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("t - d", SECONDS - MIDNIGHTS),
        ("d - t", MIDNIGHTS - SECONDS),
        ("z - d", SECONDS - MIDNIGHTS),
        ("t > d", SECONDS > MIDNIGHTS),
        ("z == d", SECONDS == MIDNIGHTS),
        ("t - min(d)", SECONDS - MIDNIGHTS.min()),
        ("pmax(t, d) - d", np.maximum(SECONDS - MIDNIGHTS, 0)),
        ("ifelse(x > 4, t, d) - d", (X > 4) * (SECONDS - MIDNIGHTS)),
        ("t == '2021-03-04'", X == 4),
        ("z == '2021-03-04'", X == 4),
        ("z == '2021-03-04T05:00:00Z'", X == 4),
        ("z >= as.POSIXct('2021-03-05')", X >= 5),
        ("t >= '2021-03-05'", X >= 5),
        ("t %in% c('2021-03-04', '2021-03-07')", np.isin(X, [4, 7])),
        ("cut(t, as.Date(c('2021-01-01', '2021-03-05', '2022-01-01')))", X >= 5),
        ("d - '2021-03-01'", (MIDNIGHTS - MIDNIGHTS[0]) / 86400),
    ],
)
def test_dates_and_times_share_one_scale(expression, expected):
    assert_same_column(expression, expected)


def test_text_dates_are_parsed_by_as_date(tmp_path):
    data = {"y": Y, "d": list(map(str, DATES))}
    fit, expected = hm.ols("y ~ as.Date(d)", data), hm.ols("y ~ d", TYPED)
    assert_close(fit.coef, expected.coef)
    pl.DataFrame(data).write_csv(tmp_path / "new.csv")
    assert_close(fit.predict(tmp_path / "new.csv"), expected.predict(TYPED))


@pytest.mark.parametrize("convert", [pd.Series, list, pa.array, lambda t: pl.Series(pa.array(t))])
def test_time_zone_must_match_the_fit(convert):
    zoned = hm.ols("y ~ t", {"y": Y, "t": convert(ZONED)})
    in_tokyo = {"t": convert(ZONED.tz_convert("Asia/Tokyo"))}
    assert_close(zoned.predict(in_tokyo), hm.ols("y ~ t", TYPED).predict({"t": TIMES}))
    for naive in (TIMES, DATES):
        with pytest.raises(hm.HatmatrixError, match="no time zone here"):
            zoned.predict({"t": naive})
    with pytest.raises(hm.HatmatrixError, match="no time zone in the fit"):
        hm.ols("y ~ t", TYPED).predict(in_tokyo)


def test_series_in_different_orders_are_refused():
    with pytest.raises(hm.HatmatrixError, match="order"):
        hm.ols("y ~ x", {"y": pd.Series(Y), "x": pd.Series(X)[::-1]})


@pytest.mark.parametrize("kind", ["list", "arrow", "arrow_backed", "polars", "parquet"])
@pytest.mark.parametrize(
    "convert", [lambda s: datetime.time(second=s), lambda s: datetime.timedelta(seconds=s)]
)
def test_durations_and_times_of_day_count_seconds(kind, convert, tmp_path):
    columns = {"y": Y, "u": [value and convert(value) for value in V]}
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "u.parquet")
    tables = {
        "list": columns,
        "arrow": table,
        "arrow_backed": table.to_pandas(types_mapper=pd.ArrowDtype),
        "polars": pl.from_arrow(table),
        "parquet": tmp_path / "u.parquet",
    }
    assert_close(hm.ols("y ~ u", tables[kind]).coef, hm.ols("y ~ v", TYPED).coef)


def test_null_in_arrow_dictionary_is_missing():
    g = pa.DictionaryArray.from_arrays([0, 1, 2, 3, 0, 2, None, 2], ["b", None, "a", "b"])
    fit = hm.ols("y ~ g", pa.table({"y": Y, "g": g}))
    assert (fit.n, fit.design.names) == (6, ["Intercept", "g[a]"])


def test_repeated_arrow_name_is_refused_only_if_used():
    table = pa.table([Y, X, X, Y], names=["y", "x", "w", "w"])
    assert_close(hm.ols("y ~ x", table).coef[1], 107 / 84)
    with pytest.raises(hm.HatmatrixError, match="more than one column named 'w'"):
        hm.ols("y ~ w", table)


def test_decimal_column_is_numeric():
    assert_same_column("x", X / 2, {"y": Y, "x": pa.array([decimal.Decimal(x / 2) for x in X])})


@pytest.mark.parametrize(
    "term", ["g", "factor(g)", "C(g, sum)", "I(g == '002')", "as.numeric(factor(g))"]
)
def test_zero_padded_levels_match_in_a_file(term, tmp_path):
    fit = hm.ols(f"y ~ {term}", {"y": Y, "g": ["001"] * 3 + ["002"] * 5})
    (tmp_path / "new.csv").write_text("g\n002\n001\n")
    assert_close(fit.predict(tmp_path / "new.csv"), [7.4, 2])


@pytest.mark.parametrize("term", ["factor(w)", "I(w == 0.1)", "I(w > 0.1)", "I(w %in% 0.1)"])
@pytest.mark.parametrize("dtype", ["float32", "Float32", "float64", "float32[pyarrow]"])
def test_float32_values_match_their_decimals(term, dtype):
    fit = hm.ols(f"y ~ {term}", {"y": Y, "w": pd.Series([0.1] * 3 + [0.3] * 5, dtype=dtype)})
    for new in ([0.3, 0.1], np.float32([0.3, 0.1])):
        assert_close(fit.predict({"w": new}), [7.4, 2])


def test_numbers_equal_to_15_digits_are_one_level():
    fit = hm.ols("y ~ factor(w)", {"y": Y, "w": [0.3, 0.1 * 3, 0.3, 1, 1, 1, 1, 1]})
    assert_close(fit.coef, [2, 5.4])


@pytest.mark.parametrize(
    ("contrast", "label", "expected"),
    [
        *((name, "S.a", [4.7, -2.7]) for name in ("sum", "'contr.sum'", "Sum", "Sum()")),
        ("contr=contr.helmert", "H.b", [4.7, 2.7]),
        ("poly", ".L", [4.7, 2.7 * 2**0.5]),
        ("Treatment()", "b", [2, 5.4]),
        ("Treatment('b')", "a", [7.4, -5.4]),
    ],
)
def test_contrast_spellings(contrast, label, expected):
    fit = hm.ols(f"y ~ C(g, {contrast})", D)
    assert fit.design.names[1] == f"C(g, {contrast})[{label}]"
    assert_close(fit.coef, expected)
    assert_close(fit.predict({"g": ["b", None]}), [7.4, None])
    with pytest.raises(hm.HatmatrixError, match="never saw"):
        fit.predict({"g": ["c"]})


@pytest.mark.parametrize("contrast", ["sum", "helmert", "poly"])
@pytest.mark.parametrize("template", ["{} * {}", "{0} + {0}:{1}", "0 + {} * {}"])
def test_coding_changes_no_test_or_mean(contrast, template):
    data = dataset("warpbreaks")[3:]
    plain = hm.ols("breaks ~ " + template.format("wool", "tension"), data)
    terms = (f"C({name}, {contrast})" for name in ("wool", "tension"))
    coded = hm.ols("breaks ~ " + template.format(*terms), data)
    # Without an intercept, the submodels of type II depend on the coding.
    for anova_type in (1, 3) if template.startswith("0") else (1, 2, 3):
        assert_close(coded.anova(type=anova_type)["sum_sq"], plain.anova(type=anova_type)["sum_sq"])
    for column in ("estimate", "std_error"):
        assert_close(coded.means("tension")[column], plain.means("tension")[column])


def test_ordered_column_keeps_treatment_coding_as_codes():
    design = hm.ols("y ~ o", TYPED).design
    assert design.names == ["Intercept", "o[mid]", "o[high]"]
    assert design.variables[0].ordered
    assert len(design.layout.coded) == 1


def test_ordered_comparison_uses_the_fitted_levels():
    fit = hm.ols("y ~ I(o >= 'mid')", TYPED)
    assert_close(fit.predict({"o": ["high", "low"]}), [37 / 6, 3])


def test_declared_missing_values_drop_rows():
    assert hm.ols("y ~ ifelse(x > 2, x, NA)", D).n == 6
    assert hm.ols("y ~ cut(x, quantile(x, 0:4/4))", D).n == 7
    with pytest.raises(hm.HatmatrixError, match="missing in row 0"):
        hm.ols("y ~ ifelse(x > 2, x, NA)", D, missing="error")
    with pytest.raises(hm.HatmatrixError, match="no finite value"):
        hm.ols("y ~ ifelse(x < 8, log(x - 1), NA)", D)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(f * 2)", "is a factor"),
        ("poly(factor(x), 2)", "is a factor"),
        ("ifelse(x > 2, f, 'c')", "as.character"),
        ("I(g < 'b')", "only with =="),
        ("I(o < 'medium')", "no level 'medium'"),
        ("I(o < ordered(g))", "different levels"),
        ("I(2 < x < 6)", "chains comparisons"),
        ("I(x * c(1, 2))", "arguments"),
        ("I(x %in% v)", "constants"),
        ("ifelse(TRUE, x, 0)", "one value for each row"),
        ("I(poly(x, 1) * x)", "matrix"),
        ("relevel(factor(x * 10), ref=20)", "write '20'"),
        ("C(g, summ)", "Did you mean 'sum'"),
        ("C(g, contr.sum(3))", "level count"),
        ("factor(g, labels=c('a', 'b', 'c'))", "3 labels for 2 levels"),
        ("I(t + d)", "adds two dates"),
        ("I(t - z)", "only one has a time zone"),
        ("I(t > '03/04/2021')", "not a date"),
        ("I(t > '2021-03-04T00:00Z')", "UTC offset"),
        ("I(t > t - d)", "duration"),
        ("difftime(t, d)", "units="),
        ("I(z > as.POSIXct('2021-03-04', tz='Mars'))", "'Mars' is unknown"),
        ("as.Date(g)", "YYYY-MM-DD"),
        (".codes(f)", "not a function"),
    ],
)
def test_constructs_without_r_meaning_are_refused(term, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(f"y ~ {term}", TYPED)


@pytest.mark.parametrize("name", ["年薪（美元）", "pay (usd)", "收益（%）", "net-pay"])
@pytest.mark.parametrize("template", ["{} ~ 工龄", "工龄 ~ {}"])
def test_unquoted_name_error_shows_backticks(name, template):
    with pytest.raises(hm.HatmatrixError) as error:
        hm.ols(template.format(name), {name: Y, "工龄": X})
    assert f"`{name}`" in str(error.value)


def test_fits_share_no_term_names():
    for degree in (2, 4):
        fit = hm.polynomial("y ~ x", D, degree=degree)
        assert fit.design.names[-1].startswith(f"poly(x, {degree}")
    assert parse("f(TRUE)") != parse("f(1)")


@pytest.mark.parametrize("name", model_registry.CALLS)
def test_every_model_lowers_its_expressions(name, tmp_path):
    """A typed expression for x gives the fit of plain x, before and after saving."""
    function, formula, options = model_registry.CALLS[name]
    if "constraints" in options:
        options = {"constraints": "z = 1"}
    data = model_registry.table(120).assign(flag=pd.array([True, None] * 60, "boolean"))
    new = pd.DataFrame(model_registry.NEW).assign(flag=True)
    for table in (data, new):
        table["x"] = table["x"].round(3)
        table["d"] = datetime.date(2021, 3, 1)
        table["t"] = pd.Timestamp(2021, 3, 1) + pd.to_timedelta((table["x"] * 1000).round(), "s")
        table["k"] = 7
    typed = "I((t - d) / 1000 * as.numeric(factor(k)) * (is.na(flag) | flag == 1))"
    expected = getattr(hm, function)(formula, data, **options).predict(new)
    fit = getattr(hm, function)(formula.replace("x", typed), data, **options)
    assert_close(fit.predict(new), expected)
    fit.save(tmp_path / "model.json")
    assert_close(hm.load(tmp_path / "model.json").predict(new), expected)


@pytest.mark.parametrize(
    "name", [name for name, call in model_registry.CALLS.items() if call[1].endswith("+ g")]
)
def test_every_model_takes_contrasts(name, tmp_path):
    """Sum contrasts give the fit of the same columns written by hand."""
    function, formula, options = model_registry.CALLS[name]
    data, new = model_registry.table(120), pd.DataFrame(model_registry.NEW)
    for table in (data, new):
        table["g1"] = table["g"].map({"a": 1, "m": 0, "t": -1})
        table["g2"] = table["g"].map({"a": 0, "m": 1, "t": -1})
    fit, expected = (
        getattr(hm, function)(formula[:-1] + terms, data, **options)
        for terms in ("C(g, sum)", "g1 + g2")
    )
    assert str(fit)
    fit.save(tmp_path / "model.json")
    for model in (fit, hm.load(tmp_path / "model.json")):
        assert_close(model.predict(new), expected.predict(new), 1e-6)
