import io

import docx
import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.analysis.model_summary import build_model_summary
from hatmatrix.reporting.page import format_columns
from hatmatrix.reporting.report import Document, ReportBlock, ReportSection
from hatmatrix.reporting.word import render_word_document
from tests.support import dataset


def get_blocks(fit):
    return {block.heading: block for block in build_model_summary(fit).blocks}


def parse_column(block, name):
    return [float(str(cell)) for cell in block.table[name]]


def test_least_squares_summary_matches_r():
    # summary(), anova() and cor() of lm(dist ~ speed, cars)
    blocks = get_blocks(hm.ols("dist ~ speed", dataset("cars")))
    assert blocks["Fitted equation"].paragraphs[0] == "E[dist] = -17.5791 + 3.93241 speed"
    assert parse_column(blocks["Goodness of fit"], "Adjusted R²") == [0.6438]
    assert "F(1, 48) = 89.57" in blocks["Analysis of variance"].paragraphs[0]
    assert parse_column(blocks["Analysis of variance"], "Sum of squares") == [21185, 11354, 32539]
    assert parse_column(blocks["Standardised coefficients"], "Standardised coefficient") == [0.8069]
    assert parse_column(blocks["Correlation matrix"], "(1)") == [1, 0.807]


def test_glm_summary_scales_and_correlates_the_unweighted_columns():
    data = dataset("mtcars")
    fit = hm.glm("am ~ wt + hp", data, family="binomial")
    blocks = get_blocks(fit)
    assert blocks["Fitted equation"].paragraphs[0].startswith("logit(E[am]) = 18.866")
    assert "χ²(2) = 33.17" in blocks["Analysis of deviance"].paragraphs[0]
    standardized = parse_column(blocks["Standardised coefficients"], "Standardised coefficient")
    assert standardized == pytest.approx(list(fit.coef[1:] * data[["wt", "hp"]].std()), rel=1e-3)
    expected = np.corrcoef(data[["am", "wt", "hp"]].T)[0]
    assert parse_column(blocks["Correlation matrix"], "(1)") == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("ols", "mpg ~ wt + I(2 * wt) + factor(cyl) + I(0 * hp)", {"covariance": "HC3"}),
        ("ols", "mpg ~ 0 + wt", {"weights": "hp"}),
        ("ols", "mpg ~ 1", {}),
        ("gls", "mpg ~ wt + hp", {"correlation": "ar1"}),
        ("glm", "carb ~ wt + hp + offset(log(gear))", {"family": "quasipoisson"}),
        ("glm", "am ~ wt + hp", {"family": "binomial", "firth": True}),
        ("gam", "mpg ~ s(wt, k=4) + hp", {}),
    ],
)
def test_both_languages_have_the_same_blocks(model, formula, options):
    fit = getattr(hm, model)(formula, dataset("mtcars"), **options)
    english, chinese = (build_model_summary(fit, language).blocks for language in ("en", "zh"))
    for block in (*english, *chinese):
        assert "nan" not in str(format_columns(block.table or {})).lower().split("'")
    assert len(english) == len(chinese) >= 2
    assert not any(block.heading.isascii() for block in chinese)
    assert "nan" not in english[0].paragraphs[0]


def test_word_document_keeps_user_text_as_text():
    text = '<w:br/> & {HYPERLINK "x"} 中文'
    fit = hm.ols("dist ~ speed", dataset("cars"))
    block = ReportBlock(text, ["a\x00\ud800b"], {text: [text], "p_value": [0.5]}, fit.plot, text)
    document = Document("en", text, text, "", [text], "", [ReportSection(text, [block])], "", text)
    word = docx.Document(io.BytesIO(render_word_document(document, str, {})))
    assert [paragraph.text for paragraph in word.paragraphs].count(text) == 7
    cells = [cell.text for row in word.tables[0].rows for cell in row.cells]
    assert cells == [text, "p_value", text, "0.5000"]
    assert len(word.inline_shapes) == 1
