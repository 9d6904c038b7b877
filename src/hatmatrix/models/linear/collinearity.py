"""The collinearity diagnostics of a linear fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference import collinearity
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.numbers import format_linear_combination, format_number
from hatmatrix.reporting.page import Page, Section
from hatmatrix.reporting.tables import Table, convert_to_table

_MAX_SHOWN_COLUMNS = 9


@dataclass(frozen=True, eq=False, repr=False)
class Collinearity:
    """Measures of near linear dependence among the predictors.

    `vif` has each term's variance inflation, generalized if it has several columns. `eigenvalues`
    are those of the predictors' correlations, and `condition_number` is the largest over the
    smallest. `belsley` has each condition index with its variance-decomposition proportions.
    `relations` are the exact and near dependencies as equations.
    """

    vif: DataFrame
    eigenvalues: Floats
    condition_number: float
    belsley: DataFrame
    relations: list[str]

    def build_page(self) -> Page:
        number = self.condition_number
        grade = "slight" if number < 100 else "strong" if number <= 1000 else "severe"
        sections = [Section(table=convert_to_table(self.vif))]
        if len(self.belsley.columns) <= _MAX_SHOWN_COLUMNS:
            proportions = {
                name: values
                if name == "condition_index"
                else [f"{v:.3f}" if v == v else None for v in values]
                for name, values in convert_to_table(self.belsley).items()
            }
            sections.append(Section("Variance proportions", proportions))
        if self.relations:
            sections.append(Section("Dependencies", lines=self.relations))
        return Page(f"Collinearity: condition number {format_number(number)} ({grade})", sections)

    def __repr__(self) -> str:
        return self.build_page().render_text()

    def _repr_html_(self) -> str:
        return self.build_page().render_html()


def format_relation(relation: collinearity.Relation, names: list[str]) -> str:
    right = format_linear_combination(
        relation.weights.tolist(), [names[index] for index in relation.others]
    )
    return f"{names[relation.column]} {'≈' if relation.error else '='} {right}"


def compute_collinearity(
    fit: LeastSquaresModel, convert_table: Callable[[Table], DataFrame]
) -> Collinearity:
    moments, design = fit.moments, fit.design
    if moments.rank <= design.intercept:
        raise HatmatrixError(
            f"collinearity() needs a non-constant predictor, but {fit.formula!r} has none."
        )
    vifs, df = np.array(collinearity.compute_vifs(moments, (t.columns for t in design.terms))).T
    vif = {"term": [term.label for term in design.terms], "vif": vifs, "df": df.astype(int)}
    values = collinearity.compute_eigenvalues(moments)
    indices, proportions = collinearity.compute_belsley_table(moments)
    belsley = {"condition_index": indices, **dict(zip(design.names, proportions.T, strict=True))}
    aliased = np.flatnonzero(moments.aliased).tolist()
    relations = [collinearity.find_exact_relation(moments, index) for index in aliased]
    relations += collinearity.find_near_relations(moments)
    return Collinearity(
        vif=convert_table(vif),
        eigenvalues=values,
        condition_number=float(values[0] / values[-1]) if values[-1] else np.inf,
        belsley=convert_table(belsley),
        relations=[format_relation(relation, design.names) for relation in relations],
    )
