import io
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from cyclopts import App, Group

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.cli.advice import AdviceTranslator
from hatmatrix.cli.options import build_options, pop_option_values, set_signature
from hatmatrix.errors import warn
from tests.support import D, assert_close

if TYPE_CHECKING:
    from pandas import Series

CEMENT, CARS = ["examples/cement.csv", "y ~ ."], ["examples/cars.csv", "dist ~ speed"]


def run_json(capsys, *arguments):
    main([*arguments, "--json"])
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_json_is_strict(capsys):
    document = run_json(capsys, "ols", CEMENT[0], "y ~ . + I(x1 + x2)")
    assert list(document) == ["coefficients", "statistics", "notes"]
    expected = [62.4053693, 1.55110265, 0.51016758, 0.10190940, -0.14406103, None]
    assert_close([row["estimate"] for row in document["coefficients"]], expected, 1e-7)


def test_options_reach_the_model_and_the_fit(capsys):
    net = run_json(capsys, "elastic-net", *CEMENT, "--penalty", "1", "--mix", "0.5")
    assert_close(net["coefficients"][0]["estimate"], 81.7961516)
    constrained = run_json(capsys, "ols", *CEMENT, "--constraints", "x1 = x2")
    assert_close(constrained["coefficients"][2]["estimate"], 0.72939768)
    cars = run_json(capsys, "ols", *CARS, "--calibrate", "100", "--control", "20,100")
    assert_close(
        [cars["calibration"][0]["upper"], cars["control"][0]["lower"]], [39.3297, 17.5107], 1e-5
    )


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_every_table_can_be_shown(capsys, as_json):
    options = "--anova --checks --collinearity --standardized --observations --means tension"
    options += " --contrasts tension --test wool[B]=0 --level 0.9"
    main(["ols", "examples/warpbreaks.csv", "breaks ~ wool + tension", *options.split(), *as_json])
    output = capsys.readouterr().out
    assert all(word in output for word in ("sum_sq", "breusch_pagan", "vif", "cooks_distance"))


def test_a_plot_and_a_model_are_written(tmp_path):
    main(["ols", *CARS, "--plot", str(tmp_path / "a.png"), "--save", str(tmp_path / "a.json")])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "a.json").read_text())


def test_compare_marks_the_recommended_model(capsys):
    main(["compare", *CARS, "--models", "mean,ols"])
    assert capsys.readouterr().out.splitlines()[2].split()[::4] == ["ols", "yes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ols", "absent.csv", "y ~ x"], "absent.csv"),
        (["ols", CARS[0], "dist ~ sped"], "Did you mean 'speed'"),
        (["ols", CARS[0], "dist ~ +"], "position 9"),
        (["ols", *CARS, "--weigths", "speed"], "--weights"),
        (["ols", *CARS, "--plot", "a.bmp2"], ".png"),
        (["ols", *CARS, "--control", "5"], "two numbers"),
        (["ridge", *CARS, "--k", "gvc"], "gcv"),
        (["ols", CARS[0]], "FORMULA"),
        (["osl"], "osl"),
    ],
)
def test_bad_input_gives_a_message_and_status_2(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err


def test_help_lists_every_command(capsys):
    main(["--help"])
    output = capsys.readouterr().out
    assert all(name in output for name in ("analyze", "best-subsets", "gam", "predict"))


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import hatmatrix", {"scipy", "polars"}),
        (
            f"from hatmatrix.cli import main; main(['ols', *{CEMENT}])",
            {"numba", "pandas", "scipy.stats", "matplotlib"},
        ),
    ],
)
def test_startup_imports_no_slow_modules(code, forbidden_modules):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script]).decode("latin-1").split()
    assert not forbidden_modules & set(loaded)


def run_failing(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, arguments)))
    return capsys.readouterr().err


@pytest.fixture
def cars_path(tmp_path, monkeypatch):
    path = shutil.copy(CARS[0], tmp_path / "cars.csv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return path


@pytest.mark.parametrize("output", ["cars.csv", "./sub/../cars.csv", "~/cars.csv", "soft", "hard"])
@pytest.mark.parametrize("command", [("ols", "--save"), ("ols", "--plot"), ("analyze", "-o")])
def test_output_cannot_overwrite_the_data(cars_path, capsys, command, output):
    os.mkdir("sub")
    os.symlink("cars.csv", "soft")
    os.link("cars.csv", "hard")
    content = cars_path.read_bytes()
    error = run_failing(capsys, command[0], "cars.csv", CARS[1], command[1], output)
    assert "would overwrite the input file" in error
    assert cars_path.read_bytes() == content


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "model.json", "cars.csv", "-o", "model.json"],
        ["predict", "model.json", "cars.csv", "-o", "cars.csv"],
        ["ols", "*.csv", CARS[1], "--save", "cars.csv"],
        ["ols", ".", CARS[1], "--save", "cars.csv"],
        ["ols", "-", CARS[1], "--save", "cars.csv"],
        ["gls", "cars.csv", CARS[1], "--sigma", "model.json", "--save", "model.json"],
    ],
)
def test_output_cannot_overwrite_any_input(cars_path, capsys, monkeypatch, arguments):
    hm.ols(CARS[1], cars_path).save("model.json")
    with cars_path.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "would overwrite the input file" in run_failing(capsys, *arguments)


def test_outputs_must_differ_but_can_replace_earlier_outputs(cars_path, capsys):
    arguments = ["ols", "cars.csv", CARS[1], "--save", "a.svg"]
    assert "both name" in run_failing(capsys, *arguments, "--plot", "./a.svg")
    main(arguments)
    main(arguments)
    assert hm.load("a.svg").n == 50


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give header_row=3 if so.", "Give --header-row 3 if so."),
        ("header_row must be 1.", "--header-row must be 1."),
        ("k must be positive.", "--k must be positive."),
        ('Use k="gcv", "loocv" or "cv".', "Use --k gcv, loocv or cv."),
        ("Give decimal='.' or decimal=','.", 'Give --decimal "." or --decimal ",".'),
        ("Give day_first=True or False.", "Give --day-first or --no-day-first."),
        ("Give x in at={...}.", "Give x in --at NAME=VALUE."),
        ("Use type=2, or decimal=.", "Use --anova-type 2, or --decimal."),
        ('Try gls(variance="~ z").', 'Try hatmatrix gls --variance "~ z".'),
        ("See .slopes() or slopes(). Use log().", "See --slopes or --slopes. Use log()."),
        ("REML's k=1.5 isn't large.", "REML's --k 1.5 isn't large."),
        ("Try s(x, k=20) or te(log(x), z, k=c(5, 5)).", None),
        ("No column 'k=3', `k=4`, g[k=5] or 'header_row'.", None),
        ("Row 2 of runs/k=3/a.csv has n=4.", None),
        ("Cannot read k=9.csv.", None),
        ("Unexpected end:\n  y ~ s(x, k=\n  ^", None),
    ],
)
def test_advice_is_translated_to_flags(message, expected):
    names = {"header_row", "k", "decimal", "day_first", "at", "anova_type", "slopes"}
    translator = AdviceTranslator(frozenset(names))
    translator.preserve_texts(["k=9.csv"])
    assert translator.translate_text(message) == (expected or message)


def test_errors_notes_and_tables_name_flags(tmp_path, capsys):
    assert "--header-row must" in run_failing(capsys, "ols", *CARS, "--header-row", "0")
    x = np.linspace(1, 10, 300)
    y = x + x * np.random.default_rng(0).normal(size=300)
    pd.DataFrame({"x": x, "y": y}).to_csv(path := tmp_path / "data.csv", index=False)
    arguments = ["ols", str(path), "y ~ x", "--checks"]
    main(arguments)
    for output in (capsys.readouterr().out, json.dumps(run_json(capsys, *arguments))):
        assert " ".join(output.split()).count("--covariance HC3") == 2
        assert "covariance=" not in output


def test_warnings_name_flags(capsys, monkeypatch):
    def warn_and_fit(formula, data, *, max_vif: float = 10):
        warn("Try max_vif=5.")
        return hm.ridge(formula, data)

    monkeypatch.setattr(hm, "ols", warn_and_fit)
    main(["ols", *CARS])
    assert capsys.readouterr().err == "Warning: Try --max-vif 5.\n"


HOSTILE_NAME = "a\x1b[31m\x07\u202e"


def test_control_characters_are_escaped(tmp_path, capsys):
    data = {HOSTILE_NAME: D["x"], "g": [HOSTILE_NAME + g for g in D["g"]], "y": D["y"]}
    with pytest.raises(hm.HatmatrixError) as error:
        hm.ols("y ~ unknown", data)
    fit = hm.ols("y ~ .", data)
    texts = [str(error.value), repr(fit), fit._repr_html_(), hm.table(fit)]
    texts.append(run_failing(capsys, "ols", *CARS, f"--{HOSTILE_NAME}"))
    for figure in (fit.plot("fit"), fit.plot("coefficients"), hm.ols("y ~ g", data).plot("means")):
        figure.savefig(path := tmp_path / "plot.svg")
        ElementTree.parse(path)
        texts.append(path.read_text("utf-8"))
    for text in texts:
        assert "x1b" in text
        assert not {"\x1b", "\x07", "\u202e"} & set(text)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_is_legible_in_a_narrow_encoding(tmp_path, monkeypatch, encoding):
    pd.DataFrame({"身高": D["x"], "y": D["y"]}).to_csv(path := tmp_path / "data.csv", index=False)
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    print(hm.ols("y ~ .", path))
    main(["ols", str(path), "y ~ .", "--anova"])
    main(["ols", "--help"])
    output = stream.buffer.getvalue().decode(encoding)
    assert "-" * 40 in output and r"\u8eab\u9ad8" in output and "--save" in output
    assert "??" not in output and r"\u25" not in output


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals")
def test_sigterm_removes_temporary_files(tmp_path):
    command = [sys.executable, "-m", "hatmatrix", "ols", "-", "y ~ x"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        # This exceeds the pipe's buffer, so it returns only once the child is copying its input.
        process.stdin.write(b"x,y\n" + b"1,2\n" * 500_000)
        process.stdin.flush()
        assert list(tmp_path.iterdir())
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert not list(tmp_path.iterdir())


type Count = int
type Rule = Literal["min", "1se"]
type Optional[T] = T | None
type Column = str | Series
type Nested = float | Sequence[Nested]


def declare_options(
    *,
    count: Annotated[Count, "rows"] | None = None,
    penalty: float | Rule = "min",
    label: Literal["1", "2"] = "1",
    flag: Literal[True, False] | None = None,
    names: str | Sequence[str] = (),
    weights: Column | Series | None = None,
    grid: Optional[Nested] = None,
    scale: bool | Rule = False,
):
    """A function with each kind of annotation."""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--count 3 --penalty 0.5 --label 2", {"count": 3, "penalty": 0.5, "label": "2"}),
        ("--penalty 1se --no-flag --names 7", {"penalty": "1se", "flag": False, "names": "7"}),
        ("--names a --names b,c --weights 2020", {"names": ["a", "b,c"], "weights": "2020"}),
        ("--grid 1,2.5 --scale true", {"grid": [1, 2.5], "scale": True}),
    ],
)
def test_options_follow_the_annotations(arguments, expected):
    options = build_options(declare_options, Group("Options"), skip=0)

    def run_command(**values):
        return pop_option_values(options, values)

    set_signature(run_command, options)
    app = App(default_command=run_command, result_action="return_value")
    assert app(arguments.split(), exit_on_error=False) == expected


def test_help_lists_reading_options_and_file_types(capsys):
    for command in ("ols", "predict"):
        main([command, "--help"])
        output = capsys.readouterr().out
        assert all(text in output for text in ("--totals", "--date-format", "Stata", "SPSS"))


def test_rows_of_a_file_have_spreadsheet_numbers(tmp_path, capsys):
    data = pd.read_csv("examples/anscombe.csv")[["x3", "y3"]]
    # A title and a blank line precede the header, so the outlier at index 2 is in row 6.
    (path := tmp_path / "data.csv").write_text("Title\n\n" + data.to_csv(index=False))
    main(["ols", str(path), "y3 ~ x3", "--checks", "--observations"])
    output = capsys.readouterr().out
    assert output.lower().count("row 6 ") >= 2 and "row 2 " not in output.lower()
    assert output.splitlines()[-1].split()[0] == "14"
    axes = hm.ols("y3 ~ x3", path).plot("residuals").axes[0]
    assert "6" in [text.get_text() for text in axes.texts]
    report = hm.analyze("y3 ~ x3", path, folds=2)
    assert "Without row 6," in " ".join(report.findings)
    assert "excluded = [2]" in report.code
