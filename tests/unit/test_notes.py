"""The message catalog, and notes in saved files."""

import json
import math
import re
from pathlib import Path
from string import Formatter

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.core.note import Note
from hatmatrix.reporting.localization import MessageCatalog, find_topics, load_catalog

ENGLISH, CHINESE = MessageCatalog("en"), MessageCatalog("zh")


def list_fields(catalog, template):
    """Return the fields of `template` and of the templates that it selects."""
    fields = set()
    for _, name, spec, _ in Formatter().parse(template):
        if name and "|" not in spec:  # Chinese has no plural forms.
            fields.add(name)
        if name and spec.startswith("@"):
            fields.update(*(list_fields(catalog, text) for text in catalog[spec[1:]].values()))
    return fields


def fit_with_outlier():
    x = np.arange(30.0)
    return hm.ols("y ~ x", {"x": x, "y": x + np.sin(x * x) + 40 * (x == 17)})


@pytest.mark.parametrize("topic", sorted(find_topics("en") | find_topics("zh")))
def test_every_code_has_both_languages_with_the_same_fields(topic):
    english, chinese = load_catalog("en", topic), load_catalog("zh", topic)
    assert english["text"].keys() == chinese["text"].keys()
    for key, template in english["text"].items():
        assert list_fields(english, template) == list_fields(chinese, chinese["text"][key]), key
    for table in english.keys() & chinese.keys() - {"plots"}:
        assert english[table].keys() == chinese[table].keys(), table


def test_every_code_in_the_source_is_in_the_catalog():
    source = "".join(path.read_text("utf-8") for path in Path(hm.__file__).parent.rglob("*.py"))
    codes = re.findall(r'\bNote\(\s*"(\w+)\.(\w+)"', source)
    assert len(codes) > 10
    assert [code for code in codes if code[1] not in load_catalog("en", code[0])["text"]] == []


@pytest.mark.parametrize(
    ("values", "english", "chinese"),
    [
        ({"row_count": 1, "rows": ["a"]}, "Outlier: row a lies", "标签为 a 的行"),
        ({"row_count": 12, "rows": range(10)}, "8, 9 and 2 more lie", "8、9 和另外 2 个"),
        ({"row_count": 1}, "one row lies", "有 1 行"),
        ({"row_count": np.int64(1200)}, "Outliers: 1,200 rows lie", "有 1,200 行"),
    ],
)
def test_rows_are_listed_or_counted(values, english, chinese):
    note = Note("linear.outliers", studentized=np.float64(5.4321), **values)
    assert english in ENGLISH.format_note(note) and "5.43)" in ENGLISH.format_note(note)
    assert chinese in CHINESE.format_note(note)


def test_values_are_not_interpreted_as_templates():
    note = Note("linear.constant_response", first="{first:a|b} @shape")
    assert ENGLISH.format_note(note).startswith("{first:a|b} @shape is constant")


def test_saved_notes_render_in_both_languages_without_labels(tmp_path):
    fit = fit_with_outlier()
    fit.save(tmp_path / "model.json")
    loaded = hm.load(tmp_path / "model.json")
    assert "标签为 17 的行" in fit.format_notes("zh")[0]
    assert loaded.notes == [note.replace("row 17", "one row") for note in fit.notes]
    assert loaded.format_notes("zh")[0].startswith("异常值：有 1 行")
    with pytest.raises(hm.HatmatrixError, match="language"):
        fit.format_notes("fr")


def test_infinite_value_renders_the_same_after_saving():
    values = {"columns": ["inf"], "equations": []}
    live, saved = (Note("linear.collinearity", vif=vif, **values) for vif in (math.inf, "inf"))
    assert ENGLISH.format_note(saved) == ENGLISH.format_note(live)


@pytest.mark.parametrize(
    "note",
    [
        {"code": "linear.unknown"},
        {"code": "../en/linear.ar1_gaps", "values": {"dropped_count": 1}},
        {"code": "linear.ar1_gaps"},
        {"code": "linear.near_unit_root", "values": {"rho": "high"}},
        {"code": "linear.near_unit_root", "values": {"rho": 10**400}},
        {"code": "linear.outliers", "values": {"row_count": 1, "rows": 3, "studentized": 4.0}},
        {"code": "linear.non_normal", "values": {"shape": "round", "p_value": 0.1}},
        {"code": "linear.rejected_constraints", "values": {"share": 0.5, "p_value": ["a"]}},
        {"code": "text", "values": {"text": 3}},
    ],
)
def test_invalid_saved_note_is_rejected(tmp_path, note):
    fit_with_outlier().save(path := tmp_path / "model.json")
    text = path.read_text().replace('"notes":[', f'"notes":[{json.dumps(note)},')
    path.write_text(text)
    with pytest.raises(hm.HatmatrixError):
        hm.load(path)
