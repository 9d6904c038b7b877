"""`statistics.tuning`: the hyperparameters of a model, and the search that chose them."""

from typing import Annotated, Literal

from msgspec import Meta, field

from hatmatrix.serialization.schema.base import (
    Count,
    Finite,
    Matrix,
    NonNegative,
    Positive,
    PositiveCount,
    Proportion,
    Record,
    SemiseparableMatrix,
    Vector,
)
from hatmatrix.serialization.schema.predictor import CoefficientPath

type Scores = Annotated[list[float], Meta(min_length=1)]
type StepwiseCriterion = Literal["aic", "bic", "f"]
type SubsetCriterion = Literal["aic", "bic", "cp", "adj_r_squared"]
type PenaltyRule = Literal["min", "1se"]
type SmoothnessCriterion = Literal["gcv", "loocv", "reml", "amise"]

#: The columns of the public tables `steps()` and `subsets()`, in the order of the records' fields.
STEP_COLUMNS = ("action", "term", "df", "rss", "aic", "bic", "statistic", "p_value")
SUBSET_COLUMNS = ("size", "terms", "rss", "adj_r_squared", "cp", "aic", "bic")


class CrossValidation(Record):
    """The mean squared error of each candidate, and its standard error."""

    errors: Scores
    std_errors: Scores


class Step(Record):
    """For a GLM, `rss` is the deviance and `f_statistic` may be a chi-square."""

    action: Literal["start", "add", "drop"]
    term: str
    df: Count
    rss: float
    aic: float
    bic: float
    f_statistic: float
    p_value: float


class StepwiseSearch(Record, tag="stepwise"):
    criterion: StepwiseCriterion
    steps: Annotated[list[Step], Meta(min_length=1)]


class Subset(Record):
    size: Count
    terms: list[str]
    rss: float
    adj_r_squared: float
    cp: float
    aic: float
    bic: float


class SubsetSearch(Record, tag="best_subsets"):
    criterion: SubsetCriterion
    selected_size: Count
    subsets: list[Subset]


class BoxCoxProfile(Record, tag="box_cox"):
    """The profile likelihood of the power, and its 95% interval."""

    powers: Vector
    log_likelihoods: Scores
    interval: tuple[float, float]
    log_jacobian: Finite


class BasisSizeSearch(Record, tag="basis_size"):
    """`sizes` are polynomial degrees or knot counts."""

    sizes: list[Count]
    cross_validation: CrossValidation


class Svd(Record, tag="svd"):
    """d, V and U'y of Z = U diag(d) V', where Z holds the centered columns at unit norm."""

    singular_values: list[Positive]
    right_vectors: Matrix
    projected_response: Vector


class Qr(Record, tag="qr"):
    """The triangular factor of [diag(d) V', U'y], from which the SVD is recomputed."""

    factor: SemiseparableMatrix
    rank: Count


class RidgeTuning(Record, tag="ridge"):
    """The means, of the slopes' columns and then the response, are `center + center_residual`.

    `minimum_rss` is that of least squares. A constant column has an infinite norm.
    """

    penalty: NonNegative
    rule: str | None
    penalties_by_rule: dict[str, float]
    total_weight: Positive
    center: Vector
    center_residual: Vector
    column_norms: list[Annotated[float, Meta(gt=0)]]
    decomposition: Svd | Qr
    minimum_rss: NonNegative


class ComponentTuning(Record, tag="principal_components"):
    component_count: PositiveCount
    cumulative_variance_proportions: Vector
    cross_validation: CrossValidation | None = None


class MixCandidate(Record):
    mix: Proportion
    penalties: list[NonNegative]
    nonzero_counts: list[Count]
    cross_validation: CrossValidation


class ElasticNetTuning(Record, tag="elastic_net"):
    penalty: NonNegative
    response_scale: Positive
    path: CoefficientPath
    rule: PenaltyRule | None = None
    candidates: list[MixCandidate] = field(default_factory=list)


class SmoothnessSearch(Record, tag="smoothness"):
    """The penalties, bandwidths or spans that were scanned."""

    criterion: SmoothnessCriterion
    values: list[Positive]
    scores: Scores
    effective_dfs: Scores


class SmoothingParameterSearch(Record, tag="smoothing_parameters"):
    """`hessian` is that of the criterion in the logarithms, with zeros for fixed parameters.
    `includes_theta` is true if the search also estimated the negative binomial's theta."""

    criterion: Literal["reml", "gcv"]
    hessian: Matrix
    includes_theta: bool = False


type RobustMethod = Literal["mm", "huber", "bisquare", "hampel"]


class RobustScale(Record, tag="robust_scale"):
    """`scale` is null if there are no residual degrees of freedom."""

    method: RobustMethod
    scale: NonNegative | None


type Tuning = (
    StepwiseSearch
    | SubsetSearch
    | BoxCoxProfile
    | BasisSizeSearch
    | RidgeTuning
    | ComponentTuning
    | ElasticNetTuning
    | RobustScale
    | SmoothnessSearch
    | SmoothingParameterSearch
)
