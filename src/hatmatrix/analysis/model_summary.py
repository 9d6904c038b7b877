"""The section of a report that a paper or an assignment quotes: the equation and its statistics."""

import math
from collections import UserString
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy import special

from hatmatrix.core.moments import Moments
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.collinearity import compute_vifs
from hatmatrix.models.additive.fit import AdditiveFit
from hatmatrix.models.fit import Fit
from hatmatrix.models.generalized.fit import GeneralizedFit
from hatmatrix.models.linear.fit import LinearFit
from hatmatrix.reporting.localization import MessageCatalog
from hatmatrix.reporting.numbers import format_column, format_linear_combination, format_number
from hatmatrix.reporting.report import ReportBlock, ReportSection
from hatmatrix.reporting.tables import Table, convert_to_table

_MAX_EQUATION_TERMS, _MAX_CORRELATED_COLUMNS, _MAX_COLUMNS = 30, 10, 300
_STATISTICS = ("n", "r_squared", "adj_r_squared", "sigma", "deviance_explained", "aic")


def build_model_summary(fit: Fit, language: str = "en") -> ReportSection:
    """Summarize a result of `ols`, `gls`, `glm` or `gam`, without the parts that do not apply."""
    catalog = MessageCatalog(language, "model_summary")
    blocks = [_build_equation(fit, catalog), _build_statistics(fit, catalog)]
    if isinstance(fit, GeneralizedFit):
        blocks.append(_build_deviance_table(fit, catalog))
    elif fit.least_squares:
        blocks.append(_build_sums_of_squares(fit, catalog))
    if fit.design.intercept and 1 < len(fit.design.names) <= _MAX_COLUMNS:
        blocks += _build_predictor_blocks(fit, catalog)
    return ReportSection(catalog.format_message("heading"), blocks)


def _build_block(
    catalog: MessageCatalog, heading: str, paragraphs: list[str], table: Table | None = None
) -> ReportBlock:
    """Translate the column names. Numbers are formatted first, because that depends on the name."""
    columns = {
        catalog.get_name(name): values
        if isinstance(values[0], str | UserString)
        else list(map(UserString, format_column(name, values)))  # A str would be left-aligned.
        for name, values in (table or {}).items()
    }
    return ReportBlock(catalog.format_message(heading), paragraphs, columns or None)


def _build_equation(fit: Fit, catalog: MessageCatalog) -> ReportBlock:
    design, coefficients = fit.design, fit.coef[: len(fit.design.names)]
    assert design.response
    estimable = np.flatnonzero(~np.isnan(coefficients))
    shown = estimable[:_MAX_EQUATION_TERMS]
    names = [design.names[index] for index in shown]
    parts = [format_linear_combination(coefficients[shown].tolist(), names)]
    parts += ["…"] * (len(estimable) > len(shown))
    parts += fit.smooths()["term"].to_list() if isinstance(fit, AdditiveFit) else []
    parts += [offset.text for offset in design.offsets]
    mean, link = f"E[{design.response.text}]", fit.predictor.link.name
    left_side = mean if link == "identity" else f"{link}({mean})"
    has_factors = any(variable.levels for variable in design.variables)
    remark = catalog.join_sentences(
        catalog.format_message("expectation"),
        catalog.format_message("indicators") * has_factors,
        catalog.format_message("smooths") * isinstance(fit, AdditiveFit),
    )
    return _build_block(catalog, "equation", [f"{left_side} = {' + '.join(parts)}", remark])


def _build_statistics(fit: Fit, catalog: MessageCatalog) -> ReportBlock:
    statistics = fit.statistics()
    table = {n: [statistics[n]] for n in _STATISTICS if math.isfinite(statistics.get(n, math.nan))}
    return _build_block(catalog, "goodness_of_fit", [], table)


def _build_sums_of_squares(fit: Fit, catalog: MessageCatalog) -> ReportBlock:
    assert fit.least_squares
    model, statistics = fit.least_squares, fit.statistics()
    effects = model.moments.cholesky_factor[int(fit.design.intercept) : -1, -1]
    sums = [float(effects @ effects), model.solution.rss]
    df = [statistics["df_model"], statistics["df_residual"]]
    table = {
        "source": list(map(catalog.get_name, ("regression", "residual", "total"))),
        "sum_sq": [*sums, sum(sums)],
        "df": [*df, sum(df)],
        "mean_sq": [total / d if d else None for total, d in zip(sums, df, strict=True)] + [None],
    }
    paragraphs = [catalog.format_message("whitened")] * (not isinstance(fit, LinearFit))
    if not math.isnan(statistics.get("f_statistic", math.nan)):
        test = catalog.format_message(
            "f_test" if model.sandwich is None else "robust_f_test",
            df=format_number(df[0]),
            df_residual=format_number(statistics.get("df_tests", df[1])).replace(",", ""),
            statistic=format_number(statistics["f_statistic"]),
            p_value=statistics["f_p_value"],
        )
        paragraphs.insert(0, test)
    return _build_block(catalog, "anova", paragraphs, table)


def _build_deviance_table(fit: GeneralizedFit, catalog: MessageCatalog) -> ReportBlock:
    statistics, likelihood, paragraphs = fit.statistics(), fit.likelihood, []
    df, explained = statistics["df_model"], statistics["null_deviance"] - statistics["deviance"]
    is_likelihood = fit.family in ("binomial", "poisson") and not likelihood.is_firth
    if df and is_likelihood and fit.least_squares.sandwich is None:
        p_value = float(special.chdtrc(df, max(explained, 0.0)))
        fields = {"df": df, "statistic": format_number(explained), "p_value": p_value}
        paragraphs.append(catalog.format_message("lr_test", **fields))
    elif df:
        slopes = np.eye(len(fit.coef))[~np.isnan(fit.coef)][int(fit.design.intercept) :]
        with suppress(HatmatrixError):  # There may be fewer clusters than slopes.
            p_value = fit.test((slopes, np.zeros(len(slopes))))["p_value"]
            paragraphs += [catalog.format_message("wald_test", p_value=p_value)] * (p_value >= 0)
    table = {
        "source": list(map(catalog.get_name, ("regression", "residual", "null"))),
        "deviance": [explained, statistics["deviance"], statistics["null_deviance"]],
        "df": [df, statistics["df_residual"], statistics["df_null"]],
    }
    return _build_block(catalog, "analysis_of_deviance", paragraphs, table)


def _build_predictor_blocks(fit: Fit, catalog: MessageCatalog) -> Iterator[ReportBlock]:
    """Yield the standardised coefficients, the correlations and the variance inflation factors."""
    model, is_generalized = fit.least_squares, isinstance(fit, GeneralizedFit)
    if model is None:
        return
    # The moments of a GLS fit or a GLM are those of transformed rows.
    is_ordinary = isinstance(fit, LinearFit)
    moments = model.moments if is_ordinary else fit.get_frame("correlations").compute_moments()
    norms = np.linalg.norm(moments.cholesky_factor[1:, 1:], axis=0)
    if not norms[-1]:
        return
    divisor = norms[-1]
    if is_generalized:  # The first pivot is the square root of the total weight.
        divisor = abs(moments.cholesky_factor[0, 0]) * math.sqrt(1 - 1 / fit.n)
    coefficients = convert_to_table(fit.coefficients())
    table = {"term": fit.design.names[1:]} | {
        name: np.array(coefficients[name][1:], dtype=float) * norms[:-1] / divisor
        for name in ("estimate", "lower", "upper")
    }
    explanation = catalog.format_message("per_sd" if is_generalized else "sd_per_sd")
    yield _build_block(catalog, "standardized", [explanation], table)
    yield _build_correlations(fit, moments, catalog)
    if len(terms := fit.design.terms) > 1:
        vifs, df = np.array(compute_vifs(model.moments, (term.columns for term in terms))).T
        table = {"term": [term.label for term in terms], "vif": vifs, "df": df}
        explanation = catalog.join_sentences(
            catalog.format_message("vif_rule"),
            catalog.format_message("generalized_vif") * bool((df > 1).any()),
            catalog.format_message("weighted_vif") * is_generalized,
        )
        yield _build_block(catalog, "vifs", [explanation], table)


def _build_correlations(fit: Fit, moments: Moments, catalog: MessageCatalog) -> ReportBlock:
    """The response comes first, unless the moments are of the response minus an offset."""
    assert fit.design.response
    names = [*fit.design.names, fit.design.response.text]
    factor, response_index = moments.cholesky_factor[1:], len(names) - 1
    norms = np.linalg.norm(factor, axis=0)
    candidates = [*[response_index] * (not fit.design.offsets), *range(1, response_index)]
    varying = [index for index in candidates if norms[index]]
    shown = varying[:_MAX_CORRELATED_COLUMNS]
    scaled = factor[:, shown] / norms[shown]
    table: Table = {"variable": [f"({i}) {names[index]}" for i, index in enumerate(shown, 1)]}
    for i, column in enumerate(scaled.T @ scaled):
        table[f"({i + 1})"] = [UserString(f"{r:z.3f}" * (j >= i)) for j, r in enumerate(column)]
    explanation = catalog.join_sentences(
        catalog.format_message("pearson", is_weighted=fit.training.is_weighted),
        catalog.format_message("first_columns", count=len(shown)) * (len(shown) < len(varying)),
    )
    return _build_block(catalog, "correlations", [explanation], table if shown else None)
