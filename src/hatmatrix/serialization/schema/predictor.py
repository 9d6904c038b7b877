"""The parts `predictor` and `covariance`: the fitted function and its uncertainty."""

from typing import Annotated, Literal

from msgspec import Meta, field

from hatmatrix.serialization.schema.base import (
    Count,
    Finite,
    Matrix,
    NonNegative,
    Positive,
    PositiveCount,
    Record,
    SemiseparableMatrix,
    SquareMatrix,
    Vector,
)
from hatmatrix.serialization.schema.design import Expression

type Knots = Annotated[list[Finite], Meta(min_length=2, max_length=2020)]
type CubicSplineKind = Literal["cr", "cs", "cc"]
type ThinPlateKind = Literal["tp", "ts"]
type SmoothFunction = Literal["s", "te", "ti"]
type RobustEstimator = Literal["HC0", "HC1", "HC2", "HC3", "HAC", "asymptotic"]
type Order = Annotated[int, Meta(ge=0, le=7)]


class NullSpace(Record):
    """Combinations of the centered columns that were zero, within `tolerances`, in every row."""

    aliased_columns: list[Count]
    basis: Matrix
    tolerances: Vector


class LinearPredictor(Record, tag="linear"):
    """`center` has an entry for each column and then the response. Predictions are computed from
    the centered columns, whose first coefficient is `centered_intercept`.

    An aliased coefficient is 0. A least-squares covariance implies the null space.
    """

    coefficients: Vector
    center: Vector
    centered_intercept: Finite
    null_space: NullSpace | None = None


class FittedQuantile(Record):
    """`sandwich` is the covariance factor of the orthonormal columns' coefficients, if any."""

    quantile: Annotated[float, Meta(gt=0, lt=1)]
    centered_coefficients: Vector
    check_loss: NonNegative
    null_loss: NonNegative
    sandwich: Matrix | None


class QuantilePredictor(Record, tag="quantile"):
    """A quantile is `response_center` plus its coefficients times the columns minus `center`."""

    center: Vector
    response_center: Finite
    quantiles: Annotated[list[FittedQuantile], Meta(min_length=1, max_length=1000)]
    multiple: bool


class CoefficientPath(Record, tag="path"):
    """Elastic-net solutions: a row of `coefficients` per penalty, with an intercept or 0 first.

    A constant column has an infinite scale. `group_count` is 0 if the penalty has no groups.
    """

    mix: Annotated[float, Meta(ge=0, le=1)]
    penalties: Annotated[list[NonNegative], Meta(min_length=1)]
    coefficients: Matrix
    column_scales: list[float]
    kkt_violation: float
    group_count: Count = 0


class Scaling(Record):
    """A smoother's data are `(x - origin) / scale`, `y - response_mean` and `w / mean_weight`."""

    origin: Vector
    scale: list[Positive]
    response_mean: Finite
    mean_weight: Positive


class SmoothingSpline(Record, tag="smoothing_spline"):
    """`data` has a column per knot, and the rows x, mean y and total weight."""

    scaling: Scaling
    data: Matrix
    penalty: Positive


class KernelRegression(Record, tag="kernel_regression"):
    """`data` has the rows x, y and weight. The kernel is (1 - t²)^`kernel_power`, or Gaussian."""

    scaling: Scaling
    data: Matrix
    degree: Annotated[int, Meta(ge=0, le=3)]
    bandwidth: Positive
    kernel_power: Annotated[int, Meta(ge=0, le=100)] | None = None


class Loess(Record, tag="loess"):
    """`data` has a row for each predictor, and then the rows y and weight."""

    scaling: Scaling
    data: Matrix
    degree: Annotated[int, Meta(ge=0, le=2)]
    span: Positive
    robust: bool


class CrossProductFactor(Record):
    """The upper Cholesky factor of the weighted cross-products of the centered [X y].

    Column j of `gram_schmidt` combines the uncentered columns into the residual of column j on
    the earlier ones. An aliased column has a row of zeros in `cholesky`: the norm of its residual
    was within the `rounding_errors` of its parts plus its entry of `rank_tolerances`.
    """

    cholesky: SquareMatrix
    gram_schmidt: SquareMatrix
    rounding_errors: list[NonNegative]
    rank_tolerances: list[NonNegative]


class CubicSplineBasis(Record, tag="cubic_spline"):
    knots: Knots
    kind: CubicSplineKind


class PSplineBasis(Record, tag="p_spline"):
    knots: Knots
    degree: Annotated[int, Meta(ge=1, le=7)]
    difference_order: Order


class ThinPlateBasis(Record, tag="thin_plate"):
    """Combinations of radial functions at the centered `knots`, and then scaled polynomials.

    If there is a `grid`, the radial part is interpolated from its values there.
    """

    kind: ThinPlateKind
    center: Vector
    knots: Matrix
    order: Annotated[int, Meta(ge=1, le=7)]
    radial_coefficients: Matrix
    polynomial_scales: Vector
    penalty_factor: Matrix
    grid: list[Knots]


type SmoothBasis = CubicSplineBasis | PSplineBasis | ThinPlateBasis


class Margin(Record):
    """A marginal basis of a smooth, in variables named by `design.smooth_variables`."""

    variables: Annotated[list[str], Meta(min_length=1, max_length=12)]
    size: Annotated[int, Meta(ge=1, le=2000)]
    basis: SmoothBasis


class SmoothBlock(Record):
    """The coefficients of a smooth, or of its copy for one level of `by`.

    `to_basis` maps them to those of the unconstrained basis, and `from_constrained` maps those
    of the orthonormally constrained basis to them. A random effect has the `level_indices` that
    it keeps in place of both. `penalties` has a diagonal for each smoothing parameter.
    """

    name: str
    penalties: Matrix
    to_basis: Matrix | None = None
    from_constrained: Matrix | None = None
    level_indices: list[Count] | None = None
    by_level: Count | None = None
    confounded_count: Count = 0


class Smooth(Record):
    """A term s(), te() or ti(). One without `margins` is a random effect for the combinations of
    the factors `groups`, multiplied by the numeric variables that have `ranges`."""

    text: str
    function: SmoothFunction
    variables: Annotated[list[str], Meta(min_length=1)]
    ranges: dict[str, tuple[Finite, Finite]]
    blocks: Annotated[list[SmoothBlock], Meta(min_length=1)]
    margins: list[Margin] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    by: str | None = None


class AdditivePredictor(Record, tag="additive"):
    """`coefficients` are those of `(X - center) @ whitening`, then of the `indicator_columns` of
    X, and then of each block of each smooth. `cross_products` is present if X has aliased columns.
    """

    coefficients: Vector
    center: Vector
    whitening: Matrix
    indicator_columns: list[Count]
    smooths: list[Smooth]
    cross_products: CrossProductFactor | None = None
    cross_product_center: Vector = field(default_factory=list)


class NonlinearPredictor(Record, tag="nonlinear"):
    """The columns of X are the distinct largest subexpressions of `expression` that use inputs and
    no parameter, in order of appearance."""

    expression: Expression
    parameter_names: Annotated[list[str], Meta(min_length=1, max_length=200)]
    coefficients: Vector


class Forest(Record, tag="forest"):
    """The nodes of all trees in preorder. `values` are little-endian float64, and the other arrays
    little-endian int32. `scores` are the out-of-bag statistics."""

    roots: bytes
    columns: bytes
    values: bytes
    right_children: bytes
    scores: dict[str, float]


type Predictor = (
    LinearPredictor
    | QuantilePredictor
    | CoefficientPath
    | AdditivePredictor
    | NonlinearPredictor
    | SmoothingSpline
    | KernelRegression
    | Loess
    | Forest
)


class GramMatrix(Record, tag="gram"):
    """A factor F of `rank` columns, given as `F @ F.T`."""

    product: SemiseparableMatrix
    rank: Count


class Sandwich(Record):
    """A factor of a robust covariance, in the orthonormal basis of the columns."""

    estimator: RobustEstimator
    factor: Matrix | GramMatrix
    df: PositiveCount
    cluster_count: Count = 0
    lag_count: Count = 0
    prewhitened: bool = False
    multiway_counts: tuple[PositiveCount, ...] = ()
    clipped: bool = False


class Constraints(Record):
    """Rows [A b] of `A @ coefficients = b`, or of `>=` for the rows listed in `inequalities`."""

    system: Matrix
    inequalities: list[Count]
    active: list[Count]


class SelectionAdjustment(Record):
    """Inference after a search among `column_count` columns.

    `sigma` and `df` replace those of the refit. Each test counts as one of `multiplicity` times
    `column_count`. A mean of leverage h has variance sigma² (`leverage_factor` h +
    `omitted_variance`). `method` names the reference model, and `f_*` hold the overall test.
    """

    method: str
    sigma: float
    df: Count | NonNegative
    column_count: Annotated[int, Meta(ge=0, le=10_000)]
    multiplicity: Annotated[float, Meta(ge=1)]
    leverage_factor: float
    omitted_variance: float
    f_statistic: float
    f_df: Count
    f_p_value: float


class NullSpaceVariance(Record):
    """The prior variance over sigma² outside the row space: by coefficient, and for a mean."""

    coefficients: list[NonNegative]
    mean: NonNegative


class LeastSquaresCovariance(Record, tag="least_squares"):
    cross_products: CrossProductFactor
    constraints: Constraints | None = None
    sandwich: Sandwich | None = None
    selection: SelectionAdjustment | None = None


class FactoredCovariance(Record, tag="factored"):
    """sigma² `factor @ factor.T`. For centered columns the first row is `centered_first_row`."""

    factor: Matrix
    centered_first_row: Vector
    null_space_variance: NullSpaceVariance | None = None


class RidgeCovariance(Record, tag="ridge"):
    """The sampling covariance that follows from `statistics.tuning`, or with `includes_bias` the
    empirical Bayes mean squared error."""

    includes_bias: bool


class PenalizedCovariance(Record, tag="penalized"):
    """The dispersion times the inverse of `information` plus the weighted penalties."""

    information: Matrix
    log_smoothing_parameters: Vector
    sandwich: Sandwich | None = None


class PredictionErrorVariance(Record, tag="prediction_error"):
    """The mean squared error of predicting an observation of weight 1."""

    variance: float


type Covariance = (
    LeastSquaresCovariance
    | FactoredCovariance
    | RidgeCovariance
    | PenalizedCovariance
    | PredictionErrorVariance
)
