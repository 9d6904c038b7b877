"""Ridge regression."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, Folds, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_count, check_keywords, check_number
from hatmatrix.models.capabilities import COEFFICIENTS
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.ols import compute_determined_moments
from hatmatrix.models.shrinkage.elastic_net import fit_penalized
from hatmatrix.models.shrinkage.elastic_net_fit import ElasticNetFit
from hatmatrix.models.shrinkage.elastic_net_input import resolve_family
from hatmatrix.models.shrinkage.penalty_options import PenaltyFactors
from hatmatrix.models.shrinkage.predictor import check_rule_or_number, is_least_squares
from hatmatrix.models.shrinkage.spectral import (
    FoldScatters,
    SpectralPredictor,
    build_spectral_predictor,
)
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers import ridge_rules
from hatmatrix.solvers.cross_validation import summarize_folds
from hatmatrix.solvers.least_squares import solve_moments
from hatmatrix.solvers.spectral import Spectrum
lazy from hatmatrix.reporting.paths import plot_trace

RULES = ("gcv", "loocv", "cv", "trace", "rss", "vif", "hoerl-kennard", "hkb", "hk1970")


@dataclass(frozen=True, eq=False)
class _RuleEvaluator:
    """Computes each rule's k. Only "loocv" and "cv" read the rows again."""

    frame: ModelFrame
    spectrum: Spectrum
    scatters: Callable[[], FoldScatters]
    rss_ratio: float
    max_vif: float

    def select_k(self, rule: str) -> float:
        """NaN if the rule needs a residual variance, and least squares leaves none."""
        spectrum, grid = self.spectrum, ridge_rules.build_k_grid(self.spectrum)
        if rule in ("gcv", "loocv", "cv"):
            return ridge_rules.minimize_error(self._make_error_function(rule), grid)
        if rule == "trace":
            return ridge_rules.find_stable_trace_k(spectrum, grid)
        if rule == "vif":
            return ridge_rules.find_vif_limit_k(spectrum, self.max_vif, grid)
        if rule == "rss" and spectrum.total_df > spectrum.rank:
            return ridge_rules.find_rss_limit_k(spectrum, self.rss_ratio, grid)
        return ridge_rules.compute_closed_form_ks(spectrum).get(rule, math.nan)

    def _make_error_function(self, rule: str) -> Callable[[Floats], Floats]:
        if rule == "gcv":
            return functools.partial(ridge_rules.compute_gcv, self.spectrum)
        if rule == "loocv":
            dense_at = self.frame.design.layout.dense_indices
            return functools.partial(ridge_rules.compute_loocv, self.spectrum, self.frame, dense_at)
        scatters = self.scatters()
        folds, weights = scatters.project_test_folds(), scatters.fold_weights
        return lambda ks: (
            summarize_folds([fold.compute_ridge_errors(ks) for fold in folds], weights).error
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RidgeFit(Fit):
    """`rule` chose `k`, unless it was given. Other rules' values are computed on demand."""

    capabilities = frozenset({COEFFICIENTS})

    title: str = "Ridge"
    predictor: SpectralPredictor
    k: float
    rule: str | None
    spectrum: Spectrum
    known_rules: dict[str, float]
    rule_evaluator: _RuleEvaluator | None = None

    def rules(self) -> DataFrame:
        """The k that each rule chooses, with the degrees of freedom and RSS that it gives.

        >>> rules = hm.ridge("y ~ .", "examples/cement.csv").rules()
        >>> round(dict(zip(rules["rule"], rules["k"]))["hkb"], 6)
        0.013076
        """
        ks = np.array(list(self._rules.values()))
        filter_factors = self.spectrum.compute_ridge_factors(ks)
        table = {
            "k": ks,
            "df": filter_factors.sum(axis=1),
            "rss": self.spectrum.compute_rss(filter_factors),
        }
        return self.convert_table({"rule": list(self._rules), **table})

    @check_keywords
    def trace(self, ks: ArrayLike | None = None) -> DataFrame:
        """The ridge trace: a row per k, and a column of standardised coefficients per predictor.

        >>> hm.ridge("y ~ .", "examples/cement.csv").trace([0, 0.1]).columns
        ['k', 'x1', 'x2', 'x3', 'x4']
        """
        if ks is None:
            ks = ridge_rules.build_k_grid(self.spectrum)
        ks = np.array([check_number("Each of ks", k) for k in np.ravel(ks).tolist()])
        names = ["(k)" if name == "k" else name for name in self._predictors]
        return self.convert_table(
            {"k": ks, **dict(zip(names, self._compute_standardized_coef(ks).T, strict=True))}
        )

    @property
    def _predictors(self) -> list[str]:
        return self.design.names[self.design.intercept :]

    def _compute_standardized_coef(self, ks: Floats) -> Floats:
        return self.spectrum.compute_standardized_coef(self.spectrum.compute_ridge_factors(ks)) / (
            math.sqrt(self.predictor.null_deviance) or 1
        )

    @functools.cached_property
    def _rules(self) -> dict[str, float]:
        known, evaluator = self.known_rules, self.rule_evaluator
        if evaluator is None:
            return known
        return {rule: known[rule] if rule in known else evaluator.select_k(rule) for rule in RULES}

    def detach_rows(self) -> Self:
        rules = self.compute_if_available(lambda: self._rules)
        if rules is None and (evaluator := self.rule_evaluator):
            rules = {
                rule: math.nan if rule in ("loocv", "cv") else evaluator.select_k(rule)
                for rule in RULES
            }
            rules |= self.known_rules
        spectrum = self.spectrum.materialize_vectors()
        return replace(
            super().detach_rows(),
            predictor=self.predictor.materialize_covariance(),
            spectrum=spectrum,
            known_rules=rules or {},
            rule_evaluator=None,
        )

    def get_coefficients(self) -> Floats:
        return self.predictor.coef

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        return self.predictor.tabulate_coefficients(self.design.names, level)

    def compute_statistics(self) -> dict[str, Any]:
        return self.predictor.compute_statistics() | {"k": self.k}

    def collect_notes(self) -> list[Note]:
        notes, grid = (
            self.predictor.list_notes(self.design),
            ridge_rules.build_k_grid(self.spectrum),
        )
        if self.rule and self.predictor.null_deviance and self.k in (grid[0], grid[-1]):
            code = "shrinkage.smallest_k" if self.k == grid[0] else "shrinkage.largest_k"
            notes.append(Note(code, rule=self.rule))
        return notes

    def list_remarks(self) -> list[str]:
        description = f"k = {format_number(self.k)}" + (
            f", chosen by the rule {self.rule!r}." if self.rule else "."
        )
        return [description, self.predictor.describe_errors("k")]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return {"trace": self._plot_trace} | super().list_plots()

    def _plot_trace(self) -> Figure:
        marks = self._rules | ({} if self.rule else {"given": self.k})
        positive_ks = [k for k in marks.values() if k > 0]
        low = min([*positive_ks, *self.spectrum.singular_values[-1:] ** 2]) / 10
        ks = np.geomspace(
            low, max([*positive_ks, *self.spectrum.singular_values[:1] ** 2]) * 10, 120
        )
        return plot_trace(
            ks, self._compute_standardized_coef(ks), self._predictors, marks, self.rule or "given"
        )


@check_keywords
def ridge(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    k: float | str | None = None,
    penalty_factors: PenaltyFactors = None,
    rss_ratio: float = 1.1,
    max_vif: float = 10,
    folds: Folds = 10,
    seed: int = 0,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> RidgeFit | ElasticNetFit:
    """Fit by least squares with k added to the diagonal of the predictors' correlation matrix.

    With a family, minimise deviance / n + k |b|^2 on the standardised columns.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    family
        "gaussian", "binomial", "poisson", "gamma", "tweedie" or "inverse_gaussian". The response
        is given as to `glm`.
    link
        The link function. Each family has the default that it has in `glm`.
    power
        For the Tweedie family, whose variance is proportional to mean^power.
    k
        A number, or a rule: "gcv", "loocv", "cv", "trace", "rss", "vif", "hoerl-kennard", "hkb"
        or "hk1970". By default "gcv". With a family, the rules are "cv" (the default) and "1se".
    penalty_factors
        With a family: multiples of k by term, or an array with one per column. 0 means unpenalised.
    rss_ratio
        For the rule "rss": the maximum ratio of the RSS to that of least squares.
    max_vif
        For the rule "vif": the largest variance inflation factor that is allowed.
    folds
        For the rule "cv": the number of folds, each row's fold as a column name or an array, a
        scikit-learn splitter, or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    adjust_for_selection
        Whether standard errors and intervals include the bias of shrinkage. False gives the
        sampling variance alone.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Examples
    --------
    >>> round(hm.ridge("y ~ .", "examples/cement.csv", k="vif").k, 6)
    0.007201
    """
    if not is_least_squares(resolved := resolve_family(family, link, power)):
        k = check_rule_or_number("k", "cv" if k is None else k, ("cv", "min", "1se"))
        return fit_penalized(
            "Ridge",
            formula,
            data,
            [0.0],
            "min" if k == "cv" else k,
            None,
            folds,
            seed,
            family=resolved,
            penalty_factors=penalty_factors,
            weights=weights,
            missing=missing,
            intercept=intercept,
        )
    if penalty_factors is not None:
        raise HatmatrixError("For a Gaussian response, penalty_factors needs elastic_net(mix=0).")
    k = check_rule_or_number("k", "gcv" if k is None else k, RULES)
    limits = check_number("rss_ratio", rss_ratio, 1), check_number("max_vif", max_vif, 1e-6)
    check_count("seed", seed, least=0)
    frame = build_model_frame(
        formula, data, weights=weights, missing=missing, intercept=intercept, folds=folds
    )
    scatters = FoldScatters(frame, folds if k == "cv" else None, seed)
    if frame.n < 2:
        raise HatmatrixError(f"Ridge needs at least two rows, but n={frame.n}.")
    spectrum = scatters.decompose_all()
    evaluator = _RuleEvaluator(
        frame, spectrum, functools.partial(FoldScatters, frame, folds, seed), *limits
    )
    rule = k if isinstance(k, str) else None
    if isinstance(k, str):
        k = (replace(evaluator, scatters=lambda: scatters) if k == "cv" else evaluator).select_k(k)
    if math.isnan(k):
        raise HatmatrixError(
            f"The rule {rule!r} needs a least-squares fit with a nonzero slope and residual "
            'degrees of freedom, and this data gives none. Use k="gcv", "loocv" or "cv".'
        )
    predictor = build_spectral_predictor(
        frame, spectrum, spectrum.compute_ridge_factors(k), adjust_for_selection
    )
    if k == 0 and not rule:
        solution = solve_moments(compute_determined_moments(frame))
        predictor = replace(predictor, solution=solution, spectral_filter=None)
    return RidgeFit(
        design=frame.design,
        predictor=predictor,
        training=summarize_training(frame),
        frame=frame,
        k=k,
        rule=rule,
        spectrum=spectrum,
        known_rules={rule: k} if rule else {},
        rule_evaluator=evaluator,
    )
