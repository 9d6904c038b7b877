"""The logistic loss as one kernel. In NumPy it is many short calls that contend for the GIL."""

import math

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.families.exponential import Binomial
from hatmatrix.families.family import Family
from hatmatrix.families.links import MAX_EXPONENT, LogitLink
from hatmatrix.families.loss import Loss, LossDerivatives
from hatmatrix.runtime.jit import kernel


def compile_loss(loss: Loss) -> Loss:
    """Return an equivalent of `loss` for data that are large enough to repay loading numba."""
    if isinstance(loss, Family) and isinstance(loss.distribution, Binomial):
        return _LogisticLoss(loss) if type(loss.link) is LogitLink else loss
    return loss


class _LogisticLoss:
    def __init__(self, family: Family) -> None:
        self.family = family

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        out, y = np.empty((3, len(y))), np.ascontiguousarray(y).view()
        y.flags.writeable = False  # one signature for the kernel
        if _evaluate_binary_rows(y, eta, out):
            return LossDerivatives(*out)
        return self.family.compute_derivatives(y, eta)


@kernel()
def _evaluate_binary_rows(y: Floats, eta: Floats, out: Floats) -> bool:
    """Fill `out` with the deviance, score and weight. Return False if some y is not 0 or 1."""
    deviance, score, weight = out[0], out[1], out[2]
    for i in range(len(y)):
        if y[i] * (1 - y[i]) != 0:
            return False
        weight[i] = math.exp(min(max(eta[i], -MAX_EXPONENT), MAX_EXPONENT))
    for i in range(len(y)):
        complement = 1 / (1 + weight[i])
        mean = weight[i] * complement
        score[i], weight[i] = y[i] * complement - (1 - y[i]) * mean, mean * complement
        deviance[i] = y[i] * mean + (1 - y[i]) * complement
    for i in range(len(y)):
        deviance[i] = -2 * math.log(deviance[i])
    return True
