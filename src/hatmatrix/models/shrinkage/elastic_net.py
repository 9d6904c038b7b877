"""The lasso and the elastic net."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hatmatrix.data.types import Folds, FormulaOrMatrix, TableLike, Weights
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords, check_number
from hatmatrix.models.shrinkage.elastic_net_fit import ElasticNetFit, ElasticNetPredictor, Tuning
from hatmatrix.models.shrinkage.elastic_net_input import ElasticNetInput, read_input, resolve_family
from hatmatrix.models.shrinkage.penalty_options import Groups, PenaltyFactors, check_penalties
from hatmatrix.models.shrinkage.penalty_path import CoefficientPath, follow_path
from hatmatrix.models.shrinkage.predictor import (
    build_solution,
    check_rule_or_number,
    is_least_squares,
    list_constant_columns,
)
from hatmatrix.runtime.threads import use_single_blas_thread
from hatmatrix.solvers.elastic_net.path import (
    build_default_penalties,
    count_nonzero,
    search_penalties,
)
from hatmatrix.solvers.elastic_net.problems import Problem
from hatmatrix.solvers.least_squares import LeastSquaresSolution

_COARSE_MIXES = [0.1, 0.3, 0.5, 0.7, 0.9]


@check_keywords
def lasso(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    penalty: float | str = "min",
    penalties: ArrayLike | None = None,
    penalty_factors: PenaltyFactors = None,
    groups: Groups = None,
    folds: Folds = 10,
    seed: int = 0,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> ElasticNetFit:
    """Fit the lasso, which shrinks coefficients and sets some to zero. The scale is glmnet's.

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
    penalty
        "min" for the least cross-validated error, "1se" for the largest penalty within one
        standard error of that, or a number.
    penalties
        The penalties to choose among. By default 100, and more if the best is the smallest.
    penalty_factors
        Multiples of the penalty by term, or an array with one per column. 0 means unpenalised.
    groups
        "terms", or a label for each column. The columns of a group enter the model together.
    folds
        The number of folds, each row's fold as a column name or an array, a scikit-learn
        splitter, or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Returns
    -------
    ElasticNetFit
        The fit at the selected penalty, with `cv()` and `path`.

    Raises
    ------
    HatmatrixError
        If the response is invalid for `family`, or the unpenalised columns separate it.

    Examples
    --------
    >>> hm.lasso("y ~ .", "examples/cement.csv", penalty=1).coef.round(3)
    array([74.558,  1.309,  0.372,  0.   , -0.227])
    """
    return fit_penalized(
        "Lasso",
        formula,
        data,
        [1.0],
        penalty,
        penalties,
        folds,
        seed,
        family=resolve_family(family, link, power),
        penalty_factors=penalty_factors,
        groups=groups,
        weights=weights,
        missing=missing,
        intercept=intercept,
    )


@check_keywords
def elastic_net(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    mix: float | Sequence[float] | str = "cv",
    penalty: float | str = "min",
    penalties: ArrayLike | None = None,
    penalty_factors: PenaltyFactors = None,
    groups: Groups = None,
    folds: Folds = 10,
    seed: int = 0,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> ElasticNetFit:
    """Fit the elastic net, which mixes the lasso's penalty with ridge's. The scale is glmnet's.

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
        The lasso's proportion of the penalty, from 0 to 1; or a list to choose among; or "cv" to
        choose among 0.01, 0.02, ... 0.99 (with a family or groups, 0.1, 0.3, ... 0.9).
    penalty
        "min" for the least cross-validated error, "1se" for the largest penalty within one
        standard error of that, or a number.
    penalties
        The penalties to choose among. By default 100, and more if the best is the smallest.
    penalty_factors
        Multiples of the penalty by term, or an array with one per column. 0 means unpenalised.
    groups
        "terms", or a label for each column. The columns of a group enter the model together.
    folds
        The number of folds, each row's fold as a column name or an array, a scikit-learn
        splitter, or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Returns
    -------
    ElasticNetFit
        The fit at the selected penalty, with `cv()` and `path`.

    Raises
    ------
    HatmatrixError
        If the response is invalid for `family`, or the unpenalised columns separate it.

    Examples
    --------
    >>> hm.elastic_net("y ~ .", "examples/cement.csv", penalty=1, mix=0.5).coef.round(4)
    array([81.7962,  1.2438,  0.3079, -0.1016, -0.3095])
    """
    if isinstance(mix, str):
        check_choice("mix", mix, ["cv"])
        is_cheap = groups is None and is_least_squares(resolve_family(family, link, power))
        mixes = (np.arange(1, 100) / 100).tolist() if is_cheap else _COARSE_MIXES
    else:
        mixes = sorted({check_number("mix", value, 0, 1) for value in np.ravel(mix).tolist()})
    if not mixes:
        raise HatmatrixError("mix needs at least one value.")
    return fit_penalized(
        "Elastic net",
        formula,
        data,
        mixes,
        penalty,
        penalties,
        folds,
        seed,
        family=resolve_family(family, link, power),
        penalty_factors=penalty_factors,
        groups=groups,
        weights=weights,
        missing=missing,
        intercept=intercept,
    )


@use_single_blas_thread()
def fit_penalized(
    title: str,
    formula: FormulaOrMatrix,
    data: TableLike,
    mixes: list[float],
    penalty: Any,
    penalties: Any,
    folds: Any,
    seed: Any,
    **input_options: Any,
) -> ElasticNetFit:
    """Select among `mixes` and the penalties. `input_options` are passed to `read_input`."""
    penalty = check_rule_or_number("penalty", penalty, ("min", "1se"))
    rule = penalty if isinstance(penalty, str) else None
    if not rule and penalties is not None:
        raise HatmatrixError("Give either a number as penalty, or penalties to choose among.")
    requested = penalties if rule else [penalty]
    grid = None if requested is None else np.tile(check_penalties(requested), (len(mixes), 1))
    is_cross_validated = bool(rule) or len(mixes) > 1
    if is_cross_validated and folds is None:
        raise HatmatrixError("Choosing by cross-validation needs folds: a count, or labels.")
    inputs = read_input(
        formula, data, folds, seed, is_cross_validated=is_cross_validated, **input_options
    )
    problem = inputs.splits.build_full_problem()
    if grid is None:
        grid = build_default_penalties(problem, mixes, inputs.is_wide)
    if not is_cross_validated:
        path, least_squares = follow_path(inputs, problem, mixes[0], grid[0])
        return _build_fit(title, inputs, problem, path, 0, least_squares, None)

    search = search_penalties(
        inputs.splits,
        problem.lambda_max,
        mixes,
        grid,
        may_grow=requested is None and problem.scale_y < math.inf,
    )
    row, scores = search.best_row, search.get_scores(search.best_row)
    index = scores.within_one_error if rule == "1se" else scores.best
    path, least_squares = follow_path(inputs, problem, mixes[row], search.penalties[row])
    if len(mixes) > 1:
        nonzero = count_nonzero(problem, mixes, search.penalties)
    else:
        nonzero = np.zeros(search.penalties.shape, np.intp)
    nonzero[row] = np.count_nonzero(path.solutions.coef[:, 1:], axis=1)
    optimality = max(path.solutions.optimality, search.optimality)
    path = replace(path, solutions=replace(path.solutions, optimality=optimality))
    tuning = Tuning(np.array(mixes), search, nonzero, rule)
    return _build_fit(title, inputs, problem, path, index, least_squares, tuning)


def _build_fit(
    title: str,
    inputs: ElasticNetInput,
    problem: Problem,
    path: CoefficientPath,
    index: int,
    least_squares: LeastSquaresSolution | None,
    tuning: Tuning | None,
) -> ElasticNetFit:
    """Return the fit at one index of the path."""
    design, n, weight = inputs.design, inputs.frame.n, float(inputs.splits.group_weights.sum())
    penalty, slopes = path.solutions.penalties[index], path.solutions.coef[index, 1:]
    summary = problem.summarize_solution(path.solutions.coef[index])
    if least_squares and penalty == 0:
        solution, pearson = least_squares, least_squares.rss
    else:
        center, pearson = np.append(problem.centre, summary.intercept), weight * summary.pearson
        empty_factor, deviance = np.zeros((len(slopes), 0)), weight * summary.deviance
        solution = build_solution(design, center, weight, slopes.copy(), empty_factor, deviance)
    df_model = int(np.count_nonzero(np.nan_to_num(slopes)))
    df_residual, is_y_variable = max(n - df_model - design.intercept, 0), problem.scale_y < math.inf
    if tuning:
        error = tuning.search.scores.error[tuning.search.best_row, index]
        variance = float(error * (weight / n)) * (pearson / solution.rss if solution.rss else 1.0)
    else:  # generalised cross-validation
        variance = n * pearson / df_residual**2 if df_residual else math.nan
    predictor = ElasticNetPredictor(
        errors=inputs.errors,
        link=inputs.family.link,
        solution=solution,
        null_deviance=weight * summary.null_deviance,
        df_model=df_model,
        df_residual=df_residual,
        constant_columns=list_constant_columns(design, problem.scale),
        prediction_variance=variance,
        interval_df=n - 1 if tuning else df_residual,
        sparse_rows=inputs.sparse_rows,
    )
    return ElasticNetFit(
        title=title,
        design=design,
        predictor=predictor,
        training=inputs.summarize_rows(),
        frame=inputs.frame,
        coefficient_path=path,
        penalty=float(penalty),
        scale_y=problem.scale_y if is_y_variable else 1.0,
        tuning=tuning,
        input_notes=inputs.notes,
    )
