"""The interface between a model's objective and the IRLS loop."""

from typing import NamedTuple, Protocol

from hatmatrix.core.types import Floats


class LossDerivatives(NamedTuple):
    """A loss and its derivatives with respect to `eta`, for each row at unit prior weight.

    `deviance` is twice the loss, and is NaN where `eta` is infeasible. `score` is minus the first
    derivative of the loss. `weight` is its second derivative, or a non-negative substitute such as
    the expected value. `weight_gradient` is the derivative of `weight`, which only the estimation
    of smoothing parameters needs.
    """

    deviance: Floats
    score: Floats
    weight: Floats
    weight_gradient: Floats | None = None


class Loss(Protocol):
    """A sum over rows of a function of the response `y` and the linear predictor `eta`."""

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives: ...
