"""Cross-validating the degree of a polynomial or the knots of a spline, from summaries of rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hatmatrix.core.bsplines import clamp_knots
from hatmatrix.core.cross_products import CrossProducts, compute_cross_products
from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.values import Values
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Variable
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.polynomials import OrthogonalPowers, build_orthogonal_powers
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.evaluation import LearnedCall
from hatmatrix.formula.parser import Call
from hatmatrix.formula.terms import Formula
from hatmatrix.models.curves.curve_data import get_predictors
from hatmatrix.solvers.curves.basis_cv import (
    PieceSums,
    SizeSearch,
    convert_to_natural_grams,
    search_sizes,
)
from hatmatrix.solvers.curves.ordered import OUTLIER_RANGE_FACTOR

_DEGREES = (range(1, 11), range(11, 21), range(21, 31))
_KNOT_COUNTS = (range(21), range(22, 51, 4), range(60, 121, 10), range(150, 301, 30))
_MAX_FOLD_SUMS = 100_000_000


def expand_basis(frame: ModelFrame, function: str, options: str, basis: Any) -> ModelFrame:
    """The same rows, with the predictor replaced by a basis in it."""
    design, (variable,) = frame.design, frame.design.variables
    text = f"{function}({variable.label}, {options})"
    node = LearnedCall(text, function, (variable.node,), basis=basis)
    formula = _replace_terms(design.formula, text, Call(text, function, node.args))
    variables = (Variable(node, width=basis.width),)
    expanded = replace(design, formula=formula, variables=variables)
    return ModelFrame(expanded, frame.source, frame.variables)


@lru_cache(maxsize=32)
def _replace_terms(formula: Formula, text: str, term: Call) -> Formula:
    """Cached so that repeated fits share one layout. `text` is in the key as `Call` ignores it."""
    return replace(formula, terms=((term,),))


def compute_quantile_knots(x: Values, counts: Sequence[int]) -> dict[int, Floats]:
    """For each count of knots, the range of x with that many quantiles inside it."""
    probabilities = [np.arange(count + 2) / (count + 1) for count in counts]
    quantiles, ends = (
        x.compute_quantiles(np.concatenate(probabilities)),
        accumulate(map(len, probabilities), initial=0),
    )
    if x.range[0] == x.range[1]:
        raise HatmatrixError(f"{x.label!r} is constant, so it has no spline.")
    return {
        count: quantiles[start:end]
        for count, (start, end) in zip(counts, pairwise(ends), strict=True)
    }


def _compute_max_columns(frame: ModelFrame, x: Values) -> int:
    """The limit on columns: the count of distinct values, or half the rows."""
    distinct = frame.n if x.distinct is None else len(x.distinct[0])
    return min(distinct, frame.n // 2)


def _assign_groups(
    frame: ModelFrame, x: Values, central: Floats, folds: Any, seed: int
) -> tuple[int, Callable[[Batch], Ints], Floats]:
    """The group count, a function that assigns rows to groups, and the bounds of the test rows.

    Rows outside the bounds get training-only groups, as their errors would dominate the score.
    """
    count, assign_folds = frame.assign_groups(folds, seed)
    margin = OUTLIER_RANGE_FACTOR * (central[1] - central[0]) or np.inf
    bounds = np.clip([central[0] - margin, central[1] + margin], *x.range)

    is_partition = frame.splits.is_partition

    def assign_groups(batch: Batch) -> Ints:
        values, groups = get_predictors(batch), assign_folds(batch)
        is_remote = (values < bounds[0]) | (values > bounds[1])
        return np.where(is_remote, count if is_partition else count + groups, groups)

    return count + 1 if is_partition else 2 * count, assign_groups, bounds


def _check_fold_sums(count: int, values_per_group: int) -> None:
    if count * values_per_group > _MAX_FOLD_SUMS:
        raise HatmatrixError(f"{count - 1:,} folds need too much memory. Use fewer folds.")


def search_degrees(
    frame: ModelFrame, x: Values, folds: Any, seed: int
) -> tuple[SizeSearch, OrthogonalPowers]:
    """The search, and the polynomials of the degree that it chose."""
    count, assign_folds, _ = _assign_groups(
        frame, x, x.compute_quantiles([0.05, 0.95]), folds, seed
    )
    candidates = []

    def compute_grams(degrees: Ints) -> tuple[Iterable[Floats], Floats]:
        _check_fold_sums(count, 4 * degrees[-1] ** 2)
        candidates.append(basis := build_orthogonal_powers(x, int(degrees[-1])))

        def summarize_batch(batch: Batch) -> CrossProducts:
            dense = np.vstack([batch.dense[:, 0], basis(get_predictors(batch)).T, batch.response]).T
            rows = DesignBlock(
                dense, np.arange(basis.width + 2), [], basis.width + 2, batch.weights
            )
            return compute_cross_products(
                rows, True, None, assign_folds(batch), count, overwrite=True
            )

        grams = frame.reduce_blocks(summarize_batch, CrossProducts.merge).grams
        columns = [np.array([*range(degree + 1), -1]) for degree in degrees]
        return (grams[:, indices[:, None], indices] for indices in columns), grams[:, 0, 0]

    search = search_sizes(compute_grams, _DEGREES, _compute_max_columns(frame, x) - 1, frame.splits)
    basis, best = candidates[-1], search.best
    return search, OrthogonalPowers(basis.centre, basis.diagonal[:best], basis.lengths[: best + 1])


def search_knots(
    frame: ModelFrame, x: Values, natural: bool, folds: Any, seed: int
) -> tuple[SizeSearch, Floats]:
    """The search, and the breaks that it chose."""
    # The outer two of 19 knots are the 5% and 95% quantiles.
    candidates = compute_quantile_knots(x, _KNOT_COUNTS[0])
    count, assign_folds, bounds = _assign_groups(frame, x, candidates[19][[1, -2]], folds, seed)

    def compute_grams(counts: Ints) -> tuple[Iterable[Floats], Floats]:
        if counts[0] not in candidates:
            candidates.update(compute_quantile_knots(x, counts.tolist()))
        breaks = [np.unique(candidates[size]) for size in counts]
        edges = np.unique(np.concatenate([*breaks, bounds]))
        _check_fold_sums(count, 32 * len(edges) + 4 * len(breaks[-1]) ** 2)
        pieces = frame.reduce_blocks(
            lambda batch: PieceSums.from_rows(
                get_predictors(batch),
                batch.response,
                batch.weights,
                assign_folds(batch),
                count,
                edges,
            ),
            PieceSums.merge,
        )

        def compute_basis_grams(knots: Floats) -> Floats:
            cubic = pieces.compute_grams(edges, knots)
            return convert_to_natural_grams(cubic, knots) if natural else cubic

        return map(compute_basis_grams, map(clamp_knots, breaks)), pieces.weights.sum(axis=0)

    search = search_sizes(
        compute_grams,
        _KNOT_COUNTS,
        _compute_max_columns(frame, x) - (2 if natural else 4),
        frame.splits,
    )
    return search, np.unique(candidates[search.best])
