"""Random forests, grown by scikit-learn."""

import importlib.util
import math
from numbers import Real
from typing import Any

import numpy as np
lazy from sklearn.ensemble import RandomForestRegressor

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.families.family import get_family
from hatmatrix.inference.binary_diagnostics import compute_log_losses, compute_roc_curve
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.forest.fit import ForestFit, OutOfBagSample
from hatmatrix.models.forest.trees import LEAF, ForestPredictor, Trees, extract_columns
from hatmatrix.models.generalized.response import build_family_frame, check_response
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.reporting.tables import Table
from hatmatrix.runtime.threads import raise_if_cancelled

# scikit-learn converts the ranks to float32, which is exact up to 2**24.
_MIN_ROWS, _MAX_ROWS, _MAX_VALUES = 5, 2**24, 100_000_000
_MIN_TREES, _MAX_TREES, _MAX_NODES = 10, 10_000, 50_000_000
_MAX_SCORED_ROWS, _MAX_IMPORTANCE_ROWS = 20_000, 1000


@check_keywords
def random_forest(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    trees: int = 200,
    min_leaf_size: int | None = None,
    column_fraction: float = 0.5,
    sample_size: int = 20_000,
    seed: int = 0,
    weights: Weights = None,
    missing: str = "drop",
) -> ForestFit:
    """Fit a random forest, which finds curves and interactions. It needs scikit-learn.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    family
        "gaussian", or "binomial" to predict the probability of an event, coded as for `glm`.
    trees
        The number of trees, from 10 to 10,000.
    min_leaf_size
        The minimum number of rows in a leaf. By default 3, or for the binomial family a thirtieth
        of the rows, from 3 to 10.
    column_fraction
        The fraction of the columns that each split chooses from.
    sample_size
        The maximum number of rows in each tree's bootstrap sample.
    seed
        The seed of the samples of rows and columns.
    weights
        Precisions or binomial trials, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Returns
    -------
    ForestFit
        A fit with out-of-bag statistics, permutation importance and partial dependence.

    Raises
    ------
    HatmatrixError
        If scikit-learn is not installed, or the data has fewer than 5 rows or exceeds a limit.

    Examples
    --------
    >>> fit = hm.random_forest("Ozone ~ Temp + Day", "examples/airquality.csv", trees=30)
    >>> fit.compute_importance()["term"].to_list()
    ['Temp', 'Day']
    """
    is_binomial = check_choice("family", family, ("gaussian", "binomial")) == "binomial"
    trees = check_count("trees", trees, least=_MIN_TREES, most=_MAX_TREES)
    sample_size = check_count("sample_size", sample_size, least=2)
    seed = check_count("seed", seed, least=0)
    if not (isinstance(column_fraction, Real) and 0 < column_fraction <= 1):
        raise HatmatrixError(
            f"column_fraction must be above 0 and at most 1, not {column_fraction!r}."
        )
    if not has_scikit_learn():
        raise HatmatrixError(
            "random_forest requires scikit-learn: pip install 'hatmatrix[sklearn]'"
        )
    distribution = get_family(family).distribution
    frame = build_family_frame(formula, data, distribution, weights=weights, missing=missing)
    _check_frame(frame, is_binomial)
    if min_leaf_size is None:  # A proportion needs more rows than a mean.
        min_leaf_size = min(max(frame.n // 30, 3), 10) if is_binomial else 3
    leaf_size = check_count("min_leaf_size", min_leaf_size, least=1, most=_MAX_ROWS)
    sample_size = min(sample_size, frame.n)
    if (node_count := 2 * trees * sample_size // leaf_size) > _MAX_NODES:
        raise HatmatrixError(
            f"The forest could have {node_count:,} nodes, and the limit is {_MAX_NODES:,}. "
            "Reduce trees or sample_size, or increase min_leaf_size."
        )

    def extract_arrays(batch: Batch) -> Table:
        check_response(batch, distribution)
        row_weights = np.ones(len(batch)) if batch.weights is None else batch.weights
        return {"x": extract_columns(batch), "y": batch.response, "weights": row_weights}

    x, y, row_weights = frame.collect_arrays(extract_arrays).values()
    forest = RandomForestRegressor(
        trees,
        min_samples_leaf=leaf_size,
        max_features=float(column_fraction),
        max_samples=sample_size,
        random_state=seed % 2**32,
    )
    # Sorting makes the forest independent of the order of the rows.
    order = np.lexsort((row_weights, y, *x.T[::-1]))
    x, y, row_weights = x[order], y[order], row_weights[order]
    grown, used_columns = _grow_trees(forest, x, y, row_weights if frame.weighted else None)
    if is_binomial:  # A probability of 0 or 1 would have an infinite log loss.
        bound, is_leaf = 0.5 / max(row_weights.sum(), frame.n), grown.columns == LEAF
        grown.values[is_leaf] = np.clip(grown.values[is_leaf], bound, 1 - bound)
    sample, predictions = _predict_out_of_bag(forest, grown, x, y, row_weights, seed)
    scores = _score_predictions(sample, predictions, is_binomial)
    errors = FamilyErrors(frame.weighted, distribution) if is_binomial else None
    return ForestFit(
        design=frame.design,
        predictor=ForestPredictor(
            trees=grown,
            sigma=scores.get("sigma", 1.0),
            errors=errors or ErrorStructure(frame.weighted),
        ),
        training=summarize_training(frame),
        frame=frame,
        scores=scores,
        out_of_bag=sample,
        fit_notes=_list_notes(frame, grown, used_columns, is_constant=not np.ptp(y)),
    )


def has_scikit_learn() -> bool:
    return importlib.util.find_spec("sklearn") is not None


def _check_frame(frame: ModelFrame, is_binomial: bool) -> None:
    design, row_count = frame.design, frame.n
    if not design.terms:
        raise HatmatrixError("random_forest requires a formula with at least one predictor.")
    if is_binomial and design.offsets:
        raise HatmatrixError("random_forest does not support an offset with family='binomial'.")
    if not _MIN_ROWS <= row_count <= _MAX_ROWS or row_count * len(design.names) > _MAX_VALUES:
        raise HatmatrixError(
            f"random_forest requires {_MIN_ROWS} to {_MAX_ROWS:,} rows and at most {_MAX_VALUES:,} "
            f"values, but the data has {row_count:,} rows by {len(design.names):,} columns."
        )
    for variable in design.variables:
        if len(variable.levels or ()) == row_count:
            raise HatmatrixError(
                f"{variable.label} has a different level in every row. Remove it from the formula."
            )


def _grow_trees(
    forest: Any, x: Floats, y: Floats, weights: Floats | None
) -> tuple[Trees, list[int]]:
    """Fit `forest`, and return its trees in the original units, with the columns that it used.

    scikit-learn works in float32 with absolute tolerances, so it gets the ranks of each column and
    a standardized response. A column is left out if it is constant or repeats another's ranks.
    """
    by_ranks: dict[bytes, tuple[int, Floats]] = {}
    for column in range(x.shape[1]):
        distinct, ranks = np.unique(x[:, column], return_inverse=True)
        if len(distinct) > 1:
            by_ranks.setdefault(ranks.astype(np.float32).tobytes(), (column, distinct))
    if not by_ranks:
        raise HatmatrixError("random_forest requires a predictor that is not constant.")
    used_columns, distinct_values = zip(*by_ranks.values(), strict=True)
    rank_matrix = np.frombuffer(b"".join(by_ranks), np.float32).reshape(len(by_ranks), -1).T
    center = np.median(y)
    scale = np.median(np.abs(y - center)[y != center]) if np.ptp(y) else 1.0
    # Rounding keeps the choice between equally good splits independent of the units of y.
    mantissas, exponents = np.frexp((y - center) / scale)
    forest.fit(rank_matrix.copy(), np.ldexp(np.rint(mantissas * 2**30), exponents - 30), weights)

    trees = [estimator.tree_ for estimator in forest.estimators_]
    sizes = np.array([tree.node_count for tree in trees])
    roots = sizes.cumsum() - sizes
    features, thresholds, right, means = (
        np.concatenate([getattr(tree, name).ravel() for tree in trees])
        for name in ("feature", "threshold", "children_right", "value")
    )
    is_split, values = right >= 0, center + scale * means
    starts = np.cumsum([0, *map(len, distinct_values)])
    indices = starts[features[is_split]] + thresholds[is_split].astype(np.intp)
    low, high = np.concatenate(distinct_values)[[indices, indices + 1]]
    values[is_split] = np.minimum(low / 2 + high / 2, np.nextafter(high, low))
    columns = np.where(is_split, np.take(used_columns, np.maximum(features, 0)), LEAF)
    right = np.where(is_split, right + roots.repeat(sizes), 0)
    return Trees(roots, columns, values, right), list(used_columns)


def _predict_out_of_bag(
    forest: Any, trees: Trees, x: Floats, y: Floats, weights: Floats, seed: int
) -> tuple[OutOfBagSample, Floats]:
    """Predict a sample of the rows, each by the trees that were grown without it, or as NaN."""
    random = np.random.default_rng(seed)
    rows = random.permutation(len(y))[:_MAX_SCORED_ROWS]
    sample = OutOfBagSample(x[rows], y[rows], weights[rows], [])
    totals, counts = np.zeros((2, len(rows)))
    for index, drawn in enumerate(forest.estimators_samples_):
        raise_if_cancelled()
        unseen = np.flatnonzero(np.bincount(drawn, minlength=len(y))[rows] == 0)
        totals[unseen] += trees.predict_rows(sample.x[unseen], slice(index, index + 1))
        counts[unseen] += 1
        sample.rows_by_tree.append(random.permutation(unseen)[:_MAX_IMPORTANCE_ROWS].copy())
    return sample, totals / np.where(counts, counts, np.nan)


def _score_predictions(
    sample: OutOfBagSample, predictions: Floats, is_binomial: bool
) -> dict[str, float]:
    is_scored = np.isfinite(predictions)
    y, weights, means = sample.y[is_scored], sample.weights[is_scored], predictions[is_scored]
    if is_binomial:
        losses = compute_log_losses(y, means)
        auc = compute_roc_curve(y, means, weights)[2] if 0 < y.mean() < 1 else math.nan
        return {"log_loss": float(np.average(losses, weights=weights)), "auc": auc}
    rss = float(weights @ (y - means) ** 2)
    total = float(weights @ (y - np.average(y, weights=weights)) ** 2)
    return {
        "sigma": math.sqrt(rss / len(y)),
        "r_squared": 1 - rss / total if np.ptp(y) else math.nan,
    }


def _list_notes(
    frame: ModelFrame, trees: Trees, used_columns: list[int], is_constant: bool
) -> tuple[Note, ...]:
    assert frame.design.response
    if is_constant:
        return (Note("shrinkage.constant_response", response=frame.design.response.text),)
    unused = np.delete(frame.design.names[int(frame.design.intercept) :], used_columns).tolist()
    notes = [Note("forest.unused_columns", columns=unused)] if unused else []
    return (*notes, *[Note("forest.no_splits")] * bool((trees.columns == LEAF).all()))
