"""The conclusions of `analyze` on typical tables, and its error rates in simulations."""

import re

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.analysis import compare
from hatmatrix.cli import main
from tests.support import ROOT, dataset


@pytest.fixture(autouse=True)
def without_other_models(monkeypatch):
    """Compare the final model only with the mean, which shortens the tests."""
    build = compare.build_candidates
    monkeypatch.setattr(
        compare, "build_candidates", lambda models, *rest: build(models, *rest) if models else {}
    )


def find_file(name):
    paths = (ROOT / d / f"{name}.csv" for d in ("examples", "tests/data", "tests/data/files"))
    return str(next(path for path in paths if path.exists()))


def simulate_ar1(random, row_count, rho):
    values = random.normal(size=row_count)
    for index in range(1, row_count):
        values[index] += rho * values[index - 1]
    return values


# Each pattern is searched for in the finding at the same index. Row numbers count the header.
@pytest.mark.parametrize(
    ("name", "formula", "patterns"),
    [
        ("binary_response", "y ~ .", ["logistic regression.* odds ratio of 8.83"]),
        ("Pima.tr", "type ~ .", ["logistic.* glu, the odds of type = 'Yes' are higher", "ped"]),
        ("quine", "Days ~ .", ["negative binomial.* Eth .* rate ratio of 0.566"]),
        ("warpbreaks", "breaks ~ .", ["negative binomial.* tension, L is the highest"]),
        ("Insurance", "Claims ~ Group + Age + offset(log(Holders))", ["Poisson.* Group", "Age"]),
        ("sparse_column", "y ~ .", ["z is missing in 87 of 100.* uses 100", "x, y is higher"]),
        ("airquality", "Ozone ~ .", [r"42 of the 153 .* Ozone \(37\)", "Temp, Ozone is higher"]),
        ("swapped_values", "y ~ .", ["outlier, row 12,", "linear model.* x, y is higher"]),
        ("Davis", "weight ~ .", ["outlier, row 13,", "linear.* height, weight is higher"]),
        ("starsCYG", "log.light ~ .", ["rows 12, 21, 31 and 35", "linear.* log.light is higher"]),
        ("hills", "time ~ dist + climb", ["Outliers, .*19", "linear.* dist, time is higher"]),
        ("repeated_measures", "y ~ .", ["day, y is higher", "clustered by subject", "grouped"]),
        ("ChickWeight", "weight ~ .", ["Time is curved", "levels of Diet, 3 is", "by Chick"]),
        ("independent_series", "y ~ .", ["nothing to report", "correlated errors"]),
        ("LakeHuron", "level ~ .", ["nothing to report", r"AR\(1\)"]),
        ("seasonal_sales", "y ~ .", ["rises.* 2016-01-01 to 2023-12-01", "in June", "forward"]),
        ("AirPassengers", "passengers ~ .", ["highest in July", "each year.* factor of 1.13"]),
        ("nottem", "temp ~ .", ["month, 7 is the highest and 2 the lowest"]),
        ("mcycle", "accel ~ .", ["peak near 3.* low near 2", "HC3"]),
        ("ToothGrowth", "len ~ .", ["doubling of dose, len is higher", "supp is VC.* lower"]),
        ("cars", "dist ~ .", ["linear model.* higher by 3.93", "For prediction"]),
    ],
)
def test_first_findings(name, formula, patterns):
    findings = hm.analyze(formula, find_file(name), folds=3).findings
    assert len(patterns) <= len(findings) <= 6
    assert all(map(re.search, patterns, findings, strict=False)), findings


def test_counts_get_a_poisson_model_unless_family_is_given():
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    data = {"x": x, "y": random.poisson(np.exp(0.5 + 0.5 * x))}
    assert hm.analyze("y ~ .", data).fit.family == "poisson"
    report = hm.analyze("y ~ .", data, family="gaussian")
    assert report.fit.coef == pytest.approx(np.polyfit(x, data["y"], 1)[::-1])


def test_ids_and_sparse_columns_are_removed_only_if_the_dot_implies_them():
    data = pd.read_csv(find_file("sparse_column")).assign(
        row=range(100), name=lambda d: "n" + d.row.map(str)
    )
    assert hm.analyze("y ~ .", data).fit.formula == "y ~ x"
    report = hm.analyze("y ~ x + z + row", data)
    assert report.fit.design.inputs == ("x", "z", "row")
    assert "87 of the 100 rows are left out for missing values in z" in report.findings[0]


def test_cluster_and_time_options_override_the_detection():
    data = dataset("files/repeated_measures")
    assert hm.analyze("y ~ day", data).fit.statistics()["n_clusters"] == 20
    fit = hm.analyze("y ~ day", data, cluster="none", time="none").fit
    assert fit.covariance() == pytest.approx(hm.ols("y ~ day", data).covariance())
    series = dataset("files/independent_series").assign(order=range(200))
    expected = hm.gls("y ~ x", series, correlation="ar1").coef
    shuffled = series.sample(frac=1, random_state=0)
    assert hm.analyze("y ~ x", shuffled, time="order").fit.coef == pytest.approx(expected)


def test_unequal_variance_gives_hc3_and_no_curve_despite_a_leverage_of_one():
    random = np.random.default_rng(0)
    x, codes = random.uniform(size=1600), np.append(np.arange(1599) % 40, 40)
    y = 2 * x + random.normal(size=41)[codes] + x**2 * random.normal(size=1600)
    data = {"x": x, "g": [f"level{code}" for code in codes], "y": y}
    expected = hm.ols("y ~ x + g", data, covariance="HC3")
    assert hm.analyze("y ~ x + g", data).fit.covariance() == pytest.approx(expected.covariance())


def test_complete_separation_is_an_association():
    x = np.random.default_rng(0).normal(size=60)
    text = " ".join(hm.analyze("y ~ x", {"x": x, "y": x > 0}).findings)
    assert "odds of y are higher" in text and "Firth" in text


def test_saved_model_predicts_the_untransformed_response(tmp_path):
    path, model_path = find_file("AirPassengers"), tmp_path / "model.json"
    main(
        [
            "analyze",
            path,
            "passengers ~ .",
            "-o",
            str(tmp_path / "r.html"),
            "--save",
            str(model_path),
        ]
    )
    observed = dataset("AirPassengers")["passengers"].to_numpy()
    assert hm.load(model_path).predict(path) == pytest.approx(observed, rel=0.2)


def test_chinese_findings_have_no_stray_spaces_or_english():
    data = dataset("ChickWeight").set_axis(["体重", "天数", "小鸡", "饲料"], axis=1)
    text = "".join(hm.analyze("体重 ~ .", data, language="zh").findings)
    assert not re.search("[\u4e00-\u9fff] [\u4e00-\u9fff]", text)
    assert set(re.findall("[a-zA-Z]{2,}", text)) <= {"log"}


def simulate_null_data(kind, random):
    if kind == "independent":
        return {name: random.normal(size=60) for name in "aby"}
    if kind == "clustered":
        subject = np.arange(90) // 6
        x, y = random.normal(size=(2, 15))[:, subject] + random.normal(0, 0.5, (2, 90))
        return {"subject": subject, "x": x, "y": y}
    return {name: simulate_ar1(random, 100, 0.9) for name in "xy"}


@pytest.mark.parametrize("kind", ["independent", "clustered", "autocorrelated"])
def test_false_claim_rate_is_at_most_five_percent(kind):
    samples = (simulate_null_data(kind, np.random.default_rng(seed)) for seed in range(40))
    assert sum("accounts for" in repr(hm.analyze("y ~ .", data, folds=3)) for data in samples) <= 2


def test_forward_validation_matches_the_error_on_later_data():
    ratios, steps = [], np.arange(108)
    for seed in range(7):
        noise = 4 * simulate_ar1(np.random.default_rng(seed), 108, 0.6)
        y = 2 * steps + 0.01 * steps**2 + 20 * np.sin(np.pi * steps / 6) + noise
        data = pd.DataFrame({"month": np.datetime64("2010-01") + steps, "y": y - 50})
        report = hm.analyze("y ~ .", data[:96])
        errors = report.recommended_fit.predict(data[96:]) - data["y"][96:]
        promised = report.comparison.query("recommended")["rmse"].item()
        ratios.append(promised / np.sqrt(np.mean(errors**2)))
    assert 1 / 1.5 < np.median(ratios) < 1.5
