"""What the fits of ridge, principal components, the lasso and the elastic net share."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.errors import check_choice, check_number
from hatmatrix.families.exponential import Gaussian
from hatmatrix.families.family import Family, get_family
from hatmatrix.models.predictor import BROKEN_DEPENDENCY, Predictor
from hatmatrix.solvers.least_squares import LeastSquaresSolution

GAUSSIAN = get_family("gaussian")


@dataclass(frozen=True, eq=False, kw_only=True)
class ShrinkagePredictor(Predictor):
    """A linear predictor whose coefficients are biased, so that they have no Wald tests."""

    solution: LeastSquaresSolution
    null_deviance: float
    df_model: float
    df_residual: float
    constant_columns: tuple[str, ...] = ()
    is_parametric: bool = True
    undefined_reason: str = BROKEN_DEPENDENCY

    @property
    def coef(self) -> Floats:
        return np.where(self.solution.aliased, np.nan, self.solution.coef)

    def compute_eta(self, batch: Batch) -> Floats:
        return self.solution.predict_rows(batch, batch.offset)

    def predict_matrix(self, matrix: Floats) -> Floats | None:
        return self.solution.predict_matrix(matrix)

    def get_error_scale(self) -> tuple[float, float]:
        df = self.df_residual
        return math.sqrt(self.solution.rss / df) if df > 1e-9 else math.nan, df

    def compute_statistics(self) -> dict[str, Any]:
        is_defined = self.null_deviance > 0 and self.df_residual > 0
        return {
            "df_model": self.df_model,
            "df_residual": self.df_residual,
            "sigma": self.get_error_scale()[0],
            "r_squared": 1 - self.solution.rss / self.null_deviance if is_defined else math.nan,
        }

    def list_notes(self, design: Design) -> list[Note]:
        notes = []
        if not self.null_deviance:
            response = design.response.text if design.response else "y"
            notes.append(Note("shrinkage.constant_response", response=response))
        if self.constant_columns:
            notes.append(Note("shrinkage.constant_columns", columns=self.constant_columns))
        if self.solution.aliased.any():
            names = (design.names[index] for index in np.flatnonzero(self.solution.aliased))
            notes.append(Note("shrinkage.aliased", columns=names))
        return notes


def is_least_squares(family: Family) -> bool:
    return isinstance(family.distribution, Gaussian) and family.is_canonical


def describe_family(family: Family, design: Design) -> list[str]:
    """Return the printed line that names the family, unless it is least squares."""
    parts = [f"Family {family.distribution.name}", f"link {family.link.name}"]
    if power := vars(family.distribution).get("power"):
        parts.insert(1, f"power {power:g}")
    if family.distribution.name == "binomial" and design.response:
        parts.append(f"probability of {design.response.text}")
    return [] if is_least_squares(family) else [", ".join(parts)]


def build_solution(
    design: Design,
    center: Floats,
    weight: float,
    slopes: Floats,
    covariance_factor: Floats,
    rss: float,
) -> LeastSquaresSolution:
    """Return the solution with these slopes that passes through `center`, which holds the means of
    X and then of y.

    The slopes' covariance is sigma^2 `covariance_factor @ covariance_factor.T`.
    """
    shift, coef, shifted = np.zeros(len(design.names) + 1), slopes, (slopes, covariance_factor)
    if design.intercept:
        dense = design.layout.dense_indices[1:]
        shift[dense] = center[dense - 1]

        def add_intercept(point: Floats) -> tuple[Floats, Floats]:
            factor = np.zeros((len(slopes) + 1, covariance_factor.shape[1] + 1))
            factor[0, 0], factor[0, 1:], factor[1:, 1:] = (
                weight**-0.5,
                -point[:-1] @ covariance_factor,
                covariance_factor,
            )
            return np.append(point[-1] - point[:-1] @ slopes, slopes), factor

        shifted, (coef, covariance_factor) = (
            add_intercept(center - shift[1:]),
            add_intercept(center),
        )
    return LeastSquaresSolution(
        shift=shift,
        shifted_coef=shifted[0],
        coef=coef,
        aliased=np.zeros(len(coef), dtype=bool),
        covariance_factor=covariance_factor,
        shifted_covariance_factor=shifted[1],
        null_space=covariance_factor[:, :0],
        null_tolerance=np.zeros(0),
        rss=rss,
    )


def list_constant_columns(design: Design, scale: Floats) -> tuple[str, ...]:
    return tuple(
        design.names[index + design.intercept] for index in np.flatnonzero(np.isinf(scale))
    )


def check_rule_or_number(option: str, value: Any, rules: Collection[str]) -> str | float:
    if isinstance(value, str):
        return check_choice(option, value, rules)
    return check_number(option, value)
