"""Write a robust regression."""

from typing import cast

from msgspec.structs import replace

from hatmatrix.models.robust.fit import RobustFit
from hatmatrix.serialization.schema import tuning
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.writer.linear import write_least_squares


def write_robust(fit: RobustFit) -> Model:
    model, scale = write_least_squares(fit, fit.least_squares), fit.estimates.sigma
    saved = tuning.RobustScale(cast(tuning.RobustMethod, fit.method), scale if scale >= 0 else None)
    return replace(
        model,
        model_type="robust_regression",
        statistics=replace(model.statistics, tuning=saved),
        diagnostics=replace(model.diagnostics, converged=fit.converged),
    )
