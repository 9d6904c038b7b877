"""The whole path of the lasso or elastic net, with no choice made along it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.frames import is_sparse
from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError, check_keywords, check_number
from hatmatrix.families.family import Family
from hatmatrix.models.capabilities import COEFFICIENTS
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.fit import Fit
from hatmatrix.models.predictor import LinkEstimate, Predictor
from hatmatrix.models.shrinkage.elastic_net_input import ElasticNetInput, read_input, resolve_family
from hatmatrix.models.shrinkage.penalty_options import Groups, PenaltyFactors, check_penalties
from hatmatrix.models.shrinkage.predictor import describe_family, is_least_squares
from hatmatrix.models.shrinkage.sparse_rows import SparseRows, predict_sparse
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table
from hatmatrix.runtime.threads import use_single_blas_thread
from hatmatrix.solvers.elastic_net.path import PathSolutions, build_default_penalties, solve_path
from hatmatrix.solvers.elastic_net.penalty import KKT_TOLERANCE
from hatmatrix.solvers.elastic_net.problems import Problem
from hatmatrix.solvers.least_squares import LeastSquaresSolution, solve_moments
lazy from hatmatrix.reporting.paths import plot_path

_NO_SINGLE_FIT = "A path has no single fit. Choose one with lasso or elastic_net."


@dataclass(frozen=True, eq=False)
class CoefficientPath:
    """The solutions for one `mix`. `column_scales` holds the columns' standard deviations.

    `group_count` is 0 if the penalty has no groups.
    """

    mix: float
    solutions: PathSolutions
    column_scales: Floats
    family: Family
    group_count: int

    def build_predictor(
        self, design: Design, errors: ErrorStructure, sparse_rows: SparseRows | None = None
    ) -> PathPredictor:
        coef = self.solutions.coef[:, 1 - design.intercept :]
        return PathPredictor(
            errors=errors, link=self.family.link, coef=coef, sparse_rows=sparse_rows
        )

    def list_notes(self) -> list[Note]:
        if self.solutions.optimality <= KKT_TOLERANCE:
            return []
        return [Note("shrinkage.not_optimal", violation=self.solutions.optimality)]

    def plot_coefficients(self, design: Design, marks: Mapping[str, float]) -> Figure:
        scales = np.where(np.isinf(self.column_scales), 0, self.column_scales)
        standardized = np.nan_to_num(self.solutions.coef[:, 1:] * scales)
        names = design.names[design.intercept :]
        return plot_path(self.solutions.penalties, standardized, names, marks)


@dataclass(frozen=True, eq=False, kw_only=True)
class PathPredictor(Predictor):
    """`coef` has a row per penalty, and predictions have a column per penalty."""

    coef: Floats
    sparse_rows: SparseRows | None = None

    def compute_eta(self, batch: Batch) -> Floats:
        if self.sparse_rows and self.sparse_rows.covers(batch):
            return self.sparse_rows.compute_eta(batch, self.coef)
        eta = batch.dot(np.nan_to_num(self.coef).T)
        return eta if batch.offset is None else eta + batch.offset[:, None]

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        raise HatmatrixError(f"There are no intervals. {_NO_SINGLE_FIT}")

    def get_error_scale(self) -> tuple[float, float]:
        raise HatmatrixError(_NO_SINGLE_FIT)

    def compute_observations(self, batch: Batch) -> Table:
        raise HatmatrixError(_NO_SINGLE_FIT)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PenaltyPath(Fit):
    """Solutions at decreasing penalties. `coef` is read-only and has a row per penalty."""

    capabilities = frozenset({COEFFICIENTS})

    title: str = "Penalty path"
    predictor: PathPredictor
    coefficient_path: CoefficientPath

    @property
    def penalties(self) -> Floats:
        return self.coefficient_path.solutions.penalties.copy()

    @property
    def mix(self) -> float:
        return self.coefficient_path.mix

    @property
    def optimality(self) -> float:
        """The largest KKT violation of any solution, relative to the largest useful penalty."""
        return self.coefficient_path.solutions.optimality

    @property
    def nonzero(self) -> Ints:
        """The number of nonzero slopes at each penalty."""
        return np.count_nonzero(self.coefficient_path.solutions.coef[:, 1:], axis=1)

    @check_keywords
    def predict(
        self,
        new: TableLike | None = None,
        *,
        scale: str | None = None,
        mean: bool = False,
        weights: Weights = None,
        derivative: int = 0,
    ) -> Floats:
        """The fitted mean for each row of `new`, which may be sparse, with a column per penalty.

        >>> hm.penalty_path("dist ~ speed", "examples/cars.csv").predict({"speed": [10, 20]}).shape
        (2, 100)
        """
        if is_sparse(new) and not derivative:
            return predict_sparse(self, self.coef, new, scale, mean)
        return super().predict(new, scale=scale, mean=mean, weights=weights, derivative=derivative)

    def get_coefficients(self) -> Floats:
        view = self.predictor.coef.view()
        view.flags.writeable = False
        return view

    def compute_domain(self) -> TrainingDomain:
        rows = self.predictor.sparse_rows
        return rows.compute_domain(self) if rows else super().compute_domain()

    def detach_rows(self) -> Self:
        return replace(super().detach_rows(), predictor=replace(self.predictor, sparse_rows=None))

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        """Return the nonzero coefficients, as rows of `penalty, term, estimate`."""
        rows, columns = np.nonzero(self.coef)
        return {
            "penalty": self.penalties[rows],
            "term": [self.design.names[column] for column in columns],
            "estimate": self.coef[rows, columns],
        }

    def collect_notes(self) -> list[Note]:
        return self.coefficient_path.list_notes()

    def compute_statistics(self) -> dict[str, Any]:
        return {"mix": self.mix, "optimality": self.optimality}

    def build_sections(self) -> list[Section]:
        """The first penalty at which each column is in the model."""
        active = self.coefficient_path.solutions.coef[:, 1:] != 0
        entered = np.flatnonzero(active.any(axis=0))
        rows = active[:, entered].argmax(axis=0)
        order = np.argsort(rows, kind="stable")
        names = [self.design.names[index + self.design.intercept] for index in entered[order]]
        table = {"term": names, "enters_at": self.penalties[rows[order]]}
        line = (
            f"{len(active):,} penalties from {format_number(self.penalties[0])} to "
            f"{format_number(self.penalties[-1])}, with mix {self.mix:g}."
        )
        return [
            Section(
                table=table if names else None,
                lines=[*describe_family(self.coefficient_path.family, self.design), line],
            )
        ]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return {"path": lambda: self.coefficient_path.plot_coefficients(self.design, {})}


def follow_path(
    inputs: ElasticNetInput, problem: Problem, mix: float, penalties: Floats
) -> tuple[CoefficientPath, LeastSquaresSolution | None]:
    """Return the path, and the least-squares solution if it ends at penalty 0."""
    least_squares = None
    if penalties[-1] == 0:
        if len(inputs.design.names) > inputs.frame.n:
            raise HatmatrixError("With more columns than rows, penalty 0 has no unique solution.")
        if inputs.sparse is None and is_least_squares(inputs.family):
            least_squares = solve_moments(inputs.frame.compute_moments())
    solutions = solve_path(problem, mix, penalties)
    if problem.is_separated:
        raise HatmatrixError(
            "The unpenalised columns separate the response, so some coefficients are infinite. "
            "Use a penalty and penalty_factors above 0, or glm(firth=True)."
        )
    if least_squares:
        exact = np.where(least_squares.aliased, np.nan, least_squares.coef)
        solutions.coef[-1, -len(exact) :] = exact
    path = CoefficientPath(mix, solutions, problem.scale, inputs.family, inputs.group_count)
    return path, least_squares


@check_keywords
def penalty_path(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    mix: float = 1.0,
    penalties: ArrayLike | None = None,
    penalty_factors: PenaltyFactors = None,
    groups: Groups = None,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> PenaltyPath:
    """Solve the lasso or elastic net at a whole range of penalties, without cross-validation.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X, which may be sparse.
    data
        A table or the path of a file, or the vector y.
    family
        "gaussian", "binomial", "poisson", "gamma", "tweedie" or "inverse_gaussian". The response
        is given as to `glm`.
    link
        The link function. Each family has the default that it has in `glm`.
    power
        For the Tweedie family, whose variance is proportional to mean^power.
    mix
        The lasso's proportion of the penalty, from 0 (ridge) to 1.
    penalties
        The penalties to solve at. By default 100, down from where the first column enters.
    penalty_factors
        Multiples of the penalty by term, or an array with one per column. 0 means unpenalised.
    groups
        "terms", or a label for each column. The columns of a group enter the model together.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Returns
    -------
    PenaltyPath
        `coef` has a row per penalty.

    Raises
    ------
    HatmatrixError
        If the response is invalid for `family`, or the unpenalised columns separate it.

    Examples
    --------
    >>> hm.penalty_path("y ~ .", "examples/cement.csv").coef.shape
    (100, 5)
    """
    mix = check_number("mix", mix, 0, 1)
    grid = None if penalties is None else check_penalties(penalties)
    with use_single_blas_thread():
        inputs = read_input(
            formula,
            data,
            family=resolve_family(family, link, power),
            penalty_factors=penalty_factors,
            groups=groups,
            weights=weights,
            missing=missing,
            intercept=intercept,
        )
        problem = inputs.splits.build_full_problem()
        if grid is None:
            grid = build_default_penalties(problem, [mix], inputs.is_wide)[0]
        path = follow_path(inputs, problem, mix, grid)[0]
    return PenaltyPath(
        design=inputs.design,
        predictor=path.build_predictor(inputs.design, inputs.errors, inputs.sparse_rows),
        training=inputs.summarize_rows(),
        frame=inputs.frame,
        coefficient_path=path,
    )
