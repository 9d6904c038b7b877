"""The result of the lasso or elastic net at one penalty."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.frames import is_sparse
from hatmatrix.data.types import DataFrame, TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.models.capabilities import COEFFICIENTS, NotApplicableError
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.fit import Fit
from hatmatrix.models.predictor import LinkEstimate
from hatmatrix.models.shrinkage.penalty_path import CoefficientPath, PenaltyPath
from hatmatrix.models.shrinkage.predictor import (
    ShrinkagePredictor,
    describe_family,
    is_least_squares,
)
from hatmatrix.models.shrinkage.sparse_rows import SparseRows, predict_sparse
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.elastic_net.path import PenaltySearch
lazy from hatmatrix.reporting.paths import plot_cv_error, plot_mix_error

_RULE_DESCRIPTIONS = {
    "min": "the least cross-validated error",
    "1se": "the largest within one standard error of the least cross-validated error",
}


@dataclass(frozen=True, eq=False)
class Tuning:
    """The cross-validation of each mix, the counts of non-zeros, and the rule that was applied."""

    mixes: Floats
    search: PenaltySearch
    nonzero: Ints
    rule: str | None


@dataclass(frozen=True, eq=False, kw_only=True)
class ElasticNetPredictor(ShrinkagePredictor):
    """`prediction_variance` is that of a prediction error at weight 1, on `interval_df`.

    It is a multiple of the variance function. For a family, `solution.rss` is the deviance.
    """

    errors: FamilyErrors
    prediction_variance: float
    interval_df: float
    sparse_rows: SparseRows | None = None

    def compute_eta(self, batch: Batch) -> Floats:
        if self.sparse_rows and self.sparse_rows.covers(batch):
            return self.sparse_rows.compute_eta(batch, self.coef)
        return super().compute_eta(batch)

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        raise HatmatrixError(
            "Selecting and shrinking leave no valid confidence interval for the mean. "
            'Use kind="prediction", or ridge for a Gaussian response.'
        )

    def compute_intervals(
        self, batch: Batch, kind: str, level: float, weights: Floats | float
    ) -> Table:
        if kind != "prediction":
            return super().compute_intervals(batch, kind, level, weights)
        if self.sparse_rows and self.sparse_rows.covers(batch):
            raise HatmatrixError("After a fit to a sparse X, give intervals some dense rows.")
        fitted, distribution = self.predict_block(batch), self.errors.distribution
        variance, excess = self.prediction_variance, np.zeros(len(fitted))
        if distribution.has_fixed_dispersion:  # any excess is uncertainty about the mean
            variance, excess = 1.0, np.fmax(variance - 1, 0) * distribution.compute_variance(fitted)
        df = math.inf if distribution.has_fixed_dispersion else self.interval_df
        lower, upper = self.errors.compute_prediction_limits(
            fitted, np.sqrt(excess / weights), weights, math.sqrt(variance), df, level
        )
        std_error = np.full(len(fitted), np.nan)
        return {"fitted": fitted, "std_error": std_error, "lower": lower, "upper": upper}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ElasticNetFit(Fit):
    """The lasso or the elastic net. `scale_y` is the standard deviation of the response."""

    capabilities = frozenset({COEFFICIENTS})

    predictor: ElasticNetPredictor
    coefficient_path: CoefficientPath
    penalty: float
    scale_y: float
    tuning: Tuning | None
    input_notes: tuple[Note, ...] = ()

    @property
    def family(self) -> str:
        """The name of the family."""
        return self.coefficient_path.family.distribution.name

    @property
    def k(self) -> float:
        """The penalty, under the name that `ridge` gives it."""
        return self.penalty

    @property
    def mix(self) -> float:
        return self.coefficient_path.mix

    @property
    def optimality(self) -> float:
        """The largest KKT violation of any solution, relative to the largest useful penalty."""
        return self.coefficient_path.solutions.optimality

    @property
    def path(self) -> PenaltyPath:
        """The solutions at every penalty that was tried, for the chosen mix."""
        errors, rows = self.predictor.errors, self.predictor.sparse_rows
        return PenaltyPath(
            design=self.design,
            predictor=self.coefficient_path.build_predictor(self.design, errors, rows),
            training=self.training,
            frame=self.frame,
            coefficient_path=self.coefficient_path,
        )

    def cv(self) -> DataFrame:
        """The cross-validated mean squared error, or mean deviance, of each mix and penalty.

        >>> hm.lasso("y ~ .", "examples/cement.csv").cv().columns
        ['mix', 'penalty', 'error', 'std_error', 'nonzero']
        """
        if self.tuning is None:
            raise HatmatrixError('This fit was not cross-validated. Use penalty="min" or "1se".')
        search = self.tuning.search
        return self.convert_table(
            {
                "mix": np.repeat(self.tuning.mixes, search.penalties.shape[1]),
                "penalty": search.penalties.ravel(),
                "error": search.scores.error.ravel(),
                "std_error": search.scores.std_error.ravel(),
                "nonzero": self.tuning.nonzero.ravel(),
            }
        )

    @property
    def sklearn_parameters(self) -> dict[str, float]:
        """What scikit-learn's `ElasticNet` needs to give this fit, after a `StandardScaler`.

        >>> fit = hm.elastic_net("y ~ .", "examples/cement.csv", penalty=1, mix=0.5)
        >>> {name: round(value, 4) for name, value in fit.sklearn_parameters.items()}
        {'alpha': 0.5346, 'l1_ratio': 0.9353}
        """
        self._require_plain_penalty("sklearn_parameters")
        total_weight = self.mix + (1 - self.mix) / self.scale_y
        return {"alpha": self.penalty * total_weight, "l1_ratio": self.mix / total_weight}

    @property
    def textbook_parameters(self) -> dict[str, float]:
        """L and a of `RSS + L a |b|_1 + L (1 - a) |b|^2`, on standardised columns.

        >>> hm.lasso("y ~ .", "examples/cement.csv", penalty=1).textbook_parameters
        {'L': 26.0, 'a': 1.0}
        """
        self._require_plain_penalty("textbook_parameters")
        total_weight = 2 * self.mix + (1 - self.mix) / self.scale_y
        return {"L": self.n * self.penalty * total_weight, "a": 2 * self.mix / total_weight}

    @property
    def _is_least_squares(self) -> bool:
        return is_least_squares(self.coefficient_path.family)

    def _require_plain_penalty(self, name: str) -> None:
        if self.coefficient_path.group_count or not self._is_least_squares:
            raise NotApplicableError(f"{name} needs a Gaussian fit without groups.")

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
        """The fitted mean for each row of `new`, which may be sparse, or else of the rows used.

        >>> hm.lasso("dist ~ speed", "examples/cars.csv", penalty=1).predict({"speed": [10]}).shape
        (1,)
        """
        if is_sparse(new) and not derivative:
            return predict_sparse(self, self.coef, new, scale, mean)
        return super().predict(new, scale=scale, mean=mean, weights=weights, derivative=derivative)

    def get_coefficients(self) -> Floats:
        return self.predictor.coef

    def compute_domain(self) -> TrainingDomain:
        rows = self.predictor.sparse_rows
        return rows.compute_domain(self) if rows else super().compute_domain()

    def detach_rows(self) -> Self:
        return replace(super().detach_rows(), predictor=replace(self.predictor, sparse_rows=None))

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        return {"term": self.design.names, "estimate": self.coef}

    def compute_statistics(self) -> dict[str, Any]:
        statistics, predictor = self.predictor.compute_statistics(), self.predictor
        if not self._is_least_squares:
            del statistics["sigma"], statistics["r_squared"]
            deviance, null = predictor.solution.rss, predictor.null_deviance
            statistics |= {"deviance": deviance, "null_deviance": null}
            statistics["deviance_explained"] = 1 - deviance / null if null else math.nan
        return statistics | {
            "penalty": self.penalty,
            "mix": self.mix,
            "optimality": self.optimality,
        }

    def collect_notes(self) -> list[Note]:
        notes = [
            *self.input_notes,
            *self.predictor.list_notes(self.design),
            *self.coefficient_path.list_notes(),
        ]
        tuning = self.tuning
        if tuning is None or not self.predictor.null_deviance:
            return notes
        search, row = tuning.search, tuning.search.get_scores(tuning.search.best_row)
        smallest = search.penalties[search.best_row, -1]
        if len(row.error) > 1 and search.is_at_lower_edge and smallest > 0:
            model = "ols" if self._is_least_squares else "glm"
            alternative = (
                model if len(self.coefficient_path.column_scales) < self.n else "penalties"
            )
            notes.append(
                Note("shrinkage.smallest_penalty", penalty=smallest, alternative=alternative)
            )
        elif len(row.error) > 1 and row.best == 0:
            first, second = tuning.nonzero[search.best_row, :2]
            notes.append(Note("shrinkage.largest_penalty", has_slopes=first == second > 0))
        if count := np.count_nonzero(np.isinf(row.error)):
            notes.append(Note("shrinkage.infeasible_means", count=count))
        limit = row.error[row.best] + row.std_error[row.best]
        tied = tuning.mixes[search.scores.error.min(axis=1) <= limit]
        if len(tied) > 1:
            counts = {"count": len(tied), "total": len(tuning.mixes)}
            notes.append(Note("shrinkage.tied_mixes", **counts, low=tied.min(), high=tied.max()))
        return notes

    def build_sections(self) -> list[Section]:
        support, path = np.flatnonzero(self.coef), self.coefficient_path
        table = {
            "term": [self.design.names[index] for index in support],
            "estimate": self.coef[support],
        }
        rule = self.tuning and self.tuning.rule
        groups = f" in {path.group_count:,} groups" * bool(path.group_count)
        lines = [
            *describe_family(path.family, self.design),
            f"{np.count_nonzero(self.coef[self.design.intercept :]):,} of "
            f"{len(path.column_scales):,} slopes{groups} are not zero. "
            f"Optimality conditions hold to {max(self.optimality, 1e-9):.0e}.",
            f"Mix {self.mix:g}, penalty {format_number(self.penalty)}"
            + (f" ({_RULE_DESCRIPTIONS[rule]})." if rule else "."),
        ]
        if self._is_least_squares and not groups:
            sklearn, textbook = self.sklearn_parameters, self.textbook_parameters
            lines.append(
                f"On standardised columns that is scikit-learn's alpha "
                f"{format_number(sklearn['alpha'], 7)} and "
                f"l1_ratio {format_number(sklearn['l1_ratio'], 7)}, or the textbook's "
                f"L {format_number(textbook['L'], 7)} and a {format_number(textbook['a'], 7)}."
            )
        return [Section(table=table if len(support) else None, lines=lines)]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        tuning, marks = self.tuning, {"given": self.penalty}
        plots: dict[str, Callable[[], Figure]] = {}
        loss = "mean squared error" if self._is_least_squares else "mean deviance"
        if tuning and tuning.rule:
            row, penalties = (
                tuning.search.get_scores(tuning.search.best_row),
                self.coefficient_path.solutions.penalties,
            )
            marks = {"min": penalties[row.best], "1se": penalties[row.within_one_error]}
            plots["cv"] = lambda: plot_cv_error(
                penalties, row.error, row.std_error, self.path.nonzero, marks, loss
            )
        plots["path"] = lambda: self.coefficient_path.plot_coefficients(self.design, marks)
        if tuning and len(tuning.mixes) > 1:
            scores = tuning.search.scores
            best = np.arange(len(tuning.mixes)), scores.error.argmin(axis=1)
            plots["mix"] = lambda: plot_mix_error(
                tuning.mixes, scores.error[best], scores.std_error[best], self.mix, loss
            )
        return plots | super().list_plots()
