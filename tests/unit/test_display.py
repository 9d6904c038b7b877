import pandas as pd
import polars as pl
from rich.cells import cell_len

import hatmatrix as hm
from tests.support import D


def test_chinese_names_are_aligned():
    data = {"身高": D["x"], "性别": ["女"] * 3 + ["男"] * 5, "体重": D["y"]}
    rows = str(hm.ols("体重 ~ 身高 + 性别", data)).splitlines()[4:7]
    assert "性别[男]" in rows[2]
    assert len({cell_len(row[: row.rindex(".")]) for row in rows}) == 1


def test_names_are_escaped():
    fit = hm.ols("y ~ .", {"<b>$x$\x1b[31m": D["x"], "y": D["y"]})
    assert "&lt;b&gt;$x$" in fit._repr_html_()
    assert "<b>" not in fit._repr_html_()
    assert "\x1b" not in str(fit)


def test_table_type_matches_the_input_type():
    frame = pd.DataFrame(D, index=list("stuvwxyz"))
    assert list(hm.ols("y ~ x", frame).observations().index) == list("stuvwxyz")
    assert isinstance(hm.ols("y ~ x", D).coefficients(), pl.DataFrame)


def test_returned_tables_are_independent_copies():
    fit = hm.ols("y ~ x", pd.DataFrame(D))
    table, expected = fit.coefficients(), fit.coefficients().copy(deep=True)
    table.loc[0, "term"], table.loc[0, "estimate"], table.columns.name = "other", 0.0, "named"
    fit.coef[:] = 0
    pd.testing.assert_frame_equal(fit.coefficients(), pd.DataFrame(expected.to_dict("list")))
