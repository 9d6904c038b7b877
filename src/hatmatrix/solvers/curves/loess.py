"""Loess on top of the local fits: robustness, the span, and the residual scale.

The definitions are those of Cleveland, Grosse and Shyu (1992), Local regression models.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.solvers.curves.bandwidth import cross_validate
from hatmatrix.solvers.curves.local import LocalCurve, LocalData, Smoother
from hatmatrix.solvers.curves.local_sums import TRICUBE
from hatmatrix.solvers.curves.local_surface import LocalSurface
from hatmatrix.solvers.curves.neighborhoods import Neighborhoods
from hatmatrix.solvers.curves.ordered import Totals
from hatmatrix.solvers.scalar_minimization import Search

_ROBUST_ITERATIONS = 3
# Positive, so that a window that contains only outliers still has a fit.
_MIN_WEIGHT = 1e-60
_MAX_DENSE_ROWS = 500


def _build_smoother(data: LocalData, degree: int, span: float) -> Smoother:
    if data.x.ndim == 1:
        return LocalCurve(data, degree, TRICUBE, 3, span)
    return LocalSurface(data, degree, Neighborhoods(data.x, span))


def compute_predictor_scales(x: Floats) -> Floats:
    """Return each column's 10% trimmed standard deviation, or the untrimmed one if that is 0."""
    trim = min(math.ceil(len(x) / 10), (len(x) - 2) // 2)
    trimmed = np.sort(x, axis=0)[trim : len(x) - trim]
    return np.where(trimmed[-1] > trimmed[0], trimmed.std(axis=0, ddof=1), x.std(axis=0, ddof=1))


def _scale_residuals(residuals: Floats, data: LocalData) -> Floats:
    """Return the squares of `residuals` divided by six times their median absolute value."""
    scale = max(6 * np.median(np.abs(residuals)), 1e-10 * np.median(np.abs(data.y)), 1e-100)
    return (residuals / scale) ** 2


def fit_robust_smoother(initial: Smoother) -> Smoother:
    """Return the smoother after `_ROBUST_ITERATIONS` of bisquare reweighting."""
    data, robust = initial.data, initial
    for _ in range(_ROBUST_ITERATIONS):
        residuals = data.y - robust.evaluate_at_rows(variance=False)[0]
        bisquare = np.maximum(1 - _scale_residuals(residuals, data), 0) ** 2
        factors = np.maximum(bisquare, _MIN_WEIGHT)
        robust = replace(initial, data=LocalData(data.x, data.y, data.weights * factors, factors))
    return robust


def _compute_pseudovalues(data: LocalData, fitted: Floats, robustness: Floats) -> LocalData:
    """Return responses whose min_span-squares fit has the robust fit's variance, to first order."""
    residuals = data.y - fitted
    scaled_squares = _scale_residuals(residuals * np.sqrt(data.weights), data)
    mean_slope = np.mean(
        np.sqrt(robustness) * (1 - 5 * scaled_squares) * (robustness > _MIN_WEIGHT)
    )
    return replace(data, y=fitted + robustness * residuals / mean_slope)


def select_cv_span(data: LocalData, degree: int, robust: bool) -> Search:
    """If `robust`, repeat the search with the robustness weights at the first optimum."""
    n, predictor_count = len(data.y), data.x[0].size
    min_span = min(1.0, (math.comb(predictor_count + degree, degree) + 2) / n)

    def search_spans(rows: LocalData) -> Search:
        return cross_validate(lambda span: _build_smoother(rows, degree, span), 1.0, min_span, 16.0)

    initial = search_spans(data)
    if not robust:
        return initial
    return search_spans(fit_robust_smoother(_build_smoother(data, degree, initial.best)).data)


@dataclass(frozen=True)
class Loess:
    data: LocalData
    degree: int
    span: float
    robust: bool

    @cached_property
    def smoother(self) -> Smoother:
        initial = _build_smoother(self.data, self.degree, self.span)
        return fit_robust_smoother(initial) if self.robust else initial

    @cached_property
    def totals(self) -> Totals:
        data, robustness = self.data, self.smoother.data.robustness
        if robustness is None:
            initial, totals = self.smoother, self.smoother.totals
        else:
            fitted = self.smoother.evaluate_at_rows()[0]
            initial = replace(self.smoother, data=_compute_pseudovalues(data, fitted, robustness))
            totals = replace(initial.totals, rss=float(data.weights @ (data.y - fitted) ** 2))
        if len(data.y) <= _MAX_DENSE_ROWS:
            delta1, delta2 = self._compute_deltas()
            return replace(totals, df_residual=delta1, t_df=delta1**2 / delta2 if delta2 else 0.0)
        if not np.ptp(data.weights):
            return totals
        # tr M needs the unweighted squares of L: the variances if each row had variance 1.
        squares = (
            replace(initial, data=replace(data, robustness=data.weights))
            .evaluate_at_rows()[1]
            .sum()
        )
        delta1 = max(len(data.y) - 2 * totals.df + float(squares), 0.0)
        return replace(totals, df_residual=delta1, t_df=delta1)

    def _compute_deltas(self) -> tuple[float, float]:
        """Return the traces of M = (I - L)(I - L)' and M^2, where L is the smoother matrix."""
        x = self.data.x.reshape(len(self.data.y), -1)
        surface = LocalSurface(replace(self.data, x=x), self.degree, Neighborhoods(x, self.span))
        residual_maker = np.eye(len(x)) - surface.compute_smoother_matrix()
        product = residual_maker @ residual_maker.T
        return float(np.trace(product)), float((product**2).sum())
