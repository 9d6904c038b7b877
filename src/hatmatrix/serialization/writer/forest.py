"""Write a random forest."""

from hatmatrix.models.forest.fit import ForestFit
from hatmatrix.serialization.schema.model import Family, Model
from hatmatrix.serialization.schema.predictor import Forest
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import write_design


def write_forest(fit: ForestFit) -> Model:
    trees, is_binomial = fit.predictor.trees, fit.predictor.is_binomial
    return Model(
        model_type="random_forest",
        formula=fit.formula,
        design=write_design(fit.design, fit.training.is_pandas),
        family=Family("binomial", "identity") if is_binomial else common.GAUSSIAN_FAMILY,
        predictor=Forest(
            roots=trees.roots.astype("<i4").tobytes(),
            columns=trees.columns.astype("<i4").tobytes(),
            values=trees.values.astype("<f8").tobytes(),
            right_children=trees.right_children.astype("<i4").tobytes(),
            scores=fit.scores,
        ),
        covariance=None,
        statistics=common.write_row_counts(fit),
        diagnostics=common.write_diagnostics(fit),
    )
