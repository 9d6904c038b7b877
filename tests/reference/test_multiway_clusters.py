"""Multi-way clustering against R's sandwich::vcovCL, and the covariance interface."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.inference.covariance import CovarianceSpec, EstimatingEquations, estimate_covariance
from hatmatrix.inference.scores import ScoreBlock

REFERENCE = json.loads(Path(__file__).with_name("multiway_clusters.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])


@pytest.mark.parametrize("case", REFERENCE["cases"])
def test_covariance_matches_r(case):
    options = {"cluster": case["cluster"], "covariance": case["type"]}
    if case["model"] == "ols":
        fit = hm.ols("y ~ x", DATA, **options)
    else:
        fit = hm.glm("event ~ x", DATA, family="binomial", **options)
    np.testing.assert_allclose(fit.covariance(), case["covariance"], rtol=1e-7)


def test_cluster_forms_and_sources_agree(tmp_path):
    expected = hm.ols("y ~ x", DATA, cluster=["firm", "period"])
    assert "40 by 5 clusters" in str(expected)
    assert expected.statistics()["df_tests"] == 4
    columns = DATA[["firm", "period"]]
    forms = columns, columns.to_numpy(), ("firm", DATA.period), [DATA.firm, list(DATA.period)]
    fits = [hm.ols("y ~ x", DATA, cluster=cluster) for cluster in forms]
    DATA.to_csv(tmp_path / "panel.csv", index=False)
    fits.append(hm.ols("y ~ x", tmp_path / "panel.csv", cluster=["firm", "period"]))
    expected.save(tmp_path / "model.json")
    fits.append(hm.load(tmp_path / "model.json"))
    for fit in fits:
        np.testing.assert_allclose(fit.covariance(), expected.covariance(), rtol=1e-10)
        assert "40 by 5 clusters" in str(fit)


def test_list_of_labels_is_one_column():
    labels = [f"firm {firm}" for firm in DATA.firm]
    actual, expected = (hm.ols("y ~ x", DATA, cluster=cluster) for cluster in (labels, "firm"))
    np.testing.assert_allclose(actual.covariance(), expected.covariance())


def test_indefinite_meat_is_clipped_independently_of_units():
    first, second = (
        hm.ols(f"y ~ {term} + factor(year)", DATA, cluster=["firm", "year"])
        for term in ("x", "I(1e6 * x + 5)")
    )
    assert "negative eigenvalues set to 0" in str(first)
    assert first.coefficients().statistic[1] == pytest.approx(second.coefficients().statistic[1])


@pytest.mark.parametrize("kind", ["HC1", "HC3"])
def test_penalized_bread_matches_dense_formula(kind):
    matrix = np.column_stack([np.ones(len(DATA)), DATA.x, DATA.y])
    x, y = matrix[:, :2], matrix[:, 2]
    bread = np.linalg.inv(x.T @ x + np.diag([0.0, 80.0]))
    errors, leverage = y - x @ bread @ x.T @ y, np.vecdot(x @ bread, x)
    factor, rows = np.linalg.cholesky(bread), DesignBlock(matrix, np.arange(3), [], 3)
    block = ScoreBlock(factor, rows, errors, np.arange(len(y)))
    equations = EstimatingEquations(
        blocks=MappedBlocks(hm.ols("y ~ x", DATA).frame, lambda batch: block),
        bread_factor=factor,
        row_count=len(y),
        parameter_count=leverage.sum(),
        sigma=1.0,
    )
    actual = factor @ estimate_covariance(equations, CovarianceSpec(kind)).covariance_factor
    scale = 1 / (1 - leverage) if kind == "HC3" else (1 - leverage.mean()) ** -0.5
    expected = bread @ (x.T * errors * scale)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T)
