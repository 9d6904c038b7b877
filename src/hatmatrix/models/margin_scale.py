"""The scale on which means, contrasts and slopes are reported."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.design import Design
from hatmatrix.errors import check_choice
from hatmatrix.families.links import Link
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.predictor import IDENTITY, Predictor
from hatmatrix.models.response_scale import ResponseInverse, resolve_inverse
from hatmatrix.reporting.tables import Table

# Five-point central differences, for the first and the second derivative.
_STENCILS = np.array([[1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12


@dataclass(frozen=True)
class MarginScale:
    """The map `inverse(link.invert(eta))`. `inverse` is differentiated numerically by `step`."""

    link: Link
    inverse: ResponseInverse
    step: float

    @classmethod
    def from_name(cls, scale: str, design: Design, predictor: Predictor) -> MarginScale:
        check_choice("scale", scale, ("link", "response", "original", "fitted"))
        inverse = resolve_inverse(design.response, None if scale == "link" else scale)
        step = 0.01 * predictor.get_error_scale()[0]
        return cls(IDENTITY if scale == "link" else predictor.link, inverse, max(1e-6, step))

    @property
    def is_identity(self) -> bool:
        return self.link is IDENTITY and not self.inverse.steps

    @np.errstate(all="ignore")
    def evaluate(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the values, and their first and second derivatives with respect to `eta`."""
        mean = self.link.invert(eta)
        derivatives = self.link.differentiate(eta, mean)
        first, second = next(derivatives), next(derivatives)
        if not self.inverse.steps:
            return mean, first, second
        values = self.inverse(mean + self.step * np.arange(-2, 3)[:, None])
        slope, curvature = _STENCILS @ values / [[self.step], [self.step**2]]
        return values[2], slope * first, curvature * first**2 + slope * second

    @np.errstate(all="ignore")
    def transform_table(self, table: Table, errors: ErrorStructure) -> Table:
        """Map estimates and their limits from the link scale. The tests are unchanged."""
        eta = table["estimate"]
        values, slope, _ = self.evaluate(eta)
        mean = self.link.invert(eta)
        margin = (table["upper"] - eta) * np.sign(next(self.link.differentiate(eta, mean)))
        limits = self.link.invert(eta - margin), self.link.invert(eta + margin)
        lower, upper = map(self.inverse, errors.clip_mean_limits(mean, *limits))
        return table | {
            "estimate": values,
            "std_error": np.abs(slope) * table["std_error"],
            "lower": np.minimum(lower, upper),
            "upper": np.maximum(lower, upper),
        }
