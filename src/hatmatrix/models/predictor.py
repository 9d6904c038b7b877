"""Predictors: the part of a fit that maps design blocks to means and intervals.

A predictor references no training rows unless its predictions need them, so it can be sent to the
machines that hold the data.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.links import LINKS, Link
from hatmatrix.formula.evaluation import LearnedCall, evaluate_vector
from hatmatrix.inference.estimates import compute_critical_value
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.reporting.tables import Table

type Scale = Literal["link", "response"]

IDENTITY = LINKS["identity"]
BROKEN_DEPENDENCY = (
    "those rows break a dependency among the columns that held in the data, "
    "so the fit cannot estimate them"
)


class LinkEstimate(NamedTuple):
    """The linear predictor with its standard error, and the leverage at weight 1 if defined."""

    eta: Floats
    std_error: Floats
    leverage: Floats | None = None


class BasisTerm(NamedTuple):
    """Columns of the Jacobian, after the design's, that depend only on the `extras` named.
    `random_factors` are those among them whose levels have random effects."""

    columns: slice
    extras: tuple[str, ...]
    random_factors: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictor(ABC):
    """The mean is `link.invert(eta)`. `undefined_reason` says why a complete row can get NaN.
    `is_parametric` is true if the model is meant to hold far outside the training range.
    `random_effect_labels` names the terms that accept a level which was not fitted."""

    #: Whether eta is linear in the coefficients, of which the first multiply the design's columns.
    is_linear: ClassVar[bool] = True

    errors: ErrorStructure
    link: Link = IDENTITY
    is_parametric: bool = False
    #: Whether the mean can be infinite at a finite input, beyond which it has no meaning.
    may_have_poles: bool = False
    undefined_reason: str = "the fit cannot estimate them"
    random_effect_labels: tuple[str, ...] = ()

    @abstractmethod
    def compute_eta(self, batch: Batch) -> Floats:
        """Return the prediction on the link scale, offset included."""

    @abstractmethod
    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        """Return the same with its uncertainty."""

    @abstractmethod
    def get_error_scale(self) -> tuple[float, float]:
        """Return sigma at weight 1, and the degrees of freedom of t intervals."""

    def get_estimates(self) -> CoefficientEstimates | None:
        """Return the coefficients with their covariance, if the model has those."""
        return None

    def compute_jacobian(self, batch: Batch) -> DesignBlock:
        """Return the derivatives of eta with respect to the coefficients of `get_estimates`."""
        return batch

    def differentiate_jacobian(
        self, batch: Batch, tangent: DesignBlock, extras: Mapping[str, Floats]
    ) -> DesignBlock:
        """Return the Jacobian's derivative in one input, given those of the columns and extras."""
        return tangent

    def differentiate_eta(self, jacobian_derivative: DesignBlock) -> Floats:
        """Return the slope of eta, without the offset's, from `differentiate_jacobian`."""
        estimates = self.get_estimates()
        assert estimates is not None
        return jacobian_derivative.dot(estimates.solution.coef)

    def list_basis_terms(self) -> list[BasisTerm]:
        return []

    def compute_leverage(self, batch: Batch) -> Floats | None:
        """Return each row's leverage at weight 1, if the model has a hat matrix."""
        return None

    def find_unseen_levels(self, batch: Batch) -> Mask:
        """Return, for each row and each of `random_effect_labels`, whether its level is new."""
        return np.zeros((len(batch), len(self.random_effect_labels)), dtype=bool)

    def predict_block(self, batch: Batch, scale: Scale = "response") -> Floats:
        eta = self.compute_eta(batch)
        return eta if scale == "link" else self.link.invert(eta)

    def predict_matrix(self, matrix: Floats) -> Floats | None:
        """Return eta for the columns of X as they are, or None if that needs a design block."""
        return None

    def differentiate_block(self, batch: Batch, order: int) -> Floats:
        """Return a derivative of a curve in its one predictor."""
        raise HatmatrixError(
            f"derivative={order} needs a polynomial, spline or local fit in one predictor. "
            "Use .slopes()."
        )

    def compute_observations(self, batch: Batch) -> Table:
        assert batch.y is not None
        fitted = self.predict_block(batch)
        return {"fitted": fitted, "residual": batch.y - fitted}

    def compute_intervals(
        self, batch: Batch, kind: str, level: float, weights: Floats | float
    ) -> Table:
        """Return `fitted, std_error, lower, upper` on the response scale, and `leverage`."""
        (eta, eta_error, leverage), (sigma, df) = self.estimate_eta(batch), self.get_error_scale()
        mean, std_error = self.link.invert(eta), np.where(np.isnan(eta), np.nan, eta_error)
        if self.link is not IDENTITY:
            slope = next(self.link.differentiate(eta, mean))
            std_error, eta_error = std_error * np.abs(slope), eta_error * np.sign(slope)
        if kind == "prediction":
            limits = self.errors.compute_prediction_limits(
                mean, std_error, weights, sigma, df, level
            )
        else:
            margin = compute_critical_value(level, df) * eta_error
            lower, upper = self.link.invert(eta - margin), self.link.invert(eta + margin)
            limits = self.errors.clip_mean_limits(mean, lower, upper)
        table = {"fitted": mean, "std_error": std_error, "lower": limits[0], "upper": limits[1]}
        return table if leverage is None else table | {"leverage": leverage}


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearPredictor(Predictor):
    """eta = X b + offset."""

    estimates: CoefficientEstimates
    is_parametric: bool = True
    undefined_reason: str = BROKEN_DEPENDENCY

    def get_estimates(self) -> CoefficientEstimates:
        return self.estimates

    def get_error_scale(self) -> tuple[float, float]:
        return self.estimates.sigma, self.estimates.df

    def compute_eta(self, batch: Batch) -> Floats:
        return self.estimates.solution.predict_rows(self.compute_jacobian(batch), batch.offset)

    def predict_matrix(self, matrix: Floats) -> Floats | None:
        return self.estimates.solution.predict_matrix(matrix)

    def compute_leverage(self, batch: Batch) -> Floats:
        return self.estimates.solution.compute_unit_variances(self.compute_jacobian(batch))

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        solution, jacobian = self.estimates.solution, self.compute_jacobian(batch)
        leverage = solution.compute_unit_variances(jacobian)
        std_error = self.estimates.compute_row_std_errors(jacobian, leverage)
        return LinkEstimate(solution.predict_rows(jacobian, batch.offset), std_error, leverage)

    def differentiate_block(self, batch: Batch, order: int) -> Floats:
        design = batch.design
        match [variable.node for variable in (*design.variables, *design.extras.values())]:
            case [LearnedCall(function="poly" | "ns" | "bs", args=[x]) as term] if (
                self.link is IDENTITY
            ):
                values = evaluate_vector(x, {name: batch.get_input(name) for name in design.inputs})
                return term.basis(values, order) @ self.estimates.solution.coef[design.intercept :]
        return super().differentiate_block(batch, order)
