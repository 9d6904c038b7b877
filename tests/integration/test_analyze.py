import base64
import json
import re
import shutil
import string

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.analysis import candidate_models
from hatmatrix.cli import main
from hatmatrix.reporting.localization import LANGUAGES, load_catalog
from tests.support import D, dataset


@pytest.fixture
def without_forest(monkeypatch):
    """Simulate an installation without scikit-learn, which also shortens the tests."""
    monkeypatch.setattr(candidate_models, "has_scikit_learn", lambda: False)


def get_findings_text(formula, data, **options):
    return " ".join(hm.analyze(formula, data, folds=3, **options).findings)


@pytest.mark.parametrize(
    ("data", "formula", "expected_phrases", "unexpected_phrase"),
    [
        ("cement", "y ~ .", ["collinearity among x1, x2, x3 and x4", "up to 283"], "curved"),
        ("longley", "Employed ~ .", ["collinearity", "1,789"], "outlier"),
        ("Wage", "wage ~ .", ["wage with age is curved", "peak near 4"], "collinearity"),
        (
            "Boston",
            "medv ~ .",
            ["medv with rm is curved", "with lstat is curved", "HAC"],
            "nothing",
        ),
        ("whiteside", "Gas ~ .", ["slope of Temp differs by Insul"], "curved"),
        ("anscombe", "y1 ~ x1", ["linear model", "higher by 0.500"], "outlier"),
        ("anscombe", "y2 ~ x2", ["curved"], "outlier"),
        ("anscombe", "y3 ~ x3", ["An outlier, row 2,", "to 0.345"], "curved"),
        ("anscombe", "y4 ~ x4", ["leverage point in row 7"], "outlier"),
    ],
)
def test_textbook_data_gives_the_expected_findings(
    data, formula, expected_phrases, unexpected_phrase, without_forest
):
    text = get_findings_text(formula, dataset(data))
    assert all(phrase in text for phrase in expected_phrases), text
    assert unexpected_phrase not in text


def test_null_data_gives_no_association(without_forest):
    random = np.random.default_rng(0)
    texts = [
        get_findings_text(random.normal(size=(80, 4)), random.normal(size=80)) for _ in range(12)
    ]
    assert sum("There is nothing to report" in text for text in texts) >= 10


def test_quadratic_with_zero_slope_is_reported(without_forest):
    x = np.linspace(-1, 1, 80)
    text = get_findings_text(
        "y ~ x", {"x": x, "y": x**2 + np.random.default_rng(0).normal(0, 0.1, 80)}
    )
    assert "y with x is curved" in text and "to a low near" in text


def test_forest_detects_interactions():
    x = np.random.default_rng(0).normal(size=(300, 2))
    assert "interactions that they miss" in get_findings_text(
        x, np.sign(x[:, 0] * x[:, 1]) + x[:, 0] / 9
    )


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (D | {"y": np.ones(8)}, "constant"),
        (D | {"y": 2 * D["x"]}, "perfect"),
        (D | {"z": 2 * D["x"]}, "z = 2 x"),
        ({name: values[1:6] for name, values in D.items()}, "No models were compared"),
        (
            pd.DataFrame(np.random.default_rng(0).normal(size=(12, 15))).rename(columns={0: "y"}),
            "too many",
        ),
    ],
)
def test_degenerate_data_still_gets_a_report(data, phrase, without_forest):
    report = hm.analyze("y ~ .", data, folds=3)
    assert phrase in " ".join(report.findings)
    assert phrase in report.html


def test_groups_are_preserved_in_the_report_and_its_code(without_forest, capsys):
    data = dataset("Prestige")[["prestige", "education", "women"]].assign(site=np.arange(102) % 3)
    report = hm.analyze("prestige ~ .", data, folds="site")
    expected = hm.compare("prestige ~ .", data, models=["lasso"], folds="site")["rmse"][0]
    assert report.comparison.set_index("model")["rmse"]["lasso"] == pytest.approx(expected)
    exec(report.code, {"data": data})
    assert f"{expected:.6f}"[:-1] in capsys.readouterr().out


def test_the_code_reproduces_the_report(capsys, without_forest):
    report, variables = hm.analyze("weight ~ .", "tests/data/Davis.csv", folds=3), {}
    exec(report.code, variables)
    printed = capsys.readouterr().out
    assert variables["fit"].coef == pytest.approx(report.fit.coef)
    assert variables["recommended"].coef == pytest.approx(report.recommended_fit.coef)
    assert f"{report.comparison['rmse'][0]:.6f}"[:3] in printed


def test_catalogs_have_the_same_keys_and_placeholders():
    def get_placeholders(language):
        parse = string.Formatter().parse
        texts = load_catalog(language, "report")["text"]
        return {key: {part[1] for part in parse(text)} - {None} for key, text in texts.items()}

    assert get_placeholders("en") == get_placeholders("zh")
    assert (
        load_catalog("en", "report")["names"].keys() == load_catalog("zh", "report")["names"].keys()
    )


def test_the_plots_of_a_chinese_report_are_in_chinese(without_forest):
    data = dataset("Wage")[["age", "wage"]].set_axis(["年龄", "工资"], axis=1)
    page = hm.analyze("工资 ~ 年龄", data, language="zh", folds=2).html
    images = [base64.b64decode(code).decode() for code in re.findall(r'base64,([^"]+)', page)]
    texts = " ".join(re.findall(r">([^<]*)</text>", "".join(images)))
    assert len(images) == 4
    assert set(re.findall(r"[a-zA-Z]{4,}", texts)) <= {"Cook", "Lasso"}


def test_analyze_command_writes_the_report(tmp_path, capsys, without_forest):
    path = tmp_path / "out.html"
    main(
        ["analyze", "examples/cars.csv", "dist ~ .", "-o", str(path), "--language", "zh", "--json"]
    )
    assert json.loads(capsys.readouterr().out)["findings"][0] in path.read_text("utf-8").replace(
        "&lt;", "<"
    )


NAMES = ["<script>x</script>", r"$a\b$ {y}", "价格`'\""]


@pytest.mark.parametrize("language", LANGUAGES)
def test_report_renders_safely_in_a_browser(language, tmp_path, without_forest):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    data = dataset("Prestige")[["income", "type", "prestige"]].set_axis(NAMES, axis=1)
    data = data.replace({"bc": r"<b>$\x$"})
    report = hm.analyze("`价格``'\"` ~ .", data, language=language, folds=3)
    report.save(tmp_path / "report.html")
    browser_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    problems, requests = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=browser_flags).new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        text = page.inner_text("body")
        widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
        assert page.locator("script, b").count() == 0
    assert not problems
    assert [url for url in requests if not url.startswith("data:")] == [
        (tmp_path / "report.html").as_uri()
    ]
    assert len(widths) >= 3 and all(widths)
    assert all(name in text for name in [*NAMES, r"<b>$\x$"])
    overview = base64.b64decode(re.search(r"svg\+xml;base64,([^\"]+)", report.html)[1]).decode()
    assert NAMES[1] in overview and r"&lt;b&gt;$\x$" in overview
    exec(report.code, {"data": data, "print": repr})
