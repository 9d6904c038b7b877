"""The sufficient statistics of the residual diagnostics, computed in one pass."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.folds import assign_folds
from hatmatrix.core.types import EPSILON, Floats, Ints
from hatmatrix.inference import normality
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.solvers.least_squares import LeastSquaresSolution

EXTREME_ROW_COUNT = 10
RANKING_MEASURES = ("studentized", "cooks_distance", "leverage")
_RANK_TOLERANCE = 1e-9
_MAX_CANCELLATION = 1e3


class TestResult(NamedTuple):
    """`size` is an effect size, which does not depend on the number of rows."""

    statistic: float = math.nan
    p_value: float = math.nan
    df: int = 0
    size: float = math.nan


@dataclass(frozen=True, eq=False)
class DiagnosticPlan:
    """The statistics to compute. Fitted values are standardized by `center` and `scale`.

    The square of each of `squared_columns` is tested. `interactions` maps the first column of a
    factor, or a 0/1 column, to the numeric columns whose products with it are tested.
    """

    solution: LeastSquaresSolution
    count: int
    center: float
    scale: float
    squared_columns: Ints
    interactions: dict[int, list[int]]

    @property
    def df(self) -> int:
        return self.count - self.solution.rank

    def standardize_fitted(self, block: ResidualBlock) -> Floats:
        return (block.fitted - self.center) / self.scale

    def summarize_block(self, block: ResidualBlock) -> ResidualSummary:
        codes = {factor: _get_group_codes(block, factor) for factor in self.interactions}
        block = replace(block, rows=block.rows.densify_if_narrow())
        errors = block.errors / math.sqrt(self.solution.rss / self.count)
        squares, differences = errors * errors, errors[1:] - errors[:-1]
        fitted = self.standardize_fitted(block)
        sums = {
            "squares": squares.sum(),
            "fourth_powers": squares @ squares,
            "squared_differences": differences @ differences,
            "lagged_differences": differences[1:] @ differences[:-1],
            "fitted_increases": np.count_nonzero(fitted[1:] > fitted[:-1]),
            "fitted_decreases": np.count_nonzero(fitted[1:] < fitted[:-1]),
            "fitted_squares": fitted @ fitted,
            "saturated": np.count_nonzero(block.leverage == 1),
            **_count_response_types(block),
            **_compute_variance_sums(block, squares - 1, fitted),
            **self._compute_curvature_sums(block, errors, fitted),
            **{
                g: _compute_interaction_sums(block.rows, errors, *codes[g], x)
                for g, x in self.interactions.items()
            },
        }
        table = {"row": block.positions, **block.compute_outlier_measures(self.count)}
        extremes = {name: _select_extreme_rows(table, name) for name in RANKING_MEASURES}
        ends, sampled = np.concatenate([errors[:1], errors[-1:]]), self._sample_rows(block.ordinals)
        return ResidualSummary(
            self, sums, ends, extremes, errors[sampled], block.positions[sampled]
        )

    def _sample_rows(self, ordinals: Ints) -> Ints | slice:
        """The indices of a stratified sample: one random row from each run of consecutive rows."""
        stratum_size = -(-self.count // normality.MAX_VALUES)
        if stratum_size == 1 or not len(ordinals):
            return slice(None)
        starts = np.arange(
            ordinals[0] // stratum_size * stratum_size, ordinals[-1] + 1, stratum_size
        )
        selected = starts + -assign_folds(starts, stratum_size, 0) % stratum_size - ordinals[0]
        return selected[(selected >= 0) & (selected < len(ordinals))]

    def _compute_curvature_sums(
        self, block: ResidualBlock, errors: Floats, fitted: Floats
    ) -> dict[Any, Any]:
        rows = block.rows
        terms = np.empty((len(rows), 2 + len(self.squared_columns)), order="F")
        terms[:, 0] = fitted * fitted
        terms[:, 1] = terms[:, 0] * fitted
        for index, column in enumerate(
            np.searchsorted(rows.dense_columns, self.squared_columns), 2
        ):
            np.square(rows.dense[:, column], out=terms[:, index])
        terms = block.apply_sqrt_weights(terms)
        products = rows.transposed_dot(block.apply_sqrt_weights(terms))
        products[-1] = errors @ terms
        return {
            "curvature_products": products,
            "curvature_squares": np.vecdot(terms.T, terms.T),
            "curvature_cross": terms[:, 0] @ terms[:, 1],
        }


def _count_response_types(block: ResidualBlock) -> dict[str, int]:
    """Count the blocks with a response that is not a count, or not 0 or 1, and those with zeros."""
    for rows in (slice(8), slice(None)):  # the first rows identify most continuous responses
        y = block.fitted[rows] + block.residual[rows]
        if (np.abs(y - (counts := np.abs(np.rint(y)))) > 1e-11 * counts + 1e-12).any():
            return {"non_count": 1, "non_binary": 1, "has_zero": 0}
    return {
        "non_count": 0,
        "non_binary": int((counts > 1).any()),
        "has_zero": int(not counts.all()),
    }


def _compute_variance_sums(block: ResidualBlock, excess: Floats, fitted: Floats) -> dict[Any, Any]:
    """The sums for the unweighted regression of the squared errors on the columns."""
    rows, covariance_factor = block.rows, block.solution.shifted_covariance_factor
    unweighted = DesignBlock(rows.dense, rows.dense_columns, rows.categoricals, rows.width)
    squares = np.empty(rows.width)
    squares[rows.dense_columns] = np.einsum("ij,ij->j", rows.dense, rows.dense)
    for categorical in rows.categoricals:
        squares[categorical.columns] = categorical.sum_by_level(
            None if categorical.values is None else categorical.values**2
        )
    sums = {
        "variance_columns": unweighted.transposed_dot(np.array([np.ones(len(rows)), excess]).T)[
            :-1
        ],
        "variance_squares": squares[:-1],
        "variance_fitted": fitted @ excess,
    }
    if rows.weights is None or not len(rows):
        return sums
    # Factors are cheaper to sum as codes, unless columns cancel, as in x:g with a large x.
    norms = np.sqrt(squares[:-1] * rows.weights.mean())
    if (
        rows.categoricals
        and (norms @ np.abs(covariance_factor)).max(initial=0.0) < _MAX_CANCELLATION
    ):
        return sums | {"unweighted_gram": unweighted.compute_gram()[:-1, :-1]}
    bases = (part.dot(covariance_factor) for _, part in block.iterate_parts())
    return sums | {"basis_gram": sum(basis.T @ basis for basis in bases)}


def _get_group_codes(block: ResidualBlock, factor: int) -> tuple[Any, int]:
    """The level codes and the column count of the grouping that starts at column `factor`."""
    rows = block.rows
    if categorical := next(
        (categorical for categorical in rows.categoricals if categorical.columns[0] == factor), None
    ):
        return categorical.codes, len(categorical.columns)
    shifted = rows.dense[:, np.searchsorted(rows.dense_columns, factor)]
    return shifted + block.solution.shift[factor] > 0.5, 1


def _compute_interaction_sums(
    rows: DesignBlock, errors: Floats, codes: Any, count: int, columns: list[int]
) -> Floats:
    """Within each level but the first, the products of [X errors] with some of the columns."""
    order = np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")
    ends = np.bincount(codes, minlength=count + 1).cumsum().tolist()
    indices, sums = np.searchsorted(rows.dense_columns, columns), []
    for begin, end in itertools.pairwise(ends):
        level = rows.take(level_rows := order[begin:end])
        x = level.dense[:, indices]
        sqrt_weights = None if level.weights is None else np.sqrt(level.weights)[:, None]
        x = x if sqrt_weights is None else x * sqrt_weights
        sums.append(level.transposed_dot(x if sqrt_weights is None else x * sqrt_weights))
        sums[-1][-1] = errors[level_rows] @ x
    return np.array(sums)


def _select_extreme_rows(table: dict[str, Any], name: str) -> dict[str, Any]:
    """The rows with the largest absolute values in column `name`. Ties keep the row order."""
    magnitudes = np.fmax(np.abs(table[name]), -1.0)
    if len(magnitudes) > 20 * EXTREME_ROW_COUNT:
        rows = np.flatnonzero(
            magnitudes >= np.partition(magnitudes, -EXTREME_ROW_COUNT)[-EXTREME_ROW_COUNT]
        )
        rows = rows[(-magnitudes[rows]).argsort(kind="stable")[:EXTREME_ROW_COUNT]]
    else:
        rows = (-magnitudes).argsort(kind="stable")[:EXTREME_ROW_COUNT]
    return {key: column[rows] for key, column in table.items()}


@dataclass(frozen=True, eq=False)
class ResidualSummary:
    """Sums over errors scaled to a mean square of 1; the first and last error; the extreme rows by
    each of `RANKING_MEASURES`; and the errors and positions of a sample of up to 5,000 rows."""

    plan: DiagnosticPlan
    sums: dict[Any, Any]
    boundary_errors: Floats
    extremes: dict[str, dict[str, Any]]
    sampled_errors: Floats
    sampled_positions: Ints

    def merge(self, other: ResidualSummary) -> ResidualSummary:
        if not len(self.boundary_errors) or not len(other.boundary_errors):
            return self if len(self.boundary_errors) else other
        names = self.sums | other.sums
        sums = {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in names}
        sums["squared_differences"] += (other.boundary_errors[0] - self.boundary_errors[1]) ** 2
        extremes = {}
        for name, table in self.extremes.items():
            joined = {key: np.concatenate((table[key], other.extremes[name][key])) for key in table}
            extremes[name] = _select_extreme_rows(joined, name)
        ends = np.array([self.boundary_errors[0], other.boundary_errors[1]])
        sampled = (
            np.append(self.sampled_errors, other.sampled_errors),
            np.append(self.sampled_positions, other.sampled_positions),
        )
        return ResidualSummary(self.plan, sums, ends, extremes, *sampled)

    @property
    def durbin_watson(self) -> float:
        return float(self.sums["squared_differences"] / self.sums["squares"])

    def test_breusch_pagan(self) -> TestResult:
        """Koenker's form. Its size is the SD of the fitted variances over their mean."""
        n, covariance_factor = self.plan.count, self.plan.solution.shifted_covariance_factor
        projected, gram = (
            covariance_factor.T @ self.sums["variance_columns"],
            self.sums.get("basis_gram"),
        )
        if "unweighted_gram" in self.sums:
            gram = covariance_factor.T @ self.sums["unweighted_gram"] @ covariance_factor + (
                0 if gram is None else gram
            )
        magnitude: Any = len(projected)
        if gram is not None:
            projected, magnitude = _whiten_products(gram, projected, gram.diagonal())
        ones, excess = projected.T
        explained, df = excess @ excess, int(magnitude) - 1
        if (
            remaining := n - ones @ ones
        ) > _RANK_TOLERANCE * n:  # the columns do not span the constant
            explained, df = explained + (ones @ excess) ** 2 / remaining, df + 1
        variance = self.sums["fourth_powers"] / n - 1
        if df < 1 or variance < _RANK_TOLERANCE:
            return TestResult()
        magnitude = math.sqrt(max(explained - df * variance, 0.0) / n)
        statistic = float(explained / variance)
        return TestResult(statistic, float(special.chdtrc(df, statistic)), df, magnitude)

    def compute_variance_trends(self) -> Floats:
        """For each column, a multiple of its correlation with the squared errors."""
        totals, products = self.sums["variance_columns"].T
        squares = self.sums["variance_squares"]
        centered = squares - totals**2 / self.plan.count
        return products / np.sqrt(np.where(centered > _RANK_TOLERANCE * squares, centered, np.inf))

    def test_reset(self) -> TestResult:
        """Ramsey's test: the squares and cubes of the fitted values as further columns."""
        squares, cross = self.sums["curvature_squares"], self.sums["curvature_cross"]
        gram = np.array([[[squares[0], cross], [cross, squares[1]]]])
        # Fitted values are y - residual, so their rounding error is correlated with the residuals.
        # It must not count as a direction of its own where the fitted values are constant.
        rounding = 100 * EPSILON * (1 + abs(self.plan.center) / self.plan.scale)
        noise = self.plan.count * rounding**2
        tolerance = max(_RANK_TOLERANCE, noise / (self.sums["fitted_squares"] + noise) * 10)
        return self._test_added_columns(
            gram, self.sums["curvature_products"][None, :, :2], tolerance
        )[0]

    def test_squares(self) -> list[TestResult]:
        """The test of adding each planned square."""
        squares, products = (
            self.sums["curvature_squares"][2:],
            self.sums["curvature_products"].T[2:],
        )
        return self._test_added_columns(squares[:, None, None], products[:, :, None])

    def test_interactions(self) -> dict[tuple[int, int], TestResult]:
        """The test of adding each planned product of a column and a factor."""
        results: dict[tuple[int, int], TestResult] = {}
        for factor, columns in self.plan.interactions.items():
            sums = self.sums[factor].T
            squares = sums[np.arange(len(columns)), columns]
            tests = self._test_added_columns(squares[:, None] * np.eye(sums.shape[2]), sums)
            results |= {(x, factor): test for x, test in zip(columns, tests, strict=True)}
        return results

    def _test_added_columns(
        self, grams: Floats, products: Floats, tolerance: float = _RANK_TOLERANCE
    ) -> list[TestResult]:
        """The F test of adding each set of columns, from its Gram matrix and its products with
        [X errors]. Its size is the proportion of the RSS that the set explains."""
        projections = np.tensordot(
            products[:, :-1], self.plan.solution.shifted_covariance_factor, (1, 0)
        )
        residualized, squares = grams - projections @ projections.mT, grams.diagonal(0, 1, 2)
        effects, dfs = _whiten_products(residualized, products[:, -1, :, None], squares, tolerance)
        proportions = np.minimum((effects * effects).sum(axis=(1, 2)) / self.plan.count, 1.0)
        return list(map(self._compute_f_test, proportions.tolist(), dfs.tolist(), strict=False))

    def _compute_f_test(self, proportion: float, df: int) -> TestResult:
        if df < 1 or (df_residual := self.plan.df - df) < 1:
            return TestResult()
        statistic = (
            proportion / df / ((1 - proportion) / df_residual) if proportion < 1 else math.inf
        )
        return TestResult(statistic, compute_f_p_value(statistic, df, df_residual), df, proportion)

    def compute_outlier_p_values(self) -> Floats:
        """Bonferroni p-values of the rows with the largest studentized residuals."""
        test_count = self.plan.count - self.sums["saturated"]
        t = np.abs(self.extremes["studentized"]["studentized"])
        return np.minimum(2 * test_count * special.stdtr(self.plan.df - 1, -t), 1.0)


def _whiten_products(
    gram: Floats, products: Floats, squares: Floats, tolerance: float = _RANK_TOLERANCE
) -> tuple[Floats, Any]:
    """Convert products with some columns to products with an orthonormal basis, and get its rank.

    Directions below `tolerance`, relative to the columns' original `squares`, get zeros.
    """
    scale = np.sqrt(np.where(squares > 0, squares, np.inf))[..., None]
    values, vectors = np.linalg.eigh(gram / scale / scale.mT)
    is_nonzero = values > tolerance
    norms = np.sqrt(np.where(is_nonzero, values, np.inf))[..., None]
    return vectors.mT @ (products / scale) / norms, is_nonzero.sum(axis=-1)
