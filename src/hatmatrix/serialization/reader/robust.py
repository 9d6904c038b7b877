"""Read a robust regression."""

import math

from hatmatrix.models.robust.fit import RobustFit, build_robust_fit
from hatmatrix.serialization.reader.common import require_type
from hatmatrix.serialization.reader.linear import read_linear_fields
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.schema.tuning import RobustScale


def read_robust(model: Model) -> RobustFit:
    fields, converged = read_linear_fields(model), model.diagnostics.converged
    saved = require_type("tuning", model.statistics.tuning, RobustScale)
    scale = math.nan if saved.scale is None else saved.scale
    return build_robust_fit(
        fields["least_squares"], saved.method, scale, converged, fields["training"]
    )
