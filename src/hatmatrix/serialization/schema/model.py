"""The top-level parts of a saved model."""

from typing import Annotated, Literal

from msgspec import Meta, field

from hatmatrix.serialization.schema.base import (
    Count,
    Finite,
    NonNegative,
    Positive,
    PositiveCount,
    Record,
    Vector,
)
from hatmatrix.serialization.schema.design import Design, InputRange
from hatmatrix.serialization.schema.predictor import Covariance, Predictor
from hatmatrix.serialization.schema.tuning import Tuning

type ModelType = Literal[
    "ols",
    "glm",
    "gls",
    "boxcox",
    "stepwise",
    "best_subsets",
    "polynomial",
    "regression_spline",
    "ridge",
    "pcr",
    "pls",
    "lasso",
    "elastic_net",
    "penalty_path",
    "smoothing_spline",
    "local_polynomial",
    "loess",
    "gam",
    "random_forest",
    "robust_regression",
    "quantile_regression",
    "nonlinear_regression",
]
#: The code of a note whose only value is its "text".
TEXT_NOTE = "text"


class Ar1Errors(Record, tag="ar1"):
    correlation: Annotated[float, Meta(gt=-1, lt=1)]


class LogLinearVariance(Record, tag="log_linear_variance"):
    """The log variance is `(X - center) @ coefficients`, with X from a design of its own."""

    formula: str
    design: Design
    center: Vector
    coefficients: Vector
    parameter_count: Count


class KnownCovariance(Record, tag="known_covariance"):
    """The matrix is not saved. `common_variance` is its diagonal, if that is constant."""

    common_variance: Positive | None


type ErrorStructure = Ar1Errors | LogLinearVariance | KnownCovariance


class Family(Record):
    """Without a `dispersion`, it is estimated from the residual sum of squares."""

    distribution: str
    link: str
    dispersion: float | None = None
    binary_response: bool = False
    theta: Positive | None = None
    power: Positive | None = None
    errors: ErrorStructure | None = None


class Likelihood(Record):
    """The state of a GLM. `theta_std_error` is present if theta was estimated, and `infinite_signs`
    has 1 or -1 for each coefficient that separation makes infinite."""

    pearson_statistic: NonNegative
    firth: bool = False
    on_boundary: bool = False
    theta_std_error: float | None = None
    infinite_signs: Vector | None = None
    separated_row_count: Count = 0


class Statistics(Record):
    """For the Gaussian family, the deviances are the residual and total sums of squares.

    A figure is absent if it does not apply to the model or follows from the other parts.
    """

    row_count: PositiveCount
    dropped_row_count: Count
    weighted: bool
    log_weight_sum: Finite = 0.0
    deviance: NonNegative | None = None
    null_deviance: NonNegative | None = None
    log_likelihood: float | None = None
    df_model: int | Finite | None = None
    df_residual: int | Finite | None = None
    likelihood: Likelihood | None = None
    tuning: Tuning | None = None


class Note(Record):
    """A message for the user, as a code and the values that its wording needs."""

    code: str
    values: dict[str, int | float | str | list[str]] = field(default_factory=dict)


class TrainingDomain(Record):
    """`input_ranges` and `max_leverage` define extrapolation. Plots hold a categorical input at
    its entry of `reference_labels`."""

    input_ranges: dict[str, InputRange]
    reference_labels: dict[str, str]
    max_leverage: float


class MissingValues(Record):
    """An input's missing values in the dropped rows, and the cell texts that marked them."""

    count: PositiveCount
    markers: list[str] = field(default_factory=list)


class NestedFactor(Record):
    """Each cell is an observed level of `factor`, followed by the levels of its `parents`."""

    factor: str
    parents: list[str]
    cells: list[list[str]]


class FactorStructure(Record):
    """What marginal means average over. `input_levels` are those of the categorical inputs that
    appear only inside expressions. In `nested_factors` a parent precedes its children."""

    input_levels: dict[str, Annotated[list[str], Meta(min_length=1)]]
    nested_factors: list[NestedFactor]


class Diagnostics(Record):
    """`domain` is null if the training data was unreadable when the model was saved."""

    notes: list[Note]
    domain: TrainingDomain | None
    missing_values: dict[str, MissingValues] = field(default_factory=dict)
    factor_structure: FactorStructure | None = None
    converged: bool = True
    separating_terms: list[str] = field(default_factory=list)


class Model(Record):
    """`formula` is for display. `design` defines the model's columns."""

    model_type: ModelType
    formula: str
    design: Design
    family: Family
    predictor: Predictor
    covariance: Covariance | None
    statistics: Statistics
    diagnostics: Diagnostics
