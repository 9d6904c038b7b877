"""Least squares after the maximum-likelihood Box-Cox transform of the response."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.formula.evaluation import InvalidValueError, LearnedCall
from hatmatrix.inference.box_cox import (
    MAX_POWER,
    BoxCox,
    Profile,
    compute_transformed_rss,
    profile_power,
)
from hatmatrix.inference.estimates import compute_gaussian_likelihood
from hatmatrix.models.capabilities import ALL_CAPABILITIES
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.fit import build_linear_fields
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.ols import compute_determined_moments, solve_least_squares
from hatmatrix.models.response_scale import ResponseInverse
from hatmatrix.solvers.least_squares import solve_moments
lazy from hatmatrix.reporting.fit_plots import plot_profile

_SIMPLE_POWERS = {1.0: "{}", 0.0: "log({})", 0.5: "sqrt({})", -1.0: "I(1/{})", 2.0: "I({}^2)"}
# Bounds on log(y^power). Below the minimum, y^power - 1 loses the significant digits of y.
_MIN_LOG, _MAX_LOG = -16.0, 70.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BoxCoxFit(Fit):
    """Coefficients and residuals are those of the transformed response.

    Predictions are in the response's original units, where they are medians.
    """

    capabilities = ALL_CAPABILITIES

    title: str = "Box-Cox"

    least_squares: LeastSquaresModel
    search: Profile
    transform: BoxCox
    log_jacobian: float

    @property
    def power(self) -> float:
        """The maximum-likelihood power."""
        return self.search.power

    @property
    def power_interval(self) -> tuple[float, float]:
        """The 95% likelihood interval of the power."""
        return self.search.interval

    def profile(self) -> DataFrame:
        """The profile log-likelihood of each power.

        >>> hm.boxcox("dist ~ speed", "examples/cars.csv").profile().columns
        ['power', 'log_likelihood']
        """
        search = self.search
        return self.convert_table({"power": search.powers, "log_likelihood": search.log_likelihood})

    def get_response_inverse(self, scale: str | None) -> ResponseInverse:
        if scale is None and isinstance(response := self.design.response, LearnedCall):
            return ResponseInverse(response.args[0].text, (self.transform.invert,))
        return super().get_response_inverse(scale)

    def compute_statistics(self) -> dict[str, Any]:
        solution = self.least_squares.solution
        log_weight = self.least_squares.moments.log_weight + 2 * self.log_jacobian
        likelihood = compute_gaussian_likelihood(
            solution.rss, self.n, solution.rank + 1, log_weight
        )
        lower, upper = self.power_interval
        power = {"power": self.power, "power_lower": lower, "power_upper": upper}
        return super().compute_statistics() | likelihood | power

    def list_remarks(self) -> list[str]:
        (lower, upper), name = self.power_interval, self.get_response_inverse(None).label
        scaled = name if self.transform.unit == 1 else f"({name}/{self.transform.unit:g})"
        simple = [text.format(name) for p, text in _SIMPLE_POWERS.items() if lower <= p <= upper]
        return [
            f"Power {self.power:.4f} (95% interval {lower:.4f} to {upper:.4f})"
            + "".join(f", which admits plain {text}" for text in simple[:1]),
            f"The coefficients describe ({scaled}^power - 1) / power, taking the power as known.",
            f"predict gives the median of {name}; add mean=True for its mean.",
            *super().list_remarks(),
        ]

    def collect_notes(self) -> list[Note]:
        is_unbounded = math.inf in map(abs, self.power_interval)
        return super().collect_notes() + [Note("linear.undetermined_power")] * is_unbounded

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return {"profile": self._plot_profile} | super().list_plots()

    def _plot_profile(self) -> Figure:
        search = self.search
        return plot_profile(search.powers, search.log_likelihood, search.power, search.interval)


@check_keywords
def boxcox(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> BoxCoxFit:
    """Fit a linear model to the maximum-likelihood power of a positive response.

    Parameters
    ----------
    formula, data, weights, missing, intercept
        As for `ols`.

    Examples
    --------
    >>> round(hm.boxcox("dist ~ speed", "examples/cars.csv").power, 3)
    0.431
    """
    frame = build_model_frame(formula, data, weights=weights, missing=missing, intercept=intercept)
    design, response = frame.design, frame.design.response
    assert response is not None
    log_sum, min_log, max_log = frame.reduce_blocks(
        _summarize_log_response, lambda a, b: (a[0] + b[0], min(a[1], b[1]), max(a[2], b[2]))
    )
    moments, n = compute_determined_moments(frame), frame.n
    if min_log == max_log or n - moments.rank < 2:
        cause = (
            f"{response.text} is constant"
            if min_log == max_log
            else f"there are too few rows (n={n}, rank {moments.rank})"
        )
        raise HatmatrixError(f"The power cannot be estimated, because {cause}.")
    # If the columns span a constant, rescaling the response changes only the coefficients.
    terms = ([design.variables[index].levels for index in term.variables] for term in design.terms)
    is_scale_invariant = not design.offsets and (design.intercept or any(map(all, terms)))
    log_unit, solution = log_sum / n * is_scale_invariant, solve_moments(moments)

    def compute_scaled_rss(powers: Floats) -> Floats:
        rss = compute_transformed_rss(frame, solution, math.exp(log_unit), powers)
        return rss * np.exp(-2 * powers * (log_sum / n - log_unit))

    constant = (
        compute_gaussian_likelihood(1.0, n, 0, moments.log_weight)["log_likelihood"] - log_sum
    )
    limit = min(MAX_POWER, 100 / max(max_log - log_unit, log_unit - min_log))
    search = profile_power(compute_scaled_rss, n, constant, limit)
    is_safe = _MIN_LOG < search.power * log_unit < _MAX_LOG
    transform = BoxCox(search.power, 1.0 if is_safe else 10.0 ** round(log_unit / math.log(10)))
    node = LearnedCall(f"boxcox({response.text})", "boxcox", (response,), basis=transform)
    variables = replace(frame.variables, response=node)
    frame = ModelFrame(replace(design, response=node), frame.source, variables)
    return BoxCoxFit(
        **build_linear_fields(solve_least_squares(frame)),
        search=search,
        transform=transform,
        log_jacobian=(search.power - 1) * log_sum - search.power * n * math.log(transform.unit),
    )


def _summarize_log_response(batch: Batch) -> tuple[float, float, float]:
    """Return the sum, minimum and maximum of the logarithm of the response."""
    assert batch.y is not None and batch.design.response is not None
    if (is_nonpositive := batch.y <= 0).any():
        row, name = int(is_nonpositive.argmax()), batch.design.response.text
        raise InvalidValueError(
            f"Box-Cox needs a positive response, but {name} is {batch.y[row]:g}",
            int(batch.positions[row]) - batch.chunk.start,
            f"Add a constant, as in I({name} + 1), or use glm with another family.",
        )
    logs = np.log(batch.y)
    return float(logs.sum()), float(logs.min(initial=np.inf)), float(logs.max(initial=-np.inf))
