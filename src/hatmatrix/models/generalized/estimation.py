"""Maximum likelihood for a family on a model frame: starting values, IRLS and the final state."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.cross_products import estimate_center
from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.mapped_blocks import ListedBlocks, MappedBlocks
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.column_views import build_column_views, extract_parts
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.compiled import compile_loss
from hatmatrix.families.exponential import Binomial, NegativeBinomial, Poisson
from hatmatrix.families.family import Family, NewtonLoss
from hatmatrix.families.loss import Loss, LossDerivatives
from hatmatrix.models.generalized.response import (
    ResponseSummary,
    sum_saturated_log_likelihood,
    summarize_response,
)
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.ols import check_determined
from hatmatrix.solvers.irls import IrlsResult, fit_irls
from hatmatrix.solvers.least_squares import solve_moments
from hatmatrix.solvers.warm_start import QuasiNewtonSolver, Subsample
from hatmatrix.solvers.weighted_least_squares import (
    WeightedLeastSquaresSolver,
    WorkingSums,
    WorkingTransform,
)
lazy from hatmatrix.solvers.firth import AdjustedScoreLoss, solve_adjusted_scores
lazy from hatmatrix.solvers.negative_binomial import ThetaSolver
lazy from hatmatrix.solvers.separation import find_separation

# With a theta this many times the mean count, the variance is the Poisson's to five digits.
_MAX_THETA_RATIO = 1e5
_MIN_WARM_ROWS, _MIN_WARM_ROWS_PER_COLUMN = 40_000, 300
# The tolerance of a subsample's fit is near its sampling error. After gradient-only passes the
# remaining error is spread over all columns, so a looser test gives the same digits.
_SUBSAMPLE_TOLERANCE, _WARM_TOLERANCE_PER_COLUMN, _MAX_WARM_TOLERANCE = 1e-3, 2e-13, 1e-11
# A Newton step with this relative decrease usually ends within the final tolerance.
_LAST_NEWTON_TOLERANCE = 3e-8
# If each pass copies the columns, fewer than these make a Hessian too cheap to avoid.
_MIN_GRADIENT_COLUMNS = 40
_BARRIER_WEIGHTS = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10)


@dataclass(frozen=True, eq=False, kw_only=True)
class Likelihood:
    """What a GLM has besides its least-squares state.

    `theta_std_error` is None unless theta was estimated; an infinite estimate leaves `family` as
    the Poisson. `infinite_signs` is 1 or -1 for each coefficient that separation makes infinite.
    `is_on_boundary` is true if a fitted mean is at the edge of its range with finite coefficients.
    """

    family: Family
    deviance: float
    null_deviance: float
    log_likelihood: float
    is_binary: bool
    converged: bool
    is_firth: bool = False
    is_on_boundary: bool = False
    theta_std_error: float | None = None
    infinite_signs: Floats | None = None
    separated_row_count: int = 0


@dataclass(frozen=True)
class _InitialLoss:
    """The quadratic model of the deviance about means that are close to the responses."""

    family: Family
    mean: float

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        family = self.family
        initial = family.link.apply(family.distribution.compute_initial_mean(y, 1.0, self.mean))
        if not math.isfinite(np.add.reduce(initial)):
            initial = np.where(
                np.isfinite(initial), initial, family.link.apply(np.abs([self.mean]))
            )
        deviance, score, weight, _ = family.compute_derivatives(y, initial)
        return LossDerivatives(deviance, score + weight * (initial - eta), weight)


@dataclass(frozen=True)
class _BarrierLoss:
    """Moving each response towards `mean` adds a logarithmic barrier at the edges of the range."""

    loss: Loss
    mean: float
    proportion: float

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        return self.loss.compute_derivatives(y + self.proportion * (self.mean - y), eta)


def fit_family(
    frame: ModelFrame, family: Family, estimate_theta: bool = False, firth: bool = False
) -> tuple[LeastSquaresModel, Likelihood]:
    """Fit `family` to a frame from `build_family_frame`."""
    check_determined(frame)
    frame.check_width()
    design, distribution = frame.design, family.distribution
    initial_family = replace(family, distribution=Poisson()) if estimate_theta else family
    response, shift, subsample, views = summarize_frame(frame, initial_family)
    solver = WeightedLeastSquaresSolver(
        frame, family, shift, design.intercept, design.tolerance, views=None if firth else views
    )
    fitter = Fitter(solver, family, response, frame.source.resident_columns is not None)
    saturated, theta_std_error, is_on_boundary = response.log_likelihood, None, False
    warm_start = subsample and fitter.compute_warm_start(subsample, initial_family, estimate_theta)
    start, fallback = warm_start or fitter.compute_starting_values(initial_family)
    if estimate_theta:
        start, saturated_excess, theta_std_error = fitter.estimate_theta(start, fallback)
        saturated += saturated_excess
    rows = frame
    if firth:
        feasible = fitter.minimize_deviance(start, fallback, max_iterations=1)[0].origin
        origin, converged, attach_leverage = solve_adjusted_scores(solver, family, feasible)
        rows = frame.map_blocks(attach_leverage)
        solver = replace(solver, rows=rows, loss=AdjustedScoreLoss(family), max_response=None)
        coefficients, totals = origin, solver.compute_totals(origin)
    else:
        result, is_on_boundary = fitter.minimize_deviance(start, fallback)
        origin, converged = result.origin, result.converged or is_on_boundary
        coefficients = result.coefficients if result.converged else origin
        totals = solver.compute_totals(origin, result.totals)
    family, moments = fitter.family, solver.compute_moments(origin, totals, coefficients)
    moments = replace(moments, row_count=response.row_count)
    check_determined(frame, moments)
    solution, separation = solve_moments(moments), None
    # If no row's score is reversed by the Newton step, the scores prove that the classes overlap.
    gap = float((coefficients - origin) @ totals.sums.gram[-1, :-1])
    if fitter.can_separate and not firth and not (converged and 4 * gap < totals.sums.min_pearson):
        max_deviance = 1e-4 * max(totals.deviance / frame.n, 1e14 * solver.min_decrease) + 1e4 * gap
        is_newton = converged and not fitter.has_finite_boundary
        step = solver.solve_by_cholesky(totals.sums.gram) if is_newton else None
        separation = find_separation(solver, family, origin, solution.aliased, max_deviance, step)
    deviance = max(totals.deviance - gap, 0.0) if solution.rss else 0.0
    if distribution.has_fixed_dispersion:
        log_likelihood = saturated - deviance / 2
    else:
        log_likelihood = _compute_log_likelihood(frame, family, deviance, response.row_count)
    if not design.intercept or design.offsets:
        null_deviance = fitter.compute_null_deviance()
    elif estimate_theta and response.deviance:
        counts, weights = fitter.tally
        null_deviance = float(
            weights @ family.distribution.compute_deviance(counts, np.array(response.mean))
        )
    else:
        null_deviance = response.deviance
    model = LeastSquaresModel(
        design=design,
        frame=rows.map_blocks(WorkingTransform(solver.loss, shift, origin)),
        moments=moments,
        solution=solution,
        fixed_sigma=1.0 if distribution.has_fixed_dispersion else None,
    )
    return model, Likelihood(
        family=family,
        deviance=deviance,
        null_deviance=null_deviance,
        log_likelihood=log_likelihood,
        is_binary=isinstance(distribution, Binomial) and response.is_integer,
        converged=converged or separation is not None,
        is_firth=firth,
        is_on_boundary=is_on_boundary and separation is None,
        theta_std_error=theta_std_error,
        infinite_signs=separation and separation.signs,
        separated_row_count=separation.row_count if separation else 0,
    )


class FrameSummary(NamedTuple):
    """`shift` is a typical row. The last two are present only for a frame of many rows."""

    response: ResponseSummary
    shift: Floats
    subsample: Subsample | None
    views: BlockReducer | None


def summarize_frame(frame: ModelFrame, family: Family) -> FrameSummary:
    """Validate the response, and collect in one pass what the starting values need."""
    distribution, intercept = family.distribution, frame.design.intercept
    min_rows = max(_MIN_WARM_ROWS, _MIN_WARM_ROWS_PER_COLUMN * len(frame.design.names))
    may_sample = (frame.source.row_count or min_rows) >= min_rows
    may_view = may_sample and frame.source.resident_columns is not None

    def summarize_block(batch: Batch) -> tuple[list[Any], Any]:
        center = estimate_center(batch) if intercept else np.zeros(batch.width)
        subsample = Subsample.from_block(batch, batch.positions) if may_sample else None
        views = extract_parts(batch) if may_view else None
        return [(summarize_response(batch, distribution), center, views)], subsample

    summaries, subsample = frame.reduce_blocks(
        summarize_block, lambda a, b: (operator.iadd(a[0], b[0]), a[1] and a[1].merge(b[1]))
    )
    blocks, shift = [pair[0] for pair in summaries], max(summaries, key=lambda p: p[0].row_count)[1]
    shift[-1] = 0.0
    is_large = subsample and sum(map(len, subsample.blocks)) >= min_rows // 17
    response = ResponseSummary.from_blocks(blocks, distribution)
    views = [summary[2] for summary in summaries]
    return FrameSummary(
        response,
        shift,
        subsample.join_blocks() if is_large else None,
        build_column_views(frame, views) if all(views) else None,
    )


def _compute_log_likelihood(
    frame: ModelFrame, family: Family, deviance: float, row_count: int
) -> float:
    """Return the log likelihood at the dispersion `deviance / row_count`, as R's AIC does."""
    distribution, dispersion = family.distribution, deviance / row_count
    if not distribution.has_likelihood or distribution.name == "tweedie" or not deviance:
        return math.nan
    saturated = frame.reduce_blocks(
        lambda batch: sum_saturated_log_likelihood(batch, distribution, dispersion), operator.add
    )
    return saturated - row_count / 2


@dataclass
class Fitter:
    solver: WeightedLeastSquaresSolver
    family: Family
    response: ResponseSummary
    is_resident: bool = False
    tolerance: float = 1e-14
    #: Whether the start is so close to the minimum that Fisher scoring needs only one pass.
    is_close: bool = False
    #: Whether the start is the fit to a subsample.
    is_warm: bool = False
    log_theta: float | None = None

    def __post_init__(self) -> None:
        distribution, mean = self.family.distribution, np.array([self.response.mean])
        with np.errstate(all="ignore"):
            has_boundary = not distribution.compute_variance(np.zeros(1))[0]
            has_boundary &= not distribution.find_invalid_responses(np.zeros(1))[0]
            edges = np.arange(2.0 if isinstance(distribution, Binomial) else 1.0)
            is_infinite = (np.abs(self.family.link.apply(edges)) > 1e15).tolist()
            if not distribution.compute_variance(mean)[0]:
                mean = distribution.compute_initial_mean(mean, 1.0, 1.0)
            level = self.family.link.apply(mean)[0]
            if not math.isfinite(level):
                mean = np.abs(mean) + (not mean[0])
                level = self.family.link.apply(mean)[0]
        self.can_separate = has_boundary and any(is_infinite)
        self.has_finite_boundary = has_boundary and not all(is_infinite)
        self.mean, self.level = float(mean[0]), level - self.response.mean_offset
        if self.can_separate:
            self.solver.max_response = edges[-1]
            # Under complete separation the deviance tends to 0, so a relative test never passes.
            unit = self.response.weight / self.response.row_count * self.mean**2
            self.solver.min_decrease = 1e-14 * min(
                unit / distribution.compute_variance(mean)[0], 1.0
            )

    def compute_starting_values(self, family: Family) -> tuple[Floats, Floats]:
        """Return the fit to the responses' own means, and the fit to a constant linear
        predictor."""
        solver, constant = self.solver, np.zeros(len(self.solver.shift) - 1)
        solver.loss = _InitialLoss(family, self.mean)
        constant[0] = self.level * solver.intercept
        start = solver.minimize_loss(constant, max_iterations=1).coefficients
        if not solver.intercept and family.link.name not in ("log", "logit"):
            solver.loss = _ConstantLoss(self.level + self.response.mean_offset)
            constant = solver.minimize_loss(constant, max_iterations=1).coefficients
        return start, constant

    def compute_warm_start(
        self, subsample: Subsample, family: Family, estimate_theta: bool
    ) -> tuple[Floats, Floats] | None:
        """Return the same as `compute_starting_values` from a subsample, or None if that fails."""
        if self.has_finite_boundary:
            return None
        solver, mean = self.solver, np.array([self.mean])
        row_weight = family.compute_derivatives(mean, family.link.apply(mean)).weight[0]
        row_weight *= self.response.weight / self.response.row_count
        # A penalty of the information in one extreme row holds a rare level finite. It would bias
        # the strong effect of a common column, whose penalty is therefore negligible.
        squared_ranges, is_common = subsample.describe_columns(solver.shift)
        ridge = row_weight * squared_ranges * np.where(is_common, 1e-4, 1.0)
        ridge[0] *= not solver.intercept
        inner = replace(solver, rows=ListedBlocks(subsample.blocks), ridge=ridge, views=None)
        fitter = replace(self, solver=inner, tolerance=_SUBSAMPLE_TOLERANCE)
        tolerance = min(_WARM_TOLERANCE_PER_COLUMN * len(ridge), _MAX_WARM_TOLERANCE)
        try:
            start, fallback = fitter.compute_starting_values(family)
            if estimate_theta:
                start = fitter.estimate_theta(start, fallback)[0]
                self.log_theta, self.tolerance = fitter.log_theta, tolerance
                return start, fallback
            result = fitter.minimize_deviance(start, fallback, 20)[0]
        except HatmatrixError:
            return None
        start, hessian = result.coefficients, result.totals.sums.gram[:-1, :-1]
        # On a stream, reading dominates, so every pass might as well be a Newton step.
        dense_count = len(subsample.blocks[0].dense_columns)
        is_cheap = solver.views or (self.is_resident and dense_count >= _MIN_GRADIENT_COLUMNS)
        self.is_warm = True
        if is_cheap and result.converged and is_common.all():
            hessian = hessian + np.diag(ridge)
            quasi_newton = QuasiNewtonSolver(
                hessian / subsample.proportion, solver.shift, tolerance, dense_count
            )
            polished = fit_irls(
                solver.views or solver.rows,
                compile_loss(family) if solver.views else family,
                quasi_newton,
                start,
                fallback=fallback,
                max_iterations=10,
            )
            start, fallback = polished.coefficients, polished.origin
            self.tolerance, self.is_close = tolerance, True
        return start, fallback

    def minimize_deviance(
        self, start: Floats, fallback: Floats, max_iterations: int = 200
    ) -> tuple[IrlsResult[WorkingSums], bool]:
        """Return the result, and whether the minimum is at the edge of the range of the mean."""
        solver, family = self.solver, self.family
        newton_loss = None if family.is_canonical else NewtonLoss(family, False)
        solver.loss, solver.newton_loss = family, newton_loss
        if not self.has_finite_boundary or max_iterations == 1:
            options = {"tolerance": self.tolerance, "max_iterations": max_iterations}
            if newton_loss and (self.is_warm or self.is_close) and max_iterations > 1:
                # The covariance needs a pass of Fisher scoring, which can also be the last step.
                if not self.is_close:
                    start, fallback, *_ = solver.minimize_loss(
                        start, fallback=fallback, tolerance=_LAST_NEWTON_TOLERANCE
                    )
                solver.newton_loss = None
                result = solver.minimize_loss(
                    start, fallback=fallback, tolerance=self.tolerance, max_iterations=1
                )
                if result.converged:
                    return result, False
                solver.newton_loss, start, fallback = newton_loss, *result[:2]
                options["fallback_objective"] = result.totals.deviance
            return solver.minimize_loss(start, fallback=fallback, **options), False
        for proportion in _BARRIER_WEIGHTS:
            solver.newton_loss = _BarrierLoss(NewtonLoss(family, False), self.mean, proportion)
            barrier = solver.minimize_loss(start, fallback=fallback, tolerance=1e-4 * proportion)
            start, fallback = barrier.coefficients, barrier.origin
        solver.newton_loss = NewtonLoss(family, False)
        result = solver.minimize_loss(start, fallback=fallback, max_iterations=1)
        is_interior = result.converged and solver.compute_totals(result.coefficients).sums
        return result._replace(converged=bool(is_interior)), barrier.converged and not is_interior

    def estimate_theta(self, start: Floats, fallback: Floats) -> tuple[Floats, float, float]:
        """Set `family`. Return the coefficients, the excess of the saturated log likelihood over
        the Poisson's, and the standard error of theta."""
        rows = self.solver.views or self.solver.rows
        tallies = rows.reduce_blocks(
            lambda block: [_tally_responses(block.y, block.weights)], operator.iadd
        )
        self.tally = counts, weights = _tally_responses(*np.hstack(tallies))
        mean, variance = self.mean, weights @ (counts - self.mean) ** 2 / weights.sum()
        log_theta = self.log_theta or math.log(mean**2 / max(variance - mean, 0.01 * mean**2))
        solver = ThetaSolver(
            self.solver, self.family, counts, weights, _MAX_THETA_RATIO * max(mean, 1.0)
        )
        start, fallback = np.append(start, log_theta), np.append(fallback, log_theta)
        result = fit_irls(
            rows,
            self.family,
            solver,
            start,
            fallback=fallback,
            tolerance=self.tolerance,
        )
        parameters = result.coefficients if result.converged else result.origin
        if (theta := math.exp(parameters[-1])) > solver.max_theta or not self.response.mean:
            self.family = replace(self.family, distribution=Poisson())
            return parameters[:-1], 0.0, math.nan
        if not solver.information > 0 or not (result.converged or self.has_finite_boundary):
            raise HatmatrixError(
                f"The estimate of theta did not converge (last value {theta:g}). Pass theta=."
            )
        self.family = replace(self.family, distribution=NegativeBinomial(theta))
        self.log_theta, self.is_close = parameters[-1], result.converged
        return (
            parameters[:-1],
            -solver.compute_penalty(parameters) / 2,
            theta / math.sqrt(solver.information),
        )

    def compute_null_deviance(self) -> float:
        """Return the deviance of the offset and the intercept, as far as the model has those."""
        intercept = self.solver.intercept
        rows = MappedBlocks(self.solver.rows, _drop_predictors)
        solver = WeightedLeastSquaresSolver(rows, self.family, np.zeros(2), True)
        if not intercept:
            return solver.compute_totals(np.zeros(1)).deviance
        try:
            return solver.minimize_loss(np.array([self.level]), tolerance=1e-12).totals.deviance
        except HatmatrixError:  # the offset alone leaves the range of the mean
            return math.nan


@dataclass(frozen=True)
class _ConstantLoss:
    """The squared distance of eta from `level`."""

    level: float

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        return LossDerivatives((self.level - eta) ** 2, self.level - eta, np.ones(len(eta)))


def _drop_predictors(batch: Batch) -> DesignBlock:
    dense = np.ones((len(batch), 2), order="F")
    return replace(batch, dense=dense, dense_columns=np.arange(2), categoricals=[], width=2)


def _tally_responses(y: Floats, weights: Floats | None) -> Floats:
    """Return the distinct values and their total weights, as two rows."""
    values, inverse = np.unique(y, return_inverse=True)
    return np.array([values, np.bincount(inverse, weights)])
