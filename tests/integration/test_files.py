"""Files as people save them give the clean file's columns, or an error that names the cause."""

import datetime
import gzip
import io
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.data import stream
from hatmatrix.data.files import delimited
from hatmatrix.data.source import Categorical

CLEAN = "x,g,y\n1.5,a,1200\n2,a,3\n3.25,b,-2.5\n4,b,6000.5\n"
VALUES = {"x": [1.5, 2, 3.25, 4], "g": list("aabb"), "y": [1200, 3, -2.5, 6000.5]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def list_values(column):
    if isinstance(column, Categorical):
        return [column.levels[code] if code >= 0 else None for code in column.codes]
    return [None if value != value else value for value in column.tolist()]


def read_columns(source):
    source.head()
    chunks = source.reduce(lambda chunk: [chunk], lambda a, b: a + b, 1 << 20)
    return {
        name: [value for chunk in chunks for value in list_values(chunk.columns[name])]
        for name in source.names
    }


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_columns(hm.read(tmp_path / name, **options))

    return read


@pytest.fixture(params=["csv", "polars"])
def parser(request, monkeypatch):
    monkeypatch.setattr(delimited, "MIN_POLARS_BYTES", 0 if request.param == "polars" else 1 << 30)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4000)


FORMS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": EUROPEAN,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n", 2) + ",,\n  \n",
    "title": "Sales, 2024\n\n" + CLEAN,
    "title as wide as the table": "Sales, north, 2024\n" + CLEAN,
    "title padded with separators": "Sales;;\n;;\n" + EUROPEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "padding": CLEAN.replace(",", " ,  "),
    "all quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "thousands": CLEAN.replace("1200", '"1,200"').replace("6000", '"6,000').replace("0.5", '0.5"'),
    "European thousands": EUROPEAN.replace("1200", "1.200").replace("6000", "6.000"),
    "spaced thousands": EUROPEAN.replace("1200", "1\u202f200").replace("6000", "6 000"),
    "money": CLEAN.replace("1200", "$1200").replace("-2.5", "($2.50)"),
    "accounting": CLEAN.replace("1200", '" $1,200.00 "').replace("-2.5", " $(2.50)"),
    "percent": CLEAN.replace("1.5", "150%"),
    "spare separators": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "row labels": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.split())),
    "R's write.table": '"x" "g" "y"\n"1" 1.5 "a" 1200\n"2" 2 "a" 3\n"3" 3.25 "b" -2.5\n'
    '"4" 4 "b" 6000.5\n',
    "row labels with no cell above": "".join(
        f"{i or ''};{line}\n".lstrip(";") for i, line in enumerate(EUROPEAN.split())
    ),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table(read, parser, form):
    assert read(FORMS[form]) == VALUES


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", "身高,性别,体重"),
        ("gbk", "x,组,y"),
        ("cp1252", "âge,région,prix €"),
        ("cp1252", "año,g,y"),
        ("cp1252", "Höhe,g,Länge"),
        ("utf-16-le", "身高,g,y"),
    ],
)
def test_encodings_are_detected_and_shown(read, tmp_path, encoding, names):
    actual = read(CLEAN.replace("x,g,y", names).encode(encoding))
    assert actual == dict(zip(names.split(","), VALUES.values(), strict=True))
    assert "encoding=" in hm.read(tmp_path / "data.csv").remarks[0]


def test_gbk_with_two_frequent_characters(read):
    assert read(("g,y\n" + "男,1\n女,2\n" * 30).encode("gbk"))["g"][:2] == ["男", "女"]


@pytest.mark.parametrize("is_workbook", [False, True])
def test_a_level_may_be_named_like_a_total(read, parser, small_blocks, is_workbook):
    good, average = [["1", "good"]] * 700, [["2", "Average"]]
    rows = [["x", "g"], *good, *average, *good, *average]
    content = build_workbook(rows) if is_workbook else "\n".join(map(",".join, rows))
    assert read(content)["g"].count("Average") == 2


def test_part_of_a_quoted_cell_is_no_total(read):
    assert read('x,g\n1,a\n2,"tall, average, short"\n')["x"] == [1, 2]


def test_line_feeds_in_cells_of_a_file_with_carriage_returns(read, parser):
    assert read('g,y\ra,1\r"b\nc",2\rd,3\r') == {"g": ["a", "b\nc", "d"], "y": [1, 2, 3]}


def test_quoted_cells_do_not_hide_the_separator(read):
    assert read("g;x\n" + '"a\nb";1,5\nc;2,5\n' * 20)["x"] == [1.5, 2.5] * 20


def test_a_number_with_an_exponent_has_no_thousands(read, parser):
    assert read("x;y\n8.499E+00;1\n7.461E+01;2\n")["x"] == [8.499, 74.61]


def test_missing_values_match_by_value(read, parser):
    actual = read("x;y\n-999,0;1\n2,5;-999\n-9,9;3\n", missing_values=[-999, -9.9])
    assert actual == {"x": [None, 2.5, None], "y": [1, None, 3]}


def test_columns_aligned_with_spaces(read, parser):
    text = ' x    g    y\n1.5  "a"  1200\n  2   a      3\n3.25  b   -2.5\n  4   b 6000.5\n'
    assert read(text, separator="space") == VALUES


def test_a_wrong_guess_at_the_encoding_is_named(tmp_path):
    (path := tmp_path / "data.csv").write_text(CLEAN.replace("x,g,y", "рост,g,y"), "cp1251")
    with pytest.raises(hm.HatmatrixError, match="encoding is a guess"):
        hm.ols("y ~ рост", path)


def test_utf8_after_an_ascii_sample(read):
    assert read("g,y\n" + "north,1\n" * 30_000 + "Genève,2\n")["g"][-1] == "Genève"


def test_a_no_break_space_makes_no_new_level(read):
    assert read("g,y\nNew York,1\nNew\xa0York,2\n")["g"] == ["New York"] * 2


def test_options_override_what_is_detected(read):
    text = "note: x y\nαβ:y\n1.234:-999\n2.000:?\n7:5\nsource: none\n".encode("iso8859_7")
    options = {"separator": ":", "decimal": ",", "header_row": 2, "last_row": 5}
    actual = read(text, encoding="iso8859_7", missing_values=["?", -999], **options)
    assert actual == {"αβ": [1234, 2000, 7], "y": [None, None, 5]}
    assert read("zip,y\n01,1\n1,2\n", text="zip")["zip"] == ["01", "1"]


def test_source_records_its_read_call():
    source = hm.read("examples/cars.csv", decimal=".", day_first=False)
    assert source.call == "hm.read('examples/cars.csv', decimal='.', day_first=False)"


def test_missing_cells(read, parser):
    actual = read("x,g\nNA,a\nN/A,None\n#N/A,NA\n,-\n-,\n1,N/A\n")
    assert actual == {"x": [None] * 5 + [1], "g": ["a", "None", None, "-", None, None]}


def test_quotes_in_text(read, parser):
    actual = read('g,y\n"a,\nb",1\n"say ""hi""",2\n5" nail,3\n6" nail,4\n')
    assert actual == {"g": ["a,\nb", 'say "hi"', '5" nail', '6" nail'], "y": [1, 2, 3, 4]}


def test_stray_quotes_between_tabs_are_an_error(read, parser):
    with pytest.raises(hm.HatmatrixError, match=r"Row 2 of .* opens a quote"):
        read('g\ty\n"Big\t1\nb\t2\nsmall"\t3\nc\t4\n')
    assert read('g\ty\n"a\nb"\t1\n"c\td"\t2\n')["g"] == ["a\nb", "c\td"]


def test_what_excel_writes_for_zero_and_for_errors(read, parser):
    assert read("x,y\n $-   ,#DIV/0!\n $2.00 ,1\n") == {"x": [0, 2], "y": [None, 1]}


def test_unnamed_column_between_named_columns(read):
    assert read("x,,g\n1.5,z,a\n2,z,b\n") == {"x": [1.5, 2], "g": ["a", "b"]}


def test_one_column_and_pattern_like_names(read):
    assert read("speed\n1.5\n20\n") == {"speed": [1.5, 20]}
    assert read("*,^x$\n1,2\n", name="a[1].csv") == {"*": [1], "^x$": [2]}


def test_logical_values_and_dates(read):
    actual = read(
        "b,iso,day,us,cn,at\nTRUE,1970-01-03,13.01.1970,1/13/70,1970年1月2日,1970-01-01T01:00+01:00\n"
        "false,1970-02-01,01.02.1970,2/1/70,1970/2/1,2 Jan 1970 1:00 PM\n"
    )
    assert list(actual.values()) == [[1, 0], [2, 31], [12, 31], [12, 31], [1, 31], [0, 133200]]
    assert read("d,y\n01/02/1970,1\n", day_first=True)["d"] == [31]
    assert read("at,day\r\n1970-01-01T00:01:00Z,1970-01-05\r\n") == {"at": [60], "day": [4]}


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d %H:%M:%S.%f", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d %B %Y %H:%M%z"]
)
def test_times_agree_with_strptime(read, form):
    zone = datetime.timezone(datetime.timedelta(hours=-3.5)) if "%z" in form else datetime.UTC
    seconds = np.random.default_rng(0).uniform(-3e7, 3e9, 500)
    cells = [datetime.datetime.fromtimestamp(each, zone).strftime(form) for each in seconds]
    times = [datetime.datetime.strptime(cell, form).replace(tzinfo=zone) for cell in cells]
    actual = read(
        "at,y\n" + "".join(f"{cell.removeprefix('0')},1\n" for cell in cells), min_year=1969
    )["at"]
    np.testing.assert_allclose(actual, [each.timestamp() for each in times], rtol=0, atol=1e-6)


LATE = {
    "decimal": (",", "7", "1.7", 1.7),
    "decimal comma": (";", "7", "1,7", 1.7),
    "word after empty cells": (",", "", "north", "north"),
    "number after empty cells": (",", "", "2", 2),
    "day past the twelfth": (",", "01/01/1970", "13/01/1970", 12),
    "time after dates": (",", "1970-01-01", "1970-01-01 00:01", 60),
}


@pytest.mark.parametrize("case", LATE)
def test_late_cell_determines_format(read, parser, small_blocks, case):
    separator, early, late, value = LATE[case]
    text = f"x{separator}y\n" + f"{early}{separator}1\n" * 3000 + f"{late}{separator}1"
    assert read(text)["x"][-1] == value


def test_a_first_decimal_after_50000_integers(read):
    assert read("x\n" + "7\n" * 50_000 + "1.7\n")["x"][-2:] == [7, 1.7]


def build_numbered_rows(count, overrides):
    return "Title\nx,y\n" + "".join(
        overrides.get(row, f"{row}.5,1") + "\n" for row in range(3, count)
    )


@pytest.mark.parametrize(
    ("invalid_row", "message"),
    [
        ("oops,1", "'oops' in row 2,500 of .*column 'x', is not a number"),
        ("1,2,3", "Row 2,500 of .* has 3 cells where 2"),
        ("1", "Row 2,500 of .* has 1 cell where 2"),
        ('1,"2', "Row 2,500 of .* quote that is never closed"),
    ],
)
def test_late_error_reports_row(read, parser, small_blocks, invalid_row, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        read(build_numbered_rows(3000, {100: "", 2500: invalid_row}))


def test_numbers_after_many_words_do_not_become_a_factor(read, small_blocks):
    with pytest.raises(hm.HatmatrixError, match="'pending' in row 3 of"):
        read(build_numbered_rows(3000, dict.fromkeys(range(3, 1000), "pending,1")))


def test_labels_that_start_as_numbers(read, small_blocks, monkeypatch):
    text = "g,y\n" + "1,1\n2,1\n" * 1000 + "3+,1\n" * 500
    assert set(read(text)["g"]) == {"1", "2", "3+"}
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 0)
    with pytest.raises(hm.HatmatrixError, match="Name it in text="):
        read(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("1,2\n3,4\n", "no header"),
        ("x,x,y\n1,2,3\n", "more than one column named 'x'"),
        ("x,y\n1,2\n3\n4,5\n", "Row 3 of .* has 1 cell"),
        ("x,y\n1,2,9\n3,4\n4,5\n", "Row 2 of .* has 3 cells"),
        ("x;y\n1;2\n3;4\n5;6;7\n8;9\n", "no consistent separator. Give separator="),
        ('x,picks\n1.234,"1,2"\n2.500,"2,3"\n', "may be 1.234 or 1234"),
        ("x,y\n1,2\n2,3\nn.d.,4\n", "'n.d.' in row 4"),
        ("x,y\n1_000,2\n2,3\n3,4\n", "'1_000' in row 2"),
        ('x,y\n1.234,2\n2.345,3\n"1,5",4\n3.456,1\n4.567,1\n5.678,1\n', "'1,5' in row 4"),
        ("x;y\n1.234;2\n5;3\n", "may be 1.234 or 1234. Give decimal="),
        ("x,y\n01/02/2024,2\n", "day_first"),
        ("g,y\na,oops\nb,2\na,3\nb,4\n", "'oops' in row 2"),
        (CLEAN + "Mean,,1800.25\n", r"row 6 \(mean\). Give totals='drop'"),
        (CLEAN + "10.75,Total,7201\n", r"row 6 \(sum\)"),
        (CLEAN + "5,b,6001\n6,b,5000\n2024,TOTAL,18202\n", r"row 8 \(sum\)"),
        ("x,y\n2024-01-30,1\n2024-01-31,1\n2024-02-30,2\n", "'2024-02-30' in row 4"),
        (CLEAN + ",Total,7201\n,,\n,Source: us,\n", r"row 6 \(sum\)"),
        (CLEAN + "Source: a survey\n", "Row 6 of .* give last_row="),
        (CLEAN + "Total,,7201\n\n", r"row 6 \(sum\)"),
        (b"x,y\n" + b"1,2\n" * 60_000 + b"\xe9,2\n", "not text in utf-8. Give its encoding"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not"),
        (b"PK\x03\x04 cut short", "not a readable workbook"),
        (b"PAR1\x15\x04 cut short", "cannot be read"),
        (gzip.compress(CLEAN.encode())[:-12], "Cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        read(content)


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "klingon"},
        {"separator": ";;"},
        {"decimal": "x"},
        {"sheet": 1},
        {"totals": "skip"},
        {"min_year": 55},
        {"date_format": "%d/%m"},
        {"date_format": "%Y %H"},
        {"text": "z"},
        {"header_row": 0},
        {"header_row": 9},
        {"last_row": 1},
        {"seperator": ","},
    ],
    ids=str,
)
def test_bad_options(read, options):
    with pytest.raises(hm.HatmatrixError, match=next(iter(options))):
        read(CLEAN, **options)


def test_absent_and_changed_files(tmp_path):
    with pytest.raises(hm.HatmatrixError, match="There is no file"):
        hm.read(tmp_path / "absent.csv")
    with pytest.raises(hm.HatmatrixError, match="Cannot read"):
        hm.read(tmp_path)
    path = tmp_path / "data.csv"
    path.write_text(CLEAN)
    source, fit = hm.read(path), hm.ols("y ~ x", path)
    path.write_text(CLEAN + "5,b,1\n")
    assert len(fit.observations()) == 4
    with pytest.raises(hm.HatmatrixError, match="has changed"):
        hm.ols("y ~ x", source)


def test_unused_columns_are_not_validated(tmp_path):
    (tmp_path / "data.csv").write_text("x,z,z,w,y\n1,1,1,1,2\n2,1,1,oops,4\n3,1,1,2,7\n")
    assert hm.ols("y ~ x", tmp_path / "data.csv").coef[1] == pytest.approx(2.5)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(EUROPEAN.encode("utf-16"))))
    assert read_columns(hm.read("-")) == VALUES


def build_workbook(*sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "dd/mm/yyyy"}) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return content.getvalue()


def test_workbook(read):
    rows = [
        ["Survey"],
        [],
        [" x ", "*", "day", "ok"],
        [1 / 3, "a", datetime.date(1970, 1, 5), True],
    ]
    rows += [[], [1.5e-12, "#N/A", None, False], [" 1,200.5 ", "b ", "1970-01-02", True]]
    assert read(build_workbook([], [["Read me"]], rows), name="a[1].xlsx") == {
        "x": [1 / 3, 1.5e-12, 1200.5],
        "*": ["a", None, "b"],
        "day": [4, None, 1],
        "ok": [True, False, True],
    }


def test_workbook_with_uniform_columns(read, capfd):
    rows = [["x", "g", "day", "ok", "empty"], [1 / 3, "a", datetime.date(1970, 1, 5), True], []]
    rows += [["NA", "None", datetime.date(1970, 1, 2), False]]
    expected = {"x": [1 / 3, None], "g": ["a", "None"], "day": [4, 1], "ok": [True, False]}
    assert read(build_workbook(rows)) == expected | {"empty": [None, None]}
    assert not capfd.readouterr().err
    with pytest.raises(hm.HatmatrixError, match="'false' in row 4"):
        read(build_workbook([["x"], [1.5], [2.5], [False]]))
    with pytest.raises(hm.HatmatrixError, match="more than one column named 'x'"):
        read(build_workbook([["x", "x"], [1, 2]]))


@pytest.mark.parametrize("cell_format", ["hh:mm:ss", "[h]:mm:ss", None])
def test_durations_count_seconds(tmp_path, cell_format):
    longest = 86_399 if cell_format == "hh:mm:ss" else 70 * 86_400
    seconds, y = [0, 59, 3725, 40_000, 43_200, longest], [1, 3, 2, 6, 5, 8]
    if cell_format:
        with xlsxwriter.Workbook(tmp_path / "times") as book:
            sheet, style = book.add_worksheet(), book.add_format({"num_format": cell_format})
            sheet.write_column(0, 0, ["t", *(each / 86_400 for each in seconds)], style)
            sheet.write_column(0, 1, ["y", *y])
    else:
        cells = [f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" for s in seconds]
        pl.DataFrame({"t": cells, "y": y}).write_csv(tmp_path / "times")
    fit = hm.ols("y ~ t", tmp_path / "times")
    np.testing.assert_allclose(fit.coef, np.polyfit(seconds, y, 1)[::-1], rtol=1e-10)
    assert "t counts seconds." in fit.notes


def test_workbook_sheets_and_late_cells(read):
    rows = [["x"], *([number] for number in range(2000))]
    book = build_workbook([*rows, [0.5]], [*rows, ["oops"]], [*rows, ["Total"]])
    assert read(book)["x"][-2:] == [1999, 0.5]
    with pytest.raises(hm.HatmatrixError, match=r"'oops' in row 2,002 .*Sheet2"):
        read(book, sheet=2)
    with pytest.raises(hm.HatmatrixError, match="'Total' in row 2,002"):
        read(book, sheet="Sheet3")
    assert len(read(book, sheet="Sheet3", last_row=2001)["x"]) == 2000
    with pytest.raises(hm.HatmatrixError, match="Did you mean 'Sheet1'"):
        read(book, sheet="sheet 1")
    with pytest.raises(hm.HatmatrixError, match="is empty"):
        read(build_workbook([]))


def test_stored_numbers_do_not_depend_on_the_decimal_mark(read):
    book = build_workbook([["x", "a", "b"], [1.234, "1,5", "1.234"], [2.345, "2,5", "7,5"]])
    assert read(book, decimal=",") == {"x": [1.234, 2.345], "a": [1.5, 2.5], "b": [1234, 7.5]}
    book = build_workbook([["x", "a", "b"], [1.234, "1,5", "1.234"], [2.345, "2,5", "7.500"]])
    assert read(book)["b"] == [1234, 7500]
    book = build_workbook([["x", "a", "b"], [1.234, "1,5", "3,5"], [2.345, "2,5", "7,5"]])
    assert read(book)["x"] == [1.234, 2.345]
    content = io.BytesIO()
    pl.DataFrame({"x": [1.234], "a": ["1,5"]}).write_parquet(content)
    assert read(content.getvalue(), decimal=",") == {"x": [1.234], "a": [1.5]}


@pytest.mark.parametrize(
    "content",
    [
        b"x\n1\n\n3\n\n",
        b'x\r\n1\r\n""\r\n3',
        b"x,z\n1,1\n\n,\n3,1\n",
        build_workbook([["x"], [1], [], [3]]),
    ],
    ids=["blank line", "quotes", "separators", "xlsx"],
)
def test_an_empty_row_of_new_data_is_kept(tmp_path, parser, content):
    (tmp_path / "new").write_bytes(content)
    fit = hm.ols("y ~ x", {"x": [1, 2, 3], "y": [1, 2, 3]})
    np.testing.assert_allclose(fit.predict(tmp_path / "new"), [1, np.nan, 3])


def run_predict(tmp_path, fit, new):
    fit.save(model := tmp_path / "fit.json")
    main(["predict", str(model), str(new), "-o", str(output := tmp_path / "out.csv")])
    return pl.read_csv(output, infer_schema=False)


def test_new_data_may_have_levels_that_look_missing_or_like_totals(tmp_path):
    fit = hm.ols("y ~ g", {"g": ["NA", "Average"] * 2, "y": [1, 4, 3, 6]})
    (new := tmp_path / "new.csv").write_text("country,g\nNA,NA\nZA,Average\n")
    actual = run_predict(tmp_path, fit, new)
    assert actual["country"].to_list() == ["NA", "ZA"]
    np.testing.assert_allclose(actual["fitted"].cast(float), [2, 5])


def test_predictions_from_parquet_with_durations_and_bytes(tmp_path):
    frame = pd.DataFrame({"t": pd.to_timedelta([1.5, 60, 7], "s"), "y": [3, 120, 14], "b": b"\xff"})
    frame.to_parquet(new := tmp_path / "new.parquet")
    actual = run_predict(tmp_path, hm.ols("y ~ t", frame), new)
    assert actual["t"].to_list() == ["1.5", "60", "7"]
    np.testing.assert_allclose(actual["fitted"].cast(float), frame["y"])


def test_dates_and_times_are_interchangeable_in_new_data(tmp_path):
    frame = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=3), "y": [0, 2, 4]})
    frame.to_csv(path := tmp_path / "dates.csv")
    np.testing.assert_allclose(hm.ols("y ~ at", frame).predict(path), [0, 2, 4], atol=1e-9)
    noon = pd.DataFrame({"at": [pd.Timestamp("2024-01-02 12:00")]})
    np.testing.assert_allclose(hm.ols("y ~ at", path).predict(noon), [3])
    with pytest.raises(hm.HatmatrixError, match="Give it the same type"):
        hm.ols("y ~ at", path).predict(noon - noon)


def test_parquet_names_are_not_patterns(read):
    content = io.BytesIO()
    pl.DataFrame({"*": [1.5], "^x$": ["a"]}).write_parquet(content)
    assert read(content.getvalue(), name="a[1].parquet") == {"*": [1.5], "^x$": ["a"]}


def test_a_categorical_keeps_its_order_in_parquet(tmp_path):
    g = pd.Categorical(["mid", "high", None, "low"] * 3, ["low", "unused", "mid", "high"])
    frame = pd.DataFrame({"g": g, "y": np.arange(12.0) ** 2})
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    frame[:2].to_parquet(paths[0])
    frame[2:].to_parquet(paths[1], row_group_size=3)
    fit = hm.ols("y ~ g", paths)
    assert fit.design.names == ["Intercept", "g[mid]", "g[high]"]
    np.testing.assert_allclose(fit.coef, hm.ols("y ~ g", frame).coef)
    frame[:2].astype({"g": str}).astype({"g": "category"}).to_parquet(paths[0])
    assert hm.ols("y ~ g", paths).design.names == ["Intercept", "g[low]", "g[mid]"]


def test_list_of_mixed_formats(tmp_path):
    paths = [tmp_path / name for name in ("a.csv", "b.csv", "c.csv", "d.xlsx", "e.parquet")]
    paths[0].write_text("g,x\n,1.5\n")
    paths[1].write_text("x;g\n2,5;1\n")
    paths[2].write_text("g,x\n")
    paths[3].write_bytes(build_workbook([["g", "x"], ["a", 3.5]]))
    pl.DataFrame({"x": [np.pi], "g": ["b"]}).write_parquet(paths[4])
    expected = {"g": [None, "1", "a", "b"], "x": [1.5, 2.5, 3.5, np.pi]}
    assert read_columns(hm.read(paths)) == expected
    paths[2].write_text("g,z\na,1\n")
    with pytest.raises(hm.HatmatrixError, match=r"c\.csv has no column 'x'"):
        read_columns(hm.read(paths))
    pl.DataFrame({"x": ["one"], "g": ["b"]}).write_parquet(tmp_path / "f.parquet")
    with pytest.raises(hm.HatmatrixError, match=r"a number in .*e\.parquet, but String in"):
        read_columns(hm.read([paths[4], tmp_path / "f.parquet"]))
