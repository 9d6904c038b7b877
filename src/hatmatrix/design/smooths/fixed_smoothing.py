"""Conversion of a term's `sp` from mgcv's penalty scaling, so that R formulas give the same fit."""

from collections.abc import Sequence

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.coordinates import multiply_margins
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.errors import HatmatrixError


def convert_mgcv_smoothing(
    smooth: Smooth, sums: Sequence[Floats], penalty_count: int, frame: ModelFrame
) -> Floats:
    """Return the smoothing parameters of the `penalty_count` penalties, NaN where estimated.

    mgcv scales a penalty so that its 1-norm is the squared infinity-norm of the model matrix, both
    before centring and `by`. The penalty that `select` adds is not scaled.
    """
    spec = smooth.spec
    if len(spec.smoothing) != penalty_count:
        raise HatmatrixError(
            f"{spec.text}: sp has {len(spec.smoothing)} values, but the term has "
            f"{penalty_count} penalties."
        )
    norms, functions = np.ones(1), None
    if not spec.is_random:
        product = multiply_margins(smooth, sums if spec.function == "ti" else None)
        assert product.natural is not None
        axes, functions = product.natural, product.mapping @ product.natural
        norms = np.array([np.linalg.norm(axes.T * p @ axes, 1) for p in product.penalties])

    def compute_max_row_norm(batch: Batch) -> float:
        band = smooth.evaluate_without_by(batch.extras)[0]
        rows = band.values[0] if functions is None else band.to_dense() @ functions
        return float(np.abs(rows).sum(axis=1).max(initial=0.0))

    smoothing = np.array(spec.smoothing)
    smoothing[: len(norms)] *= frame.reduce_blocks(compute_max_row_norm, max) ** 2 / norms
    return np.where(smoothing < 0, np.nan, smoothing)
