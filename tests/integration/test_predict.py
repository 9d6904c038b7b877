"""The `hatmatrix predict` command."""

import csv
import datetime
import io
import re
import sys
import zipfile

import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.cli import main, predict, table_output
from hatmatrix.data.files import delimited
from tests.support import D, assert_close

RESULT_NAMES = ["fitted", "std_error", "lower", "upper", "extrapolated"]


@pytest.fixture
def model_path(tmp_path):
    hm.ols("y ~ x + g", D).save(path := tmp_path / "model.json")
    return path


@pytest.fixture
def run_predict(model_path, capsys, monkeypatch):
    """Return a function that passes content on stdin, in small chunks, and returns stdout."""
    monkeypatch.setattr(predict, "_CHUNK_CELLS", 400)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 500)

    def run_command(content, *options):
        data = content if isinstance(content, bytes) else content.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        main(["predict", str(model_path), "-", *map(str, options)])
        return capsys.readouterr().out

    return run_command


def parse_rows(text, separator=","):
    return list(csv.DictReader(io.StringIO(text), delimiter=separator))


def test_every_row_and_the_dialect_are_preserved(run_predict):
    rows = parse_rows(run_predict("id;g;x\n007;a;1,5\n008;b;\n009;b;20\n", "--level", 0.9), ";")
    new = {"x": [1.5, np.nan, 20], "g": list("abb")}
    expected = hm.ols("y ~ x + g", D).intervals(new, level=0.9)
    assert [(row["id"], row["x"]) for row in rows] == [("007", "1,5"), ("008", ""), ("009", "20")]
    for name in RESULT_NAMES[:-1]:
        assert not any("." in row[name] for row in rows)
        assert_close([row[name].replace(",", ".") or "nan" for row in rows], expected[name], 1e-14)
    assert [row["extrapolated"] for row in rows] == ["false", "false", "true"]


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_unnamed_and_repeated_columns_are_preserved(run_predict, separator):
    header = ["", "note", "x", "note", "g", "fitted", "fitted_input", ""]
    cells = ["1", 'a, "b"; c', "1.50", "NA", "a", "1e3", "01/02/2024", "z"]
    csv.writer(content := io.StringIO(), delimiter=separator).writerows([header, *[cells] * 3])
    output = run_predict(content.getvalue())
    names, row, *_ = csv.reader(io.StringIO(output), delimiter=separator)
    assert names == [*header[:5], "fitted_input_input", *header[6:], *RESULT_NAMES]
    assert row[:8] == cells


@pytest.mark.parametrize(
    ("content", "name", "start"),
    [
        ("x;g\n1,5;a\n", "out.tsv", "x\tg\tfitted\n1,5\ta\t1,"),
        ("x\tg\n1.5\ta\n", "out.csv", "x,g,fitted\n1.5,a,1."),
        ("x\tg\n1,5\ta\n", "out.csv", "x;g;fitted\n1,5;a;1,"),
        ("x,g,名\n1.5,a,é\n", "out.csv", "\ufeffx,g,名,fitted\n1.5,a,é,1."),
    ],
)
def test_output_suffix_selects_the_separator(run_predict, tmp_path, content, name, start):
    run_predict(content, "-o", tmp_path / name, "--intervals", "none")
    assert (tmp_path / name).read_text("utf-8").startswith(start)


def test_parquet_input_needs_no_weights_for_fitted_values(run_predict, model_path):
    hm.ols("y ~ x", D, weights=[2] * 8).save(model_path)
    pl.DataFrame({"id": [2**60 + 1, None], "x": [0.0, 1.0]}).write_parquet(content := io.BytesIO())
    first, second = parse_rows(run_predict(content.getvalue()))
    assert list(first) == ["id", "x", "fitted"] and first["id"] == str(2**60 + 1)
    assert float(second["fitted"]) - float(first["fitted"]) == pytest.approx(107 / 84)


def test_late_decimal_comma_applies_to_every_row(run_predict):
    cells = [*map(str, range(999)), "1,5"]
    rows = parse_rows(run_predict("x;g\n" + "".join(f"{x};a\n" for x in cells)), ";")
    assert [row["x"] for row in rows] == cells
    assert not any("." in row["fitted"] for row in rows)


def test_csv_output_has_no_formulas(run_predict):
    notes = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "-2.5", "a=b"]
    rows = parse_rows(run_predict("=name,x,g\n" + "".join(f"{note},-1,a\n" for note in notes)))
    assert [row["'=name"] for row in rows] == [*(f"'{note}" for note in notes[:4]), *notes[4:]]
    assert rows[0]["x"] == "-1"


def test_xlsx_output_has_numbers_and_literal_text(run_predict, tmp_path):
    notes = ["=1+1", "https://example.org", "<r><t>&</r>", "{=A1}"]
    lines = [f"00{index};{note};{index},5;a\n" for index, note in enumerate(notes)]
    run_predict("id;=note;x;g\n" + "".join(lines), "-o", path := tmp_path / "out.xlsx")
    table = pl.read_excel(path)
    assert table["id"].to_list() == ["000", "001", "002", "003"]
    assert table["=note"].to_list() == notes
    assert table["x"].to_list() == [0.5, 1.5, 2.5, 3.5]
    assert_close(table["fitted"], hm.ols("y ~ x + g", D).predict(table), 1e-14)
    with zipfile.ZipFile(path) as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    assert not re.search(rb"<f\b", sheet) and b"hyperlink" not in sheet


def test_xlsx_output_preserves_types(run_predict, tmp_path):
    columns = {
        "day": [datetime.date(2024, 2, 29)],
        "time": [datetime.datetime(2024, 2, 29, 12, 30)],
        "code": ["12"],
        "x": [1.5],
        "g": ["a"],
    }
    pl.DataFrame(columns | {"id": [2**60 + 1]}).write_parquet(content := io.BytesIO())
    run_predict(content.getvalue(), "-o", first := tmp_path / "first.xlsx")
    run_predict(first.read_bytes(), "-o", second := tmp_path / "second.xlsx")
    for path in (first, second):
        table = pl.read_excel(path).select(*columns, "id")
        assert table.to_dict(as_series=False) == columns | {"id": [str(2**60 + 1)]}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("x,g\n" + "1,a\n" * 900 + "1,c\n", "out.csv", "'c' in row 902"),
        ("x,g\n" + "1,a\n" * 500, "out.xlsx", "at most 499 data rows"),
        ("x,g,note\n1,a," + "z" * 40_000 + "\n", "out.xlsx", "Row 2, column 3"),
        ("xx,g\n1,a\n", "out.csv", "Did you mean 'xx'"),
    ],
    ids=["new level", "rows", "cell length", "missing column"],
)
def test_failure_preserves_the_old_output(
    run_predict, tmp_path, capsys, monkeypatch, content, name, message
):
    monkeypatch.setattr(table_output, "_MAX_SHEET_ROWS", 500)
    (output := tmp_path / name).write_text("old content")
    with pytest.raises(SystemExit, match="2"):
        run_predict(content, "-o", output)
    assert message in capsys.readouterr().err
    assert output.read_text() == "old content"
    assert {path.name for path in tmp_path.iterdir()} == {"model.json", name}


def test_transform_can_be_inverted(run_predict, model_path):
    (fit := hm.ols("log(y) ~ x", D)).save(model_path)
    for flags in ([], ["--mean"]):
        (row,) = parse_rows(run_predict("x\n3\n", "--scale", "original", *flags))
        expected = fit.predict({"x": [3]}, scale="original", mean=bool(flags))
        assert_close([row["fitted"]], expected)


def test_advice_names_the_flags_of_predict(run_predict, model_path, capsys):
    hm.ols("y ~ x", D, weights=[2] * 8).save(model_path)
    with pytest.raises(SystemExit, match="2"):
        run_predict("x\n3\n", "--intervals", "prediction")
    error = capsys.readouterr().err
    assert "--weights" in error and "--intervals confidence" in error
