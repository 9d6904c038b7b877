"""Model files, and `hatmatrix predict`."""

import base64
import json
import lzma
import os
import random

import msgspec
import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.serialization.model_file import compute_checksum
from hatmatrix.serialization.schema.model import Model
from tests.model_registry import CALLS, NEW, SAVED, SAVED_ROWS, answers, fitted, table
from tests.saved.format1 import cases
from tests.support import ROOT, D, assert_close

STORED = ROOT / "tests" / "saved"
CORPUS = json.loads(lzma.decompress((STORED / "format1" / "corpus.json.xz").read_bytes()))
HOLD_ROWS = ("smoothing_spline", "local_polynomial", "nadaraya_watson", "loess")
HOLD_KNOTS = ("gam_bases", "gam_shrunk")
#: Forgeries of each file in the fuzz test. Raise it for a longer run.
FORGERY_COUNT = int(os.environ.get("HATMATRIX_FORGERY_COUNT", "30"))


def read_strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def save_and_load(fit, path):
    fit.save(path)
    return hm.load(path)


def assert_same_answers(actual, expected, tolerance=1e-8):
    for key, values in expected.items():
        if key.endswith(".term"):
            assert actual[key] == values
        else:
            assert_close(actual[key], values, tolerance)


@pytest.mark.parametrize("name", SAVED)
def test_loaded_fit_gives_identical_answers(tmp_path, name):
    fit = fitted(name, table(SAVED_ROWS))
    loaded = save_and_load(fit, tmp_path / "first.json")
    np.testing.assert_equal(answers(loaded), answers(fit))
    if not any(finding.rows for finding in getattr(fit, "findings", ())):
        assert repr(loaded) == repr(fit)
    save_and_load(loaded, tmp_path / "second.json")
    document = read_strict_json(tmp_path / "first.json")
    assert read_strict_json(tmp_path / "second.json") == document
    assert document["design"]["column_names"] == fit.design.names
    if name in CALLS:
        with pytest.raises(hm.HatmatrixError, match="no data"):
            loaded.observations()


@pytest.mark.parametrize("name", SAVED)
def test_stored_files_give_the_answers_of_their_release(name):
    files = list(STORED.glob(f"*/{name}.json"))
    assert files
    for file in files:
        expected = json.loads((file.parent / "answers.json").read_text())[name]
        assert_same_answers(answers(hm.load(file)), expected)


@pytest.mark.parametrize("name", CORPUS)
def test_format_1_file_keeps_its_answers_and_converts_to_format_2(tmp_path, name):
    (tmp_path / "old.json").write_text(CORPUS[name]["file"])
    loaded, new_rows = hm.load(tmp_path / "old.json"), cases.CASES[name][3]
    actual = cases.collect_answers(loaded, new_rows)
    assert_same_answers(actual, CORPUS[name]["answers"])
    assert loaded.notes == CORPUS[name]["notes"]
    converted = save_and_load(loaded, tmp_path / "new.json")
    np.testing.assert_equal(cases.collect_answers(converted, new_rows), actual)
    assert "person" not in (tmp_path / "new.json").read_text()


@pytest.mark.filterwarnings("error::hatmatrix.HatmatrixWarning")
@pytest.mark.parametrize("name", [name for name in CALLS if name not in HOLD_ROWS])
def test_file_size_does_not_grow_with_the_rows(tmp_path, name):
    fitted(name, table(1500)).save(tmp_path / "model.json")
    for container, key in iterate_entries(read_strict_json(tmp_path / "model.json")):
        if isinstance(value := container[key], list):
            assert max(value if key == "shape" else [len(value)]) < 1000


@pytest.mark.filterwarnings("error::hatmatrix.HatmatrixWarning")
@pytest.mark.parametrize("name", [*HOLD_ROWS, *HOLD_KNOTS])
def test_save_warns_before_writing_training_data(tmp_path, name):
    with pytest.raises(hm.HatmatrixWarning, match="holds training data"):
        fitted(name, table(SAVED_ROWS)).save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


def test_command_line_warns_about_training_data(tmp_path, capsys):
    main(["loess", str(ROOT / "examples/cars.csv"), "dist ~ speed", "--save", str(tmp_path / "m")])
    assert "holds training data" in capsys.readouterr().err


@pytest.mark.parametrize("function", [hm.ols, hm.stepwise, hm.gam, hm.ridge])
def test_file_holds_no_row_labels(tmp_path, function):
    data = cases.TABLE.assign(name=[*(f"secret{index}" for index in range(44)), *["other"] * 4])
    data.loc["person9", "x"] = 90.0
    fit = function("spike ~ x + I(name == 'other')", data)
    loaded = save_and_load(fit, tmp_path / "model.json")
    text = (tmp_path / "model.json").read_text()
    assert "person" not in text and "secret" not in text and "positions" not in text
    assert len(loaded.notes) == len(fit.notes)
    if function is hm.ols:
        assert "person7" in str(fit.notes) and "Outlier: one row" in str(loaded.notes)


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (hm.ols, "y ~ C(g, sum) * x + o + C(dose, helmert)"),
        (hm.ols, "y ~ as.numeric(factor(dose)) + I(o >= 'mid') + interaction(g, flag)"),
        (hm.ols, "y ~ poly(x, z, degree=2) + I(time >= '2021-03-05') + zoned"),
        (hm.ols, "y ~ ifelse(x > 3, 'high', 'low') + I(!is.na(v) & v > 4) + factor(long_id)"),
        (hm.ols, "y ~ cut(x, quantile(x, 0:4/4)) + I(time - day) + pmin(x, z, w)"),
        (hm.ols, "y ~ g / factor(id) + I(digits == '5')"),
        (hm.gam, "y ~ o + s(x, k=4, m=1) + s(x, k=4, by=o)"),
        (hm.gam, "y ~ C(g, sum) + s(id, bs='re') + s(x, id, bs='re')"),
        (hm.ridge, "y ~ x + twice + g"),
        (hm.pcr, "y ~ x + twice + g"),
    ],
)
def test_saving_keeps_types_contrasts_and_nesting(tmp_path, function, formula):
    fit = function(formula, cases.TABLE)
    loaded = save_and_load(fit, tmp_path / "model.json")
    expected = cases.collect_answers(fit, cases.TABLE)
    np.testing.assert_equal(cases.collect_answers(loaded, cases.TABLE), expected)
    assert "predict." in expected
    if "/ factor" in formula:
        assert loaded.means("g").equals(fit.means("g"))
        assert fit.means("g")["estimate"].notna().all()


def make_many_level_table(level_count):
    generator = np.random.default_rng(0)
    row_count = 8 * level_count
    codes = np.append(np.arange(4 * level_count), generator.integers(0, 50, 4 * level_count))
    codes %= level_count
    t, z = 1.7e9 + generator.uniform(0, 1e4, row_count), generator.normal(size=row_count)
    y = 1e-3 * t + z + np.sin(codes) + generator.normal(size=row_count) * (1 + codes % 3)
    labels = {"zip": [f"z{code}" for code in codes], "state": [f"s{code % 4}" for code in codes]}
    return pl.DataFrame({"t": t, "z": z, "y": y, "w": 1 + z**2, **labels})


@pytest.mark.parametrize(
    ("function", "formula", "options"),
    [
        (hm.ols, "y ~ t + zip", {}),
        (hm.ols, "y ~ 0 + zip + z", {"weights": "w"}),
        (hm.ols, "y ~ state + zip + t", {}),
        (hm.ols, "y ~ z * zip", {}),
        (hm.ols, "y ~ z + zip + t", {"covariance": "HC3"}),
        (hm.ols, "y ~ t + zip", {"cluster": "zip"}),
        (hm.ridge, "y ~ t + zip + z", {"k": 0.1}),
        (hm.gam, "y ~ s(z) + s(zip, bs='re')", {}),
    ],
)
def test_file_size_is_linear_in_the_levels(tmp_path, function, formula, options):
    sizes = []
    for level_count in (150, 300):
        data = make_many_level_table(level_count)
        fit = function(formula, data, **options)
        loaded = save_and_load(fit, tmp_path / "model.json")
        sizes.append((tmp_path / "model.json").stat().st_size)
    assert sizes[1] < 2.3 * sizes[0]
    expected = cases.collect_answers(fit, data[:50])
    assert_same_answers(cases.collect_answers(loaded, data[:50]), expected, 1e-9)


def test_manual_describes_every_field_of_the_schema():
    manual = (ROOT / "docs" / "saving.md").read_text()
    definitions = msgspec.json.schema(Model)["$defs"].values()
    fields = {name for definition in definitions for name in definition["properties"]}
    assert not {name for name in fields if f"`{name}`" not in manual}


@pytest.fixture
def model(tmp_path):
    hm.ols("y ~ x + g", D).save(tmp_path / "model.json")
    return tmp_path / "model.json"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: text[:5], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: text.replace('"row_count":8', '"row_count":9'), "edited"),
        (lambda text: text.replace('"version":2', '"version":99'), "newer format version 99"),
        (lambda text: "x,y\n1,2\n", "not a hatmatrix model"),
        (lambda text: '{"coefficients": []}', "not a hatmatrix model"),
        (lambda text: '{"a":' * 100_000, "not a hatmatrix model"),
    ],
)
def test_error_names_the_damage(model, damage, message):
    model.write_text(damage(model.read_text()))
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.load(model)


def test_indentation_and_encoding_are_ignored(model):
    model.write_text(json.dumps(read_strict_json(model), indent=2), "utf-16", newline="\r\n")
    assert hm.load(model).n == 8


def write_with_checksum(path, document):
    path.write_text(json.dumps(document | {"sha256": compute_checksum(document)}))


@pytest.mark.parametrize("name", ["os.system", "Moments"])
def test_unknown_model_types_are_refused(model, name):
    document = read_strict_json(model)
    format_1 = {"version": 1, "model": {"record": name, "fields": {}}}
    for change in ({"model_type": name}, format_1):
        write_with_checksum(model, document | change)
        with pytest.raises(hm.HatmatrixError, match=f"valid model.*{name}"):
            hm.load(model)


def test_small_file_cannot_demand_a_large_model(model):
    document = read_strict_json(model)
    factor = document["design"]["variables"][1]
    design = document["design"] | {"variables": [factor] * 60, "terms": [list(range(60))]}
    write_with_checksum(model, document | {"design": design})
    with pytest.raises(hm.HatmatrixError, match="1,000,000 columns"):
        hm.load(model)
    huge = {"type": "sparse", "shape": [10**6, 10**6], "order": "C", "indices": "", "values": ""}
    document["covariance"]["cross_products"]["cholesky"] = huge
    write_with_checksum(model, document)
    with pytest.raises(hm.HatmatrixError, match=r"cholesky has the shape .* expected \(4, 4\)"):
        hm.load(model)


def iterate_entries(container, max_list_length=None):
    """Yield each (container, key) of a document."""
    for key in (
        list(container) if isinstance(container, dict) else range(len(container))[:max_list_length]
    ):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iterate_entries(container[key], max_list_length)


def forge_value(generator, key, value):
    """A replacement that has the same type in half of the cases, to get past the type checks."""
    numbers = [-1.0, 0.0, 1e300, -1e300, 1e-320, 0.5]
    if generator.random() < 0.5:
        match value:
            case bool():
                return not value
            case int():
                return generator.choice([0, value - 1, value + 1, 10**9, 10**30])
            case float():
                return generator.choice([*numbers, -value, "nan", "inf"])
            case list([first, *rest]):
                return generator.choice([rest, [first, *value], value[::-1]])
            case dict() if value:
                omitted = generator.choice(list(value))
                return {name: item for name, item in value.items() if name != omitted}
            case str() if key == "values" and value:
                array = np.frombuffer(base64.b64decode(value)).copy()
                array[generator.randrange(len(array))] = generator.choice(numbers)
                return base64.b64encode(array.tobytes()).decode()
    short_array = {"array": "float64", "shape": [1], "order": "C", "values": [1.0]}
    return generator.choice([None, -1, 0, 10**9, 1e300, "text", "x", [], {}, short_array])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", SAVED)
def test_a_forged_model_works_or_raises_hatmatrix_error(tmp_path, name, version):
    path = min(STORED.glob(f"*/{name}.json"))
    if version == 2:
        fitted(name, table(SAVED_ROWS)).save(path := tmp_path / "model.json")
    document, generator, refused_count = read_strict_json(path), random.Random(0), 0
    entries = list(iterate_entries(document, max_list_length=3))
    for container, key in generator.choices(entries, k=FORGERY_COUNT):
        original = container[key]
        container[key] = forge_value(generator, key, original)
        write_with_checksum(tmp_path / "forged.json", document)
        container[key] = original
        try:
            loaded = hm.load(tmp_path / "forged.json")
            answers(loaded)
            cases.collect_answers(loaded, NEW)
            loaded.save(tmp_path / "copy.json")
        except hm.HatmatrixError:
            refused_count += 1
    assert refused_count > FORGERY_COUNT / 4


def test_an_interrupted_save_leaves_the_old_file(model, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = model.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hm.ols("y ~ x", D).save(model)
    assert model.read_bytes() == before
    assert list(model.parent.iterdir()) == [model]
    with pytest.raises(hm.HatmatrixError, match="Cannot write"):
        hm.load(model).save(model.parent / "absent" / "model.json")
